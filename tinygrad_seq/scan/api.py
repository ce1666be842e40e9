"""`ts.scan`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.function import Function
from tinygrad_seq.autograd.mode import override, thread
from tinygrad_seq.autograd.place import is_ours
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.errors import CompileError, NotCompiledWarning
from tinygrad_seq.native import target
from tinygrad_seq.ops.random import private_stream
from tinygrad_seq.scan.arguments import Scan, Step, checked
from tinygrad_seq.scan.compiled import prepare, run_compiled
from tinygrad_seq.scan.loop import run_loop, running_order
from tinygrad_seq.scan.padding import Pair, first_state, repeated_inputs, require_batch_axis
from tinygrad_seq.scan.purity import Snapshot
from tinygrad_seq.scan.tracing import Spoiled, StepFailed

T = TypeVar("T")


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    xs: Any,
    state: Any,
    steps: int | None = None,
    lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
    reset_state: Any = None,
    reverse: bool = False,
    checkpoint: bool = False,
    compile: bool | None = None,
) -> tuple[Any, Any]:
    """Run `y, state = step(x, state)` along the first axis of `xs`. Return `(ys, final state)`.

    The result is that of the plain Python loop. Tensors that `step` closes over get gradients.

    Args:
        xs: a tensor or array, or nested ones, with time first. None runs `steps` without input.
        state: the initial state: a tensor or array, nested ones, or None.
        lengths: (batch,) integers. At a padded step the output is zero and the state is kept, and
            nothing that the padding holds reaches any result or gradient.
        mask: (time, batch) booleans, true at real steps, in place of `lengths`.
        resets: (time, batch) booleans. Where true, the row starts the step from `reset_state`.
        reset_state: by default `state`.
        reverse: run from the last step to the first. `ys` keeps the order of `xs`.
        checkpoint: in compiled code, save about the square root of the length's worth of steps,
            and recompute the rest during backward.
        compile: None compiles the step to native code, or else warns and runs the loop. True
            raises `CompileError` in place of the warning. False runs the loop, so that `print`
            and `breakpoint()` work; `TINYGRAD_SEQ_COMPILE=0` makes that the default.
    """
    call = checked(step, xs, state, steps, lengths, mask, resets, reset_state, reverse, checkpoint)
    if call.loop.length == 0 or not (call.loop.mask is None or call.loop.mask.any()):
        return call.results(*_without_steps(call))
    prepared = attempt(lambda: prepare(call), call, compile)
    if prepared is None:
        return call.results(*run_loop(call.step, call.xs, call.state, call.loop))
    return call.results(*run_compiled(*prepared))


def attempt(compiling: Callable[[], T], call: Scan, compile: bool | None) -> T | None:
    """The result of `compiling`, or None if `call.step` is to run in Python.

    That step then gives the warning, if one is due.
    """
    mode = thread.mode
    wanted = target.compiles_by_default() if compile is None else compile
    # A scan inside a traced step is unrolled into that step. Observers need to see every step.
    if not wanted or mode.trace is not None or mode.observers:
        return None
    try:
        return compiling()
    except CompileError as error:
        if not compile and not isinstance(error, Spoiled):
            call.step = _with_warning(call.step, str(error))
            return None
        if not isinstance(error, StepFailed):
            raise
        failure = error
    xs, state, mask = call.xs, call.state, call.loop.mask
    if mask is not None:
        xs, state = repeated_inputs(xs, mask, call.loop.reverse), first_state(state, mask)
    _trial_step(call, [each[running_order(call.loop)[0]] for each in xs], state)
    raise failure


def _with_warning(step: Step, reason: str) -> Step:
    """`step`, warning once it has run. A step with a mistake thus gives its own error alone."""
    due = [f"this scan runs as a slow Python loop, because {reason} compile=False silences this."]

    def warning(x: list[Tensor], state: list[Tensor]) -> Pair:
        result = step(x, state)
        if due:
            frame, level = sys._getframe(), 1
            while is_ours(frame.f_code.co_filename) and frame.f_back is not None:
                frame, level = frame.f_back, level + 1
            warnings.warn(due.pop(), NotCompiledWarning, stacklevel=level)
        return result

    return warning


def _trial_step(call: Scan, x: list[Tensor], state: list[Tensor]) -> list[Tensor]:
    """Run the step once on values and leave no mark, to see its outputs or its error."""
    snapshot = Snapshot(call.flat.step, tensors=True)
    draws = thread.mode.trace.keys if thread.mode.trace else []  # of a traced step around this one
    before = len(draws)
    try:
        with override(observers=()), private_stream(0), np.errstate(all="ignore"):
            return call.step(x, state)[0]
    finally:
        snapshot.restore()
        del draws[before:]


class _Unaffected(Function):
    """`zeros`, in the graph behind `y`, so that a loss on no steps can still call `backward`."""

    def forward(self, *inputs: Any) -> Any:
        return inputs[0]

    def backward(self, grad: Any, out: Any, *inputs: Any) -> Any:
        return None, None


def _without_steps(call: Scan) -> Pair:
    """Zero outputs and the initial state."""
    x, ys = [ops.zeros(each.shape[1:], each.dtype) for each in call.xs], []
    for y in _trial_step(call, x, call.state):
        if call.loop.mask is not None:
            require_batch_axis([y], call.loop.mask.shape[1])
        zeros = ops.zeros((call.loop.length, *y.shape), y.dtype)
        ys.append(_Unaffected()(zeros, y) if y.is_tracked() else zeros)
    return ys, call.state
