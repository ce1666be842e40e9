"""What `detect_anomaly` would say of a picture's graph, and which values the fault has reached."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.autograd.operation import Operation
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.check.anomaly import Anomaly, Detector, is_finite
from tinygrad_seq.viz.gate import Gate


class Trouble(Detector):
    """A detector that takes notes, and lets the computation go on.

    Attributes:
        first: the anomaly at which `detect_anomaly` would stop.
        node: the node at fault, if it was recorded.
        origin: the input or weight that brought the NaN or infinity, if none was made.
        reached: the values that hold NaN or an infinity, but not those of a mask.
    """

    def __init__(self) -> None:
        super().__init__()
        self.first: Anomaly | None = None
        self.node: FunctionNode | None = None
        self.backward = False
        self.origin: Variable | None = None
        self.reached: set[Variable] = set()
        self._found: Anomaly | None = None
        self._came_from: dict[Variable, Variable] = {}

    def report(self, anomaly: Anomaly) -> None:
        self._found = self._found or anomaly

    def on_forward(self, operation: Operation, inputs: Sequence[Tensor], out: Tensor) -> None:
        self._found = None
        if isinstance(operation, Gate):
            operation.run([*inputs, *map(wrap, operation.numbers)], self._within_gate)
        else:
            super().on_forward(operation, inputs, out)
        if self._found is None and is_finite(out.array):
            return
        result, worst = out.variable(), max(inputs, key=_badness).variable()
        if result.creator is not None and not all(is_finite(each.array) for each in inputs):
            self._came_from[result] = worst
        if self._found or any(each.variable() in self.reached for each in inputs):
            self.reached.add(result)
        if self._found is None:
            return
        origin = self._trace_back(worst) if self._found.inherited else None
        if self.first is None:
            self.first, self.node, self.origin = self._found, result.creator, origin

    def _within_gate(self, operation: Operation, inputs: list[Tensor]) -> Tensor:
        out = wrap(operation.forward(*(each.array for each in inputs)))
        super().on_forward(operation, inputs, out)
        return out

    def _trace_back(self, variable: Variable) -> Variable:
        """Mark the way by which `variable` got its NaN or infinity, and return the way's start."""
        while variable in self._came_from and variable not in self.reached:
            self.reached.add(variable)
            variable = self._came_from[variable]
        self.reached.add(variable)
        return variable

    def on_backward(self, node: FunctionNode, outputs: Any, arriving: Any, leaving: Any) -> None:
        if self.first is None:
            super().on_backward(node, outputs, arriving, leaving)
            if self._found:
                self.first, self.node, self.backward = self._found, node, True


def _badness(tensor: Tensor) -> tuple[bool, ...]:
    """NaN is worst. −∞ is least so, as it is how masks are written."""
    array = tensor.array
    return np.isnan(array).any(), (array == np.inf).any(), (array == -np.inf).any()
