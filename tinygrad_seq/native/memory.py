"""A bounded pool of aligned buffers.

Touching fresh pages costs more than a small scan does, so large arrays reuse the memory of dead
ones.
"""

import ctypes
import math
import os
import sys
from typing import Any

import numpy as np

from tinygrad_seq.native.thresholds import POOLED_FROM

ALIGNMENT = 64
POOL_LIMIT = 1 << 29  # bytes kept idle


def _installed() -> float:
    """The machine's memory in bytes, where the system can say."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    if sys.platform in ("linux", "darwin"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf


INSTALLED = _installed()

as_bytes: Any = (ctypes.c_char * 0).from_buffer


def address(array: np.ndarray) -> int:
    """Where an array's first element is."""
    try:
        return ctypes.addressof(as_bytes(array))  # several times faster than `array.ctypes`
    except TypeError:  # it is read-only, or not contiguous
        return array.ctypes.data


class _Pool:
    """Idle blocks by size, each with its first aligned address.

    A new block takes the place of idle ones, so that what one piece of work leaves behind, such as
    a traced run, does not add to the peak of the next. But a size that is missed after it has made
    way belongs to a loop, and from then on it stays while there is room.

    There is no lock: a lease can die inside any allocation, on any thread. Each list and dict
    operation used here is atomic, and a race can only skew `idle_bytes` until it is next recounted.
    """

    limit = POOL_LIMIT

    def __init__(self) -> None:
        self.idle: dict[int, list[tuple[np.ndarray, int]]] = {}
        self.idle_bytes = 0
        self.displaced: set[int] = set()
        self.recurring: set[int] = set()

    def take(self, size: int) -> tuple[np.ndarray, int]:
        try:
            found = self.idle[size].pop()
        except (KeyError, IndexError):
            if size in self.displaced:
                self.recurring.add(size)
            self._displace(size)
            self._make_room(size)
            block = np.empty(size, np.uint8)
            return block, -(-address(block) // ALIGNMENT) * ALIGNMENT
        self.idle_bytes -= size
        return found

    def give(self, block: np.ndarray, start: int) -> None:
        if self.idle_bytes + block.size <= self.limit:
            self.idle_bytes += block.size
            self.idle.setdefault(block.size, []).append((block, start))

    def _displace(self, needed: int) -> None:
        """Free so many bytes, if there are idle blocks of sizes that do not recur."""
        for size, blocks in self.idle.copy().items():
            while needed > 0 and blocks and size not in self.recurring:
                del blocks[-1:]
                self.displaced.add(size)
                needed -= size

    def _make_room(self, size: int) -> None:
        """Free the sizes that were first seen longest ago, for one that is in demand now."""
        self.idle_bytes = sum(each * len(blocks) for each, blocks in self.idle.copy().items())
        for stale in list(self.idle):
            if self.idle_bytes + size <= self.limit // 2:
                break
            self.idle_bytes -= stale * len(self.idle.pop(stale, ()))


class Lease:
    """`size` bytes from the pool, starting on a cache line. They go back when this object dies.

    An array made from a lease has it as its base, as do all views of that array.
    """

    __slots__ = ("__array_interface__", "address", "block")

    pool = _Pool()  # on the class, so that it is still there while the interpreter shuts down

    def __init__(self, size: int) -> None:
        self.address = 0  # for `__del__`, should memory run out
        size += ALIGNMENT
        # Eight sizes per octave, so that similar requests share blocks.
        grain = 1 << (size.bit_length() - 4)
        self.block, self.address = self.pool.take(-(-size // grain) * grain)

    def __del__(self) -> None:
        if self.address:
            self.pool.give(self.block, self.address)


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size < POOLED_FROM:
        block = np.empty(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, block, -address(block) % ALIGNMENT)
    lease = Lease(size)
    lease.__array_interface__ = {  # type: ignore[attr-defined]
        "data": (lease.address, False),
        "shape": shape,
        "typestr": dtype.str,
        "version": 3,
    }
    return np.asarray(lease)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, from the pool if the array is large."""
    if math.prod(shape) * dtype.itemsize < POOLED_FROM:
        return np.empty(shape, dtype)
    return aligned(shape, dtype)


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like `np.zeros`, from the pool if the array is large."""
    if math.prod(shape) * dtype.itemsize < POOLED_FROM:
        return np.zeros(shape, dtype)
    array = aligned(shape, dtype)
    array.view(np.uint8).fill(0)  # twice as fast as filling with floats
    return array


full = np.full  # only small arrays need it


def copy(source: Any, dtype: np.dtype) -> np.ndarray:
    """A C-ordered copy of an array, as `dtype`."""
    if source.nbytes < POOLED_FROM:
        return np.array(source, dtype, order="C")
    array = aligned(source.shape, dtype)
    np.copyto(array, source, casting="unsafe")
    return array


def contiguous(source: Any) -> np.ndarray:
    """`source` as a C-ordered ndarray, copied only if it is not one."""
    if type(source) is np.ndarray and source.flags.c_contiguous:
        return source
    return copy(source, source.dtype)
