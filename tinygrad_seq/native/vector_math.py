"""exp, log and their relatives on whole vectors, to within a few units in the last place.

Each reduces its argument to a small range and sums a polynomial there. That is a Taylor series,
economised to the fewest terms that keep its error below the format's precision over that range.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tinygrad_seq.native.llvm_ir import Variable
from tinygrad_seq.native.special import Maths
from tinygrad_seq.native.values import INT32, Register, Type


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int
    wide_log_terms: int
    sine_terms: int

    @property
    def overflow(self) -> float:
        """A little past the largest x whose exponential is finite."""
        return (self.bias + 1.25) * math.log(2)

    @property
    def negligible(self) -> float:
        """exp(−x) vanishes beside 1 from here on."""
        return (self.fraction_bits + 4) * math.log(2)


_FORMATS = {32: _Format(23, 127, 5, 3, 4, 3), 64: _Format(52, 1023, 10, 7, 10, 6)}
_PI = Decimal("3.14159265358979323846264338327950288419716939937510582097494459")
_NEAR_ROOT = 3 - 2 * math.sqrt(2)  # the most that |f / (f + 2)| is, for the f of `_mantissa`


def _ln2_parts(format: _Format) -> tuple[float, float]:
    """ln 2 as a short number, whose products with exponents are exact, and the rest."""
    scale = 2 ** (format.fraction_bits // 2)
    short = round(math.log(2) * scale) / scale
    return short, float(Decimal(2).ln() - Decimal(short))


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """`coefficients[0] + coefficients[1] * x + ...`, by Horner's rule.

    A long one goes by pairs of terms and powers of x², which halves the wait for its result.
    """
    terms = list(map(x.like, coefficients))
    if len(terms) > 3:
        pairs = [high.fma(x, low) for low, high in zip(terms[::2], terms[1::2])]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return functools.reduce(lambda result, term: result.fma(x, term), reversed(terms))


@functools.cache
def _economised(series: tuple[float, ...], terms: int, low: float, high: float) -> list[float]:
    """A polynomial of fewer `terms` that is nearly the same from `low` to `high`.

    Each highest term in turn is cancelled by a multiple of the range's Chebyshev polynomial, which
    of all with that term stays the closest to zero there.
    """
    line = np.array([-high - low, 2]) / (high - low)
    chebyshev = [np.ones(1), line]
    while len(chebyshev) < len(series):
        chebyshev.append(2 * np.convolve(line, chebyshev[-1]) - np.pad(chebyshev[-2], (0, 2)))
    left = np.array(series)
    for each in chebyshev[: terms - 1 : -1]:
        left = (left - each * (left[-1] / each[-1]))[:-1]
    return left.tolist()


def _reduce(x: Register, terms: int = 0) -> tuple[Register, Register, Register]:
    """Write exp(x) as 2ⁿ (1 + p). Return p, n, and an integer whose low bits hold n + bias."""
    format = _FORMATS[x.type.bits]
    # Adding this pushes the fraction out of a float, which rounds it to an integer.
    shifter = 1.5 * 2**format.fraction_bits + format.bias
    shifted = x.fma(1 / math.log(2), shifter)
    n = shifted - shifter
    short, rest = _ln2_parts(format)
    r, most = n.fma(-rest, n.fma(-short, x)), math.log(2) / 2
    taylor = tuple(1 / math.factorial(k) for k in range(2, 16))
    series = _polynomial(r, _economised(taylor, terms or format.exp_terms, -most, most))
    return (r * r).fma(series, r), n, shifted.bits_as("i")


def _power_of_two(biased: Register) -> Register:
    return (biased << _FORMATS[biased.type.bits].fraction_bits).bits_as("f")


def exp(x: Register) -> Register:
    format = _FORMATS[x.type.bits]
    lowest = -format.overflow - format.negligible
    p, n, biased = _reduce(x.at_most(format.overflow).at_least(lowest))
    target, bits = x.function.module.target, x.type.bits * x.type.lanes
    if target.is_x86 and target.vector_bytes == 64 and bits in (128, 256, 512):
        return _scaled(p + 1, n)  # which gives the same bits as what follows
    # 2ⁿ in two factors, since it may itself be out of range when the result is not.
    half = (biased + format.bias) >> 1
    first = _power_of_two(half)
    return p.fma(first, first) * _power_of_two(biased + format.bias - half)


def _scaled(x: Register, n: Register) -> Register:
    """x 2ⁿ, by AVX-512's instruction."""
    code, bits = x.function, x.type.bits * x.type.lanes
    all_lanes = code.constant(Type("u", max(x.type.lanes, 8)), -1)
    usual_rounding = [code.constant(INT32, 4)] * (bits == 512)
    name = f"llvm.x86.avx512.mask.scalef.p{'s' if x.type.bits == 32 else 'd'}.{bits}"
    return code.call(name, [x, n, x, all_lanes, *usual_rounding], x.type)


def expm1(x: Register) -> Register:
    format = _FORMATS[x.type.bits]
    p, _, biased = _reduce(x.at_most(format.overflow).at_least(-format.negligible))
    half_scale = _power_of_two(biased - 1)
    result = half_scale.fma(p, half_scale - 0.5) * 2
    return (p == x).select(x, result)  # a tiny x would lose its last bit by being halved


def sigmoid(x: Register) -> Register:
    format = _FORMATS[x.type.bits]
    p, _, biased = _reduce((-x).at_most(format.overflow).at_least(-format.negligible))
    return 1 / _power_of_two(biased).fma(p + 1, 1)


def tanh(x: Register) -> Register:
    """By way of expm1, since 2σ(2x) − 1 loses all relative accuracy near 0."""
    p, _, biased = _reduce((x.intrinsic("fabs") * 2).at_most(_FORMATS[x.type.bits].negligible))
    scale = _power_of_two(biased)
    grown = scale.fma(p, scale - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _log1p_series(f: Register, terms: int, most: float) -> Register:
    """With s = f / (f + 2), log(1 + f) = 2 (s + s³/3 + s⁵/5 + ...). |s| is at `most` that."""
    s = f / (f + 2)
    z = s * s
    taylor = tuple(2 / (2 * k + 1) for k in range(1, 18))
    series = _polynomial(z, _economised(taylor, terms, 0, most**2))
    return s.fma(z.fma(series, -f), f)  # 2s = f − sf, which keeps the leading term exact


def log1p_of_fraction(f: Register) -> Register:
    """log(1 + f), for f from 0 to 1. That needs no reduction, and has no special cases."""
    return _log1p_series(f, _FORMATS[f.type.bits].wide_log_terms, 1 / 3)


def _mantissa(x: Register) -> tuple[Register, Register]:
    """Write a normal number as 2ᵉ (1 + f), with 1 + f between √½ and √2. Return e and f."""
    bits, digits = x.bits_as("i"), _FORMATS[x.type.bits].fraction_bits
    exponent = (bits - x.like(math.sqrt(0.5)).bits_as("i")) >> digits
    f = (bits - (exponent << digits)).bits_as("f") - 1
    return exponent.to(Type("i", 32)).to(x.type), f


def _logarithm(x: Register, combine: Callable[[Register, Register], Register]) -> Register:
    """With x = 2ᵉ m, `combine(e, log m)`."""
    format = _FORMATS[x.type.bits]
    digits = format.fraction_bits
    subnormal = x < 2.0 ** (1 - format.bias)
    e, f = _mantissa(subnormal.select(x * 2.0**digits, x))
    e -= subnormal.select(x.like(digits), 0)
    result = combine(e, _log1p_series(f, format.log_terms, _NEAR_ROOT))
    special = (x == 0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log(x: Register) -> Register:
    short, rest = _ln2_parts(_FORMATS[x.type.bits])
    return _logarithm(x, lambda e, log_m: e.fma(short, e.fma(rest, log_m)))


def log2(x: Register) -> Register:
    return _logarithm(x, lambda e, log_m: log_m.fma(math.log2(math.e), e))


def log1p(x: Register) -> Register:
    """log(1 + x), plus a first-order correction for what rounding the sum lost."""
    u = x + 1
    result = log(u) + ((u > 0) & (u < math.inf)).select((x - (u - 1)) / u, 0)
    return result.intrinsic("copysign", x)  # for −0


def power(x: Register, y: Register) -> Register:
    """exp(y log x). The product needs more digits than the result, so float32 goes by float64."""
    if x.type.bits == 64 or x.function.module.target.pointer_bits < 64:  # which may lack float64
        return x.intrinsic("pow", y)
    exponent, f = _mantissa(x.to(Type("f", 64)))
    logarithm = exponent.fma(math.log(2), _log1p_series(f, 4, _NEAR_ROOT))
    # Outside these limits, float32 has only 0 and infinity.
    product = (x == 0).select(-math.inf, logarithm) * y.to(logarithm.type)
    p, _, biased = _reduce(product.at_most(90).at_least(-110), terms=6)
    scale = _power_of_two(biased)
    result = p.fma(scale, scale).to(x.type)
    is_rare = (x.bits_as("u") >= x.like(math.inf).bits_as("u")) | (result != result)
    return _rarely(is_rare, lambda: x.intrinsic("pow", y), result)


@functools.cache
def _half_pi_parts(format: _Format, spare: int) -> list[float]:
    """Numbers that add up to π/2. All but the last give exact products with `spare` bits."""
    parts, rest = [], Fraction(_PI) / 2
    for _ in range(3):
        unit = Fraction(2) ** (math.frexp(rest)[1] - (format.fraction_bits + 1 - spare))
        parts.append(float(part := round(rest / unit) * unit))
        rest -= part
    return [*parts, float(rest)]


def _wave(name: str, x: Register, ahead: int) -> Register:
    """The sine of x plus so many quarter turns. With x = nπ/2 + r, it is ±sin r or ±cos r."""
    format, size = _FORMATS[x.type.bits], x.intrinsic("fabs")
    spare, shifter = min(format.fraction_bits // 2 + 1, 20), 1.5 * 2**format.fraction_bits
    shifted = size.fma(2 / math.pi, shifter)
    n, r = shifted - shifter, size
    for part in _half_pi_parts(format, spare):
        r = n.fma(-part, r)
    z, most = r * r, (1.01 * math.pi / 4) ** 2

    def series(first: int) -> Register:
        taylor = tuple((-1) ** (k // 2) / math.factorial(k) for k in range(first, 24, 2))
        return _polynomial(z, _economised(taylor, format.sine_terms, 0, most))

    sine, cosine = (r * z).fma(series(3), r), (z * z).fma(series(4), z.fma(-0.5, 1))
    quarters = shifted.bits_as("i") + ahead
    sign = (quarters >> 1) << (x.type.bits - 1)
    if not ahead:  # the sine is odd
        sign ^= x.bits_as("i") ^ size.bits_as("i")
    result = (((quarters & 1) == 0).select(sine, cosine).bits_as("i") ^ sign).bits_as("f")
    return _rarely(size > 2**spare, lambda: x.intrinsic(name), result)


def sin(x: Register) -> Register:
    return _wave("sin", x, 0)


def cos(x: Register) -> Register:
    return _wave("cos", x, 1)


def per_lane(name: str, x: Register, *others: Register) -> Register:
    """Call the C library's function `name` on each lane."""
    name += "f" if x.type.bits == 32 else ""
    result = x
    for lane in range(x.type.lanes):
        arguments = [each.lane(lane) for each in (x, *others)]
        result = result.with_lane(lane, x.function.call(name, arguments, x.type.times(0)))
    return result


def _rarely(rare: Register, function: Callable[[], Register], usual: Register) -> Register:
    result, code = Variable(usual), usual.function
    with code.when(rare.any() if rare.type.lanes else rare, rarely=True):
        result.value = rare.select(function(), usual)
    return result.value


ON_VECTORS = Maths(
    epsilon=lambda x: 2.0 ** -_FORMATS[x.type.bits].fraction_bits,
    where=Register.select,
    rarely=_rarely,
    polynomial=_polynomial,
    abs=lambda x: x.intrinsic("fabs"),
    round=lambda x: x.intrinsic("rint"),
    exp=exp,
    log=log,
    sin=sin,
)
