"""A user's `Function` from a compiled step, as the user wrote it.

In a trace, such a function also takes its own result and every constant of its rule. A picture
should show the arguments alone, as it does for a step that ran uncompiled.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.nodes import FunctionNode
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.ir.custom_gradient import CustomGradient


class TracedFunction(UserOperation):
    """`traced`, with the inputs that are not arguments filled in."""

    def __init__(self, traced: CustomGradient, inputs: Sequence[Tensor]) -> None:
        self.name, self.traced = traced.name, traced
        self.arguments = range(1, 1 + traced.arity)
        self.others = [each.array for each in inputs]

    def backward(self, grad: Any, out: Any, *arguments: Any) -> tuple[Any, ...]:
        given = dict(zip(self.arguments, arguments))
        inputs = [given.get(index, other) for index, other in enumerate(self.others)]
        grads = self.traced.backward(grad, out, *inputs)
        return tuple(grads[index] for index in self.arguments)


def restore_arguments(node: FunctionNode, inputs: Sequence[Tensor]) -> None:
    """If `node`, which was just recorded, is such a function, leave it only its arguments."""
    if isinstance(node.operation, CustomGradient):
        node.operation = function = TracedFunction(node.operation, inputs)
        node.inputs = [node.inputs[index] for index in function.arguments]
        node.arrays = [inputs[index].array for index in function.arguments]
