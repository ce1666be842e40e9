import numpy as np

import tinygrad_seq as ts


def leaf(data, dtype=None):
    return ts.tensor(data, dtype, requires_grad=True)


def assert_values(tensor, expected, tolerance=1e-12):
    assert isinstance(tensor, ts.Tensor)
    assert tensor.shape == np.shape(expected)
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=tolerance)
