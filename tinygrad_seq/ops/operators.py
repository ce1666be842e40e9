"""Python's binary operators on a Tensor, which let an operand of another type answer instead."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import numpy as np

from tinygrad_seq.autograd.operation import Operation, apply
from tinygrad_seq.autograd.tensor import Tensor, WeakTensor
from tinygrad_seq.ops import arithmetic, products, selection
from tinygrad_seq.ops.arithmetic import ADD, DIVIDE, MULTIPLY, SUBTRACT
from tinygrad_seq.ops.convert import promote

Operator = Callable[[Tensor, Any], Any]

_USUAL = frozenset((Tensor, WeakTensor, float, int, np.ndarray, np.float32, np.float64))


def _answers(other: Any, reflection: str) -> bool:
    """Whether `other` should compute the result, with its method `reflection`.

    `__array_ufunc__ = None` is NumPy's way to ask for that. Otherwise, what converts to an array,
    as a column of a table does, is data to us: its own method could not keep the gradient.
    """
    kind = type(other)
    if getattr(kind, "__array_ufunc__", True) is None:
        return True
    is_data = hasattr(kind, "__array__") or hasattr(kind, "__array_interface__")
    return not is_data and not isinstance(other, (Number, Sequence)) and hasattr(kind, reflection)


def _calling(function: Operator, reflection: str) -> Operator:
    def operator(self: Tensor, other: Any) -> Any:
        if type(other) not in _USUAL and _answers(other, reflection):
            return NotImplemented
        return function(self, other)

    return operator


def _applying(operation: Operation, reflection: str, floating: bool = False) -> Operator:
    """The same with fewer calls, for the operators that most code is made of."""

    def operator(self: Tensor, other: Any) -> Any:
        if type(other) is Tensor and other.array.dtype is self.array.dtype and not floating:
            return apply(operation, (self, other))
        if type(other) not in _USUAL and _answers(other, reflection):
            return NotImplemented
        return apply(operation, promote(self, other, floating))

    return operator


add = _applying(ADD, "__radd__")
subtract = _applying(SUBTRACT, "__rsub__")
multiply = _applying(MULTIPLY, "__rmul__")
divide = _applying(DIVIDE, "__rtruediv__", floating=True)
floor_divide = _calling(arithmetic.floor_divide, "__rfloordiv__")
remainder = _calling(arithmetic.remainder, "__rmod__")
power = _calling(arithmetic.power, "__rpow__")
matmul = _calling(products.matmul, "__rmatmul__")
bitwise_and = _calling(selection.bitwise_and, "__rand__")
bitwise_or = _calling(selection.bitwise_or, "__ror__")
bitwise_xor = _calling(selection.bitwise_xor, "__rxor__")
less = _calling(selection.less, "__gt__")
less_equal = _calling(selection.less_equal, "__ge__")
greater = _calling(selection.greater, "__lt__")
greater_equal = _calling(selection.greater_equal, "__le__")
