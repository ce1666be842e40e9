import operator

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.autograd.helpers import leaf

PAIRWISE = [
    *[getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow", "mod")],
    ts.maximum,
    ts.logaddexp,
    ts.clip,
    ts.dot,
    ts.leaky_relu,
    lambda a, b: ts.where([True], a, b),
    lambda a, b: np.hstack([ts.zeros(0), a, b]),
    lambda a, b: ts.einsum("...,...", a, b),
]
YIELDING = [
    2,
    2.0,
    True,
    np.float64(2),
    np.int64(2),
    np.array(2.0),
    np.array([2.0]),
    [2.0],
    ts.tensor([2]),
    ts.tensor([True]),
    ts.tensor([2], np.float16),
]


@pytest.mark.parametrize("function", PAIRWISE)
def test_only_a_float64_tensor_widens_a_float32_one(function):
    x = leaf([1.5], np.float32)
    for other, dtype in [*[(each, np.float32) for each in YIELDING], (ts.tensor(2.0), np.float64)]:
        for y in (function(x, other), function(other, x)):
            assert y.dtype == dtype, other
            assert ts.grad(y.sum(), x).dtype == np.float32


def test_an_array_takes_the_dtype_of_the_weights():
    w, data = leaf(np.ones((2, 2)), np.float32), np.eye(2)
    for y in (
        data @ w,
        ts.layer_norm(data, weight=w[0]),
        ts.mse_loss(w, data),
        ts.stack([data, w]),
    ):
        assert y.dtype == np.float32


def test_a_float_from_no_floats_is_float32():
    flags, counts = leaf([1, -1]) > 0, ts.tensor([1, 2])
    for y in (0.5 * flags, counts / 2, counts.mean(), ts.exp(counts), counts**-1, counts**0.5):
        assert y.dtype == np.float32
    assert ts.where(flags, 1.0, 0.0).dtype == ts.one_hot(counts, 3).dtype == np.float32


def test_scalars_keep_the_precision_of_float64():
    assert (ts.tensor([1.0]) * 0.1).item() == (0.1 * ts.tensor(1.0)).item() == 0.1


def test_integers_stay_exact():
    big = ts.tensor([2**53 + 1])
    assert ((big + 2) % 10).item() == (2**53 + 3) % 10
    assert (big != 2**53).item() and (ts.tensor(2**24 + 1) > 2.0**24).item()
    assert ts.tensor(np.full(300, 200, np.uint8)).sum().item() == 60_000
    assert ts.tensor([True, True]).sum().item() == 2
    assert not (ts.tensor(255, np.uint8) == -1).item()


def test_astype_carries_a_gradient_between_floats_only():
    x = leaf([1.5], np.float32)
    (x.astype(np.float64) * 3).backward()
    assert (x.grad.dtype, x.grad.item()) == (np.float32, 3)
    assert not x.astype(int).requires_grad
