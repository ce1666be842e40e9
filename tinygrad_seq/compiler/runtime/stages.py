"""From the graph of a whole function to launches.

Scans, matmuls and regions each become a launch or a few. Two kinds of work stay on the host, in
Python: a scan whose schedule depends on the call, as with `lengths`; and an operation that NumPy
does better or alone, such as a large factorisation or one in float16.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_seq.compiler.passes.legalising import HALF
from tinygrad_seq.compiler.passes.regions import (
    VIEWS,
    Region,
    for_one_row,
    grouped,
    row_counts,
    viewed,
)
from tinygrad_seq.compiler.runtime import fused
from tinygrad_seq.compiler.runtime.partitioning import independent_rows, threads_for
from tinygrad_seq.compiler.runtime.plan import compiled_for_rows
from tinygrad_seq.compiler.runtime.recorder import Block, Recorder
from tinygrad_seq.compiler.runtime.run import Run, is_only_launches
from tinygrad_seq.ir.graph import Builder, Graph, Result, Value
from tinygrad_seq.ir.primitives import LIBRARY_CALL, element_cost, primitive
from tinygrad_seq.ir.scan import Axes, Body, Scan
from tinygrad_seq.native import large_matmul, target
from tinygrad_seq.native.thresholds import LIBRARY_FROM
from tinygrad_seq.ops.gathering import CheckIndex
from tinygrad_seq.ops.products import Matmul
from tinygrad_seq.ops.reductions import Sum
from tinygrad_seq.ops.shape import BroadcastTo, Reshape
from tinygrad_seq.ops.slicing import Assemble, Slice, as_key
from tinygrad_seq.transforms.scan_gradient import ScanGradient

_FEWEST_COLUMNS = 8  # for a fused kernel, whose vectors never cross rows
_LARGEST_SPREAD = 1 << 16  # elements


class Stages:
    """Records graphs. `known` has a placeholder for each value so far, and for a scan its `Run`."""

    def __init__(self, wanted: dict[Value, tuple[bool, ...]]) -> None:
        self.recorder, self.wanted = Recorder(), wanted
        self.known: dict[Value, Any] = {}
        self._results: dict[Value, list[np.ndarray]] = {}

    def record(self, graph: Graph) -> None:
        """Compute the outputs of a graph whose inputs are known."""
        stages = grouped(graph, _stands_alone)
        home = {node: stage for stage in stages for node in getattr(stage, "nodes", [stage])}
        needed = set(map(viewed, graph.outputs))
        for node, stage in home.items():
            needed.update(v for v in map(viewed, node.inputs) if home.get(v) is not stage)
        for stage in stages:
            if isinstance(stage, Region):
                outputs = [node for node in stage.nodes if node in needed]
                if not (_is_elementwise(stage) and self._as_fused(stage, outputs)):
                    self._as_rows(stage, outputs)
            else:
                self._alone(stage)

    def array(self, value: Value) -> np.ndarray:
        """The placeholder for a value that has been computed, or for a view of one."""
        views = []
        while value not in self.known and isinstance(value.operation, VIEWS):
            views.append(value)
            (value,) = value.inputs
        if value in self.known:
            array = self.known[value]
        elif isinstance(value.operation, Result):
            array = self._results[value.inputs[0]][value.operation.index]
        else:
            array = self.recorder.constant(value.operation.forward())
        for view in reversed(views):
            array = self.known[view] = self._view(view.operation, array)
        return array

    def _view(self, operation: Any, array: np.ndarray) -> np.ndarray:
        if isinstance(operation, Reshape):
            return self.recorder.reshaped(array, operation.shape)
        if isinstance(operation, Slice):  # which, like the next, may copy when it runs eagerly
            return array[(*as_key(operation.window), ...)]
        if isinstance(operation, BroadcastTo):
            return np.broadcast_to(array, operation.shape)
        return operation.forward(array)

    def keep_only(self, values: Sequence[Value]) -> list[Block | None]:
        """Forget all else. Return the memory that those need."""
        self.known = {v: self.known[v] if v in self.wanted else self.array(v) for v in values}
        blocks: list[Any] = []
        for each in self.known.values():
            blocks += each.kept() if isinstance(each, Run) else [self.recorder.block_of(each)]
        return blocks

    # Regions

    def _as_fused(self, region: Region, outputs: list[Value], spread: bool = False) -> bool:
        """Use a fused kernel, unless the operands' strides forbid it. Its code serves every shape.

        With `spread`, each operand is first written out in the full shape.
        """
        terms, first = _terms(region), next(iter(region.nodes))
        shape = terms.get(first, first).shape
        read = dict.fromkeys(each for node in region.nodes for each in node.inputs)
        inputs = [each for each in read if each not in region.nodes]
        operands = list(map(self.array, inputs))
        if spread:
            operands = [self.recorder.contiguous(np.broadcast_to(a, shape)) for a in operands]
        if len(shape) < 2:  # the other way would take one element at a time
            operands = [self.recorder.contiguous(a) if any(a.strides) else a for a in operands]
        whole = [each for each in operands if each.shape == shape and all(each.strides)]
        back = None
        if whole and not whole[0].flags.c_contiguous:
            operands, shape, back = fused.in_order_of_memory(operands, whole[0])
        found = fused.reaches_of(operands, shape)
        if found is None or (0 < found[1] < _FEWEST_COLUMNS and len(shape) > 1):
            return False

        builder, (reaches, columns) = Builder(), found
        new = {each: builder.input(((), each.dtype)) for each in inputs}
        for node in region.nodes:
            operands_ = [new[each] for each in node.inputs]
            new[node] = operands_[0] if node in terms else builder.add(node.operation, *operands_)
        graph = Graph([new[each] for each in inputs], [new[each] for each in outputs])
        kernel = fused.kernel_for(graph, reaches, [each in terms for each in outputs])
        results, words, parts = kernel.prepared(operands, shape, columns, self.recorder)
        self.recorder.kept_alive.append(kernel)
        self.recorder.launch(kernel.entry, words, parts, kernel.operations * np.prod(shape) / 4)
        for value, result in zip(outputs, results):
            is_turned = back is not None and value not in terms
            self.known[value] = result.transpose(back) if is_turned else _shaped(result, value)
        return True

    def _as_rows(self, region: Region, outputs: list[Value]) -> None:
        rows, recorder = region.rows(), self.recorder
        one = for_one_row(region, outputs, rows)
        step = one.step
        axes = Axes(*[(None,) * len(part) for part in (*step[:4], step.sums)])
        code = compiled_for_rows(Body.of(step), axes, rows, [False] * len(step.xs + step.consts))
        schedule = independent_rows(rows, code.plan.work, threads_for(rows, code.plan.work))
        xs = [recorder.reshaped(self.array(v), (rows, *x.shape)) for v, x in zip(one.xs, step.xs)]
        run = Run(code, schedule, rows, False, recorder)
        results = run.forward(xs, [], list(map(self.array, one.consts)))
        self.known |= {v: _shaped(each, v) for v, each in zip(one.ys + one.sums, results)}

    # Single operations

    def _alone(self, node: Value) -> None:
        operation, recorder = node.operation, self.recorder
        if isinstance(operation, ScanGradient):
            return self._scan_gradient(node)
        inputs = list(map(self.array, node.inputs))
        if isinstance(operation, Scan):
            self._scan(node, inputs)
        elif _needs_host(node):
            function = functools.partial(_with_nothing_else, operation.forward)
            self.known[node], _ = recorder.on_host(operation.name, function, inputs, [node.type])
        elif _is_small_mask(node):
            is_done = self._as_fused(Region({node: None}, {node.size}), [node], spread=True)
            assert is_done
        elif isinstance(operation, Assemble):
            allocate = recorder.zeros if operation.tiled_axis() is None else recorder.empty
            self.known[node] = out = allocate(*node.type)
            for window, piece in zip(operation.windows, inputs):
                recorder.assign(out[(*as_key(window), ...)], piece)
        else:
            (left, right), out = inputs, recorder.empty(*node.type)
            left = recorder.reshaped(left, (left.size // len(right), len(right)))
            entry, words, parts, _ = large_matmul.prepared(
                left, right, out.reshape(len(left), -1), recorder
            )
            recorder.launch(entry, words, parts, out.size * len(right) / 16 / parts)
            self.known[node] = out

    def _scan(self, node: Value, inputs: list[np.ndarray]) -> None:
        scan: Scan = node.operation
        wanted = self.wanted.get(node, (False,) * len(inputs))
        if is_only_launches(scan, wanted):
            self.known[node] = run = Run.of(scan, wanted, None, self.recorder)
            self._results[node] = run.forward(*scan.split(inputs)[:3])
            return

        def forward(*arrays: Any) -> list[Any]:
            results, residuals = scan.forward(wanted, *arrays)
            return [*results, residuals]

        types = [(each.shape, each.dtype) for each in scan.results()]
        *self._results[node], self.known[node] = self.recorder.on_host(
            scan.name, forward, inputs, types
        )

    def _scan_gradient(self, node: Value) -> None:
        operation: ScanGradient = node.operation
        run, grads = self.known[node.inputs[0]], list(map(self.array, node.inputs[1:]))
        if isinstance(run, Run):
            self._results[node] = operation.from_residuals(run, *grads)
            return

        def backward(*arrays: Any) -> list[Any]:
            return [*operation.from_residuals(*arrays), None]

        *self._results[node], _ = self.recorder.on_host(
            operation.name, backward, [run, *grads], operation.types
        )


def _shaped(array: np.ndarray, like: Value) -> np.ndarray:
    return array if array.shape == like.shape else array.reshape(like.shape)  # a view costs a call


def _with_nothing_else(forward: Any, *arrays: Any) -> list[Any]:
    return [forward(*arrays), None]


def _is_plain_elementwise(node: Value) -> bool:
    is_elementwise = primitive(node.operation).instruction is not None
    return is_elementwise and not isinstance(node.operation, CheckIndex)


def _terms(region: Region) -> dict[Value, Value]:
    """What each sum adds up."""
    return {node: node.inputs[0] for node in region.nodes if isinstance(node.operation, Sum)}


def _is_elementwise(region: Region) -> bool:
    """Whether all has one shape, but for 64-bit totals that the region does not read again."""
    terms, read = _terms(region), {each for node in region.nodes for each in node.inputs}
    return (
        len({terms.get(node, node).shape for node in region.nodes}) == 1
        and all(node.size == 1 and node.dtype.itemsize >= 8 and node not in read for node in terms)
        and all(_is_plain_elementwise(node) for node in region.nodes if node not in terms)
        and not any(viewed(each) in region.nodes for each in read.difference(region.nodes))
    )


def _is_small_mask(node: Value) -> bool:
    """Such as `lengths[:, None] > arange(time)`, whose rows would need code for each length."""
    return (
        node.dtype == bool
        and node.ndim == len(node.inputs) == 2
        and _is_plain_elementwise(node)
        and all(each.dtype.kind in "iu" and each.size in node.shape for each in node.inputs)
        and node.size <= _LARGEST_SPREAD
    )


def _is_tiled(node: Value) -> bool:
    if not isinstance(node.operation, Matmul):
        return False
    right = node.inputs[1]
    return (
        right.ndim == 2 and node.dtype.kind == "f" and right.shape[0] <= large_matmul.DEEPEST_TILED
    )


def _needs_host(node: Value) -> bool:
    if isinstance(node.operation, CheckIndex) and node.operation.what == "length":
        return True  # its code would hold the length of the sequences
    values = node, *node.inputs
    if any(v.dtype == HALF or not target.supports(v.dtype) or not v.size for v in values):
        return True
    is_large = max(each.size for each in values) >= LIBRARY_FROM
    return is_large and element_cost(node.operation) >= LIBRARY_CALL and not _is_tiled(node)


def _stands_alone(node: Value) -> bool:
    operation = node.operation
    if operation.is_compound or _needs_host(node) or _is_tiled(node) or _is_small_mask(node):
        return True
    if isinstance(operation, Assemble) and not row_counts(node):  # then it is a few copies
        return len(operation.windows) == 1 or operation.tiled_axis() is not None
    return False
