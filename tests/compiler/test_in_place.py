"""A large part of the state that is written by index is updated where it lies."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.compiler.agreement import assert_compiles_alike, leaf
from tinygrad_seq.scan.stream import Stepper

TIME, BATCH, SLOTS, WIDTH = 9, 3, 70, 4
ROWS = np.arange(BATCH)


def read_then_set(memory, x, i, j):
    h = ts.tanh(x + memory[ROWS, i])
    return h, memory.at[ROWS, j].set(h)


def add_then_read(memory, x, i, j):
    memory = memory.at[ROWS, j].add(x)
    return ts.tanh(memory[ROWS, i]), memory


def old_value_read_later(memory, x, i, j):
    new = memory.at[ROWS, j].set(x)
    return memory[ROWS, i] * new[ROWS, i] + memory[:, 1], new


def swap(memory, x, i, j):
    first, second = memory[ROWS, i], memory[ROWS, j]
    return x * first, memory.at[ROWS, i].set(second).at[ROWS, j].set(first)


def several_places(memory, x, i, j):
    places = ts.stack([i, j, i], 1)
    values = ts.stack([x, 2 * x, memory[:, 0] * x], 1)
    return memory[ROWS, j], memory.at[ROWS[:, None], places].set(values)


def from_its_own_slot(memory, x, i, j):
    return x * memory[ROWS, i], memory.at[ROWS, j].set(memory[:, 2])


def wiped_now_and_then(memory, x, i, j):
    memory = ts.where((i == j)[:, None, None], 0.5, memory)
    h, memory = read_then_set(memory, x, i, j)
    return h, ts.where((i < 3)[:, None, None], memory, 0)


def written_now_and_then(memory, x, i, j):
    h, new = read_then_set(memory, x, i, j)
    return h, ts.where((i < 2)[:, None, None], new, memory)


def old_value_needed_after(memory, x, i, j):
    new = memory.at[ROWS, j].set(x)
    return (memory * new).sum(1), new


IN_PLACE = [
    read_then_set,
    add_then_read,
    old_value_read_later,
    swap,
    several_places,
    from_its_own_slot,
]
OPTIONS = [
    {},
    {"lengths": [9, 0, 4], "reverse": True, "checkpoint": True},
    {"resets": np.arange(TIME * BATCH).reshape(TIME, BATCH) % 7 == 3},
]


def arguments(update):
    places = np.random.default_rng(0).integers(0, 4, (2, TIME, BATCH))  # so they often meet
    xs = leaf(TIME, BATCH, WIDTH), *map(ts.tensor, places)
    return (lambda x, memory: update(memory, *x)), xs, leaf(BATCH, SLOTS, WIDTH)


@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "ragged", "resets"])
@pytest.mark.parametrize(
    "update", [*IN_PLACE, wiped_now_and_then, written_now_and_then, old_value_needed_after]
)
def test_results_and_gradients_are_the_plain_loop_s(update, options):
    step, xs, memory = arguments(update)
    before = memory.numpy().copy()
    assert_compiles_alike(step, xs, memory, [xs[0], memory], **options)
    np.testing.assert_array_equal(memory.numpy(), before)


@pytest.mark.parametrize("update", IN_PLACE)
def test_no_step_passes_over_the_memory_or_saves_it(update):
    text = str(ts.explain(*arguments(update)))
    in_place = f"  updated in place: float64[1, {SLOTS}, {WIDTH}]\n"
    assert text.count(in_place) == 2, text
    assert not any(f"{size}" in text.replace(in_place, "") for size in (f" {SLOTS},", "[280]"))


def test_a_large_batch_of_narrow_memories_stays_in_place():
    rows, index = np.arange(64), np.zeros((20, 64), int)

    def step(given, memory):
        h = ts.tanh(given[0] + memory[rows, given[1]])
        return h, memory.at[rows, given[1]].set(h)

    text = str(ts.explain(step, (leaf(20, 64, 3), index), leaf(64, 100, 3)))
    assert text.count("updated in place") == 2


def test_resets_leave_it_in_place():
    text = str(ts.explain(*arguments(read_then_set), **OPTIONS[-1]))
    assert text.count("updated in place") == 2


def test_a_memory_that_is_read_after_its_update_is_copied():
    assert "Forward:\n  updated in" not in str(ts.explain(*arguments(old_value_needed_after)))


def test_all_rows_may_write_at_one_position_of_an_inner_axis():
    def step(inputs, cache):
        x, position = inputs
        cache = cache.at[:, :, position].set(x)
        return ts.tanh(cache[:, :, position - 1]), cache

    xs, cache = (leaf(TIME, BATCH, 2, WIDTH), ts.arange(TIME)), leaf(BATCH, 2, SLOTS, WIDTH)
    assert_compiles_alike(step, xs, cache, [xs[0], cache])
    assert str(ts.explain(step, xs, cache)).count("updated in place") == 2


def test_a_stream_keeps_its_memory_if_a_step_is_rejected():
    stream = Stepper(lambda x, memory: add_then_read(memory, *x), np.zeros((BATCH, SLOTS, WIDTH)))
    x, good = np.ones((BATCH, WIDTH)), np.array([1, 2, 3])
    for _ in range(3):
        stream((x, good, good))
    before = stream.state
    with pytest.raises(IndexError):
        stream((x, np.array([1, 2, SLOTS]), good))
    np.testing.assert_array_equal(stream.state, before)
    np.testing.assert_allclose(stream((x, good, good)), np.tanh(4 * x), 1e-6)
