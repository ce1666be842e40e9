"""Arrays as the page carries them: small ones whole, large ones as a summary and a heat map."""

from __future__ import annotations

import base64
import math
from typing import Any

import numpy as np

WHOLE = 256  # elements
CORNER = 4  # rows and columns of a larger array that are given as numbers
MAP_ROWS, MAP_COLUMNS = 24, 48
NOT_FINITE = -128  # in a heat map, whose other cells run from -127 to 127


class Arrays:
    """A numbered list of summaries. An array that is added twice is stored once."""

    def __init__(self) -> None:
        self.summaries: list[dict[str, Any]] = []
        self._known: dict[int, tuple[int, Any]] = {}

    def add(self, array: Any) -> int | None:
        if array is None:
            return None
        if id(array) not in self._known:
            # Holding the array keeps its id from being reused.
            self._known[id(array)] = len(self.summaries), array
            self.summaries.append(summary(np.asarray(array)))
        return self._known[id(array)][0]


def norm(*arrays: Any) -> float:
    """The Euclidean norm of all elements, without overflow or underflow in the squares."""
    flat = np.concatenate([np.ravel(array) for array in arrays])
    peak = np.abs(flat).max(initial=0)
    if peak == 0 or not np.isfinite(peak):
        return float(peak)
    flat /= peak
    return float(peak) * math.sqrt(np.square(flat, out=flat).sum(dtype=np.float64))


def summary(array: np.ndarray) -> dict[str, Any]:
    """Numbers are text, because JSON has no NaN. Leading axes are merged into the rows."""
    array = array.astype(np.int8) if array.dtype.kind == "b" else array
    if array.size <= WHOLE:
        return {"shape": array.shape, "numbers": _text(array)}
    table = array.reshape(-1, array.shape[-1])
    table = table if table.dtype.kind == "f" else table.astype(np.float64)
    cells = _pooled(table)
    finite = np.isfinite(cells)
    peak = np.abs(cells[finite]).max(initial=0)
    shades = np.where(finite, np.rint(cells / (peak or 1) * 127), NOT_FINITE).astype(np.int8)
    return {
        "shape": array.shape,
        "corner": [_text(row) for row in table[:CORNER, :CORNER]],
        "statistics": _text(np.array([table.min(), table.max(), norm(table)])),
        "columns": shades.shape[1],
        "shades": base64.b64encode(shades.tobytes()).decode(),
    }


def _text(array: np.ndarray) -> str:
    pattern = "{:.7g}" if array.dtype.kind == "f" else "{}"
    return " ".join(map(pattern.format, array.ravel().tolist()))


def _pooled(table: np.ndarray) -> np.ndarray:
    """Each patch's element of largest size, so that a lone spike or NaN is not averaged away."""
    high = low = table
    for axis, most in enumerate((MAP_ROWS, MAP_COLUMNS)):
        if table.shape[axis] > most:
            stride = -(-table.shape[axis] // most)
            cuts = range(stride, table.shape[axis], stride)
            if axis == 0:  # several times faster than reduceat on a tall table
                high = np.stack([part.max(0) for part in np.split(high, cuts)])
                low = np.stack([part.min(0) for part in np.split(low, cuts)])
            else:
                high = np.maximum.reduceat(high, [0, *cuts], axis)
                low = np.minimum.reduceat(low, [0, *cuts], axis)
    return np.where(high >= -low, high, low).astype(np.float64)
