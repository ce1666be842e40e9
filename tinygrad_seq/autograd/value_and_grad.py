"""`ts.value_and_grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_seq import ops
from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.gradients import depends_on_others, gradients_of, varied
from tinygrad_seq.autograd.mode import is_traced, is_watched, override, thread
from tinygrad_seq.autograd.nodes import Variable, functions_behind, next_order
from tinygrad_seq.autograd.operation import Compound, apply_compound
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.tree import describe, flatten, unflatten


def value_and_grad(fn: Callable[..., Any]) -> Callable[..., tuple[Tensor, Any]]:
    """Return a function that gives the scalar `fn(x, *rest)`, and its gradient with respect to `x`.

    `x` may be nested, and needs no `requires_grad`. No `.grad` is touched, and it works under
    `no_grad`, also in a step. Both results can be differentiated again if recording is on and `x`,
    or something else that `fn` uses, needs a gradient.
    """

    @functools.wraps(fn, updated=())
    def both(x: Any, /, *rest: Any, **keywords: Any) -> tuple[Tensor, Any]:
        leaves, nesting = flatten(x)
        xs, start, recording = list(map(ops.as_tensor, leaves)), next_order(), thread.mode.recording
        with override(recording=True):
            own = list(map(varied, xs))
            value = fn(unflatten(nesting, own), *rest, **keywords)
        if not isinstance(value, Tensor) or value.size != 1:
            raise ValueError(
                f"value_and_grad expected a function that returns one number as a tensor, but got "
                f"{describe(value)}. Reduce it with .sum() or .mean(), or use ts.jacobian."
            )
        others = depends_on_others([value], own, start) if recording else {}
        if is_traced() or is_watched():  # which want to see each operation
            with override(recording=bool(others) or (recording and is_traced())):
                grads = gradients_of(value, own, None, thread.mode.recording)
                return ops.copy(value), unflatten(nesting, grads)
        grads = gradients_of(value, own)
        if others:
            later = Gradient(value, own, grads, list(others), start)
            grads = apply_compound(later, [wrap(array, each) for each, array in others.items()])
        return value if others else wrap(value.array), unflatten(nesting, grads)

    return both


class Gradient(Compound):
    """A gradient that was computed without a graph. It gets one if somebody goes through it."""

    name = "gradient"

    def __init__(
        self,
        value: Tensor,
        own: list[Tensor],
        grads: list[Tensor],
        others: list[Variable],
        start: int,
    ) -> None:
        self.value, self.own, self.others, self.start = value, own, others, start
        self.arrays = [each.array for each in grads]

    def forward(self, wanted: Sequence[bool], *arrays: Any) -> tuple[list[Any], None]:
        return self.arrays, None

    def differentiable_results(self, wanted: Sequence[bool]) -> list[bool]:
        return [True] * len(self.arrays)

    def pull_back(
        self, grads: dict[int, Tensor], residuals: Any, inputs: list[Tensor], wanted: list[bool]
    ) -> Any:
        again = gradients_of(self.value, self.own, create_graph=True)
        seeds = [(again[index].variable(), each) for index, each in grads.items()]
        found = propagate(
            seeds, set(self.others), create_graph=thread.mode.recording, after=self.start
        )
        return [found.get(each) for each in self.others]

    def expand(self, *inputs: Tensor) -> list[Tensor]:
        known = dict(zip(self.others, inputs))
        known |= {each.variable(): varied(each.detach()) for each in self.own if each.is_leaf}
        roots = [each.variable() for each in (self.value, *self.own)]
        for node, outputs in functions_behind(roots, self.start).items():
            pairs = zip(node.inputs, node.arrays or ())
            made = node.operation(*[known[v] if v in known else wrap(array) for v, array in pairs])
            known |= {v: made[v.index] if node.operation.is_compound else made for v in outputs}
        return gradients_of(known[roots[0]], [known[each] for each in roots[1:]], create_graph=True)
