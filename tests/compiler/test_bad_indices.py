"""An index out of range raises what the plain loop raises, and touches nothing."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.compiler.agreement import assert_compiles_alike, leaf

SIZE, BATCH, PICKS = 5, 3, 17
PICKERS = {
    "embedding": lambda table, x, ids: ts.embedding(table, ids),
    "rows": lambda table, x, ids: table[ids[:, -1]],
    "elements": lambda table, x, ids: table[ids, ids % 2],
    "own_row": lambda table, x, ids: x[np.arange(BATCH), ids[:, -1]],
    "take_along_axis": lambda table, x, ids: ts.take_along_axis(x, ids, 1),
    "one_hot": lambda table, x, ids: ts.one_hot(ids, SIZE),
    "cross_entropy": lambda table, x, ids: ts.cross_entropy(x, ids[:, -1], reduction="none"),
}


@pytest.mark.parametrize("name", PICKERS)
def test_the_error_is_the_plain_loop_s_and_the_next_call_is_right(name):
    table, x = leaf(SIZE, 19), leaf(4, BATCH, SIZE)
    ids = np.random.default_rng(0).integers(SIZE, size=(4, BATCH, PICKS))

    def step(inputs, state):
        return PICKERS[name](table, *inputs), state

    for bad in (SIZE, -SIZE - 1, 1 << 40, 2**63 - 1, -(2**63)):
        ids[2, 1, -1] = bad
        for compile in (False, True):
            with pytest.raises(IndexError, match=f" {bad} is out of range"):
                ts.scan(step, (x, ids), None, compile=compile)
    wrt = [] if name == "one_hot" else [table, x]
    assert_compiles_alike(step, (x, ids), None, wrt, lengths=[4, 2, 3])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e30])
def test_an_index_cast_from_a_float_that_has_no_integer(bad):
    table, positions = leaf(SIZE, 19), np.zeros((2, BATCH, PICKS))
    positions[1, 1, -1] = bad
    with pytest.raises(IndexError, match="out of range"):
        ts.scan(lambda x, _: (table[x.astype(np.int64)], None), positions, None, compile=True)


@pytest.mark.parametrize("name", PICKERS)
def test_a_lookup_whose_result_nothing_reads(name, compile):
    table, x = leaf(SIZE, 19), leaf(4, BATCH, SIZE)
    ids = np.zeros((4, BATCH, PICKS), int)
    ids[2, 1, -1] = SIZE

    def step(inputs, state):
        PICKERS[name](table, *inputs)
        return 2 * inputs[0], state

    with pytest.raises(IndexError, match=f" {SIZE} is out of range"):
        ts.scan(step, (x, ids), None, compile=compile)
    ys, _ = ts.scan(step, (x, ids), None, lengths=[4, 2, 3], compile=compile)
    assert ts.grad(ys.sum(), x)[:, 1, 0].tolist() == [2, 2, 0, 0]


def test_an_index_that_picks_rows_of_no_elements(compile):
    with pytest.raises(IndexError, match="out of range"):
        ts.scan(lambda i, _: (ts.ones((2, 0))[i], None), np.array([[0, 2]]), None, compile=compile)


def test_padding_may_hold_a_bad_index_for_a_scan_that_is_nested_deeper():
    table = ts.tensor(np.arange(4.0))

    def middle(ids, h):
        return ts.scan(lambda i, h: (None, h + table[i]), ids.T, h)

    def total(ids):
        step = lambda ids, h: ts.scan(middle, ids, h, lengths=[2, 1])  # noqa: E731
        return ts.scan(step, ids, np.zeros(2), compile=True)[1].tolist()

    ids = np.ones((3, 2, 2, 4), int)
    ids[:, 1, 1] = 99
    assert total(ids) == [24, 12]
    ids[2, 1, 0, 3] = 77
    with pytest.raises(IndexError, match="77"):
        total(ids)
