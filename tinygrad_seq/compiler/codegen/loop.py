"""The code of one call: pack the matrices, run the jobs, add up their sums."""

from __future__ import annotations

import numpy as np

from tinygrad_seq.compiler.codegen.job import JobEmitter, LoopCode, caller_array, read_header
from tinygrad_seq.compiler.codegen.lane_job import LaneJobEmitter
from tinygrad_seq.compiler.codegen.register_job import RegisterJobEmitter
from tinygrad_seq.compiler.loops.layout import JOBS_FOR_A_THREAD, Header, Layout, packed_size
from tinygrad_seq.native import large_matmul, packing, threads, tiles
from tinygrad_seq.native.llvm_ir import Function, Module, Variable
from tinygrad_seq.native.target import Target
from tinygrad_seq.native.values import INT, POINTER, Register, Type
from tinygrad_seq.ops.gathering import CheckIndex


def emit_loop(loop: LoopCode, target: Target) -> tuple[Module, list[CheckIndex]]:
    """A module with the function `run(table, mailboxes)`, and the checks that it may report."""
    module = Module(target)
    emitter = JobEmitter if loop.form.lanes == 1 else LaneJobEmitter
    emitter = RegisterJobEmitter if loop.form.in_registers else emitter
    job = emitter(module.function("job", POINTER, INT, INT), loop)
    job.emit()
    code = module.function("run", POINTER, POINTER)
    table, mailboxes = code.parameters
    code.store(mailboxes, table + 8 * Header._fields.index("mailboxes"))
    header = read_header(code)

    def on_all(task: Function, parts: Register, arguments: Register = table) -> None:
        code.call(threads.FORK_JOIN, [mailboxes, code.pointer_to(task), arguments, parts])

    if loop.layout.matrices:
        with code.when(header.is_first != 0):
            on_all(_emit_packing(module, loop.layout), header.threads)
    claims = code.allocate(f"[{8 + JOBS_FOR_A_THREAD * threads.MAX_THREADS} x i8], align 8")
    code.store(table, claims)
    code.clear_bytes(claims + 8, header.jobs)
    on_all(_emit_claiming(module, job.code), header.jobs.at_most(header.threads), claims)
    if loop.sums:
        with code.when(header.jobs > header.is_first):
            on_all(_emit_totals(module, loop), header.threads)
    return module, job.checks


def _emit_claiming(module: Module, job: Function) -> Function:
    """A thread runs its own share of the jobs, and then any that others have not started.

    It takes those from the far end. So where cores are equal, each job stays with one core's cache.
    The argument is the address of the loop's table, followed by a byte for each job.
    """
    code = module.function("claim_jobs", POINTER, INT)
    claims, thread = code.parameters
    table = code.word(claims, 0, POINTER)
    jobs, count = (code.word(table, Header._fields.index(name)) for name in ("jobs", "threads"))
    share = (jobs // count).at_least(1)
    with code.loop(0, (jobs > count).select(jobs, 1)) as turn:
        number = thread * share + (turn < share).select(turn, share - 1 - turn)
        number += (number < 0).select(jobs, 0)
        was = code.emit(Type("u", 8), f"atomicrmw xchg {claims + (number + 8)}, i8 1 monotonic")
        with code.when(was == 0):
            code.call(code.pointer_to(job), [table, number, thread])
    return code


def _emit_packing(module: Module, layout: Layout) -> Function:
    code = module.function("pack_matrices", POINTER, INT)
    header = read_header(code)
    for matrix, offset in layout.matrices.items():
        (count, depth, columns), (apart, row, column) = matrix.shape, matrix.byte_strides
        source = caller_array(code, matrix.buffer) + matrix.offset * matrix.dtype.itemsize
        panels = packing.panels(module.target, matrix.dtype, depth, columns)
        pack = large_matmul.task_symbol("pack", matrix.dtype)
        with code.loop(0, count) as member:
            packed = header.packed + offset + member * packed_size(matrix, module.target)
            given = source + member * apart, packed, row, column, depth, columns
            arguments = packing.Packing(*given, panels.row, panels.panel, header.threads)
            code.call(pack, [code.table(arguments), code.parameters[1]])
    return code


def _emit_totals(module: Module, loop: LoopCode) -> Function:
    """Add the jobs' sums to the totals, in a fixed order so that results repeat bit for bit."""
    code = module.function("add_up", POINTER, INT)
    dtypes = dict.fromkeys(buffer.dtype for buffer in loop.sums)
    adders = {dtype: _emit_total(module, dtype, loop.layout.sums) for dtype in dtypes}
    for buffer in loop.sums:
        which = caller_array(code, buffer), buffer.offset, buffer.size
        code.call(code.pointer_to(adders[buffer.dtype]), [*code.parameters, *which])
    return code


def _emit_total(module: Module, dtype: np.dtype, apart: int) -> Function:
    code = module.function(f"add_up_{dtype.name}", POINTER, INT, POINTER, INT, INT)
    header, (_, part, array, offset, size) = read_header(code), code.parameters
    vector = Type.of(dtype, module.target.lanes(dtype))
    first, last = tiles.share(size, part, header.threads, vector.lanes)
    for start, mask in code.vectors(first, last, vector.lanes):
        at = start * dtype.itemsize
        total = Variable(code.load(vector, array + at, mask))
        with code.loop(header.is_first, header.jobs) as job:
            total.value += code.load(vector, header.workspaces + (job * apart + offset + at))
        code.store(total.value, array + at, mask)
    return code
