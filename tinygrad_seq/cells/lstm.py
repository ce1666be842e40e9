"""Variants of the LSTM. The state of each is (h, c), and the output is h."""

from __future__ import annotations

import numpy as np

import tinygrad_seq as ts
from tinygrad_seq import nn
from tinygrad_seq.cells.base import Pair, SizedCell


class PeepholeLSTMCell(SizedCell):
    """An LSTM whose gates see the cell state, which helps it to time events.

    Gers and Schmidhuber (2000), "Recurrent nets that time and count".

        i = σ(xW + hU + p_i∘c + b)
        f = σ(xW + hU + p_f∘c + b)
        c̃ = tanh(xW + hU + b)
        c = f∘c + i∘c̃
        o = σ(xW + hU + p_o∘c + b)        with the new c
        h = o∘tanh(c)

    `W` is (n_in, 4 n_hidden) and `U` (n_hidden, 4 n_hidden), in the order i, f, c̃, o. Each
    peephole is (n_hidden,). Named values: `i f o c_tilde c h`.
    """

    def __init__(self, n_in: int, n_hidden: int, forget_bias: float = 1.0) -> None:
        super().__init__(n_in, n_hidden)
        self.require_numbers(forget_bias=forget_bias)
        self.W = self.weights(n_in, 4 * n_hidden)
        self.U = self.weights(n_hidden, 4 * n_hidden)
        self.b = nn.Parameter(np.repeat([0.0, forget_bias, 0.0, 0.0], n_hidden))
        self.p_i, self.p_f, self.p_o = (self.weights(n_hidden) for _ in range(3))

    def initial_state(self, batch_size: int) -> Pair:
        """Zeros for h and c."""
        return self.zero_pair(batch_size)

    def forward(self, x: ts.Tensor, state: Pair) -> tuple[ts.Tensor, Pair]:
        """One step."""
        h, c = state
        i, f, c_tilde, o = ts.split(x @ self.W + h @ self.U + self.b, 4, axis=-1)
        i = ts.sigmoid(i + self.p_i * c).named("i")
        f = ts.sigmoid(f + self.p_f * c).named("f")
        c = (f * c + i * ts.tanh(c_tilde).named("c_tilde")).named("c")
        o = ts.sigmoid(o + self.p_o * c).named("o")
        h = (o * ts.tanh(c)).named("h")
        return h, (h, c)


class LayerNormLSTMCell(SizedCell):
    """An LSTM that normalises both of its products, and the cell state on its way out.

    Ba, Kiros and Hinton (2016), "Layer normalization".

        i, f, c̃, o = gain_x∘LN(xW) + gain_h∘LN(hU) + b
        c = σ(f)∘c + σ(i)∘tanh(c̃)
        h = σ(o)∘tanh(gain_c∘LN(c) + b_c)

    LN gives its last axis mean 0 and variance 1, so a single unit would ignore its cell state.
    `W` is (n_in, 4 n_hidden) and `U` (n_hidden, 4 n_hidden). Named values: `i f o c_tilde c h`.

    Args:
        recurrent_gain: the initial value of `gain_h`. At 1, the untrained cell's gradients can
            explode on long sequences.
    """

    def __init__(
        self,
        n_in: int,
        n_hidden: int,
        forget_bias: float = 1.0,
        recurrent_gain: float = 0.25,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(n_in, n_hidden)
        self.require_numbers(forget_bias=forget_bias)
        self.eps = eps
        self.W = self.weights(n_in, 4 * n_hidden)
        self.U = self.weights(n_hidden, 4 * n_hidden)
        # LN's slope at zero is 1/√eps. With no bias on c̃, a run of zero inputs would keep the
        # state there, and each of its steps would multiply the gradient by that slope.
        spread = nn.init.uniform(4 * n_hidden, -0.5, 0.5)
        self.b = nn.Parameter(np.repeat([0.0, forget_bias, 0.0, 0.0], n_hidden) + spread)
        self.gain_x = nn.Parameter(nn.init.ones(4 * n_hidden))
        self.gain_h = nn.Parameter(nn.init.constant(4 * n_hidden, recurrent_gain))
        self.gain_c = nn.Parameter(nn.init.ones(n_hidden))
        self.b_c = nn.Parameter(nn.init.zeros(n_hidden))

    def initial_state(self, batch_size: int) -> Pair:
        """Zeros for h and c."""
        return self.zero_pair(batch_size)

    def forward(self, x: ts.Tensor, state: Pair) -> tuple[ts.Tensor, Pair]:
        """One step."""
        h, c = state
        from_x = self.gain_x * ts.layer_norm(x @ self.W, self.eps)
        from_h = self.gain_h * ts.layer_norm(h @ self.U, self.eps)
        i, f, c_tilde, o = ts.split(from_x + from_h + self.b, 4, axis=-1)
        i, f, o = ts.sigmoid(i).named("i"), ts.sigmoid(f).named("f"), ts.sigmoid(o).named("o")
        c = (f * c + i * ts.tanh(c_tilde).named("c_tilde")).named("c")
        h = (o * ts.tanh(self.gain_c * ts.layer_norm(c, self.eps) + self.b_c)).named("h")
        return h, (h, c)


class ONLSTMCell(SizedCell):
    """The ordered-neurons LSTM: erasing a level erases those below it, like closing a phrase.

    Shen, Tan, Sordoni and Courville (2019), "Ordered neurons: integrating tree structures into
    recurrent neural networks".

        i, f, o = σ(xW + hU + b)
        c̃ = tanh(xW + hU + b)
        ĩ = 1 − cumsum(softmax(xW + hU + b))      (batch, levels), falls to 0
        f̃ = cumsum(softmax(xW + hU + b))          (batch, levels), rises to 1
        ω = ĩ∘f̃
        c = (f∘ω + f̃ − ω)∘c + (i∘ω + ĩ − ω)∘c̃
        h = o∘tanh(c)

    Each level holds `chunk_size` adjacent units. As ĩ ends at 0, the top level is never written:
    use at least two. `W` is (n_in, 4 n_hidden + 2 levels) and `U` (n_hidden, the same), in the
    order i, f, c̃, o, ĩ, f̃. Named values: `i f o c_tilde master_i master_f c h`.
    """

    def __init__(self, n_in: int, n_hidden: int, chunk_size: int = 1) -> None:
        super().__init__(n_in, n_hidden)
        self.chunk_size = self.checked_size("chunk_size", chunk_size, divides=n_hidden)
        width = 4 * n_hidden + 2 * (n_hidden // chunk_size)
        self.W = self.weights(n_in, width)
        self.U = self.weights(n_hidden, width)
        self.b = nn.Parameter(nn.init.zeros(width))

    def initial_state(self, batch_size: int) -> Pair:
        """Zeros for h and c."""
        return self.zero_pair(batch_size)

    def forward(self, x: ts.Tensor, state: Pair) -> tuple[ts.Tensor, Pair]:
        """One step."""
        h, c = state
        gates, masters = ts.split(x @ self.W + h @ self.U + self.b, [4 * self.hidden_size], axis=-1)
        i, f, c_tilde, o = ts.split(gates, 4, axis=-1)
        i, f, o = ts.sigmoid(i).named("i"), ts.sigmoid(f).named("f"), ts.sigmoid(o).named("o")
        c_tilde = ts.tanh(c_tilde).named("c_tilde")
        master_i, master_f = ts.split(masters, 2, axis=-1)
        master_i = self._per_unit((1 - ts.cumsum(ts.softmax(master_i), axis=-1)).named("master_i"))
        master_f = self._per_unit(ts.cumsum(ts.softmax(master_f), axis=-1).named("master_f"))
        both = master_i * master_f
        c = ((f * both + master_f - both) * c + (i * both + master_i - both) * c_tilde).named("c")
        h = (o * ts.tanh(c)).named("h")
        return h, (h, c)

    def _per_unit(self, gate: ts.Tensor) -> ts.Tensor:
        if self.chunk_size == 1:
            return gate
        repeated = ts.broadcast_to(gate[..., None], (*gate.shape, self.chunk_size))
        return repeated.reshape(gate.shape[0], self.hidden_size)
