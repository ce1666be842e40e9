"""The ONNX operators for each primitive.

A rule takes the draft, the node, and the names of its inputs, and returns the name of its result.
It writes sizes as the plain numbers that they were in this trace: `sizes` frees them afterwards.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import TYPE_CHECKING

import numpy as np

from tinygrad_seq.autograd.operation import Shape
from tinygrad_seq.ir.graph import Value
from tinygrad_seq.ops.arithmetic import Weigh
from tinygrad_seq.ops.normalising import SubtractPeak

if TYPE_CHECKING:
    from tinygrad_seq.interop.onnx.draft import Draft

Rule = Callable[..., str]
BEFORE_THE_START = np.iinfo(np.int64).min


def _plain(operator: str) -> Rule:
    return lambda draft, node, *inputs: draft.add(operator, *inputs)


def _same(draft: Draft, node: Value, x: str, *ignored: str) -> str:
    return x


def _bitwise(operator: str) -> Rule:
    return lambda draft, node, *inputs: draft.add(
        operator if node.dtype == bool else f"Bitwise{operator}", *inputs
    )


def _power(draft: Draft, node: Value, x: str) -> str:
    exponent = node.operation.exponent
    if exponent == 2:
        return draft.add("Mul", x, x)
    if exponent == 0.5:  # as in NumPy. Pow differs at −∞.
        return draft.add("Sqrt", x)
    if node.dtype.kind != "f":
        return _tensor_power(draft, node, x, draft.number(exponent, node))
    return draft.add("Pow", x, draft.number(exponent, node))


def _tensor_power(draft: Draft, node: Value, base: str, exponent: str) -> str:
    if node.dtype.kind == "f":
        return draft.add("Pow", base, exponent)
    # Pow passes integers through floats, so square and multiply. Only −1, 0 and 1 have a 64th power
    # that fits, and for them all the exponent's higher bits can count as one.
    zero, one, two = (draft.number(each, node) for each in range(3))
    result = one
    for bit in range(7):
        digit = draft.add("Mod", exponent, two) if bit < 6 else exponent
        factor = draft.add("Where", draft.add("Equal", digit, zero), one, base)
        result = draft.add("Mul", result, factor)
        if bit < 6:
            base, exponent = draft.add("Mul", base, base), draft.add("Div", exponent, two)
    return result


def _multiply(draft: Draft, node: Value, a: str, b: str) -> str:
    product = draft.add("Mul", a, b)
    if type(node.operation) is not Weigh:
        return product
    zero = draft.number(0, node)
    removed = draft.add("And", draft.add("Equal", b, zero), _is_infinite(draft, node, a))
    return draft.add("Where", removed, zero, product)


def _subtract(draft: Draft, node: Value, a: str, b: str) -> str:
    difference = draft.add("Sub", a, b)
    if type(node.operation) is not SubtractPeak:
        return difference
    limit = draft.add("Min", a, draft.number(0, node))
    return draft.add("Where", _is_infinite(draft, node, a), limit, difference)


def _is_infinite(draft: Draft, node: Value, x: str) -> str:
    return draft.add("Equal", draft.add("Abs", x), draft.number(np.inf, node))


def _remainder(draft: Draft, node: Value, a: str, b: str) -> str:
    if node.dtype.kind != "f":
        return draft.add("Mod", a, _nonzero(draft, node, b))
    rest, opposed = _truncated_remainder(draft, node, a, b)
    return draft.add("Where", opposed, draft.add("Add", rest, b), rest)


def _floor_divide(draft: Draft, node: Value, a: str, b: str) -> str:
    by_zero = draft.add("Equal", b, draft.number(0, node))
    if node.dtype.kind != "f":  # Div rounds toward 0, so it gets an exact multiple
        multiple = draft.add("Sub", a, _remainder(draft, node, a, b))
        return draft.add("Where", by_zero, b, draft.add("Div", multiple, _nonzero(draft, node, b)))
    rest, opposed = _truncated_remainder(draft, node, a, b)
    truncated = draft.add("Round", draft.add("Div", draft.add("Sub", a, rest), b))
    floored = draft.add("Sub", truncated, draft.cast(opposed, node.dtype))
    return draft.add("Where", by_zero, draft.add("Div", a, b), floored)


def _truncated_remainder(draft: Draft, node: Value, a: str, b: str) -> tuple[str, str]:
    """C's remainder, the only one that ONNX has for floats, and where its sign is not `b`'s."""
    rest, zero = draft.add("Mod", a, b, fmod=1), draft.number(0, node)
    return rest, draft.add("Less", draft.add("Mul", rest, draft.add("Sign", b)), zero)


def _nonzero(draft: Draft, node: Value, divisor: str) -> str:
    """1 in place of 0. NumPy divides an integer by 0 and gives 0, where runtimes raise."""
    is_zero = draft.add("Equal", divisor, draft.number(0, node))
    return draft.add("Where", is_zero, draft.number(1, node), divisor)


def _sigmoid(draft: Draft, node: Value, x: str) -> str:
    # ONNX Runtime's Sigmoid loses small results: its logarithm at −20 would be −∞.
    decay = draft.add("Exp", draft.add("Neg", x))
    return draft.add("Reciprocal", draft.add("Add", draft.number(1, node), decay))


# ONNX has neither expm1 nor log1p. Near 0, rounding u = exp(x) or u = 1 + x loses most of x. But
# (u − 1) / log(u) changes slowly there, so its value at the rounded u is still right.


def _near_zero(draft: Draft, node: Value, x: str, u: str, top: str, bottom: str) -> str:
    """`x * top / bottom` near 0, and `top` elsewhere."""
    near = draft.add("Less", draft.add("Abs", x), draft.number(0.5, node))
    result = draft.add("Where", near, draft.add("Mul", x, draft.add("Div", top, bottom)), top)
    return draft.add("Where", draft.add("Equal", u, draft.number(1, node)), x, result)


def _expm1(draft: Draft, node: Value, x: str) -> str:
    u = draft.add("Exp", x)
    less_one = draft.add("Sub", u, draft.number(1, node))
    return _near_zero(draft, node, x, u, less_one, draft.add("Log", u))


def _log1p(draft: Draft, node: Value, x: str) -> str:
    one = draft.number(1, node)
    u = draft.add("Add", x, one)
    return _near_zero(draft, node, x, u, draft.add("Log", u), draft.add("Sub", u, one))


def _logarithm(base: int, draft: Draft, node: Value, x: str) -> str:
    """The quotient of two logarithms can miss a whole result, so that is tried first."""
    near = draft.add("Div", draft.add("Log", x), draft.number(np.log(base), node))
    whole = draft.add("Round", near)
    is_exact = draft.add("Equal", draft.add("Pow", draft.number(base, node), whole), x)
    return draft.add("Where", is_exact, whole, near)


def _arctan2(draft: Draft, node: Value, y: str, x: str) -> str:
    zero, one, pi = (draft.number(each, node) for each in (0, 1, np.pi))

    def is_negative(value: str) -> str:  # −0 too
        return draft.add("Less", draft.add("Add", value, draft.add("Reciprocal", value)), zero)

    rise, run = draft.add("Abs", y), draft.add("Abs", x)
    slope = draft.add("Where", draft.add("Equal", rise, run), one, draft.add("Div", rise, run))
    slope = draft.add("Where", draft.add("Equal", draft.add("Add", rise, run), zero), zero, slope)
    angle = draft.add("Atan", slope)
    angle = draft.add("Where", is_negative(x), draft.add("Sub", pi, angle), angle)
    return draft.add("Where", is_negative(y), draft.add("Neg", angle), angle)


def _logaddexp(draft: Draft, node: Value, a: str, b: str) -> str:
    gap = draft.add("Neg", draft.add("Abs", draft.add("Sub", a, b)))
    gap = draft.add("Where", draft.add("Equal", a, b), draft.number(0, node), gap)  # ∞ − ∞
    return draft.add("Add", draft.add("Max", a, b), _log1p(draft, node, draft.add("Exp", gap)))


def _reduced(operator: str, draft: Draft, node: Value, x: str) -> str:
    axes, keepdims = node.operation.axes, node.operation.keepdims
    return draft.add(operator, x, draft.integers(axes), keepdims=int(keepdims)) if axes else x


# ONNX leaves open what ReduceMax, ReduceMin and ArgMax make of NaN, and ONNX Runtime passes over
# it. A sum of magnitudes is NaN exactly where one of them is.


def _extreme(operator: str, draft: Draft, node: Value, x: str) -> str:
    extreme = _reduced(operator, draft, node, x)
    if node.dtype.kind != "f":
        return extreme
    total = _reduced("ReduceL1", draft, node, x)
    return draft.add("Where", draft.add("IsNaN", total), total, extreme)


def _argmax(draft: Draft, node: Value, x: str) -> str:
    along = {"axis": node.operation.axes[0], "keepdims": int(node.operation.keepdims)}
    largest = draft.add("ArgMax", x, **along)
    if node.inputs[0].dtype.kind != "f":
        return largest
    has_nan = draft.add("IsNaN", _reduced("ReduceL1", draft, node, x))
    flags = draft.cast(draft.add("IsNaN", x), np.dtype(np.float32))
    return draft.add("Where", has_nan, draft.add("ArgMax", flags, **along), largest)


def _argsort(draft: Draft, node: Value, x: str) -> str:
    def first(count: int, keys: str) -> str:
        largest = int(node.operation.descending)
        draft.add("TopK", keys, draft.integers([count]), largest=largest)
        draft.nodes[-1].output.append(positions := draft.fresh())  # its second result
        return positions

    (given,) = node.inputs
    if given.dtype.kind != "f":
        return first(node.shape[-1], x)
    # NaN has no place in TopK's order. So it counts as ∞, and a second sort moves it beyond that.
    is_nan = draft.add("IsNaN", x)
    order = first(given.shape[-1], draft.add("Where", is_nan, draft.number(np.inf, given), x))
    flags = draft.add("GatherElements", draft.cast(is_nan, given.dtype), order, axis=-1)
    return draft.add("GatherElements", order, first(node.shape[-1], flags), axis=-1)


def _searchsorted(draft: Draft, node: Value, table: str, values: str) -> str:
    """ONNX has no search, so this compares each value with its whole row, and counts."""
    last, given = draft.integers([-1]), node.inputs[0]
    values = draft.add("Unsqueeze", values, last)
    if given.ndim > 1:
        table = draft.add("Unsqueeze", table, draft.integers(range(given.ndim - 1, node.ndim)))
    is_before = draft.add("LessOrEqual" if node.operation.right else "Less", table, values)
    if given.dtype.kind == "f":
        is_last = draft.add("IsNaN", values)
        if not node.operation.right:
            is_last = draft.add("And", is_last, draft.add("Not", draft.add("IsNaN", table)))
        is_before = draft.add("Or", is_before, is_last)
    return draft.add("ReduceSum", draft.cast(is_before, node.dtype), last, keepdims=0)


def _slice(draft: Draft, node: Value, x: str) -> str:
    window, cuts = node.operation.window, []
    for axis, (part, size) in enumerate(zip(window, node.inputs[0].shape)):
        part = range(part, part + 1) if isinstance(part, int) else part or range(0)
        if part != range(size):
            stop = part.stop if part.stop >= 0 else BEFORE_THE_START
            cuts.append((part.start, stop, axis, part.step))
    if cuts:
        x = draft.add("Slice", x, *map(draft.integers, zip(*cuts)))
    dropped = [axis for axis, part in enumerate(window) if isinstance(part, int)]
    return draft.add("Squeeze", x, draft.integers(dropped)) if dropped else x


def _concatenate(draft: Draft, node: Value, *pieces: str) -> str:
    return draft.add("Concat", *pieces, axis=node.operation.tiled_axis() or 0)


def _stack(draft: Draft, node: Value, *pieces: str) -> str:
    windows = node.operation.windows
    axis = [isinstance(part, int) for part in windows[0]].index(True)
    order = np.argsort([window[axis] for window in windows])
    axes = draft.integers([axis])
    return draft.add("Concat", *[draft.add("Unsqueeze", pieces[n], axes) for n in order], axis=axis)


def _assemble(draft: Draft, node: Value, *pieces: str) -> str:
    placed = [_placed(draft, node, *pair) for pair in zip(pieces, node.operation.windows)]
    return reduce(partial(draft.add, "Add"), placed)


def _placed(draft: Draft, node: Value, x: str, window: tuple[int | range, ...]) -> str:
    """Zeros of the node's shape, with `x` in a window."""
    if dropped := [axis for axis, part in enumerate(window) if isinstance(part, int)]:
        x = draft.add("Unsqueeze", x, draft.integers(dropped))
    parts = [range(n, n + 1) if isinstance(n, int) else n or range(0) for n in window]
    for axis, part in enumerate(parts):
        if part.step != 1:  # pick each position's element, or else a zero added at the end
            sources = np.full(node.shape[axis], len(part))
            sources[part] = range(len(part))
            x = draft.add("Pad", x, draft.integers([0, 1]), "", draft.integers([axis]))
            x = draft.add("Gather", x, draft.integers(sources), axis=axis)
            parts[axis] = range(node.shape[axis])
    after = [size - part.stop for part, size in zip(parts, node.shape)]
    return draft.add("Pad", x, draft.integers([part.start for part in parts] + after))


def _unfold(draft: Draft, node: Value, x: str) -> str:
    unfold = node.operation
    taps = np.arange(unfold.size) * unfold.dilation
    # After another stride, no formula in the input's sizes gives this one.
    length = draft.add("Gather", draft.add("Shape", x), draft.integers(unfold.axis))
    end = draft.add("Sub", length, draft.integers(taps[-1]))
    starts = draft.add("Range", draft.integers(0), end, draft.integers(unfold.stride))
    starts = draft.add("Unsqueeze", starts, draft.integers([1]))
    return draft.add("Gather", x, draft.add("Add", starts, draft.integers(taps)), axis=unfold.axis)


def _check_index(draft: Draft, node: Value, index: str) -> str:
    # Looking the index up among the valid ones makes the runtime raise for any other.
    zero, size, one = map(draft.integers, (0, node.operation.size, 1))
    if not node.operation.from_end:
        index = draft.add("Where", draft.add("Less", index, zero), size, index)
    return draft.add("Gather", draft.add("Range", zero, size, one), index)


def _gather(draft: Draft, node: Value, x: str, index: str) -> str:
    if node.operation.aligned == 0:
        return draft.add("Gather", x, index)
    index = draft.add("Unsqueeze", index, draft.integers([-1]))
    return draft.add("GatherND", x, index, batch_dims=node.operation.aligned)


def _places(draft: Draft, index: str, shape: Shape, aligned: int) -> str:
    """An index of `shape` as ScatterND takes it: with the positions along the aligned axes too."""
    columns = []
    for axis in range(aligned):
        positions = draft.add("Range", *map(draft.integers, (0, shape[axis], 1)))
        along = draft.integers([-1 if n == axis else 1 for n in range(len(shape))])
        positions = draft.add("Reshape", positions, along)
        columns.append(draft.add("Expand", positions, draft.add("Shape", index)))
    columns = [draft.add("Unsqueeze", each, draft.integers([-1])) for each in (*columns, index)]
    return draft.add("Concat", *columns, axis=-1)


def _scatter_add(draft: Draft, node: Value, values: str, index: str) -> str:
    zeros = draft.add("Expand", draft.number(0, node), draft.integers(node.shape))
    places = _places(draft, index, node.inputs[1].shape, node.operation.aligned)
    return draft.add("ScatterND", zeros, places, values, reduction="add")


def _scatter(draft: Draft, node: Value, index: str, x: str, values: str) -> str:
    # ONNX leaves open which of several values for one place stays. So each turn writes the last.
    shape, aligned = node.inputs[0].shape, node.operation.aligned
    places = _places(draft, index, shape, aligned)
    turns = draft.add("Range", *map(draft.integers, (0, shape[-1], 1)))
    turns = draft.add("Expand", turns, draft.add("Shape", index))
    blank = draft.add("Expand", draft.integers(0), draft.add("Shape", x, end=aligned + 1))
    latest = draft.add("ScatterND", blank, places, turns, reduction="max")
    values = _gather(draft, node, values, draft.add("GatherND", latest, places))
    return draft.add("ScatterND", x, places, values)


# These compute with numbers. Runtimes lack most of them for booleans and short integers.
ARITHMETIC: dict[str, Rule] = {
    **{name: _plain(name.title()) for name in ("add", "abs", "sign", "floor", "sqrt", "exp")},
    **{name: _plain(name.title()) for name in ("log", "sin", "cos", "tanh", "relu", "erf")},
    **{name: _plain(name.title()) for name in ("equal", "less", "greater", "where", "round")},
    "subtract": _subtract,
    "multiply": _multiply,
    "divide": _plain("Div"),
    "negative": _plain("Neg"),
    "power": _power,
    "tensor_power": _tensor_power,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "sigmoid": _sigmoid,
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": partial(_logarithm, 2),
    "log10": partial(_logarithm, 10),
    "arctan2": _arctan2,
    "erfc": lambda draft, node, x: draft.add("Sub", draft.number(1, node), draft.add("Erf", x)),
    "logaddexp": _logaddexp,
    "softplus": lambda draft, node, x: _logaddexp(draft, node, x, draft.number(0, node)),
    "maximum": _plain("Max"),
    "minimum": _plain("Min"),
    "not_equal": lambda draft, node, a, b: draft.add("Not", draft.add("Equal", a, b)),
    "less_equal": _plain("LessOrEqual"),
    "greater_equal": _plain("GreaterOrEqual"),
    "matmul": _plain("MatMul"),
    "sum": partial(_reduced, "ReduceSum"),
    "max": partial(_extreme, "ReduceMax"),
    "min": partial(_extreme, "ReduceMin"),
    "argmax": _argmax,
    "argsort": _argsort,
    "searchsorted": _searchsorted,
    "cumsum": lambda draft, node, x: draft.add("CumSum", x, draft.integers(node.operation.axis)),
    "pad": _assemble,
    "assemble": _assemble,
    "scatter_add": _scatter_add,
    "scatter": _scatter,
}
RULES: dict[str, Rule] = {
    **ARITHMETIC,
    **dict.fromkeys(("identity", "detach", "stop_gradient", "clip_gradient"), _same),
    "astype": lambda draft, node, x: draft.cast(x, node.dtype),
    "bitwise_and": _bitwise("And"),
    "bitwise_or": _bitwise("Or"),
    "bitwise_xor": _bitwise("Xor"),
    "invert": _bitwise("Not"),
    "reshape": lambda draft, node, x: draft.add(
        "Reshape", x, draft.integers(node.shape), allowzero=1
    ),
    "broadcast_to": lambda draft, node, x: draft.add("Expand", x, draft.integers(node.shape)),
    "transpose": lambda draft, node, x: draft.add("Transpose", x, perm=node.operation.axes),
    "slice": _slice,
    "concatenate": _concatenate,
    "stack": _stack,
    "unfold": _unfold,
    "check_index": _check_index,
    "gather": _gather,
}
