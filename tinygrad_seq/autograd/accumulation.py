"""Adding up the gradients that a value gets from each of its uses."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Hashable, Sequence
from types import FunctionType
from typing import Any

from numpy import float32, float64, ndarray

from tinygrad_seq import ops
from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.autograd.operation import Operation, Shape
from tinygrad_seq.autograd.tensor import Tensor

BARE = frozenset((ndarray, float32, float64))  # the usual classes of a gradient


class SparseGradient:
    """A gradient that is zero but for a part, as that of `x[t]` is.

    The engine collects these and makes them dense together. Otherwise a loop over `x[t]` would
    fill an array the size of `x` at every step.
    """

    __slots__ = ()

    def kind(self) -> Hashable:
        """Gradients of one kind can be combined."""
        return type(self).__name__

    @staticmethod
    def combine(parts: Sequence[Any], shape: Shape) -> Any:
        """The sum of `parts`."""
        raise NotImplementedError


class PartialGradient(SparseGradient):
    """A gradient that is absent in places, as in padded rows. It applies rules accordingly."""

    __slots__ = ()

    value: Any  # with zeros there

    def through(self, operation: Operation, out: Any, inputs: Sequence[Any]) -> Any:
        """`operation.backward(self.value, out, *inputs)`."""
        raise NotImplementedError


def plain(grad: Any) -> Any:
    """`grad` with zeros where it is absent."""
    return grad.value if isinstance(grad, PartialGradient) else grad


class Terms:
    """A sum that is not ready: some terms are sparse, or float16, which would soon stop growing."""

    __slots__ = ("dense", "sparse", "variable")

    def __init__(self, variable: Variable, first: Any) -> None:
        self.variable, self.dense = variable, first
        self.sparse: list[SparseGradient] = []

    def add(self, grad: Any) -> None:
        if isinstance(grad, SparseGradient):
            self.sparse.append(grad)
        elif self.dense is None:
            self.dense = grad
        else:
            is_half = self.dense.dtype.itemsize == 2
            self.dense = (self.dense.astype(float32) if is_half else self.dense) + grad

    def total(self) -> Any:
        dense = [] if self.dense is None else [fitted(self.dense, self.variable)]
        return add_up(dense + self.sparse, self.variable.shape)


def accumulate(
    sums: dict[Variable, Any],
    variables: list[Variable],
    grads: Any,
    wanted: Collection[Variable] | None,
    added: list[Any] | None = None,
) -> None:
    """Add what a rule returned to the sums of its inputs, and note each gradient in `added`.

    Only the `wanted` variables get theirs: by default, all that require a gradient.
    """
    position = -1  # `zip` and `enumerate` are slow to start
    for variable in variables:
        position += 1
        if not (variable.requires_grad if wanted is None else variable in wanted):
            continue
        grad = grads[position] if type(grads) is tuple else grads
        if type(grad) is FunctionType:  # the rule put it off, in case it was not needed
            grad = grad()

        if type(grad) is ndarray or not (grad is None or isinstance(grad, SparseGradient)):
            if grad.shape != variable.shape or grad.dtype is not variable.dtype:
                grad = fitted(grad, variable)
            if variable not in sums:
                sums[variable] = grad
            elif type(before := sums[variable]) is not Terms and variable.dtype.itemsize > 2:
                sums[variable] = before + grad
            else:
                _put_off(sums, variable, grad)
        elif grad is not None:
            _put_off(sums, variable, grad)
        if added:
            added[position] = grad


def _put_off(sums: dict[Variable, Any], variable: Variable, grad: Any) -> None:
    if type(terms := sums.get(variable)) is not Terms:
        terms = sums[variable] = Terms(variable, terms)
    terms.add(grad)


def add_up(grads: list[Any], shape: Shape) -> Any:
    """The sum of gradients of any kind. It is partial only if they all are."""
    by_kind: dict[Hashable, list[Any]] = {}
    terms: list[Any] = []
    for grad in grads:
        is_sparse = isinstance(grad, SparseGradient)
        (by_kind.setdefault(grad.kind(), []) if is_sparse else terms).append(grad)
    for alike in by_kind.values():
        terms.append(alike[0].combine(alike, shape))
    return terms[0] if len(terms) == 1 else functools.reduce(operator.add, map(plain, terms))


def fitted(grad: Any, like: Any) -> Any:
    """`grad` with the shape and dtype of the value that it is for."""
    if grad.shape != like.shape:
        grad = unbroadcast(grad, like.shape)
    return grad if grad.dtype == like.dtype else grad.astype(like.dtype)


def unbroadcast(grad: Any, shape: Shape) -> Any:
    """Sum `grad` down to `shape`: a value that was repeated gets the gradient of every repeat."""
    axes = _repeated_axes(shape, grad.shape)
    if isinstance(grad, Tensor):
        total = grad.sum(axes)
    else:
        total = ops.summation.quick_total(grad, axes, grad.ndim == len(shape))
    return total if total.shape == shape else total.reshape(shape)


@functools.lru_cache(maxsize=256)
def _repeated_axes(shape: Shape, broadcast: Shape) -> tuple[int, ...]:
    added = len(broadcast) - len(shape)
    stretched = [axis for axis, size in enumerate(shape, added) if size != broadcast[axis]]
    return (*range(added), *stretched)
