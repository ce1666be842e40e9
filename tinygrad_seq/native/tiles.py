"""The tiles of the generated matmul: `out = addend + left @ right`.

A tile keeps a few rows by a few vectors of the result in registers while it runs down the shared
axis, so that each value loaded is used several times. It reads the right matrix in panels. Tiles
narrower than a panel serve only a matrix's edge, so each such width is compiled on first use.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.native.llvm_ir import Function, Module, Variable
from tinygrad_seq.native.memory import ALIGNMENT
from tinygrad_seq.native.target import Target
from tinygrad_seq.native.values import INT, POINTER, Register, Type

TILE_ROWS = 6
TABLE = "tiles"
_CHAINS = 8  # independent sums that it takes to hide the latency of multiply-add


class Multiplication(NamedTuple):
    """The arguments of `multiply`. `right` is read in whole vectors, past its last column.

    Given `room`, each part first copies a block of `left` there, with its rows consecutive.
    """

    left: Any
    right: Any
    addend: Any  # or null
    out: Any
    room: Any  # or null
    left_row: Any
    left_column: Any
    right_row: Any
    right_panel: Any
    addend_row: Any  # 0 if the addend is null
    out_row: Any
    rows: Any
    depth: Any
    columns: Any
    depth_block: Any
    row_parts: Any = 1
    column_parts: Any = 1


class Strip(NamedTuple):
    """The arguments of a tile, which moves along some columns. It has the strides in `table`."""

    table: Any
    left: Any
    right: Any
    addend: Any
    out: Any
    addend_row: Any
    depth: Any
    columns: Any
    ahead: Any  # from the right matrix, to what should be fetched meanwhile


def tile_vectors(target: Target) -> int:
    """As many as leave registers for one row of the right matrix and one value of the left."""
    return (target.registers - 2) // (TILE_ROWS + 1)


def panel_bytes(target: Target) -> int:
    return tile_vectors(target) * target.vector_bytes


def streams(target: Target) -> bool:
    """Whether the second-level cache keeps up with a tile: it does at one line for each step."""
    return panel_bytes(target) <= ALIGNMENT


def edge_vectors(target: Target, dtype: np.dtype, columns: int) -> int:
    """The width of the tiles that so many columns need beyond whole panels, or 0."""
    return -(-columns // target.lanes(dtype)) % tile_vectors(target)


def place_in_table(rows: Any, vectors: Any) -> Any:
    """Where the table of tiles has the widest one that fits in so many vectors."""
    return (rows - 1) * _CHAINS + (vectors - 1)


def emit_tiles(module: Module, vector: Type) -> None:
    """The tiles of whole panels, and the table, which has null for the others.

    Few rows take several panels at a time, to have enough sums.
    """
    entries = []
    for rows in range(1, TILE_ROWS + 1):
        entry, width = "ptr null", tile_vectors(module.target)
        for vectors in range(1, _CHAINS + 1):
            if vectors == width:
                entry = f"ptr @{_emit_strip(module, vector, rows, vectors).name}"
                width *= 2 if rows * width < _CHAINS else 1
            entries.append(entry)
    module.declarations[TABLE] = f"@{TABLE} = global [{len(entries)} x ptr] [{', '.join(entries)}]"


def emit_edge(target: Target, dtype: np.dtype, vectors: int) -> Module:
    """A module with the tiles of one narrow width, from one row up."""
    module = Module(target)
    for rows in range(1, TILE_ROWS + 1):
        code, given, strip = _start(module, rows, vectors)
        _emit_tile(code, Type.of(dtype, target.lanes(dtype)), rows, vectors, given, strip)
    return module


def call_tile(code: Function, rows: Any, strip: Strip, lanes: int) -> None:
    """Call the widest tile that the columns fill."""
    vectors = ((strip.columns - 1) >> (lanes.bit_length() - 1)).at_most(_CHAINS - 1) + 1
    table = Register(code, POINTER, f"@{TABLE}")
    code.call(code.word(table, place_in_table(rows, vectors), POINTER), strip)


def read_table(code: Function, kind: Any, pointers: int) -> Any:
    """The table of arguments as a `kind`, whose first few fields are `pointers`."""
    table = code.parameters[0]
    count = len(kind._fields)
    return kind(*[code.word(table, n, POINTER if n < pointers else INT) for n in range(count)])


def _start(module: Module, rows: int, vectors: int) -> tuple[Function, Multiplication, Strip]:
    zeros = f"[{_CHAINS * module.target.vector_bytes} x i8] zeroinitializer"
    module.declarations["zeros"] = f"@zeros = internal constant {zeros}"
    code = module.function(f"tile_{rows}_by_{vectors}", *[POINTER] * 5, *[INT] * 4)
    return code, read_table(code, Multiplication, 5), Strip(*code.parameters)


def _emit_strip(module: Module, vector: Type, rows: int, vectors: int) -> Function:
    code, given, strip = _start(module, rows, vectors)
    right, done = Variable(strip.right), Variable(code.integer(0))

    def rest() -> Strip:
        skipped = done.value * (vector.bits // 8)
        return strip._replace(
            right=right.value,
            addend=(strip.addend == 0).select(strip.addend, strip.addend + skipped),
            out=strip.out + skipped,
            columns=strip.columns - done.value,
        )

    with code.while_(lambda: strip.columns - done.value > (vectors - 1) * vector.lanes):
        _emit_tile(code, vector, rows, vectors, given, rest())
        right.value += given.right_panel * (vectors // tile_vectors(module.target))
        done.value += vectors * vector.lanes
    with code.when(done.value < strip.columns):
        call_tile(code, rows, rest(), vector.lanes)
    return code


def _emit_tile(
    code: Function, vector: Type, rows: int, vectors: int, given: Multiplication, strip: Strip
) -> None:
    size, per_panel = code.module.target.vector_bytes, tile_vectors(code.module.target)
    places = [(row, column) for row in range(rows) for column in range(vectors)]
    # A small tile has too few sums to keep the processor busy, so it splits each one.
    splits = min(4, _CHAINS // len(places) or 1)
    sums = [{at: Variable(code.constant(vector, 0)) for at in places} for _ in range(splits)]
    fetches = rows > 3 and not streams(code.module.target)  # with fewer, no load is to spare
    left_rows = [strip.left + given.left_row * row for row in range(rows)]
    out_rows = [strip.out + given.out_row * row for row in range(rows)]
    panels = [strip.right + given.right_panel * n for n in range(-(-vectors // per_panel))]
    upcoming = strip.right + strip.ahead

    def accumulate(k: Register, into: dict[tuple[int, int], Variable]) -> None:
        down, along = k * given.right_row, k * given.left_column
        if fetches:
            code.prefetch(upcoming + down, level=2)

        @functools.cache
        def value(row: int) -> Register:
            return code.load(vector.times(0), left_rows[row] + along).splat(vector.lanes)

        @functools.cache
        def weight(column: int) -> Register:
            return code.load(vector, panels[column // per_panel] + down + column % per_panel * size)

        # The shorter side stays in registers, while the longer one passes by.
        for row, column in places if rows >= vectors else sorted(places, key=lambda at: at[1]):
            into[row, column].value = value(row).fma(weight(column), into[row, column].value)

    for start in out_rows if rows > 3 else ():
        for offset in range(0, vectors * size, ALIGNMENT):
            code.prefetch(start + offset)
    whole = strip.depth - strip.depth % splits
    with code.loop(0, whole, splits) as k:
        for split in range(splits):
            accumulate(k + split, sums[split])
    totals = sums[0]
    if splits > 1:
        with code.loop(whole, strip.depth) as k:
            accumulate(k, totals)
        for at in places:
            totals[at].value = sum((each[at].value for each in sums[1:]), totals[at].value)

    def finish(columns: range, mask: Register | None) -> None:
        for row, column in itertools.product(range(rows), columns):
            start = code.load(vector, addend + strip.addend_row * row + column * size, mask)
            code.store(totals[row, column].value + start, out_rows[row] + column * size, mask)

    addend = (strip.addend == 0).select(Register(code, POINTER, "@zeros"), strip.addend)
    finish(range(vectors - 1), None)
    # With AVX2 a mask makes a store many times slower, even if it leaves nothing out.
    last, lanes = range(vectors - 1, vectors), strip.columns - (vectors - 1) * vector.lanes
    with code.when(lanes >= vector.lanes):
        finish(last, None)
    with code.when(lanes < vector.lanes):
        finish(last, code.first_lanes(lanes, vector.lanes))


def share(
    total: Register, part: Register, parts: Register, grain: int
) -> tuple[Register, Register]:
    """The start and stop of one part of `total`, in whole grains."""
    grains = (total + (grain - 1)) // grain
    return grains * part // parts * grain, (grains * (part + 1) // parts * grain).at_most(total)
