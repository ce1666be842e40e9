"""`ts.compile` gives what the function gives, and its gradients too."""

import copy
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import tinygrad_seq as ts
from tinygrad_seq import nn
from tinygrad_seq.capture.capturing import Capture
from tinygrad_seq.compiler.runtime.launch_list import HostStep, LaunchList
from tinygrad_seq.compiler.runtime.run import Run
from tinygrad_seq.ir.scan import Scan
from tinygrad_seq.native.cache import clear_caches
from tinygrad_seq.native.jit import MachineCode
from tinygrad_seq.tree import flatten


def random(*shape, seed=0, dtype=np.float64):
    values = np.random.default_rng(seed).normal(size=shape)
    return ts.tensor(values, dtype, requires_grad=True)


def outcome(function, arguments, parameters=(), read=None):
    """The results, and the gradients of a loss on those that are `read`."""
    ts.seed(3)
    results = flatten(function(*arguments))[0]
    chosen = [y for n, y in enumerate(results) if y.requires_grad and (read is None or n in read)]
    wrt = [each for each in (*arguments, *parameters) if getattr(each, "requires_grad", False)]
    seeds = [np.cos(np.arange(y.size) + 1).reshape(y.shape) for y in chosen]
    grads = ts.grad(chosen, wrt, seeds) if chosen else []
    return [each.numpy() for each in results + grads], [y.requires_grad for y in results]


def assert_agrees(function, *arguments, parameters=(), read=None, tolerance=1e-11):
    expected, tracked = outcome(function, arguments, parameters, read)
    fast = ts.compile(function)
    first = outcome(fast, arguments, parameters, read)
    for found, flags in (first, outcome(fast, arguments, parameters, read)):
        assert flags == tracked
        for a, b, once in zip(found, expected, first[0], strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
            np.testing.assert_array_equal(a, once)


@pytest.fixture
def lists(monkeypatch):
    """Every list of launches that runs."""
    ran, run = [], LaunchList.run
    monkeypatch.setattr(LaunchList, "run", lambda self, *a: ran.append(self) or run(self, *a))
    return ran


def test_one_list_serves_arguments_of_any_layout(lists):
    def function(x, scale):
        return x * scale + 1

    fast, wide = ts.compile(function), ts.tensor(np.arange(32.0).reshape(4, 8))
    square, repeated = (
        ts.tensor(np.arange(16.0).reshape(4, 4)),
        ts.broadcast_to(wide[1, :4], (4, 4)),
    )
    for x in square, square.T, wide[:, ::2], wide[::-1, 4:], repeated:
        for scale in ts.tensor(2.0), wide.sum():  # an array, and a NumPy scalar
            np.testing.assert_array_equal(fast(x, scale).numpy(), function(x, scale).numpy())
    assert len(lists) == 10 and len(set(map(id, lists))) == 1


INDEX = np.random.default_rng(0).integers(5, size=(6, 4))
FORMULAS = {
    "elementwise and a total": lambda x, w: (ts.tanh(x) * x).sum(),
    "a bias and a product": lambda x, w: ts.relu(x @ w + w[0]),
    "softmax": lambda x, w: ts.log_softmax(x, -1).mean(),
    "partly broadcast": lambda x, w: x * x[:, :1, :1] + x[0] * x[..., :1],
    "views only": lambda x, w: (x.transpose(1, 0, 2), x[-1], w.reshape(-1), x),
    "transposed": lambda x, w: ts.exp(x.transpose(2, 0, 1)).reshape(5, -1) * 2,
    "differences in time": lambda x, w: ((x[1:] - x[:-1]) ** 2).sum(0),
    "every other": lambda x, w: x.reshape(-1)[::2] * x.reshape(-1)[::-2],
    "across time": lambda x, w: (x.max(0), ts.cumsum(x, 0) * 2, x.argmax(1), x.mean((0, 2))),
    "joined": lambda x, w: (ts.concatenate([x, x * 2], -1), ts.stack([x, x]), ts.pad(w, 1)),
    "standardised": lambda x, w: (x - x.mean((0, 1))) / x.std((0, 1)),
    "looked up": lambda x, w: w[INDEX] * x[..., :3],
    "cross-entropy": lambda x, w: ts.cross_entropy(x, INDEX, mask=INDEX > 0),
    "batched product": lambda x, w: x @ x.mT,
    "vectors": lambda x, w: x[0, 0] @ w @ w[0],
    "scalars": lambda x, w: ts.exp(x[0, 0, 0]) / w[1, 1],
    "empty": lambda x, w: (x[:0] * 2).sum() + (x[:0] @ w).sum() + w.sum(),
    "constants": lambda x, w: (ts.ones(3) * 2, x * np.arange(5), (x > 0).sum()),
    "gradient flow": lambda x, w: ts.clip_gradient(x * 9, 0.5) + x.detach() * x,
    "noise": lambda x, w: x * ts.random.normal(x.shape) + ts.random.bernoulli(0.5, (5,)),
    "half precision": lambda x, w: (x.astype(np.float16) * 2).astype(float),
    "large library calls": lambda x, w: ts.sin(x[..., None] * np.arange(40)).sum(-1) ** 2,
    "a gradient": lambda x, w: ts.value_and_grad(lambda w: ts.tanh(x @ w).sum())(w),
    "a Hessian": lambda x, w: ts.hessian(lambda v: ts.tanh(x @ v).sum(), w[:, 0]),
    "vmap": lambda x, w: ts.vmap(lambda row: ts.tanh(row @ w).sum())(x),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_operations_outside_scans(name):
    assert_agrees(FORMULAS[name], random(6, 4, 5), random(5, 3, seed=1))


def recurrence(xs, W, **options):
    def step(x, h):
        h = ts.tanh(x + h @ (W * 0.5))
        return h, h

    return ts.scan(step, xs, xs[0] * 0.1, **options)


@pytest.mark.parametrize("read", [None, {0}, {1}])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reverse": True},
        {"lengths": np.array([6, 0, 3, 1])},
        {"resets": INDEX == 0},
        {"checkpoint": True},
        {"until": lambda h: h[:, 0] > 0.5},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_scans(options, read):
    def function(xs, W):
        ys, final = recurrence(xs * 2, W, **options)
        return (ys**2).mean(), final

    assert_agrees(function, random(6, 4, 5), random(5, 5, seed=1), read=read)


@pytest.mark.parametrize("lengths", [None, np.array([6, 0, 3, 1])])
def test_gradients_of_scans_inside(lengths):
    def loss(W, xs):
        return (recurrence(xs, W, lengths=lengths)[0] ** 2).sum()

    def penalty(W, xs):
        return (ts.value_and_grad(loss)(W, xs)[1] ** 2).sum()

    for function in (loss, penalty):
        assert_agrees(ts.value_and_grad(function), random(5, 5, seed=1), random(6, 4, 5))


@pytest.mark.parametrize("reverse", [False, True])
def test_noise_in_a_ragged_scan(reverse):
    def function(xs, lengths):
        step = lambda x, h: (h, h * x + ts.random.normal(h.shape))  # noqa: E731
        return ts.scan(step, xs, xs[0], lengths=lengths, reverse=reverse), ts.random.normal(())

    fast, xs = ts.compile(function), random(4, 2, 3)

    def check(*lengths):
        results = [outcome(each, (xs, np.array(lengths)))[0] for each in (fast, function)]
        for found, expected in zip(*results, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-6)

    check(4, 1)
    check(0, 4)
    with pytest.warns(ts.NotCompiledWarning, match="longest sequence"):
        check(3, 2)


def test_a_shared_input_of_a_scan_gets_its_gradient():
    def function(xs, clock):
        return ts.scan(lambda x, h: (h, ts.tanh(h * x[1] + x[0])), (xs, clock), xs[0])

    assert_agrees(function, random(6, 4, 5), random(6, 5, seed=1))


def test_a_result_that_is_not_read_gives_no_nan():
    x = ts.tensor([0.0, 1.0], requires_grad=True)
    ts.compile(lambda x: (ts.sqrt(x), (x * 3).sum()))(x)[1].backward()
    assert x.grad.tolist() == [3, 3]


def test_the_gradient_of_one_result_with_respect_to_another():
    def function(xs, W):
        ys = recurrence(xs, W)[0]
        return ys, (logits := ys @ W), ts.tanh(logits).sum()

    def gradients(function):
        ys, logits, loss = function(xs, W)
        first = ts.grad(loss + (ys**2).sum(), [ys, logits, W], create_graph=True)
        return [*first, ts.grad(loss, ys), ts.grad((first[0] ** 2).sum(), W), ts.grad(xs.sum(), ys)]

    xs, W, fast = random(6, 4, 5), random(5, 5, seed=1), ts.compile(function)
    for found, expected in zip(gradients(fast), gradients(function), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-10)
    with pytest.raises(RuntimeError, match=r"ts.grad\(loss, tensor\)"):
        fast(xs, W)[0].retain_grad()
    doubled, total = ts.compile(lambda: ((doubled := W * 2), doubled.sum()))()
    assert (ts.grad(total, doubled) == 1).all()


class LanguageModel(nn.Module):
    def __init__(self):
        self.embedding, self.output = nn.Embedding(7, 6), nn.Linear(8, 7)
        self.layer, self.dropout = nn.Recurrent(nn.LSTMCell(6, 8)), nn.Dropout(0.25)

    def forward(self, tokens, lengths=None):
        ys, _ = self.layer(self.embedding(tokens[:-1]), lengths=lengths)
        return ts.cross_entropy(self.output(self.dropout(ys)), tokens[1:])


def tokens(time, batch, seed=0):
    return np.random.default_rng(seed).integers(7, size=(time, batch))


def test_a_model_with_its_loss_is_one_native_call_each_way(lists):
    model = LanguageModel()
    assert_agrees(model, tokens(9, 4), parameters=model.parameters(), tolerance=2e-6)
    assert len(set(map(id, lists))) == 2
    assert [[type(step) is HostStep for step in each.steps] for each in lists] == [[False]] * 4


@pytest.mark.parametrize("lengths", [None, np.arange(20) * 3 % 41])
@pytest.mark.parametrize("cell", [nn.GRUCell, ts.cells.MinGRUCell, ts.cells.MambaCell])
def test_a_small_table_is_multiplied_once(cell, lengths, monkeypatch):
    layer, table = nn.Recurrent(cell(12, 5)).astype(float), random(9, 12)
    table.assign(np.where(np.arange(9)[:, None] == 8, np.nan, table.numpy()))  # never looked up,
    given = tokens(40, 20)
    if lengths is not None:  # or only as padding
        given[np.arange(40)[:, None] >= lengths] = 8

    def function(table):
        return layer(table[given], lengths=lengths)

    widths, of = [], Run.of
    monkeypatch.setattr(Run, "of", lambda s, *a: widths.append(s.body.step.xs[0].size) or of(s, *a))
    assert_agrees(function, table, parameters=layer.parameters(), tolerance=1e-10)
    assert widths[-1] == 1
    assert all(
        np.isfinite(g.numpy()).all() for g in ts.grad(function(table)[0].sum(), layer.parameters())
    )


@pytest.mark.parametrize("is_ragged", [False, True])
def test_other_lengths_and_batch_sizes_compile_nothing(is_ragged):
    fast = ts.compile(LanguageModel())
    fast(tokens(9, 4), np.arange(4) if is_ragged else None).backward()
    before = MachineCode.count
    for shape in [(12, 4), (10, 3), (5, 5)]:
        fast(tokens(*shape), np.arange(shape[1]) if is_ragged else None).backward()
    assert MachineCode.count == before


def test_arguments_parameters_and_modes_are_read_at_each_call():
    model = LanguageModel()
    fast, optimizer = ts.compile(model), ts.optim.SGD(model.parameters(), lr=0.5)
    for seed, lengths in enumerate([[8, 2, 0], [1, 8, 8], [3, 3, 3], [8, 8, 8]]):
        model.train(seed != 2)
        arguments = tokens(9, 3, seed), np.array(lengths)
        ts.seed(seed)
        expected = model(*arguments).item()
        ts.seed(seed)
        (loss := fast(*arguments)).backward()
        assert loss.item() == pytest.approx(expected, 1e-5)
        optimizer.step()


def test_python_runs_only_while_tracing(lists):
    fast = ts.compile(lambda x, scale=1, power=1: (x * scale) ** power)
    for scale, power in [(2, 2), (3, 2), (2, 2), (2, 3)]:
        assert fast(ts.tensor(2.0), scale, power=power).item() == (2 * scale) ** power
    assert lists[0] is lists[2]
    assert len(set(map(id, lists))) == 3


def test_results_outlive_later_calls():
    x = random(300, 300)
    fast = ts.compile(lambda x: ts.exp(x @ x / 300))
    first, second = fast(x), fast(x * 0)
    assert (second.numpy() == 1).all()
    np.testing.assert_allclose(first.numpy(), ts.exp(x @ x / 300).numpy())
    for _ in range(2):  # and so do their residuals
        np.testing.assert_allclose(
            ts.grad(first.sum(), x).numpy(), ts.grad(ts.exp(x @ x / 300).sum(), x).numpy()
        )


def test_the_traced_run_is_freed_before_the_launches_start(monkeypatch):
    clear_caches()
    made, alive, forward, run = [], [], Scan.forward, LaunchList.run

    def noting(*arguments):
        made.append(weakref.ref((found := forward(*arguments))[1]))
        return found

    monkeypatch.setattr(Scan, "forward", noting)
    monkeypatch.setattr(LaunchList, "run", lambda *a: alive.append(made[0]()) or run(*a))
    ts.compile(lambda x, W: recurrence(x, W)[0].sum())(random(6, 4, 5), random(5, 5))
    assert alive == [None]


def test_a_name_that_the_package_loads_on_first_use_is_no_change():
    program = "import tinygrad_seq as ts; f = lambda m, x: m.jvp(m.tanh, (x,), (x,));"
    program += "ts.compile(lambda x: f(ts, x))(ts.ones(3))"
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


def test_a_mask_that_is_closed_over_may_change():
    lengths = ts.tensor([2, 2])

    def loss(scale):
        xs, state = ts.ones((2, 2, 1), float), ts.zeros((2, 1), float)
        return ts.scan(lambda x, h: (h, h + x * ts.sqrt(scale)), xs, state, lengths=lengths)[
            1
        ].sum()

    fast = ts.compile(ts.value_and_grad(loss))
    assert fast(ts.tensor([[4.0], [4.0]]))[1].tolist() == [[0.5], [0.5]]
    lengths.assign([1, 0])
    assert fast(ts.tensor([[4.0], [0.0]]))[1].tolist() == [[0.25], [0]]


def test_a_result_that_the_gradient_does_not_need():
    def function(xs, shared):
        def loss(xs):
            step = lambda x, s: (None, (s[0] + x, s[1] * 2))  # noqa: E731
            return sum(part.sum() for part in ts.scan(step, xs, (xs[0], shared))[1])

        return ts.value_and_grad(loss)(xs)

    assert_agrees(function, random(6, 4, 5), random(3))


def test_threads_share_a_compiled_function():
    fast, found = ts.compile(lambda x, W: recurrence(x, W)[0].sum()), {}

    def work(seed):
        x, W = random(50, 4, 5, seed=seed), random(5, 5, seed=seed)
        expected = ts.grad(recurrence(x, W)[0].sum(), W).numpy()
        found[seed] = all(np.allclose(ts.grad(fast(x, W), W).numpy(), expected) for _ in range(20))

    workers = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, workers))
    assert found == {0: True, 1: True, 2: True}


def test_a_long_float32_sum_stays_accurate():
    x = ts.full((1_000_000, 2), 0.1, np.float32)
    totals, total = ts.compile(lambda x: (x.sum(0), x.max(1).sum()))(x)
    np.testing.assert_allclose([*totals.tolist(), total.item()], 100_000, rtol=1e-6)


def test_a_bad_index_raises_at_every_call():
    fast = ts.compile(lambda table, index: table[index].sum())
    assert fast(ts.ones((5, 2)), np.array([1, -1])).item() == 4
    with pytest.raises(IndexError, match="7 is out of range"):
        fast(ts.ones((5, 2)), np.array([1, 7]))
    assert fast(ts.ones((5, 2)), np.array([0, 4])).item() == 4


def test_a_later_call_fails_as_the_plain_one_does():
    def function(xs, lengths):
        return recurrence(xs + ts.random.normal(()), ts.ones((1, 1)), lengths=lengths)

    def failure(function):
        function(ts.ones((2, 1, 1)), np.array([2]))
        ts.seed(0)
        with pytest.raises(ValueError, match="expected lengths= from 0 to 2") as caught:
            function(ts.ones((2, 1, 1)), np.array([3]))
        return "recurrence" in [each.name for each in caught.traceback], ts.random.normal(()).item()

    assert failure(ts.compile(function)) == failure(function)


def test_it_works_inside_steps_and_other_transformations():
    W, x = random(5, 5), random(6, 4, 5, seed=1)

    def square(v):
        return ts.tanh(v @ W) ** 2

    for use in (
        lambda f: ts.scan(lambda x, h: (h, f(x + h)), x, x[0])[0],
        lambda f: ts.vmap(f)(x),
        lambda f: ts.jacobian(f, x[0, 0]),
        lambda f: ts.compile(lambda x: f(x) * 2)(x),
        lambda f: ts.grad((ts.grad(f(x).sum(), W, create_graph=True) ** 2).sum(), W),
        lambda f: ts.grad((ts.value_and_grad(lambda x: f(x).sum())(x)[1] ** 2).sum(), W),
    ):
        for _ in range(2):
            np.testing.assert_allclose(use(ts.compile(square)).numpy(), use(square).numpy())
            W.assign(W * 0.9)


def test_the_tools_see_inside():
    W, xs = random(5, 5), random(3, 2, 5, seed=1)
    fast = ts.compile(lambda xs, W: ts.exp(recurrence(xs, W)[0]).named("grown").sum())
    fast(xs, W)
    assert ts.gradcheck(fast, xs, W)
    assert all(word in ts.viz.draw(fast(xs, W))._repr_svg_() for word in ("tanh", "grown"))
    with ts.record() as seen:
        fast(xs, W)
    assert seen.values["grown"].shape == xs.shape


def test_explain_counts_the_launches_or_gives_the_obstacle():
    W, xs = random(5, 5), random(3, 2, 5, seed=1)
    fast = ts.compile(lambda lengths: recurrence(xs, W, lengths=lengths)[0].sum())
    text = ts.explain(lambda: fast(np.array([3, 1]))).text
    for part in ("native launches", "Started from Python: scan_gradient", "at each step"):
        assert part in text
    explanation = ts.explain(lambda: ts.compile(lambda x: x * x.sum().item())(xs))
    assert not explanation.compiled
    assert "reads a tensor's values" in explanation.text


def test_a_compiled_module_is_that_module():
    class Outer(nn.Module):
        def __init__(self):
            self.inner = ts.compile(nn.Linear(2, 3))

    assert [path for path, _ in Outer().named_parameters()] == ["inner.W", "inner.b"]
    layer, x = nn.Linear(2, 3), ts.ones(2)
    fast = ts.compile(ts.compile(layer))
    assert isinstance(fast, nn.Linear)
    assert repr(fast) == repr(layer)
    layer.b = nn.Parameter(np.ones(3, np.float32))
    for twin in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert type(twin) is type(fast)
        assert (twin.W is layer.W) == (twin is fast)
        np.testing.assert_allclose(twin(x).numpy(), layer(x).numpy(), rtol=1e-6)


def test_copies_are_apart_from_the_original():
    layer, x = nn.Linear(2, 3), ts.zeros(2)
    layer.b.assign(0)
    copy.copy(ts.compile(layer)).b = nn.Parameter(np.ones(3, np.float32))
    twin, method = copy.deepcopy((layer, ts.compile(layer.forward)))
    twin.b.assign(2)
    assert (layer(x).tolist(), method(x).tolist()) == ([0] * 3, [2] * 3)


def test_it_decorates_methods():
    class Scaler(nn.Module):
        def __init__(self, factor):
            self.factor = factor

        @ts.compile
        def forward(self, x):
            return x * self.factor

    assert [Scaler(n)(ts.tensor(2.0)).item() for n in (3, 4, 3)] == [6, 8, 6]


SCALE, LOG = ts.tensor(3.0), []


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * 3 if x > 0 else x, r"test_compile.py.*\n.*To compile it"),
        (lambda x: LOG.append(1) or x * 3, "changes"),
        (lambda x: x * SCALE.item(), "reads the values of a tensor"),
        (lambda x: x * 3 * ts.sequence_mask(x.astype(int)[None]).all(), r"len\(xs\)"),
        (lambda x: x * 3 * ts.ones((), requires_grad=True), "make the parameter outside"),
        (lambda x: (x * 3, {x}), "returns an object of the class `set`"),
    ],
)
def test_what_cannot_compile_runs_as_written_and_says_so(function, cause):
    fast = ts.compile(function)
    for _ in range(2):
        x = ts.tensor(2.0, requires_grad=True)
        with pytest.warns(ts.NotCompiledWarning, match=f"(?s){cause}") as caught:
            flatten(fast(x))[0][0].backward()
        assert (x.grad.item(), caught[0].filename) == (3, __file__)


def test_a_function_that_keeps_failing_is_seldom_traced(monkeypatch):
    traces, run = [], Capture.run
    monkeypatch.setattr(Capture, "run", lambda *a: traces.append(1) or run(*a))
    fast = ts.compile(lambda x: x * 3 if x > 0 else x)
    with pytest.warns(ts.NotCompiledWarning) as caught:
        assert [fast(ts.tensor(n % 2 - 0.5)).item() for n in range(100)] == [-0.5, 1.5] * 50
    assert len(caught) == 100
    assert len(traces) < 15


def test_numbers_and_names_come_back():
    fast = ts.compile(lambda x: (len(x), (x * 2).named("twice"), "text", x.sum()))
    for size in (2, 2, 3):
        count, twice, text, total = fast(ts.ones(size))
        assert (count, twice.name, text, total.item()) == (size, "twice", "text", size)


def test_gradients_that_are_switched_on_inside_are_kept():
    x = ts.tensor(2.0, requires_grad=True)
    with ts.no_grad(), pytest.warns(ts.NotCompiledWarning, match="under no_grad"):
        y = ts.compile(ts.enable_grad(lambda x: x * x))(x)
    assert ts.grad(y, x).item() == 4


def test_a_number_that_never_stays_the_same_is_reported():
    fast = ts.compile(lambda x, rate: x * rate)
    with pytest.warns(ts.NotCompiledWarning, match=r"np.array\(rate\)"):
        assert [fast(ts.tensor(1.0), n / 4).item() for n in range(12)] == [n / 4 for n in range(12)]
    assert [fast(ts.tensor(1.0), np.array(n / 4)).item() for n in range(12)][-1] == 2.75


@pytest.mark.parametrize("wrong", [3, nn.Linear])
def test_it_wants_a_function(wrong):
    with pytest.raises(TypeError, match="a function or a module"):
        ts.compile(wrong)


def test_a_long_chain_of_elementwise_operations():
    def function(x):
        for _ in range(1200):
            x = -x
        return x.sum(0)

    assert_agrees(function, random(3, 4))


def test_a_gradient_that_is_differentiated_again_is_computed_once(monkeypatch):
    def penalty(W, xs):
        return (ts.value_and_grad(lambda xs: recurrence(xs, W)[0].sum())(xs)[1] ** 2).sum()

    function, arguments = ts.value_and_grad(penalty), (random(5, 5), random(6, 4, 5, seed=1))
    assert_agrees(function, *arguments)
    fast, scans, of = ts.compile(function), [], Run.of
    monkeypatch.setattr(Run, "of", lambda *given: scans.append(given[3:]) or of(*given))
    with ts.no_grad():
        fast(*arguments)
    assert sum(map(bool, scans)) == 2  # those that were recorded: one each way in time
