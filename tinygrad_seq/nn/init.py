"""Initial weights. Each function takes a shape and returns an array, and follows `ts.seed`.

Make a parameter with `nn.Parameter(init.orthogonal((n, n)))`, or refill one with
`p.assign(init.orthogonal(p.shape))`. A matrix is (inputs, outputs), as in `x @ W`; axes before
those two count separate matrices.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.ops.axes import integers
from tinygrad_seq.ops.random import current_stream

__all__ = [
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "normal",
    "ones",
    "orthogonal",
    "uniform",
    "zeros",
]


def generator() -> np.random.Generator:
    """A NumPy generator that follows `ts.seed`. It fills large arrays faster than `ts.random`."""
    return np.random.default_rng(int(current_stream().keys(1)[0]))


def _sizes(shape: Any, axes: int = 0) -> tuple[int, ...]:
    if isinstance(shape, Tensor):
        raise TypeError(
            "an initialiser expected a shape, but got a tensor; write, for example, "
            "p.assign(init.normal(p.shape))"
        )
    sizes = integers(shape)
    if len(sizes) < axes:
        raise ValueError(f"expected the shape of a matrix, (inputs, outputs), but got {sizes}")
    return sizes


def _require_one_shape(name: str, shape: Any, second: Any, is_last: bool) -> None:
    """`normal(3, 4)` more likely means a matrix than three numbers whose mean is 4."""
    if type(shape) is type(second) is int and second > 0 and is_last:
        raise ValueError(
            f"init.{name} expected a shape first, and cannot tell what {shape} and {second} mean. "
            f"Give the shape as one tuple: ({shape},) or ({shape}, {second})."
        )


def constant(shape: Any, value: float, dtype: Any = np.float32) -> np.ndarray:
    """`value` everywhere."""
    return np.full(_sizes(shape), value, dtype)


def zeros(shape: Any, dtype: Any = np.float32) -> np.ndarray:
    """Zeros."""
    return constant(shape, 0, dtype)


def ones(shape: Any, dtype: Any = np.float32) -> np.ndarray:
    """Ones."""
    return constant(shape, 1, dtype)


def uniform(shape: Any, low: float = 0.0, high: float = 1.0, dtype: Any = np.float32) -> np.ndarray:
    """Numbers spread evenly between `low` and `high`."""
    _require_one_shape("uniform", shape, low, high == 1)
    return generator().uniform(low, high, _sizes(shape)).astype(dtype)


def normal(shape: Any, mean: float = 0.0, std: float = 1.0, dtype: Any = np.float32) -> np.ndarray:
    """Normally distributed numbers."""
    _require_one_shape("normal", shape, mean, std == 1)
    return generator().normal(mean, std, _sizes(shape)).astype(dtype)


def glorot_uniform(shape: Any, gain: float = 1.0, dtype: Any = np.float32) -> np.ndarray:
    """Uniform, with variance gain² · 2 / (inputs + outputs). Also known as Xavier's."""
    bound = gain * math.sqrt(6 / sum(_sizes(shape, 2)[-2:]))
    return uniform(shape, -bound, bound, dtype)


def glorot_normal(shape: Any, gain: float = 1.0, dtype: Any = np.float32) -> np.ndarray:
    """Normal, with variance gain² · 2 / (inputs + outputs)."""
    return normal(shape, 0, gain * math.sqrt(2 / sum(_sizes(shape, 2)[-2:])), dtype)


def he_uniform(shape: Any, dtype: Any = np.float32) -> np.ndarray:
    """Uniform, with variance 2 / inputs, for layers before a ReLU. Also known as Kaiming's."""
    bound = math.sqrt(6 / _sizes(shape, 2)[-2])
    return uniform(shape, -bound, bound, dtype)


def he_normal(shape: Any, dtype: Any = np.float32) -> np.ndarray:
    """Normal, with variance 2 / inputs."""
    return normal(shape, 0, math.sqrt(2 / _sizes(shape, 2)[-2]), dtype)


def orthogonal(shape: Any, gain: float = 1.0, dtype: Any = np.float32) -> np.ndarray:
    """`gain` times a random matrix whose rows or columns, whichever are fewer, are orthonormal."""
    *leading, rows, columns = _sizes(shape, 2)
    q, r = np.linalg.qr(generator().normal(size=(*leading, max(rows, columns), min(rows, columns))))
    # QR's choice of signs would favour some matrices over others.
    q = q * np.copysign(gain, np.diagonal(r, axis1=-2, axis2=-1))[..., None, :]
    return np.ascontiguousarray(q if rows >= columns else q.swapaxes(-1, -2), dtype)
