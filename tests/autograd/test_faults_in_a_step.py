"""The faults of test_faults.py again, inside a scan, where the compiler must avoid them too."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tinygrad_seq import nn, optim


def leaf(value, dtype=None):
    return ts.tensor(value, dtype, requires_grad=True)


@pytest.fixture
def in_a_step(compile):
    """Applies a function to its arguments as the one step of a scan."""

    def run(fn, *inputs):
        xs = tuple(each[None] for each in inputs)
        return ts.scan(lambda x, _: (fn(*x), None), xs, None, compile=compile)[0][0]

    return run


def test_a_reused_node_and_a_second_backward(in_a_step):
    def twice_doubled(a):
        b = a + a
        return b + b

    a = leaf(1.0)
    c = in_a_step(twice_doubled, a)
    c.backward(retain_graph=True)
    assert a.grad.item() == 4
    c.backward()
    assert a.grad.item() == 8


def test_a_million_chained_steps():
    a = leaf(0.0)
    _, last = ts.scan(lambda _, h: (None, h + 1), None, a, steps=10**6, compile=True)
    last.backward()
    assert (last.item(), a.grad.item()) == (10**6, 1)


def test_two_leaves_do_not_share_a_gradient(in_a_step):
    a, b = leaf([1.0, 2.0]), leaf([3.0, 4.0])
    in_a_step(lambda a, b: a + b, a, b).sum().backward()
    optim.clip_grad_value([a], 0.5)
    assert (a.grad.tolist(), b.grad.tolist()) == ([0.5, 0.5], [1, 1])


@pytest.mark.parametrize(
    ("fn", "value", "gradient"),
    [
        pytest.param(lambda x: x[[0, 0, 1]], [1, 2, 3], [2, 1, 0], id="repeated indices"),
        pytest.param(ts.max, [0.6, 0.6, 0.3], [0.5, 0.5, 0], id="ties"),
        pytest.param(lambda x: np.float64(2) * x, [1], [2], id="NumPy on the left"),
        pytest.param(ts.sigmoid, [-200], [0], id="saturated sigmoid"),
        pytest.param(lambda x: ts.cross_entropy(x, 1), [1e4, -1e4], [1, -1], id="large logits"),
        pytest.param(
            lambda x: ts.binary_cross_entropy_with_logits(x, [0, 1], reduction="sum"),
            [1e4, -1e4],
            [1, -1],
            id="large binary logits",
        ),
        pytest.param(lambda x: ts.softmax(x)[0], [1, 1, -np.inf], [0.25, -0.25, 0], id="mask"),
    ],
)
def test_gradients_are_right_and_stay_float32(fn, value, gradient, in_a_step):
    x = leaf(value, np.float32)
    y = in_a_step(fn, x)
    y.sum().backward()
    assert np.isfinite(y.numpy()).all()
    assert y.dtype == x.grad.dtype == np.float32
    assert x.grad.tolist() == gradient


def test_a_broadcast_is_summed_back(in_a_step):
    a, b = leaf([[1], [2]]), leaf([[3, 4, 5]])
    in_a_step(lambda a, b: a * b, a, b).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([[12], [12]], [[3, 3, 3]])


def test_statistics_of_large_close_values(in_a_step):
    x = np.float32([[10_000, 10_001, 10_002, 10_003]])
    assert in_a_step(lambda x: x.var(-1), x).tolist() == [1.25]
    expected = np.array([[-1.5, -0.5, 0.5, 1.5]]) / np.sqrt(1.25 + 1e-5)
    np.testing.assert_allclose(in_a_step(ts.layer_norm, x).numpy(), expected, rtol=1e-6)


def test_a_loss_does_not_broadcast(in_a_step):
    with pytest.raises(ValueError, match="compare the wrong pairs"):
        in_a_step(ts.mse_loss, np.ones((3, 1)), np.ones(3))


def test_a_batch_as_large_as_the_state_and_the_length(compile):
    xs, per_row, per_unit = np.arange(27.0).reshape(3, 3, 3), leaf([1, 2, 3]), leaf([4, 5, 6])

    def step(x, h):
        return None, h + x * per_row[:, None] * per_unit

    ts.scan(step, xs, np.zeros((3, 3)), compile=compile)[1].sum().backward()
    assert per_row.grad.tolist() == (xs.sum(0) @ [4, 5, 6]).tolist()
    assert per_unit.grad.tolist() == ([1, 2, 3] @ xs.sum(0)).tolist()


def test_the_checker_sees_a_small_error(in_a_step):
    class Flipped(ts.Function):
        def forward(self, x):
            return 1e-6 * x

        def backward(self, grad, out, x):
            return -1e-6 * grad

    with pytest.raises(ts.GradcheckError):
        ts.gradcheck(lambda x: in_a_step(Flipped(), x), np.ones(3))


def test_the_checker_does_not_cry_wolf(in_a_step):
    dropout = nn.Dropout(0.2)

    def fn(x):
        return ts.relu(x) + dropout(x) + ts.sigmoid(50 + x)

    assert ts.gradcheck(lambda x: in_a_step(fn, x), np.float32([0, 1, -1])).kinks
