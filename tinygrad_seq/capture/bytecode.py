"""What a function's code names, and which of those places a call passes through."""

from __future__ import annotations

import dis
import functools
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

# The rest of `getattr(owner, "name")` or `getattr(owner, "name", default)`.
_LITERAL_NAME = re.compile(
    r"LOAD_\w+( LOAD_ATTR)* LOAD_CONST( LOAD_(?!ATTR|METHOD)\w+)? (PRE)?CALL"
)
_EQUALITIES = [("COMPARE_OP", "=="), ("COMPARE_OP", "!=")]
_PLACES = {"GLOBAL": "global", "NAME": "global", "DEREF": "variable"}


class Site(NamedTuple):
    """An instruction that names something. Stores sort first."""

    is_load: bool
    line: int
    offsets: range  # those of its prefixes too
    code: CodeType


class Names(NamedTuple):
    """What some code looks up, the functions nested in it included."""

    # A "global", a closure's "variable" or an "import", and the attributes that follow it.
    paths: list[list[str]]
    attributes: set[str]  # of anything else
    strings: set[str]
    sites: dict[str, list[Site]]
    notes: set[str]  # "catches" an exception; "stores" outside its locals; "stores on self"


def names_in(code: CodeType) -> Names:
    """Read `code`."""
    return _read(code, id(code))  # equal code may come from another file


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType, identity: int) -> Names:
    found = Names([], set(), set(), {}, set())
    for constant in code.co_consts:
        parts = constant if type(constant) in (tuple, frozenset) else (constant,)
        found.strings.update(each for each in parts if type(each) is str)
    instructions = list(dis.get_instructions(code))
    path: list[str] = []  # the one that the last instruction was part of
    start = 0
    for n, each in enumerate(instructions):
        if each.opname == "EXTENDED_ARG":
            continue
        action, _, place = each.opname.partition("_")
        name, following = each.argval, instructions[n + 1 : n + 9]
        before, path = [] if each.is_jump_target else path, []
        if name in ("getattr", "hasattr") and place == "GLOBAL" and _spells_its_name(following):
            found.attributes.update(i.argval for i in following if type(i.argval) is str)
        elif before and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            (path := before).append(name)
        elif place in _PLACES:
            found.paths.append(["import" if action == "IMPORT" else _PLACES[place], name])
            path = found.paths[-1] if action == "LOAD" else []
        elif each.opname == "CONTAINS_OP" or (each.opname, name) in _EQUALITIES:
            found.attributes.update(("__eq__", "__ne__"))
        elif each.opcode in dis.hasname:
            found.attributes.add(name)
        elif isinstance(name, CodeType):
            _include(names_in(name), found)
        if type(name) is str:
            line = (each.positions and each.positions.lineno) or code.co_firstlineno
            site = Site(action != "STORE", line, range(start, each.offset + 1), code)
            found.sites.setdefault(name, []).append(site)
        start = each.offset + 1

        if each.opname == "PUSH_EXC_INFO" and following[0].opname != "WITH_EXCEPT_START":
            found.notes.add("catches")
        elif each.opname == "STORE_ATTR" and instructions[n - 1].argval == "self":
            found.notes.add("stores on self")
        elif action in ("STORE", "DELETE") and "FAST" not in place and name not in code.co_cellvars:
            found.notes.add("stores")
    return found


def _spells_its_name(arguments: list[dis.Instruction]) -> bool:
    # An instruction that loads two values, or a function to call, starts some other expression.
    words = ["?" if type(i.argval) is tuple or "NULL" in i.argrepr else i.opname for i in arguments]
    return bool(_LITERAL_NAME.match(" ".join(words)))


def _include(inner: Names, outer: Names) -> None:
    outer.paths.extend(inner.paths)
    outer.attributes.update(inner.attributes)
    outer.strings.update(inner.strings)
    outer.notes.update(inner.notes)
    for name, sites in inner.sites.items():
        outer.sites.setdefault(name, []).extend(sites)


@contextmanager
def passed(sites: Collection[Site]) -> Iterator[set[Site]]:
    """After the block, those of `sites` that ran in it. Under a debugger, all count as run."""
    found: set[Site] = set()
    if not sites or sys.gettrace() is not None:
        yield set(sites)
        return
    lines: dict[int, set[int]] = {id(site.code): set() for site in sites}
    offsets: dict[int, set[int]] = {code: set() for code in lines}

    def on_call(frame: FrameType, *event: Any) -> Any:
        if id(frame.f_code) not in lines:
            return None
        frame.f_trace, frame.f_trace_opcodes = on_event, True
        return on_event

    def on_event(frame: FrameType, event: str, argument: Any) -> Any:
        lines[id(frame.f_code)].add(frame.f_lineno)
        if event == "opcode":
            offsets[id(frame.f_code)].add(frame.f_lasti)
        return on_event

    sys.settrace(on_call)
    try:
        yield found
    finally:
        if sys.gettrace() is on_call:  # unless a breakpoint has taken over
            sys.settrace(None)
    for site in sites:
        ran = offsets[id(site.code)]  # some versions of Python report only the lines
        if not ran.isdisjoint(site.offsets) if ran else site.line in lines[id(site.code)]:
            found.add(site)
