"""Forward mode, with no rules of its own.

An operation's backward rule is linear in the gradient: it maps u to Jᵀu. Going backward through
that rule therefore maps a tangent v to Jv. A scan becomes one scan, with tangents in its state.

    before: v1 = tanh(v0)
    after:  v1 = tanh(v0); t1 = t0 * (1 - v1 * v1)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tinygrad_seq import ops
from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.mode import thread
from tinygrad_seq.autograd.operation import Operation
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.ir.graph import Graph, Result, Step, Value
from tinygrad_seq.ir.primitives import has_linear_rule
from tinygrad_seq.ir.scan import Axes, Body, Scan
from tinygrad_seq.ir.symbolic import Symbolic, as_tensors, symbol

Tangents = list[Tensor | None]  # None for one that is zero


class NotLinear(TypeError):
    """A rule changes gradients in a way that no forward pass can."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"forward mode needs rules that are linear in the gradient, but that of {name} is not. "
            "Use ts.grad or ts.jacobian, which can go backward."
        )
        self.name = name


def push_forward(graph: Graph, primals: Sequence[Tensor], tangents: Tangents) -> tuple[Any, Any]:
    """A graph's outputs, and their tangents."""
    known: dict[Value, Any] = dict(zip(graph.inputs, primals, strict=True))
    moving: dict[Value, Any] = dict(zip(graph.inputs, tangents, strict=True))
    for node in graph.nodes:
        operation, inputs = node.operation, [known[each] for each in node.inputs]
        given = [moving.get(each) for each in node.inputs]
        if isinstance(operation, Result):
            known[node], moving[node] = operation(*inputs), given[0] and operation(*given)
        elif all(each is None for each in given):
            known[node] = as_tensors(operation(*inputs))
        elif isinstance(operation, Scan):
            known[node], moving[node] = _scan(operation, inputs, given)
        else:
            known[node], moving[node] = operation(*inputs), _tangent(operation, inputs, given)
    return [known[each] for each in graph.outputs], [moving.get(each) for each in graph.outputs]


def _tangent(operation: Operation, primals: list[Tensor], tangents: Tangents) -> Tensor | None:
    inputs = [symbol(each.array, tangent is not None) for each, tangent in zip(primals, tangents)]
    out = operation(*inputs)
    if not out.is_tracked():
        return None
    if not has_linear_rule(operation):
        raise NotLinear(operation.name)
    return transposed([out], inputs, tangents)[0]


def transposed(outs: list[Tensor], inputs: list[Tensor], tangents: Tangents) -> Tangents:
    """The tangents of `outs`, by going backward twice through the graph between."""
    # The rules are linear in these, so their values do not matter.
    any_grads = [symbol(out.array, out.is_tracked()) for out in outs]
    seeds = [(out.variable(), u) for out, u in zip(outs, any_grads) if out.is_tracked()]
    moved = {each.variable(): t for each, t in zip(inputs, tangents) if t is not None}
    grads = propagate(seeds, moved, create_graph=True)
    seeds = [(grads[each].variable(), tangent) for each, tangent in moved.items() if each in grads]
    targets = [u.variable() for u in any_grads]
    found = propagate(seeds, set(targets), create_graph=thread.mode.recording)
    return [found.get(each) for each in targets]


def _scan(scan: Scan, primals: list[Tensor], tangents: Tangents) -> tuple[list[Tensor], Tangents]:
    flags = [each is not None for each in tangents]
    body, moving_in, moving_out = scan.body.derived(("forward", *flags), lambda: _body(scan, flags))
    tangents = [ops.zeros_like(p) if t is None else t for p, t in zip(primals, tangents)]

    def doubled(own: Any, others: Any, moves: list[bool]) -> Any:
        return (*own, *[other for other, is_moving in zip(others, moves) if is_moving])

    *inputs, mask = scan.split(primals)
    parts = [doubled(*each) for each in zip(inputs, scan.split(tangents), moving_in)]
    moves = [*moving_in, moving_out[0], moving_out[2]]
    axes = Axes(*[doubled(part, part, each) for part, each in zip(scan.axes, moves)])
    both = replace(scan, body=body, axes=axes, source=None)
    results = both.split_results(both(*parts[0], *parts[1], *parts[2], *mask))
    outs, out_tangents = [], []
    for part, each in zip(results, moving_out):
        rest = iter(part[len(each) :])
        outs += part[: len(each)]
        out_tangents += [next(rest) if is_moving else None for is_moving in each]
    return outs, out_tangents


def _body(scan: Scan, flags: list[bool]) -> tuple[Body, Any, Any]:
    """A body whose values are each followed by those that have a tangent, and which those are."""
    step, symbolic = scan.body.step, Symbolic()
    graph = step.graph()
    needing = scan.body.needing_gradients(flags)
    tangents = {each: symbolic.input(each.type) for each in graph.inputs if each in needing}
    with symbolic.running():
        given: Tangents = [wrap(tangents[v]) if v in tangents else None for v in graph.inputs]
        outs, moved = push_forward(graph, list(map(wrap, graph.inputs)), given)
    primal = step.with_outputs(list(map(symbolic.value, outs)))
    zeros = [symbolic.literal(0, each.type) for each in graph.outputs]
    moving = step.with_outputs(
        [z if t is None else symbolic.value(t) for t, z in zip(moved, zeros)]
    )
    inputs, results = (step.xs, step.state, step.consts), (step.ys, step.state, step.sums)
    moving_in, moving_out = (
        [[v in needing for v in p] for p in each] for each in (inputs, results)
    )
    outputs = [
        [*own, *[tangent for tangent, moves in zip(others, each) if moves]]
        for own, others, each in zip(primal[3:6], moving[3:6], moving_out)
    ]
    doubled = [part + [tangents[v] for v in part if v in tangents] for part in inputs]
    return Body.of(Step(*doubled, *outputs, primal.checks)), moving_in, moving_out  # type: ignore[call-arg]
