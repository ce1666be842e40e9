"""A compiled function holds no more of the pool than the plain call, idle blocks included."""

import weakref
from unittest import mock

import pytest

import tinygrad_seq as ts
from tinygrad_seq.native import memory


class CountingPool(memory._Pool):
    def __init__(self):
        super().__init__()
        self.blocks, self.peak = weakref.WeakValueDictionary(), 0

    def take(self, size):
        block, start = super().take(size)
        self.blocks[id(block)] = block
        self.peak = max(self.peak, sum(each.size for each in self.blocks.values()))
        return block, start


def peak(function, xs):
    with mock.patch.object(memory.Lease, "pool", CountingPool()) as pool:
        for _ in range(3):
            function(xs).backward()
    return pool.peak


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_scan_with_its_loss(checkpoint):
    xs, layer = ts.ones((3000, 16, 32)), ts.nn.Recurrent(ts.nn.LSTMCell(32, 32))

    def loss(xs):
        return (layer(xs, checkpoint=checkpoint)[0] ** 2).sum()

    assert peak(ts.compile(loss), xs) <= 1.05 * peak(loss, xs)


def test_backward_uses_the_large_arrays_that_forward_has_done_with():
    xs, layer = ts.ones((3000, 16, 32)), ts.nn.Linear(32, 32)

    def loss(xs):
        return layer(layer(layer(layer(xs)))).sum()

    # The two take a product's gradients in different orders, which is worth one array.
    assert peak(ts.compile(loss), xs) <= peak(loss, xs) + 1.1 * xs.numpy().nbytes


def test_a_gradient_inside_the_function_keeps_one_set_of_residuals():
    xs, layer = ts.ones((3000, 16, 8)), ts.nn.Recurrent(ts.nn.LSTMCell(8, 32))

    def loss(xs):
        return layer(xs)[1][0].sum()

    def peak_of(function):
        with mock.patch.object(memory.Lease, "pool", CountingPool()) as pool, ts.no_grad():
            function(xs)
        return pool.peak

    assert peak_of(ts.compile(ts.value_and_grad(loss))) <= 1.1 * peak_of(ts.value_and_grad(loss))
