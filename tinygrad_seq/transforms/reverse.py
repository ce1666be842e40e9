"""Reverse mode on graphs: the engine's own backward pass, run on symbols.

For a scan, that gives the backward step. The compiler makes a loop of it for plain gradients. Where
the gradient is itself recorded, it becomes the body of another scan, which runs the other way:

    ys, final, states = scan(body, xs, state, consts)
    d_xs, d_state, d_consts = reversed scan(backward step, (xs, states, d_ys), d_final, consts)

That scan has a derivative in turn, by the same rule.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.accumulation import plain
from tinygrad_seq.autograd.backward import propagate, through
from tinygrad_seq.autograd.mode import Observer
from tinygrad_seq.autograd.operation import Operation
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.ir.graph import Builder, Graph, Step, Value, evaluate, is_view_of
from tinygrad_seq.ir.primitives import has_linear_rule
from tinygrad_seq.ir.scan import Axes, Body, Scan
from tinygrad_seq.ir.symbolic import Symbolic, symbol, with_row_axes
from tinygrad_seq.ops.products import Matmul
from tinygrad_seq.ops.shape import BroadcastTo
from tinygrad_seq.transforms.symbolic_zeros import GATE, Masked, Select, masked


class BackwardStep(NamedTuple):
    """Gradients by position: those that arrive at a step's outputs, and those of its inputs.

    A part of the state may have no gradient at some steps, or in some rows. If that matters, the
    loop also carries a mask for it: `present` has the arriving mask and the leaving one.
    """

    ys: dict[int, Value]
    new_state: dict[int, Value]
    sums: dict[int, Value]
    xs: dict[int, Value]
    state: dict[int, Value]
    consts: dict[int, Value]
    present: dict[int, tuple[Value, Value]]
    inner: Collection[Value]  # the gradients on the way, and what their masks are made from

    def arriving(self) -> list[Value]:
        masks = [mask for mask, _ in self.present.values()]
        return [*self.ys.values(), *self.new_state.values(), *self.sums.values(), *masks]

    def leaving(self) -> list[Value]:
        masks = [mask for _, mask in self.present.values()]
        return [*self.xs.values(), *self.state.values(), *self.consts.values(), *masks]


class _Gradients(Observer):
    is_tracing, sees_inside = True, False

    def __init__(self, symbolic: Symbolic, consts: list[Value]) -> None:
        self.symbolic, self.consts, self.found = symbolic, set(consts), set[Value]()

    def intercept(self, operation: Operation, inputs: Sequence[Tensor]) -> Value | None:
        if isinstance(operation, Select):
            self.found.add(self.symbolic.value(inputs[0]))
        # A weight is finite where it is not used, too. Left as it is, it still suits the tiles.
        if operation is not GATE or inputs[0].size > 1:
            return None
        factor = self.symbolic.value(inputs[1])
        return factor if is_view_of(factor, self.consts) else None

    def on_backward(self, node: Any, outputs: Any, arriving: Any, leaving: Sequence[Any]) -> None:
        self.found.update(self.symbolic.value(each) for each in leaving if isinstance(each, Tensor))


def differentiate(
    step: Step, needing: set[Value], results: Collection[int], symbolic: Symbolic
) -> BackwardStep:
    """The backward step, for a loss that reads these of a scan's results."""
    graph, firsts = step.graph(), (0, len(step.ys), len(step.ys) + len(step.state))
    d_ys, d_new, d_sums = (
        {n: symbolic.input(each.type) for n, each in enumerate(part) if first + n in results}
        for first, part in zip(firsts, (step.ys, step.state, step.sums))
    )
    tensors = {value: symbol(value, value in needing) for value in graph.inputs}
    variables = {value: tensors[value].variable() for value in graph.inputs if value in needing}
    masks: dict[int, Value] = {}
    with symbolic.running(inner := _Gradients(symbolic, step.consts)):
        outputs = [ops.as_tensor(each).variable() for each in evaluate(graph, [*tensors.values()])]
        while True:
            seeds: list[Any] = []
            for first, part in zip(firsts, (d_ys, d_new, d_sums)):
                for n, seed in part.items():
                    has_mask = part is d_new and n in masks
                    grad = Masked(wrap(seed), wrap(masks[n])) if has_mask else wrap(seed)
                    seeds.append((outputs[first + n], grad))
            found = propagate(seeds, set(variables.values()), partial=True)
            xs, state, consts = (
                {n: found[variables[v]] for n, v in enumerate(part) if variables.get(v) in found}
                for part in (step.xs, step.state, step.consts)
            )
            if not _carry_back(step, state, d_new, masks, symbolic):
                break
    present = {n: (mask, _leaving_mask(state.get(n), mask, symbolic)) for n, mask in masks.items()}
    xs, state, consts = (
        {n: symbolic.value(plain(grad)) for n, grad in part.items()} for part in (xs, state, consts)
    )
    state = {n: state.get(n) or symbolic.literal(0, seed.type) for n, seed in d_new.items()}
    return _with_needed_masks(
        step, BackwardStep(d_ys, d_new, d_sums, xs, state, consts, present, inner.found)
    )


def _carry_back(
    step: Step,
    leaving: dict[int, Any],
    seeds: dict[int, Value],
    masks: dict[int, Value],
    symbolic: Symbolic,
) -> bool:
    """Have what leaves through the state arrive at the step before. Return whether that is new."""
    before = dict(masks)
    for n in sorted({*seeds, *leaving}):
        grad, shape = leaving.get(n), masks[n].shape if n in masks else (1,) * step.state[n].ndim
        if type(grad) is Masked:
            shape = np.broadcast_shapes(shape, grad.present.shape)
        is_everywhere = n in seeds and n not in masks and isinstance(grad, Tensor)
        if not is_everywhere and (n not in masks or masks[n].shape != shape):
            masks[n] = symbolic.input((shape, np.dtype(bool)))
        if n not in seeds:
            seeds[n] = symbolic.input(step.state[n].type)
    return masks != before


def _leaving_mask(grad: Any, like: Value, symbolic: Symbolic) -> Value:
    if type(grad) is not Masked:
        return symbolic.literal(grad is not None, like.type)
    return symbolic.add(BroadcastTo(like.shape), symbolic.value(grad.present))


def _with_needed_masks(step: Step, backward: BackwardStep) -> BackwardStep:
    """A gradient that is added to the output's at once, as in an LSTM, needs no mask."""
    needed: dict[int, tuple[Value, Value]] = {}
    while backward.present:
        read = set(Graph(step.graph().inputs, backward._replace(present=needed).leaving()).nodes)
        more = {n: pair for n, pair in backward.present.items() if pair[0] in read}
        if more == needed:
            break
        needed = more
    return backward._replace(present=needed)


# The rule of a scan


def pull_back(
    scan: Scan, grads: dict[int, Tensor], inputs: list[Tensor], wanted: list[bool]
) -> Any:
    """The gradient of each input, from scans that can be differentiated again."""
    step, axes = scan.body.step, scan.axes
    if scan.adds_up_rows(wanted):
        return through(lambda *inputs: _with_a_copy_for_each_row(scan, inputs), grads, inputs)

    xs, state, consts, mask = scan.split(inputs)
    keeping = with_states(scan)
    ys = keeping.split_results(keeping(*inputs))[0]
    body, backward, positions, reused = going_back(scan, wanted, sorted(grads))
    first_state, first_sum = len(step.ys), len(step.ys) + len(state)
    carried = [grads.get(first_state + n) for n in backward.new_state]
    carried = [
        ops.zeros_like(state[n]) if g is None else g for n, g in zip(backward.new_state, carried)
    ]
    for n, (present, _) in backward.present.items():
        shape = tuple(
            scan.rows if a == axes.state[n] else size for a, size in enumerate(present.shape)
        )
        carried.append(wrap(np.full(shape, first_state + n in grads)))
    states = [ys[keeping.body.step.ys.index(part)] for part in keeping.body.kept_state]
    arguments: list[list[Any]] = [
        [*xs, *states, *[grads[n] for n in backward.ys], *[ys[n] for n in reused]],
        carried,
        [*consts, *[grads[first_sum + n] for n in backward.sums]],
    ]
    places = Axes(
        (*axes.xs, *axes.state, *[axes.ys[n] for n in (*backward.ys, *reused)]),
        tuple(axes.state[n] for n in (*backward.new_state, *backward.present)),
        (*axes.consts, *[axes.sums[n] for n in backward.sums]),
        tuple(axes.xs[n] for n in backward.xs),
        tuple(axes.consts[n] for n in backward.consts),
    )
    backward_scan = replace(scan, body=body, axes=places, reverse=not scan.reverse, source=None)
    found: list[Any] = [None] * len(inputs)
    for position, grad in zip(
        positions, backward_scan(*[each for part in arguments for each in part], *mask)
    ):
        if position is not None:
            found[position] = grad
    return without_empty_rows(scan, found, *mask)


class Reversed(NamedTuple):
    body: Body  # which runs a backward step
    backward: BackwardStep
    positions: list[int | None]  # the input whose gradient each result is
    reused: list[int]  # the ys that it reads, as its last xs


def going_back(scan: Scan, wanted: Sequence[bool], results: Sequence[int]) -> Reversed:
    key = "reverse", *wanted, *results
    return scan.body.derived(key, lambda: _reversed(scan, wanted, results))


def _reversed(scan: Scan, wanted: Sequence[bool], results: Collection[int]) -> Reversed:
    step, symbolic = scan.body.step, Symbolic()
    backward = differentiate(step, scan.body.needing_gradients(wanted), results, symbolic)
    masks = list(backward.present.values())
    body = Step(
        [*step.xs, *step.state, *backward.ys.values()],
        [*backward.new_state.values(), *[arriving for arriving, _ in masks]],
        [*step.consts, *backward.sums.values()],
        list(backward.xs.values()),
        [*backward.state.values(), *[leaving for _, leaving in masks]],
        list(backward.consts.values()),
    )
    positions: list[int | None] = [
        *backward.xs,
        *[len(step.xs) + n for n in backward.state],
        *[None] * len(masks),
    ]
    positions += [len(step.xs + step.state) + n for n in backward.consts]
    reused: list[int] = []
    if has_linear_rule(scan):  # otherwise it would matter where a later gradient meets the rule
        ys = symbolic.copy(step.graph(), step.graph().inputs).outputs[: len(step.ys)]
        for n, y in enumerate(ys):
            reading = body._replace(xs=[*body.xs, y])
            if _matmuls(reading) < _matmuls(body):
                body, reused = reading, [*reused, n]
    builder, graph = Builder(), body.graph()
    body = body.with_graph(builder.copy(graph, [builder.input(v.type) for v in graph.inputs]))
    return Reversed(Body.of(body), backward, positions, reused)


def _matmuls(step: Step) -> int:
    return sum(isinstance(node.operation, Matmul) for node in step.graph().nodes)


def with_states(scan: Scan) -> Scan:
    """`scan`, with each state that its step is given among the ys. Any others come first."""
    step = scan.body.step
    kept = scan.body.kept_state
    missing = [n for n, part in enumerate(kept) if part not in step.ys + kept[:n]]

    def extended() -> Body:
        longer = step._replace(ys=step.ys + [kept[n] for n in missing])
        body = Body.of(longer)
        body.kept_state = [(body.step.ys[longer.ys.index(part)]) for part in kept]
        return body

    body = scan.body.derived("with states", extended)
    axes = scan.axes._replace(ys=scan.axes.ys + tuple(scan.axes.state[n] for n in missing))
    return replace(scan, body=body, axes=axes, source=None)


def _with_a_copy_for_each_row(scan: Scan, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The scan's results. A value that is the same in all rows has another gradient in each."""
    axes, count = scan.axes, len(scan.axes.xs)
    given = [axis is None for axis in axes.xs + axes.state] + [False] * len(axes.consts)
    made = [axis is None for axis in axes.ys + axes.state] + [False] * len(axes.sums)
    inputs = list(inputs)
    for n in np.flatnonzero(given).tolist():
        shape, axis = inputs[n].shape, int(n < count)
        inputs[n] = ops.broadcast_to(
            ops.expand_dims(inputs[n], axis), (*shape[:axis], scan.rows, *shape[axis:])
        )
    results = with_row_axes(scan, given, made)(*inputs)
    for n in np.flatnonzero(made).tolist():
        results[n] = results[n][:, 0] if n < len(axes.ys) else results[n][0]
    return results


def without_empty_rows(scan: Scan, grads: list[Any], mask: Any = None) -> list[Any]:
    """A row that never ran gives no gradient to its share of a const, as in the plain loop."""
    first = len(scan.axes.xs + scan.axes.state)
    for n, axis in enumerate(scan.axes.consts if mask is not None else (), first):
        if grads[n] is not None and axis is not None:
            shape = [-1 if each == axis else 1 for each in range(grads[n].ndim)]
            grads[n] = masked(grads[n], mask.any(0).reshape(shape))
        elif grads[n] is not None and getattr(scan.source, "has_unseen_empty_rows", False):
            grads[n] = masked(grads[n], grads[n] != 0)
    return grads
