"""A user's `Function`, as an operation of a graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from tinygrad_seq.autograd.operation import Keeps, Operation, Shape
from tinygrad_seq.ir.graph import Graph, evaluate


@dataclass(unsafe_hash=True, repr=False)
class CustomGradient(Operation):
    """The function's traced result, under its traced rule.

    The inputs are that result, the function's arguments, and whatever the rule closed over. The
    rule's inputs are the gradient, followed by those.
    """

    name: str
    source: CodeType | None = field(compare=False)  # of the user's rule, for pictures
    arity: int  # the number of arguments
    rule: Graph = field(compare=False)
    positions: tuple[int, ...]  # for each output of the rule, the input whose gradient it is
    site: int  # see `ClipGradient`
    key: Any = field(init=False)
    keeps = Keeps.INPUTS | Keeps.OUTPUT

    def __post_init__(self) -> None:
        self.key = self.rule.key()

    def forward(self, result: Any, *rest: Any) -> Any:
        return result

    def backward(self, grad: Any, out: Any, result: Any, *rest: Any) -> Any:
        found = dict(zip(self.positions, evaluate(self.rule, [grad, out, *rest])))
        return tuple(found.get(position) for position in range(1 + len(rest)))

    def infer(self, *inputs: Any) -> tuple[Shape, Any]:
        return inputs[0].type
