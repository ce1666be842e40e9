import numpy as np
import pytest

from tests.compiler.guard_pages import SIDES, guarded
from tinygrad_seq.native.scatter import NATIVE_SCATTER_FROM, add_rows


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("width", [1, 2, 19, 128])
def test_repeated_rows_add_up_in_order(width, dtype, side):
    random, count = np.random.default_rng(0), NATIVE_SCATTER_FROM // width + 3
    with guarded(side):
        rows = random.integers(65, size=2 * count, dtype=np.int32)[::2]
        values = random.normal(size=(width, count)).astype(dtype).T
        table, expected = np.zeros((65, width), dtype), np.zeros((65, width), dtype)
        add_rows(table, rows, values)
    np.add.at(expected, rows, values)
    np.testing.assert_array_equal(table, expected)


def test_a_row_past_the_end_is_an_error():
    rows = np.zeros(NATIVE_SCATTER_FROM, int)
    rows[-1] = 3
    with pytest.raises(IndexError):
        add_rows(np.zeros((3, 2)), rows, np.ones((NATIVE_SCATTER_FROM, 2)))
