"""The graph for `detail="gates"`: the operations between named values become one node.

What several gates share, such as the one product of an LSTM, goes into each of them. The gradients
of the copies add up to that of the original.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from tinygrad_seq import ops
from tinygrad_seq.autograd.graph import Graph
from tinygrad_seq.autograd.mode import Observer, override
from tinygrad_seq.autograd.nodes import FunctionNode, Variable, functions_behind, next_order
from tinygrad_seq.autograd.operation import Compound
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.nn import Parameter
from tinygrad_seq.ops.slicing import Slice
from tinygrad_seq.viz.gate import Gate
from tinygrad_seq.viz.python_loops import scopes_in_python_loops
from tinygrad_seq.viz.python_names import Namespace
from tinygrad_seq.viz.replay import still_there
from tinygrad_seq.viz.timeline import moment_of


def in_detail(y: Tensor, detail: str, namespace: Namespace) -> Tensor:
    """`y`, with the graph that `detail` asks for. One of gates is new, but has the same leaves."""
    if not isinstance(detail, str) or detail not in ("operations", "gates"):
        raise ValueError(f'expected detail= to be "operations" or "gates", but got {detail!r}')
    if detail == "operations":
        return y
    root = _opened(y, namespace)
    results = {node: outputs[0] for node, outputs in functions_behind([root]).items()}
    kept = {root} | {result for result in results.values() if result.name}
    for node, result in results.items():
        moment = moment_of(node.scope)
        kept |= {v for v in node.inputs if v.creator and moment_of(v.creator.scope) != moment}
        if not _can_fold(node):
            kept.update(node.inputs, [result])
    for node, result in results.items():
        if result in kept and _can_fold(node):
            _fold(node, kept)
    return wrap(y.array, root)


def _opened(y: Tensor, namespace: Namespace) -> Variable:
    """A copy of the graph's nodes, with each compiled scan as its steps."""
    graph = Graph([y.variable()])
    scopes = scopes_in_python_loops(graph.functions)
    twins: dict[Variable, Variable] = {}
    for node in graph.functions:
        inputs = [twins.get(variable, variable) for variable in node.inputs]
        scope = scopes.get(node, node.scope)
        if isinstance(node.operation, Compound):
            with override(recording=True, observers=(Observer(),), source=node.source, scope=scope):
                results = _expanded(node, node.operation, inputs, namespace)
            made = [results[each.index].variable() for each in graph.outputs[node]]
        else:
            made = [copy.copy(graph.outputs[node][0])]
            made[0].creator = twin = copy.copy(node)
            twin.inputs, twin.arrays, twin.scope = inputs, list(_arrays(node)), scope
            twin.order = next_order()
        for variable, twin_result in zip(graph.outputs[node], made):
            twins[variable] = twin_result
            if twin_result.creator and moment_of(twin_result.creator.scope) is None:
                twin_result.name = variable.name or namespace.tensor(variable)
    return twins.get(y.variable(), y.variable())


def _expanded(
    node: FunctionNode, operation: Compound, inputs: list[Variable], namespace: Namespace
) -> list[Tensor]:
    """Work on a constant state or input is recorded too, so that every gate has all its inputs."""
    stand_ins = {v: copy.copy(v) for v in inputs if not v.requires_grad and v.dtype.kind == "f"}
    for variable, stand_in in stand_ins.items():
        stand_in.name, stand_in.requires_grad = variable.name or namespace.tensor(variable), True
    arrays = (still_there(array, node) for array in _arrays(node))
    results = operation.expand(*(wrap(a, stand_ins.get(v, v)) for a, v in zip(arrays, inputs)))
    for stand_in in stand_ins.values():
        stand_in.requires_grad = False
    return results


def _arrays(node: FunctionNode) -> Iterator[Any]:
    """What `node` kept of its inputs. Small values outlast `backward`."""
    return iter(node.arrays or [variable.value for variable in node.inputs])


def _can_fold(node: FunctionNode) -> bool:
    """The user's functions, and a loop's own work on its inputs and outputs, keep their squares."""
    operation, creator = node.operation, node.inputs[0].creator
    moment = moment_of(node.scope)
    if isinstance(operation, Slice) and moment and operation.window[:1] == (moment[1],):
        return creator is not None and moment_of(creator.scope) == moment
    joins_steps = moment is None and operation.name == "stack"
    return type(operation).__module__.startswith(ops.__name__) and not joins_steps


def _fold(node: FunctionNode, kept: set[Variable]) -> None:
    """Turn `node` into a gate that also does all the work between it and the kept values."""
    members = [node]
    made: dict[FunctionNode, Variable] = {}
    sources: dict[Variable, Any] = {}
    for member in members:
        for variable, array in zip(member.inputs, _arrays(member)):
            if variable.creator is None or variable in kept:
                sources[variable] = array
            elif variable.creator not in made:
                made[variable.creator] = variable
                members.append(variable.creator)
    if len(members) == 1 and not any(map(_is_weight, sources)):
        return

    members.sort(key=lambda member: member.order)
    read = list(dict.fromkeys(v for member in members for v in member.inputs if v in sources))
    numbers = [v for v in read if not (v.shape or v.requires_grad or v.name or v.creator)]
    inputs = [v for v in read if v not in numbers]
    places = {v: n for n, v in enumerate([*inputs, *numbers, *map(made.get, members)])}
    node.operation = Gate(
        tuple((v.shape, v.dtype) for v in inputs),
        frozenset(n for n, v in enumerate(inputs) if _is_weight(v)),
        tuple(v.dtype.type(v.value) for v in numbers),
        tuple((each.operation, tuple(places[v] for v in each.inputs)) for each in members),
    )
    node.inputs, node.arrays = inputs, [sources[v] for v in inputs]


def _is_weight(variable: Variable) -> bool:
    if variable.creator is not None or variable.owner is None:
        return False
    # The graph may have outlived its module, which gave each parameter a name.
    owner = variable.owner()
    return variable.name is not None if owner is None else isinstance(owner, Parameter)
