"""Rearranging axes."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any, Never

import numpy as np

from tinygrad_seq.autograd.operation import Operation, Shape, apply
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.guesses import for_member, refuse_keywords
from tinygrad_seq.native.thresholds import DENSE_BELOW
from tinygrad_seq.ops.axes import broadcasts_to, integers, many_axes, one_axis
from tinygrad_seq.ops.convert import as_tensor, unchanged


@dataclass(unsafe_hash=True, slots=True)
class Reshape(Operation):
    shape: Shape
    name = "reshape"

    def forward(self, x: Any) -> Any:
        return x.reshape(self.shape)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad.reshape(x.shape)


@dataclass(unsafe_hash=True, slots=True)
class Transpose(Operation):
    axes: tuple[int, ...]
    name = "transpose"

    def forward(self, x: Any) -> Any:
        return x.transpose(self.axes)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad.transpose(_inverse(self.axes))


@functools.lru_cache(maxsize=64)
def _inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


@dataclass(unsafe_hash=True, slots=True)
class BroadcastTo(Operation):
    shape: Shape
    name = "broadcast_to"

    def forward(self, x: Any) -> Any:
        # np.broadcast_to takes two microseconds, and its view slows the next operation.
        if x.size == 1:  # as for the gradient of a loss
            return np.ndarray(self.shape, x.dtype, np.array(x), 0, (0,) * len(self.shape))
        if math.prod(self.shape) < DENSE_BELOW and any(x.strides):
            out = np.empty(self.shape, x.dtype)
            out[...] = x
            return out
        return np.broadcast_to(x, self.shape)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad  # the engine sums it back


def _rearranged(x: Any, plan: Any, *arguments: Any) -> Tensor:
    """Apply the operation that `plan(x.shape, *arguments)` gives, unless that is None."""
    x = as_tensor(x)
    operation = _planned(plan, x.array.shape, arguments)
    return unchanged(x) if operation is None else apply(operation, (x,))


@functools.lru_cache(maxsize=1024)  # checking the arguments takes longer than the operation
def _planned(plan: Any, shape: Shape, arguments: tuple[Any, ...]) -> Operation | None:
    return plan(shape, *arguments)


def reshape(x: Any, shape: Any) -> Tensor:
    """The same elements in another shape. One size may be −1, for whatever is left."""
    return _rearranged(x, _reshaping, integers(shape))


def _reshaping(shape: Shape, asked: Shape) -> Reshape | None:
    count, sizes = math.prod(shape), asked
    if asked.count(-1) == 1 and 0 not in asked:
        sizes = tuple([count // -math.prod(asked) if size == -1 else size for size in asked])
    if math.prod(sizes) != count or min(sizes, default=0) < 0:
        raise ValueError(
            f"reshape expected a shape with the {count} elements of {shape}, but got {asked}; "
            "check the sizes, or use -1 for one of them"
        )
    return None if sizes == shape else Reshape(sizes)


def transpose(x: Any, axes: Any = None, *guesses: Never) -> Tensor:
    """`x` with its axes in the given order, by default reversed."""
    if guesses:
        raise TypeError(f"transpose expected one tuple of axes. {for_member('ts.transpose')}")
    return _rearranged(x, _transposing, None if axes is None else integers(axes))


def _transposing(shape: Shape, axes: Any) -> Transpose | None:
    original = tuple(range(len(shape)))
    order = original[::-1] if axes is None else many_axes(axes, len(shape), "transpose")
    if len(order) != len(shape):
        raise ValueError(
            f"transpose expected an order for all {len(shape)} axes of shape {shape}, but got "
            f"{axes}; to exchange two axes, use swapaxes"
        )
    return None if order == original else Transpose(order)


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged."""
    return _rearranged(x, _swapping, operator.index(axis1), operator.index(axis2))


def _swapping(shape: Shape, *axes: int) -> Transpose | None:
    first, second = (one_axis(axis, len(shape), "swapaxes") for axis in axes)
    order = list(range(len(shape)))
    order[first], order[second] = second, first
    return _transposing(shape, order)


def moveaxis(x: Any, source: Any, destination: Any) -> Tensor:
    """`x` with some axes moved, and the rest in their order."""
    return _rearranged(x, _moving, integers(source), integers(destination))


def _moving(shape: Shape, source: Shape, destination: Shape) -> Transpose | None:
    moved, places = (many_axes(each, len(shape), "moveaxis") for each in (source, destination))
    order = [axis for axis in range(len(shape)) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return _transposing(shape, order)


def expand_dims(x: Any, axis: Any, **guesses: Never) -> Tensor:
    """`x` with a new axis of size 1 at each given position."""
    if guesses:
        refuse_keywords(expand_dims, guesses)
    return _rearranged(x, _expanding, integers(axis))


def _expanding(shape: Shape, axes: Shape) -> Reshape | None:
    sizes = list(shape)
    for position in sorted(many_axes(axes, len(shape) + len(axes), "expand_dims")):
        sizes.insert(position, 1)
    return _reshaping(shape, tuple(sizes))


def squeeze(x: Any, axis: Any = None, **guesses: Never) -> Tensor:
    """`x` without the given axes of size 1, by default all of them."""
    if guesses:
        refuse_keywords(squeeze, guesses)
    return _rearranged(x, _squeezing, axis if axis is None or type(axis) is int else integers(axis))


def _squeezing(shape: Shape, axis: Any) -> Reshape | None:
    axes = many_axes(axis, len(shape), "squeeze")
    if axis is not None and any(shape[each] != 1 for each in axes):
        raise ValueError(f"squeeze expected size 1 along axis {axis}, but got shape {shape}")
    kept = [size for each, size in enumerate(shape) if size != 1 or each not in axes]
    return _reshaping(shape, tuple(kept))


def broadcast_to(x: Any, shape: Any) -> Tensor:
    """`x`, repeated to fill `shape`."""
    return _rearranged(x, _broadcasting, integers(shape))


def _broadcasting(shape: Shape, sizes: Shape) -> BroadcastTo | None:
    if not broadcasts_to(shape, sizes) or min(sizes, default=0) < 0:
        raise ValueError(
            f"broadcast_to cannot stretch shape {shape} to {sizes}: counting from the last axis, "
            "each size must be equal or 1"
        )
    return None if sizes == shape else BroadcastTo(sizes)
