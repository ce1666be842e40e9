"""The three classic cells. None has a gradient rule: each is its equations and no more.

Each holds `W` (input, gates × hidden), `U` (hidden, gates × hidden) and `b` (gates × hidden), with
the gates side by side. σ is the sigmoid, and ∘ the elementwise product.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.nn import init
from tinygrad_seq.nn.affine import AffineCell
from tinygrad_seq.nn.arguments import require_flags, require_sizes
from tinygrad_seq.nn.parameter import Parameter
from tinygrad_seq.ops import sigmoid, split, tanh, zeros

Activation = Callable[[Tensor], Tensor] | None


def _identity(x: Tensor) -> Tensor:
    return x


class RNNCell(AffineCell):
    """The Elman cell: h = f(xW + hU + b). The state and the output are h, (batch, n_hidden).

    Args:
        activation: f. None is the identity.
    """

    def __init__(
        self, n_in: int, n_hidden: int, bias: bool = True, activation: Activation = tanh
    ) -> None:
        super().__init__(n_in, n_hidden, 1, bias, activation=activation)
        self.activation = activation

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        """One step."""
        activation = self.activation or _identity
        a = x @ self.W + h @ self.U
        if self.b is not None:
            a = a + self.b
        h = activation(a).named("h")
        return h, h


class LSTMCell(AffineCell):
    """Long short-term memory. The state is (h, c), and the output is h.

        i, f, o = σ(xW + hU + b)
        c̃ = tanh(xW + hU + b)
        c = f∘c + i∘c̃
        h = o∘tanh(c)

    The gates' columns are in the order i, f, c̃, o.

    Args:
        activation: in place of the tanh of c̃. None is the identity.
        output_activation: in place of the tanh of c. None gives h = o∘c.
        proj_size: if not 0, h is then multiplied by `P`, (n_hidden, proj_size).
        forget_bias: the initial value of f's bias. At 1, the cell starts out remembering.
    """

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        bias: bool = True,
        activation: Activation = tanh,
        output_activation: Activation = tanh,
        proj_size: int = 0,
        forget_bias: float = 1.0,
    ) -> None:
        if proj_size != 0:
            require_sizes(self, proj_size=proj_size)
        functions = {"activation": activation, "output_activation": output_activation}
        super().__init__(n_in, n_hidden, 4, bias, proj_size, **functions)
        self.activation, self.output_activation = activation, output_activation
        self.proj_size = proj_size
        self.P = self._weights(n_hidden, proj_size) if proj_size else None
        if self.b is not None:
            self.b.assign(np.repeat([0, forget_bias, 0, 0], n_hidden))

    def initial_state(self, batch_size: int) -> tuple[Tensor, Tensor]:
        """Zeros for h and c."""
        sizes = self.proj_size or self.hidden_size, self.hidden_size
        dtype = self.W.dtype
        return zeros((batch_size, sizes[0]), dtype), zeros((batch_size, sizes[1]), dtype)

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """One step."""
        activation = self.activation or _identity
        output_activation = self.output_activation or _identity
        h, c = state
        a = x @ self.W + h @ self.U
        if self.b is not None:
            a = a + self.b
        i, f, c_tilde, o = split(a, 4, axis=-1)
        i = sigmoid(i).named("i")
        f = sigmoid(f).named("f")
        o = sigmoid(o).named("o")
        c_tilde = activation(c_tilde).named("c_tilde")
        c = (f * c + i * c_tilde).named("c")
        h = o * output_activation(c)
        if self.P is not None:
            h = h @ self.P
        return h.named("h"), (h, c)


class GRUCell(AffineCell):
    """The gated recurrent unit. The state and the output are h, (batch, n_hidden).

        r, z = σ(xW + hU + b)
        h̃ = tanh(xW + r∘(hU) + b)
        h = z∘h + (1 − z)∘h̃

    The gates' columns are in the order r, z, h̃.

    Args:
        reset_after: False applies r before the product: h̃ = tanh(xW + (r∘h)U + b).
        recurrent_bias: add `b_h`, (n_hidden,), to the product with U in h̃, as PyTorch does.
    """

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        bias: bool = True,
        reset_after: bool = True,
        recurrent_bias: bool = False,
    ) -> None:
        require_flags(self, reset_after=reset_after, recurrent_bias=recurrent_bias)
        super().__init__(n_in, n_hidden, 3, bias)
        self.reset_after = reset_after
        self.b_h = Parameter(init.zeros(n_hidden)) if bias and recurrent_bias else None

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        """One step."""
        from_x = x @ self.W
        if self.b is not None:
            from_x = from_x + self.b
        x_r, x_z, x_h = split(from_x, 3, axis=-1)
        if self.reset_after:
            h_r, h_z, h_h = split(h @ self.U, 3, axis=-1)
        else:
            U_gates, U_h = split(self.U, [2 * self.hidden_size], axis=-1)
            h_r, h_z = split(h @ U_gates, 2, axis=-1)
        r = sigmoid(x_r + h_r).named("r")
        z = sigmoid(x_z + h_z).named("z")
        past = h_h if self.reset_after else (r * h) @ U_h
        if self.b_h is not None:
            past = past + self.b_h
        if self.reset_after:
            past = r * past
        h_tilde = tanh(x_h + past).named("h_tilde")
        h = (z * h + (1 - z) * h_tilde).named("h")
        return h, h
