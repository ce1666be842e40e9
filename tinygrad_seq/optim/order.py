"""Giving each parameter its own saved state, though a model now lists them in another order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def are_the_same(saved: Sequence[str | None], own: Sequence[str | None]) -> bool:
    """Whether two lists of paths name the same parameters. None is a path that is not known."""
    return sorted(map(repr, saved)) == sorted(map(repr, own))


def in_order(
    items: Sequence[Any], saved: Sequence[str | None], own: Sequence[str | None]
) -> list[Any]:
    """`items`, which go with the paths `saved`, in the order of the paths `own`."""
    by_path: dict[str | None, list[Any]] = {}
    for path, item in zip(saved, items):
        by_path.setdefault(path, []).append(item)
    return [by_path[path].pop(0) for path in own]
