"""One forward and one backward pass, watched: everything that a picture knows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from tinygrad_seq.autograd.accumulation import SparseGradient
from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.mode import Observer, override, thread
from tinygrad_seq.autograd.nodes import FunctionNode, Variable, functions_behind
from tinygrad_seq.autograd.operation import Operation
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.viz.arrays import norm
from tinygrad_seq.viz.replay import MOST_IN_A_BLOCK, Replay, too_big
from tinygrad_seq.viz.timeline import Block, Selection, blocks_of, moment_of

SAMPLES = 24  # of a fold's steps, for its chart


class Tally:
    """A sum of gradients for one variable. Sparse ones wait, to be made dense together."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable
        self.count = 0
        self._sum: Any = None
        self._sparse: list[SparseGradient] = []

    def add(self, grad: Any, count: int = 1) -> Tally:
        self.count += count
        if isinstance(grad, SparseGradient):
            self._sparse.append(grad)
        else:
            self._sum = grad if self._sum is None else self._sum + grad
        return self

    def total(self) -> Any:
        waiting, self._sparse = self._sparse, []
        for _, group in itertools.groupby(waiting, lambda part: part.kind()):
            parts = list(group)
            self.add(parts[0].combine(parts, self.variable.shape), count=0)
        return self._sum


class Run(Observer):
    """The values and gradients of the shown part of the graph behind `y`.

    Attributes:
        blocks: all operations, in order of execution.
        actors: the shown nodes and the folded blocks, numbered in order of execution.
        variables: the variables that the shown nodes read and made, numbered likewise.
        output: the variable that each function node made.
        sent: for each shown node, what its rule sent to each input, or None.
        sent_by_fold: for each folded block, the sum of what it sent to each shown variable.
        profiles: for each folded block, the norm of the state's gradient at some of its steps.
        grads: the whole gradient of each shown variable that got one.
    """

    def __init__(self, y: Tensor, selection: Selection) -> None:
        replay = Replay(y, selection)
        selection.require_in_range()
        self.root, self.values, self.originals = replay.root, replay.values, replay.originals
        self.initial_states = replay.initial_states
        self.output = {node: outputs[0] for node, outputs in functions_behind([self.root]).items()}
        self.blocks = blocks_of(sorted(self.output, key=attrgetter("order")), selection)
        self.block_of = {node: block for block in self.blocks for node in block.nodes}
        self.shown = [node for block in self.blocks if not block.folded for node in block.nodes]
        self._require_readable()
        actors = (a for block in self.blocks for a in ([block] if block.folded else block.nodes))
        self.actors: dict[Any, int] = {actor: index for index, actor in enumerate(actors)}
        # A compiled step may have computed values that the result does not depend on.
        used = (v for node in self.shown for v in (*node.inputs, self.output[node]))
        known = dict.fromkeys(v for v in (*used, self.root) if v in self.values)
        self.variables = {variable: index for index, variable in enumerate(known)}

        self.sent: dict[FunctionNode, list[Any]] = {
            node: [None] * len(node.inputs) for node in self.shown
        }
        self.sent_by_fold: dict[Block, dict[Variable, Tally]] = {each: {} for each in self.blocks}
        self.grads: dict[Variable, Any] = {}
        self.profiles: dict[Block, dict[int, float]] = {each: {} for each in self.blocks}
        self._sampled = dict(state for block in self.blocks for state in self._states(block))
        with override(observers=(self,)):
            self.leaf_grads = propagate([(self.root, seed_for(self.root))], release=True)
        self.grads |= self.leaf_grads

    def _require_readable(self) -> None:
        for block in self.blocks:
            if not block.folded:
                leaves = {v for node in block.nodes for v in node.inputs if v.creator is None}
                if max(len(block.nodes), len(leaves)) > MOST_IN_A_BLOCK:
                    raise too_big(f"{len(block.nodes):,} operations on {len(leaves):,} leaves")

    def _states(self, block: Block) -> Iterator[tuple[FunctionNode, int]]:
        """At evenly spread steps of a fold, the nodes whose results the next step reads."""
        pairs = list(itertools.pairwise(block.rounds))
        for step, following in pairs[:: max(1, math.ceil(len(pairs) / SAMPLES))]:
            read = {v.creator for node in block.rounds[following] for v in node.inputs}
            yield from ((node, step) for node in block.rounds[step] if node in read)

    def on_backward(
        self,
        node: FunctionNode,
        outputs: Sequence[Variable],
        arriving: Sequence[Any],
        leaving: Sequence[Any],
    ) -> None:
        if outputs[0] in self.values and arriving[0] is not None:
            self.grads[outputs[0]] = arriving[0]
        block = self.block_of[node]
        if not block.folded:
            self.sent[node] = [
                None if grad is None else Tally(variable).add(grad).total()
                for variable, grad in zip(node.inputs, leaving)
            ]
            return
        if node in self._sampled and arriving[0] is not None:
            step, profile = self._sampled[node], self.profiles[block]
            profile[step] = math.hypot(profile.get(step, 0), norm(arriving[0]))
        tallies = self.sent_by_fold[block]
        for variable, grad in zip(node.inputs, leaving):
            if grad is not None and variable in self.variables:
                if variable not in tallies:
                    tallies[variable] = Tally(variable)
                tallies[variable].add(grad)

    def home(self, variable: Variable) -> Block | None:
        """The block that computed `variable`; None for a leaf."""
        return None if variable.creator is None else self.block_of[variable.creator]

    def value_or_blank(self, variable: Variable) -> Any:
        """The value of `variable`, or zeros of its shape if it is from a folded step."""
        if variable in self.values:
            return self.values[variable]
        return np.broadcast_to(variable.dtype.type(0), variable.shape)

    def is_finite(self) -> bool:
        """Whether the result and the leaves' gradients are free of NaN and infinity."""
        arrays = (self.values[self.root], *self.leaf_grads.values())
        return all(np.isfinite(array).all() for array in arrays)


def seed_for(root: Variable) -> Any:
    """The gradient that backward starts from."""
    return np.ones(root.shape, root.dtype)[()]


class _Trouble(Observer):
    """Finds the step of the first operation, forward or backward, that gives NaN or infinity."""

    def __init__(self) -> None:
        self.steps: list[int | None] = []

    def note(self, scope: Any, arrays: Sequence[Any]) -> None:
        dense = (each for each in arrays if isinstance(each, (np.ndarray, np.generic)))
        if not self.steps and not all(np.isfinite(each).all() for each in dense):
            moment = moment_of(scope)
            self.steps.append(None if moment is None else moment[1])

    def on_forward(self, operation: Operation, inputs: Sequence[Tensor], out: Tensor) -> None:
        if out.requires_grad:
            self.note(thread.mode.scope, [out.array])

    def on_backward(self, node: FunctionNode, outputs: Any, arriving: Any, leaving: Any) -> None:
        self.note(node.scope, leaving)


def watch(y: Tensor, steps: Any) -> Run:
    """Run the graph behind `y`. If it ends in NaN, the default steps include where that began."""
    selection = Selection(steps)
    run = Run(y, selection)
    if steps is None and any(block.folded for block in run.blocks) and not run.is_finite():
        trouble = _Trouble()
        root = Replay(y, selection, trouble).root
        with override(observers=(trouble,)):
            propagate([(root, seed_for(root))], release=True)
        selection.also = next(iter(trouble.steps), None)
        run = Run(y, selection)
    return run
