"""The operation table: a row for every primitive, and for every function composed of them.

    @pytest.mark.parametrize("row", TABLE, ids=str)
    @given(data=st.data())
    def test_something(row, data):
        case = data.draw(row.cases)
        ours = row.function(*map(ts.tensor, case.operands()), **case.options)
        expected = row.reference(*case.operands(), **case.options)

The references of random rows are the first draws after `ts.seed(0)`.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tinygrad_seq as ts
from tests.ops import algorithms, cases, references
from tests.ops.cases import (
    REDUCTION,
    axes,
    axis,
    axis_or_none,
    boolean,
    broadcasting,
    case,
    flag,
    integer,
    nonzero,
    positive,
    probability,
    real,
    shaped,
    shapes,
    whole,
)
from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.ops import (
    activations,
    arithmetic,
    convert,
    elementary,
    gathering,
    gradient_flow,
    losses,
    matrices,
    normalising,
    ordering,
    products,
    random,
    reductions,
    selection,
    shape,
    slicing,
    special,
    trigonometry,
    updates,
    windows,
)


@dataclass(frozen=True)
class Row:
    """One operation.

    Attributes:
        function: ours. It takes a case's operands as Tensors, and its options, and returns one.
        reference: the same in NumPy.
        cases: a strategy for `Case`s on which the function is smooth.
        primitive: the Operation class that this row is for, or its instance where a class has
            several. None for a composite.
        differentiable: whether a gradient reaches the floating operands.
    """

    name: str
    function: Callable
    reference: Callable
    cases: st.SearchStrategy
    primitive: Any = None
    differentiable: bool = True

    def __str__(self):
        return self.name


def like_numpy(name, strategy, primitive=None, differentiable=True):
    """A row for a function that NumPy has under the same name."""
    return Row(name, getattr(ts, name), getattr(np, name), strategy, primitive, differentiable)


def spelled(name, function, strategy, primitive=None, differentiable=True):
    """A row for an expression that arrays and Tensors both understand."""
    return Row(name, function, function, strategy, primitive, differentiable)


def logical(primitive, function, *domains):
    return spelled(primitive.name, function, broadcasting(*domains), primitive, False)


def joining(name, strategy, primitive=None):
    def call(join):
        return lambda *pieces, axis: join(pieces, axis)

    return Row(name, call(getattr(ts, name)), call(getattr(np, name)), strategy, primitive)


def loss(name, reference, targets=None, primitive=None):
    function = getattr(ts, name)
    return [
        Row(name, function, reference, cases.losses(targets), primitive),
        Row(f"masked_{name}", function, reference, cases.losses(targets, masked=True)),
    ]


def counting(name):
    """A row for a reduction with `where=`. The first element along the axis always counts."""

    def call(reduce):
        def function(x, mask, axis):
            is_first = np.indices(x.shape, sparse=True)[axis] == 0
            return reduce(x, axis=axis, where=mask | is_first)

        return function

    ours, theirs = call(getattr(ts, name)), call(getattr(np, name))
    return Row(f"{name}_where", ours, theirs, cases.masked_rows())


def updating(name, how, strategy, primitive=None):
    """A row for `x.at[key]`, where `key` has a place "i" for the index array."""

    def ours(x, values, index, key):
        return getattr(x.at[tuple(index if each == "i" else each for each in key)], how)(values)

    def theirs(x, values, index, key):
        x = x.copy()
        change = np.add.at if how == "add" else operator.setitem
        change(x, tuple(index if each == "i" else each for each in key), values)
        return x

    return Row(name, ours, theirs, strategy, primitive)


def shuffled_parts(module):
    """Split, then join the parts in reverse, so that there is one result."""
    return lambda x, **how: module.concatenate(module.split(x, **how)[::-1], how["axis"])


class ScaledSine(ts.Function):
    def forward(self, a, b):
        return a * np.sin(b)

    def backward(self, grad, out, a, b):
        return grad * np.sin(b), grad * a * np.cos(b)


def same(x):
    return x


ONE, TWO, POSITIVE = broadcasting(real), broadcasting(real, real), broadcasting(positive)
QUOTIENT = broadcasting(real, nonzero)
OFF_POLES = broadcasting(
    lambda rng, shape: rng.uniform(0.3, 0.7, shape) + rng.integers(-2, 11, shape)
)
WITH_GAPS = broadcasting(lambda rng, shape: rng.choice([0, 1, np.inf, -np.inf, np.nan], shape))
IDS = broadcasting(integer(0, 5))
INVERTIBLE = algorithms.matrices(algorithms.pivoted)
SORTABLE = shaped(axis=axis_or_none, descending=flag)

ARITHMETIC = [
    spelled("add", operator.add, TWO, arithmetic.Add),
    spelled("subtract", operator.sub, TWO, arithmetic.Subtract),
    spelled("multiply", operator.mul, TWO, arithmetic.Multiply),
    spelled("divide", operator.truediv, QUOTIENT, arithmetic.Divide),
    spelled("remainder", operator.mod, QUOTIENT, arithmetic.Remainder),
    spelled("floor_divide", operator.floordiv, QUOTIENT, arithmetic.FloorDivide),
    spelled("negative", operator.neg, ONE, arithmetic.Negative),
    spelled(
        "power",
        lambda x, by: x**by,
        broadcasting(nonzero, by=st.sampled_from([3, 2, 1, 0, -1, -2]))
        | broadcasting(positive, by=st.sampled_from([0.5, -0.5, 1.7])),
        arithmetic.Power,
    ),
    spelled("tensor_power", operator.pow, broadcasting(positive, real), arithmetic.TensorPower),
    spelled(
        "integer_power",
        operator.pow,
        broadcasting(integer(-9, 9), integer(0, 19)),
        arithmetic.CheckExponent,
        False,
    ),
    Row("weigh", arithmetic.weigh, operator.mul, TWO, arithmetic.Weigh),
    Row("subtract_peak", normalising.SUBTRACT_PEAK, operator.sub, TWO, normalising.SubtractPeak),
    spelled("matmul", operator.matmul, cases.products(), products.Matmul),
    spelled("vector_matmul", operator.matmul, cases.products(), products.VectorMatmul),
    spelled(
        "astype",
        lambda x, n: x * n.astype(x.dtype),
        broadcasting(real, integer(-3, 4)),
        convert.Cast,
    ),
    like_numpy("abs", broadcasting(nonzero), arithmetic.Abs),
    like_numpy("sign", broadcasting(nonzero), arithmetic.Sign),
    like_numpy("floor", ONE, arithmetic.Floor),
    like_numpy("sqrt", POSITIVE, elementary.Sqrt),
    like_numpy("exp", ONE, elementary.Exp),
    like_numpy("expm1", ONE, elementary.Expm1),
    like_numpy("log", POSITIVE, elementary.Log),
    like_numpy("log1p", POSITIVE, elementary.Log1p),
    like_numpy("sin", ONE, elementary.Sin),
    like_numpy("cos", ONE, elementary.Cos),
    like_numpy("ceil", ONE),
    like_numpy("round", broadcasting(real, decimals=st.integers(-1, 1)), arithmetic.Round),
    Row("rsqrt", ts.rsqrt, lambda x: x**-0.5, POSITIVE),
    like_numpy("log2", POSITIVE, elementary.Log2),
    like_numpy("log10", POSITIVE, elementary.Log10),
    like_numpy("tan", broadcasting(probability)),
    like_numpy("arctan", ONE),
    like_numpy("arctan2", broadcasting(nonzero, real), trigonometry.Arctan2),
    like_numpy("sinh", ONE),
    like_numpy("cosh", ONE),
    like_numpy("arctanh", broadcasting(lambda *how: real(*how) / 2.5)),
    Row("erf", ts.erf, np.vectorize(math.erf), ONE, special.Erf),
    Row("erfc", ts.erfc, np.vectorize(math.erfc), ONE, special.Erfc),
    Row("lgamma", ts.lgamma, np.vectorize(math.lgamma), OFF_POLES, special.Lgamma),
    Row("digamma", ts.digamma, references.digamma, OFF_POLES, special.Polygamma),
    like_numpy("logaddexp", TWO, activations.LogAddExp),
    like_numpy("maximum", TWO, selection.Maximum),
    like_numpy("minimum", TWO, selection.Minimum),
    like_numpy("where", broadcasting(boolean, real, real), selection.Where),
    like_numpy("clip", broadcasting(real, real, real)),
    spelled("clip_to_numbers", lambda x: np.clip(x, -0.7003, 0.9003), ONE, selection.Clip),
    like_numpy("square", ONE),
    like_numpy("dot", cases.products()),
    like_numpy("outer", TWO),
    Row(
        "einsum",
        lambda *xs, subscripts: ts.einsum(subscripts, *xs),
        lambda *xs, subscripts: np.einsum(subscripts, *xs),
        cases.einsums(),
    ),
]

LOGIC = [
    logical(selection.EQUAL, operator.eq, whole, whole),
    logical(selection.NOT_EQUAL, operator.ne, whole, whole),
    logical(selection.LESS, operator.lt, whole, whole),
    logical(selection.LESS_EQUAL, operator.le, whole, whole),
    logical(selection.GREATER, operator.gt, whole, whole),
    logical(selection.GREATER_EQUAL, operator.ge, whole, whole),
    logical(selection.BITWISE_AND, operator.and_, boolean, boolean),
    logical(selection.BITWISE_OR, operator.or_, boolean, boolean),
    logical(selection.BITWISE_XOR, operator.xor, integer(-9, 9), integer(-9, 9)),
    logical(selection.INVERT, operator.invert, boolean),
    like_numpy("isnan", WITH_GAPS, None, False),
    like_numpy("isfinite", WITH_GAPS, None, False),
]

ACTIVATIONS = [
    like_numpy("tanh", ONE, activations.Tanh),
    Row("sigmoid", ts.sigmoid, references.sigmoid, ONE, activations.Sigmoid),
    Row("relu", ts.relu, lambda x: x * (x > 0), broadcasting(nonzero), activations.Relu),
    Row("softplus", ts.softplus, lambda x: np.log(1 + np.exp(x)), ONE, activations.Softplus),
    Row(
        "leaky_relu",
        ts.leaky_relu,
        lambda x: np.maximum(x, x / 100),
        broadcasting(nonzero),
        activations.LeakyRelu,
    ),
    Row(
        "elu",
        ts.elu,
        lambda x: np.where(x > 0, x, np.exp(x) - 1),
        broadcasting(nonzero),
        activations.Elu,
    ),
    Row("logsigmoid", ts.logsigmoid, lambda x: np.log(references.sigmoid(x)), ONE),
    Row("silu", ts.silu, lambda x: x * references.sigmoid(x), ONE),
    Row("gelu", ts.gelu, references.gelu, ONE),
    Row("gelu_tanh", lambda x: ts.gelu(x, "tanh"), references.gelu_tanh, ONE),
    Row("softmax", ts.softmax, references.softmax, shaped(axis=axis), normalising.Softmax),
    Row(
        "masked_softmax",
        lambda x, mask, axis: ts.softmax(x, axis, mask),
        references.softmax,
        cases.masked_rows(),
    ),
    Row(
        "log_softmax",
        ts.log_softmax,
        lambda x, axis: np.log(references.softmax(x, axis=axis)),
        shaped(axis=axis),
        normalising.LogSoftmax,
    ),
    Row(
        "masked_log_softmax",
        lambda x, mask, axis: ts.where(mask, ts.log_softmax(x, axis, mask), 0),
        references.masked_log_softmax,
        cases.masked_rows(),
    ),
    Row(
        "layer_norm",
        ts.layer_norm,
        references.layer_norm,
        shapes(0, 2).flatmap(lambda leading: case((real, (*leading, 5)))),
        activations.Standardise,
    ),
]

REDUCTIONS = [
    like_numpy("sum", REDUCTION, reductions.Sum),
    like_numpy("max", REDUCTION, reductions.Max),
    like_numpy("min", REDUCTION, reductions.Min),
    like_numpy("argmax", shaped(axis=axis_or_none, keepdims=flag), reductions.Argmax, False),
    like_numpy("argmin", shaped(axis=axis_or_none, keepdims=flag), None, False),
    like_numpy("cumsum", shaped(axis=axis_or_none), reductions.Cumsum),
    like_numpy("mean", REDUCTION, reductions.Mean),
    like_numpy("var", REDUCTION),
    like_numpy("std", REDUCTION),
    *[counting(name) for name in ("sum", "mean", "var", "std")],
    like_numpy("prod", shaped(domain=cases.factors, axis=axes, keepdims=flag)),
    like_numpy("cumprod", shaped(domain=cases.factors, axis=axis)),
    like_numpy("diff", cases.differences()),
    spelled("any", lambda x, **how: (x > 1).any(**how), REDUCTION, None, False),
    spelled("all", lambda x, **how: (x < 1).all(**how), REDUCTION, None, False),
    Row(
        "logsumexp",
        ts.logsumexp,
        lambda x, **how: np.log(np.exp(x).sum(**how)),
        REDUCTION,
        normalising.LogSumExp,
    ),
]

SHAPES = [
    spelled(
        "reshape",
        lambda x, to: x.reshape(to),
        shaped(to=lambda old: st.sampled_from([(1, -1), (old[0], -1), (*old[::-1], 1), -1])),
        shape.Reshape,
    ),
    like_numpy(
        "transpose", shaped(2, axes=lambda s: st.none() | cases.permutation(s)), shape.Transpose
    ),
    like_numpy(
        "broadcast_to",
        shapes(1).flatmap(
            lambda to: cases.broadcastable(to).flatmap(
                lambda old: case((real, old), shape=st.sampled_from([(2, *to), to]))
            )
        ),
        shape.BroadcastTo,
    ),
    like_numpy("swapaxes", shaped(axis1=axis, axis2=axis)),
    like_numpy("moveaxis", shaped(source=axis, destination=axis)),
    like_numpy("expand_dims", shaped(0, axis=cases.new_axis)),
    like_numpy("squeeze", shaped()),
    spelled(
        "slice",
        lambda x, key: x[key],
        shaped(key=lambda old: basic_indices(old, allow_newaxis=True)),
        slicing.Slice,
    ),
    joining("concatenate", cases.concatenations(), slicing.Assemble),
    joining(
        "stack", shapes().flatmap(lambda s: case((real, s), (real, s), axis=cases.new_axis(s)))
    ),
    Row("split", shuffled_parts(ts), shuffled_parts(np), cases.splits()),
    like_numpy("tile", shaped(0, reps=lambda _: st.lists(st.integers(1, 2), max_size=3))),
    like_numpy("repeat", cases.repetitions()),
    like_numpy("diag", shapes(1, 2).flatmap(lambda s: case((real, s), k=cases.offset(s)))),
    like_numpy("diagonal", cases.diagonals()),
    like_numpy("trace", cases.diagonals()),
    like_numpy("tril", shaped(k=cases.offset)),
    like_numpy("triu", shaped(k=cases.offset)),
    like_numpy("linspace", broadcasting(real, real, num=cases.SIZE, endpoint=st.booleans())),
    like_numpy("flip", shaped(axis=axes)),
    like_numpy("roll", shaped(shift=lambda _: st.integers(-5, 5), axis=axis_or_none)),
    like_numpy(
        "pad",
        shaped(
            pad_width=lambda s: st.tuples(
                *[st.tuples(st.integers(0, 2), st.integers(0, 2))] * len(s)
            ),
            mode=lambda _: st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"]),
        ),
    ),
]

PICKING = [
    spelled("gather", operator.getitem, cases.lookups(negative=True), gathering.Gather),
    Row(
        "scatter_add",
        lambda values, index, size, aligned: gathering.ScatterAdd(aligned, size)(values, index),
        references.scatter_add,
        cases.scatters(),
        gathering.ScatterAdd,
    ),
    Row(
        "check_index",
        lambda ids: gathering.checked_index(ids, 5, True, "index"),
        lambda ids: np.arange(5)[ids],
        broadcasting(integer(-5, 5)),
        gathering.CheckIndex,
        False,
    ),
    updating("scatter", "set", cases.updates(by_array=True), updates.Scatter),
    updating("at_add", "add", cases.updates(by_array=True)),
    updating("at_set_slice", "set", cases.updates(by_array=False)),
    updating("at_add_slice", "add", cases.updates(by_array=False)),
    Row("embedding", ts.embedding, operator.getitem, cases.lookups(negative=False)),
    like_numpy("take_along_axis", cases.picks_along_axis()),
    Row("one_hot", lambda ids: ts.one_hot(ids, 5), lambda ids: np.eye(5)[ids], IDS, None, False),
    Row(
        "sequence_mask",
        lambda lengths: ts.sequence_mask(lengths, 4),
        lambda lengths: np.array([time < lengths for time in range(4)]),
        IDS,
        differentiable=False,
    ),
]

CONVOLUTIONS = [
    Row(
        "unfold",
        lambda x, **how: windows.Unfold(**how)(x),
        references.unfold,
        cases.sliding(folds=False),
        windows.Unfold,
    ),
    Row(
        "fold",
        lambda x, **how: windows.Fold(**how)(x),
        references.fold,
        cases.sliding(folds=True),
        windows.Fold,
    ),
    Row("conv1d", ts.conv1d, references.conv1d, cases.convolutions(1)),
    Row("conv2d", ts.conv2d, references.convolution, cases.convolutions(2)),
]

LINEAR_ALGEBRA = [
    Row(
        "solve",
        ts.linalg.solve,
        np.linalg.solve,
        algorithms.systems(algorithms.pivoted),
        matrices.Solve,
    ),
    Row(
        "solve_triangular",
        ts.linalg.solve_triangular,
        algorithms.solve_triangular,
        algorithms.systems(algorithms.dominant, lower=st.booleans(), unit_diagonal=st.booleans()),
        matrices.SolveTriangular,
    ),
    Row("inv", ts.linalg.inv, np.linalg.inv, INVERTIBLE),
    Row("slogdet", algorithms.slogdet(ts), algorithms.slogdet(np), INVERTIBLE, matrices.Slogdet),
    Row(
        "cholesky",
        ts.linalg.cholesky,
        algorithms.cholesky,
        algorithms.matrices(algorithms.dominant, upper=st.booleans()),
        matrices.Cholesky,
    ),
    Row(
        "qr",
        algorithms.qr(ts),
        algorithms.qr(np),
        algorithms.matrices(algorithms.dominant, square=False),
        matrices.QR,
    ),
    Row(
        "band",
        lambda x, first, last: matrices.Band(first, last)(x),
        algorithms.band,
        algorithms.matrices(
            real, False, first=st.none() | st.integers(-1, 0), last=st.integers(0, 2)
        ),
        matrices.Band,
    ),
    Row(
        "refuse",
        lambda flags: gathering.Refuse(1, False, "singular", ValueError)(flags),
        same,
        broadcasting(integer(0, 1)),
        gathering.Refuse,
        False,
    ),
    Row("norm", ts.linalg.norm, np.linalg.norm, algorithms.norms()),
]

ORDERING = [
    Row("argsort", ts.argsort, algorithms.argsort, SORTABLE, ordering.Argsort, False),
    Row("sort", ts.sort, algorithms.sort, SORTABLE),
    Row("topk", lambda x, **how: ts.topk(x, **how).values, algorithms.topk, algorithms.tops()),
    Row(
        "searchsorted",
        ts.searchsorted,
        algorithms.searchsorted,
        algorithms.searches(),
        ordering.Searchsorted,
        False,
    ),
]

LOSSES = [
    *loss("mse_loss", references.mse_loss, real),
    *loss("binary_cross_entropy_with_logits", references.binary_cross_entropy, probability),
    *loss("cross_entropy", references.cross_entropy, primitive=losses.Surprise),
    *loss("l1_loss", references.l1_loss, real),
    *loss("huber_loss", references.huber_loss, real),
    *loss("nll_loss", references.nll_loss),
    *[
        Row(
            f"{kind}_cross_entropy",
            lambda x, weight, *rest, **how: ts.cross_entropy(x, *rest, weight=weight, **how),
            references.weighted_cross_entropy,
            cases.weighted_classes(kind == "soft"),
        )
        for kind in ("weighted", "soft")
    ],
]

GRADIENT_FLOW = [
    Row("identity", gradient_flow.IDENTITY, same, ONE, gradient_flow.Identity),
    Row("detach", ts.detach, same, ONE, gradient_flow.DETACH, False),
    Row(
        "stop_gradient", gradient_flow.stop_gradient, same, ONE, gradient_flow.STOP_GRADIENT, False
    ),
    # A limit that is never reached, or the gradient would not be the derivative.
    Row("clip_gradient", lambda x: ts.clip_gradient(x, 1e6), same, ONE, gradient_flow.ClipGradient),
    Row("Function", ScaledSine(), lambda a, b: a * np.sin(b), TWO, UserOperation),
]

RANDOM = [
    Row(
        "uniform",
        lambda x: x * ts.random.uniform(x.shape),
        lambda x: x * references.uniform(x.shape),
        ONE,
        random.Uniform,
    ),
    Row(
        "normal",
        lambda x: x * ts.random.normal(x.shape),
        lambda x: x * references.normal(x.shape),
        ONE,
    ),
    Row(
        "bernoulli",
        ts.random.bernoulli,
        lambda p: 1.0 * (references.uniform(p.shape) < p),
        broadcasting(probability),
        differentiable=False,
    ),
    Row("categorical", ts.random.categorical, references.categorical, shaped(), None, False),
]

TABLE = [
    *ARITHMETIC,
    *LOGIC,
    *ACTIVATIONS,
    *REDUCTIONS,
    *SHAPES,
    *PICKING,
    *LINEAR_ALGEBRA,
    *ORDERING,
    *CONVOLUTIONS,
    *LOSSES,
    *GRADIENT_FLOW,
    *RANDOM,
]
