import math

import numpy as np
import pytest

import tinygrad_seq as ts

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "values",
    [np.full(1_000_003, 0.1), 1e4 + RANDOM.normal(size=(301, 333)), RANDOM.random((70, 50, 33))],
)
def test_a_large_float32_sum_is_within_an_ulp_or_two(values):
    values = values.astype(np.float32)
    exact = math.fsum(values.ravel().tolist())
    for x in (ts.tensor(values), ts.tensor(values).T, ts.flip(values)):
        total = x.sum(keepdims=True)
        assert total.dtype == np.float32 and total.shape == (1,) * values.ndim
        assert abs(total.item() - exact) <= 2 * np.finfo(np.float32).eps * exact
