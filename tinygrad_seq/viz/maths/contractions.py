"""Finding the einsum in a product of transposed and reshaped operands.

reshape(m @ reshape(q, (2, 4, 1)), (2, 5))   →   einsum("bij,bj->bi", m, q)
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tinygrad_seq.autograd.operation import Shape
from tinygrad_seq.viz.maths.expression import Expression

LETTERS = "bijklmnpqrstuvwxyzacdefgh"

Labels = list[int | None]  # one for each axis; None for an axis of size 1


def as_einsum(expression: Expression) -> None:
    """Rewrite `expression` if it is such a product, with views or a sum on top."""
    fresh = itertools.count()
    result = _labelled(expression.shape, fresh)
    product, labels, summed = expression, result, False
    while product is expression or product.symbol is None:
        if product.kind == "sum":
            labels, summed = _before_sum(product, labels, fresh), True
        elif (inner := _before_view(product, labels)) is not None:
            labels = inner
        else:
            break
        product = product.operands[0]
    else:
        return
    if product.kind not in ("matmul", "multiply") or len(labels) < 3:
        return

    wanted = [labels, labels]
    if product.kind == "matmul":
        *leading, row, column = labels
        depth = next(fresh)
        wanted = [[*leading, row, depth], [*leading, depth, column]]
    cores, terms = zip(*map(_without_views, product.operands, wanted))
    viewed = sum(core is not operand for core, operand in zip(cores, product.operands))
    # A product with one broadcast operand reads well as it is.
    enough = 1 if summed or product.kind == "matmul" else 2
    if viewed >= enough and result.count(None) <= max(term.count(None) for term in terms):
        left, right, out = _spelled([*terms, result])
        expression.become("einsum", *cores, subscripts=f"{left},{right}->{out}")


def _labelled(shape: Shape, fresh: Iterator[int]) -> Labels:
    return [None if size == 1 else next(fresh) for size in shape]


def _before_view(view: Expression, labels: Labels) -> Labels | None:
    """The labels of its operand, if it only moves axes, or adds and drops those of size 1."""
    if view.kind == "transpose":
        return [labels[view.settings["axes"].index(axis)] for axis in range(len(labels))]
    if view.kind not in ("reshape", "identity"):
        return None
    shape = view.operands[0].shape
    if [size for size in shape if size != 1] != [size for size in view.shape if size != 1]:
        return None
    return _labelled(shape, (label for label in labels if label is not None))


def _before_sum(total: Expression, labels: Labels, fresh: Iterator[int]) -> Labels:
    kept = (label for label in labels if label is not None)
    return [
        None if size == 1 else next(fresh if axis in total.settings["axes"] else kept)
        for axis, size in enumerate(total.operands[0].shape)
    ]


def _without_views(operand: Expression, wanted: Labels) -> tuple[Expression, Labels]:
    trailing = wanted[len(wanted) - len(operand.shape) :]
    labels = [None if size == 1 else label for size, label in zip(operand.shape, trailing)]
    while operand.symbol is None and (inner := _before_view(operand, labels)) is not None:
        operand, labels = operand.operands[0], inner
    return operand, labels


def _spelled(terms: list[Labels]) -> list[str]:
    """Axes of size 1 are matched by their order."""
    letters: dict[int, str] = {}
    words = []
    for term in terms:
        units = itertools.count(-1, -1)
        labels = [next(units) if label is None else label for label in term]
        words.append("".join(letters.setdefault(each, LETTERS[len(letters)]) for each in labels))
    return words
