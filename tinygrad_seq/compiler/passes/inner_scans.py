"""Simplifying a scan that lies inside a step, so that it can be lowered as a plain loop.

before: a body for one row, which runs where a mask is true
after:  a body for all rows, which takes the mask as its last x and selects by it
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.ir.graph import Graph, Step, Value
from tinygrad_seq.ir.scan import Scan, with_rows
from tinygrad_seq.ir.symbolic import as_tensors, graph_of
from tinygrad_seq.ops.gathering import CheckIndex
from tinygrad_seq.transforms.batching import batched, with_axis


def plain_step(scan: Scan) -> Step:
    """A step that needs neither rows nor a mask."""
    step, axes = scan.body.step, scan.axes
    if scan.masked:
        step, axes = _selecting(step), axes._replace(xs=(*axes.xs, 0))
    if scan.rows == 1:
        return step
    graph, given = step.graph(), axes.xs + axes.state + axes.consts
    first_sum = len(step.ys + step.state)

    def every_row(*inputs: Tensor) -> list[Any]:
        flags = [axis is not None for axis in given]
        rows = [
            each if axis is None else ops.expand_dims(ops.moveaxis(each, axis, 0), axis + 1)
            for each, axis in zip(inputs, given)
        ]
        outputs = with_axis(*batched(graph, rows, flags, scan.rows), scan.rows)
        for n, axis in enumerate(axes.ys + axes.state + axes.sums):
            if axis is not None:
                outputs[n] = ops.moveaxis(ops.squeeze(outputs[n], axis + 1), 0, axis)
            else:
                outputs[n] = outputs[n][0] if n < first_sum else outputs[n].sum(0)
        return outputs

    types = [(with_rows(v.shape, axis, scan.rows), v.dtype) for v, axis in zip(graph.inputs, given)]
    return step.with_graph(graph_of(every_row, types))


def _selecting(step: Step) -> Step:
    graph, count = step.graph(), len(step.xs)

    def function(*arguments: Tensor) -> list[Any]:
        real, inputs = arguments[count][0], [*arguments[:count], *arguments[count + 1 :]]
        known: dict[Value, Any] = dict(zip(graph.inputs, inputs))
        for node in graph.nodes:
            operation, operands = node.operation, [known[each] for each in node.inputs]
            if isinstance(operation, CheckIndex):  # padding may hold anything
                operands = [ops.where(real, operands[0], 0)]
            elif isinstance(operation, Scan):  # and so may all steps of a scan in the padding
                mask = real & operands.pop() if operation.masked else real
                operands.append(ops.broadcast_to(mask, (operation.length, operation.rows)))
                operation = replace(operation, masked=True, source=None)
            known[node] = as_tensors(operation(*operands))
        outputs = [known[each] for each in graph.outputs]
        others = [ops.zeros_like(each) for each in outputs]
        others[len(step.ys) : len(step.ys + step.state)] = inputs[count : count + len(step.state)]
        return [ops.where(real, *pair) for pair in zip(outputs, others)]

    types = [each.type for each in graph.inputs]
    made: Graph = graph_of(function, [*types[:count], ((1,), np.dtype(bool)), *types[count:]])
    return step._replace(xs=made.inputs[: count + 1]).with_graph(made)
