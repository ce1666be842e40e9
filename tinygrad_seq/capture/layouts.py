"""How to look inside an object, given its class."""

from __future__ import annotations

import array
import contextlib
import functools
import gc
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from operator import attrgetter, itemgetter
from types import (
    BuiltinFunctionType,
    CodeType,
    GenericAlias,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    SimpleNamespace,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any, Generic, NamedTuple

import numpy as np

from tinygrad_seq.capture.allowlist import WRITTEN_IN_C, Trust, open_bases, trust_in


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
    **dict.fromkeys(
        (attrgetter, itemgetter), lambda getter: (type(getter), *getter.__reduce__()[1])
    ),
    weakref.ref: lambda reference: (weakref.ref.__call__(reference),),
    ContextVar: lambda variable: (ContextVar.get(variable, None),),
    _CACHE: lambda cache: (cache.cache_info().misses, *gc.get_referents(cache)),
}
MUTABLE = (list, set, deque, dict, np.ndarray, bytearray, array.array, memoryview, ContextVar)

_FIXED: tuple[type, ...] = (np.dtype, np.generic, CodeType, GenericAlias, UnionType)
_FIXED += (MemberDescriptorType, GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType)
_FIXED_BY_NAME = ("object", "_lru_list_elem", "_abc_data", "_tuplegetter")
_RECORDS = ("argparse", "types", "typing", "abc")  # whose classes leave the attributes to the user
_READING = {"get", "keys", "values", "items"}
_STARTING = "call next iter getitem getattr contains len bool int float index array"


class Layout(NamedTuple):
    """What is known of all instances of a class."""

    is_fixed: bool = False  # there is no need to look inside
    is_hidden: bool = False  # there is no way to
    contents: Callable[[Any], Iterable[Any]] | None = None
    slots: Sequence[str] = ()
    unread_methods: frozenset[str] = frozenset()  # they may use any attribute, if code names one
    is_active: bool = False  # code can set it going without naming a member
    members: frozenset[str] = frozenset()  # those that lead to code that we neither read nor trust


_layouts: weakref.WeakKeyDictionary[type, Layout] = weakref.WeakKeyDictionary()


def layout_of(kind: type) -> Layout:
    """Look at a class and its bases."""
    return _layouts.get(kind) or _layouts.setdefault(kind, _layout(kind))


def _layout(kind: type) -> Layout:
    if _is_fixed(kind):
        return Layout(is_fixed=True)
    bases = [base for base in kind.__mro__ if base not in CONTENTS and base is not object]
    is_hidden = not all(map(_is_transparent, bases))
    unread = [base for base in bases if base not in open_bases(kind)]
    untrusted = [base for base in bases if is_hidden or trust_in(base) is Trust.FOREIGN]
    members = {name for base in untrusted for name in vars(base)}
    starting = _STARTING.split() if is_hidden else ("call", "next")
    slots = [each for base in bases if "__slots__" in vars(base) for each in vars(base).values()]
    return Layout(
        is_hidden=is_hidden,
        contents=next((CONTENTS[base] for base in kind.__mro__ if base in CONTENTS), None),
        slots=[each.__name__ for each in slots if type(each) is MemberDescriptorType],
        unread_methods=frozenset(name for base in unread for name in _ways_into(base)),
        is_active=any(f"__{name}__" in members for name in starting),
        members=frozenset(n for n in members if n[:2] != "__" and (is_hidden or n not in _READING)),
    )


def _ways_into(base: type) -> set[str]:
    """A record's class only compares and prints. Any other may run unnamed, as `__call__` does."""
    return (
        {"__eq__", "__repr__"} & vars(base).keys() if base.__module__ in _RECORDS else {"__call__"}
    )


def _is_fixed(kind: type) -> bool:
    home = str(kind.__module__)
    if home.startswith("tinygrad_seq."):
        return trust_in(kind) is Trust.PURE and not open_bases(kind)
    if issubclass(kind, np.void):  # a row of a structured array, which is a view
        return False
    return issubclass(kind, _FIXED) or home == "typing" or kind.__name__ in _FIXED_BY_NAME


def _is_transparent(base: type) -> bool:
    """Whether all that one class adds to its instances shows in their attributes."""
    is_plain = not base.__flags__ & WRITTEN_IN_C or base in (object, SimpleNamespace, Generic)
    return is_plain and trust_in(base) is not Trust.NONE


def attributes_of(instance: Any) -> dict[str, Any]:
    """Those in its dict and those in its slots."""
    attributes = dict(vars(instance)) if type(instance).__dictoffset__ else {}
    for name in layout_of(type(instance)).slots:
        with contextlib.suppress(AttributeError):  # not yet assigned
            attributes[name] = object.__getattribute__(instance, name)
    return attributes
