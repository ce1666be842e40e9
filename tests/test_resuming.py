"""What is loaded goes on as what was saved, or is refused."""

from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_equal

import tinygrad_seq as ts
from tests.format_1.runs import SCHEDULES, Pair, build, train
from tinygrad_seq import nn, optim

Mixers = namedtuple("Mixers", "first rest")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


class Reservoir(nn.Cell):
    hidden_size = 3

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.W = nn.Parameter(rng.normal(size=(2, 3)))
        self.R = rng.normal(size=(3, 3))
        self.radius = abs(np.linalg.eigvals(self.R)).max()
        self.mixers = Mixers(rng.permutation(3), [{1: rng.normal(size=3)}])
        self.mean = None

    def forward(self, x, h):
        h = (x - self.mean) @ self.W + h @ self.R / self.radius + self.mixers.rest[0][1]
        h = ts.tanh(h)[:, self.mixers.first]
        return h, h


@pytest.mark.filterwarnings("error")
def test_numpy_attributes_come_back(path, compile):
    xs = np.random.default_rng(0).normal(size=(4, 2, 2))
    saved, new = nn.Recurrent(Reservoir(1)), nn.Recurrent(Reservoir(2))
    saved.cell.mean = xs.mean((0, 1))
    ts.save(path, saved)
    old, values = new.cell.R, new.cell.R.copy()
    ts.load(path, new)
    assert new(xs, compile=compile)[0].tolist() == saved(xs, compile=compile)[0].tolist()
    assert_equal(old, values)


def test_a_state_shares_no_array_with_its_module():
    cell, other = Reservoir(1), Reservoir(2)
    state, before = cell.state_dict(), cell.R.copy()
    other.load_state_dict(state)
    cell.R *= 2
    other.R *= 3
    assert_equal(state["R:numpy"], before)


@pytest.mark.parametrize(("saved", "new"), [("Adam", "AdamW"), ("AdamW", "Adam")])
def test_another_kind_of_adam_is_refused(path, saved, new):
    ts.save(path, **build(saved))
    parts = build(new)
    before = parts["optimizer"].state_dict()
    with pytest.raises(ValueError, match="another kind"):
        ts.load(path, **parts)
    assert parts["optimizer"].state_dict() == before


def through_a_file(path, saved, new):
    ts.save(path, **saved)
    ts.load(path, **new)


def through_dicts(path, saved, new):
    for name in reversed(saved):
        new[name].load_state_dict(saved[name].state_dict())


def moments(parts):
    named = parts["model"].named_parameters()
    return {path: parts["optimizer"].state[parameter] for path, parameter in named}


@pytest.mark.parametrize("carry", [through_a_file, through_dicts])
def test_reordered_layers_keep_their_own_moments(path, carry):
    saved, new = build(), build(order="ca")
    train(**saved)
    carry(path, saved, new)
    assert_equal(moments(new), moments(saved))


def test_reordered_layers_in_groups_made_by_hand(path):
    def grouped(order, suffixes="Wb"):
        named = (model := Pair(order)).named_parameters()
        groups = [{"params": [p for path, p in named if path[-1] == end]} for end in suffixes]
        optimizer = optim.Adam(groups)
        return {"model": model, "optimizer": optimizer, "scheduler": optim.StepLR(optimizer, 1)}

    saved, new = grouped("ac"), grouped("ca")
    train(**saved)
    through_a_file(path, saved, new)
    assert_equal(moments(new), moments(saved))
    with pytest.raises(ValueError, match="other parameters"):
        ts.load(path, **grouped("ac", "bW"))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_without_its_optimiser(path, schedule):
    saved, new = build("SGD", schedule), build("SGD", schedule)
    train(**saved)
    ts.save(path, scheduler=saved["scheduler"])
    ts.load(path, scheduler=new["scheduler"])
    assert new["optimizer"].lr == saved["optimizer"].lr < 0.1


def test_the_random_state_comes_back_with_an_optimiser_or_when_asked_for(path):
    parts = build()
    ts.save(path, **parts)
    saved = ts.random.get_state()
    for arguments, wanted in [
        ({"model": parts["model"]}, (5, 0)),
        ({**parts, "random_state": False}, (5, 0)),
        ({"model": parts["model"], "random_state": True}, saved),
        (parts, saved),
    ]:
        ts.seed(5)
        ts.load(path, **arguments)
        assert ts.random.get_state() == wanted


def test_loading_part_of_a_state():
    layer = nn.Linear(1, 1)
    result = layer.load_state_dict({"b": [3.0], "other": 1}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["W"], ["other"])
    assert layer.load_state_dict(layer.state_dict()) == ([], []) and layer.b.item() == 3
    for state in [{"model.W": [[1.0]]}, {}]:
        with pytest.raises(ValueError, match="none of its paths"):
            layer.load_state_dict(state, strict=False)
    with pytest.raises(TypeError, match="expected a dict"):
        layer.load_state_dict("Wb.safetensors", strict=False)
