"""Work that several threads share gives what one thread would."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.autograd.helpers import leaf

CALLS = 200


@pytest.fixture
def in_parallel():
    def run(function, arguments=range(CALLS)):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(function, arguments))

    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield run
    sys.setswitchinterval(before)


def test_backward_loses_no_gradient(in_parallel):
    w = leaf(np.zeros(50_000))
    in_parallel(lambda _: w.sum().backward())
    assert (w.grad == CALLS).all()


def test_micro_batches_through_one_layer(in_parallel):
    layer = ts.nn.LSTM(128, 256)
    batches = np.random.default_rng(0).normal(size=(48, 2, 1, 128))

    def backward(xs):
        layer(xs)[0].sum().backward()

    results = []
    for run in (lambda function, arguments: list(map(function, arguments)), in_parallel):
        layer.zero_grad()
        run(backward, batches)
        results.append([p.grad.numpy() for p in layer.parameters()])
    for serial, parallel in zip(*results):
        np.testing.assert_allclose(parallel, serial, atol=1e-5 * abs(serial).max())


def subtract(p):
    with ts.no_grad():
        p -= 1


def subtract_from_data(p):
    p.data -= 1


@pytest.mark.parametrize("update", [subtract, subtract_from_data])
def test_no_update_is_lost(in_parallel, update):
    p = ts.nn.Parameter(np.zeros(50_000))
    in_parallel(lambda _: update(p))
    assert (p == -CALLS).all()


def test_each_draw_is_made_once(in_parallel):
    def draw(_):
        return ts.random.uniform((), dtype=np.float64).item()

    parallel = in_parallel(draw)
    ts.seed(0)
    assert sorted(parallel) == sorted(map(draw, range(CALLS)))
