"""The chain rule: one pass over the graph, from the newest function node to the oldest.

Each node takes the gradient of its output, applies its operation's rule, and adds the results to
the gradients of its inputs. Going by order of execution means that a value's gradient is complete,
however often the value was used, before it is passed on.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from numpy import ndarray

from tinygrad_seq import ops
from tinygrad_seq.autograd.accumulation import BARE, PartialGradient, Terms, accumulate, plain
from tinygrad_seq.autograd.mode import is_watched, override, thread
from tinygrad_seq.autograd.nodes import FunctionNode, Variable, next_order, results_behind
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.native import float_errors
from tinygrad_seq.native.thresholds import LARGE

Gradients = dict[Variable, Any]


def _chain_rule(
    results: list[Any], sums: Gradients, wanted: Collection[Variable] | None, release: bool
) -> Iterable[tuple[Variable, Any]]:
    """Go back through `results`, which are in order of execution. Yield those that hold a `.grad`.

    `sums` has the gradients that have been found so far, and ends up with those of the leaves.
    """
    observers = thread.mode.observers
    arriving: Gradients = {}  # an operation may have several results
    while results:
        result = results.pop()
        node, grad = result.creator, sums.pop(result, None)
        if type(grad) is Terms:
            grad = grad.total()
        if result.owner is not None or wanted is not None:
            yield result, grad

        operation = node.operation
        if type(grad) in BARE and grad.size < LARGE and not (operation.is_compound or observers):
            match node.arrays:  # the last way would do for all, but is slower
                case [a, b]:
                    grads = operation.backward(grad, node.out, a, b)
                case [x]:
                    grads = operation.backward(grad, node.out, x)
                case arrays:
                    grads = operation.backward(grad, node.out, *arrays)
            accumulate(sums, node.inputs, grads, wanted)
        else:
            arriving[result] = grad
            if results and results[-1].creator is node:
                continue
            leaving: Any = [None] * len(node.inputs) if observers else None
            grads = _any_rule(node, result, arriving, wanted)
            accumulate(sums, node.inputs, grads, wanted, leaving)
            for observer in observers:
                seen = [list(map(plain, each)) for each in (arriving.values(), leaving)]
                observer.on_backward(node, list(arriving), *seen)
            arriving.clear()
        if release:
            node.arrays = node.out = None


def _any_rule(node: Any, result: Variable, arriving: Gradients, wanted: Any) -> Any:
    """Apply a node's rule, also to gradients that are several, large, recorded or partial."""
    operation, grad, inputs, out = node.operation, arriving[result], node.arrays, node.out
    if operation.is_compound or grad is None:
        return tuple(_through_compound(node, arriving, wanted))
    if type(grad) is not ndarray:
        if isinstance(plain(grad), Tensor):
            inputs, out = _as_tensors(node), None if out is None else wrap(out, result)
        if isinstance(grad, PartialGradient):
            return grad.through(operation, out, inputs)
    elif grad.size >= LARGE and operation.elementwise and not operation.gives_partial:
        return ops.fused.backward(operation, grad, result if out is None else out, inputs)
    return operation.backward(grad, out, *inputs)


def propagate(
    seeds: Iterable[tuple[Variable, Any]],
    targets: Collection[Variable] | None = None,
    *,
    release: bool = False,
    create_graph: bool = False,
    after: int = -1,
    partial: bool = False,
) -> Gradients:
    """Carry gradients backward from `seeds`, and return those of `targets`.

    Args:
        seeds: variables, each with its gradient. Gradients are Tensors if the pass is recorded or
            traced, and otherwise bare arrays, which is faster.
        targets: the variables of interest. By default, all that fill a Tensor's `.grad`.
        release: free what each node saved, once it is done.
        create_graph: record this pass, so that it can be differentiated in turn.
        after: leave out the function nodes up to this order.
        partial: leave a gradient that is absent in places as a `PartialGradient`.
    """
    sums: Gradients = {}
    for variable, seed in seeds:
        accumulate(sums, [variable], seed, [variable])
    results: list[Any] = results_behind(sums, after)
    wanted = None
    if targets is not None:
        results, wanted = _between(results, targets)
    for result in results:
        if result.creator.arrays is None:
            raise RuntimeError(_released_message(result.creator))

    found: Gradients = {}
    mode = thread.mode
    was_recording, mode.recording = mode.recording, create_graph
    try:
        for result, grad in _chain_rule(results, sums, wanted, release):
            if grad is not None and (targets is None or result in targets):
                found[result] = grad if partial else plain(grad)
        for variable, grad in sums.items():
            if type(grad) not in BARE:
                grad = grad.total() if type(grad) is Terms else grad
                grad = grad if partial else plain(grad)
            found[variable] = grad
    finally:
        mode.recording = was_recording
    return found


def _between(results: list[Any], targets: Collection[Variable]) -> tuple[list[Any], set[Variable]]:
    """Those of `results` that depend on a target, and all the variables that need a gradient."""
    wanted = set(targets)
    needed = []
    for result in results:
        if not wanted.isdisjoint(result.creator.inputs):
            needed.append(result)
            wanted.add(result)
    return needed, wanted


def _as_tensors(node: FunctionNode) -> list[Any]:
    """What `node` kept, linked to the graph again, so that its rule is recorded."""
    pairs = zip(node.arrays or (), node.inputs)
    return [kept if kept is variable else wrap(kept, variable) for kept, variable in pairs]


def _through_compound(node: Any, arriving: Gradients, wanted: Collection[Variable] | None) -> Any:
    """The gradient of each input of an operation with several results."""
    grads, on_tensors, operation = {}, False, node.operation
    for result, grad in arriving.items():
        if grad is not None:
            grads[result.index] = grad = plain(grad)
            on_tensors = isinstance(grad, Tensor)
    if not grads:
        return (None,) * len(node.inputs)
    if not (on_tensors or float_errors.are_trapped() or node.out is None):
        return operation.backward(grads, node.out, *node.arrays)
    inputs = _as_tensors(node)
    tensors = grads if on_tensors else {index: wrap(grad) for index, grad in grads.items()}
    if is_watched() and node.out is not None:
        found = through(operation.expand, tensors, inputs)
    else:
        flags = [each.requires_grad if wanted is None else each in wanted for each in node.inputs]
        found = operation.pull_back(tensors, node.out, inputs, flags)
    return found if on_tensors else [None if each is None else plain(each).array for each in found]


def through(function: Any, grads: dict[int, Tensor], inputs: list[Tensor]) -> list[Any]:
    """Run `function(*inputs)` again, and carry the gradients of its results back to the inputs."""
    start, create_graph = next_order(), thread.mode.recording
    with override(recording=True):
        outs = function(*inputs)
    seeds = [(outs[index].variable(), grad) for index, grad in grads.items()]
    variables = [tensor.variable() for tensor in inputs]
    targets = {variable for variable in variables if variable.requires_grad}
    found = propagate(seeds, targets, create_graph=create_graph, after=start, partial=True)
    # `pop`, so that a tensor that was passed twice is counted once.
    return [found.pop(variable, None) for variable in variables]


def from_other_results(result: Any, found: Gradients, create_graph: bool) -> Any:
    """What `result` gets inside its operation, from the gradients `found` for the other results."""
    node, start = result.creator, next_order()
    if node.arrays is None:
        raise RuntimeError(_released_message(node))
    with override(recording=True):
        outs = [each.variable() for each in node.operation.expand(*_as_tensors(node))]
    seeds = [(outs[v.index], g) for v, g in found.items() if v.creator is node and v is not result]
    own = outs[result.index]
    return propagate(seeds, {own}, create_graph=create_graph, after=start).get(own)


def _released_message(node: FunctionNode) -> str:
    return (
        f"backward already went through this part of the graph ({node.name} at {node.line}) and "
        "released its saved values. To go through it twice, pass retain_graph=True the first time. "
        "To carry a state from one batch to the next, cut its history: state = ts.detach(state)."
    )
