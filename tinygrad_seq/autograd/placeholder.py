"""What a Tensor holds in place of an array while a step is being traced."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import numpy as np

from tinygrad_seq.errors import CompileError


class Placeholder:
    """A shape and a dtype with no numbers. Asking for the numbers ends the attempt to compile."""

    __slots__ = ("dtype", "shape", "trace")

    shape: tuple[int, ...]
    dtype: np.dtype
    trace: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def refuse(self, action: str, remedy: str) -> NoReturn:
        """Raise, because `action` needs numbers."""
        if self.trace is None or self.trace.finished:
            raise CompileError(
                "this tensor was made while a step was being traced for compilation, so it has no "
                "values. Return it from the step, collect it with ts.record, or pass compile=False."
            )
        self.trace.refuse(action, remedy)
        raise AssertionError("refuse always raises")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        self.refuse(
            "reads a tensor's values in Python",
            "keep them in tensors: use ts.where in place of `if`, and ts operations in place of "
            ".item(), .numpy() and other libraries",
        )
