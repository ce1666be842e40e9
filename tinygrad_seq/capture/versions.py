"""Telling at a glance that no member of a class has changed.

CPython gives a class a number, for its own caches of attributes. Any change to the class or to a
base takes the number away, and none is ever given twice.
"""

from __future__ import annotations

import ctypes
import sys
from contextlib import suppress
from typing import Any

from tinygrad_seq.capture.snapshot import Read

_OFFSET = 46 * ctypes.sizeof(ctypes.c_void_p)  # of `tp_version_tag`, after an object's header


def _version(kind: type) -> ctypes.c_uint:
    """A view of the number. Zero stands for none."""
    with suppress(AttributeError):
        type.__getattribute__(kind, "no member")  # any search gives the class a number
    return ctypes.c_uint.from_address(id(kind) + object.__basicsize__ + _OFFSET)


def _follows_changes() -> bool:
    probe, seen = type("Probe", (), {}), [0]
    for member in range(3):
        seen.append((version := _version(probe)).value)
        probe.member = member  # type: ignore[attr-defined]
        if version.value == seen[-1]:
            return False
    return len(set(seen)) == len(seen)


_IS_KNOWN = sys.implementation.name == "cpython" and _follows_changes()


def skipped_while_unchanged(kind: type, read: Read) -> Read:
    """`read`, which is of the members of `kind` alone, and as a rule gives nothing."""
    if not _IS_KNOWN:
        return read
    passed = [-1]  # the last version at which it gave nothing

    def again(kind: Any) -> list[Any]:
        number = _version(kind).value
        if not (found := list(read.function(kind))) and number:
            passed[0] = number
        return found

    # The version is in the class's memory, and a class that has died is read as None.
    expression = "() if {each} is not None and {0}.value == {1}[0] else {2}({each})"
    return Read(expression, _version(kind), passed, again)
