"""Checking quickly that a function would find what it found before.

Guards are a list of reads. Each takes an object that an earlier read gave, starting from the
function, and gives some more. They hold if the objects are like those of the first time. So they
also hold for a closure that is made afresh, and they keep none of the user's objects alive.
"""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.capture.allowlist import CONSTANTS

_NO_NODE = SimpleNamespace(requires_grad=False, name=None)


class Read(NamedTuple):
    owner: int  # its position among the objects
    read: Callable[[Any], Iterable[Any]]


class Snapshot:
    """Some reads, and the objects that they gave. An object is known by its position."""

    def __init__(self, root: Any) -> None:
        self.objects, self.reads = [root], list[Read]()
        self.labels = [""]  # for each object, the name by which code gets it, if there is one
        self._starts: list[int] = []  # for each read, the position of its first object

    def read(self, owner: int, read: Callable[[Any], Any], labels: Iterable[str] = ()) -> int:
        """Add the objects that `read` gives, and return the position of the first."""
        self.objects += (found := list(read(self.objects[owner])))
        self._starts.append(first := len(self.labels))
        self.reads.append(Read(owner, read))
        self.labels += labels or repeat("", len(found))
        return first

    def owner(self, position: int) -> int:
        """The position of the object that another was read from."""
        return self.reads[bisect.bisect(self._starts, position) - 1].owner

    def change(self) -> tuple[str, str] | None:
        """What has changed since, in words and by name; or None."""
        ends = [*self._starts[1:], len(self.objects)]
        for (owner, read), start, end in zip(self.reads, self._starts, ends):
            try:
                now = list(read(self.objects[owner]))
            except (KeyError, RuntimeError):  # it was deleted, or is being changed
                return self._described(owner, "")
            for position, each in zip(range(start, end), now):
                before = self.objects[position]
                is_constant = type(each) is type(before) and type(each) in CONSTANTS
                if each is not before and not (is_constant and repr(each) == repr(before)):
                    return self._described(owner, self.labels[position])
            if len(now) > end - start:
                return self._described(owner, now[-1])
        return None

    def _described(self, owner: int, name: str) -> tuple[str, str]:
        if name:
            return f"`{name}`", name
        kind = type(self.objects[owner]).__name__.replace("ndarray", "NumPy array")
        while owner and not self.labels[owner]:
            owner = self.owner(owner)
        return f"a {kind}", self.labels[owner]


def kinds(tensors: Sequence[Any], sequences: int = 0) -> list[Any]:
    """All that a trace can tell of some tensors without reading their values.

    It does not see the time axis of the first few, the `sequences`.
    """
    found: list[Any] = []
    for each in tensors:
        array, node, shape = each.array, each.node or _NO_NODE, each.array.shape
        if sequences:
            shape, sequences = shape[1:], sequences - 1
        found += type(each), shape, array.dtype, node.requires_grad, node.name
    return found


def is_compared_by_value(each: Any) -> bool:
    """Whether an equal object of the same class is as good. That is not so of 0.0 and −0.0."""
    return type(each) in CONSTANTS and (type(each) is int or bool(each) or each == "")


def _picker(positions: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda objects: [objects[position] for position in positions]


class Guards:
    """Constants must be equal, and the objects at the `alike` positions of the same class.

    Any other must be the same object. An id could pass to a new object, but only after the old one
    has died, and that ends the guards.
    """

    def __init__(self, reads: list[Read], objects: list[Any], alike: set[int]) -> None:
        self.reads, self.count = reads, len(objects)
        equal = [n for n, each in enumerate(objects) if is_compared_by_value(each)]
        typed = sorted(alike.union(equal))
        same = sorted(set(range(self.count)).difference(typed))
        # What was one object in two places must be so again, since it was looked into only once.
        firsts: dict[int, int] = {}
        twins = {n: firsts.setdefault(id(objects[n]), n) for n in sorted(alike)}
        twins = {n: first for n, first in twins.items() if n != first}
        tensors = [n for n in firsts.values() if issubclass(type(objects[n]), Tensor)]
        self.equal, self.typed, self.same, self.tensors = map(
            _picker, (equal, typed, same, tensors)
        )
        self.twins, self.firsts = _picker(list(twins)), _picker(list(twins.values()))
        self.values, self.kinds = self.equal(objects), kinds(self.tensors(objects))

        identical = [*self.same(objects), *map(type, self.typed(objects))]
        self.ids = list(map(id, identical))
        self.dead: list[Any] = []
        self._kept = [
            weakref.ref(each, self.dead.append) if type(each).__weakrefoffset__ else each
            for each in dict(zip(self.ids, identical)).values()
        ]

    def reached(self, root: Any) -> Sequence[Tensor] | None:
        """The tensors that `root` leads to, or None if the guards fail."""
        objects = [root]
        try:
            for owner, read in self.reads:
                objects += read(objects[owner])
        except Exception:  # something is gone, or of another class
            return None
        if len(objects) != self.count or self.dead:
            return None
        if [*map(id, self.same(objects)), *map(id, map(type, self.typed(objects)))] != self.ids:
            return None
        tensors = self.tensors(objects)
        holds = (
            self.equal(objects) == self.values
            and list(map(id, self.twins(objects))) == list(map(id, self.firsts(objects)))
            and len(set(map(id, tensors))) == len(tensors)
            and kinds(tensors) == self.kinds
        )
        return tensors if holds else None
