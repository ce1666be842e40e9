"""Everything that a step's trace can depend on, so that it can be checked in place of tracing.

Python does the same again if it starts from the same objects and calls nothing with a state of its
own. So we note each object that the step can reach, and insist that every one is of a kind that is
known to be harmless. `purity` gives an unknown thing the benefit of the doubt, because it must let
the step compile. This never does: the only price of giving up is a trace at every call.
"""

from __future__ import annotations

import abc
import builtins
import collections
import functools
import math
import operator
import typing
import weakref
from collections.abc import Callable, Collection, Mapping
from itertools import chain
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.scan.reading import is_library, lineage, mentions, with_nested
from tinygrad_seq.scan.watches import MISSING

MAX_REFERENCES = 2_000  # checking more would take about as long as tracing
MAX_ARRAY_BYTES = 1 << 18


class Unknowable(Exception):
    """The step reaches something that could change unseen."""


class Inert:
    """Marks an object that no step reads, though it may hang on something that a step reaches."""

    __slots__ = ()


_CONSTANT = {bool, int, float, complex, str, bytes, range, type(None), type(...), object}
_CONSTANT |= {MemberDescriptorType, type(collections.namedtuple("Pair", "a").a)}  # type: ignore[attr-defined]
_PURE_KINDS = (np.ufunc, type(np.concatenate), np.number, np.bool_, np.dtype, Inert)
_PURE_BUILTINS = (
    *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "int", "isinstance"),
    *("len", "list", "map", "max", "min", "pow", "range", "reversed", "round", "slice", "sorted"),
    *("sum", "super", "tuple", "zip"),
)
_PURE = [
    *(getattr(builtins, name) for name in _PURE_BUILTINS),
    *filter(callable, vars(math).values()),
    *(np.arange, np.asarray, np.eye, np.finfo, np.full, np.ndarray, np.ones, np.tri, np.zeros),
    tuple.__new__,  # which named tuples are made with
]
_PURE_IDS = set(map(id, _PURE))
_PURE_BASES = (object, tuple, SimpleNamespace, abc.ABC, typing.Generic)
# Code that depends only on its arguments, the thread's mode and the values of tensors.
_TRUSTED = tuple(
    f"tinygrad_seq.{name}"
    for name in ("ops.", "nn.", "cells.", "tree", "autograd.mode", "autograd.function")
)
# These lead behind a tensor's shape and dtype, or into the call stack.
_PRYING = {"array", "node", "variable", "name", "grad", "_grad", "zero_grad", "is_leaf"}
_PRYING |= {"gi_frame", "f_back", "mro", "ctypes", "flags", "base", "strides"}
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class Premises:
    """What `step` can reach, as it is now. Raises `Unknowable` unless that is all of it.

    Attributes:
        tensors: the tensors among it. What they hold is left to the caller to check.
    """

    def __init__(self, step: Any) -> None:
        walk = _Walk(step)
        self.tensors, self._arrays = walk.tensors, walk.arrays
        self._readers, self._read = walk.readers, walk.read
        self._views, self._items = walk.views, list(chain.from_iterable(walk.viewed))
        self._sizes, self._contents = list(map(len, walk.viewed)), walk.contents

    def hold(self) -> bool:
        """Whether every name and container still leads to the very same objects."""
        try:
            return (
                all(map(operator.is_, map(operator.call, self._readers), self._read))
                and list(map(len, self._views)) == self._sizes
                and all(map(operator.is_, chain.from_iterable(self._views), self._items))
                and list(map(_contents, self._arrays)) == self._contents
            )
        except (ReferenceError, RuntimeError, ValueError):  # something was deleted or resized
            return False


def _contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


class _Walk:
    """Follows all that an instance or a container holds, and what code names elsewhere."""

    def __init__(self, step: Any) -> None:
        self.step = step
        self.readers: list[Callable[[], Any]] = []
        self.read: list[Any] = []  # what each reader gave
        self.views: list[Collection[Any]] = []
        self.viewed: list[list[Any]] = []  # what each view showed
        self.arrays: list[np.ndarray] = []
        self.contents: list[tuple[Any, ...]] = []
        self.tensors: list[Tensor] = []
        self.mentioned: set[str] = set()  # by the user's code
        self.hooks: set[str] = {"hidden_size"}  # what our own code may look up on a user's class
        self.classes: dict[type, set[str]] = {}  # each with the names that were followed
        self.modules: dict[ModuleType, set[str]] = {}
        self.pending: list[Any] = []

        seen: dict[int, Any] = {}
        self.visit(step)
        while self.pending or self.follow_names():
            each = self.pending.pop()
            self.require(each is not step and len(seen) < MAX_REFERENCES)
            if id(each) not in seen:
                seen[id(each)] = each
                self.visit(each)
        self.require(len(self.read) + sum(map(len, self.viewed)) < MAX_REFERENCES)

    @staticmethod
    def require(condition: bool) -> None:
        if not condition:
            raise Unknowable

    def note(self, read: Callable[..., Any], *arguments: Any) -> Any:
        self.readers.append(functools.partial(read, *arguments))
        self.read.append(self.readers[-1]())
        return self.read[-1]

    def note_items(self, *views: Collection[Any]) -> list[Any]:
        self.require(max(map(len, views)) < MAX_REFERENCES)
        self.views += views
        self.viewed += map(list, views)
        return list(chain.from_iterable(self.viewed[-len(views) :]))

    def note_mapping(self, mapping: Mapping[Any, Any]) -> list[Any]:
        return self.note_items(mapping.keys(), mapping.values())

    def visit(self, each: Any) -> None:
        kind = type(each)
        if kind in _CONSTANT or issubclass(kind, _PURE_KINDS) or id(each) in _PURE_IDS:
            return
        if issubclass(kind, Tensor):
            self.require(kind.__module__.startswith("tinygrad_seq."))
            self.tensors.append(each)
        elif kind is np.ndarray:
            self.require(each.dtype.kind in "biuf" and each.nbytes <= MAX_ARRAY_BYTES)
            self.arrays.append(each)
            self.contents.append(_contents(each))
        elif kind in _PARTS:
            self.pending += [getattr(each, name) for name in _PARTS[kind]]
        elif kind is list:
            self.pending += self.note_items(each)
        elif kind is dict:
            self.pending += self.note_mapping(each)
        elif kind is FunctionType:
            self.function(each)
        elif kind is ModuleType:
            self.module(each)
        elif issubclass(kind, type):
            self.named_class(each)
        else:
            self.instance(each)

    def function(self, function: Any) -> None:
        code, space = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if name != "__class__":  # which only serves `super()`
                try:
                    self.pending.append(self.note(getattr, cell, "cell_contents"))
                except ValueError:  # it is not set yet
                    raise Unknowable from None
        home = str(space.get("__name__"))
        if home.startswith(_TRUSTED) or home == "collections":
            return
        self.require(not is_library(home))
        self.read_code(code)
        for name in mentions(code).globals:
            value = self.note(space.get, name, MISSING)
            self.pending.append(vars(builtins).get(name) if value is MISSING else value)
        if function is self.step:  # it will hold these premises, so they must not hold it
            self.require(all(isinstance(each, Inert) for each in vars(function).values()))
            function = weakref.proxy(function)
        else:
            self.pending += self.note_mapping(self.note(vars, function))
        self.note(getattr, function, "__code__")  # which reloading replaces
        self.pending += [
            self.note(getattr, function, n) for n in ("__defaults__", "__kwdefaults__")
        ]

    def read_code(self, code: CodeType) -> None:
        names = {name for each in with_nested(code) for name in each.co_names}
        self.require(not mentions(code).imports and names.isdisjoint(_PRYING))
        self.require(set(filter(_is_special, names)) <= {"__init__", "__call__"})
        self.mentioned |= names

    def module(self, module: ModuleType) -> None:
        name = str(vars(module).get("__name__"))
        is_known = module in (np, math) or name.partition(".")[0] == "tinygrad_seq"
        self.require(is_known or not (is_library(name) or "__getattr__" in vars(module)))
        self.modules[module] = set()

    def named_class(self, kind: type) -> None:
        """A class that the step may make an instance of."""
        is_plain = kind.__module__ in ("builtins", "numpy") or kind.__module__.startswith(
            "tinygrad"
        )
        if not (is_plain and issubclass(kind, (Exception, np.generic, Tensor))):
            for base in self.bases(kind):
                self.pending += map(vars(base).get, _CONSTRUCTORS)

    def instance(self, instance: Any) -> None:
        kind: type = type(instance)
        if isinstance(instance, tuple):
            self.require(tuple.__len__(instance) < MAX_REFERENCES)
            self.pending += tuple.__iter__(instance)
        if kind is tuple:
            return
        self.bases(self.note(type, instance))
        if kind.__dictoffset__:
            self.pending += self.note_mapping(self.note(vars, instance))
        for slot in lineage(kind).slots:
            self.pending.append(self.note(getattr, instance, slot.__name__, MISSING))

    def bases(self, kind: type) -> list[type]:
        """Note a class and its bases. Return those that can change."""
        self.require(type(kind) in (type, abc.ABCMeta))
        users, names, _, _ = lineage(kind)
        self.hooks |= names
        bases = [base for base in self.note(getattr, kind, "__mro__") if base not in _PURE_BASES]
        for base in bases:
            if base not in users:
                self.require(base.__module__.startswith(_TRUSTED))
                self.hooks.update(vars(base))
            if base not in self.classes:
                self.classes[base] = {*_CONSTRUCTORS, "__repr__"}
                self.note_mapping(vars(base))
        return bases

    def follow_names(self) -> bool:
        """Queue the members of classes and modules that code may use. Return whether any are."""
        for kind, followed in self.classes.items():
            for name, member in vars(kind).items():
                if _is_special(name):  # Python calls these by itself
                    is_used = callable(member) or isinstance(member, (property, classmethod))
                else:
                    is_used = name in self.mentioned or name in self.hooks
                if is_used and name not in followed:
                    followed.add(name)
                    self.pending.append(member)
        for module, followed in self.modules.items():
            space, listed = vars(module), dir(module)
            for name in self.mentioned - followed:
                self.require(name in space or name not in listed)  # or else it loads on first use
                if name in space or not is_library(space["__name__"]):
                    self.pending.append(self.note(space.get, name, MISSING))
            followed |= self.mentioned
        return bool(self.pending)


# Immutable things, with the attributes that hold their parts.
_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
}
