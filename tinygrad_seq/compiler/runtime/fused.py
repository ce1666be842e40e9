"""An elementwise formula on large arrays, in one threaded pass.

NumPy would make a pass for each operation, on one thread, into fresh memory. Sizes are arguments of
the code, so a formula is compiled once for all shapes.
"""

from __future__ import annotations

import array
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tinygrad_seq.autograd.nodes import Variable as Unkept
from tinygrad_seq.compiler.codegen.fused import Reach, computed, emit_fused
from tinygrad_seq.ir.graph import Graph
from tinygrad_seq.ir.primitives import LIBRARY_CALL, element_cost, primitive
from tinygrad_seq.ir.symbolic import graph_of
from tinygrad_seq.native import memory, threads
from tinygrad_seq.native.cache import Recent
from tinygrad_seq.native.jit import MachineCode
from tinygrad_seq.native.target import host
from tinygrad_seq.native.thresholds import THREADED_FUSED_FROM
from tinygrad_seq.ops.row_wise import Formula

CACHED_FORMULAS = 256


class FusedKernel:
    def __init__(self, graph: Graph, reaches: Sequence[Reach], summed: bool) -> None:
        self.dtypes = [each.dtype for each in graph.outputs]
        self.operations = len(computed(graph))
        self.code = MachineCode(str(emit_fused(graph, reaches, summed, host())))
        self.entry = self.code.function("run", 2)


def _suits(graph: Graph, reaches: Sequence[Reach]) -> bool:
    """Whether each result is a new array of the full size, and quicker to make here."""
    full = graph.dependents(v for v, reach in zip(graph.inputs, reaches) if reach is Reach.ELEMENT)
    for node in computed(graph):
        if (
            not primitive(node.operation).instruction
            or element_cost(node.operation) >= LIBRARY_CALL
        ):
            return False
    kinds = {each.dtype.char for each in graph.inputs + graph.nodes}
    return full.issuperset(graph.outputs) and kinds <= set("fd?") and kinds != {"?"}


_kernels = Recent(CACHED_FORMULAS)


def _compile(
    formula: Formula, operands: Sequence[Any], reaches: Sequence[Reach], summed: bool
) -> FusedKernel | None:
    def function(*inputs: Any) -> Any:
        return result if type(result := formula(*inputs)) is tuple else [result]

    graph = graph_of(function, [((), each.dtype) for each in operands])
    has_work = summed or set(graph.outputs).isdisjoint(graph.inputs)
    return FusedKernel(graph, reaches, summed) if has_work and _suits(graph, reaches) else None


def _reach(operand: Any, shape: tuple[int, ...]) -> Reach | None:
    if type(operand) is Unkept:
        return Reach.NONE
    if operand.size == 1 and operand.ndim <= len(shape):
        return Reach.ALL
    if operand.shape != shape[-operand.ndim :]:
        return None
    if operand.flags.c_contiguous:
        return Reach.ELEMENT if operand.ndim == len(shape) else Reach.COLUMN
    return None if any(operand.strides) else Reach.ALL


def run_fused(formula: Any, operands: Sequence[Any], largest: np.ndarray, summed: bool) -> Any:
    """See `ops.fused.fused`."""
    if largest.flags.c_contiguous:
        return _in_order(formula, operands, largest.shape, summed)
    # It may be a transposed array, such as the output of a layer with `batch_first`.
    axes = sorted(range(largest.ndim), key=lambda axis: -largest.strides[axis])
    if any(type(each) is np.ndarray and 0 < each.ndim < len(axes) for each in operands):
        axes.sort()
    turned = [
        each.transpose(axes) if type(each) is np.ndarray and each.ndim == len(axes) else each
        for each in operands
    ]
    found = _in_order(formula, turned, largest.transpose(axes).shape, summed)
    return [each.transpose(np.argsort(axes)) for each in found] if type(found) is list else found


def _in_order(formula: Any, operands: Sequence[Any], shape: tuple[int, ...], summed: bool) -> Any:
    key: list[Hashable] = [formula, summed]
    columns, size, arrays = 0, 1, []
    for operand in operands:
        reach = _reach(operand, shape)
        if reach is None or (reach is Reach.COLUMN and columns not in (0, operand.size)):
            return None
        columns = operand.size if reach is Reach.COLUMN else columns
        size = operand.size if reach is Reach.ELEMENT else size
        key += reach, operand.dtype
        arrays.append(np.asarray(0 if reach is Reach.NONE else operand))
    found = _kernels.get(tuple(key))
    if found is None:  # in a tuple, to remember a refusal too
        reaches: Any = key[2::2]
        found = _kernels.put(tuple(key), (_compile(formula, operands, reaches, summed),))
    (code,) = found
    if code is None:
        return None

    parts = threads.get_num_threads() if size * (code.operations or 1) >= THREADED_FUSED_FROM else 1
    division = (size // columns, columns, parts, 1) if columns else (1, size, 1, parts)
    results = [np.empty(parts)] if summed else [memory.empty(shape, each) for each in code.dtypes]
    table = array.array("q", [*division, *map(memory.address, arrays + results)])
    threads.call(code.entry, table.buffer_info()[0], parts)
    return sum(results[0].tolist()) if summed else results
