"""Generating tokens by feeding a decoder its own choices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.nn.arguments import require_sizes
from tinygrad_seq.nn.decoder import Decoder, Function, decoding
from tinygrad_seq.ops.random import categorical
from tinygrad_seq.scan.api import scan

_FIRST_CHUNK = 16  # steps before the first look at whether every row has ended


class Generated(NamedTuple):
    """`tokens`, (time, batch), padded with the end token; and `lengths`, which count it once."""

    tokens: np.ndarray
    lengths: np.ndarray


def generate(
    decoder: Any,
    start: Any,
    steps: int,
    state: Any = None,
    context: Any = None,
    *,
    end: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    embed: Function = None,
    output: Function = None,
    compile: bool | None = None,
    keep_dropout: bool = False,
) -> Generated:
    """Generate up to `steps` tokens for each row, in a compiled scan. Return `(tokens, lengths)`.

    It records no graph. Modules run as after `eval()`, and are not changed.

    Args:
        decoder: a cell, a recurrent layer, or a function, which maps `(tokens, state)` to
            `(logits, state)`, with tokens (batch,) and logits (batch, vocabulary).
        start: the token before the first: one for all rows, (batch,), or a prompt of (time, batch).
            It is not part of the result.
        state: by default the decoder's initial state.
        context: keyword arguments for the cell's `begin`. Its arrays have the batch first.
        end: the token that ends a row.
        temperature: 0 takes the likeliest token. Above 0, tokens are drawn from
            `softmax(logits / temperature)`, following `ts.seed`.
        top_k: draw only from this many of the likeliest tokens.
        embed: applied to the tokens before the decoder, such as an `nn.Embedding`.
        output: applied to the decoder's output to give the logits, such as an `nn.Linear`.
        compile: as for `ts.scan`.
        keep_dropout: run each module in the mode that it is in.
    """
    if steps != 0:
        require_sizes("generate", steps=steps)
    if top_k is not None:
        require_sizes("generate", top_k=top_k)
    if not temperature >= 0 or (top_k is not None and temperature == 0):
        raise ValueError(
            f"generate expected a temperature of 0 or more, and above 0 with top_k, but got "
            f"{temperature}; 1.0 draws from the model's own distribution"
        )
    with decoding(keep_dropout):
        source = Decoder("generate", decoder, start, state, context, end, embed, output)
        decode, first, state = source.begin(1, compile)

        def step(_: None, carry: tuple[Tensor, Any]) -> tuple[Any, Any]:
            logits, state = decode(*carry)
            peak = logits.max(-1, keepdims=True)
            if temperature == 0:
                tokens = logits.argmax(-1)
            else:
                tokens = categorical((_likeliest(logits, top_k) - peak) / temperature)
            return (tokens, peak), (tokens, state)

        carry, done = (first, state), 0
        chunks = [np.zeros((0, source.batch), np.int64)]
        lengths, running = np.zeros(source.batch, np.int64), np.ones(source.batch, bool)
        while done < steps and running.any():
            count = steps if end is None else min(max(done, _FIRST_CHUNK), steps - done)
            (chosen, peaks), carry = scan(step, None, carry, steps=count, compile=compile)
            tokens = chosen.numpy()
            ends = tokens == (-1 if end is None else end)
            real = running & (ends.cumsum(0) - ends == 0)
            if not np.isfinite(peaks.numpy()[real]).all():
                raise source.undefined()
            chunks.append(np.where(real, tokens, end or 0))
            lengths += real.sum(0)
            running &= ~ends.any(0)
            done += count
    return Generated(np.concatenate(chunks)[: lengths.max()], lengths)


def _likeliest(logits: Tensor, count: int | None) -> Tensor:
    """`logits`, with −∞ in place of all but the `count` largest of each row."""
    if count is None or count >= logits.shape[-1]:
        return logits
    positions, rest = ops.arange(logits.shape[-1]), logits
    for _ in range(count):
        rest = ops.where(positions == rest.argmax(-1)[:, None], -np.inf, rest)
    return ops.where(rest == -np.inf, logits, -np.inf)
