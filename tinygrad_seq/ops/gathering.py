"""Picking elements by integer indices. The gradient adds back to the places picked."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Never

import numpy as np

from tinygrad_seq.autograd.accumulation import SparseGradient
from tinygrad_seq.autograd.mode import report_read, thread
from tinygrad_seq.autograd.operation import Keeps, Operation, Shape, apply
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.guesses import refuse_keywords
from tinygrad_seq.native import memory
from tinygrad_seq.ops.axes import one_axis
from tinygrad_seq.ops.convert import Elementwise, as_tensor
from tinygrad_seq.ops.shape import broadcast_to, moveaxis
from tinygrad_seq.ops.summation import totals_by_row

_POSITION = np.dtype(np.int64)


@dataclass(unsafe_hash=True, slots=True)
class CheckIndex(Elementwise):
    """Passes on indices that are below `size`, and raises for the others."""

    size: int
    from_end: bool  # whether −1 means the last
    what: str
    name = "check_index"
    differentiable = False

    def forward(self, index: Any) -> Any:
        if index.size:
            # `min` and `max` take four times as long to start.
            lowest, highest = index.item(index.argmin()), index.item(index.argmax())
            if highest >= self.size:
                raise self.error(highest)
            if lowest < (-self.size if self.from_end else 0):
                raise self.error(lowest)
            if lowest < 0:
                return index % self.size
        return index

    def error(self, index: int) -> Exception:
        lowest = -self.size if self.from_end else 0
        return IndexError(
            f"{self.what} {index} is out of range: expected {lowest} to {self.size - 1}. Check the "
            "size, and mask or replace any padding values."
        )


@dataclass(unsafe_hash=True, slots=True)
class Refuse(CheckIndex):
    """Takes 1 for each fault, and so raises wherever an index would: never in padding."""

    kind: type[Exception]

    def error(self, index: int) -> Exception:
        return self.kind(self.what)


def refuse(is_bad: Tensor, kind: type[Exception], message: str) -> Tensor:
    """Raise if any of `is_bad` is true, in compiled code too. Otherwise give zeros."""
    return apply(Refuse(1, False, message, kind), (is_bad.astype(np.int64),))


@dataclass(unsafe_hash=True, slots=True)
class Gather(Operation):
    """`out[a..., i...] = x[a..., index[a..., i...]]`, where `a...` are the first `aligned` axes."""

    aligned: int
    name = "gather"
    keeps = Keeps.OTHER_INPUT

    def forward(self, x: Any, index: Any) -> Any:
        if self.aligned == 0:
            out = memory.empty(index.shape + x.shape[1:], x.dtype)
            index = index.astype(np.intp, copy=False)  # a 32-bit NumPy 2.0 refuses int64
            return x.take(index, 0, out, "clip")  # "raise" would buffer
        if self.aligned == index.ndim == 1:
            return x[np.arange(len(index)), index]
        return x[(*np.indices(index.shape, sparse=True)[: self.aligned], index)]

    def backward(self, grad: Any, out: Any, x: Any, index: Any) -> Any:
        return GatherGradient(grad, index, self.aligned), None


@dataclass(slots=True)
class GatherGradient(SparseGradient):
    grad: Any
    index: Any
    aligned: int

    def kind(self) -> Hashable:
        return self.aligned, self.index.shape

    @staticmethod
    def combine(parts: Sequence[GatherGradient], shape: Shape) -> Any:
        aligned, grad, index = parts[0].aligned, parts[0].grad, parts[0].index
        if len(parts) > 1:
            grad = np.stack([part.grad for part in parts], aligned)
            index = np.stack([part.index for part in parts], aligned)
        return ScatterAdd(aligned, shape[aligned])(grad, index)


@dataclass(unsafe_hash=True, slots=True)
class ScatterAdd(Operation):
    """`out[a..., index[a..., i...]] += values[a..., i...]`, from zeros.

    `size` is the length of the indexed axis.
    """

    aligned: int
    size: int
    name = "scatter_add"
    keeps = Keeps.OTHER_INPUT

    def forward(self, values: Any, index: Any) -> Any:
        leading, trailing = index.shape[: self.aligned], values.shape[index.ndim :]
        shape, groups = (*leading, self.size, *trailing), math.prod(leading)
        if not values.size:
            return np.zeros(shape, values.dtype)
        values = values.reshape(-1, math.prod(trailing))
        return totals_by_row(values, index.reshape(groups, -1), self.size).reshape(shape)

    def backward(self, grad: Any, out: Any, values: Any, index: Any) -> Any:
        return Gather(self.aligned)(grad, index), None


def checked_index(index: Any, size: int, from_end: bool, what: str) -> Tensor:
    """`index` as int64 positions from 0 to `size` − 1. Anything else raises, compiled too."""
    index = as_tensor(index)
    dtype = index.array.dtype
    if dtype.kind not in "iu" and index.size:
        raise TypeError(
            f"each {what} must be an integer, but got dtype {index.dtype}; use .astype(int)"
        )
    if size == 0 and index.size:
        raise IndexError(f"no {what} is valid, because the axis is empty")
    if dtype is not _POSITION:
        # The largest uint64 would turn negative, and count from the end.
        index, from_end = index.astype(_POSITION), from_end and dtype != np.uint64
    return apply(CheckIndex(size, from_end, what), (index,))


def gather(x: Tensor, index: Tensor, aligned: int = 0) -> Tensor:
    """Apply `Gather` to an index that has been checked."""
    return apply(Gather(aligned), (x, index))


def embedding(table: Any, ids: Any) -> Tensor:
    """The rows of `table` that `ids` name. Unlike in `table[ids]`, a negative id is an error."""
    table, ids = as_tensor(table), as_tensor(ids)
    if ids.array.dtype.kind == "f" and table.dtype.kind != "f" and ids.size:
        raise TypeError(
            f"embedding expected integer ids second, but got {ids.dtype}; the table comes first: "
            "embedding(table, ids)"
        )
    return gather(table, checked_index(ids, len(table), False, "embedding id"))


def take_along_axis(x: Any, indices: Any, axis: int | None = -1, **guesses: Never) -> Tensor:
    """For each position along the other axes, the elements along `axis` that `indices` name."""
    if guesses:
        refuse_keywords(take_along_axis, guesses)
    x, indices = as_tensor(x), as_tensor(indices)
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = one_axis(axis, x.ndim, "take_along_axis")
    sizes = [pair for each, pair in enumerate(zip(x.shape, indices.shape)) if each != axis]
    if indices.ndim != x.ndim or any(n != m and 1 not in (n, m) for n, m in sizes):
        raise ValueError(
            f"take_along_axis expected indices shaped like {x.shape} except along axis {axis}, but "
            f"got {indices.shape}; keepdims=True or [..., None] adds a missing axis"
        )
    others = [m if n == 1 else n for n, m in sizes]
    indices = checked_index(indices, x.shape[axis], True, "index")
    x, indices = (
        broadcast_to(moveaxis(each, axis, -1), (*others, each.shape[axis])) for each in (x, indices)
    )
    return moveaxis(gather(x, indices, len(others)), -1, axis)


def one_hot(ids: Any, num_classes: int, dtype: Any = None) -> Tensor:
    """A new last axis that is 1 at each id and 0 elsewhere, float32 by default."""
    ids = checked_index(ids, num_classes, False, "class")
    hot = ids.expand_dims(-1) == np.arange(num_classes)
    return hot.astype(thread.mode.default_float if dtype is None else dtype)


def sequence_mask(lengths: Any, max_length: int | None = None, batch_first: bool = False) -> Tensor:
    """A (time, batch) mask that is true at the steps within each length.

    `max_length` is the size of the time axis, by default the longest length.
    """
    lengths = as_tensor(lengths)
    if max_length is None:
        action = "takes a mask's size from its lengths"
        report_read(lengths, action, "give that size: ts.sequence_mask(lengths, len(xs))")
        max_length = int(lengths.numpy().max(initial=0))
    lengths = checked_index(lengths, max_length + 1, False, "length")
    mask = lengths.expand_dims(-1) > np.arange(max_length)
    return mask if batch_first else moveaxis(mask, -1, 0)
