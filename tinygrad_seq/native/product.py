"""Large matrix products outside a scan.

NumPy would hand these to its BLAS library, whose threads then spin for a while and take the cores
from ours: one such product between two scans can halve their speed.
"""

from __future__ import annotations

import array
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.native import memory, target, threads, tiles
from tinygrad_seq.native.jit import MachineCode, keep_forever
from tinygrad_seq.native.values import POINTER

NATIVE_FROM = 1 << 18  # multiply-adds; OpenBLAS stays on one thread below this
THREADED_FROM = 1 << 21


class Routines(NamedTuple):
    multiply: int  # addresses, for generated code to call
    pack: int
    pack_and_multiply: Callable[..., None]


@functools.cache
def routines(dtype: np.dtype) -> Routines:
    """The product for one dtype, compiled on first use."""
    module = tiles.emit_product(target.host(), dtype)
    code = module.function("pack_and_multiply", POINTER, POINTER)
    table, mailboxes = code.parameters
    # The table holds the two tasks' numbers of parts, and then their arguments.
    packing, multiplication = table + 16, table + 16 + 8 * len(tiles.Packing._fields)
    for index, (name, arguments) in enumerate([("pack", packing), ("multiply", multiplication)]):
        task, parts = code.pointer_to(module.functions[name]), code.word(table, index)
        code.call(threads.fork_join_address(), [mailboxes, task, arguments, parts])
    built = keep_forever(MachineCode(str(module)))
    return Routines(built.address("multiply"), built.address("pack"), built.function(code.name, 2))


def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, for arrays of one dtype with two or more axes."""
    if b.ndim != 2 or a.size * b.shape[1] < NATIVE_FROM:
        return a @ b
    if a.dtype.char not in "fd" or a.dtype != b.dtype or not target.available():
        return a @ b
    out = memory.empty((*a.shape[:-1], b.shape[1]), a.dtype)
    rows = math.prod(a.shape[:-1])
    left = a if a.ndim == 2 else memory.contiguous(a).reshape(rows, -1)
    _multiply(left, b, out.reshape(rows, -1))
    return out


def _multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    host, dtype = target.host(), out.dtype
    if len(left) == 1 and right.strides[0] == dtype.itemsize:
        # Packing would cost more than the product, so let the vector be the packed side.
        left, right, out = right.T, left.T, out.reshape(-1, 1)
    (rows, depth), columns = left.shape, right.shape[1]
    parts = threads.get_num_threads() if rows * depth * columns >= THREADED_FROM else 1
    layout = tiles.panels(host, dtype, depth, columns)
    by_columns = columns > rows and layout.size >= 4 * parts * layout.panel

    source = memory.address(right)
    in_whole_vectors = right.strides[1] == dtype.itemsize and columns % host.lanes(dtype) == 0
    if in_whole_vectors and rows <= tiles.TILE_ROWS:  # it is read once, so read it where it is
        packed, packing_parts = source, 0
        layout = tiles.Panels(right.strides[0], tiles.panel_bytes(host), 0)
    else:
        lease = memory.Lease(layout.size)
        packed, packing_parts = lease.address, parts
    per_row, per_column = right.strides
    packing = tiles.Packing(source, packed, per_row, per_column, depth, columns, layout.row, parts)
    multiplication = tiles.Multiplication(
        left=memory.address(left),
        right=packed,
        addend=0,
        out=memory.address(out),
        left_row=left.strides[0],
        left_column=left.strides[1],
        right_row=layout.row,
        right_panel=layout.panel,
        addend_row=0,
        out_row=columns * dtype.itemsize,
        rows=rows,
        depth=depth,
        columns=columns,
        row_parts=1 if by_columns else parts,
        column_parts=parts if by_columns else 1,
    )
    table = array.array("q", (packing_parts, parts, *packing, *multiplication))
    threads.call(routines(dtype).pack_and_multiply, table.buffer_info()[0], parts)
