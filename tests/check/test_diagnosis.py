"""gradcheck finds wrong gradients, and says why they are wrong."""

import dataclasses
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_seq as ts
from tests.check.helpers import failure, function, normal, statuses
from tests.check.random_cells import random_case
from tests.ops.table import TABLE
from tinygrad_seq import nn
from tinygrad_seq.autograd.accumulation import SparseGradient
from tinygrad_seq.ir.scan import Scan

X, XS = normal(3, 4), normal(4, 2, 3)
PRIMITIVES = [row for row in TABLE if row.primitive is not None and row.differentiable]
# gradcheck watches the engine, so it meets a shorthand only as the primitives that define it.
PRIMITIVES = [row for row in PRIMITIVES if not row.primitive.is_shorthand]


def skewed(rule):
    """`rule`, wrong by 1%. Where the gradient is zero, by 1% of the one that arrives."""

    def skew(result, grad):
        if result is None:
            return None
        if isinstance(result, SparseGradient):
            return dataclasses.replace(result, grad=1.01 * result.grad)
        if callable(result):
            return lambda: skew(result(), grad)
        flat = not result.any() and result.shape == grad.shape
        return 0.01 * grad if flat else 1.01 * result

    def backward(self, grad, *rest):
        results = rule(self, grad, *rest)
        return tuple(skew(r, grad) for r in (results if type(results) is tuple else [results]))

    return backward


@pytest.mark.slow
@pytest.mark.parametrize("row", PRIMITIVES, ids=str)
@settings(max_examples=4)
@given(data=st.data())
def test_a_rule_wrong_by_one_percent_is_named(row, data):
    case = data.draw(row.cases)
    operands = [each if each.dtype.kind == "f" else ts.tensor(each) for each in case.operands()]

    def fn(*operands):
        if row.name == "astype":  # the table casts an integer, which has no gradient
            return operands[0].astype(np.longdouble)
        return row.function(*operands, **case.options)

    assert ts.gradcheck(lambda *xs: [fn(*xs), *xs], *operands).passed
    out = fn(*[ts.tensor(x, requires_grad=x.dtype.kind == "f") for x in operands])
    # Some cases leave the operand as it is, or empty.
    used = {n.name for n in ts.graph(out).functions if isinstance(n.operation, row.primitive)}
    if used and out.size:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(row.primitive, "backward", skewed(row.primitive.backward))
            causes = failure(fn, *operands).causes
        assert {cause.operation for cause in causes} == used


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "matmul", "multiply", "add", "slice", "where"])
def test_a_wrong_primitive_is_named_inside_a_cell(name, monkeypatch):
    (kind,) = [row.primitive for row in PRIMITIVES if row.name == name]
    monkeypatch.setattr(kind, "backward", skewed(kind.backward))
    report = failure(nn.LSTMCell(3, 2), XS, lengths=[4, 2], resets=XS[..., 0] > 0, compile=False)
    assert {cause.operation for cause in report.causes} == {name}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_random_cells_pass_when_right_and_fail_when_wrong_by_a_thousandth(seed):
    cell, xs, options = random_case(seed)
    assert ts.gradcheck(cell, xs, **options).passed
    cell, xs, options = random_case(seed, 1.001)
    assert [cause.operation for cause in failure(cell, xs, **options).causes] == ["Skewed"]


SUBTLE = {
    "tiny and flipped": function(lambda x: 1e-6 * x, lambda x: -1e-6),
    "tinier": function(lambda x: 1e-30 * x, lambda x: -1e-30),
    "on a large offset": function(lambda x: 1e3 + 1e-6 * x, lambda x: -1e-6),
    "lost in rounding": lambda x: 1e9 + function(lambda x: 1e-9 * x, lambda x: -1e-9)(x),
    "fifth digit": function(np.sin, lambda x: (1 + 1e-5) * np.cos(x)),
    "in float32": lambda x: function(np.sin, lambda x: 1.01 * np.cos(x))(x.astype(np.float32)),
    "one region": function(np.sin, lambda x: np.cos(x) * np.where(x > 1, 1.01, 1)),
    "softmax as a constant": function(ts.softmax, lambda x: 0),
    "surrogate": function(lambda x: (x > 0).astype(x.dtype), lambda x: 1 / (1 + 10 * abs(x)) ** 2),
}


@pytest.mark.parametrize("name", SUBTLE)
def test_subtle_errors_are_found(name):
    (cause,) = failure(SUBTLE[name], X).causes
    assert (cause.kind, cause.operation, cause.line.filename) in [
        ("rule", "Custom", __file__),
        ("rule", "Custom", failure.__code__.co_filename),
    ]


def test_one_wrong_entry_among_many_is_named():
    factor = np.ones((300, 200))
    factor[123, 45] = 1.01
    (row,) = failure(function(np.sin, lambda x: factor * np.cos(x)), normal(300, 200) / 4).rows
    assert row.entry == (123, 45)
    assert row.analytic / row.numerical == pytest.approx(1.01)


def test_a_scalar_output_shows_its_own_derivative():
    (row,) = failure(function(lambda x: x**2, lambda x: x), 3.0).rows
    assert (row.analytic, row.numerical) == pytest.approx((3, 6))


class Planted(nn.Cell):
    hidden_size = 3

    def __init__(self, fault):
        self.U, self.gain, self.fault = nn.Parameter(normal(3, 3)), nn.Parameter(np.ones(3)), fault

    def forward(self, x, h):
        peak = h.max(-1, keepdims=True).detach()
        h = self.fault(x + ts.softmax(h - peak) @ self.U)
        return h * self.gain, h


def wrong_rule(v):
    return function(np.tanh, lambda x: 1 - np.tanh(x))(v)


def detached(v):
    return v * v.detach()


def through_data(v):
    return v * v.data


def clipped(v):
    return 5 * ts.clip_gradient(v, 0.1)


def through_numpy(v):
    array = v.numpy()
    v.sum().item()
    return v * np.cos(array)


def through_item(v):
    size = (v * v).sum().item()
    v.sum().item()
    return v / size


def new_leaf(v):
    return v * ts.tensor(v.numpy(), requires_grad=True)


def unrecorded(v):
    with ts.no_grad():
        gate = ts.sigmoid(v)
    return v * gate


def unguarded_root(v):
    return ts.where(v > 0, ts.sqrt(v), 0)


@pytest.mark.parametrize(
    ("fault", "kind", "operation", "text"),
    [
        (wrong_rule, "rule", "Custom", "return function(np.tanh"),
        (detached, "detach", "detach", "return v * v.detach()"),
        (through_data, "detach", "detach", "return v * v.data"),
        (clipped, "clip_gradient", "clip_gradient", "return 5 * ts.clip_gradient"),
        (through_item, "escape", "item", "size = "),
        (through_numpy, "escape", "numpy", "array = v.numpy()"),
        (new_leaf, "escape", "numpy", "return v * ts.tensor"),
        (unrecorded, "no_grad", "no_grad", "gate = "),
        (unguarded_root, "rule", "sqrt", "return ts.where"),
    ],
)
def test_the_cause_and_its_line_are_named(fault, kind, operation, text):
    report = failure(Planted(fault), XS, compile=False)
    (cause,) = report.causes
    assert (cause.kind, cause.operation, cause.line.filename) == (kind, operation, __file__)
    assert cause.line.text.startswith(text) and cause.step in range(4)
    assert statuses(report) == {"xs": "WRONG", "U": "WRONG", "gain": "ok"}
    assert str(cause.line) in str(report)
    assert sys.getprofile() is None


@pytest.mark.parametrize("fault", [wrong_rule, detached, clipped])
def test_the_cause_is_named_in_a_compiled_cell(fault):
    (cause,) = failure(Planted(fault), XS, compile=True).causes
    assert cause.line.number == fault.__code__.co_firstlineno + 1


def test_a_parameter_that_only_reaches_the_outputs_around_the_graph():
    weight = ts.ones(4, requires_grad=True)
    for fn, name in [(lambda: weight.detach() * 2, "detach"), (lambda: weight.numpy(), "numpy")]:
        report = failure(fn)
        assert statuses(report) == {"weight": "WRONG"}
        assert [cause.operation for cause in report.causes] == [name]


def test_a_rule_that_cannot_be_differentiated_again():
    def values(x):
        return x.numpy() if isinstance(x, ts.Tensor) else x

    sine = function(np.sin, lambda x: np.cos(values(x)))
    assert ts.gradcheck(sine, X).passed
    report = failure(sine, X, order=2)
    assert "order 2" in str(report)
    assert [cause.operation for cause in report.causes] == ["Custom"]


def test_a_compiled_gradient_that_differs_from_the_rules_is_blamed_on_the_compiler(monkeypatch):
    right = Scan.backward

    def wrong(*args):
        return [None if grad is None else 1.01 * grad for grad in right(*args)]

    monkeypatch.setattr(Scan, "backward", wrong)
    layer = nn.GRU(3, 2)
    assert ts.gradcheck(layer, XS, compile=False).passed
    (cause,) = failure(lambda xs: layer(xs), XS).causes
    assert cause.kind == "compiler" and "compile=False" in cause.text
    assert "layer(xs)" in cause.line.text


def test_the_report_is_a_table_whose_names_stay_text():
    x = ts.tensor(X, name="<b>重み</b>")
    report = failure(lambda x, y: detached(x) + y, x, X)
    header, _, first, second = str(report).split("\n\n")[1].splitlines()
    # Each of the two Japanese characters is two columns wide.
    assert header.index("result") == first.index("WRONG") + 2 == second.index("ok")
    page = report._repr_html_()
    assert "<table" in page and "&lt;b&gt;重み&lt;/b&gt;" in page and "<b>重み" not in page
    assert not report and isinstance(ts.GradcheckError(""), AssertionError)


@pytest.mark.parametrize("compile", [False, True])
def test_the_report_shows_the_wrong_backward_and_its_line(compile):
    class Halved(ts.Function):
        def forward(self, v):
            return v

        def backward(self, grad, out, v):
            return grad * (v < 100) / 2

    report = failure(Planted(Halved()), XS, compile=compile)
    (cause,) = report.causes
    assert cause.rule[:2] == (__file__, Halved.backward.__code__.co_firstlineno)
    assert cause.rule.text == "def backward(self, grad, out, v):\n    return grad * (v < 100) / 2"
    assert f"The rule is at {cause.rule.place}\n    def backward" in str(report)
    assert "(v &lt; 100) / 2</pre>" in report._repr_html_()
    assert failure(Planted(detached), XS).causes[0].rule is None
