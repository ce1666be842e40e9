"""The generated matmul: `out = addend + left @ right`.

A tile keeps a few rows by a few vectors of the result in registers while it runs down the shared
axis, so that each value loaded is used several times. The right matrix is read in panels one tile
wide. `pack` lays a matrix out that way, so that a tile reads consecutive memory.

Both functions are tasks for `threads.fork_join`. They take their arguments as a table, with strides
in bytes.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.native.llvm_ir import Function, Module, Variable
from tinygrad_seq.native.memory import ALIGNMENT
from tinygrad_seq.native.target import Target
from tinygrad_seq.native.thresholds import TURNED_LEFT_FROM
from tinygrad_seq.native.values import INT, POINTER, Register, Type

TILE_ROWS = 6
DEPTH_BLOCK = 512  # so that a panel stays in the second-level cache
ROW_BLOCK = 192  # and these rows of the left matrix with it
UNPACKED_DEPTH_BLOCK = 96  # a panel whose rows lie apart must stay in the first-level cache
TURNED_DEPTH_BLOCK = 192
_NEAR_STRIP, _FAR_STRIP = 1 << 14, 1 << 17  # bytes, for the first-level cache and the second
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
    row_parts: Any = 1
    column_parts: Any = 1
    depth_block: Any = DEPTH_BLOCK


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


def tile_vectors(target: Target) -> int:
    """As many as leave registers for one row of the right matrix and one value of the left."""
    return (target.registers - 2) // (TILE_ROWS + 1)


def panel_bytes(target: Target) -> int:
    return tile_vectors(target) * target.vector_bytes


def _streams(target: Target) -> bool:
    """Whether the second-level cache keeps up with a tile: it does at one line for each step."""
    return panel_bytes(target) <= ALIGNMENT


def panels(target: Target, dtype: np.dtype, depth: int, columns: int) -> Panels:
    """How `pack` lays out a (depth, columns) matrix."""
    width = -(-columns // target.lanes(dtype)) * target.vector_bytes
    row = min(width, panel_bytes(target))
    return Panels(row, depth * row, depth * row * -(-width // row))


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


def _widths(target: Target, rows: int) -> list[int]:
    """The tiles of so many rows, in vectors. Few rows take several panels, to have enough sums."""
    widths = list(range(1, tile_vectors(target) + 1))
    while rows * widths[-1] < _CHAINS:
        widths.append(2 * widths[-1])
    return widths


def emit_matmul(target: Target, dtype: np.dtype) -> Module:
    """A module with `multiply`, `pack`, and a tile for each size up to the largest."""
    module = Module(target)
    vector = Type.of(dtype, target.lanes(dtype))
    entries = []
    for rows in range(1, TILE_ROWS + 1):
        tiles = {width: _emit_tile(module, vector, rows, width) for width in _widths(target, rows)}
        for vectors in range(1, _CHAINS + 1):
            entries.append(f"ptr @{tiles[max(n for n in tiles if n <= vectors)].name}")
    table = f"[{len(entries)} x ptr] [{', '.join(entries)}]"
    zeros = f"[{_CHAINS * target.vector_bytes} x i8] zeroinitializer"
    module.declarations["zeros"] = f"@zeros = internal constant {zeros}"
    module.declarations["tiles"] = f"@tiles = internal constant {table}"
    pack = _emit_pack(module, task_name("pack", dtype), vector)
    _emit_multiply(module, task_name("multiply", dtype), vector, pack)
    return module


def _read(code: Function, kind: Any, pointers: int) -> Any:
    """The table of arguments as a `kind`, whose first few fields are `pointers`."""
    table = code.parameters[0]
    count = len(kind._fields)
    return kind(*[code.word(table, n, POINTER if n < pointers else INT) for n in range(count)])


class _Strip(NamedTuple):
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


def _call_tile(code: Function, rows: Any, strip: _Strip, lanes: int) -> None:
    """Call the widest tile that the columns fill."""
    index = (rows - 1) * _CHAINS + ((strip.columns - 1) >> lanes.bit_length() - 1).at_most(
        _CHAINS - 1
    )
    code.call(code.word(Register(code, POINTER, "@tiles"), index, POINTER), strip)


def _emit_tile(module: Module, vector: Type, rows: int, vectors: int) -> Function:
    code = module.function(f"tile_{rows}_by_{vectors}", *[POINTER] * 5, *[INT] * 4)
    given = _read(code, Multiplication, 5)
    per_panel = tile_vectors(module.target)
    strip = _Strip(*code.parameters)
    right, done = Variable(strip.right), Variable(code.integer(0))

    def rest() -> _Strip:
        skipped = done.value * (vector.bits // 8)
        return strip._replace(
            right=right.value,
            addend=(strip.addend == 0).select(strip.addend, strip.addend + skipped),
            out=strip.out + skipped,
            columns=strip.columns - done.value,
        )

    if vectors < per_panel:  # the edge of the matrix
        _emit_tile_once(code, vector, rows, vectors, given, strip)
        return code
    with code.while_(lambda: strip.columns - done.value > (vectors - 1) * vector.lanes):
        _emit_tile_once(code, vector, rows, vectors, given, rest())
        right.value += given.right_panel * (vectors // per_panel)
        done.value += vectors * vector.lanes
    with code.when(done.value < strip.columns):
        _call_tile(code, rows, rest(), vector.lanes)
    return code


def _emit_tile_once(
    code: Function, vector: Type, rows: int, vectors: int, given: Multiplication, strip: _Strip
) -> None:
    size, per_panel = code.module.target.vector_bytes, tile_vectors(code.module.target)
    places = [(row, column) for row in range(rows) for column in range(vectors)]
    # A small tile has too few sums to keep the processor busy, so it splits each one.
    splits = min(4, _CHAINS // len(places) or 1)
    sums = [{at: Variable(code.constant(vector, 0)) for at in places} for _ in range(splits)]
    fetches = rows > 3 and not _streams(code.module.target)  # with fewer, no load is to spare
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


def _emit_multiply(module: Module, name: str, vector: Type, pack: Function) -> None:
    code = module.function(name, POINTER, INT)
    table, part = code.parameters
    given = _read(code, Multiplication, 5)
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
        room = is_packed.select(_FAR_STRIP if _streams(module.target) else _NEAR_STRIP, _NEAR_STRIP)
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
                strip = _Strip(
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
                _call_tile(code, height, strip, vector.lanes)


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


def _emit_pack(module: Module, name: str, vector: Type) -> Function:
    code = module.function(name, POINTER, INT)
    given = _read(code, Packing, 2)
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
