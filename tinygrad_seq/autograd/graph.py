"""A view of the recorded graph for people and tools to walk."""

from operator import attrgetter
from typing import Any

from tinygrad_seq.autograd.nodes import FunctionNode, Variable, functions_behind
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.tree import describe, flatten


class Graph:
    """The nodes behind some tensors, in order of execution.

    Attributes:
        functions: the function nodes. Each has a `name`, `inputs`, a `line` and a time `step`.
        variables: the variable nodes. Each has a `name`, `shape`, `dtype` and `creator`.
        outputs: for each function node, the variable nodes that it made.
    """

    def __init__(self, roots: list[Variable]) -> None:
        self.outputs: dict[FunctionNode, list[Variable]] = functions_behind(roots)
        self.functions = list(self.outputs)
        seen: list[Variable] = []
        for node in self.functions:
            self.outputs[node].sort(key=attrgetter("index"))
            seen += node.inputs + self.outputs[node]
        self.variables = list(dict.fromkeys(seen + roots))

    def __repr__(self) -> str:
        return f"Graph({len(self.variables)} variables, {len(self.functions)} functions)"


def graph(y: Any) -> Graph:
    """Return the graph recorded behind `y`, a tensor or nested tensors."""
    leaves, _ = flatten(y)
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError(
            f"graph expected tensors, but got {describe(y)}; pass an operation's result"
        )
    return Graph([leaf.variable() for leaf in leaves])
