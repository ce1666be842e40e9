import inspect
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.autograd.helpers import assert_values, leaf


def test_grad_accumulates_until_it_is_cleared():
    x = leaf([1, 2], np.float32)
    assert x.grad is None
    for _ in range(2):
        (x * ts.tensor([3.0, 4])).sum().backward()
    assert x.grad.dtype == np.float32 and not x.grad.requires_grad
    assert_values(x.grad, [6, 8])
    x.grad = None
    (x * x).backward([1, 10])
    assert_values(x.grad, [2, 40])


def test_only_leaves_and_retained_tensors_get_a_grad():
    x = leaf(3.0)
    kept, other = (x * 2).retain_grad(), x * 5
    (kept * kept + other + kept).backward()
    assert (kept.grad.item(), x.grad.item(), other.grad) == (13, 31, None)


def test_backward_says_what_is_wrong():
    x = leaf([1, 2])
    with pytest.raises(ValueError, match=r"starts from a scalar.*\(2,\)"):
        x.backward()
    with pytest.raises(ValueError, match=r"shape \(2,\), but got \(1,\)"):
        x.backward([1])
    with pytest.raises(ValueError, match=r"\.grad expected shape"):
        x.grad = [1]
    with pytest.raises(RuntimeError, match="requires_grad=True"):
        ts.tensor(1.0).backward()


def test_a_released_graph_names_both_remedies_and_changes_no_grad():
    x = leaf(1.0)
    h = x * 2
    h.backward()
    with pytest.raises(RuntimeError, match=r"h = x \* 2.*retain_graph.*ts\.detach\(state\)"):
        (h + x).backward()
    assert x.grad.item() == 2
    state = ts.detach({"h": (h, None), "count": 3})
    (state["h"][0] * x).backward()
    assert (x.grad.item(), state["count"]) == (4, 3)


def test_grad_takes_nested_intermediate_and_unused_tensors():
    x, unused = leaf(3.0), leaf([1, 1], np.float32)
    h = x * x
    y = h * x
    grads = ts.grad(y, {"x": x, "rest": [h, unused, y, x]})
    assert ts.tree_map(ts.Tensor.tolist, grads) == {"x": 27, "rest": [3, [0, 0], 1, 27]}
    assert grads["rest"][1].dtype == np.float32
    assert ts.grad((y, h, h), x, (1, 10, 100)).item() == 27 + 660
    assert x.grad is None
    y.backward()
    assert x.grad.item() == 27


def test_grad_refuses_a_tensor_that_was_never_tracked():
    x = ts.tensor(1.0)
    with pytest.raises(ValueError, match="requires_grad=True"):
        ts.grad(x * leaf(2.0), x)


def test_any_order_of_derivative():
    x = leaf(0.5)
    y = x * ts.exp(x)
    for order in range(1, 7):
        y = ts.grad(y, x, create_graph=True)
        assert y.item() == pytest.approx((0.5 + order) * math.exp(0.5))


def test_backward_can_record_an_accumulated_gradient():
    x = leaf(2.0)
    for power in (2, 3):
        (x**power).backward(create_graph=True)
    assert (x.grad.item(), ts.grad(x.grad, x).item()) == (16, 14)


def test_a_gradient_is_differentiable_in_what_arrives():
    x, arriving = leaf([1, 2]), leaf([0, 0])
    grad = ts.grad(x * x, x, arriving, create_graph=True)
    assert_values(ts.grad(grad.sum(), arriving), [2, 4])


def test_higher_orders_through_scan(compile):
    w = leaf(1.5)
    _, y = ts.scan(lambda _, h: (h, h * w), None, ts.ones((1, 1), float), steps=4, compile=compile)
    for expected in (4 * 1.5**3, 12 * 1.5**2, 24 * 1.5):
        y = ts.grad(y.sum(), w, create_graph=True)
        assert y.item() == pytest.approx(expected)


def test_jacobian():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 3)), rng.normal(size=(3, 4))
    rows = (1 - np.tanh(x @ w) ** 2)[:, :, None] * w.T
    assert_values(ts.jacobian(lambda x: ts.tanh(x @ w), x, batched=True), rows)
    whole = np.einsum("boi,bc->boci", rows, np.eye(2))
    assert_values(ts.jacobian(lambda x: ts.tanh(x @ w), x), whole)
    with pytest.raises(ValueError, match="batch axis"):
        ts.jacobian(ts.sum, x, batched=True)


def test_jacobian_of_a_nested_state():
    h, c = np.array([[1.0, 2]]), leaf([[3.0]])
    blocks = ts.jacobian(lambda s: (s[0] * s[1], 5 * s[1]), (h, c), batched=True)
    expected = ([[[3, 0], [0, 3]]], [[[1], [2]]]), ([[[0, 0]]], [[[5]]])
    assert ts.tree_map(ts.Tensor.tolist, blocks) == expected


def test_jacobians_nest_and_work_under_no_grad():
    with ts.no_grad():
        hessian = ts.jacobian(lambda x: ts.jacobian(lambda x: x[0] ** 2 * x[1], x), [3, 5])
    assert hessian.dtype == np.float64
    assert_values(hessian, [[10, 6], [6, 0]])


def test_jacobian_varies_only_the_argument():
    x = leaf([2, 3])
    assert_values(ts.jacobian(lambda z: z * x, x), [[2, 0], [0, 3]])
    assert_values(ts.jacobian(lambda z: 1.0, x), [0, 0])
    trainable = ts.jacobian(lambda z: z * x, [1.0, 1], create_graph=True)
    assert_values(ts.grad(trainable.sum(), x), [1, 1])


def test_no_grad_nests_decorates_and_survives_errors():
    x, block = leaf(1.0), ts.no_grad()
    for decorator in (ts.no_grad, block):
        assert not decorator(ts.exp)(x).requires_grad
    with pytest.raises(KeyError), block:
        with block:
            pass
        assert not (x * 2).requires_grad
        raise KeyError
    assert (x * 2).requires_grad


def test_no_grad_covers_a_generator_but_not_its_caller():
    @ts.no_grad()
    def doubles(x):
        try:
            while True:
                x = yield x * 2
        except KeyError:
            return ts.is_grad_enabled()

    items = doubles(leaf(1.0))
    assert not next(items).requires_grad and ts.is_grad_enabled()
    assert items.send(leaf(4.0)).item() == 8
    with pytest.raises(StopIteration, match="False"):
        items.throw(KeyError())


def test_no_grad_is_local_to_its_thread():
    x = leaf(1.0)
    with ThreadPoolExecutor(1) as pool, ts.no_grad():
        assert pool.submit(ts.exp, x).result().requires_grad
        assert not ts.exp(x).requires_grad


@pytest.mark.parametrize(
    "nothing",
    [
        lambda x: x[:],
        lambda x: x[...],
        lambda x: x.T,
        lambda x: +x,
        lambda x: x.reshape(-1),
        lambda x: x.astype(x.dtype),
        lambda x: x.squeeze(),
        lambda x: x.clip(),
        lambda x: x.roll(0),
        lambda x: x.broadcast_to(2),
        lambda x: ts.pad(x, 0, "edge"),
        lambda x: ts.einsum("i", x),
        lambda x: np.moveaxis(x, 0, 0),
    ],
)
def test_an_operation_that_does_nothing_still_obeys_no_grad(nothing, compile):
    def step(x, state):
        with ts.no_grad():
            target = nothing(x)
        return nothing(x) * target, state

    xs = leaf([[2, 3]])
    assert_values(ts.grad(ts.scan(step, xs, None, compile=compile)[0].sum(), xs), [[2, 3]])


def test_graph_lists_nodes_in_order_with_the_users_lines():
    x = leaf(1.0).named("x")
    line = inspect.currentframe().f_lineno
    h = ts.tanh(x).named("h")
    y = np.exp(2 * h) + h
    graph = ts.graph(y)
    assert [node.name for node in graph.functions] == ["tanh", "multiply", "exp", "add"]
    assert [node.line.number - line for node in graph.functions] == [1, 2, 2, 2]
    assert [each.name for each in graph.variables] == ["x", "h", None, None, None, None]
    y.backward()
    assert graph.variables[1].value == np.tanh(1)


@pytest.mark.parametrize(
    "fn", [lambda a, b: a + b, lambda a, b: a * b, lambda a, b: ts.where(a > 0, -a, b) ** 2]
)
def test_the_gradient_of_a_large_sum_equals_that_of_explicit_ones(fn):
    random = np.random.default_rng(0)
    inputs = [
        ts.tensor(random.normal(size=shape), requires_grad=True) for shape in [(40, 1), (30,)]
    ]
    out = fn(*inputs)
    for short, full in zip(ts.grad(out.sum(), inputs), ts.grad(out, inputs, np.ones(out.shape))):
        np.testing.assert_allclose(short.numpy(), full.numpy(), rtol=1e-12)
