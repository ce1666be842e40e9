"""Running what a `Recorder` wrote down.

The arrays of one call form its frame. They are numbered in the order in which they appear: the
inputs, and then whatever each step allocates or returns. All are contiguous.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tinygrad_seq.autograd.operation import Shape
from tinygrad_seq.native import launches, memory, threads
from tinygrad_seq.native.lock import compiling

# Lists that need no more scratch than this hand theirs on, which is quicker than the pool.
SMALL_SCRATCH = 1 << 18
_idle_scratch: list[memory.Lease] = []

Frame = list[Any]
Part = Any  # the number of an array in the frame, or a function that makes a view of one


class NativeStep:
    """Launches that run in one native call."""

    def __init__(
        self,
        allocations: list[tuple[Callable[..., np.ndarray], Shape, np.dtype]],
        tables: list[tuple[int, Sequence[Any], list[int]]],
        threads: int,
    ) -> None:
        """Each of `tables` is an entry, its checks and its words."""
        self.allocations, self.threads = allocations, threads
        self.checks = [checks for _, checks, _ in tables]
        self.may_fail = any(self.checks)
        flat = [w for entry, checks, own in tables for w in (entry, bool(checks), len(own), *own)]
        self.words = np.array([len(tables), *flat], np.int64)
        self.start = memory.address(self.words)
        self.entry = launches.entry("run", 4)

    def run(self, frame: Frame, scratch: int) -> None:
        for allocate, shape, dtype in self.allocations:
            frame.append(allocate(shape, dtype))
        if self.threads == 1:
            self.entry(self.start, scratch, id(frame), 0)
        else:
            threads.call(
                functools.partial(self.entry, self.start, scratch), id(frame), self.threads
            )
        if self.may_fail and (failure := launches.Failure.from_address(scratch)).check:
            raise self.checks[failure.launch][failure.check - 1].error(failure.index)


class HostStep(NamedTuple):
    """A Python function of arrays. It returns a list of them, and last any one other object."""

    name: str
    function: Callable[..., list[Any]]
    inputs: list[Part]

    def run(self, frame: Frame, scratch: int) -> None:
        *results, other = self.function(
            *[frame[n] if type(n) is int else n(frame) for n in self.inputs]
        )
        frame += *map(memory.contiguous, results), other


class Release(NamedTuple):
    """Lets go of large arrays that no later step uses, so that the pool can hand them out again."""

    numbers: list[int]

    def run(self, frame: Frame, scratch: int) -> None:
        for number in self.numbers:
            frame[number] = None


class LaunchList(NamedTuple):
    steps: list[NativeStep | HostStep | Release]
    scratch: int  # bytes, for all that no other call sees
    outputs: list[Part]
    finished: list[int]  # the arrays that backward does not need
    kept_alive: list[Any]  # the code and the constants that the launches point to

    def run(self, inputs: Iterable[Any], earlier: Sequence[Any] = ()) -> tuple[list[Any], Frame]:
        """The outputs, and the frame."""
        steps, size, parts, _, _ = self
        frame = [*earlier]
        for each in inputs:
            if type(each) is not ndarray:
                each = np.asarray(each, order="C")
            elif not each.flags.c_contiguous:
                each = memory.contiguous(each)
            frame.append(each)
        is_small = size <= SMALL_SCRATCH
        try:
            scratch = _idle_scratch.pop() if is_small else memory.Lease(size)
        except IndexError:
            scratch = memory.Lease(SMALL_SCRATCH)
        for step in steps:
            step.run(frame, scratch.address)
        if is_small:
            _idle_scratch.append(scratch)
        outputs = []
        for part in parts:
            outputs.append(frame[part] if type(part) is int else part(frame))
        return outputs, frame


class Replay:
    """A list for forward, and one for backward from each set of results that a loss has read."""

    def __init__(self) -> None:
        self.threads = threads.chosen_num_threads()
        with compiling:
            self.launches = self.record_forward()[1]
        self.backwards: dict[tuple[int, ...], tuple[LaunchList, list[int]]] = {}

    def record_forward(self) -> tuple[Any, LaunchList]:
        """Whatever `record_backward` goes on from, and the list."""
        raise NotImplementedError

    def record_backward(self, forward: Any, grads: dict[int, Any]) -> tuple[LaunchList, list[int]]:
        """The list, which takes such `grads`; and the input whose gradient each output is."""
        raise NotImplementedError

    def backward_list(self, grads: dict[int, Any]) -> tuple[LaunchList, list[int]]:
        """Record backward, and keep it."""
        # Placeholders take address space, so those of forward are made again, and not kept.
        with compiling, threads.using(self.threads):
            found = self.record_backward(self.record_forward()[0], grads)
        self.backwards[tuple(grads)] = found
        return found

    def forward(self, arrays: Sequence[Any]) -> tuple[list[Any], Residuals]:
        results, frame = self.launches.run(arrays)
        if len(finished := self.launches.finished) == len(frame):
            frame = [None] * len(frame)
        else:
            for number in finished:
                frame[number] = None
        return results, tuple.__new__(Residuals, (self, frame))  # which is quicker


class Residuals(NamedTuple):
    replay: Replay
    frame: Frame

    def backward(self, grads: dict[int, Any], count: int) -> list[Any]:
        """From gradients of some results to those of the `count` inputs, as `Run.backward`."""
        replay, frame = self
        found = replay.backwards.get(tuple(grads)) or replay.backward_list(grads)
        gradients: list[Any] = [None] * count
        for n, each in zip(found[1], found[0].run(grads.values(), frame)[0]):
            gradients[n] = each
        return gradients
