"""Telling whether a step changed anything, and undoing it.

One trace stands for every step only if the step is pure. So before each trace we note what the step
can reach: its closure, the globals and module attributes that its code names, the attributes of the
objects found that way, and the containers, arrays and random generators among them.

Out of sight are: state inside C extensions, files and the clock; objects past the first
`MAX_OBJECTS`; what the items of a long container hold; and all but a sample of a large array. A step
is also traced twice when it is first met, which catches those that change its numbers right away.
"""

from __future__ import annotations

import dis
import functools
import io
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor

MAX_OBJECTS = 2000
MAX_ITEMS_FOLLOWED = 256
MAX_ITEMS_COPIED = 10_000
MAX_BYTES_COPIED = 1 << 16

_MISSING = object()
_INERT = (
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    type(None),
    Tensor,
    np.generic,
    np.dtype,
    np.ufunc,
    io.IOBase,
    random.SystemRandom,
)
_LIBRARIES = {"tinygrad_seq", "numpy", *sys.stdlib_module_names}


def _is_library(module: str | None) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that some code uses, and all names in it, nested functions included."""
    used = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    names = set(code.co_names)
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        used += _names(inner)[0]
        names |= _names(inner)[1]
    return tuple(dict.fromkeys(used)), frozenset(names)


def _same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


class Snapshot:
    """What `step` can reach, as it is now."""

    def __init__(self, step: Any) -> None:
        # Each is a description, a test that it is unchanged, and a way to restore it, if any.
        self.watched: list[tuple[Any, Callable[[], bool], Callable[[], Any] | None]] = []
        self.codes: list[CodeType] = []
        self.names: set[str] = set()
        self.modules: list[ModuleType] = []
        self.iterator: Any = None
        self.pending = [step]
        self.seen: set[int] = set()
        while self.pending:
            self._walk()
            for module in self.modules:
                self._module_attributes(module)
            self.pending = [each for each in self.pending if id(each) not in self.seen]

    def _walk(self) -> None:
        seen = self.seen
        for each in self.pending:
            visit = _visitor(type(each))
            if visit is not None and id(each) not in seen and len(seen) < MAX_OBJECTS:
                seen.add(id(each))
                visit(self, each)
        self.pending = []

    def consumes_iterator(self) -> bool:
        """Whether the step may advance an iterator, which could not be undone."""
        return self.iterator is not None and not self.names.isdisjoint(
            ("next", "__next__", "send", "islice")
        )

    def changes(self) -> list[str]:
        return [what() for what, is_unchanged, _ in self.watched if not is_unchanged()]

    def restore(self) -> bool:
        """Undo the changes. Return whether all of them could be."""
        for _, is_unchanged, undo in self.watched:
            if undo is not None and not is_unchanged():
                undo()
        return not self.changes()

    # One method for each kind of object

    def function(self, function: FunctionType) -> None:
        self.pending += function.__closure__ or ()
        if _is_library(function.__module__):
            return
        used, names = _names(function.__code__)
        self.codes.append(function.__code__)
        self.names |= names
        self.pending += (function.__defaults__, function.__kwdefaults__)
        self._entries(function.__globals__, used, "the global")
        self._attributes(function)

    def method(self, method: Any) -> None:
        self.names.add(method.__name__)
        self.pending += (method.__self__, getattr(method, "__func__", None))

    def wrapper(self, wrapper: Any) -> None:
        self.pending += [
            getattr(wrapper, name, None)
            for name in ("func", "args", "keywords", "__func__", "fget")
        ]

    def cell(self, cell: CellType) -> None:
        def contents() -> Any:
            try:
                return cell.cell_contents
            except ValueError:
                return _MISSING

        def undo() -> None:
            cell.cell_contents = before
            if before is _MISSING:
                del cell.cell_contents

        before = contents()
        self.pending.append(before)
        self.watched.append(
            (lambda: "a variable of the enclosing function", lambda: contents() is before, undo)
        )

    def module(self, module: ModuleType) -> None:
        if module.__name__ == "numpy.random":
            self.pending.append(module.random.__self__)
        elif module is random:
            self.pending.append(random.random.__self__)  # type: ignore[attr-defined]
        elif module is np or not _is_library(module.__name__):
            self.modules.append(module)

    def _module_attributes(self, module: ModuleType) -> None:
        if module is not np:
            self._entries(
                vars(module), tuple(self.names & vars(module).keys()), f"{module.__name__}'s"
            )
        elif "random" in self.names:
            self.pending.append(np.random)
        self.pending = [
            each for each in self.pending if _visitor(type(each)) and len(self.seen) < MAX_OBJECTS
        ]

    def kind(self, kind: type) -> None:
        if not _is_library(kind.__module__):
            self._attributes(kind, skip=("__init__", "__dataclass_fields__", "__annotations__"))
            self.pending += kind.__bases__

    def instance(self, instance: Any) -> None:
        self.pending.append(type(instance))
        self._attributes(instance)

    def _attributes(self, owner: Any, skip: tuple[str, ...] = ()) -> None:
        slots = _slots(type(owner))

        def attributes() -> dict[str, Any]:
            found = dict(getattr(owner, "__dict__", ()))
            for name in slots:
                found[name] = getattr(owner, name, _MISSING)
            return found

        def changed() -> list[str]:
            now = attributes()
            return [
                name
                for name in now | before
                if now.get(name, _MISSING) is not before.get(name, _MISSING)
            ]

        def undo() -> None:
            base: Any = type if isinstance(owner, type) else object
            for name in changed():
                if before.get(name, _MISSING) is _MISSING:
                    base.__delattr__(owner, name)
                else:
                    base.__setattr__(owner, name, before[name])

        before = attributes()
        self.pending += (
            [value for name, value in before.items() if name not in skip]
            if skip
            else before.values()
        )
        self.watched.append(
            (
                lambda: f"the attribute `{changed()[0]}`",
                lambda: _same(attributes().values(), before.values()) or not changed(),
                undo,
            )
        )

    def _entries(self, space: dict[str, Any], names: tuple[str, ...], what: str) -> None:
        before = [space.get(name, _MISSING) for name in names]
        self.pending += before

        def changed() -> list[tuple[str, Any]]:
            return [(n, old) for n, old in zip(names, before) if space.get(n, _MISSING) is not old]

        def undo() -> None:
            for name, old in changed():
                space[name] = old
                if old is _MISSING:
                    del space[name]

        self.watched.append((lambda: f"{what} `{changed()[0][0]}`", lambda: not changed(), undo))

    def frozen(self, items: Any) -> None:
        if len(items) <= MAX_ITEMS_FOLLOWED:
            self.pending += items

    def container(self, container: Any) -> None:
        def what() -> str:
            return f"a {type(container).__name__}"

        def items() -> list[Any]:
            return (
                [*container, *container.values()]
                if isinstance(container, dict)
                else list(container)
            )

        def undo() -> None:
            container.clear()
            if isinstance(container, dict):
                for key, value in zip(before, before[size:]):
                    container[key] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(before)

        def shorten() -> None:
            if isinstance(container, list):
                del container[size:]

        size = len(container)
        if size > MAX_ITEMS_COPIED:
            self.watched.append((what, lambda: len(container) == size, shorten))
            return
        before = items()
        if size <= MAX_ITEMS_FOLLOWED:
            self.pending += before
        is_set = isinstance(container, set)
        self.watched.append(
            (what, lambda: container == set(before) if is_set else _same(items(), before), undo)
        )

    def array(self, array: np.ndarray) -> None:
        if not array.flags.writeable or array.dtype.hasobject:
            return
        if array.nbytes <= MAX_BYTES_COPIED:
            before = array.copy()
            self.watched.append(
                (
                    lambda: "a NumPy array",
                    lambda: array.tobytes() == before.tobytes(),
                    lambda: np.copyto(array, before),
                )
            )
        else:
            spread = slice(None, None, array.size // 251 | 1)
            sample = array.flat[spread].tobytes()
            self.watched.append(
                (
                    lambda: "a large NumPy array",
                    lambda: array.flat[spread].tobytes() == sample,
                    None,
                )
            )

    def generator(self, generator: Any) -> None:
        if isinstance(generator, random.Random):
            read, write = generator.getstate, generator.setstate
        elif isinstance(generator, np.random.RandomState):
            read, write = functools.partial(generator.get_state, legacy=False), generator.set_state  # type: ignore[assignment]
        else:
            bits = getattr(generator, "bit_generator", generator)
            read, write = (lambda: bits.state), functools.partial(setattr, bits, "state")  # type: ignore[assignment]
        before = read()
        self.watched.append(
            (
                lambda: "a NumPy or Python random generator",
                lambda: _equal(read(), before),
                lambda: write(before),
            )
        )

    def unrepeatable(self, iterator: Any) -> None:
        self.iterator = iterator


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_equal(a[key], b[key]) for key in a)
    return a.tobytes() == b.tobytes() if isinstance(a, np.ndarray) else a == b


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[str, ...]:
    declared = [vars(base).get("__slots__", ()) for base in kind.__mro__]
    names = [name for each in declared for name in ([each] if isinstance(each, str) else each)]
    return tuple(name for name in names if not name.startswith("__"))


@functools.lru_cache(maxsize=1024)
def _visitor(kind: type) -> Callable[[Snapshot, Any], None] | None:
    if kind is object or issubclass(kind, _INERT):
        return None
    if issubclass(kind, random.Random) or (
        kind.__module__.startswith("numpy.random")
        and issubclass(kind, (np.random.Generator, np.random.RandomState, np.random.BitGenerator))
    ):
        return Snapshot.generator
    visitors: list[tuple[Any, Callable[[Snapshot, Any], None]]] = [
        (FunctionType, Snapshot.function),
        ((MethodType, BuiltinMethodType, MethodWrapperType), Snapshot.method),
        ((functools.partial, staticmethod, classmethod, property), Snapshot.wrapper),
        (CellType, Snapshot.cell),
        (ModuleType, Snapshot.module),
        (type, Snapshot.kind),
        ((tuple, frozenset), Snapshot.frozen),
        ((list, dict, set, deque, bytearray), Snapshot.container),
        (np.ndarray, Snapshot.array),
    ]
    for kinds, visit in visitors:
        if issubclass(kind, kinds):
            return visit
    if issubclass(kind, Iterator) and _is_library(kind.__module__):
        return Snapshot.unrepeatable
    return Snapshot.instance if kind.__dictoffset__ or _slots(kind) else None
