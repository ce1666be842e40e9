"""A shorthand as one node gives what the primitives that define it give."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tinygrad_seq.autograd.mode import Observer, override
from tinygrad_seq.transforms.symbolic_zeros import SELECT

INF = np.inf
ROWS = [[0.3, -1, 2], [-INF, 0, 1], [-INF, -INF, -INF], [INF, 0, INF], [np.nan, 0, 1], [1e4, 0, 1]]
# Each does the same for every row, and keeps the rows.
SHORTHANDS = {
    "softmax": ts.softmax,
    "log_softmax": ts.log_softmax,
    "logsumexp": lambda x: ts.logsumexp(x, 1),
    "mean": lambda x: x.mean(1),
    "layer_norm": ts.layer_norm,
    "cross_entropy": lambda x: ts.cross_entropy(x, np.arange(len(x)) % 3, reduction="none"),
    "leaky_relu": ts.leaky_relu,
    "elu": lambda x: ts.elu(x, 0.5),
    "clip": lambda x: ts.clip(x, 0, 1),
    "matrix times vector": lambda x: x @ np.array([1.0, -2.0, 0.5]),
    "vector times matrix": lambda x: np.array([1.0, -2.0, 0.5]) @ x.T,
}
each_shorthand = pytest.mark.parametrize("function", SHORTHANDS.values(), ids=list(SHORTHANDS))


def has_shorthand(y):
    return any(node.operation.is_shorthand for node in ts.graph(y).functions)


@each_shorthand
def test_infinities_nan_and_kinks_are_as_when_spelled_out(function):
    found = []
    for observers in ((), (Observer(),)):
        x = ts.tensor(ROWS, requires_grad=True)
        with np.errstate(all="ignore"):
            with override(observers=observers):
                y = function(x)
            arriving = np.random.default_rng(0).normal(size=y.shape)
            found.append((y.numpy(), ts.grad(y, x, arriving).numpy()))
        assert has_shorthand(y) == (not observers)
    (y, grad), (spelled_y, spelled_grad) = found
    np.testing.assert_array_equal(y, spelled_y, strict=True)
    np.testing.assert_allclose(grad, spelled_grad, atol=1e-14)


@each_shorthand
def test_a_large_array_is_spelled_out(function):
    assert not has_shorthand(function(ts.ones((20_000, 3), requires_grad=True)))


@each_shorthand
def test_a_padded_row_gets_no_gradient_through_it(function):
    # A gradient of zero would meet the root's infinite slope in the second row.
    x = ts.tensor([[0.2, 0.5, 0.7], [0, 0, 0]], requires_grad=True)
    y = function(ts.sqrt(x))
    assert has_shorthand(y)
    is_real = np.array([True, False]).reshape(2, *[1] * (y.ndim - 1))
    padded = SELECT(is_real, y, np.zeros(()))  # as the plain loop does
    expected = ts.grad((function(ts.sqrt(x[:1])) ** 3).sum(), x)
    np.testing.assert_allclose(ts.grad((padded**3).sum(), x).numpy(), expected.numpy())
