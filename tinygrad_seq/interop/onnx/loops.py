"""Rolling an unrolled scan up into one node, whose length is free.

    before: h1 = f(xs[0], h0); h2 = f(xs[1], h1); h3 = f(xs[2], h2); ys = stack(h1, h2, h3)
    after:  h3, ys = scan(f, h0, xs)

Follow one operand of one operation through the steps, and call that a column. Either it is the same
throughout, or each step makes its own, or it comes from the step before and so is part of the
state. Every step is looked at, so a step that is not pure fits none of these and is refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinygrad_seq.autograd.place import line_of
from tinygrad_seq.interop.errors import ExportError
from tinygrad_seq.interop.onnx.recording import Constant, Recording, Unrolled
from tinygrad_seq.ir.graph import Graph, Value
from tinygrad_seq.ops.slicing import Assemble, Slice, window_along

FEWEST_STEPS = 3  # a shorter scan shows no pattern. Its length is fixed, so it may stay unrolled.
LONGEST_DELAY = 200


@dataclass(eq=False)
class Rolled:
    """A scan. Its inputs are the initial state, the sequences, and what the body closes over.

    The body takes the same, with one step of each sequence. Its outputs, like the scan's, are the
    state and then the rest.
    """

    body: Graph
    states: int
    sequences: int
    length: int
    reverse: bool
    name = "scan"


class Result(NamedTuple):
    """One of the outputs of a `Rolled`."""

    position: int


def roll_up(recording: Recording, inputs: list[Value], outputs: list[Value]) -> Graph:
    """The graph from `inputs` to `outputs`, with a node for each scan. It rewrites the values."""
    for scan in recording.scans.values():
        if len(scan.steps) >= FEWEST_STEPS:
            _Roller(recording, scan).replace_in(Graph(inputs, outputs))
    return Graph(inputs, outputs)


def _same(first: Value, second: Value) -> bool:
    a, b = first.operation, second.operation
    if first is second or not (isinstance(a, Constant) and isinstance(b, Constant)):
        return first is second
    return first.type == second.type and np.array_equal(a.array, b.array, equal_nan=True)


class _Roller:
    def __init__(self, recording: Recording, scan: Unrolled) -> None:
        self.new, self.scan = recording.new, scan
        self.times, self.steps = list(scan.steps), list(scan.steps.values())
        self.position = {value: n for step in self.steps for n, value in enumerate(step)}
        self.body = [self.new(value.type, value.operation) for value in self.steps[0]]
        # For each value of the body, what it is at each step.
        self.history = dict(zip(self.body, zip(*self.steps)))
        self.sequences: dict[Value, Value] = {}  # from one step's input to the whole
        self.state: dict[tuple[Value, Value], Value] = {}  # by its initial and its next value
        self.closure: dict[Value, None] = {}
        self.collected: list[Value] = []

        for value, column in self.history.copy().items():
            value.source = column[0].source
            operands = [self.resolve(each) for each in zip(*[node.inputs for node in column])]
            alike = len({(node.operation, len(node.inputs), node.type) for node in column}) == 1
            if self._reads_sequence(column) and operands[0] in self.closure:
                self.sequences[value] = column[0].inputs[0]
            elif alike and None not in operands:
                value.inputs = [each for each in operands if each is not None]
            else:
                raise _changes(value)
        if len(set(map(len, self.steps))) > 1:
            raise _changes(max(self.steps, key=len)[-1])

    def _windows(self, shape: tuple[int, ...]) -> tuple[object, ...] | None:
        if shape[:1] != (len(self.times),):
            return None
        return tuple(window_along(shape, 0, time) for time in self.times)

    def _reads_sequence(self, column: Sequence[Value]) -> bool:
        if not all(isinstance(node.operation, Slice) for node in column):
            return False
        windows = tuple(node.operation.window for node in column)
        return windows == self._windows(column[0].inputs[0].shape)

    def resolve(self, column: Sequence[Value], delay: int = 0) -> Value | None:
        """The body's value that is `column[n]` at step n, if there is one."""
        first = column[0]
        if len(column) < 2 or delay > LONGEST_DELAY:
            return None
        if first in self.position:
            value = self.body[self.position[first]] if first in self.steps[0] else None
            return value if value and self.history[value][: len(column)] == tuple(column) else None
        if all(_same(first, each) for each in column):
            self.closure[first] = None
            self.history[first] = (first,) * len(self.steps)
            return first
        # Constants that change are impure, but for a state that marks the first step.
        if delay and isinstance(column[-1].operation, Constant):
            return None
        following = self.resolve(column[1:], delay + 1)
        if following is None or following.type != first.type:
            return None
        if (first, following) not in self.state:
            self.state[first, following] = value = self.new(first.type)
            self.history[value] = (first, *self.history[following][:-1])
        return self.state[first, following]

    def replace_in(self, graph: Graph) -> None:
        """Make all that `graph` takes from the steps come from one scan node."""
        node = Value(self.scan.index, ((), np.dtype(bool)), None, ())
        node.source = self.body[0].source
        stacks: dict[Value, Value] = {}
        escaping = dict.fromkeys(graph.outputs)
        for user in graph.nodes:
            if user not in self.position:
                if (stacked := self._stacked_by(user)) is not None:
                    stacks[user] = stacked
                else:
                    escaping |= dict.fromkeys(user.inputs)

        def collect(value: Value) -> Result:
            self.collected.append(value)
            return Result(len(self.state) + len(self.collected) - 1)

        for user, stacked in stacks.items():
            user.operation, user.inputs = collect(stacked), [node]
        finals = {self.history[following][-1]: n for n, (_, following) in enumerate(self.state)}
        for value in filter(self.position.__contains__, escaping):
            if value in finals:
                value.operation, value.inputs = Result(finals[value]), [node]
            else:  # a part of the state that the step writes and never reads
                time = next(t for t, step in zip(self.times, self.steps) if value in step)
                shape = (len(self.times), *value.shape)
                every = collect(self.body[self.position[value]])
                value.inputs = [self.new((shape, value.dtype), every, [node])]
                value.operation = Slice(window_along(shape, 0, time))

        outputs = [following for _, following in self.state] + self.collected
        body = Graph([*self.state.values(), *self.sequences, *self.closure], outputs)
        node.inputs = [*[first for first, _ in self.state], *self.sequences.values(), *self.closure]
        counts = len(self.state), len(self.sequences), len(self.times)
        node.operation = Rolled(body, *counts, self.scan.loop.reverse)

    def _stacked_by(self, user: Value) -> Value | None:
        """The body's value that `user` stacks along time, if it does."""
        stacks = isinstance(user.operation, Assemble) and user.inputs[-1] in self.position
        if stacks and user.operation.windows == self._windows(user.shape):
            return self.resolve(user.inputs)
        return None


def _changes(value: Value) -> ExportError:
    assert value.source is not None
    return ExportError(
        f"to_onnx expected a scan to do the same at every step, but its {value.operation.name} "
        f"changes, at {line_of(value.source)}\nCarry what changes in the state, pass what varies "
        "in xs, and start from a state of the dtype that the step returns."
    )
