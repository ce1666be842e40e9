"""What a newcomer writes either works or says what to write instead."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tinygrad_seq import nn, optim

XS = np.random.default_rng(0).normal(size=(2, 2, 3))


def same(a, b):
    ts.tree_map(lambda a, b: np.testing.assert_array_equal(a.numpy(), b.numpy()), a, b)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Recurrent(nn.LSTMCell(3, 4)),
        lambda: nn.Recurrent(nn.GRUCell(3, 4), batch_first=True),
        lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True),
        lambda: nn.GRU(3, 4),
    ],
)
def test_lists_of_numbers_stand_for_arrays(make, compile):
    layer = make()
    _, state = layer(XS, compile=compile)
    listed = ts.tree_map(ts.Tensor.tolist, state)
    same(layer(XS.tolist(), listed, compile=compile), layer(XS, state, compile=compile))


def test_a_cell_takes_lists_too():
    cell = nn.GRUCell(3, 4)
    same(cell(XS[0].tolist()), cell(XS[0]))


def test_a_list_of_steps_is_explained():
    class Joined(nn.Cell):
        hidden_size = 4

        def forward(self, x, h):
            return ts.concatenate([x, h], axis=-1), h

    with pytest.raises(ValueError, match="counted as 2 inputs"):
        nn.Recurrent(Joined())(list(XS))


def test_the_state_under_the_name_hx():
    layer, h = nn.GRU(3, 4), np.ones((1, 2, 4))
    same(layer(XS, hx=h), layer(XS, h))


@pytest.mark.parametrize("combine", [nn.Stack, nn.Bidirectional])
def test_two_time_steps_are_not_taken_for_outputs_and_state(combine):
    with pytest.raises(TypeError, match="Linear returned tensor"):
        combine(nn.Linear(3, 3), nn.GRU(3, 3))(XS)


def test_no_parameter_is_left_out_of_the_saved_state():
    model = nn.Module()
    model.heads = {1: nn.Linear(1, 1), "1": nn.Linear(1, 1)}
    with pytest.raises(ValueError, match="two tensors at the path"):
        model.state_dict()


def test_setting_the_learning_rate_takes_effect():
    a, b = nn.Parameter([1.0]), nn.Parameter([1.0])
    optimizer = optim.SGD([{"params": a}, {"params": b}], lr=0.1)
    optimizer.lr *= 5
    (a + b).sum().backward()
    optimizer.step()
    assert a.item() == b.item() == 0.5
    with pytest.raises(ValueError, match="lr of 0 or more"):
        optimizer.lr = -1


class Doubled(ts.Function):
    def forward(self, x):
        return 2 * x

    def backward(self, grad):
        return 2 * grad


@pytest.mark.parametrize(
    ("attempt", "advice"),
    [
        (lambda w: Doubled(w), r"Doubled\(\)\(x\)"),
        (lambda w: Doubled()(w).sum().backward(), r"backward\(self, grad, out"),
        (lambda w: np.linalg.eigvals(w), r"np\.linalg\.eigvals"),
        (lambda w: round(w.sum(), 2), r"\.item\(\)"),
        (lambda w: ts.tensor([[1], [1, 2]]), "pad_sequences"),
        (lambda w: ts.random.normal(2, 3), r"\(2, 3\)"),
        (lambda w: ts.random.uniform(0, 1), "shape first"),
        (lambda w: ts.gradcheck(lambda a: a * a, 2), "as floats"),
    ],
)
def test_a_mistake_is_told_its_remedy(attempt, advice):
    with pytest.raises((TypeError, ValueError, ts.GradcheckError), match=advice):
        attempt(nn.Parameter(np.eye(2)))


def test_rounding_outside_the_graph():
    assert round(ts.tensor(1.26), 1) == 1.3
