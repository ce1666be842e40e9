"""Arithmetic on corresponding elements."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_seq.autograd.operation import Keeps, apply
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.ops.convert import SINGLE, Elementwise, as_floating, as_tensor, is_half, promote
from tinygrad_seq.ops.gathering import CheckIndex
from tinygrad_seq.ops.selection import minimum, where


class Add(Elementwise):
    name = "add"

    def forward(self, a: Any, b: Any) -> Any:
        return a + b

    def backward(self, grad: Any, out: Any, a: Any, b: Any) -> Any:
        return grad, grad


class Subtract(Elementwise):
    name = "subtract"

    def forward(self, a: Any, b: Any) -> Any:
        return a - b

    def backward(self, grad: Any, out: Any, a: Any, b: Any) -> Any:
        return grad, lambda: -grad


class Multiply(Elementwise):
    name = "multiply"
    keeps = Keeps.OTHER_INPUT

    def forward(self, a: Any, b: Any) -> Any:
        return a * b

    def backward(self, grad: Any, out: Any, a: Any, b: Any) -> Any:
        return lambda: grad * b, lambda: grad * a


class Weigh(Multiply):
    """`x * weight`, where a weight of 0 removes even an infinite `x`. Pictures show a product."""

    def forward(self, x: Any, weight: Any) -> Any:
        return (x if _has_no_infinity(x) else np.where(weight == 0, np.sign(x), x)) * weight

    def backward(self, grad: Any, out: Any, x: Any, weight: Any) -> Any:
        # Beside an infinite x, a gate has saturated, and its slope of 0 must not meet ∞.
        return (
            lambda: grad * weight,
            lambda: grad * (x if _has_no_infinity(x) else np.where(np.isinf(x), 0, x)),
        )


def _has_no_infinity(x: Any) -> bool:
    """A shortcut for bare arrays. A tensor may stand for values that are yet to come."""
    return type(x) is np.ndarray and not np.count_nonzero(np.isinf(x))


class Divide(Elementwise):
    name = "divide"
    keeps = Keeps.INPUTS | Keeps.OUTPUT

    def forward(self, a: Any, b: Any) -> Any:
        return a / b

    def backward(self, grad: Any, out: Any, a: Any, b: Any) -> Any:
        of_a = grad / b
        return of_a, lambda: -of_a * out


class Negative(Elementwise):
    name = "negative"

    def forward(self, x: Any) -> Any:
        return -x

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return -grad


@dataclass(unsafe_hash=True, slots=True)
class Power(Elementwise):
    """A power with a fixed exponent."""

    exponent: float
    name = "power"
    keeps = Keeps.INPUTS

    def forward(self, x: Any) -> Any:
        return x * x if self.exponent == 2 else x**self.exponent

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        if self.exponent == 0:
            return np.zeros_like(grad)
        return grad * self.exponent * (x if self.exponent == 2 else x ** (self.exponent - 1))


class TensorPower(Elementwise):
    name = "tensor_power"
    keeps = Keeps.INPUTS | Keeps.OUTPUT

    def forward(self, a: Any, b: Any) -> Any:
        return a**b

    def backward(self, grad: Any, out: Any, a: Any, b: Any) -> Any:
        # At a = 0 the formulas would give 0 × ∞ where the limit is 0.
        return (
            lambda: grad * b * a ** np.where((a == 0) & (b == 0), 1, b - 1),
            lambda: grad * out * np.log(np.where(a == 0, 1, a)),
        )


class CheckExponent(CheckIndex):
    """Raises for a negative number, in compiled code too."""

    def error(self, index: int) -> Exception:
        return ValueError(
            f"an integer to the power {index} is no integer; make the base a float, as in 2.0 ** n"
        )


class Remainder(Elementwise):
    name = "remainder"
    keeps = Keeps.INPUTS

    def forward(self, a: Any, b: Any) -> Any:
        return a % b

    def backward(self, grad: Any, out: Any, a: Any, b: Any) -> Any:
        return grad, lambda: -grad * (a // b)


class FloorDivide(Elementwise):
    name = "floor_divide"

    def forward(self, a: Any, b: Any) -> Any:
        return a // b

    def backward(self, grad: Any, out: Any, a: Any, b: Any) -> Any:
        return (np.zeros_like(grad),) * 2


class Abs(Elementwise):
    name = "abs"
    keeps = Keeps.INPUTS

    def forward(self, x: Any) -> Any:
        return np.abs(x)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad * np.sign(x)


class Sign(Elementwise):
    name = "sign"

    def forward(self, x: Any) -> Any:
        return np.sign(x)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return np.zeros_like(grad)


class Floor(Elementwise):
    name = "floor"

    def forward(self, x: Any) -> Any:
        return np.floor(x)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return np.zeros_like(grad)


class Round(Floor):
    name = "round"

    def forward(self, x: Any) -> Any:
        return np.rint(x)


ADD, SUBTRACT, MULTIPLY, DIVIDE, NEGATIVE = Add(), Subtract(), Multiply(), Divide(), Negative()
TENSOR_POWER, REMAINDER, FLOOR_DIVIDE = TensorPower(), Remainder(), FloorDivide()
ABS, SIGN, FLOOR, ROUND, WEIGH = Abs(), Sign(), Floor(), Round(), Weigh()
CHECK_EXPONENT = CheckExponent(1, False, "exponent")


def add(a: Any, b: Any) -> Tensor:
    """`a + b`."""
    return apply(ADD, promote(a, b))


def subtract(a: Any, b: Any) -> Tensor:
    """`a - b`."""
    return apply(SUBTRACT, promote(a, b))


def multiply(a: Any, b: Any) -> Tensor:
    """`a * b`."""
    return apply(MULTIPLY, promote(a, b))


def weigh(x: Any, weight: Any) -> Tensor:
    """`x * weight`, with 0 for ∞ × 0."""
    return apply(WEIGH, promote(x, weight, True))


def divide(a: Any, b: Any) -> Tensor:
    """`a / b`."""
    return apply(DIVIDE, promote(a, b, True))


def negative(x: Any) -> Tensor:
    """`-x`."""
    return apply(NEGATIVE, (as_tensor(x),))


def power(x: Any, exponent: Any) -> Tensor:
    """`x ** exponent`. Integers give integers, except under one fixed, negative exponent."""
    if isinstance(exponent, (np.generic, np.ndarray)) and exponent.ndim == 0:
        exponent = as_tensor(exponent).array.item()
    # NaN as a setting would make an operation unequal to itself, and so one trace to the next.
    if not isinstance(exponent, (int, float)) or exponent != exponent:
        x, exponent = _counted(x, exponent)
        if exponent.array.dtype.kind == "i":
            zeros = apply(CHECK_EXPONENT, (minimum(exponent, 0).astype(np.int64),))
            exponent = exponent + zeros.astype(exponent.dtype)  # so that the check comes first
        return apply(TENSOR_POWER, (x, exponent))
    x = as_tensor(x)
    kind = x.array.dtype.kind
    if kind == "b" or (kind != "f" and (isinstance(exponent, float) or exponent < 0)):
        x = as_floating(x)
    return apply(Power(exponent), (x,))


def square(x: Any) -> Tensor:
    """`x ** 2`."""
    return power(x, 2)


def remainder(a: Any, b: Any) -> Tensor:
    """`a % b`, which has the sign of `b`."""
    return apply(REMAINDER, _counted(a, b))


def floor_divide(a: Any, b: Any) -> Tensor:
    """`a // b`. Its gradient is zero."""
    return apply(FLOOR_DIVIDE, _counted(a, b))


def _counted(a: Any, b: Any) -> list[Tensor]:
    return [each.astype(np.int8) if each.dtype.kind == "b" else each for each in promote(a, b)]


def abs(x: Any) -> Tensor:
    """The absolute value. Its gradient at 0 is 0."""
    return apply(ABS, (as_tensor(x),))


def sign(x: Any) -> Tensor:
    """−1, 0 or 1. Its gradient is zero."""
    return apply(SIGN, (as_tensor(x),))


def floor(x: Any) -> Tensor:
    """Round down. Its gradient is zero."""
    x = as_tensor(x)
    return apply(FLOOR, (x,)) if x.dtype.kind == "f" else x


def ceil(x: Any) -> Tensor:
    """Round up. Its gradient is zero."""
    x = as_tensor(x)
    return -floor(-x) if x.dtype.kind == "f" else x


def round(x: Any, decimals: int = 0) -> Tensor:
    """Round to so many decimals, and a half to the even neighbour. Its gradient is zero."""
    x, scale = as_tensor(x), 10 ** operator.abs(operator.index(decimals))
    if x.dtype.kind != "f":
        return x if decimals >= 0 else round(x.astype(np.float64), decimals).astype(x.dtype)
    if decimals == 0:
        return apply(ROUND, (x,))
    if is_half(x):
        return round(x.astype(SINGLE), decimals).astype(x.dtype)
    if decimals < 0:
        return round(x / float(scale)) * float(scale)
    # A number that scaling could take out of range is whole already.
    is_whole = abs(x) > 2.0 ** np.finfo(x.dtype).nmant
    return where(is_whole, round(x), round(where(is_whole, 0, x) * float(scale)) / float(scale))
