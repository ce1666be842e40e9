"""Routines that move blocks of rows from the caller's arrays into lanes, and back.

That is a transposition. A block may have fewer rows than lanes, and the spare lanes then stand for
its last row. They read it again, and they write it before the real lane does, so nothing outside
the array is touched. All loops share these routines, which are compiled on first use.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from tinygrad_seq.compiler.loops.views import Buffer
from tinygrad_seq.native.jit import MachineCode, keep_forever, symbol
from tinygrad_seq.native.llvm_ir import Function, Module
from tinygrad_seq.native.memory import ALIGNMENT
from tinygrad_seq.native.packing import transposed
from tinygrad_seq.native.target import host
from tinygrad_seq.native.values import INT, INT32, POINTER, Register, Type

_WIDEST = 128  # bits of a row at a time. Shuffles within so many are the cheapest.


class Moved(NamedTuple):
    """The records to move: a routine's first argument, as a table. See `layout.Job`."""

    times: Any
    blocks: Any
    active: Any  # or null. Going out, the other lanes give zeros.
    size: Any
    apart: Any  # bytes, in the loop's own memory
    time_offset: Any
    batch: Any
    ahead: Any  # how much later a time to prefetch


class _Block(NamedTuple):
    own: Register
    rows: Register  # the first, in the caller's array
    per_row: Register
    real: Register  # how many there are
    size: Any  # elements in each


def move(
    code: Function, buffer: Buffer, records: Register, own: Register, array: list[Any], inward: bool
) -> None:
    """`array` is the caller's address, and its strides for time and for rows."""
    bits = 8 * buffer.dtype.itemsize
    vector = Type("f" if bits >= 32 else "u", bits, buffer.lanes)  # only the size matters
    width = min(1 << (buffer.size.bit_length() - 1), buffer.lanes, _WIDEST // bits)
    name = f"{'into' if inward else 'out_of'}_{vector.suffix}_by_{width}"
    symbol(name, lambda: _machine_code(name, vector, width, inward).address(name))
    code.call(name, [records, own, *array, buffer.size])


def active_lanes(bits: Register, lanes: int) -> Register:
    """A mask, from a word with a bit for each lane."""
    each = bits.function.constant(INT32.times(lanes), [1 << lane for lane in range(lanes)])
    return (bits.to(INT32).splat(lanes) & each) != 0


@functools.cache
def _machine_code(name: str, vector: Type, width: int, inward: bool) -> MachineCode:
    module = Module(host())
    code = module.function(name, POINTER, POINTER, POINTER, INT, INT, INT)
    _emit_move(code, vector, width, inward)
    return keep_forever(MachineCode(str(module)))


def _emit_move(code: Function, vector: Type, width: int, inward: bool) -> None:
    table, first, array, per_step, per_row, given = code.parameters
    size: Any = 1 if width == 1 else given  # a constant leaves fewer loops to compile
    count = len(Moved._fields)
    records = Moved(*[code.word(table, n, POINTER if n < 3 else INT) for n in range(count)])
    with code.loop(0, records.size) as index:
        time = code.word(records.times, index) + records.time_offset
        row = code.word(records.blocks, index) * vector.lanes
        own, rows = first + index * records.apart, array + (time * per_step + row * per_row)
        block = _Block(own, rows, per_row, (records.batch - row).at_most(vector.lanes), size)
        later, line = rows + records.ahead * per_step, vector.lanes * vector.bits // 8
        with code.loop(0, size * line, ALIGNMENT) as at:
            code.prefetch(later + at, level=2, to_write=not inward)
        if not inward:
            _clear_idle(records.active, index, vector, own, size)
        is_repeated = (per_row == 0) & inward  # as the gradient of a sum is
        if inward:
            with code.when(is_repeated), code.loop(0, size) as element:
                at = element * (vector.bits // 8)
                value = code.load(vector.times(0), rows + at).splat(vector.lanes)
                code.store(value, own + at * vector.lanes)
        with code.when(~is_repeated):
            if width == 1:
                _move_numbers(code, block, vector, inward)
            else:
                _move_pieces(code, block, vector, width, inward)


def _move_numbers(code: Function, block: _Block, vector: Type, inward: bool) -> None:
    """For rows of one element. Mostly they lie side by side already."""
    own, rows, per_row, real, _ = block
    source, destination = (rows, own) if inward else (own, rows)
    is_dense, is_full = per_row == vector.bits // 8, real == vector.lanes
    with code.when(is_done := is_dense & is_full):
        code.store(code.load(vector, source), destination)
    if vector.bits >= 32:  # for narrower lanes, LLVM would mostly write a branch for each
        with code.when(is_dense & ~is_full):
            mask = code.first_lanes(real, vector.lanes)
            code.store(code.load(vector, source, mask), destination, None if inward else mask)
        is_done = is_dense
    with code.when(~is_done), code.loop(0, vector.lanes if inward else real) as lane:
        ends = rows + lane.at_most(real - 1) * per_row, own + lane * (vector.bits // 8)
        source, destination = ends if inward else ends[::-1]
        code.store(code.load(vector.times(0), source), destination)


def _move_pieces(code: Function, block: _Block, vector: Type, width: int, inward: bool) -> None:
    """Take `width` elements of every row at a time."""
    own, first, per_row, real, size = block
    lanes, item, last = vector.lanes, vector.bits // 8, (real - 1) * per_row
    distances = [(real > lane).select(per_row * lane, last) for lane in range(1, lanes)]
    with code.loop(0, size, width) as start:
        at = start.at_most(size - width) * item  # the last piece overlaps the one before
        row, element = first + at, own + at * lanes
        rows = [row, *[row + distance for distance in distances]]
        elements = [element + n * item * lanes for n in range(width)]
        (_rows_in if inward else _rows_out)(code, vector, rows, elements)


def _clear_idle(table: Register, index: Register, vector: Type, own: Register, size: Any) -> None:
    code, pitch = table.function, vector.lanes * vector.bits // 8
    with code.when(table != 0):
        bits = code.word(table, index)
        with code.when(bits != (1 << vector.lanes) - 1), code.loop(0, size * pitch, pitch) as at:
            value = code.load(vector, own + at)
            code.store(active_lanes(bits, vector.lanes).blend(value, 0), own + at)


def _rows_in(code: Function, vector: Type, rows: list[Register], elements: list[Register]) -> None:
    width = len(elements)
    pieces = [code.load(vector.times(width), row) for row in rows]
    squares = [_joined(pieces[n::width]) for n in range(width)]
    for address, value in zip(elements, transposed(squares)):
        code.store(value, address)


def _rows_out(code: Function, vector: Type, rows: list[Register], elements: list[Register]) -> None:
    width = len(elements)
    squares = transposed([code.load(vector, address) for address in elements])
    for lane in reversed(range(vector.lanes)):
        start = lane - lane % width
        code.store(squares[lane % width].shuffle(range(start, start + width)), rows[lane])


def _joined(pieces: list[Register]) -> Register:
    while len(pieces) > 1:
        both = range(2 * pieces[0].type.lanes)
        pieces = [a.shuffle(both, b) for a, b in zip(pieces[::2], pieces[1::2])]
    return pieces[0]
