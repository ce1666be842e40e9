"""A list of reads, and the objects that they gave.

Each read takes an object that an earlier one gave, starting from a function, and gives some more.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

from tinygrad_seq.capture.allowlist import CONSTANTS


class Read:
    """An expression that gives some objects. It is text, so that guards can join many into one.

    In it, `{each}` is the object that is read, and `{0}`, `{1}` and so on are the `values`. All
    that comes from the user, even a name, is such a value.
    """

    __slots__ = ("expression", "function", "values")

    def __init__(self, expression: str, *values: Any) -> None:
        self.expression, self.values = expression, values
        self.function: Callable[[Any], Iterable[Any]] = _maker(expression, len(values))(*values)

    @staticmethod
    def by(function: Callable[[Any], Iterable[Any]]) -> Read:
        return Read("{0}({each})", function)


@functools.cache
def _maker(expression: str, count: int) -> Any:
    names = [f"value{n}" for n in range(count)]
    body = expression.format(*names, each="each")
    return eval(f"lambda {', '.join(names)}: lambda each: ({body})", {})


class Snapshot:
    """An object is known by its position among the `objects`."""

    def __init__(self, root: Any) -> None:
        self.objects = [root]
        self.labels = [""]  # for each object, the name by which code gets it, if there is one
        self.reads: list[
            tuple[int, Read]
        ] = []  # each with the position of the object that it reads
        self._starts: list[int] = []  # for each read, the position of its first object

    def read(self, owner: int, read: Read, labels: Iterable[str] = ()) -> int:
        """Add the objects that `read` gives, and return the position of the first."""
        self.objects += (found := list(read.function(self.objects[owner])))
        self._starts.append(first := len(self.labels))
        self.reads.append((owner, read))
        self.labels += labels or repeat("", len(found))
        return first

    def given(self) -> list[range]:
        """For each read, the positions of its objects."""
        return list(map(range, self._starts, [*self._starts[1:], len(self.objects)]))

    def owner(self, position: int) -> int:
        """The position of the object that another was read from."""
        return self.reads[bisect.bisect(self._starts, position) - 1][0]

    def change(self) -> tuple[str, str] | None:
        """What has changed since, in words and by name; or None."""
        for (owner, read), positions in zip(self.reads, self.given()):
            try:
                now = list(read.function(self.objects[owner]))
            except (KeyError, ValueError, RuntimeError):  # it was deleted, or is being changed
                return self._described(owner, "")
            for position, each in zip(positions, now):
                before = self.objects[position]
                is_constant = type(each) is type(before) and type(each) in CONSTANTS
                if each is not before and not (is_constant and repr(each) == repr(before)):
                    return self._described(owner, self.labels[position])
            if len(now) > len(positions):
                return self._described(owner, now[-1])
        return None

    def _described(self, owner: int, name: str) -> tuple[str, str]:
        if name:
            return f"`{name}`", name
        kind = type(self.objects[owner]).__name__.replace("ndarray", "NumPy array")
        while owner and not self.labels[owner]:
            owner = self.owner(owner)
        return f"a {kind}", self.labels[owner]
