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

ALIGNMENT = 64
POOLED_FROM = 1 << 16  # bytes; malloc recycles smaller blocks by itself
POOL_LIMIT = 1 << 28  # bytes kept idle
# Windows cannot say, but it refuses by itself what it cannot provide.
INSTALLED = (
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if sys.platform in ("linux", "darwin")
    else math.inf
)

# Idle blocks by size. No lock: a lease can die inside any allocation, on any thread, and each
# list and dict operation used here is atomic.
_idle: dict[int, list[np.ndarray]] = {}

_NO_BLOCK = np.empty(0, np.uint8)
_DATA_FIELD = object.__basicsize__  # NumPy's C ABI puts `data` right after the object's header
_pointer_at = ctypes.c_size_t.from_address


def address(array: np.ndarray) -> int:
    """`array.ctypes.data`, several times faster."""
    return _pointer_at(id(array) + _DATA_FIELD).value


class Lease:
    """`size` bytes from the pool, starting on a cache line. They go back when this object dies.

    An array made from a lease has it as its base, as do all views of that array.
    """

    __slots__ = ("__array_interface__", "address", "block")

    def __init__(self, size: int) -> None:
        self.block = _NO_BLOCK  # for `__del__`, should memory run out
        size += ALIGNMENT
        # Eight sizes per octave, so that similar requests share blocks.
        grain = 1 << (size.bit_length() - 4)
        self.block = _take(-(-size // grain) * grain)
        self.address = -(-address(self.block) // ALIGNMENT) * ALIGNMENT

    # The defaults keep these reachable while the interpreter shuts down.
    def __del__(self, idle: Any = _idle, limit: int = POOL_LIMIT) -> None:
        size = self.block.size
        if 0 < size <= limit:
            idle.setdefault(size, []).append(self.block)


def idle_bytes() -> int:
    """How much memory the pool holds for reuse."""
    return sum(size * len(blocks) for size, blocks in list(_idle.items()))


def _take(size: int) -> np.ndarray:
    try:
        return _idle[size].pop()
    except (KeyError, IndexError):
        pass
    # The pool grows only here, so this is where it is trimmed, oldest sizes first.
    excess = idle_bytes() + size - POOL_LIMIT
    for stale in list(_idle):
        if excess <= 0:
            break
        excess -= stale * len(_idle.pop(stale, ()))
    return np.empty(size, np.uint8)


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
    array = empty(shape, dtype)
    array.fill(0)
    return array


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
