"""The nodes of a formula. They form a graph, which later stages rewrite in place."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_seq.autograd.operation import Shape
from tinygrad_seq.ops.shape import BroadcastTo
from tinygrad_seq.viz.maths.symbols import Symbol


@dataclass(eq=False, repr=False)
class Expression:
    """One value.

    Attributes:
        kind: the name of an operation or a function; for a leaf, "given" or "number".
        value: its array for the example input.
        operation: what computes it: an `Operation`, or a function of `ts`.
        settings: arguments by keyword. Those in `keywords` are the last operands.
        symbol: if it has one, it is written as that, and defined on a line of its own.
        hint: the Python variable that held it.
        gradient_of: the forward expression whose whole gradient this is.
    """

    kind: str
    value: Any
    operands: list[Expression] = field(default_factory=list)
    operation: Any = None
    settings: dict[str, Any] = field(default_factory=dict)
    keywords: tuple[str, ...] = ()
    symbol: Symbol | None = None
    hint: str | None = None
    gradient_of: Expression | None = None
    is_parameter: bool = False
    needs_gradient: bool = False  # said of leaves only

    @property
    def shape(self) -> Shape:
        return self.value.shape

    def is_a(self, *kinds: str) -> bool:
        """Whether it is of one of `kinds`, with no name to hide that behind."""
        return self.kind in kinds and self.symbol is None

    def is_number(self, number: float) -> bool:
        return self.is_a("number") and self.value == number

    def become(
        self, kind: str, *operands: Expression, operation: Any = None, **settings: Any
    ) -> None:
        """Take another form, of the same value."""
        self.kind, self.operands, self.operation = kind, list(operands), operation
        self.settings, self.keywords = settings, ()


def constant(value: Any) -> Expression:
    """A number, if the array holds only one, and otherwise a value that is still to be named."""
    if value.ndim == 0:
        return Expression("number", value)
    if value.size == 0 or (value != value.flat[0]).any():
        return Expression("given", value)
    repeat = BroadcastTo(value.shape)
    return Expression(repeat.name, value, [number(value.flat[0])], repeat, {"shape": value.shape})


def number(value: float) -> Expression:
    return constant(np.asarray(value))


def alias(expression: Expression, symbol: Symbol) -> Expression:
    """A second name for a value."""
    return Expression("identity", expression.value, [expression], symbol=symbol)


def behind(roots: Iterable[Expression], stop: Collection[Expression] = ()) -> list[Expression]:
    """`roots` and all that they read, each after its operands, but nothing behind `stop`."""
    ordered: list[Expression] = []
    seen: set[Expression] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expression, is_ready = stack.pop()
        if is_ready:
            ordered.append(expression)
        elif expression not in seen:
            seen.add(expression)
            stack.append((expression, True))
            if expression not in stop:
                stack += [(operand, False) for operand in reversed(expression.operands)]
    return ordered


def readers_in(expressions: list[Expression]) -> dict[Expression, list[Expression]]:
    """For each of `expressions`, those that read it, once for each time that they do."""
    readers: dict[Expression, list[Expression]] = {each: [] for each in expressions}
    for expression in expressions:
        for operand in expression.operands:
            readers[operand].append(expression)
    return readers
