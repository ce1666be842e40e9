"""Formulas that treat each row, or each element, by itself.

On large tensors NumPy would pass through memory once for each operation of such a formula. The
compiler can run it in one pass instead. It lives above this package, so it is plugged in here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.native.thresholds import LARGE

# Takes tensors, and returns one tensor or a tuple of them. It is pure, and closes over nothing that
# needs a gradient.
Formula = Callable[..., Any]

# `accelerator(formula, tensors, leading, width)` returns the formula's result, or None to decline.
accelerator: Callable[[Formula, Sequence[Tensor], int, int | None], Any] | None = None


def by_rows(formula: Formula, tensors: Sequence[Tensor], leading: int) -> Any:
    """`formula(*tensors)`, where it does the same at each position of the `leading` first axes."""
    if accelerator and tensors[0].array.size >= LARGE and leading:
        result = accelerator(formula, tensors, leading, None)
        if result is not None:
            return result
    return formula(*tensors)


def by_elements(formula: Formula, tensors: Sequence[Tensor]) -> Any:
    """`formula(*tensors)`, where it is elementwise and the tensors have one shape."""
    first = tensors[0].array
    if accelerator and first.size >= LARGE:
        # Rows of a power of two, where possible, so that few shapes need code of their own.
        width = math.gcd(first.size, 256)
        if width < 32:
            return by_rows(formula, tensors, first.ndim - 1)
        result = accelerator(formula, tensors, first.ndim, width)
        if result is not None:
            return result
    return formula(*tensors)
