import copy
import pickle

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.autograd.helpers import assert_values, leaf


def test_gradients_are_scaled_through_another_name():
    a, b = leaf([1, 2]), leaf([3, 4])
    (a + b).sum().backward()
    ts.optim.clip_grad_value([b], 0.5)
    for g in [a.grad, b.grad]:
        g *= 0.5
    assert_values(a.grad, [0.5, 0.5])
    assert_values(b.grad, [0.25, 0.25])
    assert repr(a.grad) == "tensor([0.5, 0.5])"


def test_so_are_those_of_grad_with_their_graph():
    x = leaf(2.0)
    grads = ts.grad(x**3, [x], create_graph=True)
    for g in grads:
        g *= 0.5
    assert (grads[0].item(), ts.grad(grads[0], x).item()) == (6, 6)


def test_a_tensor_given_as_a_gradient_is_left_alone():
    a, b, given = leaf([1, 2]), leaf([3, 4]), ts.tensor([1.0, 1])
    a.grad = given
    b.grad = a.grad
    a.grad *= 2
    assert [each.tolist() for each in (given, a.grad, b.grad)] == [[1, 1], [2, 2], [1, 1]]


@pytest.mark.parametrize("make", [leaf, lambda v: ts.nn.Parameter(v, requires_grad=False)])
def test_data_passes_updates_on(make):
    p = make([1, 2])
    d = p.data
    d -= 1
    d *= 3
    assert p.tolist() == d.tolist() == [0, 3]
    p.data.assign(7)
    assert p.tolist() == [7, 7]
    p.data = d
    assert p.tolist() == [0, 3]


def test_older_data_keeps_its_values_and_cannot_undo_an_update():
    p = leaf([1, 2])
    average = p.data
    p.data -= 1
    with pytest.raises(RuntimeError, match=r"p\.data\.copy\(\)"):
        average *= 0.5
    assert (p.tolist(), average.tolist()) == ([0, 1], [1, 2])


@pytest.mark.parametrize(
    "own",
    [
        ts.Tensor.copy,
        ts.Tensor.requires_grad_,
        copy.deepcopy,
        lambda d: pickle.loads(pickle.dumps(d)),
    ],
)
def test_a_tensor_made_from_data_is_apart(own):
    p = leaf([1, 2])
    d = own(p.data)
    with ts.no_grad():
        d -= 1
    assert (p.tolist(), d.tolist()) == ([1, 2], [0, 1])


def test_a_step_that_reads_data_follows_the_parameter():
    p = leaf([1.0])

    def step(x, h):
        return x * p.data, h

    for value in range(6):
        p.assign(value)
        assert ts.scan(step, np.ones((2, 1, 1)), None, compile=True)[0][0].item() == value
