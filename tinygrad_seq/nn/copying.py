"""Copies of modules that share no weight with the original."""

from __future__ import annotations

from types import FunctionType
from typing import Any, TypeVar

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.capture.copying import Copy, is_mutable
from tinygrad_seq.capture.parts import Found, search
from tinygrad_seq.native.lock import updating
from tinygrad_seq.nn.module import Module

M = TypeVar("M", bound=Module)
_CODE = FunctionType, type


def independent_copy(module: M) -> M:
    """A copy of `module` whose functions use the copy's own layers and weights."""
    return _copy((module,), ()).of(module)


def snapshot(module: Module, *others: Any) -> tuple[Any, list[Module]]:
    """Copies of the arguments and of all weights that they use; and the modules among those."""
    copy = _copy(roots := (module, *others), (Module, Tensor, np.ndarray))
    return copy.of(roots), [each for each in copy.twins.values() if isinstance(each, Module)]


def _copy(roots: tuple[Any, ...], anywhere: tuple[type, ...]) -> Copy:
    """Copy the data in the first root, and instances of `anywhere` even if only code has them."""

    def is_wanted(found: Found) -> bool:
        return (id(found.value) in own or isinstance(found.value, anywhere)) and is_mutable(found)

    with updating:
        own = search([("", roots[0])], enters=lambda found: not isinstance(found.value, _CODE))
        copy = Copy(reached := search([("", roots)]), is_wanted)
    for key, twin in copy.twins.items():
        if isinstance(twin, Tensor) and not reached[key].value.is_leaf:
            twin.requires_grad = False  # or it would pass for a parameter
    return copy
