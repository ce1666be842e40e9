"""Running sums down the columns of matrices. NumPy would stride down one column at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from tinygrad_seq.native import memory, target
from tinygrad_seq.native.jit import MachineCode, keep_forever
from tinygrad_seq.native.llvm_ir import Module
from tinygrad_seq.native.values import INT, POINTER, Type


@functools.cache
def _routine(dtype: np.dtype, wide: np.dtype) -> Callable[..., None]:
    module = Module(target.host())
    code = module.function("running_sums", POINTER, POINTER, POINTER, INT, INT, INT, INT)
    out, x, totals, matrices, rows, width, is_flipped = code.parameters
    lanes = module.target.lanes(wide)
    given, kept = Type.of(dtype, lanes), Type.of(wide, lanes)
    with code.loop(0, matrices) as matrix, code.loop(0, rows) as count:
        row = matrix * rows + (is_flipped != 0).select(rows - 1 - count, count)
        for column, mask in code.vectors(0, width, lanes):
            at = row * width + column
            place = totals + column * wide.itemsize
            term = code.load(given, x + at * dtype.itemsize, mask).to(kept)
            total = (count == 0).select(term, code.load(kept, place) + term)
            code.store(total, place)
            code.store(total.to(given), out + at * dtype.itemsize, mask)
    return keep_forever(MachineCode(str(module))).function(code.name, 7)


def running_sums(x: np.ndarray, axis: int, wide: np.dtype) -> np.ndarray:
    """`np.cumsum(x, axis, wide).astype(x.dtype)`, for floats of 32 or 64 bits."""
    is_flipped = x.strides[axis] < 0  # as in the gradient, which then needs no copy
    x = memory.contiguous(np.flip(x, axis) if is_flipped else x)
    out, width = memory.empty(x.shape, x.dtype), math.prod(x.shape[axis + 1 :])
    totals = np.zeros(width + target.host().lanes(wide), wide)
    sizes = math.prod(x.shape[:axis]), x.shape[axis], width
    _routine(x.dtype, wide)(*map(memory.address, (out, x, totals)), *sizes, int(is_flipped))
    return np.flip(out, axis) if is_flipped else out
