"""Batch-axis inference, and reducing a step to what it does to one row.

Each operation links some axes of its inputs to axes of its result. The batch axis is everything
linked to the first axis of the inputs and the state; sizes alone never decide. If no operation
reduces, cuts or merges it, rows are independent: threads can take some each, padding can be
skipped, and one piece of code serves every batch size.

    before: h[32, 64] @ U[64, 64] * mask[32, 64]
    after:  h[1, 64] @ U[64, 64] * mask[1, 64]      U is shared; mask has a row for each row

Otherwise the whole batch is treated as one large row.
"""

from __future__ import annotations

from collections.abc import Container, Hashable
from dataclasses import replace
from typing import NamedTuple

from tinygrad_seq.autograd.operation import Operation, Shape
from tinygrad_seq.ir.custom_gradient import CustomGradient
from tinygrad_seq.ir.graph import Builder, Graph, Literal, Step, Value, ValueType
from tinygrad_seq.ir.primitives import aligned, has_linear_rule, primitive
from tinygrad_seq.ir.scan import Axes, Axis, Body, with_rows
from tinygrad_seq.ops.shape import BroadcastTo


class Rows(NamedTuple):
    """A step for one row, and where the rows are."""

    body: Body
    axes: Axes
    size: int
    consts: list[int]  # for each const of the body, which of the whole step's it is
    obstacle: str | None  # why the whole batch is one row, if it has several


class _Axes:
    """Sets of linked axes. A const counts anew at each use, since it may play several roles."""

    def __init__(self, consts: list[Value]) -> None:
        self.consts = set(consts)
        self.parent: dict[Hashable, Hashable] = {}
        self.shapes: dict[Hashable, Shape] = {}
        self.blocked: list[tuple[Hashable, Value]] = []

    def use(self, node: Value, position: int) -> Hashable:
        value = node.inputs[position]
        tensor = (node, position) if value in self.consts else value
        self.shapes[tensor] = value.shape
        return tensor

    def find(self, axis: Hashable) -> Hashable:
        while (parent := self.parent.get(axis, axis)) != axis:
            self.parent[axis] = axis = self.parent.get(parent, parent)
        return axis

    def join(self, first: Hashable, second: Hashable) -> None:
        self.parent[self.find(first)] = self.find(second)

    def join_all(self, first: Hashable, second: Value) -> None:
        for axis in range(second.ndim):
            self.join((first, axis), (second, axis))

    def follow(self, graph: Graph) -> None:
        self.shapes |= {value: value.shape for value in graph.inputs + graph.nodes}
        for node in graph.nodes:
            uses = [self.use(node, position) for position in range(len(node.inputs))]
            if isinstance(node.operation, CustomGradient):
                self._follow_rule(node, uses)
                continue
            links = primitive(node.operation).links(
                node.operation, [each.shape for each in node.inputs], node.shape
            )
            for position, axis, out_axis in links:
                self.join((uses[position], axis), (node, out_axis))
            free: set[Hashable] = {(uses[position], axis) for position, axis, _ in links}
            free |= {(node, axis) for _, _, axis in links}
            ends = uses if isinstance(node.operation, (BroadcastTo, Literal)) else [*uses, node]
            axes = [(end, axis) for end in ends for axis in range(len(self.shapes[end]))]
            self.blocked += [(axis, node) for axis in axes if axis not in free]

    def _follow_rule(self, node: Value, uses: list[Hashable]) -> None:
        rule = node.operation.rule
        self.follow(rule)
        self.join_all(uses[0], node)
        for outer, inner in zip([node, *uses], rule.inputs):
            self.join_all(outer, inner)
        for position, gradient in zip(node.operation.positions, rule.outputs):
            # The gradient may be broadcast: it lines up with its input, and with the result.
            for _, axis, at in aligned(0, node.inputs[position].shape, gradient.shape):
                self.join((uses[position], axis), (gradient, at))
            if gradient.shape == node.shape != node.inputs[position].shape:
                self.join_all(node, gradient)


def batch_axes(step: Step, size: int) -> tuple[dict[Hashable, int], str | None]:
    """The batch axis of each value and each use of a const; or else, what stands in the way."""
    axes = _Axes(step.consts)
    axes.follow(step.graph())
    for old, new in zip(step.state, step.new_state):
        axes.join_all(old, new)
    for value in step.xs + step.state + step.ys:
        if value.shape[:1] == (size,):
            axes.join((value, 0), "batch")
    batch = axes.find("batch")
    for axis, node in axes.blocked:
        if axes.find(axis) == batch:
            return {}, f"{node.operation.name} works across the batch axis"
    found: dict[Hashable, int] = {}
    for tensor, shape in axes.shapes.items():
        for axis in range(len(shape)):
            if axes.find((tensor, axis)) == batch and found.setdefault(tensor, axis) != axis:
                return {}, "a value has the batch axis twice"
    for node in step.graph().nodes:
        if _needs_total_gradient(node, found):
            return {}, f"{node.operation.name} needs the gradient of the whole batch"
    return found, None


def _needs_total_gradient(node: Value, batched: Container[Hashable]) -> bool:
    """Whether running `node`'s rule for each row, and adding up, would give another gradient."""
    gradients = node.operation.rule.outputs if isinstance(node.operation, CustomGradient) else ()
    is_shared = any(value not in batched for value in (node, *gradients))
    return is_shared and not has_linear_rule(node.operation)


def _resized(node: Value, axes: dict[Hashable, int], input_axis: Axis) -> Operation:
    """`node`'s operation, with 1 wherever it spells out the batch size."""
    if isinstance(node.operation, CustomGradient):
        return replace(node.operation, rule=_one_row(node.operation.rule, [], axes, Builder())[0])
    return primitive(node.operation).for_one_row(node, axes.get(node), input_axis)


def _one_row(
    graph: Graph, consts: list[Value], axes: dict[Hashable, int], builder: Builder
) -> tuple[Graph, dict[tuple[int, Axis], Value]]:
    def row_type(value: Value, axis: Axis) -> ValueType:
        return with_rows(value.shape, axis, 1), value.dtype

    number = {const: n for n, const in enumerate(consts)}
    new = {v: builder.input(row_type(v, axes.get(v))) for v in graph.inputs if v not in number}
    inputs = list(new.values())
    new_consts: dict[tuple[int, Axis], Value] = {}
    for node in graph.nodes:
        operands = []
        for position, value in enumerate(node.inputs):
            if value in number:
                use = number[value], axes.get((node, position))
                if use not in new_consts:
                    new_consts[use] = builder.input(row_type(value, use[1]))
                operands.append(new_consts[use])
            else:
                operands.append(new[value])
        first = node.inputs[0] if node.inputs else None
        input_axis = axes.get((node, 0) if first in number else first)
        new[node] = builder.add(_resized(node, axes, input_axis), *operands)
    return Graph(inputs, [new[value] for value in graph.outputs]), new_consts


def infer_batch_axis(step: Step, whole: bool = False) -> Rows:
    """The step for one row, and where the rows are. `whole` makes the batch one row."""
    size = next((value.shape[0] for value in step.xs + step.state if value.shape), 1)
    axes: dict[Hashable, int] = {}
    obstacle = None
    if size > 1 and not whole:
        axes, obstacle = batch_axes(step, size)
    elif size == 0:
        obstacle = "the batch is empty"
    graph, consts = _one_row(step.graph(), step.consts, axes, Builder())
    row = step.with_graph(Graph([*graph.inputs, *consts.values()], graph.outputs))
    xs, state, ys = (tuple(map(axes.get, part)) for part in (step.xs, step.state, step.ys))
    places = Axes(xs, state, tuple(axis for _, axis in consts), ys)
    return Rows(Body.of(row), places, size if axes else 1, [n for n, _ in consts], obstacle)
