"""NumPy's `x[key]`, built from a slice and a gather."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.autograd.mode import report_read, varies
from tinygrad_seq.autograd.operation import Shape, apply
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.ops.convert import as_tensor, unchanged
from tinygrad_seq.ops.gathering import checked_index, gather
from tinygrad_seq.ops.shape import broadcast_to, moveaxis, reshape
from tinygrad_seq.ops.slicing import Slice

_BOUNDS = {int, type(None)}


class Picks(NamedTuple):
    """Index arrays for some axes of a tensor, as one index into the rows of a table."""

    shape: Shape  # of the tensor
    axes: list[int]
    aligned: int  # as for `Gather`
    rows: Tensor
    start: int  # where the axes of `rows` go in the result

    @property
    def others(self) -> Shape:
        return tuple([size for axis, size in enumerate(self.shape) if axis not in self.axes])

    @property
    def table_shape(self) -> Shape:
        sizes = [self.shape[axis] for axis in self.axes]
        return (*sizes[: self.aligned], math.prod(sizes[self.aligned :]), *self.others)

    @property
    def result_shape(self) -> Shape:
        return self.others[: self.start] + self.rows.shape + self.others[self.start :]

    def to_table(self, x: Tensor) -> Tensor:
        return reshape(moveaxis(x, self.axes, range(len(self.axes))), self.table_shape)

    def from_table(self, table: Tensor) -> Tensor:
        unmerged = reshape(table, (*[self.shape[axis] for axis in self.axes], *self.others))
        return moveaxis(unmerged, range(len(self.axes)), self.axes)

    def to_front(self, result: Tensor) -> Tensor:
        rank = self.rows.ndim
        return moveaxis(result, range(self.start, self.start + rank), range(rank))

    def from_front(self, picked: Tensor) -> Tensor:
        rank = self.rows.ndim
        places = range(self.start, self.start + rank)
        return moveaxis(picked, range(rank), places) if self.start else picked


def index(x: Any, key: Any) -> Tensor:
    """`x[key]`, for any key that NumPy takes."""
    x = x if isinstance(x, Tensor) else as_tensor(x)
    if isinstance(key, (Tensor, np.ndarray)) and key.dtype.kind == "i" and x.array.ndim:
        return gather(x, checked_index(key, x.array.shape[0], True, "index"))  # rows need no plan
    cut, shape, picks = locate(x.array.shape, key)
    x = unchanged(x) if cut is None else apply(cut, (x,))
    x = x if x.array.shape == shape else reshape(x, shape)
    if picks is None:
        return x
    return picks.from_front(gather(picks.to_table(x), picks.rows, picks.aligned))


def locate(sizes: Shape, key: Any) -> tuple[Slice | None, Shape, Picks | None]:
    """What `key` reads: a slice, its shape with the new axes, and what arrays pick from that."""
    key = key if isinstance(key, tuple) else (key,)
    plain = _plain(key)
    if plain is not None:
        return _plain_plan(sizes, plain)
    parts = [normalised(part) for part in key]
    cut, shape, arrays = _plan(sizes, parts)
    if not arrays:
        return cut, shape, None
    # Beside an array, NumPy treats an integer as one more array.
    picking = [n for n, part in enumerate(parts) if isinstance(part, (Tensor, int))]
    return cut, shape, _picks(shape, arrays, in_place=picking[-1] - picking[0] + 1 == len(picking))


def _plain(key: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A hashable form of `key`, if it holds only Python integers, their slices, None and `...`."""
    parts = []
    for part in key:
        if type(part) is slice:
            start, stop, step = part = part.start, part.stop, part.step
            if not (type(start) in _BOUNDS and type(stop) in _BOUNDS and type(step) in _BOUNDS):
                return None
        elif not (type(part) is int or part is None or part is Ellipsis):
            return None
        parts.append(part)
    return tuple(parts)


@functools.lru_cache(maxsize=1024)
def _plain_plan(shape: Shape, key: tuple[Any, ...]) -> tuple[Slice | None, Shape, None]:
    parts = [slice(*part) if type(part) is tuple else part for part in key]
    return *_plan(shape, parts)[:2], None


def _plan(sizes: Shape, parts: list[Any]) -> tuple[Slice | None, Shape, dict[int, Tensor]]:
    """The slice to take, its shape with the new axes, and the arrays that index axes of that."""
    has_arrays = any(isinstance(part, Tensor) for part in parts)
    window: list[int | range] = []
    shape: list[int] = []
    picks: dict[int, Tensor] = {}
    for part in without_ellipsis(parts, sizes):
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            taken = range(sizes[len(window)])[part]
            window.append(taken)
            shape.append(len(taken))
        elif isinstance(part, int) and not has_arrays:
            window.append(_position(part, len(window), sizes))
        else:
            part = as_tensor(part)
            indexed = sizes[len(window) : len(window) + _axes_used(part)]
            window += map(range, indexed)
            for size, positions in zip(indexed or (1,), _positions(part, indexed)):
                picks[len(shape)] = positions
                shape.append(size)
    whole = window == list(map(range, sizes))
    return None if whole else Slice(tuple(window)), tuple(shape), picks


def normalised(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    if isinstance(part, (int, np.integer)) and not isinstance(part, bool):
        return int(part)
    if isinstance(part, (Tensor, np.ndarray, list, tuple, range, bool, np.bool_)):
        part = as_tensor(part)
        if part.dtype.kind != "f" or part.size == 0:
            return part
    raise IndexError(
        "an index must be made of integers, slices, None, ..., and integer or boolean arrays, "
        f"but got {getattr(part, 'dtype', type(part).__name__)}"
    )


def _axes_used(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return part.ndim if isinstance(part, Tensor) and part.dtype.kind == "b" else 1


def without_ellipsis(parts: list[Any], shape: Shape) -> list[Any]:
    left = len(shape) - sum(map(_axes_used, parts))
    ellipses = [n for n, part in enumerate(parts) if part is Ellipsis]
    if left < 0:
        raise IndexError(
            f"shape {shape} has {len(shape)} axes, but {len(shape) - left} were indexed"
        )
    if len(ellipses) > 1:
        raise IndexError("an index can have only one `...`")
    at = ellipses[0] if ellipses else len(parts)
    return [*parts[:at], *[slice(None)] * left, *parts[at + 1 :]]


def _position(part: int, axis: int, shape: Shape) -> int:
    if not -shape[axis] <= part < shape[axis]:
        raise IndexError(f"index {part} is out of range for axis {axis} of shape {shape}")
    return part % shape[axis]


def _positions(part: Tensor, sizes: tuple[int, ...]) -> list[Tensor]:
    """An array of positions for each axis that `part` indexes."""
    if part.dtype.kind != "b":
        return [checked_index(part, sizes[0], True, "index")]
    action = "indexes with a mask, so a shape depends on values"
    report_read(part, action, "use ts.where to keep the shape")
    if part.shape != sizes:
        raise IndexError(f"expected a boolean index of shape {sizes}, but got {part.shape}")
    return [wrap(each.astype(np.int64)) for each in np.atleast_1d(part.numpy()).nonzero()]


def _picks(sizes: Shape, arrays: dict[int, Tensor], in_place: bool) -> Picks:
    """The arrays' own axes replace those that they index if `in_place`, or else come first."""
    axes, indices = list(arrays), list(arrays.values())
    try:
        shape = np.broadcast_shapes(*[each.shape for each in indices])
    except ValueError:
        shapes = " and ".join(str(each.shape) for each in indices)
        raise IndexError(f"index arrays must broadcast together, but got {shapes}") from None

    # In `x[arange(batch), i]` each row reads only itself, and the compiler gains from knowing so.
    aligned = int(len(indices) > 1 and _counts_rows(indices[0], sizes[axes[0]], shape))
    flat = indices[aligned]
    for axis, each in zip(axes[aligned + 1 :], indices[aligned + 1 :]):
        flat = flat * sizes[axis] + each
    return Picks(sizes, axes, aligned, broadcast_to(flat, shape), axes[0] if in_place else 0)


def _counts_rows(index: Tensor, rows: int, shape: tuple[int, ...]) -> bool:
    return (
        shape[:1] == (rows,)
        and index.shape == (rows, *[1] * (len(shape) - 1))
        and not varies(index)
        and not np.count_nonzero(index.numpy().reshape(-1) != np.arange(rows))
    )
