"""One drawing and one story for all the steps of a loop that look alike.

They have a blank wherever the steps differ: for each array, and for words such as `x[17]`. What
goes in a blank is a column, with a cell for each step. page/steps.js fills them in.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.viz.arrays import Entry, blank
from tinygrad_seq.viz.figure import Figure
from tinygrad_seq.viz.gate import drawn_inputs
from tinygrad_seq.viz.markup import shortened, text_width
from tinygrad_seq.viz.names import Names
from tinygrad_seq.viz.notation import ATOM, Term, literal
from tinygrad_seq.viz.padding import padding_note
from tinygrad_seq.viz.steps import Step
from tinygrad_seq.viz.story import Story
from tinygrad_seq.viz.svg import Drawing
from tinygrad_seq.viz.timeline import Block, moment_of

WIDE_NUMBER = -0.0001234  # makes room in a scalar's node


class Form(Story):
    """The story of `steps`, which have one structure, within the `whole` story.

    Attributes:
        labels: for each variable of the last step, the label of its like in every step.
    """

    def __init__(self, whole: Story, steps: list[Step]) -> None:
        self.steps, self._last = steps, steps[-1]
        self._places = {variable: n for n, variable in enumerate(self._last.variables)}
        self._array_columns: dict[Hashable, int] = {}
        self._word_columns: dict[Hashable, int] = {}
        last = self._last
        values = {v: _sample(v, last.value(v)) for v in last.variables}
        grads = {v: blank(v.shape, v.dtype) for v in last.variables if last.grad(v)}
        sent = {n: [last.sent(n, k) and 0.0 for k in range(len(n.inputs))] for n in last.nodes}
        run = whole.run.excerpt(last.block, values, grads, sent)
        self._own_names = whole.names.of_excerpt(run)
        self.labels = {v: self._labels_of(v, self._own_names) for v in run.variables}
        names = self._own_names.relabelled({v: self._words(c) for v, c in self.labels.items()})
        names.paths = {v: path for v, path in names.paths.items() if self._is_shared(v)}
        super().__init__(run, names, whole.arrays, whole.texts)

    def scene(self) -> str:
        """The drawing, with room for the widest of each node's labels."""
        widest = {
            v: max(set(c), key=lambda s: (len(s), text_width(s), s)) for v, c in self.labels.items()
        }
        names = self._own_names.relabelled(widest)
        values = {
            v: np.full(v.shape, WIDE_NUMBER) if value.size == 1 else blank(v.shape, v.dtype)
            for v, value in self.run.values.items()
        }
        run = self.run.excerpt(self._last.block, values, self.run.grads, self.run.sent)
        return Drawing(Figure(run, names, gradients=True)).scene()

    def data(self) -> dict[str, Any]:
        story = super().data()
        story["edges"] = [  # in the order in which they are drawn
            slot
            for node in self._last.nodes
            for slot in (*self._sent_along_edges(node), self._grad(self.run.output[node]))
        ]
        return {
            "steps": [step.time for step in self.steps],
            "story": story,
            "arrays": [_compact(column) for column in self._array_columns],
            "words": list(self._word_columns),
        }

    # The blanks

    def _slot(self, entries: Iterable[Entry | None]) -> int | None:
        column = tuple(map(self.arrays.number, entries))
        slots = self._array_columns
        return None if None in column else slots.setdefault(column, len(slots))

    def _words(self, column: Iterable[str]) -> str:
        words, blanks = tuple(column), self._word_columns
        if len(set(words)) == 1:
            return words[0]
        return f"\uffff{blanks.setdefault(words, len(blanks))}\uffff"

    def _likes(self, variable: Variable) -> list[Variable]:
        """What takes the place of `variable` in each step."""
        place = self._places[variable]
        return [step.variables[place] for step in self.steps]

    def _twins(self, node: FunctionNode) -> list[FunctionNode]:
        place = self.run.actors[node]
        return [step.nodes[place] for step in self.steps]

    def _is_shared(self, variable: Variable) -> bool:
        return variable in self._places and len(set(self._likes(variable))) == 1

    def _labels_of(self, variable: Variable, names: Names) -> list[str]:
        label, likes = names.label(variable, self._last.block), self._likes(variable)
        if len(set(likes)) == 1:
            return [label] * len(likes)
        if names.kinds[variable] == "constant":
            values = (_sample(like, step.value(like)) for step, like in zip(self.steps, likes))
            return [literal(value, names.digits[variable]).within(ATOM) for value in values]
        index = _index(variable, self._last)
        stem, is_indexed = label.removesuffix(index), label.endswith(index)
        labels = []
        for step, like in zip(self.steps, likes):
            name, index = (variable.name and like.name) or stem, _index(like, step)
            labels.append(name.removesuffix(index) + index if is_indexed else name)
        return labels

    # The story, with blanks

    def _block(self, block: Block) -> dict[str, Any]:
        return super()._block(block) | {
            "title": self._words(step.block.title for step in self.steps),
            "padding": self._words(padding_note(block.loop, [step.time]) for step in self.steps),
        }

    def _variable(self, variable: Variable) -> dict[str, Any]:
        pairs, reached = zip(self.steps, self._likes(variable)), self.run.trouble.reached
        alarms = ("!" * (like in reached and _is_bad(step.value(like))) for step, like in pairs)
        short = {label: shortened(label) for label in set(self.labels[variable])}
        return super()._variable(variable) | {
            "short": self._words(map(short.__getitem__, self.labels[variable])),
            "alarm": self._words(alarms),
        }

    def _value(self, variable: Variable) -> int | None:
        return self._slot(map(Step.value, self.steps, self._likes(variable)))

    def _grad(self, variable: Variable) -> int | None:
        return self._slot(map(Step.grad, self.steps, self._likes(variable)))

    def _read(self, node: FunctionNode, index: int) -> int | None:
        return self._at_input(Step.read, node, index)

    def _sent_along_edges(self, node: FunctionNode) -> list[int | None]:
        return [self._at_input(Step.sent, node, index) for index in drawn_inputs(node)]

    def _at_input(self, find: Callable[..., Any], node: FunctionNode, index: int) -> int | None:
        return self._slot(find(step, n, index) for step, n in zip(self.steps, self._twins(node)))

    def _varies(self, node: FunctionNode) -> bool:
        """Whether the operation's settings change from step to step, as in `xs[t]`."""
        return any(twin.operation != node.operation for twin in self._twins(node))

    def _formula(self, node: FunctionNode, terms: list[Term]) -> str:
        if not self._varies(node):
            return super()._formula(node, terms)
        rows = zip(*(self.labels[variable] for variable in node.inputs))
        pairs = zip(self._twins(node), rows)
        return self._words(Story._formula(self, twin, [*map(Term, row)]) for twin, row in pairs)

    def _is_worked(self, variables: list[Variable]) -> bool:
        return False

    def _flow(self, node: FunctionNode, index: int) -> dict[str, Any]:
        variable, pairs = node.inputs[index], zip(self.steps, self._twins(node))
        # Of a sparse gradient, a folded step has only the part that is not zero.
        is_whole = all(_shape(step.sent(n, index)) == n.inputs[index].shape for step, n in pairs)
        flow = {
            "variable": self.run.variables[variable],
            "label": self.names.label(variable),
            "sent": self._at_input(Step.sent, node, index) if is_whole else None,
            "sum": self._grad(variable),
        }
        return flow | {"formula": None} if self._varies(node) else flow


def _sample(variable: Variable, entry: Entry | None) -> Any:
    """The array of `entry` if it is whole, or else zeros."""
    whole = None if entry is None else entry.array
    return blank(variable.shape, variable.dtype) if whole is None else whole


def _shape(entry: Entry | None) -> Any:
    return entry and entry.shape


def _is_bad(entry: Entry | None) -> bool:
    return entry is not None and not np.isfinite(entry.norm())


def _index(variable: Variable, reader: Step) -> str:
    """The time that would follow the name of `variable`: its own, or else its reader's."""
    moment = moment_of(variable.creator.scope) if variable.creator else None
    return f"[{reader.time if moment is None else moment[1]}]"


def _compact(column: Any) -> Any:
    return column[0] if len(set(column)) == 1 else column
