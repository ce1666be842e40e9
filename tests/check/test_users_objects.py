"""The checking tools write to nothing of the user's, so other threads and handlers lose nothing."""

import collections
import dataclasses
import functools
import random
import signal
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinygrad_seq as ts
from tests.check.helpers import failure, normal, statuses
from tinygrad_seq import nn

X = normal(2, 2)


@pytest.fixture
def meanwhile():
    """Turn an action into a function that runs it on another thread, and waits.

    The action comes through a cache, so that a copy of the caller does not include it.
    """

    def on_another_thread(action):
        @functools.lru_cache(maxsize=0)
        def run():
            thread = threading.Thread(target=action)
            thread.start()
            thread.join()

        return run

    return on_another_thread


def test_a_signal_handlers_changes_are_kept():
    model, requests = nn.Linear(2, 2), []
    model.stops, model.saved = 0, [ts.zeros(1)]

    def handler(*_):
        requests.append(None)
        model.stops += 1
        model.saved.append(model.W.numpy())

    def fn(x):
        signal.raise_signal(signal.SIGINT)
        return model(x)

    before = signal.signal(signal.SIGINT, handler)
    try:
        ts.gradcheck(fn, X)
    finally:
        signal.signal(signal.SIGINT, before)
    assert model.stops == len(requests) == len(model.saved) - 1 > 10
    for weights in model.saved[1:]:
        assert_array_equal(weights, model.W.numpy(), strict=True)


def test_another_thread_can_train_the_model(meanwhile):
    model, seen = nn.Linear(2, 2), []
    model.b.assign(0)

    def train():
        seen.append(model.b.numpy())
        model.b.assign(model.b + 1)
        model.b.grad = [3, 4]

    step = meanwhile(train)
    assert set(statuses(ts.gradcheck(lambda x: (step(), model(x))[1], X)).values()) == {"ok"}
    assert_array_equal(np.array(seen)[:, 0], np.arange(len(seen), dtype="f4"), strict=True)
    assert model.b.tolist() == [len(seen)] * 2 and model.b.grad.tolist() == [3, 4]


@pytest.mark.parametrize("source", ["own", "NumPy's", "Python's"])
def test_a_loader_thread_never_draws_a_number_twice(source, meanwhile):
    generator, drawn = np.random.default_rng(0), []
    draw = {"own": generator.random, "NumPy's": np.random.rand, "Python's": random.random}[source]
    load = meanwhile(lambda: drawn.append(draw()))
    finished = threading.Event()
    idle = threading.Thread(target=finished.wait)  # as a loader is between batches
    idle.start()
    try:
        ts.gradcheck(lambda x: (load(), x * generator.normal())[1], X)
        # With other threads about, the function's own draws are still held fixed.
        state = np.random.get_state()[1:3], random.getstate()
        ts.gradcheck(lambda x: x * (1 + (np.random.rand() < 0.9) + (random.random() < 0.9)), X)
        unnamed = functools.cache(lambda: np.random.rand)
        ts.gradcheck(lambda x: x * unnamed()(), X)
        np.testing.assert_equal((np.random.get_state()[1:3], random.getstate()), state)
    finally:
        finished.set()
        idle.join()
    assert len(set(drawn)) == len(drawn) > 10


def test_another_threads_warnings_and_filters_are_kept(meanwhile):
    def action():
        warnings.warn("slow", ts.NotCompiledWarning, stacklevel=1)
        warnings.filterwarnings("ignore", f"number {len(calls)}")
        calls.append(None)

    calls, other = [], meanwhile(action)
    with pytest.warns(ts.NotCompiledWarning) as caught:
        filters = len(warnings.filters)
        ts.gradcheck(lambda x: (other(), x * 2)[1], X)
        assert len(warnings.filters) - filters == len(caught) == len(calls)


GAIN = ts.tensor([1.0, 2.0], np.float32, requires_grad=True)
NOISE = np.random.default_rng(0)
LATEST = None


class Base(nn.Module):
    def forward(self, x):
        return x * GAIN * NOISE.normal()


class Derived(Base):
    def forward(self, x):
        assert isinstance(self, Derived)
        return super().forward(x) + super(Derived, self).forward(x)  # noqa: UP008


class Settings:
    gain = GAIN

    @classmethod
    def scaled(cls, x):
        return x * cls.gain

    @property
    def doubled(self):
        return 2 * GAIN


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    gain: ts.Tensor


class Scale(ts.Function):
    def forward(self, x):
        return x * NOISE.normal(size=()) * 0 + x

    def backward(self, grad, out, x):
        return grad


def keep(x):
    global LATEST
    LATEST = x * GAIN


def latest():
    return LATEST


Pair = collections.namedtuple("Pair", "gain other")
PARTS = types.SimpleNamespace(
    layer=Derived(),
    settings=Settings(),
    frozen=Frozen(GAIN),
    pair=Pair(GAIN, 1),
    queue=collections.deque([GAIN], maxlen=1),
    table=collections.defaultdict(list, {GAIN.name: [GAIN]}),
    partial=functools.partial(lambda x, by: x * by, by=GAIN),
    method=GAIN.sum,
)
PARTS.cycle = [PARTS]
ROUTES = {
    "a global": lambda x: x * GAIN,
    "a default": lambda x, gain=GAIN, *, more=GAIN: x * gain * more,
    "a base class's method": lambda x: PARTS.layer(x),
    "a new instance": lambda x: Scale()(Derived()(x)),
    "a class attribute": lambda x: Settings.scaled(x),
    "a property": lambda x: x * PARTS.settings.doubled,
    "a slot": lambda x: x * PARTS.frozen.gain,
    "containers": lambda x: x * PARTS.pair.gain * PARTS.queue[0] * PARTS.table[None][0],
    "a cycle": lambda x: x * PARTS.cycle[0].pair[0],
    "wrappers": lambda x: PARTS.partial(x) * PARTS.method(),
    "a global that is assigned": lambda x: (keep(x), latest())[1],
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_to_a_tensor_leads_to_its_copy(route, meanwhile):
    seen, state, fn = [], NOISE.bit_generator.state, ROUTES[route]
    look = meanwhile(lambda: seen.append((GAIN.dtype.name, *GAIN.tolist())))
    report = ts.gradcheck(lambda x: (look(), fn(x))[1], X)
    assert [(row.shape, row.status) for row in report.rows] == [((2, 2), "ok"), ((2,), "ok")]
    assert set(seen) == {("float32", 1, 2)}
    assert NOISE.bit_generator.state == state and LATEST is None


@pytest.mark.parametrize("cut", [ts.detach, lambda t: t.numpy()], ids=["detach", "numpy"])
def test_a_tensor_that_is_also_reached_by_a_hidden_route_is_still_one_tensor(cut):
    gain = ts.ones(2, requires_grad=True)
    hidden, array = weakref.ref(gain), gain.array
    assert statuses(ts.gradcheck(lambda: gain * hidden())) == {"gain": "ok"}
    assert statuses(failure(lambda: gain * cut(hidden()))) == {"gain": "WRONG"}
    assert gain.array is array and gain.requires_grad


def test_an_update_of_a_borrowed_parameter_is_kept(meanwhile):
    gain, calls = ts.ones(2, requires_grad=True), []
    hidden, update = weakref.ref(gain), meanwhile(lambda: gain.assign(5))

    def fn():
        calls.append(None)
        y = hidden() * 2
        if len(calls) == 5:
            update()
        return y

    ts.gradcheck(fn)
    assert_array_equal(gain.numpy(), np.float32([5, 5]), strict=True)


class Counting(nn.Module):
    def __init__(self):
        self.layer, self.mean, self.total, self.log = nn.GRU(2, 2), ts.zeros(()), np.zeros(1), []

    def forward(self, xs, state=None, **options):
        self.mean.assign(self.mean + 1)
        self.total += 1
        self.log.append(None)
        return self.layer(xs, state, **options)


@pytest.mark.parametrize("tool", [ts.gradcheck, ts.explain])
def test_a_models_own_changes_stay_in_the_copy(tool):
    model = Counting()
    assert tool(model, X[None])
    assert (model.mean.item(), model.total[0], model.log) == (0, 0, [])


def test_record_leaves_a_frozen_parameter_as_it_is():
    frozen, thawed = (nn.Parameter([1.0, 2.0], requires_grad=False) for _ in range(2))
    with ts.record("a", "b") as outer, ts.record("a") as inner:
        frozen.named("a")
        loss = (frozen * frozen.named("a") * thawed.named("b")).sum()
        assert not frozen.requires_grad
        frozen.assign(7)
        thawed.requires_grad = True
    loss.backward()
    assert outer.grads["a"][0].tolist() == inner.grads["a"][0].tolist() == [2, 8]
    assert outer.grads["b"].tolist() == [1, 4]
    assert thawed.requires_grad and not frozen.requires_grad and frozen.grad is None


def test_a_layer_that_has_been_in_use_gets_the_same_check():
    ts.seed(0)
    layer = nn.Recurrent(nn.GRUCell(2, 2))
    fresh = ts.gradcheck(layer, X[None])
    for _ in range(4):
        expected = layer(X[None])[0].numpy()
    assert ts.gradcheck(layer, X[None]).rows == fresh.rows
    assert_array_equal(layer(X[None])[0].numpy(), expected, strict=True)
