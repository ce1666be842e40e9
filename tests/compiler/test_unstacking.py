"""A short stack that is reduced is computed piece by piece."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.compiler.agreement import assert_compiles_alike, leaf


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("reduce", [ts.logsumexp, ts.max, ts.min, ts.mean])
def test_it_fuses_as_elementwise_work_does(reduce, axis):
    def step(x, h):
        return (reduce(-ts.stack([x, h, x * h], axis), axis),) * 2

    xs, h = leaf(5, 2, 19), leaf(2, 19)
    assert_compiles_alike(step, xs, h, [xs, h])
    forward = str(ts.explain(step, xs, h)).partition("Backward")[0]
    assert "into a total" not in forward
    loops = 2 if reduce is ts.logsumexp else 1  # what waits for its exponentials comes later
    with ts.no_grad():
        assert str(ts.explain(step, xs, h)).count("fused loop") == loops


def test_a_tie_of_three_shares_its_gradient_equally():
    xs = ts.ones((2, 1, 3, 8), requires_grad=True)

    def step(x, _):
        return ts.stack([x[:, 0], x[:, 1], x[:, 2]]).max(0), None

    ys, _ = ts.scan(step, xs, None, compile=True)
    np.testing.assert_allclose(ts.grad(ys.sum(), xs), np.full(xs.shape, 1 / 3), 1e-6)


def test_the_stack_may_be_used_whole_too():
    weights = leaf(2, 1)

    def step(x, h):
        stack = ts.stack([x, h], 1) * weights
        return ts.softmax(stack, 1), ts.tanh(stack.sum(1) + stack[:, 1])

    xs, h = leaf(5, 2, 9), leaf(2, 9)
    assert_compiles_alike(step, xs, h, [xs, h, weights])
