"""Arrays as the page carries them: whole while there is room, and the largest as a summary."""

from __future__ import annotations

import base64
import math
from typing import Any, NamedTuple

import numpy as np

FIRST_NUMBERS = 32  # of a summary's first row
MAP_ROWS, MAP_COLUMNS = 24, 48
SHADES = 253  # of a heat map, from the least number to the greatest. Then come −∞, ∞ and NaN.


class Padding(NamedTuple):
    """The rows of the batch that are padding, and the axis of an array along which they lie."""

    axis: int
    rows: tuple[int, ...]


def real_part(array: Any, padding: Padding | None) -> Any:
    """`array` without its padding."""
    return array if padding is None else np.delete(array, padding.rows, padding.axis)


def blank(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Zeros that take no memory."""
    return np.broadcast_to(dtype.type(0), shape)


def norm(*arrays: Any) -> float:
    """The Euclidean norm of all elements, without overflow or underflow in the squares."""
    return math.hypot(*(_norm(np.ravel(array)) for array in arrays))


def _norm(flat: np.ndarray) -> float:
    flat = flat.astype(np.promote_types(flat.dtype, np.float32), copy=False)
    if 1e-24 < (squares := float(np.einsum("i,i", flat, flat))) < math.inf and flat.size < 2**17:
        return math.sqrt(squares)
    peak = np.abs(flat).max(initial=0)
    if peak == 0 or not np.isfinite(peak):
        return float(peak)
    return float(peak) * math.sqrt(np.square(flat / peak).sum(dtype=np.float64))


class Entry:
    """One array, or once it has been reduced, its range and norm and perhaps a heat map."""

    def __init__(self, array: Any, padding: Padding | None) -> None:
        self.array, self.padding, self.shape = array, padding, array.shape
        self.type = np.promote_types(array.dtype, np.float32)
        self._summary: list[float] = []
        self._patch: list[int] | None = None
        self._shades = b""

    def norm(self) -> float:
        """The norm of all but the padding."""
        return self._summary[2] if self._summary else norm(real_part(self.array, self.padding))

    def reduce(self, with_map: bool) -> None:
        """Let go of the array. The range is that of its finite numbers."""
        real = real_part(self.array, self.padding)
        size = norm(real)
        finite = real if math.isfinite(size) else real[np.isfinite(real)]
        low, high = map(float, (finite.min(), finite.max()) if finite.size else [math.nan] * 2)
        self._summary = [low, high, size]
        if size > 1e38:
            self.type = np.dtype(np.float64)
        if with_map:
            table = self._numbers().reshape(-1, self.shape[-1])
            self._summary += table[0, :FIRST_NUMBERS].tolist()
            self._patch = [-(-n // most) for n, most in zip(table.shape, (MAP_ROWS, MAP_COLUMNS))]
            self._shades = _shades(_pooled(table, self._patch), low, high).tobytes()
        self.array = None

    def _numbers(self) -> np.ndarray:
        numbers = np.array(self.array, self.type)
        if self.padding is not None:
            np.moveaxis(numbers, self.padding.axis, 0)[list(self.padding.rows)] = 0
        return numbers

    def layout(self) -> tuple[Any, ...]:
        """All that the page must know to read `packed`. Many entries share it."""
        patch = self._patch and tuple(self._patch)
        return self.shape, self.type == np.float32, not self._summary, self.padding, patch

    def packed(self) -> list[str]:
        """Its numbers, and its heat map if it has one."""
        numbers = np.array(self._summary) if self._summary else self._numbers()
        parts = [numbers.astype("<f4" if self.type == np.float32 else "<f8").tobytes()]
        parts += [self._shades] if self._shades else []
        return [base64.b64encode(part).decode() for part in parts]


class Budget:
    """Room for `size` bytes of whole arrays. When it runs out, all of the largest size are reduced.

    Args:
        always: arrays of up to this many elements stay whole regardless.
        with_maps: whether the reduced ones get heat maps.
    """

    def __init__(self, size: int, always: int, with_maps: bool) -> None:
        self._left, self._always, self._with_maps = size, always, with_maps
        self._whole: dict[int, list[Entry]] = {}
        self._too_large = math.inf

    def entry(self, array: Any, padding: Padding | None = None) -> Entry:
        entry = Entry(array, padding)
        if array.size >= self._too_large:
            entry.reduce(self._with_maps)
            return entry
        self._whole.setdefault(array.size, []).append(entry)
        self._left -= array.size * entry.type.itemsize
        while self._left < 0 and (largest := max(self._whole, default=0)) > self._always:
            self._too_large = largest
            for each in self._whole.pop(largest):
                self._left += largest * each.type.itemsize
                each.reduce(self._with_maps)
        return entry


class Arrays:
    """The numbered arrays of a page. One that is added twice is stored once."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._numbers: dict[Entry, int] = {}
        self._known: dict[tuple[int, Padding | None], tuple[Entry, Any]] = {}

    def entry(self, array: Any, padding: Padding | None = None) -> Entry:
        key = id(array), padding
        if key not in self._known:
            # Holding the array keeps its id from being reused.
            self._known[key] = self._budget.entry(array, padding), array
        return self._known[key][0]

    def number(self, entry: Entry | None) -> int | None:
        return None if entry is None else self._numbers.setdefault(entry, len(self._numbers))

    def add(self, array: Any, padding: Padding | None = None) -> int | None:
        return None if array is None else self.number(self.entry(array, padding))

    def data(self) -> dict[str, Any]:
        """The arrays as page/arrays.js reads them."""
        layouts: dict[tuple[Any, ...], int] = {}
        arrays = [
            [layouts.setdefault(entry.layout(), len(layouts)), *entry.packed()]
            for entry in self._numbers
        ]
        return {"arrays": arrays, "layouts": [_described(*layout) for layout in layouts]}


def _described(shape: Any, single: bool, whole: bool, padding: Any, patch: Any) -> dict[str, Any]:
    padding = padding and padding._asdict()
    return {"shape": shape, "single": single, "whole": whole, "padding": padding, "patch": patch}


def _pooled(table: np.ndarray, patch: list[int]) -> np.ndarray:
    """Each patch's element of largest size, so that a lone spike or NaN is not averaged away."""
    # Splitting is several times faster than reduceat down a tall table.
    bands = np.split(table, range(patch[0], len(table), patch[0]))
    starts = range(0, table.shape[1], patch[1])
    high = np.maximum.reduceat(np.stack([band.max(0) for band in bands]), starts, 1)
    low = np.minimum.reduceat(np.stack([band.min(0) for band in bands]), starts, 1)
    return np.where(high >= -low, high, low).astype(np.float64)


def _shades(cells: np.ndarray, low: float, high: float) -> np.ndarray:
    shades = np.rint((cells - low) / (high - low or 1) * (SHADES - 1)).clip(0, SHADES - 1)
    not_finite = [cells == -np.inf, cells == np.inf, np.isnan(cells)]
    return np.select(not_finite, range(SHADES, SHADES + 3), shades).astype(np.uint8)
