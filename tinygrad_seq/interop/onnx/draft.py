"""The ONNX nodes of one trace. Constants are kept apart, so that drafts can be compared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from tinygrad_seq.autograd.place import line_of
from tinygrad_seq.interop.errors import ExportError
from tinygrad_seq.interop.onnx.primitives import ARITHMETIC, BEFORE_THE_START, RULES
from tinygrad_seq.interop.onnx.steps import whole_step
from tinygrad_seq.ir.custom_gradient import CustomGradient
from tinygrad_seq.ir.graph import Constant, Graph, Literal, Result, Value, ValueType
from tinygrad_seq.ir.scan import Scan

INT64 = np.dtype(np.int64)


def declaration(name: str, dtype: np.dtype, shape: Sequence[Any] | None = None) -> Any:
    """The type of a graph's input or output."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


class Draft:
    """Nodes and constants, named in the order of their making.

    Attributes:
        counts: the names of the constants that are sizes, axes or positions.
        origins: for each name, the value of ours that it was made for.
    """

    def __init__(self, prefix: str = "v") -> None:
        self.prefix = prefix
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self.counts: set[str] = set()
        self.origins: dict[str, Value | None] = {}
        self.arrays: dict[int, tuple[str, Any]] = {}  # by id, and kept so that no id is reused
        self.present: Value | None = None

    def fresh(self) -> str:
        name = f"{self.prefix}{len(self.origins)}"
        self.origins[name] = self.present
        return name

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Append a node, and return the name of its result."""
        output = output or self.fresh()
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, array: Any) -> str:
        name = self.fresh()
        self.constants[name] = np.asarray(array)
        return name

    def integers(self, values: Any) -> str:
        """A constant that holds sizes, axes or positions."""
        name = self.constant(np.array(values, INT64))
        self.counts.add(name)
        return name

    def number(self, value: float, like: Value) -> str:
        """A constant to compute `like` with."""
        return self.constant(np.array(value, _working(like.dtype)))

    def cast(self, name: str, dtype: np.dtype) -> str:
        return self.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(dtype))

    def origin(self, name: str) -> str:
        """The operation and the user's line behind a name, for messages."""
        value = self.origins.get(name)
        if value is None or value.source is None:
            return "the module's result"
        return f"{value.operation.name}, at {line_of(value.source)}"

    # From our graph

    def translate(self, graph: Graph, inputs: Sequence[str]) -> list[str]:
        """Append the nodes of `graph`, and return the names of its outputs."""
        names, around = dict(zip(graph.inputs, inputs, strict=True)), self.present

        def name(value: Value) -> str:
            # A constant is made at its first use, whose line a message can then give.
            return names.get(value) or self._shared(value.operation.array)

        for node in graph.nodes:
            self.present, operation = node, node.operation
            if isinstance(operation, Scan):
                read = [each for each in graph.nodes if node in each.inputs]
                positions = {each.operation.index for each in read}
                results = self._scan(operation, list(map(name, node.inputs)), positions)
                names |= {each: results[each.operation.index] for each in read}
            elif not isinstance(operation, (Constant, Result)):
                names[node] = self._primitive(node, list(map(name, node.inputs)))
        self.present = around
        return list(map(name, graph.outputs))

    def _shared(self, array: Any) -> str:
        """A constant that is stored once, however many tensors hold it."""
        if id(array) not in self.arrays:
            self.arrays[id(array)] = self.constant(array), array
        return self.arrays[id(array)][0]

    def _primitive(self, node: Value, operands: list[str]) -> str:
        operation, name = node.operation, node.operation.name
        if isinstance(operation, CustomGradient):
            return operands[0]
        if isinstance(operation, Literal):
            return self._filled(operation.number, node.type)
        if name not in RULES:
            line = "" if node.source is None else f", at {line_of(node.source)}"
            raise ExportError(
                f"to_onnx does not cover the primitive {name}{line}\n"
                f"Write it with those that it covers: {', '.join(sorted(RULES))}."
            )
        widened = False
        for n, each in enumerate(node.inputs if name in ARITHMETIC else ()):
            if each.dtype != _working(each.dtype) and (name, n) != ("where", 0):
                operands[n], widened = self.cast(operands[n], INT64), True
        result = RULES[name](self, node, *operands)
        return self.cast(result, node.dtype) if widened else result

    def _filled(self, number: float, type: ValueType) -> str:
        name = self.constant(np.array(number, type[1]))
        return self.add("Expand", name, self.integers(type[0])) if type[0] else name

    def _scan(self, scan: Scan, operands: list[str], read: set[int]) -> dict[int, str]:
        """The names of a scan's results, by position. Of its ys, only those `read` are made."""

        def in_running_order(name: str) -> str:
            backward = [self.integers([n]) for n in (-1, BEFORE_THE_START, 0, -1)]
            return self.add("Slice", name, *backward) if scan.reverse else name

        (xs, state, consts, mask), (step, sources) = scan.split(operands), whole_step(scan)
        ys = [n for n in range(len(step.ys)) if n in read]
        state += [self._filled(0, each.type) for each in step.sums]  # ONNX carries those too
        sequences = list(map(in_running_order, xs + mask))
        inputs = [declaration(self.fresh(), v.dtype) for v in (*step.state, *step.sums, *step.xs)]
        old, totals = inputs[: len(step.state)], inputs[len(step.state) : len(state)]
        given = [each.name for each in inputs[len(state) :] + old] + [consts[n] for n in sources]
        if not sequences:  # ONNX takes the length from a sequence
            sequences = [self.add("Range", *map(self.integers, (0, scan.length, 1)))]
            inputs.append(declaration(self.fresh(), INT64))

        around, self.nodes = self.nodes, []
        wanted = [*step.new_state, *step.sums, *[step.ys[n] for n in ys]]
        made = self.translate(Graph(step.graph().inputs, wanted), given)
        for n, total in enumerate(totals, len(old)):
            made[n] = self.add("Add", total.name, made[n])
        # Each of a body's outputs must be its own, even one that repeats another or an input.
        outputs = [declaration(self.add("Identity", n), v.dtype) for n, v in zip(made, wanted)]
        body, self.nodes = helper.make_graph(self.nodes, "step", inputs, outputs), around

        results = [self.fresh() for _ in outputs]
        options: dict[str, Any] = {"body": body, "num_scan_inputs": len(sequences)}
        self.nodes.append(helper.make_node("Scan", state + sequences, results, **options))
        stacked = dict(zip(ys, map(in_running_order, results[len(state) :])))
        return stacked | dict(enumerate(results[: len(state)], len(step.ys)))


def _working(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind == "f" else INT64
