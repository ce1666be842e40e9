"""The objects that a function reaches, each with a name and with the objects that it holds."""

from __future__ import annotations

import abc
import dis
import functools
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from tinygrad_seq import nn
from tinygrad_seq.autograd.tensor import Tensor

# The search is for a model, so it passes by what looks like a data set or another library.
MAX_ITEMS = 4096
MAX_DEPTH = 6  # in variables and attributes; modules and containers do not count
_LIBRARIES = sys.stdlib_module_names | {
    *("tinygrad_seq", "numpy", "scipy", "torch", "jax", "jaxlib", "pandas", "sklearn"),
    *("matplotlib", "tqdm", "IPython"),
}
_PLAIN = (str, bytes, int, float, type(None), np.generic)
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE

MAPPINGS, COLLECTIONS = (dict, OrderedDict, defaultdict), (list, tuple, deque, set)
# Each with the attributes that hold its constructor's arguments.
WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
}

# How an object holds a part: ("item", key), ("attribute", name), ("global", name) and so on.
Link = tuple[str, Any]


@dataclass(slots=True)
class Reached:
    """An object, the shortest path to it, and its parts at the time of the walk."""

    path: str
    value: Any
    in_module: bool  # it is a module, or is held by one through containers alone
    parts: dict[Link, Any] = field(default_factory=dict)


def walk(*groups: Iterable[tuple[str, Any]]) -> dict[int, Reached]:
    """Follow closures, named globals, attributes and containers from groups of named objects.

    It only reads. An object gets its path from the first group that leads to it.
    """
    reached: dict[int, Reached] = {}
    for roots in groups:
        queue = deque((path, value, 0, False) for path, value in roots)
        while queue:
            path, value, depth, in_module = queue.popleft()
            kind = type(value)
            if issubclass(kind, _PLAIN) or id(value) in reached or depth > MAX_DEPTH:
                continue
            in_module = issubclass(kind, nn.Module) or (
                in_module and native_base(kind) in (*MAPPINGS, *COLLECTIONS, np.ndarray)
            )
            found = reached[id(value)] = Reached(path, value, in_module, dict(_parts(value)))
            for link, part in found.parts.items():
                deeper = link[0] in ("attribute", "slot", "global", "contents") and not in_module
                queue.append((_path(found, link), part, depth + deeper, in_module))
            if kind is FunctionType and not _is_library(value.__globals__.get("__name__")):
                # Of a Python module, only what the code names, as in `settings.model`.
                for names, module, part in dotted_globals(value.__code__, value.__globals__):
                    if module is not None:
                        holder = reached.setdefault(id(module), Reached("", module, False))
                        holder.parts["global", names[-1]] = part
                        queue.append((".".join(names), part, depth + 1, False))
    return reached


def native_base(kind: type) -> Any:
    """The class written in C that lays out an instance of `kind`."""
    return next(base for base in kind.__mro__ if base.__flags__ & _WRITTEN_IN_C)


def is_plain_instance(value: Any) -> bool:
    """Whether a copy of its attributes and items would do for `value`, and could be thrown away."""
    base = native_base(kind := type(value))
    if base in (*MAPPINGS, *COLLECTIONS):
        return base.__len__(value) <= MAX_ITEMS
    return base in (object, SimpleNamespace) and not hasattr(kind, "__del__")


def _parts(value: Any) -> Iterator[tuple[Link, Any]]:
    kind = type(value)
    if kind in WRAPPERS:
        yield from ((("wrapped", name), getattr(value, name)) for name in WRAPPERS[kind])
    elif kind is CellType:
        with suppress(ValueError):  # not yet assigned
            yield ("contents", None), value.cell_contents
    elif kind is FunctionType:
        yield from _variables(value)
        yield from _attributes(value)
    elif kind in (type, abc.ABCMeta):
        users = [base for base in value.__mro__ if not _is_library(base.__module__)]
        # A copy of a class that keeps a list of its subclasses would be added to that list.
        if value in users and not any("__init_subclass__" in vars(base) for base in users):
            yield from ((("base", n), base) for n, base in enumerate(value.__bases__))
            yield from ((("member", name), each) for name, each in vars(value).copy().items())
    elif is_plain_instance(value) and not is_our_cache(value):
        base = native_base(kind)
        if base in MAPPINGS:
            for key, item in list(base.items(value)):
                yield from ((("item", key), item), (("key", key), key))
        elif base in COLLECTIONS:
            yield from ((("item", n), item) for n, item in enumerate(list(base.__iter__(value))))
        yield from _attributes(value)
        yield ("class", None), kind


def _attributes(value: Any) -> Iterator[tuple[Link, Any]]:
    kind = type(value)
    if kind.__dictoffset__:
        yield from ((("attribute", name), part) for name, part in vars(value).copy().items())
    for base in kind.__mro__:
        if "__slots__" in vars(base) and base is not Tensor:
            for name, slot in vars(base).items():
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError):  # not yet assigned
                        yield ("slot", name), slot.__get__(value)


def is_our_cache(value: Any) -> bool:
    """Whether `value` is bookkeeping of ours, such as a layer's traces. Its copies start afresh."""
    kind = type(value)
    return "__reduce__" in vars(kind) and kind.__module__.startswith("tinygrad_seq.")


def _variables(function: FunctionType) -> Iterator[tuple[Link, Any]]:
    """The closure, the defaults and the named globals of a function."""
    code, space = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        yield ("cell", name), cell
    defaults = function.__defaults__ or ()
    for name, value in zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults):
        yield ("default", name), value
    for name, value in (function.__kwdefaults__ or {}).items():
        yield ("keyword", name), value
    if not _is_library(space.get("__name__")):
        for names, module, value in dotted_globals(code, space):
            if module is None:
                yield ("global", names[0]), value


def dotted_globals(
    code: CodeType, space: Mapping[str, Any]
) -> Iterator[tuple[tuple[str, ...], ModuleType | None, Any]]:
    """Each global that `code` names, and each step from there through Python modules.

    For `np.random.rand`, that is `np`, `np.random` and itself, each with its module and its value.
    """
    for _, names in global_uses(code):
        module, members = None, space
        for count, name in enumerate(names, 1):
            if name not in members:
                break
            yield names[:count], module, (value := members[name])
            if type(value) is not ModuleType:
                break
            module, members = value, vars(value)


@functools.lru_cache(maxsize=1024)
def global_uses(code: CodeType) -> list[tuple[bool, tuple[str, ...]]]:
    """For each use of a global: whether it is an assignment, and the dotted name."""
    uses: list[tuple[bool, tuple[str, ...]]] = []
    dotted = False
    for each in dis.get_instructions(code):
        if each.opname.endswith("_GLOBAL"):
            dotted = each.opname == "LOAD_GLOBAL"
            uses.append((not dotted, (each.argval,)))
        elif dotted and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            uses[-1] = False, (*uses[-1][1], each.argval)
        elif each.opname != "EXTENDED_ARG":
            dotted = False
    nested = [each for each in code.co_consts if isinstance(each, CodeType)]
    return uses + [use for inner in nested for use in global_uses(inner)]


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _path(holder: Reached, link: Link) -> str:
    how, name = link
    if how in ("cell", "default", "keyword", "global"):
        return name
    # Inside a module, the names are those of its `state_dict`.
    if how in ("attribute", "slot", "member") or (how == "item" and holder.in_module):
        return f"{holder.path}.{name}" if holder.path else str(name)
    if how == "item":
        return f"{holder.path}[{name!r}]"
    return name if name in ("args", "keywords") else holder.path
