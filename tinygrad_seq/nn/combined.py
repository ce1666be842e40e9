"""Layers made of other sequence layers: side by side in both directions, or one above another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.nn.arguments import require_probability
from tinygrad_seq.nn.cell import Cell
from tinygrad_seq.nn.layers import dropout
from tinygrad_seq.nn.sequence_layer import SequenceLayer, Step
from tinygrad_seq.tree import describe, tree_map


class Bidirectional(SequenceLayer):
    """Reads a sequence forward with one layer and backward with another.

    Their outputs are joined on the last axis, and the state is (forward's, backward's). Padding is
    skipped in both directions. `resets` marks the first step of each episode, and neither direction
    carries anything across that border. `context` is one dict for both, or a pair.
    """

    def __init__(self, forward: SequenceLayer, backward: SequenceLayer) -> None:
        self.batch_first = _common_layout(self, (forward, backward))
        self.forward_layer, self.backward_layer = forward, backward

    def forward(
        self, xs: Any, state: Any = None, context: Any = None, **options: Any
    ) -> tuple[Any, Any]:
        """Return the joined outputs, and the pair of final states. See `Recurrent.forward`."""
        onward, back = _shares(self, 2, state, context, options)
        ahead, first = _run(self.forward_layer, xs, onward)
        back["reverse"] = not back.get("reverse")
        if back.get("resets") is not None:
            back["resets"] = _mirrored_resets(options, self.batch_first)
        behind, second = _run(self.backward_layer, xs, back)
        return tree_map(lambda *pair: ops.concatenate(pair, -1), ahead, behind), (first, second)

    def initial_state(self, batch_size: int) -> Any:
        """The pair of initial states."""
        layers = self.forward_layer, self.backward_layer
        return tuple(layer.initial_state(batch_size) for layer in layers)

    def step_function(self, batch_size: int, context: Any = None) -> Step:
        raise TypeError(
            "a bidirectional layer cannot run one step at a time, because its backward half starts "
            "from the end of the sequence. Call it on whole sequences, or use one direction."
        )


class Stack(SequenceLayer):
    """Feeds each layer's outputs to the next. The state is a tuple, with one entry for each layer.

    While training, `dropout` applies between layers, and not after the last. `context` is one dict
    for all the layers, or a tuple with a dict or None for each.
    """

    def __init__(self, *layers: SequenceLayer, dropout: float = 0.0) -> None:
        require_probability(self, "dropout", dropout)
        self.batch_first = _common_layout(self, layers)
        self.layers = list(layers)
        self.dropout = float(dropout)

    def forward(
        self, xs: Any, state: Any = None, context: Any = None, **options: Any
    ) -> tuple[Any, Any]:
        """Return the last layer's outputs, and every final state. See `Recurrent.forward`."""
        finals: list[Any] = []
        shares = _shares(self, len(self.layers), state, context, options)
        for layer, share in zip(self.layers, shares):
            xs, final = _run(layer, self._between(xs) if finals else xs, share)
            finals.append(final)
        return xs, tuple(finals)

    def _between(self, xs: Any) -> Any:
        if self.dropout and self.training:
            return tree_map(lambda x: dropout(x, self.dropout), xs)
        return xs

    def initial_state(self, batch_size: int) -> Any:
        """Each layer's initial state."""
        return tuple(layer.initial_state(batch_size) for layer in self.layers)

    def step_function(self, batch_size: int, context: Any = None) -> Step:
        shares = _shares(self, len(self.layers), None, context, {})
        steps = [
            layer.step_function(batch_size, share.get("context"))
            for layer, share in zip(self.layers, shares)
        ]

        def step(x: Any, state: Any) -> tuple[Any, Any]:
            states: list[Any] = []
            for inner, old in zip(steps, _parts(self, len(steps), "state", state)):
                x, new = inner(self._between(x) if states else x, old)
                states.append(new)
            return x, tuple(states)

        return step

    def extra_repr(self) -> str:
        return f"dropout={self.dropout}" if self.dropout else ""


def _run(layer: SequenceLayer, xs: Any, share: dict[str, Any]) -> tuple[Any, Any]:
    result = layer(xs, **share)
    # A lone tensor of two time steps would unpack without complaint.
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(
            "a layer of a Stack or Bidirectional must return (outputs, state), but "
            f"{type(layer).__name__} returned {describe(result)}. Apply it to the outputs instead."
        )
    return result[0], result[1]


def _common_layout(owner: SequenceLayer, layers: Sequence[Any]) -> bool:
    """Check that `layers` can be combined, and return their `batch_first`."""
    name = type(owner).__name__
    if not layers:
        raise ValueError(f"{name} expected at least one layer, but got none")
    for layer in layers:
        if isinstance(layer, Cell) or not callable(layer):
            raise TypeError(
                f"{name} expected layers that run whole sequences, one for each argument, but got "
                f"{type(layer).__name__}; wrap a cell as nn.Recurrent(cell)"
            )
    layouts = {bool(getattr(layer, "batch_first", False)) for layer in layers}
    if len(layouts) > 1:
        raise ValueError(f"{name} expected layers that agree on batch_first, but got both kinds")
    return layouts.pop()


def _shares(
    owner: SequenceLayer, count: int, state: Any, context: Any, options: dict[str, Any]
) -> list[dict[str, Any]]:
    """The keyword arguments of each of `count` inner layers."""
    shares = [options.copy() for _ in range(count)]
    if isinstance(context, dict):
        context = (context,) * count
    divided = ("state", state), ("context", context), ("reset_state", options.get("reset_state"))
    for name, value in divided:
        if value is not None:
            for share, part in zip(shares, _parts(owner, count, name, value)):
                share[name] = part
    return shares


def _parts(owner: SequenceLayer, count: int, name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, (tuple, list)) or len(value) != count:
        raise ValueError(
            f"{type(owner).__name__} expected {name} to be a tuple of {count}, one entry for each "
            f"of its layers, but got {describe(value)}. An entry may be None."
        )
    return value


def _mirrored_resets(options: dict[str, Any], batch_first: bool) -> np.ndarray:
    """The last real step before each reset, which is where the other direction starts afresh."""

    def in_running_order(flags: Any) -> np.ndarray:
        flags = ops.as_tensor(flags).numpy().astype(bool)
        return (flags.T if batch_first else flags)[order]

    order = slice(None, None, -1 if options.get("reverse") else 1)
    resets = in_running_order(options["resets"])
    length, batch = resets.shape
    times = np.arange(length)[:, None]
    if options.get("lengths") is not None:
        real = (times < ops.as_tensor(options["lengths"]).numpy())[order]
    elif options.get("mask") is not None:
        real = in_running_order(options["mask"])
    else:
        real = np.ones_like(resets)
    # For each step, the first real one after it; `length` where there is none.
    following = np.minimum.accumulate(np.where(real, times, length)[::-1])[::-1]
    following = np.vstack([following, np.full((1, batch), length)])[1:]
    mirrored = np.take_along_axis(np.pad(resets, ((0, 1), (0, 0))), following, 0)[order]
    return mirrored.T if batch_first else mirrored
