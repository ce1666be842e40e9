"""Every kind of step compiles, and gives what a loop written by hand gives."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.scan.helpers import (
    assert_close,
    assert_compiles_alike,
    leaf,
    loss_of,
    normal,
    python_loop,
    with_gradients,
)
from tests.scan.kinds import KINDS, SIZE, Spike, spiking
from tinygrad_seq.tree import flatten

BATCHES = [1, 7, SIZE]


def example(name, batch):
    step, state, parameters = KINDS[name](batch)
    xs = leaf(SIZE, batch, SIZE, seed=4)
    return step, xs, state, [xs, *parameters, *[s for s in flatten(state)[0] if s.requires_grad]]


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", KINDS)
def test_values_and_gradients(name, batch):
    step, xs, state, wrt = example(name, batch)
    found = with_gradients(lambda: ts.scan(step, xs, state, compile=True), wrt)
    assert_close(found, with_gradients(lambda: python_loop(step, xs, state), wrt))
    assert batch == 1 or all(np.any(each.numpy()) for each in found[1])


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", KINDS)
def test_gradcheck(name, batch):
    step, xs, state, _ = example(name, batch)
    assert ts.gradcheck(lambda xs, state: ts.scan(step, xs, state, compile=True), xs, state).passed


@pytest.mark.parametrize("name", KINDS)
def test_with_every_option_at_once(name):
    mask, resets = normal(SIZE, 7) > -0.5, normal(SIZE, 7, seed=1) > 0.5
    options = {"mask": mask, "resets": resets, "reverse": True, "checkpoint": True}
    assert_compiles_alike(*example(name, 7), **options)


@pytest.mark.parametrize("name", KINDS)
def test_second_derivatives(name):
    step, xs, state, wrt = example(name, 7)

    def curvature(compile):
        ts.seed(1)
        results = ts.scan(step, xs, state, lengths=[4, 0, 1, 2, 3, 4, 1], compile=compile)
        return ts.grad(loss_of(ts.grad(loss_of(results), wrt, create_graph=True)), wrt)

    assert_close(curvature(True), curvature(False), 1e-9)


def clipping(W, clip, tanh):
    return lambda x, h: (clip(tanh(x + h @ W)),) * 2


OWN_RULES = {
    "surrogate": lambda W: spiking(W, Spike()),
    "clipped": lambda W: clipping(W, lambda h: ts.clip_gradient(h, 0.3), ts.tanh),
}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", OWN_RULES)
def test_rules_that_are_not_the_derivative(name, batch):
    W, xs, state = leaf(SIZE, SIZE), leaf(5, batch, SIZE), leaf(batch, SIZE, seed=1)
    step = OWN_RULES[name](W)
    assert_compiles_alike(step, xs, state, [W, xs, state])
    with pytest.raises(ts.GradcheckError):
        ts.gradcheck(lambda xs: ts.scan(step, xs, state, compile=True), xs)


@pytest.mark.peer
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", OWN_RULES)
def test_those_rules_against_pytorch(name, batch, compile):
    import torch

    class TorchSpike(torch.autograd.Function):
        @staticmethod
        def forward(context, v):
            context.save_for_backward(v)
            return (v > 0).to(v.dtype)

        @staticmethod
        def backward(context, grad):
            return grad / (1 + 10 * context.saved_tensors[0].abs()) ** 2

    def clip(h):
        h.register_hook(lambda grad: grad.clamp(-0.3, 0.3))
        return h

    ours = leaf(SIZE, SIZE), leaf(5, batch, SIZE), leaf(batch, SIZE, seed=1)
    weights = normal(5, batch, SIZE, seed=3)
    ys, _ = ts.scan(OWN_RULES[name](ours[0]), *ours[1:], compile=compile)
    (ys * weights).sum().backward()

    theirs = W, xs, state = [torch.tensor(each.numpy(), requires_grad=True) for each in ours]
    step = spiking(W, TorchSpike.apply) if name == "surrogate" else clipping(W, clip, torch.tanh)
    loss = 0
    for x, weight in zip(xs, torch.tensor(weights)):
        y, state = step(x, state)
        loss = loss + (y * weight).sum()
    loss.backward()
    for a, b in zip(ours, theirs):
        np.testing.assert_allclose(a.grad.numpy(), b.grad.numpy(), 1e-10, 1e-12)
