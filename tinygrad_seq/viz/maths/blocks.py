"""Giving each gate its own weights.

A cell computes all of its gates in one product, and splits the result. A textbook writes a product
for each. So a cut moves inward until it reaches the parameters:

    (x W + b)[:, 0:4]   →   x W[:, 0:4] + b[0:4]   →   x W_i + b_i
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tinygrad_seq.ops.slicing import Slice, window_along
from tinygrad_seq.viz.maths.expression import Expression, behind, readers_in
from tinygrad_seq.viz.maths.symbols import Vocabulary
from tinygrad_seq.viz.maths.transcriber import applied

CUTTABLE = ("add", "subtract", "multiply", "divide", "negative", "identity")


@dataclass
class Partition:
    """A value, and the blocks that lie side by side in it."""

    whole: Expression
    blocks: list[Expression]


def columns_of(expression: Expression) -> range | None:
    """The positions that it takes, if it only cuts a stretch from its operand's last axis."""
    if expression.kind != "slice":
        return None
    *others, last = expression.settings["window"]
    takes_all = others == [range(size) for size in expression.operands[0].shape[:-1]]
    return last if takes_all and isinstance(last, range) and last.step == 1 else None


def move_cuts_inward(roots: list[Expression]) -> None:
    """Rewrite each cut that can go all the way to parameters."""
    found: dict[tuple[Expression, range], Expression | None] = {}

    def cut(whole: Expression, columns: range) -> Expression | None:
        if (whole, columns) not in found:
            found[whole, columns] = moved(whole, columns)
        return found[whole, columns]

    def moved(whole: Expression, columns: range) -> Expression | None:
        take = Slice(window_along(whole.shape, len(whole.shape) - 1, columns))
        if whole.is_parameter:
            return applied(take, [whole], take.forward(whole.value))
        if whole.is_a("slice") and (outer := columns_of(whole)):
            return cut(whole.operands[0], outer[columns.start : columns.stop])
        if whole.is_a("matmul"):
            operands = [whole.operands[0], cut(whole.operands[1], columns)]
        elif whole.is_a(*CUTTABLE):
            operands = [
                each if each.shape[-1:] in ((), (1,)) else cut(each, columns)
                for each in whole.operands
            ]
        else:
            return None
        if None in operands:
            return None
        kept = [each for each in operands if each is not None]
        return Expression(whole.kind, take.forward(whole.value), kept, whole.operation)

    for expression in behind(roots):
        columns = columns_of(expression)
        if columns and (inner := cut(expression.operands[0], columns)):
            expression.become("identity", inner)


def name_blocks(roots: list[Expression], vocabulary: Vocabulary) -> list[Partition]:
    """Where a value is read only as blocks, name each after the named value that it goes into."""
    expressions = behind(roots)
    readers = readers_in(expressions)
    feeds: dict[Expression, set[Expression]] = {}
    for each in reversed(expressions):
        feeds[each] = {each} if each.symbol else set().union(*map(feeds.__getitem__, readers[each]))

    partitions = []
    for whole, blocks in readers.items():
        if whole in roots or not _lie_side_by_side(blocks, whole):
            continue
        blocks = sorted(blocks, key=lambda block: block.settings["window"][-1].start)
        whole.symbol = whole.symbol or vocabulary.claim(whole.hint, "a")
        for position, block in enumerate(blocks, 1):
            own = feeds[block].difference(*(feeds[each] for each in blocks if each is not block))
            gate = max(own, key=expressions.index).symbol if own else None
            name = f"{whole.symbol.name.rstrip('′')}_{gate.name if gate else position}"
            block.symbol = block.symbol or vocabulary.claim(name)
        partitions.append(Partition(whole, blocks))
    return partitions


def _lie_side_by_side(blocks: list[Expression], whole: Expression) -> bool:
    cuts = [columns for block in blocks if (columns := columns_of(block))]
    if len(blocks) < 2 or len(cuts) < len(blocks):
        return False
    cuts.sort(key=lambda columns: columns.start)
    return list(itertools.chain(*cuts)) == list(range(whole.shape[-1]))
