"""The ways to ask for gradients: `backward`, `grad` and `jacobian`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd import handles  # noqa: F401  # a Tensor finds them through the package
from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.mode import override, report_effect, thread
from tinygrad_seq.autograd.nodes import Variable, functions_behind
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.native.lock import updating
from tinygrad_seq.tree import LEAF, describe, flatten, leaves_like, tree_map, unflatten


def backward(y: Tensor, grad: Any, retain_graph: bool, create_graph: bool) -> None:
    """Add the gradient of `y` to the `.grad` of every leaf behind it."""
    report_effect("calls backward", "write the derivative with ts operations")
    if not y.requires_grad:
        raise RuntimeError(
            "backward expected a tensor with a recorded graph, but this one depends on nothing "
            "that needs a gradient. Make an input with requires_grad=True, and compute outside "
            "no_grad."
        )
    found = propagate(
        [(y.variable(), _seed(y, grad, create_graph))],
        release=not (retain_graph or create_graph),
        create_graph=create_graph,
    )
    with updating:
        for variable, gradient in found.items():
            owner = None if variable.owner is None else variable.owner()
            if owner is None or not owner.is_tracked():
                continue
            before, dtype = owner._grad, owner.array.dtype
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


def grad(y: Any, wrt: Any, grad: Any = None, create_graph: bool = False) -> Any:
    """Return the gradient of `y` with respect to `wrt`. It keeps the graph and sets no `.grad`.

    Args:
        y: a tensor, or nested tensors, whose contributions are summed.
        wrt: a tensor or nested tensors, leaves or not. The result is nested alike, with zeros
            for those that `y` does not depend on.
        grad: the gradient that arrives at `y`, nested alike. Not needed for a scalar.
        create_graph: record the computation, so that the result can be differentiated again.
    """
    report_effect("calls ts.grad", "write the derivative with ts operations")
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
        if not isinstance(tensor, Tensor) or not tensor.requires_grad:
            raise ValueError(
                "grad expected tensors that need a gradient for wrt, but got "
                f"{describe(tensor)}, which does not. Make it with requires_grad=True."
            )
    seeds = [(each.variable(), _seed(each, seed, create_graph)) for each, seed in zip(ys, arriving)]
    versions = _versions(tensors, [variable for variable, _ in seeds])
    targets = {variable for each in versions for variable in each}
    found = propagate(seeds, targets, create_graph=create_graph)

    results = []
    for tensor, variables in zip(tensors, versions):
        parts = [found[variable] for variable in variables if variable in found]
        total = parts.pop() if parts else np.zeros(tensor.shape, tensor.dtype)
        if parts:
            with override(recording=create_graph):
                total = sum(parts, total)
        results.append(_handle(total, tensor.dtype))
        results[-1]._is_gradient = True
    return unflatten(structure, results)


def jacobian(
    fn: Callable[[Any], Any], x: Any, batched: bool = False, create_graph: bool | None = None
) -> Any:
    """Return the derivative of every element of `fn(x)` with respect to every element of `x`.

    The shape is `out.shape + x.shape`. With `batched=True`, row b of the output must depend on
    row b of `x` alone, and the shape is (batch, out, in). It takes one backward pass for each
    output element (of one row, if batched). For nested outputs and inputs, such as an LSTM's
    state, `result[i][j]` is the derivative of output i with respect to input j.

    The result can be differentiated again if `create_graph` is true. By default it is when `x`
    needs a gradient, so that Jacobians nest. To train parameters on a Jacobian's value at any
    other `x`, pass `create_graph=True`.
    """
    xs, structure = flatten(x)
    if not isinstance(x, dict) and all(np.isscalar(each) for each in xs):
        xs, structure = [x], LEAF  # a list of numbers is one array
    if create_graph is None:
        tracked = any(isinstance(each, Tensor) and each.requires_grad for each in xs)
        create_graph = tracked and thread.mode.recording
    with override(recording=True):
        xs = [_varied(each) for each in xs]
        outs = fn(unflatten(structure, xs))

    def blocks(out: Any) -> Any:
        return unflatten(structure, _blocks(ops.as_tensor(out), xs, batched, create_graph))

    return tree_map(blocks, outs)


def _varied(x: Any) -> Tensor:
    """`x` with a node of its own, in case the function also closes over it."""
    if isinstance(x, Tensor) and x.requires_grad:
        return ops.copy(x)
    return ops.tensor(x, requires_grad=True)


def _blocks(out: Tensor, xs: list[Tensor], batched: bool, create_graph: bool) -> list[Tensor]:
    """The Jacobian of one output with respect to each of `xs`."""
    for x in xs:
        if batched and (0 in (out.ndim, x.ndim) or len(out) != len(x)):
            raise ValueError(
                f"jacobian(batched=True) expected one batch axis first in x and fn(x), but got "
                f"shapes {x.shape} and {out.shape}. Drop batched=True, or keep the batch axis."
            )
    rows = []
    for index in np.ndindex(out.shape[batched:]):
        seed = np.zeros(out.shape, out.dtype)
        seed[(..., *index)] = 1
        rows.append(grad(out, xs, seed, create_graph))
    shapes = [out.shape + x.shape[batched:] for x in xs]
    if not rows:
        return [ops.zeros(shape, x.dtype) for x, shape in zip(xs, shapes)]
    return [ops.stack(each, int(batched)).reshape(shape) for each, shape in zip(zip(*rows), shapes)]


def _seed(y: Tensor, grad: Any, create_graph: bool) -> Any:
    if grad is None:
        if (array := y.array).size != 1:
            raise ValueError(
                f"a gradient starts from a scalar, but this tensor has shape {y.shape}. Reduce it "
                "with .sum() or .mean(), or pass grad= with that shape."
            )
        ones = np.ones(array.shape, array.dtype) if array.shape else array.dtype.type(1)
        return wrap(ones) if create_graph else ones
    seed = ops.as_tensor(grad, y.dtype)
    if seed.shape != y.shape:
        raise ValueError(
            f"expected grad= with the output's shape {y.shape}, but got {seed.shape}; reshape it"
        )
    return seed if create_graph else seed.array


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
