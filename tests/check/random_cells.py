"""Random cells, right or with one subtly wrong rule, for testing the checker itself."""

import numpy as np

import tinygrad_seq as ts
from tinygrad_seq import nn

UNARY = [
    ts.tanh,
    ts.sigmoid,
    ts.relu,
    ts.softplus,
    ts.gelu,
    ts.sin,
    ts.softmax,
    ts.layer_norm,
    abs,
    lambda v: 1 - ts.sigmoid(v),
    lambda v: ts.clip(v, -1, 1),
    lambda v: ts.log1p(v * v),
    lambda v: v / ts.sqrt((v * v).sum(-1, keepdims=True) + 1e-6),
    lambda v: v - v.max(-1, keepdims=True),
    lambda v: v * ts.random.bernoulli(0.7, v.shape),
    lambda v: v + ts.floor(v),
]
BINARY = [ts.add, ts.subtract, ts.multiply, ts.maximum, ts.logaddexp]


class Skewed(ts.Function):
    """The identity, with a gradient that is `factor` times the true one."""

    def __init__(self, factor):
        self.factor = factor

    def forward(self, x):
        return x * 1

    def backward(self, grad, out, x):
        return grad * self.factor


class RandomCell(nn.Cell):
    def __init__(self, rng, factor, n_in=2, n_hidden=3):
        self.hidden_size = n_hidden
        size = rng.choice([0.3, 1, 1, 3, 10])
        self.W = nn.Parameter(size * rng.normal(size=(n_in, 2 * n_hidden)))
        self.U = nn.Parameter(size * rng.normal(size=(n_hidden, 2 * n_hidden)))
        self.b = nn.Parameter(rng.normal(size=2 * n_hidden) * rng.integers(2))
        self.unary = [UNARY[index] for index in rng.integers(len(UNARY), size=3)]
        self.binary = BINARY[rng.integers(len(BINARY))]
        self.skew = Skewed(factor)

    def forward(self, x, h):
        a, b = ts.split(x @ self.W + h @ self.U + self.b, 2, axis=-1)
        first, second, third = self.unary
        mixed = self.skew(third(self.binary(first(a), second(b))))
        h = 0.5 * h + ts.sin(mixed)
        return h, h


def random_case(seed, factor=1.0):
    """A cell, its input and options. Some inputs are all zeros, and some saturate the gates."""
    rng = np.random.default_rng(seed)
    cell, steps = RandomCell(rng, factor), rng.choice([2, 4, 12])
    xs = rng.normal(size=(steps, 2, 2)) * rng.choice([0, 1e-4, 1, 1, 1, 20])
    options = {"reverse": bool(rng.integers(2)), "compile": False}
    if rng.integers(2):
        options["lengths"] = [steps, 1]
        xs[1:, 1] = np.nan
    return cell, xs, options
