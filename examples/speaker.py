"""Tell who speaks an utterance, or classify any other series of unequal lengths."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import common
import numpy as np
from readers import read_labelled_series

import tinygrad_seq as ts
from tinygrad_seq import data, nn


class Classifier(nn.Module):
    def __init__(self, frames: np.ndarray, classes: int, args: argparse.Namespace) -> None:
        # Tensors that are not parameters are saved with the model, and never trained.
        self.mean = ts.tensor(frames.mean(0), np.float32)
        self.scale = ts.tensor(np.where(np.ptp(frames, 0) > 0, frames.std(0), 1), np.float32)
        cells = [common.CELLS[args.cell](frames.shape[1], args.hidden) for _ in range(2)]
        self.rnn = nn.Bidirectional(*map(nn.Recurrent, cells))
        self.output = nn.Sequential(nn.Dropout(args.dropout), nn.Linear(2 * args.hidden, classes))
        self.noise = args.noise

    def forward(self, series: list[np.ndarray]) -> ts.Tensor:
        xs, lengths = data.pad_sequences(series)
        xs = (xs - self.mean) / self.scale
        if self.training:
            xs = xs + self.noise * ts.random.normal(xs.shape)
        ys, _ = self.rnn(xs, lengths=lengths)
        return self.output(ys.sum(0) / lengths[:, None])  # outputs are zero at the padding

    def losses(self, batches: Iterable[tuple]) -> Iterator[tuple[ts.Tensor, int]]:
        for series, classes in batches:
            yield ts.cross_entropy(self(series), classes), len(series)


def nearest_class(training: list[tuple], series: list[np.ndarray]) -> np.ndarray:
    """The baseline, blind to order: the class of the training series with the nearest mean."""
    means = np.array([xs.mean(0) for xs, _ in training])
    return np.array([training[((means - xs.mean(0)) ** 2).sum(1).argmin()][1] for xs in series])


def plot(truth: np.ndarray, guesses: np.ndarray, names: list[str], path: Path) -> None:
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (truth, guesses), 1)
    figure = common.new_figure(5.5, 5.5)
    axes = figure.subplots()
    axes.imshow(counts, "Blues", vmin=0, vmax=2 * counts.max())
    for row, column in np.argwhere(counts):
        axes.text(column, row, counts[row, column], ha="center", va="center")
    axes.set_xticks(range(len(names)), names)
    axes.set_yticks(range(len(names)), names)
    axes.set(title="Test series", xlabel="predicted", ylabel="true")
    common.save_figure(figure, path)


def main(argv: list[str] | None = None) -> None:
    parser = common.options("speaker", __doc__, cell="gru", hidden=64, epochs=60, lr=0.01)
    parser.add_argument("train", type=Path, help="labelled series in sktime's .ts format")
    parser.add_argument("test", type=Path, help="likewise")
    parser.add_argument("--noise", type=common.amount, default=0.7, help="added while training")
    parser.add_argument(
        "--validation", type=common.share, default=0.2, help="the share of each class held out"
    )
    common.add_encoding(parser)
    args = parser.parse_args(argv)

    series, labels = read_labelled_series(args.train, args.encoding)
    test_series, test_labels = read_labelled_series(args.test, args.encoding)
    names = sorted(set(labels))
    if unseen := set(test_labels).difference(names):
        sys.exit(f"{args.test} has the label {min(unseen)!r}, but {args.train} has no such series.")
    if (got := test_series[0].shape[1]) != series[0].shape[1]:
        sys.exit(f"{args.test} has {got} features, but {args.train} has {series[0].shape[1]}.")

    training, validation = [], []
    random = np.random.default_rng(args.seed)
    for number, name in enumerate(names):
        rows = random.permutation([row for row, label in enumerate(labels) if label == name])
        held_out = int(args.validation * len(rows))
        validation += [(series[row], number) for row in rows[:held_out]]
        training += [(series[row], number) for row in rows[held_out:]]

    def batches(pairs: list[tuple], shuffle: bool = False) -> list[tuple]:
        # No sorting by length (pool=1): where length goes with class, it would skew each batch.
        groups = data.bucketed_batches(
            [len(xs) for xs, _ in pairs], args.batch_size, shuffle, pool=1
        )
        return [tuple(zip(*(pairs[row] for row in rows))) for rows in groups]

    ts.seed(args.seed)
    model = Classifier(np.concatenate([xs for xs, _ in training]), len(names), args)
    source = [training, validation, args.noise]
    common.fit(args, model, lambda: batches(training, True), batches(validation), source)

    truth = np.array([names.index(label) for label in test_labels])
    with ts.no_grad():
        guesses = model(test_series).argmax(-1).numpy()
    right, baseline = guesses == truth, nearest_class(training, test_series) == truth
    print(
        f"Test accuracy: {right.mean():.1%}, {right.sum()} of {len(right)} "
        f"(nearest mean frame: {baseline.mean():.1%})"
    )
    plot(truth, guesses, names, args.out / "confusion.png")


if __name__ == "__main__":
    main()
