"""Each pass alone, on a small graph."""

from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.compiler import agreement
from tests.compiler.agreement import leaf
from tests.ops.test_table import primitives
from tinygrad_seq.compiler.loops.fusion import fuse
from tinygrad_seq.compiler.loops.hoisting import arrange
from tinygrad_seq.compiler.loops.kernels import TiledMatmul
from tinygrad_seq.compiler.loops.lowering import lower, lowering_of
from tinygrad_seq.compiler.loops.views import Buffer, Space, View
from tinygrad_seq.compiler.passes.batch_axis import infer_batch_axis
from tinygrad_seq.compiler.passes.matmuls import fold_sums, split_concatenations
from tinygrad_seq.compiler.passes.rematerialisation import choose_residuals
from tinygrad_seq.ir import primitives as records
from tinygrad_seq.ir.graph import evaluate
from tinygrad_seq.ir.scan import needing_gradients
from tinygrad_seq.ir.symbolic import Symbolic
from tinygrad_seq.transforms.reverse import differentiate

SIZE = 4  # of the batch and of everything else, so that sizes tell nothing


def traced(function):
    """The step whose output and new state are `function(x, h)`."""

    def step(xs, state):
        h = function(*xs, *state)
        return [h], [h]

    return agreement.traced(step, [leaf(SIZE, SIZE)], [leaf(SIZE, SIZE)])


def one_row(function):
    step, symbolic = infer_batch_axis(traced(function)).body.step, Symbolic()
    return step.with_outputs(symbolic.rewrite(step.graph(), lambda *_: None).outputs), symbolic


def names(values):
    return [value.operation.name for value in values]


def assert_same_function(before, after):
    arguments = [leaf(*value.shape).numpy() for value in before.inputs]
    np.testing.assert_allclose(evaluate(after, arguments), evaluate(before, arguments), 1e-12)


def kernels(step, graph=None):
    graph = graph or step.graph()
    spaces = [Space.STEP, Space.STATE, *[Space.SHARED] * len(step.consts)]
    sources = [Buffer(space, v.dtype, v.size) for space, v in zip(spaces, graph.inputs)]
    sinks = [Buffer(s, v.dtype, v.size) for s, v in zip([Space.STEP, Space.NEXT], graph.outputs)]
    return lower(graph, sources, sinks)


def test_a_graph_prints_without_dead_or_repeated_work():
    step, _ = one_row(lambda x, h: [ts.exp(x), ts.tanh(x) * ts.tanh(x) + h][1])
    assert str(step.graph()).splitlines() == [
        "v0: float64[1, 4] = input",
        "v1: float64[1, 4] = input",
        "v2: float64[1, 4] = tanh(v0)",
        "v3: float64[1, 4] = multiply(v2, v2)",
        "v4: float64[1, 4] = add(v3, v1)",
        "return v4, v4",
    ]


@pytest.mark.parametrize(
    ("function", "is_linear"),
    [
        (lambda x, h: (x * ts.exp(h) - x / h).T @ h, True),
        (lambda x, h: ts.where(h > 0, x, -x).sum(0) * h, True),
        (lambda x, h: x + h, False),
        (lambda x, h: x * x, False),
        (lambda x, h: h / x, False),
        (lambda x, h: ts.clip(x, -1, 1), False),
        (lambda x, h: -h, False),
    ],
)
def test_linearity(function, is_linear):
    graph = traced(function).graph()
    assert records.is_linear(graph, graph.inputs[0]) == is_linear


def test_rows_follow_links_and_not_sizes():
    matrix, mask, bias, columns = leaf(SIZE, SIZE), leaf(SIZE, SIZE), leaf(SIZE), leaf(SIZE, SIZE)
    whole = traced(lambda x, h: ((h @ matrix * mask + bias + x).T * columns).T)
    rows = infer_batch_axis(whole)
    step, axes = rows.body.step, rows.axes
    assert (rows.size, rows.obstacle, axes.xs, axes.state, axes.ys) == (SIZE, None, *[(0,)] * 3)
    assert (rows.consts, axes.consts) == ([0, 1, 2, 3], (None, 0, None, 1))
    assert [value.shape for value in step.consts] == [(4, 4), (1, 4), (4,), (4, 1)]


def test_one_const_may_be_both_shared_and_per_row():
    both = leaf(SIZE, SIZE)
    rows = infer_batch_axis(traced(lambda x, h: h @ both * both))
    assert (rows.consts, rows.axes.consts) == ([0, 0], (None, 0))


@pytest.mark.parametrize(
    ("function", "culprit"),
    [
        (lambda x, h: h - x.sum(0), "sum"),
        (lambda x, h: h + x[::-1], "slice"),
        (lambda x, h: h + ts.cumsum(x, 0), "cumsum"),
        (lambda x, h: x @ h, "matmul"),
        (lambda x, h: h + x.reshape(-1).reshape(SIZE, SIZE), "reshape"),
        (lambda x, h: h + x.T, "twice"),
    ],
)
def test_a_step_that_mixes_rows_is_one_row(function, culprit):
    rows = infer_batch_axis(traced(function))
    assert (rows.size, rows.body.step.state[0].shape) == (1, (SIZE, SIZE))
    assert culprit in rows.obstacle


def test_a_concatenation_is_multiplied_piece_by_piece():
    matrix = leaf(2 * SIZE, SIZE)
    step, symbolic = one_row(lambda x, h: ts.concatenate([x, h], -1) @ matrix)
    after = split_concatenations(step.graph(), step.consts, symbolic)
    assert names(after.nodes) == ["slice", "matmul", "slice", "matmul", "add"]
    assert_same_function(step.graph(), after)
    assert str(split_concatenations(step.graph(), [], symbolic)) == str(step.graph())


def test_sums_fold_into_matmuls_with_the_state_last():
    w, u, b = leaf(SIZE, SIZE), leaf(SIZE, SIZE), leaf(SIZE)
    step, symbolic = one_row(lambda x, h: h @ u + x @ w + b)
    after = fold_sums(step.graph(), step.consts, step.state, symbolic)
    assert names(after.nodes) == ["add_matmul", "add_matmul"]
    assert [node.inputs[0] for node in after.nodes] == step.xs + step.state
    assert_same_function(step.graph(), after)


def test_a_matmul_that_is_read_twice_is_not_folded():
    w = leaf(SIZE, SIZE)
    step, symbolic = one_row(lambda x, h: ((matmul := x @ w) + h) * matmul)
    after = fold_sums(step.graph(), step.consts, step.state, symbolic)
    assert names(after.nodes) == ["matmul", "add", "multiply"]


def backward_of(step, symbolic, wanted):
    flags = [each in wanted for each in step.graph().inputs]
    return differentiate(step, needing_gradients(step, flags), [0], symbolic)


def test_the_backward_step_has_only_the_gradients_that_are_wanted():
    u = leaf(SIZE, SIZE)
    step, symbolic = one_row(lambda x, h: ts.tanh(h @ u) * x)
    backward = backward_of(step, symbolic, step.consts)
    assert (list(backward.xs), list(backward.state), list(backward.consts)) == ([], [0], [0])


def test_a_matmul_is_saved_and_cheap_work_is_done_again():
    u = leaf(SIZE, SIZE)
    step, symbolic = one_row(lambda x, h: (h @ u) * (x + x))
    saved = choose_residuals(step, backward_of(step, symbolic, step.xs + step.consts))
    saved.remove(step.state[0])
    assert names(saved) == ["matmul"]


def test_an_output_is_not_saved_twice():
    step, symbolic = one_row(lambda x, h: ts.tanh(x + h))
    assert choose_residuals(step, backward_of(step, symbolic, step.xs)) == []


def test_shape_operations_cost_no_kernel():
    step, _ = one_row(lambda x, h: ts.flip(x.reshape(SIZE, 2, 2).swapaxes(1, 2), 1)[:, 0, :1] + h)
    assert [k.operation.name for k in kernels(step) if k.operation] == ["add"]
    assert len(kernels(step)) == 3  # and a copy to the output, and one to the state


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 0, 1)])
@pytest.mark.parametrize("shape", [(24,), (6, 4), (2, 12), (4, 6), (2, 3, 2, 2), (1, 4, 1, 2, 3)])
def test_a_view_reshapes_when_numpy_can_without_copying(axes, shape):
    base = np.arange(24, dtype=np.uint8)
    expected = base.reshape(2, 3, 4).transpose(axes).reshape(shape)
    view = (
        View.whole(Buffer(Space.TEMPORARY, base.dtype, 24), (2, 3, 4)).picked(axes).reshaped(shape)
    )
    assert (view is not None) == np.shares_memory(base, expected)
    if view is not None:
        np.testing.assert_array_equal(np.ndarray(shape, np.uint8, base, 0, view.strides), expected)


def test_only_the_recurrent_matmul_runs_step_by_step():
    w, u = leaf(SIZE, SIZE), leaf(SIZE, SIZE)
    step, symbolic = one_row(lambda x, h: ts.tanh(x @ w + h @ u))
    phases = arrange(kernels(step, fold_sums(step.graph(), step.consts, step.state, symbolic)), 8)
    (hoisted,), (recurrent,), after = (
        [s for s in each if isinstance(s, TiledMatmul)] for each in phases
    )
    assert (hoisted.target.buffer.space, after) == (Space.WINDOW, [])
    assert recurrent.left.buffer.space is Space.STATE
    assert recurrent.addend.buffer is hoisted.target.buffer


def test_maps_of_one_shape_fuse_and_pass_values_in_registers():
    step, _ = one_row(lambda x, h: ts.sigmoid(x) * ts.tanh(h))
    before, ((nest,),), after = arrange(kernels(step), 8)
    assert before == after == []
    spaces = {each.operation.name: each.target.buffer.space for each in nest if each.operation}
    assert spaces == {"sigmoid": Space.REGISTER, "tanh": Space.REGISTER, "multiply": Space.NEXT}


@pytest.mark.parametrize("moved", [lambda v: v[:, ::-1], lambda v: v.sum(1, keepdims=True)])
def test_a_statement_that_reads_other_elements_starts_a_new_nest(moved):
    step, _ = one_row(lambda x, h: moved(ts.tanh(x)) * h)
    nests = [[s.operation.name for s in nest if s.operation] for nest in fuse(kernels(step), 8)]
    assert [each for each in nests if each] == [["tanh"], ["multiply"]]


def test_every_primitive_has_a_lowering():
    found = [object.__new__(each) if isinstance(each, type) else each for each in primitives()]
    assert len(found) > 50
    assert all(callable(lowering_of(each)) for each in found if not each.is_shorthand)
    assert all(records.primitive(each).links for each in found)
    with pytest.raises(KeyError, match="SimpleNamespace"):
        lowering_of(SimpleNamespace(name="unheard_of"))
