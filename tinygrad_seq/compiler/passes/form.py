"""Choosing the form of a scan's code, from its shapes.

    along a row:   for each step, row:            h[row, :4] = ...       4 lanes of 16 work
    across rows:   for each step, 16 rows, unit:  h[rows, unit] = ...    all do
    in registers:  for each row, step:            h = ...                nothing waits for memory

The first suits any step. Across rows, every lane works whatever the step's shapes are. But rows
must be moved in and out, the last block may be part empty, and a matmul has no tiles. With too few
rows for that, and none to work on while one waits for its state, a small step runs in registers.

The estimates are in `Primitive.cost`'s cycles, for the forward step.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tinygrad_seq.compiler.passes.legalising import all_values
from tinygrad_seq.ir.graph import Graph, Step, Value, is_view_of
from tinygrad_seq.ir.primitives import LIBRARY_CALL, element_cost, primitive
from tinygrad_seq.ir.scan import Axes, Body, Scan
from tinygrad_seq.native import target
from tinygrad_seq.native.target import Target
from tinygrad_seq.native.thresholds import IN_PLACE_FROM, OWN_FORM_FROM
from tinygrad_seq.ops.gathering import Gather, ScatterAdd
from tinygrad_seq.ops.products import Matmul
from tinygrad_seq.ops.updates import Scatter

MOST_ELEMENTS = 4096  # that a row keeps. A whole block's must stay in the second-level cache.
_MOVING = 4  # an element of each row of a block, in or out
_GATHER = 20
_ROWS_IN_TURN = 2  # more are faster side by side, through memory
_VECTORS_IN_REGISTERS = 4  # for one value
_PRODUCTS_WITHOUT_TILES = 16  # vectors of multiply-adds


class Form(NamedTuple):
    lanes: int = 1  # rows in each vector
    in_registers: bool = False
    steps_as_rows: bool = False  # the lanes hold steps, of a scan with no state

    @property
    def has_tiles(self) -> bool:
        return self == ALONG_A_ROW


ALONG_A_ROW, IN_REGISTERS = Form(), Form(in_registers=True)


class Cycles(NamedTuple):
    """For one step."""

    row: float
    block: float  # of rows in lanes


class Estimate(NamedTuple):
    lanes: int
    cycles: Cycles
    fits_registers: bool


def choose_form(
    body: Body, axes: Axes, rows: int, length: int, wanted: Sequence[bool], is_ragged: bool = False
) -> Form:
    """`wanted` says which of the body's inputs need gradients."""
    if rows * length < OWN_FORM_FROM or not target.available():
        return ALONG_A_ROW
    estimate = body.derived(("form", axes.consts, *wanted), lambda: _estimate(body, axes, wanted))
    return fastest(estimate, rows, is_ragged)


def fastest(estimate: Estimate, rows: int, is_ragged: bool) -> Form:
    lanes, cycles, fits_registers = estimate
    if rows <= _ROWS_IN_TURN and fits_registers:
        return IN_REGISTERS
    blocks = -(-rows // lanes)
    margin = 1.15 if blocks > 1 else 1.6  # threads cannot share a single block
    real = 0.6 * rows if is_ragged else rows  # a row skips its padding, but a lane cannot
    is_faster = margin * blocks * cycles.block < real * cycles.row
    # Idle lanes have residuals too.
    return Form(lanes) if is_faster and rows >= max(2, lanes / 4) else ALONG_A_ROW


def most_in_registers(dtypes: Iterable[np.dtype], machine: Target) -> int:
    """How many elements a value may have, in a step that uses these dtypes."""
    return _VECTORS_IN_REGISTERS * _lanes(dtypes, machine)


def _lanes(dtypes: Iterable[np.dtype], machine: Target) -> int:
    return machine.lanes(np.dtype(np.float64 if np.float64 in list(dtypes) else np.float32))


def _estimate(body: Body, axes: Axes, wanted: Sequence[bool]) -> Estimate:
    step, graph = body.step, body.step.graph()
    values = list(all_values(graph))
    lanes = _lanes([each.dtype for each in values], target.host())
    made = [each for each in values if each.operation and element_cost(each.operation)]
    products = sum(v.size * v.inputs[0].shape[-1] for v in made if isinstance(v.operation, Matmul))
    largest = max((each.size for each in made + step.state), default=0)
    needs_tiles = products > _PRODUCTS_WITHOUT_TILES * lanes
    fits_registers = not needs_tiles and _has_small_loop(step, _VECTORS_IN_REGISTERS * lanes)

    # Each lane has its own share of a const's gradient.
    consts = zip(step.consts, axes.consts, wanted[len(step.xs + step.state) :])
    kept = [const for const, axis, is_wanted in consts if is_wanted or axis is not None]
    moved = sum(each.size for each in step.xs + step.ys)
    size = moved + largest + sum(each.size for each in (*kept, *step.state, *step.sums))
    has_routine = any(primitive(v.operation).lowering == "routine" for v in made)
    memories = {part.type for part in step.state if part.size >= IN_PLACE_FROM}
    writes = any(
        isinstance(v.operation, (Scatter, ScatterAdd)) and v.type in memories for v in made
    )
    # A routine has vectors of its own, and only along a row is a memory updated in place.
    if size > MOST_ELEMENTS or has_routine or writes:
        return Estimate(lanes, Cycles(0, math.inf), fits_registers)
    shared = {const for const, axis in zip(step.consts, axes.consts) if axis is None}
    row, block = _cycles(graph, shared, lanes)
    return Estimate(lanes, Cycles(8 + row, 15 + block + _MOVING * moved), fits_registers)


def _has_small_loop(step: Step, most: int, rows: int = 1) -> bool:
    """Whether this step, or one of a scan inside it, has a state and makes only small values."""
    nodes = step.graph().nodes
    made = [each for each in nodes if element_cost(each.operation)] + step.state
    inner = [each.operation for each in nodes if isinstance(each.operation, Scan)]
    is_small = bool(step.state) and all(rows * each.size <= most for each in made)
    return is_small or any(_has_small_loop(s.body.step, most, rows * s.rows) for s in inner)


def _cycles(graph: Graph, shared: Collection[Value], lanes: int) -> Cycles:
    each = [_of_node(node, shared, lanes) for node in graph.nodes]
    return Cycles(sum(row for row, _ in each), sum(block for _, block in each))


def _of_node(node: Value, shared: Collection[Value], lanes: int) -> Cycles:
    operation, cost = node.operation, element_cost(node.operation)
    if isinstance(operation, Scan):
        step = operation.body.step
        row, block = _cycles(step.graph(), step.consts, lanes)
        steps = operation.length * operation.rows
        return Cycles(steps * (4 + row), steps * (2 + block))
    if isinstance(operation, Matmul):
        depth = node.inputs[0].shape[-1]
        each = 0.8 if any(is_view_of(factor, shared) for factor in node.inputs) else 1.6  # no tiles
        return Cycles(5 + each * depth * _vectors(node.shape, lanes), 1.3 * depth * node.size)
    if isinstance(operation, (Gather, ScatterAdd)):
        table, picked = (node.inputs[0], node)[:: 1 if isinstance(operation, Gather) else -1]
        choices, cleared = table.shape[operation.aligned], node.size * (table is node)
        row = cost * (node.inputs[1].size + _vectors(picked.shape, lanes)) + cleared / lanes
        return Cycles(row, picked.size * min(choices, _GATHER) + cleared)
    largest = max((node, *node.inputs), key=lambda each: each.size)
    if cost >= LIBRARY_CALL:
        return Cycles(cost * largest.size / 16, cost * largest.size * lanes / 16)
    is_flat = all(each.shape == node.shape or each.size == 1 for each in node.inputs)
    vectors = _vectors((largest.size,) if is_flat else largest.shape, lanes)
    if operation.elementwise or not cost:
        return Cycles(cost * vectors, cost * largest.size)
    # A reduction along a row's last axis must also combine the lanes of each result.
    return Cycles(vectors + cost * _vectors(largest.shape, largest.size or 1), largest.size)


def _vectors(shape: Sequence[int], lanes: int) -> int:
    """How many it takes along the last axis that is longer than 1."""
    *others, last = [size for size in shape if size != 1] or [1]
    return math.prod(others) * -(-last // lanes)
