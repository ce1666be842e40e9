"""Indexing and einsum, fuzzed against NumPy: the same values, or an error from both."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import tinygrad_seq as ts
from tests.autograd.helpers import assert_values, leaf
from tests.ops.differences import check_gradient, weighted_sum

MANY = settings(max_examples=settings().max_examples * 30)
BOUND = st.none() | st.integers(-5, 5)
SLICES = st.builds(slice, BOUND, BOUND, st.sampled_from([None, 1, 2, -1, -2]))


@st.composite
def keys(draw, shape):
    """Mostly valid keys, of every kind of part."""
    parts, axis = [], 0
    while axis < len(shape) and draw(st.integers(0, 5)):
        size = shape[axis]
        positions = st.integers(-size, max(size - 1, 0))
        ids = arrays(int, st.sampled_from([(), (1,), (2,), (2, 1), (1, 2)]), elements=positions)
        part = draw(
            st.one_of(
                SLICES,
                positions,
                ids,
                ids.map(np.ndarray.tolist),
                st.just(np.arange(size)),
                st.integers(1, 2).flatmap(lambda n, at=axis: arrays(bool, shape[at : at + n])),
                st.sampled_from([None, Ellipsis, True, False]),
            )
        )
        parts.append(part)
        if not (part is None or part is Ellipsis):
            axis += np.ndim(part) if np.asarray(part).dtype == bool else 1
    return tuple(parts)


@MANY
@given(st.data(), array_shapes(min_dims=0, max_dims=4, max_side=3), st.booleans())
def test_indexing_is_numpys(data, shape, as_tensors):
    key = data.draw(keys(shape))
    ours = tuple(ts.tensor(p) if as_tensors and isinstance(p, np.ndarray) else p for p in key)
    places = np.arange(math.prod(shape)).reshape(shape)
    x = leaf(places)
    try:
        picked = places[key]
    except IndexError:
        with pytest.raises(IndexError):
            x[ours]
        return
    assert_values(x[ours], picked)
    weights = np.random.default_rng(0).uniform(1, 2, picked.shape)
    expected = np.bincount(picked.ravel(), weights.ravel(), places.size).reshape(shape)
    assert_values(ts.grad(x[ours], x, weights), expected)


def test_keys_that_compare_equal_are_not_confused():
    data = np.arange(6.0).reshape(2, 3)
    x = ts.tensor(data)
    for key in (1, True, np.int8(1), (0, 1), ((0, 1),), (slice(0, 1, 1),), ((0, 1, 1),)):
        assert_values(x[key], data[key])
    assert_values(x[: ts.tensor(1)], data[:1])
    x[:1]
    with pytest.raises(TypeError):
        x[:1.0]


@pytest.mark.parametrize(
    "key", [2, -3, [0, 2], (0, 0, 0), 1.0, [0.5], "a", [True], [2**64 - 1], (..., ...)]
)
def test_bad_keys(key):
    with pytest.raises(IndexError):
        ts.ones((2, 3))[key]


def test_overlapping_slices_and_gathers_add_up():
    x = leaf([1, 2, 3, 4])
    y = x[:3].sum() + x[1:].sum() + x[::-2].sum() + x[0] + x[[3, 3]].sum() + x[[0, 3]].sum()
    assert_values(ts.grad(y, x), [3, 3, 2, 5])


@MANY
@given(st.data())
def test_einsum_is_numpys(data):
    sizes = {letter: data.draw(st.integers(0, 3)) for letter in "abC"}
    words = st.lists(st.sampled_from(["a", "b", "C", "..."]), max_size=3)
    terms = data.draw(st.lists(words, min_size=1, max_size=3))
    result = data.draw(st.none() | st.lists(st.sampled_from([*"abC", "..."]), unique=True))
    subscripts = ",".join(map("".join, terms)) + ("" if result is None else "->" + "".join(result))
    rng = np.random.default_rng(0)
    operands = []
    for term in terms:
        shapes = {letter: data.draw(st.sampled_from([(n,), (1,)])) for letter, n in sizes.items()}
        shapes["..."] = data.draw(st.sampled_from([(), (2,), (1,), (3, 2), (3, 1)]))
        operands.append(rng.normal(size=sum((shapes[word] for word in term), ())))
    try:
        expected = np.einsum(subscripts, *operands)
    except ValueError:
        with pytest.raises(ValueError, match="einsum"):
            ts.einsum(subscripts, *operands)
        return
    ours = ts.einsum(subscripts, *operands).numpy()
    np.testing.assert_allclose(ours, expected, atol=1e-12, strict=True)
    check_gradient(lambda *xs: weighted_sum(ts.einsum(subscripts, *xs)), operands)
