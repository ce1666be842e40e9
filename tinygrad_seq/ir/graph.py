"""The compiler's graph: N-dimensional values, each made by one of the engine's primitives."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.autograd.mode import thread
from tinygrad_seq.autograd.operation import Operation, Shape
from tinygrad_seq.autograd.place import MovedScopes, Scope, Source
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.ops.shape import Transpose
from tinygrad_seq.ops.slicing import Slice

ValueType = tuple[Shape, np.dtype]


class Value:
    """An input of a graph, or the result of an operation. Values are numbered as they are made."""

    __slots__ = (
        "dtype",
        "index",
        "inputs",
        "name",
        "operation",
        "scope",
        "shape",
        "source",
        "type",
    )

    def __init__(
        self, index: int, type: ValueType, operation: Any, inputs: Sequence[Value]
    ) -> None:
        self.index = index
        self.type = type
        self.shape, self.dtype = type
        self.operation = operation
        self.inputs = inputs
        self.name: str | None = None
        self.scope: Scope | None = None
        self.source: Source | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(unsafe_hash=True, slots=True)
class Literal(Operation):
    """A tensor filled with one number that is known when compiling."""

    raw: bytes  # not a float, which would make 0.0 equal to −0.0 and NaN unequal to itself
    dtype: np.dtype
    shape: Shape
    name = "literal"

    @property
    def number(self) -> Any:
        return np.frombuffer(self.raw, self.dtype)[0].item()

    def forward(self) -> Any:
        return np.ndarray(self.shape, self.dtype, self.raw, strides=(0,) * len(self.shape))


@dataclass(eq=False, slots=True)
class Constant(Operation):
    """An array that a transformation brings with it, such as the basis of a Jacobian."""

    array: np.ndarray = field(repr=False)
    name = "constant"

    def forward(self) -> Any:
        return self.array


@dataclass(unsafe_hash=True, slots=True)
class Result(Operation):
    """One of the results of a scan."""

    index: int
    shape: Shape
    dtype: np.dtype
    axis: int | None  # its batch axis
    name = "result"

    def __call__(self, *results: Any) -> Any:
        return results[0][self.index]

    def infer(self, *inputs: Any) -> tuple[Shape, np.dtype]:
        return self.shape, self.dtype


_types: dict[tuple[Any, ...], ValueType] = {}


def result_type(operation: Operation, inputs: Sequence[Value]) -> ValueType:
    """The shape and dtype of an operation's result. Every trace asks, so it is cached."""
    if operation.is_compound or type(operation) is Constant:  # which the cache would keep alive
        return operation.infer(*inputs)
    key = (operation, *[each.type for each in inputs])
    found = _types.get(key)
    if found is None:
        if len(_types) > 10_000:
            _types.clear()
        found = _types[key] = operation.infer(*inputs)
    return found


class Graph:
    """The values that lead from `inputs` to `outputs`. Dead work is not part of it.

    An input may be the result of an operation elsewhere; the graph does not look behind it.
    """

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        seen, found, stack = set(inputs), [], list(outputs)
        while stack:
            value = stack.pop()
            if value not in seen:
                seen.add(value)
                found.append(value)
                stack += value.inputs
        self.nodes = sorted(found, key=attrgetter("index"))

    @functools.cached_property
    def last_uses(self) -> list[list[Value]]:
        """For each node, the values that nothing needs after it."""
        last = {value: n for n, node in enumerate(self.nodes) for value in node.inputs}
        found: list[list[Value]] = [[] for _ in self.nodes]
        for value in last.keys() - set(self.outputs):
            found[last[value]].append(value)
        return found

    def uses(self) -> Counter[Value]:
        """How many times each value is read, an output counting as once."""
        return Counter(itertools.chain(self.outputs, *[node.inputs for node in self.nodes]))

    def dependents(self, sources: Iterable[Value]) -> set[Value]:
        """`sources`, and the values that are computed from any of them."""
        found = set(sources)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.add(node)
        return found

    def _numbers(self) -> dict[Value, int]:
        return {value: number for number, value in enumerate(self.inputs + self.nodes)}

    def key(self) -> Hashable:
        """Equal for graphs of the same structure."""
        number = self._numbers()
        return (
            tuple(value.type for value in self.inputs),
            tuple((node.operation, *map(number.get, node.inputs)) for node in self.nodes),
            tuple(map(number.get, self.outputs)),
        )

    def __str__(self) -> str:
        number = self._numbers()

        def names(values: Iterable[Value]) -> list[str]:
            return [f"v{number[value]}" for value in values]

        lines = [f"v{number[value]}: {type_text(value)} = input" for value in self.inputs]
        for node in self.nodes:
            arguments = ", ".join(names(node.inputs) + _settings(node.operation))
            lines.append(f"v{number[node]}: {type_text(node)} = {node.operation.name}({arguments})")
        return "\n".join([*lines, f"return {', '.join(names(self.outputs))}"])


def is_view_of(value: Value, sources: Collection[Value]) -> bool:
    """Whether a value is one of `sources`, but for slicing and transposing."""
    while isinstance(value.operation, (Slice, Transpose)):
        value = value.inputs[0]
    return value in sources


def type_text(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}"


def _settings(operation: Any) -> list[str]:
    if isinstance(operation, Literal):
        return [repr(operation.number)]
    shown = fields(operation) if is_dataclass(operation) else ()
    hidden = ("name", "forward", "shape", "dtype", "array", "source", "rule", "body")
    names = [each.name for each in shown if each.init and each.name not in hidden]
    return [f"{name}={getattr(operation, name)}" for name in names]


class Step(NamedTuple):
    """One time step. `consts` are the same at every step; `state` comes from the step before."""

    xs: list[Value]
    state: list[Value]
    consts: list[Value]
    ys: list[Value]
    new_state: list[Value]
    sums: Sequence[Value] = ()  # terms that are added up over all steps
    checks: Sequence[Value] = ()  # of indices: they may raise, so they run even if unread

    def graph(self) -> Graph:
        outputs = [*self.ys, *self.new_state, *self.sums, *self.checks]
        return Graph(self.xs + self.state + self.consts, outputs)

    def with_graph(self, graph: Graph) -> Step:
        """This step with other values in the same roles."""
        xs, varying = len(self.xs), len(self.xs) + len(self.state)
        inputs = graph.inputs[:xs], graph.inputs[xs:varying], graph.inputs[varying:]
        return Step(*inputs, self.ys, self.new_state, self.sums).with_outputs(graph.outputs)

    def with_outputs(self, outputs: list[Value]) -> Step:
        ys, state = len(self.ys), len(self.ys) + len(self.new_state)
        sums = state + len(self.sums)
        parts = outputs[:ys], outputs[ys:state], outputs[state:sums], outputs[sums:]
        return Step(self.xs, self.state, self.consts, *parts)


class Builder:
    """Makes values. Asked for the same operation on the same inputs again, it returns the first."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.made: dict[tuple[Any, ...], Value] = {}

    def input(self, type: ValueType) -> Value:
        return Value(next(self.numbers), type, None, ())

    def add(self, operation: Operation, *inputs: Value) -> Value:
        key = (operation, *inputs)
        if key not in self.made:
            type = result_type(operation, inputs)
            self.made[key] = Value(next(self.numbers), type, operation, inputs)
        return self.made[key]

    def literal(self, number: Any, type: ValueType) -> Value:
        shape, dtype = type
        return self.add(Literal(dtype.type(number).tobytes(), dtype, shape))

    def copy(self, graph: Graph, inputs: Sequence[Value]) -> Graph:
        """`graph`, made anew from other inputs."""
        new = dict(zip(graph.inputs, inputs))
        for node in graph.nodes:
            new[node] = self.add(node.operation, *map(new.__getitem__, node.inputs))
        return Graph(inputs, [new[each] for each in graph.outputs])

    def rewrite(
        self, graph: Graph, rule: Callable[[Value, dict[Value, Value]], Value | None]
    ) -> Graph:
        """Rebuild `graph`. `rule(node, rebuilt)` gives a node's replacement, or None to keep it."""
        rebuilt = {value: value for value in graph.inputs}
        for node in graph.nodes:
            inputs = [rebuilt[value] for value in node.inputs]
            rebuilt[node] = rule(node, rebuilt) or self.add(node.operation, *inputs)
        return Graph(graph.inputs, [rebuilt[value] for value in graph.outputs])


def evaluate(graph: Graph, arguments: Sequence[Any]) -> list[Any]:
    """Run a graph on arrays or on Tensors. Traced operations keep their lines and names."""
    if graph.outputs == graph.inputs:
        return list(arguments)
    mode = thread.mode
    source, scope = mode.source, mode.scope
    scopes, known = MovedScopes(None, scope), dict(zip(graph.inputs, arguments, strict=True))
    try:
        for node, finished in zip(graph.nodes, graph.last_uses):
            mode.source, mode.scope = node.source or source, scopes[node.scope]
            known[node] = result = node.operation(*[known[value] for value in node.inputs])
            if node.name is not None and isinstance(result, Tensor):
                result.named(node.name)
            for value in finished:
                del known[value]
    finally:
        mode.source, mode.scope = source, scope
    return [known[value] for value in graph.outputs]
