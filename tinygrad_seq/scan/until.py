"""A compiled scan with `until=`.

Native code runs a fixed number of steps, so the scan goes on in windows of doubling length until
every row has ended. If gradients are wanted, the steps that proved real then run once more, as one
operation, so that backward has no others to visit.
"""

from __future__ import annotations

import math

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.mode import is_traced, override, report_effect, thread
from tinygrad_seq.autograd.operation import apply, apply_compound
from tinygrad_seq.autograd.place import Loop
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.ir.scan import Scan
from tinygrad_seq.ops.random import position_in_stream
from tinygrad_seq.scan.arguments import Call
from tinygrad_seq.scan.compiled import Source, TracedStep
from tinygrad_seq.scan.loop import EndedEarly, in_order, running_order, steps_to_last_real
from tinygrad_seq.scan.padding import first_arguments, require_batch_axis
from tinygrad_seq.scan.steps import Pair

FIRST_WINDOW = 16  # steps before the first look at whether every row has ended


def run_until(call: Call, traced: TracedStep, consts: list[Tensor]) -> Pair:
    """The outputs and the final state."""
    windows, length = _Windows(call, traced, consts), call.loop.length
    if is_traced():  # a graph cannot look at which rows have ended
        if traced.key_shapes:
            action = "runs a scan with until= that draws random numbers, as many as it takes steps"
            report_effect(action, "draw them before that scan, and pass them in its xs")
        windows.run(length)
        return windows.results()
    steps = FIRST_WINDOW
    is_tracked = any(each.is_tracked() for each in call.xs + call.state + consts)
    if is_tracked and thread.mode.recording and length > steps:
        with override(recording=False):
            windows.run_to_end(steps)
        steps = windows.steps_taken()
        windows.give_back_draws(kept_steps=0)
        windows.restart()
    windows.run_to_end(steps)
    return windows.results()


class _Windows:
    """Runs a scan some steps at a time. Steps are counted in the order in which they run."""

    def __init__(self, call: Call, traced: TracedStep, consts: list[Tensor]) -> None:
        self.call, self.traced, self.loop = call, traced, call.loop
        mask, state = call.loop.mask, traced.settled(call.state)
        self.rows = traced.ending(None if mask is None else mask.shape[1])
        self.consts = [consts[n] for n in self.rows.consts]
        self.is_whole = mask is not None and self.rows.size != mask.shape[1]
        self.reach = steps_to_last_real(call.loop)
        if mask is not None:
            require_batch_axis(list(map(wrap, traced.step.ys[:-1])), mask.shape[1])
        if self.is_whole:
            call.read_mask()
            last = first_arguments(call.xs, state, mask, call.loop.reverse)
        else:  # a row's first step is real, so it reads none of these
            last = [ops.zeros(x.shape[1:], x.dtype) for x in call.xs]
            last += [ops.zeros(each.shape, each.dtype) for each in state]
        shape = traced.step.ys[-1].shape if mask is None else mask.shape[1:]
        self.initial = [*state, ops.ones(shape, bool), ops.zeros(shape, np.int64), *last]
        self.restart()

    def restart(self) -> None:
        self.carried, self.done = self.initial, 0
        self.pieces: list[tuple[range, list[Tensor]]] = []
        self.stream, self.first_draw = position_in_stream()

    def run_to_end(self, steps: int) -> None:
        while True:
            self.run(min(steps, self.loop.length - self.done))
            running = self.carried[len(self.call.state)].array
            if not np.any(running & (self.done < self.reach)):
                return
            steps = self.done

    def run(self, steps: int) -> None:
        """Go on for so many steps."""
        call, rows, (length, reverse) = self.call, self.rows, (self.loop.length, self.loop.reverse)
        start = length - self.done - steps if reverse else self.done
        times, self.done = slice(start, start + steps), self.done + steps
        xs = call.xs if call.mask is None else [*call.xs, call.mask]
        if steps < length:
            xs = [each[times] if each.name is None else each[times].named(each.name) for each in xs]
        loop = Loop(steps, reverse, None if call.mask is None else self.loop.mask[times])
        if loop.mask is not None and not loop.mask.any():
            return
        masks = [] if call.mask is None else xs[-1:]
        masks = [masks[0].any(1, keepdims=True)] if self.is_whole else masks
        keys = self.traced.keys(loop) if self.traced.key_shapes else []
        options = steps, rows.size, reverse, call.checkpoint, bool(masks)
        scan = Scan(rows.body, rows.axes, *options, Source(self.traced, rows, loop.mask))
        inputs = [*xs, *keys, *self.carried, *self.consts, *masks]
        ys, self.carried, _ = scan.split_results(apply_compound(scan, inputs))
        self.pieces.append((range(length)[times], ys))

    def steps_taken(self) -> int:
        """How many it took to get past every row's last real step."""
        taken = self.carried[len(self.call.state) + 1].array
        if self.loop.mask is None:
            return max(1, int(taken.max(initial=0)))
        counts = in_order(self.loop, self.loop.mask)[: self.done].cumsum(0)
        return 1 + int((counts >= taken).argmax(0).max())

    def give_back_draws(self, kept_steps: int) -> None:
        """Take back the random draws of all but the first few steps."""
        each_step = sum(map(math.prod, self.traced.key_shapes))
        kept, drawn = (each_step * self._running(steps) for steps in (kept_steps, self.done))
        self.stream.rewind(self.first_draw + kept, drawn - kept)

    def _running(self, steps: int) -> int:
        mask = None if self.loop.mask is None else in_order(self.loop, self.loop.mask)[:steps]
        return len(running_order(Loop(steps, False, mask)))

    def results(self) -> Pair:
        """The outputs at their full length, and the final state. Unused draws are given back."""
        if self.traced.key_shapes:
            self.give_back_draws(self.steps_taken())
        (times, columns), ys = zip(*self.pieces), []
        for n, column in enumerate(zip(*columns)):
            y, shape = column[0], (self.loop.length, *column[0].shape[1:])
            if self.traced.y_dtypes:
                column = tuple(ops.astype(each, self.traced.y_dtypes[n]) for each in column)
            windows = tuple((each, *map(range, shape[1:])) for each in times)
            is_all = y.shape == shape
            ys.append(column[0] if is_all else apply(EndedEarly(shape, windows, "pad"), column))
        return ys, self.carried[: len(self.call.state)]
