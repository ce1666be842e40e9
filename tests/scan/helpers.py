"""Comparing `scan` with a loop written out in the tests."""

import contextlib

import numpy as np

import tinygrad_seq as ts
from tinygrad_seq.tree import flatten


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def leaf(*shape, seed=0, scale=0.5, dtype=np.float64):
    return ts.tensor(scale * normal(*shape, seed=seed), dtype, requires_grad=True)


def sum_cell(x, h):
    return h + x, h + x


def python_loop(step, xs, state, reverse=False):
    ys = {}
    for time in range(len(flatten(xs)[0][0]))[:: -1 if reverse else 1]:
        ys[time], state = step(ts.tree_map(lambda x: x[time], xs), state)  # noqa: B023
    return ts.tree_map(lambda *y: ts.stack(y), *[ys[time] for time in sorted(ys)]), state


def loss_of(results):
    """A sum with a different weight for each element, so that no two mistakes cancel."""
    floats = [each for each in flatten(results)[0] if each.dtype.kind == "f"]
    return sum((each * normal(*each.shape, seed=n + 9)).sum() for n, each in enumerate(floats))


def with_gradients(run, wrt):
    ts.seed(5)
    results = run()
    return results, ts.grad(loss_of(results), wrt)


def assert_close(found, expected, tolerance=1e-10):
    """The same nesting, shapes, dtypes and values, none of them NaN."""
    (found, nesting), (expected, expected_nesting) = flatten(found), flatten(expected)
    assert nesting == expected_nesting
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(
            a.numpy(), b.numpy(), tolerance, tolerance, equal_nan=False, strict=True
        )


def assert_compiles_alike(step, xs, state, wrt, tolerance=1e-10, **options):
    found, expected = (
        with_gradients(lambda c=compile: ts.scan(step, xs, state, compile=c, **options), wrt)
        for compile in (True, False)
    )
    assert_close(found, expected, tolerance)


@contextlib.contextmanager
def threads(count):
    before = ts.get_num_threads()
    ts.set_num_threads(count)
    try:
        yield
    finally:
        ts.set_num_threads(before)
