"""Combining the elements along axes."""

from __future__ import annotations

import builtins
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_seq.autograd.nodes import LARGE
from tinygrad_seq.autograd.operation import Keeps, Operation, Shape, apply
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.ops.axes import integers, many_axes, one_axis
from tinygrad_seq.ops.convert import as_floating, as_tensor
from tinygrad_seq.ops.elementary import exp, log, sqrt
from tinygrad_seq.ops.gradient_flow import hold
from tinygrad_seq.ops.selection import as_condition, where
from tinygrad_seq.ops.shape import BroadcastTo
from tinygrad_seq.ops.sweeps import swept


@dataclass(unsafe_hash=True, slots=True)
class Reduction(Operation):
    axes: tuple[int, ...]
    keepdims: bool

    def reduce(self, combine: Any, x: Any) -> Any:
        """Combine the elements of an array along the axes, with a NumPy ufunc."""
        return combine.reduce(x, self.axes, None, None, self.keepdims)

    def restore(self, reduced: Any, x: Any) -> Any:
        """Put the reduced axes back, with size 1, so that `reduced` lines up with `x`."""
        return reduced.reshape([1 if axis in self.axes else n for axis, n in enumerate(x.shape)])


class Sum(Reduction):
    name = "sum"

    def forward(self, x: Any) -> Any:
        if x.size >= LARGE and len(self.axes) == x.ndim and x.dtype == np.float32:
            total = swept(_itself, (x,), LARGE, summed=True)  # in float64
            total = np.float32(x.sum(dtype=np.float64) if total is None else total)
            return total.reshape((1,) * x.ndim) if self.keepdims else total
        return self.reduce(np.add, x)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return BroadcastTo(x.shape)(self.restore(grad, x) if grad.ndim else grad)


def _itself(x: Any) -> Any:
    return x


class Extreme(Reduction):
    keeps = Keeps.INPUTS | Keeps.OUTPUT

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        winners = (x == self.restore(out, x)).astype(x.dtype)
        return winners * (self.restore(grad, x) / winners.sum(self.axes, keepdims=True))


class Max(Extreme):
    name = "max"

    def forward(self, x: Any) -> Any:
        return self.reduce(np.maximum, x)


class Min(Extreme):
    name = "min"

    def forward(self, x: Any) -> Any:
        return self.reduce(np.minimum, x)


class Argmax(Reduction):
    name = "argmax"
    differentiable = False

    def forward(self, x: Any) -> Any:
        return np.argmax(x, self.axes[0], keepdims=self.keepdims).astype(np.int64, copy=False)


@dataclass(unsafe_hash=True, slots=True)
class Cumsum(Operation):
    axis: int
    name = "cumsum"

    def forward(self, x: Any) -> Any:
        return np.cumsum(x, self.axis)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return np.flip(np.cumsum(np.flip(grad, self.axis), self.axis), self.axis)


def _widened(x: Any) -> Tensor:
    """`x` in a dtype that its sums fit in."""
    x = as_tensor(x)
    kind = x.array.dtype.kind
    return x if kind == "f" else x.astype(np.uint64 if kind == "u" else np.int64)


def _reduce(kind: Any, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    axis = None if axis is None else integers(axis)
    return apply(_reduction(kind, x.array.shape, axis, bool(keepdims)), (x,))


@functools.lru_cache(maxsize=256)
def _reduction(kind: Any, shape: Shape, axis: Shape | None, keepdims: bool) -> Reduction:
    axes = tuple(sorted(many_axes(axis, len(shape), kind.name)))
    if kind is not Sum and 0 in [shape[each] for each in axes]:
        raise ValueError(
            f"{kind.name} expected at least one element along axes {axes}, but got shape {shape}"
        )
    return kind(axes, keepdims)


def _count(x: Tensor, axis: Any, operation: str) -> int:
    return math.prod([x.shape[each] for each in many_axes(axis, x.ndim, operation)])


def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The sum along `axis`: one axis, a tuple of them, or by default all."""
    return _reduce(Sum, _widened(x), axis, keepdims)


def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The mean along `axis`."""
    x = as_floating(x)
    if x.dtype.itemsize < 4:  # the sum of many float16 values overflows
        return mean(x.astype(np.float32), axis, keepdims).astype(x.dtype)
    return sum(x, axis, keepdims) / _count(x, axis, "mean")


def var(x: Any, axis: Any = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The variance along `axis`. As in NumPy, it divides by the count minus `ddof`."""
    x = as_floating(x)
    if x.dtype.itemsize < 4:
        return var(x.astype(np.float32), axis, keepdims, ddof=ddof).astype(x.dtype)
    freedom = builtins.max(_count(x, axis, "var") - ddof, 0)
    return sum((x - mean(x, axis, True)) ** 2, axis, keepdims) / freedom


def std(x: Any, axis: Any = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """The square root of `var`. Where all the elements are equal, its gradient is 0."""
    variance = var(x, axis, keepdims, ddof=ddof)
    flat = variance == 0
    return where(flat, 0, sqrt(where(flat, 1, variance)))


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The largest element along `axis`. Ties share the gradient equally."""
    return _reduce(Max, as_tensor(x), axis, keepdims)


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The smallest element along `axis`. Ties share the gradient equally."""
    return _reduce(Min, as_tensor(x), axis, keepdims)


def any(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Whether any element along `axis` is true."""
    return sum(as_condition(x), axis, keepdims) > 0


def all(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Whether every element along `axis` is true."""
    return sum(~as_condition(x), axis, keepdims) == 0


def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first largest element along `axis`, by default in the flattened `x`."""
    x = as_tensor(x)
    if axis is None:
        return argmax(x.reshape(-1), 0).reshape((1,) * x.ndim if keepdims else ())
    return _reduce(Argmax, x, one_axis(axis, x.ndim, "argmax"), keepdims)


def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element along `axis`."""
    x = as_tensor(x)
    return argmax(-x if x.dtype.kind == "f" else ~x, axis, keepdims)


def cumsum(x: Any, axis: int | None = None) -> Tensor:
    """Running sums along `axis`, or by default of the flattened `x`."""
    x = _widened(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    return apply(Cumsum(one_axis(axis, x.ndim, "cumsum")), (x,))


def below_peak(x: Tensor, axis: Any) -> tuple[Tensor, Tensor | float]:
    """`x` minus its maximum along `axis`, which is safe to exponentiate, and that maximum."""
    if x.size == 0:
        return x, 0.0
    peak = max(hold(x), axis, keepdims=True)
    peak = where(abs(peak) == np.inf, 0, peak)
    return x - peak, peak


def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along `axis`, without overflow."""
    x = as_floating(x)
    shifted, peak = below_peak(x, axis)
    total = sum(exp(shifted), axis, keepdims=True)
    nothing = total == 0
    result = where(nothing, -np.inf, log(where(nothing, 1, total)) + peak)
    return result if keepdims else result.squeeze(many_axes(axis, x.ndim, "logsumexp"))
