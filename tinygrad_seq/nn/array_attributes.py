"""Saving and loading the NumPy arrays that modules hold, such as a random reservoir.

Their keys end in ":numpy". Unlike a tensor, such an attribute may have another shape in a new
module, or not be set yet, as with statistics fitted to the data.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tinygrad_seq.autograd.exits import read_only

_SUFFIX = ":numpy"

Modules = list[tuple[str, Any]]  # each with its path
Route = tuple[Any, ...]  # the indices that lead from a module's attributes to an array


def is_key(key: Any) -> bool:
    """Whether a key of a saved state is that of a NumPy attribute."""
    return isinstance(key, str) and key.endswith(_SUFFIX)


def saved(modules: Modules) -> dict[str, np.ndarray]:
    """A copy of each array, by key."""
    return {key: read_only(np.array(old, order="C")) for key, _, _, old in _found(modules)}


class Loading:
    """The saved arrays of a state, matched to their places. Nothing changes until `apply`."""

    def __init__(self, modules: Modules, state: Mapping[str, Any]) -> None:
        places = {key: place for key, *place in _found(modules)}
        self.missing = [key for key in places if key not in state]
        self.unexpected: list[str] = []
        self.matched: list[tuple[Any, Route, Any]] = []
        by_path = dict(modules)
        for key in filter(is_key, state):
            path, _, name = key.removesuffix(_SUFFIX).rpartition(".")
            if key in places:
                module, route, old = places[key]
            elif path in by_path and _is_unset(by_path[path], name):
                module, route, old = by_path[path], (name,), None
            else:
                self.unexpected.append(key)
                continue
            self.matched.append((module, route, _loaded(old, np.asarray(state[key]))))

    def apply(self) -> None:
        """Give each module new arrays. The old ones are not written to: others may use them."""
        for module, (name, *route), array in self.matched:
            vars(module)[name] = _replaced(vars(module).get(name), route, array)


def _is_unset(module: Any, name: str) -> bool:
    return isinstance(vars(module).get(name), (type(None), int, float))


def _loaded(old: Any, new: np.ndarray) -> Any:
    if old is not None and old.dtype.kind == new.dtype.kind == "f":
        new = new.astype(old.dtype, copy=False)
    if old is not None and old.dtype == new.dtype and np.array_equal(old, new):
        return old
    return new.copy() if new.ndim or type(old) is np.ndarray else new[()]


def _replaced(holder: Any, route: list[Any], array: Any) -> Any:
    if not route:
        return array
    index, item = route[0], _replaced(holder[route[0]], route[1:], array)
    if item is holder[index]:
        return holder
    if not isinstance(holder, tuple):
        holder[index] = item
        return holder
    return getattr(holder, "_make", tuple)((*holder[:index], item, *holder[index + 1 :]))


def _found(modules: Modules) -> Iterator[tuple[str, Any, Route, Any]]:
    for path, module in modules:
        for route, array in _arrays_in(vars(module), (), set()):
            yield (
                ".".join(map(str, (path, *route) if path else route)) + _SUFFIX,
                module,
                route,
                array,
            )


def _arrays_in(holder: Any, route: Route, seen: set[int]) -> Iterator[tuple[Route, Any]]:
    seen.add(id(holder))
    for index, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        # A number counts as an attribute, such as a spectral radius, but not in a list of losses.
        if type(item) is np.ndarray or (isinstance(item, np.floating) and not route):
            if item.dtype.kind in "biuf" and item.itemsize <= 8:
                yield (*route, index), item
        elif isinstance(item, (list, tuple, dict)) and id(item) not in seen:
            yield from _arrays_in(item, (*route, index), seen)
