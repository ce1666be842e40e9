"""The steps of a loop, shown or folded, each with the numbers that the page has of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable

from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.autograd.place import Loop
from tinygrad_seq.viz.arrays import Arrays, Entry, Padding
from tinygrad_seq.viz.gate import Gate
from tinygrad_seq.viz.notation import symbol
from tinygrad_seq.viz.run import Run
from tinygrad_seq.viz.timeline import Block, sites_of


class Step:
    """One step of a loop. Its arrays are those of the shown picture where that has them.

    Attributes:
        block: the step as it would be drawn alone.
        variables: what it reads and makes, numbered in that order.
    """

    def __init__(self, run: Run, arrays: Arrays, block: Block) -> None:
        self._run, self._arrays = run, arrays
        self.block, self.nodes, self.time = block, block.nodes, block.steps[0]
        used = (v for node in block.nodes for v in (*node.inputs, run.output[node]))
        self.variables = list(dict.fromkeys(used))

    def value(self, variable: Variable) -> Entry | None:
        return self._value(variable, self._run.padding.of(variable))

    def read(self, node: FunctionNode, index: int) -> Entry | None:
        """The value of an input, as `node` read it."""
        return self._value(*self._run.as_read(node, index))

    def _value(self, variable: Variable, padding: Padding | None) -> Entry | None:
        if variable in self._run.values:
            return self._arrays.entry(self._run.values[variable], padding)
        return self._run.folded.values.get((variable, padding))

    def grad(self, variable: Variable) -> Entry | None:
        if variable in self._run.grads:
            return self._arrays.entry(self._run.grads[variable], self._run.padding.of(variable))
        return self._run.folded.grads.get(variable)

    def sent(self, node: FunctionNode, index: int) -> Entry | None:
        if node in self._run.folded.sent:
            return self._run.folded.sent[node][index]
        grad, (_, padding) = self._run.sent[node][index], self._run.as_read(node, index)
        return None if grad is None else self._arrays.entry(grad, padding)

    def structure(self) -> Hashable:
        """What two steps have in common if one drawing and one story fit both."""
        run, numbers = self._run, {v: index for index, v in enumerate(self.variables)}
        links = (
            (node.source, _look(node), *map(numbers.get, node.inputs), *map(_is_none, sent))
            for node in self.nodes
            for sent in [run.folded.sent.get(node) or run.sent[node]]
        )
        variables = (
            (v.creator is None, v.requires_grad, v.dtype, math.prod(v.shape) == 1, run.uses[v])
            for v in self.variables
        )
        return *links, *variables


def _look(node: FunctionNode) -> Hashable:
    """What decides the words in a node's square."""
    return node.operation if isinstance(node.operation, Gate) else symbol(node.operation)


def _is_none(value: object) -> bool:
    return value is None


def steps_of(run: Run, arrays: Arrays, loop: Loop) -> list[Step]:
    """The steps of `loop` that the result depends on, in order of time."""
    rounds = {t: nodes for b in run.blocks if b.loop is loop for t, nodes in b.rounds.items()}
    blocks = (Block(rounds[time], loop, [time], False) for time in sorted(rounds) if rounds[time])
    return [Step(run, arrays, block) for block in blocks]


def state_of(run: Run, steps: list[Step]) -> list[dict[Step, Variable]]:
    """For each part of a loop's state, its value after each step. Without a state, its outputs."""
    made_in = {node: step for step in steps for node in step.nodes}
    state: set[FunctionNode | None] = set()
    outputs: set[FunctionNode | None] = set()
    for reader in run.block_of:
        for variable in reader.inputs:
            if variable.creator in made_in and made_in[variable.creator] is not made_in.get(reader):
                (state if reader in made_in else outputs).add(variable.creator)
    sites = {step: dict(sites_of(step.nodes)) for step in steps}
    pairs = itertools.chain.from_iterable(each.items() for each in sites.values())
    parts = dict.fromkeys(site for site, node in pairs if node in (state or outputs))
    return [{s: run.output[sites[s][part]] for s in steps if part in sites[s]} for part in parts]
