"""Elementwise work on large arrays runs as generated code, and gives what NumPy gives."""

import contextlib
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_seq as ts
from tests.compiler.guard_pages import SIDES, guarded
from tests.ops.table import ACTIVATIONS, ARITHMETIC, GRADIENT_FLOW, LOGIC
from tests.scan import helpers
from tinygrad_seq import optim
from tinygrad_seq.autograd import backward, nodes, operation
from tinygrad_seq.compiler.runtime import fused as kernels
from tinygrad_seq.native.jit import MachineCode

SHAPE = (41, 47, 71)  # odd sizes, and enough elements for a fused kernel


@contextlib.contextmanager
def fuser(function):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ts.ops.fused, "fuser", function)
        yield patch


def both_ways(compute):
    """The results with fused kernels and with NumPy, and how many kernels ran."""
    results = []

    def counting(*arguments):
        results.append(kernels.run_fused(*arguments))
        return results[-1]

    with fuser(counting):
        fused = compute()
    with fuser(None):
        plain = compute()
    return zip(fused, plain, strict=True), sum(each is not None for each in results)


def value_and_gradients(function, arrays, uniform):
    inputs = [ts.tensor(each, requires_grad=each.dtype.kind == "f") for each in arrays]
    y = function(*inputs)
    if not y.requires_grad:
        return [y.numpy()]
    weights = np.random.default_rng(0).normal(size=y.shape)
    grads = ts.grad(
        y.sum() if uniform else (y * weights).sum(), [t for t in inputs if t.requires_grad]
    )
    return [each.numpy() for each in (y, *grads)]


def assert_alike(pairs, tolerance):
    for fused, plain in pairs:
        assert (fused.shape, fused.dtype) == (plain.shape, plain.dtype)
        scale = max(1, np.abs(plain).max(initial=0))
        np.testing.assert_allclose(fused, plain, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("row", ARITHMETIC + LOGIC + ACTIVATIONS + GRADIENT_FLOW, ids=str)
@settings(max_examples=6)
@given(data=st.data(), single=st.booleans(), uniform=st.booleans())
def test_every_operation_as_if_it_were_large(row, data, single, uniform):
    case = data.draw(row.cases)
    arrays = case.operands(np.float32 if single else np.float64)

    def compute():
        return value_and_gradients(lambda *t: row.function(*t, **case.options), arrays, uniform)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nodes, "SMALL", 0)
        patch.setattr(operation, "LARGE", 2)
        patch.setattr(backward, "LARGE", 2)
        patch.setattr(ts.ops.fused, "FUSED_OPERATION_FROM", 2)
        assert_alike(both_ways(compute)[0], 2e-6 if single else 1e-13)


@pytest.fixture(params=[1, 2, 3])
def threads(request):
    with helpers.threads(request.param):
        yield


# Each is a function, and the shapes of its inputs.
LAYOUTS = {
    "one array": (lambda x: ts.tanh(x) ** 2, [SHAPE]),
    "two arrays": (lambda a, b: a * b / (1 + b * b), [SHAPE, SHAPE]),
    "a bias": (lambda x, b: ts.sigmoid(x + b), [SHAPE, SHAPE[-1:]]),
    "a bias first": (lambda b, x: b * x, [SHAPE[-2:], SHAPE]),
    "a number": (lambda x, n: ts.maximum(x, n), [SHAPE, (1, 1)]),
    "transposed": (lambda a, b: ts.relu(a.swapaxes(0, 1) - b.swapaxes(0, 1)), [SHAPE, SHAPE]),
    "rotated": (lambda x: ts.exp(x.transpose(1, 2, 0)), [SHAPE]),
    "a mask": (lambda a, b: ts.where(a > b, a, -b), [SHAPE, SHAPE]),
    "casts": (lambda x: x.astype(np.float64).exp().astype(np.float32), [SHAPE]),
}
# These are left to NumPy, at least forward.
AWKWARD = {
    "a column": (lambda x, c: x * c, [SHAPE, (*SHAPE[:2], 1)]),
    "an outer product": (lambda a, b: a * b, [(1 << 17, 1), (2,)]),
    "two orders": (lambda a, b: a * b.T, [SHAPE, SHAPE[::-1]]),
    "transposed, with a bias": (lambda x, b: x.T + b, [(71, 47, 71), (71,)]),
    "reversed": (lambda x: x[::-1] * x, [SHAPE]),
    "repeated": (lambda x, y: ts.broadcast_to(x, (2, *SHAPE)) * y, [SHAPE, SHAPE]),
}


def compare(function, shapes, uniform):
    arrays = [np.random.default_rng(n).normal(size=s).astype("f4") for n, s in enumerate(shapes)]
    pairs, count = both_ways(lambda: value_and_gradients(function, arrays, uniform))
    assert_alike(pairs, 2e-6)
    return count


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name, uniform, threads):
    assert compare(*LAYOUTS[name], uniform) >= 3  # forward, the loss and backward


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_layouts(name, uniform):
    compare(*AWKWARD[name], uniform)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("name", LAYOUTS)
def test_no_stray_access(name, side):
    with guarded(side):
        assert compare(*LAYOUTS[name], uniform=False) >= 3


def test_a_sum_of_large_close_values_is_exact_to_its_last_bit(threads):
    values = (1e4 + np.random.default_rng(0).random(SHAPE)).astype(np.float32)
    assert ts.sum(values).item() == np.float32(math.fsum(values.flat))
    assert ts.sum(values, keepdims=True).shape == (1, 1, 1)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("position", [0, -1])
def test_a_sum_and_a_norm_see_every_element(special, position, threads):
    values = np.ones(SHAPE, np.float32)
    values.flat[position] = special
    np.testing.assert_equal(ts.sum(values).item(), special)
    parameter = ts.zeros(SHAPE, requires_grad=True)
    parameter.grad = values
    np.testing.assert_equal(optim.clip_grad_norm([parameter], math.inf), abs(special))


def test_a_new_shape_compiles_nothing(own_caches):
    def run(shape):
        (ts.ones(shape, requires_grad=True) ** 2).sum().backward()

    before = MachineCode.count
    run(SHAPE)
    after = MachineCode.count
    run((1 << 18) + 5)
    assert before < after == MachineCode.count


def test_hoisted_work_has_the_same_bits_traced_and_reused():
    U = ts.tensor(np.random.default_rng(0).normal(size=(400, 400)), np.float32, requires_grad=True)

    def step(x, h):
        return h @ ts.tanh(U), h

    first, *later = [ts.scan(step, None, ts.ones((2, 400)), 2)[0].numpy() for _ in range(4)]
    np.testing.assert_array_equal(later, [first] * 3)


def test_numpy_still_raises_when_it_is_set_to():
    x = ts.zeros(SHAPE, requires_grad=True)
    with np.errstate(divide="raise"):
        with pytest.raises(FloatingPointError):
            ts.log(x)
        total = ts.sqrt(x).sum()
        with pytest.raises(FloatingPointError):
            total.backward()
