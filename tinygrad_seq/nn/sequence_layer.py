"""What the layers that run along time have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_seq.autograd.mode import no_grad
from tinygrad_seq.nn.arguments import require_sizes
from tinygrad_seq.nn.copying import snapshot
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

    def stream(
        self,
        batch_size: int = 1,
        state: Any = None,
        context: Any = None,
        *,
        keep_dropout: bool = False,
    ) -> Stream:
        """Serve one step at a time: `y = s(x)`, on arrays of (batch, ...).

        The stream has its own copy of every weight that the layer uses, so later updates do not
        reach it. It records no graph, and runs as after `eval()` unless `keep_dropout` is set.
        """
        require_sizes("stream", batch_size=batch_size)
        with no_grad():
            (layer, state, context), modules = snapshot(self, state, context)
            if not keep_dropout:
                for module in modules:
                    module.training = False
            return Stream(layer, batch_size, state, context)
