"""Several operations as one, for `detail="gates"`, and the formulas that a picture gives of it."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.gradients import grad
from tinygrad_seq.autograd.mode import override
from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.autograd.operation import Operation, Shape, apply
from tinygrad_seq.autograd.tensor import wrap
from tinygrad_seq.viz.markup import shortened, text_width
from tinygrad_seq.viz.maths.blocks import columns_of, move_cuts_inward
from tinygrad_seq.viz.maths.derivation import derive, leaf
from tinygrad_seq.viz.maths.expression import Expression, behind, constant
from tinygrad_seq.viz.maths.lines import name_the_rest
from tinygrad_seq.viz.maths.symbols import Symbol, Vocabulary
from tinygrad_seq.viz.maths.tidying import tidy
from tinygrad_seq.viz.maths.transcriber import applied
from tinygrad_seq.viz.maths.writing import definition, mention

# A gate's formulas are written once, with a letter of this range in place of each label.
_BLANK = 0x4E00
WIDEST_CAPTION = 180.0
DEEPEST_CAPTION = 5  # operations within operations


@dataclasses.dataclass(frozen=True, repr=False)
class Gate(UserOperation):
    """A little program, whose values are numbered: inputs, then numbers, then results.

    The engine cannot see into it, and so treats it as it does a user's function.

    Attributes:
        inputs: the shape and dtype of each.
        weights: the positions of those that are parameters, which a picture leaves inside the box.
        program: each operation, with the values that it reads.
    """

    inputs: tuple[tuple[Shape, np.dtype], ...]
    weights: frozenset[int]
    numbers: tuple[np.generic, ...]
    program: tuple[tuple[Operation, tuple[int, ...]], ...]

    name = "gate"

    def run(self, values: list[Any], step: Callable[[Operation, list[Any]], Any]) -> Any:
        """The result of the program, given its inputs and numbers, and a way to take a step."""
        for operation, operands in self.program:
            values.append(step(operation, [values[index] for index in operands]))
        return values[-1]

    def forward(self, *inputs: Any) -> Any:
        return self.run([*inputs, *self.numbers], lambda operation, xs: operation.forward(*xs))

    def backward(self, arriving: Any, out: Any, *inputs: Any) -> tuple[Any, ...]:
        leaves = [leaf(each) for each in inputs]
        with override(recording=True, observers=()):
            result = self.run([*leaves, *map(wrap, self.numbers)], apply)
            found = grad(result, {n: x for n, x in enumerate(leaves) if x.requires_grad}, arriving)
        return tuple(found[n].array if n in found else None for n in range(len(inputs)))

    def formula(self, labels: Sequence[str]) -> str:
        """How the result is computed, given its label and then those of the inputs."""
        return _filled(_formula(self), labels)

    def rules(self, labels: Sequence[str]) -> list[str | None]:
        """The gradient of each input, in terms of `grad` and of such labels."""
        return [rule and _filled(rule, labels) for rule in _rules(self)]

    def caption(self, inputs: Sequence[str]) -> str:
        """What stands in the box: as much of the formula as fits."""
        labels = ["", *inputs]
        captions = [_filled(each.replace(" ∘ ", "∘"), labels) for each in _captions(self)]
        fitting = (each for each in captions if text_width(each) <= WIDEST_CAPTION)
        return shortened(next(fitting, captions[-1]), WIDEST_CAPTION)

    def expressions(self) -> tuple[Expression, list[Expression]]:
        """The result and the inputs, each with a blank for its name."""
        inputs = [
            Expression("given", np.zeros(*each), symbol=Symbol(chr(_BLANK + 1 + index)))
            for index, each in enumerate(self.inputs)
        ]
        for index, each in enumerate(inputs):
            each.is_parameter, each.needs_gradient = index in self.weights, True

        def step(operation: Operation, operands: list[Expression]) -> Expression:
            return applied(operation, operands, operation.forward(*(x.value for x in operands)))

        out = self.run([*inputs, *map(constant, self.numbers)], step)
        out.symbol = Symbol(chr(_BLANK))
        move_cuts_inward([out])
        blocks = [(e, e.operands[0]) for e in behind([out]) if e is not out and columns_of(e)]
        counts = Counter(whole for _, whole in blocks)
        for block, whole in blocks:
            if whole.is_parameter and whole.symbol and counts[whole] == 1:
                block.symbol = Symbol(f"{whole.symbol.name}_{out.symbol.name}")
        return out, inputs


def timeless(label: str, variable: Variable) -> str:
    """A label within a step, as it would be in every step: x for x[3], and h₋₁ for h[2]."""
    stem = re.sub(r"\[\d+\]$| init$", "", label)
    is_state = label.endswith(" init") or (stem != label and variable.creator is not None)
    return stem + "₋₁" * is_state


def drawn_inputs(node: FunctionNode) -> list[int]:
    """The positions of the inputs that have an edge to `node`."""
    inside = node.operation.weights if isinstance(node.operation, Gate) else ()
    return [index for index in range(len(node.inputs)) if index not in inside]


def _filled(template: str, labels: Sequence[str]) -> str:
    # A space would read as a product.
    words = [f"({label})" if " " in label else label for label in labels]
    return template.translate(dict(enumerate(words, _BLANK)))


def _with_definitions(root: Expression, known: set[Expression]) -> str:
    """The formula of `root`, and then those of the names in it that are not `known`."""
    text = mention(root).text if root in known else definition(root).text
    unknown = [e for e in behind([root], stop=known)[:-1] if e.symbol and e not in known]
    definitions = [f"{mention(each).text} = {definition(each).text}" for each in unknown]
    return f"{text} (where {'; '.join(definitions)})" if definitions else text


@functools.lru_cache(maxsize=128)
def _formula(gate: Gate) -> str:
    out, _ = gate.expressions()
    tidy([out])
    known = {each for each in behind([out]) if each.symbol and each is not out}
    name_the_rest([out], [], Vocabulary())
    return _with_definitions(out, known)


@functools.lru_cache(maxsize=128)
def _rules(gate: Gate) -> list[str | None]:
    out, inputs = gate.expressions()
    seed = Expression("given", out.value, symbol=Symbol("grad"))
    gradients = derive([out], [(out, seed)])
    rules = [gradients[each] for each in inputs if each in gradients]
    tidy([out, *rules])
    known = {each for each in behind([out, seed]) if each.symbol}
    name_the_rest([out], rules, Vocabulary())
    return [_with_definitions(gradients[x], known) if x in gradients else None for x in inputs]


@functools.lru_cache(maxsize=128)
def _captions(gate: Gate) -> list[str]:
    """The formula with ever more of it left out, starting with what the weights go into."""
    out, _ = gate.expressions()
    tidy([out])
    weighted: set[Expression] = set()
    for each in behind([out]):
        if each.is_parameter or not weighted.isdisjoint(each.operands):
            weighted.add(each)
        is_activation = len(each.operands) == 1 and getattr(each.operation, "elementwise", False)
        if is_activation and each in weighted and each.kind not in ("identity", "negative"):
            each.operands = [Expression("dots", each.value)]
            weighted.remove(each)

    def cut_below(expression: Expression, depth: int) -> Expression:
        if not expression.operands or (expression.symbol and expression is not out):
            return expression
        if depth == 0:
            return Expression("dots", expression.value)
        operands = [cut_below(each, depth - 1) for each in expression.operands]
        return dataclasses.replace(expression, operands=operands)

    return [definition(cut_below(out, depth)).text for depth in range(DEEPEST_CAPTION, 0, -1)]
