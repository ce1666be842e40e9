"""The code of one loop nest: plain loops over the outer axes, and vectors along the last."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.compiler.codegen.call import emit_call
from tinygrad_seq.compiler.codegen.prefetching import Fetch, spread
from tinygrad_seq.compiler.codegen.statements import (
    Report,
    combined,
    computed,
    fold,
    fold_each,
    neutral,
)
from tinygrad_seq.compiler.loops import kernels
from tinygrad_seq.compiler.loops.fusion import Nest
from tinygrad_seq.compiler.loops.kernels import Statement
from tinygrad_seq.compiler.loops.views import Buffer, Space, View
from tinygrad_seq.ir.primitives import compute, element_cost
from tinygrad_seq.native.llvm_ir import Function, Variable
from tinygrad_seq.native.values import INT, Register, Type
from tinygrad_seq.ops.selection import Where

_UNROLLED_STATEMENTS = 160
_UNROLLED_VECTORS = 8
_CHAINED_CYCLES = 16
_MOST_PARTIALS = 128  # vectors on the stack, for each reduction


class Chunk(NamedTuple):
    """The part of the last axis that one vector covers."""

    start: Any
    active: int  # lanes


class NestEmitter:
    def __init__(
        self,
        code: Function,
        nest: Nest,
        pointer: Callable[[Buffer], Register],
        report: Report,
        padded: Container[Buffer] = (),
    ) -> None:
        """`pointer` finds a buffer for the current row.

        The `padded` buffers have room for a whole vector anywhere, so they need no masked access.
        """
        self.padded = padded
        self.code, self.nest, self.report = code, nest, report
        *self.outer, self.length = nest[0].target.shape
        self.indices: list[Any] = [0] * len(self.outer)
        views = [view for statement in nest for view in statement.views()]
        stored = dict.fromkeys(view.buffer for view in views if view.buffer.is_in_memory)
        self.pointers = {buffer: pointer(buffer) for buffer in stored}

        lanes = code.module.target.lanes
        counts = [lanes(view.dtype) for view in views if view.dtype.itemsize >= 4]
        in_a_vector = max(counts, default=lanes(np.dtype(np.float32)))
        self.lanes = min(in_a_vector, 1 << (self.length - 1).bit_length())
        target = nest[0].target
        if target.lookup and (target.lookup.indices.strides[-1] or not target.strides[-1]):
            self.lanes = 1  # two lanes might add to one place

    def emit(self, fetches: Sequence[Fetch] = ()) -> None:
        first = self.nest[0]
        self.prefetch = spread(fetches, math.prod(self.outer) * -(-self.length // self.lanes))
        if isinstance(first.operation, Where) and first.target in first.operands[1:]:
            # Part of the state is reset in place. At most steps that would change nothing.
            chosen = self._load(first.operands[0], Chunk(0, self.lanes), {})
            with self.code.when((~chosen if first.operands[1] == first.target else chosen).any()):
                self._emit()
        else:
            self._emit()

    def _emit(self) -> None:
        if self.nest[0].is_call:
            emit_call(self.code, self.nest[0], self.pointers)
            return
        if self.nest[0].running:
            with self._loops(range(len(self.outer))):
                self._running_sum(self.nest[0])
            return

        # Reductions `across` the last axis stay in registers. So do those `down` the axis before
        # it, if the last is short enough, and those over `both`.
        vectors = -(-self.length // self.lanes)
        down = [each for each in self.nest if self.outer and self._reduces(each, -2, but_not=-1)]
        if vectors > _UNROLLED_VECTORS or vectors * len(self.nest) > _UNROLLED_STATEMENTS:
            down = []
        across = [each for each in self.nest if self._reduces(each, -1)]
        is_short = self.outer and self.outer[-1] * self.length <= kernels.LONG_SUM
        both = [each for each in across if is_short and self._reduces(each, -2)]
        partials = {each: self._room_for_partials(each) for each in across if self._waits(each)}
        across = [each for each in across if each not in both]
        turns = range(self._chains(vectors) if down or both else 1)

        with self._loops(range(len(self.outer) - 1)):
            chunks = self._all_chunks() if down else []
            columns = {(s, c.start): [self._start(s) for _ in turns] for s in down for c in chunks}
            wholes = {each: [self._start(each) for _ in turns] for each in both}
            for turn in self._rows(len(turns)):
                own = {each: self._start(each) for each in across}
                totals = own | {each: chains[turn] for each, chains in wholes.items()}
                for chunk in chunks or self._chunks(self.length):
                    self._body(chunk, totals | {s: columns[s, chunk.start][turn] for s in down})
                for statement, total in own.items():
                    self._finish_across(statement, total.value, partials.get(statement))
            for statement, address in partials.items():
                self._finish_together(statement, address)
            for statement, chains in wholes.items():
                self._finish_across(statement, _joined(statement, chains), None)
            for statement, chunk in itertools.product(down, chunks):
                self._update(statement, _joined(statement, columns[statement, chunk.start]), chunk)

    def _chains(self, vectors: int) -> int:
        """Into how many parts to split a total, so that a brief loop need not wait for it."""
        cycles = vectors * sum(element_cost(each.operation) for each in self.nest)
        counts = [n for n in (4, 2) if n * vectors <= 4 and n * cycles <= _CHAINED_CYCLES]
        return next((n for n in counts if self.outer[-1] % n == 0 and self.outer[-1] > n), 1)

    def _rows(self, together: int) -> Iterator[int]:
        """A loop over the last axis but one, if there is one, unrolled so many times."""
        if not self.outer:
            yield 0
            return
        with self.code.loop(0, self.outer[-1], together) as first:
            for turn in range(together):
                self.indices[-1] = first + turn if turn else first
                yield turn
        self.indices[-1] = 0

    @staticmethod
    def _reduces(statement: Statement, axis: int, but_not: int | None = None) -> bool:
        strides = statement.target.strides
        if not statement.combine or statement.target.lookup or strides[axis]:
            return False
        return but_not is None or strides[but_not] != 0

    @contextmanager
    def _loops(self, axes: range) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                self.indices[axis] = stack.enter_context(self.code.loop(0, self.outer[axis]))
            yield
        for axis in axes:
            self.indices[axis] = 0

    def _all_chunks(self) -> list[Chunk]:
        starts = range(0, self.length, self.lanes)
        return [Chunk(start, min(self.lanes, self.length - start)) for start in starts]

    def _chunks(self, length: int) -> Iterator[Chunk]:
        """A loop over the whole vectors, then what is left."""
        rest = length % self.lanes
        if length - rest == self.lanes:
            yield Chunk(0, self.lanes)
        elif length > rest:
            with self.code.loop(0, length - rest, self.lanes) as start:
                yield Chunk(start, self.lanes)
        if rest:
            yield Chunk(length - rest, rest)

    # Statements

    def _body(self, chunk: Chunk, totals: dict[Statement, Variable]) -> None:
        known: dict[View, Register] = {}
        self.prefetch()
        for statement in self.nest:
            operands = [self._read(view, chunk, known) for view in statement.operands]
            if statement.combine is None:
                value = computed(statement, operands, self._mask(chunk), self.report)
                known[statement.target] = value
                if statement.target.buffer.space is not Space.REGISTER:
                    self._store(statement.target, value, chunk)
            elif statement in totals:
                before = totals[statement].value
                after = combined(statement, before, operands)
                mask = self._mask(chunk)
                totals[statement].value = after if mask is None else mask.select(after, before)
            else:
                before = self._load(statement.target, chunk, known)
                after = combined(statement, before, operands)
                self._store(statement.target, after, chunk, known)

    def _start(self, statement: Statement) -> Variable:
        terms = self.length if self._reduces(statement, -1) else 1
        return Variable(neutral(self.code, statement, self.lanes, terms))

    def _update(self, statement: Statement, value: Register, chunk: Chunk) -> None:
        before = self._load(statement.target, chunk, {})
        self._store(statement.target, compute(statement.combine, before, value), chunk)

    def _finish_across(
        self, statement: Statement, lanes: Register, partials: Register | None
    ) -> None:
        if partials is not None:
            size = self.lanes * statement.target.dtype.itemsize
            return self.code.store(lanes, partials + self.indices[-1] * size)
        address, _ = self._address(statement.target, Chunk(0, 1), {})
        type = Type.of(statement.target.dtype)
        total = fold(statement.combine, lanes).to(type)
        self.code.store(compute(statement.combine, self.code.load(type, address), total), address)

    def _waits(self, statement: Statement) -> bool:
        """Whether a reduction's lanes are better combined for several results at once."""
        if not (self.outer and self._reduces(statement, -1) and statement.target.strides[-2] == 1):
            return False
        is_short = self.length <= min(8 * self.lanes, kernels.LONG_SUM)
        return self.lanes > 2 and 2 < self.outer[-1] <= _MOST_PARTIALS and is_short

    def _room_for_partials(self, statement: Statement) -> Register:
        size = self.outer[-1] * self.lanes * statement.target.dtype.itemsize
        return self.code.allocate(f"[{size} x i8], align 64")

    def _finish_together(self, statement: Statement, partials: Register) -> None:
        code, target, lanes = self.code, statement.target, self.lanes
        type, item = Type.of(target.dtype, lanes), target.dtype.itemsize
        first, _ = self._address(target, Chunk(0, 1), {})
        for start, count in self._chunks(self.outer[-1]):
            rows = partials + start * (lanes * item)
            vectors = [code.load(type, rows + n * lanes * item) for n in range(count)]
            totals, at = fold_each(statement.combine, vectors), first + start * item
            mask = code.first_lanes(count, totals.type.lanes) if count < totals.type.lanes else None
            before = code.load(totals.type, at, mask)
            code.store(compute(statement.combine, before, totals), at, mask)

    def _running_sum(self, statement: Statement) -> None:
        lanes = self.lanes
        carried = Variable(self.code.constant(Type.of(statement.target.dtype, lanes), 0))
        for chunk in self._chunks(self.length):
            sums = self._read(statement.operands[0], chunk, {})
            for shift in (1 << power for power in range(lanes.bit_length() - 1)):
                earlier = [lane - shift if lane >= shift else lanes for lane in range(lanes)]
                sums += sums.shuffle(earlier)  # lane number `lanes` is zero
            sums += carried.value
            self._store(statement.target, sums, chunk)
            carried.value = sums.shuffle([lanes - 1] * lanes)

    # Memory

    def _mask(self, chunk: Chunk) -> Register | None:
        if chunk.active == self.lanes:
            return None
        return self.code.first_lanes(chunk.active, self.lanes)

    def _is_padded(self, view: View, address: Register) -> bool:
        return view.buffer in self.padded and not address.type.lanes

    def _position(self, view: View, chunk: Chunk) -> Any:
        """Of the chunk's first element."""
        steps = zip([*self.indices, chunk.start], view.strides)
        return sum((index * stride for index, stride in steps if stride), view.offset)

    def _lane_steps(self, stride: int) -> Register:
        steps = [lane * stride for lane in range(self.lanes)]
        return self.code.constant(INT.times(self.lanes), steps)

    def _address(
        self, view: View, chunk: Chunk, known: dict[View, Register]
    ) -> tuple[Register, int]:
        """The first lane's address and the stride; or, if they are scattered, each lane's."""
        size, stride = view.dtype.itemsize, view.strides[-1] if self.lanes > 1 else 1
        address = self.pointers[view.buffer] + self._position(view, chunk) * size
        if view.lookup is not None:
            index = self._read(view.lookup.indices, chunk, known)
            index = index.bits_as("u").at_most(view.lookup.limit - 1)
            distance = index.to(INT) * (view.lookup.stride * size)
            if self.lanes > 1 and view.lookup.indices.strides[-1]:
                return address + (distance + self._lane_steps(stride * size)), 1
            address += distance.lane(0)
        if abs(stride) <= 1:
            return address, stride
        return address + self._lane_steps(stride * size), 1

    def _read(self, view: View, chunk: Chunk, known: dict[View, Register]) -> Register:
        if view not in known:
            known[view] = self._load(view, chunk, known)
        return known[view]

    def _load(self, view: View, chunk: Chunk, known: dict[View, Register]) -> Register:
        code, type, mask = self.code, Type.of(view.dtype, self.lanes), self._mask(chunk)
        if view.buffer.space is Space.LITERAL:
            return code.constant(type, view.buffer.number)
        if view.buffer.space is Space.COUNTER:
            first = code.integer(self._position(view, chunk))
            return first.splat(self.lanes) + self._lane_steps(view.strides[-1])
        address, stride = self._address(view, chunk, known)
        if stride == 0:
            return code.load(type.times(0), address).splat(self.lanes)
        if stride == 1:
            return code.load(type, address, None if self._is_padded(view, address) else mask)
        lowest = address + (1 - self.lanes) * view.dtype.itemsize
        return _reversed(code.load(type, lowest, None if mask is None else _reversed(mask)))

    def _store(
        self, view: View, value: Register, chunk: Chunk, known: dict[View, Register] | None = None
    ) -> None:
        address, stride = self._address(view, chunk, known or {})
        mask = self._mask(chunk)
        if stride == 1 and mask is not None and self._is_padded(view, address):
            is_last = view.is_whole() and not self.outer  # then nothing lies in the other lanes
            self.code.store(
                value if is_last else mask.select(value, self.code.load(value.type, address)),
                address,
            )
        elif stride == 1 and mask is not None and not address.type.lanes:
            self.code.store_first(chunk.active, value, address)
        elif stride == 1:
            self.code.store(value, address, mask)
        else:
            assert stride == -1
            lowest = address + (1 - self.lanes) * view.dtype.itemsize
            self.code.store(_reversed(value), lowest, None if mask is None else _reversed(mask))


def _joined(statement: Statement, chains: list[Variable]) -> Register:
    values = [each.value for each in chains]
    return functools.reduce(functools.partial(compute, statement.combine), values)


def _reversed(vector: Register) -> Register:
    return vector.shuffle(range(vector.type.lanes)[::-1])
