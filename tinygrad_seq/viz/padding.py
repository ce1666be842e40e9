"""Seeing through a scan's padding.

With `lengths=` or `mask=`, every row runs every step, and `Select` operations keep the padded rows
out of the results. A picture leaves those out. It draws the step as it is without padding, and
marks the padded rows of its values.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tinygrad_seq.autograd.mode import Observer, thread
from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.autograd.operation import Operation
from tinygrad_seq.autograd.place import Loop, Scope
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.ir.primitives import primitive
from tinygrad_seq.ops.gradient_flow import Identity
from tinygrad_seq.transforms.symbolic_zeros import AtTime, Select
from tinygrad_seq.viz.arrays import Padding
from tinygrad_seq.viz.timeline import Moment

MOST_ROWS_NAMED = 3


class LastReal(Identity):
    """Stands for the choice of each row's last real state, where that is the picture's result."""

    name = "last_real"


def padded_rows(loop: Loop, step: int) -> tuple[int, ...]:
    return () if loop.mask is None else tuple(np.flatnonzero(~loop.mask[step]).tolist())


def padding_note(loop: Loop | None, steps: list[int]) -> str:
    """Which rows are padded, for a block of one step."""
    rows = padded_rows(loop, steps[0]) if loop and len(steps) == 1 else ()
    if len(rows) > MOST_ROWS_NAMED:
        return f"{len(rows)} rows padded"
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows))} padded" if rows else ""


def _padded_moment(scope: Scope | None) -> Moment | None:
    """The innermost step around `scope` in which some rows are padding."""
    for each in scope.outward() if scope else ():
        if each.loop and each.loop.mask is not None and not each.loop.mask[each.step].all():
            assert each.step is not None
            return each.loop, each.step
    return None


class PaddingWatch(Observer):
    """Follows the batch axis through padded steps.

    Attributes:
        sources: for the result of each `Select`, the value that it equals in the real rows.
    """

    def __init__(self) -> None:
        self.sources: dict[Variable, Tensor] = {}
        self._marks: dict[Variable, tuple[Moment, Padding]] = {}

    def source(self, variable: Variable) -> Variable:
        """What a picture draws in place of `variable`."""
        return self.sources[variable].variable() if variable in self.sources else variable

    def of(self, variable: Variable) -> Padding | None:
        """The padding of `variable` in its own step."""
        return self._marks[variable][1] if variable in self._marks else None

    def as_read(self, variable: Variable, scope: Scope | None) -> Padding | None:
        """Its padding for a reader in `scope`. To a later step, a state that waited is real."""
        moment, padding = self._marks.get(variable, (None, None))
        return padding if moment and moment == _padded_moment(scope) else None

    def mark(self, variable: Variable, axis: int = 0) -> None:
        """If the step that is running has padding, note that `variable` may have it on `axis`."""
        if moment := _padded_moment(thread.mode.scope):
            loop, step = moment
            if variable.shape[axis : axis + 1] == loop.mask.shape[1:]:
                self._marks[variable] = moment, Padding(axis, padded_rows(loop, step))

    def on_forward(self, operation: Operation, inputs: Sequence[Tensor], out: Tensor) -> None:
        if (moment := _padded_moment(thread.mode.scope)) is None:
            return
        if isinstance(operation, Select):
            own = self.sources.get(inputs[1].variable(), inputs[1])
            if out.requires_grad:
                self.sources[out.variable()] = own
            out.name = own.name
        if isinstance(operation, (Select, AtTime)):
            return self.mark(out.variable())

        marks = {n: self._marks.get(each.variable()) for n, each in enumerate(inputs)}
        batch = {(n, mark[1].axis) for n, mark in marks.items() if mark and mark[0] == moment}
        links = primitive(operation).links(operation, [each.shape for each in inputs], out.shape)
        # A user's function says nothing of its axes. It is taken to leave the batch first.
        links = links or [(n, 0, 0) for n in marks]
        for n, axis, to in links:
            if (n, axis) in batch:
                return self.mark(out.variable(), to)
