"""Covering a matmul with tiles, in blocks that suit the caches.

`multiply` is a task for `threads.fork_join`. It takes a `Multiplication`, with strides in bytes.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tinygrad_seq.native.llvm_ir import Function, Module, Variable
from tinygrad_seq.native.memory import ALIGNMENT
from tinygrad_seq.native.packing import Packing, emit_pack
from tinygrad_seq.native.target import Target
from tinygrad_seq.native.thresholds import TURNED_LEFT_FROM
from tinygrad_seq.native.tiles import (
    TILE_ROWS,
    Multiplication,
    Strip,
    call_tile,
    emit_tiles,
    panel_bytes,
    read_table,
    share,
    streams,
    tile_vectors,
)
from tinygrad_seq.native.values import INT, POINTER, Register, Type

DEPTH_BLOCK = 512  # so that a panel stays in the second-level cache
ROW_BLOCK = 192  # and these rows of the left matrix with it
UNPACKED_DEPTH_BLOCK = 96  # a panel whose rows lie apart must stay in the first-level cache
TURNED_DEPTH_BLOCK = 192
_NEAR_STRIP, _FAR_STRIP = 1 << 14, 1 << 17  # bytes, for the first-level cache and the second


def room_to_turn(dtype: np.dtype, rows: int, columns: int) -> int:
    """The bytes that each part needs if a transposed left matrix is worth copying, or else 0.

    Where it lies, a tile would wait for another cache line at every step.
    """
    is_worth_it = min(rows, columns) >= TURNED_LEFT_FROM
    return ROW_BLOCK * _turned_row(dtype.itemsize) * is_worth_it


def _turned_row(item: int) -> int:
    return TURNED_DEPTH_BLOCK * item + ALIGNMENT


def task_name(task: str, dtype: np.dtype) -> str:
    """The symbol of "multiply" or "pack"."""
    return f"{task}_{dtype.name}"


def emit_matmul(target: Target, dtype: np.dtype) -> Module:
    """A module with `multiply`, `pack`, and the tiles of whole panels."""
    module, vector = Module(target), Type.of(dtype, target.lanes(dtype))
    emit_tiles(module, vector)
    pack = emit_pack(module, task_name("pack", dtype), vector)
    _emit_multiply(module, task_name("multiply", dtype), vector, _emit_blocks(module, vector, pack))
    return module


def _emit_multiply(module: Module, name: str, vector: Type, in_blocks: Function) -> None:
    """One strip covers a few rows. Working out their blocks would take as long as a small one."""
    code = module.function(name, POINTER, INT)
    given = read_table(code, Multiplication, 5)
    is_one_strip = (given.rows <= TILE_ROWS) & (given.rows > 0) & (given.depth <= given.depth_block)
    is_one_strip &= given.row_parts * given.column_parts == 1
    with code.when(is_one_strip):
        arrays = given.left, given.right, given.addend, given.out
        sizes = given.addend_row, given.depth, given.columns, given.right_panel
        call_tile(code, given.rows, Strip(code.parameters[0], *arrays, *sizes), vector.lanes)
    with code.when(~is_one_strip):
        code.call(code.pointer_to(in_blocks), code.parameters)


def _emit_blocks(module: Module, vector: Type, pack: Function) -> Function:
    code = module.function("in_blocks", POINTER, INT)
    table, part = code.parameters
    given = read_table(code, Multiplication, 5)
    vectors = tile_vectors(module.target)
    width, item = vectors * vector.lanes, vector.bits // 8

    bounds = [Variable(code.integer(each)) for each in (0, given.rows, 0, given.columns)]
    with code.when(given.row_parts * given.column_parts > 1):
        rows = share(given.rows, part // given.column_parts, given.row_parts, TILE_ROWS)
        columns = share(given.columns, part % given.column_parts, given.column_parts, width)
        for bound, value in zip(bounds, (*rows, *columns)):
            bound.value = value
    first_row, last_row, first_column, last_column = (bound.value for bound in bounds)

    even = Variable(given.depth_block)  # blocks of one size, since a short one is wasteful
    with code.when(given.depth > given.depth_block):
        even.value = (given.depth - 1) // ((given.depth - 1) // given.depth_block + 1) + 1
    depth_block = even.value

    # Each tile goes along a strip of panels, which stay in the cache for the tiles below it.
    count = Variable(given.columns)
    is_reread = last_row - first_row > TILE_ROWS
    with code.when(is_reread):
        is_packed = given.right_panel > given.right_row
        room = is_packed.select(_FAR_STRIP if streams(module.target) else _NEAR_STRIP, _NEAR_STRIP)
        count.value = (room // panel_bytes(module.target) // depth_block).at_least(1)
    span, ahead = count.value * width, is_reread.select(count.value, 1) * given.right_panel
    with (
        code.loop(0, given.depth, depth_block) as k,
        code.loop(first_row, last_row, ROW_BLOCK) as top,
    ):
        depth, rows = (given.depth - k).at_most(depth_block), (last_row - top).at_most(ROW_BLOCK)
        left = Variable(given.left + top * given.left_row + k * given.left_column)
        strides, left_row = Variable(table), Variable(given.left_row)
        with code.when(given.room != 0):
            row_bytes = _turned_row(item)
            room = given.room + part * (ROW_BLOCK * row_bytes)
            source = left.value, room, given.left_row, given.left_column, rows, depth
            turning = Packing(*source, row_bytes, width * item, 1)
            code.call(code.pointer_to(pack), [code.table(turning), 0])
            strides.value = code.table(given._replace(left_row=row_bytes, left_column=item))
            left.value, left_row.value = room, code.integer(row_bytes)
        # Past the first block of depth, the addend is the result so far.
        addends = (k == 0).select(given.addend, given.out)
        addend_row = (k == 0).select(given.addend_row, given.out_row)
        with code.loop(first_column, last_column, span) as column:
            for turn, row, height in _tile_rows(code, rows):
                addend = addends + (top + row) * addend_row + column * item
                strip = Strip(
                    table=strides.value,
                    left=left.value + row * left_row.value,
                    right=given.right + column // width * given.right_panel + k * given.right_row,
                    addend=(addends == 0).select(addends, addend),
                    out=given.out + (top + row) * given.out_row + column * item,
                    addend_row=addend_row,
                    depth=depth,
                    columns=(last_column - column).at_most(span),
                    # The tiles of one panel take turns to fetch the cache lines of a later one.
                    ahead=ahead + turn * ALIGNMENT % panel_bytes(module.target),
                )
                call_tile(code, height, strip, vector.lanes)
    return code


def _tile_rows(code: Function, rows: Register) -> Iterator[tuple[Register, Register, Register]]:
    """A loop over the tiles that cover some rows: each one's number, first row and height."""
    turn, row = Variable(code.integer(0)), Variable(code.integer(0))
    with code.while_(lambda: row.value < rows):
        remaining = rows - row.value
        # The last two tiles share their rows evenly: 4 + 4 is faster than 6 + 2.
        height = ((remaining + 1) >> 1).at_most(TILE_ROWS)
        height = (remaining <= TILE_ROWS).select(remaining, height)
        yield turn.value, row.value, height
        turn.value, row.value = turn.value + 1, row.value + height
