"""The plain loop. This is what `scan` means; compiled code must give the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.mode import is_traced, override, report_read, thread
from tinygrad_seq.autograd.operation import apply
from tinygrad_seq.autograd.place import Loop, Scope
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.ops.slicing import Assemble, as_key, window_along
from tinygrad_seq.scan.padding import (
    first_arguments,
    require_batch_axis,
    still_running,
    with_empty_rows,
    with_padding,
    without_ends,
)
from tinygrad_seq.scan.steps import Pair, Step
from tinygrad_seq.transforms.symbolic_zeros import AtTime


class EndedEarly(Assemble):
    """The outputs of a scan with `until=`. Fresh zeros take no time until somebody reads them."""

    def forward(self, *pieces: Any) -> Any:
        out = np.zeros(self.shape, pieces[0].dtype)
        for window, piece in zip(self.windows, pieces):
            out[as_key(window)] = piece
        return out


def running_order(loop: Loop) -> Sequence[int]:
    """The time steps that run, in order. A step that is padding in every row does not."""
    times = range(loop.length) if loop.mask is None else np.flatnonzero(loop.mask.any(1)).tolist()
    return times[::-1] if loop.reverse else times


def in_order(loop: Loop, by_time: np.ndarray) -> np.ndarray:
    """An array along time, with the step that runs first in front."""
    return by_time[::-1] if loop.reverse else by_time


def steps_to_last_real(loop: Loop) -> np.ndarray | int:
    """For each row, how many time steps it takes to get past the last real one."""
    if loop.mask is None:
        return loop.length
    return (loop.length - in_order(loop, loop.mask)[::-1].argmax(0)) * loop.mask.any(0)


class Ending:
    """Follows which rows have ended. Its `loop` has a mask that is filled in step by step."""

    def __init__(self, loop: Loop, xs: list[Tensor], state: list[Tensor]) -> None:
        self.ends: list[Tensor] = []
        self.running: Any = np.True_
        self.given, self.reach = loop.mask, steps_to_last_real(loop)
        self.loop = Loop(loop.length, loop.reverse, None)
        batch = {x.shape[1:2] for x in xs} | {part.shape[:1] for part in state}
        if loop.mask is not None:
            self.loop.mask = np.zeros(loop.mask.shape, bool)
        elif len(batch) == 1 and () not in batch:
            self.loop.mask = np.zeros((loop.length, *batch.pop()), bool)

    def begin(self, time: int) -> Any:
        """The rows that are real at this step."""
        self.real = self.running if self.given is None else self.running & self.given[time]
        if self.loop.mask is not None:
            self.loop.mask[time] = self.real
        return self.real

    def is_over(self, time: int) -> bool:
        self.running = still_running(self.running, self.real, self.ends[-1].array)
        passed = self.loop.length - time if self.loop.reverse else time + 1
        return not np.any(self.running & (passed < self.reach))

    def report(self) -> None:
        """Tell a trace around the loop that Python has looked at the ends."""
        if is_traced():
            action = "runs a scan with until= as a Python loop"
            report_read(ops.stack(self.ends), action, "let that scan compile")


def run_loop(
    step: Step, xs: list[Tensor], state: list[Tensor], loop: Loop, ending: Ending | None = None
) -> Pair:
    """Call `step` once for each time step, and stack its outputs. At least one step must run.

    With an `ending`, the step's last output says which rows end.
    """
    mask, times = loop.mask, running_order(loop)
    if ending:
        step, loop = without_ends(step, ending.ends), ending.loop
    if mask is not None and not mask[times[0]].all():
        last = first_arguments(xs, state, mask, loop.reverse)
        if (is_empty := ~mask.any(axis=0)).any():
            step = with_empty_rows(step, is_empty)
    outputs = []
    around = thread.mode.scope
    for time in times:
        real = None if mask is None else mask[time]
        if ending:
            real = ending.begin(time)
        with override(scope=Scope(around, loop=loop, step=time)):
            x = [_at(each, time) for each in xs]
            if real is None or real.all():
                last = x + state
                y, state = step(x, state)
            else:
                y, carried = with_padding(step)([*x, wrap(real)], state + last)
                state, last = carried[: len(state)], carried[len(state) :]
        outputs.append(y)
        if ending and ending.is_over(time):
            ending.report()
            break
    if mask is not None:
        require_batch_axis(outputs[0], mask.shape[1])
    kind = EndedEarly if len(outputs) < len(times) else Assemble
    return [
        _stacked(kind, column, times[: len(outputs)], loop.length) for column in zip(*outputs)
    ], state


def _at(xs: Tensor, time: int) -> Tensor:
    x = apply(AtTime(window_along(xs.shape, 0, time)), (xs,))
    x.name = f"{xs.name or 'x'}[{time}]"
    return x


def _stacked(
    kind: type[Assemble], ys: Sequence[Tensor], times: Sequence[int], length: int
) -> Tensor:
    for y, time in zip(ys, times):
        if y.shape != ys[0].shape:
            raise ValueError(
                f"a step must return outputs of one shape, but returned {ys[0].shape} at step "
                f"{times[0]} and {y.shape} at step {time}; pad them to one shape"
            )
    shape = (length, *ys[0].shape)
    windows = tuple(window_along(shape, 0, time) for time in times)
    return apply(kind(shape, windows, "stack"), ops.convert.promote_all(ys))
