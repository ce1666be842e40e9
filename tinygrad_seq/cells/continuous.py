"""A cell in continuous time, for samples that come at irregular intervals."""

from __future__ import annotations

from typing import Any

import tinygrad_seq as ts
from tinygrad_seq import nn
from tinygrad_seq.cells.base import Pair, SizedCell


class CfCCell(SizedCell):
    """The closed-form continuous-time cell: elapsed time blends two states, with no ODE solver.

    Hasani et al. (2022), "Closed-form continuous-time neural networks", in the default form of
    the authors' ncps library.

        features = 1.7159 tanh(⅔ (xW + hU + b))            (batch, n_backbone)
        start, end, rate, offset = features W_heads + b_heads
        gate = σ(rate Δt + offset)
        h = (1 − gate)∘tanh(start) + gate∘tanh(end)

    The input is x, for Δt = 1, or a pair (x, Δt) with the time since each row's last sample:
    `layer((xs, gaps))`, where `gaps` is (time, batch). The state and the output are h. `W` is
    (n_in, n_backbone), `U` (n_hidden, n_backbone) and `W_heads` (n_backbone, 4 n_hidden).
    Named values: `features start end rate offset gate h`.

    Args:
        n_backbone: by default n_hidden.
    """

    def __init__(self, n_in: int, n_hidden: int, n_backbone: int | None = None) -> None:
        super().__init__(n_in, n_hidden)
        width = self.checked_size("n_backbone", n_hidden if n_backbone is None else n_backbone)
        self.W = nn.Parameter(nn.init.glorot_uniform((n_in, width)))
        self.U = nn.Parameter(nn.init.glorot_uniform((n_hidden, width)))
        self.b = nn.Parameter(nn.init.zeros(width))
        self.W_heads = nn.Parameter(nn.init.glorot_uniform((width, 4 * n_hidden)))
        self.b_heads = nn.Parameter(nn.init.zeros(4 * n_hidden))

    def forward(self, x: ts.Tensor | Pair, h: ts.Tensor) -> Pair:
        """One step."""
        x, elapsed = x if isinstance(x, tuple) else (x, None)
        features = (1.7159 * ts.tanh(2 / 3 * (x @ self.W + h @ self.U + self.b))).named("features")
        start, end, rate, offset = ts.split(features @ self.W_heads + self.b_heads, 4, axis=-1)
        start, end = start.named("start"), end.named("end")
        rate, offset = rate.named("rate"), offset.named("offset")
        drift = rate if elapsed is None else rate * elapsed[:, None]
        gate = ts.sigmoid(drift + offset).named("gate")
        h = ((1 - gate) * ts.tanh(start) + gate * ts.tanh(end)).named("h")
        return h, h

    def check_input(self, x: Any, leading: tuple[str, ...]) -> None:
        x, elapsed = x if isinstance(x, tuple) and len(x) == 2 else (x, None)
        super().check_input(x, leading)
        if elapsed is not None and getattr(elapsed, "shape", None) != x.shape[:-1]:
            raise ValueError(
                f"CfCCell expected elapsed times of shape ({', '.join(leading)}) = {x.shape[:-1]}, "
                f"but got {getattr(elapsed, 'shape', type(elapsed).__name__)}. Pass an array with "
                "one number for each sample; np.broadcast_to repeats shared ones."
            )
