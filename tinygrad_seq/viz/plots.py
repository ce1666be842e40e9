"""Plots of what `ts.record` collected: gradient norms against time, and heat maps of gates."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any
from unicodedata import east_asian_width

import numpy as np

from tinygrad_seq.check.recording import Recording
from tinygrad_seq.viz.fonts import font_families

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LABELS = 120  # along the time axis; past that, only some of the tokens are shown
_DASHES = ("-", "--", "-.", ":")
_VISIBLE = str.maketrans({"\n": "\\n", "\t": "\\t", "\r": "\\r"})


def plot_gradient_norms(
    recording: Recording, *names: str, ax: Axes | None = None, label: str | None = None
) -> Axes:
    """Plot the size of each recorded gradient against time, on a log scale. Return the axes.

    A point is the Euclidean norm over the features, averaged over the rows that are not padding.
    A gradient of exactly zero leaves a gap, and a cross at the top marks NaN or an infinity.

    Args:
        recording: from `ts.record`, after `backward`.
        names: the keys to plot, by default all.
        ax: axes to add to, so as to compare several models.
        label: the legend's text; with several names, it goes before each.
    """
    keys = _keys("plot_gradient_norms", recording, names)
    curves = [_mean_norms(recording.grads[key], recording.masks[key]) for key in keys]
    if ax is None:
        ax = _pyplot().subplots(figsize=(6.4, 3.6), layout="constrained")[1]
    ax.set_yscale("log", nonpositive="mask")
    for key, norms in zip(keys, curves):
        text = key if label is None else label if len(keys) == 1 else f"{label}: {key}"
        dashes = _DASHES[len(ax.lines) % len(_DASHES)]
        (line,) = ax.plot(norms, dashes, marker="." if len(norms) <= 60 else None, label=text)
        if (broken := np.flatnonzero(~np.isfinite(norms))).size:
            top = {"transform": ax.get_xaxis_transform(), "color": line.get_color()}
            ax.plot(broken, np.full(broken.size, 0.97), "x", **top)  # type: ignore[arg-type]
    ax.set(xlabel="time step", ylabel="gradient norm")
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.grid(True, alpha=0.3)
    for entry in ax.legend().get_texts():
        entry.set(**_as_text(entry.get_text()))
    return ax


def plot_gates(
    recording: Recording,
    *names: str,
    tokens: Sequence[Any] | None = None,
    row: int = 0,
    ax: Any = None,
) -> Any:
    """Draw a heat map of each recorded value, with time across and units down.

    Values from 0 to 1 are drawn on that scale, and signed ones on a scale centred on 0.

    Args:
        recording: from `ts.record`.
        names: the keys to plot, by default all.
        tokens: a label for each time step of the row. A string gives one for each character.
        row: which row of the batch. Its padding is left out.
        ax: axes to draw on, one for each name.

    Returns:
        The axes: one for one name, and otherwise an array of them, as `plt.subplots` gives.
    """
    keys = _keys("plot_gates", recording, names)
    rows = [_one_row(recording, key, row) for key in keys]
    labels = [None if tokens is None else _labels(tokens, real) for _, real in rows]
    if ax is None:
        steps = max(values.shape[1] for values, _ in rows)
        width = 6.4 if tokens is None else max(6.4, 1.8 + 0.17 * min(steps, MAX_LABELS))
        size = width, 0.9 + 1.6 * len(keys)
        ax = _pyplot().subplots(len(keys), figsize=size, layout="constrained")[1]
    panels = np.ravel(ax)
    if len(panels) != len(keys):
        raise ValueError(
            f"plot_gates expected {len(keys)} axes, one for each of {keys}, but got {len(panels)}; "
            "pass as many axes as names"
        )
    for panel, key, (values, _), texts in zip(panels, keys, rows, labels):
        image = panel.imshow(values, aspect="auto", interpolation="nearest", **_colours(values))
        panel.figure.colorbar(image, ax=panel, pad=0.015, aspect=10)
        panel.set_title(key, loc="left", **_as_text(key))
        panel.set_ylabel("unit")
        for axis in (panel.xaxis, panel.yaxis):
            axis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        if texts is not None:
            every = -(-len(texts) // MAX_LABELS)
            rotation = 90 if _would_collide(texts[::every], panel) else 0
            style = _as_text("".join(texts))
            panel.set_xticks(
                range(0, len(texts), every), texts[::every], rotation=rotation, **style
            )
    if tokens is None:
        panels[-1].set_xlabel("time step")
    return ax


def _pyplot() -> Any:
    try:
        import matplotlib.pyplot
    except ImportError as error:
        raise ImportError(
            'plots need matplotlib. Install it with `pip install ".[viz]"` in a clone of '
            "tinygrad_seq, or with `pip install matplotlib`."
        ) from error
    return matplotlib.pyplot


def _keys(plot: str, recording: Recording, names: Sequence[str]) -> list[str]:
    if not isinstance(recording, Recording) or not all(isinstance(name, str) for name in names):
        got = ", ".join(type(each).__name__ for each in (recording, *names))
        raise TypeError(
            f"{plot} expected a recording and then names, but got ({got}). Write "
            f'`with ts.record("f", "h") as rec:` and then `{plot}(rec, "f", "h")`.'
        )
    keys = list(names or recording.values)
    if not keys:
        raise ValueError(
            f"{plot} expected recorded values, but there are none. Name a value with .named(...), "
            "and run it inside the ts.record block."
        )
    return keys


def _mean_norms(grads: np.ndarray, real: np.ndarray) -> np.ndarray:
    # `hypot` does not square, so a vanishing gradient keeps its size.
    features = np.abs(grads, dtype=np.float64).reshape(*real.shape, -1)
    norms = np.hypot.reduce(features, axis=-1).reshape(len(real), -1)
    return norms.sum(axis=1) / np.maximum(real.reshape(norms.shape).sum(axis=1), 1)


def _one_row(recording: Recording, key: str, row: int) -> tuple[np.ndarray, np.ndarray]:
    """The row's real steps as (units, time), and which steps those are."""
    values, masks = recording.values[key], recording.masks[key]
    if masks.shape != values.shape[:2]:  # all rows share it
        values, row = values[:, None], 0
    if values.ndim < 2 or not -values.shape[1] <= row < values.shape[1]:
        raise ValueError(
            f"plot_gates expected {key!r} to be (time, batch, ...) with a row {row}, but its shape "
            f"is {values.shape}; choose another row= or name"
        )
    real = masks[:, row]
    if not real.any():
        raise ValueError(f"plot_gates found only padding in row {row}; choose another row=")
    return values[real, row].reshape(real.sum(), -1).T.astype(np.float64), real


def _labels(tokens: Sequence[Any], real: np.ndarray) -> list[str]:
    texts = [str(token).translate(_VISIBLE) for token in tokens]
    if len(texts) == len(real):
        return [text for text, kept in zip(texts, real) if kept]
    if len(texts) != real.sum():
        raise ValueError(
            f"plot_gates expected {real.sum()} tokens, one for each step of the row, but got "
            f"{len(texts)}; pass the tokens of that row"
        )
    return texts


def _colours(values: np.ndarray) -> dict[str, Any]:
    """Neither scale needs red told from green. NaN is in a colour that neither has."""
    finite = values[np.isfinite(values)]
    largest = float(np.abs(finite).max(initial=0))
    signed = bool((finite < 0).any())
    colours = _pyplot().get_cmap("PuOr_r" if signed else "viridis").with_extremes(bad="magenta")
    return {
        "cmap": colours,
        "vmin": -largest if signed else 0,
        "vmax": largest if signed else max(largest, 1),
    }


def _as_text(text: str) -> dict[str, Any]:
    """Properties that show `text` as it is: not as mathematics, and in fonts that have it."""
    return {"fontfamily": font_families(text), "parse_math": False, "usetex": False}


def _would_collide(labels: list[str], panel: Any) -> bool:
    """Whether level labels would touch. Turned ones are harder to read: 三 looks like 川."""
    ems = [sum(1 if east_asian_width(c) in "WF" else 0.65 for c in label) for label in labels]
    font = panel.xaxis.get_major_ticks(1)[0].label1.get_size()
    room = panel.get_position().width * panel.figure.get_figwidth() * 72 / len(labels)
    return any((left + right) / 2 * font > room for left, right in pairwise(ems))
