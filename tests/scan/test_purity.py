"""An impure step gives the loop's result with one warning, or an error. A pure one compiles."""

import ctypes
import io
import logging
import os
import random
import time
import types
import warnings

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.scan.impure_steps import IMPURE, Clock, counting, executed
from tinygrad_seq import nn, optim
from tinygrad_seq.scan.purity import Snapshot

XS = np.random.default_rng(0).normal(size=(8, 2, 3)).astype(np.float32)


def run(step, compile=None, xs=XS):
    return ts.scan(step, xs, ts.zeros((2, 3)), compile=compile)[0].numpy()


def two_calls(make, compile):
    ts.seed(0)
    step = make()
    return [run(step, compile), run(step, compile)]


def assert_warns_and_loops(make):
    expected = two_calls(make, False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = two_calls(make, None)
    np.testing.assert_array_equal(found, expected)
    assert [each.category for each in caught] == [ts.NotCompiledWarning] * 2
    assert "To compile it" in str(caught[0].message)


@pytest.mark.parametrize("name", IMPURE)
def test_an_impure_step_warns_once_a_call_and_runs_the_loop(name):
    assert_warns_and_loops(IMPURE[name])


@pytest.mark.parametrize("name", IMPURE)
def test_refusing_an_impure_step_leaves_no_mark(name):
    expected = two_calls(IMPURE[name], False)[0]
    ts.seed(0)
    step = IMPURE[name]()
    with pytest.raises(ts.CompileError):
        run(step, True)
    np.testing.assert_array_equal(run(step, False), expected)


@pytest.mark.parametrize("name", ["attribute_of_a_cell", "tensor_assign", "numpy_generator"])
def test_a_scan_of_no_steps_leaves_no_mark(name):
    expected = two_calls(IMPURE[name], False)[0]
    step = IMPURE[name]()
    assert run(step, xs=XS[:0]).shape == (0, 2, 3)
    np.testing.assert_array_equal(run(step, False), expected)


def noisy(draw):
    return lambda x, h: (h + x + draw(),) * 2


@pytest.mark.peer
def test_scipy_draws_are_seen():
    from scipy import stats

    assert_warns_and_loops(lambda: np.random.seed(0) or noisy(lambda: stats.norm.rvs()))

    def frozen():
        distribution = stats.norm()
        distribution.random_state = np.random.default_rng(0)
        return noisy(lambda: distribution.rvs())

    assert_warns_and_loops(frozen)


@pytest.mark.peer
def test_torch_draws_are_seen():
    import torch

    def seeded(draw):
        torch.manual_seed(0)
        return noisy(draw)

    def own():
        generator = torch.Generator().manual_seed(0)
        return noisy(lambda: torch.rand(3, generator=generator).numpy())

    randn, dropout, ones = torch.randn, torch.nn.Dropout(), torch.ones(3)
    assert_warns_and_loops(lambda: seeded(lambda: torch.randn(3).numpy()))
    assert_warns_and_loops(lambda: seeded(lambda: randn(3).numpy()))
    assert_warns_and_loops(lambda: seeded(lambda: dropout(ones).numpy()))
    assert_warns_and_loops(own)
    with pytest.raises(ts.CompileError, match="PyTorch tensor"):
        run(counting(lambda: ones.add_(1)[0]))


def test_a_progress_bar_counts_every_step():
    from tqdm import tqdm

    with tqdm(file=io.StringIO()) as bar, pytest.warns(ts.NotCompiledWarning):
        run(noisy(lambda: float(bar.update() is None)))
        assert bar.n == len(XS)


def _c_counter():
    count = ctypes.c_int()
    return lambda: setattr(count, "value", count.value + 1) or count.value


HIDDEN = {
    "clock": lambda: lambda: time.perf_counter_ns() % 10**6,
    "entropy": lambda: lambda: int.from_bytes(os.urandom(3)),
    "system_random": lambda: random.SystemRandom().random,
    "fresh_generator": lambda: lambda: np.random.default_rng().normal(),
    "fresh_generator_by_name": lambda: lambda new=np.random.default_rng: new().normal(),
    "file": lambda: lambda lines=io.StringIO("1\n2\n3\n4\n"): float(lines.readline()),  # noqa: B008
    "c_memory": _c_counter,
    "large_array": lambda: lambda a=np.zeros(10**6): np.add(a, 1, out=a)[5],  # noqa: B008
    "long_list": lambda: list(range(20_000)).pop,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_what_cannot_be_undone_is_an_error_even_after_a_pure_twin(name):
    source = HIDDEN[name]()
    scale = types.SimpleNamespace(value=0.0)
    step = noisy(lambda: scale.value and source())
    run(step, True)
    scale.value = 1.0
    with pytest.raises(ts.CompileError, match="compile=False"):
        run(step)


def test_noise_only_in_training_is_seen_after_compiling_without_it():
    class Noisy(nn.Cell):
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def forward(self, x, h):
            h = h + x + (self.rng.normal() if self.training else 0.0)
            return h, h

    cell = Noisy()
    run(cell.eval(), True)
    with pytest.warns(ts.NotCompiledWarning, match="random generator"):
        np.testing.assert_array_equal(run(cell.train()), run(Noisy(), False))


def test_a_method_replaced_after_compiling_is_read_again():
    class Plain(nn.Cell):
        def forward(self, x, h):
            return h + x * 1.0, h + x * 1.0

    run(Plain(), True)
    step = counting(Clock())
    Plain.forward = lambda self, x, h: step(x, h)
    with pytest.raises(ts.CompileError, match="`_t`"):
        run(Plain(), True)


def test_gates_appended_to_a_list_are_the_real_ones():
    gates = []

    def step(x, h):
        gates.append(ts.sigmoid(x))
        return h, h + gates[-1]

    with pytest.warns(ts.NotCompiledWarning, match="changes a list"):
        run(step)
    np.testing.assert_allclose(ts.stack(gates).numpy(), 1 / (1 + np.exp(-XS)), rtol=1e-6)


def test_a_cache_filled_by_the_step_costs_one_warning():
    cache = {}

    def step(x, h):
        return (h + x * cache.setdefault("scale", 2.0),) * 2

    with pytest.warns(ts.NotCompiledWarning):
        first = run(step)
    np.testing.assert_allclose(run(step, True), first, rtol=1e-6)


@pytest.mark.parametrize(
    "use",
    [
        lambda t: t.numpy(),
        lambda t: t + 1,
        lambda t: t.sum(),
        lambda t: t @ ts.ones((3, 3)),
        lambda t: t.reshape(-1).item,
        lambda t: run(lambda x, h: (h + x + t,) * 2),
        lambda t: ts.scan(lambda x, h: (h + x,) * 2, XS, t),
    ],
)
def test_a_placeholder_that_leaked_raises(use):
    class Keep(logging.Handler):
        def emit(self, record):
            self.kept = record.args[0]

    logger, handler = logging.Logger("leak"), Keep()
    logger.addHandler(handler)
    run(lambda x, h: logger.error("%s", x) or (h + x,) * 2, True)
    with pytest.raises(ts.CompileError, match="was being traced"):
        use(handler.kept)


class Busy(nn.Cell):
    """A pure cell in the company of things that are large, changing or odd."""

    def __init__(self, *company):
        self.linear = nn.Linear(3, 3)
        self.optimizer = optim.Adam(self.parameters())
        self.company = company
        self.examples = [{"text": np.zeros(3)} for _ in range(20_000)]
        self.batches = iter(self.examples)
        self.myself = self

    def fit(self):
        np.random.shuffle(self.examples)
        return next(self.batches)

    def forward(self, x, h):
        for _ in range(2):
            h = ts.tanh(self.linear(x + h)) / np.sqrt(2) + ts.random.normal(3)
        return h, h


def assert_ignores_company(*company):
    cell = Busy(*company)
    run(cell, True)
    snapshot = Snapshot(cell)
    assert not snapshot.is_partial
    assert len(snapshot.watches) < 20


def test_what_a_step_does_not_name_is_not_looked_at():
    from tqdm import tqdm

    with tqdm(file=io.StringIO()) as bar:
        assert_ignores_company(bar, logging.getLogger(), np.zeros(10**7), os, np.random)


@pytest.mark.peer
def test_torch_modules_within_reach_do_no_harm():
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(3, 3))
    assert_ignores_company(module, torch)
    run(lambda x, h: (h + x @ module[0].weight.detach().numpy(),) * 2, True)


class Hostile:
    def __getattr__(self, name):
        raise KeyError(name)

    def __eq__(self, other):
        raise TypeError("no comparison")

    __hash__ = None


class HostileWithSlots:
    __slots__ = ()
    __getattr__ = Hostile.__getattr__


def _cycle():
    items = []
    items.append(items)
    return items


ODD = {
    "logger": lambda: logging.getLogger("odd"),
    "optimizer": lambda: optim.Adam(nn.Linear(3, 3).parameters()),
    "data_set": lambda: [(np.zeros(3), n) for n in range(100_000)],
    "wide_and_deep": lambda: [[[n] for n in range(200)] for _ in range(200)],
    "large_array": lambda: np.zeros(10**7),
    "nan": lambda: [np.full(3, np.nan), float("nan")],
    "strings_and_objects": lambda: (np.array(["a"]), np.array([None]), np.zeros(0)),
    "unused_generators": lambda: (np.random.default_rng(), random.Random(), np.random.MT19937()),
    "unused_iterator": lambda: iter([1]),
    "hostile": lambda: (Hostile(), HostileWithSlots()),
    "cycle": _cycle,
    "modules": lambda: (os, np, ts, pytest),
    "tensors": lambda: {"a": [ts.ones(3)], "b": {ts.ones(3)}},
}


@pytest.mark.parametrize("name", ODD)
def test_a_pure_step_that_names_something_odd_compiles(name):
    thing = ODD[name]()
    found = run(lambda x, h: (h + x * (thing is not None),) * 2, True)
    np.testing.assert_allclose(found, XS.cumsum(0), atol=1e-6)


def test_pure_steps_that_call_libraries_compile():
    logger = logging.getLogger("quiet")

    def step(x, h):
        logger.debug("a step")
        local = [x, np.random.default_rng(0).normal(size=3)]
        local.append(np.fft.fft(np.ones(3)).real)
        return (h + sum(local),) * 2

    np.testing.assert_allclose(run(step, True), run(step, False), atol=1e-5)


def test_a_step_without_source_compiles():
    step = executed("def step(x, h):\n return switched(x, h, 0)")
    np.testing.assert_allclose(run(step, True), XS.cumsum(0), atol=1e-6)
