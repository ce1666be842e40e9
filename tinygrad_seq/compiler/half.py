"""Computing float16 steps in float32, which every processor has.

    before: float16 = add(a, b)
    after:  float32 = round_to_half(add(a, b))

NumPy computes float16 the same way. Gradients stay in float32 until they leave the scan.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_seq.compiler.costs import element_cost
from tinygrad_seq.compiler.custom_gradient import CustomGradient
from tinygrad_seq.compiler.graph import Builder, Graph
from tinygrad_seq.ops.convert import Cast, Elementwise
from tinygrad_seq.ops.random import Uniform

HALF, SINGLE = np.dtype(np.float16), np.dtype(np.float32)


class RoundToHalf(Elementwise):
    name = "round_to_half"

    def forward(self, x: Any) -> Any:
        return x.astype(HALF).astype(SINGLE)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad


class _WideUniform(Uniform):
    def forward(self, key: Any, position: Any) -> Any:
        return widened(super().forward(key, position))


_ROUND_TO_HALF = RoundToHalf()


def widened(array: Any) -> Any:
    """`array` as the loops take it."""
    return array.astype(SINGLE) if array.dtype == HALF else array


def uses_halves(graph: Graph) -> bool:
    rules = [
        node.operation.rule for node in graph.nodes if isinstance(node.operation, CustomGradient)
    ]
    return any(v.dtype == HALF for v in graph.inputs + graph.nodes) or any(map(uses_halves, rules))


def without_halves(graph: Graph, builder: Builder) -> Graph:
    """`graph` with float32 wherever it had float16, its inputs and outputs included."""
    new = {
        v: builder.input((v.shape, SINGLE if v.dtype == HALF else v.dtype)) for v in graph.inputs
    }
    for node in graph.nodes:
        operation = node.operation
        if isinstance(operation, CustomGradient):
            operation = replace(operation, rule=without_halves(operation.rule, Builder()))
        elif operation == Cast(HALF):
            operation = Cast(SINGLE)
        elif operation == Uniform(HALF):
            operation = _WideUniform(HALF)
        new[node] = builder.add(operation, *[new[each] for each in node.inputs])
        if node.dtype == HALF and element_cost(operation):  # what costs nothing only moves values
            new[node] = builder.add(_ROUND_TO_HALF, new[node])
    return Graph([new[v] for v in graph.inputs], [new[v] for v in graph.outputs])
