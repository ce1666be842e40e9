"""The code that hands a matmul, for some records, to the tiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_seq.compiler.loops.kernels import AccumulatingMatmul, TiledMatmul
from tinygrad_seq.compiler.loops.layout import Header, Layout, packed_size, room_for
from tinygrad_seq.compiler.loops.views import Buffer, View
from tinygrad_seq.native import blocking, large_matmul, packing, threads, tiles
from tinygrad_seq.native.llvm_ir import Function
from tinygrad_seq.native.target import Target
from tinygrad_seq.native.thresholds import SPLIT_MATRIX_FROM
from tinygrad_seq.native.values import Register

# For a view and its stride in the stack: its address, and the distance between a tile's rows.
Locate = Callable[[View, int], tuple[Register, Any]]


def emit_matmul(
    code: Function,
    kernel: TiledMatmul | AccumulatingMatmul,
    header: Header,
    layout: Layout,
    room: Register,
    records: Register,
    origin: Callable[[Buffer], tuple[Register, Any]],
) -> None:
    """A tile steps from record to record, or through one record's rows, whichever are more."""
    own_rows = kernel.left.shape[0]
    within = code.integer(own_rows) > records

    def either(if_within: Any, if_across: Any) -> Any:
        return within.select(if_within, if_across) if own_rows > 1 else if_across

    stack = kernel.stack
    with code.loop(0, stack.size) as member, code.loop(0, either(records, own_rows)) as call:

        def start(view: View, stride: int) -> Register:
            return origin(view.buffer)[0] + (member * stride + view.offset) * view.dtype.itemsize

        def locate(view: View, stride: int) -> tuple[Register, Any]:
            per_record, per_row = origin(view.buffer)[1], view.byte_strides[0]
            first = start(view, stride) + call * either(per_record, per_row)
            return first, either(per_row, per_record)

        target, rows = code.module.target, either(own_rows, records)
        if isinstance(kernel, TiledMatmul):
            matrix = kernel.matrix
            packed = header.packed + layout.matrices[kernel.matrices]
            packed += member * packed_size(kernel.matrices, target)
            arguments = _times_matrix(kernel, packed, rows, locate, target)
        else:
            matrix = kernel.target
            total = start(matrix, stack.target)
            arguments = _summed_over_rows(kernel, total, room, rows, locate, target)

        edge = tiles.edge_vectors(target, matrix.dtype, matrix.shape[1])
        multiply = large_matmul.task_symbol("multiply", matrix.dtype, edge)
        if matrix.size < SPLIT_MATRIX_FROM:
            code.call(multiply, [code.table(arguments), 0])
        else:  # with one job and several threads, the threads share the columns
            parts = (header.threads // header.jobs).at_least(1)
            table = code.table(arguments._replace(column_parts=parts))
            task = code.pointer_to(multiply)
            code.call(threads.FORK_JOIN, [header.mailboxes, task, table, parts])


def _times_matrix(
    kernel: TiledMatmul, packed: Register, rows: Register, locate: Locate, target: Target
) -> tiles.Multiplication:
    depth, columns = kernel.matrix.shape
    panels = packing.panels(target, kernel.matrix.dtype, depth, columns)
    left, left_row = locate(kernel.left, kernel.stack.left)
    out, out_row = locate(kernel.target, kernel.stack.target)
    addend, addend_row = locate(kernel.addend, 0) if kernel.addend else (0, 0)
    return tiles.Multiplication(
        left=left,
        right=packed,
        addend=addend,
        out=out,
        room=0,
        left_row=left_row,
        left_column=kernel.left.byte_strides[1],
        right_row=panels.row,
        right_panel=panels.panel,
        addend_row=addend_row,
        out_row=out_row,
        rows=rows,
        depth=depth,
        columns=columns,
        depth_block=blocking.DEPTH_BLOCK,
    )


def _summed_over_rows(
    kernel: AccumulatingMatmul,
    total: Register,
    room: Register,
    rows: Register,
    locate: Locate,
    target: Target,
) -> tiles.Multiplication:
    """The rows are the depth of this matmul. Its left side is read transposed."""
    is_turned = room_for(kernel) > 0
    left, left_row = locate(kernel.left, kernel.stack.left)
    right, right_row = locate(kernel.right, kernel.stack.right)
    return tiles.Multiplication(
        left=left,
        right=right,
        addend=total,
        out=total,
        room=room if is_turned else 0,
        left_row=kernel.left.byte_strides[1],
        left_column=left_row,
        right_row=right_row,
        right_panel=tiles.panel_bytes(target),
        addend_row=kernel.target.byte_strides[0],
        out_row=kernel.target.byte_strides[0],
        rows=kernel.target.shape[0],
        depth=rows,
        columns=kernel.target.shape[1],
        depth_block=blocking.TURNED_DEPTH_BLOCK if is_turned else blocking.UNPACKED_DEPTH_BLOCK,
    )
