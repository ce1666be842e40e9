"""Where an operation happened: the user's line, and the modules and time steps around it."""

from __future__ import annotations

import linecache
import os
import sys
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

# A code object and an offset into it. Finding the line number is slow, so it waits for `line_of`.
Source = tuple[CodeType, int]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The equations of the cells that we ship are as worth showing as the user's own.
_EQUATIONS = (_PACKAGE + "cells" + os.sep, _PACKAGE + os.path.join("nn", "classic.py"))


def is_ours(filename: str) -> bool:
    """Whether a source file belongs to this package."""
    return filename.startswith(_PACKAGE)


class _HiddenFiles(dict[str, bool]):
    def __missing__(self, filename: str) -> bool:
        hidden = self[filename] = is_ours(filename) and not filename.startswith(_EQUATIONS)
        return hidden


_hidden = _HiddenFiles()


def caller(skip: int = 1) -> Source:
    """The innermost line on the stack that is the user's, at least `skip` frames up."""
    try:
        frame = sys._getframe(skip)
    except ValueError:  # the stack is not that deep
        frame = sys._getframe()
    while _hidden[(code := frame.f_code).co_filename] and (outer := frame.f_back) is not None:
        frame = outer
    return code, frame.f_lasti


class Line(NamedTuple):
    """A line of source code."""

    filename: str
    number: int
    text: str

    @property
    def place(self) -> str:
        """The file and the number; in a notebook, the cell in place of its temporary file."""
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        cell = shell and shell.compile.format_code_name(self.filename)
        return f"{' '.join(cell) if cell else self.filename}:{self.number}"

    def __str__(self) -> str:
        return f"{self.place}: {self.text}" if self.text else self.place


def line_of(source: Source) -> Line:
    """Look up the file, number and text of a line."""
    code, offset = source
    numbers = (number for start, end, number in code.co_lines() if start <= offset < end)
    number = next(numbers, None) or code.co_firstlineno
    return Line(code.co_filename, number, linecache.getline(code.co_filename, number).strip())


class Loop:
    """One call of `scan`. All of its steps' scopes share this object."""

    __slots__ = ("length", "mask", "reverse")

    def __init__(self, length: int, reverse: bool, mask: Any) -> None:
        self.length = length
        self.reverse = reverse
        self.mask = mask  # a (time, batch) boolean array, or None


class Scope:
    """One call of a module, or one time step of a loop, inside its `parent`."""

    __slots__ = ("label", "loop", "module", "parent", "step")

    def __init__(
        self,
        parent: Scope | None,
        module: Any = None,
        loop: Loop | None = None,
        step: int | None = None,
    ) -> None:
        self.parent = parent
        # Weak, or a module that keeps one of its own results would never be freed.
        self.module = None if module is None else weakref.ref(module)
        self.label = None if module is None else type(module).__name__
        self.loop = loop
        self.step = step  # the index along the input's time axis

    def outward(self) -> Iterator[Scope]:
        """This scope, then each one around it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def inside(self, parent: Scope | None) -> Scope:
        """A copy of this scope with another parent."""
        twin = Scope(parent, None, self.loop, self.step)
        twin.module, twin.label = self.module, self.label
        return twin


class MovedScopes(dict[Any, Any]):
    """For each scope inside `old`, a copy inside `new`, as for operations that are replayed."""

    def __init__(self, old: Scope | None, new: Scope | None) -> None:
        self[None] = self[old] = new

    def __missing__(self, scope: Scope) -> Scope:
        moved = self[scope] = scope.inside(self[scope.parent])
        return moved


def time_step(scope: Scope | None) -> int | None:
    """The step of the innermost loop around `scope`, if there is one."""
    return next((each.step for each in scope.outward() if each.loop), None) if scope else None
