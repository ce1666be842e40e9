"""Checking the `axis` and `shape` arguments of operations."""

import operator
from typing import Any

import numpy as np


def one_axis(axis: Any, ndim: int, operation: str) -> int:
    """`axis`, counted from the front."""
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim, operation)
    return axis % ndim


def many_axes(axis: Any, ndim: int, operation: str) -> tuple[int, ...]:
    """One axis, several, or all of them for None, counted from the front."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int:
        return (one_axis(axis, ndim, operation),)
    axes = tuple([one_axis(each, ndim, operation) for each in integers(axis)])
    if len(set(axes)) != len(axes):
        raise ValueError(f"{operation} expected different axes, but got {axis}")
    return axes


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether a tensor of `shape` can be repeated to fill `target`."""
    pairs = zip(shape[::-1], target[::-1])
    return len(shape) <= len(target) and all(have in (1, want) for have, want in pairs)


def integers(values: Any) -> tuple[int, ...]:
    """One integer or several, as a tuple of Python's."""
    if type(values) is int:
        return (values,)
    if type(values) is tuple or np.iterable(values):
        return tuple(map(operator.index, values))
    return (operator.index(values),)
