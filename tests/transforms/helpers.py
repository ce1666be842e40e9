"""Recurrences to transform, and references that use no transformation."""

import numpy as np

import tinygrad_seq as ts
from tests.scan.helpers import normal

XS = normal(4, 4, 3)
LENGTHS = [4, 0, 1, 3]
OPTIONS = {
    "dense": {},
    "lengths": {"lengths": LENGTHS},
    "everything": {
        "lengths": LENGTHS,
        "reverse": True,
        "checkpoint": True,
        "resets": normal(4, 4) > 0.8,
    },
}


class Softened(ts.Function):
    def forward(self, x):
        return ts.tanh(x)

    def backward(self, grad, out, x):
        return grad * (1 - out * out)


def _inner_scan(x, h, U, compile):
    return ts.scan(
        lambda t, h: (None, h + 0.3 * ts.tanh(x * t + h @ U)), np.arange(3.0), h, compile=compile
    )[1]


def _inner_gradient(x, h, U, compile):
    return h - 0.2 * ts.value_and_grad(lambda h: (ts.tanh(h @ U - x) ** 2).sum())(h)[1]


# Each takes the input, the state, a (3, 3) matrix, and the `compile` of any scan inside.
UPDATES = {
    "rnn": lambda x, h, U, _: ts.tanh(x + h @ U),
    "gated": lambda x, h, U, _: (
        ts.softmax(ts.concatenate([x, h], 1) @ ts.concatenate([U, U.T])) * h + x
    ),
    "lookup": lambda x, h, U, _: ts.sin(U[(x > 0).sum(1) % 3] * h + x.max(axis=1, keepdims=True)),
    "own_rule": lambda x, h, U, _: Softened()(x + h @ U),
    "noisy": lambda x, h, U, _: ts.tanh(x + h @ U) * ts.random.uniform(h.shape, dtype=float),
    "mixing": lambda x, h, U, _: ts.tanh(x + h @ U - h.mean(0)),
    "inner_scan": _inner_scan,
    "inner_gradient": _inner_gradient,
}


def recurrence(name, compile, **options):
    """A function of a (3, 3) matrix, and of (4, 4, 3) inputs."""
    update = UPDATES[name]

    def run(U, xs=XS):
        def step(x, h):
            h = update(x, h, U, compile)
            return h, h

        return ts.scan(step, xs, ts.ones((4, 3), float) * U[0], compile=compile, **options)

    return run


def seeded(function, *arguments):
    """The result, and the draw that follows it."""
    ts.seed(3)
    return function(*arguments), ts.random.uniform(())


def slope(function, x, direction, by=1e-6):
    """A central difference, of nested results."""
    up, down = (seeded(function, ts.tensor(x + sign * by * direction))[0] for sign in (1, -1))
    return ts.tree_map(lambda a, b: (a - b).detach() / (2 * by), up, down)


def slopes(function, x):
    """Central differences of one result, of shape out.shape + x.shape."""
    columns = [slope(function, x, each.reshape(x.shape)) for each in np.eye(x.size)]
    return ts.stack(columns, -1).reshape(columns[0].shape + x.shape)


def scans_behind(y):
    return [node.name for node in ts.graph(y).functions].count("scan")
