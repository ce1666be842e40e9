"""The code that takes one job's rows through time. `hoisting` gives it its shape."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from tinygrad_seq.compiler.codegen.matmul import emit_matmul
from tinygrad_seq.compiler.codegen.nest import NestEmitter
from tinygrad_seq.compiler.codegen.prefetching import Fetch, shares
from tinygrad_seq.compiler.loops.fusion import Nest
from tinygrad_seq.compiler.loops.hoisting import Phases, Stage
from tinygrad_seq.compiler.loops.kernels import InnerLoop, buffers_of
from tinygrad_seq.compiler.loops.layout import Carry, Header, Job, Layout, kernels_of
from tinygrad_seq.compiler.loops.views import Buffer, Space
from tinygrad_seq.compiler.passes.form import Form
from tinygrad_seq.native.llvm_ir import Function, Variable
from tinygrad_seq.native.memory import ALIGNMENT
from tinygrad_seq.native.values import INT, POINTER, Register
from tinygrad_seq.ops.gathering import CheckIndex

_TABLES = Job._fields[Job._fields.index("starts") :]
_PREFETCH_RECORDS = 8
_PREFETCH_BYTES = 1 << 15  # of more, too little would stay in the cache until it is used


class LoopCode(NamedTuple):
    """All that the emitter needs to know."""

    phases: Phases
    layout: Layout
    carries: list[Carry]
    sums: list[Buffer]
    residuals: int  # bytes in a record
    is_backward: bool
    form: Form


def read_header(code: Function) -> Header:
    addresses = ("mailboxes", "segment", "residuals", "packed", "workspaces")
    types = [POINTER if name in addresses else INT for name in Header._fields]
    return Header(*[code.word(code.parameters[0], n, type) for n, type in enumerate(types)])


def caller_array(code: Function, buffer: Buffer) -> Register:
    """The address of the caller's array for `buffer`."""
    return code.word(code.parameters[0], buffer.argument, POINTER)


def _caller_steps(code: Function, buffer: Buffer) -> list[Register]:
    """The address of the caller's (time, row, ...) array, and its strides for time and rows."""
    strides = [code.word(code.parameters[0], buffer.argument + n) for n in (1, 2)]
    return [caller_array(code, buffer), *strides]


@contextmanager
def inner_loop(code: Function, loop: InnerLoop, counter: Register) -> Iterator[None]:
    """Run through the steps of `loop`, with the number of each at the address `counter`."""
    with code.loop(0, loop.length) as count:
        code.store(loop.length - 1 - count if loop.reverse else count, counter)
        yield


class Records(NamedTuple):
    """The consecutive records that a stage works on."""

    first: Register
    size: Register
    steps: tuple[Register, Register]
    origins: dict[Space, tuple[Register, int]]  # the first one's address, and the stride
    is_repeated: bool = False  # in an inner loop


class JobEmitter:
    def __init__(self, code: Function, loop: LoopCode) -> None:
        self.code, self.loop = code, loop
        self.checks: list[CheckIndex] = []
        self.header = header = read_header(code)
        layout, (_, number, thread) = loop.layout, code.parameters
        fields = len(Job._fields)
        job = Job(*[code.word(header.segment, number * fields + n) for n in range(fields)])
        tables = {name: header.segment + getattr(job, name) * 8 for name in _TABLES}
        self.job = job._replace(**tables)
        self.own_sums = header.workspaces + number * layout.sums
        # The very first job starts the totals, so it adds straight into the caller's arrays.
        starts_totals = (number == 0) & (header.is_first != 0)
        self.sums = {
            buffer: starts_totals.select(caller_array(code, buffer), self.own_sums + buffer.offset)
            for buffer in loop.sums
        }
        used = dict.fromkeys(b for kernel in kernels_of(loop.phases) for b in buffers_of(kernel))
        self.steps = {each: _caller_steps(code, each) for each in used if each.space is Space.STEP}
        workspaces = header.workspaces + header.jobs * layout.sums
        self.scratch = workspaces + thread * header.workspace_size
        self.room = header.packed + layout.packed + thread * layout.room
        self.slots = self.scratch + layout.scratch
        self.window = self.slots + header.slots * layout.slot

    def emit(self) -> None:
        code, loop = self.code, self.loop
        for buffer, address in self.sums.items():
            code.clear_bytes(address, buffer.nbytes)
        for _, caller, own, size in self._carried():
            code.copy_bytes(own, caller, size)
            if loop.is_backward:  # a short row joins in at an odd or an even step
                code.copy_bytes(own + loop.layout.state, caller, size)
        self._all_rows()
        for slot, caller, own, size in self._carried():
            code.copy_bytes(caller, own + self._final_half(slot) * loop.layout.state, size)

    def _final_half(self, slot: Register) -> Any:
        """Which of a slot's two copies of the state its last step writes."""
        return 1 if self.loop.is_backward else self.code.word(self.job.lengths, slot) & 1

    def _all_rows(self) -> None:
        code, loop = self.code, self.loop
        with self._windows() as (start, stop):
            self._before(self._records(start, stop, start))
            with code.loop(0, stop - start) as count:
                step = stop - 1 - count if loop.is_backward else start + count
                self._step(self._records(step, step + 1, start))
            self._after(self._records(start, stop, start))

    def _before(self, window: Records) -> None:
        self._stages(self.loop.phases.before, window)

    def _step(self, records: Records) -> None:
        self._stages(self.loop.phases.during, records)

    def _after(self, window: Records) -> None:
        self._stages(self.loop.phases.after, window)

    def _carried(self) -> Iterator[tuple[Register, Register, Register, int]]:
        """For each slot and part of the state: the caller's copy, the loop's, and their size."""
        code = self.code
        with code.loop(0, self.job.slots) as slot:
            row = code.word(self.job.rows, slot)
            for buffer, _ in self.loop.carries:
                own = self.slots + slot * self.loop.layout.slot + buffer.offset
                yield slot, caller_array(code, buffer) + row * buffer.nbytes, own, buffer.nbytes

    @contextmanager
    def _windows(self) -> Iterator[tuple[Register, Register]]:
        """A loop over runs of steps, each with as many records as fit in the window."""
        code, job, is_backward = self.code, self.job, self.loop.is_backward
        done = Variable(code.integer(0))

        def steps(count: Register) -> tuple[Register, Register]:
            first, last = done.value, (done.value + count).at_most(job.steps)
            return (job.steps - last, job.steps - first) if is_backward else (first, last)

        def has_room(count: Register) -> Register:
            start, stop = steps(count)
            records = code.word(job.starts, stop) - code.word(job.starts, start)
            return (done.value + count <= job.steps) & (records <= self.header.window)

        with code.while_(lambda: done.value < job.steps):
            count = Variable(code.integer(1))
            with code.while_(lambda: has_room(count.value + 1)):
                count.value += 1
            yield steps(count.value)
            done.value += count.value

    def _records(self, start: Register, stop: Register, window_start: Register) -> Records:
        code, layout, starts = self.code, self.loop.layout, self.job.starts
        first = code.word(starts, start)
        in_window = first - code.word(starts, window_start)
        origins = {
            Space.SCRATCH: (self.scratch, 0),
            Space.SLOT: (self.slots, layout.slot),
            Space.STATE: (self.slots + (start & 1) * layout.state, layout.slot),
            Space.NEXT: (self.slots + (stop & 1) * layout.state, layout.slot),
            Space.WINDOW: (self.window + in_window * layout.window, layout.window),
            Space.RESIDUALS: (self._residuals(first), self.loop.residuals),
        }
        origins |= {Space.ROW: origins[Space.SLOT], Space.STEP: origins[Space.WINDOW]}  # in lanes
        return Records(first, code.word(starts, stop) - first, (start, stop), origins)

    def _stages(self, stages: list[Stage], records: Records) -> None:
        for stage in stages:
            if isinstance(stage, list):
                self._row_by_row(stage, records)
            elif isinstance(stage, InnerLoop):
                with inner_loop(self.code, stage, self._origin(records, stage.counter)[0]):
                    self._stages(stage.body + stage.updates, records._replace(is_repeated=True))
            elif stage.target.buffer.space is Space.ROW:
                self._for_each_row(stage, records)
            else:
                origin = partial(self._origin, records)
                self._matmul(stage, records.size, origin)

    def _matmul(self, kernel: Any, records: Register, origin: Any) -> None:
        emit_matmul(self.code, kernel, self.header, self.loop.layout, self.room, records, origin)

    def _for_each_row(self, kernel: Any, records: Records) -> None:
        """A row's own matrix gets the sum over its steps, as long as those are evenly spaced."""
        code, starts, (start, stop) = self.code, self.job.starts, records.steps

        def rows_at(step: Register) -> Register:
            return code.word(starts, step + 1) - code.word(starts, step)

        step = Variable(start)
        with code.while_(lambda: step.value < stop):
            first, rows = step.value, rows_at(step.value)
            with code.while_(
                lambda: (step.value < stop) & (rows_at(step.value.at_most(stop - 1)) == rows)
            ):
                step.value += 1
            with code.loop(0, rows) as slot:
                record = code.word(starts, first) + slot

                def origin(buffer: Buffer) -> tuple[Register, Any]:
                    if buffer.space is Space.ROW:
                        return self._in_callers(buffer, *self._time_and_row(record)), 0
                    address = self._in_record(records, buffer, record - records.first)
                    return address, rows * self._origin(records, buffer)[1]

                self._matmul(kernel, step.value - first, origin)

    def _row_by_row(self, nests: list[Nest], records: Records) -> None:
        code = self.code
        with code.loop(0, records.size) as index:
            fetches = [] if records.is_repeated else self._upcoming(nests, records, index)
            time, row = self._time_and_row(records.first + index)

            def pointer(buffer: Buffer) -> Register:
                if buffer.space in (Space.ROW, Space.IN_PLACE, Space.STEP):
                    return self._in_callers(buffer, time, row)
                return self._in_record(records, buffer, index)

            for nest, share in zip(nests, shares(fetches, nests)):
                NestEmitter(code, nest, pointer, self._report).emit(share)

    def _in_record(self, records: Records, buffer: Buffer, index: Register) -> Register:
        origin, stride = self._origin(records, buffer)
        return origin + index * stride if stride else origin

    def _in_callers(self, buffer: Buffer, time: Register, row: Register) -> Register:
        if buffer.space is Space.STEP:
            return self._at_step(buffer, time, row)
        start = caller_array(self.code, buffer)
        return start if buffer.space is Space.SHARED else start + row * buffer.nbytes

    def _time_and_row(self, record: Register) -> tuple[Register, Register]:
        time = self.code.word(self.job.times, record) + self.header.time_offset
        return time, self.code.word(self.job.rows, record)

    def _at_step(self, buffer: Buffer, time: Register, row: Register) -> Register:
        data, per_step, per_row = self.steps[buffer]
        return data + (time * per_step + row * per_row)

    def _upcoming(self, nests: list[Nest], records: Records, index: Register) -> list[Fetch]:
        """What the nests will use of a later record: of the caller's arrays, and its residuals."""
        code, job = self.code, self.job
        ahead = code.integer(_PREFETCH_RECORDS)
        if self.loop.is_backward:  # which goes up through these records, and then to earlier ones
            earlier = (ahead - 2 * records.size).at_most(-_PREFETCH_RECORDS)
            ahead = (index + ahead < records.size).select(ahead, earlier)
        last = code.word(job.starts, job.steps) - 1
        record = (records.first + index + ahead).at_least(0).at_most(last)
        time, row = self._time_and_row(record)

        statements = [statement for nest in nests for statement in nest]
        written = {statement.target.buffer for statement in statements}
        buffers = dict.fromkeys(each for statement in statements for each in buffers_of(statement))
        fetches = [
            Fetch(self._at_step(each, time, row), range(0, each.nbytes, ALIGNMENT), each in written)
            for each in buffers
            if each.space is Space.STEP
        ]
        if saved := [each for each in buffers if each.space is Space.RESIDUALS]:
            ends = min(b.offset for b in saved), max(b.offset + b.nbytes for b in saved)
            to_write = not self.loop.is_backward
            fetches.append(Fetch(self._residuals(record), range(*ends, ALIGNMENT), to_write))
        return [
            each for each in fetches if each.offsets.stop - each.offsets.start <= _PREFETCH_BYTES
        ]

    def _residuals(self, record: Register) -> Register:
        return self.header.residuals + (self.job.first_record + record) * self.loop.residuals

    def _report(self, check: CheckIndex, index: Register) -> None:
        self.checks.append(check)
        table = self.code.parameters[0]
        with self.code.when(self.code.word(table, 0) == 0):  # the first failure may cause others
            self.code.store(self.code.integer(len(self.checks)), table)
            self.code.store(index, table + 8)

    def _origin(self, records: Records, buffer: Buffer) -> tuple[Register, int]:
        """Where `buffer` is for the first record, and the distance to that of the next."""
        if buffer.space is Space.SHARED:
            return caller_array(self.code, buffer), 0
        if buffer.space is Space.SUM:
            return self.sums[buffer], 0
        origin, stride = records.origins[buffer.space]
        return origin + buffer.offset, stride
