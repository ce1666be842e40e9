"""Values and gradients beside PyTorch's, at ties, kinks and extremes."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.autograd.helpers import leaf

pytestmark = pytest.mark.peer

DATA = np.array([[0, 0, -1, 1, 1], [-80, -15, 1e-4, 15, 80], [2, 2, 2, 2, 2], [0.3, -0.7, 0, 3, 1]])
CLASSES = np.array([1, 0, -100, 4])
CHANCES = np.random.default_rng(0).choice([0, 0.3, 1], DATA.shape)

# Ours, then PyTorch's.
PAIRS = [
    *[
        (f"ts.{name}(x)", f"F.{name}(x)")
        for name in ("tanh", "sigmoid", "relu", "leaky_relu", "logsigmoid", "silu", "gelu")
    ],
    *[(f"x.{call}",) * 2 for call in ("abs()", "sign()", "floor()", "expm1()", "cumsum(1)")],
    *[(f"x.{name}(1)",) * 2 for name in ("softmax", "log_softmax", "logsumexp")],
    *[(f"x.{name}(x[0])",) * 2 for name in ("maximum", "minimum", "logaddexp")],
    *[(each,) * 2 for each in ("x**0", "x**3", "x % 0.75", "x % (x[3] + 4)", "abs(x) ** x[2]")],
    ("ts.gelu(x, 'tanh')", "F.gelu(x, approximate='tanh')"),
    ("ts.softplus(x)", "F.softplus(x, threshold=100)"),
    ("ts.layer_norm(x)", "F.layer_norm(x, (5,))"),
    ("x.clip(0, 2)", "x.clip(0, 2)"),
    ("x.max(1)", "x.amax(1)"),
    ("x.min()", "x.amin()"),
    ("x.var(1)", "x.var(1, correction=0)"),
    ("x.std(1, ddof=1)", "x.std(1)"),
    *[
        (f"ts.{loss}, reduction={reduction!r})", f"F.{loss}, reduction={reduction!r})")
        for loss in (
            "mse_loss(x, chances",
            "binary_cross_entropy_with_logits(x, chances",
            "cross_entropy(x, classes, ignore_index=-100",
        )
        for reduction in ("mean", "sum", "none")
    ],
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 2e-5)])
@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_values_and_gradients(ours, theirs, dtype, tolerance):
    import torch

    x, twin = leaf(DATA, dtype), torch.tensor(DATA.astype(dtype), requires_grad=True)
    y = eval(ours, {"ts": ts, "x": x, "chances": CHANCES, "classes": CLASSES})
    targets = {"chances": torch.tensor(CHANCES.astype(dtype)), "classes": torch.tensor(CLASSES)}
    expected = eval(theirs, {"F": torch.nn.functional, "x": twin, **targets})
    arriving = np.random.default_rng(0).uniform(1, 2, y.shape).astype(dtype)
    y.backward(arriving)
    expected.backward(torch.tensor(arriving))
    for a, b in [(y, expected.detach()), (x.grad, twin.grad)]:
        np.testing.assert_allclose(a.numpy(), b.numpy(), tolerance, tolerance, strict=True)
