"""Totals of many terms are right to rounding, whatever the axis, the layout and the operation."""

import math

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.autograd.helpers import leaf

ROWS = 200_003


def assert_rounded(actual, exact, dtype=np.float32, ulps=4):
    assert actual.dtype == dtype and actual.shape == np.shape(exact)
    np.testing.assert_allclose(actual.numpy().astype(float), exact, ulps * np.finfo(dtype).eps)


def hundreds(shape):
    return (100 + np.random.default_rng(0).random(shape)).astype(np.float32)


@pytest.mark.parametrize("name", ["sum", "mean", "var", "std"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((ROWS, 3), 0),
        ((9001, 2), 0),
        ((2, 50_001, 2), 1),
        ((501, 2, 301, 2), (0, 2)),
        ((7, 7, 7, 7, 7, 7, 2), (0, 1, 2, 3, 4, 5)),
        ((50_001, 2, 3), (0, 2)),
    ],
)
def test_a_reduction_along_any_axes(name, shape, axis):
    values = hundreds(shape)
    exact = getattr(values.astype(float), name)(axis, keepdims=True)
    turned = tuple(-1 - each for each in np.atleast_1d(axis))
    assert_rounded(getattr(ts.tensor(values), name)(axis, keepdims=True), exact)
    assert_rounded(getattr(ts.tensor(values).T, name)(turned, keepdims=True), exact.T)
    assert_rounded(getattr(ts.flip(values), name)(axis), np.flip(exact.squeeze(axis)))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(("dtype", "rows"), [(np.float32, ROWS), (np.float16, 20_000)])
@pytest.mark.parametrize(
    "spread",
    [
        lambda b, rows: ts.zeros((rows, 2), b.dtype) + b,
        lambda b, rows: ts.broadcast_to(b, (rows, 2)),
        lambda b, rows: ts.embedding(ts.stack([0 * b, b]), np.ones(rows, int)),
        lambda b, rows: b[np.tile([0, 1], (rows, 1))],
        lambda b, rows: ts.take_along_axis(b[None], np.zeros((rows, 2), int), 0),
        lambda b, rows: ts.cumsum(ts.pad(b[None], [(0, rows - 1), (0, 0)]), 0),
    ],
    ids=["bias", "broadcast", "embedding", "index", "take", "cumsum"],
)
def test_the_gradient_of_a_value_that_many_rows_use(spread, dtype, rows, create_graph):
    b, arriving = leaf([1, 2], dtype), np.full((rows, 2), 0.01, dtype)
    gradient = ts.grad(spread(b, rows), b, arriving, create_graph)
    assert_rounded(gradient, arriving.sum(0, dtype=float), dtype, 1)


def test_running_sums():
    values = hundreds((ROWS, 2))
    assert_rounded(ts.cumsum(values, 0), values.cumsum(0, dtype=float))
    assert_rounded(ts.cumsum(ts.ones(5000, np.float16)), np.arange(1, 5001), np.float16, 1)


@pytest.mark.parametrize("leading", [(1,), (2, 1), (8,)], ids=["dot", "batched", "tiled"])
def test_a_deep_product_errs_no_more_than_a_short_one(leading):
    a = np.broadcast_to(np.float32(0.1), (*leading, 1 << 21))
    product = ts.broadcast_to(a[..., :1], a.shape) @ ts.ones((*leading[:-1], 1 << 21, leading[-1]))
    # Each pass still adds in float32, and equal terms are the worst case.
    assert_rounded(product, np.full(product.shape, a[..., 0].item(0) * 2.0**21), ulps=100)


def test_the_spread_of_large_integers():
    seconds = ts.arange(3) + 1_700_000_000
    assert_rounded(seconds.var(), 2 / 3)
    assert_rounded(seconds.std(ddof=1), 1)


@pytest.mark.parametrize(
    "values",
    [
        np.full(1_000_003, 0.1),
        1e4 + np.random.default_rng(0).normal(size=(301, 333)),
        np.random.default_rng(0).random((70, 50, 33)),
    ],
)
def test_a_large_float32_sum_is_within_an_ulp_or_two(values):
    values = values.astype(np.float32)
    exact = math.fsum(values.ravel().tolist())
    for x in (ts.tensor(values), ts.tensor(values).T, ts.flip(values)):
        total = x.sum(keepdims=True)
        assert total.dtype == np.float32 and total.shape == (1,) * values.ndim
        assert abs(total.item() - exact) <= 2 * np.finfo(np.float32).eps * exact
