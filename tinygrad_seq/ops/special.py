"""The gamma and error functions, as likelihoods need them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_seq.autograd.operation import Keeps, apply
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.native import special
from tinygrad_seq.native.thresholds import ARRAY_ERF_FROM
from tinygrad_seq.ops.convert import Elementwise, as_floating


class Lgamma(Elementwise):
    name = "lgamma"
    keeps = Keeps.INPUTS

    def forward(self, x: Any) -> Any:
        return special.on_array(special.lgamma, x)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad * DIGAMMA(x)


@dataclass(unsafe_hash=True, slots=True)
class Polygamma(Elementwise):
    """Digamma, differentiated `order` times."""

    order: int = field(repr=False)  # the name says it
    keeps = Keeps.INPUTS

    @property
    def name(self) -> str:  # type: ignore[override]
        return ("digamma", "trigamma", f"polygamma_{self.order}")[min(self.order, 2)]

    def forward(self, x: Any) -> Any:
        return special.on_array(special.polygamma, x, self.order)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad * Polygamma(self.order + 1)(x)


class Erf(Elementwise):
    name = "erf"
    keeps = Keeps.INPUTS
    slope_at_zero = 2 / math.sqrt(math.pi)

    def forward(self, x: Any) -> Any:
        if x.size < ARRAY_ERF_FROM:
            values = map(getattr(math, self.name), x.ravel().tolist())
            return np.fromiter(values, x.dtype, x.size).reshape(x.shape)
        return special.on_array(getattr(special, self.name), x)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad * self.slope_at_zero * np.exp(-x * x)


class Erfc(Erf):
    name = "erfc"
    slope_at_zero = -Erf.slope_at_zero


LGAMMA, DIGAMMA, ERF, ERFC = Lgamma(), Polygamma(0), Erf(), Erfc()


def lgamma(x: Any) -> Tensor:
    """The logarithm of the gamma function's absolute value. `lgamma(n + 1)` is log n!."""
    return apply(LGAMMA, (as_floating(x),))


def digamma(x: Any) -> Tensor:
    """The derivative of `lgamma`."""
    return apply(DIGAMMA, (as_floating(x),))


def erf(x: Any) -> Tensor:
    """The error function."""
    return apply(ERF, (as_floating(x),))


def erfc(x: Any) -> Tensor:
    """`1 - erf(x)`, accurate for large `x`."""
    return apply(ERFC, (as_floating(x),))
