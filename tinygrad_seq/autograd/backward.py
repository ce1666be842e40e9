"""The chain rule: one pass over the graph, from the newest function node to the oldest.

Each node takes the gradient of its output, applies its operation's rule, and adds the results to
the gradients of its inputs. Going by order of execution means that a value's gradient is complete,
however often the value was used, before it is passed on.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterable, Sequence
from types import FunctionType
from typing import Any

from numpy import float32, ndarray

from tinygrad_seq import ops
from tinygrad_seq.autograd.mode import thread
from tinygrad_seq.autograd.nodes import LARGE, FunctionNode, Variable, next_order, results_behind
from tinygrad_seq.autograd.operation import Compound, Shape
from tinygrad_seq.autograd.tensor import Tensor, wrap


class SparseGradient:
    """A gradient that is zero but for a part, as that of `x[t]` is.

    The engine collects these and makes them dense together. Otherwise a loop over `x[t]` would
    fill an array the size of `x` at every step.
    """

    __slots__ = ()

    def kind(self) -> Hashable:
        """Gradients of one kind can be combined."""
        return type(self).__name__

    @staticmethod
    def combine(parts: Sequence[Any], shape: tuple[int, ...]) -> Any:
        """The sum of `parts`, as a dense value."""
        raise NotImplementedError


def propagate(
    seeds: Iterable[tuple[Variable, Any]],
    targets: Collection[Variable] | None = None,
    *,
    release: bool = False,
    create_graph: bool = False,
    after: int = -1,
) -> dict[Variable, Any]:
    """Carry gradients backward from `seeds`, and return those of `targets`.

    Args:
        seeds: variables, each with its gradient. Gradients are Tensors if the pass is recorded or
            traced, and otherwise bare arrays, which is faster.
        targets: the variables of interest. By default, all that fill a Tensor's `.grad`.
        release: free what each node saved, once it is done.
        create_graph: record this pass, so that it can be differentiated in turn.
        after: leave out the function nodes up to this order.
    """
    sums: dict[Variable, Any] = {}
    sparse: dict[Variable, list[SparseGradient]] = {}
    on_tensors = has_wide_sums = False
    for variable, seed in seeds:
        sums[variable] = sums[variable] + seed if variable in sums else seed
        on_tensors = isinstance(seed, Tensor)

    pending: list[Any] = results_behind(sums, after)
    wanted = None
    if targets is not None:
        pending, wanted = _between(pending, targets)
    for result in pending:
        if result.creator.arrays is None:
            raise RuntimeError(_released_message(result.creator))

    found: dict[Variable, Any] = {}
    siblings: dict[Variable, Any] = {}  # the results of a compound operation, with their gradients
    mode = thread.mode
    was_recording = mode.recording
    try:
        mode.recording = create_graph
        while pending:
            # Every use of this result came later, so its gradient is complete.
            result = pending.pop()
            if sparse and result in sparse:
                _make_dense(result, sparse.pop(result), sums)
            arriving = sums.pop(result, None)
            if has_wide_sums and arriving is not None:
                arriving = _fitted(arriving, result)
            if result.owner is not None if targets is None else result in targets:
                found[result] = arriving

            node = result.creator
            operation = node.operation
            inputs, out = _as_tensors(node, result) if on_tensors else (node.arrays, node.out)
            if isinstance(operation, Compound):
                siblings[result] = arriving
                if pending and pending[-1].creator is node:
                    continue
                grads = _through_compound(operation, inputs, siblings, release)
            elif arriving is None:
                grads = (None,) * len(inputs)
            elif (
                result.value is None
                and not on_tensors
                and arriving.size >= LARGE
                and operation.elementwise
            ):
                grads = ops.sweeps.backward(
                    operation, arriving, result if out is None else out, inputs
                )
            elif len(inputs) == 2:  # the usual cases are spelled out, because `*` is slow
                grads = operation.backward(arriving, out, inputs[0], inputs[1])
            elif len(inputs) == 1:
                grads = operation.backward(arriving, out, inputs[0])
            else:
                grads = operation.backward(arriving, out, *inputs)
            if type(grads) is not tuple:
                grads = (grads,)

            leaving: list[Any] = []
            for variable in node.inputs:
                grad = grads[len(leaving)]
                if not (variable.requires_grad if wanted is None else variable in wanted):
                    grad = None
                elif type(grad) is FunctionType:
                    grad = grad()

                if grad is None:
                    pass
                elif type(grad) is not ndarray and isinstance(grad, SparseGradient):
                    sparse.setdefault(variable, []).append(grad)
                else:
                    if grad.shape != variable.shape or grad.dtype is not variable.dtype:
                        grad = _fitted(grad, variable)
                    if variable not in sums:
                        sums[variable] = grad
                    elif variable.dtype.itemsize > 2:
                        sums[variable] = sums[variable] + grad
                    else:  # a float16 total would soon stop growing
                        sums[variable], has_wide_sums = sums[variable].astype(float32) + grad, True
                leaving.append(grad)

            if mode.observers:
                arrived = siblings or {result: arriving}
                for observer in mode.observers:
                    observer.on_backward(node, list(arrived), list(arrived.values()), leaving)
            if siblings:
                siblings.clear()
            if release:
                node.arrays = node.out = None

        for variable, parts in sparse.items():
            _make_dense(variable, parts, sums)
        if has_wide_sums:
            sums = {variable: _fitted(grad, variable) for variable, grad in sums.items()}
    finally:
        mode.recording = was_recording
    if not found:
        return sums
    return {variable: grad for variable, grad in (found | sums).items() if grad is not None}


def _between(results: list[Any], targets: Collection[Variable]) -> tuple[list[Any], set[Variable]]:
    """Those of `results` that depend on a target, and all the variables that need a gradient."""
    wanted = set(targets)
    needed = []
    for result in results:
        if not wanted.isdisjoint(result.creator.inputs):
            needed.append(result)
            wanted.add(result)
    return needed, wanted


def _as_tensors(node: FunctionNode, output: Variable) -> tuple[Any, Any]:
    """What `node` kept, linked to the graph again, so that its rule is recorded."""
    pairs = zip(node.arrays or (), node.inputs)
    inputs = [kept if kept is variable else wrap(kept, variable) for kept, variable in pairs]
    return inputs, None if node.out is None else wrap(node.out, output)


def _fitted(grad: Any, variable: Variable) -> Any:
    """`grad` with the shape and dtype of `variable`."""
    if grad.shape != variable.shape:
        grad = unbroadcast(grad, variable.shape)
    return grad if grad.dtype == variable.dtype else grad.astype(variable.dtype)


def unbroadcast(grad: Any, shape: tuple[int, ...]) -> Any:
    """Sum `grad` down to `shape`: a value that was repeated gets the gradient of every repeat."""
    axes = _repeated_axes(shape, grad.shape)
    total = grad.sum(axes) if isinstance(grad, Tensor) else ops.summation.total(grad, axes)
    return total if total.shape == shape else total.reshape(shape)


@functools.lru_cache(maxsize=256)
def _repeated_axes(shape: Shape, broadcast: Shape) -> tuple[int, ...]:
    added = len(broadcast) - len(shape)
    stretched = [axis for axis, size in enumerate(shape, added) if size != broadcast[axis]]
    return (*range(added), *stretched)


def _make_dense(variable: Variable, parts: list[SparseGradient], sums: dict[Variable, Any]) -> None:
    by_kind: dict[Hashable, list[SparseGradient]] = {}
    for part in parts:
        by_kind.setdefault(part.kind(), []).append(part)
    for alike in by_kind.values():
        grad = alike[0].combine(alike, variable.shape)
        sums[variable] = sums[variable] + grad if variable in sums else grad


def _through_compound(
    operation: Compound, inputs: Any, arriving: dict[Variable, Any], release: bool
) -> tuple[Any, ...]:
    """The gradient of each input of an operation with several results."""
    grads = {each.index: grad for each, grad in arriving.items() if grad is not None}
    if not grads:
        results = [None] * len(inputs)
    elif isinstance(next(iter(grads.values())), Tensor):
        results = _through_expansion(operation, inputs, grads)
    else:
        results = operation.backward(grads, *inputs)
    if release:
        operation.release()
    return tuple(results)


def _through_expansion(
    operation: Compound, inputs: list[Tensor], grads: dict[int, Tensor]
) -> list[Any]:
    """Differentiate a compound operation by way of its primitives, so that this is recorded."""
    start = next_order()
    outs = operation.expand(*inputs)
    seeds = [(outs[index].variable(), grad) for index, grad in grads.items()]
    variables = [tensor.variable() for tensor in inputs]
    targets = {variable for variable in variables if variable.requires_grad}
    found = propagate(seeds, targets, create_graph=True, after=start)
    # `pop`, so that a tensor that was passed twice is counted once.
    return [found.pop(variable, None) for variable in variables]


def _released_message(node: FunctionNode) -> str:
    return (
        f"backward already went through this part of the graph ({node.name} at {node.line}) and "
        "released its saved values. To go through it twice, pass retain_graph=True the first time. "
        "To carry a state from one batch to the next, cut its history: state = ts.detach(state)."
    )
