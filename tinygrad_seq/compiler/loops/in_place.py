"""Updating a large part of the state where it lies, so that a step costs only what it touches.

    before: new = old; new[i] = v; y = old[j]; next = new
    after:  y = memory[j]; memory[i] = v

Each copy on the way from the old state to the next makes a *version*. All can share one buffer if
the kernels have an order in which each version is read before the following one is written.
"""

from __future__ import annotations

import heapq
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

from tinygrad_seq.compiler.loops.kernels import (
    Kernel,
    Statement,
    buffers_of,
    dependencies,
    written_by,
)
from tinygrad_seq.compiler.loops.layout import Carry
from tinygrad_seq.compiler.loops.views import Buffer, Space, View, temporary
from tinygrad_seq.compiler.passes.vanishing import Vanish
from tinygrad_seq.native.thresholds import IN_PLACE_FROM
from tinygrad_seq.ops.selection import Where

Copies = dict[Statement, Buffer]  # and the version that each one reads


def update_in_place(
    kernels: list[Kernel], carries: list[Carry]
) -> tuple[list[Kernel], list[Carry]]:
    """The new kernels, and the parts of the state that still need a second buffer."""
    remaining = []
    for carry in carries:
        copies = _copies(kernels, carry) if carry.current.size >= IN_PLACE_FROM else {}
        ordered = _reads_first(_with_slices_taken(kernels, copies), copies) if copies else None
        if ordered is None:
            remaining.append(carry)
        else:
            kernels = _in_one_buffer(ordered, copies)
    return kernels, remaining


def _copies(kernels: list[Kernel], carry: Carry) -> Copies:
    """Those that lead from the old state to the next, in order; or none, if it is made afresh."""
    leading_to: dict[Buffer, Copies] = {carry.current: {}}
    written: set[Buffer] = set()
    for kernel in kernels:
        if isinstance(kernel, Statement) and kernel.target.buffer not in written:
            for source in _passed_on(kernel):
                if source.buffer in leading_to and _is_same_layout(source, kernel.target):
                    copies = leading_to[source.buffer] | {kernel: source.buffer}
                    leading_to[kernel.target.buffer] = copies
        written.update(written_by(kernel))
    return leading_to.get(carry.next, {})


def _passed_on(statement: Statement) -> tuple[View, ...]:
    """The operands that it may copy unchanged. A reset chooses between two, for the whole row."""
    operation, operands = statement.operation, statement.operands
    if statement.combine or statement.running:
        return ()
    if isinstance(operation, Where) and len({each.buffer for each in operands}) == 3:
        return () if any(operands[0].strides) else operands[1:]
    return operands if operation is None or isinstance(operation, Vanish) else ()


def _is_same_layout(source: View, target: View) -> bool:
    """Whether both are all of their buffers, with each element at the same place."""
    is_all = target.size == target.buffer.size == source.buffer.size
    is_alike = source._replace(buffer=target.buffer) == target
    return is_all and is_alike and not target.lookup and source.dtype == target.dtype


def _with_slices_taken(kernels: list[Kernel], copies: Copies) -> list[Kernel]:
    """A slice is only a view. Copied out, it can be used after its version has gone."""
    old = set(copies.values())
    result: list[Kernel] = []

    def taken(view: View) -> View:
        axes = [axis for axis, stride in enumerate(view.strides) if stride]
        part = view.picked(axes)
        if view.buffer not in old or view.lookup or 2 * part.size > view.buffer.size:
            return view
        own = temporary(part.shape, part.dtype)
        result.append(Statement(own, None, (part,)))
        return own.spread(view.shape, axes)

    for kernel in kernels:
        if isinstance(kernel, Statement) and not kernel.is_call and kernel not in copies:
            kernel = replace(kernel, operands=tuple(map(taken, kernel.operands)))
        result.append(kernel)
    return result


def _reads_first(kernels: list[Kernel], copies: Copies) -> list[Kernel] | None:
    """The kernels in an order in which no version is read after it is copied, if there is one."""
    needs = dependencies(kernels)
    for copy, old in copies.items():
        users = [each for each in kernels if each is not copy and old in buffers_of(each)]
        # Tiles, routines and inner loops count on memory that is the loop's own.
        if not all(isinstance(each, Statement) and not each.is_call for each in users):
            return None
        needs[copy] += users
    sorter = TopologicalSorter(needs)
    try:
        sorter.prepare()
    except CycleError:
        return None
    position = {kernel: n for n, kernel in enumerate(kernels)}
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for kernel in sorter.get_ready():
            heapq.heappush(ready, position[kernel])
        ordered.append(kernels[heapq.heappop(ready)])
        sorter.done(ordered[-1])
    return ordered


def _in_one_buffer(kernels: list[Kernel], copies: Copies) -> list[Kernel]:
    memory = next(iter(copies.values()))
    memory.space = Space.IN_PLACE
    versions: set[Buffer] = {copy.target.buffer for copy in copies}
    # A gradient can only become tiny by what is added to it, so that is what must vanish.
    vanish = next((copy.operation for copy in copies if isinstance(copy.operation, Vanish)), None)

    def moved(view: View) -> View:
        lookup = view.lookup and view.lookup._replace(indices=moved(view.lookup.indices))
        buffer = memory if view.buffer in versions else view.buffer
        return view._replace(buffer=buffer, lookup=lookup)

    def changed(kernel: Any) -> Kernel:
        if versions.isdisjoint(buffers_of(kernel)):
            return kernel
        if kernel.target.buffer in versions and kernel.combine and not kernel.operation:
            kernel = replace(kernel, operation=vanish)
        return kernel.mapped(moved)

    needless = {copy for copy in copies if not isinstance(copy.operation, Where)}
    return [changed(kernel) for kernel in kernels if kernel not in needless]
