"""Infinities, NaN and large integers: small, large and in a compiled step."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.autograd.helpers import leaf

INF, NAN = np.inf, np.nan


@pytest.fixture(params=["small", "large", "compiled"])
def run(request):
    """Applies a function of matrices to rows."""
    copies = 1 << 16 if request.param == "large" else 1

    def run(function, *rows):
        xs = [ts.stack([row])[np.zeros(copies, int)] for row in rows]
        if request.param != "compiled":
            return function(*xs)[0]
        xs = [x[None] for x in xs]
        return ts.scan(lambda x, _: (function(*x), None), xs, None, compile=True)[0][0, 0]

    return run


def binary(logits, target):
    return ts.binary_cross_entropy_with_logits(logits, target, reduction="none")


def categorical(logits, target):
    return ts.cross_entropy(logits, target[:, 0], reduction="none")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("function", "others", "value", "gradient"),
    [
        (binary, [[0, 1]], [0, 0], [0, 0]),
        (binary, [[1, 0]], [INF, INF], [-1, 1]),
        (binary, [[0.5, 0.25]], [INF, INF], [-0.5, 0.75]),
        (categorical, [[1]], 0, [0, 0]),
        (categorical, [[0]], INF, [-1, 1]),
        (ts.softmax, [], [0, 1], [0, 0]),
        (ts.log_softmax, [], [-INF, 0], [1, -1]),
        (lambda x: ts.logsumexp(x, -1), [], INF, [0, 1]),
        (ts.silu, [], [0, INF], [0, 1]),
        (ts.gelu, [], [0, INF], [0, 1]),
        (lambda x: ts.gelu(x, "tanh"), [], [0, INF], [0, 1]),
        (lambda x: ts.leaky_relu(x, 0), [], [0, INF], [0, 1]),
        (ts.softplus, [], [0, INF], [0, 1]),
        (ts.logsigmoid, [], [-INF, 0], [1, 0]),
    ],
)
def test_a_function_takes_its_limit_at_infinity(run, function, others, value, gradient):
    x = leaf([-INF, INF], np.float32)
    y = run(function, x, *others)
    assert y.tolist() == value
    assert ts.grad(y, x, np.ones(y.shape)).tolist() == gradient


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ts.clip(1, x, 2),
        lambda x: ts.clip(1, 0, x),
        lambda x: ts.clip(x, 0, 2),
        lambda x: ts.clip(ts.ones_like(x), NAN, 2),
        lambda x: ts.clip(ts.ones_like(x), None, np.array([NAN])),
        lambda x: ts.leaky_relu(x, 0),
        lambda x: binary(x, ts.zeros_like(x)),
        ts.silu,
        ts.softmax,
    ],
)
def test_nan_spreads(run, function):
    assert np.isnan(run(function, [NAN, NAN]).numpy()).all()


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8])
def test_integer_powers_are_exact(run, dtype):
    bases = np.array([2, 3, 0, 0, 1, 7, -1, -3]).astype(dtype)
    exponents = np.array([30, 39, 0, 5, 100, 22, 101, 19], dtype)
    np.testing.assert_array_equal(run(pow, bases, exponents), bases**exponents, strict=True)


def test_integers_do_not_pass_through_floats(run):
    assert run(lambda n: (ts.ones(30, np.int64) * 2**n).sum(-1), range(30)).item() == 2**30 - 1
    assert run(ts.relu, [2**24 + 1, -1]).tolist() == [2**24 + 1, 0]


def test_a_negative_power_of_an_integer_is_refused(run):
    with pytest.raises(ValueError, match=r"power -2 .* 2\.0 \*\* n"):
        run(lambda n: 2**n, [1, -2])
    assert run(lambda n: 2.0**n, [1, -2]).tolist() == [2, 0.25]


def last_is_huge(*shape):
    values = np.ones(shape, np.float32)
    values[..., -1, -1] = 3e38
    return ts.tensor(values)


@pytest.mark.parametrize(
    "call",
    [
        lambda: last_is_huge(100, 100) @ last_is_huge(100, 100),
        lambda: last_is_huge(2, 300, 300) @ last_is_huge(2, 300, 300),
        lambda: last_is_huge(2, 20_000) @ last_is_huge(20_000, 2),
        lambda: ts.full((100, 100), 1e-30) @ ts.full((100, 100), 1e-30),
        lambda: last_is_huge(400, 400) * 2,
        lambda: ts.cross_entropy(
            ts.stack([last_is_huge(200, 200) * n for n in (1, -1)], -1), ZEROS
        ),
        lambda: binary(last_is_huge(200, 200), last_is_huge(200, 200)),
        lambda: ts.embedding(leaf([[1, 1]], "f4"), ZEROS[None].reshape(40, -1)).backward(HUGE),
    ],
)
def test_errstate_reaches_large_operations(call):
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        call()


ZEROS, HUGE = np.zeros((200, 200), int), np.full((40, 1000, 2), 3e38)


def test_errstate_around_backward_alone():
    x = leaf(np.full((200, 200), 4), np.float32)
    losses = binary(x, ts.full(x.shape, 5.0))
    expected = ts.grad(losses.sum(), x).numpy()
    with np.errstate(all="raise"):
        np.testing.assert_allclose(ts.grad(losses.sum(), x).numpy(), expected, 1e-6)
        with pytest.raises(FloatingPointError):
            ts.grad(losses, x, np.full(x.shape, 3e38))


def test_errstate_leaves_a_sound_product_as_it_is():
    a = ts.tensor(np.random.default_rng(0).normal(size=(100, 100)) * np.arange(100), np.float32)
    with np.errstate(all="raise"):
        product = a @ a
    np.testing.assert_array_equal(product, a @ a)
