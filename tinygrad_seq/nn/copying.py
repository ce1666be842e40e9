"""Copies of modules that share no weight with the original.

`copy.deepcopy` shares functions and classes, so the copy of `self.f = lambda x: self.linear(x)`
would still run the original's layer. Here each function, class or Python module that leads to
weights gets a twin that leads to their copies. The twins go into the memo of `deepcopy`, which then
does the rest.
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.native.lock import updating
from tinygrad_seq.nn.module import Module

M = TypeVar("M", bound=Module)
Objects = dict[int, Any]  # by id

_WEIGHTS = (Module, Tensor, np.ndarray)
_CONSTANTS = {int, float, bool, str, bytes, type(None)}
_CODE = (FunctionType, type, ModuleType)
_CARRIED = ("__defaults__", "__kwdefaults__", "__dict__")  # by a function
_RECORDS = (Module, SimpleNamespace, argparse.Namespace)


def independent_copy(module: M) -> M:
    """A copy of `module` whose functions use the copy's own layers and weights."""
    return _copied(module, (), outside=False)[0][0]


def snapshot(module: Module, *others: Any) -> tuple[Any, list[Module]]:
    """Copies of the arguments and of all weights that they use; and the modules among those."""
    return _copied(module, others, outside=True)


def _copied(module: Module, others: tuple[Any, ...], outside: bool) -> tuple[Any, list[Module]]:
    roots = (module, *others)
    with updating:
        held = _reached([module], lambda each: () if isinstance(each, _CODE) else _parts(each))
        holders: dict[int, list[Any]] = defaultdict(list)

        def noted_parts(holder: Any) -> Iterator[Any]:
            for part in _parts(holder):
                holders[id(part)].append(holder)
                yield part

        found = _reached(roots, noted_parts)
        weights = [
            each for each in (found if outside else held).values() if isinstance(each, _WEIGHTS)
        ]
        leading = _reached(weights, lambda each: holders[id(each)])
        memo = {key: each for key, each in found.items() if key not in leading and key not in held}
        _Twins(leading, memo).make()
        copies = copy.deepcopy(roots, memo)
    return copies, [
        memo[id(each)] for each in weights if isinstance(each, Module) and id(each) in memo
    ]


def _reached(roots: Iterable[Any], parts: Callable[[Any], Iterable[Any]]) -> Objects:
    found: Objects = {}
    pending = list(roots)
    while pending:
        each = pending.pop()
        if type(each) not in _CONSTANTS and id(each) not in found:
            found[id(each)] = each
            pending += parts(each)
    return found


def _parts(each: Any) -> list[Any]:
    """What an object can use when it runs."""
    if isinstance(each, FunctionType):
        named = _named(each.__globals__, _names(each.__code__))
        return [*(each.__closure__ or ()), *[getattr(each, name) for name in _CARRIED], *named]
    if isinstance(each, CellType):
        with suppress(ValueError):  # the variable is not set yet
            return [each.cell_contents]
    if isinstance(each, type):
        unused = "__init__" if issubclass(each, Module) else None  # the copy is built already
        members = [member for name, member in vars(each).items() if name != unused]
        return [] if _is_library(each.__module__) else [*each.__bases__, *members]
    if isinstance(each, MethodType):
        return [each.__func__, each.__self__]
    if isinstance(each, (staticmethod, classmethod)):
        return [each.__func__]
    if isinstance(each, property):
        return [each.fget]
    if isinstance(each, partial):
        return [each.func, each.args, each.keywords]
    if isinstance(each, dict):
        return list(each.values())
    if isinstance(each, (list, tuple, set, frozenset, deque)):
        return list(each)
    if isinstance(each, _RECORDS) or not (
        isinstance(each, Tensor) or _is_library(type(each).__module__)
    ):
        slots = [
            getattr(each, name, None)
            for base in type(each).__mro__
            if not _is_library(base.__module__)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        ]
        return [type(each), *getattr(each, "__dict__", {}).values(), *slots]
    return []


def _is_library(name: str | None) -> bool:
    """Whether a Python module is ours, Python's or an installed one, and so holds no weights."""
    top = str(name).partition(".")[0]
    if top == "tinygrad_seq" or (top in sys.stdlib_module_names and top != "__main__"):
        return True
    return top != "__main__" and "-packages" in str(getattr(sys.modules.get(top), "__file__", ""))


def _names(code: CodeType) -> frozenset[str]:
    """The globals and attributes that some code names, with the functions inside it."""
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(code.co_names).union(*inner)


def _named(space: dict[str, Any], names: frozenset[str]) -> list[Any]:
    """The values of `names` among some globals, and in the Python modules among those."""
    if _is_library(space.get("__name__")):
        return []
    values = [space[name] for name in names if name in space]
    for name in names:
        if isinstance(space.get(name), ModuleType):
            values += _named(vars(space[name]), names - {name})
    return values


class _Twins:
    """Fills a memo with twins of the code among `leading`: empty at first, as it has cycles."""

    def __init__(self, leading: Objects, memo: Objects) -> None:
        self.leading, self.memo = leading, memo
        self.fillings: list[Callable[[], Any]] = []

    def make(self) -> None:
        for each in self.leading.values():
            self.twin(each)
        for fill in self.fillings:
            fill()

    def twin(self, each: Any) -> Any:
        if (
            id(each) in self.leading
            and id(each) not in self.memo
            and (made := self.begun(each)) is not None
        ):
            self.memo[id(each)] = made
        return self.memo.get(id(each), each)

    def later(self, put: Callable[[Any], Any], value: Any) -> None:
        self.fillings.append(lambda: put(copy.deepcopy(value, self.memo)))

    def begun(self, each: Any) -> Any:
        """The twin of an object that `deepcopy` would share or refuse. For any other, None."""
        if isinstance(each, CellType):
            cell = CellType()
            self.later(partial(setattr, cell, "cell_contents"), each.cell_contents)
            return cell
        if isinstance(each, FunctionType):
            return self.function(each)
        if isinstance(each, type):
            return self.kind(each)
        if isinstance(each, (staticmethod, classmethod)):
            return type(each)(self.twin(each.__func__))
        if isinstance(each, property):
            return each.getter(self.twin(each.fget))
        if isinstance(each, MethodType) and id(each.__func__) in self.leading:
            bound: Any = partial(self.twin(each.__func__))  # a method could not be filled in later
            self.later(
                lambda owner: bound.__setstate__((bound.func, (owner,), {}, None)), each.__self__
            )
            return bound
        return None

    def function(self, function: FunctionType) -> FunctionType:
        space = self.space(function.__globals__, _names(function.__code__))
        cells = tuple(map(self.twin, function.__closure__ or ()))
        twin = FunctionType(function.__code__, space, function.__name__, None, cells)
        for name in _CARRIED:
            self.later(partial(setattr, twin, name), getattr(function, name))
        return twin

    def space(
        self, space: dict[str, Any], names: frozenset[str], into: Any = None
    ) -> dict[str, Any]:
        """Globals in which `names` lead to the copies."""
        if not self.leads(space, names):
            return space
        twin = {} if into is None else vars(into)
        twin.update(space)
        for name in names & space.keys():
            value = space[name]
            if id(value) in self.leading:
                self.later(partial(twin.__setitem__, name), value)
            elif isinstance(value, ModuleType) and self.leads(vars(value), names - {name}):
                twin[name] = ModuleType(value.__name__)
                self.space(vars(value), names - {name}, twin[name])
        return twin

    def leads(self, space: dict[str, Any], names: frozenset[str]) -> bool:
        return any(id(value) in self.leading for value in _named(space, names))

    def kind(self, kind: type) -> type:
        made_by_python = (MemberDescriptorType, GetSetDescriptorType)
        members = {k: v for k, v in vars(kind).items() if not isinstance(v, made_by_python)}
        bases = tuple(map(self.twin, kind.__bases__))
        twin = type.__new__(type(kind), kind.__name__, bases, members)
        for name, member in members.items():
            if id(member) in self.leading:
                self.later(partial(setattr, twin, name), member)
        return twin
