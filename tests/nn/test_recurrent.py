import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_seq as ts
from tinygrad_seq import nn
from tinygrad_seq.tree import flatten

XS = np.random.default_rng(0).normal(size=(6, 2, 3))


def assert_same(ours, wanted):
    for a, b in zip(flatten(ours)[0], flatten(wanted)[0], strict=True):
        assert_allclose(ts.as_tensor(a).numpy(), ts.as_tensor(b).numpy(), atol=2e-6)


class Sum(nn.Cell):
    def __init__(self, start=0.0):
        self.start = nn.Parameter(start)

    def initial_state(self, batch_size):
        return ts.broadcast_to(self.start, (batch_size,))

    def forward(self, x, h, scale=1):
        return h + scale * x, h + scale * x


class Plain(nn.Cell):
    def __init__(self):
        self.hidden_size = 4
        self.W, self.U = nn.Parameter(np.ones((3, 4))), nn.Parameter(np.eye(4))

    def forward(self, x, h):
        h = ts.tanh(x @ self.W + h @ self.U)
        return h, h


def test_resets_go_to_the_initial_state_and_not_the_carried_one(compile):
    cell = Sum(10)
    resets = [[False], [True], [False]]
    ys, _ = nn.Recurrent(cell)(np.ones((3, 1)), np.array([100.0]), resets=resets, compile=compile)
    assert ys.tolist() == [[101], [11], [12]]
    ys.sum().backward()
    assert cell.start.grad.item() == 2


def test_begin_runs_once_and_its_results_get_gradients(compile):
    calls = []

    class Scaled(Sum):
        def begin(self, batch_size, memory):
            calls.append(batch_size)
            return {"scale": 2 * memory}

    memory = ts.tensor([1.0, 2.0], requires_grad=True)
    _, h = nn.Recurrent(Scaled())(np.ones((3, 2)), context={"memory": memory}, compile=compile)
    h.sum().backward()
    assert (calls, h.tolist(), h.dtype, memory.grad.tolist()) == ([2], [6, 12], np.float32, [6, 6])


def test_steps_without_input(compile):
    class Doubling(Sum):
        def forward(self, x, h):
            return h, 2 * h

    ys, _ = nn.Recurrent(Doubling(), batch_first=True)(None, ts.ones(2), steps=3, compile=compile)
    assert ys.tolist() == [[1, 2, 4]] * 2


def test_floats_are_cast_and_integers_are_not(compile):
    class Lookup(Plain):
        def forward(self, x, h):
            return super().forward(ts.embedding(self.W.T, x["id"]) * x["weight"], h)

    xs = {"id": np.ones((5, 2), int), "weight": ts.ones((5, 2, 1), np.float64)}
    ys, h = nn.Recurrent(Lookup())(xs, ts.zeros((2, 4), np.float64), compile=compile)
    assert ys.dtype == h.dtype == np.float32


@pytest.mark.parametrize("option", ["mask", "resets"])
def test_batch_first_applies_to_masks_and_resets(option, compile):
    flags = np.random.default_rng(1).random((6, 2)) < 0.5
    usual, first = (nn.GRU(3, 4, 2, batch_first=way, bidirectional=True) for way in (False, True))
    first.load_state_dict(usual.state_dict())
    ys, h = first(XS.swapaxes(0, 1), compile=compile, **{option: flags.T})
    assert_same((ys.swapaxes(0, 1), h), usual(XS, compile=compile, **{option: flags}))


def test_bidirectional_skips_padding(compile):
    layer = nn.Bidirectional(nn.Recurrent(nn.LSTMCell(3, 4)), nn.Recurrent(nn.GRUCell(3, 2)))
    xs = XS.copy()
    xs[4:, 1] = np.nan
    ys, state = layer(xs, lengths=[6, 4], compile=compile)
    ahead, first = layer.forward_layer(xs[:4, 1:], compile=False)
    behind, second = layer.backward_layer(xs[3::-1, 1:], compile=False)
    assert_same(ys[:4, 1:], ts.concatenate([ahead, behind[::-1]], -1))
    assert_same(ts.tree_map(lambda part: part[1:], state), (first, second))
    assert not ys.numpy()[4:, 1].any()


@pytest.mark.parametrize("reverse", [False, True])
def test_neither_direction_crosses_a_reset(reverse, compile):
    layer = nn.Bidirectional(nn.Recurrent(nn.RNNCell(3, 2)), nn.Recurrent(nn.RNNCell(3, 2)))
    xs, times = XS[:, :1], np.arange(6)[:, None]
    options = {"reverse": reverse, "compile": compile}
    ys, _ = layer(xs, resets=times == (1 if reverse else 3), mask=times != 2, **options)
    assert_same(ys[:2], layer(xs[:2], **options)[0])
    assert_same(ys[3:], layer(xs[3:], **options)[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4),
        lambda: nn.LSTM(3, 4, 2, proj_size=2),
        lambda: nn.GRU(3, 4, 3),
        lambda: nn.Stack(nn.Recurrent(Plain()), nn.LSTM(4, 5)),
    ],
)
def test_a_carried_state_continues_the_sequence(make, compile):
    layer = make()
    whole, final = layer(XS, compile=compile)
    _, state = layer(XS[:2], compile=compile)
    assert_same(layer(XS[2:], state, compile=compile), (whole[2:], final))
    resets = np.arange(6)[:, None] == [0, 0]
    again = layer(XS, final, resets=resets, reset_state=state, compile=compile)
    assert_same(again, layer(XS, state, compile=compile))


def test_stack_drops_out_between_layers_only():
    layer = nn.RNN(3, 4, 2, dropout=1.0)
    ys, h = layer(XS, compile=False)
    layer.cells[1].b.assign(1)
    assert not ys.numpy().any() and h.numpy()[0].all()
    assert layer(XS, compile=False)[0].numpy().all()
    below, _ = layer.layers[0](XS, compile=False)
    assert_same(layer.eval()(XS, compile=False)[0], layer.layers[1](below, compile=False)[0])


def test_stack_shares_out_context(compile):
    layer, xs = nn.Stack(nn.Recurrent(Sum()), nn.Recurrent(Sum())), np.ones((1, 1))
    assert layer(xs, context={"scale": 3}, compile=compile)[0].item() == 9
    assert layer(xs, context=(None, {"scale": 3}), compile=compile)[0].item() == 3


def test_one_number_for_each_row_is_not_a_missing_batch_axis(compile):
    class Scalar(Plain):
        def forward(self, x, h):
            return super().forward(x[:, None] * np.ones(3), h)

    assert nn.Recurrent(Scalar())(np.ones((5, 4)), compile=compile)[0].shape == (5, 4, 4)


class OneValue(Plain):
    def forward(self, x, h):
        return h


class NoSize(nn.Cell):
    def forward(self, x, h):
        return h, h


class Pair(Plain):
    def forward(self, x, state):
        return state[0], state[::-1]


def test_a_given_state_needs_no_initial_state(compile):
    h = np.ones((2, 4))
    assert_same(nn.Recurrent(NoSize())(XS, h, compile=compile)[1], h)
    assert_same(nn.Recurrent(Pair())(XS, (h, 2 * h), compile=compile)[1], (h, 2 * h))


H = np.zeros((2, 4))
LSTM = nn.Recurrent(nn.LSTMCell(3, 4))


@pytest.mark.parametrize(
    ("layer", "arguments", "message"),
    [
        (LSTM, [XS[..., :2]], r"\(time, batch, 3\), but got tensor\(6, 2, 2\).*input size of 2"),
        (LSTM, [XS[:, 0]], r"but got tensor\(6, 3\).*xs\[:, None\]"),
        (LSTM, [np.ones((6, 2), int)], "nn.Embedding"),
        (LSTM, [list(XS)], "Make one array"),
        (LSTM, [XS, H], r"like \(tensor\(2, 4\), tensor\(2, 4\)\) .* got tensor\(2, 4\)"),
        (LSTM, [XS, (H, H[:1])], r"got \(tensor\(2, 4\), tensor\(1, 4\)\)"),
        (LSTM, [XS[:, :1], (H, H)], "for a batch of 1"),
        (LSTM, [XS, None, H], "context= to be a dict"),
        (nn.LSTM(3, 4), [XS, (H, H)], r"like \(tensor\(1, 2, 4\), tensor\(1, 2, 4\)\)"),
        (nn.LSTM(3, 4, 2), [XS, np.zeros((2, 2, 2, 4))], "expected a state like"),
        (nn.GRU(3, 4), [XS[:, 0], H], r"xs\[:, None\]"),
        (nn.Stack(LSTM), [XS, (H, H)], "a tuple of 1, one entry for each"),
        (nn.Recurrent(Plain()), [XS[:, 0]], r"\(time, batch, ...\).*xs\[:, None\]"),
        (nn.Recurrent(Plain()), [XS[:, 0, 0]], r"\(time, batch, ...\)"),
        (nn.Recurrent(Plain()), [XS, H[0]], r"like tensor\(2, 4\) .* got tensor\(4,\)"),
        (nn.Recurrent(Plain()), [XS, (H, H)], r"like tensor\(2, 4\)"),
        (nn.Recurrent(OneValue()), [XS], "two values.*return h, h"),
        (nn.Recurrent(NoSize()), [XS], "Set self.hidden_size"),
    ],
)
def test_shape_mistakes(layer, arguments, message):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        layer(*arguments)


def test_layers_that_cannot_be_combined():
    with pytest.raises(TypeError, match=r"nn\.Recurrent\(cell\)"):
        nn.Stack(Plain())
    with pytest.raises(ValueError, match="agree on batch_first"):
        nn.Bidirectional(LSTM, nn.GRU(3, 4, batch_first=True))
    with pytest.raises(TypeError, match=r"instance of nn\.Cell"):
        nn.Recurrent(Plain)
