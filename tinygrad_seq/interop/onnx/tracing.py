"""Tracing a whole call of a module, in which each scan is one node.

The sizes are made up, so there are no real inputs. Whatever depends on the inputs is not computed,
and zeros stand in for it. Nobody can tell, because reading such a value is refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.mode import Observer, override
from tinygrad_seq.autograd.operation import Operation, Shape
from tinygrad_seq.autograd.place import caller, line_of
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.capture.trace import Function, Trace
from tinygrad_seq.errors import CompileError
from tinygrad_seq.interop.errors import ExportError
from tinygrad_seq.ir.graph import Constant, Graph, Value, result_type
from tinygrad_seq.ir.scan import Scan


def stand_in(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Zeros that take no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


class ExportTrace(Trace):
    """A trace that raises where another would bail out. `earlier` is that of the call before."""

    is_exporting = True

    def __init__(self, earlier: ExportTrace | None) -> None:
        super().__init__()
        self.earlier = earlier
        self.refusal: ExportError | None = None  # remembered, in case the module catches it

    def graph(self, function: Function, inputs: Sequence[Tensor]) -> Graph:
        """What `function` does. The tensors that it closes over are constants of the graph."""
        try:
            with np.errstate(all="ignore"):
                self.run(function, inputs)
        except CompileError as error:
            cause = str(error).replace("To compile it", "To export it")
            raise ExportError(
                f"to_onnx expected a scan to do the same at every step, but {cause}"
            ) from None
        if self.refusal is not None:
            raise self.refusal
        graph = Graph(self.inputs, self.outputs)
        for leaf in filter(self.leaves.__contains__, graph.nodes):
            if self.earlier is not None and self.earlier.varies(self.leaves[leaf]):
                raise ExportError(
                    "to_onnx cannot export a module that keeps a tensor from one call to the next. "
                    "Take it as an argument and return it, as a state."
                )
            leaf.operation = Constant(self.leaves[leaf].array)
        return graph

    def intercept(self, operation: Operation, inputs: Sequence[Tensor]) -> Any:
        varies = any(map(self.varies, inputs))
        if isinstance(operation, Scan):
            if varies:
                return [stand_in(each.shape, each.dtype) for each in operation.results()]
            with override(observers=(Observer(),)):  # so nothing is compiled
                return [each.array for each in operation.expand(*inputs)]
        if varies and not isinstance(operation, UserOperation):
            return stand_in(*result_type(operation, list(map(self.value, inputs))))
        return None

    def _function(self, call: UserOperation, inputs: Sequence[Tensor], out: Tensor) -> Value:
        """Its forward alone, since nothing will need its rule."""
        try:
            with override(observers=(self,)):
                return self._forward(UserOperation(call.original), inputs)
        except Exception as error:
            self.refusal = ExportError(
                f"to_onnx cannot export the Function {call.name}, at {line_of(caller())}\n"
                "Write its forward with ts operations alone."
            )
            raise self.refusal from error

    def on_draw(self, key: Tensor) -> NoReturn:
        self.refusal = ExportError(
            f"to_onnx does not cover the primitive uniform, which ts.random draws with, at "
            f"{line_of(caller())}\nDraw only `if self.training`, or pass the noise as an input."
        )
        raise self.refusal

    def on_effect(self, action: str, remedy: str) -> NoReturn:
        self.refusal = ExportError(
            f"to_onnx cannot export a module that {action}, at {line_of(caller())}\n"
            f"To export it, {remedy}."
        )
        raise self.refusal
