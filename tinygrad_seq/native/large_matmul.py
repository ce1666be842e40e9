"""Large matmuls outside a scan.

NumPy would hand these to its BLAS library, whose threads then spin for a while and take the cores
from ours: one such matmul between two scans can halve their speed.
"""

from __future__ import annotations

import array
import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_seq.native import blocking, float_errors, memory, packing, target, threads, tiles
from tinygrad_seq.native.jit import MachineCode, keep_forever, symbol
from tinygrad_seq.native.thresholds import NATIVE_MATMUL_FROM, THREADED_MATMUL_FROM
from tinygrad_seq.native.values import POINTER

# Terms that one pass adds up in float32. Our tiles add theirs in blocks, so they can take more.
DEEPEST, DEEPEST_TILED = 1 << 12, 1 << 16


@functools.cache
def _machine_code(dtype: np.dtype) -> MachineCode:
    """The matmul for one dtype, compiled on first use."""
    module = blocking.emit_matmul(target.host(), dtype)
    code = module.function("pack_and_multiply", POINTER, POINTER)
    table, mailboxes = code.parameters
    # The table holds the two tasks' numbers of parts, and then their arguments.
    first, second = table + 16, table + 16 + 8 * len(packing.Packing._fields)
    for index, (name, arguments) in enumerate([("pack", first), ("multiply", second)]):
        task = code.pointer_to(module.functions[blocking.task_name(name, dtype)])
        code.call(threads.FORK_JOIN, [mailboxes, task, arguments, code.word(table, index)])
    return keep_forever(MachineCode(str(module)))


@functools.cache
def _pack_and_multiply(dtype: np.dtype) -> Callable[..., None]:
    return _machine_code(dtype).function("pack_and_multiply", 2)


@functools.cache
def _with_edge(dtype: np.dtype, vectors: int) -> MachineCode:
    """The matmul, once its table has the tiles of this `tiles.edge_vectors`."""
    code = _machine_code(dtype)
    if vectors:
        module = tiles.emit_edge(target.host(), dtype, vectors)
        edge = keep_forever(MachineCode(str(module)))
        for rows, name in enumerate(module.functions, 1):
            entry = code.address(tiles.TABLE) + 8 * tiles.place_in_table(rows, vectors)
            ctypes.c_int64.from_address(entry).value = edge.address(name)
    return code


def task_symbol(task: str, dtype: np.dtype, edge: int = 0) -> str:
    """The name by which other code calls "pack", or "multiply" for matrices with that `edge`."""
    name = blocking.task_name(task, dtype)
    return symbol(f"{name}_{edge}", lambda: _with_edge(dtype, edge).address(name))


def matmul(a: Any, b: Any) -> Any:
    """`a @ b`, for arrays of one dtype with two or more axes."""
    depth = a.shape[-1]
    if depth > DEEPEST and a.dtype.char in "ef":
        is_tiled = (
            _suits_tiles(a, b) and a.size // depth * b.shape[1] * DEEPEST >= NATIVE_MATMUL_FROM
        )
        if not is_tiled or depth > DEEPEST_TILED:
            return _in_passes(a, b, DEEPEST_TILED if is_tiled else DEEPEST)
    if b.ndim == 2 and a.size * b.shape[1] < NATIVE_MATMUL_FROM:
        # `dot` starts in half the time, but beside a single number it takes 0 × ∞ for 0.
        suits_dot = a.ndim == 2 and a.size > 1 < b.size and float_errors.DOT_REPORTS_ERRORS
        return a.dot(b) if suits_dot else a @ b
    out = _tiled_or_numpy(a, b)
    if (
        out.size * depth >= NATIVE_MATMUL_FROM
        and out.dtype.kind == "f"
        and float_errors.are_trapped()
    ):
        _report_errors(a, b, out)
    return out


def _in_passes(a: Any, b: Any, depth: int) -> Any:
    """A very long sum of products, whose running total would lose digits in float32."""
    total: Any = np.float64(0)
    # On an array that repeats a number, NumPy would leave BLAS for a less accurate loop.
    left, right = (each.astype(np.float32, copy=0 in each.strides) for each in (a, b))
    for start in range(0, a.shape[-1], depth):
        total += matmul(left[..., start : start + depth], right[..., start : start + depth, :])
    return total.astype(a.dtype, copy=False)


def _report_errors(a: Any, b: Any, out: np.ndarray) -> None:
    """Have NumPy repeat a suspect matmul on this thread, the only one whose errors it sees."""
    sizes, limits = np.abs(out), np.finfo(out.dtype)
    if not limits.tiny <= sizes.min() <= sizes.max() <= limits.max:
        np.vecdot(memory.contiguous(a)[..., None, :], memory.contiguous(b.mT)[..., None, :, :])


def _suits_tiles(a: Any, b: Any) -> bool:
    return b.ndim == 2 and a.dtype.char in "fd" and a.dtype == b.dtype and target.is_enabled()


def _tiled_or_numpy(a: Any, b: Any) -> Any:
    if not _suits_tiles(a, b):
        return a @ b
    out = memory.empty((*a.shape[:-1], b.shape[1]), a.dtype)
    if a.ndim == 2:
        _multiply(a, b, out)
    else:
        rows = math.prod(a.shape[:-1])
        _multiply(memory.contiguous(a).reshape(rows, -1), b, out.reshape(rows, -1))
    return out


def _multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    entry, words, parts, _lease = prepared(left, right, out, memory)
    table = array.array("q", words)
    threads.call(entry, table.buffer_info()[0], parts)


def prepared(left: np.ndarray, right: np.ndarray, out: np.ndarray, memory: Any) -> tuple[Any, ...]:
    """The launch for `out = left @ right`: its entry, table and threads, and its working memory."""
    dtype, lease = out.dtype, None
    if len(left) == 1 and right.strides[0] == dtype.itemsize:
        # Packing would cost more than the matmul, so let the vector be the packed side.
        left, right, out = right.T, left.T, out.reshape(-1, 1)
    (rows, depth), columns = left.shape, right.shape[1]
    parts = threads.get_num_threads() if rows * depth * columns >= THREADED_MATMUL_FROM else 1
    size, room, to_pack, multiplication = _plan(
        dtype, rows, depth, columns, left.strides, right.strides, parts
    )
    # A corner is contiguous, and so the quickest to ask.
    source = packed = memory.address(right[:1, :1])
    if size:
        lease = memory.Lease(room + size)
        packed = lease.address + room
    pack = source, packed, *to_pack[2:]
    addresses = memory.address(left[:1, :1]), packed, 0, memory.address(out), room and packed - room
    multiply = *addresses, *multiplication[len(addresses) :]
    return _pack_and_multiply(dtype), (parts if size else 0, parts, *pack, *multiply), parts, lease


@functools.lru_cache(maxsize=256)
def _plan(
    dtype: np.dtype,
    rows: int,
    depth: int,
    columns: int,
    left_strides: tuple[int, int],
    right_strides: tuple[int, int],
    parts: int,
) -> tuple[int, int, packing.Packing, tiles.Multiplication]:
    """The bytes for copies of right and of left, and the tasks' arguments without addresses."""
    host = target.host()
    _with_edge(dtype, tiles.edge_vectors(host, dtype, columns))
    layout = packing.panels(host, dtype, depth, columns)
    by_columns = columns > rows and layout.size >= 4 * parts * layout.panel
    in_whole_vectors = right_strides[1] == dtype.itemsize and columns % host.lanes(dtype) == 0
    if in_whole_vectors and rows <= tiles.TILE_ROWS:  # it is read once, so read it where it is
        layout = packing.Panels(right_strides[0], tiles.panel_bytes(host), 0)
    to_pack = packing.Packing(0, 0, *right_strides, depth, columns, layout.row, layout.panel, parts)
    room = blocking.room_to_turn(dtype, rows, columns) * (left_strides[1] != dtype.itemsize)
    multiplication = tiles.Multiplication(
        left=0,
        right=0,
        addend=0,
        out=0,
        room=0,
        left_row=left_strides[0],
        left_column=left_strides[1],
        right_row=layout.row,
        right_panel=layout.panel,
        addend_row=0,
        out_row=columns * dtype.itemsize,
        rows=rows,
        depth=depth,
        columns=columns,
        row_parts=1 if by_columns else parts,
        column_parts=parts if by_columns else 1,
        depth_block=blocking.TURNED_DEPTH_BLOCK if room else blocking.DEPTH_BLOCK,
    )
    return layout.size, room * parts, to_pack, multiplication
