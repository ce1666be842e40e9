"""Between a tensor as the user has it, and as a loop wants it: rows first, each one contiguous."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_seq.ir.graph import Value
from tinygrad_seq.native import memory


class LayoutAdapter:
    """One of a step's tensors. `lead` is 1 for an array with a time axis in front, and otherwise 0.

    A tensor with no batch axis is the same in every row.
    """

    __slots__ = ("axis", "dtype", "is_plain", "rows", "shape")

    def __init__(self, row: Value, axis: int | None, rows: int) -> None:
        self.axis, self.rows, self.dtype = axis, rows, row.dtype
        self.is_plain = axis == 0 or rows == 1  # the two arrangements are one
        own = row.shape if axis is None else row.shape[:axis] + row.shape[axis + 1 :]
        self.shape = row.shape if rows == 1 else (rows, *own)  # the loop's

    def inward(self, array: Any, lead: int = 0) -> Any:
        """A view of the user's array in the loop's arrangement."""
        if self.is_plain:
            return array
        if self.axis is None:
            return np.broadcast_to(np.expand_dims(array, lead), array.shape[:lead] + self.shape)
        return np.moveaxis(array, lead + self.axis, lead)

    def outward(self, array: np.ndarray, lead: int = 0) -> np.ndarray:
        """A view of the loop's array in the user's arrangement."""
        if self.is_plain:
            return array
        if self.axis is None:
            return array[(slice(None),) * lead + (0, ...)]
        return np.moveaxis(array, lead, lead + self.axis)

    def gradient_inward(self, gradient: np.ndarray, lead: int = 0) -> np.ndarray:
        """`outward` read row 0 of a result with no batch axis, so only that row has a gradient."""
        if self.is_plain or self.axis is not None:
            return self.inward(gradient, lead)
        rows = memory.zeros(gradient.shape[:lead] + self.shape, self.dtype)
        self.outward(rows, lead)[...] = gradient
        return rows

    def gradient_outward(self, gradient: np.ndarray, lead: int = 0) -> np.ndarray:
        """`inward` gave every row an input with no batch axis, so their gradients add up."""
        if self.is_plain or self.axis is not None:
            return self.outward(gradient, lead)
        return gradient.sum(axis=lead)

    def readable_steps(self, array: np.ndarray) -> np.ndarray:
        """A (time, ...) array in the loop's arrangement, copied if its rows are not contiguous."""
        outer = 1 if self.rows == 1 else 2
        if array.flags.c_contiguous or array[(0,) * outer + (...,)].flags.c_contiguous:
            return array
        distinct = tuple(slice(None if stride else 1) for stride in array.strides[:outer])
        return np.broadcast_to(memory.contiguous(array[distinct]), array.shape)
