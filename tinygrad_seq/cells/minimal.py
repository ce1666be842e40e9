"""Cells with fewer parts than a GRU. The state and the output of each are h."""

from __future__ import annotations

from collections.abc import Callable

import tinygrad_seq as ts
from tinygrad_seq import nn
from tinygrad_seq.cells.base import Pair, SizedCell


class MGUCell(SizedCell):
    """The minimal gated unit: a GRU whose reset and update gates are one gate.

    Zhou, Wu, Zhang and Zhou (2016), "Minimal gated unit for recurrent neural networks".

        f = σ(xW + hU_f + b)
        h̃ = tanh(xW + (f∘h)U_h + b)
        h = (1 − f)∘h + f∘h̃

    `W` is (n_in, 2 n_hidden), in the order f, h̃. `U_f` and `U_h` are (n_hidden, n_hidden).
    Named values: `f h_tilde h`.
    """

    def __init__(self, n_in: int, n_hidden: int) -> None:
        super().__init__(n_in, n_hidden)
        self.W = self.weights(n_in, 2 * n_hidden)
        self.U_f = self.weights(n_hidden, n_hidden)
        self.U_h = self.weights(n_hidden, n_hidden)
        self.b = nn.Parameter(nn.init.zeros(2 * n_hidden))

    def forward(self, x: ts.Tensor, h: ts.Tensor) -> Pair:
        """One step."""
        x_f, x_h = ts.split(x @ self.W + self.b, 2, axis=-1)
        f = ts.sigmoid(x_f + h @ self.U_f).named("f")
        h_tilde = ts.tanh(x_h + (f * h) @ self.U_h).named("h_tilde")
        h = ((1 - f) * h + f * h_tilde).named("h")
        return h, h


class MinGRUCell(SizedCell):
    """A GRU whose gate and candidate see only the input, so that it is linear in its state.

    Feng et al. (2024), "Were RNNs all we needed?".

        z = σ(xW + b)
        h̃ = xW + b
        h = (1 − z)∘h + z∘h̃

    `W` is (n_in, 2 n_hidden), in the order z, h̃. Named values: `z h_tilde h`.
    """

    def __init__(self, n_in: int, n_hidden: int) -> None:
        super().__init__(n_in, n_hidden)
        self.W = nn.Parameter(nn.init.glorot_uniform((n_in, 2 * n_hidden)))
        self.b = nn.Parameter(nn.init.zeros(2 * n_hidden))

    def forward(self, x: ts.Tensor, h: ts.Tensor) -> Pair:
        """One step."""
        z, h_tilde = ts.split(x @ self.W + self.b, 2, axis=-1)
        z = ts.sigmoid(z).named("z")
        h = ((1 - z) * h + z * h_tilde.named("h_tilde")).named("h")
        return h, h


class IndRNNCell(SizedCell):
    """The independently recurrent cell: a unit sees only its own past, and stacked layers mix.

    Li et al. (2018), "Independently recurrent neural network (IndRNN): building a longer and
    deeper RNN".

        h = relu(xW + u∘h + b)

    `W` is (n_in, n_hidden). `u` is (n_hidden,), and starts uniform from 0 to 1 (or a lower limit),
    so that the units' memories have every length. Named values: `h`.

    Args:
        activation: in place of relu.
        max_recurrence: u is clipped to ± this, because a unit's state grows as uᵗ. An entry that
            training takes past the limit acts as the limit, and gets no more gradient.
    """

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        activation: Callable[[ts.Tensor], ts.Tensor] = ts.relu,
        max_recurrence: float = 1.0,
    ) -> None:
        super().__init__(n_in, n_hidden)
        self.require_function("activation", activation)
        if not max_recurrence > 0:
            raise ValueError(f"IndRNNCell expected max_recurrence over 0, but got {max_recurrence}")
        self.activation, self.max_recurrence = activation, max_recurrence
        self.W = self.weights(n_in, n_hidden)
        self.u = nn.Parameter(nn.init.uniform(n_hidden, 0, min(max_recurrence, 1)))
        self.b = nn.Parameter(nn.init.zeros(n_hidden))

    def forward(self, x: ts.Tensor, h: ts.Tensor) -> Pair:
        """One step."""
        u = ts.clip(self.u, -self.max_recurrence, self.max_recurrence)
        h = self.activation(x @ self.W + u * h + self.b).named("h")
        return h, h
