"""One compiled scan on arrays: forward, and later backward."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_seq.compiler.graph import Value
from tinygrad_seq.compiler.plan import Compiled
from tinygrad_seq.compiler.program import OVERREAD, Launch, step_words
from tinygrad_seq.compiler.rows import Axis
from tinygrad_seq.compiler.schedule import Schedule, Segment
from tinygrad_seq.native import memory
from tinygrad_seq.native.memory import address


def _rows_first(array: Any, axis: Axis, lead: int = 0) -> Any:
    """A view with the batch axis right after the first `lead` axes; of size 1 if there is none."""
    if axis is None:
        return np.asarray(array)[(slice(None),) * lead + (None,)]
    return np.moveaxis(array, lead + axis, lead) if axis else array


def _rows_back(array: np.ndarray, axis: Axis, lead: int = 0) -> np.ndarray:
    """The inverse. With no batch axis, every row holds the same."""
    if axis is None:
        return array[(slice(None),) * lead + (0, ...)]
    return np.moveaxis(array, lead, lead + axis) if axis else array


def _row_shape(value: Value, axis: Axis) -> tuple[int, ...]:
    return value.shape if axis is None else value.shape[:axis] + value.shape[axis + 1 :]


def _steps(array: Any, axis: Axis) -> np.ndarray:
    """A (time, ...) array as (time, rows, ...), each row of each step being contiguous."""
    array = _rows_first(array, axis, 1)
    if array.flags.c_contiguous or array[0, 0, ...].flags.c_contiguous:
        return array
    repeated = tuple(slice(None if stride else 1) for stride in array.strides[:2])
    return np.broadcast_to(memory.contiguous(array[repeated]), array.shape)


class Run:
    def __init__(self, compiled: Compiled, schedule: Schedule, length: int, has_gaps: bool) -> None:
        """`has_gaps` says that the schedule leaves out some rows at some steps."""
        self.plan, self.rows = compiled
        self.schedule, self.length = schedule, length
        self.allocate = memory.zeros if has_gaps else memory.empty

    def _per_step(self, value: Value, axis: Axis) -> np.ndarray:
        return self.allocate((self.length, self.rows.size, *_row_shape(value, axis)), value.dtype)

    def forward(self, xs: list[Any], state: list[Any], consts: list[Any]) -> list[np.ndarray]:
        """Return the ys, then the final state."""
        plan, rows = self.plan, self.rows
        xs = [_steps(x, axis) for x, axis in zip(xs, rows.xs)]
        consts = [memory.contiguous(_rows_first(consts[n], axis or 0)) for n, axis in rows.consts]
        ys = [self._per_step(y, axis) for y, axis in zip(plan.step.ys, rows.ys)]
        carried = []
        for array, value, axis in zip(state, plan.step.state, rows.state):
            carried.append(memory.empty((rows.size, *_row_shape(value, axis)), value.dtype))
            carried[-1][...] = _rows_first(array, axis)

        self.arrays = xs, consts, ys  # the words below are only their addresses
        self.words = [word for x in xs for word in step_words(x)]
        self.words += map(address, consts)
        self.words += [word for y in ys for word in step_words(y)]
        launch = Launch(plan.forward, self.schedule, self.words + list(map(address, carried)))
        *earlier, last = self.schedule.spans
        self.checkpoints = []
        for span in earlier:
            self.checkpoints.append([each.copy() for each in carried] if plan.record else [])
            self._run_span(launch, span)
        self.tapes = self._run_span(launch, last)
        results = [_rows_back(y, axis, 1) for y, axis in zip(ys, rows.ys)]
        return results + [_rows_back(each, axis) for each, axis in zip(carried, rows.state)]

    def _run_span(self, launch: Launch, span: list[Segment]) -> list[memory.Lease | None]:
        record, tapes = self.plan.record, []
        for segment in span:
            tapes.append(memory.Lease(segment.records * record + OVERREAD) if record else None)
            launch.run(segment, tapes[-1])
        return tapes

    def _arriving(self, gradient: np.ndarray, axis: Axis, lead: int) -> np.ndarray:
        """An output without a batch axis was read from row 0, so that row gets its gradient."""
        gradient = _rows_first(gradient, axis, lead)
        missing = self.rows.size - gradient.shape[lead]
        if not missing:
            return gradient
        return np.pad(gradient, [(0, missing * (n == lead)) for n in range(gradient.ndim)])

    def _leaving(self, gradient: np.ndarray, axis: Axis, lead: int) -> np.ndarray:
        """Every row used an input that has no batch axis."""
        if axis is None and self.rows.size > 1:
            return gradient.sum(axis=lead)
        return _rows_back(gradient, axis, lead)

    def backward(self, arriving: dict[int, np.ndarray]) -> list[dict[int, np.ndarray]]:
        """From gradients of some results, by position, to those of the xs, state and consts."""
        plan, rows, step = self.plan, self.rows, self.plan.step
        gradients, program = plan.backward(tuple(sorted(arriving)))
        d_ys = [_steps(self._arriving(arriving[n], rows.ys[n], 1), 0) for n in gradients.ys]
        d_xs = {n: self._per_step(step.xs[n], rows.xs[n]) for n in gradients.xs}
        d_consts = {}
        for n in gradients.consts:
            value, axis = step.consts[n], rows.consts[n][1]
            if axis is None:
                d_consts[n] = memory.empty(value.shape, value.dtype)
            else:
                d_consts[n] = memory.zeros((rows.size, *_row_shape(value, axis)), value.dtype)
        d_state = {}
        for n in gradients.state:
            value, axis, final = step.state[n], rows.state[n], arriving.get(len(step.ys) + n)
            if final is None:
                d_state[n] = np.zeros((rows.size, *_row_shape(value, axis)), value.dtype)
            else:
                d_state[n] = memory.copy(self._arriving(final, axis, 0), value.dtype)

        words = self.words + [word for each in (*d_ys, *d_xs.values()) for word in step_words(each)]
        words += map(address, (*d_consts.values(), *d_state.values()))
        self._run_backward(Launch(program, self.schedule, words))

        consts: dict[int, np.ndarray] = {}
        for n, gradient in d_consts.items():
            source, axis = rows.consts[n]
            gradient = _rows_back(gradient, axis or 0)
            consts[source] = consts[source] + gradient if source in consts else gradient
        return [
            {n: self._leaving(gradient, rows.xs[n], 1) for n, gradient in d_xs.items()},
            {n: self._leaving(gradient, rows.state[n], 0) for n, gradient in d_state.items()},
            consts,
        ]

    def _run_backward(self, launch: Launch) -> None:
        *earlier, last = self.schedule.spans
        for segment, tape in zip(last[::-1], self.tapes[::-1]):
            launch.run(segment, tape)
        if not earlier:
            return
        # Each earlier span runs forward again from its checkpoint. That rewrites its ys, bit for bit.
        carried = [np.empty_like(each) for each in self.checkpoints[0]]
        again = Launch(self.plan.forward, self.schedule, self.words + list(map(address, carried)))
        for span, checkpoint in zip(earlier[::-1], self.checkpoints[::-1]):
            for each, saved in zip(carried, checkpoint):
                each[...] = saved
            tapes = self._run_span(again, span) if self.plan.record else [None] * len(span)
            for segment, tape in zip(span[::-1], tapes[::-1]):
                launch.run(segment, tape)
