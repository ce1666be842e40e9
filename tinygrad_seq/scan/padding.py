"""Padding and resets, as wrappers around a step. These wrappers define what the options mean."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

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


def with_padding(step: Step) -> Step:
    """`step`, such that a padded row outputs zero and keeps its state.

    Discarding the padded rows' results is not enough. Their gradient is zero, but zero times NaN
    is NaN, and that would reach the weights. Zeroed padding still makes NaN of `x / norm(x)`, and
    another row's values may not suit what the step closes over for this one. So a padded row
    repeats a real step of its own, detached. Only a row that has none borrows a donor's.

    It takes `xs + repeated_inputs + [mask]`. After the state, it carries the one that `step` was
    last given, which starts as `first_state`.
    """

    def padded(inputs: list[Tensor], carried: list[Tensor]) -> Pair:
        real = inputs[-1]
        (x, repeated), (state, last) = halves(inputs[:-1]), halves(carried)
        x = [_by_row(real, own, _stand_in(other, own)) for own, other in zip(x, repeated)]
        given = [_by_row(real, own, _stand_in(other, own)) for own, other in zip(state, last)]
        y, new = step(x, given)
        require_batch_axis(y, len(real))
        y = [_by_row(real, each, ops.as_tensor(0, each.dtype)) for each in y]
        state = [_by_row(real, after, before) for after, before in zip(new, state)]
        return y, state + [ops.hold(each) for each in given]

    return padded


def halves(parts: list[Tensor]) -> Pair:
    return parts[: len(parts) // 2], parts[len(parts) // 2 :]


def repeated_inputs(xs: list[Tensor], mask: np.ndarray, reverse: bool) -> list[Tensor]:
    """At each time, the input of each row's latest real step, or before any, of its first."""
    rows, order = _donors(mask.any(axis=0)), slice(None, None, -1 if reverse else 1)
    real, counts = mask[order], np.arange(len(mask))
    latest = np.maximum.accumulate(np.where(real, counts[:, None], real.argmax(axis=0)[rows]))
    times = counts[order][latest][order]
    return [_stand_in(ops.hold(x)[times, rows], x) for x in xs]


def first_state(state: list[Tensor], mask: np.ndarray) -> list[Tensor]:
    """The state that goes with the first of `repeated_inputs`."""
    return [_stand_in(ops.hold(part)[_donors(mask.any(axis=0))], part) for part in state]


def borrowed(value: Tensor, axis: int, own: np.ndarray) -> Tensor:
    """`value`, in which the rows along `axis` that are not `own` hold their donor's share."""
    rows = ops.swapaxes(value, 0, axis)
    filled = _by_row(wrap(own), rows, _stand_in(rows[_donors(own)], rows))
    return ops.swapaxes(filled, 0, axis)


def _donors(own: Any) -> np.ndarray:
    """For each row, itself if it is `own`, and otherwise the first row that is."""
    return np.where(own, np.arange(len(own)), own.argmax())


def _stand_in(value: Tensor, original: Tensor) -> Tensor:
    """`value` detached, and such that it promotes as `original` does."""
    result = ops.hold(value.astype(original.dtype))
    if type(original) is WeakTensor:
        result.__class__ = WeakTensor
    return result


def require_batch_axis(y: list[Tensor], batch: int) -> None:
    """Raise unless every output has rows for padding to apply to."""
    if any(each.shape[:1] != (batch,) for each in y):
        raise ValueError(
            f"with lengths= or mask=, every output of the step needs the batch axis ({batch}) "
            f"first, but got {describe(y)}. Reduce over the batch after the scan."
        )
