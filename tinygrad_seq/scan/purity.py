"""Telling whether a step changed anything, and undoing it.

One trace stands for every step only if the step is pure. So before each trace we watch what the
step can reach: its closure, its defaults, the globals that it names, and from there the items of
containers and the attributes that any code found so far names. A data set or an optimiser that
hangs on the cell is thus never looked at, unless the step mentions it.

Libraries' code is not read. If the step reaches one that may keep state, the global random
generators are watched, and the snapshot is marked as partial. docs/scan.md lists what stays unseen.
"""

from __future__ import annotations

import array
import contextlib
import functools
import gc
import io
import logging
import random
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from tinygrad_seq.autograd.place import Source
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.scan import reading, watches
from tinygrad_seq.scan.reading import is_library, is_stateless, lineage
from tinygrad_seq.scan.watches import Attributes, Change, Global, Slot, State, Watch

MAX_OBJECTS = 5_000
MAX_ITEMS_FOLLOWED = 256


class Snapshot:
    """What `step` can reach, as it is now.

    A trace refuses updates of tensors by itself. To run the step on values, pass `tensors=True`.
    """

    def __init__(self, step: Any, tensors: bool = False) -> None:
        self.watches: list[Watch] = []
        self.codes: list[CodeType] = []  # the user's, outermost first
        self.is_partial = False  # whether the step reaches something that may have hidden state
        self._names: set[str] = set()
        self._reaches_iterator = self._reaches_numpy = False
        self._visitors = _VISITORS_WITH_TENSORS if tensors else _VISITORS
        self._seen: dict[int, Any] = {}
        self._classes: set[type] = set()
        self._pending = [step]
        self._waiting: list[tuple[str, Any]] = []  # attributes, until some code names them
        while self._pending:
            self._visit_pending()
            self._follow_named()
        if self.is_partial or (self._reaches_numpy and reading.DRAWING in self._names):
            self.is_partial = True
            self.watches += map(watches.watch_generator, watches.global_generators())

    def consumes_iterator(self) -> bool:
        """Whether the step may advance an iterator, which could not be undone."""
        return self._reaches_iterator and not self._names.isdisjoint(reading.ADVANCING)

    def changes(self) -> list[Change]:
        """What has changed since."""
        return [change for watch in self.watches if (change := watch.change())]

    def source(self, change: Change) -> Source | None:
        """The line that is likeliest to have made a change."""
        if isinstance(change.subject, str):
            return reading.first_use(self.codes, {change.subject})
        known = [pair for watch in self.watches for pair in watch.names().items()]
        names = {name for name, value in known if value is change.subject}
        return reading.first_use(self.codes, names or {reading.DRAWING})

    def restore(self) -> bool:
        """Undo the changes. Return whether all of them could be."""
        for watch in self.watches:
            if watch.change():
                watch.undo()
        return not self.changes()

    def _visit_pending(self) -> None:
        seen, visitors = self._seen, self._visitors
        for each in self._pending:  # which grows meanwhile
            visit = visitors[type(each)]
            if visit is not None and id(each) not in seen:
                if len(seen) == MAX_OBJECTS:
                    self.is_partial = True
                    break
                seen[id(each)] = each
                visit(self, each)
        self._pending = []

    def _follow_named(self) -> None:
        names, waiting, self._waiting = self._names, self._waiting, []
        reflects = not names.isdisjoint(reading.REFLECTING)
        for name, value in waiting:
            if name in names or name in reading.IMPLIED or (reflects and name[:2] != "__"):
                self._pending.append(value)
            else:
                self._waiting.append((name, value))

    def _attributes(self, owner: Any) -> None:
        self.watches.append(watch := Attributes(owner))
        visitors = self._visitors
        for pair in watch.before.items():
            if visitors[type(pair[1])] is not None:
                self._waiting.append(pair)

    def _class_of_instance(self, kind: type) -> None:
        users, names, stateless, _ = lineage(kind)
        self._names |= names
        self.is_partial |= not stateless
        for base in users:
            if base not in self._classes:
                self._attributes(base)
        self._classes.update(users, (kind,))

    # One method for each kind of object; `_KINDS` below says which

    def function(self, function: FunctionType) -> None:
        code, space = function.__code__, function.__globals__
        if function.__closure__:
            for name, cell in zip(code.co_freevars, function.__closure__):
                if name != "__class__":  # which only serves `super()`
                    self.watches.append(variable := Slot(cell, watches.CELL_CONTENTS, name))
                    self._pending.append(variable.before)
        if is_library(module := space.get("__name__")):
            self.is_partial |= not is_stateless(module)
            if function.__closure__:
                self._names |= reading.library_names(code)
            return
        names, used, imports = reading.mentions(code)
        self.codes.append(code)
        self._names |= names
        self._pending += (function.__defaults__, function.__kwdefaults__)
        self._pending += map(sys.modules.get, imports)
        for name in used:
            self.watches.append(watch := Global(space, name))
            self._pending.append(watch.before)
        self._attributes(function)

    def method(self, method: MethodType) -> None:
        self._pending += (method.__func__, method.__self__)

    def builtin(self, builtin: BuiltinFunctionType) -> None:
        self._names.add(builtin.__name__.strip("_"))  # `next`, or an iterator's `__next__`
        self._pending.append(builtin.__self__)
        self.is_partial |= builtin.__self__ is None  # as PyTorch's functions have it

    def wrapper(self, wrapper: Any) -> None:
        parts = ("func", "args", "keywords", "__func__", "fget", "fset")
        self._pending += [getattr(wrapper, name, None) for name in parts]

    def view(self, view: Any) -> None:
        self._pending += [view.obj] if type(view) is memoryview else gc.get_referents(view)

    def weak(self, reference: Any) -> None:
        with contextlib.suppress(ReferenceError):  # a proxy hands out its target's bound methods
            is_proxy = type(reference) in weakref.ProxyTypes
            self._pending.append(reference.__sizeof__.__self__ if is_proxy else reference())

    def context_variable(self, variable: ContextVar[Any]) -> None:
        self.watches.append(watch := watches.ContextVariable(variable))
        self._pending.append(watch.before)

    def module(self, module: ModuleType) -> None:
        name = vars(module).get("__name__")
        if not is_library(name):
            self._attributes(module)
        elif module is np:
            self._reaches_numpy = True
        elif not is_stateless(name):
            self.is_partial = True

    def kind(self, kind: type) -> None:
        self._class_of_instance(kind)
        for base in lineage(kind).users:  # the step may make an instance
            self._pending += map(vars(base).get, ("__new__", "__init__", "__post_init__"))

    def instance(self, instance: Any) -> None:
        kind: type = type(instance)
        if kind not in self._classes:
            self._class_of_instance(kind)
        # Some C types, such as TypeVar on newer Pythons, have a dict but do not show it.
        has_dict = kind.__dictoffset__ or issubclass(kind, threading.local)
        if has_dict and hasattr(instance, "__dict__"):
            self._attributes(instance)
        for descriptor in lineage(kind).slots:
            self.watches.append(slot := Slot(instance, descriptor, descriptor.__name__))
            self._waiting.append((slot.name, slot.before))

    def container(self, container: Any) -> None:
        size = len(container)
        if not isinstance(container, (tuple, frozenset)):
            is_short = size <= watches.MAX_ITEMS_COPIED
            self.watches.append((watches.Items if is_short else watches.Ends)(container))
        if size <= MAX_ITEMS_FOLLOWED:
            self._pending += container.values() if isinstance(container, dict) else container
        else:
            self.is_partial = True
        if type(container) not in (tuple, list, dict):
            self.instance(container)
        if isinstance(container, defaultdict):
            self._pending.append(container.default_factory)

    def ndarray(self, values: np.ndarray) -> None:
        if values.dtype.hasobject:
            self.is_partial = True
            if values.size <= MAX_ITEMS_FOLLOWED:
                self.watches.append(watches.Objects(values))
                self._pending += values.flat
        elif values.flags.writeable:
            self.watches.append(watches.watch_array(values))
            self.is_partial |= values.nbytes > watches.MAX_BYTES_COPIED

    def buffer(self, buffer: Any) -> None:
        write = functools.partial(buffer.__setitem__, slice(None))
        what = Change(f"a Python {type(buffer).__name__}", buffer)
        self.watches.append(State(what, lambda: buffer[:], write))

    def tensor(self, tensor: Tensor) -> None:
        self.watches += [Slot(tensor, slot, slot.__name__) for slot in lineage(Tensor).slots]

    def torch_tensor(self, tensor: Any) -> None:
        self.is_partial = True
        if not tensor.is_inference():  # those do not count their updates
            self.watches.append(State(Change("a PyTorch tensor", tensor), lambda: tensor._version))

    def generator(self, generator: Any) -> None:
        self.watches.append(watches.watch_generator(generator))

    def iterator(self, iterator: Any) -> None:
        self._reaches_iterator = self.is_partial = True

    def opaque(self, thing: Any) -> None:
        self.is_partial = True


Visit = Callable[[Snapshot, Any], None]

_CONSTANT = (int, float, complex, str, bytes, range, slice, type(None), np.generic, np.dtype)
# The first match counts. Names stand for classes that are not worth an import.
_KINDS: list[tuple[Any, Visit | None]] = [
    ((*_CONSTANT, np.ufunc, Tensor, logging.Logger), None),
    ((io.IOBase, random.SystemRandom), Snapshot.opaque),
    (FunctionType, Snapshot.function),
    (MethodType, Snapshot.method),
    ((BuiltinFunctionType, MethodWrapperType), Snapshot.builtin),
    ((functools.partial, functools.partialmethod, functools.cached_property), Snapshot.wrapper),
    ((staticmethod, classmethod, property), Snapshot.wrapper),
    ((MappingProxyType, memoryview), Snapshot.view),
    ((weakref.ref, *weakref.ProxyTypes), Snapshot.weak),
    (ContextVar, Snapshot.context_variable),
    (ModuleType, Snapshot.module),
    (type, Snapshot.kind),
    ((tuple, frozenset, list, dict, set, deque), Snapshot.container),
    (np.ndarray, Snapshot.ndarray),
    ((bytearray, array.array), Snapshot.buffer),
    (random.Random, Snapshot.generator),
    ({"numpy.Generator", "numpy.RandomState", "numpy.BitGenerator"}, Snapshot.generator),
    ({"torch.Generator"}, Snapshot.generator),
    ({"torch.Tensor"}, Snapshot.torch_tensor),
]


class _Visitors(dict[type, Visit | None]):
    """The method for each class, or None where there is nothing to watch."""

    def __init__(self, kinds: list[tuple[Any, Visit | None]]) -> None:
        self.kinds = kinds

    def __missing__(self, kind: type) -> Visit | None:
        if len(self) > 1024:
            self.clear()
        visit = self[kind] = self._choose(kind)
        return visit

    def _choose(self, kind: type) -> Visit | None:
        names = {f"{str(base.__module__).split('.')[0]}.{base.__name__}" for base in kind.__mro__}
        for kinds, visit in self.kinds:
            if names & kinds if isinstance(kinds, set) else issubclass(kind, kinds):
                return visit
        if issubclass(kind, Iterator) and not lineage(kind).users:
            return Snapshot.iterator
        return None if kind is object else Snapshot.instance


_VISITORS = _Visitors(_KINDS)
_VISITORS_WITH_TENSORS = _Visitors([(Tensor, Snapshot.tensor), *_KINDS])
