"""Serving a layer one step at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.nn.arguments import cast, is_like, shape_of, state_error
from tinygrad_seq.nn.cell import Cell, knows_its_state
from tinygrad_seq.nn.module import parameter_dtype
from tinygrad_seq.ops.random import private_stream
from tinygrad_seq.scan.stream import Stepper
from tinygrad_seq.tree import describe, flatten, leaves_like, tree_map, unflatten

if TYPE_CHECKING:
    from tinygrad_seq.nn.sequence_layer import SequenceLayer


class Stream(Stepper):
    """What `layer.stream()` returns. `y = s(x)` advances every row by one step.

    Attributes:
        state: the current state, as arrays in the layer's layout. It can be read and set.
    """

    def __init__(self, layer: SequenceLayer, batch_size: int, state: Any, context: Any) -> None:
        dtype = parameter_dtype(layer)
        inner = layer.step_function(batch_size, context)
        known = state is None or _knows_its_state(layer)
        self._fresh = fresh = cast(layer.initial_state(batch_size) if known else state, dtype)
        self._axes = unflatten(flatten(fresh)[1], batch_axes(layer, fresh))
        self.batch_size = batch_size

        def checked(state: Any) -> Any:
            if not is_like(fresh, state):
                raise state_error(layer, fresh, state, batch_size)
            return cast(state, dtype)

        def step(x: Any, state: Any) -> Any:
            if any(shape_of(leaf)[:1] != (batch_size,) for leaf in flatten(x)[0]):
                raise ValueError(
                    f"this stream expected one step of shape (batch, ...) with a batch of "
                    f"{batch_size}, but got {describe(x)[:200]}. For a batch of one, pass the "
                    "array x[None]; for another size, make a stream with that batch_size."
                )
            return inner(cast(x, dtype), checked(state))

        super().__init__(step, fresh if state is None else checked(state))

    def reset(self, rows: Any = None) -> None:
        """Return rows to the layer's initial state: all, or those given by indices or booleans."""
        fresh = tree_map(lambda leaf: ops.as_tensor(leaf).numpy().copy(), self._fresh)
        if rows is None:
            self.state = fresh
            return
        chosen, rows = np.zeros(self.batch_size, bool), np.asarray(rows)
        try:
            chosen[rows if rows.size else []] = True
        except IndexError:
            raise IndexError(
                f"reset expected row numbers below {self.batch_size}, or {self.batch_size} "
                f"booleans, but got {rows}"
            ) from None

        def mixed(new: np.ndarray, old: np.ndarray, axis: int) -> np.ndarray:
            if axis < 0:
                raise ValueError(
                    f"reset cannot pick rows of a part of the state of shape {new.shape}, which "
                    "has no batch axis; give it one, or reset all rows"
                )
            return np.where(chosen.reshape(-1, *[1] * (new.ndim - axis - 1)), new, old)

        self.state = tree_map(mixed, fresh, self.state, self._axes)


def _knows_its_state(layer: SequenceLayer) -> bool:
    cell = getattr(layer, "cell", None)
    return not isinstance(cell, Cell) or knows_its_state(cell)


def batch_axes(layer: SequenceLayer, state: Any) -> list[int]:
    """The batch axis of each leaf of a layer's state, or −1 where it has none.

    It is the axis along which the initial state grows with the batch, and otherwise the first.
    """
    return growing_axes(layer, state) or [0 if rank else -1 for rank in _ranks(flatten(state)[0])]


def growing_axes(layer: SequenceLayer, state: Any) -> list[int] | None:
    """The `batch_axes`, if the layer's initial state shows them."""
    leaves, structure = flatten(state)
    if _knows_its_state(layer):
        with private_stream(0):
            one, two = (leaves_like(structure, layer.initial_state(rows)) for rows in (1, 2))
        if one is not None and two is not None and _ranks(one) == _ranks(leaves):
            grew = [
                np.flatnonzero(np.not_equal(shape_of(a), shape_of(b))) for a, b in zip(one, two)
            ]
            return [int(axes[0]) if len(axes) else -1 for axes in grew]
    return None


def batch_moved(state: Any, axes: Sequence[int], to_front: bool) -> Any:
    """A state with the `batch_axes` of its parts moved to the front, or back again."""
    leaves, structure = flatten(state)
    for n, axis in enumerate(axes):
        if axis > 0:
            leaves[n] = ops.moveaxis(leaves[n], *((axis, 0) if to_front else (0, axis)))
    return unflatten(structure, leaves)


def _ranks(leaves: list[Any]) -> list[int]:
    return [len(shape_of(leaf)) for leaf in leaves]
