"""Telling a gradient of zero from no gradient at all.

If the loss does not read the final state, the plain loop never differentiates what only the last
step's new state needs. The backward loop runs one step for all times, so it gives that state zeros.
But zero times an infinite derivative is NaN. So the loop also carries a flag for such a part of the
state, which says whether it has a gradient.

    before: v3 = divide(d_new, v2)
    after:  v3 = where(flag, divide(d_new, v2), 0)

A gradient that is added to the output's at once, as in an LSTM, needs no flag.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable

import numpy as np

from tinygrad_seq.compiler.differentiate import BackwardStep
from tinygrad_seq.compiler.graph import Builder, Graph, Literal, Step, Value, ValueType
from tinygrad_seq.ops.products import MATMUL
from tinygrad_seq.ops.selection import BITWISE_OR, EQUAL, WHERE

FLAG: ValueType = ((), np.dtype(bool))


def with_flags(
    step: Step, backward: BackwardStep, final: Collection[int], builder: Builder
) -> BackwardStep:
    """`backward`, giving zeros wherever the plain loop has no gradient.

    The loss reads the last state's `final`. Part n's flag is carried as part `len(step.state) + n`.
    """
    graph = Graph(step.graph().inputs + backward.arriving(), backward.leaving())
    origins = _origins(graph, backward.arriving())
    varying = graph.dependents(step.xs + step.state)
    always = _always_present(backward, final, origins)
    # What is carried starts as zero, so it says whether the flag differs from its first value.
    changed = {n: builder.input(FLAG) for n, g in backward.new_state.items() if g not in always}

    def flipped(n: int, flag: Value) -> Value:
        return builder.add(EQUAL, flag, builder.literal(False, FLAG)) if n in final else flag

    def is_present(gradient: Value) -> Value:
        if not always.isdisjoint(origins[gradient]):
            return builder.literal(True, FLAG)
        parts = [n for n in changed if backward.new_state[n] in origins[gradient]]
        flags = [flipped(n, changed[n]) for n in parts] or [builder.literal(False, FLAG)]
        return functools.reduce(functools.partial(builder.add, BITWISE_OR), flags)

    def rule(node: Value, rebuilt: dict[Value, Value]) -> Value | None:
        def gated(value: Value) -> Value:
            return builder.add(WHERE, is_present(node), value, builder.literal(0, value.type))

        if not origins[node] or not always.isdisjoint(origins[node]) or node.dtype.kind != "f":
            return None
        inputs = [rebuilt[each] for each in node.inputs]
        if node.operation is MATMUL:  # by its factors, so that it is still summed as a tall product
            pairs = zip(node.inputs, inputs)
            factors = [gated(new) if v in varying and not origins[v] else new for v, new in pairs]
            return builder.add(MATMUL, *factors)
        if node.operation.elementwise and not _keeps_zero(node, origins):
            return gated(builder.add(node.operation, *inputs))
        return None

    leaving = builder.rewrite(graph, rule).outputs
    if leaving == graph.outputs:
        return backward
    rest, count = iter(leaving), len(step.state)
    parts = backward.xs, backward.state, backward.consts
    xs, state, consts = ({n: next(rest) for n in part} for part in parts)
    new_state = backward.new_state | {count + n: flag for n, flag in changed.items()}
    state |= {count + n: flipped(n, is_present(backward.state[n])) for n in changed}
    return BackwardStep(backward.ys, new_state, xs, state, consts)


def _origins(graph: Graph, among: Iterable[Value]) -> dict[Value, set[Value]]:
    """For each value, which of these inputs it depends on."""
    found = {value: set[Value]() for value in graph.inputs} | {value: {value} for value in among}
    for node in graph.nodes:
        found[node] = set().union(*[found[each] for each in node.inputs])
    return found


def _always_present(
    backward: BackwardStep, final: Collection[int], origins: dict[Value, set[Value]]
) -> set[Value]:
    """The arriving gradients that the plain loop has at every step."""
    parts = set(final)
    while True:
        always = {*backward.ys.values(), *[backward.new_state[n] for n in parts]}
        lapsing = {n for n in parts if always.isdisjoint(origins[backward.state[n]])}
        if not lapsing:
            return always
        parts -= lapsing


def _keeps_zero(node: Value, origins: dict[Value, set[Value]]) -> bool:
    """Whether `node` only adds up or passes on gradients."""

    def is_zero(term: Value) -> bool:
        if isinstance(term.operation, Literal):
            return term.operation.number == 0
        return bool(origins[term]) and term.dtype.kind == "f"

    if node.operation is WHERE:
        return all(map(is_zero, node.inputs[1:]))
    is_linear = node.operation.name in ("add", "subtract", "negative", "astype", "identity")
    return is_linear and all(map(is_zero, node.inputs))
