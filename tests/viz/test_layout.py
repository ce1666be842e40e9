import itertools

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.viz.reading import GRAPHS, GatedCell, leaf, sequence
from tinygrad_seq import nn
from tinygrad_seq.viz.figure import Figure
from tinygrad_seq.viz.layout import lay_out_tiles
from tinygrad_seq.viz.names import Names
from tinygrad_seq.viz.python_names import Namespace
from tinygrad_seq.viz.routing import arrange
from tinygrad_seq.viz.run import watch


def figure_of(name):
    return laid_out(GRAPHS[name]())


def laid_out(y):
    with np.errstate(all="ignore"):
        run = watch(y, None)
    figure = Figure(run, Names(run, Namespace({})), True)
    lay_out_tiles(figure)
    arrange(figure)
    return figure


@pytest.mark.parametrize("name", GRAPHS)
def test_nodes_are_apart_and_wires_go_round_them(name):
    figure = figure_of(name)
    boxes = [(t, box) for t in figure.tiles.values() for box in t.boxes.values() if box.subject]
    centres = np.array([(tile.x + box.x, tile.y + box.y) for tile, box in boxes])
    halves = np.array([(box.width / 2, box.height / 2) for _, box in boxes])
    low, high = centres - halves, centres + halves
    assert (low >= 0).all() and (high <= (figure.width, figure.height)).all()
    overlapping = ((low[:, None] < high) & (low < high[:, None])).all(-1)
    assert overlapping.sum() == len(boxes)

    for wire in figure.wires:
        others = np.array([box not in (wire.start, wire.end) for _, box in boxes])
        for ends in map(np.array, itertools.pairwise(wire.points)):
            assert np.isclose(*ends).any(), "a wire runs level or upright"
            assert not ((ends.min(0) < high) & (low < ends.max(0))).all(-1)[others].any()


def test_time_runs_right_layers_stack_and_the_state_follows_its_direction():
    figure = figure_of("bidirectional")
    loops = [row for row in figure.rows if row[0].block.loop]
    assert [row[0].block.loop.reverse for row in loops] == [False, True, False, True]
    assert all(a[0].y + a[0].height < b[0].y for a, b in itertools.pairwise(loops))
    for row in loops:
        assert [tile.block.steps[0] for tile in row] == [0, 1, 2, 5, 6]
        assert [tile.x for tile in row] == sorted(tile.x for tile in loops[0])
        state = [wire for wire in figure.wires if wire.is_state and wire.source in row]
        assert len(state) == 2 * 4
        assert {wire.tip[0] < wire.points[0][0] for wire in state} == {row[0].block.loop.reverse}


@pytest.mark.parametrize("make", [GatedCell, nn.LSTMCell])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_first_and_last_steps_look_like_the_others(make, reverse):
    _, state = nn.Recurrent(make(3, 4))(sequence(3), reverse=reverse, compile=True)
    figure = laid_out((state[0] if isinstance(state, tuple) else state).sum())
    first, middle, last = (
        [(type(box.subject), box.x, box.y) for box in tile.boxes.values() if box.subject]
        for tile in figure.rows[0]
    )
    assert first == middle == last


def test_showing_the_first_step_whole_invents_no_gradient():
    w = leaf(2.0)
    _, h = ts.scan(lambda _, h: (None, ts.sqrt(h) + w), None, 0.0, steps=2, compile=True)
    run = watch(h, None)
    assert [node.name for node in run.shown] == ["sqrt", "add"] * 2
    assert run.sent[run.shown[0]] == [None]  # it would be infinite
    assert list(run.leaf_grads.values()) == [ts.grad(h, w).item()]
