"""`ts.jvp`, `ts.jacobian` and `ts.hessian`.

Each runs a transformation of the function's graph. Where there can be no such graph, as for a
function that branches on values, each goes through the engine's record of the call, pass by pass.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.gradients import depends_on_others, gradients_of, varied
from tinygrad_seq.autograd.mode import is_traced, override, thread
from tinygrad_seq.autograd.nodes import functions_behind, next_order
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.errors import warn_not_compiled
from tinygrad_seq.ir.graph import Graph, evaluate
from tinygrad_seq.ir.scan import Scan
from tinygrad_seq.ir.symbolic import as_tensors, graph_of, symbol
from tinygrad_seq.ops.gradient_flow import ClipGradient
from tinygrad_seq.transforms.batching import batched, with_axis
from tinygrad_seq.transforms.forward import NotLinear, push_forward, transposed
from tinygrad_seq.transforms.reverse import with_states
from tinygrad_seq.transforms.staging import Call
from tinygrad_seq.tree import LEAF, Structure, describe, flatten, leaves_like, unflatten

ELEMENTS_AT_ONCE = 1 << 24  # in any one value of a Jacobian's passes


def jvp(fn: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Forward mode: return `fn(*primals)`, and how it changes as they move along `tangents`.

    Both are tuples with an entry for each argument, which may be nested. A `Function` must have a
    rule that is linear in the gradient.
    """
    is_pair = isinstance(primals, (tuple, list)) and isinstance(tangents, (tuple, list))
    leaves, nesting = flatten(tuple(primals) if is_pair else None)
    directions = leaves_like(nesting, tangents) if is_pair else None
    xs = list(map(_floating, leaves))
    if directions is None or any(np.shape(v) != x.shape for v, x in zip(directions, xs)):
        raise ValueError(
            "jvp expected a tuple of arguments and a tuple of tangents with the same shapes, but "
            f"got {describe(primals)} and {describe(tangents)}. For one, write (x,) and (v,)."
        )
    vs = [ops.as_tensor(v, x.dtype) for v, x in zip(directions, xs)]
    call = _Differentiated(fn, xs, nesting, "jvp")
    if (staged := call.staged) is not None:

        def transform(*inputs: Tensor) -> list[Tensor]:
            rest = [None] * (len(inputs) - 2 * len(xs))
            outs, moved = push_forward(staged.graph, inputs[len(xs) :], [*inputs[: len(xs)], *rest])
            return [*_or_zeros(moved, outs)[: len(staged.traced.outputs)], *outs]

        results = call.transformed("jvp", transform, vs)
        count = len(staged.traced.outputs)
        outs, moved = results[count : 2 * count], results[:count]
    else:
        outs = call.outputs
        require_linear_rules(outs, call.start)
        with override(recording=call.is_differentiable(*vs)):
            moved = _or_zeros(transposed(outs, call.inputs, list(vs)), outs)
            outs = list(map(ops.copy, outs))
    return unflatten(call.structure, outs), unflatten(call.structure, moved)


def jacobian(
    fn: Callable[[Any], Any], x: Any, batched: bool = False, create_graph: bool | None = None
) -> Any:
    """Return the derivative of every element of `fn(x)` with respect to every element of `x`.

    The shape is `out.shape + x.shape`. With `batched=True`, row b of the output must depend on
    row b of `x` alone, and the shape is (batch, out, in). For nested outputs and inputs, such as an
    LSTM's state, `result[i][j]` is the derivative of output i with respect to input j.

    It goes forward once for each element of `x`, or backward once for each element of the output,
    whichever are fewer, and makes those passes together.

    The result can be differentiated again if `x`, or something that `fn` closes over, needs a
    gradient. `create_graph` overrides `no_grad` for this call: False records nothing.
    """
    if create_graph is None:
        return _derivative(fn, x, batched, order=1)
    with override(recording=create_graph):
        return _derivative(fn, x, batched, order=1)


def hessian(fn: Callable[[Any], Any], x: Any) -> Any:
    """Return the second derivatives of `fn` at `x`: for a scalar, of shape `x.shape + x.shape`.

    For a nested `x`, `result[i][j]` is the derivative with respect to its parts i and j.
    """
    return _derivative(fn, x, False, order=2)


def _derivative(fn: Callable[[Any], Any], x: Any, by_row: bool, order: int) -> Any:
    leaves, nesting = flatten(x)
    if not isinstance(x, dict) and all(np.isscalar(each) for each in leaves):
        leaves, nesting = [x], LEAF  # a list of numbers is one array
    xs = list(map(_floating, leaves))
    call = _Differentiated(
        fn, xs, (tuple, None, (nesting,)), "jacobian" if order == 1 else "hessian"
    )
    for out in call.staged.traced.outputs if call.staged else call.outputs:
        for each in xs if by_row else ():
            if 0 in (out.ndim, each.ndim) or out.shape[0] != len(each):
                raise ValueError(
                    f"jacobian(batched=True) expected one batch axis first in x and fn(x), but got "
                    f"shapes {each.shape} and {out.shape}. Drop batched=True, or keep that axis."
                )
    if (staged := call.staged) is not None:

        def transform(*inputs: Tensor) -> list[Tensor]:
            graph, count = staged.graph, len(staged.traced.outputs)
            for _ in range(order):
                graph, count = _jacobian_graph(graph, len(xs), count, by_row), count * len(xs)
            return as_tensors(evaluate(graph, inputs))

        blocks = iter(call.transformed((order, by_row), transform, []))
    else:
        outs, is_differentiable = call.outputs, call.is_differentiable()
        for left in reversed(range(order)):
            with override(recording=is_differentiable or left > 0):
                outs = [block for out in outs for block in _pass_by_pass(out, call.inputs, by_row)]
        blocks = iter(outs)

    def nested(structure: Structure, depth: int) -> Any:
        inner = (nested(nesting, depth - 1) for _ in itertools.count())
        return unflatten(structure, inner if depth else blocks)

    return nested(call.structure, order)


class _Differentiated(Call):
    """A call of a function on arguments that are to be varied."""

    def __init__(self, fn: Any, xs: list[Tensor], nesting: Structure, name: str) -> None:
        self.xs, self.start = xs, next_order()
        shapes = [(each.shape, each.dtype) for each in xs]
        # The graph must tell what the function keeps from being differentiated, so recording is on.
        with override(recording=True):
            super().__init__(fn, ("derivative", nesting, *shapes))
            if self.staged is None:
                self.own = list(map(varied, xs))
                self.run(fn, self.own, nesting)
            if self.staged is not None:
                self.structure = self.accept().structure
        if self.bail_out and any(
            isinstance(node.operation, Scan)
            for node in functions_behind([each.variable() for each in self.outputs], self.start)
        ):
            slow = f"this {name} goes through its scans pass by pass, which is slow"
            warn_not_compiled(f"{slow}, because the function {self.bail_out}")

    def transformed(self, key: Any, transform: Any, before: list[Tensor]) -> list[Tensor]:
        """`transform` takes the tensors `before`, and then the graph's inputs."""
        assert self.staged is not None
        inputs = [*before, *self.xs, *[keys[0] for keys in self.staged.keys(1)], *self.consts]
        return self.staged.run(key, transform, inputs)

    def is_differentiable(self, *others: Tensor) -> bool:
        """After a run: whether the results are to be recorded."""
        if not thread.mode.recording or is_traced() or any(t.is_tracked() for t in others):
            return thread.mode.recording
        return bool(depends_on_others(self.outputs, self.own, self.start))


def _floating(x: Any) -> Tensor:
    tensor = ops.as_tensor(x)
    return tensor if tensor.dtype.kind == "f" else tensor.astype(np.float64)


def _or_zeros(tensors: Sequence[Tensor | None], like: Sequence[Any]) -> list[Tensor]:
    return [ops.zeros(v.shape, v.dtype) if t is None else t for t, v in zip(tensors, like)]


# On graphs


def _jacobian_graph(graph: Graph, arguments: int, results: int, by_row: bool) -> Graph:
    """A graph of the blocks for the first few inputs and outputs. The other outputs follow."""
    xs, outs = graph.inputs[:arguments], graph.outputs[:results]
    sizes = [[math.prod(each.shape[by_row:]) for each in part] for part in (xs, outs)]

    def forward(*inputs: Tensor) -> list[Tensor]:
        rest = [None] * (len(inputs) - 2 * arguments)
        made, moved = push_forward(graph, inputs[arguments:], [*inputs[:arguments], *rest])
        return [*_or_zeros(moved[:results], outs), *made[results:]]

    def backward(*inputs: Tensor) -> list[Tensor]:
        given = [symbol(each.array, n < arguments) for n, each in enumerate(inputs[results:])]
        made = _keeping_states(graph, given)
        seeds = [(out.variable(), seed) for out, seed in zip(made, inputs[:results])]
        found = propagate(seeds, {each.variable() for each in given[:arguments]})
        return [*_or_zeros([found.get(each.variable()) for each in given], xs), *made[results:]]

    types = [each.type for each in graph.inputs]
    try:
        goes_forward = sum(sizes[0]) <= sum(sizes[1])
        one = graph_of(forward, [x.type for x in xs] + types) if goes_forward else None
    except NotLinear:
        goes_forward, one = False, None
    one_pass = one or graph_of(backward, [out.type for out in outs] + types)
    starts, ends, counts = (xs, outs, sizes[0]) if goes_forward else (outs, xs, sizes[1])

    def blocks(*inputs: Tensor) -> list[Tensor]:
        passes, checks = _all_passes(one_pass, inputs, starts, len(ends), counts, by_row)
        found = []
        for i, out in enumerate(outs):
            for j, x in enumerate(xs):
                start, end = (j, i) if goes_forward else (i, j)
                block = passes[end][sum(counts[:start]) : sum(counts[: start + 1])]
                block = ops.moveaxis(block, 0, -1 if goes_forward else int(by_row))
                found.append(block.reshape(out.shape + x.shape[by_row:]).astype(x.dtype))
        return found + checks

    return graph_of(blocks, types)


def _all_passes(
    one_pass: Graph,
    inputs: Sequence[Tensor],
    starts: Any,
    ends: int,
    counts: list[int],
    by_row: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    """The results of a pass from each element of `starts`, stacked; and the checks."""
    total, largest = sum(counts), max([each.size for each in one_pass.inputs + one_pass.nodes])
    at_once = max(1, ELEMENTS_AT_ONCE // max(largest, 1))
    flags, parts = [True] * len(starts) + [False] * len(inputs), []
    for first in range(0, max(total, 1), at_once):
        size = min(at_once, total - first)
        basis = np.split(np.eye(size, total, first, bool), np.cumsum(counts)[:-1], 1)
        seeds = [
            ops.broadcast_to(
                wrap(part.reshape(size, *[1] * by_row, *v.shape[by_row:]).astype(v.dtype)),
                (size, *v.shape),
            )
            for part, v in zip(basis, starts)
        ]
        outputs, has_axis = batched(one_pass, [*seeds, *inputs], flags, size)
        parts.append(with_axis(outputs[:ends], has_axis, size))
    return [ops.concatenate(column) if parts[1:] else column[0] for column in zip(*parts)], outputs[
        ends:
    ]


def _keeping_states(graph: Graph, inputs: list[Tensor]) -> list[Tensor]:
    """`evaluate`, with the scans that their rule will ask for, so that each runs only once."""
    known: dict[Any, Any] = dict(zip(graph.inputs, inputs))
    for node in graph.nodes:
        operation, operands = node.operation, [known[each] for each in node.inputs]
        if isinstance(operation, Scan):
            ys, state, sums = (keeping := with_states(operation)).split_results(keeping(*operands))
            known[node] = ys[: len(operation.axes.ys)] + state + sums
        else:
            known[node] = as_tensors(operation(*operands))
    return [known[each] for each in graph.outputs]


# On the engine's record


def _pass_by_pass(out: Tensor, xs: list[Tensor], by_row: bool) -> list[Tensor]:
    """The Jacobian of one output with respect to each of `xs`."""
    rows = []
    for index in np.ndindex(out.shape[by_row:]):
        seed = np.zeros(out.shape, out.dtype)
        seed[(..., *index)] = 1
        rows.append(gradients_of(out, xs, seed, thread.mode.recording))
    shapes = [out.shape + x.shape[by_row:] for x in xs]
    if not rows:
        return [ops.zeros(shape, x.dtype) for x, shape in zip(xs, shapes)]
    return [ops.stack(each, int(by_row)).reshape(shape) for each, shape in zip(zip(*rows), shapes)]


def require_linear_rules(outs: list[Tensor], start: int) -> None:
    """A user's rule that was not traced is tried on two gradients and their sum."""
    for node in functions_behind([each.variable() for each in outs], start):
        if isinstance(node.operation, ClipGradient):
            raise NotLinear(node.name)
        if isinstance(node.operation, UserOperation):
            shape, dtype = node.out.shape, node.out.dtype
            a, b = (
                np.random.default_rng(n).normal(size=shape).astype(dtype) * 100**n for n in (0, 1)
            )
            rules = [
                node.operation.backward(g, node.out, *node.arrays or ()) for g in (a, b, a + b)
            ]
            for of_a, of_b, of_sum in zip(*rules):
                tolerance = math.sqrt(np.finfo(dtype).eps)
                if of_a is not None and np.abs(of_a + of_b - of_sum).max(initial=0) > tolerance * (
                    np.abs(of_a) + np.abs(of_b)
                ).max(initial=0):
                    raise NotLinear(node.name)
