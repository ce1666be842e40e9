"""Asking for a later row's memory while some nests work on this one's.

A core waits for only a few dozen cache lines at a time, and stands still if it is asked for more.
So the requests are spread evenly over the work.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tinygrad_seq.compiler.loops.fusion import Nest
from tinygrad_seq.compiler.loops.kernels import cycles
from tinygrad_seq.native.llvm_ir import Variable
from tinygrad_seq.native.memory import ALIGNMENT
from tinygrad_seq.native.values import Register

_BURST = 4  # cache lines that can be asked for at once
_LEAST_CYCLES = 2  # for each line; memory is no faster, so more requests would only be in the way


class Fetch(NamedTuple):
    start: Register
    offsets: range  # of its cache lines
    to_write: bool

    def emit(self, offsets: range) -> None:
        for offset in offsets:
            self.start.function.prefetch(self.start + offset, level=2, to_write=self.to_write)


def shares(fetches: list[Fetch], nests: list[Nest]) -> list[list[Fetch]]:
    """What each nest asks for, in proportion to its time."""
    times = [0 if nest[0].is_call or nest[0].running else cycles(nest, 1) for nest in nests]
    starts = [0, *itertools.accumulate(len(each.offsets) for each in fetches)]
    rate = min(starts[-1] / (sum(times) or 1), 1 / _LEAST_CYCLES)
    edges = [0, *[round(time * rate) for time in itertools.accumulate(times)]]
    return [
        [
            each._replace(offsets=part)
            for each, start in zip(fetches, starts)
            if (part := each.offsets[max(first - start, 0) : max(last - start, 0)])
        ]
        for first, last in itertools.pairwise(edges)
    ]


def spread(fetches: Sequence[Fetch], turns: int) -> Callable[[], None]:
    """Ask for the short ones now. Return what each of a loop's `turns` does for the others."""
    for each in fetches:
        if len(each.offsets) <= _BURST:
            each.emit(each.offsets)
    long = [(e, Variable(e.start + e.offsets[0])) for e in fetches if len(e.offsets) > _BURST]

    def at_each_turn() -> None:
        for each, place in long:
            size = -(-len(each.offsets) * ALIGNMENT // turns)
            each._replace(start=place.value).emit(range(0, size, ALIGNMENT))
            place.value += size

    return at_each_turn
