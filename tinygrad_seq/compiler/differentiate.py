"""The backward step, derived by running the engine's own backward pass on placeholders."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.mode import Observer, override
from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.autograd.operation import Operation
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.compiler.graph import Builder, Step, Value, evaluate


class Tape(Builder):
    """A builder that also serves as a trace, and whose operations the engine records as usual."""

    recorded = True
    finished = False

    def intercept(self, operation: Operation, inputs: Sequence[Tensor], mode: Any) -> Value | None:
        if not any(type(tensor.array) is Value for tensor in inputs):
            return None
        return self.add(operation, *map(self.value, inputs))

    def value(self, tensor: Tensor) -> Value:
        if type(tensor.array) is Value:
            return tensor.array
        # A constant in one of our rules, such as the 1 in 1 − out².
        numbers = np.unique(tensor.array)
        assert len(numbers) <= 1
        return self.literal(numbers.sum(), (tensor.shape, tensor.dtype))


def needing_gradients(step: Step, inputs: set[Value]) -> set[Value]:
    """The values that depend differentiably on `inputs`, at this step or through earlier ones."""
    found, nodes = set(inputs), step.graph().nodes
    while True:
        for node in nodes:
            differentiable = node.operation.differentiable and node.dtype.kind == "f"
            if differentiable and not found.isdisjoint(node.inputs):
                found.add(node)
        carried = {old for old, new in zip(step.state, step.new_state) if new in found}
        if carried <= found:
            return found
        found |= carried


class BackwardStep(NamedTuple):
    """Gradients by position: those that arrive at a step's outputs, and those of its inputs."""

    ys: dict[int, Value]
    new_state: dict[int, Value]
    xs: dict[int, Value]
    state: dict[int, Value]
    consts: dict[int, Value]
    inner: Collection[Value] = ()  # the gradients on the way

    def arriving(self) -> list[Value]:
        return [*self.ys.values(), *self.new_state.values()]

    def leaving(self) -> list[Value]:
        return [*self.xs.values(), *self.state.values(), *self.consts.values()]


class _Gradients(Observer):
    def __init__(self, tape: Tape) -> None:
        self.tape, self.found = tape, set[Value]()

    def on_backward(self, node: Any, outputs: Any, arriving: Any, leaving: Sequence[Any]) -> None:
        self.found.update(self.tape.value(each) for each in leaving if isinstance(each, Tensor))


def differentiate(
    step: Step, needing: set[Value], ys: Sequence[int], final: Sequence[int], tape: Tape
) -> BackwardStep:
    """The backward step, for a loss that reads the outputs `ys` and the last state's `final`."""
    graph = step.graph()
    tensors = {v: wrap(v, Variable(v, None, v in needing)) for v in graph.inputs}
    d_ys = {n: tape.input(step.ys[n].type) for n in ys}
    d_new = {n: tape.input(step.state[n].type) for n in final}
    inner = _Gradients(tape)
    with override(trace=tape, recording=True, observers=(inner,), source=None, scope=None):
        outputs = evaluate(graph, list(tensors.values()))
        targets = {tensors[value].variable() for value in graph.inputs if value in needing}
        while True:
            seeds = [*d_ys.items(), *[(len(step.ys) + n, seed) for n, seed in d_new.items()]]
            found = propagate([(outputs[n].variable(), wrap(seed)) for n, seed in seeds], targets)
            xs, state, consts = (
                {
                    n: tape.value(found[tensors[value].variable()])
                    for n, value in enumerate(part)
                    if value in needing and tensors[value].variable() in found
                }
                for part in (step.xs, step.state, step.consts)
            )
            # A gradient that leaves through the state arrives at the step before.
            missing = [n for n in state if n not in d_new]
            if not missing:
                break
            d_new |= {n: tape.input(step.state[n].type) for n in missing}
    state = {n: state.get(n) or tape.literal(0, seed.type) for n, seed in d_new.items()}
    return BackwardStep(d_ys, d_new, xs, state, consts, inner.found)
