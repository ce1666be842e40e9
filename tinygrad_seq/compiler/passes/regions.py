"""Grouping the operations outside scans into regions, each of which is one pass over memory.

A region does the same for each of its *rows*: the positions of the leading axes of its values. Its
code is for one row, so it serves every length and batch size, and threads can share out the rows.

    before: z[50, 32, 65] + b[65]; max over the classes; exp; sum over the classes; log; sum of all
    after:  one region of 1,600 rows, which reads z[1, 1, 65] and b, and adds up one total

A view belongs to no region. It becomes part of each that reads it, or else it changes only strides.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tinygrad_seq.autograd.operation import Operation, Shape
from tinygrad_seq.ir.graph import Builder, Graph, Result, Step, Value
from tinygrad_seq.ir.primitives import primitive
from tinygrad_seq.ops.gathering import CheckIndex, ScatterAdd
from tinygrad_seq.ops.reductions import Sum
from tinygrad_seq.ops.shape import BroadcastTo, Reshape, Transpose
from tinygrad_seq.ops.slicing import Slice

VIEWS = (Reshape, Transpose, BroadcastTo, Slice)
_MOST_NODES = 400  # in a region; LLVM's time grows faster than the code's length


def viewed(value: Value) -> Value:
    """The value that owns the memory."""
    while isinstance(value.operation, VIEWS):
        value = value.inputs[0]
    return value


def leading(shape: Shape, rows: int) -> int | None:
    """How many of the first axes hold the rows."""
    counts = [n for n in range(len(shape) + 1) if math.prod(shape[:n]) == rows]
    return counts[-1] if counts else None


class Fit(NamedTuple):
    """How a node works row by row."""

    by_rows: list[bool]  # for each input: whether it has the rows, or is shared by them all
    is_total: bool = False  # it adds the rows up
    axes: tuple[tuple[int, int | None], ...] = ()  # of the rows: in the result, and the first input


def fit(node: Value, rows: int) -> Fit | None:
    """None if the node mixes these rows, or has none."""
    operation, shapes = node.operation, [each.shape for each in node.inputs]
    if rows == 1:
        return Fit([True] * len(shapes))

    def axes_of(shape: Shape) -> list[int] | None:
        count = leading(shape, rows)
        return None if count is None else [axis for axis in range(count) if shape[axis] > 1]

    last = axes_of(shapes[-1])
    if isinstance(operation, Sum) and last and set(operation.axes).issuperset(last):
        return Fit([True], is_total=True)
    if isinstance(operation, ScatterAdd) and last and operation.aligned == 0:
        return Fit([True, True], is_total=True)
    if (axes := axes_of(node.shape)) is None:
        return None
    if isinstance(operation, Reshape):
        return Fit([True], axes=tuple((axis, None) for axis in axes)) if last else None

    sources: list[dict[int, int]] = [{} for _ in shapes]
    for position, axis, out_axis in primitive(operation).links(operation, shapes, node.shape):
        if out_axis in axes:
            sources[position][out_axis] = axis
    for shape, source in zip(shapes, sources):
        if source and list(map(source.get, axes)) != axes_of(shape):
            return None
    if not (any(sources) or isinstance(operation, BroadcastTo)):
        return None
    return Fit(list(map(bool, sources)), axes=tuple((a, sources[0].get(a)) for a in axes))


def row_counts(node: Value) -> set[int]:
    """Every number of rows above one that the node fits."""
    shapes = node.shape, node.inputs[-1].shape
    counts = {count for shape in shapes for count in itertools.accumulate(shape, operator.mul)}
    return {rows for rows in counts if rows > 1 and fit(node, rows)}


def _entry(value: Value, by_rows: bool, rows: int) -> tuple[Value, bool]:
    """Go back through the views that can be taken row by row."""
    while by_rows and isinstance(value.operation, VIEWS) and (found := fit(value, rows)):
        value, (by_rows,) = value.inputs[0], found.by_rows
    return value, by_rows


@dataclass(eq=False)
class Region:
    nodes: dict[Value, None]  # in order
    counts: set[int]  # the numbers of rows that suit them all

    def counts_with(self, node: Value, counts: set[int], relatives: set[Value]) -> set[int]:
        """The numbers of rows that would still suit if `node`, which fits `counts`, joined."""
        if len(self.nodes) >= _MOST_NODES:
            return set()
        if not any(viewed(each) in self.nodes for each in node.inputs):
            # A relative may read the same array, or a later node both. Otherwise little is saved.
            is_alike = any(each.shape == node.shape for each in relatives.intersection(self.nodes))
            return self.counts & counts if is_alike or self.counts == {1} else set()
        return {rows for rows in self.counts & counts if self._passes(node, rows)}

    def _passes(self, node: Value, rows: int) -> bool:
        """Whether each row of `node` needs only its own row of what the region makes."""
        found = fit(node, rows)
        assert found is not None
        for each in zip(node.inputs, found.by_rows):
            value, by_rows = _entry(*each, rows)
            if viewed(value) in self.nodes and not (
                value in self.nodes and by_rows and not _is_total(value, rows)
            ):
                return False
        return True

    def rows(self) -> int:
        """As many as can be, but floating rows should be long enough to make vectors of."""
        values = [each for node in self.nodes for each in (node, *node.inputs)]
        largest = max((each.size for each in values if each.dtype.kind == "f"), default=math.inf)
        return max([rows for rows in self.counts if rows < largest] or self.counts)


def _is_total(node: Value, rows: int) -> bool:
    found = fit(node, rows)
    return found is not None and found.is_total


def _relatives(nodes: list[Value]) -> dict[Value, set[Value]]:
    """For each node, all that are linked to it by arrays which they make or read."""
    found = {node: {node} for node in nodes}
    for node in nodes:
        for each in [viewed(each) for each in node.inputs if each.size > 1]:
            smaller, larger = sorted((found[node], found.setdefault(each, {each})), key=len)
            if smaller is not larger and each.size > 1:
                larger |= smaller
                found |= dict.fromkeys(smaller, larger)
    return found


def _when_needed(nodes: list[Value]) -> dict[Value, Value]:
    """Move elementwise work on the graph's inputs, such as 1 − out², to just before its reader.

    Made earlier, it would be a pass and an array of its own. Give each node, in the new order,
    with the one whose inputs it waits for.
    """
    waiting: dict[Value, None] = {}
    done: dict[Value, Value] = {}
    for node in nodes:
        if node.operation.elementwise and done.keys().isdisjoint(map(viewed, node.inputs)):
            waiting[node] = None
            continue
        needed = [node]
        for each in needed:
            needed += [v for v in map(viewed, each.inputs) if waiting.pop(v, False) is None]
        done |= dict.fromkeys(sorted(needed, key=operator.attrgetter("index")), node)
    return done | {node: node for node in waiting}


def grouped(graph: Graph, stands_alone: Callable[[Value], bool]) -> list[Region | Value]:
    """Regions, and the nodes that are in none, in an order in which they can run."""
    stages: list[Region | Value] = []
    stage_of: dict[Value, int] = {}
    nodes = [node for node in graph.nodes if node.inputs and not isinstance(node.operation, VIEWS)]
    alone = {node for node in nodes if isinstance(node.operation, Result) or stands_alone(node)}
    relatives = _relatives([node for node in nodes if node not in alone])
    for node, reader in _when_needed(nodes).items():
        earliest = max(stage_of.get(viewed(each), 0) for each in (*node.inputs, *reader.inputs))
        if isinstance(node.operation, Result):
            stage_of[node] = earliest
            continue
        stage_of[node] = len(stages)
        if node in alone:
            stages.append(node)
            continue
        counts = row_counts(node) or {1}
        for number, stage in enumerate(stages[earliest:], earliest):
            if isinstance(stage, Region) and (
                left := stage.counts_with(node, counts, relatives[node])
            ):
                stage.nodes[node], stage.counts, stage_of[node] = None, left, number
                break
        else:
            stages.append(Region({node: None}, counts))
    return stages


class OneRow(NamedTuple):
    """A region as the step of a scan with no state, and the values that stand for its own."""

    step: Step
    xs: list[Value]
    consts: list[Value]
    ys: list[Value]
    sums: list[Value]


def for_one_row(region: Region, outputs: list[Value], rows: int) -> OneRow:
    builder = Builder()
    made: dict[tuple[Value, bool], Value] = {}
    given: dict[bool, dict[Value, Value]] = {True: {}, False: {}}

    def row_of(value: Value, by_rows: bool) -> Value:
        if (value, by_rows) not in made:
            is_view = by_rows and rows > 1 and isinstance(value.operation, VIEWS)
            found = fit(value, rows) if is_view or viewed(value) in region.nodes else None
            if found is None:
                count = leading(value.shape, rows) or 0 if by_rows else 0
                new = builder.input(((1,) * count + value.shape[count:], value.dtype))
                given[by_rows and rows > 1][value] = new
            else:
                inputs = list(map(row_of, value.inputs, found.by_rows))
                new = builder.add(_resized(value, found), *inputs)
            made[value, by_rows] = new
        return made[value, by_rows]

    results = {node: row_of(node, True) for node in region.nodes}
    sums = [each for each in outputs if _is_total(each, rows)]
    ys = [each for each in outputs if each not in sums]
    checks = [results[n] for n in region.nodes if isinstance(n.operation, CheckIndex)]
    xs, consts = (list(given[by_rows].values()) for by_rows in (True, False))
    step = Step(xs, [], consts, [results[y] for y in ys], [], [results[s] for s in sums], checks)
    return OneRow(step, list(given[True]), list(given[False]), ys, sums)


def _resized(node: Value, found: Fit) -> Operation:
    """`node`'s operation, with 1 wherever it spells out the size of an axis of rows."""
    operation, shape = node.operation, node.shape
    for axis, input_axis in found.axes:
        partly = Value(0, (shape, node.dtype), operation, node.inputs)
        operation = primitive(operation).for_one_row(partly, axis, input_axis)
        shape = (*shape[:axis], 1, *shape[axis + 1 :])
    return operation
