"""The names that values have in the user's Python code."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Mapping
from types import CodeType
from typing import Any

import numpy as np

from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.autograd.place import Source
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.nn import Module

_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")


class Namespace:
    """The variables of the code that asked for a picture."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        # Notebooks keep old results under names such as `_` and `_3`.
        public = [(name, v) for name, v in variables.items() if not name.startswith("_")]
        self._tensors = {v.node: name for name, v in public if isinstance(v, Tensor) and v.node}
        self._arrays = {name: v for name, v in public if type(v) is np.ndarray}
        self._modules = {name: v for name, v in public if isinstance(v, Module)}
        self._members: dict[int, dict[int, str]] = {}

    def names(self) -> set[str]:
        """Every name that holds a tensor or an array."""
        return {*self._tensors.values(), *self._arrays}

    def tensor(self, variable: Variable | None) -> str | None:
        """The name that holds the tensor of `variable`."""
        return None if variable is None else self._tensors.get(variable)

    def array(self, value: Any, step: int | None) -> str | None:
        """The NumPy array, or its row for this step, that `value` is a copy of."""
        if value.size == 0 or (value == value.flat[0]).all():
            return None  # equal zeros or ones would prove nothing
        for name, array in self._arrays.items():
            if step is not None and array.shape[1:] == value.shape and step < len(array):
                name, array = f"{name}[{step}]", array[step]
            comparable = array.shape == value.shape and array.dtype.kind in "biuf"
            if comparable and np.array_equal(array.astype(value.dtype), value, equal_nan=True):
                return name
        return None

    def path_in(self, module: Module, member: Any) -> str | None:
        """Where `module` keeps a parameter or a module; "" for itself."""
        if id(module) not in self._members:
            members: list[Any] = [*module.named_parameters(), *module.named_modules()]
            self._members[id(module)] = {id(each): path for path, each in members}
        return self._members[id(module)].get(id(member))

    def path(self, member: Any) -> str | None:
        """The shortest way to write a parameter or a module, starting from a variable."""
        paths = ((name, self.path_in(module, member)) for name, module in self._modules.items())
        written = [f"{name}.{path}".rstrip(".") for name, path in paths if path is not None]
        return min(written, key=len, default=None)


@functools.lru_cache(maxsize=1024)
def settled(source: Source) -> Source:
    """One spot for each call in the code. The offset that Python gives moves as a loop warms up."""
    code, offset = source
    for current, following in itertools.pairwise(dis.get_instructions(code)):
        # Python 3.11 makes some calls from the instruction before CALL.
        if following.offset > offset and current.opname != "PRECALL":
            return code, current.offset
    return source


def assigned_to(node: FunctionNode) -> str | None:
    """The variable that the call which recorded `node` stores its result in, if it does."""
    return _stored_after(*settled(node.source))


@functools.lru_cache(maxsize=1024)
def _stored_after(code: CodeType, offset: int) -> str | None:
    later = (each for each in dis.get_instructions(code) if each.offset > offset)
    following = next((each for each in later if each.opname != "EXTENDED_ARG"), None)
    if following is None or not following.opname.startswith(_STORES):
        return None
    name = following.argval
    name = name[0] if isinstance(name, tuple) else name
    return None if name.startswith("_") else name
