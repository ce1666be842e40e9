import itertools

import numpy as np
import pytest

import tinygrad_seq as ts
from tinygrad_seq.native import large_matmul

LAYOUTS = {
    "rows": lambda x: x,
    "columns": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "stepped": lambda x: x.repeat(3, 1)[:, ::3],
    "inside": lambda x: np.pad(x, 1, constant_values=np.nan)[1:-1, 1:-1],
    "one_row": lambda x: np.broadcast_to(x[0], x.shape),
    "one_column": lambda x: np.broadcast_to(x[:, :1], x.shape),
}
# Around the vector, the tile, and the blocks of rows and of depth.
SHAPES = [
    *itertools.product([1, 2, 3, 6, 7, 13], [1, 3, 16, 33], [1, 2, 16, 17, 41, 64, 65, 120]),
    (130, 9, 128),  # a transposed left side is copied,
    (200, 401, 131),  # block by block
    (193, 5, 31),
    (5, 513, 70),
    (1, 1030, 129),
    (9, 17, 800),
    (3, 40, 1024),  # so few rows that nothing is packed, and many panels for each thread
]


@pytest.fixture(autouse=True)
def always_native(monkeypatch):
    monkeypatch.setattr(large_matmul, "NATIVE_MATMUL_FROM", 1)
    monkeypatch.setattr(large_matmul, "THREADED_MATMUL_FROM", 2000)
    before = ts.get_num_threads()
    yield
    ts.set_num_threads(before)


def whole_numbers(rng, shape, dtype):
    """Their sums of products are exact, in any order."""
    return rng.integers(-9, 10, shape).astype(dtype)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_matches_numpy_at_odd_sizes_and_strides(layout, dtype, threads):
    ts.set_num_threads(threads)
    rng = np.random.default_rng(0)
    for (rows, depth, columns), other in zip(SHAPES, itertools.cycle(LAYOUTS)):
        a = LAYOUTS[other](whole_numbers(rng, (rows, depth), dtype))
        b = LAYOUTS[layout](whole_numbers(rng, (depth, columns), dtype))
        np.testing.assert_array_equal(large_matmul.matmul(a, b), a @ b, strict=True)


def test_leading_axes_are_rows():
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, (5, 3, 7), float).swapaxes(0, 1), whole_numbers(rng, (7, 19), float)
    np.testing.assert_array_equal(large_matmul.matmul(a, b), a @ b, strict=True)


@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4), (3, 4, 0)])
def test_empty_axes(shape):
    a, b = np.ones(shape[:2]), np.ones(shape[1:])
    np.testing.assert_array_equal(large_matmul.matmul(a, b), a @ b, strict=True)


def test_nan_and_infinity_reach_only_their_row_and_column():
    a, b = np.ones((7, 5)), np.ones((5, 17))
    a[6, 4], b[0, 16] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(large_matmul.matmul(a, b), (a[..., None] * b).sum(1))
