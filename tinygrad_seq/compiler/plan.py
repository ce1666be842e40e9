"""Running the passes for a traced step, and remembering the results."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tinygrad_seq.compiler.arrangement import Arrangement
from tinygrad_seq.compiler.differentiate import BackwardStep, Tape, differentiate, needing_gradients
from tinygrad_seq.compiler.graph import Step, Value
from tinygrad_seq.compiler.half import uses_halves, without_halves
from tinygrad_seq.compiler.layout import place, record_size
from tinygrad_seq.compiler.products import fold_sums, split_concatenations
from tinygrad_seq.compiler.program import Ports, Program
from tinygrad_seq.compiler.rows import Rows, find_rows
from tinygrad_seq.compiler.saving import choose_saved
from tinygrad_seq.compiler.schedule import Work
from tinygrad_seq.compiler.views import Buffer, Space, temporary
from tinygrad_seq.errors import CompileError
from tinygrad_seq.native.cache import Recent
from tinygrad_seq.native.lock import compiling
from tinygrad_seq.native.target import supports
from tinygrad_seq.ops.arithmetic import ABS
from tinygrad_seq.ops.selection import LESS, WHERE

CACHED_STEPS = 128


class Plan:
    """The programs for one row's step. They serve every length and batch size."""

    def __init__(self, step: Step, per_row: list[bool], wanted: set[Value], tape: Tape) -> None:
        self.tape = tape
        self.const_spaces = [Space.ROW if each else Space.SHARED for each in per_row]
        self.shared = {const for const, is_per_row in zip(step.consts, per_row) if not is_per_row}
        split = split_concatenations(step.graph(), self.shared, tape)
        self.step = step = step.with_outputs(split.outputs)
        self.needing = needing_gradients(step, wanted)
        self.differentiable = [value in self.needing for value in step.ys + step.state]
        self._backwards: dict[tuple[int, ...], tuple[BackwardStep, Program]] = {}

        everything = tuple(n for n, flag in enumerate(self.differentiable) if flag)
        saved = choose_saved(step, self._differentiate(everything)) if everything else []
        self.saved = {value: Buffer(Space.TAPE, value.dtype, value.size) for value in saved}
        self.record = record_size(place(self.saved.values()))

        ports = self._ports(Ports.write)
        for old, new in zip(step.state, step.new_state):
            ports.carry(old, new)
        ports.sinks += self.saved.items()
        ports.sinks += [(each, temporary(*each.type).buffer) for each in step.checks]
        self.forward = self._compile(ports, step.state, is_backward=False)
        self.work = Work(self.forward.cycles, self.forward.layout.packed)

    def _differentiate(self, outputs: tuple[int, ...]) -> BackwardStep:
        count = len(self.step.ys)
        ys, final = [n for n in outputs if n < count], [n - count for n in outputs if n >= count]
        self.tape.shared = self.shared
        return differentiate(self.step, self.needing, ys, final, self.tape)

    def _ports(self, on_ys: Callable[[Ports, Space, Value], None]) -> Ports:
        """Both loops take the xs, the consts and the ys first."""
        ports = Ports()
        for x in self.step.xs:
            ports.read(Space.STEP, x)
        for const_space, const in zip(self.const_spaces, self.step.consts):
            ports.read(const_space, const)
        for y in self.step.ys:
            on_ys(ports, Space.STEP, y)
        return ports

    def _compile(self, ports: Ports, state: list[Value], is_backward: bool) -> Program:
        graph = fold_sums(ports.graph(), self.shared, state, self.tape)
        return Program(graph, ports, self.record, is_backward)

    def backward(self, outputs: tuple[int, ...]) -> tuple[BackwardStep, Program]:
        """The backward loop for a loss that reads these of the ys and the final state."""
        if outputs not in self._backwards:
            with compiling:
                gradients = self._differentiate(outputs)
                ports = self._ports(Ports.read)
                for arriving in gradients.ys.values():
                    ports.read(Space.STEP, arriving)
                for leaving in gradients.xs.values():
                    ports.write(Space.STEP, leaving)
                for n, leaving in gradients.consts.items():
                    is_per_row = self.const_spaces[n] is Space.ROW
                    ports.write(Space.ROW if is_per_row else Space.SUM, leaving)
                for n, arriving in gradients.new_state.items():
                    ports.carry(arriving, _vanishing(gradients.state[n], self.tape))
                for masks in gradients.present.values():
                    ports.carry(*masks)
                ports.sources |= self.saved
                program = self._compile(ports, list(gradients.new_state.values()), is_backward=True)
                self._backwards[outputs] = gradients, program
        return self._backwards[outputs]


def _vanishing(gradient: Value, tape: Tape) -> Value:
    """`gradient`, or zero once it is too small for any float to make much of.

    Rounding would keep it subnormal for ever, and many processors are very slow on such numbers.
    """
    least = tape.literal(np.finfo(gradient.dtype).tiny / 16, ((), gradient.dtype))
    has_vanished = tape.add(LESS, tape.add(ABS, gradient), least)
    return tape.add(WHERE, has_vanished, tape.literal(0, least.type), gradient)


class Compiled(NamedTuple):
    """A plan, and how the tensors of one traced step map onto it."""

    plan: Plan
    rows: Rows
    xs: list[Arrangement]
    state: list[Arrangement]
    ys: list[Arrangement]
    consts: list[Arrangement]
    has_halves: bool  # if so, the loops take and give float32 in place of float16


_plans = Recent(CACHED_STEPS)


def compile_step(step: Step, wanted: list[bool], whole: bool = False) -> Compiled:
    """Compile a traced step. `wanted` says which of its inputs need gradients."""
    for value in [*(graph := step.graph()).inputs, *graph.nodes]:
        if not supports(value.dtype):
            raise CompileError(
                f"the step computes in {value.dtype}.\nTo compile it, use float32 or float64."
            )
    tape = Tape()
    step, rows = find_rows(step, tape, whole)
    if has_halves := uses_halves(step.graph()):
        step = step.with_graph(without_halves(step.graph(), tape))
    varying = len(step.xs) + len(step.state)
    flags = wanted[:varying] + [wanted[varying + n] for n, _ in rows.consts]
    per_row = [axis is not None for _, axis in rows.consts]
    graph = step.graph()
    key = (graph.key(), len(step.xs), len(step.state), tuple(flags), tuple(per_row))
    with compiling:
        plan = _plans.get(key)
        if plan is None:
            inputs = {value for value, flag in zip(graph.inputs, flags) if flag}
            plan = _plans.put(key, Plan(step, per_row, inputs, tape))
    parts = (step.xs, rows.xs), (step.state, rows.state), (step.ys, rows.ys)
    xs, state, ys = ([Arrangement(v, axis, rows.size) for v, axis in zip(*part)] for part in parts)
    consts = [
        Arrangement(v, axis, 1 if axis is None else rows.size)
        for v, (_, axis) in zip(step.consts, rows.consts)
    ]
    return Compiled(plan, rows, xs, state, ys, consts, has_halves)
