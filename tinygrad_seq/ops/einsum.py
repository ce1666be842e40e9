"""Einstein summation, built from transposes, sums and matrix products."""

from __future__ import annotations

import functools
import math
import re
from typing import Any

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.ops.convert import SINGLE, is_half, promote_all
from tinygrad_seq.ops.shape import moveaxis

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
# A tensor, with a letter for each of its axes.
Labelled = tuple[Tensor, str]


def einsum(subscripts: str, *operands: Any) -> Tensor:
    """Multiply and sum over named axes, as in `einsum("bhij,bhj->bhi", memory, query)`."""
    tensors = promote_all(operands)
    if tensors and tensors[0].dtype.kind == "f" and is_half(tensors[0]):
        wide = [tensor.astype(SINGLE) for tensor in tensors]
        return einsum(subscripts, *wide).astype(tensors[0].dtype)
    terms, result = _parse(subscripts, tuple(tensor.ndim for tensor in tensors))
    sizes = _sizes(subscripts, terms, tensors)
    pending = [_simplified(tensor, term, sizes) for tensor, term in zip(tensors, terms)]
    while len(pending) > 1:
        first = pending.pop(0)
        # The partner that shares the most letters keeps the intermediate result small.
        partner = max(range(len(pending)), key=lambda n: len(set(first[1]) & set(pending[n][1])))
        second = pending.pop(partner)
        keep = result + "".join(term for _, term in pending)
        pending.insert(
            0, _contract(_summed(first, keep + second[1]), _summed(second, keep + first[1]), keep)
        )
    return _arranged(_summed(pending[0], result), result)


@functools.lru_cache(maxsize=256)
def _parse(subscripts: str, ranks: tuple[int, ...]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with `...` spelled out."""
    spec = subscripts.replace(" ", "")
    inputs, arrow, result = spec.partition("->")
    terms = inputs.split(",")
    if len(terms) != len(ranks) or not all(re.fullmatch(_TERM, t) for t in [*terms, result]):
        raise ValueError(
            f'einsum expected subscripts like "ij,jk->ik" for {len(ranks)} operand(s), '
            f"but got {subscripts!r}"
        )
    unnamed = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    for term, rank, count in zip(terms, ranks, unnamed):
        if count < 0 or (count and "..." not in term):
            raise ValueError(
                f"einsum expected a letter for each of an operand's {rank} axes, but got {term!r}"
            )
    spare = "".join(chr(ord("α") + n) for n in range(max(unnamed)))
    terms = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, unnamed)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    result = result.replace("...", spare)
    if len(set(result)) != len(result) or not set(spare) <= set(result) <= set("".join(terms)):
        raise ValueError(
            f"einsum expected a result made of different letters of the operands, and `...` if "
            f"they have it, but got {subscripts!r}"
        )
    return terms, result


def _sizes(subscripts: str, terms: list[str], tensors: list[Tensor]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for term, tensor in zip(terms, tensors):
        for letter, size in zip(term, tensor.shape):
            if sizes.get(letter, 1) == 1:
                sizes[letter] = size
            if size not in (1, sizes[letter]) or size != tensor.shape[term.index(letter)]:
                shapes = ", ".join(str(each.shape) for each in tensors)
                raise ValueError(
                    f"einsum {subscripts!r} expected one size for each letter, but got shapes "
                    f"{shapes}; check axis {letter if letter.isascii() else '...'}"
                )
    return sizes


def _simplified(tensor: Tensor, term: str, sizes: dict[str, int]) -> Labelled:
    """Take the diagonal for a repeated letter, and drop the axes that only broadcast."""
    for letter in dict.fromkeys(term):
        while term.count(letter) > 1:
            first, last = term.index(letter), term.rindex(letter)
            positions = np.arange(tensor.shape[first])
            tensor = moveaxis(tensor, (first, last), (-2, -1))[..., positions, positions]
            term = term[:first] + term[first + 1 : last] + term[last + 1 :] + letter
    kept = "".join(letter for letter, size in zip(term, tensor.shape) if size == sizes[letter])
    return tensor.reshape([sizes[letter] for letter in kept]), kept


def _summed(operand: Labelled, keep: str) -> Labelled:
    tensor, term = operand
    axes = tuple(axis for axis, letter in enumerate(term) if letter not in keep)
    if not axes:
        return operand
    return tensor.sum(axes).astype(tensor.dtype), "".join(c for c in term if c in keep)


def _arranged(operand: Labelled, letters: str) -> Tensor:
    """The operand with an axis for each of `letters`, of size 1 where it has none."""
    tensor, term = operand
    shape = [tensor.shape[term.index(c)] if c in term else 1 for c in letters]
    return tensor.transpose([term.index(c) for c in letters if c in term]).reshape(shape)


def _contract(a: Labelled, b: Labelled, keep: str) -> Labelled:
    """Multiply two operands, and sum over the letters that are not in `keep`."""
    inner = "".join(c for c in a[1] if c not in keep)
    shared = "".join(c for c in a[1] if c in b[1] and c in keep)
    left = "".join(c for c in a[1] if c not in b[1])
    right = "".join(c for c in b[1] if c not in a[1])
    if not inner:
        letters = a[1] + right
        return _arranged(a, letters) * _arranged(b, letters), letters

    # Free axes are never merged, so that the compiler can follow the batch axis through.
    leading = shared + left[:-1] + right[:-1]
    row, column = left[-1:] or "_", right[-1:] or "_"
    x = _arranged(a, leading + row + inner)
    y = _arranged(b, (leading if shared or right[:-1] else "") + inner + column)
    depth = math.prod(x.shape[-len(inner) :])
    x = x.reshape(*x.shape[: -len(inner)], depth)
    y = y.reshape(*y.shape[: -len(inner) - 1], depth, y.shape[-1])
    product, letters = x @ y, leading + row + column
    shape = [size for letter, size in zip(letters, product.shape) if letter != "_"]
    return product.reshape(shape), letters.replace("_", "")
