"""A node with several results, as a compiled scan is."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.autograd.helpers import assert_values, leaf
from tinygrad_seq.autograd.operation import Compound, apply_compound


class ProductAndSum(Compound):
    name = "product_and_sum"

    def __init__(self):
        self.calls = []

    def forward(self, wanted, a, b):
        return self.expand(a, b), "residuals"

    def expand(self, a, b):
        return [a * b, a + b]

    def backward(self, grads, residuals, a, b):
        assert residuals == "residuals"
        self.calls.append(sorted(grads))
        return [grads.get(0, 0) * other + grads.get(1, 0) for other in (b, a)]

    def differentiable_results(self, wanted):
        return [True, True]


def test_the_rule_runs_once_with_every_gradient():
    operation, a, b = ProductAndSum(), leaf([2, 3]), leaf([5, 7])
    product, total = apply_compound(operation, [a, b])
    assert_values(ts.grad(total.sum(), a), [1, 1])
    (product[0] + product.sum() + 10 * total[1]).backward()
    assert operation.calls == [[1], [0, 1]]
    assert_values(a.grad, [10, 17])
    assert_values(b.grad, [4, 13])
    with pytest.raises(RuntimeError, match="product_and_sum"):
        total.sum().backward()


def test_higher_orders_go_through_the_expansion():
    x = leaf(3.0)
    y = np.multiply(*apply_compound(ProductAndSum(), [x, x]))  # 2x³
    for expected in (54, 36, 12):
        y = ts.grad(y, x, create_graph=True)
        assert y.item() == expected
