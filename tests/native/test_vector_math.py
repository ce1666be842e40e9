"""The generated maths, against 40-digit arithmetic on floats from the whole range."""

import decimal
import functools
import math
from decimal import Decimal

import numpy as np
import pytest

from tinygrad_seq.native import memory, vector_math
from tinygrad_seq.native.jit import MachineCode
from tinygrad_seq.native.llvm_ir import Module
from tinygrad_seq.native.target import host
from tinygrad_seq.native.values import INT, POINTER, Type

DTYPES = [np.dtype(np.float32), np.dtype(np.float64)]
MAX_ULP = 3


def exact_exp(x):
    return max(min(x, Decimal(2000)), Decimal(-2000)).exp()


def exact_expm1(x):
    return x + x * x / 2 if abs(x) < 1e-12 else exact_exp(x) - 1


EXACT = {
    "sin": math.sin,  # which is right to within one ulp of a double, however large x is
    "cos": math.cos,
    "exp": exact_exp,
    "expm1": exact_expm1,
    "log": Decimal.ln,
    "log2": lambda x: x.ln() / Decimal(2).ln(),
    "log1p": lambda x: x - x * x / 2 if abs(x) < 1e-12 else (1 + x).ln(),
    "tanh": lambda x: exact_expm1(2 * x) / (exact_expm1(2 * x) + 2),
    "sigmoid": lambda x: 1 / (1 + exact_exp(-x)),
}


@functools.cache
def machine_code(dtype):
    module, vector = Module(host()), Type.of(dtype, host().lanes(dtype))
    for name in EXACT:
        code = module.function(f"map_{name}", POINTER, INT)
        values, size = code.parameters
        with code.loop(0, size, host().vector_bytes) as at:
            code.store(getattr(vector_math, name)(code.load(vector, values + at)), values + at)
    return MachineCode(str(module))


def generated(name, x):
    values = np.pad(x, (0, -len(x) % 16))
    machine_code(x.dtype).function(f"map_{name}", 2)(memory.address(values), values.nbytes)
    return values[: len(x)]


def samples(dtype):
    """Random bits, the usual range, and the surroundings of each threshold."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    bits = np.frombuffer(rng.bytes(600 * dtype.itemsize), dtype)
    limits = np.array([info.max, info.smallest_normal, info.smallest_subnormal, info.eps], float)
    edges = np.array([*np.log(limits), 1, 2**0.5, 0.5**0.5, np.log(2) / 2])
    near = (edges[:, None] * (1 + rng.normal(size=(8, 40)) * np.logspace(-8, -1, 40))).ravel()
    usual = rng.normal(size=600) * np.logspace(-3, 2, 600)
    subnormal = info.smallest_subnormal * rng.integers(1, 2**20, 20)
    turns = np.pi / 2 * np.concatenate([np.arange(1, 20), rng.integers(1, 2**12, 60)])
    usual = np.concatenate([usual, turns, 2**8 * turns])
    x = np.concatenate([bits[np.isfinite(bits)], near, usual, subnormal, limits]).astype(dtype)
    return np.concatenate([x, -x])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_within_a_few_ulp_everywhere(name, dtype):
    x = samples(dtype)
    x = x[x > {"log": 0, "log2": 0, "log1p": -1}.get(name, -np.inf)]
    with decimal.localcontext(prec=40), np.errstate(over="ignore", invalid="ignore"):
        expected = np.array([float(EXACT[name](Decimal(each))) for each in x.tolist()]).astype(
            dtype
        )
        found = generated(name, x)
        unit = np.spacing(np.minimum(abs(expected), np.nextafter(np.finfo(dtype).max, 0)))
        if name == "sigmoid":  # like 1 / (1 + exp(−x)) in NumPy, it has no subnormal results
            unit = np.where(expected < np.finfo(dtype).tiny, np.finfo(dtype).tiny, unit)
        error = np.where(found == expected, 0, abs(found - expected) / unit)
    assert error.max() <= MAX_ULP, f"{error.max()} ulp at {x[error.argmax()]!r}"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_zeros_infinities_and_nan(name, dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan], dtype)
    with np.errstate(all="ignore"):
        expected = 1 / (1 + np.exp(-x)) if name == "sigmoid" else getattr(np, name)(x)
    found = generated(name, x)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_logarithms_at_and_below_their_pole(dtype):
    x = np.array([-1, -1.001, -2, -np.finfo(dtype).max], dtype)
    np.testing.assert_array_equal(generated("log1p", x), [-np.inf, np.nan, np.nan, np.nan])
    assert np.isnan(generated("log", np.append(x, -np.finfo(dtype).smallest_subnormal))).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_results_stay_in_range(dtype):
    x = np.concatenate([samples(dtype), np.linspace(-120, 120, 200_001, dtype=dtype)])
    assert 0 <= generated("sigmoid", x).min() < generated("sigmoid", x).max() <= 1
    assert abs(generated("tanh", x)).max() <= 1
    assert max(abs(generated(name, x)).max() for name in ("sin", "cos")) == 1
    assert generated("exp", x).min() >= 0
    assert generated("expm1", x).min() >= -1


def powers(x, y):
    x, y = (np.resize(each, x.size + -x.size % 16).astype(np.float32) for each in (x, y))
    module, vector = Module(host()), Type.of(x.dtype, host().lanes(x.dtype))
    code = module.function("map_power", POINTER, POINTER, POINTER)
    with code.loop(0, x.nbytes, host().vector_bytes) as at:
        bases, exponents, results = (each + at for each in code.parameters)
        power = vector_math.power(code.load(vector, bases), code.load(vector, exponents))
        code.store(power, results)
    found, compiled = np.empty_like(x), MachineCode(str(module))
    compiled.function("map_power", 3)(*map(memory.address, (x, y, found)))
    with np.errstate(all="ignore"):
        return found, (x.astype(float) ** y.astype(float))


def test_powers_are_within_one_ulp():
    x = abs(samples(DTYPES[0]))
    x = x[(x != 0) & (x != 1)]
    found, exact = powers(x, np.random.default_rng(0).uniform(-104, 88, x.size) / np.log(x))
    assert (abs(found - exact) <= np.spacing(exact.astype(np.float32))).all()


def test_powers_of_whole_and_special_numbers():
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e38, -1e38, 1, -1, 2, -2, 3, -3, 4, 0.25]
    found, exact = powers(*np.meshgrid(special, special))
    with np.errstate(over="ignore"):
        exact = exact.astype(np.float32)
    np.testing.assert_array_equal(found, exact)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(exact[found == 0]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_exp_gives_the_same_bits_in_a_vector_of_any_width(dtype):
    # Backward may compute a value again in another loop, and compare it with a saved maximum.
    module = Module(host())
    code, one = module.function("map_exp", POINTER, INT), Type.of(dtype, 1)
    values, size = code.parameters
    with code.loop(0, size, dtype.itemsize) as at:
        code.store(vector_math.exp(code.load(one, values + at)), values + at)
    x, compiled = samples(dtype), MachineCode(str(module))
    expected = generated("exp", x)
    compiled.function("map_exp", 2)(memory.address(x), x.nbytes)
    np.testing.assert_array_equal(x, expected)
