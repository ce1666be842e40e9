"""A habit from PyTorch does what was meant, or is told the right spelling."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tinygrad_seq import cells, nn, optim


class Decoder(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("make", "name", "value", "advice"),
    [
        (lambda: nn.Embedding(3, 2), "weight", nn.Parameter(np.ones((3, 2))), "are W"),
        (lambda: nn.Embedding(3, 2), "max_norm", 1.0, "rescale W"),
        (lambda: nn.Linear(3, 2), "bias", None, "are W, b"),
        (lambda: Decoder(3, 2), "weight", nn.Parameter(np.ones((2, 3))), "transpose"),
        (lambda: nn.Linear(3, 2), "requires_grad", False, r"requires_grad_\(False\)"),
        (lambda: nn.LayerNorm(3), "b", None, "are weight, bias"),
        (lambda: nn.LSTMCell(3, 2), "weight_hh", nn.Parameter(1.0), "are W, U, b"),
        (lambda: nn.GRUCell(3, 2), "bias_ih", None, "are W, U, b"),
        (lambda: nn.RNNCell(3, 2), "nonlinearity", "relu", "activation"),
        (lambda: cells.MGUCell(3, 2), "bias", None, "U_f"),
        (lambda: nn.LSTM(3, 2), "weight_hh_l0", nn.Parameter(1.0), "layers.0.cell.U"),
        (lambda: nn.GRU(3, 2), "bias_ih_l0_reverse", None, "layers.0.cell.b"),
        (lambda: nn.Recurrent(nn.GRUCell(3, 2)), "W", nn.Parameter(1.0), "cell.W"),
        (lambda: nn.LSTM(3, 2), "batch_first", True, "pass batch_first="),
        (lambda: nn.GRU(3, 2), "bias", False, "pass bias="),
        (lambda: nn.RNN(3, 2), "nonlinearity", "relu", "pass nonlinearity="),
        (lambda: nn.Bidirectional(nn.GRU(3, 2), nn.GRU(3, 2)), "batch_first", True, "inside it"),
    ],
)
def test_an_assignment_that_would_be_ignored(make, name, value, advice):
    layer = make()
    before = dict(vars(layer))
    with pytest.raises(AttributeError, match=f"setting {name} .*{advice}"):
        setattr(layer, name, value)
    assert vars(layer).keys() == before.keys() and vars(layer).get(name) is before.get(name)


def test_assignments_that_take_effect():
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.weight = nn.Parameter(3.0)

        def forward(self, x):
            return self.weight * super().forward(x)

    layer, norm = Scaled(), nn.LayerNorm(2, eps=0)
    layer.W, layer.b = nn.Parameter([[2.0]]), None
    norm.weight, norm.bias = nn.Parameter([2.0, 2.0]), None
    assert (layer([1.0]).tolist(), norm([0.0, 1.0]).tolist()) == ([6], [-2, 2])


def test_tensors_that_need_a_gradient_are_parameters():
    model = nn.Module()
    model.w, model.more = ts.tensor([1.0], requires_grad=True), []
    model.more.append(ts.tensor([2.0], requires_grad=True))
    model.result, model.constant = model.w * 2, ts.ones(1)
    assert [path for path, _ in model.named_buffers()] == ["result", "constant"]
    model.requires_grad_(False).requires_grad_(True)
    (model.w * model.more[0]).sum().backward()
    optim.SGD(model.parameters(), 1.0).step()
    assert (model.w.item(), model.more[0].item()) == (-1, 1)
    model.zero_grad()
    assert model.w.grad is None


@pytest.mark.parametrize(
    ("attempt", "advice"),
    [
        (lambda: nn.Parameter(1.0, False), "requires_grad=False"),
        (lambda: nn.Linear(3, 4, ts.relu), "for bias"),
        (lambda: nn.LSTMCell(3, 4, 2), "for bias"),
        (lambda: nn.GRUCell(3, 4, True, "cpu"), "for reset_after"),
        (lambda: nn.LSTM(3, 4, 2, 0.5), "for bias"),
        (lambda: nn.GRU(3, 4, 2, True, 0.5), "for batch_first"),
        (lambda: nn.LSTM(3, 4, 2, True, True, True), "dropout from 0 to 1"),
        (lambda: nn.Recurrent(nn.GRUCell(3, 4), 2), "for batch_first"),
        (lambda: nn.LayerNorm(4, 8), "one tuple"),
        (lambda: nn.LayerNorm(4, False), "elementwise_affine by name"),
        (lambda: nn.Linear(1, 1).train("eval"), "for mode"),
        (lambda: nn.init.normal(3, 4), r"\(3, 4\)"),
        (lambda: nn.init.uniform(3, 4), r"\(3, 4\)"),
        (lambda: cells.PeepholeLSTMCell(3, 4, False), "no argument bias"),
        (lambda: cells.LayerNormLSTMCell(3, 4, False), "no argument bias"),
        (lambda: cells.LIFCell(3, 4, True), "no argument bias"),
        (lambda: cells.SLSTMCell(3, 4, True), "n_heads"),
        (lambda: cells.IndRNNCell(3, 4, "relu"), "ts.relu"),
    ],
)
def test_an_argument_in_the_wrong_place(attempt, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        attempt()
