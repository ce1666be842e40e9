"""An elementwise formula on large arrays, in one threaded pass.

NumPy would make a pass for each operation, on one thread, into fresh memory. Sizes are arguments of
the code, so a formula is compiled once for all shapes.
"""

from __future__ import annotations

import array
from collections.abc import Hashable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.autograd.nodes import Variable as Unkept
from tinygrad_seq.ir.graph import Graph, Literal, Value
from tinygrad_seq.ir.primitives import LIBRARY_CALL, compute, element_cost, primitive
from tinygrad_seq.ir.symbolic import graph_of
from tinygrad_seq.native import memory, threads, tiles
from tinygrad_seq.native.cache import Recent
from tinygrad_seq.native.jit import MachineCode
from tinygrad_seq.native.llvm_ir import Function, Module, Variable
from tinygrad_seq.native.target import Target, host
from tinygrad_seq.native.values import INT, POINTER, Register, Type
from tinygrad_seq.ops.row_wise import Formula

CACHED_FORMULAS = 256
THREADED_FROM = 1 << 17  # elements times operations
_DOUBLE = np.dtype(np.float64)


class Reach(IntEnum):
    """How much of the result one element of an operand serves."""

    NONE = 0  # the graph did not keep this array, so the formula does not read it
    ALL = 1
    COLUMN = 2  # the same place in every slab, as a bias does
    ELEMENT = 3


class Division(NamedTuple):
    """The start of the table of arguments. The operands' and results' addresses follow."""

    slabs: Any
    slab_size: Any
    slab_parts: Any  # the threads share out the slabs,
    inner_parts: Any  # or else each slab


class FusedKernel:
    def __init__(self, graph: Graph, reaches: Sequence[Reach], summed: bool) -> None:
        self.dtypes = [each.dtype for each in graph.outputs]
        self.operations = len(_computed(graph))
        self.code = MachineCode(str(emit_fused(graph, reaches, summed, host())))
        self.entry = self.code.function("run", 2)


def _computed(graph: Graph) -> list[Value]:
    return [node for node in graph.nodes if not isinstance(node.operation, Literal)]


def _suits(graph: Graph, reaches: Sequence[Reach]) -> bool:
    """Whether each result is a new array of the full size, and quicker to make here."""
    full = graph.dependents(v for v, reach in zip(graph.inputs, reaches) if reach is Reach.ELEMENT)
    for node in _computed(graph):
        if (
            not primitive(node.operation).instruction
            or element_cost(node.operation) >= LIBRARY_CALL
        ):
            return False
    kinds = {each.dtype.char for each in graph.inputs + graph.nodes}
    return full.issuperset(graph.outputs) and kinds <= set("fd?") and kinds != {"?"}


def emit_fused(graph: Graph, reaches: Sequence[Reach], summed: bool, target: Target) -> Module:
    """A module with the function `run(table, mailboxes)`."""
    module = Module(target)
    part = module.function("part", POINTER, INT)
    _emit_part(part, graph, reaches, summed)
    code = module.function("run", POINTER, POINTER)
    table, mailboxes = code.parameters
    parts = code.word(table, 2) * code.word(table, 3)
    code.call(threads.fork_join_address(), [mailboxes, code.pointer_to(part), table, parts])
    return module


def _emit_part(code: Function, graph: Graph, reaches: Sequence[Reach], summed: bool) -> None:
    table, part = code.parameters
    fields = len(Division._fields)
    given = Division(*[code.word(table, n) for n in range(fields)])
    count = len(graph.inputs + graph.outputs)
    addresses = [code.word(table, fields + n, POINTER) for n in range(count)]
    sizes = [each.dtype.itemsize for each in graph.inputs if each.dtype.kind == "f"]
    lanes = code.module.target.vector_bytes // min(sizes, default=4)

    def vector(value: Value) -> Type:
        return Type.of(value.dtype, lanes)

    literals = [node for node in graph.nodes if isinstance(node.operation, Literal)]
    known = {each: code.constant(vector(each), each.operation.number) for each in literals}
    for value, reach, address in zip(graph.inputs, reaches, addresses):
        if reach is Reach.ALL:
            known[value] = code.load(vector(value).times(0), address).splat(lanes)
    total = Variable(code.constant(Type.of(_DOUBLE, lanes), 0))

    def body(slab: Register, column: Register, mask: Register | None) -> None:
        position = slab * given.slab_size + column
        for value, reach, address in zip(graph.inputs, reaches, addresses):
            if reach >= Reach.COLUMN:
                at = position if reach is Reach.ELEMENT else column
                known[value] = code.load(vector(value), address + at * value.dtype.itemsize, mask)
        for node in _computed(graph):
            known[node] = compute(node.operation, *[known[each] for each in node.inputs])
        for value, address in zip(graph.outputs, addresses[len(graph.inputs) :]):
            if summed:
                term = known[value] if mask is None else mask.select(known[value], 0)
                total.value += term.to(total.type)
            else:
                code.store(known[value], address + position * value.dtype.itemsize, mask)

    slabs = tiles.share(given.slabs, part // given.inner_parts, given.slab_parts, 1)
    first, last = tiles.share(given.slab_size, part % given.inner_parts, given.inner_parts, lanes)
    whole = last - (last - first) % lanes
    with code.loop(*slabs) as slab:
        with code.loop(first, whole, lanes) as column:
            body(slab, column, None)
        with code.when(whole < last):
            body(slab, whole, code.first_lanes(last - whole, lanes))
    if summed:
        lanes_total = sum([total.value.lane(n) for n in range(1, lanes)], total.value.lane(0))
        code.store(lanes_total, addresses[-1] + part * _DOUBLE.itemsize)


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
    columns, size, held = 0, 1, []
    for operand in operands:
        reach = _reach(operand, shape)
        if reach is None or (reach is Reach.COLUMN and columns not in (0, operand.size)):
            return None
        columns = operand.size if reach is Reach.COLUMN else columns
        size = operand.size if reach is Reach.ELEMENT else size
        key += reach, operand.dtype
        held.append(np.asarray(0 if reach is Reach.NONE else operand))
    found = _kernels.get(tuple(key))
    if found is None:  # in a tuple, to remember a refusal too
        reaches: Any = key[2::2]
        found = _kernels.put(tuple(key), (_compile(formula, operands, reaches, summed),))
    (code,) = found
    if code is None:
        return None

    parts = threads.get_num_threads() if size * (code.operations or 1) >= THREADED_FROM else 1
    division = (size // columns, columns, parts, 1) if columns else (1, size, 1, parts)
    results = [np.empty(parts)] if summed else [memory.empty(shape, each) for each in code.dtypes]
    table = array.array("q", [*division, *map(memory.address, held + results)])
    threads.call(code.entry, table.buffer_info()[0], parts)
    return sum(results[0].tolist()) if summed else results
