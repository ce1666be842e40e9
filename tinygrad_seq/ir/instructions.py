"""The instructions for each elementwise primitive. Edge cases follow NumPy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_seq.native import vector_math
from tinygrad_seq.native.llvm_ir import Variable
from tinygrad_seq.native.values import INT32, Register, Type
from tinygrad_seq.ops.random import GOLDEN_GAMMA, MIXING

_MULTIPLIED_UP_TO = 8  # larger powers of floats would gather too much rounding error


def _is_float(x: Register) -> bool:
    return x.type.kind == "f"


def absolute(x: Register) -> Register:
    return x.intrinsic("fabs") if _is_float(x) else (x < 0).select(-x, x)


def maximum(a: Register, b: Register) -> Register:
    return (b != b).select(b, a.at_least(b))


def minimum(a: Register, b: Register) -> Register:
    return (b != b).select(b, a.at_most(b))


def calls_pow(exponent: float) -> bool:
    """Whether this power of a float is left to the C library."""
    return abs(exponent) != 0.5 and (abs(exponent) > _MULTIPLIED_UP_TO or exponent % 1 != 0)


def power(operation: Any, x: Register) -> Register:
    exponent = operation.exponent
    if exponent == 0.5:
        return x.intrinsic("sqrt")
    if exponent == -0.5:  # unlike a root, this power takes −0 and −∞ for 0 and ∞
        return 1 / (x == -math.inf).select(math.inf, x + 0).intrinsic("sqrt")
    if _is_float(x) and calls_pow(exponent):
        return vector_math.power(x, x.like(exponent))
    base, result = 1 / x if exponent < 0 else x, None
    for bit in bin(int(abs(exponent)))[:1:-1]:
        if bit == "1":
            result = base if result is None else result * base
        base = base * base
    return x.like(1) if result is None else result


def tensor_power(a: Register, b: Register) -> Register:
    if _is_float(a):
        return vector_math.power(a, b)
    result, base, bits = Variable(a.like(1)), Variable(a), Variable(b)
    with a.function.loop(0, b.type.bits):
        result.value = ((bits.value & 1) != 0).select(result.value * base.value, result.value)
        base.value, bits.value = base.value * base.value, bits.value >> 1
    return result.value


def weigh(x: Register, weight: Register) -> Register:
    return (weight == 0).select(x.at_least(-1).at_most(1), x) * weight


def subtract_peak(x: Register, peak: Register) -> Register:
    return (absolute(x) == math.inf).select(x.at_most(0), x - peak)


def floor_divmod(a: Register, b: Register) -> tuple[Register, Register]:
    """The quotient rounded down, and the remainder with the sign of `b`."""
    # Dividing an integer by 0, or the lowest one by −1, would stop the process.
    negates = (b == -1) & (b < 0)
    divisor = b if _is_float(b) else ((b == 0) | negates).select(1, b)
    remainder = a % divisor
    overshot = (remainder != 0) & ((remainder < 0) ^ (b < 0))
    if _is_float(a):
        quotient = ((a - remainder) / b + 0.5).intrinsic("floor") - overshot.to(a.type)
        quotient = (b == 0).select(a / b, quotient.intrinsic("copysign", a / b))
        remainder = (remainder == 0).select(remainder.intrinsic("copysign", b), remainder)
    else:
        quotient = (b == 0).select(0, negates.select(-a, a // divisor - overshot.to(a.type)))
    return quotient, overshot.select(remainder + b, remainder)


def _softplus_of_negative(distance: Register) -> Register:
    return vector_math.log1p_of_fraction(vector_math.exp(-absolute(distance)))


def logaddexp(a: Register, b: Register) -> Register:
    return (a == b).select(a + math.log(2), a.at_least(b) + _softplus_of_negative(a - b))


def uniform(operation: Any, key: Register, position: Register) -> Register:
    bits = key + position * GOLDEN_GAMMA
    for shift, multiplier in MIXING:
        bits = (bits ^ (bits >> shift)) * multiplier
    digits = np.finfo(operation.dtype).nmant
    whole = bits >> (64 - digits)
    whole = whole.to(INT32) if digits < 32 else whole
    return (whole.to(Type.of(np.promote_types(operation.dtype, np.float32))) + 0.5) * 2.0**-digits


def round_to_half(x: Register) -> Register:
    """Adding 2¹³ times its power of two pushes out the 13 bits that float16 does not have."""
    power = (x.bits_as("i") & 0x7F800000).bits_as("f").at_least(2.0**-14).at_most(2.0**15)
    rounded = (absolute(x) + power * 2**13) - power * 2**13
    return (
        (rounded > float(np.finfo(np.float16).max))
        .select(math.inf, rounded)
        .intrinsic("copysign", x)
    )


def out_of_range(operation: Any, index: Register) -> Register:
    """Which lanes `check_index` rejects."""
    return (index >= operation.size) | (index < (-operation.size if operation.from_end else 0))


def check_index(operation: Any, index: Register) -> Register:
    rejected = out_of_range(operation, index)
    return rejected.select(0, (index < 0).select(index + operation.size, index))


def add(a: Register, b: Register) -> Register:
    return a | b if a.type.kind == "b" else a + b


def sign(x: Register) -> Register:
    return (x > 0).select(1, (x < 0).select(-1, absolute(x)))


def softplus(x: Register) -> Register:
    return x.at_least(0) + _softplus_of_negative(x)
