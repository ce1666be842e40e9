"""`equations`, and what it returns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.autograd.mode import override
from tinygrad_seq.nn import Cell, Module, Recurrent
from tinygrad_seq.nn.arguments import cast, require_flags
from tinygrad_seq.nn.copying import independent_copy
from tinygrad_seq.ops.random import private_stream
from tinygrad_seq.tree import tree_map
from tinygrad_seq.viz.maths.blocks import Partition, move_cuts_inward, name_blocks
from tinygrad_seq.viz.maths.derivation import derive
from tinygrad_seq.viz.maths.expression import Expression, alias, behind
from tinygrad_seq.viz.maths.lines import name_the_rest
from tinygrad_seq.viz.maths.step import Step
from tinygrad_seq.viz.maths.tidying import tidy
from tinygrad_seq.viz.maths.writing import (
    Written,
    called,
    definition,
    literal,
    mention,
    side_by_side,
    word,
)

FORWARD = Written("", "")
WHERE = Written("where", r"\text{where}")
BACKWARD = Written(
    "backward (δ marks a gradient, and ⁺ what the next step sends)",
    r"\text{backward (} \delta \text{ marks a gradient, and } {}^{+}"
    r"\text{ what the next step sends)}",
)
SUMMED = Written("and summed over the steps", r"\text{and summed over the steps}")


class Equation(NamedTuple):
    left: Written
    right: Written
    sign: str = "="


class Equations:
    """A cell's equations. They display in a notebook, and print as text."""

    def __init__(self, sections: dict[Written, list[Equation]]) -> None:
        self._sections = {title: lines for title, lines in sections.items() if lines}

    def latex(self) -> str:
        """An `aligned` environment, to put in display mathematics. It needs amsmath."""
        rows: list[str] = []
        for title, lines in self._sections.items():
            if title.latex and rows:
                rows[-1] += "[1.5ex]"
                rows.append(rf"&{title.latex} \\")
            for left, right, sign in lines:
                sign = r"\mathrel{+}=" if sign == "+=" else sign
                # The braces keep a leading [ from being read as an option of the \\ before it.
                rows.append(rf"{{{left.latex}}} &{sign} {right.latex} \\")
        body = "\n".join(rows).removesuffix(r" \\")
        return f"\\begin{{aligned}}\n{body}\n\\end{{aligned}}"

    def _repr_latex_(self) -> str:
        return f"$\\displaystyle {self.latex()}$"

    def __repr__(self) -> str:
        return "\n\n".join(
            "\n".join([title.text, *(f"{a.text} {sign} {b.text}" for a, b, sign in lines)]).lstrip()
            for title, lines in self._sections.items()
        )


def equations(
    cell: Cell | Recurrent,
    example_input: Any,
    backward: bool = False,
    *,
    state: Any = None,
    context: dict[str, Any] | None = None,
) -> Equations:
    """Write a cell's equations from its graph: a line for each named value and part of the state.

    The cell runs once, as a copy, and draws nothing from `ts.random`'s stream.

    Args:
        cell: an `nn.Cell`, or an `nn.Recurrent` that holds one.
        example_input: one step, (batch, ...), for a cell; a sequence for a layer.
        backward: also write one step of backpropagation through time, as the engine does it.
        state: by default `cell.initial_state(batch)`.
        context: a dict of keyword arguments for `cell.begin`.
    """
    if isinstance(cell, Recurrent):
        first = (slice(None), 0) if cell.batch_first else 0
        cell, sequence = cell.cell, cast(example_input, None)
        example_input = tree_map(lambda each: each[first], sequence)
    if not isinstance(cell, Cell):
        inside = cell.named_modules() if isinstance(cell, Module) else []
        paths = [path for path, each in inside if isinstance(each, Cell)]
        raise TypeError(
            f"equations expected an nn.Cell, such as nn.GRUCell(3, 4), but got "
            f"{cell if isinstance(cell, type) else type(cell).__name__}."
            + f" Pass one of its cells, which are at {', '.join(paths)}."
            * bool(paths)
        )
    require_flags("equations", backward=backward)
    with override(recording=True, observers=()), private_stream(0), np.errstate(all="ignore"):
        step = Step(independent_copy(cell), example_input, state, context)
        return Equations(_sections(step, backward))


def _sections(step: Step, backward: bool) -> dict[Written, list[Equation]]:
    forward = step.results
    move_cuts_inward(forward)
    partitions = name_blocks(forward, step.vocabulary)
    weights = [each for each in partitions if each.whole.is_parameter]
    passed, collected = _gradients(step, weights) if backward else ([], [])
    tidy(forward + passed + collected)

    # Forward is written first, so that it reads the same with and without backward.
    written = {block for each in weights for block in each.blocks}
    name_the_rest(forward, [], step.vocabulary)
    _mark_time(forward, step)
    sections = {FORWARD: list(_lines(forward, partitions, written))}

    name_the_rest(forward, passed + collected, step.vocabulary)
    _mark_time(forward + passed + [each.operands[0] for each in collected], step)
    constants = [
        Equation(mention(each), called("constant", [*map(literal, each.shape)]))
        for each in step.unexplained
    ]
    return sections | {
        WHERE: [*map(_cut, weights), *constants, *_lines(forward, [], written)],
        BACKWARD: list(_lines(passed, [], written)),
        SUMMED: list(_lines(collected, [], written, "+=")),
    }


def _gradients(step: Step, weights: list[Partition]) -> tuple[list[Expression], list[Expression]]:
    """The gradients that the step passes on, and its terms for those that all steps share."""
    seeds = []
    for each in step.outputs + step.state:
        assert each.symbol is not None
        symbol = each.symbol.gradient(from_next_step=each in step.state)
        seeds.append((each, Expression("given", np.ones_like(each.value), symbol=symbol)))
    blocks = {each.whole: each.blocks for each in weights}
    gradients = derive(step.results, seeds, {block for each in weights for block in each.blocks})

    def named(values: list[Expression]) -> Iterator[Expression]:
        for each in values:
            if each.symbol and (gradient := gradients.get(each)):
                if gradient.symbol or not gradient.operands:
                    gradient = alias(gradient, each.symbol.gradient())
                gradient.symbol, gradient.gradient_of = each.symbol.gradient(), each
                yield gradient

    shared = [block for each in step.shared for block in blocks.get(each, [each])]
    computed = [each for each in behind(step.results) if each.operands][::-1]
    computed = [each for each in computed if each not in shared + step.outputs]
    passed = list(named(computed + step.inputs + step.old_state))
    # A term of a sum over steps is not the gradient of the same name, so nothing may refer to it.
    collected = [
        alias(gradients[each], each.symbol.gradient())
        for each in shared
        if each.symbol and each in gradients
    ]
    return passed, collected


def _mark_time(roots: list[Expression], step: Step) -> None:
    """Put a t on each name whose value changes from step to step."""
    fixed = set(step.shared)
    for each in behind(roots):
        if each.kind == "number" or (each.operands and fixed.issuperset(each.operands)):
            fixed.add(each)
        is_fixed = each in fixed and each not in step.state
        of_fixed = each.symbol and each.symbol.is_gradient and each.gradient_of in fixed
        if each.symbol and each.symbol.step is None and not (is_fixed or of_fixed):
            each.symbol.step = 0


def _lines(
    roots: list[Expression], partitions: list[Partition], written: set[Expression], sign: str = "="
) -> Iterator[Equation]:
    """A line for each name behind `roots` that is not in `written` yet, after those it needs."""
    cuts = {each.whole: each for each in partitions if not each.whole.is_parameter}
    for each in behind(roots):
        if each.symbol and each.kind != "given" and each not in written:
            written.add(each)
            yield Equation(mention(each), definition(each), sign if each in roots else "=")
        if each in cuts:
            written.update(cuts[each].blocks)
            yield _cut(cuts[each])


def _cut(partition: Partition) -> Equation:
    whole = mention(partition.whole)
    if len({block.shape for block in partition.blocks}) > 1:
        ends = np.cumsum([block.shape[-1] for block in partition.blocks[:-1]])
        whole = called("split", [whole, word(str(ends.tolist()))])
    blocks = side_by_side([mention(block) for block in partition.blocks])
    return Equation(whole, blocks) if partition.whole.is_parameter else Equation(blocks, whole)
