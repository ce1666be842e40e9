"""Recording a whole call of a module on placeholders.

Unlike the compiler's trace, this one records the operations on constants too. `h0` broadcast to the
batch then stays a broadcast, and a scan's first step, from a constant state, looks like the others.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.mode import Observer, thread
from tinygrad_seq.autograd.operation import Operation
from tinygrad_seq.autograd.place import Loop, Scope, caller, line_of
from tinygrad_seq.autograd.tensor import Tensor, WeakTensor
from tinygrad_seq.interop.errors import ExportError
from tinygrad_seq.ir.graph import Value, ValueType, result_type
from tinygrad_seq.ops.convert import Cast
from tinygrad_seq.ops.gradient_flow import IDENTITY


@dataclass(eq=False)
class Constant:
    """In place of an operation, for a value whose numbers are known."""

    array: Any


@dataclass(eq=False)
class Unrolled:
    """What one scan did: for each time, in running order, the values that its step made."""

    loop: Loop
    index: int  # its place among the values
    steps: dict[int, list[Value]] = field(default_factory=dict)


class Recording(Observer):
    """Takes over every operation from the engine."""

    def __init__(self) -> None:
        self.made: set[Value] = set()
        self.refusal: ExportError | None = None
        self.numbers = itertools.count()
        self.constants: dict[int, Value] = {}
        self.scans: dict[int, Unrolled] = {}

    def new(self, type: ValueType, operation: Any = None, inputs: Sequence[Value] = ()) -> Value:
        value = Value(next(self.numbers), type, operation, inputs)
        self.made.add(value)
        value.source = None
        return value

    def value(self, tensor: Tensor) -> Value:
        """The value that stands for `tensor`: its placeholder, or else a constant."""
        array = tensor.array
        if isinstance(array, Value):
            if array not in self.made:
                raise ExportError(
                    "to_onnx cannot export a module that keeps a tensor from one call to the next. "
                    "Take it as an argument and return it, as a state."
                )
            return array
        if id(array) not in self.constants:
            self.constants[id(array)] = self.new((array.shape, array.dtype), Constant(array))
        return self.constants[id(array)]

    def intercept(self, operation: Operation, inputs: Sequence[Tensor]) -> Value | None:
        """The placeholder for an operation's result, or None if it is to run now."""
        if isinstance(operation, UserOperation):
            return self._function(operation, inputs)
        if operation is IDENTITY:  # the engine copies placeholders, and not constants
            return self.value(inputs[0])
        is_array = type(inputs[0]) is WeakTensor and not isinstance(inputs[0].array, Value)
        if isinstance(operation, Cast) and is_array:
            return None  # a float64 array as a scan's state is cast by the first step alone
        step = self._step(thread.mode.scope)
        operands = [self.value(tensor) for tensor in inputs]
        value = self.new(result_type(operation, operands), operation, operands)
        value.source = caller()
        step.append(value)
        return value

    def _step(self, scope: Scope | None) -> list[Value]:
        """The values of the outermost scan's present step. Scans inside that stay unrolled."""
        around: list[Any] = [each for each in scope.outward() if each.loop] if scope else []
        if not around:
            return []
        outermost = around[-1]
        loop = outermost.loop
        if id(loop) not in self.scans:
            if loop.mask is not None:
                self.on_effect("runs a scan with lengths= or mask=", "run sequences of one length")
            self.scans[id(loop)] = Unrolled(loop, next(self.numbers))
        return self.scans[id(loop)].steps.setdefault(outermost.step, [])

    def _function(self, operation: UserOperation, inputs: Sequence[Tensor]) -> Value:
        try:
            return self.value(operation.evaluate(*inputs))
        except Exception as error:
            self.refusal = ExportError(
                f"to_onnx cannot export the Function {operation.name}, at {line_of(caller())}\n"
                "Write its forward with ts operations alone."
            )
            raise self.refusal from error

    def on_draw(self, key: Tensor) -> NoReturn:
        self.refusal = ExportError(
            f"to_onnx does not cover the primitive uniform, which ts.random draws with, at "
            f"{line_of(caller())}\nDraw only `if self.training`, or pass the noise as an input."
        )
        raise self.refusal

    def varies(self, tensor: Tensor) -> bool:
        return isinstance(tensor.array, Value)

    def on_read(self, tensor: Tensor, action: str, remedy: str) -> None:
        if self.varies(tensor):
            self.on_effect(action, remedy)

    def on_effect(self, action: str, remedy: str) -> NoReturn:
        """Give up. This is remembered, in case the module catches the exception."""
        self.refusal = ExportError(
            f"to_onnx cannot export a module that {action}, at {line_of(caller())}\n"
            f"To export it, {remedy}."
        )
        raise self.refusal
