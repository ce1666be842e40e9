"""One forward and one backward pass, watched: everything that a picture knows."""

from __future__ import annotations

import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from tinygrad_seq.autograd.accumulation import SparseGradient
from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.mode import Observer, override
from tinygrad_seq.autograd.nodes import FunctionNode, Variable, functions_behind
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.viz.arrays import Padding, blank, norm
from tinygrad_seq.viz.folded import FoldedNumbers
from tinygrad_seq.viz.padding import PaddingWatch
from tinygrad_seq.viz.replay import MOST_IN_A_BLOCK, Replay, too_big
from tinygrad_seq.viz.timeline import Block, Selection, blocks_of, moment_of
from tinygrad_seq.viz.trouble import Trouble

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
        uses: how many gradients add up to that of each variable.
        read: for each node that reads through padding, its inputs as they were when it ran.
        folded: the numbers of the folded steps, if `keep_folded` is true.
    """

    def __init__(self, y: Tensor, selection: Selection, keep_folded: bool = False) -> None:
        self.padding, self.trouble = PaddingWatch(), Trouble()
        self.folded = FoldedNumbers(selection, self.padding)
        observers = (self.trouble, self.folded) if keep_folded else (self.trouble,)
        replay = Replay(y, selection, self.padding, *observers)
        selection.require_in_range()
        self.root, self.values, self.originals = replay.root, replay.values, replay.originals
        self.initial_states = replay.initial_states
        self.output = {node: outputs[0] for node, outputs in functions_behind([self.root]).items()}
        self._arrange(blocks_of(sorted(self.output, key=attrgetter("order")), selection))

        self.sent: dict[FunctionNode, list[Any]] = {}
        self.sent_by_fold: dict[Block, dict[Variable, Tally]] = {each: {} for each in self.blocks}
        self.grads: dict[Variable, Any] = {}
        self.uses: Counter[Variable] = Counter()
        self.profiles: dict[Block, dict[int, float]] = {each: {} for each in self.blocks}
        self._sampled = dict(state for block in self.blocks for state in self._states(block))
        with override(observers=(self, *observers)):
            self.leaf_grads = propagate([(self.root, seed_for(self.root))], release=True)
        self.grads |= self.leaf_grads

        self.read: dict[FunctionNode, list[Variable]] = {}
        if self.padding.sources:
            self._leave_out_padding()
        self._require_readable()
        for node in self.shown:
            self.uses.update(v for v, grad in zip(node.inputs, self.sent[node]) if grad is not None)

    def _arrange(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        self.block_of = {node: block for block in blocks for node in block.nodes}
        self.shown = [node for block in blocks if not block.folded for node in block.nodes]
        actors = (actor for block in blocks for actor in ([block] if block.folded else block.nodes))
        self.actors: dict[Any, int] = {actor: index for index, actor in enumerate(actors)}
        # A compiled step may have computed values that the result does not depend on.
        used = (v for node in self.shown for v in (*node.inputs, self.output[node]))
        known = dict.fromkeys(v for v in (*used, self.root) if v in self.values)
        self.variables = {variable: index for index, variable in enumerate(known)}

    def _leave_out_padding(self) -> None:
        """Link each node to the sources of its inputs, and drop what only served the padding."""
        for node in self.output:
            if not self.padding.sources.keys().isdisjoint(node.inputs):
                self.read[node] = node.inputs
                node.inputs = list(map(self.padding.source, node.inputs))
        needed = functions_behind([self.root])
        for block in self.blocks:
            block.nodes = [node for node in block.nodes if node in needed]
            block.rounds = {t: [n for n in ns if n in needed] for t, ns in block.rounds.items()}
        self._arrange([block for block in self.blocks if block.nodes])

    def excerpt(self, step: Block, values: Any, grads: Any, sent: Any) -> Run:
        """This run with only one time step, and other numbers for it."""
        part = copy.copy(self)
        part.values, part.grads, part.sent, part.profiles = values, grads, sent, {}
        part.root = self.output[step.nodes[-1]]
        part._arrange([step])
        return part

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
        block = self.block_of[node]
        if node in self._sampled and arriving[0] is not None:
            step, profile = self._sampled[node], self.profiles[block]
            profile[step] = math.hypot(profile.get(step, 0), norm(arriving[0]))
        if outputs[0] in self.padding.sources:
            return
        if outputs[0] in self.values and arriving[0] is not None:
            self.grads[outputs[0]] = arriving[0]
        if not block.folded:
            self.sent[node] = [
                None if grad is None else Tally(variable).add(grad).total()
                for variable, grad in zip(node.inputs, leaving)
            ]
            return
        tallies = self.sent_by_fold[block]
        for variable, grad in zip(map(self.padding.source, node.inputs), leaving):
            self.uses[variable] += grad is not None
            if grad is not None and variable in self.values:
                if variable not in tallies:
                    tallies[variable] = Tally(variable)
                tallies[variable].add(grad)

    def home(self, variable: Variable) -> Block | None:
        """The block that computed `variable`; None for a leaf, or what an excerpt is given."""
        return None if variable.creator is None else self.block_of.get(variable.creator)

    def as_read(self, node: FunctionNode, index: int) -> tuple[Variable, Padding | None]:
        """An input of `node` as it was when that ran, and its padding there."""
        variable = self.read.get(node, node.inputs)[index]
        return variable, self.padding.as_read(variable, node.scope)

    def value_or_blank(self, variable: Variable) -> Any:
        """The value of `variable`, or zeros of its shape if it is from a folded step."""
        if variable in self.values:
            return self.values[variable]
        return blank(variable.shape, variable.dtype)


def seed_for(root: Variable) -> Any:
    """The gradient that backward starts from."""
    return np.ones(root.shape, root.dtype)[()]


def watch(y: Tensor, steps: Any, keep_folded: bool = False) -> Run:
    """Run the graph behind `y`. The default steps include that of the first anomaly."""
    selection = Selection(steps)
    run = Run(y, selection, keep_folded)
    moment = run.trouble.first and moment_of(run.trouble.first.scope)
    if steps is None and moment and not selection.shows(moment):
        selection.also = moment[1]
        run = Run(y, selection, keep_folded)
    return run
