"""Which nameless values get a line of their own, and what they are called."""

from __future__ import annotations

from tinygrad_seq.viz.maths.expression import Expression, behind, readers_in
from tinygrad_seq.viz.maths.symbols import Vocabulary
from tinygrad_seq.viz.maths.transcriber import RANDOM

# A formula's length counts its operations, by the room that each takes.
LONGEST_LINE = 12
ROOM = {"identity": 0, "transpose": 0, "negative": 0, "call": 2, "einsum": 2, "where": 2}


def name_the_rest(
    forward: list[Expression], backward: list[Expression], vocabulary: Vocabulary
) -> None:
    """Name each value that several formulas share, and cut lines that are too long."""
    expressions = behind(forward + backward)
    in_forward = readers_in(behind(forward))
    chosen = _worth_a_line(expressions, in_forward)
    # A gradient is named after its value, so that needs a name too.
    values = {each: of for each in chosen if (of := each.gradient_of) and of in in_forward}
    chosen.update(values.values())

    for each in expressions:
        if each.symbol or each not in chosen:
            continue
        if each in values and (symbol := values[each].symbol):
            each.symbol = symbol.gradient()
        else:
            activation = _activation(in_forward.get(each, []))
            each.symbol = vocabulary.claim(activation, each.hint, vocabulary.numbered("u"))


def _activation(readers: list[Expression]) -> str | None:
    """`a_f`, for what goes into the σ of `f`."""
    if len(readers) != 1 or len(readers[0].operands) != 1 or not (symbol := readers[0].symbol):
        return None
    return None if symbol.name[-1].isdigit() else f"a_{symbol.name}"


def _worth_a_line(
    expressions: list[Expression], in_forward: dict[Expression, list[Expression]]
) -> set[Expression]:
    readers = readers_in(expressions)
    chosen: set[Expression] = set()

    def spelled_out(expression: Expression) -> list[Expression]:
        return [e for e in expression.operands if e.operands and not e.symbol and e not in chosen]

    def parts(expression: Expression) -> list[Expression]:
        return [part for each in spelled_out(expression) for part in (each, *parts(each))]

    def length(expression: Expression) -> int:
        return sum(ROOM.get(each.kind, 1) for each in (expression, *parts(expression)))

    for each in expressions:
        while length(each) > LONGEST_LINE:
            known = [p for p in parts(each) if length(p) and (p.hint or len(readers[p]) > 1)]
            chosen.add(max(known or spelled_out(each), key=length))
        is_repeated = length(each) > 1 and len(readers[each]) > 1
        has_own_name = each.hint and len(in_forward.get(each, [])) > 1 and length(each) > 0
        is_drawn = each.operation in RANDOM  # written twice, it would read as two draws
        if not each.symbol and (is_repeated or has_own_name or is_drawn):
            chosen.add(each)
    return chosen
