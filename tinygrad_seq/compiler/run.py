"""One compiled scan on arrays: forward, and later backward."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_seq.compiler.plan import Compiled
from tinygrad_seq.compiler.program import OVERREAD, Launch
from tinygrad_seq.compiler.schedule import Schedule, Segment
from tinygrad_seq.native import memory
from tinygrad_seq.native.memory import address


def _require_room(size: int) -> None:
    """The tape comes in pieces, each of which the system would grant until it ran out."""
    if size > memory.INSTALLED:
        raise MemoryError(
            f"this scan would save {size / 2**30:.1f} GiB for backward, more than the machine has. "
            "Pass checkpoint=True, run it under ts.no_grad(), or cut the sequence into chunks."
        )


class Run:
    def __init__(self, compiled: Compiled, schedule: Schedule, length: int, has_gaps: bool) -> None:
        """`has_gaps` says that the schedule leaves out some rows at some steps."""
        self.compiled, self.plan = compiled, compiled.plan
        self.schedule, self.length = schedule, length
        self.allocate = memory.zeros if has_gaps else memory.empty

    def bind(self, xs: list[Any], state: list[Any], consts: list[Any]) -> Launch:
        """Make the arrays that forward reads and writes. Their order is set by `Plan`."""
        compiled = self.compiled
        self.inputs = []  # kept alive, since the loops hold only addresses
        self.ys = []
        words: list[int] = []
        for each, x in zip(compiled.xs, xs):
            self.inputs.append(x := each.readable_steps(each.inward(x, 1)))
            words += each.words(x)
        for each, (source, _) in zip(compiled.consts, compiled.rows.consts):
            self.inputs.append(const := memory.contiguous(each.inward(consts[source])))
            words.append(address(const))
        for each in compiled.ys:
            self.ys.append(y := each.new_steps(self.length, self.allocate))
            words += each.words(y)
        self.words = words
        self.carried = [memory.copy(e.inward(s), e.dtype) for e, s in zip(compiled.state, state)]
        return self._forward_launch(self.carried)

    def _forward_launch(self, carried: list[np.ndarray]) -> Launch:
        return Launch(self.plan.forward, self.schedule, [*self.words, *map(address, carried)])

    def results(self) -> list[np.ndarray]:
        """The ys, then the state."""
        ys = [each.outward(y, 1) for each, y in zip(self.compiled.ys, self.ys)]
        return ys + [each.outward(part) for each, part in zip(self.compiled.state, self.carried)]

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

    def backward(self, arriving: dict[int, np.ndarray]) -> list[dict[int, np.ndarray]]:
        """From gradients of some results, by position, to those of the xs, state and consts."""
        compiled = self.compiled
        gradients, program = self.plan.backward(tuple(sorted(arriving)))
        words = self.words.copy()
        d_ys, d_xs, d_state, d_consts = {}, {}, {}, {}
        for n in gradients.ys:
            each = compiled.ys[n]
            d_ys[n] = each.readable_steps(each.gradient_inward(arriving[n], 1))
            words += each.words(d_ys[n])
        for n in gradients.xs:
            d_xs[n] = compiled.xs[n].new_steps(self.length, self.allocate)
            words += compiled.xs[n].words(d_xs[n])
        for n in gradients.consts:
            each = compiled.consts[n]
            allocate = memory.aligned if each.axis is None else memory.zeros  # loops clear sums
            d_consts[n] = allocate(each.shape, each.dtype)
            words.append(address(d_consts[n]))
        for n in gradients.state:
            each, final = compiled.state[n], arriving.get(len(compiled.ys) + n)
            if final is None:
                d_state[n] = np.zeros(each.shape, each.dtype)
            else:
                d_state[n] = memory.copy(each.gradient_inward(final), each.dtype)
            words.append(address(d_state[n]))

        self._run_backward(Launch(program, self.schedule, words))

        by_source: dict[int, np.ndarray] = {}  # a const may play several roles
        for n, gradient in d_consts.items():
            source, gradient = compiled.rows.consts[n][0], compiled.consts[n].outward(gradient)
            by_source[source] = by_source[source] + gradient if source in by_source else gradient
        return [
            {n: compiled.xs[n].gradient_outward(gradient, 1) for n, gradient in d_xs.items()},
            {n: compiled.state[n].gradient_outward(gradient) for n, gradient in d_state.items()},
            by_source,
        ]

    def _run_backward(self, launch: Launch) -> None:
        *earlier, last = self.schedule.spans
        for segment, tape in zip(last[::-1], self.tapes[::-1]):
            launch.run(segment, tape)
        if not earlier:
            return
        # Each earlier span runs forward again from its checkpoint, rewriting its ys bit for bit.
        carried = [np.empty_like(part) for part in self.carried]
        again = self._forward_launch(carried)
        for span, checkpoint in zip(earlier[::-1], self.checkpoints[::-1]):
            for part, saved in zip(carried, checkpoint):
                part[...] = saved
            for segment, tape in zip(span[::-1], self._run_span(again, span)[::-1]):
                launch.run(segment, tape)
