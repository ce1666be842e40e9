import itertools

import numpy as np
import pytest

from tests.viz.reading import GRAPHS
from tinygrad_seq.viz.figure import Figure
from tinygrad_seq.viz.layout import lay_out_tiles
from tinygrad_seq.viz.names import Names
from tinygrad_seq.viz.python_names import Namespace
from tinygrad_seq.viz.routing import arrange
from tinygrad_seq.viz.run import watch


def figure_of(name):
    with np.errstate(all="ignore"):
        run = watch(GRAPHS[name](), None)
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
