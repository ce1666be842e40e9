"""Exporting a module, and running the file in ONNX Runtime."""

import numpy as np

import tinygrad_seq as ts
from tinygrad_seq import interop, nn
from tinygrad_seq.tree import flatten


class Model(nn.Module):
    """`function(model, x)` as a module, with `parts` as its attributes."""

    def __init__(self, function, **parts):
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def exported(module, example, directory, **options):
    """A session of the exported file, which has passed the checker."""
    import onnx
    import onnxruntime

    path = directory / "model.onnx"
    interop.to_onnx(module, example, path, **options)
    onnx.checker.check_model(path, full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, settings)


def run(session, inputs, state=None):
    names = [each.name for each in session.get_inputs()]
    feeds = dict(zip(names, flatten(inputs)[0], strict=True))
    if state is not None:
        names = sorted(each.name for each in session.get_overridable_initializers())
        feeds |= dict(zip(names, flatten(state)[0], strict=True))
    return session.run(None, {name: np.asarray(each) for name, each in feeds.items()})


def assert_same(found, expected, tolerance=2e-5):
    for theirs, ours in zip(found, flatten(expected)[0], strict=True):
        ours = ts.tensor(ours).numpy()
        assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
        np.testing.assert_allclose(theirs, ours, rtol=tolerance, atol=tolerance)
