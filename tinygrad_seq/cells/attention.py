"""A decoder that looks back at an encoder's outputs."""

from __future__ import annotations

from typing import Any

import tinygrad_seq as ts
from tinygrad_seq import nn
from tinygrad_seq.cells.base import SizedCell

State = tuple[ts.Tensor, ts.Tensor, ts.Tensor]


class AttentionDecoderCell(SizedCell):
    """An LSTM that reads a memory by attention, and feeds what it read into its next step.

    Luong, Pham and Manning (2015), "Effective approaches to attention-based neural machine
    translation": global attention with the general score and input feeding.

        h, c = LSTM([x, h̃], (h, c))
        attention = softmax(hW_a memoryᵀ)        (batch, source), zero where masked
        context = attention memory               (batch, n_memory)
        h̃ = tanh([context, h] W_c)

    Call the layer with `context={"memory": memory, "memory_mask": mask}`; see `begin`. The state
    is (h, c, h̃), and the output is h̃. `W_a` is (n_hidden, n_memory) and `W_c`
    (n_memory + n_hidden, n_hidden). Named values: `attention context h_tilde`, and the LSTM's.

    Args:
        n_memory: the memory's number of features, by default n_hidden.
    """

    def __init__(self, n_in: int, n_hidden: int, n_memory: int | None = None) -> None:
        super().__init__(n_in, n_hidden)
        self.memory_size = self.checked_size("n_memory", n_hidden if n_memory is None else n_memory)
        self.lstm = nn.LSTMCell(n_in + n_hidden, n_hidden)
        self.W_a = self.weights(n_hidden, self.memory_size)
        self.W_c = self.weights(self.memory_size + n_hidden, n_hidden)

    def initial_state(self, batch_size: int) -> State:
        """Zeros for h, c and h̃."""
        return (*self.zero_pair(batch_size), super().initial_state(batch_size))

    def begin(  # type: ignore[override]
        self, batch_size: int, memory: Any = None, memory_mask: Any = None
    ) -> dict[str, Any]:
        """Check the memory, and clear its padding so that even NaN there reaches no result.

        Args:
            memory: (batch, source, n_memory). From an encoder's outputs, `ys.swapaxes(0, 1)`.
            memory_mask: (batch, source), true at real positions. By default all are real.
        """
        shape = getattr(memory, "shape", ())
        if len(shape) != 3 or shape[::2] != (batch_size, self.memory_size):
            raise ValueError(
                "AttentionDecoderCell expected a memory of shape (batch, source, features) = "
                f"({batch_size}, any, {self.memory_size}), but got "
                f"{shape or type(memory).__name__}. Pass context={{'memory': ys.swapaxes(0, 1)}} "
                "for an encoder's outputs ys, and build the cell with their size as n_memory."
            )
        if memory_mask is not None:
            memory_mask = ts.as_tensor(memory_mask) != 0
            if memory_mask.shape != shape[:2]:
                raise ValueError(
                    "AttentionDecoderCell expected a memory_mask of shape (batch, source) = "
                    f"{shape[:2]}, but got {memory_mask.shape}; transpose a mask with time first"
                )
            memory = ts.where(memory_mask[..., None], memory, 0)
        return {"memory": memory, "memory_mask": memory_mask}

    def forward(
        self, x: ts.Tensor, state: State, memory: ts.Tensor, memory_mask: ts.Tensor | None = None
    ) -> tuple[ts.Tensor, State]:
        """One step."""
        h, c, h_tilde = state
        _, (h, c) = self.lstm(ts.concatenate([x, h_tilde], axis=-1), (h, c))
        scores = ts.einsum("bsd,bd->bs", memory, h @ self.W_a)
        attention = ts.softmax(scores, mask=memory_mask).named("attention")
        context = ts.einsum("bs,bsd->bd", attention, memory).named("context")
        h_tilde = ts.tanh(ts.concatenate([context, h], axis=-1) @ self.W_c).named("h_tilde")
        return h_tilde, (h, c, h_tilde)
