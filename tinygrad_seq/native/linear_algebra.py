"""Generated routines for one matrix: products, substitution, and three factorisations.

Each is a few loops, so its code is as long for a large matrix as for a small one. It works in place
on its first array, a vector of a row at a time. The rows of that array are `padded_width` long, so
no vector needs a mask. None of them stops at a bad matrix: the graph looks at what they leave.

`cholesky` and `lu` round every product, with no multiply-add, so that `ops/elimination.py` can do
the same arithmetic in NumPy, and refuse the same matrices.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_seq.native.arrays import Array, blocks
from tinygrad_seq.native.llvm_ir import Function, Variable
from tinygrad_seq.native.memory import ALIGNMENT
from tinygrad_seq.native.values import INT, Register, Type

Tile = list[list[Variable]]  # a few rows by a few vectors, in registers


def padded_width(columns: int, dtype: np.dtype) -> int:
    """A whole number of vectors, on any target."""
    unit = min(ALIGNMENT // dtype.itemsize, 1 << (columns - 1).bit_length())
    return -(-columns // unit) * unit


def _lanes(code: Function, x: Array) -> int:
    return min(code.module.target.lanes(x.dtype), x.shape[1])


# Products and substitution


def _tiles(code: Function, x: Array) -> Iterator[tuple[list[Any], list[Any]]]:
    """Loops that cover `x` from the top down. Give each tile's rows, and its vectors' columns."""
    lanes, widest = _lanes(code, x), code.module.target.registers // 8
    for left, width in blocks(code, x.shape[1], widest * lanes):
        # Even a narrow tile needs eight sums, to hide the latency of multiply-add.
        for top, height in blocks(code, x.shape[0], 4 if x.shape[1] > lanes else 8):
            yield [top + n for n in range(height)], [left + n for n in range(0, width, lanes)]


def _summed_products(a: Array, b: Array, rows: list[Any], columns: list[Any], depth: Any) -> Tile:
    """A tile of `a[:, :depth] @ b[:depth]`."""
    code = a.start.function
    lanes = _lanes(code, b)
    zero = code.constant(Type.of(b.dtype, lanes), 0)
    tile = [[Variable(zero) for _ in columns] for _ in rows]
    with code.loop(0, depth) as k:
        vectors = [b.vector((k, column), lanes) for column in columns]
        for row, sums in zip(rows, tile):
            factor = a[row, k].splat(lanes)
            for vector, total in zip(vectors, sums):
                total.value = factor.fma(vector, total.value)
    return tile


def multiply(code: Function, out: Array, a: Array, b: Array) -> None:
    """`out = a @ b`. The rows of `b` are padded too."""
    for rows, columns in _tiles(code, out):
        for row, sums in zip(rows, _summed_products(a, b, rows, columns, a.shape[1])):
            for column, total in zip(columns, sums):
                out[row, column] = total.value


def substitute(code: Function, x: Array, a: Array, unit_diagonal: bool) -> None:
    """`x = a⁻¹ x`, for a lower triangular `a`: x[i] = (x[i] − Σ a[i, j] x[j]) / a[i, i]."""
    lanes = _lanes(code, x)
    for rows, columns in _tiles(code, x):
        solved: list[list[Register]] = []
        for row, sums in zip(rows, _summed_products(a, x, rows, columns, rows[0])):
            values = [x.vector((row, at), lanes) - total.value for at, total in zip(columns, sums)]
            for earlier, known in zip(rows, solved):
                factor = (-a[row, earlier]).splat(lanes)
                values = [factor.fma(*pair) for pair in zip(known, values)]
            if not unit_diagonal:
                diagonal = a[row, row].splat(lanes)
                values = [value / diagonal for value in values]
            for column, value in zip(columns, values):
                x[row, column] = value
            solved.append(values)


# Factorisations


def _vector_start(x: Array, column: Register) -> Register:
    """The first column of the vector that holds `column`."""
    return column & -_lanes(column.function, x)


def _offsets(x: Array, start: Register, column: Register) -> Register:
    """How far each lane of the vector at `start` lies to the right of `column`."""
    lanes = _lanes(start.function, x)
    return start.function.constant(INT.times(lanes), range(lanes)) + (start - column).splat(lanes)


def _subtract_rows(x: Array, row: Register, terms: list[tuple[Register, Any]], start: Any) -> None:
    """`x[row, start:] -= factor * x[other, start:]`, for each factor and other row in turn."""
    code = row.function
    lanes = _lanes(code, x)
    scales = [factor.splat(lanes) for factor, _ in terms]
    with code.loop(start, x.shape[1], lanes) as at:
        value = x.vector((row, at), lanes)
        for scale, (_, other) in zip(scales, terms):
            value -= scale * x.vector((other, at), lanes)
        x[row, at] = value


def _largest_in_column(x: Array, column: Register, start: Register, stop: int) -> Register:
    """The first of these rows whose element is farthest from zero, or else NaN."""

    def magnitude(row: Register) -> Register:  # as integers they compare sooner, and NaN wins
        return x[row, column].intrinsic("fabs").bits_as("i")

    best, largest = Variable(start), Variable(magnitude(start))
    with column.function.loop(start + 1, stop) as row:
        found = magnitude(row)
        best.value = (found > largest.value).select(row, best.value)
        largest.value = largest.value.at_least(found)
    return best.value


def cholesky(code: Function, x: Array, diagonal: Array, noise: float) -> None:
    """Turn the upper triangle of a symmetric `x` into the U of x = UᵀU, and clear the rest.

    U is NaN from the first pivot that is not above `noise` times what the `diagonal` held.
    """
    size, lanes = x.shape[0], _lanes(code, x)
    with code.loop(0, size) as k:
        pivot, least = x[k, k], diagonal[k].to(Type.of(x.dtype)) * noise
        root = (pivot > least).select(pivot, math.nan).intrinsic("sqrt").splat(lanes)
        with code.loop(0, x.shape[1], lanes) as at:
            x[k, at] = (_offsets(x, at, k) < 0).select(0, x.vector((k, at), lanes) / root)
        with code.loop(k + 1, size) as row:
            _subtract_rows(x, row, [(x[k, row], k)], _vector_start(x, row))


def lu(code: Function, x: Array, noise: float) -> None:
    """Gaussian elimination with partial pivoting, of the square at the top of `x`.

    It leaves U, and below the diagonal L, whose own diagonal is 1. The next row of `x` says which
    row of the matrix each row of LU is. The last starts with the sign of the determinant.
    A pivot below `noise` times the terms that were subtracted from it ends as 0.
    """
    size, lanes = x.shape[0] - 2, _lanes(code, x)
    order, sign = x.row(size), Variable(x.number(1))
    with code.loop(0, size) as k:
        order[k] = k.to(sign.type)
    # The columns of one vector are eliminated first, and one pass then updates all to their right.
    with code.loop(0, size, lanes) as start:
        stop = start + lanes
        with code.loop(start, stop.at_most(size)) as k:
            other = _largest_in_column(x, k, k, size)
            with code.when(other != k):
                with code.loop(0, x.shape[1], lanes) as at:
                    x[k, at], x[other, at] = x.vector((other, at), lanes), x.vector((k, at), lanes)
                order[k], order[other] = order[other], order[k]
                sign.value = -sign.value
            _eliminate_in_vector(x, k, start, size)
        if size > lanes:
            with code.when(stop < size):
                _update_right_of_vector(x, start, size)
    with code.loop(0, size) as k:
        terms = Variable(x.number(0))
        with code.loop(0, k) as j:
            terms.value += (x[k, j] * x[j, k]).intrinsic("fabs")
        x[k, k] = pivot = (x[k, k].intrinsic("fabs") < terms.value * noise).select(0, x[k, k])
        sign.value = (pivot < 0).select(-sign.value, (pivot == 0).select(0, sign.value))
    x[size + 1, 0] = sign.value


def _eliminate_in_vector(x: Array, k: Register, start: Register, size: int) -> None:
    """Below the pivot, column `k` takes the factors. Those of earlier columns stay as they are."""
    code, lanes = k.function, _lanes(k.function, x)
    pivot, offsets, above = x[k, k], _offsets(x, start, k), x.vector((k, start), lanes)
    with code.when(pivot != 0), code.loop(k + 1, size) as row:
        old, factors = x.vector((row, start), lanes), (x[row, k] / pivot).splat(lanes)
        kept = (offsets == 0).select(factors, old)
        x[row, start] = (offsets > 0).blend(old - factors * above, kept)


def _update_right_of_vector(x: Array, start: Register, size: int) -> None:
    """Each element gets its terms in the order of plain elimination, so it rounds the same."""
    code, lanes = start.function, _lanes(start.function, x)
    stop, spare = start + lanes, size + 1

    def pivot_row(k: Register) -> Register:  # a pivot of 0 eliminates nothing, and 0 × ∞ is NaN
        return (x[k, k] != 0).select(k, spare)

    with code.loop(stop, x.shape[1], lanes) as at:
        x[spare, at] = x.number(0).splat(lanes)
    with code.loop(start + 1, stop) as row, code.loop(start, row) as k:
        _subtract_rows(x, row, [(x[row, k], pivot_row(k))], stop)
    pivots = [(k, pivot_row(k)) for k in (start + n for n in range(lanes))]
    with code.loop(stop, size) as row:
        _subtract_rows(x, row, [(x[row, k], other) for k, other in pivots], stop)


def qr(code: Function, x: Array, columns: int) -> None:
    """Householder's QR of a tall matrix, with LAPACK's signs.

    `x` is room for Q, then the matrix, which becomes R, then a row for each reflection's scale.
    """
    rows, lanes = x.shape[0] // 2, _lanes(code, x)
    q, r = (Array(x.address(top), x.dtype, (rows, x.shape[1]), x.strides) for top in (0, rows))
    scales = x.row(2 * rows)

    def reflect(y: Array, k: Register, first: Register) -> None:
        """`y[k:, first:] -= scale * v vᵀ y[k:, first:]`, where v is 1 and then `r[k + 1:, k]`."""
        with code.when(scales[k] != 0), code.loop(_vector_start(y, first), y.shape[1], lanes) as at:
            total = Variable(y.vector((k, at), lanes))
            with code.loop(k + 1, rows) as row:
                total.value = r[row, k].splat(lanes).fma(y.vector((row, at), lanes), total.value)
            change = total.value * (-scales[k]).splat(lanes)
            change = (_offsets(y, at, first) < 0).select(0, change)
            y[k, at] = y.vector((k, at), lanes) + change
            with code.loop(k + 1, rows) as row:
                y[row, at] = r[row, k].splat(lanes).fma(change, y.vector((row, at), lanes))

    with code.loop(0, columns) as k:
        scales[k] = _make_reflection(r, k)
        reflect(r, k, k + 1)
    with code.loop(0, rows) as row, code.loop(0, x.shape[1], lanes) as at:
        q[row, at] = (_offsets(q, at, row) == 0).to(Type.of(x.dtype))
    with code.loop(0, columns) as done:
        k = columns - 1 - done
        reflect(q, k, k)
        with code.loop(k + 1, columns) as row:
            r[row, k] = x.number(0)


def _make_reflection(r: Array, k: Register) -> Register:
    """Find the reflection that clears column `k` below the diagonal. Leave its vector there."""
    code, rows, first = k.function, r.shape[0], r[k, k]
    largest, scale = Variable(r.number(0)), Variable(r.number(0))
    with code.when(k + 1 < rows):
        largest.value = r[_largest_in_column(r, k, k + 1, rows), k].intrinsic("fabs")
    with code.when(largest.value != 0):
        unit = largest.value.at_least(first.intrinsic("fabs"))  # so that no square overflows
        squares = Variable(r.number(0))
        with code.loop(k, rows) as row:
            part = r[row, k] / unit
            squares.value = part.fma(part, squares.value)
        r[k, k] = diagonal = -(unit * squares.value.intrinsic("sqrt")).intrinsic("copysign", first)
        scale.value = (diagonal - first) / diagonal
        with code.loop(k + 1, rows) as row:
            r[row, k] = r[row, k] / (first - diagonal)
    return scale.value
