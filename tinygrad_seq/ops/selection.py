"""Comparing and choosing."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_seq.autograd.mode import override, varies
from tinygrad_seq.autograd.operation import Keeps, Shorthand, apply
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.native.thresholds import BRANCH_FREE_FROM
from tinygrad_seq.ops.convert import Elementwise, as_tensor, promote, promote_all, typed, unchanged

_BOOLEAN = np.dtype(bool)


@dataclass(eq=False, repr=False, slots=True)
class Logical(Elementwise):
    """A comparison or a bitwise operation. Its result is not a float, so it needs no rule."""

    name: str
    forward: Callable[..., Any]
    differentiable = False


def zeroed(condition: Any, x: Any) -> Any:
    """`np.where(condition, 0, x)`, for use in rules."""
    if type(x) is np.ndarray and x.size >= BRANCH_FREE_FROM and x.dtype.char == "f":
        # NumPy's `where` branches at each element. As an integer, even ∞ times 0 is 0.
        return (x.view(np.int32) * ~condition).view(x.dtype)
    return np.where(condition, typed(0, x), x)


class Where(Elementwise):
    name = "where"
    keeps = Keeps.INPUTS

    def forward(self, condition: Any, a: Any, b: Any) -> Any:
        return np.where(condition, a, b)

    def backward(self, grad: Any, out: Any, condition: Any, a: Any, b: Any) -> Any:
        return (
            None,
            lambda: np.where(condition, grad, typed(0, grad)),
            lambda: zeroed(condition, grad),
        )


class Maximum(Elementwise):
    name = "maximum"
    keeps = Keeps.INPUTS

    def forward(self, a: Any, b: Any) -> Any:
        return np.maximum(a, b)

    def backward(self, grad: Any, out: Any, a: Any, b: Any) -> Any:
        share = np.where(a == b, grad / 2, grad)
        return lambda: zeroed(a < b, share), lambda: zeroed(b < a, share)


class Minimum(Elementwise):
    name = "minimum"
    keeps = Keeps.INPUTS

    def forward(self, a: Any, b: Any) -> Any:
        return np.minimum(a, b)

    def backward(self, grad: Any, out: Any, a: Any, b: Any) -> Any:
        share = np.where(a == b, grad / 2, grad)
        return lambda: zeroed(a > b, share), lambda: zeroed(b > a, share)


@dataclass(unsafe_hash=True, slots=True)
class Clip(Shorthand):
    min: Any
    max: Any
    name = "clip"
    keeps = Keeps.INPUTS

    def forward(self, x: Any) -> Any:
        if self.min is not None:
            x = np.where(_or_nan(x < self.min, self.min), self.min, x)
        if self.max is not None:
            x = np.where(_or_nan(x > self.max, self.max), self.max, x)
        return x

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        grad = grad if self.min is None else zeroed(x < self.min, grad)
        return grad if self.max is None else zeroed(x > self.max, grad)


WHERE, MAXIMUM, MINIMUM = Where(), Maximum(), Minimum()
EQUAL = Logical("equal", operator.eq)
NOT_EQUAL = Logical("not_equal", operator.ne)
LESS = Logical("less", operator.lt)
LESS_EQUAL = Logical("less_equal", operator.le)
GREATER = Logical("greater", operator.gt)
GREATER_EQUAL = Logical("greater_equal", operator.ge)
BITWISE_AND = Logical("bitwise_and", operator.and_)
BITWISE_OR = Logical("bitwise_or", operator.or_)
BITWISE_XOR = Logical("bitwise_xor", operator.xor)
INVERT = Logical("invert", operator.invert)


def comparable(a: Any, b: Any) -> Sequence[Tensor]:
    """`a` and `b` in the dtype in which they are compared."""
    for each in (a, b):
        if isinstance(each, Tensor) and each.array.dtype.kind == "f":
            return promote(a, b)
    # Float32 would confuse large integers with their neighbours.
    with override(default_float=np.dtype(np.float64)):
        try:
            return promote(a, b)
        except OverflowError:  # as in `bytes == -1`
            return promote(a, b, floating=True)


def equal(a: Any, b: Any) -> Tensor:
    """`a == b`."""
    return apply(EQUAL, comparable(a, b))


def not_equal(a: Any, b: Any) -> Tensor:
    """`a != b`."""
    return apply(NOT_EQUAL, comparable(a, b))


def less(a: Any, b: Any) -> Tensor:
    """`a < b`."""
    return apply(LESS, comparable(a, b))


def less_equal(a: Any, b: Any) -> Tensor:
    """`a <= b`."""
    return apply(LESS_EQUAL, comparable(a, b))


def greater(a: Any, b: Any) -> Tensor:
    """`a > b`."""
    return apply(GREATER, comparable(a, b))


def greater_equal(a: Any, b: Any) -> Tensor:
    """`a >= b`."""
    return apply(GREATER_EQUAL, comparable(a, b))


def isnan(x: Any) -> Tensor:
    """Whether each element is NaN."""
    x = as_tensor(x)
    return x != x


def isfinite(x: Any) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return abs(as_tensor(x)) < np.inf


def bitwise_and(a: Any, b: Any) -> Tensor:
    """`a & b`, for booleans or integers."""
    return apply(BITWISE_AND, promote(a, b))


def bitwise_or(a: Any, b: Any) -> Tensor:
    """`a | b`, for booleans or integers."""
    return apply(BITWISE_OR, promote(a, b))


def bitwise_xor(a: Any, b: Any) -> Tensor:
    """`a ^ b`, for booleans or integers."""
    return apply(BITWISE_XOR, promote(a, b))


def invert(x: Any) -> Tensor:
    """`~x`, for booleans or integers."""
    return apply(INVERT, (as_tensor(x),))


def as_condition(x: Any) -> Tensor:
    """`x` as booleans: true where it is not zero."""
    return as_tensor(x, _BOOLEAN)


def as_mask(mask: Any, operation: str) -> Tensor:
    """`mask` as booleans. Weights, or the 0 and −∞ of an additive mask, would be misread."""
    if isinstance(mask, (bool, str)):
        raise TypeError(
            f"{operation} expected a mask third, but got {mask!r}. Give other options by name, as "
            'in reduction="sum".'
        )
    mask = as_tensor(mask)
    if mask.dtype.kind == "f" and not varies(mask):
        values = mask.numpy()
        others = np.extract((values != 0) & (values != 1), values)
        if others.size:
            raise ValueError(
                f"{operation} expected a mask of booleans, or of zeros and ones, but it holds "
                f"{others[0]}. Make it true where an entry counts. To weight classes, pass "
                'weight=. To weight entries, multiply the result of reduction="none".'
            )
    return as_condition(mask)


def where(condition: Any, a: Any, b: Any) -> Tensor:
    """`a` where `condition` holds, and `b` elsewhere."""
    return apply(WHERE, (as_condition(condition), *promote(a, b)))


def maximum(a: Any, b: Any) -> Tensor:
    """The larger of each pair. A tie shares the gradient equally."""
    return apply(MAXIMUM, promote(a, b))


def minimum(a: Any, b: Any) -> Tensor:
    """The smaller of each pair. A tie shares the gradient equally."""
    return apply(MINIMUM, promote(a, b))


def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """`x`, kept between `min` and `max`. At a bound, the gradient goes to `x`. NaN spreads."""
    if not isinstance(x, Tensor):
        x = promote_all([each for each in (x, min, max) if each is not None])[0]
    if min is None and max is None:
        return unchanged(x)
    if x.array.dtype.kind == "f" and _is_plain(min) and _is_plain(max):
        return apply(Clip(min, max), (x,))
    return Clip(min, max).forward(x)


def _is_plain(bound: Any) -> bool:
    return bound is None or (type(bound) in (int, float) and bound == bound)


def _or_nan(beyond: Any, bound: Any) -> Any:
    is_number = isinstance(bound, (int, float)) and bound == bound
    return beyond if is_number else beyond | not_equal(bound, bound)
