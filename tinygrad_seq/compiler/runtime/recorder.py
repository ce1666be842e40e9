"""Writing launches down, in place of making them.

A recorder stands in for the `memory` module. The arrays that it hands out are placeholders, whose
elements nobody touches, and their addresses are references. So the code that prepares a launch,
NumPy's views included, is the same whether the launch happens now or at every later call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.autograd.operation import Shape
from tinygrad_seq.compiler.loops.layout import round_up
from tinygrad_seq.compiler.loops.views import Buffer, Space, View
from tinygrad_seq.compiler.runtime.launch_list import (
    HostStep,
    LaunchList,
    NativeStep,
    Part,
    Release,
)
from tinygrad_seq.compiler.runtime.partitioning import SEGMENT_CYCLES
from tinygrad_seq.ir.graph import ValueType
from tinygrad_seq.native import launches, memory

_BYTE = np.dtype(np.uint8)
# Bytes. Such a block comes from the pool for just as long as it is used, as in a plain call. One
# huge array for them all would be of no use to any other list.
OWN_ARRAY_FROM = 1 << 22


@dataclass(eq=False)
class Block:
    """The memory behind a placeholder."""

    whole: np.ndarray
    index: int
    allocate: Callable[..., np.ndarray] | None  # unless it comes from outside
    first: int | None = None  # the first and last launches that use it
    last: int = 0
    number: int | None = None  # where it is: in this array of the frame, or else in the scratch,
    offset: int = 0  # so far in
    is_own: bool = False  # an array of its own, since it is large or Python sees it
    is_kept: bool = False  # for a later list
    is_packed: bool = False  # into one array with other kept blocks
    is_finished: bool = False  # its list is

    @property
    def is_large(self) -> bool:
        return self.whole.nbytes >= OWN_ARRAY_FROM

    @property
    def address(self) -> int:
        return launches.reference(self.index, 0)


class _Launch(NamedTuple):
    entry: int
    checks: Sequence[Any]
    words: list[int]
    threads: int
    cycles: float


class _Host(NamedTuple):
    name: str
    function: Callable[..., list[Any]]
    inputs: list[Any]
    results: list[Block]


class Recorder:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._by_owner: dict[int, Block | None] = {}  # None for a constant
        self._events: list[_Launch | _Host] = []
        self._arrays = 0  # in the frame
        self.kept_alive: list[Any] = []

    # Arrays

    def _block(self, shape: Shape, dtype: np.dtype, allocate: Any) -> Block:
        owner = np.empty(math.prod(shape) * dtype.itemsize + 1, _BYTE)
        block = Block(np.ndarray(shape, dtype, owner), len(self.blocks), allocate)
        block.is_own = block.is_large
        self.blocks.append(block)
        self._by_owner[id(owner)] = block
        return block

    def block_of(self, array: np.ndarray) -> Block | None:
        """It fails for an array that NumPy computed from placeholders."""
        return self._by_owner[id(_owner(array))]

    def _numbered(self, block: Block) -> Block:
        block.number, self._arrays = self._arrays, self._arrays + 1
        return block

    def input(self, type: ValueType) -> np.ndarray:
        """The next of the arrays that the list is called with."""
        return self._numbered(self._block(*type, None)).whole

    def constant(self, value: Any) -> np.ndarray:
        """A real array, which is the same at every call."""
        self.kept_alive.append(array := np.asarray(value))
        self._by_owner[id(_owner(array))] = None
        return array

    def reshaped(self, array: np.ndarray, shape: Shape) -> np.ndarray:
        """A view, of a copy if need be."""
        strides = tuple(stride // array.itemsize for stride in array.strides)
        view = View(Buffer(Space.SHARED, array.dtype, array.size), 0, array.shape, strides)
        return (array if view.reshaped(shape) else self.copy(array, array.dtype)).reshape(shape)

    def assign(self, target: np.ndarray, source: np.ndarray) -> None:
        """`target[...] = source`."""
        assert target.dtype == source.dtype
        source = np.broadcast_to(source, target.shape)
        for words in launches.copy_tables(target, source, self.address) if target.size else ():
            self.launch(launches.entry("copy"), words, cycles=target.size)

    # What `memory` has

    def empty(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return self._block(shape, dtype, memory.empty).whole

    def aligned(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return self._block(shape, dtype, memory.aligned).whole

    def zeros(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        array = self.empty(shape, dtype)
        self.launch(launches.entry("clear"), [self.address(array), array.nbytes])
        return array

    def full(self, shape: Shape, value: Any) -> np.ndarray:
        return self.copy(self.constant(full := np.full(shape, value)), full.dtype)

    def copy(self, source: np.ndarray, dtype: np.dtype) -> np.ndarray:
        self.assign(array := self.empty(source.shape, dtype), source)
        return array

    def contiguous(self, source: np.ndarray) -> np.ndarray:
        return source if source.flags.c_contiguous else self.copy(source, source.dtype)

    def Lease(self, size: int) -> Block:
        return self._block((size,), _BYTE, memory.aligned)

    def address(self, array: np.ndarray) -> int:
        block = self.block_of(array)
        return memory.address(array) if block is None else block.address + _offset(array, block)

    # What happens

    def launch(
        self,
        entry: Any,
        words: Iterable[int],
        threads: int = 1,
        cycles: float = 0,
        checks: Sequence[Any] = (),
    ) -> None:
        """Write down a call of `entry`. One with `checks` reports as a loop's `Header` says."""
        launch = _Launch(launches.address_of(entry), checks, list(words), threads, cycles)
        for index, _ in filter(None, map(launches.referred, launch.words)):
            self._use(self.blocks[index])
        self._events.append(launch)

    def _use(self, block: Block) -> None:
        assert block.is_kept or not block.is_finished
        block.last = len(self._events)
        block.first = block.last if block.first is None else block.first

    def on_host(
        self,
        name: str,
        function: Callable[..., list[Any]],
        inputs: list[Any],
        types: Sequence[ValueType],
    ) -> list[Any]:
        """Write down a `HostStep`. Return placeholders for its arrays, and for its other object."""
        self._see(inputs)
        results = [self._block(*type, None) for type in (*types, ((), _BYTE))]
        self._events.append(_Host(name, function, inputs, results))
        return [each.whole for each in results]

    def _see(self, arrays: list[np.ndarray]) -> None:
        for block in filter(None, map(self.block_of, arrays)):
            block.is_own = True
            self._use(block)

    # The list

    def finish(self, outputs: list[np.ndarray], kept: Iterable[Block | None] = ()) -> LaunchList:
        """What has been written down since the last list. A later one may use the `kept` blocks."""
        self._see(outputs := list(map(self._unaligned, outputs)))
        for block in filter(None, kept):
            block.is_kept = True
            self._use(block)
        new = [b for b in self.blocks if b.allocate and b.first is not None and not b.is_finished]
        longest = max((len(e.words) for e in self._events if type(e) is _Launch), default=0)
        scratch = _share_memory([b for b in new if not (b.is_own or b.is_kept)], 8 * longest)
        steps, self._events = self._steps(new), []
        for block in self.blocks:
            block.is_finished = True
        finished = [b.number for b in self.blocks if b.number is not None and not b.is_kept]
        return LaunchList(steps, scratch, list(map(self._part, outputs)), finished, self.kept_alive)

    def _steps(self, new: list[Block]) -> list[Any]:
        """Launches run together, up to a host step or a release, or while Ctrl-C can wait."""
        steps: list[Any] = []
        batch: list[_Launch] = []
        cycles = 0.0
        waiting = sorted((b for b in new if b.is_own or b.is_kept), key=lambda b: b.first or 0)
        used = [b for b in self.blocks if b.first is not None and not b.is_finished]
        passing = [block for block in used if block.is_large and not block.is_kept]
        for time, event in enumerate([*self._events, None]):
            ended: list[Any] = [b for b in passing if event and b.last == time]
            if type(event) is _Launch:
                batch.append(event)
                cycles += event.cycles
            if type(event) is not _Launch or cycles >= SEGMENT_CYCLES or ended:
                due = [block for block in waiting if (block.first or 0) <= time]
                if batch or due:
                    steps.append(self._native_step(batch, due))
                batch, cycles, waiting = [], 0, waiting[len(due) :]
            if type(event) is _Host:
                steps.append(
                    HostStep(event.name, event.function, list(map(self._part, event.inputs)))
                )
                for block in event.results:
                    self._numbered(block)
            if ended:
                steps.append(Release([block.number for block in ended]))
        return steps

    def _native_step(self, batch: list[_Launch], due: list[Block]) -> NativeStep:
        own = [self._numbered(block) for block in due if block.is_own]
        allocations: list[Any] = [(_quickest(b), b.whole.shape, b.whole.dtype) for b in own]
        if together := [block for block in due if not block.is_own]:  # one allocation is quicker
            size = 0
            for block in together:
                block.number, block.offset, block.is_packed = self._arrays, size, True
                size += round_up(block.whole.nbytes)
            self._arrays += 1
            allocations.append((memory.aligned, (size,), _BYTE))
        tables = [(each.entry, each.checks, list(map(self._placed, each.words))) for each in batch]
        threads = max((each.threads for each in batch), default=1)
        return NativeStep(allocations, tables, threads)

    def _unaligned(self, output: np.ndarray) -> np.ndarray:
        """To copy a small result out of the scratch is quicker than to align an array for it."""
        block = self.block_of(output)
        is_aligned = block is not None and block.allocate is memory.aligned
        return self.copy(output, output.dtype) if is_aligned and output.nbytes < 1 << 14 else output

    def _placed(self, word: int) -> int:
        """A reference to a block becomes one to the scratch, or to an array of the frame."""
        if (found := launches.referred(word)) is None:
            return word
        block = self.blocks[found[0]]
        array = 0 if block.number is None else 1 + block.number
        return launches.reference(array, block.offset + found[1])

    def _part(self, array: np.ndarray) -> Part:
        if (block := self.block_of(array)) is None:
            return lambda arrays: array
        if array is block.whole and not block.is_packed:
            return block.number
        number, offset = block.number, block.offset + _offset(array, block)
        shape, dtype, strides = array.shape, array.dtype, array.strides
        return lambda arrays: np.ndarray(shape, dtype, arrays[number], offset, strides)


def _quickest(block: Block) -> Any:
    is_small = block.allocate is memory.empty and block.whole.nbytes < memory.POOLED_FROM
    return np.empty if is_small else block.allocate


def _owner(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _offset(array: np.ndarray, block: Block) -> int:
    return memory.address(array) - memory.address(block.whole) if array.size else 0


def _share_memory(blocks: list[Block], start: int) -> int:
    """Give each block the lowest offset that is free for as long as it is used. Return the end."""
    live: list[Block] = []
    end = start
    for block in sorted(blocks, key=lambda block: block.first or 0):
        live = sorted((b for b in live if b.last >= (block.first or 0)), key=lambda b: b.offset)
        block.offset = round_up(start)
        for other in live:
            if block.offset + block.whole.nbytes <= other.offset:
                break
            block.offset = max(block.offset, round_up(other.offset + other.whole.nbytes))
        live.append(block)
        end = max(end, block.offset + block.whole.nbytes)
    return end
