"""One compiled scan on arrays: forward, and later backward."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_seq.compiler.plan import Compiled
from tinygrad_seq.compiler.program import OVERREAD, Launch
from tinygrad_seq.compiler.schedule import Schedule, Segment
from tinygrad_seq.native import memory


def _require_room(size: int) -> None:
    """The tape comes in pieces, each of which the system would grant until it ran out."""
    if size > memory.INSTALLED:
        raise MemoryError(
            f"this scan would save {size / 2**30:.1f} GiB for backward, more than the machine has. "
            "Pass checkpoint=True, run it under ts.no_grad(), or cut the sequence into chunks."
        )


class Run:
    """Its loops are written out, and skip the arrangements that do nothing: a call is brief."""

    def __init__(self, compiled: Compiled, schedule: Schedule, length: int, has_gaps: bool) -> None:
        """`has_gaps` says that the schedule leaves out some rows at some steps."""
        self.compiled, self.plan = compiled, compiled.plan
        self.schedule, self.length = schedule, length
        self.allocate = memory.zeros if has_gaps else memory.empty

    def bind(self, xs: list[Any], state: list[Any], consts: list[Any]) -> Launch:
        """Make the arrays that forward reads and writes. Their order is set by `Plan`."""
        compiled, arrays = self.compiled, []
        for each, x in zip(compiled.xs, xs):
            arrays.append(each.readable_steps(x if each.is_plain else each.inward(x, 1)))
        for each, (source, _) in zip(compiled.consts, compiled.rows.consts):
            const = consts[source]
            arrays.append(memory.contiguous(const if each.is_plain else each.inward(const)))
        self.ys, self.carried = [], []
        for each in compiled.ys:
            self.ys.append(self.allocate((self.length, *each.shape), each.dtype))
        for each, part in zip(compiled.state, state):
            self.carried.append(memory.copy(each.inward(part), each.dtype))
        self.arrays = arrays + self.ys  # which backward takes too
        return Launch(self.plan.forward, self.schedule, self.arrays + self.carried)

    def results(self) -> list[np.ndarray]:
        """The ys, then the state."""
        results = []
        for each, y in zip(self.compiled.ys, self.ys):
            results.append(y if each.is_plain else each.outward(y, 1))
        for each, part in zip(self.compiled.state, self.carried):
            results.append(part if each.is_plain else each.outward(part))
        return results

    def forward(self, xs: list[Any], state: list[Any], consts: list[Any]) -> list[np.ndarray]:
        *earlier, last = self.schedule.spans
        if len(last) > 1:
            _require_room(self.plan.record * sum(segment.records for segment in last))
        launch = self.bind(xs, state, consts)
        self.checkpoints = []
        for span in earlier:
            self.checkpoints.append([part.copy() for part in self.carried])
            self._run_span(launch, span)
        self.tapes = self._run_span(launch, last)
        return self.results()

    def _run_span(self, launch: Launch, span: list[Segment]) -> list[memory.Lease | None]:
        record, tapes = self.plan.record, []
        for segment in span:
            tapes.append(memory.Lease(segment.records * record + OVERREAD) if record else None)
            launch.run(segment, tapes[-1])
        return tapes

    def backward(self, arriving: dict[int, np.ndarray], count: int) -> list[Any]:
        """From gradients of some results, by position, to those of the xs, state and consts.

        The list has `count` entries, with None for an input that has no gradient.
        """
        compiled, arrays = self.compiled, self.arrays.copy()
        gradients, program = self.plan.backward(tuple(sorted(arriving)))
        for n in gradients.ys:
            each = compiled.ys[n]
            arrays.append(each.readable_steps(each.gradient_inward(arriving[n], 1)))
        first_written = len(arrays)
        for n in gradients.xs:
            arrays.append(self.allocate((self.length, *compiled.xs[n].shape), compiled.xs[n].dtype))
        for n in gradients.consts:
            each = compiled.consts[n]
            allocate = memory.aligned if each.axis is None else memory.zeros  # loops clear sums
            arrays.append(allocate(each.shape, each.dtype))
        for n in gradients.state:
            each, final = compiled.state[n], arriving.get(len(compiled.ys) + n)
            if final is None:
                arrays.append(np.zeros(each.shape, each.dtype))
            else:
                arrays.append(memory.copy(each.gradient_inward(final), each.dtype))
        for n, (mask, _) in gradients.present.items():
            arrays.append(
                np.full((compiled.rows.size, *mask.shape), len(compiled.ys) + n in arriving)
            )

        self._run_backward(Launch(program, self.schedule, arrays))

        found: list[Any] = [None] * count
        written, parts = iter(arrays[first_written:]), len(self.carried)
        for n, gradient in zip(gradients.xs, written):
            found[n] = compiled.xs[n].gradient_outward(gradient, 1)
        for n, gradient in zip(gradients.consts, written):
            each, at = compiled.consts[n], len(compiled.xs) + parts + compiled.rows.consts[n][0]
            gradient = gradient if each.is_plain else each.outward(gradient)
            found[at] = gradient if found[at] is None else found[at] + gradient  # in several roles
        for n, gradient in zip(gradients.state, written):
            found[len(compiled.xs) + n] = compiled.state[n].gradient_outward(gradient)
        return found

    def _run_backward(self, launch: Launch) -> None:
        *earlier, last = self.schedule.spans
        for segment, tape in zip(last[::-1], self.tapes[::-1]):
            launch.run(segment, tape)
        if not earlier:
            return
        # Each earlier span runs forward again from its checkpoint, rewriting its ys bit for bit.
        carried = [np.empty_like(part) for part in self.carried]
        again = Launch(self.plan.forward, self.schedule, self.arrays + carried)
        for span, checkpoint in zip(earlier[::-1], self.checkpoints[::-1]):
            for part, saved in zip(carried, checkpoint):
                part[...] = saved
            for segment, tape in zip(span[::-1], self._run_span(again, span)[::-1]):
                launch.run(segment, tape)
