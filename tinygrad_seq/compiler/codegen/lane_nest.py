"""The code of one loop nest for a block of rows, each in its own lane.

An element is then a whole vector, so the loops are those that one would write for numbers. No axis
is too short for a vector, no stride needs a gather, and no reduction crosses lanes. Short axes are
unrolled, which keeps their values in registers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from tinygrad_seq.compiler.codegen.statements import (
    SELECTED_UP_TO,
    Report,
    combined,
    computed,
    neutral,
)
from tinygrad_seq.compiler.loops import kernels
from tinygrad_seq.compiler.loops.fusion import Nest
from tinygrad_seq.compiler.loops.kernels import Statement
from tinygrad_seq.compiler.loops.views import Buffer, Space, View
from tinygrad_seq.ir.primitives import compute, element_cost
from tinygrad_seq.native.llvm_ir import Function, Variable
from tinygrad_seq.native.values import INT, Register, Type
from tinygrad_seq.ops.arithmetic import ADD, MULTIPLY

_TOTALS = 8  # in registers at once: enough to hide the latency of adding to each

Position = Sequence[int]  # along each axis, past the start of the unrolled part


class LaneNestEmitter:
    def __init__(
        self,
        code: Function,
        nest: Nest,
        pointer: Callable[[Buffer], Register],
        report: Report,
        active: Register,
        unrolled: float,
    ) -> None:
        """Lanes that are not `active` compute like the others, but add to no gradient.

        Loops are `unrolled` until a turn takes about so many cycles.
        """
        self.unrolled = unrolled
        self.code, self.nest, self.report, self.active = code, nest, report, active
        self.lanes, self.shape = active.type.lanes, nest[0].target.shape
        views = [view for statement in nest for view in statement.views()]
        stored = dict.fromkeys(view.buffer for view in views if view.buffer.is_in_memory)
        self.pointers = {buffer: pointer(buffer) for buffer in stored}
        self.starts: dict[int, Register] = {}  # the index of each loop that is open
        self.ranges = [range(1)] * len(self.shape)  # the positions that are unrolled
        self.known: dict[Hashable, Register] = {}

    def emit(self) -> None:
        """Loop over the axes that are kept, and inside those, over the ones that are reduced."""
        axes = range(len(self.shape))
        reducing = [s for s in self.nest if s.running or (s.combine and not s.target.lookup)]
        reduced = [a for a in axes if any(_is_reduced(each, a) for each in reducing)]
        kept = [axis for axis in axes if axis not in reduced]
        factors = self._unrolling(kept, reduced)
        rolled = [axis for axis in reduced if factors[axis] < self.shape[axis]]
        held = [s for s in reducing if reduced and all(_is_reduced(s, a) for a in rolled)]
        for _ in self._loops(kept, factors):
            for axis in reduced:
                self.ranges[axis] = range(factors[axis])
            totals = {
                (each, _place(each, at)): at for each in held for at in self._positions()[::-1]
            }
            variables = {key: Variable(self._start(key[0], at)) for key, at in totals.items()}
            for _ in self._loops(reduced, factors):
                for at in self._positions():
                    for statement in self.nest:
                        self._statement(
                            statement, at, variables.get((statement, _place(statement, at)))
                        )
            for (statement, place), at in totals.items():
                self._finish(statement, at, variables[statement, place].value)

    def _unrolling(self, kept: list[int], reduced: list[int]) -> list[int]:
        """How many positions along each axis one turn of its loop covers."""
        cycles = sum(map(_cycles, self.nest))
        room, factors = max(1, int(self.unrolled / cycles)), [1] * len(self.shape)
        most = min(room, _TOTALS) if reduced and math.prod(self.shape) > room else room
        for axis in reversed(kept):
            size = self.shape[axis]
            divisor = max(n for n in range(1, most + 1) if size % n == 0)
            factors[axis] = divisor if divisor == size or 2 * divisor > most else most
            most = most // size or 1
        room //= math.prod(factors)
        for axis in reversed(reduced):
            if self.shape[axis] <= room:
                factors[axis], room = self.shape[axis], room // self.shape[axis]
        return factors

    def _loops(self, axes: list[int], factors: list[int]) -> Iterator[None]:
        """Yield inside the loops over `axes`, and again for what their last turns leave."""
        if not axes:
            self.known = {}
            yield
            self.known = {}
            return
        axis, size, factor = axes[0], self.shape[axes[0]], factors[axes[0]]
        looped = size - size % factor if factor < size else 0
        if looped:
            with self.code.loop(0, looped, factor) as self.starts[axis]:
                self.ranges[axis] = range(factor)
                yield from self._loops(axes[1:], factors)
            del self.starts[axis]
        if looped < size:
            self.ranges[axis] = range(looped, size)
            yield from self._loops(axes[1:], factors)

    def _positions(self) -> list[Position]:
        return list(itertools.product(*self.ranges))

    # Statements

    def _statement(self, statement: Statement, at: Position, total: Variable | None) -> None:
        target, operands = statement.target, [self._read(v, at) for v in statement.operands]
        if total is not None and statement.running:
            total.value += operands[0]
            self._write(target, at, total.value)
        elif total is not None:
            total.value = combined(statement, total.value, operands)
        elif statement.combine:
            operands = self._counted(statement, operands)
            self._update(target, at, lambda before: combined(statement, before, operands))
        else:
            self._write(target, at, computed(statement, operands, self.active, self.report))

    def _continues(self, statement: Statement) -> bool:
        """Whether a total may start from its target, which no other statement here adds to."""
        is_long = statement.combine is ADD and self.shape[-1] > kernels.LONG_SUM
        return not (statement.running or is_long or statement.target.buffer.is_total)

    def _start(self, statement: Statement, at: Position) -> Register:
        if self._continues(statement):
            return self._load(statement.target, at)
        terms = self.shape[-1] if _is_reduced(statement, -1) and not statement.running else 1
        return neutral(self.code, statement, self.lanes, terms)

    def _finish(self, statement: Statement, at: Position, total: Register) -> None:
        if self._continues(statement):
            self.code.store(total, self._address(statement.target, at))
        elif not statement.running:
            combine, (total,) = statement.combine, self._counted(statement, [total])
            self._update(statement.target, at, lambda b: compute(combine, b, total.to(b.type)))

    # Memory

    def _name(self, view: View, at: Position) -> Hashable:
        """Equal for the same element, within one turn of the loops."""
        moving = [view.strides[axis] for axis in self.starts]
        lookup = view.lookup and (self._name(view.lookup.indices, at), view.lookup.stride)
        return view.buffer, _offset(view, at), lookup, *moving

    def _turn(self, view: View) -> Any:
        """How many elements the open loops have moved on."""
        steps = [at * view.strides[axis] for axis, at in self.starts.items() if view.strides[axis]]
        return sum(steps[1:], steps[0]) if steps else 0

    def _address(self, view: View, at: Position) -> Register:
        """Of the element that an index of 0 would pick."""
        name = view.buffer, *[view.strides[axis] for axis in self.starts], "address"
        if name not in self.known:
            self.known[name] = self.pointers[view.buffer] + self._turn(view) * _pitch(view)
        return self.known[name] + _offset(view, at) * _pitch(view)

    def _places(self, view: View, at: Position) -> list[tuple[Register, Register | None]]:
        """Where an element may be, and for which lanes. An address may differ by lane."""
        address = self._address(view, at)
        if view.lookup is None:
            return [(address, None)]
        indices, stride, limit = view.lookup
        index, stride = self._read(indices, at), stride * _pitch(view)
        if indices.buffer.lanes == 1 and indices.buffer.space is not Space.REGISTER:
            index = index.lane(0)
        elif limit <= SELECTED_UP_TO:
            return [(address + n * stride, index == n) for n in range(max(limit, 1))]
        distance = index.bits_as("u").at_most(limit - 1).to(INT) * stride
        if distance.type.lanes and view.buffer.lanes > 1:
            steps = range(0, _pitch(view), view.dtype.itemsize)
            distance += self.code.constant(distance.type, list(steps))
        return [(address + distance, None)]

    def _read(self, view: View, at: Position) -> Register:
        if (name := self._name(view, at)) not in self.known:
            self.known[name] = self._load(view, at)
        return self.known[name]

    def _load(self, view: View, at: Position) -> Register:
        code, type = self.code, Type.of(view.dtype, self.lanes)
        if view.buffer.space is Space.LITERAL:
            return code.constant(type, view.buffer.number)
        if view.buffer.space is Space.COUNTER:
            return code.integer(self._turn(view) + _offset(view, at)).splat(self.lanes)
        found = None
        for address, chosen in self._places(view, at):
            if view.buffer.lanes > 1 or address.type.lanes:
                value = code.load(type, address)
            else:
                value = code.load(type.times(0), address).splat(self.lanes)
            found = value if found is None or chosen is None else chosen.select(value, found)
        assert found is not None
        return found

    def _write(self, view: View, at: Position, value: Register) -> None:
        if view.lookup:
            return self._update(view, at, lambda before: value)
        self.known[self._name(view, at)] = value
        if view.buffer.is_in_memory:
            self.code.store(value, self._address(view, at))

    def _update(self, view: View, at: Position, change: Callable[[Register], Register]) -> None:
        for address, chosen in self._places(view, at):
            before = self.code.load(Type.of(view.dtype, self.lanes), address)
            after = change(before)
            self.code.store(after if chosen is None else chosen.blend(after, before), address)

    def _counted(self, statement: Statement, terms: list[Register]) -> list[Register]:
        """What goes into a total is zero in idle lanes. Both factors are, since one may be NaN."""
        if not statement.target.buffer.is_total:
            return terms
        assert statement.combine is ADD and statement.operation in (None, MULTIPLY)
        return [self.active.select(each, 0) for each in terms]


def _cycles(statement: Statement) -> float:
    limits = [view.lookup.limit for view in statement.views() if view.lookup]
    return element_cost(statement.operation) + sum(min(n, SELECTED_UP_TO) for n in limits)


def _is_reduced(statement: Statement, axis: int) -> bool:
    shape, strides = statement.target.shape, statement.target.strides
    if statement.running:
        return axis % len(shape) == len(shape) - 1
    return strides[axis] == 0 and shape[axis] > 1


def _offset(view: View, at: Position) -> int:
    return view.offset + sum(index * stride for index, stride in zip(at, view.strides))


def _place(statement: Statement, at: Position) -> int:
    """Which of a statement's totals a position belongs to."""
    return _offset(statement.target, at[:-1] if statement.running else at)


def _pitch(view: View) -> int:
    """The bytes from one element to the next."""
    return view.dtype.itemsize * view.buffer.lanes
