import math

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.autograd.helpers import assert_values, leaf

N = 20_000
NOISE = 4 / math.sqrt(N)  # four standard deviations of a correlation; more of a frequency


def test_a_seed_repeats_the_draws_and_draws_differ():
    def draws(seed):
        ts.seed(seed)
        return [ts.random.uniform(4).tolist() for _ in range(2)]

    first = draws(1)
    assert first == draws(1) != draws(2)
    assert first[0] != first[1]


def test_the_state_can_be_restored():
    ts.random.normal(3)
    state = ts.random.get_state()
    expected = ts.random.normal(3).numpy()
    ts.random.set_state(state)
    assert_values(ts.random.normal(3), expected)


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (lambda: ts.random.uniform(N), lambda x: x),
        (lambda: ts.random.uniform(N, -1, 3), lambda x: (x + 1) / 4),
        (lambda: ts.random.normal(N), lambda x: math.erfc(-x / 2**0.5) / 2),
        (lambda: ts.random.normal(N, 1, 2), lambda x: math.erfc((1 - x) / 8**0.5) / 2),
    ],
)
def test_continuous_distributions(draw, distribution):
    sample = draw()
    assert sample.dtype == np.float32
    quantiles = [distribution(x) for x in sorted(sample.tolist())]
    assert np.abs(quantiles - np.arange(N) / N).max() < NOISE / 2  # Kolmogorov's test, p = 0.001


def test_neighbours_draws_and_seeds_are_uncorrelated():
    first, second = ts.random.uniform(N).numpy(), ts.random.uniform(N).numpy()
    ts.seed(1)
    samples = [first, np.roll(first, 1), second, np.roll(second, 1), ts.random.uniform(N).numpy()]
    assert np.abs(np.corrcoef(samples) - np.eye(5)).max() < NOISE


def test_discrete_distributions():
    p = np.array([0, 0.2, 0.8, 1])
    frequencies = ts.random.bernoulli(p, (N, 4)).mean(0).numpy()
    np.testing.assert_allclose(frequencies, p, atol=NOISE / 2)
    assert frequencies[[0, 3]].tolist() == [0, 1]
    logits = leaf(np.tile([-np.inf, 100, 100 + math.log(4)], (N, 1)), np.float32)
    counts = np.bincount(ts.random.categorical(logits).numpy())
    np.testing.assert_allclose(counts / N, p[:3], atol=NOISE / 2)
    assert counts[0] == 0


def test_each_element_of_a_parameter_gets_its_own_noise():
    mean, std = leaf(np.zeros(5)), leaf(2.0)
    sample = ts.random.normal(mean=mean, std=std)
    assert len(set(sample.tolist())) == len(set(ts.random.uniform(low=mean).tolist())) == 5
    assert_values(ts.grad(sample.sum(), std), sample.numpy().sum() / 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.random.normal(1, np.zeros(3)), "broadcast to"),
        (lambda: ts.random.uniform(0, 1, (3,)), "shape first"),
        (lambda: ts.random.uniform(-1), "shape first"),
        (lambda: ts.random.normal(2, dtype=int), "floating dtype"),
        (lambda: ts.random.bernoulli(1.5, 2), "from 0 to 1"),
    ],
)
def test_mistakes_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
