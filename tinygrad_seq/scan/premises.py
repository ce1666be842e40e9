"""Checking quickly that names and containers still lead to the same objects.

A premise must not keep the user's objects alive, so it holds only their ids. An id could pass to a
new object, but only after the old one has died, and that ends the premises.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from operator import call
from types import SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor

MAX_REFERENCES = 2_000  # checking more would take about as long as tracing
CONSTANTS = {bool, int, float, complex, str, bytes, range, type(None), type(...), object}

Reader = Callable[[], Iterable[Any]]


class Unknowable(Exception):
    """The step depends on something that could change unseen."""


def require(condition: Any) -> None:
    """Give up on reusing a trace, unless `condition` is true."""
    if not condition:
        raise Unknowable


def items_of(container: Any) -> tuple[Any, ...] | None:
    """The class and contents of a container. None for anything else."""
    kind = type(container)
    if kind is list:
        return (kind, *container)
    if kind is dict:
        return (kind, *container, *container.values())
    if kind is SimpleNamespace:
        return kind, vars(container)
    return (kind, *tuple.__iter__(container)) if issubclass(kind, tuple) else None


def _unpacked(read: Reader) -> list[Any]:
    """What `read` gives, and all that is in the containers among it."""
    found = list(read())
    for each in found:  # which grows meanwhile
        if type(each) not in CONSTANTS and (items := items_of(each)):
            found += (Unknowable, *items)  # the first marks where another container starts
            require(len(found) < MAX_REFERENCES)
    return found


def _can_lead_on(each: Any) -> bool:
    """Whether this is a container that could change, or keep something of size alive."""
    is_constant = type(each) is tuple and CONSTANTS.issuperset(map(type, each))
    return not is_constant and items_of(each) is not None


def _contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


class Premises:
    """Things that were so when they were noted.

    Attributes:
        tensors: weak references to the tensors among them. What those hold is not checked here.
    """

    def __init__(self) -> None:
        self.tensors: list[weakref.ref[Tensor]] = []
        self._readers: list[Reader] = []
        self._ids: list[int] = []  # of all that the readers gave
        self._kept: list[Any] = []
        self._views: list[Collection[Any]] = []
        self._viewed: list[list[Any]] = []
        self._arrays: list[tuple[Any, tuple[Any, ...]]] = []
        self._on_death = functools.partial(Premises._end, weakref.ref(self))

    @staticmethod
    def _end(reference: weakref.ref[Premises], dead: Any) -> None:
        if (self := reference()) is not None:
            self._ids.append(0)  # which is nothing's id
            self._readers, self._kept, self._views, self._arrays = [], [], [], []

    def keep(self, each: Any) -> Any:
        """Make sure of an object's id. Return a stand-in for it, a weak one if possible."""
        self._kept.append(
            weakref.proxy(each, self._on_death) if type(each).__weakrefoffset__ else each
        )
        return self._kept[-1]

    def note(self, read: Callable[..., Iterable[Any]], *arguments: Any, deep: bool = True) -> None:
        """`read(*arguments)` must give the same objects; if `deep`, inside containers too."""
        reader: Reader = functools.partial(read, *arguments) if arguments else read
        if deep := deep and any(map(_can_lead_on, reader())):
            # Containers have no weak references, so they are found anew each time.
            reader = functools.partial(_unpacked, reader)
        self._readers.append(reader)
        for each in reader():
            self._ids.append(id(each))
            if not (deep and _can_lead_on(each)):
                self.keep(each)
        require(len(self._ids) < MAX_REFERENCES)

    def note_equal(self, view: Collection[Any]) -> None:
        """`view` must show equal objects. That is quicker, and enough for names and functions."""
        self._views.append(view)
        self._viewed.append(list(view))

    def note_array(self, array: np.ndarray) -> None:
        """`array` must hold the same numbers."""
        self._arrays.append((self.keep(array), _contents(array)))

    def hold(self) -> bool:
        """Whether all is as it was."""
        try:
            return (
                list(map(id, chain.from_iterable(map(call, self._readers)))) == self._ids
                and list(map(list, self._views)) == self._viewed
                and (not self._arrays or all(_contents(a) == was for a, was in self._arrays))
            )
        except Exception:  # something was deleted or resized, or cannot be compared
            return False
