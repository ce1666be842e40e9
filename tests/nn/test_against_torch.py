"""Outputs, final states and every gradient, beside PyTorch's."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tinygrad_seq import nn
from tinygrad_seq.interop import load_torch_state
from tinygrad_seq.tree import flatten

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:LSTM with projections")]
KINDS = ["RNN", "LSTM", "GRU"]


def assert_close(ours, theirs, dtype):
    ours, theirs = ours.numpy(), theirs.detach().numpy()
    assert (ours.dtype, ours.shape) == (dtype, theirs.shape)
    bound = 1e-9 if dtype == "float64" else 5e-6 * max(1, abs(theirs).max())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound)


def torch_gradient(name, gradients, suffix, hidden):
    if name == "b_h":
        return gradients["bias_hh" + suffix][-hidden:]
    key = {"W": "weight_ih", "U": "weight_hh", "P": "weight_hr", "b": "bias_ih"}[name]
    return gradients[key + suffix].t()


def compare(kind, shape, dtype, compile, lengths=None, bare=False, **options):
    import torch
    from torch.nn.utils import rnn

    torch.manual_seed(0)
    random = np.random.default_rng(0)
    time, batch, n_in, hidden = shape
    theirs = getattr(torch.nn, kind)(n_in, hidden, dtype=getattr(torch, dtype), **options)
    ours = getattr(nn, kind)(n_in, hidden, dtype=dtype, **options)
    load_torch_state(ours, {key: value.numpy() for key, value in theirs.state_dict().items()})

    first = ours.batch_first
    xs = np.zeros((batch, time, n_in) if first else (time, batch, n_in))
    given = ts.tree_map(
        lambda like: random.normal(size=like.shape).astype(dtype), (xs, ours.initial_state(batch))
    )
    xs, state = inputs = ts.tree_map(lambda a: ts.tensor(a, requires_grad=True), given)
    their_xs, their_state = their_inputs = ts.tree_map(
        lambda a: torch.tensor(a, requires_grad=True), given
    )
    if bare:
        ys, final = nn.Recurrent(ours.cells[0])(
            xs, ts.tree_map(lambda part: part[0], state), compile=compile
        )
        final = ts.tree_map(lambda part: part[None], final)
    else:
        ys, final = ours(xs, state, lengths=lengths, compile=compile)
    if lengths is None:
        their_ys, their_final = theirs(their_xs, their_state)
    else:
        packed = rnn.pack_padded_sequence(their_xs, lengths, first, enforce_sorted=False)
        their_ys, their_final = theirs(packed, their_state)
        their_ys, _ = rnn.pad_packed_sequence(their_ys, first, total_length=time)

    loss = their_loss = 0
    results = flatten((ys, final))[0], flatten((their_ys, their_final))[0]
    for mine, other in zip(*results, strict=True):
        assert_close(mine, other, dtype)
        weights = random.normal(size=mine.shape).astype(dtype)
        loss = loss + (mine * weights).sum()
        their_loss = their_loss + (other * torch.tensor(weights)).sum()
    loss.backward()
    their_loss.backward()
    for mine, other in zip(flatten(inputs)[0], flatten(their_inputs)[0], strict=True):
        assert_close(mine.grad, other.grad, dtype)
    gradients = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    suffixes = [key.removeprefix("weight_ih") for key in gradients if "weight_ih" in key]
    for cell, suffix in zip(ours.cells, suffixes, strict=True):
        for name, parameter in cell.named_parameters():
            assert_close(parameter.grad, torch_gradient(name, gradients, suffix, hidden), dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(7, 3, 5, 19), (6, 6, 6, 6), (1, 1, 1, 1), (9, 13, 17, 33)])
@pytest.mark.parametrize("kind", KINDS)
def test_cells(kind, shape, dtype, compile):
    compare(kind, shape, dtype, compile, bare=True)


OPTIONS = [
    {},
    {"num_layers": 3},
    {"bidirectional": True},
    {"num_layers": 2, "bidirectional": True, "batch_first": True},
    {"num_layers": 2, "bias": False},
]
LAYERS = [(kind, options) for kind in KINDS for options in OPTIONS] + [
    ("RNN", {"num_layers": 2, "nonlinearity": "relu"}),
    ("LSTM", {"proj_size": 3}),
    ("LSTM", {"proj_size": 3, "num_layers": 2, "bidirectional": True}),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("lengths", [None, [2, 6, 1, 4, 6]], ids=["full", "packed"])
@pytest.mark.parametrize(("kind", "options"), LAYERS, ids=str)
def test_layers(kind, options, lengths, dtype, compile):
    compare(kind, (7, 5, 4, 9), dtype, compile, lengths, **options)


@pytest.mark.parametrize("shape", [5, (3, 5)])
def test_layer_norm(shape):
    import torch

    x = np.random.default_rng(0).normal(size=(2, 3, 5))
    theirs = torch.nn.LayerNorm(shape).double()(torch.tensor(x))
    assert_close(nn.LayerNorm(shape).astype("float64")(x), theirs, "float64")
