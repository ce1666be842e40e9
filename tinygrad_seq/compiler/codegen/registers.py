"""Keeping a small step's values in registers, while one thread takes a single row through time.

Such a row waits for its own state at every step. Through memory, and a masked store at that, the
wait is several times longer than the arithmetic. So here each buffer is a variable on the stack,
which LLVM puts in a register.
"""

from __future__ import annotations

from typing import Any

from tinygrad_seq.compiler.loops.hoisting import Phases
from tinygrad_seq.compiler.loops.kernels import InnerLoop, Statement, buffers_of
from tinygrad_seq.compiler.loops.layout import kernels_of
from tinygrad_seq.compiler.loops.views import Buffer, Space
from tinygrad_seq.native.llvm_ir import Function
from tinygrad_seq.native.values import Register

_MOST_KERNELS = 150  # they are compiled twice, for one row and for several
_OWN = (Space.STATE, Space.NEXT, Space.SLOT, Space.SCRATCH, Space.SUM)


def fit_in_registers(phases: Phases, vector_bytes: int) -> bool:
    """Whether a step has no matmul, and no value of its own that is larger than a vector."""
    kernels = list(kernels_of(phases))
    buffers = [each for kernel in kernels for each in buffers_of(kernel) if each.space in _OWN]
    return (
        len(kernels) <= _MOST_KERNELS
        and all(isinstance(each, (Statement, InnerLoop)) for each in kernels)
        and any(each.space is Space.STATE for each in buffers)
        and all(each.nbytes <= vector_bytes for each in buffers)
    )


class Registers:
    """A variable for each of the loop's own buffers, with room to read a whole vector anywhere."""

    def __init__(self, code: Function) -> None:
        self.code, self.size = code, 2 * code.module.target.vector_bytes
        self.variables: dict[tuple[Space, int], Register] = {}

    def __contains__(self, buffer: Any) -> bool:
        return buffer.space in _OWN

    def __getitem__(self, buffer: Buffer) -> Register:
        place = buffer.space, buffer.offset  # a temporary may live in the next state's place
        if place not in self.variables:
            self.variables[place] = self.code.allocate(f"[{self.size} x i8], align 64")
        return self.variables[place]
