"""The sizes, shape checks and initial weights that the cells share, apart from their equations."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import tinygrad_seq as ts
from tinygrad_seq import nn

Pair = tuple[ts.Tensor, ts.Tensor]


class SizedCell(nn.Cell):
    """A cell that knows its sizes, and so can explain an input of the wrong shape."""

    def __init__(self, n_in: int, n_hidden: int) -> None:
        self.input_size = self.checked_size("n_in", n_in)
        self.hidden_size = self.checked_size("n_hidden", n_hidden)

    def checked_size(self, name: str, size: int, divides: int = 0) -> int:
        """Return `size`, which must be a positive integer and a divisor of `divides`."""
        if not isinstance(size, Integral) or size is True or size < 1 or divides % size:
            also = f" that divides n_hidden ({divides})" if divides else ""
            raise ValueError(
                f"{type(self).__name__} expected a positive integer{also} for {name}, "
                f"but got {size!r}"
            )
        return int(size)

    def require_numbers(self, **numbers: float) -> None:
        """Refuse True and False, which in PyTorch's cells would be the argument `bias`."""
        for name, number in numbers.items():
            if isinstance(number, bool):
                raise TypeError(
                    f"{type(self).__name__} expected a number for {name}, but got {number}. It "
                    "has no argument bias."
                )

    def require_function(self, name: str, function: Any) -> None:
        """Refuse an activation that cannot be called, such as its name."""
        if not callable(function):
            raise TypeError(
                f"{type(self).__name__} expected a function such as ts.relu for {name}, but got "
                f"{function!r}"
            )

    def weights(self, *shape: int) -> nn.Parameter:
        """A new parameter, uniform within ±1/√n_hidden like those of the classic cells."""
        bound = self.hidden_size**-0.5
        return nn.Parameter(nn.init.uniform(shape, -bound, bound))

    def zero_pair(self, batch_size: int) -> Pair:
        """Two parts of a state, each zeros of (batch, n_hidden)."""
        return super().initial_state(batch_size), super().initial_state(batch_size)

    def check_step(self, x: Any, state: Any) -> None:
        self.check_input(x, ("batch",))

    def check_sequence(self, xs: Any) -> None:
        self.check_input(xs, ("time", "batch"))

    def check_input(self, x: Any, leading: tuple[str, ...]) -> None:
        """Raise unless `x` has the `leading` axes and then n_in features."""
        if not isinstance(x, ts.Tensor) or x.shape[len(leading) :] != (self.input_size,):
            raise ValueError(
                f"{type(self).__name__} expected an input of shape ({', '.join(leading)}, "
                f"{self.input_size}), but got {getattr(x, 'shape', type(x).__name__)}. Pass one "
                "array with those axes, even for a batch of one, or build the cell with the "
                "input's number of features."
            )

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"
