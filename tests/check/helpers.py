import numpy as np
import pytest

import tinygrad_seq as ts


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def function(forward, derivative):
    """An elementwise Function named Custom."""

    class Custom(ts.Function):
        def forward(self, x):
            return forward(x)

        def backward(self, grad, out, x):
            return grad * derivative(x)

    return Custom()


def failure(*args, **kwargs):
    """The report of a check that must fail."""
    with pytest.raises(ts.GradcheckError) as caught:
        ts.gradcheck(*args, **kwargs)
    return caught.value.report


def statuses(report):
    return {row.name: row.status for row in report.rows}
