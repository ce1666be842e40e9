"""`gradcheck` on forward mode."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tinygrad_seq import nn

X = np.array([0.3, -1.2])


class Detaching(ts.Function):
    def forward(self, x):
        return 2 * x

    def backward(self, grad, out, x):
        return grad + ts.as_tensor(grad).detach()


def test_right_rules_pass():
    report = ts.gradcheck(nn.GRUCell(2, 2), np.tile(X, (3, 2, 1)), lengths=[3, 1])
    assert report.forward_mode == "ok"
    assert "Forward mode is ok." in str(report)


def test_a_rule_that_is_right_only_backward_fails():
    with pytest.raises(ts.GradcheckError, match="but forward mode") as failure:
        ts.gradcheck(lambda x: ts.sin(Detaching()(x)), X)
    assert [cause.operation for cause in failure.value.report.causes] == ["Detaching"]


def test_a_rule_that_is_not_linear_is_skipped_aloud():
    report = ts.gradcheck(lambda x: ts.clip_gradient(x, 100.0) ** 2, X)
    assert "not checked: the rule of clip_gradient is not linear" in str(report)
