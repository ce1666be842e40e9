"""The plain loop. This is what `scan` means; compiled code must give the same."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.mode import override, thread
from tinygrad_seq.autograd.operation import apply
from tinygrad_seq.autograd.place import Loop, Scope
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.ops.slicing import Assemble, window_along
from tinygrad_seq.scan.padding import (
    first_arguments,
    require_batch_axis,
    with_empty_rows,
    with_padding,
)
from tinygrad_seq.scan.steps import Pair, Step
from tinygrad_seq.transforms.symbolic_zeros import AtTime


def running_order(loop: Loop) -> Sequence[int]:
    """The time steps that run, in order. A step that is padding in every row does not."""
    times = range(loop.length) if loop.mask is None else np.flatnonzero(loop.mask.any(1)).tolist()
    return times[::-1] if loop.reverse else times


def run_loop(step: Step, xs: list[Tensor], state: list[Tensor], loop: Loop) -> Pair:
    """Call `step` once for each time step, and stack its outputs. At least one step must run."""
    mask, times = loop.mask, running_order(loop)
    if mask is not None and not mask[times[0]].all():
        last = first_arguments(xs, state, mask, loop.reverse)
        if (is_empty := ~mask.any(axis=0)).any():
            step = with_empty_rows(step, is_empty)
    outputs = []
    around = thread.mode.scope
    for time in times:
        with override(scope=Scope(around, loop=loop, step=time)):
            x = [_at(each, time) for each in xs]
            if mask is None or mask[time].all():
                last = x + state
                y, state = step(x, state)
            else:
                y, carried = with_padding(step)([*x, wrap(mask[time])], state + last)
                state, last = carried[: len(state)], carried[len(state) :]
        outputs.append(y)
    if mask is not None:
        require_batch_axis(outputs[0], mask.shape[1])
    return [_stacked(column, times, loop.length) for column in zip(*outputs)], state


def _at(xs: Tensor, time: int) -> Tensor:
    x = apply(AtTime(window_along(xs.shape, 0, time)), (xs,))
    x.name = f"{xs.name or 'x'}[{time}]"
    return x


def _stacked(ys: Sequence[Tensor], times: Sequence[int], length: int) -> Tensor:
    for y, time in zip(ys, times):
        if y.shape != ys[0].shape:
            raise ValueError(
                f"a step must return outputs of one shape, but returned {ys[0].shape} at step "
                f"{times[0]} and {y.shape} at step {time}; pad them to one shape"
            )
    shape = (length, *ys[0].shape)
    windows = tuple(window_along(shape, 0, time) for time in times)
    return apply(Assemble(shape, windows, "stack"), ops.convert.promote_all(ys))
