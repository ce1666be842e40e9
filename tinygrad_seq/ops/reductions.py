"""Combining the elements along axes."""

from __future__ import annotations

import builtins
import functools
import math
from dataclasses import dataclass
from typing import Any, Never

import numpy as np

from tinygrad_seq.autograd.mode import thread
from tinygrad_seq.autograd.operation import Keeps, Operation, Shape, Shorthand, apply
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.guesses import refuse_keywords
from tinygrad_seq.ops.axes import broadcasts_to, integers, many_axes, one_axis
from tinygrad_seq.ops.convert import SINGLE, as_tensor, is_half
from tinygrad_seq.ops.elementary import sqrt
from tinygrad_seq.ops.selection import as_condition, as_mask, maximum
from tinygrad_seq.ops.selection import where as select
from tinygrad_seq.ops.shape import BroadcastTo, broadcast_to
from tinygrad_seq.ops.summation import quick_total, running_totals, total


@dataclass(unsafe_hash=True, slots=True)
class Reduction(Operation):
    axes: tuple[int, ...]
    keepdims: bool

    def reduce(self, combine: Any, x: Any) -> Any:
        """Combine the elements of an array along the axes, with a NumPy ufunc."""
        return combine.reduce(x, self.axes, None, None, self.keepdims)

    def restore(self, reduced: Any, x: Any) -> Any:
        """Put the reduced axes back, with size 1, so that `reduced` lines up with `x`."""
        if self.keepdims:
            return reduced
        return reduced.reshape([1 if axis in self.axes else n for axis, n in enumerate(x.shape)])

    def spread(self, reduced: Any, x: Any) -> Any:
        """`reduced`, repeated along the axes to the shape of `x`."""
        return BroadcastTo(x.shape)(self.restore(reduced, x) if reduced.ndim else reduced)

    def totals(self, x: Any) -> Any:
        """The sums along the axes, lined up with `x`. For use in rules."""
        if isinstance(x, Tensor):
            return Sum(self.axes, True)(x)
        return quick_total(x, self.axes, True)


class Sum(Reduction):
    name = "sum"

    def forward(self, x: Any) -> Any:
        return total(x, self.axes, self.keepdims)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return self.spread(grad, x)


class Mean(Shorthand, Reduction):
    name = "mean"

    def forward(self, x: Any) -> Any:
        return Sum(self.axes, self.keepdims)(x) / self._terms(x)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return self.spread(grad / self._terms(x), x)

    def _terms(self, x: Any) -> int:
        return math.prod(map(x.shape.__getitem__, self.axes))


class Extreme(Reduction):
    keeps = Keeps.INPUTS | Keeps.OUTPUT

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        winners = (x == self.restore(out, x)).astype(np.promote_types(x.dtype, SINGLE))
        return winners * (self.restore(grad, x) / self.totals(winners))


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
        return running_totals(x, self.axis)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        backward = (*[slice(None)] * self.axis, slice(None, None, -1))
        return self(grad[backward])[backward]


def widened(x: Any) -> Tensor:
    """`x` in a dtype that its sums fit in."""
    x = x if isinstance(x, Tensor) else as_tensor(x)
    kind = x.array.dtype.kind
    return x if kind == "f" else x.astype(np.uint64 if kind == "u" else np.int64)


def reduction(kind: Any, x: Tensor, axis: Any, keepdims: bool) -> Reduction:
    """The operation of this `kind` for a user's arguments."""
    if axis is not None:
        axis = (axis,) if type(axis) is int else _other_axes(axis, kind.name)
    return _reduction(kind, x.array.shape, axis, bool(keepdims))


def _other_axes(axis: Any, operation: str) -> tuple[int, ...]:
    if isinstance(axis, bool):
        raise TypeError(
            f"expected an axis, but got {axis}. Name the argument: keepdims={axis}, or, for an "
            "unbiased var or std, ddof=1."
        )
    if isinstance(axis, Tensor) and operation in ("max", "min"):
        raise TypeError(
            f"{operation} expected an axis, but got a tensor; to compare two tensors, use "
            f"ts.{operation}imum(a, b)"
        )
    return integers(axis)


@functools.lru_cache(maxsize=256)
def _reduction(kind: Any, shape: Shape, axis: Shape | None, keepdims: bool) -> Reduction:
    axes = tuple(sorted(many_axes(axis, len(shape), kind.name)))
    if kind in (Max, Min, Argmax) and 0 in [shape[each] for each in axes]:
        raise ValueError(
            f"{kind.name} expected at least one element along axes {axes}, but got shape {shape}"
        )
    return kind(axes, keepdims)


def _counting(x: Tensor, where: Any, operation: str) -> Tensor | None:
    """A `where=` argument as a mask of the shape of `x`, or None if everything counts."""
    if where is None or where is True:
        return None
    mask = as_mask(as_tensor(where), operation)
    if not broadcasts_to(mask.shape, x.shape):
        raise ValueError(
            f"{operation} expected where= to broadcast to {x.shape}, but got {mask.shape}. It "
            "lines up from the last axis, so a (time, batch) mask needs one more: mask[..., None]."
        )
    return broadcast_to(mask, x.shape)


def _per_element(total: Tensor, count: Tensor | int) -> Tensor:
    """`total / count`. With nothing to count it is NaN, which no gradient passes through."""
    if not isinstance(count, Tensor):
        return total / builtins.max(count, 0)
    return select(count > 0, total / maximum(count, 1), np.nan)


def _count(x: Tensor, mask: Tensor | None, axis: Any, keepdims: bool, operation: str) -> Any:
    if mask is not None:
        return sum(mask, axis, keepdims)
    if axis is None:
        return x.array.size
    shape = x.array.shape
    return math.prod(map(shape.__getitem__, many_axes(axis, len(shape), operation)))


def sum(
    x: Any, axis: Any = None, keepdims: bool = False, *, where: Any = None, **guesses: Never
) -> Tensor:
    """The sum along `axis`: one axis, a tuple of them, or by default all.

    Only elements count at which `where`, broadcast to `x`, is true. The others may hold anything.
    """
    if guesses:
        refuse_keywords(sum, guesses)
    x = widened(x)
    if where is not None and (mask := _counting(x, where, "sum")) is not None:
        x = select(mask, x, 0)
    return apply(reduction(Sum, x, axis, keepdims), (x,))


def _is_precise(x: Any) -> bool:
    """Whether the mean and the spread of `x` can be computed in its own dtype."""
    return x.array.dtype.kind == "f" and not is_half(x)


def _widely(statistic: Any, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Sums of float16 would overflow, and float32 would confuse large integers."""
    if x.dtype.kind == "f":
        return statistic(x.astype(SINGLE), *arguments, **options).astype(x.dtype)
    dtype = thread.mode.default_float
    wide = np.result_type(x.dtype, dtype, SINGLE)
    return statistic(x.astype(wide), *arguments, **options).astype(dtype)


def mean(
    x: Any, axis: Any = None, keepdims: bool = False, *, where: Any = None, **guesses: Never
) -> Tensor:
    """The mean along `axis`. `where` is as for `sum`, and the mean of no elements is NaN."""
    if guesses:
        refuse_keywords(mean, guesses)
    x = as_tensor(x)
    if not _is_precise(x):
        return _widely(mean, x, axis, keepdims, where=where)
    if where is None:
        return apply(reduction(Mean, x, axis, keepdims), (x,))
    mask = _counting(x, where, "mean")
    return _per_element(sum(x, axis, keepdims, where=mask), _count(x, mask, axis, keepdims, "mean"))


def var(
    x: Any,
    axis: Any = None,
    keepdims: bool = False,
    *,
    ddof: int = 0,
    where: Any = None,
    **guesses: Never,
) -> Tensor:
    """The variance along `axis`. As in NumPy, it divides by the count minus `ddof`.

    `where` is as for `sum`.
    """
    if guesses:
        refuse_keywords(var, guesses)
    x = as_tensor(x)
    if not _is_precise(x):
        return _widely(var, x, axis, keepdims, ddof=ddof, where=where)
    mask = _counting(x, where, "var")
    deviations = x - mean(x, axis, True, where=mask)
    if mask is not None:  # before squaring, whose rule would multiply by a NaN
        deviations = select(mask, deviations, 0)
    count = _count(x, mask, axis, keepdims, "var")
    return _per_element(sum(deviations**2, axis, keepdims), count - ddof)


def std(
    x: Any,
    axis: Any = None,
    keepdims: bool = False,
    *,
    ddof: int = 0,
    where: Any = None,
    **guesses: Never,
) -> Tensor:
    """The square root of `var`. If all the elements are equal, its gradient is 0."""
    if guesses:
        refuse_keywords(std, guesses)
    x = as_tensor(x)
    if not _is_precise(x):
        return _widely(std, x, axis, keepdims, ddof=ddof, where=where)
    variance = var(x, axis, keepdims, ddof=ddof, where=where)
    flat = variance == 0
    return select(flat, 0, sqrt(select(flat, 1, variance)))


def max(x: Any, axis: Any = None, keepdims: bool = False, **guesses: Never) -> Tensor:
    """The largest element along `axis`. Ties share the gradient equally."""
    if guesses:
        refuse_keywords(max, guesses)
    x = as_tensor(x)
    return apply(reduction(Max, x, axis, keepdims), (x,))


def min(x: Any, axis: Any = None, keepdims: bool = False, **guesses: Never) -> Tensor:
    """The smallest element along `axis`. Ties share the gradient equally."""
    if guesses:
        refuse_keywords(min, guesses)
    x = as_tensor(x)
    return apply(reduction(Min, x, axis, keepdims), (x,))


def any(x: Any, axis: Any = None, keepdims: bool = False, **guesses: Never) -> Tensor:
    """Whether any element along `axis` is true."""
    if guesses:
        refuse_keywords(any, guesses)
    return sum(as_condition(x), axis, keepdims) > 0


def all(x: Any, axis: Any = None, keepdims: bool = False, **guesses: Never) -> Tensor:
    """Whether every element along `axis` is true."""
    if guesses:
        refuse_keywords(all, guesses)
    return sum(~as_condition(x), axis, keepdims) == 0


def argmax(x: Any, axis: int | None = None, keepdims: bool = False, **guesses: Never) -> Tensor:
    """The position of the first largest element along `axis`, by default in the flattened `x`."""
    if guesses:
        refuse_keywords(argmax, guesses)
    x = as_tensor(x)
    if axis is None:
        return argmax(x.reshape(-1), 0).reshape((1,) * x.ndim if keepdims else ())
    return apply(reduction(Argmax, x, one_axis(axis, x.ndim, "argmax"), keepdims), (x,))


def argmin(x: Any, axis: int | None = None, keepdims: bool = False, **guesses: Never) -> Tensor:
    """The position of the first smallest element along `axis`."""
    if guesses:
        refuse_keywords(argmin, guesses)
    x = as_tensor(x)
    return argmax(-x if x.dtype.kind == "f" else ~x, axis, keepdims)


def cumsum(x: Any, axis: int | None = None, **guesses: Never) -> Tensor:
    """Running sums along `axis`, or by default of the flattened `x`."""
    if guesses:
        refuse_keywords(cumsum, guesses)
    x = widened(x)
    if axis is None:
        x, axis = x.reshape(-1), 0
    return apply(Cumsum(one_axis(axis, x.ndim, "cumsum")), (x,))
