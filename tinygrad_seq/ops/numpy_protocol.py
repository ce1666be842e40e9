"""NumPy's functions on Tensors: `np.tanh(t)` is differentiated, and none loses a gradient."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.mode import thread
from tinygrad_seq.autograd.placeholder import Placeholder
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.tree import flatten, unflatten

_SAME_NAME = """
    add subtract multiply divide floor_divide remainder power negative square abs sign floor sqrt
    exp expm1 log log1p sin cos tanh logaddexp maximum minimum matmul equal not_equal less
    less_equal greater greater_equal bitwise_and bitwise_or bitwise_xor invert where clip dot outer
    einsum sum mean var std max min any all argmax argmin cumsum reshape transpose swapaxes moveaxis
    expand_dims squeeze broadcast_to concatenate stack split flip roll pad take_along_axis astype
    zeros_like ones_like full_like
"""
# NumPy's names for parameters that ours call something else.
_RENAMED = {"a_min": "min", "a_max": "max", "newshape": "shape", "correction": "ddof"}
# These take `dtype` or `out` by position, where ours take `keepdims`.
_TWO_POSITIONAL = {
    "sum",
    "mean",
    "var",
    "std",
    "max",
    "min",
    "amax",
    "amin",
    "any",
    "all",
    "argmax",
    "argmin",
}


@functools.cache
def _spellings() -> dict[Any, Callable[..., Any]]:
    truth = ops.as_condition
    return {getattr(np, name): getattr(ops, name) for name in _SAME_NAME.split()} | {
        np.amax: ops.max,
        np.amin: ops.min,
        np.fabs: ops.abs,
        np.positive: ops.as_tensor,
        np.copy: ops.as_tensor,
        np.reciprocal: lambda x: 1 / x,
        np.ceil: lambda x: -ops.floor(-x) if x.dtype.kind == "f" else x,
        np.ravel: lambda x: ops.reshape(x, -1),
        np.matrix_transpose: lambda x: x.mT,
        np.hstack: lambda xs: ops.concatenate(xs, int(np.ndim(xs[0]) > 1)),
        np.vstack: lambda xs: ops.concatenate([x if np.ndim(x) > 1 else x[None] for x in xs]),
        np.isnan: lambda x: x != x,
        np.isinf: lambda x: abs(x) == np.inf,
        np.isfinite: lambda x: abs(x) < np.inf,
        np.logical_and: lambda a, b: truth(a) & truth(b),
        np.logical_or: lambda a, b: truth(a) | truth(b),
        np.logical_xor: lambda a, b: truth(a) ^ truth(b),
        np.logical_not: lambda x: ~truth(x),
        np.shape: lambda x: x.shape,
        np.ndim: lambda x: x.ndim,
        np.size: lambda x: x.size,
    }


@functools.cache
def _accepts(ours: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(ours).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def call_ufunc(ufunc: Any, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Answer `__array_ufunc__`."""
    ours = _spellings().get(ufunc)
    if ours is not None and method == "__call__" and not kwargs:
        return ours(*args)
    return _outside_graph(getattr(ufunc, method), ufunc.__name__, args, kwargs)


def call_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Answer `__array_function__`."""
    ours = _spellings().get(function)
    if ours is not None and not (function.__name__ in _TWO_POSITIONAL and len(args) > 2):
        named = {
            _RENAMED.get(name, name): value
            for name, value in kwargs.items()
            if name != "optimize" and not (name in ("out", "dtype") and value is None)
        }
        if _accepts(ours, len(args), tuple(named)):
            return ours(*args, **named)
    return _outside_graph(function, function.__name__, args, kwargs)


def _outside_graph(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """NumPy's own result, unless that would drop a gradient."""
    leaves, structure = flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    for tensor in tensors:
        if isinstance(tensor.array, Placeholder):
            tensor.array.refuse(
                f"calls np.{name}, which is not one of our operations",
                "write it with ts operations",
            )
    tracked = thread.mode.recording and any(tensor.requires_grad for tensor in tensors)
    writes = kwargs.get("out") is not None or name in ("copyto", "put", "place", "putmask")
    if not (tracked and (writes or function.__name__ == "at")):
        plain = [leaf.numpy() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = unflatten(structure, plain)
        result = function(*args, **kwargs)
        if not tracked or not any(map(_is_inexact, flatten(result)[0])):
            return result
    raise TypeError(
        f"np.{name}, called this way, is not one of our operations, so its gradient would be lost. "
        "Write it with ts operations or as a ts.Function, or pass t.numpy() to leave the graph."
    )


def _is_inexact(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "fc"
