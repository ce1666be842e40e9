"""Remembering one mutable thing, to tell later whether it changed, and to put it back."""

from __future__ import annotations

import contextlib
import random
import sys
from collections import deque
from collections.abc import Callable, Collection
from operator import is_
from types import CellType, ModuleType
from typing import Any, NamedTuple

import numpy as np

MAX_ITEMS_COPIED = 10_000
MAX_BYTES_COPIED = 1 << 20

MISSING = object()
CELL_CONTENTS = vars(CellType)["cell_contents"]


def _identical(now: Collection[Any], before: Collection[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


class Change(NamedTuple):
    what: str  # in words, for a message
    subject: Any  # the name that was bound anew, or the object that was modified


class Watch:
    def change(self) -> Change | None:
        """What has changed, if anything."""
        raise NotImplementedError

    def names(self) -> dict[str, Any]:
        """The values that this knows by name."""
        return {}

    def undo(self) -> None:
        """Put back what can be."""


class Attributes(Watch):
    """The `__dict__` of an instance, a function, a class or a module."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.before = owner, owner.__dict__.copy()

    def _changed(self) -> list[str]:
        now, before = self.owner.__dict__.copy(), self.before
        return [
            name
            for name in now | before
            if now.get(name, MISSING) is not before.get(name, MISSING)
            # Python itself adds submodules, and notes such as `__slotnames__`.
            and not (name[:2] == name[-2:] == "__" or type(now.get(name)) is ModuleType)
        ]

    def change(self) -> Change | None:
        now, before = self.owner.__dict__, self.before
        if len(now) == len(before) and all(map(is_, now.values(), before.values())):
            return None
        return next((Change(f"the attribute `{name}`", name) for name in self._changed()), None)

    def names(self) -> dict[str, Any]:
        return self.before

    def undo(self) -> None:
        for name in self._changed():
            old = self.before.get(name, MISSING)
            if not isinstance(self.owner, type):
                _put(vars(self.owner), name, old)
            elif old is MISSING:
                type.__delattr__(self.owner, name)
            else:
                type.__setattr__(self.owner, name, old)


def _put(space: dict[str, Any], name: str, value: Any) -> None:
    space[name] = value
    if value is MISSING:
        del space[name]


class Global(Watch):
    def __init__(self, space: dict[str, Any], name: str) -> None:
        self.space, self.name, self.before = space, name, space.get(name, MISSING)

    def change(self) -> Change | None:
        unchanged = self.space.get(self.name, MISSING) is self.before
        return None if unchanged else Change(f"the global `{self.name}`", self.name)

    def names(self) -> dict[str, Any]:
        return {self.name: self.before}

    def undo(self) -> None:
        _put(self.space, self.name, self.before)


class Slot(Watch):
    """One of an object's `__slots__`, or a variable that a function closes over."""

    def __init__(self, owner: Any, descriptor: Any, name: str) -> None:
        self.owner, self.descriptor, self.name = owner, descriptor, name
        self.before = self._read()

    def _read(self) -> Any:
        try:
            return self.descriptor.__get__(self.owner)
        except (AttributeError, ValueError):  # not set yet
            return MISSING

    def change(self) -> Change | None:
        if self._read() is self.before:
            return None
        kind = "variable" if self.descriptor is CELL_CONTENTS else "attribute"
        return Change(f"the {kind} `{self.name}`", self.name)

    def names(self) -> dict[str, Any]:
        return {self.name: self.before}

    def undo(self) -> None:
        if self.before is MISSING:
            self.descriptor.__delete__(self.owner)
        else:
            self.descriptor.__set__(self.owner, self.before)


class ContextVariable(Watch):
    """Its first assignment cannot be undone."""

    def __init__(self, variable: Any) -> None:
        self.variable, self.before = variable, variable.get(MISSING)

    def change(self) -> Change | None:
        unchanged = self.variable.get(MISSING) is self.before
        return None if unchanged else Change("a context variable", self.variable)

    def undo(self) -> None:
        if self.before is not MISSING:
            self.variable.set(self.before)


class Items(Watch):
    """A list, a deque, a set or a dict."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.before = self._read()

    def _read(self) -> list[Any]:
        items = self.container
        return [*items, *items.values()] if isinstance(items, dict) else list(items)

    def change(self) -> Change | None:
        now, before = self._read(), self.before
        if isinstance(self.container, set):  # whose order may differ after `undo`
            now, before = sorted(now, key=id), sorted(before, key=id)
        if _identical(now, before):
            return None
        return Change(f"a {type(self.container).__name__}", self.container)

    def undo(self) -> None:
        container, before = self.container, self.before
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(before, before[len(before) // 2 :]):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(before)


class Objects(Items):
    """A NumPy array of Python objects."""

    def _read(self) -> list[Any]:
        return list(self.container.flat) if self.container.dtype == object else []

    def undo(self) -> None:
        for index, item in enumerate(self.before):
            self.container.flat[index] = item


class Ends(Watch):
    """A container too long to copy at every call. Only appending can be undone."""

    def __init__(self, container: Any) -> None:
        self.container, self.size, self.before = container, len(container), _ends(container)

    def change(self) -> Change | None:
        if len(self.container) == self.size and _identical(_ends(self.container), self.before):
            return None
        return Change(f"a long {type(self.container).__name__}", self.container)

    def undo(self) -> None:
        while len(self.container) > self.size and not isinstance(self.container, set):
            (self.container.popitem if isinstance(self.container, dict) else self.container.pop)()


def _ends(container: Any) -> tuple[Any, ...]:
    return (container[0], container[-1]) if isinstance(container, (list, deque)) else ()


class State(Watch):
    """Something that can report its state as a value, and perhaps take one back."""

    def __init__(
        self, what: Change, read: Callable[[], Any], write: Callable[[Any], Any] | None = None
    ) -> None:
        self.what, self.read, self.write, self.before = what, read, write, read()

    def change(self) -> Change | None:
        return None if _equal(self.read(), self.before) else self.what

    def undo(self) -> None:
        if self.write is not None:
            self.write(self.before)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_equal(a[key], b[key]) for key in a)
    return np.array_equal(a, b) if hasattr(a, "shape") else a == b


def watch_array(array: np.ndarray) -> Watch:
    """Watch the bytes of an array, or an even sample of a large one."""
    if array.nbytes > MAX_BYTES_COPIED:
        spread = slice(None, None, array.size // 251 | 1)
        return State(Change("a large NumPy array", array), lambda: array.flat[spread].tobytes())

    def write(raw: bytes) -> None:
        with contextlib.suppress(ValueError):  # it was resized
            array[...] = np.frombuffer(raw, array.dtype).reshape(array.shape)

    return State(Change("a NumPy array", array), array.tobytes, write)


def watch_generator(generator: Any) -> Watch:
    """Watch a random generator of Python, NumPy or PyTorch."""
    what = Change("the state of a random generator other than ts.random", generator)
    if isinstance(generator, random.Random):
        return State(what, generator.getstate, generator.setstate)
    if hasattr(generator, "rand"):  # NumPy's RandomState
        return State(what, lambda: generator.get_state(legacy=False), generator.set_state)
    if hasattr(generator, "get_state"):
        return State(what, generator.get_state, generator.set_state)
    bits = getattr(generator, "bit_generator", generator)
    return State(what, lambda: bits.state, lambda state: setattr(bits, "state", state))


def global_generators() -> list[Any]:
    """The generators behind `random`, `np.random` and, if it is loaded, PyTorch."""
    generators = [random.random.__self__, np.random.random.__self__]  # type: ignore[attr-defined]
    if hasattr(sys.modules.get("torch"), "default_generator"):
        generators.append(sys.modules["torch"].default_generator)
    return generators
