"""The ways to ask for gradients: `backward` and `grad`."""

from __future__ import annotations

from typing import Any, Never

import numpy as np

from tinygrad_seq import autograd, ops
from tinygrad_seq.autograd import handles  # noqa: F401  # a Tensor finds them through the package
from tinygrad_seq.autograd.backward import from_other_results, propagate
from tinygrad_seq.autograd.mode import is_traced, override, report_effect, varies
from tinygrad_seq.autograd.nodes import Variable, functions_behind
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.guesses import refuse_keywords
from tinygrad_seq.native.lock import updating
from tinygrad_seq.tree import describe, flatten, leaves_like, unflatten


def backward(y: Tensor, grad: Any, retain_graph: bool, create_graph: bool) -> None:
    """Add the gradient of `y` to the `.grad` of every leaf behind it."""
    report_effect("calls backward", "call it outside, or use ts.value_and_grad")
    if (root := y.node) is None or not root.requires_grad:
        raise RuntimeError(
            "backward expected a tensor with a recorded graph, but this one depends on nothing "
            "that needs a gradient. Make an input with requires_grad=True, and compute outside "
            "no_grad."
        )
    found = propagate(
        [(root, _seed(y, grad, create_graph))],
        release=not (retain_graph or create_graph),
        create_graph=create_graph,
    )
    with updating:
        for variable, gradient in found.items():
            owner = None if variable.owner is None else variable.owner()
            if owner is None or not owner.is_tracked():
                continue
            before, dtype = owner._grad, owner.array.dtype
            if before is None and type(gradient) is np.ndarray and gradient.dtype is dtype:
                owner._grad = wrap(gradient)  # as below, but this is the usual case
                continue
            if before is not None and create_graph:
                with override(recording=True):
                    gradient = before + gradient
            elif before is not None and dtype.itemsize == 2:
                owner._grad = _sum_of_halves(before, gradient)
                continue
            elif before is not None:
                gradient = before.array + gradient
            # A fresh handle each, so that changing one tensor's `.grad` leaves the others alone.
            owner._grad = _handle(gradient, dtype)


def _sum_of_halves(before: Tensor, term: Any) -> Tensor:
    """`before + term` in float16. It keeps a float32 total, or small terms would add nothing."""
    rounded, total = getattr(before, "_origin", (None, None))
    total = (total if rounded is before.array else before.array.astype(np.float32)) + term
    after = wrap(total.astype(np.float16))
    after._origin = after.array, total
    return after


def grad(y: Any, wrt: Any, grad: Any = None, create_graph: bool = False, **guesses: Never) -> Any:
    """Return the gradient of `y` with respect to `wrt`. It keeps the graph and sets no `.grad`.

    Args:
        y: a tensor, or nested tensors, whose contributions are summed.
        wrt: a tensor or nested tensors, leaves or not. The result is nested alike, with zeros
            for those that `y` does not depend on.
        grad: the gradient that arrives at `y`, nested alike. Not needed for a scalar.
        create_graph: record the computation, so that the result can be differentiated again.
    """
    if guesses:
        refuse_keywords(autograd.gradients.grad, guesses)  # the argument hides this function
    ys, y_structure = flatten(y)
    arriving = [None] * len(ys) if grad is None else leaves_like(y_structure, grad)
    if isinstance(y, Tensor):
        arriving = [grad]
    if arriving is None or not all(isinstance(each, Tensor) for each in ys):
        raise TypeError(
            f"grad expected tensors for y, and grad nested alike, but got y={describe(y)} and "
            f"grad={describe(grad)}"
        )
    tensors, structure = flatten(wrt)
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or not tensor.is_tracked():
            raise ValueError(
                "grad expected tensors that need a gradient for wrt, but got "
                f"{describe(tensor)}, which does not. Make it with requires_grad=True."
            )
    if is_traced() and not all(map(varies, tensors)):  # it would go back through earlier steps too
        action = "takes a gradient with respect to a tensor that it closes over"
        report_effect(action, "use ts.value_and_grad, or pass that tensor in the state")
    return unflatten(structure, gradients_of(ys, tensors, arriving, create_graph))


def gradients_of(
    y: Any, tensors: list[Tensor], arriving: Any = None, create_graph: bool = False
) -> list[Tensor]:
    """`grad`, unchecked, for one tensor `y` or a list of them."""
    ys, arriving = (y, arriving) if isinstance(y, list) else ([y], [arriving])
    on_tensors = create_graph or is_traced()
    seeds = [(each.variable(), _seed(each, seed, on_tensors)) for each, seed in zip(ys, arriving)]
    versions = _versions(tensors, [variable for variable, _ in seeds])
    targets = {variable for each in versions for variable in each}
    # A compiled function may return a hidden state, and also a loss that it has computed from it.
    inner = {v for v in targets if v.creator and v.creator.operation.reads_result(v.index)}
    if inner:
        behind = functions_behind(variable for variable, _ in seeds)
        inner = {each for each in inner if each.creator in behind}
        targets.update(*[behind[each.creator] for each in inner if each.creator])
    found = propagate(seeds, targets, create_graph=create_graph)
    inside = {each: from_other_results(each, found, create_graph) for each in inner}

    results = []
    for tensor, variables in zip(tensors, versions):
        parts = [found[variable] for variable in variables if variable in found]
        parts += [part for each in variables if (part := inside.get(each)) is not None]
        total = parts.pop() if parts else np.zeros(tensor.shape, tensor.dtype)
        if parts:
            with override(recording=create_graph):
                total = sum(parts, total)
        if on_tensors and not create_graph:  # a rule may have passed on a seed that has a graph
            with override(recording=False):
                total = ops.copy(total)
        results.append(_handle(total, tensor.dtype))
        results[-1]._is_gradient = True
    return results


def varied(x: Tensor) -> Tensor:
    """`x` on a node of its own that needs a gradient, in case a function also closes over `x`."""
    own = ops.copy(x if x.dtype.kind == "f" else x.astype(np.float64))
    own.__class__ = Tensor
    own.variable().requires_grad = True
    return own


def depends_on_others(results: list[Tensor], own: list[Tensor], start: int) -> dict[Variable, Any]:
    """What needs a gradient behind a call that began at `start`, apart from its `varied` arguments.

    Each comes with its array, where the graph has kept that.
    """
    roots = [each.variable() for each in results]
    found = {v: t.array for v, t in zip(roots, results) if not v.creator or v.creator.order < start}
    for node in functions_behind(roots, start):
        for variable, kept in zip(node.inputs, node.arrays or ()):
            if variable.creator is None or variable.creator.order < start:
                found[variable] = found.get(variable, kept) if kept is variable else kept
    ours = {each.variable() for each in own}
    return {v: array for v, array in found.items() if v.requires_grad and v not in ours}


def _seed(y: Tensor, grad: Any, on_tensors: bool) -> Any:
    if grad is None:
        if (array := y.array).size != 1:
            raise ValueError(
                f"a gradient starts from a scalar, but this tensor has shape {y.shape}. Reduce it "
                "with .sum() or .mean(), or pass grad= with that shape."
            )
        ones = np.ones(array.shape, array.dtype) if array.shape else array.dtype.type(1)
        return wrap(ones) if on_tensors else ones
    seed = ops.as_tensor(grad, y.dtype)
    if seed.shape != y.shape:
        raise ValueError(
            f"expected grad= with the output's shape {y.shape}, but got {seed.shape}; reshape it"
        )
    return seed if on_tensors else seed.array


def _versions(tensors: list[Tensor], roots: list[Variable]) -> list[list[Variable]]:
    """The variable nodes of each tensor. A leaf gets a new one whenever it is assigned to."""
    versions = {id(tensor): {tensor.variable(): None} for tensor in tensors}
    for node in functions_behind(roots):
        for variable in node.inputs:
            if variable.owner is not None and id(variable.owner()) in versions:
                versions[id(variable.owner())][variable] = None
    return [list(versions[id(tensor)]) for tensor in tensors]


def _handle(gradient: Any, dtype: np.dtype) -> Tensor:
    if gradient.dtype != dtype:
        gradient = gradient.astype(dtype)
    return wrap(gradient.array, gradient.node) if isinstance(gradient, Tensor) else wrap(gradient)
