"""Comparing a compiled scan with the plain loop."""

import numpy as np

import tinygrad_seq as ts
from tinygrad_seq.capture.trace import Trace
from tinygrad_seq.scan.steps import as_graph, flattened


def assert_agree(found, expected, tolerance):
    """For arrays by name. `tolerance` is relative to an array's largest magnitude, or to 1."""
    assert found.keys() == expected.keys(), f"expected {list(expected)}, but got {list(found)}"
    for name, wanted in expected.items():
        assert np.isfinite(wanted).all(), f"{name} is not finite in the plain loop"
        if wanted.dtype.kind == "f":
            limit = tolerance * np.abs(wanted).max(initial=1)
            np.testing.assert_allclose(found[name], wanted, 0, limit, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(found[name], wanted, name, strict=True)


def leaf(*shape, dtype=np.float64):
    """A random tensor that needs a gradient."""
    return ts.tensor(ts.random.uniform(shape, -1, 1, dtype).numpy(), requires_grad=True)


def traced(step, x, state):
    """The graph of a step on lists of tensors."""
    trace = Trace()
    trace.run(flattened(step, len(x)), x + state)
    return as_graph(trace.traced(), len(x))


def assert_compiles_alike(step, xs, state, wrt, tolerance=1e-11, **options):
    """For a step with one output and at most one part of state, and the gradients of `wrt`."""

    def results(compile):
        ts.seed(0)
        ys, final = ts.scan(step, xs, state, compile=compile, **options)
        found = {"ys": ys} if final is None else {"ys": ys, "final": final}
        rng = np.random.default_rng(0)
        loss = sum((each * rng.uniform(-2, 2, each.shape)).sum() for each in found.values())
        found |= {f"gradient {n}": each for n, each in enumerate(ts.grad(loss, wrt) if wrt else ())}
        return {name: each.numpy() for name, each in found.items()}

    assert_agree(results(True), results(False), tolerance)
