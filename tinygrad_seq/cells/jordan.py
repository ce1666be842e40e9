"""A cell that reads its own last output."""

from __future__ import annotations

from collections.abc import Callable

import tinygrad_seq as ts
from tinygrad_seq import nn
from tinygrad_seq.cells.base import Pair, SizedCell


class JordanCell(SizedCell):
    """The general recurrence (y, h) = f(x, last y, last h), with one layer for each.

    Feeding the output back is from Jordan (1986), "Serial order: a parallel distributed processing
    approach". His network has no U, and feeds back a decaying sum of past outputs where this one
    feeds back the last. Without V, this is Elman's cell and an output layer.

        h = tanh(xW + yV + hU + b)
        y = g(hW_y + b_y)                 (batch, n_out)

    The state is (y, h), and the output is y. `W` is (n_in, n_hidden), `V` (n_out, n_hidden),
    `U` (n_hidden, n_hidden) and `W_y` (n_hidden, n_out). Named values: `h y`.

    Args:
        n_out: by default n_hidden.
        output_activation: g, such as `ts.softmax`. None is the identity.
    """

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        n_out: int | None = None,
        output_activation: Callable[[ts.Tensor], ts.Tensor] | None = None,
    ) -> None:
        super().__init__(n_in, n_hidden)
        self.output_size = self.checked_size("n_out", n_hidden if n_out is None else n_out)
        if output_activation is not None:
            self.require_function("output_activation", output_activation)
        self.output_activation = output_activation
        self.W = self.weights(n_in, n_hidden)
        self.V = self.weights(self.output_size, n_hidden)
        self.U = self.weights(n_hidden, n_hidden)
        self.b = nn.Parameter(nn.init.zeros(n_hidden))
        self.W_y = self.weights(n_hidden, self.output_size)
        self.b_y = nn.Parameter(nn.init.zeros(self.output_size))

    def initial_state(self, batch_size: int) -> Pair:
        """Zeros for y and h."""
        y = ts.zeros((batch_size, self.output_size), self.W.dtype)
        return y, super().initial_state(batch_size)

    def forward(self, x: ts.Tensor, state: Pair) -> tuple[ts.Tensor, Pair]:
        """One step."""
        y, h = state
        h = ts.tanh(x @ self.W + y @ self.V + h @ self.U + self.b).named("h")
        y = h @ self.W_y + self.b_y
        y = (y if self.output_activation is None else self.output_activation(y)).named("y")
        return y, (y, h)
