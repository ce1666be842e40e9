"""Exported models whose lengths, mask or resets are inputs, in ONNX Runtime."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.interop.onnx_helpers import Model, assert_same, exported, normal, run
from tinygrad_seq import interop, nn

pytestmark = pytest.mark.peer
LENGTHS = [[9, 3, 0, 1, 7], [0, 0], [2], [4, 4, 4], [0, 2, 1]]


@pytest.fixture(autouse=True)
def plain_loop(monkeypatch):
    monkeypatch.setenv("TINYGRAD_SEQ_COMPILE", "0")  # the reference is the loop itself
    with ts.no_grad():
        yield


def batch_statistics(m, xs, **padding):
    return ts.scan(lambda x, h: (ts.tanh(h + x - x.mean(0)),) * 2, xs, zeros(xs), **padding)


def looks_up(m, xs, **padding):
    def step(x, h):
        return h, h + m.table[(x[:, 0] > 0) + 1000 * (x[:, 0] != x[:, 0])]  # NaN is out of range

    return ts.scan(step, xs, zeros(xs), reverse=True, **padding)


def counts(m, xs, **padding):
    start = np.zeros(xs.shape[1], int), np.zeros(xs.shape[1], bool)
    return ts.scan(lambda x, s: ((x, *s), (s[0] + 1, ~s[1])), xs, start, **padding)


def scan_in_a_scan(m, xs, **padding):
    def step(x, h):
        return h, ts.scan(lambda _, c: (None, ts.tanh(c + x)), None, h, steps=3)[1]

    return ts.scan(step, xs, zeros(xs), **padding)


def zeros(xs):
    return ts.zeros(xs.shape[1:])


def ends_early(m, xs, **padding):
    return ts.scan(lambda x, h: (h, h + x), xs, zeros(xs), until=lambda h: h[:, 0] > 0.5, **padding)


FUNCTIONS = {
    "bidirectional": lambda m, xs, **padding: m.lstm(xs, **padding),
    "batch statistics": batch_statistics,
    "looks up": looks_up,
    "counts": counts,
    "ends early": ends_early,
    "scan in a scan": scan_in_a_scan,
}


@pytest.mark.parametrize("option", ["lengths", "mask"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_padding_reaches_nothing(name, option, tmp_path):
    model = Model(
        lambda m, given: FUNCTIONS[name](m, given[0], **{option: given[1]}),
        lstm=nn.LSTM(3, 4, 2, bidirectional=True),
        table=nn.Parameter(normal(2, 3)),
    )
    blank = np.zeros(2, int) if option == "lengths" else np.zeros((5, 2), bool)
    session = exported(model, (normal(5, 2, 3), blank), tmp_path)
    for lengths in map(np.array, LENGTHS):
        mask = np.arange(max(lengths) + len(lengths) % 2 or 3)[:, None] < lengths
        if option == "mask":  # gaps anywhere
            mask = np.random.default_rng(0).permuted(mask, axis=0)
        xs, padding = normal(*mask.shape, 3), lengths if option == "lengths" else mask
        spoiled = np.where(mask[..., None], xs, np.float32("nan"))
        assert_same(run(session, (spoiled, padding)), model((xs, padding)))


class Classifier(nn.Module):
    def __init__(self):
        self.embedding = nn.Embedding(10, 3)
        self.gru = nn.GRU(3, 4, batch_first=True)

    def forward(self, ids, lengths):
        ys, _ = self.gru(self.embedding(ids), lengths=lengths)
        return ys[np.arange(len(ids)), lengths - 1], ys.sum(1) / lengths[:, None]


def test_lengths_serve_the_rest_of_the_model_too(tmp_path):
    model, ids = Classifier(), np.random.default_rng(0).integers(10, size=(3, 40))
    session = exported(model, (ids[:2, :20], np.array([20, 17], np.int32)), tmp_path)
    assert [each.shape for each in session.get_inputs()] == [["batch", "time"], ["batch"]]
    lengths = np.array([40, 1, 12], np.int32)
    assert_same(run(session, (ids, lengths)), model(ids, lengths))
    for bad in (-1, 41):
        with pytest.raises(Exception, match="out of"):
            run(session, (ids, np.array([40, bad, 12], np.int32)))


def test_resets_and_a_state_with_lengths(tmp_path):
    class Agent(nn.Module):
        def __init__(self):
            self.layer = nn.Recurrent(nn.GRUCell(3, 4))

        def initial_state(self, batch_size):
            return self.layer.initial_state(batch_size)

        def forward(self, given, state):
            xs, resets, lengths = given
            return self.layer(xs, state, resets=resets, lengths=lengths)

    model = Agent()
    session = exported(model, (normal(5, 2, 3), normal(5, 2) > 0, np.array([5, 2])), tmp_path)
    given, state = (normal(9, 3, 3), normal(9, 3) > 0.5, np.array([4, 0, 9])), normal(3, 4)
    assert_same(run(session, given, state), model(given, state))


def test_long_example_lengths_hide_no_difference(tmp_path):
    def function(m, given):
        return m.gru(given[0], lengths=given[1])[0][-5:].mean(0)

    model, example = Model(function, gru=nn.GRU(3, 4)), (normal(30, 2, 3), np.array([30, 29]))
    with pytest.raises(interop.ExportError, match="differs at time"):
        interop.to_onnx(model, example, tmp_path / "model.onnx")
