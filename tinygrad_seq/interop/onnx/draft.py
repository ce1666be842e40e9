"""The ONNX nodes of one trace. Constants are kept apart, so that drafts can be compared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from tinygrad_seq.autograd.place import line_of
from tinygrad_seq.interop.errors import ExportError
from tinygrad_seq.interop.onnx.loops import Result, Rolled
from tinygrad_seq.interop.onnx.primitives import ARITHMETIC, BEFORE_THE_START, RULES
from tinygrad_seq.interop.onnx.recording import Constant
from tinygrad_seq.ir.graph import Graph, Value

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
        self.names: dict[Value, str] = {}
        self.results: dict[Value, list[str]] = {}  # of each scan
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
        self.names |= dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            if not isinstance(node.operation, (Constant, Result)):
                self.present = node
                operands = [self._name(each) for each in node.inputs]
                if isinstance(node.operation, Rolled):
                    self.results[node] = self._scan(node.operation, operands)
                else:
                    self.names[node] = self._primitive(node, operands)
        self.present = None
        return [self._name(each) for each in graph.outputs]

    def _name(self, value: Value) -> str:
        if isinstance(value.operation, Result):
            return self.results[value.inputs[0]][value.operation.position]
        if value not in self.names:
            self.names[value] = self.constant(value.operation.array)
        return self.names[value]

    def _primitive(self, node: Value, operands: list[str]) -> str:
        name = node.operation.name
        if name not in RULES:
            assert node.source is not None
            raise ExportError(
                f"to_onnx does not cover the primitive {name}, at {line_of(node.source)}\n"
                f"Write it with those that it covers: {', '.join(sorted(RULES))}."
            )
        widened = False
        for n, each in enumerate(node.inputs if name in ARITHMETIC else ()):
            if each.dtype != _working(each.dtype) and (name, n) != ("where", 0):
                operands[n], widened = self.cast(operands[n], INT64), True
        result = RULES[name](self, node, *operands)
        return self.cast(result, node.dtype) if widened else result

    def _scan(self, scan: Rolled, operands: list[str]) -> list[str]:
        def in_running_order(name: str) -> str:
            backward = [self.integers([n]) for n in (-1, BEFORE_THE_START, 0, -1)]
            return self.add("Slice", name, *backward)

        count = scan.states + scan.sequences
        state, sequences = operands[: scan.states], operands[scan.states : count]
        if scan.reverse:
            sequences = [in_running_order(each) for each in sequences]
        names = [self.fresh() for _ in range(count)]
        inputs = [declaration(name, each.dtype) for name, each in zip(names, scan.body.inputs)]
        if not sequences:  # ONNX takes the length from a sequence
            sequences = [self.add("Range", *map(self.integers, (0, scan.length, 1)))]
            inputs.append(declaration(self.fresh(), INT64))

        around, self.nodes, node = self.nodes, [], self.present
        # Each of a body's outputs must be its own, even one that repeats another or an input.
        made = [
            self.add("Identity", n) for n in self.translate(scan.body, names + operands[count:])
        ]
        outputs = [declaration(name, each.dtype) for name, each in zip(made, scan.body.outputs)]
        body = helper.make_graph(self.nodes, "step", inputs, outputs)
        self.nodes, self.present = around, node

        results = [self.fresh() for _ in outputs]
        options: dict[str, Any] = {"body": body, "num_scan_inputs": len(sequences)}
        self.nodes.append(helper.make_node("Scan", state + sequences, results, **options))
        if scan.reverse:
            results[scan.states :] = map(in_running_order, results[scan.states :])
        return results


def _working(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind == "f" else INT64
