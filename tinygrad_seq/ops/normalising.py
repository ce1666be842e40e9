"""Softmax, its logarithm, and the logarithm of its divisor."""

from __future__ import annotations

from typing import Any, Never

import numpy as np

from tinygrad_seq.autograd.operation import Keeps, Shorthand, apply
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.guesses import refuse_keywords
from tinygrad_seq.native.thresholds import LARGE
from tinygrad_seq.ops.arithmetic import Subtract
from tinygrad_seq.ops.axes import broadcasts_to
from tinygrad_seq.ops.convert import SINGLE, as_floating, is_half
from tinygrad_seq.ops.formulas import at_once
from tinygrad_seq.ops.gradient_flow import STOP_GRADIENT
from tinygrad_seq.ops.reductions import Max, Reduction, Sum, reduction
from tinygrad_seq.ops.selection import as_mask, where


class SubtractPeak(Subtract):
    """`x - peak`, for a peak that no `x` exceeds. It is 0 where `x` is ∞, and −∞ where `x` is."""

    def forward(self, x: Any, peak: Any) -> Any:
        if np.count_nonzero(np.isfinite(peak)) == peak.size:  # quicker than `all`
            return x - peak
        infinite = np.isinf(x)
        return np.where(x == np.inf, 0, x) - np.where(infinite, 0, peak)


SUBTRACT_PEAK = SubtractPeak()


def below_peak(x: Any, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """`x` minus its maximum along `axes`, which is safe to exponentiate, and that maximum."""
    if 0 in x.shape:
        return x, 0.0
    peak = Max(axes, True)(STOP_GRADIENT(x))
    return SUBTRACT_PEAK(x, peak), peak


class Softmax(Shorthand, Reduction):
    name = "softmax"
    keeps = Keeps.OUTPUT

    def forward(self, x: Any) -> Any:
        weights = np.exp(below_peak(x, self.axes)[0])
        return weights * (1 / self.divisor(weights))

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return out * (grad - self.totals(grad * out))

    def divisor(self, weights: Any) -> Any:
        """Their sum, or 1 in a fully masked row."""
        total = Sum(self.axes, True)(weights)
        if type(total) is np.ndarray and np.count_nonzero(total) == total.size:
            return total
        return np.where(total == 0, 1, total)


class LogSoftmax(Softmax):
    name = "log_softmax"

    def forward(self, x: Any) -> Any:
        shifted, _ = below_peak(x, self.axes)
        return shifted - np.log(self.divisor(np.exp(shifted)))

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad - np.exp(out) * self.totals(grad)


class LogSumExp(Shorthand, Reduction):
    name = "logsumexp"
    keeps = Keeps.INPUTS

    def forward(self, x: Any) -> Any:
        shifted, peak = below_peak(x, self.axes)
        weight = Sum(self.axes, True)(np.exp(shifted))
        nothing = weight == 0
        out = np.where(nothing, -np.inf, np.log(np.where(nothing, 1, weight)) + peak)
        return out if self.keepdims else out.squeeze(self.axes)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return self.restore(grad, x) * Softmax(self.axes, True)(x)


def softmax(x: Any, axis: Any = -1, mask: Any = None, **guesses: Never) -> Tensor:
    """Weights along `axis` that are proportional to `exp(x)` and sum to 1.

    Where `mask` is false, or `x` is −∞, the weight is 0. A fully masked row is all zeros.
    """
    if guesses:
        refuse_keywords(softmax, guesses)
    return _along(Softmax, _masked(x, mask), axis, True)


def log_softmax(x: Any, axis: Any = -1, mask: Any = None, **guesses: Never) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    if guesses:
        refuse_keywords(log_softmax, guesses)
    return _along(LogSoftmax, _masked(x, mask), axis, True)


def logsumexp(x: Any, axis: Any = None, keepdims: bool = False, **guesses: Never) -> Tensor:
    """`log(sum(exp(x)))` along `axis`, without overflow."""
    if guesses:
        refuse_keywords(logsumexp, guesses)
    return _along(LogSumExp, as_floating(x), axis, keepdims)


def _masked(x: Any, mask: Any) -> Tensor:
    x = as_floating(x)
    if mask is None:
        return x
    mask = as_mask(mask, "softmax")
    if not broadcasts_to(mask.shape, x.shape):
        raise ValueError(
            f"softmax expected a mask that broadcasts to {x.shape}, but got {mask.shape}; "
            "transpose it or add axes so that it lines up"
        )
    return where(mask, x, -np.inf)


def _along(kind: type[Reduction], x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    if is_half(x):
        return _along(kind, x.astype(SINGLE), axis, keepdims).astype(x.dtype)
    operation = reduction(kind, x, axis, keepdims)
    # Code is for one width. That of attention's weights changes with the length; classes do not.
    if kind is LogSoftmax and x.array.size >= LARGE and operation.axes == (x.ndim - 1,):
        return at_once(_log_softmax_of_rows, x, row_ndim=1)
    return apply(operation, (x,))


def _log_softmax_of_rows(x: Tensor) -> Tensor:
    return LogSoftmax((x.ndim - 1,), True)(x)
