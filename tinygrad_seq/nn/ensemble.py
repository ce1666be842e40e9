"""Like modules, run together."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.mode import override
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.capture.parts import search
from tinygrad_seq.capture.walk import Walk
from tinygrad_seq.native.lock import updating
from tinygrad_seq.nn.copying import independent_copy
from tinygrad_seq.nn.module import Module
from tinygrad_seq.transforms.vmap import vmap
from tinygrad_seq.tree import describe, tree_map


class Ensemble(Module):
    """Runs several modules of one design on one input, at once. Results gain a first axis.

    It copies the modules, which may differ only in their parameters and buffers. Each member gets
    its own random numbers. `ensemble[i]` is a copy of member i as it is now.

    Attributes:
        members: a module like those given, whose tensors have one more axis, in front.
    """

    def __init__(self, modules: Iterable[Module]) -> None:
        modules = list(modules) if isinstance(modules, Iterable) else modules
        if not (isinstance(modules, list) and modules and all(map(_is_module, modules))):
            raise TypeError(
                f"Ensemble expected a list of one or more modules, but got {describe(modules)}; "
                "write nn.Ensemble([make_model() for _ in range(10)])"
            )
        for index, module in enumerate(modules[1:], 1):
            if (path := _difference(modules[0], module)) is not None:
                raise ValueError(
                    f"Ensemble expected modules that differ only in their tensors' values, but "
                    f"0 and {index} differ in {path or 'their class'}. Make that the same in all, "
                    "or keep its numbers in an attribute made with ts.tensor."
                )
        with updating:
            self.members, self.size = independent_copy(modules[0]), len(modules)
            tensors = [module._tensors_by_path() for module in modules]
            for path, own in self.members._tensors_by_path().items():
                own._renew(np.stack([each[path].array for each in tensors]), own.requires_grad)
        if not tensors[0]:
            raise ValueError("Ensemble expected modules with parameters, but these have none")

    def forward(self, *args: Any, **keywords: Any) -> Any:
        """Call every member with these arguments, and stack their results."""
        members = self.members

        def member(slices: list[Tensor], args: Any, keywords: Any) -> Any:
            return _call_with(members, slices, args, keywords)

        # As tensors, new inputs are no reason to trace again.
        args, keywords = tree_map(_as_input, (args, keywords))
        return vmap(member, (0, None, None))(_tensors(members), args, keywords)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        if not -self.size <= operator.index(index) < self.size:
            raise IndexError(f"this Ensemble has {self.size} members, so none at index {index}")
        member = independent_copy(self.members)
        for tensor in _tensors(member):
            tensor._renew(tensor.array[index].copy(), tensor.requires_grad)
        return member

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.size))

    def extra_repr(self) -> str:
        return f"{self.size} members"


def _is_module(value: Any) -> bool:
    return isinstance(value, Module)


def _as_input(value: Any) -> Any:
    return ops.convert.as_leaf(value) if isinstance(value, np.ndarray) else value


def _tensors(module: Module) -> list[Tensor]:
    return [tensor for _, tensor in module._named(Tensor)]


def _call_with(members: Module, slices: list[Tensor], args: Any, keywords: Any) -> Any:
    """Call a copy of `members` that has `slices` as its tensors."""
    with override(observers=()):
        member = independent_copy(members)
    for tensor, piece in zip(_tensors(member), slices, strict=True):
        piece.name = tensor.name
        tensor.array, tensor.node = piece.array, piece.variable()
    walk, nodes = Walk(member), [each.node for each in slices]
    result = member(*args, **keywords)
    if (change := walk.change()) or [each.node for each in _tensors(member)] != nodes:
        raise TypeError(
            f"a member of an Ensemble changed {change[0] if change else 'one of its tensors'}, "
            "which would be lost. Return that value, or carry it in the state."
        )
    return result


def _difference(first: Module, second: Module) -> str | None:
    """The path of something in which two modules differ, other than the values of their tensors."""
    ours, theirs = search([("", first)]), search([("", second)])
    stacked = set(map(id, _tensors(first)))
    twins: dict[int, Any] = {}
    pending: list[tuple[str, Any, Any]] = [("", first, second)]
    for path, a, b in pending:
        if a is b and id(a) not in stacked:
            continue
        if type(a) is not type(b) or not _is_like(a, b, id(a) in stacked, id(a) in ours):
            return path
        if id(a) not in ours or id(b) not in theirs:
            continue
        if id(a) in twins:  # what one module ties, the other must
            if twins[id(a)] is not b and isinstance(a, (Tensor, Module)):
                return path
            continue
        twins[id(a)], parts, other_parts = b, ours[id(a)].parts, theirs[id(b)].parts
        if not parts and a != b:
            return path
        for how, own in parts.items():
            other = other_parts.get(how, {})
            for name in sorted((own.keys() | other.keys()) - {"training"}, key=str):
                inner = f"{path}.{name}".lstrip(".") if how in ("attribute", "item") else path
                if name not in own or name not in other:
                    return inner
                pending.append((inner, own[name], other[name]))
    return None


def _is_like(a: Any, b: Any, is_stacked: bool, has_parts: bool) -> bool:
    """Whether two objects of one class are alike, leaving their parts aside."""
    if is_stacked:
        return (a.shape, a.dtype, a.requires_grad) == (b.shape, b.dtype, b.requires_grad)
    if isinstance(a, (Tensor, np.ndarray)):
        return np.array_equal(getattr(a, "array", a), getattr(b, "array", b))
    return a.__code__ is b.__code__ if type(a) is FunctionType else has_parts or bool(a == b)
