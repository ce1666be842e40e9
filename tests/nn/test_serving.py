"""Generation and streams run without dropout, and a stream keeps the weights that it began with."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import tinygrad_seq as ts
from tinygrad_seq import nn

XS = np.random.default_rng(0).normal(size=(3, 2, 3))
SEARCHES = [nn.beam_search, partial(nn.generate, compile=False), partial(nn.generate, compile=True)]


class Talker(nn.Module):
    def __init__(self):
        self.embed = nn.Sequential(nn.Embedding(9, 8), nn.Dropout())
        self.rnn = nn.GRU(8, 8, 2, dropout=0.5)
        self.output = nn.Sequential(nn.Dropout(), nn.Linear(8, 9, bias=False))

    def forward(self, tokens, state):
        y, state = self.rnn.step_function(len(tokens))(self.embed(tokens), state.swapaxes(0, 1))
        return self.output(y), state.swapaxes(0, 1)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("as_function", [False, True])
def test_decoding_has_no_dropout_unless_it_is_kept(search, as_function):
    model, start = Talker(), np.arange(4)
    decoder, ends = model.rnn, {"embed": model.embed, "output": model.output}
    if as_function:
        decoder, ends = (lambda tokens, state: model(tokens, state)), {}
    state = ts.zeros((4, 2, 8)) if as_function else None
    run = partial(search, decoder, start, 6, state, **ends)
    found, kept = run().tokens, run(keep_dropout=True).tokens
    assert all(module.training for module in model.modules())
    model.eval()
    assert found.tolist() == run(keep_dropout=True).tokens.tolist() != kept.tolist()


def test_another_thread_goes_on_training():
    dropout, seen = nn.Dropout(), set()

    def decoder(tokens, state):
        with ThreadPoolExecutor(1) as pool:
            seen.add((dropout.training, pool.submit(lambda: dropout.training).result()))
        return ts.one_hot(tokens, 2), state

    nn.generate(decoder, 0, 2, compile=False)
    assert seen == {(False, True)} and vars(dropout) == {"p": 0.5}


class Applying(nn.Cell):
    hidden_size = 3

    def __init__(self, make=lambda cell: None):
        self.linear = nn.Linear(3, 3)
        self.f = make(self)

    def own(self, x):
        return self.linear(x)

    def forward(self, x, h):
        h = ts.tanh(self.f(x) + h)
        return h, h


def test_a_reused_trace_knows_that_it_is_decoding():
    dropout = nn.Dropout()
    layer = nn.Recurrent(Applying(lambda cell: dropout))
    with ts.no_grad():
        for _ in range(4):
            layer(XS)
    inside = []
    nn.beam_search(lambda t, s: (inside.append(layer(XS)[0]) or ts.one_hot(t, 2), s), 0, 1)
    assert inside[0].tolist() == layer.eval()(XS)[0].tolist()


def test_a_stream_has_no_dropout_unless_it_is_kept():
    layer = nn.GRU(3, 8, 2, dropout=0.5)
    plain, kept = layer.stream(2), layer.stream(2, keep_dropout=True)
    assert all(module.training for module in layer.modules())
    wanted = layer.eval()(XS)[0].numpy()
    assert_allclose([plain(x) for x in XS], wanted, atol=1e-6)
    assert not np.allclose([kept(x) for x in XS], wanted, atol=1e-3)


OUTSIDE = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
ARRAY = np.ones(3)
settings = ModuleType("settings")


def through_a_global(x):
    return OUTSIDE(x)


class Holder:
    __slots__ = ("layer",)

    def __init__(self, layer):
        self.layer = layer

    def apply(self, x):
        return self.layer(x) + OUTSIDE(x)


class NamesAGlobal(Applying):
    @property
    def outside(self):
        return OUTSIDE

    @staticmethod
    def helper(x):
        return through_a_global(x)

    def forward(self, x, h):
        return super().forward(self.outside(x) + self.helper(x), h)


class Inherits(NamesAGlobal):
    pass


def closure(value):
    return lambda x: value.layer(x)


CELLS = {
    "lambda": lambda: Applying(lambda cell: lambda x: cell.linear(x)),
    "default": lambda: Applying(lambda cell: lambda x, W=cell.linear.W: x @ W),
    "method": lambda: Applying(lambda cell: cell.own),
    "closure": lambda: Applying(lambda cell: closure(SimpleNamespace(layer=cell.linear))),
    "partial": lambda: Applying(lambda cell: partial(lambda f, x: f(x), lambda x: cell.own(x))),
    "decorated": lambda: Applying(lambda cell: ts.no_grad(lambda x: cell.linear(x))),
    "global": lambda: Applying(lambda cell: through_a_global),
    "array": lambda: Applying(lambda cell: lambda x: x * ARRAY),
    "python module": lambda: Applying(lambda cell: lambda x: settings.layer(x)),
    "object": lambda: Applying(lambda cell: Holder(cell.linear).apply),
    "class": lambda: Inherits(lambda cell: cell.own),
}


@pytest.mark.parametrize("name", CELLS)
def test_a_stream_keeps_weights_however_they_are_reached(name, compile, monkeypatch):
    monkeypatch.setenv("TINYGRAD_SEQ_COMPILE", str(int(compile)))
    outside = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    monkeypatch.setattr(sys.modules[__name__], "OUTSIDE", outside)
    monkeypatch.setattr(sys.modules[__name__], "ARRAY", np.ones(3))
    monkeypatch.setattr(settings, "layer", outside, raising=False)
    layer = nn.Recurrent(CELLS[name]())
    stream = layer.stream(2)
    assert outside.training and OUTSIDE is outside
    outside.eval()
    wanted, ys = layer(XS, compile=False)[0].numpy(), []
    for x in XS:
        for parameter in layer.parameters() + outside.parameters():
            parameter.assign(parameter.numpy() + 1)
        ARRAY[:] += 1
        ys.append(stream(x))
    assert_allclose(ys, wanted, atol=1e-6)


def test_a_stream_keeps_its_context():
    class Shifted(nn.Cell):
        hidden_size = 1

        def forward(self, x, h, shift):
            return x + shift, h

    shift = nn.Parameter(1.0)
    stream = nn.Recurrent(Shifted()).stream(context={"shift": shift})
    shift.assign(5)
    assert stream(np.zeros(1)).tolist() == [1]


def test_a_stream_shares_what_leads_to_no_weights(monkeypatch):
    monkeypatch.setenv("TINYGRAD_SEQ_COMPILE", "0")
    log = []
    cell = Applying(lambda cell: lambda x: log.append("step") or cell.linear(x))
    nn.Recurrent(cell).stream(2)(XS[0])
    assert log == ["step"]


@pytest.mark.peer
def test_to_torch_trains_a_layer_behind_a_lambda():
    import torch

    from tinygrad_seq import interop

    theirs = interop.to_torch(nn.Recurrent(CELLS["lambda"]()))
    theirs(torch.tensor(XS, dtype=torch.float32))[0].sum().backward()
    assert all(parameter.grad is not None for parameter in theirs.parameters())


@pytest.mark.peer
@pytest.mark.filterwarnings("error")
def test_to_torch_saves_numpy_attributes():
    import torch

    from tinygrad_seq import interop

    layers = [nn.Linear(1, 1) for _ in range(3)]
    for index, layer in enumerate(layers):
        layer.table = np.full(2, float(index))
    saved, new = (torch.nn.Sequential(interop.to_torch(layer)) for layer in layers[:2])
    new.load_state_dict(saved.state_dict())
    layers[2].load_state_dict(new[0].state_dict())
    assert_equal(layers[2].state_dict(), layers[0].state_dict())
