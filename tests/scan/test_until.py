"""`until=`, against the scan whose mask says the same."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.scan.helpers import assert_close, leaf, loss_of, normal
from tinygrad_seq import nn
from tinygrad_seq.compiler.runtime import run

pytestmark = pytest.mark.filterwarnings("error")
LENGTH, LIMITS = 70, np.array([3, 37, 20])
W = leaf(2, 2)
XS, H = leaf(LENGTH, 3, 2), leaf(3, 2)
START = (H, np.zeros(3, int))
HOLES = normal(LENGTH, 3) > -1
OPTIONS = {
    "plain": {},
    "lengths": {"lengths": np.array([50, 25, 0])},
    "reversed lengths": {"lengths": np.array([50, 25, 21]), "reverse": True},
    "reverse": {"reverse": True, "checkpoint": True},
    "mask": {"mask": HOLES},
    "resets": {"resets": np.arange(LENGTH)[:, None] == [1, 5, 40]},
}
WITH_GAPS = "mask", "reversed lengths"  # steps that only ended rows have, and that still draw


def counting(x, state):
    h = ts.tanh(x + state[0] @ W)
    return h, (h, state[1] + 1)


def noisy(x, state):
    return counting(x + ts.random.normal(x.shape, dtype=np.float64), state)


def mixing(x, state):
    return counting(x - state[0].mean(0), state)


def at_limit(state):
    return state[1] >= LIMITS


def as_a_mask(lengths=None, mask=None, resets=None, reverse=False, checkpoint=False):
    real = np.ones((LENGTH, 3), bool) if mask is None else mask.copy()
    if lengths is not None:
        real &= np.arange(LENGTH)[:, None] < lengths
    for row, limit in enumerate(LIMITS):
        count = 0
        for time in range(LENGTH)[:: -1 if reverse else 1]:
            real[time, row] &= count < limit
            if real[time, row]:
                count = 1 if resets is not None and resets[time, row] else count + 1
    return {"mask": real, "resets": resets, "reverse": reverse}


def outcome(step, **options):
    """The results, two orders of gradients, and the next random number."""
    ts.seed(3)
    results = ts.scan(step, XS, START, **options)
    first = ts.grad(loss_of(results), [W, XS, H], create_graph=True)
    return results, first, ts.grad(loss_of(first), [W, XS, H]), ts.random.uniform(())


@pytest.mark.parametrize(
    ("step", "name"),
    [(counting if name in WITH_GAPS else noisy, name) for name in OPTIONS]
    + [(mixing, "plain"), (mixing, "reversed lengths")],
)
def test_it_means_the_mask_of_the_steps_before_each_end(step, name, compile):
    found = outcome(step, until=at_limit, compile=compile, **OPTIONS[name])
    assert_close(found, outcome(step, compile=False, **as_a_mask(**OPTIONS[name])))
    with ts.no_grad():
        ts.seed(3)
        results = ts.scan(step, XS, START, until=at_limit, compile=compile, **OPTIONS[name])
    assert_close((results, ts.random.uniform(())), (found[0], found[3]))


@pytest.mark.parametrize("name", WITH_GAPS)
def test_compiled_code_draws_as_the_plain_loop_does(name):
    assert_close(
        *[outcome(noisy, until=at_limit, compile=c, **OPTIONS[name]) for c in (True, False)]
    )


@pytest.mark.parametrize("lengths", [None, np.array([2, 60, 30])])
def test_a_single_boolean_ends_every_row(lengths, compile):
    found = outcome(noisy, until=lambda s: s[1].max() >= 19, lengths=lengths, compile=compile)
    expected = np.minimum(np.full(3, LENGTH) if lengths is None else lengths, 19)
    assert_close(found, outcome(noisy, lengths=expected, compile=False))


def newton(target, **options):
    def step(_, x):
        return x, (x + target / x) / 2

    def converged(x):
        return abs(x * x - target) < 1e-12

    return ts.scan(step, None, target + 1, 40, until=converged, **options)[1]


def test_the_plain_loop_stops_when_the_last_row_ends():
    calls = []

    def step(x, state):
        calls.append(1)
        return counting(x, state)

    ts.scan(step, XS, START, until=at_limit, compile=False)
    assert len(calls) == 37
    ts.scan(step, XS, START, until=at_limit, lengths=[70, 5, 70], compile=False)
    assert len(calls) == 37 + 20


def test_compiled_code_runs_few_steps_past_the_end_and_keeps_rows_apart(monkeypatch):
    scans, of = [], run.Run.of
    monkeypatch.setattr(run.Run, "of", lambda scan, *rest: scans.append(scan) or of(scan, *rest))
    ys, (_, count) = ts.scan(lambda _, s: counting(1, s), None, START, 10**6, until=at_limit)
    assert count.tolist() == LIMITS.tolist()
    assert ys.shape == (10**6, 3, 2)
    assert [(each.length, each.rows) for each in scans] == [(16, 3), (16, 3), (32, 3), (37, 3)]


def test_steps_after_the_end_make_no_bad_index_and_no_nan(compile):
    table, left = leaf(40), ts.tensor(LIMITS - 0.5, np.float64, requires_grad=True)

    def step(_, state):
        left, at = state
        return ts.sqrt(left) * table[at], (left - 1, at + 1)

    start = left, 40 - LIMITS
    ys, _ = ts.scan(step, None, start, 60, until=lambda s: s[0] < 0, compile=compile)
    expected, _ = ts.scan(step, None, start, 60, lengths=LIMITS, compile=False)
    assert_close(*[(y, ts.grad(loss_of(y), [table, left])) for y in (ys, expected)])


def test_it_works_inside_the_transformations_and_a_step():
    targets = ts.tensor([2.0, 900.0, 0.3], np.float64)
    roots = ts.sqrt(targets)
    assert_close(ts.vmap(newton)(targets), roots)
    assert_close(ts.jvp(newton, (targets,), (np.ones(3),)), (roots, 0.5 / roots), 1e-8)
    assert_close(ts.hessian(newton, targets[0]), -0.25 / roots[0] ** 3, 1e-8)
    ys, _ = ts.scan(
        lambda x, s: (newton(x), s), ts.stack([targets, 4 * targets]), None, compile=True
    )
    assert_close(ys, ts.stack([roots, 2 * roots]))


def test_a_trace_cannot_stand_for_a_number_of_draws_that_varies():
    def walk(limit, **options):
        def step(_, x):
            return None, x + ts.random.uniform((), dtype=np.float64)

        return ts.scan(step, None, limit * 0, 50, until=lambda x: x > limit, **options)[1]

    limits = ts.tensor([2.0, 9.0, 4.0], np.float64)
    expected = ts.stack([walk(each, compile=False) for each in limits])
    for options in ({}, {"compile": False}):
        ts.seed(0)
        with pytest.warns(ts.NotCompiledWarning, match="until="):
            assert_close(ts.vmap(lambda x, o=options: walk(x, **o))(limits), expected)


def test_the_guards_cover_until():
    def counts(limit):
        return ts.scan(counting, XS, START, until=lambda s: s[1] >= limit)[1][1].tolist()

    assert [counts(limit) for limit in (2, 5, 2)] == [[2] * 3, [5] * 3, [2] * 3]
    assert ts.scan(counting, XS, START)[1][1].tolist() == [LENGTH] * 3
    seen = []
    with pytest.warns(ts.NotCompiledWarning):
        ts.scan(counting, XS, START, until=lambda s: seen.append(1) or at_limit(s))
    assert len(seen) == 37


@pytest.mark.parametrize(
    ("until", "message"),
    [
        (3, "a function of the state"),
        (lambda s: s[0] > 0, "one boolean for each row"),
        (lambda s: s[1], "of int64"),
        (lambda s: None, "one boolean for each row"),
        (lambda s: s[0][0] > 0, "gave 2 booleans"),
    ],
)
def test_a_bad_until_is_explained(until, message, compile):
    with pytest.raises((TypeError, ValueError), match=message):
        ts.scan(counting, XS, START, until=until, compile=compile)


def test_a_scan_of_no_steps():
    ys, _ = ts.scan(counting, XS[:0], START, until=at_limit)
    assert ys.shape == (0, 3, 2)


@pytest.mark.parametrize(
    ("make", "top"),
    [
        (lambda: nn.Recurrent(nn.GRUCell(2, 4)), lambda h: h),
        (lambda: nn.LSTM(2, 4, num_layers=2, batch_first=True), lambda s: s[0][-1]),
        (lambda: nn.Stack(nn.Recurrent(nn.RNNCell(2, 3)), nn.GRU(3, 4)), lambda s: s[1][0]),
    ],
)
def test_a_layer_shows_until_its_whole_state(make, top, compile):
    layer = make().astype(np.float64)
    xs = ts.swapaxes(XS, 0, 1) if layer.batch_first else XS
    watched = np.moveaxis(layer(xs, compile=False)[0].numpy()[..., 0], layer.batch_first, 0)
    levels = watched[:30].max(0) - 1e-9
    lengths = (watched > levels).argmax(0) + 1
    assert len(set(lengths)) > 1
    found = layer(xs, until=lambda state: top(state)[:, 0] > levels, compile=compile)
    expected = layer(xs, lengths=lengths, compile=False)
    assert_close(*[(r, ts.grad(loss_of(r), layer.parameters())) for r in (found, expected)])


def test_a_bidirectional_layer_refuses():
    with pytest.raises(TypeError, match="bidirectional"):
        nn.GRU(2, 4, bidirectional=True)(XS, until=lambda h: h[0, :, 0] > 0)


@pytest.mark.parametrize("batch", [0, 1, 3])
@pytest.mark.parametrize("masked", [False, True])
def test_a_state_whose_dtype_settles_in_any_batch(batch, masked):
    rate, xs = leaf(1, dtype=np.float32), 1 + normal(40, batch) ** 2

    def step(x, total):
        return (total, x > 2), total + x * (1 + rate**2)

    options = {"until": lambda total: total > 45, "lengths": np.full(batch, 30) if masked else None}
    found = [ts.scan(step, xs, np.zeros(batch, int), compile=c, **options) for c in (True, False)]
    assert_close(*[(r, ts.grad(loss_of(r), rate) if batch else None) for r in found], 1e-5)


def test_rows_that_end_under_vmap_and_jvp_with_lengths():
    def run(w, **options):
        def step(x, state):
            h = ts.tanh(x + state[0] @ w)
            return h, (h, state[1] + 1)

        return ts.scan(step, XS, START, until=at_limit, lengths=[50, 25, 0], **options)[0]

    weights = ts.stack([W, -W])
    found, expected = ts.vmap(run)(weights), ts.stack([run(w, compile=False) for w in weights])
    assert_close(*[(ys, ts.grad(loss_of(ys), W)) for ys in (found, expected)])
    direction = normal(2, 2)
    tangent = loss_of(ts.jvp(run, (W,), (direction,))[1])
    assert_close(tangent, (ts.grad(loss_of(run(W)), W) * direction).sum())
