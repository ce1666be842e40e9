"""How the requests for a later row's memory are divided among a row's loops."""

from types import SimpleNamespace

import pytest

from tinygrad_seq.compiler.codegen import prefetching
from tinygrad_seq.compiler.codegen.prefetching import Fetch

FETCHES = [Fetch("read", range(0, 640, 64), False), Fetch("written", range(0, 1920, 64), True)]


@pytest.fixture(autouse=True)
def stated_times(monkeypatch):
    monkeypatch.setattr(prefetching, "cycles", lambda nest, rows: nest[0].cycles)


def nest(cycles, is_call=False):
    return [SimpleNamespace(cycles=cycles, is_call=is_call, running=None)]


def lines(fetches):
    return [(each.start, offset, each.to_write) for each in fetches for offset in each.offsets]


def test_each_line_is_asked_for_once_and_in_proportion_to_the_loops_times():
    shares = prefetching.shares(FETCHES, [nest(100), nest(900, is_call=True), nest(300), nest(400)])
    assert [len(lines(share)) for share in shares] == [5, 0, 15, 20]
    assert [line for share in shares for line in lines(share)] == lines(FETCHES)


def test_short_loops_ask_for_no_more_than_memory_can_deliver():
    shares = prefetching.shares(FETCHES, [nest(4), nest(8)])
    assert [lines(share) for share in shares] == [lines(FETCHES)[:2], lines(FETCHES)[2:6]]


def test_a_row_of_calls_alone_asks_for_nothing():
    assert prefetching.shares(FETCHES, [nest(100, is_call=True)]) == [[]]
