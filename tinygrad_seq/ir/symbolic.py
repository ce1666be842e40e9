"""Running the engine on symbols, to make one graph from another.

A transformation is written as ordinary code on tensors. Here those tensors hold values of a graph
in place of arrays, so each operation adds a node and computes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from tinygrad_seq.autograd.mode import Observer, override
from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.ir.graph import Builder, Constant, Graph, Value, ValueType, evaluate
from tinygrad_seq.ir.scan import Axes, Body, Scan


class Symbolic(Builder, Observer):
    """A builder that takes over the engine's operations on its values."""

    is_tracing, sees_inside = True, False

    @contextmanager
    def running(self, *others: Observer) -> Iterator[None]:
        """Within the block, the engine works for this builder alone."""
        with override(observers=(*others, self), recording=True, source=None, scope=None):
            yield

    def varies(self, tensor: Tensor) -> bool:
        return type(tensor.array) is Value

    def intercept(self, operation: Any, inputs: Sequence[Tensor]) -> Any:
        if not (operation.is_compound or any(map(self.varies, inputs))):
            return None
        value = self.add(operation, *map(self.value, inputs))
        if operation.is_compound:
            return [self.add(result, value) for result in operation.results()]
        return value

    def value(self, tensor: Any) -> Value:
        """The value in a tensor; or one for its numbers, such as the 1 in 1 − out²."""
        array = tensor.array if isinstance(tensor, Tensor) else tensor
        if type(array) is Value:
            return array
        numbers = np.ravel(
            array[(0,) * array.ndim] if array.size and not any(array.strides) else array
        )
        # `np.unique` would sort them, and import numpy.ma.
        if not ((numbers == numbers[:1]).all() or np.isnan(numbers).all()):
            return self.add(Constant(array))
        return self.literal(numbers[0] if len(numbers) else 0, (array.shape, array.dtype))


class FinalSymbolic(Symbolic):
    """For a graph that will run as it is."""

    is_final = True


def symbol(value: Any, needs_gradient: bool = False) -> Tensor:
    """A leaf of the engine's graph that holds `value`."""
    return wrap(value, Variable(value, None, needs_gradient))


def graph_of(
    function: Callable[..., Sequence[Any]],
    types: Collection[ValueType],
    symbolic: Symbolic | None = None,
) -> Graph:
    """What `function` does with tensors of these shapes and dtypes."""
    symbolic = symbolic or Symbolic()
    inputs = [symbolic.input(type) for type in types]
    with symbolic.running():
        return Graph(inputs, list(map(symbolic.value, function(*map(wrap, inputs)))))


def as_tensors(results: Any) -> Any:
    """An operation's result, or a list of them. One that has no inputs gives a bare array."""
    if isinstance(results, list):
        return list(map(as_tensors, results))
    return results if isinstance(results, Tensor) else wrap(results)


def with_row_axes(scan: Scan, inputs: Sequence[bool], results: Sequence[bool]) -> Scan:
    """`scan`, in which the chosen inputs and results have gained a batch axis, in front."""
    step, graph = scan.body.step, scan.body.step.graph()

    def function(*values: Tensor) -> list[Any]:
        outputs = evaluate(graph, [v[0] if gains else v for v, gains in zip(values, inputs)])
        return [v[None] if gains else v for v, gains in zip_longest(outputs, results)]

    def body() -> Body:
        types = [((1,) * gains + v.shape, v.dtype) for v, gains in zip(graph.inputs, inputs)]
        return Body.of(step.with_graph(graph_of(function, types)))

    ys, _, sums = scan.split_results(results)
    pairs = zip(scan.axes, (*scan.split(inputs)[:3], ys, sums))
    axes = Axes(*[tuple(0 if gains else axis for axis, gains in zip(*pair)) for pair in pairs])
    return replace(
        scan, body=scan.body.derived(("rows", *inputs, *results), body), axes=axes, source=None
    )
