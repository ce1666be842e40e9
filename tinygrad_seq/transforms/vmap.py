"""`ts.vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tinygrad_seq import ops
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.capture.guards import kinds
from tinygrad_seq.errors import warn_not_compiled
from tinygrad_seq.ops.convert import as_leaf
from tinygrad_seq.transforms.batching import batched, with_axis
from tinygrad_seq.transforms.staging import Call
from tinygrad_seq.tree import Structure, describe, flatten, leaves_like, unflatten


def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Return a function that stacks the results of `fn` on each slice of its arguments.

    It means a Python loop, in which each slice gets its own random numbers. But a pure `fn` runs
    only once, for all slices together. Any other runs in that loop, with `NotCompiledWarning`.

    Args:
        in_axes: the axis along which to slice, or None for an argument that all slices share.
            Give one for all arguments, or a tuple with one for each, nested like it if need be.
            Keyword arguments are shared.
        out_axes: where the new axis goes in the results: one for all, or nested like them.
    """

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **keywords: Any) -> Any:
        leaves, nesting = flatten(args)
        axes = _for_each_leaf(in_axes, args, "in_axes")
        shared = [each for each, axis in zip(leaves, axes) if axis is None]
        sliced = [_leading(each, axis) for each, axis in zip(leaves, axes) if axis is not None]
        if len({len(each) for each in sliced}) != 1:
            raise ValueError(
                f"vmap expected arguments with one size along in_axes={in_axes}, but got "
                f"{describe(args)}. Give None as the axis of one that all slices share."
            )

        def one(*slices: Tensor) -> Any:
            parts = iter(shared), iter(slices)
            return fn(*unflatten(nesting, [next(parts[a is not None]) for a in axes]), **keywords)

        kind_of_call = (
            "vmap",
            nesting,
            *[axis is None for axis in axes],
            *kinds(sliced, len(sliced)),
        )
        stacked, structure = _stacked(Call((fn, shared, keywords), kind_of_call), one, sliced)
        places = _for_each_leaf(out_axes, unflatten(structure, stacked), "out_axes")
        if None in places:
            raise ValueError("vmap expected integers as out_axes, but got None")
        moved = [
            ops.moveaxis(each, 0, axis) if axis else each for each, axis in zip(stacked, places)
        ]
        return unflatten(structure, moved)

    return mapped


def _stacked(call: Call, one: Any, sliced: list[Tensor]) -> tuple[list[Tensor], Structure]:
    size = len(sliced[0])

    def at(index: int) -> list[Tensor]:
        return [each[index] if size else ops.zeros(each.shape[1:], each.dtype) for each in sliced]

    if call.staged is None:
        call.run(one, first := at(0), flatten(tuple(first))[1])
    if (staged := call.staged) is not None:
        count = len(staged.traced.inputs + staged.traced.keys)

        def transform(*inputs: Tensor) -> list[Tensor]:
            flags = [n < count for n in range(len(inputs))]
            return with_axis(*batched(staged.graph, inputs, flags, size, as_loop=True), size)

        inputs = sliced + call.accept().keys(size) + call.consts
        return staged.run("vmap", transform, inputs)[: len(staged.traced.outputs)], staged.structure

    if call.bail_out:
        warn_not_compiled(
            f"this vmap runs as a slow Python loop, because the function {call.bail_out}"
        )
    rows = [call.outputs]
    for index in range(1, size):
        if (row := leaves_like(call.structure, result := one(*at(index)))) is None:
            raise ValueError(
                f"vmap expected results nested alike for every slice, but got {describe(result)} "
                f"for slice {index}, after {describe(unflatten(call.structure, call.outputs))}"
            )
        rows.append(row)
    return [ops.stack(column)[:size] for column in zip(*rows)], call.structure


def _leading(value: Any, axis: int) -> Tensor:
    tensor = as_leaf(value)
    if not -tensor.ndim <= axis < tensor.ndim:
        raise ValueError(
            f"vmap cannot slice {describe(value)} along axis {axis}. Give None as its axis; or "
            "if it is an item of a list, make one array of that with np.array or ts.stack."
        )
    return ops.moveaxis(tensor, axis, 0) if axis else tensor


def _for_each_leaf(axes: Any, tree: Any, option: str) -> list[int | None]:
    """`axes` is nested like the top of `tree`, and its integers and Nones stand for all below."""
    if axes is None or isinstance(axes, int):
        return [axes] * len(flatten(tree)[0])
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        axes, tree = [axes[key] for key in tree], list(tree.values())
    if not (isinstance(axes, (tuple, list)) and isinstance(tree, (tuple, list))) or len(
        axes
    ) != len(tree):
        raise ValueError(
            f"vmap expected {option} to be an integer, None, or nested like {describe(tree)}, but "
            f"got {axes!r}"
        )
    return [axis for pair in zip(axes, tree) for axis in _for_each_leaf(*pair, option)]
