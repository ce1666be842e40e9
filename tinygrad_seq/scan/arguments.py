"""Checking the arguments of `scan`, and flattening them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.mode import is_exported, is_traced, report_read, varies
from tinygrad_seq.autograd.place import Loop
from tinygrad_seq.autograd.tensor import Tensor, WeakTensor, wrap
from tinygrad_seq.ops.convert import as_leaf
from tinygrad_seq.scan.padding import with_resets
from tinygrad_seq.scan.steps import Step
from tinygrad_seq.tree import Structure, describe, flatten, leaves_like, unflatten


class FlatStep:
    """The user's step as a `Step`, with a check of what it returns.

    With `until`, it has one more output: whether each row, or all of them, now ends.
    """

    def __init__(
        self, step: Any, x_structure: Structure, state_structure: Structure, until: Any = None
    ) -> None:
        self.step, self.until = step, until
        self.x_structure = x_structure
        self.state_structure = state_structure
        self.y_structure: Structure = ...  # known after the first call

    def __call__(self, x: list[Tensor], state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        given = unflatten(self.state_structure, state)
        result = self.step(unflatten(self.x_structure, x), given)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(
                f"a step must return two values, (output, new state), but returned "
                f"{describe(result)}. If the output is the state, write `return h, h`."
            )
        new = leaves_like(self.state_structure, result[1])
        if new is not None:
            new = [as_leaf(leaf) for leaf in new]
        if new is None or any(a.array.shape != b.array.shape for a, b in zip(new, state)):
            raise ValueError(
                "a step must return a state of the structure and shape that it was given: expected "
                f"{describe(unflatten(self.state_structure, state))}, but got "
                f"{describe(result[1])}. Return (output, new state), and start from a state of "
                "the full shape (in a cell, define initial_state)."
            )
        if self.y_structure is ...:
            self.y_structure = flatten(result[0])[1]
        y = leaves_like(self.y_structure, result[0])
        if y is None:
            raise ValueError(
                f"a step must return outputs nested alike at every step, but they changed to "
                f"{describe(result[0])}; return zeros where there is nothing to report"
            )
        y = [as_leaf(leaf) for leaf in y]
        return y if self.until is None else [*y, self._ends(x, y, new)], new

    def _ends(self, x: list[Tensor], y: list[Tensor], state: list[Tensor]) -> Tensor:
        result = self.until(unflatten(self.state_structure, map(twin, state)))
        ends = as_leaf(result) if isinstance(result, (Tensor, np.ndarray, np.bool_, bool)) else None
        if ends is None or ends.dtype != bool or ends.shape[1:] != (1,) * (ends.ndim - 1):
            raise ValueError(
                "expected until= to return one boolean for each row, or a single one, but got "
                f"{describe(result)}{'' if ends is None else f' of {ends.dtype}'}. Compare, and "
                "reduce over the features, as in `(abs(h) < 1e-6).all(-1)`."
            )
        if ends.size == 1:
            return ends.reshape(()) if ends.ndim else ends
        if any(each.shape[:1] != ends.shape[:1] for each in x + y + state):
            raise ValueError(
                f"until= gave {len(ends)} booleans, so the step's input, output and state each "
                f"need that batch axis first, but are {describe(x)}, {describe(y)} and "
                f"{describe(state)}. Repeat shared values along the batch, or return one boolean."
            )
        return ends.reshape(len(ends)) if ends.ndim > 1 else ends


def twin(tensor: Tensor) -> Tensor:
    """Another handle on the same node, so that `h += x` in a step cannot update a parameter."""
    handle = wrap(tensor.array, tensor.node)
    if type(tensor) is WeakTensor:
        handle.__class__ = WeakTensor
    return handle


@dataclass(slots=True)
class Call:
    """One call of `scan`, checked."""

    flat: FlatStep
    step: Step  # `flat`, with resets
    xs: list[Tensor]
    state: list[Tensor]
    loop: Loop
    checkpoint: bool
    fresh: Sequence[Tensor] = ()  # the state that `step` resets to
    mask: Tensor | None = None  # the loop's, as a trace around this call needs it

    def read_mask(self) -> None:
        """Say that what follows depends on which steps are real."""
        if self.mask is not None:
            action = "runs a scan whose Python code depends on its lengths, which vary"
            remedy = "keep that scan's rows apart, and cut the batch to its longest sequence"
            report_read(self.mask, action, remedy)

    def results(self, ys: list[Tensor], state: list[Tensor]) -> tuple[Any, Any]:
        """Nest the outputs and the final state as the step does."""
        if WeakTensor in map(type, ys + state):
            ys, state = (
                [wrap(t.array, t.node) if type(t) is WeakTensor else t for t in ts]
                for ts in (ys, state)
            )
        return unflatten(self.flat.y_structure, ys), unflatten(self.flat.state_structure, state)


def checked(
    step: Any,
    xs: Any,
    state: Any,
    steps: int | None = None,
    lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
    reset_state: Any = None,
    reverse: bool = False,
    checkpoint: bool = False,
    until: Any = None,
) -> Call:
    """Check and flatten the arguments of `scan`."""
    if not callable(step):
        raise TypeError(f"scan expected a function step(x, state) first, but got {describe(step)}")
    if not (until is None or callable(until)):
        raise TypeError(
            f"scan expected until= to be a function of the state, but got {describe(until)}. For "
            "ends that you know beforehand, pass lengths=."
        )
    x_leaves, x_structure = flatten(xs)
    state_leaves, state_structure = flatten(state)
    x_leaves = list(map(as_leaf, x_leaves))
    state_leaves = list(map(twin, map(as_leaf, state_leaves)))
    length = _length(x_leaves, steps)
    flat = FlatStep(step, x_structure, state_structure, until)
    scan = Call(
        flat, flat, x_leaves, state_leaves, Loop(length, bool(reverse), None), bool(checkpoint)
    )

    if lengths is not None and mask is not None:
        raise ValueError("scan expected lengths or mask, but got both; pass one of them")
    if lengths is not None:
        scan.loop.mask = _mask_from_lengths(lengths, scan)
    elif mask is not None:
        scan.loop.mask = _flags("mask", mask, scan)
    if scan.loop.mask is not None:
        scan.mask = wrap(scan.loop.mask)
        if _stays_in_graph(lengths, "iu") or _stays_in_graph(mask):
            scan.mask = ops.sequence_mask(lengths, length) if mask is None else mask.astype(bool)
            if is_exported():  # there must be a step to trace, whatever the example's mask holds
                scan.loop.mask = np.ones_like(scan.loop.mask)
    if resets is not None:
        flags = wrap(_flags("resets", resets, scan))
        scan.fresh = state_leaves if reset_state is None else _reset_leaves(reset_state, scan)
        scan.xs = [*x_leaves, resets.astype(bool) if _stays_in_graph(resets) else flags]
        scan.step = with_resets(flat, list(scan.fresh))
    return scan


def _length(xs: list[Tensor], steps: int | None) -> int:
    if len(xs) == 1 and steps is None and (shape := xs[0].array.shape):  # the usual case
        return shape[0]
    sizes = {leaf.array.shape[:1] for leaf in xs}
    if steps is not None:
        if not hasattr(steps, "__index__"):
            raise TypeError(f"scan expected a whole number of steps=, but got {steps!r}")
        if operator.index(steps) < 0:
            raise ValueError(f"scan expected steps of 0 or more, but got {steps}")
        sizes.add((operator.index(steps),))
    if not sizes:
        raise ValueError("scan expected inputs xs or a number of steps=, but got neither")
    if len(sizes) > 1 or () in sizes:
        raise ValueError(
            f"scan expected every input to have time as its first axis, all of one length, but got "
            f"{describe(xs[:8])}{'' if steps is None else f' and steps={steps}'}. A list counts "
            "as several inputs: for one sequence, use ts.stack or np.array."
        )
    return sizes.pop()[0]


def _batch_size(option: str, given: int, scan: Call) -> int:
    sizes = {x.shape[1:2] for x in scan.xs} | {leaf.shape[:1] for leaf in scan.state}
    if len(sizes) > 1 or () in sizes:
        raise ValueError(
            f"{option} needs one batch axis in every input, after time, and first in every part of "
            f"the state, but got inputs {describe(scan.xs)} and state {describe(scan.state)}. "
            "Repeat shared values along the batch, or close over them."
        )
    return sizes.pop()[0] if sizes else given


def _stays_in_graph(value: Any, kinds: str = "b") -> bool:
    """Whether a trace around this call gets `value` itself, and so serves for other values too."""
    if not isinstance(value, Tensor):
        return False
    return varies(value) or (is_traced() and value.dtype.kind in kinds)


def _values(value: Any, kinds: str = "b") -> np.ndarray:
    if _stays_in_graph(value, kinds):  # only to check it: the tensor itself goes into the graph
        return value.array
    return value.numpy() if isinstance(value, Tensor) else ops.unmasked(value)


def _mask_from_lengths(lengths: Any, scan: Call) -> np.ndarray:
    lengths, length = _values(lengths, "iu"), scan.loop.length
    batch = _batch_size("lengths=", lengths.size, scan)
    if lengths.shape != (batch,) or (batch and lengths.dtype.kind not in "iu"):
        raise ValueError(
            f"expected lengths= to hold {batch} integers, one for each row of the batch, but got "
            f"{lengths.dtype} of shape {lengths.shape}. Inputs are (time, batch, ...)."
        )
    if batch and not 0 <= lengths.min() <= lengths.max() <= length:
        raise ValueError(
            f"expected lengths= from 0 to {length}, the size of the time axis, but got "
            f"{lengths.min()} to {lengths.max()}. Inputs are (time, batch, ...)."
        )
    return np.arange(length)[:, None] < lengths


def _flags(option: str, flags: Any, scan: Call) -> np.ndarray:
    flags = _values(flags)
    batch = _batch_size(f"{option}=", flags.shape[-1] if flags.ndim else 0, scan)
    shape = (scan.loop.length, batch)
    if flags.shape != shape:
        raise ValueError(
            f"expected {option}= of shape (time, batch) = {shape}, but got {flags.shape}; "
            "transpose or reshape it"
        )
    if flags.dtype != bool and not np.isin(flags, (0, 1)).all():
        raise ValueError(
            f"expected {option}= to hold booleans, or 0 and 1, but it has other values"
        )
    return np.array(flags, bool, order="C")


def _reset_leaves(reset_state: Any, scan: Call) -> list[Tensor]:
    leaves = leaves_like(scan.flat.state_structure, reset_state)
    try:
        if leaves is not None:
            return [ops.broadcast_to(as_leaf(a), b.shape) for a, b in zip(leaves, scan.state)]
    except ValueError:
        pass
    raise ValueError(
        f"expected reset_state= like the state, "
        f"{describe(unflatten(scan.flat.state_structure, scan.state))}, but got "
        f"{describe(reset_state)}"
    )
