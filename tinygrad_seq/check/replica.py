"""A working copy of a function and its model, which a check may change as it likes."""

from __future__ import annotations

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

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.check.generators import GLOBAL_GENERATORS, is_generator, rewind, state_of
from tinygrad_seq.check.reach import (
    COLLECTIONS,
    MAPPINGS,
    WRAPPERS,
    Reached,
    global_uses,
    is_our_cache,
    is_plain_instance,
    native_base,
)


class Replica:
    """Copies the tensors, modules and generators of a walk, and everything that leads to them.

    That includes closures, globals and classes. The rest, such as a list of losses or a file, is
    shared with the user, and so is whatever has its id in `shared`.

    Attributes:
        copies: by the id of the original.
    """

    def __init__(self, reached: dict[int, Reached], shared: Collection[int] = ()) -> None:
        self.copies: dict[int, Any] = {}
        self._reached, self._copied = reached, _worth_copying(reached, shared)
        self._modules: dict[int, ModuleType] = {}  # by the id of the original's globals
        self._known_parts: dict[tuple[int, str], dict[Any, Any]] = {}
        self._resets: list[Callable[[], Any]] = []
        for key in self._copied:
            self.of(reached[key].value)
        self.reset()

    def of(self, value: Any) -> Any:
        """What stands for `value` in the copy."""
        key = id(value)
        if key in self._copied and key not in self.copies:
            # Parts that can change come later, in `reset`, so cycles are no trouble.
            self.copies[key] = self._blank(self._reached[key])
        return self.copies.get(key, value)

    def reset(self) -> None:
        """Make the copy what the originals were when they were walked."""
        for reset in self._resets:
            reset()
        for key, twin in self.copies.items():
            self._fill(twin, self._reached[key])

    def _parts(self, found: Reached, how: str) -> dict[Any, Any]:
        """The copy's parts of one kind, by name."""
        key = id(found.value), how
        if key not in self._known_parts:
            links = found.parts.items()
            self._known_parts[key] = {name: self.of(p) for (kind, name), p in links if kind == how}
        return self._known_parts[key]

    def _blank(self, found: Reached) -> Any:
        value, kind = found.value, type(found.value)
        if kind in WRAPPERS:
            first, *rest = self._parts(found, "wrapped").values()
            if kind is functools.partial:  # which copies its keywords, before they are filled
                keywords = self._reached[id(value.keywords)]
                return kind(first, *rest[0], **self._parts(keywords, "item"))
            if kind is BuiltinMethodType:
                return getattr(first, value.__name__)
            return kind(first, *rest)
        if kind is CellType:
            return CellType()
        if kind is ModuleType:
            return self._module(vars(value))
        if kind is FunctionType:
            cells = tuple(self._parts(found, "cell").values())
            function = kind(value.__code__, vars(self._module(value.__globals__)), closure=cells)
            function.__name__, function.__qualname__ = value.__name__, value.__qualname__
            return function
        if issubclass(kind, type):
            members = {
                name: member
                for name, member in vars(value).items()
                if type(member) not in (MemberDescriptorType, GetSetDescriptorType)
            }
            return kind(value.__name__, tuple(self._parts(found, "base").values()), members)
        if kind is np.ndarray:
            twin = value.copy(order="K")
            self._resets.append(functools.partial(np.copyto, twin, value.copy()))
            return twin
        if is_our_cache(value):
            return copy.copy(value)
        if is_generator(value):
            twin = copy.deepcopy(value)
            self._resets.append(functools.partial(rewind, twin, state_of(twin)))
            return twin

        base = native_base(kind)
        if base is tuple:
            return base.__new__(self.of(kind), self._parts(found, "item").values())
        twin = base.__new__(self.of(kind))
        if base is deque:
            deque.__init__(twin, (), value.maxlen)
        elif base is defaultdict:
            twin.default_factory = value.default_factory
        elif issubclass(kind, Tensor):
            Tensor.__init__(twin, 0.0, name=value.name)
            self._resets.append(functools.partial(_renew, twin, value.array, value.is_tracked()))
        return twin

    def _module(self, space: dict[str, Any]) -> ModuleType:
        if id(space) not in self._modules:
            module = self._modules[id(space)] = ModuleType("")
            vars(module).update(space)
        return self._modules[id(space)]

    def _fill(self, twin: Any, found: Reached) -> None:
        kind = type(twin)
        if kind is CellType:
            for contents in self._parts(found, "contents").values():
                twin.cell_contents = contents
        elif kind is ModuleType:
            vars(twin).update(self._parts(found, "global"))
        elif kind is FunctionType:
            twin.__globals__.update(self._parts(found, "global"))
            twin.__defaults__ = tuple(self._parts(found, "default").values()) or None
            twin.__kwdefaults__ = self._parts(found, "keyword").copy() or None
            self._fill_attributes(twin, found)
        elif issubclass(kind, type):
            for (how, name), member in found.parts.items():
                if how == "member" and id(member) in self._copied:
                    setattr(twin, name, self.of(member))
        elif ("class", None) in found.parts:
            base = native_base(kind)
            items = self._parts(found, "item")
            if base in MAPPINGS:
                base.clear(twin)
                for key, item in items.items():
                    base.__setitem__(twin, self.of(key), item)
            elif base in COLLECTIONS and base is not tuple:
                base.clear(twin)
                (base.update if base is set else base.extend)(twin, items.values())
            self._fill_attributes(twin, found)

    def _fill_attributes(self, twin: Any, found: Reached) -> None:
        if type(twin).__dictoffset__:
            space = vars(twin)
            caches = {name: each for name, each in space.items() if is_our_cache(each)}
            space.clear()
            space.update(self._parts(found, "attribute") | caches)
        for name, part in self._parts(found, "slot").items():
            object.__setattr__(twin, name, part)


def _renew(tensor: Tensor, array: Any, requires_grad: bool) -> None:
    tensor._renew(array, requires_grad)
    tensor.grad = None


def _worth_copying(reached: dict[int, Reached], shared: Collection[int]) -> dict[int, None]:
    """The ids of what a run may change, and of all their holders."""
    functions = [each.value for each in reached.values() if type(each.value) is FunctionType]
    uses = [
        (id(function), assigns, (id(function.__globals__), names[0]))
        for function in functions
        for assigns, names in global_uses(function.__code__)
    ]
    # A copied function has globals of its own, so those that share a variable go together.
    assigned = {variable for _, assigns, variable in uses if assigns}
    pending = [key for key, _, variable in uses if variable in assigned]
    pending += [key for key, found in reached.items() if _has_state(found)]

    holders = defaultdict(list)
    for key, found in reached.items():
        for part in found.parts.values():
            holders[id(part)].append(key)
    chosen: dict[int, None] = {}
    for key in pending:
        if key not in chosen and key not in shared:
            chosen[key] = None
            pending += holders[key]
    return chosen


def _has_state(found: Reached) -> bool:
    value = found.value
    if is_generator(value):
        return all(value is not each for each in GLOBAL_GENERATORS)
    if type(value) is np.ndarray:
        return found.in_module and value.flags.writeable
    is_model = found.in_module or issubclass(type(value), Tensor)
    return (is_model and is_plain_instance(value)) or is_our_cache(value)
