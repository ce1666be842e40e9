"""The random generators of NumPy and Python."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

# Those behind `random.random` and `np.random.rand`. Any code can reach them, so no copy will do.
GLOBAL_GENERATORS = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]


def is_generator(value: Any) -> bool:
    """Whether `value` is a generator whose state can be read and set."""
    numpy = np.random.Generator, np.random.RandomState, np.random.BitGenerator
    return issubclass(type(value), numpy) or type(value) is random.Random


def state_of(generator: Any) -> bytes:
    """The state, in a form that can be compared."""
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(getattr(generator, "bit_generator", generator).state)


def rewind(generator: Any, state: bytes) -> None:
    """Go back to what `state_of` returned."""
    if isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    else:
        getattr(generator, "bit_generator", generator).state = pickle.loads(state)


@contextmanager
def replaying(generator: Any, state: bytes) -> Iterator[None]:
    """Draw from `state` inside the block, and go on afterwards as if nothing had been drawn."""
    before = state_of(generator)
    try:
        rewind(generator, state)
        yield
    finally:
        rewind(generator, before)
