"""Nested tuples, named tuples, lists and dicts. Anything else is a leaf, and None is empty."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

MAX_DEPTH = 64

# None for None, LEAF for a leaf, and otherwise (type, dict keys or None, children).
Structure = Any
LEAF = "leaf"
_NESTING = (tuple, list, dict, type(None))


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """Return the leaves of `tree`, in order, and a hashable description of the rest."""
    if not isinstance(tree, _NESTING):
        return [tree], LEAF
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves, 0)


def _collect(tree: Any, leaves: list[Any], depth: int) -> Structure:
    if tree is None:
        return None
    if depth == MAX_DEPTH:
        raise ValueError(
            f"values are nested more than {MAX_DEPTH} deep, or contain themselves; flatten them"
        )
    keys, children = (tuple(tree), tree.values()) if isinstance(tree, dict) else (None, tree)
    parts = []
    for child in children:
        if isinstance(child, _NESTING):
            parts.append(_collect(child, leaves, depth + 1))
        else:
            leaves.append(child)
            parts.append(LEAF)
    return type(tree), keys, tuple(parts)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure == LEAF:
        return next(leaves)
    if structure is None:
        return None
    kind, keys, children = structure
    items = []
    for child in children:
        items.append(next(leaves) if child is LEAF else _build(child, leaves))
    if kind is tuple:
        return tuple(items)
    if keys is not None:
        return dict(zip(keys, items))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def leaves_like(structure: Structure, tree: Any) -> list[Any] | None:
    """The leaves of `tree` in the order of `structure`, or None if it is nested differently.

    A list may stand for a tuple, and a dict's keys may come in any order.
    """
    if structure == LEAF:
        return None if tree is None or isinstance(tree, (tuple, list, dict)) else [tree]
    if structure is None:
        return [] if tree is None else None
    _, keys, children = structure
    if keys is not None:
        if not isinstance(tree, dict) or tree.keys() != set(keys):
            return None
        tree = [tree[key] for key in keys]
    elif not isinstance(tree, (tuple, list)) or len(tree) != len(children):
        return None
    leaves = []
    for child, subtree in zip(children, tree):
        found = leaves_like(child, subtree)
        if found is None:
            return None
        leaves += found
    return leaves


def classes_in(structure: Structure) -> Iterator[type]:
    """Those of the containers, such as a named tuple with methods."""
    if structure is not None and structure != LEAF:
        yield structure[0]
        for child in structure[2]:
            yield from classes_in(child)


def tree_map(fn: Callable[..., Any], *trees: Any) -> Any:
    """Apply `fn` to the corresponding leaves of nested tuples, named tuples, lists and dicts."""
    if not trees:
        raise TypeError("tree_map needs at least one tree after the function")
    first, structure = flatten(trees[0])
    columns = [first]
    for tree in trees[1:]:
        leaves = leaves_like(structure, tree)
        if leaves is None:
            raise ValueError(
                f"tree_map expected values nested like {describe(trees[0])}, but got "
                f"{describe(tree)}; pass trees of one structure"
            )
        columns.append(leaves)
    return unflatten(structure, [fn(*row) for row in zip(*columns)])


class _Label(str):
    __repr__ = str.__str__


def describe(tree: Any) -> str:
    """Show the nesting and shapes of `tree`, for messages: `(tensor(2, 3), tensor(2, 3))`."""

    def label(leaf: Any) -> Hashable:
        kind, shape = type(leaf), getattr(leaf, "shape", None)
        if shape is None:
            return _Label(kind.__name__)
        package = kind.__module__.partition(".")[0]
        is_foreign = package not in ("numpy", "tinygrad_seq")
        return _Label(
            f"{package}.{kind.__name__}{tuple(shape)}" if is_foreign else f"tensor{tuple(shape)}"
        )

    return repr(tree_map(label, tree))
