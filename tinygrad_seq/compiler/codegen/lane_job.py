"""A job whose records are blocks of rows, with a row in each lane of every vector.

All rows of a block are at the same time. One that is padding there, or past the end of the batch,
is idle. It computes like the others, on whatever it is given, but it keeps its state, gives zeros,
adds to no gradient and fails no check.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

from tinygrad_seq.compiler.codegen.job import JobEmitter, LoopCode, Records, caller_array
from tinygrad_seq.compiler.codegen.lane_moves import Moved, active_lanes, move
from tinygrad_seq.compiler.codegen.lane_nest import LaneNestEmitter
from tinygrad_seq.compiler.codegen.statements import fold
from tinygrad_seq.compiler.loops.fusion import Nest
from tinygrad_seq.compiler.loops.kernels import buffers_of, written_by
from tinygrad_seq.compiler.loops.layout import kernels_of
from tinygrad_seq.compiler.loops.views import Buffer, Space
from tinygrad_seq.native.llvm_ir import Function
from tinygrad_seq.native.values import INT, POINTER, Register, Type
from tinygrad_seq.ops.arithmetic import ADD

_PREFETCH_STEPS = 8
_UNROLLED_CYCLES = 56
_LONG_STEP = 100  # kernels. A longer one is unrolled less, for the sake of compile time.
_STACK_BYTES = 1 << 15
_ON_STACK = 16  # elements. If a buffer's loops are all unrolled, LLVM then keeps it in registers.


class LaneJobEmitter(JobEmitter):
    def __init__(self, code: Function, loop: LoopCode) -> None:
        super().__init__(code, loop)
        self.lanes, kernels = loop.form.lanes, list(kernels_of(loop.phases))
        self.written = {buffer for kernel in kernels for buffer in written_by(kernel)}
        used = dict.fromkeys(b for kernel in kernels for b in buffers_of(kernel) if b.size)
        self.per_row = [each for each in used if each.space is Space.ROW]
        self.per_step = [each for each in used if each.space is Space.STEP]
        self.carries = [carry for carry in loop.carries if carry.current.size]
        if loop.form.steps_as_rows:
            self.steps = {b: [data, step, step] for b, (data, step, _) in self.steps.items()}
        self.totals = self.sums
        self.sums = {buffer: self.own_sums + buffer.offset for buffer in loop.sums}
        self.unrolled = _UNROLLED_CYCLES * min(1, _LONG_STEP / max(len(kernels), 1))
        small = [b for b in used if b.space is Space.SCRATCH and b.size <= _ON_STACK]
        small = [b for b in small if b.lanes > 1]  # an inner loop keeps its counter in the scratch
        self.on_stack = {
            each: code.allocate(f"[{each.nbytes} x i8], align 64")
            for each, total in zip(small, itertools.accumulate(each.nbytes for each in small))
            if total <= _STACK_BYTES
        }

    def emit(self) -> None:
        code, layout, state = self.code, self.loop.layout, [each for each, _ in self.carries]
        code.clear_bytes(self.own_sums, layout.sums)
        slots = self._moved(0, self.job.slots, 0, layout.slot)  # the first step's records
        self._move(self.per_row + state, slots, self.slots, inward=True)
        if self.loop.is_backward:  # a short block joins in at an odd or an even step
            self._copy_state(lambda slot: (1, 0))
        self._all_rows()
        self._copy_state(lambda slot: (0, self._final_half(slot)))
        totals = [each for each in self.per_row if each in self.written]
        self._move(totals + state, slots, self.slots, inward=False)
        for buffer, address in self.sums.items():
            _add_lanes(code, buffer, address, self.totals[buffer])

    def _copy_state(self, halves: Callable[[Register], tuple[Any, Any]]) -> None:
        """In each slot, to one of its halves from another."""
        code, layout = self.code, self.loop.layout
        with code.loop(0, self.job.slots) as slot:
            record = self.slots + slot * layout.slot
            to, source = (record + half * layout.state for half in halves(slot))
            with code.when(to != source):
                code.copy_bytes(to, source, layout.state)

    def _before(self, window: Records) -> None:
        self._move_window(window, inward=True)

    def _after(self, window: Records) -> None:
        self._move_window(window, inward=False)

    def _move_window(self, window: Records, inward: bool) -> None:
        code, job = self.code, self.job
        last = code.word(job.starts, job.steps) - 1
        rises = (code.word(job.times, last) > code.word(job.times, 0)) ^ self.loop.is_backward
        ahead = rises.select(_PREFETCH_STEPS, -_PREFETCH_STEPS)
        active = job.active + window.first * 8
        moved = self._moved(window.first, window.size, active, self.loop.layout.window, ahead)
        buffers = [each for each in self.per_step if (each in self.written) != inward]
        self._move(buffers, moved, self.window, inward)

    def _moved(self, first: Any, size: Any, active: Any, apart: int, ahead: Any = 0) -> Register:
        tables = self.job.times + first * 8, self.job.rows + first * 8, active
        offset, batch = self.header.time_offset, self.job.batch
        return self.code.table(Moved(*tables, size, apart, offset, batch, ahead))

    def _move(self, buffers: list[Buffer], moved: Register, own: Register, inward: bool) -> None:
        for buffer in buffers:
            array: Any = self.steps.get(buffer)
            array = array or [caller_array(self.code, buffer), 0, buffer.nbytes // self.lanes]
            move(self.code, buffer, moved, own + buffer.offset, array, inward)

    def _step(self, records: Records) -> None:
        stages = self.loop.phases.during
        has_last = stages and isinstance(stages[-1], list)
        self._stages(stages[:-1] if has_last else stages, records)
        last: Any = stages[-1] if has_last else []
        self._row_by_row(last, records, ends_step=True)

    def _row_by_row(self, nests: list[Nest], records: Records, ends_step: bool = False) -> None:
        code = self.code
        with code.loop(0, records.size) as index:
            bits = code.word(self.job.active, records.first + index)
            active = active_lanes(bits, self.lanes)

            @functools.cache
            def pointer(buffer: Buffer) -> Register:
                if buffer in self.on_stack:
                    return self.on_stack[buffer]
                return self._in_record(records, buffer, index)

            for nest in nests:
                LaneNestEmitter(code, nest, pointer, self._report, active, self.unrolled).emit()
            if ends_step:
                places = [(each, pointer(each), pointer(new)) for each, new in self.carries]
                with code.when(bits != (1 << self.lanes) - 1):
                    for place in places:
                        _keep_idle(active, *place)


def _add_lanes(code: Function, buffer: Buffer, source: Register, destination: Register) -> None:
    """Add up each element's lanes. The two addresses may be the same."""
    functions, name = code.module.functions, f"add_lanes_{buffer.dtype.name}"
    if name not in functions:
        adder, item = code.module.function(name, POINTER, POINTER, INT), buffer.dtype.itemsize
        vectors, totals, size = adder.parameters
        with adder.loop(0, size * item, item) as at:
            vector = adder.load(Type.of(buffer.dtype, buffer.lanes), vectors + at * buffer.lanes)
            adder.store(fold(ADD, vector), totals + at)
    code.call(code.pointer_to(functions[name]), [source, destination, buffer.size])


def _keep_idle(active: Register, buffer: Buffer, old: Register, new: Register) -> None:
    code, vector = active.function, Type.of(buffer.dtype, buffer.lanes)
    with code.loop(0, buffer.nbytes, buffer.nbytes // buffer.size) as at:
        kept = active.blend(code.load(vector, new + at), code.load(vector, old + at))
        code.store(kept, new + at)
