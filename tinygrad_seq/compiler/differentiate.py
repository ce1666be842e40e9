"""The backward step, derived by running the engine's own backward pass on symbols."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.autograd.accumulation import plain
from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.mode import Observer, override
from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.autograd.operation import Operation, Shape
from tinygrad_seq.autograd.tensor import Tensor, WeakTensor, wrap
from tinygrad_seq.compiler.graph import Builder, Graph, Step, Value, evaluate
from tinygrad_seq.compiler.products import is_view_of
from tinygrad_seq.compiler.symbolic_zeros import SELECT, Masked
from tinygrad_seq.ops.shape import BroadcastTo


class Tape(Builder, Observer):
    """A builder that takes over the engine's operations on its values."""

    def __init__(self) -> None:
        super().__init__()
        self.shared: Collection[Value] = ()

    def symbol(self, shape: Shape, like: Tensor) -> Tensor:
        """A tensor that holds a new input, and promotes as `like` does."""
        tensor = wrap(self.input((shape, like.dtype)))
        tensor.__class__ = WeakTensor if type(like) is WeakTensor else Tensor
        return tensor

    def varies(self, tensor: Tensor) -> bool:
        return type(tensor.array) is Value

    def intercept(self, operation: Operation, inputs: Sequence[Tensor]) -> Value | None:
        if not any(type(tensor.array) is Value for tensor in inputs):
            return None
        values = list(map(self.value, inputs))
        # A shared matrix is never absent by itself, and must stay one for the tiles.
        if operation is SELECT and values[0].size == 1 and is_view_of(values[1], self.shared):
            return values[1]
        return self.add(operation, *values)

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
    """Gradients by position: those that arrive at a step's outputs, and those of its inputs.

    A part of the state may have no gradient at some steps, or in some rows. If that matters, the
    loop also carries a mask for it: `present` has the arriving mask and the leaving one.
    """

    ys: dict[int, Value]
    new_state: dict[int, Value]
    xs: dict[int, Value]
    state: dict[int, Value]
    consts: dict[int, Value]
    present: dict[int, tuple[Value, Value]]
    inner: Collection[Value]  # the gradients on the way

    def arriving(self) -> list[Value]:
        return [*self.ys.values(), *self.new_state.values(), *[a for a, _ in self.present.values()]]

    def leaving(self) -> list[Value]:
        masks = [mask for _, mask in self.present.values()]
        return [*self.xs.values(), *self.state.values(), *self.consts.values(), *masks]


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
    masks: dict[int, Value] = {}
    inner = _Gradients(tape)
    with override(recording=True, observers=(tape, inner), source=None, scope=None):
        outputs = [each.variable() for each in evaluate(graph, list(tensors.values()))]
        variables = {value: tensors[value].variable() for value in graph.inputs if value in needing}
        while True:
            seeds: list[Any] = [(outputs[n], wrap(seed)) for n, seed in d_ys.items()]
            for n, seed in d_new.items():
                grad = Masked(wrap(seed), wrap(masks[n])) if n in masks else wrap(seed)
                seeds.append((outputs[len(step.ys) + n], grad))
            found = propagate(seeds, set(variables.values()), partial=True)
            xs, state, consts = (
                {n: found[variables[v]] for n, v in enumerate(part) if variables.get(v) in found}
                for part in (step.xs, step.state, step.consts)
            )
            # A gradient that leaves through the state arrives at the step before.
            before = dict(masks)
            for n in {*d_new, *state}:
                shapes = [masks[n].shape if n in masks else (1,) * step.state[n].ndim]
                leaving = state.get(n)
                if type(leaving) is Masked:
                    shapes.append(leaving.present.shape)
                shape = np.broadcast_shapes(*shapes)
                is_everywhere = n in d_new and n not in masks and isinstance(leaving, Tensor)
                if not is_everywhere and (n not in masks or masks[n].shape != shape):
                    masks[n] = tape.input((shape, np.dtype(bool)))
                if n not in d_new:
                    d_new[n] = tape.input(step.state[n].type)
            if masks == before:
                break
        present = {n: (mask, _leaving_mask(state.get(n), mask, tape)) for n, mask in masks.items()}
    xs, state, consts = (
        {n: tape.value(plain(grad)) for n, grad in part.items()} for part in (xs, state, consts)
    )
    state = {n: state.get(n) or tape.literal(0, seed.type) for n, seed in d_new.items()}
    backward = BackwardStep(d_ys, d_new, xs, state, consts, present, inner.found)
    return _with_needed_masks(step, backward, tape) if present else backward


def _leaving_mask(grad: Any, like: Value, tape: Tape) -> Value:
    if type(grad) is not Masked:
        return tape.literal(grad is not None, like.type)
    return tape.add(BroadcastTo(like.shape), tape.value(grad.present))


def _with_needed_masks(step: Step, backward: BackwardStep, tape: Tape) -> BackwardStep:
    """A gradient that is added to the output's at once, as in an LSTM, needs no mask."""
    needed: dict[int, tuple[Value, Value]] = {}
    while True:
        read = set(Graph(step.graph().inputs, backward._replace(present=needed).leaving()).nodes)
        more = {n: pair for n, pair in backward.present.items() if pair[0] in read}
        if more == needed:
            return backward._replace(present=needed)
        needed = more
