"""Operations that leave values alone and change only their gradients."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_seq.autograd.operation import Keeps, apply
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.ops.convert import Elementwise, as_floating, as_tensor
from tinygrad_seq.tree import tree_map


class Identity(Elementwise):
    name = "identity"

    def forward(self, x: Any) -> Any:
        return x

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad


@dataclass(eq=False, repr=False, slots=True)
class Detach(Elementwise):
    name: str
    differentiable = False

    def forward(self, x: Any) -> Any:
        return x


@dataclass(unsafe_hash=True, repr=False, slots=True)
class ClipGradient(Elementwise):
    # A trace numbers the calls. Equal operations are merged, which adds up their gradients first,
    # and only a linear rule does not mind that.
    site: int = 0
    name = "clip_gradient"
    keeps = Keeps.OTHER_INPUT

    def forward(self, x: Any, limit: Any) -> Any:
        return x

    def backward(self, grad: Any, out: Any, x: Any, limit: Any) -> Any:
        return np.clip(grad, -limit, limit), None


IDENTITY, CLIP_GRADIENT = Identity(), ClipGradient()
DETACH = Detach("detach")
# For our own use, where cutting the graph changes no derivative: gradcheck never blames this one.
STOP_GRADIENT = Detach("stop_gradient")


def copy(x: Any) -> Tensor:
    """The same values and gradient, in a tensor that a later update of `x` leaves alone."""
    return apply(IDENTITY, (as_tensor(x),))


def detach(state: Any) -> Any:
    """The same values with no history. Takes a tensor or nested tensors."""
    return tree_map(lambda x: apply(DETACH, (x,)) if isinstance(x, Tensor) else x, state)


def stop_gradient(x: Tensor) -> Tensor:
    """Treat `x` as a constant, in a formula whose result does not depend on it."""
    return apply(STOP_GRADIENT, (x,))


def clip_gradient(x: Any, limit: float) -> Tensor:
    """`x` itself. On the way back, each element of its gradient is clipped to ±`limit`."""
    if not limit >= 0:
        raise ValueError(f"clip_gradient expected a limit of 0 or more, but got {limit}")
    x = as_floating(x)
    return apply(CLIP_GRADIENT, (x, as_tensor(float(limit), x.dtype)))
