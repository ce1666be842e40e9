"""All that the compiler and the transformations know of each primitive, in one record.

Its derivative is not among that. The one rule in its class serves every mode.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.operation import Operation, Shape
from tinygrad_seq.ir import instructions as emit
from tinygrad_seq.ir.custom_gradient import CustomGradient
from tinygrad_seq.ir.graph import Constant, Graph, Literal, Result, Value
from tinygrad_seq.ir.scan import Axis, Scan, with_rows
from tinygrad_seq.native import special, vector_math
from tinygrad_seq.native.values import Register, Type
from tinygrad_seq.native.vector_math import ON_VECTORS
from tinygrad_seq.ops import activations, arithmetic, elementary, gradient_flow, matrices, selection
from tinygrad_seq.ops.convert import Cast
from tinygrad_seq.ops.gathering import CheckIndex, Gather, ScatterAdd
from tinygrad_seq.ops.losses import Surprise
from tinygrad_seq.ops.normalising import LogSumExp, Softmax, SubtractPeak
from tinygrad_seq.ops.ordering import Argsort, Searchsorted
from tinygrad_seq.ops.products import Matmul, VectorMatmul
from tinygrad_seq.ops.random import Uniform
from tinygrad_seq.ops.reductions import Argmax, Cumsum, Max, Mean, Min, Sum
from tinygrad_seq.ops.shape import BroadcastTo, Reshape, Transpose
from tinygrad_seq.ops.slicing import Assemble, Slice
from tinygrad_seq.ops.special import Erf, Erfc, Lgamma, Polygamma
from tinygrad_seq.ops.trigonometry import Arctan2
from tinygrad_seq.ops.updates import Scatter
from tinygrad_seq.ops.windows import Fold, Unfold

Link = tuple[int, int, int]  # an input's position, its axis, and the result's axis
LIBRARY_CALL = 300  # cycles, since there is one for each lane


class Primitive(NamedTuple):
    lowering: str  # the method of `compiler.loops.lowering` that turns it into kernels
    # Cycles for each vector, or a function of the operation. It guides choices, and no result.
    cost: Any
    # (operation, the inputs' shapes, the result's): the axes that it treats position by position.
    links: Callable[[Any, list[Shape], Shape], list[Link]]
    # (node, positions): whether it is linear in those of its inputs, taken together.
    is_linear: Callable[[Value, set[int]], bool]
    # (operation, size): the operation for inputs with one more axis in front, as `vmap` needs.
    batched: Callable[[Any, int], Operation]
    # (node, the result's batch axis, the first input's): the operation for a batch of one.
    for_one_row: Callable[[Value, Axis, Axis], Operation]
    # (operation, *vectors): the result, if it is elementwise.
    instruction: Callable[..., Register] | None = None


# Axis links


def aligned(position: int, shape: Shape, out: Shape) -> list[Link]:
    """The links of an input that is broadcast to `out`."""
    shift = len(out) - len(shape)
    return [(position, a, a + shift) for a, size in enumerate(shape) if size == out[a + shift]]


def _broadcast(operation: Any, shapes: list[Shape], out: Shape) -> list[Link]:
    return [link for n, shape in enumerate(shapes) for link in aligned(n, shape, out)]


def _reshaped(operation: Any, shapes: list[Shape], out: Shape) -> list[Link]:
    places = {(math.prod(out[:axis]), size): axis for axis, size in enumerate(out)}
    spans = [(math.prod(shapes[0][:axis]), size) for axis, size in enumerate(shapes[0])]
    return [(0, axis, places[span]) for axis, span in enumerate(spans) if span in places]


def _untouched(window: tuple[int | range, ...], shape: Shape) -> list[tuple[int, int]]:
    """The axes that a window takes whole: each as numbered in the tensor, and in the piece."""
    kept = [axis for axis, part in enumerate(window) if not isinstance(part, int)]
    return [(axis, n) for n, axis in enumerate(kept) if window[axis] == range(shape[axis])]


def _assembled(operation: Assemble, shapes: list[Shape], out: Shape) -> list[Link]:
    pairs = [dict(_untouched(window, out)) for window in operation.windows]
    common = set.intersection(*map(set, pairs))
    return [(n, pair[axis], axis) for n, pair in enumerate(pairs) for axis in common]


def _reduced(operation: Any, shapes: list[Shape], out: Shape) -> list[Link]:
    kept = [axis for axis in range(len(shapes[0])) if axis not in operation.axes]
    return [(0, axis, axis if operation.keepdims else n) for n, axis in enumerate(kept)]


def _multiplied(operation: Any, shapes: list[Shape], out: Shape) -> list[Link]:
    left, right = shapes[:2]
    leading = aligned(0, left[:-2], out[:-2]) + aligned(1, right[:-2], out[:-2])
    return [*leading, (0, len(left) - 2, len(out) - 2), (1, len(right) - 1, len(out) - 1)]


def _with_vector(operation: Any, shapes: list[Shape], out: Shape) -> list[Link]:
    if len(shapes[1]) == 1:
        return [(0, a, a) for a in range(len(out))]
    return [(1, a + (a == len(out) - 1), a) for a in range(len(out))]


def _gathered(operation: Gather, shapes: list[Shape], out: Shape) -> list[Link]:
    rank, count = len(shapes[1]), operation.aligned
    trailing = [(0, count + 1 + n, axis) for n, axis in enumerate(range(rank, len(out)))]
    return [(0, a, a) for a in range(count)] + trailing + [(1, a, a) for a in range(rank)]


def _scattered(operation: ScatterAdd, shapes: list[Shape], out: Shape) -> list[Link]:
    rank, count = len(shapes[1]), operation.aligned
    trailing = [(0, rank + n, axis) for n, axis in enumerate(range(count + 1, len(out)))]
    return [(n, axis, axis) for n in (0, 1) for axis in range(count)] + trailing


def _overwritten(operation: Scatter, shapes: list[Shape], out: Shape) -> list[Link]:
    others = [axis for axis in range(len(out)) if axis != operation.aligned]
    return [(n, a, a) for n, shape in enumerate(shapes) for a in others if a < len(shape)]


def _beside_axis(operation: Any, shapes: list[Shape], out: Shape) -> list[Link]:
    """Those before and after the one or two axes at `operation.axis` that it works along."""
    rank = len(shapes[0])
    after = range(1, min(rank, len(out)) - operation.axis)
    return [(0, a, a) for a in range(operation.axis)] + [(0, rank - n, len(out) - n) for n in after]


def _searched(operation: Searchsorted, shapes: list[Shape], out: Shape) -> list[Link]:
    return [(0, a, a) for a in range(len(shapes[0]) - 1)] + [(1, a, a) for a in range(len(out))]


def _scanned(operation: Scan, shapes: list[Shape], out: Shape) -> list[Link]:
    return [(n, axis, 0) for n, axis in enumerate(operation.input_axes()) if axis is not None]


# Linearity


def _never(node: Value, positions: set[int]) -> bool:
    return False


def _in_first(node: Value, positions: set[int]) -> bool:
    return positions == {0} and node.dtype.kind == "f"


def _in_second(node: Value, positions: set[int]) -> bool:
    return positions == {1}


def _in_each(node: Value, positions: set[int]) -> bool:
    return len(positions) == 1


def _in_all(node: Value, positions: set[int], first: int = 0) -> bool:
    others = [each for n, each in enumerate(node.inputs) if n not in positions and n >= first]
    is_zero = [isinstance(v.operation, Literal) and v.operation.number == 0 for v in others]
    return min(positions) >= first and all(is_zero)


_in_later = functools.partial(_in_all, first=1)  # than a condition or an index


# The operation at other sizes


def _same(operation: Any, size: int) -> Operation:
    return operation


def _unchanged(node: Value, axis: Axis, input_axis: Axis) -> Operation:
    return node.operation


def _longer_shape(operation: Any, size: int) -> Operation:
    return replace(operation, shape=(size, *operation.shape))


def _shorter_shape(node: Value, axis: Axis, input_axis: Axis) -> Operation:
    return replace(node.operation, shape=with_rows(node.shape, axis, 1))


def _one_of(window: Any, axis: Axis) -> Any:
    return window if axis is None else (*window[:axis], range(1), *window[axis + 1 :])


def _batched_assemble(operation: Assemble, size: int) -> Operation:
    windows = tuple((range(size), *window) for window in operation.windows)
    return replace(operation, shape=(size, *operation.shape), windows=windows)


def _one_row_assemble(node: Value, axis: Axis, input_axis: Axis) -> Operation:
    windows = tuple(_one_of(window, axis) for window in node.operation.windows)
    return Assemble(with_rows(node.shape, axis, 1), windows)


def _further_aligned(operation: Any, size: int) -> Operation:
    return replace(operation, aligned=operation.aligned + 1)


# The records


def elementwise(instruction: Callable[..., Register], cost: Any = 1, linear: Any = _never) -> Any:
    """The record of an operation whose instruction takes only the operands."""
    return _with_settings(lambda operation, *operands: instruction(*operands), cost, linear)


def _with_settings(
    instruction: Callable[..., Register], cost: Any = 1, linear: Any = _never
) -> Any:
    return Primitive("elementwise", cost, _broadcast, linear, _same, _unchanged, instruction)


def _intrinsic(name: str, cost: int) -> Primitive:
    return elementwise(lambda x: x.intrinsic(name), cost)


def _special(formula: Callable[..., Register], cost: int) -> Primitive:
    return elementwise(functools.partial(formula, ON_VECTORS), cost)


def _reduction(lowering: str, cost: int, linear: Any = _never) -> Primitive:
    def batched(operation: Any, size: int) -> Operation:
        return replace(operation, axes=tuple(axis + 1 for axis in operation.axes))

    return Primitive(lowering, cost, _reduced, linear, batched, _unchanged)


def _along_axis(lowering: str, cost: int) -> Primitive:
    def batched(operation: Any, size: int) -> Operation:
        return replace(operation, axis=operation.axis + 1)

    return Primitive(lowering, cost, _beside_axis, _in_first, batched, _unchanged)


def whole_rows(axes: int, cost: Any = math.inf, linear: Any = _never) -> Primitive:
    """The record of an algorithm on the last `axes` of its inputs. By default none is repeated."""

    def links(operation: Any, shapes: list[Shape], out: Shape) -> list[Link]:
        return [(n, a, a) for n, shape in enumerate(shapes) for a in range(len(shape) - axes)]

    return Primitive("routine", cost, links, linear, _same, _unchanged)


def _shorthand(links: Any) -> Primitive:
    """No graph holds one, but the plain loop follows its padding through it."""
    return Primitive("", math.inf, links, _never, _same, _unchanged)


_PASSING = Primitive("same", 0, _broadcast, _in_first, _same, _unchanged)
_COMPARING = "equal not_equal less less_equal greater greater_equal"
_LOGICAL: dict[str, Any] = {
    **dict(zip(_COMPARING.split(), map(vars(operator).get, ("eq", "ne", "lt", "le", "gt", "ge")))),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}

PRIMITIVES: dict[type, Primitive] = {
    arithmetic.Add: elementwise(emit.add, 1, _in_all),
    arithmetic.Subtract: elementwise(operator.sub, 1, _in_all),
    arithmetic.Multiply: elementwise(operator.mul, 1, _in_each),
    arithmetic.Weigh: elementwise(emit.weigh, 1, _in_each),
    arithmetic.Divide: elementwise(operator.truediv, 4, _in_first),
    arithmetic.Negative: elementwise(operator.neg, 1, _in_first),
    arithmetic.Power: _with_settings(
        emit.power, lambda power: LIBRARY_CALL if emit.calls_pow(power.exponent) else 1
    ),
    arithmetic.TensorPower: elementwise(emit.tensor_power, LIBRARY_CALL),
    arithmetic.FloorDivide: elementwise(lambda a, b: emit.floor_divmod(a, b)[0], LIBRARY_CALL),
    arithmetic.Remainder: elementwise(lambda a, b: emit.floor_divmod(a, b)[1], LIBRARY_CALL),
    arithmetic.Abs: elementwise(emit.absolute),
    arithmetic.Sign: elementwise(emit.sign),
    arithmetic.Floor: _intrinsic("floor", 1),
    arithmetic.Round: _intrinsic("rint", 1),
    elementary.Sqrt: _intrinsic("sqrt", 4),
    elementary.Exp: elementwise(vector_math.exp, 10),
    elementary.Expm1: elementwise(vector_math.expm1, 10),
    elementary.Log: elementwise(vector_math.log, 16),
    elementary.Log2: elementwise(vector_math.log2, 16),
    elementary.Log10: _intrinsic("log10", LIBRARY_CALL),
    elementary.Log1p: elementwise(vector_math.log1p, 16),
    elementary.Sin: elementwise(vector_math.sin, 16),
    elementary.Cos: elementwise(vector_math.cos, 16),
    Arctan2: elementwise(functools.partial(vector_math.per_lane, "atan2"), LIBRARY_CALL),
    Erf: _special(special.erf, 50),
    Erfc: _special(special.erfc, 50),
    Lgamma: _special(special.lgamma, 50),
    Polygamma: _with_settings(lambda of, x: special.polygamma(ON_VECTORS, x, of.order), 60),
    activations.Tanh: elementwise(vector_math.tanh, 10),
    activations.Sigmoid: elementwise(vector_math.sigmoid, 10),
    activations.Relu: elementwise(lambda x: x.at_least(0)),
    activations.Softplus: elementwise(emit.softplus, 20),
    activations.LogAddExp: elementwise(emit.logaddexp, 20),
    selection.Maximum: elementwise(emit.maximum),
    selection.Minimum: elementwise(emit.minimum),
    selection.Where: elementwise(Register.select, 1, _in_later),
    selection.Logical: _with_settings(
        lambda operation, *vectors: _LOGICAL[operation.name](*vectors)
    ),
    SubtractPeak: elementwise(emit.subtract_peak),
    Cast: _with_settings(lambda cast, x: x.to(Type.of(cast.dtype)), 1, _in_first),
    Uniform: _with_settings(emit.uniform, 16),
    CheckIndex: _with_settings(emit.check_index),
    gradient_flow.Identity: _PASSING,
    gradient_flow.Detach: _PASSING._replace(is_linear=_never),
    gradient_flow.ClipGradient: _PASSING._replace(is_linear=_never),
    UserOperation: Primitive("", math.inf, lambda *_: [], _never, _same, _unchanged),  # untraceable
    # Batch-axis inference and `vmap` look inside its rule.
    CustomGradient: _PASSING._replace(links=lambda *_: [], is_linear=_never),
    Literal: Primitive("literal", 0, lambda *_: [], _never, _longer_shape, _shorter_shape),
    Constant: Primitive("constant", 0, lambda *_: [], _never, _same, _unchanged),
    Reshape: Primitive("reshape", 0, _reshaped, _in_first, _longer_shape, _shorter_shape),
    BroadcastTo: Primitive("broadcast", 0, _broadcast, _in_first, _longer_shape, _shorter_shape),
    Transpose: Primitive(
        "transpose",
        0,
        lambda transpose, *_: [(0, source, axis) for axis, source in enumerate(transpose.axes)],
        _in_first,
        lambda transpose, size: Transpose((0, *[axis + 1 for axis in transpose.axes])),
        _unchanged,
    ),
    Slice: Primitive(
        "slice",
        0,
        lambda part, shapes, out: [(0, *pair) for pair in _untouched(part.window, shapes[0])],
        _in_first,
        lambda part, size: Slice((range(size), *part.window)),
        lambda node, axis, input_axis: Slice(_one_of(node.operation.window, input_axis)),
    ),
    Assemble: Primitive("assemble", 1, _assembled, _in_all, _batched_assemble, _one_row_assemble),
    Sum: _reduction("sum", 4, _in_first),
    Max: _reduction("extreme", 4),
    Min: _reduction("extreme", 4),
    Argmax: _reduction("argmax", 10),
    Cumsum: _along_axis("cumsum", 10),
    Unfold: _along_axis("unfold", 0),
    Fold: _along_axis("fold", 2),
    Gather: Primitive("gather", 4, _gathered, _in_first, _further_aligned, _unchanged),
    ScatterAdd: Primitive("from_zero", 4, _scattered, _in_first, _further_aligned, _unchanged),
    Scatter: Primitive("scatter", 4, _overwritten, _in_later, _further_aligned, _unchanged),
    Matmul: Primitive("matmul", math.inf, _multiplied, _in_each, _same, _unchanged),
    matrices.Solve: whole_rows(2, linear=_in_second),
    matrices.SolveTriangular: whole_rows(2, linear=_in_second),
    matrices.Cholesky: whole_rows(2),
    matrices.Slogdet: whole_rows(2),
    matrices.QR: whole_rows(2),
    matrices.Band: whole_rows(2, 2, _in_first),
    Argsort: whole_rows(1),
    Searchsorted: whole_rows(1)._replace(links=_searched),
    selection.Clip: _shorthand(_broadcast),
    activations.LeakyRelu: _shorthand(_broadcast),
    activations.Elu: _shorthand(_broadcast),
    Mean: _shorthand(_reduced),
    Softmax: _shorthand(_reduced),
    LogSumExp: _shorthand(_reduced),
    activations.Standardise: _shorthand(whole_rows(1).links),
    Surprise: _shorthand(lambda _, shapes, out: [(0, a, a) for a in range(len(out))]),
    VectorMatmul: _shorthand(_with_vector),
    # The transformations have a rule of their own for a scan, which recurses into its body.
    Scan: Primitive(
        "scan",
        math.inf,
        _scanned,
        _never,
        _same,
        lambda node, axis, _: node.operation if axis is None else replace(node.operation, rows=1),
    ),
    Result: Primitive(
        "result",
        0,
        lambda result, *_: [] if result.axis is None else [(0, 0, result.axis)],
        _never,
        _same,
        _shorter_shape,
    ),
}


def primitive(operation: Any) -> Primitive:
    """An operation's record. A subclass shares its base's, and there is no other default."""
    for kind in type(operation).__mro__:
        if kind in PRIMITIVES:
            return PRIMITIVES[kind]
    raise KeyError(f"{type(operation).__name__} has no record in PRIMITIVES")


def element_cost(operation: Operation | None) -> float:
    """Cycles for each vector. No operation stands for a copy."""
    cost = 1 if operation is None else primitive(operation).cost
    return cost(operation) if callable(cost) else cost


def compute(operation: Any, *operands: Register) -> Register:
    """Emit an elementwise operation on vectors."""
    instruction = primitive(operation).instruction
    assert instruction is not None
    return instruction(operation, *operands)


def has_linear_rule(operation: Operation) -> bool:
    """Whether the rule is linear in the gradient, as any true derivative is."""
    if isinstance(operation, Scan):
        return all(has_linear_rule(node.operation) for node in operation.body.step.graph().nodes)
    if isinstance(operation, CustomGradient):
        return is_linear(operation.rule, operation.rule.inputs[0])
    return not isinstance(operation, gradient_flow.ClipGradient)


def is_linear(graph: Graph, source: Value) -> bool:
    """Whether a graph's outputs are sure to be linear in one input: f(a + b) = f(a) + f(b)."""
    scaled = {source}
    for node in graph.nodes:
        if positions := {n for n, each in enumerate(node.inputs) if each in scaled}:
            if not primitive(node.operation).is_linear(node, positions):
                return False
            scaled.add(node)
    return scaled.issuperset(graph.outputs)
