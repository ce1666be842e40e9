"""A spiking neuron, and the surrogate gradient that lets it learn."""

from __future__ import annotations

from typing import Any

import tinygrad_seq as ts
from tinygrad_seq import nn
from tinygrad_seq.cells.base import Pair, SizedCell


class Spike(ts.Function):
    """1 where v > 0, and 0 elsewhere. Backward, its slope is taken as 1 / (1 + slope |v|)².

    The true slope is zero, so `ts.gradcheck` rightly rejects this rule.
    """

    def __init__(self, slope: float = 10.0) -> None:
        self.slope = slope

    def forward(self, v: Any) -> Any:
        """The step function."""
        return (v > 0).astype(v.dtype)

    def backward(self, grad: Any, out: Any, v: Any) -> Any:
        """The slope of a fast sigmoid, in place of the step's."""
        return grad / (1 + self.slope * abs(v)) ** 2


class LIFCell(SizedCell):
    """Leaky integrate-and-fire neurons: a potential leaks, sums its input, and drops on a spike.

    In the discrete form of Eshraghian et al. (2023), "Training spiking neural networks using
    lessons from deep learning".

        v = decay v + xW + sU + b − threshold s
        s = 1 where v > threshold, and 0 elsewhere

    The state is (s, v), and the output is s. `W` is (n_in, n_hidden) and `U` (n_hidden, n_hidden).
    Gradients pass through s by the rule of `Spike`, in the reset term too, which the authors'
    snnTorch detaches. Named values: `v s`.

    Args:
        decay: the share of the potential that is left after a step.
        slope: how narrow the surrogate gradient is.
        recurrent: False leaves out sU.
    """

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        decay: float = 0.9,
        threshold: float = 1.0,
        slope: float = 10.0,
        recurrent: bool = True,
    ) -> None:
        super().__init__(n_in, n_hidden)
        self.require_numbers(decay=decay, threshold=threshold, slope=slope)
        if not (0 <= decay <= 1 and threshold > 0 and slope >= 0):
            raise ValueError(
                "LIFCell expected decay from 0 to 1, threshold over 0 and slope of 0 or more, but "
                f"got {decay}, {threshold} and {slope}"
            )
        self.decay, self.threshold, self.slope = decay, threshold, slope
        # Inputs of unit size then reach the threshold now and then. A silent neuron hardly learns.
        self.W = nn.Parameter(nn.init.normal((n_in, n_hidden), 0, 0.5 * threshold / n_in**0.5))
        self.U = self.weights(n_hidden, n_hidden) if recurrent else None
        self.b = nn.Parameter(nn.init.zeros(n_hidden))

    def initial_state(self, batch_size: int) -> Pair:
        """No spikes, and zero potentials."""
        return self.zero_pair(batch_size)

    def forward(self, x: ts.Tensor, state: Pair) -> tuple[ts.Tensor, Pair]:
        """One step."""
        s, v = state
        current = x @ self.W + self.b
        if self.U is not None:
            current = current + s @ self.U
        v = (self.decay * v + current - self.threshold * s).named("v")
        s = Spike(self.slope)(v - self.threshold).named("s")
        return s, (s, v)
