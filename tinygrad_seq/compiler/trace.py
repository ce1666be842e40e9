"""Recording one step by running it on placeholders.

An operation with no placeholder among its inputs runs as usual, on the ordinary graph, and its
result becomes a const. So `U * mask`, and its gradient, are computed once and not at every step.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.mode import Mode, override, thread
from tinygrad_seq.autograd.operation import Keeps, Operation, Shape
from tinygrad_seq.autograd.place import Scope, caller, line_of
from tinygrad_seq.autograd.tensor import Tensor, WeakTensor, wrap
from tinygrad_seq.compiler.graph import TIED, Graph, Step, Value, ValueType, evaluate, result_type
from tinygrad_seq.compiler.structure import empty_prefix
from tinygrad_seq.errors import CompileError
from tinygrad_seq.ops.gathering import CheckIndex
from tinygrad_seq.ops.gradient_flow import CLIP_GRADIENT, HOLD, IDENTITY

MAX_OPERATIONS = 5_000
_index = attrgetter("index")
_KEY_TYPE: ValueType = ((), np.dtype(np.uint64))


class Refusal(CompileError):
    """The step did something that needs values, or that a trace cannot record."""


class CustomGradient(Operation):
    """What a user's `Function` leaves in a trace: its traced result, under its traced rule.

    The inputs are that result, the function's arguments, and whatever the rule closed over. The
    rule's inputs are the gradient, followed by those.
    """

    keeps = Keeps.INPUTS | Keeps.OUTPUT

    def __init__(self, kind: Any, arity: int, rule: Graph, positions: tuple[int, ...]) -> None:
        self.kind, self.arity = kind, arity  # the Function's class and its number of arguments
        self.name, self.rule = kind.__name__, rule
        self.positions = positions  # for each output of the rule, the input whose gradient it is
        self.key = (rule.key(), positions)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomGradient) and self.key == other.key

    def forward(self, result: Any, *rest: Any) -> Any:
        return result

    def backward(self, grad: Any, out: Any, result: Any, *rest: Any) -> Any:
        found = dict(zip(self.positions, evaluate(self.rule, [grad, out, *rest])))
        if isinstance(grad, Tensor) and type(grad.array) is Value:  # the compiler is asking
            following = self.rule.dependents(self.rule.inputs[:1])
            for position, output in zip(self.positions, self.rule.outputs):
                if output not in following:
                    found[position] = TIED(found[position], grad)
        return tuple(found.get(position) for position in range(1 + len(rest)))

    def infer(self, *inputs: Any) -> tuple[Shape, np.dtype]:
        return inputs[0].type


class Trace:
    """Takes over from `apply` for operations on its placeholders."""

    recorded = False  # its operations stay out of the ordinary graph

    def __init__(self, parent: Trace | None = None) -> None:
        self.parent = parent
        self.recording = thread.mode.recording
        self.finished = False
        self.refusal: Refusal | None = None
        self.prefix = empty_prefix()
        self.consts: list[Value] = []
        self.const_tensors: list[Tensor] = []
        self.const_by_id: dict[int, Value] = {}
        self.keys: list[Value] = []
        self.checks: list[Value] = []

    def input(self, role: str, type: ValueType, needs_gradient: bool = False) -> Value:
        entry, before = (role, type, needs_gradient and self.recording), self.prefix
        self.prefix = before.following.get(entry) or before.extend(entry, type)
        return Value(self, before.length, type, None, ())

    def placeholder(self, role: str, tensor: Tensor, shape: Shape) -> Tensor:
        if type(tensor.array) is Value:
            tensor.array.__array__()  # left over from another trace
        result = wrap(self.input(role, (shape, tensor.array.dtype), tensor.is_tracked()))
        if type(tensor) is WeakTensor:
            result.__class__ = WeakTensor
        return result

    def random_key(self) -> Tensor:
        """The key of a random draw. It differs at each step, so it is one more input."""
        if self.parent is not None:
            self.refuse("draws random numbers in a Function's backward", "draw them in the step")
        self.keys.append(self.input("key", _KEY_TYPE))
        return wrap(self.keys[-1])

    def value(self, tensor: Tensor) -> Value:
        """The value that stands for `tensor`: its placeholder, or else a const."""
        array = tensor.array
        if type(array) is Value:
            if tensor.is_tracked():
                self.refuse(
                    "has a Function that reads more than its arguments", "pass all it needs to it"
                )
            if array.trace is self:
                return array
            if array.trace is not self.parent:
                array.__array__()  # left over from another trace
        found = self.const_by_id.get(id(tensor))
        if found is None:
            found = self.input("const", (array.shape, array.dtype), tensor.is_tracked())
            self.const_by_id[id(tensor)] = found
            self.consts.append(found)
            self.const_tensors.append(tensor)
        return found

    def output(self, tensor: Tensor) -> Value:
        value = self.value(tensor)
        return self.add(IDENTITY, [value], thread.mode) if value in self.consts else value

    def intercept(self, operation: Operation, inputs: Sequence[Tensor], mode: Mode) -> Value | None:
        """The placeholder for an operation's result, or None if it is to run now."""
        for tensor in inputs:
            if type(tensor.array) is Value and tensor.array.trace is self:
                break
        else:
            if self.parent is not None:
                return self.parent.intercept(operation, inputs, mode)
            # Run once, an operation sees the sum of all steps' gradients. That suits a linear rule.
            may_not_suit = operation is CLIP_GRADIENT or type(operation) is UserOperation
            if not (may_not_suit and mode.recording and any(t.is_tracked() for t in inputs)):
                return None
        if type(operation) is UserOperation:
            return self._function(operation, inputs, mode)
        values = []
        for tensor in inputs:
            array = tensor.array
            is_ours = type(array) is Value and array.trace is self and tensor.node is None
            values.append(array if is_ours else self.value(tensor))
        value = self.add(operation, values, mode)
        return self.add(HOLD, [value], mode) if self.recording and not mode.recording else value

    def add(self, operation: Operation, inputs: list[Value], mode: Mode) -> Value:
        before, entry = self.prefix, (operation, *map(_index, inputs))
        after = before.following.get(entry)
        if after is None:
            if before.length > MAX_OPERATIONS:
                self.refuse(
                    f"has more than {MAX_OPERATIONS} values", "do its inner loops with arrays"
                )
            after = before.extend(entry, result_type(operation, inputs))
        self.prefix = after
        value = Value(self, before.length, after.type, operation, inputs)  # type: ignore[arg-type]
        # Above this frame are at least `intercept`, `apply` and the function that called that.
        value.source, value.scope = mode.source or caller(5), mode.scope
        if type(operation) is CheckIndex:
            self.checks.append(value)
        return value

    def _function(
        self, operation: UserOperation, inputs: Sequence[Tensor], mode: Mode
    ) -> Value | None:
        arrays = [tensor.array for tensor in inputs]
        is_const = Value not in map(type, arrays)
        recording, self.recording = self.recording, False  # one HOLD below covers all of forward
        try:
            result = wrap(operation.forward(*arrays)) if is_const else operation.evaluate(*inputs)
        finally:
            self.recording = recording
        held = self.add(HOLD, [self.value(result)], mode)
        if not mode.recording or held.dtype.kind != "f":
            return held

        inner = Trace(parent=self)
        arguments = [self.value(tensor) for tensor in inputs]
        given = [inner.input("rule", each.type) for each in (held, held, *arguments)]
        with override(trace=inner):
            gradients = operation.backward(*map(wrap, given))
        found = {n + 1: inner.output(each) for n, each in enumerate(gradients) if each is not None}
        rule = Graph(given + inner.consts, list(found.values()))
        closed_over = [self.value(tensor) for tensor in inner.const_tensors]
        inner.finish()
        if is_const and type(result.array) is not Value and rule.is_linear_in(given[0]):
            return None
        custom = CustomGradient(type(operation.function), len(inputs), rule, tuple(found))
        return self.add(custom, [held, *arguments, *closed_over], mode)

    def refuse(self, action: str, remedy: str) -> NoReturn:
        """Give up on compiling. This is remembered, in case the step catches the exception."""
        if self.parent is not None:
            self.parent.refuse(action, remedy)
        self.refusal = Refusal(
            f"the step {action}, at {line_of(caller())}\nTo compile it, {remedy}."
        )
        raise self.refusal

    def finish(self) -> None:
        # Values point to their trace, so the trace lets go of them, and of the user's tensors.
        self.finished = True
        del self.prefix, self.consts, self.const_tensors, self.const_by_id, self.keys, self.checks


class Traced(NamedTuple):
    step: Step  # its last `draws` xs are the keys of its random draws
    draws: int
    consts: list[Tensor]
    structure: Hashable  # equal for steps that differ only in their numbers
    scope: Scope | None  # the one around the step


def trace_step(step: Callable[..., Any], xs: list[Tensor], state: list[Tensor]) -> Traced:
    """Record `step`, which takes and returns flat lists. `xs` still have their time axis."""
    mode = thread.mode
    trace = Trace()
    x_in = [trace.placeholder("x", each, each.array.shape[1:]) for each in xs]
    state_in = [trace.placeholder("state", each, each.array.shape) for each in state]
    x_values, state_values = [each.array for each in x_in], [each.array for each in state_in]
    try:
        mode.trace = trace
        ys, new_state = step(x_in, state_in)
        ys, new_state = list(map(trace.output, ys)), list(map(trace.output, new_state))
        if trace.refusal is not None:
            raise trace.refusal
        structure = (trace.prefix, len(ys), *map(_index, ys + new_state))
        traced = Step(
            x_values + trace.keys, state_values, trace.consts, ys, new_state, trace.checks
        )
        return Traced(traced, len(trace.keys), trace.const_tensors, structure, mode.scope)
    finally:
        mode.trace = None
        trace.finish()
