"""A scan as one operation of a graph. Its derivatives and its `vmap` are scans again.

Its body is the step for one row of the batch, and it means:

    for each row:
        for each time, where the mask is true:
            ys[time], state, terms = body(xs[time], state, consts)
            sums += terms

Other entries of the ys are zero. Its inputs are the xs, the state, the consts and any mask, and its
results are the ys, the final state and the sums. The derivative of a scan needs the sums, for the
gradients of the consts.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.mode import override, thread
from tinygrad_seq.autograd.operation import Compound, Shape
from tinygrad_seq.autograd.place import Loop, Scope
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.ir.graph import Result, Step, Value, evaluate
from tinygrad_seq.native.cache import Recent

T = TypeVar("T")
Axis = int | None


def with_rows(shape: Shape, axis: Axis, rows: int) -> Shape:
    """`shape` with another size for its batch axis, if it has one."""
    return shape if axis is None else (*shape[:axis], rows, *shape[axis + 1 :])


class Axes(NamedTuple):
    """Where the batch axis is in each of a body's values, which have size 1 there.

    An input without one is the same for every row, and so is such an output or part of the state.
    A sum without one is the total over all rows.
    """

    xs: tuple[Axis, ...]
    state: tuple[Axis, ...]
    consts: tuple[Axis, ...]
    ys: tuple[Axis, ...]
    sums: tuple[Axis, ...] = ()


class Body:
    """A step. Equal steps share one body, and with it their derivatives and their machine code."""

    _known = Recent(1024)

    def __init__(self, step: Step) -> None:
        self.step = step
        self.kept_state = step.state  # what the derivative keeps of each step's state
        self._derived: dict[Hashable, Any] = {}

    @staticmethod
    def of(step: Step) -> Body:
        key = step.graph().key(), *map(len, step)
        return Body._known.get(key) or Body._known.put(key, Body(step))

    def derived(self, key: Hashable, derive: Callable[[], T]) -> T:
        """Something that follows from the step and `key`, made on first use."""
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]

    def needing_gradients(self, wanted: Sequence[bool]) -> set[Value]:
        """The values that depend on the `wanted` inputs, at this step or through earlier ones."""
        return self.derived(("needing", *wanted), lambda: needing_gradients(self.step, wanted))


def needing_gradients(step: Step, wanted: Sequence[bool]) -> set[Value]:
    """See `Body.needing_gradients`."""
    graph = step.graph()
    found = {value for value, is_wanted in zip(graph.inputs, wanted) if is_wanted}
    while True:
        for node in graph.nodes:
            differentiable = node.operation.differentiable and node.dtype.kind == "f"
            if differentiable and not found.isdisjoint(node.inputs):
                found.add(node)
        carried = {old for old, new in zip(step.state, step.new_state) if new in found}
        if carried <= found:
            return found
        found |= carried


@dataclass(unsafe_hash=True, repr=False)
class Scan(Compound):
    body: Body
    axes: Axes
    length: int
    rows: int
    reverse: bool = False
    checkpoint: bool = False
    masked: bool = False  # whether the last input is a (length, rows) mask
    # For a scan that a user wrote: `source(scan, inputs)` runs its traced step in the plain loop.
    source: Any = field(default=None, compare=False)
    name = "scan"

    # The layers above plug these in: the compiler, and the rule that makes a reversed scan.
    runtime: ClassVar[Any]
    rule: ClassVar[Any]

    def split(self, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T], list[T]]:
        """The inputs as xs, state, consts, and a list of any mask."""
        axes, inputs = self.axes, list(inputs)
        state = len(axes.xs) + len(axes.state)
        consts = state + len(axes.consts)
        return (
            inputs[: len(axes.xs)],
            inputs[len(axes.xs) : state],
            inputs[state:consts],
            inputs[consts:],
        )

    def split_results(self, results: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The results as ys, final state and sums."""
        ys, state, results = len(self.axes.ys), len(self.axes.ys + self.axes.state), list(results)
        return results[:ys], results[ys:state], results[state:]

    def input_axes(self) -> list[Axis]:
        """The batch axis of each input."""
        return [*_after_time(self.axes.xs), *self.axes.state, *self.axes.consts, *[1] * self.masked]

    def results(self) -> list[Result]:
        """The operations that pick each result."""
        step, axes = self.body.step, self.axes
        values = [*step.ys, *step.state, *step.sums]
        shapes = [
            with_rows(v.shape, a, self.rows)
            for v, a in zip(values, axes.ys + axes.state + axes.sums)
        ]
        shapes[: len(step.ys)] = [(self.length, *shape) for shape in shapes[: len(step.ys)]]
        places = zip(shapes, values, [*_after_time(axes.ys), *axes.state, *axes.sums])
        return [
            Result(n, shape, value.dtype, axis) for n, (shape, value, axis) in enumerate(places)
        ]

    def infer(self, *inputs: Any) -> tuple[Shape, np.dtype]:
        # Only `Result` reads this value. Its one axis lets the batch axis be followed through it.
        return (self.rows,), np.dtype(np.float32)

    def differentiable_results(self, wanted: Sequence[bool]) -> list[bool]:
        def derive() -> list[bool]:
            step, needing = self.body.step, self.body.needing_gradients(wanted)
            return [value in needing for value in (*step.ys, *step.state, *step.sums)]

        return self.body.derived(("differentiable", *wanted), derive)

    def adds_up_rows(self, wanted: Sequence[bool]) -> bool:
        """Whether an x, a y or a part of the state is the same in all rows, and has a gradient."""
        step, axes, needing = self.body.step, self.axes, self.body.needing_gradients(wanted)
        varying = zip(step.xs + step.state + step.ys, axes.xs + axes.state + axes.ys)
        return self.rows > 1 and any(axis is None and value in needing for value, axis in varying)

    def forward(self, wanted: Sequence[bool], *arrays: Any) -> Any:
        return Scan.runtime.forward(self, wanted, arrays)

    def backward(self, grads: dict[int, Any], residuals: Any, *arrays: Any) -> list[Any]:
        return Scan.runtime.backward(self, grads, residuals, arrays)

    def pull_back(
        self, grads: dict[int, Tensor], residuals: Any, inputs: list[Tensor], wanted: list[bool]
    ) -> Any:
        return Scan.rule(self, grads, residuals, inputs, wanted)

    def expand(self, *inputs: Tensor) -> list[Tensor]:
        if self.source is not None:
            return self.source(self, inputs)
        xs, state, consts, mask = self.split(inputs)
        real = mask[0].numpy() if mask else np.ones((self.length, self.rows), bool)
        loop, axes = Loop(self.length, self.reverse, None), self.input_axes()
        rows = [
            self._one_row(
                [_row_of(*pair, row) for pair in zip(xs + state + consts, axes)], real[:, row], loop
            )
            for row in range(self.rows)
        ]
        first_sum = len(self.axes.ys + self.axes.state)
        return [
            ops.concatenate(parts, result.axis)
            if result.axis is not None
            else sum(parts[1:], parts[0])
            if result.index >= first_sum
            else parts[0]
            for result, parts in zip(self.results(), zip(*rows))
        ]

    def _one_row(self, inputs: list[Tensor], real: np.ndarray, loop: Loop) -> list[Tensor]:
        step, around = self.body.step, thread.mode.scope
        (xs, state, consts, _), graph = self.split(inputs), step.graph()
        ys = [[ops.zeros(*y.type) for y in step.ys]] * self.length
        sums = [ops.zeros(*each.type) for each in step.sums]
        for time in np.flatnonzero(real)[:: -1 if self.reverse else 1].tolist():
            with override(scope=Scope(around, loop=loop, step=time)):
                outputs = evaluate(graph, [x[time] for x in xs] + state + consts)
                ys[time], state, terms = self.split_results(list(map(ops.as_tensor, outputs)))
                sums = [total + term for total, term in zip(sums, terms)]
        return [*map(ops.stack, zip(*ys)), *state, *sums]


def _after_time(axes: Sequence[Axis]) -> list[Axis]:
    return [None if axis is None else axis + 1 for axis in axes]


def _row_of(tensor: Tensor, axis: Axis, row: int) -> Tensor:
    return tensor if axis is None else tensor[(slice(None),) * axis + (slice(row, row + 1),)]
