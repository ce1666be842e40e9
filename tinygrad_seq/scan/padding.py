"""Padding, resets and ends, as wrappers around a step. These define what the options mean."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.operation import Operation, apply
from tinygrad_seq.autograd.tensor import Tensor, WeakTensor
from tinygrad_seq.capture.trace import Trace
from tinygrad_seq.compiler.passes.batch_axis import batch_axes
from tinygrad_seq.ir.graph import Value
from tinygrad_seq.native.float_errors import unless_trapped
from tinygrad_seq.ops.gathering import CheckIndex
from tinygrad_seq.ops.selection import WHERE
from tinygrad_seq.scan.steps import Pair, Step, as_graph, flattened, typed_like, widens
from tinygrad_seq.transforms.symbolic_zeros import SELECT
from tinygrad_seq.tree import describe


def _by_row(choose: Operation, flags: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """The rows of `chosen` where `flags` is true, and those of `other` elsewhere."""
    flags = flags.reshape(flags.shape + (1,) * (chosen.ndim - 1))
    result = apply(choose, (flags, *ops.convert.promote(chosen, other)))
    if type(chosen) is type(other) is WeakTensor:
        result.__class__ = WeakTensor
    return result


def with_resets(step: Step, fresh: list[Tensor]) -> Step:
    """`step` with one more input: for each row, whether to start from the state `fresh`."""

    def resetting(x: list[Tensor], state: list[Tensor]) -> Pair:
        *x, reset = x
        return step(x, [_by_row(WHERE, reset, new, old) for new, old in zip(fresh, state)])

    return resetting


def with_padding(step: Step) -> Step:
    """`step` with one more input: for each row, whether it is real. Others output zero and wait.

    All rows run, so a padded one needs values that suit the step, and whatever that closes over for
    the row. Zeros would not: think of an id, or `x / norm(x)`. So it repeats its latest real step.
    For that, the arguments of the last step are carried after the state: see `first_arguments`.
    """

    def padded(inputs: list[Tensor], carried: list[Tensor]) -> Pair:
        *x, real = inputs
        parts = (len(carried) - len(x)) // 2
        state, last = carried[:parts], carried[parts:]
        given = [_by_row(SELECT, real, a, typed_like(a, b)) for a, b in zip(x + state, last)]
        for each, own in zip(given, x):
            each.name = own.name
        y, new = step(given[: len(x)], given[len(x) :])
        if real.ndim:
            require_batch_axis(y, len(real))
        y = [_by_row(SELECT, real, each, typed_like(each, ops.as_tensor(0))) for each in y]
        state = [typed_like(a, b) if widens(b, a) else b for a, b in zip(new, state)]
        return y, [_by_row(SELECT, real, *pair) for pair in zip(new, state)] + given

    return padded


def with_ending(step: Step, is_masked: bool) -> Step:
    """`step`, whose last output says which rows end. Their later steps are padding.

    After the state it carries which rows are running, how many steps each has taken, and the
    arguments of the last step. If it `is_masked`, its last input says which rows are real.
    """

    def ending(inputs: list[Tensor], carried: list[Tensor]) -> Pair:
        x, ends = inputs[: len(inputs) - is_masked], list[Tensor]()
        parts = (len(carried) - len(x) - 2) // 2
        running, taken, *last = carried[parts:]
        real = running & inputs[-1] if is_masked else running
        y, new = with_padding(without_ends(step, ends))([*x, real], carried[:parts] + last)
        progress = [still_running(running, real, ends[0]), taken + real.astype(taken.dtype)]
        return y, new[:parts] + progress + new[parts:]

    return ending


def without_ends(step: Step, ends: list[Tensor]) -> Step:
    """`step`, which appends its last output to `ends` and returns the others."""

    def plain(x: list[Tensor], state: list[Tensor]) -> Pair:
        y, state = step(x, state)
        ends.append(y[-1])
        return y[:-1], state

    return plain


def still_running(running: Any, real: Any, ends: Any) -> Any:
    """A row can end itself only at a real step. A single boolean ends all rows."""
    return running & ~(ends & real if ends.ndim else ends)


def first_arguments(
    xs: list[Tensor], state: list[Tensor], mask: Any, reverse: bool
) -> list[Tensor]:
    """The input and state of each row's first real step. A row that has none borrows another's."""
    has_steps = mask.any(axis=0)
    rows = np.where(has_steps, np.arange(mask.shape[1]), has_steps.argmax())
    times = len(mask) - 1 - mask[::-1].argmax(axis=0) if reverse else mask.argmax(axis=0)
    firsts = [x[times[rows], rows] for x in xs] + [part[rows] for part in state]
    return list(map(typed_like, xs + state, firsts))


class _Excusing(Trace):
    """Lets a step go on past bad indices, and keeps their errors for later."""

    sees_inside = True  # for the indices of any scan in the step

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[tuple[Value, np.ndarray, Exception]] = []

    def intercept(self, operation: Operation, inputs: Sequence[Tensor]) -> Any:
        if not (isinstance(operation, CheckIndex) and self.varies(inputs[0])):
            return None
        index = inputs[0].array
        try:
            return operation.forward(index)
        except (IndexError, ValueError) as error:
            is_bad = (index >= operation.size) | (index < -operation.size * operation.from_end)
            self.errors.append((self.value(inputs[0]), is_bad, error))
            return operation.forward(np.where(is_bad, 0, index))


def with_empty_rows(step: Step, is_empty: np.ndarray) -> Step:
    """`step`, for a batch in which some rows borrow another's arguments.

    Those may not suit the row's own share of what the step closes over. A NaN there reaches
    nothing. A bad index is forgiven if the step's graph shows that it stays in its row.
    """

    def excused(x: list[Tensor], state: list[Tensor]) -> Pair:
        trace = _Excusing()
        with unless_trapped():
            results = trace.run(flattened(step, len(x)), x + state)
        count = len(results) - len(state)
        if trace.errors:
            axes, _ = batch_axes(as_graph(trace.traced(), len(x)), len(is_empty))
            for index, is_bad, error in trace.errors:
                if index not in axes or np.moveaxis(is_bad, axes[index], 0)[~is_empty].any():
                    raise error
        return results[:count], results[count:]

    return excused


def require_batch_axis(y: Sequence[Any], batch: int) -> None:
    """Raise unless every output has rows for padding to apply to."""
    if any(each.shape[:1] != (batch,) for each in y):
        raise ValueError(
            f"with lengths= or mask=, every output of the step needs the batch axis ({batch}) "
            f"first, but got {describe(y)}. Reduce over the batch after the scan."
        )
