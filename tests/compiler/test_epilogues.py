"""What follows a scan row by row moves into its step, and gives the same numbers there."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.compiler.test_compile import assert_agrees, random, recurrence
from tinygrad_seq import nn
from tinygrad_seq.compiler.runtime import function as compiled
from tinygrad_seq.ir.scan import Scan

HIDDEN = 11


@pytest.fixture
def row_outputs(monkeypatch):
    """How many numbers each compiled scan gives for a row at a step."""
    sizes, rewrite = [], compiled.with_epilogues

    def noting(graph):
        graph = rewrite(graph)
        scans = [node.operation for node in graph.nodes if isinstance(node.operation, Scan)]
        sizes[:] = [sum(y.size for y in each.body.step.ys) for each in scans]
        return graph

    monkeypatch.setattr(compiled, "with_epilogues", noting)
    return sizes


def classes(ys):
    return np.arange(ys.size // HIDDEN).reshape(ys.shape[:2]) * 5 % 7 % 3


MOVED = {
    "squares": lambda ys, other, V: (ys**2).sum(),
    "a mean": lambda ys, other, V: ts.mse_loss(ys, other),
    "a regression": lambda ys, other, V: ts.mse_loss(ys @ V[:, :1] + V[0, 0], other[..., :1]),
    "classes": lambda ys, other, V: ts.cross_entropy(ys @ V, classes(ys)),
    "masked": lambda ys, other, V: ts.cross_entropy(ys @ V, classes(ys), mask=classes(ys) > 0),
    "flattened": lambda ys, other, V: ts.tanh(ys.reshape(-1, HIDDEN) @ V).sum(0),
    "kept axes": lambda ys, other, V: (ys * other).sum(keepdims=True),
    "narrow outputs": lambda ys, other, V: (ys @ V, ys.argmax(-1)),
    "two losses": lambda ys, other, V: (abs(ys).mean(), ts.log(ys**2 + 1).max(-1).sum(0)),
    "a slice": lambda ys, other, V: ys[..., 1:3],
    "gradient flow": lambda ys, other, V: (ts.clip_gradient(ys, 0.3) * ys.detach()).sum(),
    "a later weight": lambda ys, other, V: (ys * ts.exp(V[:, 0])).sum(),
}
LEFT = {
    "returned too": lambda ys, other, V: ((ys**2).sum(), ys),
    "as wide": lambda ys, other, V: ts.tanh(ys) * other,
    "across time": lambda ys, other, V: ((ys[1:] - ys[:-1]) ** 2).sum(),
    "the last step too": lambda ys, other, V: (ys**2).sum() + ys[-1].sum(),
    "after their own mean": lambda ys, other, V: ((ys - ys.mean()) ** 2).sum(),
    "turned": lambda ys, other, V: (ys.transpose(2, 0, 1) * V[:, :1, None]).sum(0),
}


def after_scan(tail, **options):
    def function(xs, W, other, V):
        ys, final = recurrence(xs, W, **options)
        return tail(ys, other, V), final

    return function


def arguments(time, batch):
    shapes = (time, batch, HIDDEN), (HIDDEN, HIDDEN), (time, batch, HIDDEN), (HIDDEN, 3)
    return [random(*shape, seed=n) for n, shape in enumerate(shapes)]


@pytest.mark.parametrize("time, batch", [(5, 5), (7, 1)])
@pytest.mark.parametrize("name", [*MOVED, *LEFT])
def test_tails(name, time, batch, row_outputs):
    assert_agrees(after_scan((MOVED | LEFT)[name]), *arguments(time, batch))
    assert (row_outputs[0] < HIDDEN) == (name in MOVED)


@pytest.mark.parametrize("time, batch", [(5, 5), (6, 4), (7, 1)])
@pytest.mark.parametrize("name", [*MOVED, "returned too", "as wide", "after their own mean"])
def test_tails_with_the_batch_axis_first(name, time, batch, row_outputs):
    def tail(ys, other, V):
        return (MOVED | LEFT)[name](ys.swapaxes(0, 1), other.swapaxes(0, 1), V)

    assert_agrees(after_scan(tail), *arguments(time, batch))
    assert (row_outputs[0] < HIDDEN) == (name in MOVED)


@pytest.mark.parametrize("first", [0, 1])
def test_outputs_that_are_read_both_ways_round(first):
    def function(xs, W, other, V):
        def step(x, h):
            h = ts.tanh(x + h @ W)
            return (h, h * x, h[:, :2]), h

        ys, _ = ts.scan(step, xs, xs[0])
        terms = [(y.swapaxes(0, n ^ first) ** 2).sum(-1) for n, y in enumerate(ys[:2])]
        return *terms, ys[2].swapaxes(0, 1), (ys[0].swapaxes(0, 1) * ys[1]).sum(-1)

    assert_agrees(function, *arguments(4, 4))
    assert_agrees(lambda *given: function(*given)[:3], *arguments(4, 4))


@pytest.mark.parametrize("read", [{0}, {1}, {2}])
def test_a_loss_on_some_results(read):
    assert_agrees(after_scan(MOVED["two losses"]), *arguments(5, 3), read=read)


@pytest.mark.parametrize(
    "options, is_moved",
    [
        ({"reverse": True}, True),
        ({"checkpoint": True}, True),
        ({"resets": np.eye(9, 4, dtype=bool)}, True),
        ({"lengths": np.array([9, 0, 3, 1])}, False),  # the loss of a padded step is not 0
    ],
)
def test_options(options, is_moved, row_outputs):
    assert_agrees(after_scan(MOVED["classes"], **options), *arguments(9, 4))
    assert (row_outputs[0] < HIDDEN) == is_moved


def test_a_step_that_mixes_rows(row_outputs):
    def function(xs, W, other, V):
        def step(x, h):
            h = ts.tanh(x + (h - h.mean(0)) @ W)
            return h, h

        return ts.mse_loss(ts.scan(step, xs, xs[0])[0], other)

    assert_agrees(function, *arguments(6, 4))
    assert row_outputs == [1]


def test_only_the_last_of_several_scans_takes_it(row_outputs):
    def function(xs, W, other, V):
        first, second = recurrence(xs, W)[0], recurrence(other, W, reverse=True)[0]
        return ts.mse_loss(recurrence(first, W)[0], second)

    assert_agrees(function, *arguments(6, 4))
    assert row_outputs == [HIDDEN, HIDDEN, 1]


def test_other_outputs_keep_their_places(row_outputs):
    def function(xs, W, other, V):
        def step(x, h):
            h = ts.tanh(x + h @ W)
            return (h[:, :2], h * x, h.sum(-1)), h

        (first, wide, last), final = ts.scan(step, xs, xs[0])
        return last, (wide**2).sum(), first[::-1], final

    assert_agrees(function, *arguments(6, 4))
    assert row_outputs == [4]


def test_a_long_float32_loss_stays_accurate():
    layer = nn.Recurrent(ts.cells.MinGRUCell(1, 8))
    xs = ts.ones((100_000, 2, 1))
    expected = (layer(xs)[0].numpy().astype(float) ** 2).sum()
    assert ts.compile(lambda: (layer(xs)[0] ** 2).sum())().item() == pytest.approx(expected, 1e-6)
