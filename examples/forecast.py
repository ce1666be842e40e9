"""Forecast a column of a CSV file several steps ahead, and serve the model one value at a time.

The oldest 70% of the rows train it, the next 10% pick the epoch, and the newest 20% test it.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import common
import numpy as np
from readers import show
from table import read_column

import tinygrad_seq as ts
from tinygrad_seq import data, nn


class ForecastCell(nn.Cell):
    """Reads one value, (batch, 1), and outputs the next ones, (batch, horizon)."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.cell = common.CELLS[args.cell](1, args.hidden)
        self.output = nn.Sequential(nn.Dropout(args.dropout), nn.Linear(args.hidden, args.horizon))

    def initial_state(self, batch_size: int) -> Any:
        return self.cell.initial_state(batch_size)

    def begin(self, batch_size: int, **context: Any) -> dict[str, Any]:
        return self.cell.begin(batch_size, **context)

    def forward(self, x: ts.Tensor, state: Any, **context: Any) -> tuple[ts.Tensor, Any]:
        y, state = self.cell(x, state, **context)
        return x + self.output(y), state  # it learns changes, so it can follow a level never seen


class Forecaster(nn.Recurrent):
    def losses(self, batches: Iterable[tuple]) -> Iterator[tuple[ts.Tensor, int]]:
        for values, futures in batches:
            forecasts, _ = self(values)
            warm = len(values) - len(futures)  # the first steps only build up the state
            yield ts.mse_loss(forecasts[warm:], futures), futures.size


def autoregression(series: np.ndarray, known: int, lags: int, horizon: int) -> np.ndarray:
    """Least squares on the first `known` values. Return forecasts from the last of those on."""

    def windows(values: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        past, future = data.sliding_windows(values, lags, steps)
        return np.vstack([past, np.ones(past.shape[1])]).T, future.T

    weights = np.linalg.lstsq(*windows(series[:known], horizon))[0]
    return windows(series[known - lags :], 0)[0] @ weights


def report(forecasts: dict[str, np.ndarray], truth: np.ndarray, horizon: int) -> None:
    print("Test RMSE\nsteps ahead", *(f"{name:>16}" for name in forecasts))
    for step in range(horizon):
        errors = [each[: len(truth) - step, step] - truth[step:] for each in forecasts.values()]
        print(f"{step + 1:>11}", *(f"{np.sqrt(np.mean(error**2)):>#16.4g}" for error in errors))


def plot(dates: list, truth: np.ndarray, served: np.ndarray, column: str, path: Path) -> None:
    figure = common.new_figure(10, 4)
    axes = figure.subplots()
    axes.plot(dates, truth, color="0.65", label="actual")
    for step in sorted({0, served.shape[1] - 1}):
        ahead = served[: len(truth) - step, step]
        axes.plot(dates[step:], ahead, linewidth=1, label=f"forecast, {step + 1} ahead")
    axes.set(title="The test period", ylabel=column)
    axes.legend()
    common.save_figure(figure, path)


def main(argv: list[str] | None = None) -> None:
    parser = common.options("forecast", __doc__, hidden=16, epochs=10, weight_decay=1.0)
    parser.add_argument("table", type=Path, help="a CSV file with a header")
    parser.add_argument("column", help="the name of the column to forecast")
    parser.add_argument("--horizon", type=common.count, default=6, help="steps to forecast")
    parser.add_argument("--window", type=common.count, default=96, help="steps in a training row")
    parser.add_argument("--lags", type=common.count, default=24, help="of the autoregression")
    order = parser.add_mutually_exclusive_group()
    order.add_argument("--date-column", metavar="NAMES", help="such as Date, or year,month,day")
    order.add_argument("--file-order", action="store_true", help="take the rows as they come")
    parser.add_argument("--date-format", help="as for strptime, where it cannot be told")
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',', likewise"
    )
    common.add_encoding(parser)
    args = parser.parse_args(argv)

    reading = args.encoding, args.date_column, args.date_format, args.decimal, args.file_order
    dates, series = read_column(args.table, args.column, *reading)
    first, last = (str(date).removesuffix(" 00:00:00") for date in (dates[0], dates[-1]))
    show(f"Read {len(series)} values of {args.column}, from {first} to {last}.")
    trained, known = len(series) * 7 // 10, len(series) * 8 // 10
    if trained < max(args.window, 2 * args.lags) + args.horizon or known - trained < args.horizon:
        sys.exit(f"{args.table} is too short. Add rows, or lower --window, --lags or --horizon.")
    if not np.ptp(series[:trained]):
        sys.exit(f"{args.column} never changes in the training rows, so there is nothing to learn.")
    mean, scale = series[:trained].mean(), series[:trained].std()
    scaled = ((series - mean) / scale)[:, None]

    # futures[t] is what follows scaled[t]. Each training row is a window of the two.
    futures = data.sliding_windows(scaled[:known, 0], 1, args.horizon)[1].T
    inputs, _ = data.sliding_windows(scaled[: trained - args.horizon], args.window, 0)
    targets, _ = data.sliding_windows(futures[: trained - args.horizon], args.window, 0)
    validation = [(scaled[: len(futures), None], futures[trained - 1 :, None])]

    def batches() -> list[tuple]:
        groups: list[np.ndarray] = []
        while len(groups) < 50:  # one pass over a short series makes too few updates for an epoch
            groups += data.bucketed_batches([args.window] * inputs.shape[1], args.batch_size)
        return [(inputs[:, rows], targets[args.window // 4 :, rows]) for rows in groups]

    ts.seed(args.seed)
    model = Forecaster(ForecastCell(args))
    common.fit(args, model, batches, validation, [series[:known], args.window, args.horizon])

    # The test sees the model as it would be served: each value arrives, and a forecast leaves.
    stream = model.stream()
    served = np.array([stream(value[None])[0] for value in scaled])[known - 1 :] * scale + mean
    forecasts = {
        args.cell: served,
        "last value": np.repeat(series[known - 1 :, None], args.horizon, axis=1),
        "autoregression": autoregression(series, known, args.lags, args.horizon),
    }
    report(forecasts, series[known:], args.horizon)
    print(f"After {last}:", *(f"{value:.6g}" for value in served[-1]))
    plot(dates[known:], series[known:], served, args.column, args.out / "forecast.png")


if __name__ == "__main__":
    main()
