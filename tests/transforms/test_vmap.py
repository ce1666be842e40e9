"""`vmap` gives the stack of a function's results on each slice."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_seq as ts
from tests.compiler.writer import Energy, Squashed
from tests.ops.table import TABLE
from tests.scan.helpers import assert_close, leaf, loss_of, normal
from tests.transforms.helpers import seeded
from tinygrad_seq import nn
from tinygrad_seq.tree import flatten


def looped(function, *arguments):
    return ts.tree_map(
        lambda *parts: ts.stack(parts), *[function(*each) for each in zip(*arguments)]
    )


@pytest.mark.parametrize("row", TABLE, ids=str)
@settings(max_examples=4)
@given(data=st.data())
def test_every_operation_under_vmap_and_in_forward_mode(row, data):
    case = data.draw(row.cases)
    function, options = row.function, case.options
    stacks = [ts.tensor(x, requires_grad=x.dtype.kind == "f") for x in case.operands(steps=3)]
    shared = data.draw(st.sampled_from([None, *range(len(stacks))])) if stacks[1:] else None
    floats = [each for each in stacks if each.requires_grad]

    def one(*operands):
        return function(*operands, **options)

    given = [each[0] if n == shared else each for n, each in enumerate(stacks)]
    axes = tuple(None if n == shared else 0 for n in range(len(stacks)))
    found = seeded(ts.vmap(one, axes), *given)
    expected = seeded(looped, one, *[[v] * 3 if a is None else v for v, a in zip(given, axes)])
    assert_close(found, expected)
    if not (row.differentiable and floats):
        return
    gradients = ts.grad(loss_of(expected[0]), floats)
    assert_close(ts.grad(loss_of(found[0]), floats), gradients)

    if row.name == "clip_gradient":  # whose rule is not linear
        return

    def of_floats(*moved):
        rest = iter(moved)
        operands = [next(rest) if each.requires_grad else each for each in stacks]
        return ts.vmap(one, axes)(*[v[0] if a is None else v for v, a in zip(operands, axes)])

    tangents = [normal(*each.shape, seed=4) for each in floats]
    moved = seeded(ts.jvp, of_floats, floats, tangents)[0][1]
    assert_close(
        loss_of(moved).detach(), sum((g * t).sum() for g, t in zip(gradients, tangents)), 1e-9
    )


def test_axes_in_and_out():
    def function(pair, scale, shift=0.0):
        return {"sum": scale * pair[0] + pair[1]["b"] + shift, "same": ts.ones(2)}

    a, b = normal(2, 3), normal(3, 2, seed=1)
    mapped = ts.vmap(function, ((1, {"b": 0}), None), {"sum": -1, "same": 0})
    for scale in 2.0, 3.0:
        found = mapped((a, {"b": b}), scale, shift=1.0)
        np.testing.assert_allclose(found["sum"], scale * a + b.T + 1)
        assert found["same"].shape == (3, 2)


def test_vmap_of_vmap():
    xs, ys = normal(3, 4), normal(2, 4)
    distances = ts.vmap(ts.vmap(lambda x, y: ((x - y) ** 2).sum(), (None, 0)), (0, None))(xs, ys)
    np.testing.assert_allclose(distances, ((xs[:, None] - ys) ** 2).sum(-1))


def test_each_slice_has_the_draws_that_the_loop_would_give_it():
    def function(x):
        return x + ts.random.normal(2), ts.random.uniform(())

    for _ in range(2):
        xs = ts.zeros((5, 2))
        assert_close(seeded(ts.vmap(function), xs), seeded(looped, function, xs))


def test_arrays_leave_float32_weights_float32():
    layer, xs = nn.GRU(3, 4), normal(5, 6, 2, 3)
    found = ts.vmap(layer)(xs)
    assert_close(found, looped(layer, xs), 1e-5)
    assert flatten(found)[0][0].dtype == np.float32


def test_a_module_that_all_slices_share():
    layer = nn.Linear(3, 2)
    mapped = ts.vmap(lambda layer, x: layer(x), (None, 0))
    for each in layer, nn.Linear(3, 2), layer:
        assert_close(mapped(each, normal(4, 3)), each(ts.tensor(normal(4, 3), np.float32)), 1e-6)


@pytest.mark.parametrize("size", [0, 1])
def test_few_slices(size):
    assert ts.vmap(lambda x: x.sum(0))(np.ones((size, 3, 2))).shape == (size, 2)


def test_an_impure_function_runs_once_for_each_slice_with_a_warning():
    seen = []
    with pytest.warns(ts.NotCompiledWarning, match="vmap.*changes a list") as caught:
        found = ts.vmap(lambda x: seen.append(x) or x * len(seen))(np.ones(3))
    assert found.tolist() == [1, 2, 3]
    assert [each.filename for each in caught] == [__file__]


def test_a_bad_index_in_any_slice_raises():
    table = leaf(3)
    with pytest.raises(IndexError, match="index 3"):
        ts.vmap(lambda i: [table[i], i][1])(np.arange(4))


def test_batches_whose_lengths_differ_between_slices():
    def function(xs, lengths):
        return ts.scan(lambda x, h: (h + x,) * 2, xs, ts.zeros(2), lengths=lengths)

    xs, lengths = ts.ones((2, 3, 2)), ts.tensor([[3, 1], [0, 2]])
    assert_close(ts.vmap(function)(xs, lengths), looped(function, xs, lengths))


@pytest.mark.parametrize(
    ("arguments", "in_axes", "message"),
    [
        ((np.ones(2), np.ones(3)), 0, "one size"),
        ((np.ones(2), np.ones(2)), None, "one size"),
        ((np.ones(2), 1.0), 0, "cannot slice"),
        ((np.ones(2), np.ones(2)), (0,), "nested like"),
    ],
)
def test_mistakes(arguments, in_axes, message):
    with pytest.raises(ValueError, match=message):
        ts.vmap(ts.add, in_axes)(*arguments)


@pytest.mark.parametrize("rule", [lambda x: ts.clip_gradient(x, 0.5), lambda x: Squashed()(x)])
@pytest.mark.parametrize("place", ["outside", "state", "weight", "shared scan"])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_rule_that_is_not_linear_gets_each_slices_gradient_of_a_shared_value(rule, place, rows):
    w, h0 = leaf(9), leaf(rows, 9)
    slices = 3 * normal(4, 5, rows, 9)

    def step(x, h):
        weight = rule(w) if place == "weight" else w
        return x * weight * (rule(h) if place in ("state", "shared scan") else h), 0.9 * h

    def function(xs):
        if place == "shared scan":
            return xs * ts.scan(step, np.ones(xs.shape), h0)[0]
        return ts.scan(step, xs, rule(h0) if place == "outside" else h0)[0]

    looped = ts.stack([function(ts.tensor(each)) for each in slices])
    scanned = ts.scan(lambda xs, _: (function(xs), None), slices, None)[0]
    expected = ts.grad(looped.sum(), (w, h0))
    for found in ts.vmap(function)(slices), scanned:
        assert_close(ts.grad(found.sum(), (w, h0)), expected, 1e-9)


class Twice(ts.Function):
    def forward(self, x):
        return Squashed()(2 * x)

    def backward(self, grad, out, x):
        return 2 * grad


@pytest.mark.parametrize("function", [Energy, Twice])
def test_a_function_of_a_scans_weights_follows_them_when_they_vary_outside(function):
    def total(w):
        return ts.scan(lambda _, h: (None, h + function()(w + 1).sum()), None, 0.0, steps=3)[1]

    ws = leaf(4, 5)
    looped = ts.stack([total(w) for w in ws])
    for found in ts.vmap(total)(ws), ts.scan(lambda w, _: (total(w), None), ws, None)[0]:
        assert_close(*[(y, ts.grad(y.sum(), ws)) for y in (found, looped)])
    for w, expected in zip(ws.numpy(), looped):
        assert_close(ts.jvp(total, (w,), (w,))[0], expected)
