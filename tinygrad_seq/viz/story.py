"""What the page says at each step of the walk, as data for its script.

An actor is a shown operation or a run of folded steps. The walk visits each once going forward, and
once coming back. Variables, arrays and texts are listed once, and referred to by number.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.autograd.place import Line
from tinygrad_seq.viz.arrays import Arrays, norm, real_part
from tinygrad_seq.viz.digits import enough_digits
from tinygrad_seq.viz.gate import Gate
from tinygrad_seq.viz.names import Names
from tinygrad_seq.viz.notation import ATOM, Term, literal, signed, written
from tinygrad_seq.viz.padding import padding_note
from tinygrad_seq.viz.replay import FEW_INPUTS
from tinygrad_seq.viz.rules import Transcript, source_of
from tinygrad_seq.viz.run import Run, Tally
from tinygrad_seq.viz.timeline import Block


class Story:
    """The walk through `run`. It adds its arrays to `arrays`, and its longer texts to `texts`."""

    def __init__(self, run: Run, names: Names, arrays: Arrays, texts: dict[str, int]) -> None:
        self.run, self.names, self.arrays, self.texts = run, names, arrays, texts
        self._sums = {variable: Tally(variable) for variable in run.variables}
        self._waiting = set(map(run.padding.source, run.padding.sources))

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
        }

    def _block(self, block: Block) -> dict[str, Any]:
        layer = self.names.loop_title(block) if block.loop else ""
        padding = padding_note(block.loop, block.steps)
        return {"title": block.title, "layer": layer, "padding": padding}

    def _variable(self, variable: Variable) -> dict[str, Any]:
        creator = variable.creator
        home = self.run.home(variable)
        return {
            "name": self.names.label(variable),
            "path": self.names.paths.get(variable),
            "kind": self.names.kinds[variable],
            "dtype": str(variable.dtype),
            "digits": self.names.digits[variable],
            "value": self._value(variable),
            "grad": self._grad(variable),
            "needsGrad": variable.requires_grad,
            "uses": self.run.uses[variable],
            "maker": None if home is None else self.run.actors[home if home.folded else creator],
        }

    def _value(self, variable: Variable) -> int | None:
        return self.arrays.add(self.run.values[variable], self.run.padding.of(variable))

    def _grad(self, variable: Variable) -> int | None:
        return self.arrays.add(self.run.grads.get(variable), self.run.padding.of(variable))

    def _read(self, node: FunctionNode, index: int) -> int | None:
        """The value of an input, as `node` read it."""
        variable, padding = self.run.as_read(node, index)
        if variable not in self.run.values:  # a stack keeps nothing of folded steps
            return self._value(node.inputs[index])
        return self.arrays.add(self.run.values[variable], padding)

    def _fold(self, block: Block) -> dict[str, Any]:
        flows = [
            self._sum(variable, block, tally.total(), tally.count)
            | {"sent": self.arrays.add(tally.total())}
            for variable, tally in self.run.sent_by_fold[block].items()
            if variable in self.run.variables
        ]
        return {"steps": len(block.steps), "operations": len(block.nodes), "flows": flows}

    def _operation(self, node: FunctionNode) -> dict[str, Any]:
        run, block = self.run, self.run.block_of[node]
        out = run.output[node]
        listed = [index for index, v in enumerate(node.inputs) if v in run.variables]
        complete = len(listed) == len(node.inputs) <= FEW_INPUTS
        terms = [self._term(node.inputs[index], block) for index in listed]
        line = node.line
        told: dict[str, Any] = {
            "name": node.name,
            "out": run.variables[out],
            "label": self.names.label(out, block),
            "formula": self._formula(node, terms),
            "inputs": [
                {
                    "variable": run.variables[node.inputs[index]],
                    "label": term.text,
                    "value": self._read(node, index),
                }
                for index, term in zip(listed, terms)
            ],
            "unlisted": len(node.inputs) - len(listed),
            "place": self._text(place_of(line)),
            "line": self._text(line.text),
            "rule": self._text(source_of(node.operation)),
        }
        if complete and self._is_worked(node.inputs):
            numbers = [literal(run.values[v], self.names.digits[v]) for v in node.inputs]
            told["worked"] = self._formula(node, numbers)

        if isinstance(node.operation, Gate):
            labels = [self._term(each, block).within(ATOM) for each in (out, *node.inputs)]
            told["formula"], told["worked"] = node.operation.formula(labels), None

        reached = [index for index in listed if run.sent[node][index] is not None]
        texts = self._rule_texts(node) if reached else {}
        told["flows"] = [texts[index] | self._flow(node, index) for index in reached]
        return told

    def _formula(self, node: FunctionNode, terms: list[Term]) -> str:
        if not len(terms) == len(node.inputs) <= FEW_INPUTS:
            terms = [*terms[:1], Term("…"), *terms[1:][-1:]]
        return written(node.operation, terms, node.inputs[0].shape).text

    def _is_worked(self, variables: list[Variable]) -> bool:
        """Whether a formula of `variables` is also given with their numbers in it."""
        return all(v in self.run.values and self.run.values[v].size == 1 for v in variables)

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
        for index, sent in enumerate(run.sent[node] if self._is_worked(variables) else ()):
            if formulas[index] and sent is not None:
                digits = enough_digits(functools.partial(transcript.compute, index), arrays, sent)
                worked[index] = transcript.formulas([literal(a, digits) for a in arrays])[index]
        return {
            index: {
                "formula": formula,
                "worked": numbers,
                "summed": transcript.was_broadcast(index),
            }
            for index, (formula, numbers) in enumerate(zip(formulas, worked))
        }

    def _flow(self, node: FunctionNode, index: int) -> dict[str, Any]:
        """What the rule of `node` sends to one input."""
        grad, (_, padding) = self.run.sent[node][index], self.run.as_read(node, index)
        flow = self._sum(node.inputs[index], self.run.block_of[node], grad, 1)
        return flow | {"sent": self.arrays.add(grad, padding)}

    def _sum(self, variable: Variable, block: Block, grad: Any, count: int) -> dict[str, Any]:
        """The sum that `grad` joins at `variable`."""
        tally, padding = self._sums[variable], self.run.padding.of(variable)
        before = self.arrays.add(tally.total(), padding)
        total = tally.add(grad, count).total()
        flow = {
            "variable": self.run.variables[variable],
            "label": self.names.label(variable, block),
            "before": before,
            "count": tally.count,
        }
        if tally.count == self.run.uses[variable] and variable in self.run.grads:
            # The finished sum is the engine's own, which may have added in another order.
            of_uses, total = total, self.run.grads[variable]
            # It also has what later steps sent to the rows of a state that waited for them.
            if variable in self._waiting:
                rest = real_part(np.subtract(total, of_uses), padding)
                flow["carried"] = norm(rest) > 1e-3 * norm(real_part(total, padding))
        return flow | {"sum": self.arrays.add(total, padding)}

    def _term(self, variable: Variable, block: Block) -> Term:
        if variable not in self.run.variables:
            return Term("…")
        if self.names.kinds[variable] == "constant":
            return signed(self.names.label(variable))
        return Term(self.names.label(variable, block))

    def _text(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))


def place_of(line: Line) -> str:
    """Where a line is, without the user's directories. A notebook cell's file is only a number."""
    path = Path(line.filename)
    return (
        f"line {line.number} of its cell" if path.stem.isdigit() else f"{path.name}:{line.number}"
    )
