"""What models, optimisers and schedules share in order to be saved and loaded whole."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.tensor import Tensor


class Parameters(list[Any]):
    """A list of parameters that also knows their `paths`, by which an optimiser saves its state."""

    paths: Mapping[Any, str] = MappingProxyType({})


def require_dict(owner: str, given: Any) -> None:
    """Raise unless `given` is a dict."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{owner} expected a dict from state_dict(), but got {type(given).__name__}"
        )


def require_names(owner: str, expected: Collection[str], given: Any) -> None:
    """Raise unless `given` is a dict with exactly the `expected` keys."""
    require_dict(owner, given)
    missing = [name for name in expected if name not in given]
    unexpected = [name for name in given if name not in expected]
    problems = [
        f"{what} {', '.join(map(repr, names[:8]))}{', ...' if names[8:] else ''}"
        for what, names in (("lacks", missing), ("has unexpected", unexpected))
        if names
    ]
    if problems:
        raise ValueError(
            f"{owner} cannot load a state that {' and '.join(problems)}. Build it as it was built "
            "when the state was saved."
        )


def checked_arrays(
    owner: str, current: Mapping[str, Any], given: Mapping[str, Any], strict: bool = True
) -> dict[str, Any]:
    """Copies of the `given` arrays in the dtypes of the `current` ones, whose shapes they need."""
    if strict:
        require_names(owner, current, given)
    arrays = {}
    for name, old in current.items():
        if name not in given:
            continue
        new = given[name].numpy() if isinstance(given[name], Tensor) else np.asarray(given[name])
        if new.shape != old.shape or not np.can_cast(new.dtype, old.dtype, "same_kind"):
            raise ValueError(
                f"{owner} expected {name!r} to be {old.dtype} of shape {old.shape}, but got "
                f"{new.dtype} of shape {new.shape}. Build it with the sizes it had when the state "
                "was saved."
            )
        arrays[name] = ops.to_array(new, old.dtype)
    return arrays
