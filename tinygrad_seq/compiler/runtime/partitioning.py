"""Dividing a scan's rows and steps among threads and calls.

A job takes its rows through time without waiting for the others. It has sums of its own, so no
result depends on which thread runs it. Rows being independent, each has its own list of real steps,
so padding is never visited. A segment is one native call: short enough for Ctrl-C to work, and for
float32 sums to stay accurate.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.compiler.loops.layout import JOBS_FOR_A_THREAD, Job
from tinygrad_seq.native import memory
from tinygrad_seq.native.target import host
from tinygrad_seq.native.threads import get_num_threads
from tinygrad_seq.native.thresholds import SMALLEST_JOB, SPLIT_WEIGHTS_FROM, THREADED_SCAN_FROM

MAX_SLOTS = 64  # rows that a thread takes through time together
SEGMENT_RECORDS = 4096  # for each job
SEGMENT_CYCLES = 1e8  # for each thread, forward; backward takes two to three times that
LEAST_ROWS = 4  # in a job, if a thread has several
ROWS_TO_FEED_A_THREAD = 6  # with fewer, one with vectors of 64 bytes waits for such weights


class Segment(NamedTuple):
    table: np.ndarray  # see `Job`
    address: int
    time_offset: int
    records: int


class Schedule(NamedTuple):
    spans: list[list[Segment]]  # with checkpoints, the state is saved before each span
    jobs: int
    threads: int
    slots: int
    job_records: int  # the most that a job has in one segment


class Work(NamedTuple):
    """What one record costs."""

    cycles: float
    weight_bytes: int
    lanes: int = 1  # its rows
    slots: int = MAX_SLOTS  # how many fit in the cache together
    least_records: int = 0  # for a job's own copy of the sums to be a small part of the memory


def threads_for(row_steps: int, work: Work) -> int:
    """How many threads there are for some work. Counting the cores would delay a small scan."""
    cycles = row_steps * work.cycles / work.lanes
    is_small = cycles < THREADED_SCAN_FROM and work.weight_bytes < SPLIT_WEIGHTS_FROM
    return 1 if is_small else get_num_threads()


def _division(rows: int, records: int, work: Work, threads: int) -> tuple[int, int]:
    """How many jobs and how many threads. With one job, the threads share its matmuls."""
    # A single row has no other use for threads.
    weight = work.weight_bytes / SPLIT_WEIGHTS_FROM * (3 if rows == 1 else 1)
    enough = ROWS_TO_FEED_A_THREAD * max(host().vector_bytes, 32) / 64
    enough *= 2 if weight >= 8 else 1  # those come from main memory
    if weight >= 1 and rows < enough * threads:
        return 1, min(threads, int(2 * weight))
    threads = max(1, min(threads, rows, int(2 * records * work.cycles / THREADED_SCAN_FROM)))
    # Several jobs for each, where that costs next to nothing, let a fast core relieve a slow one.
    several = min(
        JOBS_FOR_A_THREAD if threads > 1 else 1,
        rows // threads // _least_rows(work),
        records // threads // max(work.least_records, math.ceil(SMALLEST_JOB / work.cycles)),
    )
    return threads * max(1, several), threads


def _least_rows(work: Work) -> int:
    """With fewer, a job would wait: for each row's state, or for weights from a far cache."""
    return LEAST_ROWS * (1 if not work.weight_bytes else 3 if work.weight_bytes < 1 << 19 else 12)


def _steps_per_segment(slots: int, work: Work, jobs: int, threads: int) -> int:
    cycles = max(slots * work.cycles, work.weight_bytes / 16) * -(-jobs // threads)
    return max(1, min(SEGMENT_RECORDS // slots, int(SEGMENT_CYCLES / cycles)))


def _cuts(start: int, stop: int, longest: int) -> list[tuple[int, int]]:
    """Equal pieces of a range, none longer than `longest`."""
    count = -(-(stop - start) // longest)
    edges = [start + (stop - start) * n // count for n in range(count + 1)]
    return list(itertools.pairwise(edges))


class _Share(NamedTuple):
    """One job's part of a segment."""

    rows: np.ndarray  # for each slot, or like `times`
    lengths: np.ndarray  # in falling order
    times: np.ndarray  # (step, slot)
    active: np.ndarray | None = None  # likewise; see `Job`


def _segment(jobs: list[_Share], batch: int = 0) -> Segment:
    headers: list[Any] = []
    tables = []
    words, records = len(jobs) * len(Job._fields), 0
    for rows, lengths, times, active in jobs:
        steps = int(lengths[0]) if len(lengths) else 0
        step, slot = (np.arange(steps)[:, None] < lengths).nonzero()
        own = [step.searchsorted(np.arange(steps + 1)), lengths, times[step, slot]]
        own.append(rows[slot] if rows.ndim == 1 else rows[step, slot])
        own.append(step[:0] if active is None else active[step, slot])
        headers += [np.count_nonzero(lengths), steps, records, batch]
        for each in own:
            headers.append(words)
            words += len(each)
        tables += own
        records += len(step)
    table = np.concatenate([headers, *tables], dtype=np.int64)
    return Segment(table, memory.address(table), 0, records)


# Running this only packs the matrices.
EMPTY_SEGMENT = _segment([_Share(np.zeros(0, int), np.zeros(0, int), np.zeros((0, 0), int))])


def _first_lanes(blocks: np.ndarray, batch: int, lanes: int) -> np.ndarray:
    """For each block, a bit for each row that the batch has."""
    return (1 << np.clip(batch - blocks * lanes, 0, lanes)) - 1


def _active_lanes(mask: np.ndarray, lanes: int) -> np.ndarray:
    """A (length, rows) mask as a number for each block at each step, with a bit for each row."""
    length, rows = mask.shape
    padded = np.zeros((length, -(-rows // lanes), lanes), bool)
    padded.reshape(length, -1)[:, :rows] = mask
    if lanes < 8:
        return padded @ (1 << np.arange(lanes))
    return np.packbits(padded, bitorder="little").view(f"<u{lanes // 8}").reshape(length, -1)


@functools.lru_cache(maxsize=32)
def _dense_segment(
    first: int, last: int, steps: int, jobs: int, reverse: bool, batch: int, lanes: int
) -> Segment:
    order = np.arange(steps) * (-1 if reverse else 1)
    shares = []
    for rows in np.array_split(np.arange(first, last), jobs):
        times, active = np.broadcast_arrays(order[:, None], _first_lanes(rows, batch, lanes))
        shares.append(_Share(rows, np.full(len(rows), steps), times, active if batch else None))
    return _segment(shares, batch)


def _schedule(
    length: int,
    rows: int,
    mask: np.ndarray | None,
    reverse: bool,
    checkpoint: bool,
    work: Work,
    threads: int,
) -> Schedule:
    batch, rows, active = rows if work.lanes > 1 else 0, -(-rows // work.lanes), None
    longest, records = length, length * rows
    if not (records if mask is None else mask.any()):
        return Schedule([[EMPTY_SEGMENT]], 1, 1, 1, 1)
    if mask is not None:
        if work.lanes > 1:
            active = _active_lanes(mask, work.lanes)
            mask = active != 0
        lengths = mask.sum(axis=0)
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        times = np.argsort(~(mask[::-1] if reverse else mask), axis=0, kind="stable")
        times = length - 1 - times if reverse else times
        active = None if active is None else np.take_along_axis(active, times, 0)
        rows, longest, records = len(order), int(lengths[order[0]]), int(lengths.sum())
    jobs, threads = _division(rows, records, work, threads)
    groups = _cuts(0, rows, jobs * min(work.slots, MAX_SLOTS))
    slots = -(-max(last - first for first, last in groups) // jobs)
    steps = _steps_per_segment(slots, work, jobs, threads)

    def segment(first: int, last: int, start: int, stop: int) -> Segment:
        if mask is None:
            dense = _dense_segment(first, last, stop - start, jobs, reverse, batch, work.lanes)
            return dense._replace(time_offset=length - 1 - start if reverse else start)
        left = np.minimum(np.maximum(lengths - start, 0), stop - start)
        dealt = [order[first + job : last : jobs] for job in range(jobs)]  # in turn, for balance
        tables = [each[start:stop] for each in (times, active) if each is not None]
        shares = [_Share(own, left[own], *[each[:, own] for each in tables]) for own in dealt]
        return _segment(shares, batch)

    spans = [
        [
            segment(first, last, start, stop)
            for first, last in groups
            for start, stop in _cuts(*span, steps)
            if mask is None or lengths[order[first]] > start
        ]
        for span in _cuts(0, longest, math.isqrt(longest) if checkpoint else longest)
    ]
    return Schedule(spans, jobs, threads, slots, slots * min(steps, longest))


_dense_schedule = functools.lru_cache(maxsize=32)(_schedule)
_CACHED_MASKS_UP_TO = 1 << 17  # elements


@functools.lru_cache(
    maxsize=8
)  # for a model's layers, and for fitting to one batch again and again
def _ragged_schedule(length: int, rows: int, mask: bytes, *options: Any) -> Schedule:
    return _schedule(length, rows, np.frombuffer(mask, bool).reshape(length, rows), *options)


def schedule(
    length: int,
    rows: int,
    mask: np.ndarray | None,
    reverse: bool,
    checkpoint: bool,
    work: Work,
    threads: int,
) -> Schedule:
    """Divide a scan. `mask` is (length, rows), or None for all true."""
    if mask is None:
        return _dense_schedule(length, rows, None, reverse, checkpoint, work, threads)
    make: Any = (
        _ragged_schedule if mask.size <= _CACHED_MASKS_UP_TO else _ragged_schedule.__wrapped__
    )
    return make(length, rows, mask.tobytes(), reverse, checkpoint, work, threads)


@functools.lru_cache(maxsize=32)
def _independent_segment(count: int, jobs: int, lanes: int) -> Segment:
    """Each job has one slot. With lanes, it holds another block at each step, and time stands."""
    shares = []
    for part in np.array_split(np.arange(-(-count // lanes)), jobs):
        steps, lengths = part[:, None], np.array([len(part)])
        if lanes == 1:
            shares.append(_Share(np.array([0]), lengths, steps))
        else:
            shares.append(_Share(steps, lengths, 0 * steps, _first_lanes(steps, count, lanes)))
    return _segment(shares, count)


@functools.lru_cache(maxsize=32)
def independent_rows(count: int, work: Work, threads: int) -> Schedule:
    """Divide a scan that has no state. Its steps are its rows, so the threads share out those."""
    lanes, records = work.lanes, -(-count // work.lanes)
    jobs, threads = _division(records, records, work, threads)
    steps = _steps_per_segment(1, work, jobs, threads)
    segments = []
    for start, stop in _cuts(0, records, jobs * steps):
        segment = _independent_segment(min(stop * lanes, count) - start * lanes, jobs, lanes)
        segments.append(segment._replace(time_offset=start * lanes))
    return Schedule([segments], jobs, threads, 1, min(steps, records))
