"""Elementwise work on large bare arrays, which generated code does in one threaded pass.

The compiler lives above this package, so it is plugged in here. Without it, NumPy does the work.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.native import float_errors, target
from tinygrad_seq.native.thresholds import FUSED_OPERATION_FROM

# `fuser(formula, operands, largest, summed)` does the work of `fused`, or returns None.
fuser: Callable[[Any, Sequence[Any], np.ndarray, bool], Any] | None = None


def fused(formula: Any, operands: Sequence[Any], least: int, summed: bool = False) -> Any:
    """An elementwise formula on bare arrays, if one of them has `least` elements. Or else None.

    The result is a list of arrays or, if `summed`, the total of the one array, as a Python float.
    The formula is traced only once, so it must be hashable and depend on its operands alone.
    """
    size, largest = least, None
    for operand in operands:  # a repeated number says nothing of the order in memory
        if type(operand) is np.ndarray and operand.size >= size and any(operand.strides):
            size, largest = operand.size, operand
    if largest is None or fuser is None:
        return None
    if not target.is_enabled() or float_errors.are_trapped():
        return None
    return fuser(formula, operands, largest, summed)


def forward(operation: Any, arrays: Sequence[Any]) -> Any:
    """`operation.forward(*arrays)`, for an elementwise operation."""
    found = fused(operation, arrays, FUSED_OPERATION_FROM)
    return found[0] if found else operation.forward(*arrays)


class _Gradient(NamedTuple):
    """What an elementwise operation's rule gives for one input, as a formula."""

    operation: Any
    position: int

    def __call__(self, *arguments: Any) -> Any:
        grads = self.operation.backward(*arguments)
        grad = grads[self.position] if type(grads) is tuple else grads
        return grad() if type(grad) is FunctionType else grad


def backward(operation: Any, grad: Any, out: Any, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """`operation.backward(grad, out, *inputs)`, for an elementwise operation."""
    formulas = [_Gradient(operation, position) for position in range(len(inputs))]
    return tuple([lambda each=each: _gradient(each, grad, out, inputs) for each in formulas])


def _gradient(formula: _Gradient, grad: Any, out: Any, inputs: Sequence[Any]) -> Any:
    found = fused(formula, (grad, out, *inputs), FUSED_OPERATION_FROM)
    if found:
        return found[0]
    if any(grad.strides):
        return formula(grad, out, *inputs)
    # The gradient of a sum is one number, repeated. The rule need not be given the repeats.
    once = formula(grad.flat[0], out, *inputs)
    return once if once is None or once.shape == grad.shape else np.broadcast_to(once, grad.shape)
