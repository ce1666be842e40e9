import copy
import math
import operator
import pickle

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.autograd.helpers import assert_values, leaf


@pytest.mark.parametrize("data", [1, 1.5, True, [1, 2], [[1.0]], np.float32(1), np.ones(2, "u1")])
def test_a_tensor_has_numpys_dtype_and_shape(data):
    np.testing.assert_array_equal(ts.tensor(data).numpy(), np.array(data), strict=True)


def test_integers_that_need_a_gradient_become_float64():
    assert leaf([1, 2]).dtype == np.float64
    with pytest.raises(TypeError, match="only floating tensors have gradients"):
        leaf([1, 2], int)


def test_makers_default_to_float32():
    for ours, expected in [
        (ts.zeros((2, 3)), np.zeros((2, 3), "f4")),
        (ts.ones(2), np.ones(2, "f4")),
        (ts.full(2, 0.5), np.full(2, 0.5, "f4")),
        (ts.full(2, 7), np.full(2, 7)),
        (ts.full(2, 0.1, float), np.full(2, 0.1)),
        (ts.arange(3), np.arange(3)),
        (ts.arange(0, 1, 0.25), np.arange(0, 1, 0.25, "f4")),
        (ts.eye(2, 3, 1), np.eye(2, 3, 1, "f4")),
        (ts.zeros_like(np.ones(2)), np.zeros(2)),
        (ts.ones_like(ts.tensor([3, 4])), np.ones(2, int)),
    ]:
        np.testing.assert_array_equal(ours.numpy(), expected, strict=True)


def test_full_passes_a_gradient_to_its_value():
    x = leaf(2.0)
    assert ts.grad(ts.full((2, 3), x).sum(), x).item() == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.tensor("one"), "booleans, integers or floats"),
        (lambda: ts.tensor([1j]), "booleans, integers or floats"),
        (lambda: ts.ones(1) + None, "booleans, integers or floats"),
        (lambda: ts.ones(1, complex), "dtype must be"),
        (lambda: ts.ones(1).astype(complex), "dtype must be"),
        (lambda: ts.zeros(2, 3), "one tuple"),
        (lambda: len(ts.tensor(1)), "no length"),
        (lambda: operator.setitem(ts.ones(2), 0, 1), "cannot be changed in place"),
    ],
)
def test_wrong_types_are_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_properties_and_text():
    x = ts.tensor([[1, 2, 3]], np.float32, requires_grad=True, name="x")
    assert (x.shape, x.ndim, x.size, x.T.shape, len(x), x.name) == ((1, 3), 2, 3, (3, 1), 1, "x")
    assert repr(x) == "tensor([[1., 2., 3.]], dtype=float32, requires_grad=True, name='x')"
    assert f"{x.sum():.3f}" == "6.000"
    assert (x * 2).named("y").name == "y"
    assert [row.tolist() for row in x] == [[1, 2, 3]]
    assert {x: 1}[x] == 1
    with pytest.raises(ValueError, match=r"neither true nor false; use \.any"):
        bool(x > 0)


@pytest.mark.parametrize(
    "escape",
    [float, math.exp, complex, np.asarray, np.float32, np.from_dlpack, lambda t: np.array([t, t])],
)
def test_nothing_leaves_the_graph_by_accident(escape):
    x = leaf(0.0)
    with pytest.raises(TypeError, match=r"\.item\(\) or \.numpy\(\)"):
        escape(x)
    with ts.no_grad():
        np.testing.assert_array_equal(escape(x), escape(np.array(0.0)))


@pytest.mark.parametrize("leave", [ts.Tensor.numpy, ts.Tensor.to_numpy, np.asarray])
@pytest.mark.parametrize("data", [1.0, [1, 2], np.ones((2, 2), "f2"), [True], np.ones((0, 2))])
def test_exported_arrays_cannot_be_written(leave, data):
    array = leave(ts.tensor(data).T)
    np.testing.assert_array_equal(array, np.array(data).T, strict=True)
    with pytest.raises(ValueError, match="read-only"):
        array[...] = 0
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True


def test_dlpack_copies_both_ways():
    source = np.arange(6.0).reshape(2, 3)
    x = ts.ops.from_dlpack(source)[:, ::-1]
    source[:] = 0
    exported = np.from_dlpack(x)
    np.testing.assert_array_equal(exported, [[2, 1, 0], [5, 4, 3]])
    assert not np.shares_memory(exported, x.numpy())
    assert x.__dlpack_device__() == source.__dlpack_device__()
    with pytest.raises(BufferError, match="never shares"):
        x.__dlpack__(copy=False)


@pytest.mark.peer
def test_dlpack_with_pytorch_and_jax():
    import jax.numpy as jnp
    import torch

    x = ts.arange(3.0)
    theirs = torch.from_dlpack(x[::-1])
    back = ts.ops.from_dlpack(theirs)
    theirs.zero_()
    assert_values(x, [0, 1, 2])
    assert_values(back, [2, 1, 0])
    assert_values(ts.ops.from_dlpack(jnp.from_dlpack(x)), [0, 1, 2])


def test_matplotlib_plots_tensors_that_need_gradients():
    from matplotlib.figure import Figure

    x, axes = leaf([1, 2, 3]), Figure().subplots()
    alone, paired = axes.plot(x * 2) + axes.plot(x, x * x)
    assert alone.get_xydata().tolist() == [[0, 2], [1, 4], [2, 6]]
    assert paired.get_xydata().tolist() == [[1, 1], [2, 4], [3, 9]]


def test_assign_leaves_recorded_graphs_alone():
    p, new = leaf([1, 2], np.float32), np.array([10.0, 20])
    y = (p * p).sum()
    p.assign(new)
    new[:] = 0
    assert p.dtype == np.float32
    assert_values(p, [10, 20])
    assert_values(ts.grad(y, p), [2, 4])
    (y + p.sum()).backward()
    assert_values(p.grad, [3, 5])


def test_assign_checks_its_target():
    p = leaf([1, 2])
    with pytest.raises(ValueError, match=r"expected shape \(2,\), but got \(3,\)"):
        p.assign([1, 2, 3])
    with pytest.raises(RuntimeError, match="result of an operation"):
        (p * 2).assign(0)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
)
def test_augmented_assignment_updates_a_leaf_only_under_no_grad(name):
    update, data, other = getattr(operator, f"i{name}"), np.array([[3.0, 5]]), np.full((2, 2), 2.0)
    other = other if name == "matmul" else other[0]
    expected = update(data.copy(), other)
    p, constant = leaf(data), ts.tensor(data)
    assert_values(update(p, other), expected)
    assert_values(p, data)
    with ts.no_grad():
        assert_values(update(constant, other), expected)
        assert update(p, other) is p
    assert_values(constant, data)
    assert_values(p, expected)
    assert p.requires_grad and p.is_leaf


def test_a_frozen_parameter_is_updated_too():
    average = ts.nn.Parameter([1.0]).requires_grad_(False)
    with ts.no_grad():
        for each in [average]:
            each += 1
    assert_values(average, [2])


def test_an_update_through_data():
    p = same = leaf([1, 2])
    (p * p).sum().backward()
    p.data -= 0.25 * p.grad
    assert_values(same, [0.5, 1])
    with pytest.raises(RuntimeError, match="no_grad"):
        p -= 0.25 * p.grad


def test_a_copy_keeps_its_values_and_its_gradient():
    p = leaf([1, 2])
    copies = [p.copy(), p.clone(), np.copy(p), +p]
    p.assign(0)
    for each in copies:
        assert_values(each, [1, 2])
        assert_values(ts.grad(each.sum(), p), [1, 1])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_pickle_is_an_independent_leaf(clone):
    p = leaf([1, 2], np.float32).named("p")
    (p * p).sum().backward()
    twin = clone(p)
    (twin * 3).sum().backward()
    assert (twin.name, twin.dtype, twin.grad.dtype) == ("p", np.float32, np.float32)
    assert_values(twin.grad, [5, 7])
    assert_values(p.grad, [2, 4])
    result = clone(p * 2)
    assert_values(result, [2, 4])
    assert result.is_leaf and not result.requires_grad
