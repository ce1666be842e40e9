"""What a function's code names, what it may change, and which places a call passes through."""

from __future__ import annotations

import dis
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

# The rest of `getattr(owner, "name")` or `getattr(owner, "name", default)`.
_LITERAL_NAME = re.compile(
    r"LOAD_\w+( LOAD_ATTR)* LOAD_CONST( LOAD_(?!ATTR|METHOD)\w+)? (PRE)?CALL"
)
_IMPLYING = {
    "CONTAINS_OP": ["__eq__"],
    "DICT_MERGE": ["keys"],
    "DICT_UPDATE": ["keys"],
    **{name: ["__repr__"] for name in dis.opmap if name.startswith("FORMAT_")},
    "MATCH_CLASS": ["__match_args__", "getattr"],
}
_BUILDING = {"BUILD_LIST", "BUILD_MAP", "BUILD_SET", "BUILD_CONST_KEY_MAP", "LIST_EXTEND"}
_ALIASING = {"LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"}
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
    # "catches" an exception; "stores" outside its locals; "stores on self"; "stores items"; and
    # such as ".append", for the attributes of all but the containers that it has just made.
    notes: set[str]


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
        elif each.opname in _IMPLYING:
            found.attributes.update(_IMPLYING[each.opname])
        elif each.opname == "COMPARE_OP" and name in ("==", "!="):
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
    found.notes.update(_effects(code, instructions))
    return found


def _effects(code: CodeType, instructions: list[dis.Instruction]) -> Iterator[str]:
    """The notes that `Names` describes."""
    # For each local variable, the kinds of instruction that give it its values.
    sources: dict[Any, set[str]] = defaultdict(set)
    for before, each in pairwise(instructions):
        if each.opname.startswith("STORE_FAST"):
            source = "+=" if _is_in_place(before) else before.opname
            name = each.argval[0] if type(each.argval) is tuple else each.argval
            sources[name].add("?" if each.is_jump_target else source)
    if any("+=" in kinds and kinds & _ALIASING for kinds in sources.values()):
        yield "stores items"
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    new = {name for name, kinds in sources.items() if kinds <= _BUILDING and name not in arguments}

    for before, each, after in zip(instructions, instructions[1:], instructions[2:]):
        action, _, place = each.opname.partition("_")
        local = None
        if "LOAD_FAST" in before.opname and not each.is_jump_target:
            local = before.argval[-1] if type(before.argval) is tuple else before.argval
        elif before.opname == "LOAD_DEREF" and before.argval in arguments:
            local = before.argval
        if _is_in_place(each) and after.opname == "SWAP":  # as in `self.log += [x]`
            yield "stores items"
        elif each.opname == "PUSH_EXC_INFO" and after.opname != "WITH_EXCEPT_START":
            yield "catches"
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if local not in new:
                yield f".{each.argval}"
        elif action in ("STORE", "DELETE") and place in ("SUBSCR", "SLICE"):
            yield "stores items"
        elif action in ("STORE", "DELETE") and "FAST" not in place:
            if place == "DEREF" and each.argval in code.co_cellvars:
                continue
            yield "stores on self" if local and local in arguments[:1] else "stores"


def _is_in_place(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")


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
    """After the block, those of `sites` that ran in it."""
    found = set(sites)
    if not sites:
        yield found
        return
    lines: dict[int, set[int]] = {id(site.code): set() for site in sites}
    offsets: dict[int, set[int]] = {code: set() for code in lines}
    other = sys.gettrace()  # a debugger or a coverage tool, which goes on hearing of everything

    def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
        theirs = other and other(frame, event, argument)
        if other and sys.gettrace() is other:  # coverage.py puts itself back at each call
            sys.settrace(on_call)
        if (code := id(frame.f_code)) not in lines:
            return theirs
        wants_opcodes = frame.f_trace_opcodes

        def on_event(frame: FrameType, event: Any, argument: Any) -> Any:
            nonlocal theirs
            lines[code].add(frame.f_lineno)
            if event == "opcode":
                offsets[code].add(frame.f_lasti)
            if theirs and (wants_opcodes or event != "opcode"):
                theirs = theirs(frame, event, argument) or theirs
            return on_event

        frame.f_trace, frame.f_trace_opcodes = on_event, True
        return on_event

    sys.settrace(on_call)
    try:
        yield found
    finally:
        if heard_all := sys.gettrace() is on_call:  # unless a breakpoint has taken over
            sys.settrace(other)
    for site in sites if heard_all else ():
        ran = offsets[id(site.code)]  # some versions of Python report only the lines
        if ran.isdisjoint(site.offsets) if ran else site.line not in lines[id(site.code)]:
            found.discard(site)
