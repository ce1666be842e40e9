"""Checking quickly that a function would find what it found before.

Guards repeat the reads of a snapshot, and hold if the objects are like those of the first time. So
they also hold for a closure that is made afresh, and they keep none of the user's objects alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.capture.allowlist import CONSTANTS
from tinygrad_seq.capture.snapshot import Snapshot

# Guards become one function without loops once they have held so often, if they are not too many.
UNROLLED_FROM_CALL, UNROLLED_UP_TO = 16, 2000

_NO_NODE = SimpleNamespace(requires_grad=False, name=None)


def kinds(tensors: Sequence[Any], sequences: int = 0) -> list[Any]:
    """All that a trace can tell of some tensors without reading their values.

    It does not see the time axis of the first few, the `sequences`.
    """
    found: list[Any] = []
    for each in tensors:
        array, node = each.array, each.node or _NO_NODE
        shape = array.shape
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

    def __init__(self, snapshot: Snapshot, alike: set[int]) -> None:
        objects = snapshot.objects
        self.reads, self.given, self.count = snapshot.reads, snapshot.given(), len(objects)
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
        self._weak: dict[int, Any] = {}
        self._strong: dict[int, Any] = {}
        for key, each in dict(zip(self.ids, identical)).items():
            if type(each).__weakrefoffset__:
                self._weak[key] = weakref.ref(each, self.dead.append)
            else:
                self._strong[key] = each
        self._held = 0

    def reached(self, root: Any) -> Sequence[Tensor] | None:
        """The tensors that `root` leads to, or None if the guards fail."""
        objects = [root]
        try:
            for owner, read in self.reads:
                objects += read.function(objects[owner])
        except Exception:  # something is gone, or of another class
            return None
        if len(objects) != self.count or self.dead:
            return None
        if [*map(id, self.same(objects)), *map(id, map(type, self.typed(objects)))] != self.ids:
            return None
        tensors = self.tensors(objects)
        if not (
            self.equal(objects) == self.values
            and list(map(id, self.twins(objects))) == list(map(id, self.firsts(objects)))
            and _are_like(tensors, self.kinds)
        ):
            return None
        self._held += 1
        if self._held >= UNROLLED_FROM_CALL and self.count <= UNROLLED_UP_TO:
            self.reached = self._unrolled()  # type: ignore[method-assign]
        return tensors

    def _unrolled(self) -> Any:
        """`reached`, with a variable for each object, and a line for each read and each test."""
        known: dict[str, Any] = {}

        def name(value: Any) -> str:
            known[key := f"known{len(known)}"] = value
            return key

        objects = [f"object{n}" for n in range(self.count)]
        lines = []
        for (owner, read), given in zip(self.reads, self.given):
            expression = read.expression.format(*map(name, read.values), each=objects[owner])
            lines.append(f"[{', '.join(objects[n] for n in given)}] = {expression}")
        lines += [f"if {failure}: return None" for failure in self._failures(objects, name)]
        lines.append(f"tensors = [{', '.join(self.tensors(objects))}]")
        lines.append(f"if {name(_are_like)}(tensors, {name(self.kinds)}): return tensors")
        body = "".join(f"\n  {line}" for line in lines)
        exec(f"def reached(object0):\n try:{body}\n except Exception: return None", known)
        return known.pop("reached")

    def _failures(self, objects: list[str], name: Callable[[Any], str]) -> Iterator[str]:
        identical = [*self.same(objects), *[f"type({each})" for each in self.typed(objects)]]
        for each, key in zip(identical, self.ids):
            expected = (
                f"{name(self._weak[key])}()" if key in self._weak else name(self._strong[key])
            )
            yield f"{each} is not {expected}"
        yield name(self.dead)  # last, since a dead reference gives None
        for each, value in zip(self.equal(objects), map(name, self.values)):
            yield f"{each} is not {value} and {each} != {value}"
        for twin, first in zip(self.twins(objects), self.firsts(objects)):
            yield f"{twin} is not {first}"


def _are_like(tensors: Sequence[Tensor], expected: list[Any]) -> bool:
    return kinds(tensors) == expected and len(set(map(id, tensors))) == len(tensors)
