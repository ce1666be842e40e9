"""Copies of functions and models, on which a run leaves the originals alone.

`copy.deepcopy` shares functions and classes, so the copy of `self.f = lambda x: self.linear(x)`
would still run the original's layer. Here whatever leads to a copied object is copied too, be it a
closure, a class or a Python module. The rest is shared.
"""

from __future__ import annotations

import array
import copy
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

import numpy as np

from tinygrad_seq.autograd.mode import override
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.capture.bytecode import names_in
from tinygrad_seq.capture.generators import is_generator, rewind, state_of
from tinygrad_seq.capture.layouts import layout_of
from tinygrad_seq.capture.parts import MAPPINGS, WRAPPERS, Found, is_users, native_base, search
from tinygrad_seq.capture.walk import Walk

_MADE_BY_PYTHON = MemberDescriptorType, GetSetDescriptorType
_NOT_DATA = tuple, type, FunctionType, ModuleType, *WRAPPERS
_FLAT: Any = bytearray, array.array, type(iter([])), type(iter(())), type(iter(range(0)))


def is_mutable(found: Found) -> bool:
    """Whether an object is data that can change, and that we can copy."""
    kind = type(found.value)
    if kind in _FLAT or is_generator(found.value):
        return True
    return bool(found.parts) and not issubclass(kind, _NOT_DATA)


def scratch_copy(function: Any) -> Any:
    """A copy of `function` with its own copy of all that it could change."""
    named = set(map(id, Walk(function).objects))

    def is_used(found: Found) -> bool:
        return id(each := found.value) in named or type(each) is CellType or is_generator(each)

    def can_change(found: Found) -> bool:
        if issubclass(type(each := found.value), type):  # a named tuple may be among the results
            return bool(found.parts) and not issubclass(each, (tuple, list, dict))
        return is_users(each) if type(each) in (FunctionType, ModuleType) else is_mutable(found)

    return Copy(search([("", function)], enters=is_used), can_change).of(function)


class Copy:
    """Copies the objects that are `wanted`, and all that leads to them, except ids in `shared`.

    Attributes:
        twins: the copies, by the id of the original. That of a tensor is a leaf.
    """

    def __init__(
        self,
        reached: dict[int, Found],
        wanted: Callable[[Found], bool],
        shared: Collection[int] = (),
    ) -> None:
        self.twins: dict[int, Any] = {}
        self._copied = _with_holders(reached, wanted, shared)
        self._modules: dict[int, ModuleType] = {}  # by the id of the original's globals
        self._resets: list[Callable[[], Any]] = []
        # Inner objects come first, since a set may need their attributes to hash them.
        for found in reversed(self._copied.values()):
            parts = {how: self._parts(found, how) for how in found.parts}
            self._resets.append(functools.partial(self._fill, self.of(found.value), parts))
        self.reset()

    def of(self, value: Any) -> Any:
        """What stands for `value` in the copy."""
        key = id(value)
        if key in self._copied and key not in self.twins:
            self.twins[key] = self._blank(self._copied[key])
        return self.twins.get(key, value)

    def reset(self) -> None:
        """Make the copy again what the originals were."""
        for reset in self._resets:
            reset()

    def _parts(self, found: Found, how: str) -> dict[Any, Any]:
        return {self.of(name): self.of(part) for name, part in found.parts[how].items()}

    def _blank(self, found: Found) -> Any:
        """A twin without the parts that can change. So cycles are no trouble."""
        value, kind = found.value, type(found.value)
        if kind in WRAPPERS:
            return _wrapper(kind, *self._parts(found, "wrapped").values())
        if kind is ModuleType:
            return self._module(vars(value))
        if kind is FunctionType:
            space = vars(self._module(value.__globals__)) if is_users(value) else value.__globals__
            cells = tuple(self._parts(found, "cell").values())
            return functools.wraps(value, updated=())(kind(value.__code__, space, closure=cells))
        if issubclass(kind, type):
            members = {n: m for n, m in vars(value).items() if type(m) not in _MADE_BY_PYTHON}
            return kind(value.__name__, tuple(self._parts(found, "base").values()), members)
        if "class" not in found.parts:
            return CellType() if kind is CellType else self._with_numbers(value)
        base = native_base(kind)
        if base is tuple:
            return base.__new__(self.of(kind), self._parts(found, "item").values())
        twin = base.__new__(self.of(kind))
        if base is deque:
            deque.__init__(twin, (), value.maxlen)
        elif base is defaultdict:
            twin.default_factory = value.default_factory
        return twin

    def _with_numbers(self, value: Any) -> Any:
        with override(observers=()):
            twin = copy.deepcopy(value) if is_generator(value) else copy.copy(value)
        if isinstance(twin, Tensor):
            self._resets.append(functools.partial(twin._renew, value.array, value.is_tracked()))
            self._resets.append(functools.partial(setattr, twin, "grad", None))
        elif isinstance(twin, np.ndarray):
            self._resets.append(functools.partial(np.copyto, twin, twin.copy()))
        elif is_generator(twin):
            self._resets.append(functools.partial(rewind, twin, state_of(twin)))
        return twin

    def _module(self, space: dict[str, Any]) -> ModuleType:
        if id(space) not in self._modules:
            vars(self._modules.setdefault(id(space), ModuleType(""))).update(space)
        return self._modules[id(space)]

    def _fill(self, twin: Any, parts: dict[str, dict[Any, Any]]) -> None:
        kind, base = type(twin), native_base(type(twin))
        for how, named in parts.items():
            if how == "contents":
                twin.cell_contents = named[None]
            elif how == "global":
                (twin.__globals__ if kind is FunctionType else vars(twin)).update(named)
            elif how == "default":
                twin.__defaults__ = tuple(named.values()) or None
            elif how == "keyword":
                twin.__kwdefaults__ = dict(named) or None
            elif how == "member":
                for name, member in named.items():
                    if type(member) not in _MADE_BY_PYTHON and name != "_abc_impl":
                        setattr(twin, name, member)
            elif how == "attribute":
                _set_attributes(twin, named)
            elif how == "item" and base is not tuple:
                _set_items(twin, base, named)


def _wrapper(kind: Any, *parts: Any) -> Any:
    if kind is BuiltinMethodType:
        return getattr(parts[1], parts[0])
    if kind is not functools.partial:
        return kind(*parts)
    twin: Any = kind(parts[0])
    twin.__setstate__((*parts, None))  # the constructor would copy the keywords while still blank
    return twin


def _set_attributes(twin: Any, attributes: dict[str, Any]) -> None:
    space, slots = vars(twin) if type(twin).__dictoffset__ else {}, layout_of(type(twin)).slots
    space.clear()
    space.update(attributes)
    for name in attributes.keys() & slots:
        object.__setattr__(twin, name, space.pop(name))


def _set_items(twin: Any, base: Any, items: dict[Any, Any]) -> None:
    if base is not np.ndarray:
        base.clear(twin)
    for key, item in items.items():
        if base in MAPPINGS:
            base.__setitem__(twin, key, item)
        elif base is np.ndarray:
            twin[np.unravel_index(key, twin.shape)] = item
        else:
            (base.add if base is set else base.append)(twin, item)


def _with_holders(
    reached: dict[int, Found], wanted: Callable[[Found], bool], shared: Collection[int]
) -> dict[int, Found]:
    pending = [key for key, found in reached.items() if wanted(found)]
    holders: dict[Any, list[int]] = defaultdict(list)
    assigned = []
    for key, found in reached.items():
        for parts in found.parts.values():
            for part in parts.values():
                holders[id(part)].append(key)
        if type(function := found.value) is FunctionType and is_users(function):
            names = names_in(function.__code__)
            for name in {name for place, name, *_ in names.paths if place == "global"}:
                holders[variable := (id(function.__globals__), name)].append(key)
                assigned += [variable for site in names.sites[name] if not site.is_load]
    # A copied function has globals of its own, so all that share an assigned one go together.
    pending += [key for variable in assigned for key in holders[variable]]
    chosen = set()
    for key in pending:
        if key not in chosen and key not in shared:
            chosen.add(key)
            pending += holders[key]
    return {key: found for key, found in reached.items() if key in chosen}
