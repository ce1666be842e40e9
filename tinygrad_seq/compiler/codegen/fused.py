"""The code of a fused elementwise kernel: one pass over arrays whose sizes are arguments."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.ir.graph import Graph, Literal, Value
from tinygrad_seq.ir.primitives import compute
from tinygrad_seq.native import threads, tiles
from tinygrad_seq.native.llvm_ir import Function, Module, Variable
from tinygrad_seq.native.target import Target
from tinygrad_seq.native.values import INT, POINTER, Register, Type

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


def computed(graph: Graph) -> list[Value]:
    """The nodes that take an instruction."""
    return [node for node in graph.nodes if not isinstance(node.operation, Literal)]


def total_dtype(output: Value) -> np.dtype:
    """The dtype in which an output is added up."""
    return _DOUBLE if output.dtype.kind == "f" else output.dtype


def emit_fused(
    graph: Graph, reaches: Sequence[Reach], summed: Sequence[bool], target: Target
) -> Module:
    """A module with the function `run(table, mailboxes)`.

    The array of a `summed` output has an element for each part. The first ends up with the total.
    """
    module = Module(target)
    part = module.function("part", POINTER, INT)
    _emit_part(part, graph, reaches, summed)
    code = module.function("run", POINTER, POINTER)
    table, mailboxes = code.parameters
    parts = code.word(table, 2) * code.word(table, 3)
    code.call(threads.FORK_JOIN, [mailboxes, code.pointer_to(part), table, parts])
    for n, output in enumerate(graph.outputs):
        if summed[n]:
            type = Type.of(total_dtype(output))
            totals = code.word(table, len(Division._fields) + len(graph.inputs) + n, POINTER)
            with code.loop(1, parts) as index:
                term = code.load(type, totals + index * total_dtype(output).itemsize)
                code.store(code.load(type, totals) + term, totals)
    return module


def _emit_part(
    code: Function, graph: Graph, reaches: Sequence[Reach], summed: Sequence[bool]
) -> None:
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
    results = list(zip(graph.outputs, addresses[len(graph.inputs) :]))
    totals = {
        n: Variable(code.constant(Type.of(total_dtype(each), lanes), 0))
        for n, each in enumerate(graph.outputs)
        if summed[n]
    }

    def body(slab: Register, column: Register, mask: Register | None) -> None:
        position = slab * given.slab_size + column
        for value, reach, address in zip(graph.inputs, reaches, addresses):
            if reach >= Reach.COLUMN:
                at = position if reach is Reach.ELEMENT else column
                known[value] = code.load(vector(value), address + at * value.dtype.itemsize, mask)
        for node in computed(graph):
            known[node] = compute(node.operation, *[known[each] for each in node.inputs])
        for n, (value, address) in enumerate(results):
            if summed[n]:
                term = known[value] if mask is None else mask.select(known[value], 0)
                totals[n].value += term.to(totals[n].type)
            else:
                code.store(known[value], address + position * value.dtype.itemsize, mask)

    slabs = tiles.share(given.slabs, part // given.inner_parts, given.slab_parts, 1)
    first, last = tiles.share(given.slab_size, part % given.inner_parts, given.inner_parts, lanes)
    with code.loop(*slabs) as slab:
        for column, mask in code.vectors(first, last, lanes):
            body(slab, column, mask)
    for n, total in totals.items():
        lanes_total = sum([total.value.lane(n) for n in range(1, lanes)], total.value.lane(0))
        code.store(lanes_total, results[n][1] + part * (total.type.bits // 8))
