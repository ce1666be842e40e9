import importlib
import pkgutil

import numpy as np
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

import tinygrad_seq as ts
from tests.marks import slow_among
from tests.ops.differences import check_gradient, leaves, slope_of, trainable, weighted_sum
from tests.ops.table import TABLE
from tinygrad_seq.autograd.mode import Observer, override
from tinygrad_seq.autograd.operation import Operation
from tinygrad_seq.ops.activations import Tanh
from tinygrad_seq.ops.gradient_flow import Detach
from tinygrad_seq.ops.selection import Logical

# There are many rows, so each takes a share of the profile's examples. Compiling takes longest.
EXAMPLES = settings(max_examples=settings().max_examples // 2)
COMPILED_EXAMPLES = settings(max_examples=settings().max_examples // 8, phases=["generate"])


def call(row, case, tensors):
    ts.seed(0)
    return row.function(*tensors, **case.options)


@pytest.mark.parametrize("row", TABLE, ids=str)
@EXAMPLES
@given(data=st.data())
def test_forward_matches_numpy_and_float32_stays_float32(row, data):
    case = data.draw(row.cases)
    for dtype, tolerance in [(np.float64, 1e-12), (np.float32, 2e-5)]:
        arrays = case.operands(dtype)
        tensors = leaves(arrays)
        out = call(row, case, tensors)
        exact = [each.astype(float) if each.dtype.kind == "f" else each for each in arrays]
        expected = np.asarray(row.reference(*exact, **case.options))
        assert (out.shape, out.dtype.kind) == (expected.shape, expected.dtype.kind)
        np.testing.assert_allclose(out.numpy(), expected, rtol=tolerance, atol=tolerance)
        assert out.requires_grad == row.differentiable
        if row.differentiable:
            assert out.dtype == dtype
        elif out.dtype.kind == "f" and dtype == np.float32:
            assert out.dtype == np.float32


@pytest.mark.parametrize("row", [row for row in TABLE if row.differentiable], ids=str)
@EXAMPLES
@given(data=st.data())
def test_derivatives_match_finite_differences(row, data):
    case = data.draw(row.cases)

    def loss(*tensors):
        # The sine makes the arriving gradient depend on the operands, even if the row is linear.
        return weighted_sum(ts.sin(call(row, case, tensors) / 4))

    check_gradient(loss, case.operands())
    check_gradient(slope_of(loss), case.operands())

    # The rule on float32 arrays agrees with the rule on float64 Tensors.
    single, double = leaves(case.operands(np.float32)), leaves(case.operands())
    loss(*single).backward()
    expected = ts.grad(loss(*double), trainable(double), create_graph=True)
    for tensor, grad in zip(trainable(single), expected):
        assert tensor.grad.dtype == np.float32
        np.testing.assert_allclose(tensor.grad.numpy(), grad.numpy(), rtol=1e-3, atol=1e-4)


def scanned(row, case, closed, compile):
    """The outputs and gradients of a scan of `row`, which closes over operand number `closed`."""
    xs = leaves(case.operands(steps=3))
    if closed is not None:
        const = leaves(case.operands())[closed]
    tensors = xs if closed is None else [*xs, const]

    function, options = row.function, case.options

    def step(x, state):
        if closed is not None and len(x) > 1:
            x = [*x[:closed], const, *x[closed + 1 :]]
        elif closed is not None:  # alone, it would be computed once, before the loop
            x = [ts.where(x[0] > const, x[0], const)]
        return function(*x, **options), state

    ts.seed(0)
    ys, _ = ts.scan(step, xs, None, compile=compile)
    assert ys.requires_grad == row.differentiable
    return [ys, *(ts.grad(weighted_sum(ys), trainable(tensors)) if row.differentiable else [])]


@pytest.mark.parametrize("closes_over", slow_among([False, True], True), ids=["inputs", "closure"])
@pytest.mark.parametrize("row", TABLE, ids=str)
@COMPILED_EXAMPLES
@given(data=st.data())
def test_compiled_matches_eager(row, closes_over, data):
    case = data.draw(row.cases)
    closed = data.draw(st.integers(0, len(case.specs) - 1)) if closes_over else None
    compiled, eager = (scanned(row, case, closed, compile) for compile in (True, False))
    for ours, expected in zip(compiled, eager, strict=True):
        np.testing.assert_allclose(ours.numpy(), expected.numpy(), 1e-10, 1e-12, strict=True)


def primitives():
    """Every Operation class in `ops` that can run, or its instances where they differ."""
    for module in pkgutil.iter_modules(ts.ops.__path__, "tinygrad_seq.ops."):
        for value in vars(importlib.import_module(module.name)).values():
            is_class = isinstance(value, type) and issubclass(value, Operation)
            is_class = is_class and not value.is_compound  # which stands for a graph of primitives
            if is_class and hasattr(value, "forward") and value not in (Logical, Detach):
                yield value
            if isinstance(value, (Logical, Detach)):
                yield value


def test_every_primitive_has_a_row():
    found = set(primitives())
    assert Tanh in found
    assert found - {row.primitive for row in TABLE} == set()


def test_every_public_operation_has_a_row():
    makers = "arange as_tensor eye full full_like ones ones_like tensor zeros zeros_like"
    public = {name for name in ts.__all__ if callable(getattr(ts.ops, name, None))}
    assert public - {row.name for row in TABLE} - {*makers.split(), "from_dlpack"} == set()


@pytest.mark.parametrize("row", [row for row in TABLE if row.primitive], ids=str)
def test_a_row_runs_its_primitive(row):
    def runs(case):
        seen = []
        observer = Observer()
        observer.on_forward = lambda operation, *_: seen.append(operation)
        with override(observers=(observer,)):
            call(row, case, leaves(case.operands()))
        if row.primitive.is_shorthand:  # which no observer meets
            assert not any(each.is_shorthand for each in seen)
            out = call(row, case, leaves(case.operands()))
            seen = [node.operation for node in ts.graph(out).functions]
        return any(row.primitive is each or row.primitive is type(each) for each in seen)

    assert runs(find(row.cases, runs, settings=settings(max_examples=100, phases=["generate"])))


def test_the_checker_rejects_a_rule_that_is_slightly_wrong(monkeypatch):
    def loss(x):
        return weighted_sum(ts.tanh(x))

    x = [np.array([0.3, -1.2])]
    monkeypatch.setattr(Tanh, "backward", lambda _, grad, out, x: grad * (1 - out * out) * 1.0001)
    with pytest.raises(AssertionError):
        check_gradient(loss, x)

    monkeypatch.setattr(Tanh, "backward", lambda _, grad, out, x: grad * (1 - out * ts.detach(out)))
    check_gradient(loss, x)
    with pytest.raises(AssertionError):
        check_gradient(slope_of(loss), x)
