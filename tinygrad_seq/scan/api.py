"""`ts.scan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.mode import override
from tinygrad_seq.ops.random import private_stream
from tinygrad_seq.scan.arguments import Scan, checked
from tinygrad_seq.scan.loop import run_loop, running_order
from tinygrad_seq.scan.padding import Pair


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
    if not running_order(call.loop):
        return call.results(*_without_steps(call))
    return call.results(*run_loop(call.step, call.xs, call.state, call.loop))


def _without_steps(call: Scan) -> Pair:
    """Zero outputs and the initial state. One trial step tells the outputs' shapes."""
    x = [ops.zeros(each.shape[1:], each.dtype) for each in call.xs]
    with override(recording=False, observers=()), private_stream(0), np.errstate(all="ignore"):
        y, _ = call.step(x, call.state)
    return [ops.zeros((call.loop.length, *each.shape), each.dtype) for each in y], call.state
