"""What the layers that run along time have in common."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from tinygrad_seq.autograd.mode import no_grad
from tinygrad_seq.nn.arguments import require_sizes
from tinygrad_seq.nn.module import Module
from tinygrad_seq.nn.stream import Stream

Step = Callable[[Any, Any], tuple[Any, Any]]


class SequenceLayer(Module):
    """A layer called as `ys, state = layer(xs, state=None, context=None, **scan_options)`.

    Attributes:
        batch_first: whether `xs`, `ys`, `mask` and `resets` are (batch, time, ...), not (time,
            batch, ...). States are the same either way.
    """

    batch_first = False

    def initial_state(self, batch_size: int) -> Any:
        """The state that a call starts from when it is given none."""
        raise NotImplementedError

    def step_function(self, batch_size: int, context: Any = None) -> Step:
        """Begin a sequence, and return `step(x, state)`: one time step of the whole layer."""
        raise NotImplementedError

    def stream(self, batch_size: int = 1, state: Any = None, context: Any = None) -> Stream:
        """Serve one step at a time: `y = s(x)`, on arrays of (batch, ...).

        The stream has its own copy of the layer as it is now, so call `eval()` first to switch off
        dropout. It records no graph.
        """
        require_sizes("stream", batch_size=batch_size)
        with no_grad():
            return Stream(copy.deepcopy(self), batch_size, state, context)
