"""Recognising a step that has been traced before, at the price of one lookup for each operation."""

from __future__ import annotations

from collections.abc import Hashable

from tinygrad_seq.compiler.graph import ValueType

MAX_PREFIXES = 50_000


class Prefix:
    """The first values of a trace. Traces that start alike share these objects, as in a trie."""

    __slots__ = ("following", "length", "type")

    def __init__(self, length: int, type: ValueType | None) -> None:
        self.length = length
        self.type = type  # of the last value
        self.following: dict[Hashable, Prefix] = {}

    def extend(self, entry: Hashable, type: ValueType) -> Prefix:
        """Note a value that has not followed this prefix before."""
        _known.count += 1
        return self.following.setdefault(entry, Prefix(self.length + 1, type))


class _Known:
    def __init__(self) -> None:
        self.root, self.count = Prefix(0, None), 0


_known = _Known()


def empty_prefix() -> Prefix:
    """Where a trace starts. A trie that has grown large is dropped; machine code is not."""
    global _known
    if _known.count > MAX_PREFIXES:
        _known = _Known()
    return _known.root
