"""The code of a whole loop over time, forward or backward. `stages` describes its shape."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from tinygrad_seq.compiler.emit_nest import NestEmitter
from tinygrad_seq.compiler.fuse import Nest
from tinygrad_seq.compiler.kernels import Product, ProductSum
from tinygrad_seq.compiler.layout import Carry, Header, Job, Layout
from tinygrad_seq.compiler.stages import Phases, Stage
from tinygrad_seq.compiler.views import Buffer, Space, View
from tinygrad_seq.native import product, subnormals, threads, tiles
from tinygrad_seq.native.ir import Function, Module, Variable
from tinygrad_seq.native.target import Target
from tinygrad_seq.native.values import INT, POINTER, Register, Type
from tinygrad_seq.ops.gathering import CheckIndex

_SHARED_FROM = 1 << 15  # elements in a matrix, for one product to be worth splitting across threads


class LoopCode(NamedTuple):
    """All that the emitter needs to know."""

    phases: Phases
    layout: Layout
    carries: list[Carry]
    sums: list[Buffer]
    tape: int  # bytes in a record
    is_backward: bool


def emit_loop(loop: LoopCode, target: Target) -> tuple[Module, list[CheckIndex]]:
    """A module with the function `run(table, mailboxes)`, and the checks that it may report."""
    module = Module(target)
    job = _JobEmitter(module.function("job", POINTER, INT), loop)
    job.emit()
    code = module.function("run", POINTER, POINTER)
    table, mailboxes = code.parameters
    code.store(mailboxes, table + 8 * Header._fields.index("mailboxes"))
    header = _header(code)

    def on_all(task: Function, parts: Register) -> None:
        code.call(threads.fork_join_address(), [mailboxes, code.pointer_to(task), table, parts])

    if loop.layout.matrices:
        with code.when(header.is_first != 0):
            on_all(_emit_packing(module, loop.layout), header.threads)
    on_all(job.code, header.jobs)
    if loop.sums:
        with code.when(header.jobs > header.is_first):
            on_all(_emit_totals(module, loop.sums), header.threads)
    return module, job.checks


def _header(code: Function) -> Header:
    addresses = ("mailboxes", "segment", "tape", "packed", "workspaces")
    types = [POINTER if name in addresses else INT for name in Header._fields]
    return Header(*[code.word(code.parameters[0], n, type) for n, type in enumerate(types)])


def _array(code: Function, buffer: Buffer) -> Register:
    """The caller's array for `buffer`."""
    return code.word(code.parameters[0], buffer.port, POINTER)


def _bytes(view: View) -> list[int]:
    return [stride * view.dtype.itemsize for stride in view.strides]


def _emit_packing(module: Module, layout: Layout) -> Function:
    code = module.function("pack_matrices", POINTER, INT)
    header = _header(code)
    for matrix, offset in layout.matrices.items():
        (depth, columns), (row, column) = matrix.shape, _bytes(matrix)
        source = _array(code, matrix.buffer) + matrix.offset * matrix.dtype.itemsize
        width = tiles.panels(module.target, matrix.dtype, depth, columns).row
        packing = tiles.Packing(
            source, header.packed + offset, row, column, depth, columns, width, header.threads
        )
        code.call(product.routines(matrix.dtype).pack, [code.table(packing), code.parameters[1]])
    return code


def _emit_totals(module: Module, sums: list[Buffer]) -> Function:
    """Add the jobs' sums to the totals, in a fixed order so that results repeat bit for bit."""
    code = module.function("add_up", POINTER, INT)
    header = _header(code)
    for buffer in sums:
        vector = Type.of(buffer.dtype, module.target.lanes(buffer.dtype))
        first, last = tiles.share(
            code.integer(buffer.size), code.parameters[1], header.threads, vector.lanes
        )
        array = _array(code, buffer)
        with code.loop(first, last, vector.lanes) as start:
            mask, at = code.first_lanes(last - start, vector.lanes), start * buffer.dtype.itemsize
            total = Variable(code.load(vector, array + at, mask))
            with code.loop(header.is_first, header.jobs) as job:
                workspace = header.workspaces + job * header.workspace_size
                total.value += code.load(vector, workspace + buffer.offset + at)
            code.store(total.value, array + at, mask)
    return code


class _Records(NamedTuple):
    """The consecutive records that a stage works on."""

    first: Register
    size: Register
    origins: dict[Space, tuple[Register, int]]  # the first one's address, and the stride


class _JobEmitter:
    def __init__(self, code: Function, loop: LoopCode) -> None:
        self.code, self.loop = code, loop
        self.checks: list[CheckIndex] = []
        self.header = header = _header(code)
        layout, part = loop.layout, code.parameters[1]
        fields = len(Job._fields)
        job = Job(*[code.word(header.segment, part * fields + n) for n in range(fields)])
        tables = {name: header.segment + getattr(job, name) * 8 for name in Job._fields[3:]}
        self.job = job._replace(**tables)
        workspace = header.workspaces + part * header.workspace_size
        # The very first job starts the totals, so it adds straight into the caller's arrays.
        starts_totals = (part == 0) & (header.is_first != 0)
        self.sums = {
            buffer: starts_totals.choose(_array(code, buffer), workspace + buffer.offset)
            for buffer in loop.sums
        }
        self.scratch = workspace + layout.sums
        self.slots = self.scratch + layout.scratch
        self.window = self.slots + header.slots * layout.slot

    def emit(self) -> None:
        code, job, loop = self.code, self.job, self.loop
        for buffer, address in self.sums.items():
            code.clear_bytes(address, buffer.nbytes)
        for _, caller, own, size in self._carried():
            code.copy_bytes(own, caller, size)
            if loop.is_backward:  # a short row joins in at an odd or an even step
                code.copy_bytes(own + loop.layout.state, caller, size)
        with (
            subnormals.flushed(code) if loop.is_backward else nullcontext(),
            self._windows() as (start, stop),
        ):
            self._stages(loop.phases.before, self._records(start, stop, start))
            with code.loop(0, stop - start) as count:
                step = stop - 1 - count if loop.is_backward else start + count
                self._stages(loop.phases.during, self._records(step, step + 1, start))
            self._stages(loop.phases.after, self._records(start, stop, start))
        for slot, caller, own, size in self._carried():
            half = 1 if loop.is_backward else code.word(job.lengths, slot) & 1
            code.copy_bytes(caller, own + half * loop.layout.state, size)

    def _carried(self) -> Iterator[tuple[Register, Register, Register, int]]:
        """For each slot and part of the state: the caller's copy, the loop's, and their size."""
        code = self.code
        with code.loop(0, self.job.slots) as slot:
            row = code.word(self.job.rows, slot)
            for buffer, _ in self.loop.carries:
                own = self.slots + slot * self.loop.layout.slot + buffer.offset
                yield slot, _array(code, buffer) + row * buffer.nbytes, own, buffer.nbytes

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

        with code.as_long_as(lambda: done.value < job.steps):
            count = Variable(code.integer(1))
            with code.as_long_as(lambda: has_room(count.value + 1)):
                count.value += 1
            yield steps(count.value)
            done.value += count.value

    def _records(self, start: Register, stop: Register, window_start: Register) -> _Records:
        code, layout, starts = self.code, self.loop.layout, self.job.starts
        first = code.word(starts, start)
        in_window = first - code.word(starts, window_start)
        origins = {
            Space.SCRATCH: (self.scratch, 0),
            Space.SLOT: (self.slots, layout.slot),
            Space.STATE: (self.slots + (start & 1) * layout.state, layout.slot),
            Space.NEXT: (self.slots + (stop & 1) * layout.state, layout.slot),
            Space.WINDOW: (self.window + in_window * layout.window, layout.window),
            Space.TAPE: (
                self.header.tape + (self.job.first_record + first) * self.loop.tape,
                self.loop.tape,
            ),
        }
        return _Records(first, code.word(starts, stop) - first, origins)

    def _stages(self, stages: list[Stage], records: _Records) -> None:
        for stage in stages:
            if isinstance(stage, list):
                self._row_by_row(stage, records)
            else:
                self._product(stage, records)

    def _row_by_row(self, nests: list[Nest], records: _Records) -> None:
        code, table = self.code, self.code.parameters[0]
        with code.loop(0, records.size) as index:
            time = code.word(self.job.times, records.first + index) + self.header.time_offset
            row = code.word(self.job.rows, records.first + index)

            def pointer(buffer: Buffer) -> Register:
                if buffer.space is Space.SHARED:
                    return _array(code, buffer)
                if buffer.space is Space.SUM:
                    return self.sums[buffer]
                if buffer.space is Space.ROW:
                    return _array(code, buffer) + row * buffer.nbytes
                if buffer.space is Space.STEP:
                    per_step, per_row = (code.word(table, buffer.port + n) for n in (1, 2))
                    return _array(code, buffer) + (time * per_step + row * per_row)
                origin, stride = records.origins[buffer.space]
                return origin + index * stride + buffer.offset

            for nest in nests:
                NestEmitter(code, nest, pointer, self._report).emit()

    def _report(self, check: CheckIndex, index: Register) -> None:
        self.checks.append(check)
        table = self.code.parameters[0]
        self.code.store(self.code.integer(len(self.checks)), table)
        self.code.store(index, table + 8)

    def _product(self, kernel: Product | ProductSum, records: _Records) -> None:
        """A tile steps along one axis: from record to record, or through one record's own rows."""
        code, header = self.code, self.header
        own_rows = kernel.left.shape[0]
        by_record: Any = code.integer(own_rows) > records.size
        rows = by_record.choose(own_rows, records.size) if own_rows > 1 else records.size
        calls = by_record.choose(records.size, own_rows) if own_rows > 1 else 1
        with code.loop(0, calls) as call:

            def operand(view: View) -> tuple[Register, Any]:
                """Its address for this call, and the stride between the tile's rows."""
                if view.buffer.space is Space.SHARED:
                    origin, per_record = _array(code, view.buffer), 0
                else:
                    origin, per_record = records.origins[view.buffer.space]
                    origin += view.buffer.offset
                origin += view.offset * view.dtype.itemsize
                if own_rows == 1:
                    return origin, per_record
                per_row = _bytes(view)[0]
                return origin + call * by_record.choose(per_record, per_row), by_record.choose(
                    per_row, per_record
                )

            left, left_row = operand(kernel.left)
            sizes: tuple[Any, ...]
            if isinstance(kernel, Product):
                depth, columns = kernel.matrix.shape
                packed = tiles.panels(code.module.target, kernel.matrix.dtype, depth, columns)
                right = header.packed + self.loop.layout.matrices[kernel.matrix]
                out, out_row = operand(kernel.target)
                addend, addend_row = operand(kernel.addend) if kernel.addend else (0, 0)
                strides = (
                    left_row,
                    _bytes(kernel.left)[1],
                    packed.row,
                    packed.panel,
                    addend_row,
                    out_row,
                )
                sizes, matrix = (rows, depth, columns), kernel.matrix
            else:
                matrix = kernel.target
                right, right_row = operand(kernel.right)
                addend = out = self.sums[matrix.buffer] + matrix.offset * matrix.dtype.itemsize
                panel, out_row = tiles.panel_bytes(code.module.target), _bytes(matrix)[0]
                strides = _bytes(kernel.left)[1], left_row, right_row, panel, out_row, out_row
                sizes = matrix.shape[0], rows, matrix.shape[1]

            # With one job and several threads, the threads share each product's columns.
            parts: Any = header.threads // header.jobs if matrix.size >= _SHARED_FROM else 1
            arguments = code.table(
                tiles.Multiplication(left, right, addend, out, *strides, *sizes, 1, parts)
            )
            multiply = product.routines(matrix.dtype).multiply
            if isinstance(parts, int):
                code.call(multiply, [arguments, 0])
            else:
                task = code.constant(POINTER, multiply)
                code.call(threads.fork_join_address(), [header.mailboxes, task, arguments, parts])
