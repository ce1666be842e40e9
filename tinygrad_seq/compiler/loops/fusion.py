"""Putting statements of one shape into one loop nest, so that they pass values in registers.

before: for i: a[i] = tanh(z[i])          after: for i: h[i] = o[i] * tanh(z[i])
        for i: h[i] = o[i] * a[i]
"""

from __future__ import annotations

from functools import partial
from typing import Any

from tinygrad_seq.compiler.loops.kernels import Statement, dependencies, dependents
from tinygrad_seq.compiler.loops.views import Space, View
from tinygrad_seq.ir.primitives import element_cost

Nest = list[Statement]
_MAX_NEST = 200  # statements; LLVM's time grows faster than a block's length
_SLOW = 10  # cycles for each vector, as `exp` takes
_MOST_PARKED = 2048  # elements between two loops, for the nearest cache


def fuse(statements: list[Statement], lanes: int) -> list[Nest]:
    """Group statements into nests. Running the nests in order gives the same result."""
    ordered: list[Any] = [_in_loop_order(statement, lanes) for statement in statements]
    needs: dict[Any, list[Any]] = dependencies(ordered)
    readers: dict[Any, list[Any]] = dependents(needs)
    awaited = _awaited(ordered, readers, lanes)

    def passes(writer: Statement, reader: Statement) -> bool:
        return _passes(writer, reader) and not (writer in awaited and reader.operation)

    nests: list[Nest] = []
    home: dict[Statement, int] = {}
    for statement in ordered:
        earliest = max(
            (home[each] + (not passes(each, statement)) for each in needs[statement]), default=0
        )
        fitting = (n for n in range(earliest, len(nests)) if _fits(statement, nests[n]))
        home[statement] = next(fitting, len(nests))
        if home[statement] == len(nests):
            nests.append([])
        nests[home[statement]].append(statement)

    # That was as early as possible. A value that only one later nest reads is better made there.
    for statement in reversed(ordered):
        later = {home[each] for each in readers[statement]}
        may_move = all(passes(statement, each) for each in readers[statement])
        left_behind = sum(home[each] == home[statement] for each in needs[statement])
        if (
            len(later) == 1
            and may_move
            and left_behind <= 1
            and _fits(statement, nests[min(later)])
        ):
            home[statement] = min(later)
    nests = [[] for _ in nests]
    for statement in ordered:
        nests[home[statement]].append(statement)
    return [_with_merged_axes(nest) for nest in nests if nest]


def _awaited(statements: list[Any], readers: dict[Any, list[Any]], lanes: int) -> set[Statement]:
    """The slow statements that much work waits for. That work is better off in a later loop.

    A processor overlaps a loop's turns only as far as it has room for instructions that wait.
    """
    waiting: dict[Statement, float] = {}
    for each in reversed(statements):
        alike = [r for r in readers[each] if r.operation and r.target.shape == each.target.shape]
        waiting[each] = min(sum(element_cost(r.operation) + waiting[r] for r in alike), _SLOW)
    return {
        each
        for each in statements
        if min(element_cost(each.operation), waiting[each]) >= _SLOW
        and lanes < each.target.size <= _MOST_PARKED
    }


def _stands_alone(statement: Statement) -> bool:
    overwrites = statement.target.lookup or statement.target.buffer.space is Space.IN_PLACE
    return statement.running or statement.is_call or bool(overwrites)


def _fits(statement: Statement, nest: Nest) -> bool:
    if _stands_alone(statement) or _stands_alone(nest[0]) or len(nest) >= _MAX_NEST:
        return False
    return statement.target.shape == nest[0].target.shape


def _passes(writer: Statement, reader: Statement) -> bool:
    """Whether each element that `reader` needs is the one that `writer` has just made."""
    if writer.combine or writer.running or reader.target.buffer is writer.target.buffer:
        return False
    written = writer.target
    return all(view == written for view in reader.sources() if view.buffer is written.buffer)


def _in_loop_order(statement: Statement, lanes: int) -> Statement:
    """Drop axes of size 1. Order the rest through memory, with the best to vectorise last."""
    if statement.is_call:
        return statement
    shape, views = statement.target.shape, statement.views()
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if not axes:
        return statement.mapped(lambda view: view.picked([]).broadcast((1,)))
    if statement.running:
        return statement

    def cost(axis: int) -> float:
        scattered = sum(abs(view.strides[axis]) > 1 for view in views)
        scattered += sum(bool(view.lookup and view.lookup.indices.strides[axis]) for view in views)
        across_lanes = 4 if statement.target.strides[axis] == 0 else 0
        vectors = -(-shape[axis] // lanes)
        return (vectors * (1 + scattered * min(shape[axis], lanes)) + across_lanes) / shape[axis]

    largest = max(views, key=lambda view: sum(map(bool, view.strides)))
    axes.sort(key=lambda axis: -abs(largest.strides[axis]))
    best = min(reversed(axes), key=cost)
    order = [*[axis for axis in axes if axis != best], best]
    return statement.mapped(lambda view: view.picked(order))


def _with_merged_axes(nest: Nest) -> Nest:
    """Make one loop of two, wherever every view steps evenly across both."""
    if nest[0].running or nest[0].is_call:
        return nest
    for axis in reversed(range(1, len(nest[0].target.shape))):
        views = [view for statement in nest for view in statement.views()]
        if all(view.strides[axis - 1] == view.strides[axis] * view.shape[axis] for view in views):
            nest = [each.mapped(partial(_merged, axis=axis)) for each in nest]
    return nest


def _merged(view: View, axis: int) -> View:
    """`view` with `axis` and the one before it as one axis."""
    size = view.shape[axis - 1] * view.shape[axis]
    shape = (*view.shape[: axis - 1], size, *view.shape[axis + 1 :])
    strides = view.strides[: axis - 1] + view.strides[axis:]
    lookup = view.lookup and view.lookup._replace(indices=_merged(view.lookup.indices, axis))
    return View(view.buffer, view.offset, shape, strides, lookup)
