"""Sums of bare arrays that stay accurate however many terms they have.

A running total rounds at every term. NumPy avoids that only along consecutive memory. Elsewhere
a million float32 terms come out 1% wrong, and a float16 total stops growing after about 2,000.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from tinygrad_seq.native import memory, target
from tinygrad_seq.native.float_errors import DOT_REPORTS_ERRORS, are_trapped
from tinygrad_seq.native.running_sums import running_sums
from tinygrad_seq.native.scatter import add_rows
from tinygrad_seq.native.thresholds import DENSE_BELOW, LARGE, SUMS_BY_ROWS_FROM
from tinygrad_seq.ops.fused import fused

FEW_TERMS = 128  # that float32 may add one after another
FEW_REPEATS = 1024  # the same for a row of a table, where float64 costs more
_FOLDS, _FOLDED_FROM = 16, 1 << 12
_DOUBLE = np.dtype(np.float64)
_add_up: Any = np.add.reduce  # its arguments go by position, which is quicker


def _suffices(dtype: np.dtype, terms: int, few: int = FEW_TERMS) -> bool:
    """Whether a running total of so many terms can be kept in their own dtype."""
    return terms <= (few if dtype.char == "f" else 2) or dtype.char not in "ef"


def total(x: Any, axes: tuple[int, ...], keepdims: bool = False) -> Any:
    """`x.sum(axes, keepdims=keepdims)`, for axes in rising order."""
    dtype = x.dtype
    if dtype.itemsize > 2 and (x.shape[axes[0]] if len(axes) == 1 else x.size) <= FEW_TERMS:
        return _add_up(x, axes, None, None, keepdims)
    if x.size >= LARGE and len(axes) == x.ndim and dtype.char == "f":
        found = fused(_itself, (x,), LARGE, summed=True)  # in float64
        found = np.float32(x.sum(dtype=_DOUBLE) if found is None else found)
        return found.reshape((1,) * x.ndim) if keepdims else found
    is_one_row = len(axes) == x.ndim and x.flags.c_contiguous and dtype.itemsize > 2
    if is_one_row or _suffices(dtype, _terms_in_turn(x, axes)):
        return _add_up(x, axes, None, None, keepdims)
    return _add_up(_folded(x, axes), axes, _DOUBLE, None, keepdims).astype(dtype)


def quick_total(x: Any, axes: tuple[int, ...], keepdims: bool = False) -> Any:
    """`total` but for rounding. A small matrix times ones takes a third of the time of its sum."""
    if x.ndim == 2 and len(axes) == 1 and x.size < DENSE_BELOW and x.dtype.char in "fd":
        terms = x.shape[axes[0]]
        if terms <= FEW_TERMS and DOT_REPORTS_ERRORS:
            if axes[0]:
                return x.dot(_ones((terms, 1) if keepdims else terms, x.dtype.char))
            return _ones((1, terms) if keepdims else terms, x.dtype.char).dot(x)
    return total(x, axes, keepdims)


_ones = functools.cache(np.ones)


def _itself(x: Any) -> Any:
    return x


def _terms_in_turn(x: Any, axes: tuple[int, ...]) -> int:
    """How many terms NumPy would add one after another. It adds a consecutive row in pairs."""
    shape, terms = x.shape, 1
    paired = len(shape) - 1 if x.flags.c_contiguous and x.itemsize > 2 else None
    for axis in axes:
        if axis != paired:
            terms *= shape[axis]
    return terms


def _folded(x: Any, axes: tuple[int, ...]) -> Any:
    """A smaller array with the same sums. Adding a few terms in float32 first is much quicker."""
    axis = axes[0] if len(axes) == 1 else max(axes, key=x.shape.__getitem__)
    length, rest = divmod(x.shape[axis], _FOLDS)
    if x.size < _FOLDED_FROM or x.dtype.char != "f" or not length:
        return x
    x = x.swapaxes(0, axis)
    folded = _add_up(x[rest:].reshape(_FOLDS, length, *x.shape[1:]))
    if rest:
        folded[0] += _add_up(x[:rest])
    return folded.swapaxes(0, axis)


def running_totals(x: Any, axis: int) -> Any:
    """`np.cumsum(x, axis)`."""
    wide = running_dtype(x.dtype, x.shape[axis])
    is_large = x.size >= LARGE and math.prod(x.shape[axis + 1 :]) >= SUMS_BY_ROWS_FROM
    if is_large and x.dtype.char in "fd" and target.is_enabled() and not are_trapped():
        return running_sums(x, axis, wide)
    return x.cumsum(axis) if wide is x.dtype else x.cumsum(axis, wide).astype(x.dtype)


def running_dtype(dtype: np.dtype, terms: int) -> np.dtype:
    """The one in which to keep a running total of so many terms."""
    return dtype if _suffices(dtype, terms) else _DOUBLE


def totals_by_row(values: Any, index: Any, size: int) -> np.ndarray:
    """Add each row of `values` to a table of zeros. Each row of `index` fills `size` rows of it."""
    (groups, count), width = index.shape, values.shape[1]
    table = memory.zeros((groups * size, width), values.dtype)
    rows = index[0] if groups == 1 else (np.arange(groups)[:, None] * size + index).reshape(-1)
    if not _suffices(values.dtype, count, FEW_REPEATS):
        repeats = np.bincount(rows.astype(np.intp, copy=False))
        if not _suffices(values.dtype, repeats.max(), FEW_REPEATS):
            used = np.flatnonzero(repeats)  # often few of a large table's rows
            precise = memory.zeros((len(used), width), _DOUBLE)
            add_rows(precise, np.cumsum(repeats > 0)[rows] - 1, values)
            table[used] = precise
            return table
    add_rows(table, rows, values)
    return table
