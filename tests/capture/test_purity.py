"""An impure step gives the loop's result with one warning. A pure one compiles."""

import argparse
import collections
import contextlib
import ctypes
import datetime
import functools
import importlib
import io
import itertools
import logging
import math
import os
import pathlib
import queue
import random
import sys
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special

import tinygrad_seq as ts
from tests.capture.impure_steps import IMPURE, Clock, _bump, counting, executed
from tinygrad_seq import nn, optim
from tinygrad_seq.capture import walk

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
def test_an_impure_step_is_refused_after_one_ordinary_step(name):
    def after(first):
        ts.seed(0)
        step = IMPURE[name]()
        first(step)
        return run(step, False)

    def refused(step):
        with pytest.raises(ts.CompileError):
            run(step, True)

    np.testing.assert_array_equal(after(refused), after(lambda step: run(step, False, XS[:1])))


CANNOT_BE_COPIED = [
    "bound_next",
    "context_variable",
    "generator",
    "itertools_count",
    "memory_view",
    "module_imported_in_the_step",
    "numpy_module",
    "python_imported_in_the_step",
    "queue",
    "read_only_mapping",
    "thread_local",
    "weak_proxy",
    "weak_reference",
]


@pytest.mark.parametrize("name", sorted(IMPURE.keys() - CANNOT_BE_COPIED))
def test_a_scan_of_no_steps_leaves_no_mark(name):
    expected = two_calls(IMPURE[name], False)[0]
    ts.seed(0)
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
    assert_warns_and_loops(lambda: counting(lambda t=ones.clone(): t.add_(1)[0]))  # noqa: B008


def test_a_progress_bar_counts_every_step():
    from tqdm import tqdm

    with tqdm(file=io.StringIO()) as bar, pytest.warns(ts.NotCompiledWarning):
        run(noisy(lambda: float(bar.update() is None)))
        assert bar.n == len(XS)


def _c_counter():
    count = ctypes.c_int()
    return lambda: setattr(count, "value", count.value + 1) or count.value


def _shown():
    class Shown:
        def __repr__(self):
            return str(time.perf_counter_ns())

    return lambda shown=Shown(): float(repr(shown)) % 10**6  # noqa: B008


def _queue():
    numbers = queue.SimpleQueue()
    for n in range(99):
        numbers.put(n)
    return lambda: numbers.get()


HIDDEN = {
    "clock": lambda: lambda: time.perf_counter_ns() % 10**6,
    "entropy": lambda: lambda: int.from_bytes(os.urandom(3)),
    "system_random": lambda: random.SystemRandom().random,
    "fresh_generator": lambda: lambda: np.random.default_rng().normal(),
    "fresh_generator_by_name": lambda: lambda new=np.random.default_rng: new().normal(),
    "file": lambda: lambda f=io.StringIO("\n".join("123456789")): float(f.readline()),  # noqa: B008
    "c_memory": _c_counter,
    "large_array": lambda: lambda a=np.zeros(10**6): np.add(a[5:6], 1, a[5:6])[0],  # noqa: B008
    "long_list": lambda: list(range(20_000)).pop,
    "inside_a_long_list": lambda: lambda a=[[0] for _ in range(20_000)]: _bump(a[777]),
    "iterator": lambda: lambda it=iter(range(99)): it.__next__(),  # noqa: B008
    "queue": _queue,
    "python_as_a_ufunc": lambda: lambda f=np.frompyfunc(lambda _, c=Clock(): c(), 1, 1): f(0),  # noqa: B008
    "repr": _shown,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_state_gives_a_value_at_each_step_even_after_a_pure_twin(name):
    source = HIDDEN[name]()
    scale = types.SimpleNamespace(value=0.0)

    def step(x, h):
        return x * 0 + np.float64(scale.value and source()) % 997, h

    run(step, True)
    scale.value = 1.0
    with pytest.warns(ts.NotCompiledWarning):
        assert len(set(run(step)[:, 0, 0])) > len(XS) // 2


def test_a_coin_is_tossed_at_each_step():
    def step(x, h):
        return x * (np.random.default_rng().random() < 0.9), h

    with pytest.warns(ts.NotCompiledWarning, match="default_rng"):
        assert 0 < run(step, xs=np.ones((400, 2, 3))).mean() < 1


def test_a_full_deque_gets_the_real_values():
    recent = collections.deque(range(20_000), 20_000)
    with pytest.warns(ts.NotCompiledWarning, match="changes a deque"):
        run(lambda x, h: (recent.append(x) or x, h))
    np.testing.assert_array_equal(ts.stack(list(recent)[-len(XS) :]), XS)
    assert recent[0] == len(XS)


def test_a_cached_mask_is_drawn_once():
    mask = functools.lru_cache(lambda: ts.random.bernoulli(0.5, (2, 3)))
    step = noisy(mask)
    with pytest.warns(ts.NotCompiledWarning):
        first = run(step)
    np.testing.assert_allclose(first, (XS + mask().numpy()).cumsum(0), atol=1e-5)
    np.testing.assert_allclose(run(step, True), first, atol=1e-5)


def test_print_and_logging_show_the_values_of_each_step(capsys, caplog):
    logger, xs = logging.getLogger("steps"), np.arange(3.0)
    for show in (lambda x: print(x), lambda x: logger.error("%s", x), lambda x: print("step")):
        with pytest.warns(ts.NotCompiledWarning):
            ts.scan(lambda x, h, show=show: (show(x), h), xs, None)
    shown = [f"tensor({n}., name='x[{n}]')" for n in range(3)]
    assert capsys.readouterr().out.splitlines() == shown + ["step"] * 3
    assert caplog.messages == shown


def test_what_is_switched_off_does_not_count(capsys):
    logger, options = logging.getLogger("switched"), types.SimpleNamespace(verbose=False)

    def step(x, h):
        logger.debug("a step")
        if options.verbose:
            print("at", time.time())
        return (h + x,) * 2

    run(step, True)
    for switch in (
        lambda on: logger.setLevel(1 if on else 30),
        functools.partial(setattr, options, "verbose"),
    ):
        switch(True)
        with pytest.warns(ts.NotCompiledWarning):
            run(step)
        switch(False)
        run(step, True)
    assert capsys.readouterr().out.count("at") == len(XS)


@contextlib.contextmanager
def meanwhile(change):
    """Call `change` in the middle of each step, as a signal handler or another thread might."""

    def profile(frame, event, argument):
        if event == "call" and frame.f_code is ts.tanh.__code__:
            change()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_a_request_to_stop_is_not_erased():
    args = argparse.Namespace(leak=0.5, stop=False)
    with meanwhile(lambda: setattr(args, "stop", True)):
        run(lambda x, h: (ts.tanh(args.leak * h + x),) * 2, True)
    assert args.stop


@pytest.mark.parametrize("is_named", [False, True])
def test_a_loaders_position_is_not_put_back(is_named):
    class Trainer:
        position, ticks = 0, itertools.count(1)

        def advance(self):
            self.position += 1
            assert self.position == next(self.ticks)

        def plain(self, x, h):
            return (ts.tanh(h + x),) * 2

        def naming(self, x, h):
            return (ts.tanh(h + x + 0 * self.position),) * 2

    trainer = Trainer()
    with meanwhile(trainer.advance), warnings.catch_warnings():
        warnings.simplefilter("ignore" if is_named else "error")
        found = run(trainer.naming if is_named else trainer.plain)
    trainer.advance()
    np.testing.assert_allclose(found, run(trainer.plain, False), atol=1e-6)


def test_a_weight_that_another_thread_updates_meanwhile_is_not_frozen():
    gain = ts.ones(3)

    def step(x, h):
        return ts.tanh(x) * gain, h

    def update():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(gain.assign, 2.0).result()

    with meanwhile(update):
        run(step, True)
    gain.assign(3.0)
    np.testing.assert_allclose(run(step, True), 3 * np.tanh(XS), rtol=1e-5)


def test_a_rule_that_keeps_notes_gets_only_real_gradients():
    class Noting(ts.Function):
        def forward(self, x):
            return x

        def backward(self, grad, out, x):
            notes.append(float(grad.sum()))
            return grad

    notes, xs = [], ts.tensor(XS, requires_grad=True)
    with pytest.warns(ts.NotCompiledWarning, match="Function that uses `append`"):
        ys, _ = ts.scan(lambda x, h: (Noting()(x), h), xs, None)
    (2 * ys).sum().backward()
    assert notes == [12] * len(XS)


def test_an_error_that_the_step_would_catch():
    def step(index, h):
        try:
            return ts.arange(3)[index], h
        except IndexError:
            return ts.tensor(-1), h

    with pytest.warns(ts.NotCompiledWarning, match="catch"):
        assert ts.scan(step, np.array([0, 2, 7]), None)[0].tolist() == [0, 2, -1]


def test_noise_only_in_training_is_seen_after_compiling_without_it():
    class Noisy(nn.Cell):
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def forward(self, x, h):
            h = h + x + (self.rng.normal() if self.training else 0.0)
            return h, h

    cell = Noisy()
    run(cell.eval(), True)
    with pytest.warns(ts.NotCompiledWarning, match="numpy.Generator"):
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
    found = walk.Walk(cell)
    assert not found.doubts
    assert len(found.objects) < 100


def test_what_a_step_does_not_name_is_not_looked_at():
    from tqdm import tqdm

    with tqdm(file=io.StringIO()) as bar:
        assert_ignores_company(bar, logging.getLogger(), np.zeros(10**7), os, np.random)


@pytest.mark.peer
def test_torch_modules_within_reach_do_no_harm():
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(3, 3))
    assert_ignores_company(module, torch)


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
    "unused_generators": lambda: (np.random.default_rng(), random.Random(), np.random.MT19937()),
    "settings": lambda: {"out": pathlib.Path("out"), "day": datetime.date.today()},
    "data_set": lambda: [(np.zeros(3), n) for n in range(100_000)],
    "wide_and_deep": lambda: [[[n] for n in range(200)] for _ in range(200)],
    "large_array": lambda: np.zeros(10**7),
    "nan": lambda: [np.full(3, np.nan), float("nan")],
    "strings_and_objects": lambda: (np.array(["a"]), np.array([None]), np.zeros(0)),
    "hostile": lambda: (Hostile(), HostileWithSlots()),
    "cycle": _cycle,
    "modules": lambda: (math, np, ts),
    "tensors": lambda: {"a": [ts.ones(3)], "b": {ts.ones(3)}},
}


@pytest.mark.parametrize("name", ODD)
def test_a_pure_step_that_names_something_odd_compiles(name):
    thing = ODD[name]()
    found = run(lambda x, h: (h + x * (thing is not None),) * 2, True)
    np.testing.assert_allclose(found, XS.cumsum(0), atol=1e-6)


IN_DOUBT = {
    "iterator": lambda: iter([1]),
    "modules": lambda: (os, pytest),
    "too_many_objects": lambda: [0] * (walk.MAX_OBJECTS + 1),
    "too_large_an_array": lambda: np.broadcast_to(0.0, (1 << 30,)),
}


@pytest.mark.parametrize("name", IN_DOUBT)
def test_a_step_that_names_something_in_doubt_runs_the_loop(name):
    thing = IN_DOUBT[name]()
    with pytest.warns(ts.NotCompiledWarning, match="the step uses"):
        found = run(lambda x, h: (h + x * (thing is not None),) * 2)
    np.testing.assert_allclose(found, XS.cumsum(0), atol=1e-6)


def test_pure_steps_that_call_libraries_compile():
    logger = logging.getLogger("quiet")

    def step(x, h):
        logger.debug("a step")
        local = [x, np.linalg.inv(np.eye(3))[0], scipy.special.gamma(0.5)]
        local.append(np.fft.fft(np.ones(3)).real)
        return (h + sum(local),) * 2

    np.testing.assert_allclose(run(step, True), run(step, False), atol=1e-5)


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Imports some source as a package that pip installed."""

    def load(name, source):
        (folder := tmp_path / "site-packages").mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(folder)
        return importlib.import_module(name)

    return load


def test_the_data_of_another_package_compiles_and_its_code_does_not(installed):
    source = """import random
class Settings:
    def __init__(self, **values): self._values = values
    def __getattr__(self, name): return self._values[name]
    def jitter(self): return random.random()
def noise(): return random.random()"""
    package = installed("settings_package", source)
    settings = package.Settings(gain=1.0)
    for settings._values["gain"] in 1.0, 2.0:
        found = run(lambda x, h: (x * settings.gain, h), True)
        np.testing.assert_array_equal(found, XS * settings.gain)
    for draw in (lambda: settings.jitter(), lambda: package.noise()):
        assert_warns_and_loops(lambda draw=draw: random.seed(0) or noisy(draw))


def test_an_installed_package_of_cells_compiles(installed):
    source = "import tinygrad_seq as ts\ndef step(x, h): return ts.tanh(x), h"
    np.testing.assert_allclose(run(installed("cell_package", source).step, True), np.tanh(XS), 1e-5)


def test_a_step_without_source_compiles():
    step = executed("def step(x, h):\n return switched(x, h, 0)")
    np.testing.assert_allclose(run(step, True), XS.cumsum(0), atol=1e-6)
