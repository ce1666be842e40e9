"""One compiled loop, and calling it."""

from __future__ import annotations

import array
import functools
import struct
from collections.abc import Callable
from ctypes import c_int64
from typing import Any

import numpy as np

from tinygrad_seq.compiler.loops.hoisting import arrange
from tinygrad_seq.compiler.loops.kernels import cycles
from tinygrad_seq.compiler.loops.layout import (
    Carry,
    Header,
    lay_out,
    place_state,
    round_up,
    window_records,
)
from tinygrad_seq.compiler.loops.views import Buffer, Space
from tinygrad_seq.compiler.passes.form import ALONG_A_ROW, Form
from tinygrad_seq.compiler.runtime.partitioning import EMPTY_SEGMENT, Schedule, Segment
from tinygrad_seq.ir.graph import Graph, Value
from tinygrad_seq.native import memory, threads
from tinygrad_seq.native.jit import MachineCode
from tinygrad_seq.native.target import host

OVERREAD = memory.ALIGNMENT  # a tile reads whole vectors, so our own memory ends with this to spare

_FAILED_CHECK, _FAILED_INDEX = map(Header._fields.index, ("failed_check", "failed_index"))
_IS_FIRST, _SEGMENT, _TIME_OFFSET, _RESIDUALS = map(
    Header._fields.index, ("is_first", "segment", "time_offset", "residuals")
)
_BEFORE_FIRST_SEGMENT = [int(name == "is_first") for name in Header._fields[: _RESIDUALS + 1]]


class KernelArguments:
    """Collects what a loop reads and writes, in the order in which the caller will pass arrays."""

    def __init__(self) -> None:
        self.sources: dict[Value, Buffer] = {}
        self.sinks: list[tuple[Value, Buffer]] = []
        self.carries: list[Carry] = []
        self.words = len(Header._fields)

    def _buffer(self, space: Space, value: Value) -> Buffer:
        buffer = Buffer(space, value.dtype, value.size, argument=self.words)
        self.words += 3 if space is Space.STEP else 1  # see `ArgumentTable`
        return buffer

    def read(self, space: Space, value: Value) -> None:
        self.sources.setdefault(value, self._buffer(space, value))

    def write(self, space: Space, value: Value) -> None:
        self.sinks.append((value, self._buffer(space, value)))

    def carry(self, old: Value, new: Value) -> None:
        self.read(Space.STATE, old)
        self.sinks.append((new, Buffer(Space.NEXT, new.dtype, new.size)))
        self.carries.append(Carry(self.sources[old], self.sinks[-1][1]))

    def graph(self) -> Graph:
        return Graph(list(self.sources), [value for value, _ in self.sinks])


class Program:
    def __init__(
        self,
        graph: Graph,
        arguments: KernelArguments,
        residuals: int,
        is_backward: bool,
        form: Form,
    ) -> None:
        """Compile `graph`, whose inputs and outputs are those of `arguments`."""
        # Loaded on first use, to keep the package's import quick.
        from tinygrad_seq.compiler.codegen.job import LoopCode
        from tinygrad_seq.compiler.codegen.loop import emit_loop
        from tinygrad_seq.compiler.loops.in_place import update_in_place
        from tinygrad_seq.compiler.loops.lowering import lower

        target, sinks = host(), [buffer for _, buffer in arguments.sinks]
        lanes = form.lanes
        kernels = lower(graph, list(arguments.sources.values()), sinks, form.has_tiles)
        carries = arguments.carries
        if form == ALONG_A_ROW:  # the other forms are for small states
            kernels, carries = update_in_place(kernels, carries)
        self.in_place = [v for v, b in arguments.sources.items() if b.space is Space.IN_PLACE]
        state = place_state(carries, lanes)
        phases = arrange(kernels, lanes=target.vector_bytes // 4 if lanes == 1 else 1)
        sums = [buffer for buffer in sinks if buffer.space is Space.SUM]
        self.graph, self.layout = graph, lay_out(phases, state, sums, target, lanes)
        self.loop = LoopCode(phases, self.layout, carries, sums, residuals, is_backward, form)
        self.cycles = 20 + cycles(list(phases), lanes)  # for one record
        module, self.checks = emit_loop(self.loop, target)
        self.machine_code = MachineCode(str(module))
        self.entry = self.machine_code.function("run", 2)
        self.pack = struct.Struct(f"{arguments.words}q").pack  # quicker than `array` is by itself
        self.window = window_records(phases, self.layout, lanes)


class ArgumentTable:
    """The caller's arrays as a loop takes them, in the order of its `KernelArguments`."""

    __slots__ = ("arrays", "memory", "words")

    def __init__(self, memory: Any, first: ArgumentTable | None = None) -> None:
        """`memory` is that module, or a `Recorder`."""
        self.memory = memory
        self.arrays: list[np.ndarray] = first.arrays.copy() if first else []  # to keep them alive
        self.words: list[int] = first.words.copy() if first else []

    def add(self, arrays: list[np.ndarray]) -> None:
        """Pass contiguous arrays, as their addresses."""
        self.arrays += arrays
        self.words += map(self.memory.address, arrays)

    def add_steps(self, array: np.ndarray) -> None:
        """Pass a (time, row, ...) array, as its address and those two strides.

        An axis of size 1 serves every step or row, and a batch of one need have no axis for rows.
        """
        self.arrays.append(array)
        shape, strides = array.shape, array.strides
        per_row = strides[1] if len(shape) > 1 and shape[1] > 1 else 0
        self.words += self.memory.address(array), strides[0] if shape[0] > 1 else 0, per_row


class Launch:
    """A program with its arguments and working memory."""

    __slots__ = ("address", "arguments", "lease", "program", "table", "threads")

    def __init__(self, program: Program, schedule: Schedule, arguments: ArgumentTable) -> None:
        layout, (_, jobs, self.threads, slots, job_records) = program.layout, schedule
        window = max(slots, min(program.window, job_records))
        size = layout.scratch + slots * layout.slot + window * layout.window
        size = round_up(size + OVERREAD)
        working = min(jobs, self.threads)
        self.program, self.arguments = program, arguments
        for_tiles = layout.packed + self.threads * layout.room
        self.lease = arguments.memory.Lease(for_tiles + jobs * layout.sums + working * size)
        packed = self.lease.address
        fixed = packed, packed + for_tiles, size, slots, window, jobs, self.threads
        words = program.pack(*_BEFORE_FIRST_SEGMENT, *fixed, *arguments.words)
        self.table = array.array("q", words)
        self.address = self.table.buffer_info()[0]

    def run(self, segment: Segment, residuals: Any = None) -> None:
        table = self.table
        table[_SEGMENT], table[_TIME_OFFSET] = segment.address, segment.time_offset
        table[_RESIDUALS] = residuals.address if residuals else 0
        if (recorder := self.arguments.memory) is memory:
            threads.call(self.program.entry, self.address, self.threads)
        else:
            recorder.kept_alive += self.program, segment
            cycles = self.program.cycles * segment.records / self.threads
            recorder.launch(self.program.entry, table, self.threads, cycles, self.program.checks)
        table[_IS_FIRST] = 0
        if table[_FAILED_CHECK]:
            check, table[_FAILED_CHECK] = self.program.checks[table[_FAILED_CHECK] - 1], 0
            raise check.error(table[_FAILED_INDEX])

    def repeater(self, segments: list[Segment]) -> Callable[[], None]:
        """A function that runs `segments` each time it is called, with no residuals."""

        def run_all() -> None:
            for segment in segments:
                self.run(segment)

        if len(segments) > 1 or self.threads > 1 or self.program.checks:
            return run_all
        # Nothing is left to do in Python. This launch must outlive the function.
        self.run(EMPTY_SEGMENT)
        (segment,) = segments
        self.table[_SEGMENT], self.table[_TIME_OFFSET] = segment.address, segment.time_offset
        return functools.partial(self.program.entry, c_int64(self.address), c_int64(0))
