import copy
import importlib
import inspect
import pickle

import numpy as np
import pytest
import scipy.sparse

import tinygrad_seq as ts
from tinygrad_seq import cells, data, nn

X = ts.tensor(np.arange(12.0).reshape(3, 4), np.float32)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(X, "view"), (ts, "cat"), (nn, "ReLU"), (nn.Linear(1, 1), "weight"), (nn.GRU(1, 1), "to")],
)
def test_a_missing_name_stays_missing(owner, name):
    assert not hasattr(owner, name) and not hasattr(type(owner), name)
    assert name not in dir(owner)


def test_no_attribute_of_a_tensor_or_module_goes_through_a_hook():
    assert not hasattr(ts.Tensor, "__getattr__") and not hasattr(nn.Module, "__getattr__")


def test_a_module_may_use_any_of_pytorchs_names():
    class Movable:
        def to(self, where):
            return self, where

    class Cell(nn.Cell, Movable):
        hidden_size = 4

        def __init__(self):
            self.children = [nn.Linear(4, 4)]

        def apply(self, h):
            return self.children[0](h)

        def forward(self, x, h):
            return None, ts.tanh(self.apply(h) + x + ts.ones(4) + hasattr(x, "cuda"))

    cell = Cell()
    assert cell.to("here") == (cell, "here") and "to" in dir(cell)
    compiled = nn.Recurrent(cell)(X[None].repeat(3, axis=0), compile=True)[1]
    np.testing.assert_allclose(compiled.numpy(), cell(X, cell(X, cell(X)[1])[1])[1].numpy(), 1e-5)


def test_size_is_a_plain_integer_unless_it_is_called():
    assert type(X.size) is int and X.size.bit_length() == 4 and max(X.size, 0) == 12
    for _ in range(100):  # Python rewrites the instructions of a line that runs often
        with pytest.raises(TypeError, match=r"x\.shape\[0\]"):
            X.size(0)
        assert X.size == 12


def with_an_axis():
    for module in ts, ts.linalg:
        for name in module.__all__:
            function = getattr(module, name)
            if inspect.isfunction(function) and "axis" in inspect.signature(function).parameters:
                yield function


@pytest.mark.parametrize(
    "function", [f for f in dict.fromkeys(with_an_axis()) if f not in (ts.expand_dims, ts.repeat)]
)
def test_every_function_with_an_axis_answers_dim(function):
    required = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    with pytest.raises(TypeError, match=r"'dim'.*axis="):
        function(*[X] * (len(required) - 1), dim=0)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("X.mean(0, keepdim=True)", "keepdims="),
        ("X.unsqueeze(dim=0)", "'axis'"),
        ("X.sum(axes=0)", "It takes x, axis, keepdims"),
        ("ts.gather(X, 0, X)", "take_along_axis"),
        ("ts.unsqueeze(X, 0)", r"x\.unsqueeze"),
        ("ts.ones(1, 2, device='cpu')", "leave device= out"),
        ("nn.LSTMCell(input_size=1, hidden_size=1)", "n_in=.*n_hidden="),
        ("cells.MGUCell(1, 1, device='cpu')", "CPU"),
        ("nn.Linear(1, 1).load_state_dict({})", r"ts\.load\(path, model=model\)"),
        ("values, indices = ts.max(X, 1)", "argmax"),
        ("values, indices = X.min(1)", "argmin"),
        ("X[0] = 1", r"x\.at\[index\]\.set"),
        ("import tinygrad_seq.nn.functional as F", "all in ts"),
        ("from tinygrad_seq.nn import ReLU", r"ts\.relu"),
        ("from tinygrad_seq.utils.data import DataLoader", "bucketed_batches"),
    ],
)
def test_a_habit_gets_its_advice(line, advice):
    with pytest.raises((AttributeError, TypeError, ValueError, ImportError), match=advice):
        exec(line, {"X": X, "ts": ts, "nn": nn, "cells": cells})


@pytest.mark.parametrize("seed", [None, 1.0])
def test_pytorchs_keyword_for_grad(seed):
    x = ts.tensor(2.0, requires_grad=True)
    with pytest.raises(TypeError, match=r"argument 'retain_graph'.*graph is kept"):
        ts.grad(x * x, x, seed, retain_graph=True)


def test_right_code_is_left_alone():
    rows, columns = map(list, (X.max(axis=1), X.max(axis=0)))
    assert (len(rows), len(columns)) == (3, 4)
    assert importlib.util.find_spec("tinygrad_seq.nothing") is None
    assert pickle.loads(pickle.dumps(ts.zeros)) is ts.zeros
    assert "in_features" in inspect.signature(nn.Linear).parameters
    assert copy.deepcopy(nn.Linear(2, 3)).W.shape == (2, 3)
    assert np.sum(X, initial=1) == 67  # a keyword of NumPy's is no guess


class Elman(nn.Cell):
    def __init__(self, n_in, n_hidden):
        self.hidden_size, self.U = n_hidden, nn.Parameter(np.eye(n_hidden))

    def forward(self, x, h):
        h = ts.tanh(x + h @ self.U)
        return h, h


@pytest.mark.parametrize("mode", [ts.enable_grad, ts.no_grad])
@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell, cells.MGUCell, cells.LIFCell, Elman])
def test_a_step_that_is_taken_for_the_state(kind, mode):
    cell = kind(4, 4)
    with mode(), pytest.raises((ValueError, TypeError), match=r"returns \(output, state\)"):
        cell(X, cell(X))


def test_a_step_that_is_taken_for_a_tensor():
    for use in ts.tanh, nn.Linear(4, 4), lambda h: ts.stack([h, h]), lambda h: h @ X.T:
        with pytest.raises(TypeError, match=r"returns \(output, state\)"):
            use(nn.GRUCell(4, 4)(X))


class Table:
    """What is read of a pandas DataFrame."""

    shape = (3, 4)

    def __init__(self, **dtypes):
        self.dtypes = {name: np.dtype(dtype) for name, dtype in dtypes.items()}

    def to_numpy(self):
        return np.ones(self.shape, object)

    def __array__(self, dtype=None, copy=None):
        return self.to_numpy()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.ones((3, 4), complex), "Complex numbers are unsupported"),
        (scipy.sparse.csr_array(np.ones((3, 4))), "Sparse matrices are unsupported"),
        (Table(rain=bool, wind=float), r"boolean ones beside numbers.*to_numpy\(dtype="),
        (Table(rain=bool, wind=object), "not numeric: 'wind'"),
        (Table().to_numpy(), "Python objects"),
    ],
)
def test_data_that_no_tensor_holds_gets_its_cause(value, cause):
    layers = nn.Linear(4, 1), nn.GRUCell(4, 1), cells.MGUCell(4, 1)
    for use in (
        ts.tensor,
        lambda v: nn.Parameter(X) * v,
        lambda v: data.sliding_windows(v, 1),
        *layers,
    ):
        with pytest.raises(TypeError, match=cause):
            use(value)


def test_a_layers_pair_is_named_when_it_needs_no_gradient():
    with ts.no_grad(), pytest.raises(TypeError, match=r"tuple.*returns \(output, state\)"):
        ts.relu(nn.LSTM(2, 3)(ts.zeros((5, 1, 2))))
