"""Dropping what a graph's scans compute for nobody.

Transformations give every scan all the results that anybody might want. This keeps those that the
graph's outputs depend on, and the parts of the state that those need.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from tinygrad_seq.ir.graph import Builder, Graph, Result, Step, Value
from tinygrad_seq.ir.scan import Axes, Body, Scan
from tinygrad_seq.ops.shape import Transpose


def pruned(graph: Graph) -> Graph:
    """`graph`, with scans that take and give only what is needed."""
    live, read = set(graph.outputs), defaultdict[Value, set[int]](set)
    smaller: dict[Value, tuple[Scan, list[Value], list[int]]] = {}
    for node in reversed(graph.nodes):
        inputs = node.inputs if node in live else ()
        if node in live and isinstance(node.operation, Result):
            read[node.inputs[0]].add(node.operation.index)
        elif node in live and isinstance(node.operation, Scan):
            smaller[node] = _, inputs, _ = _pruned_scan(node, read[node])
        live.update(inputs)

    builder, new = Builder(), {value: value for value in graph.inputs}
    for node in filter(live.__contains__, graph.nodes):
        operation, inputs, _ = smaller.get(node, (node.operation, node.inputs, None))
        if isinstance(operation, Result):
            operation = replace(operation, index=smaller[inputs[0]][2].index(operation.index))
        operands = [new[each] for each in inputs]
        is_undoing = isinstance(operation, Transpose) and _undoes(operation, operands[0].operation)
        new[node] = operands[0].inputs[0] if is_undoing else builder.add(operation, *operands)
    return Graph(graph.inputs, [new[each] for each in graph.outputs])


def _undoes(second: Transpose, first: Any) -> bool:
    """`vmap` moves its axis to the front after each scan, and the next step often moves it back."""
    if not isinstance(first, Transpose):
        return False
    return all(first.axes[axis] == n for n, axis in enumerate(second.axes))


def _pruned_scan(node: Value, read: set[int]) -> tuple[Scan, list[Value], list[int]]:
    """A scan that has the results at the positions `read`; its inputs; and all its positions."""
    scan, step = node.operation, node.operation.body.step
    graph, first = step.graph(), len(step.ys)
    while True:
        kept = sorted(read)
        body = pruned(Graph(graph.inputs, [*[graph.outputs[n] for n in kept], *step.checks]))
        used = body.uses()
        carried = {n for n, part in enumerate(step.state, first) if used[part]}
        if carried <= read:
            break
        read = read | carried
    ys, state, sums = scan.split_results([n in read for n in range(len(scan.results()))])
    keeps = [used[x] > 0 for x in step.xs], state, [used[c] > 0 for c in step.consts], ys, sums

    def chosen(*parts: Any) -> list[Any]:
        return [[each for each, keep in zip(*pair) if keep] for pair in zip(parts, keeps)]

    xs, old, consts, ys, sums = chosen(step.xs, step.state, step.consts, step.ys, step.sums)
    small = Step(xs, old, consts, ys, old, sums).with_outputs(body.outputs)
    *inputs, mask = scan.split(node.inputs)
    axes = Axes(*map(tuple, chosen(*scan.axes)))
    operation = replace(scan, body=Body.of(small), axes=axes, source=None)
    return operation, [each for part in chosen(*inputs) for each in part] + mask, kept
