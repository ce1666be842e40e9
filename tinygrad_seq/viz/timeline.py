"""Which time step each operation belongs to, and which steps a picture shows."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tinygrad_seq.autograd.nodes import FunctionNode
from tinygrad_seq.autograd.place import Loop, Scope
from tinygrad_seq.scan.loop import running_order

Moment = tuple[Loop, int]

AT_EACH_END = 2  # the steps that are shown by default


def moment_of(scope: Scope | None) -> Moment | None:
    """The outermost loop around `scope`, and its step. Inner loops are drawn within that step."""
    moment = None
    while scope is not None:
        if scope.loop is not None and scope.step is not None:
            moment = scope.loop, scope.step
        scope = scope.parent
    return moment


def scopes_around(node: FunctionNode) -> list[Scope]:
    """The module calls and loop steps that `node` ran in, from the outermost."""
    return list(node.scope.outward())[::-1] if node.scope else []


class Selection:
    """The meaning of `steps=`, for loops of any length.

    Attributes:
        also: a step to show besides the default ones.
    """

    def __init__(self, steps: Any) -> None:
        self.steps = _understood(steps)
        self.also: int | None = None
        self._shown: dict[Loop, set[int]] = {}

    def shows(self, moment: Moment | None) -> bool:
        """Whether what ran at `moment` is drawn. What ran outside any loop always is."""
        if moment is None:
            return True
        loop, step = moment
        if loop not in self._shown:
            self._shown[loop] = set(self._choose(loop))
        return step in self._shown[loop] or step == self.also

    def _choose(self, loop: Loop) -> Iterable[int]:
        if isinstance(self.steps, slice):
            return range(loop.length)[self.steps]
        if self.steps is not None:
            return (step + loop.length if step < 0 else step for step in self.steps)
        running = list(running_order(loop))
        if len(running) <= 2 * AT_EACH_END + 1:  # a fold of one step would save nothing
            return running
        return running[:AT_EACH_END] + running[-AT_EACH_END:]

    def require_in_range(self) -> None:
        """Raise if a step was asked for that none of the loops met so far has."""
        if not self._shown or not self.steps:
            return
        length = max(loop.length for loop in self._shown)
        listed = self.steps if isinstance(self.steps, list) else []
        if not any(self._shown.values()) or any(not -length <= each < length for each in listed):
            raise ValueError(
                f"expected steps= from 0 to {length - 1}, or from -1 to {-length} to count from "
                f"the end, but got {self.steps}"
            )


def _understood(steps: Any) -> slice | list[int] | None:
    if steps is None or isinstance(steps, slice):
        return steps
    if isinstance(steps, str) and steps == "all":
        return slice(None)
    if isinstance(steps, range) and min(steps.start, steps.stop) >= 0:
        return slice(steps.start, steps.stop, steps.step)
    try:
        if isinstance(steps, Iterable):
            return [operator.index(step) for step in steps]
        if operator.index(steps) > 0:
            return slice(steps)
    except TypeError:
        pass
    raise ValueError(
        'expected steps= to be a list of time steps, a range, a slice, a positive count or "all", '
        f"but got {steps!r}. For the first and the last step, write steps=[0, -1]."
    )


@dataclass(eq=False)
class Block:
    """Operations that are drawn together: one step, a run of folded steps, or those between loops.

    Attributes:
        steps: the time steps that it covers, in rising order; none outside a loop.
        rounds: the nodes of each of those steps.
    """

    nodes: list[FunctionNode]
    loop: Loop | None
    steps: list[int]
    folded: bool
    rounds: dict[int, list[FunctionNode]] = field(default_factory=dict)

    @property
    def title(self) -> str:
        if len(self.steps) > 1:
            return f"t = {self.steps[0]} … {self.steps[-1]}"
        return f"t = {self.steps[0]}" if self.steps else ""


def blocks_of(nodes: list[FunctionNode], selection: Selection) -> list[Block]:
    """Cut `nodes`, which are in order of execution, into blocks."""
    blocks: list[Block] = []
    for moment, group in itertools.groupby(nodes, lambda node: moment_of(node.scope)):
        loop, steps = (None, []) if moment is None else (moment[0], [moment[1]])
        folded = not selection.shows(moment)
        if not (folded and blocks and blocks[-1].folded and blocks[-1].loop is loop):
            blocks.append(Block([], loop, [], folded))
        members = list(group)
        blocks[-1].nodes += members
        blocks[-1].steps += steps
        blocks[-1].rounds |= dict.fromkeys(steps, members)
    for block in blocks:
        block.steps.sort()
    return blocks


def sites_of(nodes: list[FunctionNode]) -> Iterator[tuple[Hashable, FunctionNode]]:
    """Each node with its place in the code, and how often `nodes` have been there before."""
    seen: Counter[Hashable] = Counter()
    for node in nodes:
        place = node.source, node.name
        seen[place] += 1
        yield (*place, seen[place]), node


def rows_of(blocks: list[Block]) -> list[list[Block]]:
    """The blocks as they are drawn: a row for each loop, with time running left to right."""
    groups = itertools.groupby(blocks, operator.attrgetter("loop"))
    return [sorted(group, key=operator.attrgetter("steps")) for _, group in groups]
