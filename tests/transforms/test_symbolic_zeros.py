"""Where the plain loop has no gradient, an infinite derivative makes no NaN."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.scan.helpers import assert_close, leaf, normal, python_loop
from tinygrad_seq import nn

pytestmark = pytest.mark.filterwarnings("ignore:divide by zero encountered in log")


class Normalised(ts.Function):
    def forward(self, x):
        return x

    def backward(self, grad, out, x):
        return grad / abs(grad)


def positive(*shape, zeros_at):
    values = 1 + abs(normal(*shape))
    values[zeros_at] = 0
    return ts.tensor(values, requires_grad=True)


SINGULAR = {  # at x = 0
    "sqrt": lambda x, U: ts.sqrt(x * U[0] ** 2),
    "after_a_product": lambda x, U: ts.sqrt(x @ U**2),
    "before_a_product": lambda x, U: ts.log(x) @ U**2,
    "looked_up": lambda x, U: ts.sqrt(x * U[x.argmax(-1)] ** 2),
    "own_rule": lambda x, U: Normalised()(x * U[0]),
}


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"checkpoint": True}])
@pytest.mark.parametrize("name", SINGULAR)
def test_a_final_state_that_the_loss_does_not_read(name, options, compile):
    reverse = "reverse" in options
    xs, U, state = positive(9, 3, 4, zeros_at=0 if reverse else -1), leaf(4, 4), leaf(3, 4)

    def step(x, h):
        return h * x + h, h / 2 + SINGULAR[name](x, U)

    found = ts.scan(step, xs, state, compile=compile, **options)[0]
    expected = python_loop(step, xs, state, reverse)[0]
    assert_close(*[ts.grad(ys.sum(), [xs, U, state]) for ys in (found, expected)])


def test_the_right_value(compile):
    xs = ts.tensor([4.0, 16, 0], requires_grad=True)
    ys, final = ts.scan(lambda x, h: (h, ts.sqrt(x)), xs, ts.zeros(()), compile=compile)
    assert ts.grad(ys.sum(), xs).tolist() == [0.25, 0.125, 0]
    with np.errstate(divide="ignore"):
        assert ts.grad(ys.sum() + final, xs).tolist() == [0.25, 0.125, np.inf]


def test_a_state_that_takes_two_steps_to_reach_the_output(compile):
    xs = ts.tensor([4.0, 16, 0, 0], requires_grad=True)
    start = ts.zeros(()), ts.zeros(())
    ys, _ = ts.scan(lambda x, s: (s[1], (ts.sqrt(x), 2 * s[0])), xs, start, compile=compile)
    assert ts.grad(ys.sum(), xs).tolist() == [0.5, 0.25, 0, 0]


def test_a_state_that_is_overwritten_unread(compile):
    xs = ts.tensor([0.0, 0, 4], requires_grad=True)
    _, final = ts.scan(lambda x, h: (None, ts.sqrt(x)), xs, ts.zeros(()), compile=compile)
    assert ts.grad(final, xs).tolist() == [0, 0, 0.25]


def test_parts_that_take_turns_at_having_a_gradient(compile):
    xs = ts.tensor([0.0, 16, 0, 4], requires_grad=True)
    start = ts.zeros(()), ts.zeros(())
    _, final = ts.scan(lambda x, s: (None, (s[1] + ts.sqrt(x), s[0])), xs, start, compile=compile)
    assert ts.grad(final[0], xs).tolist() == [0, 0.125, 0, 0.25]


def test_each_row_has_its_own_last_step(compile):
    xs = ts.tensor(np.array([[4, 16, 0], [4, 0, np.nan]]).T, requires_grad=True)
    ys, _ = ts.scan(lambda x, h: (h, ts.sqrt(x)), xs, np.zeros(2), lengths=[3, 2], compile=compile)
    assert ts.grad(ys.sum(), xs).T.tolist() == [[0.25, 0.125, 0], [0.25, 0, 0]]


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("outputs", [(0,), (1,), (0, 1)])
def test_the_usual_cells_carry_no_flag(layer, outputs):
    ys, _ = layer(3, 4)(normal(2, 2, 3), compile=True)
    [plan] = [node.out.plan for node in ts.graph(ys).functions if node.name == "scan"]
    assert not plan.backward(outputs)[0].present
