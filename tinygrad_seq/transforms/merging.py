"""Running a recurrence once, where a graph has two scans of it.

    before: ys, final = scan(step, xs, h);  states, _ = scan(the step that returns its state, xs, h)
    after:  ys, states, final = scan(the step that returns both, xs, h)

A derivative makes such a pair. It needs the states, which the user's own scan did not keep.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from tinygrad_seq.ir.graph import Builder, Graph, Result, Step, Value
from tinygrad_seq.ir.primitives import has_linear_rule
from tinygrad_seq.ir.scan import Body, Scan


def merged(graph: Graph) -> Graph:
    """`graph`, with one scan for all that have the same inputs and the same next state."""
    steps, alike = Builder(), defaultdict[Any, list[tuple[Value, Step]]](list)
    inputs: dict[Any, list[Value]] = {}
    for node in graph.nodes:
        if isinstance(scan := node.operation, Scan) and has_linear_rule(scan):
            given = *node.inputs, scan.axes[:3], scan.length, scan.rows, scan.reverse, scan.masked
            own = scan.body.step.graph()
            shared = inputs.setdefault(given, [steps.input(each.type) for each in own.inputs])
            step = scan.body.step.with_graph(steps.copy(own, shared))  # equal work gets one value
            alike[given, *step.new_state].append((node, step))

    unions: dict[Value, tuple[Scan, list[int]]] = {}
    for group in alike.values():
        unions |= _union(group) if len(group) > 1 else {}
    builder = Builder()

    def rule(node: Value, rebuilt: dict[Value, Value]) -> Value | None:
        if node in unions:
            return builder.add(unions[node][0], *[rebuilt[each] for each in node.inputs])
        if isinstance(node.operation, Result) and node.inputs[0] in unions:
            index = unions[node.inputs[0]][1][node.operation.index]
            return builder.add(replace(node.operation, index=index), rebuilt[node.inputs[0]])
        return None

    return builder.rewrite(graph, rule) if unions else graph


def _union(group: list[tuple[Value, Step]]) -> dict[Value, tuple[Scan, list[int]]]:
    """For each node: the scan with everybody's results, and where its own are among those."""

    def results(node: Value, step: Step) -> list[list[Any]]:
        axes = node.operation.axes
        return [list(zip(step.ys, axes.ys)), list(zip(step.sums, axes.sums))]

    (first, step), each = group[0], [results(*member) for member in group]
    ys, sums = (list(dict.fromkeys(pair for own in part for pair in own)) for part in zip(*each))
    checks = list(dict.fromkeys(check for _, own in group for check in own.checks))
    step = step._replace(ys=[y for y, _ in ys], sums=[s for s, _ in sums], checks=checks)
    axes = first.operation.axes._replace(ys=tuple(a for _, a in ys), sums=tuple(a for _, a in sums))
    scan = replace(first.operation, body=Body.of(step), axes=axes, source=None)
    state = range(len(ys), len(ys) + len(step.state))
    return {
        node: (scan, [*map(ys.index, own_ys), *state, *[state.stop + sums.index(s) for s in terms]])
        for (node, _), (own_ys, terms) in zip(group, each)
    }
