"""The tensors that training changes."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_seq.autograd.mode import thread
from tinygrad_seq.autograd.tensor import Tensor


class Parameter(Tensor):
    """A trainable tensor. A module finds these among its attributes, and names them after those.

    It copies `array`. `dtype=None` keeps a floating array's own dtype.
    """

    __slots__ = ()

    def __init__(
        self,
        array: Any,
        dtype: Any = np.float32,
        requires_grad: bool = True,
        name: str | None = None,
    ) -> None:
        if isinstance(dtype, bool):
            raise TypeError(
                f"Parameter expected a dtype second, but got {dtype}; write "
                f"nn.Parameter(values, requires_grad={dtype})"
            )
        values = array.numpy() if isinstance(array, Tensor) else array
        super().__init__(values, dtype, requires_grad, name)

    def _augmented(self, result: Tensor, operand: Any) -> Tensor:
        # A frozen parameter is updated in place too, or `cell.W -= ...` would replace it.
        if not thread.mode.recording:
            return self.assign(result)
        return super()._augmented(result, operand)


def is_parameter(tensor: Tensor) -> bool:
    """Whether a module that holds `tensor` trains it."""
    return isinstance(tensor, Parameter) or (tensor.is_tracked() and tensor.is_leaf)
