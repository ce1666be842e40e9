"""A small finite-difference checker that owes nothing to `ts.gradcheck`."""

import numpy as np

import tinygrad_seq as ts

STEP = 1e-6


def leaves(arrays):
    """A tensor for each array. The floating ones need gradients."""
    return [ts.tensor(each, requires_grad=each.dtype.kind == "f") for each in arrays]


def trainable(tensors):
    return [each for each in tensors if each.requires_grad]


def weighted_sum(out, seed=0):
    """A scalar that depends differently on every element. A plain sum would hide many errors."""
    return (out * np.random.default_rng(seed).uniform(0.5, 1.5, out.shape)).sum()


def slope_of(loss):
    """The function that gives a weighted sum of the gradients of `loss`, itself differentiable."""

    def slope(*tensors):
        grads = ts.grad(loss(*tensors), trainable(tensors), create_graph=True)
        return sum(weighted_sum(grad, seed) for seed, grad in enumerate(grads, 1))

    return slope


def check_gradient(loss, arrays):
    """Compare each gradient of a scalar with a central difference in a random direction."""
    rng = np.random.default_rng(0)
    tensors = leaves(arrays)
    floating = [n for n, tensor in enumerate(tensors) if tensor.requires_grad]
    for n, grad in zip(floating, ts.grad(loss(*tensors), trainable(tensors))):
        assert grad.shape == arrays[n].shape
        direction = rng.normal(size=grad.shape)
        ahead, behind = (
            loss(*leaves([*arrays[:n], arrays[n] + step * direction, *arrays[n + 1 :]])).item()
            for step in (STEP, -STEP)
        )
        np.testing.assert_allclose(
            np.sum(grad.numpy() * direction),
            (ahead - behind) / (2 * STEP),
            rtol=1e-6,
            atol=1e-8 * (1 + abs(ahead)),  # rounding in the difference
        )
