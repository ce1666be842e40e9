"""What a check copies: the model, its tensors and its generators, and not a list of losses."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.capture.copying import Copy, is_mutable
from tinygrad_seq.capture.generators import GLOBAL_GENERATORS, is_generator
from tinygrad_seq.capture.parts import COLLECTIONS, MAPPINGS, Found, native_base, search

# The search is for a model, so it passes by what looks like a data set.
MAX_ITEMS = 4096
MAX_DEPTH = 6


def find_model(*groups: Iterable[tuple[str, Any]]) -> dict[int, Found]:
    """Search from groups of named objects."""
    return search(*groups, enters=_is_near)


def replica(reached: dict[int, Found], shared: Collection[int] = ()) -> Copy:
    """A working copy, which a check may change as it likes."""
    return Copy(reached, _is_of_the_model, shared)


def _is_near(found: Found) -> bool:
    base = native_base(type(found.value))
    is_long = base in (*MAPPINGS, *COLLECTIONS) and base.__len__(found.value) > MAX_ITEMS
    return found.depth <= MAX_DEPTH and not is_long


def _is_of_the_model(found: Found) -> bool:
    if is_generator(value := found.value):
        return all(value is not each for each in GLOBAL_GENERATORS)
    if type(value) is np.ndarray and not value.flags.writeable:
        return False
    return issubclass(type(value), Tensor) or (found.in_layer and is_mutable(found))
