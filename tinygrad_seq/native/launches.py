"""Making one native call after another, with no Python between them.

A launch is a function `entry(table, mailboxes)` and the words of its table. A list of launches is
made once and serves many calls, each with other arrays. So a word that points into an array is kept
as a *reference*: the array's number and an offset. It becomes an address just before the launch.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tinygrad_seq.native.jit import MachineCode, keep_forever
from tinygrad_seq.native.llvm_ir import Function, Module, Variable
from tinygrad_seq.native.target import Target, host
from tinygrad_seq.native.values import POINTER, Register, Type

# No size, stride or address has 01 as its two highest bits.
_MARK_BIT, _OFFSET_BITS = 62, 40
_COPY_LOOPS = 3


def _contents(code: Function, python_object: Register, word: int) -> Register:
    """The address of an array's elements (word 0 after the header), or of a list's items (word 1).

    Both are part of the C interface, and reading them costs far less than asking from Python.
    """
    return code.word(python_object + object.__basicsize__, word, POINTER)


class Failure(ctypes.Structure):
    """What `run` leaves at the start of the scratch. `check` is 0 unless a launch failed."""

    _fields_ = [(name, ctypes.c_int64) for name in ("check", "index", "launch")]


def reference(array: int, offset: int) -> int:
    return 1 << _MARK_BIT | array << _OFFSET_BITS | offset


def referred(word: int) -> tuple[int, int] | None:
    """The array's number and the offset, if `word` is a reference."""
    return divmod(word - (1 << _MARK_BIT), 1 << _OFFSET_BITS) if word >> _MARK_BIT == 1 else None


def address_of(entry: Any) -> int:
    """That of a native function."""
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


def _emit_run(code: Function) -> None:
    """Array 0 is the scratch, and the others are the items of the Python list `frame`.

    `launches` has their count, and for each its entry, whether it may fail, its number of words,
    and those. The scratch starts with room for the longest launch's words.
    """
    launches, scratch, frame, mailboxes = code.parameters
    count, arrays = code.word(launches, 0), _contents(code, frame, 1)
    launch, done = Variable(launches + 8), Variable(code.integer(0))
    with code.while_(lambda: done.value < count):
        words = code.word(launch.value, 2)
        with code.loop(0, words) as n:
            code.store(word := code.word(launch.value, n + 3), scratch + n * 8)
            with code.when(word >> _MARK_BIT == 1):
                array, start = (word - (1 << _MARK_BIT)) >> _OFFSET_BITS, Variable(scratch)
                with code.when(array != 0):
                    start.value = _contents(code, code.word(arrays, array - 1, POINTER), 0)
                code.store(start.value + (word & ((1 << _OFFSET_BITS) - 1)), scratch + n * 8)
        code.call(code.word(launch.value, 0, POINTER), [scratch, mailboxes])
        # A launch that may fail reports in the first two words of its table.
        has_failed = (code.word(launch.value, 1) != 0) & (code.word(scratch, 0) != 0)
        with code.when(has_failed):
            code.store(done.value, scratch + Failure.launch.offset)
            done.value = count
        with code.when(~has_failed):
            code.store(code.integer(0), scratch + Failure.check.offset)
        done.value += 1
        launch.value += (words + 3) * 8


def _emit_copy(code: Function) -> None:
    """Its table: both addresses, the bytes in a run, and each loop's length and two strides."""
    table = code.parameters[0]
    size = code.word(table, 2)

    def loops(depth: int, target: Register, source: Register, move: Any) -> None:
        if depth == _COPY_LOOPS:
            return move(target, source)
        length, to, start = (code.word(table, 3 + 3 * depth + n) for n in range(3))
        with code.loop(0, length) as index:
            loops(depth + 1, target + index * to, source + index * start, move)

    ends = code.word(table, 0, POINTER), code.word(table, 1, POINTER)
    for bits in (32, 64):  # a call of memcpy for each element would take several times as long
        with code.when(size == bits // 8):
            element = Type("u", bits)
            loops(0, *ends, lambda to, start, t=element: code.store(code.load(t, start), to))
    with code.when((size != 4) & (size != 8)):
        loops(0, *ends, lambda to, start: code.copy_bytes(to, start, size))


def copy_tables(
    target: np.ndarray, source: np.ndarray, address: Callable[[np.ndarray], int]
) -> Iterator[list[int]]:
    """The launches of `copy` for `target[...] = source`, which have one shape and dtype."""
    size, loops = target.itemsize, list[list[int]]()
    axes = [list(each) for each in zip(target.shape, target.strides, source.strides)]
    for length, to, start in sorted(axes, key=lambda axis: abs(axis[1])):
        if length == 1:
            continue
        if not loops and to == start == size:
            size *= length
        elif loops and [to, start] == [loops[-1][0] * stride for stride in loops[-1][1:]]:
            loops[-1][0] *= length
        else:
            loops.append([length, to, start])
    inner, outer = [*loops, *[[1, 0, 0]] * _COPY_LOOPS][:_COPY_LOOPS], loops[_COPY_LOOPS:]
    for index in np.ndindex(*[length for length, _, _ in outer]):
        ends = [
            address(array) + sum(n * loop[side] for n, loop in zip(index, outer))
            for side, array in enumerate((target, source), 1)
        ]
        yield [*ends, size, *itertools.chain(*inner[::-1])]


def emit_launches(target: Target) -> Module:
    """`run` makes a list of launches. Among those may be `copy` and `clear`."""
    module = Module(target)
    _emit_run(module.function("run", *[POINTER] * 4))
    _emit_copy(module.function("copy", POINTER, POINTER))
    code = module.function("clear", POINTER, POINTER)
    code.clear_bytes(code.word(code.parameters[0], 0, POINTER), code.word(code.parameters[0], 1))
    return module


@functools.cache
def _machine_code() -> MachineCode:
    return keep_forever(MachineCode(str(emit_launches(host()))))


@functools.cache
def entry(name: str, arguments: int = 2) -> Callable[..., None]:
    """One of the functions of `emit_launches`, compiled on first use."""
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)  # quicker than integers
    return signature(_machine_code().address(name))
