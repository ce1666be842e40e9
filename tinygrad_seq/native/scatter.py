"""Adding rows into the rows of a table, as the gradient of an embedding does."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from tinygrad_seq.native import float_errors, memory, target
from tinygrad_seq.native.jit import MachineCode, keep_forever
from tinygrad_seq.native.llvm_ir import Module
from tinygrad_seq.native.thresholds import NATIVE_SCATTER_FROM
from tinygrad_seq.native.values import INT, POINTER, Type


@functools.cache
def _routine(table_dtype: np.dtype, dtype: np.dtype) -> Callable[..., None]:
    module = Module(target.host())
    code = module.function("add_rows", POINTER, POINTER, POINTER, INT, INT)
    table, rows, values, count, width = code.parameters
    vector = Type.of(table_dtype, module.target.lanes(table_dtype))
    with code.loop(0, count) as source:
        for column, mask in code.vectors(0, width, vector.lanes):
            place = table + (code.word(rows, source) * width + column) * table_dtype.itemsize
            origin = values + (source * width + column) * dtype.itemsize
            term = code.load(Type.of(dtype, vector.lanes), origin, mask).to(vector)
            code.store(code.load(vector, place, mask) + term, place, mask)
    return keep_forever(MachineCode(str(module))).function(code.name, 5)


def add_rows(table: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """`table[rows[n]] += values[n]` for each n in turn, on a C-ordered matrix. Rows may repeat."""
    count, width = values.shape
    is_large = values.size >= NATIVE_SCATTER_FROM and width > 1 and values.dtype.char in "fd"
    is_native = is_large and target.is_enabled() and not float_errors.are_trapped()
    if is_native and rows.min() >= 0 and rows.max() < len(table):
        arrays = table, np.ascontiguousarray(rows, np.int64), memory.contiguous(values)
        _routine(table.dtype, values.dtype)(*map(memory.address, arrays), count, width)
    else:  # np.add.at is fast only in one dimension and one dtype
        places = rows[:, None] * width + np.arange(width)
        terms = values.reshape(-1).astype(table.dtype, copy=False)
        np.add.at(table.reshape(-1), places.reshape(-1), terms)
