"""Which objects hold which. Guards need only what code names, but a copy needs every attribute."""

from __future__ import annotations

import abc
import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.capture.allowlist import (
    CONSTANTS,
    WRITTEN_IN_C,
    Trust,
    trust_in,
)
from tinygrad_seq.capture.bytecode import names_in
from tinygrad_seq.capture.layouts import CONTENTS, attributes_of, layout_of

MAPPINGS, COLLECTIONS = (dict, OrderedDict, defaultdict), (list, tuple, deque, set)
WRAPPERS = (MethodType, BuiltinMethodType, functools.partial, staticmethod, classmethod, property)


class Found(NamedTuple):
    """An object, the shortest path to it, and its parts at the time of the search."""

    path: str
    value: Any
    depth: int  # in variables and attributes, outside layers
    in_layer: bool  # it is a layer, or is held by one through containers alone
    parts: dict[str, dict[Any, Any]]  # by how it holds them, such as "item", and then by name


def search(
    *groups: Iterable[tuple[str, Any]], enters: Callable[[Found], bool] = lambda found: True
) -> dict[int, Found]:
    """By id, what some named objects lead to. The first group to reach one gives its path."""
    reached: dict[int, Found] = {}
    for roots in groups:
        queue = deque(Found(path, value, 0, False, {}) for path, value in roots)
        while queue:
            found = queue.popleft()
            if id(value := found.value) in reached or not enters(found):
                continue
            is_held = found.in_layer and issubclass(type(value), (dict, *COLLECTIONS, np.ndarray))
            found = found._replace(in_layer=is_held or _is_layer(type(value)), parts=_parts(value))
            reached[id(value)] = found
            for how, parts in found.parts.items():
                is_deeper = how in ("attribute", "global", "contents") and not found.in_layer
                queue += [
                    Found(
                        _path(found, how, name), part, found.depth + is_deeper, found.in_layer, {}
                    )
                    for name, part in parts.items()
                    if type(part) not in CONSTANTS
                ]
            if type(value) is FunctionType and is_users(value):
                # Of a Python module, only what the code names, as in `settings.model`.
                for names, module, part in named_globals(value.__code__, value.__globals__):
                    if module is not None:
                        holder = reached.setdefault(id(module), Found("", module, 0, False, {}))
                        holder.parts.setdefault("global", {})[names[-1]] = part
                        queue.append(Found(".".join(names), part, found.depth + 1, False, {}))
    return reached


def is_users(code: Any) -> bool:
    """Whether a function, a class or a Python module is neither ours nor a library's."""
    home = code.__globals__ if type(code) is FunctionType else vars(code)
    name = home.get("__module__" if isinstance(code, type) else "__name__")
    return trust_in(code) is Trust.USER and not str(name).startswith("tinygrad_seq.")


def _is_layer(kind: type) -> bool:
    return not issubclass(kind, Tensor) and Trust.LAYER in map(trust_in, kind.__mro__)


def native_base(kind: type) -> Any:
    """The class written in C that lays out an instance of `kind`."""
    return next(base for base in kind.__mro__ if base.__flags__ & WRITTEN_IN_C)


def _parts(value: Any) -> dict[str, dict[Any, Any]]:
    """Nothing, unless an object made of the same parts would do for `value`."""
    kind, base = type(value), native_base(type(value))
    if kind in WRAPPERS:
        return {"wrapped": dict(enumerate(CONTENTS[kind](value)))}
    if kind is CellType:
        with suppress(ValueError):  # not yet assigned
            return {"contents": {None: value.cell_contents}}
    if kind is FunctionType:
        code, defaults = value.__code__, value.__defaults__ or ()
        named = named_globals(code, value.__globals__) if is_users(value) else ()
        return {
            "cell": dict(zip(code.co_freevars, value.__closure__ or ())),
            "default": dict(zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults)),
            "keyword": dict(value.__kwdefaults__ or {}),
            "global": {names[0]: part for names, module, part in named if module is None},
            "attribute": attributes_of(value),
        }
    if kind in (type, abc.ABCMeta) and is_users(value):
        # A copy of a class that keeps a list of its subclasses would be added to that list.
        if any("__init_subclass__" in vars(each) for each in filter(is_users, value.__mro__)):
            return {}
        unused = "__init__" if _is_layer(value) else None  # it may name the data that it began with
        members = {name: each for name, each in vars(value).copy().items() if name != unused}
        return {"base": dict(enumerate(value.__bases__)), "member": members}
    if issubclass(kind, Tensor):
        return {"attribute": dict(getattr(value, "__dict__", {}))}
    if base is np.ndarray:
        return {"item": dict(enumerate(value.flat)) if value.dtype == object else {}}
    layout = layout_of(kind)
    if layout.is_fixed or layout.is_hidden or issubclass(kind, Enum) or hasattr(kind, "__del__"):
        return {}
    own: dict[str, Any] = {"attribute": attributes_of(value), "class": {None: kind}}
    if base in MAPPINGS:
        items = dict(base.items(value))
        return {"item": items, "key": dict(enumerate(items))} | own
    if base in COLLECTIONS:
        return {"item": dict(enumerate(list(base.__iter__(value))))} | own
    return own if base in (object, SimpleNamespace) else {}


def named_globals(
    code: CodeType, space: dict[str, Any]
) -> Iterator[tuple[list[str], ModuleType | None, Any]]:
    """Each global that `code` names, and each step from there through Python modules.

    For `np.random.rand`, that is `np`, `np.random` and itself, each with its module and its value.
    """
    for place, *names in names_in(code).paths:
        module, members = None, space if place == "global" else {}
        for count, name in enumerate(names, 1):
            if name not in members:
                break
            yield names[:count], module, (module := members[name])
            members = vars(module) if type(module) is ModuleType else {}


def _path(holder: Found, how: str, name: Any) -> str:
    if how in ("cell", "default", "keyword", "global"):
        return name
    # Inside a layer, the names are those of its `state_dict`.
    if how in ("attribute", "member") or (how == "item" and holder.in_layer):
        return f"{holder.path}.{name}" if holder.path else str(name)
    if type(holder.value) is functools.partial:
        return (holder.path, "args", "keywords")[name]
    return f"{holder.path}[{name!r}]" if how == "item" else holder.path
