"""Operations, and how applying one records it in the graph."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Flag, auto
from typing import Any

import numpy as np
from numpy import ndarray

from tinygrad_seq import autograd, ops
from tinygrad_seq.autograd.mode import is_watched, thread
from tinygrad_seq.autograd.nodes import SMALL, FunctionNode, Variable
from tinygrad_seq.autograd.place import caller
from tinygrad_seq.autograd.tensor import Tensor, WeakTensor, wrap
from tinygrad_seq.native.thresholds import LARGE

Shape = tuple[int, ...]


class Keeps(Flag):
    """Which arrays a derivative rule reads. The graph lets go of the others."""

    NOTHING = 0
    INPUTS = auto()
    OUTPUT = auto()
    OTHER_INPUT = auto()  # of two inputs, each one's gradient reads only the other


class Operation:
    """A forward computation in NumPy, and its one derivative rule.

    `forward(*arrays)` returns an array. `backward(grad, out, *inputs)` returns the gradient of
    each input, given `grad`, the gradient of the output. The same rule serves three purposes,
    because it uses only operators and NumPy spellings. On bare arrays it is the ordinary backward
    pass. On Tensors it is itself recorded, which gives higher derivatives. On symbols it is
    traced, which gives the compiler a backward graph.

    A rule may wrap a gradient in a lambda, which the engine calls only if that input needs it.
    It need not undo broadcasting or casts: the engine does.

    Operations are immutable, and equal when they compute the same thing.
    """

    __slots__ = ()

    name: str
    keeps = Keeps.NOTHING
    elementwise = False
    gives_partial = False  # whether the rule may give a `PartialGradient`, which no kernel can
    differentiable = True
    is_compound = False
    is_shorthand = False

    forward: Any
    backward: Any

    def __call__(self, *values: Any) -> Any:
        """Run on Tensors or on bare arrays, whichever came. For use inside rules."""
        for value in values:
            if type(value) is not ndarray and isinstance(value, Tensor):
                return apply(self, [v if isinstance(v, Tensor) else wrap(v) for v in values])
        return self.forward(*values)

    def infer(self, *inputs: Any) -> tuple[Shape, np.dtype]:
        """The shape and dtype of the result, from those of the inputs."""
        stand_ins = [np.broadcast_to(np.zeros((), each.dtype), each.shape) for each in inputs]
        with np.errstate(all="ignore"):
            out = self.forward(*stand_ins)
        return out.shape, out.dtype

    def reads_result(self, index: int) -> bool:
        """Of an operation with several results: whether it computes others from this one."""
        return False

    def __repr__(self) -> str:
        return self.name


class Shorthand(Operation):
    """An operation that is defined by others: like a rule, its `forward` also runs on Tensors.

    On small arrays it is one node, since recording would take longer than computing. On large ones,
    and for any observer, it is spelled out, so a compiler, an export or a picture never meets it.
    Its settings are Python's numbers. For one that is a Tensor, call `forward` directly.
    """

    __slots__ = ()
    is_shorthand = True


class Compound(Operation):
    """An operation with several results that stands for a whole graph, such as a compiled scan.

    `forward(wanted, *arrays)` is told which inputs need gradients. It returns a list of arrays, and
    its residuals: whatever else the rule needs. `backward(grads, residuals, *arrays)` takes the
    gradients of some results, by position, as bare arrays. `pull_back` is the rule on Tensors.
    """

    keeps = Keeps.INPUTS
    is_compound = True

    def __call__(self, *values: Any) -> Any:
        tensors = [each if isinstance(each, Tensor) else wrap(each) for each in values]
        return self.expand(*tensors) if is_watched() else apply_compound(self, tensors)

    def expand(self, *inputs: Tensor) -> list[Tensor]:
        """Compute the same results from primitives, for whatever needs to see inside."""
        raise NotImplementedError

    def differentiable_results(self, wanted: Sequence[bool]) -> list[bool]:
        """Which results depend on the `wanted` inputs."""
        raise NotImplementedError

    def pull_back(
        self, grads: dict[int, Tensor], residuals: Any, inputs: list[Tensor], wanted: list[bool]
    ) -> Any:
        """The gradient of each input, computed by operations that can be recorded."""
        return autograd.backward.through(self.expand, grads, inputs)


def apply(operation: Operation, inputs: Sequence[Tensor]) -> Tensor:
    """Compute an operation's result and, if a gradient may be wanted, record it in the graph."""
    mode = thread.mode
    observers, arrays = mode.observers, []
    variables: list[Any] = []
    needs_gradient = has_constants = False
    elements = 0
    for tensor in inputs:
        arrays.append(array := tensor.array)
        variables.append(variable := tensor.node)
        elements += array.size
        if variable is None:
            has_constants = True
        elif variable.requires_grad:
            needs_gradient = mode.recording

    try:
        if elements < LARGE and not observers:
            match arrays:  # the last way would do for all, but is slower
                case [a, b]:
                    out = operation.forward(a, b)
                case [x]:
                    out = operation.forward(x)
                case _:
                    out = operation.forward(*arrays)
        elif operation.is_shorthand:
            return operation.forward(*inputs)
        else:
            out = _computed(operation, inputs, arrays)
    except (ValueError, TypeError, AttributeError):
        _explain_failure(operation, arrays)
        raise

    if needs_gradient and operation.differentiable and out.dtype.kind == "f":
        if has_constants:  # which get their variable nodes only now
            variables.clear()
            for tensor in inputs:
                variables.append(tensor.node or tensor.variable())
        node = FunctionNode(operation, variables, arrays, out, mode.source or caller(3), mode.scope)
        variable = Variable(out, node, True)
        if variable.value is None or (elements > SMALL and not operation.elementwise):
            _let_go(node, arrays)  # which gains nothing if all the values are small
        result = wrap(out, variable)
    else:
        result = wrap(out)
        if type(inputs[0]) is WeakTensor and set(map(type, inputs)) == {WeakTensor}:
            result.__class__ = WeakTensor
    if observers:
        for observer in observers:
            observer.on_forward(operation, inputs, result)
    return result


def _computed(operation: Operation, inputs: Sequence[Tensor], arrays: list[Any]) -> Any:
    """`operation.forward(*arrays)`, unless an observer steps in or one fused pass is quicker."""
    if thread.mode.observers and (out := _intercepted(operation, inputs)) is not None:
        return out
    if operation.elementwise and arrays[0].size + arrays[-1].size >= LARGE:
        return ops.fused.forward(operation, arrays)
    return operation.forward(*arrays)


def _intercepted(operation: Operation, inputs: Sequence[Tensor]) -> Any:
    results = (observer.intercept(operation, inputs) for observer in thread.mode.observers)
    return next((result for result in results if result is not None), None)


def apply_compound(operation: Compound, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Like `apply`, for an operation with several results."""
    mode = thread.mode
    arrays, wanted = [], []
    variables: list[Any] = []
    for tensor in inputs:
        arrays.append(tensor.array)
        variables.append(variable := tensor.node)
        wanted.append(variable is not None and mode.recording and variable.requires_grad)
    outs, residuals = _intercepted(operation, inputs) if mode.observers else None, None
    if outs is None:
        outs, residuals = operation.forward(wanted, *arrays)
    results = list(map(wrap, outs))
    if True in wanted:
        if None in variables:  # constants, which get their variable nodes only now
            variables = [each or tensor.variable() for each, tensor in zip(variables, inputs)]
        source = mode.source or caller(3)
        node = FunctionNode(operation, variables, arrays, residuals, source, mode.scope)
        for index, is_differentiable in enumerate(operation.differentiable_results(wanted)):
            if is_differentiable:
                results[index].node = Variable(outs[index], node, True, index)
    for observer in mode.observers:
        observer.on_results(operation, inputs, results)
    return results


def _let_go(node: FunctionNode, arrays: list[Any]) -> None:
    """Drop the node's hold on the arrays that its rule does not read."""
    reads_inputs, reads_output, reads_other = _READS[node.operation.keeps._value_]
    if not reads_output:
        node.out = None
    if not reads_inputs:
        index = 0  # `enumerate` is slow to start
        for variable in node.inputs:
            # Leaves and constants are kept so that pictures can recompute the rest.
            may_go = variable.value is None and variable.creator is not None
            if may_go and not (reads_other and node.inputs[1 - index].requires_grad):
                arrays[index] = variable
            index += 1  # noqa: SIM113


# Arithmetic on flags is slow, so it is done once.
_READS = [
    (Keeps.INPUTS in keeps, Keeps.OUTPUT in keeps, Keeps.OTHER_INPUT in keeps)
    for keeps in map(Keeps, range(8))
]


def _explain_failure(operation: Operation, arrays: list[Any]) -> None:
    """Raise a clearer error than NumPy's, if the cause is a common one."""
    if operation.elementwise:
        shapes = [array.shape for array in arrays]
        try:
            np.broadcast_shapes(*shapes)
        except ValueError:
            raise ValueError(
                f"{operation.name} expected shapes that broadcast together, but got "
                f"{' and '.join(map(str, shapes))}. Counting from the last axis, sizes must be "
                "equal or 1: check the sizes, or add an axis with x[..., None]."
            ) from None
