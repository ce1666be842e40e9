"""The matrix product."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_seq.autograd.operation import Keeps, Operation, Shape, Shorthand, apply
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.native import large_matmul
from tinygrad_seq.ops.convert import promote


class Matmul(Operation):
    """The product of the last two axes of each input. The other axes broadcast."""

    name = "matmul"
    keeps = Keeps.OTHER_INPUT

    def forward(self, a: Any, b: Any) -> Any:
        return large_matmul.matmul(a, b)

    def backward(self, grad: Any, out: Any, a: Any, b: Any) -> Any:
        if a.ndim > b.ndim == 2:  # one tall product, in place of a sum of many small ones
            return lambda: self(grad, b.mT), lambda: self(_as_rows(a).mT, _as_rows(grad))
        return lambda: self(grad, b.mT), lambda: self(a.mT, grad)

    def infer(self, *inputs: Any) -> tuple[Shape, np.dtype]:
        a, b = inputs
        return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype


def _as_rows(x: Any) -> Any:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


class VectorMatmul(Shorthand, Matmul):
    """A product with a vector, which is a row on the left and a column on the right."""

    keeps = Keeps.INPUTS

    def forward(self, a: Any, b: Any) -> Any:
        shape = a.shape[:-1] if b.ndim == 1 else b.shape[:-2] + b.shape[-1:]
        return MATMUL(*_as_matrices(a, b)).reshape(shape)

    def backward(self, grad: Any, out: Any, a: Any, b: Any) -> Any:
        grad = grad[..., None] if b.ndim == 1 else grad
        grad = grad[..., None, :] if a.ndim == 1 else grad
        of_a, of_b = MATMUL.backward(grad, None, *_as_matrices(a, b))
        return of_a, (lambda: of_b()[:, 0]) if b.ndim == 1 else of_b


def _as_matrices(a: Any, b: Any) -> tuple[Any, Any]:
    b = b.reshape(*b.shape, 1) if b.ndim == 1 else b
    return a.reshape(1, *a.shape) if a.ndim == 1 else a, b


MATMUL, VECTOR_MATMUL = Matmul(), VectorMatmul()


def matmul(a: Any, b: Any) -> Tensor:
    """`a @ b`. As in NumPy, either may be a vector, and leading axes broadcast."""
    a, b = promote(a, b)
    left, right = a.array.shape, b.array.shape
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(_mismatch(left, right))
    if len(left) == 1 or len(right) == 1:
        return apply(VECTOR_MATMUL, (a, b))
    if len(right) > 2 and any(
        n != m and 1 not in (n, m) for n, m in zip(left[-3::-1], right[-3::-1])
    ):
        raise ValueError(
            f"matmul expected leading axes that broadcast together, but got {left} @ {right}; "
            "check the batch sizes"
        )
    return apply(MATMUL, (a, b))


def _mismatch(left: Shape, right: Shape) -> str:
    if not left or not right:
        return f"matmul expected vectors or matrices, but got {left} @ {right}; use * for a scalar"
    expected = right[-2 if len(right) > 1 else 0]
    return (
        f"matmul expected {expected} features on the last axis of its left side, but got "
        f"{left[-1]}, in {left} @ {right}. Make the input's feature size match the weight's, or "
        "transpose one side."
    )


def dot(a: Any, b: Any) -> Tensor:
    """NumPy's `dot`: a product over the last axis of `a` and the second to last of `b`."""
    a, b = promote(a, b)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    if b.ndim <= 2:
        return a @ b
    columns = np.moveaxis(b, -2, 0)
    flat = columns.reshape(len(columns), math.prod(columns.shape[1:]))
    return (a @ flat).reshape(a.shape[:-1] + columns.shape[1:])


def outer(a: Any, b: Any) -> Tensor:
    """The product of every element of `a` with every element of `b`, as a matrix."""
    a, b = promote(a, b)
    return a.reshape(a.size, 1) * b.reshape(1, b.size)
