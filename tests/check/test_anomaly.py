import numpy as np
import pytest

import tinygrad_seq as ts
from tests.check.helpers import normal
from tinygrad_seq import nn
from tinygrad_seq.autograd.mode import thread
from tinygrad_seq.check import AnomalyError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
MASK = np.array([[True, False, True], [False, False, False]])


def root_step(x, h):
    h = h + ts.sqrt(x)
    return h, h


def sequence(value):
    xs = np.ones((5, 2, 3))
    xs[3, 1, 2] = value
    return ts.tensor(xs, requires_grad=True)


def message(fn):
    with pytest.raises(AnomalyError) as caught, ts.detect_anomaly():
        fn()
    assert thread.mode.observers == ()
    return str(caught.value)


@pytest.mark.parametrize("reverse", [False, True])
def test_forward_names_the_operation_the_step_and_the_line(reverse, compile):
    how = {"reverse": reverse, "compile": compile}
    text = message(lambda: ts.scan(root_step, sequence(-1), np.zeros((2, 3)), **how))
    assert text.startswith("sqrt gave NaN at [1, 2] in the forward pass, from -1, at time step 3")
    assert f"{__file__}:{root_step.__code__.co_firstlineno + 1}: h = h + ts.sqrt(x)" in text


def test_backward_names_the_forward_line():
    text = message(lambda: ts.scan(root_step, sequence(0), np.zeros((2, 3)))[0].sum().backward())
    assert text.startswith("sqrt gave a gradient of inf at [1, 2] in the backward pass")
    assert "time step 3" in text and "h = h + ts.sqrt(x)" in text


@pytest.mark.parametrize(
    ("fn", "start"),
    [
        (lambda: ts.log(ts.zeros(2)), "log gave -inf"),
        (lambda: ts.exp(ts.full(2, 100.0)), "exp gave inf"),
        (lambda: ts.tensor(1e300).astype(np.float32), "astype gave inf"),
        (lambda: ts.ones(2) + np.array([0, np.inf]), "add gave inf"),
        (lambda: ts.tensor([-np.inf, -1e308]) * 10, "multiply gave -inf at [1]"),
        (lambda: ts.tensor([-np.inf]) * 0, "multiply gave NaN"),
        (lambda: ts.cross_entropy(ts.tensor([[0, -np.inf]]), [1]), "sum gave inf"),
        (lambda: (-sequence(1)).backward(np.full((5, 2, 3), np.nan)), "negative received"),
    ],
)
def test_anomalies(fn, start):
    assert message(fn).startswith(start)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_bad_data_is_an_anomaly_only_where_it_is_not_padding(value):
    model = nn.LSTM(3, 2, num_layers=2, bidirectional=True, batch_first=True)
    xs = sequence(value).swapaxes(0, 1)
    with ts.detect_anomaly():
        ys, _ = model(xs, lengths=[5, 3])
        ts.mse_loss(ys, np.full(ys.shape, value), mask=np.zeros((2, 5), bool)).backward()
    text = message(lambda: model(xs, lengths=[2, 4]))
    assert "time step 3" in text and "already held" in text and "LSTMCell" in text


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: ts.softmax(x, mask=MASK),
        lambda x: ts.softmax(ts.where(MASK, x, -np.inf) / 2),
        lambda x: ts.softmax(x + np.where(MASK, 0, -np.inf)),
        lambda x: ts.where(MASK, -ts.log_softmax(x, mask=MASK), 0),
        lambda x: ts.exp(ts.logsumexp(ts.where(MASK, x, -np.inf), -1)),
        lambda x: ts.exp(ts.logaddexp(ts.where(MASK, x, -np.inf), -np.inf)),
        lambda x: ts.exp(ts.logsigmoid(ts.where(MASK, x, -np.inf))),
        lambda x: ts.where(MASK, x, np.inf).min(),
        lambda x: ts.cross_entropy(ts.where(MASK, x, -np.inf), [0, 0], mask=[True, False]),
        lambda x: x * ts.random.categorical(ts.where(MASK, x, -np.inf))[:, None],
        lambda x: ts.sigmoid(x * 1e4),
    ],
)
def test_masks_are_not_anomalies(fn):
    x = ts.tensor(normal(2, 3), requires_grad=True)
    with ts.detect_anomaly():
        (fn(x) ** 2).sum().backward()
    assert np.isfinite(x.grad.numpy()).all()


def test_it_nests_with_record():
    with ts.record("v") as rec:
        message_inside = pytest.raises(AnomalyError, match="log")
        with message_inside, ts.detect_anomaly():
            ts.log(ts.zeros(2).named("v"))
    assert rec.values["v"].tolist() == [0, 0]
