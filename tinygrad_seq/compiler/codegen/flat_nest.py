"""The code of a nest so small that it needs no loop: each of its positions has a lane.

A view is then a shuffle of its buffer, and a reduction combines one half of the lanes with the
other. So a 3 × 3 table of exponentials is one `exp`, and nothing need pass through memory.
"""

from __future__ import annotations

from collections.abc import Callable, Container

import numpy as np

from tinygrad_seq.compiler.codegen.statements import SELECTED_UP_TO, Report, combined, computed
from tinygrad_seq.compiler.loops.fusion import Nest
from tinygrad_seq.compiler.loops.kernels import Statement
from tinygrad_seq.compiler.loops.views import Buffer, Space, View
from tinygrad_seq.ir.primitives import compute
from tinygrad_seq.native.llvm_ir import Function
from tinygrad_seq.native.values import BOOL, INT, Register, Type


def lanes_for(count: int) -> int:
    """The width of a vector that holds so many elements."""
    return 1 << (count - 1).bit_length()


def is_flat(nest: Nest, most: int) -> bool:
    """Whether the nest, and the part of a buffer that it uses, has at `most` so many elements."""
    if nest[0].running or nest[0].is_call or nest[0].target.size > most:
        return False
    positions = _positions(nest[0].target)
    for statement in nest:
        counts = np.unique(_places(statement.target, positions), return_counts=True)[1]
        if counts.min() < counts.max() or (statement.target.lookup and counts.max() > 1):
            return False
    return all(
        np.ptp(_places(view, positions)) < most
        and (view.lookup is None or 0 < view.lookup.limit <= SELECTED_UP_TO)
        for statement in nest
        for view in statement.views()
    )


class FlatNestEmitter:
    def __init__(
        self,
        code: Function,
        nest: Nest,
        pointer: Callable[[Buffer], Register],
        report: Report,
        variables: Container[Buffer],
    ) -> None:
        """The `variables` are read and written whole, so that LLVM keeps them in registers."""
        self.code, self.nest, self.pointer, self.report = code, nest, pointer, report
        self.variables, self.positions = variables, _positions(nest[0].target)
        # With a reduction's terms one after another, its halves need no shuffle.
        if first := next((each for each in nest if each.combine), None):
            self.positions = self.positions[_terms(self._places(first.target)).ravel()]
        self.count = len(self.positions)
        self.known: dict[View, Register] = {}

    def emit(self) -> None:
        lanes = lanes_for(self.count)
        real = self.code.first_lanes(self.count, lanes) if self.count < lanes else None
        for statement in self.nest:
            target, operands = statement.target, list(map(self._read, statement.operands))
            places = self._places(target)
            if statement.combine and len(set(places.tolist())) < self.count:
                self._reduce(statement, computed(statement, operands, real, self.report))
            elif statement.combine or target.lookup:
                for moved, chosen in self._choices(target):
                    before, after = self._load(target.buffer, moved), operands[0]
                    if statement.combine:
                        after = combined(statement, before, operands)
                    after = after if chosen is None else chosen.select(after, before)
                    self._store(target.buffer, moved, after)
            else:
                self.known[target] = computed(statement, operands, real, self.report)
                if target.buffer.is_in_memory:
                    self._store(target.buffer, places, self.known[target])

    def _reduce(self, statement: Statement, value: Register) -> None:
        buffer, places = statement.target.buffer, self._places(statement.target)
        terms = _terms(places)
        places = places[terms[0]]
        total, value = self._load(buffer, places), value.to(Type.of(buffer.dtype))
        while half := len(terms) // 2:
            if len(terms) % 2:
                total = compute(statement.combine, total, _picked(value, terms[-1]))
            halves = (_picked(value, terms[n : n + half].ravel()) for n in (0, half))
            value = compute(statement.combine, *halves)
            terms = np.arange(half * len(places)).reshape(half, -1)
        self._store(buffer, places, compute(statement.combine, total, value))

    def _places(self, view: View) -> np.ndarray:
        return _places(view, self.positions)

    def _choices(self, view: View) -> list[tuple[np.ndarray, Register | None]]:
        """Where the elements may be, and for which lanes."""
        places = self._places(view)
        if view.lookup is None:
            return [(places, None)]
        index, (_, stride, limit) = self._read(view.lookup.indices), view.lookup
        return [(places + n * stride, index == n) for n in range(limit)]

    def _read(self, view: View) -> Register:
        if view not in self.known:
            for places, chosen in self._choices(view):
                value = self._load(view.buffer, places)
                if chosen is not None and view in self.known:
                    value = chosen.select(value, self.known[view])
                self.known[view] = value
        return self.known[view]

    def _span(self, buffer: Buffer, places: np.ndarray) -> tuple[Register, int, int]:
        """The address and number of the first element to access, and how many there are."""
        if buffer in self.variables:
            return self.pointer(buffer), 0, lanes_for(buffer.size)
        first = int(places.min())
        return self.pointer(buffer) + first * buffer.dtype.itemsize, first, int(np.ptp(places)) + 1

    def _load(self, buffer: Buffer, places: np.ndarray) -> Register:
        code, lanes = self.code, lanes_for(len(places))
        if buffer.space is Space.LITERAL:
            return code.constant(Type.of(buffer.dtype, lanes), buffer.number)
        if buffer.space is Space.COUNTER:
            return code.constant(INT.times(lanes), np.resize(places, lanes).tolist())
        address, first, count = self._span(buffer, places)
        width = lanes_for(count)
        mask = code.first_lanes(count, width) if count < width else None
        return _picked(code.load(Type.of(buffer.dtype, width), address, mask), places - first)

    def _store(self, buffer: Buffer, places: np.ndarray, value: Register) -> None:
        code, (address, first, count) = self.code, self._span(buffer, places)
        source = np.full(lanes_for(count), -1)  # for each element, the lane that it takes
        source[places - first] = np.arange(len(places))
        if len(places) in (buffer.size, len(source)):
            value = _picked(value, source[: len(places)])
        else:
            value = _picked(value, source.clip(0))
        is_variable = buffer in self.variables
        if len(places) == (buffer.size if is_variable else len(source)):
            return code.store(value, address)
        if len(places) == count and not is_variable:
            return code.store_first(count, value, address)
        mask = code.constant(BOOL.times(len(source)), (source >= 0).tolist())
        if is_variable:
            return code.store(mask.select(value, code.load(value.type, address)), address)
        code.store(value, address, mask)


def _positions(view: View) -> np.ndarray:
    return np.indices(view.shape).reshape(len(view.shape), -1).T


def _places(view: View, positions: np.ndarray) -> np.ndarray:
    return view.offset + positions @ view.strides


def _terms(places: np.ndarray) -> np.ndarray:
    """The lanes as a table, with a column for each place."""
    return np.argsort(places, kind="stable").reshape(len(set(places.tolist())), -1).T


def _picked(vector: Register, lanes: np.ndarray) -> Register:
    """Those lanes, and then any others, up to the width of a vector."""
    picks, width = lanes.tolist(), lanes_for(len(lanes))
    if picks == list(range(picks[0], picks[0] + len(picks))) and picks[0] % width == 0:
        picks = list(range(picks[0], picks[0] + width))
    if picks == list(range(vector.type.lanes)) and len(picks) == width:
        return vector
    return vector.shuffle(picks + picks[:1] * (width - len(picks)))
