import numpy as np

import tinygrad_seq as ts
from tests.viz.reading import GatedCell, Told, groups, leaf, loss_of, sequence
from tinygrad_seq import nn, viz


def kinds(page):
    return {each["name"]: each["kind"] for each in Told(page).variables}


def test_python_variables_name_their_values():
    w, x = leaf([1.0, 2.0]), np.array([3.0, 4.0])
    z = w * x + 1
    z = ts.tanh(z)
    loss = (z * z).sum().named("L")
    named = {name: kind for name, kind in kinds(viz.step_through(loss)).items() if kind != "plain"}
    assert named == {
        "w": "parameter",
        "x": "input",
        "1": "constant",
        "z": "named",
        "z′": "named",
        "L": "named",
    }


def test_a_cell_is_labelled_alike_in_every_step(compile):
    layer = nn.Recurrent(GatedCell(3, 4))
    page = viz.step_through(loss_of(layer, 3, compile=compile))
    found = kinds(page)
    assert [
        found[name] for name in ("gate.W", "candidate.b", "x[2]", "h init", "f[1]", "h[1]")
    ] == [
        *["parameter"] * 2,
        *["input"] * 2,
        *["named"] * 2,
    ]
    story = Told(page)
    assert {actor["formula"] for actor in story.operations("tanh")} == {"tanh(v9)"}
    assert story.blocks[0]["layer"] == "layer · GatedCell"
    copies = [g for g in groups(page, "variable") if g[0].text == "layer.cell.gate.W"]
    assert len(copies) == 3


def test_parameters_of_one_name_are_told_apart():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.b.named("offset")
    names = Told(viz.step_through(second(first(sequence(1)[0])))).names()
    assert {"first.W", "second.W", "b", "offset"} <= set(names)


def test_an_input_that_needs_a_gradient_is_not_a_parameter():
    x = leaf(sequence(1)[0].astype(np.float32))
    layer = nn.Linear(3, 2)
    assert kinds(viz.step_through(layer(x)))["x"] == "input"


def test_made_up_names_avoid_the_users(compile):
    u1, named = leaf(2.0), leaf(3.0, "u2")

    def step(x, h):
        v2 = (h * u1 + x).named("v1") * named
        return None, ts.tanh(v2) * 2

    _, state = ts.scan(step, np.ones(1), leaf(1.0), compile=compile)
    story = Told(viz.step_through(ts.exp(state * u1) + leaf(4.0, "p1")))
    assert [actor["label"] for actor in story.actors if actor["label"] != "state"] == [
        *("v3", "v1", "v2", "v4", "v5"),
        *("u3", "u4", "u5"),
    ]
    assert len(set(story.names())) == len(story.names())
