"""A compiled scan, as one operation in the ordinary graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from tinygrad_seq.autograd.mode import override, thread
from tinygrad_seq.autograd.operation import Compound, apply_compound
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.compiler import graph
from tinygrad_seq.compiler.differentiate import Tape
from tinygrad_seq.compiler.half import widened
from tinygrad_seq.compiler.plan import CACHED_STEPS, Compiled, compile_step
from tinygrad_seq.compiler.run import Run
from tinygrad_seq.compiler.schedule import Schedule, schedule
from tinygrad_seq.compiler.symbolic_zeros import masked
from tinygrad_seq.errors import CompileError
from tinygrad_seq.native import target
from tinygrad_seq.native.cache import Recent
from tinygrad_seq.native.threads import get_num_threads
from tinygrad_seq.ops.random import current_stream
from tinygrad_seq.scan.arguments import Scan
from tinygrad_seq.scan.loop import run_loop, running_order
from tinygrad_seq.scan.padding import first_arguments, require_batch_axis, with_padding
from tinygrad_seq.scan.steps import Pair, Step, number_type, with_number_type

# All that follows a trace is cached by its structure. Each batch size has an entry, but they share
# a plan, and only the compiler's smaller cache keeps its machine code alive.
_compiled = Recent(4 * CACHED_STEPS)


class Body:
    """A traced step, and all else that later calls need of the one that traced it."""

    def __init__(
        self,
        step: graph.Step,
        draws: int,
        call: Scan,
        state: list[Tensor],
        consts: list[Tensor],
        y_dtypes: list[np.dtype],
    ) -> None:
        """`state` has the dtypes that the step settles on. Its last `draws` xs are random keys."""
        self.step, self.draws, self.y_structure = step, draws, call.flat.y_structure
        types = list(map(number_type, state))
        self.state_types = None if types == list(map(number_type, call.state)) else types
        self.y_dtypes = None if y_dtypes == [y.dtype for y in step.ys] else y_dtypes
        tensors = [*call.xs, *[None] * draws, *call.state, *consts]
        self.wanted = [thread.mode.recording and t is not None and t.is_tracked() for t in tensors]
        key = step.graph().key(), len(step.xs), len(step.state), len(step.ys), *self.wanted
        self._variants = _compiled.get(key) or _compiled.put(key, {False: None})

    def compiled(self, padded: bool) -> Compiled:
        """The step's code; if `padded`, inside `with_padding`, and with the batch as one row."""
        reference, *rest = self._variants.get(padded) or (lambda: None,)
        if (plan := reference()) is None:
            if not target.available():
                raise CompileError(
                    "llvmlite is not installed.\nTo compile, run `pip install llvmlite`."
                )
            plan, *rest = (
                compile_step(*self._padded(), True)
                if padded
                else compile_step(self.step, self.wanted)
            )
            self._variants[padded] = weakref.ref(plan), *rest
        return Compiled(plan, *rest)

    def _padded(self) -> tuple[graph.Step, list[bool]]:
        step, tape, checks = self.step, Tape(), list[Tensor]()
        count, varying = len(step.xs) - self.draws, len(step.xs) + len(step.state)
        xs, keys, state, consts, last = (
            [wrap(tape.input(value.type)) for value in part]
            for part in (
                step.xs[:count],
                step.xs[count:],
                step.state,
                step.consts,
                step.xs[:count] + step.state,
            )
        )
        real = wrap(
            tape.input(((step.xs[:count] + step.state + step.ys)[0].shape[:1], np.dtype(bool)))
        )
        with override(observers=(tape,)):
            ys, carried = with_padding(replayed(step, consts, lambda: keys, checks))(
                [*xs, real], state + last
            )
        parts = [*xs, real, *keys], state + last, consts, ys, carried, checks
        wanted, of_state = self.wanted, self.wanted[len(step.xs) : varying]
        flags = [
            *wanted[:count],
            False,
            *wanted[count:varying],
            *wanted[:count],
            *of_state,
            *wanted[varying:],
        ]
        return graph.Step(*[list(map(tape.value, part)) for part in parts]), flags


class CompiledScan(Compound):
    """It keeps the traced step and never calls the user's again, which may have changed since.

    Its inputs are the xs, the state and the consts. If it `pads_itself`, it also takes the mask
    after the xs, and `first_arguments` after the state.
    """

    name = "scan"

    def __init__(self, body: Body, compiled: Compiled, call: Scan, pads_itself: bool) -> None:
        self.body, self.compiled, self.pads_itself = body, compiled, pads_itself
        self.loop, self.scope = call.loop, thread.mode.scope
        self.checkpoint = bool(call.checkpoint)
        self.keys: list[np.ndarray] = []  # for each random draw, its key at each time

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
        step = self.compiled
        inputs, xs = list(inputs), len(step.xs) - self.body.draws
        varying = xs + len(step.state)
        return inputs[:xs], inputs[xs:varying], inputs[varying:]

    def forward(self, *arrays: Any) -> tuple[list[np.ndarray], Run]:
        has_halves = self.compiled.has_halves
        xs, state, consts = self.split(list(map(widened, arrays)) if has_halves else arrays)
        if self.body.draws:
            times = running_order(self.loop)
            keys = np.zeros((self.loop.length, self.body.draws), np.uint64)
            drawn = current_stream().keys(len(times) * self.body.draws)
            keys[times] = drawn.reshape(len(times), -1)
            self.keys = list(keys.T)
        has_gaps = self.loop.mask is not None and not self.loop.mask.all()
        run = Run(self.compiled, self.schedule(), self.loop.length, has_gaps)
        results = run.forward(xs + self.keys, state, consts)
        if has_halves:
            step = self.body.step
            like = step.ys + step.state + step.xs[: len(step.xs) - self.body.draws] + step.state
            results = [each.astype(value.dtype, copy=False) for each, value in zip(results, like)]
        return results, run

    def backward(self, grads: dict[int, np.ndarray], run: Run, *arrays: Any) -> list[Any]:
        if self.compiled.has_halves:
            grads = {n: widened(grad) for n, grad in grads.items()}
        found = run.backward(grads, len(arrays) + self.body.draws)
        if self.body.draws:  # whose keys are inputs of the loop, but not of this operation
            del found[len(self.compiled.xs) - self.body.draws : len(self.compiled.xs)]
        mask = self.loop.mask
        if mask is None or (has_steps := mask.any(axis=0)).all():
            return found
        return self._without_empty_rows(found, has_steps)

    def _without_empty_rows(self, found: list[Any], has_steps: np.ndarray) -> list[Any]:
        """A row that never ran gives no gradient to its share of a const, as in the plain loop."""
        xs, state, consts = self.split(found)
        for n, grad in enumerate(consts):
            axes = {axis for source, axis in self.compiled.rows.consts if source == n}
            if grad is not None and len(axes) == 1 and None not in axes:
                shape = [-1 if axis in axes else 1 for axis in range(grad.ndim)]
                consts[n] = masked(grad, has_steps.reshape(shape))
            elif grad is not None and self.pads_itself:  # we cannot tell where the rows are
                consts[n] = masked(grad, grad != 0)
        return xs + state + consts

    def carries_gradient(self, index: int) -> bool:
        return self.compiled.plan.differentiable[index]

    def expand(self, *inputs: Tensor) -> list[Tensor]:
        def keys() -> list[Tensor]:
            scope: Any = thread.mode.scope
            return [wrap(each[scope.step]) for each in self.keys]

        (xs, state, consts), step = self.split(inputs), self.body.step
        xs, state = xs[: len(step.xs) - self.body.draws], state[: len(step.state)]
        with override(scope=self.scope):
            ys, state = run_loop(replayed(step, consts, keys, []), xs, state, self.loop)
        return ys + state


def replayed(
    step: graph.Step, consts: list[Tensor], keys: Callable[[], list[Tensor]], checks: list[Tensor]
) -> Step:
    """A traced step as a function. `keys` gives those of its draws, and it refills `checks`."""
    body, ys, results = step.graph(), len(step.ys), len(step.ys) + len(step.state)

    def function(x: list[Tensor], state: list[Tensor]) -> Pair:
        outputs = graph.replay(body, [*x, *keys(), *state, *consts])
        checks[:] = outputs[results:]
        return outputs[:ys], outputs[ys:results]

    return function


def prepare(call: Scan, body: Body, consts: list[Tensor]) -> tuple[CompiledScan, list[Tensor]]:
    """The operation for a call of scan, and its inputs. Raises CompileError if there is none."""
    xs, state, mask, compiled = call.xs, call.state, call.loop.mask, body.compiled(False)
    if body.state_types:
        state = [with_number_type(part, *type) for part, type in zip(state, body.state_types)]
    pads_itself = False
    if mask is not None:
        require_batch_axis([wrap(y) for y in body.step.ys], mask.shape[1])
        # If the rows cannot be skipped one by one, compile the wrapper that defines padding.
        if pads_itself := compiled.rows.size != mask.shape[1]:
            state = state + first_arguments(xs, state, mask, call.loop.reverse)
            xs, compiled = [*xs, wrap(mask)], body.compiled(True)
    prepared = CompiledScan(body, compiled, call, pads_itself), [*xs, *state, *consts]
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
    body = operation.body
    count = len(body.step.ys)
    ys = list(map(Tensor.astype, results, body.y_dtypes)) if body.y_dtypes else results[:count]
    return ys, results[count : count + len(body.step.state)]
