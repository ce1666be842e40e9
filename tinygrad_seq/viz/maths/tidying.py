"""Shorter ways to write the same values. Each rule looks at one expression and its operands."""

from __future__ import annotations

import numpy as np

from tinygrad_seq.viz.maths.contractions import as_einsum
from tinygrad_seq.viz.maths.expression import Expression, behind, number
from tinygrad_seq.viz.maths.writing import RELATIONS

ARITHMETIC = ("add", "subtract", "multiply", "divide", "where", "maximum", "minimum")


def tidy(roots: list[Expression]) -> None:
    """Rewrite, in place, all that is behind `roots`."""
    for expression in reversed(behind(roots)):
        as_einsum(expression)
    for expression in behind(roots):
        expression.operands = [_seen_through(each) for each in expression.operands]
        _simplify(expression)


def _simplify(expression: Expression) -> None:
    while any(rule(expression) for rule in _RULES):
        pass


def _seen_through(operand: Expression) -> Expression:
    if not operand.is_a("identity"):
        return operand
    (inner,) = operand.operands
    inner.hint = inner.hint or operand.hint
    inner.gradient_of = operand.gradient_of or inner.gradient_of
    return inner


def _drop_what_changes_nothing(e: Expression) -> bool:
    if not e.operands:
        return False
    first = e.operands[0]
    if e.kind == "reshape" and first.is_a("reshape"):
        e.operands = first.operands[:]
        return True
    idle = (
        e.kind in ("stop_gradient", "check_index")
        or (e.kind == "reshape" and e.shape == first.shape)
        or (e.kind == "astype" and np.can_cast(first.value.dtype, e.value.dtype, "same_kind"))
        or (e.kind == "power" and e.settings["exponent"] == 1)
    )
    if e.kind == "multiply" and first.is_number(1):
        first = e.operands[1]
        idle = e.shape == first.shape
    if idle:
        e.become("identity", first)
    return idle


def _drop_a_broadcast(e: Expression) -> bool:
    """Arithmetic broadcasts by itself."""
    if e.kind in ARITHMETIC or e.kind in RELATIONS:
        for index, operand in enumerate(e.operands):
            if operand.is_a("broadcast_to"):
                operands = [*e.operands[:index], operand.operands[0], *e.operands[index + 1 :]]
                if np.broadcast_shapes(*(each.shape for each in operands)) == e.shape:
                    e.operands = operands
                    return True
    return False


def _keep_the_summed_axes(e: Expression) -> bool:
    if e.kind != "reshape" or not (total := e.operands[0]).is_a("sum"):
        return False
    axes, (terms,) = total.settings["axes"], total.operands
    if e.shape != tuple(1 if axis in axes else size for axis, size in enumerate(terms.shape)):
        return False
    e.become("sum", terms, axes=axes, keepdims=True)
    return True


def _move_a_sign_outward(e: Expression) -> bool:
    negated = [each.is_a("negative") for each in e.operands]
    if not any(negated):
        return False
    bare = [each.operands[0] if sign else each for each, sign in zip(e.operands, negated)]
    if e.kind == "negative":
        e.become("identity", *bare)
    elif e.kind in ("add", "subtract") and negated[1]:
        e.become("subtract" if e.kind == "add" else "add", e.operands[0], bare[1])
    elif e.kind == "add":
        e.become("subtract", bare[1], bare[0])
    elif e.kind in ("multiply", "divide", "matmul", "sum", "reshape"):
        inner = Expression(e.kind, e.value, bare, settings=e.settings)
        _simplify(inner)
        e.become("identity" if sum(negated) == 2 else "negative", inner)
    else:
        return False
    return True


def _shorten_a_product(e: Expression) -> bool:
    if e.kind != "multiply":
        return False
    left, right = e.operands
    if left is right:
        e.become("power", left, exponent=2)
    elif right.is_a("divide") and right.operands[0].is_number(1):
        e.become("divide", left, right.operands[1])
    elif right.is_a("number") and not left.is_a("number"):
        e.operands = [right, left]
    else:
        return False
    return True


def _subtract_a_negative_number(e: Expression) -> bool:
    if e.kind != "add" or not e.operands[1].is_a("number"):
        return False
    if e.operands[1].value < 0:
        e.become("subtract", e.operands[0], number(-e.operands[1].value))
    return e.kind == "subtract"


def _join_side_by_side(e: Expression) -> bool:
    if e.kind != "assemble" or (axis := e.operation.tiled_axis()) is None:
        return False
    parts = [window[axis] for window in e.settings["windows"]]
    if len(set(map(type, parts))) > 1:
        return False
    stacked = isinstance(parts[0], int)
    order = sorted(range(len(parts)), key=lambda n: parts[n] if stacked else parts[n].start)
    e.become("stack" if stacked else "concatenate", *(e.operands[n] for n in order), axis=axis)
    return True


def _find_a_flip(e: Expression) -> bool:
    if e.kind != "slice" or e.shape != e.operands[0].shape:
        return False
    axes = tuple(axis for axis, part in enumerate(e.settings["window"]) if part.step < 0)
    e.become("flip" if axes else "identity", *e.operands, axes=axes)
    return True


_RULES = (
    _drop_what_changes_nothing,
    _drop_a_broadcast,
    _keep_the_summed_axes,
    _move_a_sign_outward,
    _shorten_a_product,
    _subtract_a_negative_number,
    _join_side_by_side,
    _find_a_flip,
)
