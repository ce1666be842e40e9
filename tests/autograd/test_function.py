import numpy as np
import pytest

import tinygrad_seq as ts
from tests.autograd.helpers import assert_values, leaf


class Spike(ts.Function):
    def forward(self, v):
        return (v > 0).astype(v.dtype)

    def backward(self, grad, out, v):
        return grad / (1 + 10 * abs(v)) ** 2


def function(forward, backward=None):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (ts.Function,), methods)()


def test_a_surrogate_gradient(compile):
    v = leaf([[[-0.1, 0.3]]], np.float32)
    spikes, _ = ts.scan(lambda x, state: (Spike()(x), state), v, None, compile=compile)
    spikes.sum().backward()
    assert spikes.dtype == v.grad.dtype == np.float32
    assert_values(spikes, [[[0, 1]]])
    assert_values(v.grad, [[[1 / 4, 1 / 16]]], 1e-6)


def test_forward_may_call_anything_and_rules_may_return_tensors():
    inverse = function(np.linalg.inv, lambda grad, out, a: -ts.matmul(out.T, grad) @ out.T)
    a = leaf([[2.0]])
    first = ts.grad(inverse(a).sum(), a, create_graph=True)
    assert_values(first, [[-1 / 4]])
    assert_values(ts.grad(first.sum(), a), [[2 / 8]])


def test_gradients_are_cast_and_unbroadcast_and_none_means_none():
    total = function(lambda a, b, n: a + b * n, lambda grad, *_: (np.ones((2, 3)), None, grad))
    a, b = leaf(np.ones(3), np.float32), leaf(np.ones((2, 1)), np.float32)
    y = total(a, b, 2)
    y.sum().backward()
    assert y.dtype == a.grad.dtype == np.float32
    assert_values(a.grad, [2, 2, 2])
    assert b.grad is None


def test_each_call_keeps_its_own_attributes():
    class Scale(ts.Function):
        def forward(self, x):
            self.saved = x.copy()
            return x * x * self.factor

        def backward(self, grad, out, x):
            return grad * 2 * self.saved * self.factor

    scale, a, b = Scale(), leaf(1.0), leaf(10.0)
    scale.factor = 2
    first = scale(a)
    scale.factor = 3
    (first + scale(b)).backward()
    assert (a.grad.item(), b.grad.item()) == (4, 60)


def test_a_parameter_kept_as_an_attribute_is_refused():
    spike = Spike()
    spike.threshold = leaf(1.0)
    with pytest.raises(TypeError, match=r"Spike\.threshold needs a gradient.*argument"):
        spike(leaf(2.0))
    assert spike(spike.threshold).requires_grad


def test_a_function_cannot_write_to_our_arrays_nor_we_to_its_buffer():
    buffer, x = np.zeros(2), leaf([1, 2])
    double = function(lambda x: np.multiply(x, 2, out=buffer), lambda grad, *_: grad.__imul__(2))
    y = double(x)
    double(x * 5)
    assert_values(y, [2, 4])
    with pytest.raises(ValueError, match="read-only"):
        y.backward([1, 1])
    with pytest.raises(ValueError, match="read-only"):
        function(lambda x: x.fill(0))(x)


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda x: (x, x), None, "Custom.forward must return one array"),
        (lambda x: None, None, "Custom.forward must return one array"),
        (np.sum, lambda grad, *_: (grad, grad), "must return 1 gradient"),
        (np.sum, lambda grad, *_: grad, r"shape \(\) for an input of shape \(2,\)"),
    ],
)
def test_mistakes_are_named(forward, backward, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(forward, backward)(leaf([1, 2])).backward()
