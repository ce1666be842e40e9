"""Laying out a loop's own memory, and the tables through which it is called."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tinygrad_seq.compiler.loops.hoisting import Phases, flattened
from tinygrad_seq.compiler.loops.kernels import (
    AccumulatingMatmul,
    InnerLoop,
    Kernel,
    TiledMatmul,
    buffers_of,
)
from tinygrad_seq.compiler.loops.views import Buffer, Space, View
from tinygrad_seq.native import blocking, packing
from tinygrad_seq.native.memory import ALIGNMENT
from tinygrad_seq.native.target import Target

JOBS_FOR_A_THREAD = 4  # at most
WINDOW_RECORDS = 192
WINDOW_BYTES = 1 << 21
LANE_WINDOW_BYTES = 1 << 13  # it only passes rows in and out, so it stays in the nearest cache


class Header(NamedTuple):
    """The start of a loop's table of arguments. The words of an `ArgumentTable` follow it."""

    failed_check: Any  # set by the loop: 1 + the number of an index check that failed
    failed_index: Any
    mailboxes: Any  # set by the loop
    is_first: Any  # whether this is the first segment: pack the matrices, and start the sums
    segment: Any  # the address of a `Job` for each job
    time_offset: Any
    residuals: Any
    packed: Any
    workspaces: Any  # each job's sums, and then each thread's workspace
    workspace_size: Any
    slots: Any  # the most rows that a job has
    window: Any  # the most records in a window
    jobs: Any
    threads: Any


class Job(NamedTuple):
    """Some rows over some steps, for any one thread. A record is one row at one step.

    Records are in order of step. Rows are sorted longest first, so those that are still running at
    a step fill the first slots. The fields from `starts` on are offsets of tables in the segment.

    If rows lie in lanes, each block of them counts as one row here.
    """

    slots: Any
    steps: Any
    first_record: Any  # in the segment's residuals
    batch: Any  # with lanes: the rows of all blocks together
    starts: Any  # for each step, its first record; then the number of records
    lengths: Any  # for each slot, its number of steps
    times: Any  # for each record
    rows: Any
    active: Any  # with lanes: a bit for each row that is real


class Carry(NamedTuple):
    """A part of the state. The caller's array holds it before and after the loop."""

    current: Buffer
    next: Buffer


class Layout(NamedTuple):
    """Sizes in bytes. A workspace is scratch, a record for each slot, then the window."""

    sums: int
    scratch: int
    state: int  # a slot's record is the state twice, the two swapping roles, and its temporaries
    slot: int
    window: int
    packed: int
    room: int  # for each thread's tiles; these follow the packed matrices
    matrices: dict[View, int]  # the offset of each packed matrix


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def place(buffers: Iterable[Buffer], start: int = 0) -> int:
    """Give the buffers offsets one after another, the large ones aligned. Return the end."""
    for buffer in sorted(buffers, key=lambda buffer: buffer.nbytes < ALIGNMENT):
        buffer.offset = round_up(start, ALIGNMENT if buffer.nbytes >= ALIGNMENT else 8)
        start = buffer.offset + buffer.nbytes
    return start


def record_size(end: int) -> int:
    """An odd number of cache lines, so that records do not all compete for the same cache sets."""
    return round_up(end, 8) if end < ALIGNMENT else round_up(end) | ALIGNMENT


def kernels_of(phases: Phases) -> Iterator[Kernel]:
    for stage in (stage for phase in phases for stage in flattened(phase)):
        if isinstance(stage, list):
            yield from (statement for nest in stage for statement in nest)
        else:
            yield stage


def place_state(carries: list[Carry], lanes: int) -> int:
    for carry in carries:
        carry.current.lanes = lanes
    size = round_up(place(carry.current for carry in carries))
    for carry in carries:
        carry.next.offset = carry.current.offset
    return size


def lay_out(phases: Phases, state: int, sums: list[Buffer], target: Target, lanes: int) -> Layout:
    """With lanes, the loop keeps copies of the caller's rows, in its slots and its window."""
    kernels = list(kernels_of(phases))
    counters = [kernel.counter for kernel in kernels if isinstance(kernel, InnerLoop)]
    buffers = list(dict.fromkeys([b for kernel in kernels for b in buffers_of(kernel)] + counters))
    for buffer in buffers + sums:
        if buffer.is_in_memory and buffer.space is not Space.SHARED and buffer not in counters:
            buffer.lanes = lanes
    homes = {Space.ROW: Space.SLOT, Space.STEP: Space.WINDOW} if lanes > 1 else {}

    def fill(space: Space, start: int = 0) -> int:
        return place([b for b in buffers if homes.get(b.space, b.space) is space], start)

    matrices, packed = {}, 0
    for matrix in dict.fromkeys(
        kernel.matrices for kernel in kernels if isinstance(kernel, TiledMatmul)
    ):
        matrices[matrix] = packed
        packed += matrix.shape[0] * packed_size(matrix, target)
    return Layout(
        sums=round_up(place(sums)),
        scratch=round_up(fill(Space.SCRATCH)),
        state=state,
        slot=record_size(round_up(fill(Space.SLOT, 2 * state))),
        window=record_size(fill(Space.WINDOW)),
        packed=packed,
        room=max((room_for(k) for k in kernels if isinstance(k, AccumulatingMatmul)), default=0),
        matrices=matrices,
    )


def window_records(phases: Phases, layout: Layout, lanes: int) -> int:
    """The most that a window should hold. A sum over one row's steps needs more, to be deep."""
    tiled = [each for each in phases.after if isinstance(each, AccumulatingMatmul)]
    most = WINDOW_RECORDS * (4 if any(k.target.buffer.space is Space.ROW for k in tiled) else 1)
    return min(most, (WINDOW_BYTES if lanes == 1 else LANE_WINDOW_BYTES) // max(layout.window, 1))


def room_for(kernel: AccumulatingMatmul) -> int:
    return blocking.room_to_turn(kernel.target.dtype, *kernel.target.shape)


def packed_size(matrices: View, target: Target) -> int:
    """The bytes that each matrix of a stack takes once it is packed."""
    return round_up(packing.panels(target, matrices.dtype, *matrices.shape[1:]).size)
