"""The generated LU has the very bits of the one in NumPy, though it works in another order."""

import numpy as np
import pytest

from tinygrad_seq.native import linear_algebra, memory
from tinygrad_seq.native.arrays import Array
from tinygrad_seq.native.jit import MachineCode
from tinygrad_seq.native.llvm_ir import Module
from tinygrad_seq.native.target import host
from tinygrad_seq.native.values import POINTER
from tinygrad_seq.ops import elimination


@pytest.mark.parametrize("size", [1, 3, 4, 5, 8, 9, 21])
def test_lu_repeats_plain_elimination(size):
    work = np.ones((size + 2, linear_algebra.padded_width(size, np.dtype(float))))
    code = (module := Module(host())).function("lu", POINTER)
    x = Array(code.parameters[0], work.dtype, work.shape, (work.shape[1], 1))
    linear_algebra.lu(code, x, elimination.NOISE)
    machine_code = MachineCode(str(module))

    good, infinite = np.random.default_rng(0).normal(size=(2, size, size))
    infinite[:, 0], infinite[0, -1] = 0, np.inf  # the row of a pivot of 0 must reach no other
    for matrix in good, infinite:
        work[:size, :size] = matrix
        machine_code.function("lu")(memory.address(work))
        with np.errstate(invalid="ignore"):
            expected = elimination._lu(matrix)
        np.testing.assert_array_equal(work[:size, :size], expected[0])
        np.testing.assert_array_equal(work[size, :size], expected[1])
