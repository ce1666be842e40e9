"""The recorded graph: variable nodes for values, function nodes for the operations between them.

Every link points backward in time, so the graph has no cycles and is freed with its last output.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_seq.autograd.place import Line, Scope, Source, line_of, time_step

if TYPE_CHECKING:
    import weakref

    from tinygrad_seq.autograd.operation import Operation
    from tinygrad_seq.autograd.tensor import Tensor

SMALL = 256  # values of up to this many elements stay on their nodes, for pictures

next_order = itertools.count().__next__
_ORDER = attrgetter("creator.order")


class Variable:
    """A value in the graph. It stands apart from the Tensor so that a large array can be freed.

    Attributes:
        creator: the function node that computed it; None for a leaf or a constant.
        index: which of its creator's outputs it is.
        value: its array, if that is small.
        owner: a weak reference to the Tensor whose `.grad` receives its gradient, if any does.
        writer: for a leaf with an owner, the thread that gave it these values.
    """

    __slots__ = (
        *("creator", "dtype", "index", "name", "owner"),
        *("requires_grad", "shape", "value", "writer"),
    )

    writer: int  # not set by `__init__`, which every operation calls

    def __init__(
        self, array: Any, creator: FunctionNode | None, requires_grad: bool, index: int = 0
    ) -> None:
        self.shape: tuple[int, ...] = array.shape
        self.dtype: np.dtype = array.dtype
        self.value = array if array.size <= SMALL else None
        self.creator = creator
        self.index = index
        self.requires_grad = requires_grad
        self.name: str | None = None
        self.owner: weakref.ref[Tensor] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        name = f"{self.name!r}, " if self.name else ""
        return f"Variable({name}shape={self.shape}, dtype={self.dtype})"


class FunctionNode:
    """One application of an operation.

    Attributes:
        inputs: the variable nodes that it read.
        arrays: for each input, its array if that was kept, or else its variable node, which still
            tells a rule the shape and dtype. None once `backward` has released the node.
        out: the result, if it was kept.
        order: rises with the time of execution, so sorting by it is a topological sort.
    """

    __slots__ = ("arrays", "inputs", "operation", "order", "out", "scope", "source")

    def __init__(
        self,
        operation: Operation,
        inputs: list[Variable],
        arrays: list[Any],
        out: Any,
        source: Source,
        scope: Scope | None,
    ) -> None:
        self.operation = operation
        self.inputs = inputs
        self.arrays: list[Any] | None = arrays
        self.out = out
        self.source = source
        self.scope = scope
        self.order = next_order()

    @property
    def name(self) -> str:
        """The operation's name."""
        return self.operation.name

    @property
    def line(self) -> Line:
        """The user's line that applied the operation."""
        return line_of(self.source)

    @property
    def step(self) -> int | None:
        """The time step at which it ran, inside a scan."""
        return time_step(self.scope)

    def __repr__(self) -> str:
        return f"FunctionNode({self.name})"


def results_behind(roots: Iterable[Variable], after: int = -1) -> list[Variable]:
    """`roots` and all that they depend on, but for leaves and constants, in order of execution.

    The search stops at function nodes whose order is `after` or less. It is a loop over a growing
    list, because graphs are deeper than Python's stack.
    """
    results: list[Any] = [
        root for root in dict.fromkeys(roots) if root.creator and root.creator.order > after
    ]
    seen = set(results)
    for result in results:
        for each in result.creator.inputs:
            if each.creator is not None and each not in seen and each.creator.order > after:
                seen.add(each)
                results.append(each)
    results.sort(key=_ORDER)
    return results


def functions_behind(
    roots: Iterable[Variable], after: int = -1
) -> dict[FunctionNode, list[Variable]]:
    """Every function node that `roots` depend on, with those of its outputs that matter to them."""
    outputs: dict[Any, list[Variable]] = {}
    for result in results_behind(roots, after):
        outputs.setdefault(result.creator, []).append(result)
    return outputs
