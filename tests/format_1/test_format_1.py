import numpy as np
import pytest
import safetensors
from numpy.testing import assert_allclose

import tinygrad_seq as ts
from tests.format_1.runs import RUNS, SCHEDULES, Pair, build, file, train, with_a_plain_tensor


@pytest.mark.parametrize("run", RUNS, ids="-".join)
@pytest.mark.filterwarnings("error")
def test_training_resumes_directly_and_through_the_new_format(run, tmp_path):
    with safetensors.safe_open(file(*run), "np") as opened:
        assert opened.metadata()["tinygrad_seq.format_version"] == "1"
    parts, again = build(*run), build(*run, order="ca")
    wanted = ts.load(file(*run), **parts)
    ts.save(tmp_path / "new", **parts)
    outcomes = [train(**parts)]
    ts.load(tmp_path / "new", **again)
    for outcome in [*outcomes, train(**again)]:
        ts.tree_map(lambda a, b: assert_allclose(a, b, rtol=1e-12), outcome, wanted)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_takes_its_rate_from_the_saved_optimiser(schedule):
    scheduler = build("SGD", schedule)["scheduler"]
    ts.load(file("SGD", schedule), scheduler=scheduler)
    assert scheduler.get_last_lr() == [ts.load(file(schedule))]


@pytest.mark.parametrize("schedule", ["StepLR", "CosineAnnealingLR"])
def test_a_schedule_that_was_saved_alone(schedule):
    scheduler = build("SGD", schedule)["scheduler"]
    for _ in range(2):
        rate = ts.load(file(schedule), scheduler=scheduler)
        assert scheduler.get_last_lr() == [pytest.approx(rate)]


def test_a_rate_that_the_file_cannot_give():
    scheduler = build("SGD", "ReduceLROnPlateau")["scheduler"]
    with pytest.warns(UserWarning, match="without its learning rates"):
        ts.load(file("ReduceLROnPlateau"), scheduler=scheduler)
    assert scheduler.last_epoch == 4


def test_reordered_layers_are_refused_only_with_the_optimiser():
    parts = build(order="ca")
    with pytest.raises(ValueError, match="another order"):
        ts.load(file("Adam", "StepLR"), **parts)
    assert not parts["optimizer"].state
    ts.load(file("Adam", "StepLR"), parts["model"])


def test_a_plain_tensor_was_not_among_the_parameters():
    parts = with_a_plain_tensor()
    wanted, state = ts.load(file("plain"), **parts), parts["optimizer"].state
    np.testing.assert_equal(state[parts["model"].c.W], wanted)
    assert len(state) == 4 and parts["model"].a.gain not in state


def test_numpy_attributes_were_not_saved():
    model = Pair()
    model.reservoir, before = np.zeros(2), model.a.W.tolist()
    with pytest.warns(UserWarning, match="reservoir"):
        ts.load(file("reservoir"), model)
    assert model.reservoir.tolist() == [0, 0] and model.a.W.tolist() != before
