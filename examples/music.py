"""Predict the next frame of polyphonic music, then continue a piece.

The loss is the cross-entropy in nats, summed over the keys and averaged over the frames.
"""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import common
import numpy as np
from readers import read_piano_rolls

import tinygrad_seq as ts
from tinygrad_seq import data, nn


class MusicModel(nn.Module):
    def __init__(self, frequencies: np.ndarray, args: argparse.Namespace) -> None:
        self.drop_notes, self.dropout = nn.Dropout(args.drop_notes), nn.Dropout(args.dropout)
        self.rnn = nn.Recurrent(common.CELLS[args.cell](len(frequencies), args.hidden))
        self.output = nn.Linear(args.hidden, len(frequencies))
        self.output.b = nn.Parameter(np.log(frequencies / (1 - frequencies)))  # the baseline

    def losses(self, batches: Iterable[tuple]) -> Iterator[tuple[ts.Tensor, int]]:
        for rolls, lengths in batches:
            ys, _ = self.rnn(self.drop_notes(rolls[:-1]), lengths=lengths - 1)
            logits, real = self.output(self.dropout(ys)), ts.sequence_mask(lengths - 1)
            loss = ts.binary_cross_entropy_with_logits(logits, rolls[1:], mask=real)
            yield loss * rolls.shape[-1], (lengths - 1).sum()

    @ts.no_grad()
    def continued(self, opening: np.ndarray, frames: int) -> np.ndarray:
        """`opening`, and then frames that are each drawn given all before them."""
        advance = self.rnn.step_function(batch_size=1)

        def step(_: None, carry: tuple[ts.Tensor, Any]) -> tuple[ts.Tensor, Any]:
            y, state = carry
            frame = ts.random.bernoulli(ts.sigmoid(self.output(y)), (1, opening.shape[1]))
            return frame, advance(frame, state)

        ys, state = self.rnn(opening[:, None])
        drawn, _ = ts.scan(step, None, (ys[-1], state), steps=frames)
        return np.concatenate([opening, drawn.numpy()[:, 0]])


def plot(piece: np.ndarray, sample: np.ndarray, given: int, path: Path) -> None:
    figure = common.new_figure(9, 6)
    keys = np.flatnonzero((piece + sample).any(0))
    rolls = {"A test piece": piece, "Its opening, continued by the model": sample}
    for axes, (title, roll) in zip(figure.subplots(2, sharex=True), rolls.items()):
        axes.imshow(roll.T, "Greys", vmin=0, vmax=1, aspect="auto", origin="lower")
        axes.axvline(given - 0.5, color="tab:red")
        axes.set(title=title, ylabel="key", ylim=(keys[0] - 2, keys[-1] + 2) if len(keys) else None)
    axes.set_xlabel("frame")
    common.save_figure(figure, path)


def main(argv: list[str] | None = None) -> None:
    defaults = {"hidden": 200, "dropout": 0.6, "epochs": 30, "batch_size": 4, "lr": 5e-3}
    parser = common.options("music", __doc__, cell="layernorm-lstm", **defaults)
    parser.add_argument(
        "rolls",
        type=Path,
        help="a .mat file whose traindata, validdata and testdata hold (frames, keys) matrices",
    )
    parser.add_argument("--drop-notes", type=common.share, default=0.25, help="input dropout")
    args = parser.parse_args(argv)
    training, validation, test = read_piano_rolls(args.rolls)

    def batches(rolls: list[np.ndarray], shuffle: bool = False) -> list[tuple]:
        groups = data.bucketed_batches([len(roll) for roll in rolls], args.batch_size, shuffle)
        return [data.pad_sequences([rolls[row] for row in rows]) for rows in groups]

    ts.seed(args.seed)
    frames = np.concatenate(training)
    frequencies = (frames.sum(0) + 0.5) / (len(frames) + 1)
    model = MusicModel(frequencies, args)
    source = [training, validation, args.drop_notes]
    common.fit(args, model, lambda: batches(training, True), batches(validation), source)

    targets = np.concatenate([roll[1:] for roll in test])
    baseline = -np.log(np.where(targets, frequencies, 1 - frequencies)).sum(1).mean()
    loss = common.evaluate(model, batches(test))
    print(f"Test loss: {loss:.3f} nats a frame (key frequencies alone: {baseline:.3f})")

    piece = test[0]
    given = max(len(piece) // 4, 1)
    plot(piece, model.continued(piece[:given], len(piece) - given), given, args.out / "sample.png")


if __name__ == "__main__":
    main()
