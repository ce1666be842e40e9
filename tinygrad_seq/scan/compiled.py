"""A compiled scan, as one operation in the ordinary graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from tinygrad_seq.autograd.mode import override, thread
from tinygrad_seq.autograd.operation import Compound, apply, apply_compound
from tinygrad_seq.autograd.place import MovedScopes
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.compiler.half import widened
from tinygrad_seq.compiler.plan import Compiled
from tinygrad_seq.compiler.run import Run
from tinygrad_seq.compiler.schedule import Schedule, schedule
from tinygrad_seq.compiler.trace import Traced
from tinygrad_seq.native.threads import get_num_threads
from tinygrad_seq.ops.random import current_stream
from tinygrad_seq.scan.arguments import Scan, Step
from tinygrad_seq.scan.loop import run_loop, running_order
from tinygrad_seq.scan.padding import (
    Pair,
    borrowed,
    first_state,
    repeated_inputs,
    require_batch_axis,
    with_padding,
)
from tinygrad_seq.scan.reuse import reused_or_traced
from tinygrad_seq.scan.tracing import compiled_step

Keys = Callable[[], list[Tensor]]  # gives the keys of one time step's random draws


class CompiledScan(Compound):
    """It keeps the traced step and never calls the user's again, which may have changed since."""

    name = "scan"

    def __init__(self, traced: Traced, compiled: Compiled, call: Scan, pads_itself: bool) -> None:
        # Without its const tensors: they are this operation's inputs.
        self.traced = Traced(traced.step, traced.draws, [], None, traced.scope)
        self.compiled, self.loop, self.pads_itself = compiled, call.loop, pads_itself
        self.parts = len(call.state)  # a step that pads itself carries more than these
        self.scope = thread.mode.scope
        self.checkpoint = bool(call.checkpoint)
        self.keys: list[np.ndarray] = []  # for each random draw, its key at each time
        self.run: Run | None = None

    def schedule(self) -> Schedule:
        loop, plan, rows = self.loop, self.compiled.plan, self.compiled.rows
        mask = loop.mask
        if mask is not None and rows.size == 1:
            mask = mask.any(axis=1, keepdims=True)
        if mask is not None and mask.all():
            mask = None
        checkpoint = self.checkpoint and plan.record > 0
        return schedule(
            loop.length, rows.size, mask, loop.reverse, checkpoint, plan.work, get_num_threads()
        )

    def split(self, inputs: Any) -> tuple[list[Any], list[Any], list[Any]]:
        """The inputs as xs, state and consts."""
        step = self.traced.step
        inputs, xs = list(inputs), len(step.xs) - self.traced.draws
        varying = xs + len(step.state)
        return inputs[:xs], inputs[xs:varying], inputs[varying:]

    def forward(self, *arrays: Any) -> list[np.ndarray]:
        has_halves = self.compiled.has_halves
        xs, state, consts = self.split(list(map(widened, arrays)) if has_halves else arrays)
        if self.traced.draws:
            times = running_order(self.loop)
            keys = np.zeros((self.loop.length, self.traced.draws), np.uint64)
            drawn = current_stream().keys(len(times) * self.traced.draws)
            keys[times] = drawn.reshape(len(times), -1)
            self.keys = list(keys.T)
        has_gaps = self.loop.mask is not None and not self.loop.mask.all()
        self.run = Run(self.compiled, self.schedule(), self.loop.length, has_gaps)
        results = self.run.forward(xs + self.keys, state, consts)
        if has_halves:
            like = self.traced.step.ys + self.traced.step.state
            return [each.astype(value.dtype, copy=False) for each, value in zip(results, like)]
        return results

    def backward(self, grads: dict[int, np.ndarray], *arrays: Any) -> list[Any]:
        assert self.run is not None
        if self.compiled.has_halves:
            grads = {n: widened(grad) for n, grad in grads.items()}
        found = self.run.backward(grads, len(arrays) + self.traced.draws)
        if self.traced.draws:  # whose keys are inputs of the loop, but not of this operation
            del found[len(self.compiled.xs) - self.traced.draws : len(self.compiled.xs)]
        return found

    def carries_gradient(self, index: int) -> bool:
        return self.compiled.plan.differentiable[index]

    def release(self) -> None:
        self.run = None

    def expand(self, *inputs: Tensor) -> list[Tensor]:
        def keys() -> list[Tensor]:
            scope: Any = thread.mode.scope
            return [wrap(each[scope.step]) for each in self.keys]

        xs, state, consts = self.split(inputs)
        step = replayed(self.traced, consts, keys)
        if self.loop.mask is not None and not self.pads_itself:
            step = self._borrowing(step, consts, keys)
        with override(scope=self.scope):
            ys, state = run_loop(step, xs, state, self.loop, pad=not self.pads_itself)
        return ys + state

    def _borrowing(self, step: Step, consts: list[Tensor], keys: Keys) -> Step:
        """`step`, such that a padded row with nothing safe to repeat runs another row's step.

        That takes the other row's share of the consts too, which the plain loop cannot tell apart.
        """
        mask, uses = self.loop.mask, self.compiled.rows.consts
        roles = Counter(n for n, _ in uses)
        by_row = {n: axis for n, axis in uses if axis is not None}
        axes = {n: axis for n, axis in by_row.items() if roles[n] == 1}
        # In another role, real rows read all of a const. A row's own step then suits it better.
        owning = ~self.loop.restarting() if axes == by_row else mask | mask.any(axis=0)

        def borrowing(x: list[Tensor], state: list[Tensor]) -> Pair:
            scope: Any = thread.mode.scope
            if (own := owning[scope.step]).all():
                return step(x, state)
            x, state = ([borrowed(each, 0, own) for each in part] for part in (x, state))
            filled = [borrowed(c, axes[n], own) if n in axes else c for n, c in enumerate(consts)]
            return replayed(self.traced, filled, keys)(x, state)

        return borrowing


def replayed(traced: Traced, consts: list[Tensor], keys: Keys) -> Step:
    """A step that applies the traced operations again, under their own lines, names and modules."""
    graph = traced.step.graph()

    def step(x: list[Tensor], state: list[Tensor]) -> Pair:
        mode = thread.mode
        scopes = MovedScopes(traced.scope, mode.scope)
        known = dict(zip(graph.inputs, [*x, *keys(), *state, *consts], strict=True))
        with override(source=None, scope=mode.scope):
            for node in graph.nodes:
                mode.source, mode.scope = node.source, scopes[node.scope]
                known[node] = apply(node.operation, [known[value] for value in node.inputs])
                if node.name is not None:
                    known[node].named(node.name)
        return [known[y] for y in traced.step.ys], [known[each] for each in traced.step.new_state]

    return step


def prepare(call: Scan) -> tuple[CompiledScan, list[Tensor]]:
    """The operation for a call of scan, and its inputs. Raises CompileError if there is none."""
    xs, mask = call.xs, call.loop.mask
    traced, compiled, state = reused_or_traced(call)
    pads_itself = False
    if mask is not None:
        require_batch_axis([wrap(y) for y in traced.step.ys], mask.shape[1])
        pads_itself = compiled.rows.size != mask.shape[1]
    if mask is not None and pads_itself:
        # The rows cannot be skipped one by one, so compile the wrapper that defines padding.
        draws = range(traced.draws)
        step = replayed(
            traced, traced.consts, lambda: [thread.mode.trace.random_key() for _ in draws]
        )
        xs = [*xs, *repeated_inputs(xs, mask, call.loop.reverse), wrap(mask)]
        state = state + first_state(state, mask)
        traced, compiled, state = compiled_step(with_padding(step), None, xs, state, whole=True)
    prepared = CompiledScan(traced, compiled, call, pads_itself), [*xs, *state, *traced.consts]
    if (collected := _collected.get()) is not None:
        collected.append(prepared)
    return prepared


_collected: ContextVar[list[Any] | None] = ContextVar("collected", default=None)


@contextmanager
def collecting() -> Iterator[list[tuple[CompiledScan, list[Tensor]]]]:
    """Gather what `prepare` returns within a block."""
    scans: list[Any] = []
    token = _collected.set(scans)
    try:
        yield scans
    finally:
        _collected.reset(token)


def run_compiled(operation: CompiledScan, inputs: list[Tensor]) -> Pair:
    results = apply_compound(operation, inputs)
    count = len(operation.traced.step.ys)
    return results[:count], results[count : count + operation.parts]
