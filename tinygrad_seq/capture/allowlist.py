"""Whose code is read, whose is trusted unread, and how to look inside Python's own objects.

Anything else from a library may have a state that we cannot see, as a clock or a file has.
"""

from __future__ import annotations

import array
import builtins
import contextlib
import functools
import gc
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from enum import Enum, auto
from operator import attrgetter, itemgetter
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GenericAlias,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any, Generic, NamedTuple

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.capture.bytecode import Site

MAX_ARRAY_BYTES = 1 << 28
WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Trust(Enum):
    USER = auto()  # its code is read, and all that it looks up is guarded
    LAYER = auto()  # ours, but it calls the user's methods, so its code is read for their names
    PURE = auto()  # a function of its arguments, the engine's mode and the values of tensors
    FOREIGN = auto()  # another installed package: we look at its objects' data, and no further
    NONE = auto()


_OURS = {
    # People edit and patch the equations as they do their own.
    Trust.USER: "cells nn.classic nn.layers",
    Trust.LAYER: "nn cells.base",
    Trust.PURE: "ops autograd tree errors scan.api transforms",
}
_PURE = """
    numpy scipy.linalg scipy.special builtins math cmath operator _operator functools _functools
    itertools collections _collections types typing abc dataclasses enum contextlib copy numbers
    fractions argparse
"""
_TRUST = {
    **dict.fromkeys([*sys.stdlib_module_names, "tinygrad_seq", "numpy.random"], Trust.NONE),
    **dict.fromkeys(_PURE.split(), Trust.PURE),
    **{f"tinygrad_seq.{name}": trust for trust, names in _OURS.items() for name in names.split()},
    "__main__": Trust.USER,
}
_IMPURE_FUNCTIONS = {
    builtins: "print input breakpoint eval exec globals id __import__",
    np: "load loadtxt genfromtxt fromfile memmap save savez savez_compressed savetxt datetime64",
}
_IMPURE = {id(vars(home)[n]) for home, names in _IMPURE_FUNCTIONS.items() for n in names.split()}

CONSTANTS = {bool, int, float, complex, str, bytes, range, type(None), type(...)}
CONSTANTS |= {kind for kind in np.sctypeDict.values() if issubclass(kind, (np.number, np.bool_))}

# Code that uses one of these may reach any attribute.
REFLECTING = {"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "__dict__", "attrgetter"}
REFLECTING |= {"methodcaller", "asdict", "astuple", "state_dict", "named_buffers", "num_parameters"}
REFLECTING |= {"parameters", "named_parameters", "modules", "named_modules"}
MUTATING = {
    "out",
    "fill",
    "put",
    "resize",
    "copyto",
    *dir(list),
    *dir(set),
    *dir(dict),
    *dir(deque),
}
MUTATING -= {*dir(tuple), *dir(frozenset), *dir(MappingProxyType)}

_OPERATORS = "add sub mul truediv floordiv mod matmul pow and or xor"
_PROTOCOLS = """
    call get getattr getattribute setattr getitem setitem missing contains iter next len bool int
    float index array enter exit neg abs lt le gt ge
"""
# The methods that run without being named.
IMPLIED = {"forward", "backward", "shape", "dtype"} | {f"__{n}__" for n in _PROTOCOLS.split()}
IMPLIED |= {f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")}


@functools.lru_cache(maxsize=1024)
def trust_in_module(name: str) -> Trust:
    """That of the innermost listed package around a module."""
    top = name.partition(".")[0]
    while name and name not in _TRUST:
        name = name.rpartition(".")[0]
    if name or "-packages" not in str(getattr(sys.modules.get(top), "__file__", "")):
        return _TRUST.get(name, Trust.USER)
    # An installed package that builds on ours is somebody's collection of cells.
    parts = [each for key, each in list(sys.modules.items()) if key.partition(".")[0] == top]
    members = [each for part in parts for each in list(getattr(part, "__dict__", {}).values())]
    homes = [vars(each).get("__name__") for each in members if type(each) is ModuleType]
    homes += [each.__module__ for each in members if type(each) in (type, FunctionType)]
    is_users = any(str(home).startswith("tinygrad_seq") for home in homes)
    return Trust.USER if is_users else Trust.FOREIGN


def trust_in(each: Any) -> Trust:
    """How far to trust a module, a class or a function."""
    if id(each) in _IMPURE:
        return Trust.NONE
    if isinstance(each, ModuleType):
        is_our_root = (name := str(vars(each).get("__name__"))) == "tinygrad_seq"
        return Trust.PURE if is_our_root else trust_in_module(name)
    if type(each) is FunctionType:  # whatever a decorator makes it claim
        return trust_in_module(str(each.__globals__.get("__name__")))
    if isinstance(each, np.ufunc):  # one of objects wraps a Python function
        return Trust.PURE if any("O" not in types for types in each.types) else Trust.NONE
    trust = trust_in_module(home := str(each.__module__))
    if not isinstance(each, type):
        return Trust.PURE if trust is Trust.PURE else Trust.NONE
    if each.__flags__ & WRITTEN_IN_C:
        return trust if trust is Trust.PURE else Trust.NONE
    # A class made by `exec` or `make_dataclass` claims a standard module that does not hold it.
    is_made = home in ("builtins", "types", "abc") and each.__name__ not in vars(sys.modules[home])
    return Trust.USER if is_made else trust


def _items(kind: Any) -> Callable[[Any], Iterable[Any]]:
    # The class's own method, which raises for another object where `iter` might consume it.
    return lambda items: (kind.__len__(items), *kind.__iter__(items))


def _pairs(kind: Any) -> Callable[[Any], Iterable[Any]]:
    return lambda items: (len(items), *kind.keys(items), *kind.values(items))


def _numbers(values: np.ndarray) -> Iterable[Any]:
    digest = hash(np.ndarray.tobytes(values))
    objects = values.flat if values.dtype.hasobject else ()
    return str((values.shape, values.dtype)), digest, *objects


_CACHE = type(functools.cache(len))
# What an instance of each class holds, apart from its attributes.
CONTENTS: dict[type, Callable[[Any], Iterable[Any]]] = {
    **{kind: _items(kind) for kind in (tuple, list, set, frozenset, deque)},
    **{kind: _pairs(kind) for kind in (dict, OrderedDict, MappingProxyType)},
    **dict.fromkeys((bytearray, array.array, memoryview), lambda buffer: (hash(bytes(buffer)),)),
    **{kind: lambda each, kind=kind: (kind.__repr__(each),) for kind in (int, float, str)},
    defaultdict: lambda items: (items.default_factory, *_pairs(dict)(items)),
    np.ndarray: _numbers,
    slice: attrgetter("start", "stop", "step"),
    MethodType: attrgetter("__func__", "__self__"),
    functools.partial: attrgetter("func", "args", "keywords"),
    functools.partialmethod: attrgetter("func", "args", "keywords"),
    property: attrgetter("fget", "fset"),
    functools.cached_property: lambda wrapper: (wrapper.func,),
    **dict.fromkeys((staticmethod, classmethod), lambda wrapper: (wrapper.__func__,)),
    **dict.fromkeys((BuiltinFunctionType, MethodWrapperType), attrgetter("__name__", "__self__")),
    weakref.ref: lambda reference: (weakref.ref.__call__(reference),),
    ContextVar: lambda variable: (ContextVar.get(variable, None),),
    _CACHE: lambda cache: (cache.cache_info().misses, *gc.get_referents(cache)),
}
MUTABLE = (list, set, deque, dict, np.ndarray, bytearray, array.array, memoryview, ContextVar)


_FIXED: tuple[type, ...] = (
    np.dtype,
    np.generic,
    CodeType,
    GenericAlias,
    UnionType,
    itemgetter,
    type(Site.line),
)
_FIXED += (MemberDescriptorType, GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType)


def is_routine(each: Any) -> bool:
    """Whether an object is code or a home for code, which `trust_in` can judge."""
    kind = type(each)
    if kind is BuiltinFunctionType:
        return each.__self__ is None or type(each.__self__) is ModuleType
    return issubclass(kind, (FunctionType, ModuleType, type, np.ufunc, type(np.concatenate)))


def open_bases(kind: type) -> list[type]:
    """Those of a class and its bases whose members somebody might change."""
    editable = (Trust.USER, Trust.LAYER)
    return [base for base in kind.__mro__ if base is Tensor or trust_in(base) in editable]


class Layout(NamedTuple):
    """How to look into the instances of a class."""

    is_fixed: bool  # there is no need to
    is_hidden: bool  # there is no way to
    contents: Callable[[Any], Iterable[Any]] | None
    slots: list[str]
    has_unread_methods: bool  # which may use any attribute
    is_active: bool  # code can set it going without naming a member
    members: set[str]  # the names that lead into code that we neither read nor trust


_WRAPPING = ("collections", "enum", "numpy", "contextlib")
_READING = ("get", "keys", "values", "items")
_STARTING = "call next iter getitem getattr contains len bool int float index array"
_ACTIVE = [f"__{name}__" for name in _STARTING.split()]
_layouts: weakref.WeakKeyDictionary[type, Layout] = weakref.WeakKeyDictionary()


def layout_of(kind: type) -> Layout:
    """Look at a class and its bases."""
    if kind not in _layouts:
        home = str(kind.__module__)
        is_engine = home.startswith("tinygrad_seq.") and trust_in(kind) is Trust.PURE
        is_fixed = kind is object or issubclass(kind, _FIXED) or home == "typing"
        is_fixed |= kind.__name__ in ("_lru_list_elem", "_abc_data")
        is_fixed |= is_engine and not open_bases(kind)
        bases = [base for base in kind.__mro__ if base not in CONTENTS and base is not object]
        slots = [
            each for base in bases if "__slots__" in vars(base) for each in vars(base).values()
        ]
        is_hidden = not is_fixed and not all(map(_is_transparent, bases))
        unread = [
            base for base in bases if trust_in(base) is Trust.FOREIGN or not _is_transparent(base)
        ]
        members = {name for base in (bases if is_hidden else unread) for name in vars(base)}
        _layouts[kind] = Layout(
            is_fixed,
            is_hidden,
            next((CONTENTS[base] for base in kind.__mro__ if base in CONTENTS), None),
            [each.__name__ for each in slots if type(each) is MemberDescriptorType],
            bool(unread) or any(base.__module__ in _WRAPPING for base in bases),
            not members.isdisjoint(_ACTIVE if is_hidden else ("__call__", "__next__")),
            {name for name in members if name[:2] != "__" and (is_hidden or name not in _READING)},
        )
    return _layouts[kind]


def attributes_of(instance: Any) -> dict[str, Any]:
    """Those in its dict and those in its slots."""
    attributes = dict(vars(instance)) if type(instance).__dictoffset__ else {}
    for name in layout_of(type(instance)).slots:
        with contextlib.suppress(AttributeError):  # not yet assigned
            attributes[name] = object.__getattribute__(instance, name)
    return attributes


def _is_transparent(base: type) -> bool:
    """Whether all that one class adds to its instances shows in their attributes."""
    is_plain = not base.__flags__ & WRITTEN_IN_C or base in (object, SimpleNamespace, Generic)
    return is_plain and trust_in(base) is not Trust.NONE
