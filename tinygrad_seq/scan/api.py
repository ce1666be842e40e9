"""`ts.scan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.function import Function
from tinygrad_seq.autograd.mode import is_exported, is_watched, override
from tinygrad_seq.capture.copying import scratch_copy
from tinygrad_seq.errors import CompileError, warn_not_compiled
from tinygrad_seq.native import target
from tinygrad_seq.ops.random import private_stream
from tinygrad_seq.scan.arguments import Call, checked, twin
from tinygrad_seq.scan.compiled import prepare, run_compiled
from tinygrad_seq.scan.first_steps import FirstSteps, Ready, from_earlier_call
from tinygrad_seq.scan.loop import Ending, run_loop
from tinygrad_seq.scan.padding import require_batch_axis
from tinygrad_seq.scan.steps import Pair
from tinygrad_seq.scan.until import run_until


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
    until: Callable[[Any], Any] | None = None,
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
        until: after each step, `until(state)` gives a boolean for each row, or a single one. A row
            ends at its first true, and its later steps are padding. The loop stops when all have.
    """
    call = checked(
        step, xs, state, steps, lengths, mask, resets, reset_state, reverse, checkpoint, until
    )
    if call.loop.length == 0 or not (call.loop.mask is None or call.loop.mask.any()):
        call.read_mask()
        return call.results(*_without_steps(call))
    return call.results(*run(call, compile, run_compiled))


def run(call: Call, compile: bool | None, on_compiled: Callable[[Any, Any], Pair]) -> Pair:
    """The plain loop's results, or what `on_compiled` makes of an operation and its inputs."""
    compile = is_exported() or compile
    wanted = target.compiles_by_default() if compile is None else compile
    step, prepared, until = call.step, None, call.flat.until is not None
    if wanted and not is_watched() and (prepared := from_earlier_call(call)) is None:
        step = FirstSteps(call, _raise if compile else warn)
    if prepared is None:
        ending = Ending(call.loop, call.xs, call.state) if until else None
        try:
            results = run_loop(step, call.xs, call.state, call.loop, ending)
        except Ready as ready:
            prepared = ready.prepared
        else:
            call.read_mask()
            return results
    return run_until(call, *prepared) if until else on_compiled(*prepare(call, *prepared))


def _raise(error: CompileError) -> None:
    raise error


def warn(error: CompileError) -> None:
    """Say, at the user's line, why a scan does not compile."""
    because = f"because {error} compile=False silences this."
    warn_not_compiled(f"this scan runs as a slow Python loop, {because}")


class _Unaffected(Function):
    """`zeros`, in the graph behind `y`, so that a loss on no steps can still call `backward`."""

    def forward(self, *inputs: Any) -> Any:
        return inputs[0]

    def backward(self, grad: Any, out: Any, *inputs: Any) -> Any:
        return None, None


def _without_steps(call: Call) -> Pair:
    """Zero outputs and the initial state."""
    x, ys = [ops.zeros(each.shape[1:], each.dtype) for each in call.xs], []
    # Only the step knows the shapes of its outputs, so a copy of it runs once.
    call.flat.step, call.flat.until = scratch_copy(call.flat.step), None
    with override(observers=()), private_stream(0), np.errstate(all="ignore"):
        outputs, _ = call.step(x, list(map(twin, call.state)))
    for y in outputs:
        if call.loop.mask is not None:
            require_batch_axis([y], call.loop.mask.shape[1])
        zeros = ops.zeros((call.loop.length, *y.shape), y.dtype)
        ys.append(_Unaffected()(zeros, y) if y.is_tracked() else zeros)
    return ys, call.state
