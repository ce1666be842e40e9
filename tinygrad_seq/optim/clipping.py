"""Limiting gradients, between `backward` and the optimiser's step."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from tinygrad_seq.autograd.tensor import wrap
from tinygrad_seq.native import memory
from tinygrad_seq.ops.sweeps import swept
from tinygrad_seq.optim.optimizer import tensor_list

_SWEPT_FROM = 1 << 14  # elements
_TINY = 1e-12  # below this norm, float32 squares may have underflowed


def clip_grad_norm(
    parameters: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> np.float64:
    """Scale all the gradients alike, so that their joint norm is at most `max_norm`.

    Return the norm that they had. It is finite whenever the gradients are, even in float32.
    """
    norm_type = float(norm_type)
    if not (max_norm >= 0 and norm_type > 0):
        raise ValueError(
            f"clip_grad_norm expected a max_norm of 0 or more and a positive norm_type, but got "
            f"{max_norm} and {norm_type}"
        )
    tensors = _with_gradients("clip_grad_norm", parameters)
    norm = _norm([tensor._grad.array for tensor in tensors], norm_type)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(
            f"clip_grad_norm expected finite gradients, but their norm is {norm}; "
            "ts.detect_anomaly() finds where that starts"
        )
    scale = float(max_norm) / (norm + 1e-6)
    if not scale >= 1 and max_norm != math.inf:
        for tensor in tensors:
            tensor._grad = wrap(_scaled(tensor._grad.array, scale))
    return np.float64(norm)


def _scaled(array: Any, scale: float) -> Any:
    if scale < np.finfo(array.dtype).tiny.item():  # so it would underflow in this dtype
        factor: Any = np.float64(scale)
    elif found := swept(operator.mul, (array, factor := array.dtype.type(scale)), _SWEPT_FROM):
        return found[0]
    with np.errstate(invalid="ignore"):
        return np.multiply(array, factor, memory.empty(array.shape, array.dtype))


def clip_grad_value(parameters: Any, clip_value: float) -> None:
    """Clip every element of every gradient to ±`clip_value`."""
    if not clip_value >= 0:
        raise ValueError(f"clip_grad_value expected a limit of 0 or more, but got {clip_value}")
    for tensor in _with_gradients("clip_grad_value", parameters):
        tensor._grad = wrap(np.clip(tensor._grad.array, -float(clip_value), float(clip_value)))


def _with_gradients(owner: str, parameters: Any) -> list[Any]:
    return [t for t in dict.fromkeys(tensor_list(owner, parameters)) if t._grad is not None]


@np.errstate(over="ignore", under="ignore", invalid="ignore")
def _norm(arrays: list[Any], order: float) -> float:
    if order == 2:
        norm = math.sqrt(sum(map(_sum_of_squares, arrays)))
        if _TINY < norm < math.inf:
            return norm
    # Relative to the largest element, no power overflows.
    peak = float(np.max([np.abs(array).max(initial=0) for array in arrays], initial=0))
    if order == math.inf or not 0 < peak < math.inf:
        return peak
    total = sum(((np.abs(array, dtype=np.float64) / peak) ** order).sum() for array in arrays)
    return peak * float(total) ** (1 / order)


def _sum_of_squares(array: Any) -> float:
    total = swept(np.square, (array,), _SWEPT_FROM, summed=True)
    # Not np.dot, which would wake BLAS's threads, and they then spin against ours.
    return float(np.square(array, dtype=np.float64).sum()) if total is None else total
