"""Activation functions and normalisation."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_seq.autograd.operation import Keeps, Shorthand, apply
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.ops.arithmetic import weigh
from tinygrad_seq.ops.axes import one_axis
from tinygrad_seq.ops.convert import (
    SINGLE,
    Elementwise,
    as_floating,
    common_dtype,
    is_half,
    promote,
    typed,
)
from tinygrad_seq.ops.reductions import Mean
from tinygrad_seq.ops.selection import maximum, where, zeroed
from tinygrad_seq.ops.special import erfc

_SATURATED = 1000.0  # beyond this, GELU's gate is exactly 0 or 1 even without its cube


class Tanh(Elementwise):
    name = "tanh"
    keeps = Keeps.OUTPUT

    def forward(self, x: Any) -> Any:
        return np.tanh(x)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad * (typed(1, out) - out * out)


class Sigmoid(Elementwise):
    name = "sigmoid"
    keeps = Keeps.OUTPUT

    @np.errstate(over="ignore")  # 1 / ∞ is the right answer
    def forward(self, x: Any) -> Any:
        if x.dtype.itemsize == 2:  # exp(12) overflows, though sigmoid(−12) does not underflow
            return self.forward(x.astype(SINGLE)).astype(x.dtype)
        one = typed(1, x)
        return one / (one + np.exp(-x))

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad * (out * (typed(1, out) - out))


class Relu(Elementwise):
    name = "relu"
    keeps = Keeps.OUTPUT

    def forward(self, x: Any) -> Any:
        return np.maximum(x, typed(0, x))

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return zeroed(out <= typed(0, out), grad)


class LogAddExp(Elementwise):
    name = "logaddexp"
    keeps = Keeps.INPUTS

    def forward(self, a: Any, b: Any) -> Any:
        return np.logaddexp(a, b)

    def backward(self, grad: Any, out: Any, a: Any, b: Any) -> Any:
        # Two equal infinities share the gradient, as any other equal pair does.
        tied = (a == b) & (abs(a) == np.inf)
        lead = np.where(tied, 0, a) - np.where(tied, 0, b)
        return lambda: grad * SIGMOID(lead), lambda: grad * SIGMOID(-lead)


class Softplus(Elementwise):
    name = "softplus"
    keeps = Keeps.INPUTS

    def forward(self, x: Any) -> Any:
        return np.maximum(x, typed(0, x)) + np.log1p(np.exp(-np.abs(x)))

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad * SIGMOID(x)


@dataclass(unsafe_hash=True, slots=True)
class LeakyRelu(Shorthand):
    slope: float
    name = "leaky_relu"
    keeps = Keeps.INPUTS

    def forward(self, x: Any) -> Any:
        return np.where(x > typed(0, x), x, self.slope * x)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return np.where(x > typed(0, x), grad, self.slope * grad)


@dataclass(unsafe_hash=True, slots=True)
class Elu(Shorthand):
    alpha: Any
    name = "elu"
    keeps = Keeps.INPUTS

    def forward(self, x: Any) -> Any:
        is_positive = x > typed(0, x)
        return np.where(is_positive, x, self.alpha * np.expm1(zeroed(is_positive, x)))

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        is_positive = x > typed(0, x)
        return np.where(is_positive, grad, grad * self.alpha * np.exp(zeroed(is_positive, x)))


@dataclass(unsafe_hash=True, slots=True)
class Standardise(Shorthand):
    """Gives the last axis mean 0 and variance 1."""

    eps: Any
    name = "standardise"
    keeps = Keeps.INPUTS

    def forward(self, x: Any) -> Any:
        centred, spread = self._centred(x)
        return centred * (1 / spread)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        totals, count = Mean((x.ndim - 1,), True).totals, x.shape[-1]
        centred, spread = self._centred(x)
        # In the order of the definition, so that a plain loop rounds as its export does.
        scale = 1 / spread
        of_spread = -(totals(grad * centred) / spread) * scale
        of_centred = grad * scale + of_spread / spread / count * centred
        return of_centred - totals(of_centred) / count

    def _centred(self, x: Any) -> tuple[Any, Any]:
        mean = Mean((x.ndim - 1,), True)
        centred = x - mean(x)
        return centred, np.sqrt(mean(centred**2) + self.eps)


TANH, SIGMOID, RELU, LOGADDEXP, SOFTPLUS = Tanh(), Sigmoid(), Relu(), LogAddExp(), Softplus()


def tanh(x: Any) -> Tensor:
    """The hyperbolic tangent."""
    return apply(TANH, (as_floating(x),))


def sigmoid(x: Any) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return apply(SIGMOID, (as_floating(x),))


def relu(x: Any) -> Tensor:
    """`max(x, 0)`. Its gradient at 0 is 0."""
    if isinstance(x, Tensor) and x.array.dtype.kind in "iu":
        return maximum(x, 0)
    return apply(RELU, (as_floating(x),))


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = as_floating(x, beside=(negative_slope,))
    if type(negative_slope) is float and negative_slope != 0:
        return apply(LeakyRelu(negative_slope), (x,))
    return where(x > 0, x, weigh(x, negative_slope))


def elu(x: Any, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x = as_floating(x, beside=(alpha,))
    return apply(Elu(alpha), (x,)) if type(alpha) is float else Elu(alpha).forward(x)


def logaddexp(a: Any, b: Any) -> Tensor:
    """`log(exp(a) + exp(b))`, without overflow."""
    return apply(LOGADDEXP, promote(a, b, True))


def softplus(x: Any) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return apply(SOFTPLUS, (as_floating(x),))


def logsigmoid(x: Any) -> Tensor:
    """`log(sigmoid(x))`, without underflow."""
    return -softplus(-as_floating(x))


def silu(x: Any) -> Tensor:
    """`x * sigmoid(x)`."""
    x = as_floating(x)
    if is_half(x):
        return silu(x.astype(SINGLE)).astype(x.dtype)
    return weigh(x, sigmoid(x))


def gelu(x: Any, approximate: str = "none") -> Tensor:
    """`x` times its normal distribution function; or with "tanh", the usual approximation."""
    x = as_floating(x)
    if is_half(x):
        return gelu(x.astype(SINGLE), approximate).astype(x.dtype)
    if approximate == "none":
        return weigh(0.5 * x, erfc(x * -math.sqrt(0.5)))
    if approximate == "tanh":
        near = where(abs(x) > _SATURATED, 0, x)  # or the cube's gradient could overflow
        return weigh(x, sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * near**3)))
    raise ValueError(f'gelu expected approximate="none" or "tanh", but got {approximate!r}')


def layer_norm(x: Any, eps: float = 1e-5, *, weight: Any = None, bias: Any = None) -> Tensor:
    """Give the last axis mean 0 and variance 1, then scale by `weight` and add `bias`."""
    if type(eps) is not float and (np.ndim(eps) or (isinstance(eps, (int, np.integer)) and eps)):
        raise TypeError(
            f"layer_norm expected a small number, eps, second, but got {eps}. It takes no shape: "
            "write layer_norm(x, weight=w, bias=b) for the last axis, or use nn.LayerNorm(shape) "
            "for several."
        )
    x = as_floating(x, beside=(weight, bias))
    if is_half(x):
        y = layer_norm(x.astype(SINGLE), eps, weight=weight, bias=bias)
        return y.astype(common_dtype((x, weight, bias), floating=True))
    one_axis(-1, x.array.ndim, "layer_norm")
    y = apply(Standardise(eps), (x,)) if type(eps) is float else Standardise(eps).forward(x)
    if weight is not None:
        y = y * weight
    return y if bias is None else y + bias
