"""What the page says at each step of the walk, as data for its script.

An actor is a shown operation or a run of folded steps. The walk visits each once going forward, and
once coming back. Variables, arrays and texts are listed once, and referred to by number.
"""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.autograd.place import Line
from tinygrad_seq.viz.arrays import Arrays
from tinygrad_seq.viz.gate import Gate
from tinygrad_seq.viz.names import Names
from tinygrad_seq.viz.notation import ATOM, Term, literal, written
from tinygrad_seq.viz.replay import FEW_INPUTS
from tinygrad_seq.viz.rules import Transcript, source_of
from tinygrad_seq.viz.run import Run, Tally
from tinygrad_seq.viz.timeline import Block


class Story:
    """The walk through `run`."""

    def __init__(self, run: Run, names: Names) -> None:
        self.run, self.names = run, names
        self._arrays = Arrays()
        self._texts: dict[str, int] = {}
        self._sums = {variable: Tally(variable) for variable in run.variables}
        self._uses: Counter[Variable] = Counter()
        for node, sent in run.sent.items():
            self._uses.update(v for v, grad in zip(node.inputs, sent) if grad is not None)
        for tallies in run.sent_by_fold.values():
            self._uses.update({variable: tally.count for variable, tally in tallies.items()})

    def data(self) -> dict[str, Any]:
        run = self.run
        blocks = {block: index for index, block in enumerate(run.blocks)}
        actors = []
        for actor in reversed(run.actors):  # the order in which the sums grow
            folded = isinstance(actor, Block)
            told = self._fold(actor) if folded else self._operation(actor)
            actors.append(told | {"block": blocks[actor if folded else run.block_of[actor]]})
        return {
            "root": run.variables[run.root],
            "blocks": [self._block(block) for block in run.blocks],
            "actors": actors[::-1],
            "variables": [self._variable(variable) for variable in run.variables],
            "arrays": self._arrays.summaries,
            "texts": list(self._texts),
        }

    def _block(self, block: Block) -> dict[str, str]:
        layer = self.names.loop_title(block) if block.loop else ""
        return {"title": block.title, "layer": layer}

    def _variable(self, variable: Variable) -> dict[str, Any]:
        creator = variable.creator
        home = self.run.home(variable)
        return {
            "name": self.names.label(variable),
            "path": self.names.paths.get(variable),
            "kind": self.names.kinds[variable],
            "dtype": str(variable.dtype),
            "value": self._arrays.add(self.run.values[variable]),
            "grad": self._arrays.add(self.run.grads.get(variable)),
            "needsGrad": variable.requires_grad,
            "uses": self._uses[variable],
            "maker": None if home is None else self.run.actors[home if home.folded else creator],
        }

    def _fold(self, block: Block) -> dict[str, Any]:
        flows = [
            self._flow(variable, block, tally.total(), tally.count)
            for variable, tally in self.run.sent_by_fold[block].items()
        ]
        return {"steps": len(block.steps), "operations": len(block.nodes), "flows": flows}

    def _operation(self, node: FunctionNode) -> dict[str, Any]:
        run, block = self.run, self.run.block_of[node]
        out = run.output[node]
        listed = [index for index, v in enumerate(node.inputs) if v in run.variables]
        complete = len(listed) == len(node.inputs) <= FEW_INPUTS
        terms = [self._term(node.inputs[index], block) for index in listed]
        operands = terms if complete else [*terms[:1], Term("…"), *terms[1:][-1:]]
        shape = node.inputs[0].shape
        line = node.line
        told: dict[str, Any] = {
            "name": node.name,
            "out": run.variables[out],
            "label": self.names.label(out, block),
            "formula": written(node.operation, operands, shape).text,
            "inputs": [
                {"variable": run.variables[node.inputs[index]], "label": term.text}
                for index, term in zip(listed, terms)
            ],
            "unlisted": len(node.inputs) - len(listed),
            "place": self._text(_place(line)),
            "line": self._text(line.text),
            "rule": self._text(source_of(node.operation)),
        }
        if complete and all(run.values[variable].size == 1 for variable in node.inputs):
            numbers = [literal(run.values[variable]) for variable in node.inputs]
            told["worked"] = written(node.operation, numbers, shape).text

        if isinstance(node.operation, Gate):
            labels = [self._term(each, block).within(ATOM) for each in (out, *node.inputs)]
            told["formula"], told["worked"] = node.operation.formula(labels), None

        reached = [index for index in listed if run.sent[node][index] is not None]
        texts = self._rule_texts(node) if reached else {}
        told["flows"] = [
            self._flow(node.inputs[index], block, run.sent[node][index], 1) | texts[index]
            for index in reached
        ]
        return told

    def _rule_texts(self, node: FunctionNode) -> dict[int, dict[str, Any]]:
        """For each input, the rule in names and, if all are scalars, in numbers."""
        run, block = self.run, self.run.block_of[node]
        variables = [run.output[node], *node.inputs]
        arrays = [run.grads[variables[0]], *map(run.value_or_blank, variables)]
        terms = [Term("grad"), *(self._term(variable, block) for variable in variables)]
        if isinstance(node.operation, Gate):
            rules = node.operation.rules([term.within(ATOM) for term in terms[1:]])
            return {index: {"formula": rule} for index, rule in enumerate(rules)}
        transcript = Transcript(node.operation, arrays)
        formulas = transcript.formulas(terms)
        worked: list[str | None] = [None] * len(formulas)
        if all(array.size == 1 for array in arrays):
            worked = transcript.formulas([literal(array) for array in arrays])
        return {
            index: {
                "formula": formula,
                "worked": numbers,
                "summed": transcript.was_broadcast(index),
            }
            for index, (formula, numbers) in enumerate(zip(formulas, worked))
        }

    def _flow(self, variable: Variable, block: Block, grad: Any, count: int) -> dict[str, Any]:
        """`grad` on its way to `variable`, and the sum that it joins."""
        tally = self._sums[variable]
        before = self._arrays.add(tally.total())
        tally.add(grad, count)
        # The finished sum is the engine's own, which may have added in another order.
        finished = tally.count == self._uses[variable]
        return {
            "variable": self.run.variables[variable],
            "label": self.names.label(variable, block),
            "sent": self._arrays.add(grad),
            "before": before,
            "sum": self._arrays.add(self.run.grads[variable] if finished else tally.total()),
            "count": tally.count,
        }

    def _term(self, variable: Variable, block: Block) -> Term:
        if variable not in self.run.variables:
            return Term("…")
        if self.names.kinds[variable] == "constant":
            return literal(self.run.values[variable])
        return Term(self.names.label(variable, block))

    def _text(self, text: str) -> int:
        return self._texts.setdefault(text, len(self._texts))


def _place(line: Line) -> str:
    """Where a line is, without the user's directories. A notebook cell's file is only a number."""
    path = Path(line.filename)
    return (
        f"line {line.number} of its cell" if path.stem.isdigit() else f"{path.name}:{line.number}"
    )
