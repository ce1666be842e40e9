"""Beam search."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.nn.arguments import require_sizes
from tinygrad_seq.nn.decoder import Decoder, Function, decoding


class Hypotheses(NamedTuple):
    """`tokens`, (time, batch), padded with the end token; `lengths` and `scores`, (batch,)."""

    tokens: np.ndarray
    lengths: np.ndarray
    scores: np.ndarray


def beam_search(
    decoder: Any,
    start: Any,
    steps: int,
    state: Any = None,
    context: Any = None,
    *,
    end: int | None = None,
    beam_size: int = 5,
    length_penalty: float = 0.0,
    n_best: int | None = None,
    embed: Function = None,
    output: Function = None,
    keep_dropout: bool = False,
) -> Hypotheses:
    """Search for each row's likeliest sequence. Return `(tokens, lengths, scores)`.

    Each step keeps the `beam_size` likeliest continuations, and sets aside those that end, with the
    `end` token or at `steps`. The search stops once no other can overtake them. It records no
    graph, and modules run as after `eval()`. The other arguments are those of `generate`.

    Args:
        length_penalty: a score is log-probability / length ** length_penalty. 0 leaves it alone,
            which favours short sequences; 1 gives the mean per token.
        n_best: return this many for each row, best first, on a new last axis. Where fewer were
            found, the rest have length 0 and score −∞.
    """
    wanted = 1 if n_best is None else n_best
    require_sizes("beam_search", steps=steps, beam_size=beam_size, n_best=wanted)
    if not length_penalty >= 0 or wanted > beam_size:
        raise ValueError(
            f"beam_search expected a length_penalty of 0 or more and n_best of at most beam_size "
            f"({beam_size}), but got {length_penalty} and {n_best}"
        )
    with decoding(keep_dropout):
        source = Decoder("beam_search", decoder, start, state, context, end, embed, output)
        decode, tokens, state = source.begin(beam_size, compile=False)
        rows = np.arange(source.batch)[:, None]
        # Each row starts from one hypothesis. An empty place in the beam has log-probability −∞.
        live = np.full((source.batch, beam_size), -np.inf)
        live[:, 0] = 0
        scores = np.full((source.batch, wanted), -np.inf)  # of the best that have ended,
        endings = np.zeros((source.batch, wanted), np.int64)  # at length × beam_size + place
        history = []

        for length in range(1, steps + 1):
            logits, state = decode(tokens, state)
            totals = _continuations(source, live, logits.numpy())
            live, picked = _largest(totals, beam_size)
            parents, chosen = np.divmod(picked, logits.shape[1])
            history.append((parents, chosen))

            ended = (chosen == (-1 if end is None else end)) | (length == steps)
            new = np.where(ended, live / length**length_penalty, -np.inf)
            places = np.broadcast_to(length * beam_size + np.arange(beam_size), new.shape)
            scores, kept = _largest(np.hstack([scores, new]), wanted)
            endings = np.hstack([endings, places])[rows, kept]
            live[ended] = -np.inf
            # A log-probability only falls, so this is the most that a live hypothesis can score.
            if (live.max(1) / steps**length_penalty <= scores[:, -1]).all():
                break
            tokens = ops.as_tensor(chosen.reshape(-1))
            state = source.rows_of(state, (rows * beam_size + parents).reshape(-1))

    lengths, places = np.divmod(np.where(scores > -np.inf, endings, 0), beam_size)
    found = _traced_back(history, lengths, places, end or 0), lengths, scores
    return Hypotheses(*(each[..., 0] if n_best is None else each for each in found))


@np.errstate(invalid="ignore")
def _continuations(source: Decoder, live: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """The log-probability of each hypothesis followed by each token: (batch, beam × vocabulary)."""
    logits = logits.reshape(*live.shape, -1)
    alive = live > -np.inf
    if not np.isfinite(logits.max(-1)[alive]).all():
        raise source.undefined()
    totals = live[..., None] + ops.log_softmax(logits).numpy()
    totals[~alive] = -np.inf  # an empty place may have computed anything
    return totals.reshape(len(live), -1)


def _largest(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` largest values of each row, in falling order, and their positions."""
    rows = np.arange(len(values))[:, None]
    positions = np.sort(np.argpartition(values, -count)[:, -count:])
    positions = positions[rows, np.argsort(-values[rows, positions], kind="stable")]
    return values[rows, positions], positions


def _traced_back(
    history: list[tuple[np.ndarray, np.ndarray]], lengths: np.ndarray, places: np.ndarray, pad: int
) -> np.ndarray:
    """The tokens of the hypotheses that ended at `lengths`, in `places` of the beam."""
    rows = np.arange(len(lengths))[:, None]
    tokens = np.full((lengths.max(), *lengths.shape), pad, np.int64)
    for time in reversed(range(len(tokens))):
        parents, chosen = history[time]
        real = time < lengths
        tokens[time] = np.where(real, chosen[rows, places], pad)
        places = np.where(real, parents[rows, places], places)
    return tokens
