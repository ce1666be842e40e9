from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_seq as ts
from tinygrad_seq.tree import describe, flatten, leaves_like, unflatten

Pair = namedtuple("Pair", "h c")
TREES = st.recursive(
    st.integers() | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from("abc"), inner)
    ),
    max_leaves=8,
)


@given(TREES)
def test_unflatten_undoes_flatten(tree):
    leaves, structure = flatten(tree)
    assert repr(unflatten(structure, leaves)) == repr(tree)
    assert {structure: leaves}[flatten(tree)[1]] == leaves_like(structure, tree)


def test_tree_map_keeps_the_containers_and_pairs_dicts_by_key():
    first, second = {"a": Pair(1, [2]), "b": (3, None)}, {"b": [30, None], "a": (10, [20])}
    result = ts.tree_map(lambda x, y: x + y, first, second)
    assert result == {"a": (11, [22]), "b": (33, None)}
    assert type(result["a"]) is Pair


def test_arrays_and_strings_are_leaves():
    assert ts.tree_map(len, [np.zeros(3), "leaf", ts.zeros(2)]) == [3, 4, 2]


@pytest.mark.parametrize("other", [(1,), (1, 2, 3), 1, (1, (2,)), (1, None), {"a": 1, "b": 2}])
def test_trees_that_differ_are_refused(other):
    with pytest.raises(ValueError, match=r"expected values nested like \(int, int\), but got"):
        ts.tree_map(max, (1, 2), other)


def test_a_tree_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contain themselves"):
        ts.tree_map(abs, loop)


def test_describe_shows_shapes():
    assert describe({"h": ts.zeros((2, 3)), "n": [1]}) == "{'h': tensor(2, 3), 'n': [int]}"
