"""The tensors, modules and random generators that a function reaches, and how to put them back.

Unlike the snapshot around a trace, this follows every attribute and names what it finds, and it
leaves the user's own lists and counters alone.
"""

from __future__ import annotations

import functools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tinygrad_seq import nn
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.scan.reading import is_library, lineage, mentions
from tinygrad_seq.scan.watches import watch_generator

# The search is for a model, so it passes by what looks like a data set or another library.
MAX_ITEMS = 4096
MAX_DEPTH = 6  # in functions and other objects; modules and containers do not count
_PLAIN = (str, bytes, int, float, type(None), np.ndarray, np.generic, type, ModuleType)
_NUMPY_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)


class Surroundings:
    """What some objects lead to, as it was when it was first seen.

    Attributes:
        tensors: each tensor found, with the shortest path to it, by `id`.
    """

    def __init__(self) -> None:
        self.tensors: dict[int, tuple[str, Tensor]] = {}
        self._seen: dict[int, Any] = {}
        self._undo: list[Callable[[], Any]] = [
            functools.partial(np.random.set_state, np.random.get_state(legacy=False)),
            functools.partial(random.setstate, random.getstate()),
        ]

    def explore(self, roots: Iterable[tuple[str, Any]]) -> None:
        """Follow closures, named globals, attributes and containers from some named objects."""
        queue = deque((path, value, 0, False) for path, value in roots)
        while queue:
            path, value, depth, in_module = queue.popleft()
            if isinstance(value, _PLAIN) or id(value) in self._seen or depth > MAX_DEPTH:
                continue
            self._seen[id(value)] = value
            self._remember(path, value, in_module)
            in_module = isinstance(value, nn.Module) or (in_module and _is_container(value))
            depth += not (in_module or _is_container(value))
            queue += [(*child, depth, in_module) for child in _children(path, value, in_module)]

    def restore(self) -> None:
        """Undo whatever has happened to them since."""
        for undo in self._undo:
            undo()

    def _remember(self, path: str, value: Any, in_module: bool) -> None:
        undo: tuple[Any, ...]
        if isinstance(value, Tensor):
            self.tensors[id(value)] = path, value
            undo = _put_back, value, value.array, value.node, value.grad
        elif isinstance(value, nn.Module):
            undo = _refill, vars(value), vars(value).copy()
        elif in_module and isinstance(value, (list, dict)) and _holds_tensors(value):
            undo = _refill, value, value.copy()
        elif isinstance(value, _NUMPY_GENERATORS) or type(value) is random.Random:
            undo = (watch_generator(value).undo,)
        else:
            return
        self._undo.append(functools.partial(undo[0], *undo[1:]))


def _put_back(tensor: Tensor, array: Any, node: Any, grad: Tensor | None) -> None:
    tensor.array, tensor.node, tensor._grad = array, node, grad


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


def _is_container(value: Any) -> bool:
    return isinstance(value, (list, tuple, dict))


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def _holds_tensors(container: Any) -> bool:
    return any(isinstance(item, Tensor) for _, item in _items(container))


def _children(path: str, value: Any, in_module: bool) -> Iterator[tuple[str, Any]]:
    prefix = f"{path}." if path else ""
    if _is_container(value):
        if len(value) <= MAX_ITEMS:
            for key, item in _items(value):
                # Inside a module, the names are those of its `state_dict`.
                yield f"{prefix}{key}" if in_module else f"{path}[{key!r}]", item
    elif isinstance(value, FunctionType):
        yield from _variables(value)
    elif isinstance(value, MethodType):
        yield from ((path, value.__self__), (path, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((path, value.func), ("args", value.args), *value.keywords.items())
    elif not isinstance(value, Tensor):
        for name, item in getattr(value, "__dict__", {}).items():
            yield prefix + name, item
        if callable(value):
            own: type = type(value)
            for kind in lineage(own).users:
                yield from ((prefix + name, member) for name, member in vars(kind).items())


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The closure, the defaults and the named globals of a function."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not yet assigned
            yield name, cell.cell_contents
    yield from zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1])
    yield from (function.__kwdefaults__ or {}).items()
    if not is_library(function.__globals__.get("__name__")):
        mentioned = mentions(code)
        for name in mentioned.globals:
            value = function.__globals__.get(name)
            yield name, value
            if isinstance(value, (ModuleType, type)):  # as in `settings.model`
                for each in sorted(mentioned.names):
                    yield f"{name}.{each}", vars(value).get(each)
