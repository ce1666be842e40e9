"""Finding everything that a step's trace can depend on.

Python does the same again if it starts from the same objects and calls nothing with a state of its
own. So we note each object that the step can reach, and insist that every one is of a kind that is
known to be harmless. `purity` gives an unknown thing the benefit of the doubt, because it must let
the step compile. This never does: the only price of giving up is a trace at every call.
"""

from __future__ import annotations

import abc
import builtins
import functools
import typing
import weakref
from collections.abc import Mapping, Sequence
from operator import attrgetter, itemgetter
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.scan import harmless
from tinygrad_seq.scan.harmless import ENGINE, EQUATIONS, LAYERS, home_of, is_special
from tinygrad_seq.scan.premises import (
    CONSTANTS,
    MAX_REFERENCES,
    Premises,
    Unknowable,
    items_of,
    require,
)
from tinygrad_seq.scan.reading import is_library, lineage, mentions, uses
from tinygrad_seq.scan.watches import MISSING

MAX_ARRAY_BYTES = 1 << 18

_FIXED_BASES = (object, tuple, abc.ABC, typing.Generic)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# Wrappers, with the attributes that hold their parts.
_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords", "__dict__"),
    staticmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
}


def premises_of(*roots: Any) -> Premises:
    """What code can reach from `roots`, as it is now. Raises `Unknowable` if that is not all."""
    walk = _Walk()
    walk.pending += (*roots, Tensor)
    for root in roots:
        walk.premises.keep(root)
    seen: dict[int, Any] = {}
    while walk.pending or walk.follow_names():
        each = walk.pending.pop()
        if id(each) not in seen:
            seen[id(each)] = each
            require(len(seen) < MAX_REFERENCES)
            walk.visit(each)
    walk.premises.note(map, attrgetter("__code__"), walk.equations)
    for space, names in walk.looked_up.values():
        if present := [name for name in names if name in space]:
            walk.premises.note(itemgetter(*_several(present)), space)
        if absent := names.difference(present):
            walk.premises.note(filter, space.__contains__, absent)
    return walk.premises


def _several(names: Sequence[str]) -> Sequence[str]:
    """A getter gives a tuple only for two names or more."""
    return names if len(names) > 1 else [*names, *names]


def _nameable(space: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in space.items() if not is_special(str(name))]


class _Walk:
    """Follows the items of containers, and the variables and attributes that any code names."""

    def __init__(self) -> None:
        self.premises = Premises()
        self.pending: list[Any] = []
        self.names = {"forward", "backward", "shape", "dtype"}  # these are named by the engine
        self.waiting: list[tuple[str, Any]] = []  # attributes, until some code names them
        self.classes: set[type] = set()
        self.equations: list[FunctionType] = []
        self.looked_up: dict[int, tuple[Mapping[str, Any], set[str]]] = {}

    def follow_names(self) -> bool:
        """Queue the attributes that have been named. Return whether there are any."""
        self.pending += [value for name, value in self.waiting if name in self.names]
        self.waiting = [pair for pair in self.waiting if pair[0] not in self.names]
        return bool(self.pending)

    def look_up(self, space: Mapping[str, Any], name: str) -> Any:
        self.looked_up.setdefault(id(space), (space, set()))[1].add(name)
        return space.get(name, MISSING)

    def read(self, owner: Any, *names: str, deep: bool = True) -> tuple[Any, ...]:
        """Note some attributes, and return their values."""
        get = attrgetter(*_several(names))
        try:
            self.premises.note(get, self.premises.keep(owner), deep=deep)
        except (AttributeError, ValueError):  # a slot or a variable is not set yet
            raise Unknowable from None
        return get(owner)

    def attributes(self, space: Mapping[str, Any]) -> None:
        named = _nameable(space)
        self.premises.note_equal(space.keys())
        self.premises.note(space.values, deep=any(items_of(value) for _, value in named))
        self.waiting += named

    def visit(self, each: Any) -> None:
        kind = type(each)
        if harmless.is_pure(each):
            return
        if (items := items_of(each)) is not None:  # which were noted along with the container
            require(kind is SimpleNamespace or not kind.__dictoffset__)
            self.pending += items
        elif issubclass(kind, Tensor):
            self.premises.tensors.append(weakref.ref(each))
            self.pending.append(kind)
        elif kind is np.ndarray:
            require(each.dtype.kind in "biuf" and each.nbytes <= MAX_ARRAY_BYTES)
            self.premises.note_array(each)
        elif kind in _PARTS:
            self.pending += self.read(each, *_PARTS[kind])
        elif kind is FunctionType:
            self.function(each)
        elif not issubclass(kind, type):
            self.instance(each)
        elif issubclass(each, Tensor):
            self.tensor_class(each)
        else:  # the step may make an instance
            for base in self.bases(each):
                self.pending += map(vars(base).get, _CONSTRUCTORS)

    def function(self, function: Any) -> None:
        code, space, home = function.__code__, function.__globals__, home_of(function)
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        cells.pop("__class__", None)  # which only serves `super()`
        variables = {name: self.read(cell, "cell_contents")[0] for name, cell in cells.items()}
        if _nameable(vars(function)):
            self.read(function, "__dict__", deep=False)
            self.attributes(vars(function))
        if home.startswith(LAYERS):
            self.names |= mentions(code).names
        if is_library(home) and not home.startswith(EQUATIONS):
            require(home.startswith(ENGINE + LAYERS) or home == "collections")  # as `_replace` is
            self.pending += variables.values()
            if home.startswith(LAYERS):  # for the methods that its helpers call
                helpers = map(space.get, mentions(code).globals)
                self.pending += [each for each in helpers if home_of(each).startswith(LAYERS)]
            return

        if is_library(home):
            self.equations.append(function)
        else:  # reloading a module replaces these
            self.pending += self.read(function, "__code__", "__defaults__", "__kwdefaults__")[1:]
        used = uses(code)
        named = set(used.attributes)
        for name, *path in used.variables:
            named.update(self.follow(variables.get(name), path))
        for name, *path in used.globals:
            value = self.look_up(space, name)
            if value is MISSING and not is_library(home):
                value = self.look_up(vars(builtins), name)
            named.update(self.follow(value, path))
        if code.co_name == "__init__":  # those of its bases are followed already
            named.discard("__init__")
        require(used.is_plain and (is_library(home) or not any(map(harmless.is_prying, named))))
        self.names |= named

    def follow(self, value: Any, path: list[str]) -> list[str]:
        """Go through the modules that `path` starts with. Return the rest of it."""
        while path and type(value) is ModuleType:
            value, path = self.look_up(vars(value), path[0]), path[1:]
            require(value is not MISSING)  # it may come from the module's `__getattr__`
        if path and not is_special(path[0]) and type(value) is type and lineage(value).users:
            self.bases(value)  # as in `Base.forward(self, x, h)`, which makes no instance
        else:
            self.pending.append(value)
        return path

    def instance(self, instance: Any) -> None:
        kind: type = type(instance)
        self.bases(kind)
        self.read(instance, "__class__", *["__dict__"] * bool(kind.__dictoffset__), deep=False)
        held: list[Any] = []
        if slots := [slot.__name__ for slot in lineage(kind).slots]:
            held += self.read(instance, *slots)
            self.pending += held
        if kind.__dictoffset__:
            self.attributes(vars(instance))
            held += vars(instance).values()
            self.pending += filter(harmless.is_searched, held)
        # Or else the premises would keep tensors alive.
        require(kind.__weakrefoffset__ or CONSTANTS.issuperset(map(type, held)))

    def bases(self, kind: type) -> list[type]:
        """Note a class and its bases. Return those that can change."""
        require(type(kind) in (type, abc.ABCMeta))
        bases = [base for base in kind.__mro__ if base not in _FIXED_BASES]
        for base in set(bases) - self.classes:
            self.classes.add(base)
            members = vars(base)
            if base in lineage(kind).users:
                self.read(base, "__name__", "__mro__", deep=False)
                self.attributes(members)
            else:
                require(base.__module__.startswith(ENGINE + LAYERS))
                self.our_class(base)
                self.waiting += _nameable(members)
            self.names.update(members.get("__dataclass_fields__", ()))
            for name, member in members.items():
                if name not in _CONSTRUCTORS and harmless.is_implied(name, member):
                    self.pending.append(member)
        return bases

    def our_class(self, kind: type) -> None:
        members = vars(kind)
        self.premises.note_equal(members.values())
        for name, member in _nameable(members):
            if not hasattr(member, "__get__"):
                self.look_up(members, name)

    def tensor_class(self, kind: type) -> None:
        """Our own members are part of the engine. Any others were put there by the user."""
        require(not lineage(kind).users)
        self.our_class(kind)
        for name, member in vars(kind).items():
            is_used = harmless.is_implied(name, member) or not is_special(name)
            if is_used and not home_of(member).startswith("tinygrad_seq."):
                self.pending.append(member)
