"""A scan's gradient as one operation, for a graph that will run just as it is.

The two scans of `reverse.py` can be transformed further, but they run the step twice. This uses the
residuals of the one run, as `backward()` does. If somebody does go on, it expands to those scans.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.accumulation import plain
from tinygrad_seq.autograd.mode import is_final, thread
from tinygrad_seq.autograd.operation import Compound, Shape
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.ir.graph import Graph, Result, Value, ValueType
from tinygrad_seq.ir.scan import Body, Scan
from tinygrad_seq.ir.symbolic import FinalSymbolic, as_tensors, graph_of
from tinygrad_seq.transforms import reverse


@dataclass(unsafe_hash=True, repr=False)
class ScanGradient(Compound):
    """Its inputs are the scan's, and then the gradients of the results that are `read`."""

    scan: Scan
    wanted: tuple[bool, ...]
    read: tuple[int, ...]
    positions: tuple[int, ...]  # of the inputs that get a gradient
    types: tuple[ValueType, ...]  # of those gradients
    # While it is traced: those of the scan's own run, which spare it another.
    residuals: Any = field(default=None, compare=False)
    name = "scan_gradient"

    def __call__(self, *values: Any) -> Any:
        is_needed = is_final() or not thread.mode.observers
        return super().__call__(*values) if is_needed else self.expand(*map(ops.as_tensor, values))

    def results(self) -> list[Result]:
        return [Result(n, *type, None) for n, type in enumerate(self.types)]

    def infer(self, *inputs: Any) -> tuple[Shape, np.dtype]:
        return (), np.dtype(np.float32)  # only `Result` reads this value

    def differentiable_results(self, wanted: Sequence[bool]) -> list[bool]:
        return [True] * len(self.types)

    def forward(self, wanted: Sequence[bool], *arrays: Any) -> tuple[list[Any], None]:
        count = len(self.wanted)
        residuals = self.residuals or self.scan.forward(self.wanted, *arrays[:count])[1]
        return self.from_residuals(residuals, *arrays[count:]), None

    def from_residuals(self, residuals: Any, *grads: Any) -> list[Any]:
        found = residuals.backward(dict(zip(self.read, grads)), len(self.wanted))
        return [found[n] for n in self.positions]

    def reversed_body(self) -> Body:
        return reverse.going_back(self.scan, self.wanted, self.read).body

    def expand(self, *inputs: Tensor) -> list[Tensor]:
        count = len(self.wanted)
        grads = dict(zip(self.read, inputs[count:]))
        found = reverse.pull_back(self.scan, grads, list(inputs[:count]), list(self.wanted))
        return [
            ops.zeros(*type) if found[n] is None else ops.as_tensor(plain(found[n]), type[1])
            for n, type in zip(self.positions, self.types)
        ]


def without_repeats(graph: Graph, constants: list[Any]) -> Graph:
    """Where a gradient is differentiated again, its two scans run anyway, so use their results.

    The `constants` are the graph's last inputs.
    """
    bodies = {n.operation.scan.body for n in graph.nodes if isinstance(n.operation, ScanGradient)}

    def is_repeated(operation: Any) -> bool:
        return isinstance(operation, ScanGradient) and operation.reversed_body() in bodies

    if not any(is_repeated(node.operation) for node in graph.nodes):
        return graph

    def function(*inputs: Tensor) -> list[Any]:
        known: dict[Value, Any] = dict(zip(graph.inputs, inputs))
        # A trace has those scans' first state as a constant, where we will make a literal.
        for value, array in zip(graph.inputs[::-1], constants[::-1]):
            if not (array.any() or np.signbit(array).any()):
                known[value] = wrap(array)
        for node in graph.nodes:
            compute = node.operation.expand if is_repeated(node.operation) else node.operation
            known[node] = as_tensors(compute(*map(known.__getitem__, node.inputs)))
        return [known[each] for each in graph.outputs]

    return graph_of(function, [each.type for each in graph.inputs], FinalSymbolic())


def pull_back(
    scan: Scan, grads: dict[int, Tensor], residuals: Any, inputs: list[Tensor], wanted: list[bool]
) -> Any:
    """The rule of a scan."""
    if not is_final():
        return reverse.pull_back(scan, grads, inputs, wanted)
    if not (read := tuple(n for n in sorted(grads) if scan.differentiable_results(wanted)[n])):
        return [None] * len(inputs)
    positions = [n for n in reverse.going_back(scan, wanted, read).positions if n is not None]
    # Gradients leave a loop in at least float32.
    types = [(inputs[n].shape, np.promote_types(inputs[n].dtype, np.float32)) for n in positions]
    operation = ScanGradient(scan, tuple(wanted), read, tuple(positions), tuple(types), residuals)
    found = dict(zip(positions, operation(*inputs, *[grads[n] for n in read])))
    operation.residuals = None
    mask = inputs[-1] if scan.masked else None
    return reverse.without_empty_rows(scan, list(map(found.get, range(len(inputs)))), mask)
