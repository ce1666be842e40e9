"""Objects with a state that guards cannot see, and the places in the code that may use them.

A generator that hangs on a cell, or a `print` behind `if verbose`, does no harm until it runs.
"""

from __future__ import annotations

from collections import defaultdict
from types import BuiltinMethodType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tinygrad_seq.capture.allowlist import Trust, is_routine, trust_in
from tinygrad_seq.capture.bytecode import Site
from tinygrad_seq.capture.layouts import layout_of
from tinygrad_seq.capture.names import IMPLIED, REFLECTING

if TYPE_CHECKING:
    from tinygrad_seq.capture.walk import Walk

MAX_ARRAY_BYTES = 1 << 28


class Doubt(NamedTuple):
    """It does no harm unless one of `sites` runs."""

    what: str
    sites: list[Site]  # none if we cannot tell where it is used


class Suspect(NamedTuple):
    """An object that the walk has met, before it knows all the code."""

    what: str
    position: int
    members: frozenset[str] | None = None  # if it does nothing until code names one of these


def hidden_state(each: Any) -> str | None:
    """What to call an object, if any use of it may meet a state that we cannot see."""
    kind = type(each)
    if is_routine(each):
        return f"`{each.__name__}`" if trust_in(each) in (Trust.NONE, Trust.FOREIGN) else None
    if kind in (MethodType, BuiltinMethodType):
        owner = each.__self__ if isinstance(each.__self__, type) else type(each.__self__)
        return f"`{each.__name__}`" if layout_of(owner).is_hidden else None
    if issubclass(kind, np.ndarray) and each.nbytes > MAX_ARRAY_BYTES:
        return "a NumPy array that is too large to watch"
    return an_object_of(kind) if layout_of(kind).is_active else None


def an_object_of(kind: type) -> str:
    """Words for an instance."""
    name = f"{str(kind.__module__).partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
    return f"an object of the class `{name}`"


def located(suspects: list[Suspect], walk: Walk) -> list[Doubt]:
    """A doubt for each suspect that the code might use."""
    places = defaultdict(list)  # where each object was met
    for position, each in enumerate(walk.objects):
        places[id(each)].append(position)

    doubts = []
    for what, position, members in suspects:
        uses = [] if members is None else walk.sites(*members, *REFLECTING)
        if members is None or uses:
            doubts.append(Doubt(what, _getting(position, walk, places, set()) or uses))
    return doubts


def _getting(
    position: int, walk: Walk, places: dict[int, list[int]], done: set[int]
) -> list[Site] | None:
    """Where code can get the object at a position. None if we cannot tell."""
    sites = walk.sites(label := walk.labels[position])
    if position in walk.attributes:
        is_unnamed = label in walk.layers_names or label in IMPLIED
        sites = [] if is_unnamed else sites + walk.sites(*REFLECTING)
    if sites or position == 0:
        return sites or None
    # It has no name, or is used without one. But code must first get what holds it.
    holder = walk.objects[walk.owner(position)]
    if type(holder) is FunctionType and (names := walk.codes.get(holder.__code__)):
        return [site for each in names.sites.values() for site in each] or None
    others = [] if id(holder) in done else places[id(holder)]
    done.add(id(holder))
    for place in others:
        if (more := _getting(place, walk, places, done)) is None:
            return None
        sites += more
    return sites
