"""`value_and_grad`, `jvp`, `jacobian` and `hessian`, as a user calls them."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.scan.helpers import assert_close, leaf, normal
from tests.transforms.helpers import Softened, recurrence, slopes
from tinygrad_seq import nn
from tinygrad_seq.capture import capturing
from tinygrad_seq.transforms import derivatives

X = np.array([0.5, -1.0, 2.0])


@pytest.fixture(params=["as a graph", "pass by pass"], autouse=True)
def route(request, monkeypatch):
    monkeypatch.setenv("TINYGRAD_SEQ_COMPILE", str(int(request.param == "as a graph")))
    return request.param


def cubes(w):
    return lambda x: (w * x**3).sum()


def value_and_grad(fn, x):
    return ts.value_and_grad(fn)(x)[1]


def tangent(fn, x):
    return ts.jvp(fn, (x,), (np.ones(3),))[1]


# Each with its result for `cubes(w)`.
CALLS = {
    value_and_grad: lambda w, x: 3 * w * x**2,
    tangent: lambda w, x: (3 * w * x**2).sum(),
    ts.jacobian: lambda w, x: 3 * w * x**2,
    ts.hessian: lambda w, x: ts.eye(3) * (6 * w * x),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("x_needs", [False, True])
@pytest.mark.parametrize("w_needs", [False, True])
def test_results_have_a_graph_only_if_something_needs_one(call, x_needs, w_needs):
    for scale in 1, 2:  # traced, then reused
        x, w = (
            ts.tensor(scale * X, requires_grad=x_needs),
            ts.tensor(X + scale, requires_grad=w_needs),
        )
        found, expected = call(cubes(w), x), CALLS[call](w, x)
        assert_close(found, expected)
        assert (found.requires_grad, x.grad, w.grad) == (x_needs or w_needs, None, None)
        if wrt := [each for each in (x, w) if each.requires_grad]:
            assert_close(ts.grad((found**2).sum(), wrt), ts.grad((expected**2).sum(), wrt))
        with ts.no_grad():
            found = call(cubes(w), x)
        assert_close(found, expected)
        assert not found.requires_grad


@pytest.mark.parametrize("call", CALLS)
def test_an_argument_that_the_function_also_closes_over(call):
    x = ts.tensor(X, requires_grad=True)
    found, expected = call(cubes(x), x), CALLS[call](x, x)
    assert_close((found, ts.grad(found.sum(), x)), (expected, ts.grad(expected.sum(), x)))


@pytest.mark.parametrize("call", CALLS)
def test_what_is_kept_from_the_gradient_is_a_constant(call):
    def function(x):
        with ts.no_grad():
            w = x * 2
        return cubes(w + x.detach())(x)

    for _ in range(2):
        with ts.no_grad():
            assert_close(call(function, X), CALLS[call](ts.tensor(3 * X), ts.tensor(X)))


@pytest.mark.parametrize("call", CALLS)
def test_a_function_that_branches_on_values(call):
    def function(x):
        return cubes(1.0 if x.sum() > 0 else -2.0)(x)

    assert_close(call(function, X), CALLS[call](1, ts.tensor(X)))
    assert_close(call(function, -X), CALLS[call](-2, ts.tensor(-X)))


def test_value_and_grad_of_nested_values_and_further_arguments():
    def loss(p, target, scale):
        return scale * ((p["a"] * p["b"][0] - target) ** 2).sum()

    value, grads = ts.value_and_grad(loss)({"a": X, "b": [2, None]}, 1.0, scale=0.5)
    assert (float(value), grads["a"].tolist(), grads["b"][0].item()) == (9, [0, -6, 6], 9)


def test_a_gradient_that_nobody_differentiates_is_one_node():
    w = leaf(3)
    value, gradient = ts.value_and_grad(cubes(w))(X)
    assert [node.name for node in ts.graph(gradient).functions] == ["gradient"]
    (value + gradient.sum()).backward()
    np.testing.assert_allclose(w.grad.numpy(), X**3 + 3 * X**2)


def test_jvp_of_several_arguments_and_results():
    def function(a, b):
        return {"product": a * b[0], "sign": a > 0, "fixed": ts.ones(2)}

    out, moved = ts.jvp(function, (X, [2.0]), (np.ones(3), [10.0]))
    assert out["product"].tolist() == (2 * X).tolist()
    assert moved["product"].tolist() == (2 + 10 * X).tolist()
    assert (moved["sign"].shape, moved["fixed"].tolist()) == ((3,), [0, 0])


class Capped(Softened):
    def backward(self, grad, out, x):
        return np.tanh(grad)


@pytest.mark.parametrize("rule", [Capped(), lambda x: ts.clip_gradient(x, 0.5)])
def test_a_rule_that_is_not_linear_has_no_forward_mode(rule):
    with pytest.raises(TypeError, match="linear in the gradient"):
        ts.jvp(rule, (X,), (X,))
    x = ts.tensor(X, requires_grad=True)
    rows = ts.stack([ts.grad(y, x) for y in 2 * rule(x)])
    assert_close(ts.jacobian(lambda x: 2 * rule(x), X), rows)


def test_a_linear_rule_gives_forward_mode():
    assert_close(ts.jvp(Softened(), (X,), (X,)), ts.jvp(ts.tanh, (X,), (X,)))


@pytest.mark.parametrize("outputs", [1, 2, 7])
@pytest.mark.parametrize("at_once", [1, 1000])
def test_a_jacobian_in_either_direction(outputs, at_once, monkeypatch):
    monkeypatch.setattr(derivatives, "ELEMENTS_AT_ONCE", at_once + outputs)
    W = ts.tensor(normal(3, outputs))

    def function(x):
        return ts.sin(x @ W)

    assert_close(ts.jacobian(function, normal(2, 3)), slopes(function, normal(2, 3)), 1e-7)
    by_row = ts.stack([ts.jacobian(function, row) for row in normal(2, 3)])
    assert_close(ts.jacobian(function, normal(2, 3), batched=True), by_row)


def test_the_blocks_of_a_hessian():
    blocks = ts.hessian(lambda p: (p["a"] ** 2).sum() * p["b"] ** 3, {"a": X, "b": 2.0})
    assert_close(blocks["a"]["a"], ts.tensor(16 * np.eye(3)))
    assert blocks["a"]["b"].tolist() == blocks["b"]["a"].tolist() == (24 * X).tolist()
    assert blocks["b"]["b"].item() == 12 * (X**2).sum()


def test_a_new_weight_or_setting_is_seen(route):
    layer = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.5)).eval().astype(float)
    for _ in range(2):
        layer[0].W.assign(2 * layer[0].W.numpy())
        assert_close(ts.jacobian(layer, X), layer[0].W.T)
    assert set((ts.jacobian(layer.train(), X) / layer[0].W.T).flatten().tolist()) <= {0, 2}


def test_a_function_runs_only_at_the_first_call(route, monkeypatch):
    function = cubes(leaf(3))
    ts.hessian(function, X)
    runs, run = [], capturing.Capture.run
    monkeypatch.setattr(capturing.Capture, "run", lambda *given: runs.append(1) or run(*given))
    ts.hessian(function, 2 * X)
    assert not runs


def test_scans_that_go_pass_by_pass_are_reported(route, recwarn):
    run = recurrence("rnn", True)
    ts.jacobian(lambda U: run(U * U.max().item())[1], normal(3, 3))
    assert [each.filename for each in recwarn] == [__file__] * (route == "as a graph")


def test_enable_grad_undoes_no_grad():
    w = leaf(3)
    with ts.no_grad():
        with ts.enable_grad():
            assert (w * 2).requires_grad
        assert ts.enable_grad(lambda: w * 2)().requires_grad
        assert not (w * 2).requires_grad


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ts.value_and_grad(ts.tanh)(X), "one number"),
        (lambda: ts.jvp(ts.tanh, X, X), r"write \(x,\)"),
        (lambda: ts.jvp(ts.tanh, (X,), (X[:2],)), "same shapes"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
