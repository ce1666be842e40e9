import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_seq as ts
from tinygrad_seq import nn
from tinygrad_seq.tree import flatten


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gate(p, index, x, h):
    size = p["hidden"]
    columns = slice(index * size, (index + 1) * size)
    return x @ p["W"][:, columns] + h @ p["U"][:, columns] + (p["b"][columns] if "b" in p else 0)


def rnn(p, x, h, f=np.tanh):
    h = f(gate(p, 0, x, h))
    return h, h


def lstm(p, x, state, inner=np.tanh, outer=np.tanh):
    h, c = state
    c = sigmoid(gate(p, 1, x, h)) * c + sigmoid(gate(p, 0, x, h)) * inner(gate(p, 2, x, h))
    h = sigmoid(gate(p, 3, x, h)) * outer(c)
    h = h @ p["P"] if "P" in p else h
    return h, (h, c)


def gru(p, x, h, after=True):
    r, z = sigmoid(gate(p, 0, x, h)), sigmoid(gate(p, 1, x, h))
    U, b_h = p["U"][:, 2 * p["hidden"] :], p.get("b_h", 0)
    past = r * (h @ U + b_h) if after else (r * h) @ U + b_h
    h = z * h + (1 - z) * np.tanh(gate(p, 2, x, 0 * h) + past)
    return h, h


CASES = [
    (nn.RNNCell, {}, rnn, {}),
    (nn.RNNCell, {"activation": None, "bias": False}, rnn, {"f": np.positive}),
    (nn.RNNCell, {"activation": ts.sigmoid}, rnn, {"f": sigmoid}),
    (nn.LSTMCell, {}, lstm, {}),
    (nn.LSTMCell, {"output_activation": None}, lstm, {"outer": np.positive}),
    (
        nn.LSTMCell,
        {"activation": None, "proj_size": 2, "bias": False},
        lstm,
        {"inner": np.positive},
    ),
    (nn.GRUCell, {}, gru, {}),
    (nn.GRUCell, {"recurrent_bias": True}, gru, {}),
    (nn.GRUCell, {"reset_after": False, "bias": False}, gru, {"after": False}),
    (nn.GRUCell, {"reset_after": False, "recurrent_bias": True}, gru, {"after": False}),
]


@pytest.mark.parametrize(("kind", "options", "reference", "variant"), CASES)
def test_values_and_gradients_follow_the_equations(kind, options, reference, variant, compile):
    random = np.random.default_rng(0)
    cell = kind(3, 5, **options).astype(np.float64)
    for parameter in cell.parameters():
        parameter.assign(random.normal(size=parameter.shape) / 2)
    start = ts.tree_map(lambda part: random.normal(size=part.shape), cell.initial_state(2))
    values = cell.state_dict(), random.normal(size=(4, 2, 3)), start

    def expected(weights, xs, state):
        ys = []
        for x in xs:
            y, state = reference({**weights, "hidden": 5}, x, state, **variant)
            ys.append(y)
        return [np.array(ys), *flatten(state)[0]]

    inputs = ts.tree_map(lambda array: ts.tensor(array, requires_grad=True), values[1:])
    results = flatten(nn.Recurrent(cell)(*inputs, compile=compile))[0]
    for result, wanted in zip(results, expected(*values), strict=True):
        assert_allclose(result.numpy(), wanted, atol=1e-12)

    # A step along the imaginary axis differentiates the reference to rounding.
    sum((result**2).sum() for result in results).backward()
    leaves = cell.parameters() + flatten(inputs)[0]
    for leaf, array in zip(leaves, flatten(values)[0], strict=True):
        direction = random.normal(size=leaf.shape)
        moved = ts.tree_map(lambda a, b=array, d=direction: a + 1e-30j * d if a is b else a, values)
        slope = sum((result**2).sum() for result in expected(*moved)).imag / 1e-30
        assert_allclose((leaf.grad.numpy() * direction).sum(), slope, rtol=1e-9)


@pytest.mark.parametrize(
    ("kind", "names"),
    [(nn.RNNCell, "h"), (nn.LSTMCell, "i f o c_tilde c h"), (nn.GRUCell, "r z h_tilde h")],
)
def test_values_and_weights_are_named_and_placed(kind, names):
    cell = kind(3, 4)
    y, _ = cell(np.ones((2, 3)))
    graph = ts.graph(y)
    assert {each.name for each in graph.variables} - {None} == {*names.split(), "W", "U", "b"}
    assert all(node.scope.module() is cell for node in graph.functions)
    assert all(node.line.filename.endswith("classic.py") for node in graph.functions)
    assert y.dtype == np.float32


def test_forget_bias_is_the_initial_value():
    assert nn.LSTMCell(1, 2).b.tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    assert nn.LSTM(1, 1, forget_bias=3).cells[0].b.tolist() == [0, 3, 0, 0]


def test_a_direct_call_is_checked():
    cell = nn.LSTMCell(3, 4)
    with pytest.raises(ValueError, match=r"\(batch, 3\), but got tensor\(3,\).*x\[None\]"):
        cell(np.ones(3))
    with pytest.raises(ValueError, match="expected a state like"):
        cell(np.ones((2, 3)), np.ones((2, 4)))


def test_a_subclass_may_take_other_inputs(compile):
    class Decaying(nn.GRUCell):
        def forward(self, x, h):
            return super().forward(x[0], h * x[1])

    cell, xs = Decaying(3, 4), np.ones((5, 2, 3))
    ys, _ = nn.Recurrent(cell)((xs, np.zeros((5, 2, 1))), compile=compile)
    assert_allclose(ys[-1].numpy(), ys[0].numpy())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.GRUCell(3, 0), "n_hidden to be a positive integer"),
        (lambda: nn.GRUCell(3.0, 2), "n_in to be a positive integer"),
        (lambda: nn.RNNCell(3, 2, activation="relu"), "a function such as ts.relu"),
        (lambda: nn.RNNCell(3, 2, ts.relu), "pass it as activation="),
        (lambda: nn.LSTM(3, 2, proj_size=-1), "proj_size"),
        (lambda: nn.RNN(3, 2, nonlinearity="gelu"), '"tanh" or "relu"'),
        (lambda: nn.GRU(3, 2, dropout=2), "from 0 to 1"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
