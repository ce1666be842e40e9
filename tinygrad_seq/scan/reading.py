"""What a step's code mentions, and whose code is worth reading."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from tinygrad_seq.autograd.place import Source, line_of

# Packages that keep no state of their own for a step to change. NumPy's `random` is an exception.
_STATELESS = {
    *("tinygrad_seq", "numpy", "builtins", "math", "cmath", "operator", "_operator", "functools"),
    *("itertools", "collections", "types", "typing", "abc", "dataclasses", "enum", "contextlib"),
}
# Too large to read at every call.
_LIBRARIES = {
    *_STATELESS,
    *sys.stdlib_module_names,
    *("scipy", "torch", "jax", "jaxlib", "pandas", "sklearn", "matplotlib", "tqdm", "IPython"),
}

# Code that has one of these names may use any attribute, advance an iterator, or draw from NumPy.
REFLECTING = frozenset(("getattr", "vars", "__dict__", "attrgetter", "modules", "named_modules"))
ADVANCING = frozenset(("next", "send", "islice", "zip"))
DRAWING = "random"

_OPERATORS = ("add", "sub", "mul", "truediv", "matmul", "pow")
_PROTOCOLS = (
    *("call", "wrapped", "get", "getattr", "getattribute", "setattr", "getitem", "setitem"),
    *("missing", "iter", "next", "len", "bool", "int", "float", "index", "array", "enter", "exit"),
)
# The methods that run without the step naming them.
IMPLIED = frozenset(
    {"forward", "backward"}
    | {f"__{name}__" for name in _PROTOCOLS}
    | {f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")}
)

_C_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


@functools.lru_cache(maxsize=1024)
def is_library(module: str | None) -> bool:
    """Whether a module's code goes unread."""
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def is_stateless(module: str | None) -> bool:
    """Whether a module's functions can be trusted to change nothing but their arguments."""
    name = str(module)
    return name.partition(".")[0] in _STATELESS and not name.startswith("numpy.random")


class Mentions(NamedTuple):
    names: frozenset[str]  # of attributes and globals alike
    globals: tuple[str, ...]
    imports: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """What some code names, the functions nested in it included."""
    names, used, imports = set(), [], []
    for before, each in itertools.pairwise(dis.get_instructions(code)):
        if each.opname == "FOR_ITER":
            names.add("next")
        elif each.opcode in dis.hasname and (before.argval, each.argval) != ("ts", DRAWING):
            names.add(each.argval)
            if each.opname.endswith("_GLOBAL"):
                used.append(each.argval)
            elif each.opname == "IMPORT_NAME":
                imports.append(each.argval)
    if not names.isdisjoint(("globals", *REFLECTING)):
        spelled = [each for each in code.co_consts if isinstance(each, str)]
        names.update(spelled)
        used += spelled if "globals" in names else ()
    for inner in (mentions(each) for each in code.co_consts if isinstance(each, CodeType)):
        names |= inner.names
        used += inner.globals
        imports += inner.imports
    return Mentions(frozenset(names), tuple(dict.fromkeys(used)), tuple(imports))


class Uses(NamedTuple):
    """What code looks up on its way to a result, the functions nested in it included."""

    globals: set[tuple[str, ...]]  # each with the attributes that follow it: ("np", "pi")
    variables: set[tuple[str, ...]]  # likewise, those of closures
    attributes: set[str]  # of anything else
    is_plain: bool  # it imports nothing, makes and matches no class, and catches no exception


@functools.lru_cache(maxsize=4096)
def uses(code: CodeType) -> Uses:
    """Unlike `mentions`, this leaves out what only serves to raise an error."""
    instructions = list(dis.get_instructions(code))
    is_plain = code.co_name != "__exit__" and not any(
        each.opname in ("IMPORT_NAME", "LOAD_BUILD_CLASS", "MATCH_CLASS")
        or (each.opname == "PUSH_EXC_INFO" and after.opname != "WITH_EXCEPT_START")
        for each, after in itertools.pairwise(instructions)
    )
    paths: dict[str, list[list[str]]] = {"GLOBAL": [], "DEREF": []}
    path: list[str] | None = None  # the one that the last instruction was part of
    attributes, inner = set(), []
    for each in _not_raising(instructions):
        action, _, place = each.opname.partition("_")
        before, path = None if each.is_jump_target else path, None
        if each.opname == "EXTENDED_ARG":
            path = before
        elif before and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            (path := before).append(each.argval)
        elif place in paths:
            paths[place].append([each.argval])
            path = paths[place][-1] if action == "LOAD" else None
        elif each.opcode in dis.hasname:
            attributes.add(each.argval)
        elif isinstance(each.argval, CodeType):
            inner.append(uses(each.argval))
    return Uses(
        set(map(tuple, paths["GLOBAL"])).union(*[each.globals for each in inner]),
        set(map(tuple, paths["DEREF"])).union(*[each.variables for each in inner]),
        attributes.union(*[each.attributes for each in inner]),
        is_plain and all(each.is_plain for each in inner),
    )


def _not_raising(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    """The instructions from which there is a way that does not end in `raise`."""
    raising, raises = set(), False
    for each in reversed(instructions):
        if each.opcode in dis.hasjrel:
            raises = each.argval in raising and (raises or each.opname == "JUMP_FORWARD")
        elif each.opname.startswith(("RAISE", "RERAISE", "RETURN", "YIELD")):
            raises = each.opname == "RAISE_VARARGS"
        if raises:
            raising.add(each.offset)
    return [each for each in instructions if each.offset not in raising]


def _with_nested(code: CodeType) -> list[CodeType]:
    """`code`, and that of the functions defined in it."""
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [code, *itertools.chain.from_iterable(map(_with_nested, inner))]


def first_use(codes: list[CodeType], names: set[str]) -> Source | None:
    """Where one of `names` is first assigned to, or else first mentioned."""
    uses = [
        (not each.opname.startswith("STORE"), depth, line_of(use := (code, each.offset)), use)
        for depth, outer in enumerate(codes)
        for code in _with_nested(outer)
        for each in dis.get_instructions(code)
        if each.opname.startswith(("LOAD", "STORE")) and isinstance(each.argval, str)
        if each.argval in names and each.opname != "LOAD_CLOSURE"
    ]
    return min(uses, key=lambda use: use[:3])[3] if uses else None


@functools.lru_cache(maxsize=1024)
def library_names(code: CodeType) -> frozenset[str]:
    """The attributes that a library's function may lead to."""
    return mentions(code).names - REFLECTING - ADVANCING - {DRAWING}


class Lineage(NamedTuple):
    users: tuple[type, ...]  # a class and those of its bases that are not a library's
    names: frozenset[str]  # what the methods of the others name
    is_stateless: bool  # whether those others are
    slots: tuple[Any, ...]


@functools.lru_cache(maxsize=1024)
def lineage(kind: type) -> Lineage:
    """Sort a class and its bases into the user's and the libraries'."""
    users = tuple(base for base in kind.__mro__ if not _is_library_class(base))
    others = [base for base in kind.__mro__ if base not in users]
    methods = [
        library_names(member.__code__)
        for base in others
        for name, member in vars(base).items()
        if isinstance(member, FunctionType) and name != "__init__"
    ]
    slots = [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if type(member).__name__ == "member_descriptor"
    ]
    stateless = all(is_stateless(base.__module__) for base in others)
    return Lineage(users, frozenset().union(*methods), stateless, tuple(slots))


def _is_library_class(kind: type) -> bool:
    # A class made by `exec` or `make_dataclass` claims a standard module that does not hold it.
    home = sys.modules.get(kind.__module__) if is_library(kind.__module__) else None
    return bool(kind.__flags__ & _C_TYPE) or getattr(home, kind.__name__, None) is kind
