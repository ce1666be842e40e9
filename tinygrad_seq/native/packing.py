"""Laying a matrix out in panels one tile wide, so that a tile reads consecutive memory.

`pack` is a task for `threads.fork_join`. It takes its arguments as a table, with strides in bytes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.native.llvm_ir import Function, Module
from tinygrad_seq.native.target import Target
from tinygrad_seq.native.tiles import panel_bytes, read_table, share, tile_vectors
from tinygrad_seq.native.values import INT, POINTER, Register, Type


class Packing(NamedTuple):
    """The arguments of `pack`."""

    source: Any
    packed: Any
    source_row: Any
    source_column: Any
    depth: Any
    columns: Any
    packed_row: Any
    packed_panel: Any
    parts: Any


class Panels(NamedTuple):
    """The layout of a packed matrix, in bytes."""

    row: int
    panel: int
    size: int


def panels(target: Target, dtype: np.dtype, depth: int, columns: int) -> Panels:
    """How `pack` lays out a (depth, columns) matrix."""
    width = -(-columns // target.lanes(dtype)) * target.vector_bytes
    row = min(width, panel_bytes(target))
    return Panels(row, depth * row, depth * row * -(-width // row))


def emit_pack(module: Module, name: str, vector: Type) -> Function:
    code = module.function(name, POINTER, INT)
    given = read_table(code, Packing, 2)
    lanes, item = vector.lanes, vector.bits // 8
    width = tile_vectors(module.target) * lanes
    first, last = share(given.columns, code.parameters[1], given.parts, width)

    def source(k: Any, column: Any) -> Register:
        return given.source + k * given.source_row + column * given.source_column

    def packed(k: Register, column: Register) -> Register:
        panel = given.packed + column // width * given.packed_panel
        return panel + k * given.packed_row + column % width * item

    by_rows = given.source_column == item
    by_columns = (given.source_row == item) & ~by_rows
    with (
        code.when(by_rows),
        code.loop(0, given.depth, lanes) as block,
        code.loop(first, last, lanes) as column,
    ):
        mask = code.first_lanes(last - column, lanes)
        with code.loop(block, (block + lanes).at_most(given.depth)) as k:
            code.store(code.load(vector, source(k, column), mask), packed(k, column))

    with code.when(~by_rows), code.loop(first, last, lanes) as column:
        whole = by_columns & (column + lanes <= last)
        squares = whole.select(given.depth - given.depth % lanes, 0)
        with code.loop(0, squares, lanes) as k:
            square = [code.load(vector, source(k, column + lane)) for lane in range(lanes)]
            for down, row in enumerate(transposed(square)):
                code.store(row, packed(k, column) + given.packed_row * down)
        with code.loop(squares, given.depth) as k:
            code.store(code.constant(vector, 0), packed(k, column))
            with code.loop(0, (last - column).at_most(lanes)) as lane:
                value = code.load(vector.times(0), source(k, column + lane))
                code.store(value, packed(k, column) + lane * item)
    return code


def transposed(rows: list[Register]) -> list[Register]:
    """Transpose a square, or each of several that lie side by side.

    Interleaving the two halves, log₂(n) times over, does that.
    """
    count, lanes = len(rows), rows[0].type.lanes
    half = count // 2
    picks = [lane - lane % count + lane % count // 2 + lane % 2 * lanes for lane in range(lanes)]
    for _ in range(count.bit_length() - 1):
        rows = [
            a.shuffle([start + pick for pick in picks], b)
            for a, b in zip(rows[:half], rows[half:])
            for start in (0, half)
        ]
    return rows
