"""The last check of an export: the graph and the module, run side by side on numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tinygrad_seq.autograd.mode import Observer, override
from tinygrad_seq.interop.errors import ExportError
from tinygrad_seq.interop.onnx.signature import Input, Signature
from tinygrad_seq.interop.onnx.sizes import Sizes, describe_sizes


def run_module(signature: Signature, arrays: list[Any], sizes: Sizes) -> dict[str, np.ndarray]:
    """The module's results, from its initial state."""
    with override(observers=(Observer(),)), np.errstate(all="ignore"):  # so nothing is compiled
        results = signature.call(signature.tensors(arrays), sizes)
    return {name: each.numpy() for name, each in results.items()}


def require_same_numbers(model: onnx.ModelProto, signature: Signature) -> None:
    """Run both at small sizes, where traces change for harmless reasons and cannot be compared."""
    evaluator = ReferenceEvaluator(model)

    def compare(arrays: list[np.ndarray], sizes: Sizes, must_run: bool) -> None:
        if not must_run:
            arrays = [_within(*pair, sizes) for pair in zip(signature.inputs, arrays)]
        feeds = {each.name: array for each, array in zip(signature.inputs, arrays)}
        try:
            expected = run_module(signature, arrays, sizes)
            with np.errstate(all="ignore"):
                found: Any = evaluator.run(None, feeds)
        except (ValueError, IndexError, AssertionError):
            if must_run:
                raise
            return  # too short for the module, or for the graph, which then raises too
        for (name, ours), theirs in zip(expected.items(), found):
            if not _close(ours, np.asarray(theirs)):
                raise ExportError(
                    f"to_onnx expected the graph to give the module's {name} at every size, but it "
                    f"differs at {describe_sizes(sizes)}. Do not branch on a size, or squeeze "
                    "without axis=. To fix an axis at the example's size, give it as None in axes=."
                )

    # Short, because rounding errors grow along a sequence.
    short = {axis: min(size, 16) for axis, size in signature.sizes.items()}
    # An example that only gives a shape, such as zeros, may well come out as zeros either way.
    blank = [(each.example == each.example.flat[0]).all() for each in signature.inputs]
    random = np.random.default_rng(0)
    for sizes in (short, dict.fromkeys(short, 1), {a: 2 + n for n, a in enumerate(short)}):
        arrays = [_tiled(each, sizes) for each in signature.inputs]
        compare(arrays, sizes, must_run=sizes == signature.sizes)
        if sizes and any(blank):
            varied = [_varied(x, random) if is_blank else x for x, is_blank in zip(arrays, blank)]
            compare(varied, sizes, must_run=False)


def _tiled(given: Input, sizes: Sizes) -> np.ndarray:
    """The example, cut or repeated to other sizes."""
    positions = [np.arange(n) % m for n, m in zip(given.shape(sizes), given.example.shape)]
    return np.asarray(given.example[np.ix_(*positions)])


def _within(given: Input, array: np.ndarray, sizes: Sizes) -> np.ndarray:
    """An integer for each row may be a length, which must fit the time axis."""
    others = [size for axis, size in sizes.items() if axis not in given.axes]
    if array.ndim != 1 or array.dtype.kind not in "iu" or not others:
        return array
    return np.minimum(array, min(others))


def _varied(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Values near those of `array`, so that ids stay in range and positive numbers positive."""
    noise = random.random(array.shape)
    varied = array + noise if array.dtype.kind == "f" else array ^ (noise < 0.5)
    return np.asarray(varied, array.dtype)


def _close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    ours, theirs = ours.astype(float), theirs.astype(float)
    scale = np.abs(ours[np.isfinite(ours)]).max(initial=1e-2)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, 0, 1e-2 * scale, equal_nan=True)
