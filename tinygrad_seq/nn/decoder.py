"""A cell, a layer or a function, as the step from tokens to logits that generation drives."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.mode import override
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.nn.arguments import cast, shape_of
from tinygrad_seq.nn.cell import Cell
from tinygrad_seq.nn.module import parameter_dtype
from tinygrad_seq.nn.recurrent import Recurrent
from tinygrad_seq.nn.sequence_layer import SequenceLayer, Step
from tinygrad_seq.nn.stream import batch_axes, growing_axes
from tinygrad_seq.scan.api import scan
from tinygrad_seq.tree import describe, flatten, tree_map

Function = Callable[[Any], Any] | None


def decoding(keep_dropout: bool) -> AbstractContextManager[None]:
    """The mode to decode in. It is this thread's alone, as another may be training the modules."""
    return override(recording=False, evaluating=not keep_dropout)


class _FunctionCell(Cell):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def initial_state(self, batch_size: int) -> None:
        return None

    def forward(self, x: Any, state: Any, **context: Any) -> Any:
        return self.function(x, state, **context)


class Decoder:
    """The checked arguments of `generate` and `beam_search`.

    Attributes:
        prompt: (time, batch) tokens.
        axes: the batch axis of each part of `state`, or −1 where it has none.
    """

    def __init__(
        self,
        owner: str,
        decoder: Any,
        start: Any,
        state: Any,
        context: Any,
        end: int | None,
        embed: Function,
        output: Function,
    ) -> None:
        if not callable(decoder):
            raise TypeError(
                f"{owner} expected a cell, a recurrent layer or a function step(tokens, state), "
                f"but got {type(decoder).__name__}"
            )
        if not isinstance(decoder, SequenceLayer):
            decoder = Recurrent(decoder if isinstance(decoder, Cell) else _FunctionCell(decoder))
        self.owner, self.layer, self.context = owner, decoder, context
        self.end, self.embed, self.output = end, embed, output

        prompt = ops.as_tensor(start).numpy()
        if prompt.dtype.kind not in "iu" or prompt.ndim > 2 or not prompt.size:
            raise ValueError(
                f"{owner} expected start to be one integer token, one for each row, or a prompt of "
                f"(time, batch), but got {prompt.dtype} of shape {prompt.shape}"
            )
        given = self._rows_given(state)
        self.batch = prompt.shape[-1] if prompt.ndim else next(iter(given), 1)
        if any(rows != self.batch for rows in given):
            raise ValueError(
                f"{owner} expected a state and a context with a batch of {self.batch}, but got "
                f"{describe(state)} and {describe(context)}. Give start one token for each row, "
                "and keep arrays that all rows share on the cell."
            )
        self.prompt = np.broadcast_to(prompt, (len(np.atleast_2d(prompt)), self.batch))
        self.prompt = self.prompt.astype(np.int64)
        state = decoder.initial_state(self.batch) if state is None else state
        self.state = cast(state, parameter_dtype(decoder))
        self.axes = batch_axes(decoder, self.state)

    def _rows_given(self, state: Any) -> list[int]:
        pairs = [] if state is None else zip(flatten(state)[0], batch_axes(self.layer, state))
        rows = [shape_of(leaf)[axis] for leaf, axis in pairs if axis >= 0]
        return rows + [leaf.shape[0] for leaf in flatten(self.context)[0] if shape_of(leaf)]

    def begin(self, copies: int, compile: bool | None) -> tuple[Step, Tensor, Any]:
        """Read the prompt, with `copies` of each row. Return the step, the tokens and the state."""
        rows = np.repeat(np.arange(self.batch), copies)
        context, state = self.context, self.state
        if copies > 1:
            context = tree_map(lambda leaf: leaf[rows] if shape_of(leaf) else leaf, context)
            state = self.rows_of(state, rows)
        inner = self.layer.step_function(len(rows), context)
        owner, embed, output, end = self.owner, self.embed, self.output, self.end

        def step(tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
            y, state = inner(tokens if embed is None else embed(tokens), state)
            return _logits(owner, y if output is None else output(y), len(tokens), end), state

        if len(self.prompt) > 1:
            earlier = self.prompt[:-1, rows]
            _, state = scan(lambda x, s: (None, step(x, s)[1]), earlier, state, compile=compile)
        return step, ops.as_tensor(self.prompt[-1, rows]), state

    def rows_of(self, state: Any, rows: np.ndarray) -> Any:
        """The given rows of every part of a state."""
        axes = iter(self.axes)

        def pick(leaf: Any) -> Any:
            axis = next(axes)
            return leaf if axis < 0 else leaf[(*[slice(None)] * axis, rows)]

        return tree_map(lambda _, leaf: pick(leaf), self.state, state)

    def has_plain_rows(self) -> bool:
        """Whether each part of the state has a batch axis, and none that could be taken for it."""
        shapes = map(shape_of, flatten(self.state)[0])
        is_known = growing_axes(self.layer, self.state) is not None
        return all(
            axis >= 0 and (is_known or self.batch not in shape[1:])
            for shape, axis in zip(shapes, self.axes)
        )

    def undefined(self) -> FloatingPointError:
        """The error for logits that give no distribution."""
        return FloatingPointError(
            f"{self.owner} got logits that are NaN, +inf or all -inf. Check the weights; "
            "ts.detect_anomaly() finds where a NaN starts."
        )


def _logits(owner: str, y: Any, rows: int, end: int | None) -> Tensor:
    if len(shape_of(y)) != 2 or len(y) != rows:
        raise ValueError(
            f"{owner} expected the decoder to output logits of shape ({rows}, vocabulary), but got "
            f"{describe(y)}. Pass output=, a function from the decoder's output to logits."
        )
    if end is not None and not 0 <= end < y.shape[1]:
        raise ValueError(f"{owner} expected an end token from 0 to {y.shape[1] - 1}, but got {end}")
    return ops.as_floating(y)
