"""Padding and resets, as wrappers around a step. These wrappers define what the options mean."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.tensor import Tensor, WeakTensor, wrap
from tinygrad_seq.tree import describe

if TYPE_CHECKING:
    from tinygrad_seq.scan.arguments import Step

Pair = tuple[list[Tensor], list[Tensor]]


def _by_row(flags: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """The rows of `chosen` where `flags` is true, and those of `other` elsewhere."""
    result = ops.where(flags.reshape(flags.shape + (1,) * (chosen.ndim - 1)), chosen, other)
    if type(chosen) is type(other) is WeakTensor:
        result.__class__ = WeakTensor
    return result


def with_resets(step: Step, fresh: list[Tensor]) -> Step:
    """`step` with one more input: for each row, whether to start from the state `fresh`."""

    def resetting(x: list[Tensor], state: list[Tensor]) -> Pair:
        *x, reset = x
        return step(x, [_by_row(reset, new, old) for new, old in zip(fresh, state)])

    return resetting


def padding_inputs(mask: np.ndarray) -> list[Tensor]:
    """The inputs that `with_padding` adds: the mask, and at each step a row that is not padding."""
    return [wrap(mask), wrap(mask.argmax(axis=1) if mask.size else np.zeros(len(mask), np.int64))]


def with_padding(step: Step) -> Step:
    """`step`, such that a padded row outputs zero and keeps its state.

    Discarding the padded rows' results is not enough. Their gradient is zero, but zero times NaN
    is NaN, and that would reach the weights. Zeroed padding still makes NaN of `x / norm(x)`. So
    padded rows compute on a detached copy of a real row.
    """

    def padded(x: list[Tensor], state: list[Tensor]) -> Pair:
        *x, real, donor = x

        def safe(value: Tensor) -> Tensor:
            stand_in = ops.hold(value)[donor]
            if type(value) is WeakTensor:
                stand_in.__class__ = WeakTensor
            return _by_row(real, value, stand_in)

        y, new = step([safe(each) for each in x], [safe(each) for each in state])
        require_batch_axis(y, len(real))
        y = [_by_row(real, each, ops.as_tensor(0, each.dtype)) for each in y]
        return y, [_by_row(real, after, before) for after, before in zip(new, state)]

    return padded


def require_batch_axis(y: list[Tensor], batch: int) -> None:
    """Raise unless every output has rows for padding to apply to."""
    if any(each.shape[:1] != (batch,) for each in y):
        raise ValueError(
            f"with lengths= or mask=, every output of the step needs the batch axis ({batch}) "
            f"first, but got {describe(y)}. Reduce over the batch after the scan."
        )
