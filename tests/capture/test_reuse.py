"""A reused trace must give all that a new one would, and keep nothing alive."""

import builtins
import collections
import copy
import dataclasses
import enum
import functools
import gc
import math
import pickle
import sys
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given

import tinygrad_seq as ts
from tests.cells.examples import REFERENCES, inputs
from tests.compiler import random_scan
from tests.compiler.agreement import assert_agree
from tests.scan.helpers import assert_close, leaf, normal, with_gradients
from tinygrad_seq import cells, nn, optim, viz
from tinygrad_seq.capture import capturing, guards
from tinygrad_seq.native.cache import clear_caches
from tinygrad_seq.scan import api, first_steps

XS = normal(4, 2, 3)
RESETS = np.array([[0, 0], [1, 0], [0, 1], [0, 0]], bool)
SCALE = 0.5
settings = types.ModuleType("settings")
settings.rate = 0.5


@pytest.fixture(params=[1, math.inf], ids=["unrolled", "in loops"])
def traces(monkeypatch, request):
    """Gets an item for each scan that is traced. The test runs with each form of the guards."""
    monkeypatch.setattr(guards, "UNROLLED_FROM_CALL", request.param)
    found, capture = [], first_steps.Capture
    monkeypatch.setattr(first_steps, "Capture", lambda *a, **k: found.append(1) or capture(*a, **k))
    return found


def is_reused(run, traces):
    """Whether the last of five calls skips the trace."""
    for _ in range(5):
        traces.clear()
        run()
    return not traces


@dataclasses.dataclass
class Config:
    rate: float = 0.5
    inner: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    rate: float = 0.5


class Speed(enum.Enum):
    SLOW, FAST = 0.5, 2.0


class State(NamedTuple):
    h: ts.Tensor

    def damped(self):
        return SCALE * self.h


class Surrogate(ts.Function):
    slope = 2.0

    def __init__(self):
        super().__init__()

    def forward(self, v):
        return ts.tanh(v)

    def backward(self, grad, out, v):
        return self.slope * grad


class Base(nn.Cell):
    rate = 0.5

    def __init__(self):
        self.hidden_size, self.gain = 3, 0.5
        self.U, self.V = (nn.Parameter(normal(3, 3, seed=n), None) for n in (1, 2))
        self.mask, self.order = ts.tensor(np.eye(3)), ts.tensor([2, 0, 1])
        self.rates = [0.5, {"inner": 0.5}]
        self.numbers = np.ones(3)
        self.config = Config(inner=types.SimpleNamespace(rate=0.5))
        self.frozen = Frozen()
        self.linear, self.norm = nn.Linear(3, 3).astype(float), nn.LayerNorm(3).astype(float)
        self.layers = [nn.Linear(3, 3).astype(float) for _ in range(2)]
        self.dropout, self.gru = nn.Dropout(0.5), nn.GRUCell(3, 3).astype(float)
        self.inner = nn.Recurrent(cells.MGUCell(3, 3)).astype(float)
        self.recent, self.speed, self.table = collections.deque([1]), Speed.SLOW, np.ones(10**5)

    def forward(self, x, h):
        h = ts.tanh(x + self.term(h))
        return h, h

    def helper(self, h, by=0.5):
        return by * h

    @property
    def twice(self):
        return 2 * SCALE


def layer_of(term):
    """A layer whose cell adds `term(cell, h)` to its input."""
    return nn.Recurrent(type("Cell", (Base,), {"term": term})())


def assert_like_the_loop(layer, xs=XS, **options):
    wrt = [each for each in layer.parameters() if each.requires_grad]
    found, expected = (
        with_gradients(lambda c=compile: layer(xs, compile=c, **options), wrt)
        for compile in (True, False)
    )
    assert_close(found, expected, 1e-5)
    return [each.numpy().tolist() for each in (found[0][0], *found[1])]


def scaled(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return wrapper.by * function(*arguments)

    wrapper.by = 0.5
    return wrapper


def closure(rate=0.5):
    return lambda c, h: rate * h


def train(cell):
    cell.U.grad = np.ones((3, 3))
    optim.SGD([cell.U], 0.1).step()


def under_no_grad(c, h):
    with ts.no_grad():
        scale = c.U.sum()
    return h @ c.U * scale


def checking(c, h):
    if h.shape[-1] != c.hidden_size:
        raise ValueError(f"{type(c).__name__} got {h!r}, {'one' if h.ndim else time.time()}")
    assert h.ndim == 2, repr(h)
    return c.gain * h


def global_scale(c, patch):
    patch.setitem(globals(), "SCALE", 2.0)


def setting(name, value):
    return lambda c, patch: setattr(c, name, value)


def patching(owner, name, value):
    return lambda c, patch: patch.setattr(owner, name, value, raising=False)


# A term, and a change that must reach it although the trace was being reused.
CHANGES = {
    "attribute": (lambda c, h: c.gain * h, setting("gain", 2.0)),
    "equal number": (
        lambda c, h: h * isinstance(c.hidden_size, int),
        setting("hidden_size", np.int64(3)),
    ),
    "global": (lambda c, h: SCALE * h, global_scale),
    "global in a comprehension": (lambda c, h: sum(SCALE * h for _ in range(2)), global_scale),
    "global in a property": (lambda c, h: c.twice * h, global_scale),
    "shadowed builtin": (lambda c, h: abs(h), lambda c, p: p.setitem(globals(), "abs", ts.sin)),
    "builtin": (lambda c, h: pow(h, 2), patching(builtins, "pow", ts.multiply)),
    "closure": (closure(), lambda c, p: p.setattr(c.term.__closure__[0], "cell_contents", 2.0)),
    "module": (lambda c, h: settings.rate * h, patching(settings, "rate", 2.0)),
    "class attribute": (lambda c, h: c.rate * h, patching(Base, "rate", 2.0)),
    "named class": (lambda c, h: Config.rate * h, patching(Config, "rate", 2.0)),
    "overriding attribute": (lambda c, h: c.rate * h, setting("rate", 2.0)),
    "dataclass": (lambda c, h: c.config.rate * h, lambda c, p: p.setattr(c.config, "rate", 2.0)),
    "frozen dataclass": (lambda c, h: c.frozen.rate * h, setting("frozen", Frozen(2.0))),
    "nested config": (
        lambda c, h: c.config.inner.rate * h,
        lambda c, p: p.setattr(c.config.inner, "rate", 2.0),
    ),
    "list item": (lambda c, h: c.rates[0] * h, lambda c, p: c.rates.insert(0, 2.0)),
    "dict in a list": (
        lambda c, h: c.rates[1]["inner"] * h,
        lambda c, p: c.rates[1].update(inner=2),
    ),
    "array in place": (lambda c, h: c.numbers * h, lambda c, p: c.numbers.fill(2)),
    "list of layers": (lambda c, h: sum(f(h) for f in c.layers), lambda c, p: c.layers.pop()),
    "swapped": (lambda c, h: h @ c.U @ c.V, lambda c, p: vars(c).update(U=c.V, V=c.U)),
    "tied": (lambda c, h: h @ c.U @ c.V, lambda c, p: setattr(c, "V", c.U)),
    "frozen": (lambda c, h: h @ c.U @ c.V, lambda c, p: c.U.requires_grad_(False)),
    "astype": (lambda c, h: h @ (c.U * 0.1), lambda c, p: c.astype(np.float32)),
    "eval": (lambda c, h: c.dropout(h), lambda c, p: c.eval()),
    "setting of a layer": (
        lambda c, h: c.norm(c.linear(h)),
        lambda c, p: p.setattr(c.norm, "eps", 1.0),
    ),
    "inner cell": (
        lambda c, h: c.gru(h, h)[0],
        lambda c, p: p.setattr(c.gru, "reset_after", False),
    ),
    "inner layer": (lambda c, h: c.inner(ts.stack([h, h]))[1], patching(ts, "sigmoid", ts.sin)),
    "inner scan": (lambda c, h: ts.scan(lambda x, s: (s, s * SCALE), None, h, 2)[1], global_scale),
    "method": (lambda c, h: c.helper(h), patching(Base, "helper", lambda c, h: -h)),
    "method of a base": (
        lambda c, h: Base.helper(c, h),
        patching(Base.helper, "__defaults__", (2,)),
    ),
    "reloaded code": (
        lambda c, h: c.helper(h),
        patching(Base.helper, "__code__", (lambda c, h, by: -h).__code__),
    ),
    "class": (
        lambda c, h: c.rate * h,
        lambda c, p: setattr(c, "__class__", type("New", (type(c),), {"rate": 2})),
    ),
    "decorator": (scaled(lambda c, h: h), lambda c, p: p.setattr(type(c).term, "by", 2.0)),
    "rule of a Function": (lambda c, h: Surrogate()(h @ c.U), patching(Surrogate, "slope", 3.0)),
    "our function": (lambda c, h: ts.sin(h), patching(ts, "sin", ts.cos)),
    "our method": (lambda c, h: h.sin(), patching(ts.Tensor, "sin", ts.cos)),
    "our operator": (lambda c, h: h @ c.U, patching(nn.Parameter, "__rmatmul__", lambda U, h: -h)),
    "our layer": (lambda c, h: c.linear(h), patching(nn.Linear, "forward", lambda self, h: -h)),
    "what our layer calls": (
        lambda c, h: c.norm(h),
        patching(ts.ops, "layer_norm", lambda h, *a, **k: h),
    ),
    "what our cell calls": (lambda c, h: c.gru(h, h)[0], patching(nn.classic, "tanh", ts.sin)),
    "NumPy": (lambda c, h: np.sqrt(2) * np.pi * np.array([1, 2, 3]) * h, patching(np, "pi", 0.1)),
    "math": (lambda c, h: math.sqrt(c.gain) * h, setting("gain", 2.0)),
    "draws": (lambda c, h: ts.random.normal(h.shape, std=np.sqrt(c.gain)), setting("gain", 2.0)),
    "getattr": (lambda c, h: h * getattr(c, "boost", 1), setting("boost", 2.0)),
    "computed name": (
        lambda c, h: h * getattr(c.config, "RATE".lower()),
        lambda c, p: p.setattr(c.config, "rate", 2.0),
    ),
    "deque": (lambda c, h: h * len(c.recent), lambda c, p: c.recent.append(1)),
    "enum": (lambda c, h: h * c.speed.value, lambda c, p: setattr(c, "speed", Speed.FAST)),
    "equality": (lambda c, h: h * (c.config == Config()), setting("config", Config())),
    "large array": (lambda c, h: h * c.table[5], lambda c, p: c.table.put(5, 2)),
    "checks": (checking, setting("gain", 2.0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(name, traces, monkeypatch):
    term, change = CHANGES[name]
    layer = layer_of(term)
    before = assert_like_the_loop(layer)
    assert is_reused(lambda: layer(XS), traces)
    change(layer.cell, monkeypatch)
    for _ in range(4):
        assert assert_like_the_loop(layer) != before


HOISTED = {
    "none": lambda c, h: h @ c.U,
    "mask": lambda c, h: h @ (c.U * c.mask),
    "detach": lambda c, h: h @ (c.U / abs(c.U.detach()).sum()),
    "no_grad": under_no_grad,
    "comparison": lambda c, h: h @ ts.where(c.U > 0.3, c.U, 0),
    "index": lambda c, h: h @ c.U[c.U.argmax(0)][c.order],
    "weights as an inner state": lambda c, h: h @ ts.scan(lambda x, s: (s, s * s), None, c.U, 1)[1],
    "clip_gradient": lambda c, h: h @ ts.clip_gradient(c.U * 2, 0.01),
}
UPDATES = {
    "assign": lambda c: c.U.assign(normal(3, 3, seed=7)),
    "optimiser": train,
    "load": lambda c: c.load_state_dict({"U": -c.U.numpy(), "mask": np.tri(3)}, strict=False),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("name", HOISTED)
def test_new_values_need_no_trace(name, update, traces):
    layer = layer_of(HOISTED[name])
    before = assert_like_the_loop(layer)
    assert is_reused(lambda: layer(XS), traces)
    UPDATES[update](layer.cell)
    assert assert_like_the_loop(layer) != before
    assert not traces


def catching(c, h):
    try:
        return h @ c.U[(c.U[0] * 99).astype(int)]
    except IndexError:
        return h


def importing(c, h):
    import settings_of_a_test

    return settings_of_a_test.rate * h


class Ranked(ts.Function):
    def forward(self, x):
        return x.copy().argsort().astype(x.dtype).view(np.ndarray)

    def backward(self, grad, out, x):
        return grad


def test_a_function_of_weights_is_reused_if_it_runs_on_tensors(traces):
    layer = layer_of(lambda c, h: h @ Surrogate()(c.U))
    assert is_reused(lambda: layer(XS), traces)
    layer.cell.U.assign(-layer.cell.U.numpy())
    assert_like_the_loop(layer)


# Each of these may give another graph for other values of the weights.
DEPENDING_ON_VALUES = {
    "item": lambda c, h: h * c.U.sum().item(),
    "numpy": lambda c, h: h @ c.U.numpy(),
    "NumPy's function": lambda c, h: h * np.median(c.U.detach()),
    "branch": lambda c, h: h if c.U.sum() > 0 else -h,
    "boolean index": lambda c, h: h * c.U[c.U > 0].sum(),
    "float mask": lambda c, h: ts.softmax(h, mask=c.mask[0]),
    "grad": lambda c, h: h if c.U.grad is None else -h,
    "Function of weights, in NumPy": lambda c, h: h @ Ranked()(c.U),
    "except": catching,
}


@pytest.mark.parametrize("name", DEPENDING_ON_VALUES)
def test_what_depends_on_the_values_of_weights_is_always_traced(name, traces):
    layer = layer_of(DEPENDING_ON_VALUES[name])
    assert not is_reused(lambda: layer(XS), traces)
    layer.cell.U.assign(-layer.cell.U.numpy() / 100)
    assert_like_the_loop(layer)


def test_a_module_that_the_step_imports_is_guarded(traces, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings_of_a_test", settings)
    layer = layer_of(importing)
    before = assert_like_the_loop(layer)
    assert is_reused(lambda: layer(XS), traces)
    monkeypatch.setattr(settings, "rate", 2.0)
    assert assert_like_the_loop(layer) != before


OUR_CELLS = [nn.RNNCell, nn.LSTMCell, nn.GRUCell]
OUR_CELLS += REFERENCES


@pytest.mark.parametrize("kind", OUR_CELLS)
def test_our_cells_are_reused(kind, traces):
    attends = kind is cells.AttentionDecoderCell
    layer = nn.Recurrent(kind(3, 4, 5) if attends else kind(3, 4)).astype(float)
    contexts = [{"memory": normal(2, 6, 5, seed=n)} if attends else None for n in (0, 1)]
    xs, _ = inputs(layer.cell, *XS.shape[:2])
    assert is_reused(lambda: layer(xs, context=contexts[0]), traces)
    for each in layer.parameters():
        each.assign(0.9 * each.numpy())
    assert_like_the_loop(layer, xs, context=contexts[1], lengths=[4, 2], reverse=True)
    assert not traces


@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])
def test_stacks_are_reused(kind, traces):
    layer = kind(3, 4, num_layers=2, bidirectional=True)
    assert is_reused(lambda: layer(XS), traces)


@pytest.mark.peer
def test_a_module_is_reused_inside_pytorch(traces):
    import torch

    from tinygrad_seq import interop

    layer = nn.GRU(3, 4).astype(float)
    module = interop.to_torch(layer)
    assert is_reused(lambda: module(torch.tensor(XS))[0].sum().backward(), traces)
    for ours, theirs in zip(layer.parameters(), module.parameters()):
        ours.assign(theirs.data.mul_(2).numpy())
    found = module(torch.tensor(XS))[0].detach()
    assert not traces
    np.testing.assert_allclose(found, layer(XS, compile=False)[0].numpy())


def test_methods_of_the_state_are_followed(traces, monkeypatch):
    def step(x, state):
        return state.h, state._replace(h=x + state.damped())

    def run(compile=True):
        return ts.scan(step, XS, State(ts.zeros((2, 3), float)), compile=compile)

    assert is_reused(run, traces)
    global_scale(None, monkeypatch)
    assert_close(run(), run(False))


def test_a_method_added_to_tensors_is_followed(traces, monkeypatch):
    monkeypatch.setattr(ts.Tensor, "damped", lambda h: SCALE * h, raising=False)
    layer = layer_of(lambda c, h: h.damped())
    assert is_reused(lambda: layer(XS), traces)
    global_scale(None, monkeypatch)
    assert_like_the_loop(layer)


def test_a_method_that_comes_to_hide_an_inherited_one(traces):
    class Parent:
        def rate(self):
            return 0.5

    class Child(Parent):
        pass

    child = Child()

    def run(compile=True):
        return ts.scan(lambda x, h: (h, x + child.rate() * h), XS, XS[0], compile=compile)

    assert is_reused(run, traces)
    for count in range(1100):  # after so many changes, Python may stop numbering a class
        Child.unnamed = count
        assert hasattr(Child, "rate")
        if count in (0, 1099):
            traces.clear()
            run()
            assert not traces
    Child.rate = lambda self: 2.0
    assert_close(run(), run(False))


def test_an_object_that_died_is_not_taken_for_none(traces):
    layer = layer_of(lambda c, h: h if c.config is None else c.config.rate * h)
    assert is_reused(lambda: layer(XS), traces)
    layer.cell.config = None
    assert_like_the_loop(layer)


def test_names_are_never_read_as_code(traces):
    name = "{0}'\"{each}\nraise"
    options = types.SimpleNamespace(**{name: 0.5})

    def run(compile=True):
        return ts.scan(lambda x, h: (h, x + getattr(options, name) * h), XS, XS[0], compile=compile)

    assert is_reused(run, traces)
    setattr(options, name, 2.0)
    assert_close(run(), run(False))


def test_the_arguments_of_a_partial(traces):
    @scaled_output
    def step(U, x, h, V, by):
        return h, x + by * h @ (U * V) + (U is V)

    def run(U, V, by, compile=True):
        partial = functools.partial(step, U, V=V, by=by)
        return with_gradients(lambda: ts.scan(partial, XS, XS[0], compile=compile), [U, V])

    U, V = leaf(3, 3), leaf(3, 3, seed=1)
    assert is_reused(lambda: run(leaf(3, 3), V, 0.5), traces)
    for arguments in [(V, U, 0.5), (U, U, 0.5), (U, V, 2.0)]:
        assert_close(run(*arguments), run(*arguments, compile=False))


def scaled_output(step):
    @functools.wraps(step)
    def wrapper(*arguments, **keywords):
        y, state = step(*arguments, **keywords)
        return 2 * y, state

    return wrapper


def test_each_call_has_its_own_options(traces):
    layer = layer_of(lambda c, h: c.dropout(h @ c.U))
    assert is_reused(lambda: assert_like_the_loop(layer, resets=RESETS, reset_state=XS[0]), traces)
    assert_like_the_loop(layer, -XS[:3], resets=~RESETS[:3], reset_state=XS[1], lengths=[1, 3])
    assert not traces
    assert_like_the_loop(layer, XS[:, :1])
    with ts.no_grad():
        assert not layer(XS, resets=RESETS, reset_state=XS[0])[0].requires_grad


def test_second_derivatives(traces):
    layer = layer_of(HOISTED["mask"])

    def second(compile):
        first = ts.grad(layer(XS, compile=compile)[0].sum(), layer.cell.U, create_graph=True)
        return ts.grad((first**2).sum(), layer.cell.U)

    assert is_reused(lambda: second(True), traces)
    train(layer.cell)
    assert_close(second(True), second(False))
    ts.gradcheck(layer, XS)


def test_a_bad_hoisted_index_is_reported_from_the_step(traces):
    layer = layer_of(HOISTED["index"])
    assert is_reused(lambda: layer(XS), traces)
    layer.cell.order.assign([0, 1, 9])
    with pytest.raises(IndexError) as error:
        layer(XS)
    assert "forward" in [entry.name for entry in error.traceback]


def test_a_step_that_names_a_tensor_does_so_at_every_call(traces):
    def step(x, h, V):
        return h, h @ U.named("first") @ V.named("second")

    U, V = leaf(3, 3), leaf(3, 3)
    for _ in range(5):
        ts.scan(functools.partial(step, V=(fresh := leaf(3, 3))), XS, XS[0])
        assert fresh.name == "second"
    assert is_reused(lambda: ts.scan(functools.partial(step, V=V), XS, XS[0]), traces)
    U.name = "other"
    ts.scan(functools.partial(step, V=V), XS, XS[0])
    assert U.name == "first"


def test_pictures_are_those_of_new_traces(traces, monkeypatch):
    def picture():
        ts.seed(0)
        layer = layer_of(lambda c, h: h @ (c.U * ts.ones(3).named("ones")).named("masked") + 0.5)
        for _ in range(3):
            layer(XS, resets=RESETS), layer(XS)
        traces.clear()
        loss = (layer(XS)[0] + layer(XS)[0]).sum()
        skipped = not traces
        loss = loss + layer(XS, resets=RESETS)[0].sum()
        # With create_graph, the replayed steps join the graph, each under its own line.
        gradient = ts.grad((loss**2).sum(), layer.cell.U, create_graph=True)
        lines = [(node.name, node.line) for node in ts.graph(gradient).functions]
        return skipped, (lines, viz.step_through(loss)._repr_html_().partition(">")[0])

    skipped, found = picture()
    monkeypatch.setattr(api, "from_earlier_call", lambda call: None)
    assert skipped and picture() == (False, found)


def test_threads_share_a_layer(traces):
    layer = layer_of(HOISTED["mask"])
    inputs = [normal(4, 1 + n % 2, 3, seed=n) for n in range(40)]

    def run(xs, compile=True):
        return ts.grad(layer(xs, compile=compile)[0].sum(), layer.cell.U)

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(run, inputs)), [run(xs, False) for xs in inputs])
    assert len(traces) < len(inputs)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_runs_its_own_cell(duplicate, traces):
    layer = nn.Recurrent(nn.GRUCell(3, 3)).astype(float)
    assert is_reused(lambda: layer(XS), traces)
    twin = duplicate(layer)
    twin.cell = duplicate(twin.cell)
    twin.cell.U = nn.Parameter(normal(3, 9), None)
    for _ in range(4):
        assert assert_like_the_loop(twin) != assert_like_the_loop(layer)


@pytest.fixture
def no_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("part", ["cell", "U", "layers", "config"])
def test_a_part_that_is_deleted_is_freed(part, traces, no_gc):
    layer = layer_of(lambda c, h: c.layers[0](h @ (c.U * c.config.inner.rate)))
    layer.cell.config.inner.rate = ts.ones(3)
    assert is_reused(functools.partial(layer, XS), traces)
    cell = layer.cell
    held = {"layers": cell.layers[0].W, "config": cell.config.inner.rate}.get(part, cell.U)
    reference = weakref.ref(held)
    delattr(layer if part == "cell" else cell, part)
    del cell, held
    assert reference() is None


def test_a_layer_that_is_always_traced_is_freed(traces, no_gc):
    layer = layer_of(DEPENDING_ON_VALUES["item"])
    assert not is_reused(functools.partial(layer, XS), traces)
    reference = weakref.ref(layer.cell.U)
    del layer
    assert reference() is None


def test_a_misplaced_update_of_a_parameter_is_still_refused():
    def equation(cell, h):
        U = cell.U
        U += 1.0
        return h @ U

    layer = layer_of(equation)
    for _ in range(4):
        ys = layer(XS)[0]
    ys.sum().backward()
    with pytest.raises(RuntimeError, match="looks like a parameter update"):
        layer(XS)


def test_a_layer_its_output_and_its_context_are_freed(traces, no_gc):
    layer = nn.Recurrent(cells.AttentionDecoderCell(3, 4, 5))
    for _ in range(3):
        traces.clear()
        memory = leaf(2, 6, 5, dtype=np.float32)
        ys = layer(XS, context={"memory": memory})[0]
        references = [weakref.ref(each) for each in (memory, memory.array, ys, ys.array)]
        del memory, ys
        assert [each() for each in references] == [None] * 4
    assert not traces
    references = [weakref.ref(each) for each in (layer, layer.cell, *layer.parameters())]
    del layer
    assert all(each() is None for each in references)


@pytest.mark.parametrize("decorate", [lambda step: step, scaled_output])
def test_a_function_and_what_it_names_are_freed(decorate, traces, no_gc):
    def made(V):
        return decorate(lambda x, h: (h, h @ V + encoded[0]))

    encoded, V = (leaf(2, 3) * 2, None), leaf(3, 3)
    step = made(V)
    assert is_reused(functools.partial(ts.scan, step, XS, XS[0]), traces)
    reference, encoded = weakref.ref(encoded[0]), (leaf(2, 3), None)
    assert reference() is None
    assert is_reused(functools.partial(ts.scan, step, XS, XS[0]), traces)
    references = weakref.ref(step), weakref.ref(V)
    del step, V
    assert [each() for each in references] == [None, None]


@pytest.mark.slow
def test_random_steps_with_new_values_at_each_call(traces):
    skipped = []

    @given(random_scan.recipes())
    def check(recipe):
        assert_agrees_at_each_call(recipe, traces)
        skipped.append(not traces)

    check()
    assert np.mean(skipped) > 0.5


def assert_agrees_at_each_call(recipe, traces):
    scan = random_scan.RandomScan(dataclasses.replace(recipe, precision="float64", options=()))
    rng, names = np.random.default_rng(recipe.seed), random_scan.NAMES | {"B": scan.batch}
    exec(scan.source, names)
    leaves = {}
    for _ in range(4):
        traces.clear()
        for each in scan.inputs:
            array = each.draw(rng, scan.batch, (scan.length,) * (each.role == "x"))
            fresh = ts.tensor(array, requires_grad=array.dtype.kind == "f")
            leaves.setdefault(each.value.name, fresh).assign(array)
        names |= leaves
        xs, state = (
            [leaves[each.value.name] for each in scan.inputs if each.role == role]
            for role in ("x", "state")
        )
        results = []
        for compile in (True, False):
            ts.seed(0)
            with np.errstate(all="ignore"):
                ys, final = ts.scan(
                    names["step"], xs, {"parts": state}, scan.length, compile=compile
                )
                found = [*ys, *final["parts"]]
                loss = sum((each.sum() for each in found if each.requires_grad), ts.tensor(0.0))
                wrt = [each for each in leaves.values() if each.requires_grad]
                found += ts.grad(loss, wrt) if loss.requires_grad else map(ts.zeros_like, wrt)
            results.append({n: each.numpy() for n, each in enumerate(found)})
        assert_agree(*results, random_scan.TOLERANCES["float64"])


def test_a_closure_that_is_made_afresh_is_reused(traces):
    def run(U, rate, compile=True):
        def step(x, h):
            return h, x + rate * h @ U

        return with_gradients(lambda: ts.scan(step, XS, XS[0], compile=compile), [U])

    assert is_reused(lambda: run(leaf(3, 3), float("0.5")), traces)
    for rate in 0.5, 2.0, 2, 0.0, -0.0:
        assert_close(run(leaf(3, 3, seed=1), rate), run(leaf(3, 3, seed=1), rate, False))


def test_the_sign_of_a_zero_is_guarded():
    def run(zero):
        return ts.scan(lambda x, h: (1 / (x * zero), h), np.ones(2), None, compile=True)[0]

    with np.errstate(divide="ignore"):
        assert [run(zero)[0].item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_an_attribute_that_no_code_names_may_change(traces):
    layer = layer_of(lambda c, h: c.gain * c.config.rate * h)

    def run():
        layer.cell.updates = layer.cell.config.updates = time.time()
        layer(XS)

    assert is_reused(run, traces)


def test_a_step_that_changes_at_every_call_keeps_one_trace(traces):
    layer = layer_of(lambda c, h: c.gain * h)
    clear_caches()
    for n in range(20):
        layer.cell.gain = 1 / (n + 1)
        layer(XS)
    assert [len(alike.traces) for alike, *_ in capturing._kept.entries.values()] == [1]
    assert is_reused(lambda: layer(XS), traces)


def test_like_layers_and_modes_take_turns(traces):
    layers = [layer_of(lambda c, h: c.dropout(h)) for _ in range(20)]
    assert is_reused(lambda: [(each.train()(XS), each.eval()(XS)) for each in layers], traces)
