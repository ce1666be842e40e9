"""What a step may use and still have its trace reused. All that is not listed here rules it out."""

from __future__ import annotations

import builtins
import collections
import functools
import math
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.scan.premises import CONSTANTS, items_of


class Inert:
    """Marks an object that no step reads, though it may hang on something that a step reaches."""

    __slots__ = ()


def _ours(*names: str) -> tuple[str, ...]:
    return tuple(f"tinygrad_seq.{name}" for name in names)


# Modules whose code depends only on its arguments, the thread's mode and the values of tensors.
ENGINE = _ours("ops.", "tree", "autograd.mode", "autograd.function", "scan.api")
# So do these, but they call the user's methods, so their code is read for names.
LAYERS = _ours("nn.", "cells.")
# People edit and patch these as they do their own cells, so all that they look up is noted.
EQUATIONS = _ours("cells.", "nn.classic", "nn.layers")

_BUILTINS = """
    abs all any bool callable dict divmod enumerate filter float int isinstance iter len list map
    max min next pow range reversed round slice sorted str sum super tuple zip NotImplemented
"""
_NUMPY = """
    arange array asarray ascontiguousarray dtype eye finfo full identity iinfo ndarray ones tri
    zeros
"""
_PURE = [
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(getattr(np, name) for name in _NUMPY.split()),
    *filter(callable, vars(math).values()),
    *(
        each
        for name, each in (vars(np) | vars(np.linalg)).items()
        if isinstance(each, (np.ufunc, type(np.concatenate)))
        or (isinstance(each, type) and issubclass(each, (np.number, np.bool_)))
        if not name.startswith(("save", "array_repr", "array_str", "array2string"))
    ),
    *(SimpleNamespace, functools.reduce, tuple.__new__, object.__hash__),
]
_PURE_IDS = set(map(id, _PURE))
_FIELDS = (MemberDescriptorType, type(vars(collections.namedtuple("Pair", "a"))["a"]))
# Python's own members of a class. From 3.14, one of them computes the annotations.
_NEVER_RUN = {"__dict__", "__weakref__", "__annotate__", "__annotate_func__"}

_PRYING = {
    # A tensor, behind its shape and dtype
    *("array", "node", "variable", "is_leaf", "grad", "_grad", "zero_grad", "retain_grad"),
    *("_renew", "load_state_dict", "stream"),
    # An array, behind its numbers, and files
    *("base", "ctypes", "flags", "strides", "dump", "tofile"),
    # The call stack, and attributes that no code names
    *("gi_frame", "mro", "format", "format_map"),
}


def is_pure(each: Any) -> bool:
    """Whether an object is a constant, or a function of its arguments alone."""
    kind = type(each)
    if kind in CONSTANTS or id(each) in _PURE_IDS or issubclass(kind, (Inert, np.dtype, *_FIELDS)):
        return True
    return issubclass(kind, np.generic) and id(kind) in _PURE_IDS


def is_special(name: str) -> bool:
    """Whether a name is of the form `__call__`."""
    return name.startswith("__") and name.endswith("__")


def is_prying(attribute: str) -> bool:
    """Whether an attribute may lead to something that is not among the premises."""
    return attribute in _PRYING or (is_special(attribute) and attribute != "__call__")


def is_implied(name: str, member: Any) -> bool:
    """Whether a member of a class may run without being named.

    The methods that `dataclass` writes do not count, since they only read the fields.
    """
    if not is_special(name) or name in _NEVER_RUN or home_of(member) == "dataclasses":
        return False
    code = getattr(getattr(member, "__wrapped__", member), "__code__", None)
    is_written = code is not None and code.co_qualname.startswith("__create_fn__")
    return not is_written and (callable(member) or hasattr(member, "__get__"))


def is_searched(value: Any) -> bool:
    """Whether a module that looks for its parameters would look at this attribute."""
    kinds = type(value).__mro__
    is_module = any(kind.__module__.startswith(LAYERS) for kind in kinds)
    return is_module or Tensor in kinds or list in kinds or dict in kinds or bool(items_of(value))


def home_of(each: Any) -> str:
    """The module that has an object's code, whatever a decorator makes it claim."""
    each = each.fget if type(each) is property else each
    if type(each) is FunctionType:
        return str(each.__globals__.get("__name__"))
    return str((each if isinstance(each, type) else type(each)).__module__)
