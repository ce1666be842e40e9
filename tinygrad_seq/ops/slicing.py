"""Cutting tensors into regular pieces, and joining pieces. Each is the other's gradient."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Never

import numpy as np

from tinygrad_seq.autograd.accumulation import BARE, SparseGradient
from tinygrad_seq.autograd.mode import thread
from tinygrad_seq.autograd.nodes import SMALL
from tinygrad_seq.autograd.operation import Operation, Shape, apply
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.guesses import refuse_keywords
from tinygrad_seq.native import memory
from tinygrad_seq.native.thresholds import DENSE_BELOW
from tinygrad_seq.ops.axes import integers, many_axes, one_axis
from tinygrad_seq.ops.convert import SINGLE, as_tensor, promote_all, unchanged
from tinygrad_seq.ops.selection import where

# For each axis, the positions taken. An integer also drops its axis.
Window = tuple[int | range, ...]
_WINDOW, _GRAD, _SHAPE = map(operator.attrgetter, ("window", "grad", "array.shape"))
REPEATING_MODES = ("edge", "reflect", "symmetric", "wrap")


@functools.lru_cache(maxsize=1024)
def as_key(window: Window) -> tuple[Any, ...]:
    """`window` as a NumPy index."""
    return tuple([part if isinstance(part, int) else _as_slice(part) for part in window])


def _as_slice(part: range) -> slice:
    return slice(part.start, None if part.stop < 0 else part.stop, part.step) if part else slice(0)


def window_along(shape: Shape, axis: int, part: int | range) -> Window:
    """The window that takes `part` along one axis, and all of the others."""
    return (*map(range, shape[:axis]), part, *map(range, shape[axis + 1 :]))


@dataclass(unsafe_hash=True, slots=True)
class Slice(Operation):
    window: Window
    key: Any = field(init=False, compare=False, repr=False)  # ranges are slow to look up
    name = "slice"

    def __post_init__(self) -> None:
        self.key = as_key(self.window)

    def forward(self, x: Any) -> Any:
        out = x[self.key]
        # The graph keeps small values for good, and a view would keep all of `x` with it.
        return out.copy() if x.nbytes >= memory.POOLED_FROM and out.size <= SMALL else out

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        if type(grad) in BARE and math.prod(x.shape) < DENSE_BELOW and not thread.mode.observers:
            dense = np.zeros(x.shape, grad.dtype)  # quicker than keeping track of the pieces
            dense[self.key] = grad
            return dense
        return SliceGradient(grad, self.window)


@dataclass(slots=True)
class SliceGradient(SparseGradient):
    grad: Any
    window: Window

    @staticmethod
    def combine(parts: Sequence[SliceGradient], shape: Shape) -> Any:
        return Assemble(shape, tuple(map(_WINDOW, parts)))(*map(_GRAD, parts))


@dataclass(unsafe_hash=True, slots=True)
class Assemble(Operation):
    """Adds each input into its window of a tensor of zeros. It concatenates, stacks and pads."""

    shape: Shape
    windows: tuple[Window, ...]
    name: str = field(default="assemble", compare=False)
    layout: Any = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        self.layout = _layout(self.shape, self.windows)

    def tiled_axis(self) -> int | None:
        """The axis along which the windows cover the result exactly once, if there is one."""
        return self.layout[1]

    def forward(self, *pieces: Any) -> Any:
        dtype = pieces[0].dtype
        keys, tiled_axis = self.layout
        if tiled_axis is not None:
            out = memory.empty(self.shape, dtype)
            for key, piece in zip(keys, pieces):
                out[key] = piece
            return out
        out = memory.zeros(self.shape, SINGLE if dtype.char == "e" else dtype)
        for key, piece in zip(keys, pieces):
            out[key] += piece
        return out.astype(dtype, copy=False)

    def backward(self, grad: Any, out: Any, *pieces: Any) -> Any:
        if type(grad) is np.ndarray:
            return tuple(map(grad.__getitem__, self.layout[0]))
        return tuple(Slice(window)(grad) for window in self.windows)


@functools.lru_cache(maxsize=128)
def _layout(shape: Shape, windows: tuple[Window, ...]) -> tuple[list[Any], int | None]:
    return list(map(as_key, windows)), _tiled_axis(shape, windows)


def _tiled_axis(shape: Shape, windows: tuple[Window, ...]) -> int | None:
    whole = tuple(map(range, shape))
    cut = {axis for window in windows for axis, part in enumerate(window) if part != whole[axis]}
    if len(cut) != 1:
        return None
    (axis,) = cut
    parts = [window[axis] for window in windows]
    ranges = [range(part, part + 1) if isinstance(part, int) else part for part in parts]
    end = 0
    for part in sorted(filter(None, ranges), key=lambda part: part.start):
        if part != range(end, end + len(part)):
            return None
        end += len(part)
    return axis if end == shape[axis] else None


def _pieces(tensors: Iterable[Any], operation: str) -> list[Tensor]:
    pieces = list(tensors)
    if not pieces:
        raise ValueError(f"{operation} expected at least one tensor, but got none")
    return promote_all(pieces)


def concatenate(tensors: Iterable[Any], axis: int | None = 0, **guesses: Never) -> Tensor:
    """Join tensors along an existing axis."""
    if guesses:
        refuse_keywords(concatenate, guesses)
    pieces = _pieces(tensors, "concatenate")
    if axis is None:
        pieces, axis = [piece.reshape(-1) for piece in pieces], 0
    return apply(_concatenation(tuple(map(_SHAPE, pieces)), axis), pieces)


@functools.lru_cache(maxsize=64)
def _concatenation(shapes: tuple[Shape, ...], axis: int) -> Assemble:
    first = shapes[0]
    axis = one_axis(axis, len(first), "concatenate")
    before, after = first[:axis], first[axis + 1 :]
    for shape in shapes:
        if len(shape) != len(first) or (shape[:axis], shape[axis + 1 :]) != (before, after):
            raise ValueError(
                f"concatenate expected shapes that differ only along axis {axis}, but got {first} "
                f"and {shape}; check the sizes, or choose another axis="
            )
    ends = list(itertools.accumulate([shape[axis] for shape in shapes], initial=0))
    windows = tuple(window_along(first, axis, range(*pair)) for pair in itertools.pairwise(ends))
    return Assemble((*before, ends[-1], *after), windows, "concatenate")


def stack(tensors: Iterable[Any], axis: int = 0, **guesses: Never) -> Tensor:
    """Join tensors of one shape along a new axis."""
    if guesses:
        refuse_keywords(stack, guesses)
    pieces = _pieces(tensors, "stack")
    first = pieces[0].array.shape
    for piece in pieces:
        if piece.array.shape != first:
            raise ValueError(
                f"stack expected tensors of one shape, but got {first} and {piece.shape}; "
                "pad them, or use concatenate"
            )
    return apply(_stacking(first, len(pieces), one_axis(axis, len(first) + 1, "stack")), pieces)


@functools.lru_cache(maxsize=64)
def _stacking(piece: Shape, count: int, axis: int) -> Assemble:
    shape = (*piece[:axis], count, *piece[axis:])
    return Assemble(shape, tuple(window_along(shape, axis, n) for n in range(count)), "stack")


def split(x: Any, indices_or_sections: Any, axis: int = 0, **guesses: Never) -> list[Tensor]:
    """Cut `x` along `axis`: into a number of equal parts, or at the given positions."""
    if guesses:
        refuse_keywords(split, guesses)
    parts = numpy_split(x, indices_or_sections, axis)
    if type(indices_or_sections) is not int and any(part.shape[axis] == 0 for part in parts[1:-1]):
        refuse_sizes(as_tensor(x), indices_or_sections, axis)
    return parts


def refuse_sizes(x: Tensor, cuts: Any, axis: int) -> None:
    """Raise if `cuts` add up to the whole axis, as the sizes that PyTorch's `split` takes do."""
    sizes = list(integers(cuts)) if np.iterable(cuts) else []
    if len(sizes) > 1 and 0 < sum(sizes) == x.shape[one_axis(axis, x.ndim, "split")]:
        raise ValueError(
            f"split expected the positions to cut at, but {sizes} look like the sizes of parts. "
            f"For those sizes, write ts.split(x, {list(itertools.accumulate(sizes[:-1]))}, "
            f"axis={axis}). To cut at {sizes}, write np.split(x, {sizes}, axis={axis})."
        )


def numpy_split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """`split`, for a caller who surely means NumPy's."""
    x = as_tensor(x)
    cuts = indices_or_sections
    if type(cuts) is not int:  # `np.iterable` is slow to say no
        cuts = integers(cuts) if np.iterable(cuts) else operator.index(cuts)
    return [apply(part, (x,)) for part in _parts(x.shape, cuts, axis)]


@functools.lru_cache(maxsize=64)
def _parts(shape: Shape, cuts: int | tuple[int, ...], axis: int) -> list[Slice]:
    axis = one_axis(axis, len(shape), "split")
    size = shape[axis]
    if isinstance(cuts, int):
        if cuts < 1 or size % cuts:
            raise ValueError(
                f"split cannot cut axis {axis} of shape {shape} into {cuts} equal parts; "
                "check the size and axis= (0 by default). For parts of that size, give the "
                f"positions: range({cuts}, {size}, {cuts})"
            )
        cuts = tuple(size // cuts * part for part in range(1, cuts))
    bounds = itertools.pairwise((0, *cuts, size))
    return [Slice(window_along(shape, axis, range(size)[start:stop])) for start, stop in bounds]


def flip(x: Any, axis: Any = None, **guesses: Never) -> Tensor:
    """`x` reversed along `axis`, by default along all."""
    if guesses:
        refuse_keywords(flip, guesses)
    x = as_tensor(x)
    axes = many_axes(axis, x.ndim, "flip")
    window = tuple(range(n)[:: -1 if each in axes else 1] for each, n in enumerate(x.shape))
    return apply(Slice(window), (x,))


def roll(x: Any, shift: Any, axis: Any = None, **guesses: Never) -> Tensor:
    """`x` shifted along `axis`. What falls off one end comes back at the other."""
    if guesses:
        refuse_keywords(roll, guesses)
    x = as_tensor(x)
    if axis is None:
        return roll(x.reshape(-1), sum(integers(shift)), 0).reshape(x.shape)
    for by, along in np.broadcast(integers(shift), integers(axis)):
        along = one_axis(along, x.ndim, "roll")
        if x.shape[along] and by % x.shape[along]:
            x = concatenate(numpy_split(x, [-by % x.shape[along]], along)[::-1], along)
    return unchanged(x)


def pad(
    x: Any, pad_width: Any, mode: Any = "constant", constant_values: Any = 0, **guesses: Never
) -> Tensor:
    """`x` with a border. `pad_width` is a `(before, after)` pair for each axis, or one number.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    if guesses:
        refuse_keywords(pad, guesses)
    x = as_tensor(x)
    if x.ndim > 1 and np.shape(pad_width) == (2,):
        pair = tuple(np.asarray(pad_width).tolist())
        raise ValueError(
            f"pad expected a pair for each axis of shape {x.shape}, but got only {pair}. For the "
            f"last axis, write {[(0, 0)] * (x.ndim - 1) + [pair]}; for every axis, [{pair}]."
        )
    return numpy_pad(x, pad_width, mode, constant_values)


def numpy_pad(x: Any, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Tensor:
    """`pad`, for a caller who surely means NumPy's, where one pair serves every axis."""
    x = as_tensor(x)
    widths = np.asarray(pad_width)
    fits = widths.shape in [(), (1,), (2,), (1, 1), (1, 2), (x.ndim, 1), (x.ndim, 2)]
    if not fits or (widths.size and (widths.dtype.kind not in "iu" or widths.min() < 0)):
        raise ValueError(
            f"pad expected a (before, after) pair of counts for each axis of shape {x.shape}, "
            f"but got {pad_width}"
        )
    pairs = np.broadcast_to(widths, (x.ndim, 2)).tolist()
    if mode in REPEATING_MODES:
        for axis, pair in enumerate(pairs):
            if any(pair):
                sources = np.pad(np.arange(x.shape[axis]), pair, mode)
                x = x[(*[slice(None)] * axis, sources)]
        return unchanged(x)
    if mode != "constant" or np.ndim(constant_values):
        raise ValueError(
            'pad expected mode "constant" with one value, "edge", "reflect", "symmetric" or '
            f'"wrap", but got {mode!r} with constant_values={constant_values!r}'
        )
    shape = tuple(before + n + after for (before, after), n in zip(pairs, x.shape))
    window = tuple(range(before, before + n) for (before, _), n in zip(pairs, x.shape))
    padded = apply(Assemble(shape, (window,), "pad"), (x,))
    if not isinstance(constant_values, Tensor) and constant_values == 0:
        return padded
    inside = np.zeros(shape, bool)
    inside[as_key(window)] = True
    return where(inside, padded, as_tensor(constant_values, x.dtype))
