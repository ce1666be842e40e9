"""Formulas that treat each row, or each element, by itself.

On large tensors NumPy would pass through memory once for each operation of such a formula. The
compiler can run it in one pass instead. It lives above this package, so it plugs itself in here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.autograd.nodes import LARGE as LARGE
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.native import target

LARGE_FOR_ONE_OPERATION = 4 * LARGE

# Takes tensors, and returns one tensor or a tuple of them. It is pure, and closes over nothing that
# needs a gradient.
Formula = Callable[..., Any]

# `accelerator(formula, tensors, leading, width)` returns the formula's result, or None to decline.
accelerator: Callable[[Formula, Sequence[Tensor], int, int | None], Any] | None = None
# `sweeper(formula, operands, largest, summed)` likewise.
sweeper: Callable[[Any, Sequence[Any], np.ndarray, bool], Any] | None = None


def by_rows(formula: Formula, tensors: Sequence[Tensor], leading: int) -> Any:
    """`formula(*tensors)`, where it does the same at each position of the `leading` first axes."""
    if accelerator and tensors[0].array.size >= LARGE and leading:
        result = accelerator(formula, tensors, leading, None)
        if result is not None:
            return result
    return formula(*tensors)


def by_elements(formula: Formula, tensors: Sequence[Tensor]) -> Any:
    """`formula(*tensors)`, where it is elementwise and the tensors have one shape."""
    first = tensors[0].array
    if accelerator and first.size >= LARGE:
        # Rows of a power of two, where possible, so that few shapes need code of their own.
        width = math.gcd(first.size, 256)
        if width < 32:
            return by_rows(formula, tensors, first.ndim - 1)
        result = accelerator(formula, tensors, first.ndim, width)
        if result is not None:
            return result
    return formula(*tensors)


def swept(formula: Any, operands: Sequence[Any], least: int, summed: bool = False) -> Any:
    """An elementwise formula on bare arrays, if one of them has `least` elements. Or else None.

    The result is a list of arrays or, if `summed`, the total of the one array, as a Python float.
    The formula is traced only once, so it must be hashable and depend on its operands alone.
    """
    size, largest = least, None
    for operand in operands:  # a repeated number says nothing of the order in memory
        if type(operand) is np.ndarray and operand.size >= size and any(operand.strides):
            size, largest = operand.size, operand
    if largest is None or sweeper is None:
        return None
    if not (target.compiles_by_default() and target.available()):
        return None
    return sweeper(formula, operands, largest, summed)


def forward(operation: Any, arrays: Sequence[Any]) -> Any:
    """`operation.forward(*arrays)`, for an elementwise operation."""
    found = swept(operation, arrays, LARGE_FOR_ONE_OPERATION)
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
    found = swept(formula, (grad, out, *inputs), LARGE_FOR_ONE_OPERATION)
    if found:
        return found[0]
    if any(grad.strides):
        return formula(grad, out, *inputs)
    # The gradient of a sum is one number, repeated. The rule need not be given the repeats.
    once = formula(grad.flat[0], out, *inputs)
    return once if once is None or once.shape == grad.shape else np.broadcast_to(once, grad.shape)
