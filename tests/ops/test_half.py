"""A formula on float16 is computed in float32, and rounded once."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.autograd.helpers import leaf

HALF = np.float16
MANY = np.random.default_rng(0).random(70_000).astype(HALF)
WIDE = np.array([[300, -300, 250, -12]], HALF)
FORMULAS = {
    "mse_loss": (lambda x: ts.mse_loss(x, ts.zeros_like(x)), MANY),
    "mse_loss of large errors": (lambda x: ts.mse_loss(x, ts.zeros_like(x)), WIDE),
    "masked mse_loss": (lambda x: ts.mse_loss(x, ts.zeros_like(x), MANY >= 0), MANY),
    "binary": (lambda x: ts.binary_cross_entropy_with_logits(x, ts.zeros_like(x)), MANY),
    "many rows": (lambda x: ts.cross_entropy(x, np.zeros(70_000, int)), np.c_[MANY, -MANY]),
    "many classes": (lambda x: ts.cross_entropy(x / 64, 3), MANY),
    "softmax": (lambda x: ts.softmax(x / 64), MANY),
    "log_softmax": (lambda x: ts.log_softmax(x / 64), MANY),
    "logsumexp": (lambda x: ts.logsumexp(x / 64), MANY),
    "layer_norm": (lambda x: ts.layer_norm(x, weight=WIDE, bias=WIDE), WIDE),
    "std": (ts.std, 2 * WIDE),
    "sum": (lambda x: x.sum(0), MANY.reshape(-1, 2)),
    "max of ties": (lambda x: x.max(0), np.ones((5000, 2), HALF)),
    "einsum": (lambda x: ts.einsum("ij,ij,ij->", x, x, 1 / ts.detach(x)), WIDE[:, :2] * [1, -1]),
    "gelu": (lambda x: ts.gelu(x, "tanh"), WIDE),
    "silu": (ts.silu, WIDE),
    "sigmoid": (lambda x: ts.sigmoid(ts.detach(x)) + 0 * x, WIDE),
}


def value_and_gradient(function, values, dtype):
    x = leaf(values, dtype)
    y = function(x)
    arriving = np.resize([1, 0.5, 0.25], y.shape)
    return y, ts.grad(y, x, arriving)


def assert_rounded(actual, exact):
    assert actual.dtype == HALF
    limits = np.finfo(HALF)
    np.testing.assert_allclose(
        actual.numpy().astype(float), exact.numpy(), limits.eps, 64 * limits.smallest_subnormal
    )


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_agrees_with_float64(name):
    results = [value_and_gradient(*FORMULAS[name], dtype) for dtype in (HALF, np.float64)]
    for actual, exact in zip(*results):
        assert_rounded(actual, exact)


@pytest.mark.parametrize("name", ["mse_loss of large errors", "layer_norm", "std", "gelu"])
def test_so_does_a_compiled_one(name):
    function, values = FORMULAS[name]

    def compiled(x):
        return ts.scan(lambda x, _: (function(x), None), x[None], None, compile=True)[0][0]

    exact = value_and_gradient(function, values, np.float64)
    for pair in zip(value_and_gradient(compiled, values, HALF), exact):
        assert_rounded(*pair)


@pytest.mark.parametrize("use", [lambda w: w, lambda w: w[0], lambda w: w[[0]]])
def test_a_value_that_is_used_many_times(use):
    w = leaf([1, 1], HALF)
    doubled = w * 1
    ts.stack([use(each) for each in (w, doubled) for _ in range(2100)]).sum().backward()
    assert (w.grad.dtype, w.grad[0].item()) == (HALF, 4200)


def test_many_backward_passes_add_up():
    w = leaf(1, HALF)
    (w * 2048).backward()
    for _ in range(10):
        (w * 1).backward()
    assert (w.grad.dtype, w.grad.item()) == (HALF, 2058)
    w.grad *= 0.5
    (w * 1).backward()
    assert w.grad.item() == 1030
