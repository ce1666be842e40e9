"""A step on flat lists of tensors, and the dtypes of its state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor, WeakTensor, wrap
from tinygrad_seq.capture.trace import Function, Traced
from tinygrad_seq.ir import graph

Pair = tuple[list[Tensor], list[Tensor]]
Step = Callable[[list[Tensor], list[Tensor]], Pair]  # (x, state) -> (y, state)


def flattened(step: Step, inputs: int) -> Function:
    """`step` from one list to one list."""

    def function(arguments: list[Tensor]) -> list[Tensor]:
        y, state = step(arguments[:inputs], arguments[inputs:])
        return y + state

    return function


def as_graph(traced: Traced, inputs: int) -> graph.Step:
    """The trace of a `flattened` step. The keys of its random draws are the last of its xs."""
    xs, state = traced.inputs[:inputs] + traced.keys, traced.inputs[inputs:]
    count = len(traced.outputs) - len(state)
    ys, new_state = traced.outputs[:count], traced.outputs[count:]
    return graph.Step(xs, state, traced.consts, ys, new_state, [], traced.checks)


def number_type(tensor: Tensor) -> tuple[np.dtype, bool]:
    """A tensor's dtype, and whether that yields to another tensor's, as a NumPy array's does."""
    return tensor.array.dtype, type(tensor) is WeakTensor


def with_number_type(tensor: Tensor, dtype: np.dtype, is_weak: bool) -> Tensor:
    """`tensor`, cast if need be."""
    if number_type(tensor) == (dtype, is_weak):
        return tensor
    cast = tensor if tensor.dtype == dtype else tensor.astype(dtype)
    handle = wrap(cast.array, cast.variable())
    handle.__class__ = WeakTensor if is_weak else Tensor
    return handle


def typed_like(model: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, such that it promotes as `model` does."""
    return with_number_type(tensor, *number_type(model))


def widens(old: Any, new: Any) -> bool:
    """Whether a step would see no difference if `old` were cast to the dtype of `new`."""
    is_exact = np.can_cast(old.dtype, new.dtype)
    yields = old.dtype.kind != "f" or type(old) is WeakTensor
    return bool(is_exact or (yields and new.dtype.kind == "f"))
