"""Coordinates within a tile.

Steps with the same structure are laid out once, so that they look alike, and a picture of many
steps costs no more than a picture of one.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np

from tinygrad_seq.autograd.nodes import FunctionNode
from tinygrad_seq.viz.figure import Figure, Tile
from tinygrad_seq.viz.graphviz import Layout, run_graphviz
from tinygrad_seq.viz.markup import ARROW, Point, toward

PADDING = 12.0  # between a step's frame and its nodes
HEADER = 36.0  # for the step's title, and a wire under it
FOLD_WIDTH = 116.0
FOLD_HEIGHT = 190.0
NARROWEST_STEP = 96.0
NARROWEST_PADDED_STEP = 160.0  # its title also says which rows

# Graphviz knows nothing of the wires, and its result depends on the order of its input. So a small
# tile is laid out from several orders, and the tidiest is kept.
TRIES = 24
MOST_BOXES_TO_RETRY = 100
WANDER_PER_FAULT = 100.0  # links that wander this far are as bad as a crossing
MOST_ADDED_ROOM = 48.0
ORDERED = ("subtract", "divide", "matmul", "tensor_power", "concatenate")


def lay_out_tiles(figure: Figure) -> None:
    """Give each tile a size, and its boxes and links their places within it."""
    for tile in figure.tiles.values():
        if tile.block.folded:
            tile.width, tile.height = FOLD_WIDTH, FOLD_HEIGHT
    state = [wire for wire in figure.wires if wire.is_state]
    sides = {wire.start: 1 for wire in state} | {wire.end: -1 for wire in state}

    for group in _alike([tile for tile in figure.tiles.values() if not tile.block.folded]):
        wanted = {}  # for the boxes that the state passes, the side that should be free
        for index, boxes in enumerate(zip(*(tile.boxes.values() for tile in group))):
            width, height = max(box.width for box in boxes), max(box.height for box in boxes)
            for box in boxes:
                box.width, box.height = width, height
                if box in sides:
                    wanted[index] = sides[box]
        layout = _with_room(group[0], _tidiest(group[0], wanted))
        for tile in group:
            reverse = tile.block.loop is not None and tile.block.loop.reverse
            _place(tile, layout.mirrored() if reverse else layout)


def _alike(tiles: list[Tile]) -> list[list[Tile]]:
    """The tiles that can share a layout, which is that of the first in each group.

    Often only the last step has a result that leaves the loop. The others leave its exit unused.
    """
    groups: list[list[Tile]] = []
    by_structure: dict[Hashable, list[Tile]] = {}
    for tile in sorted(tiles, key=lambda tile: -len(tile.boxes)):
        if _structure(tile) not in by_structure:
            groups.append([])
            exits = sum(box.rank == "max" for box in tile.boxes.values()) if tile.block.loop else 0
            for unused in range(exits + 1):
                by_structure.setdefault(_structure(tile, unused), groups[-1])
        by_structure[_structure(tile)].append(tile)
    return groups


def _structure(tile: Tile, unused_exits: int = 0) -> tuple[Any, ...]:
    """What decides the layout. The exits are a tile's last boxes, on its last links."""
    boxes = tuple((type(box.subject), box.rank) for box in tile.boxes.values())
    links = tuple(tile.numbered_links())
    end = -unused_exits or None
    return tile.sideways, tile.block.loop is None, boxes[:end], links[:end]


def _tidiest(tile: Tile, wanted: dict[int, int]) -> Layout:
    if len(tile.boxes) > MOST_BOXES_TO_RETRY:
        return run_graphviz(tile, 0)
    scored = []
    for attempt in range(TRIES):
        layout = run_graphviz(tile, attempt)
        crossings = _crossings(layout)
        for each in [layout] if tile.sideways else [layout, layout.mirrored()]:
            faults = crossings + 2 * _in_the_way(each, wanted) + 0.2 * _swapped(tile, each)
            scored.append((faults + _wandering(tile, each) / WANDER_PER_FAULT, faults, each))
        if min(faults for _, faults, _ in scored) == 0:
            break
    return min(scored, key=lambda each: each[0])[2]


def _with_room(tile: Tile, layout: Layout) -> Layout:
    """Widen each gap between ranks in which links run far across, where they would graze nodes."""
    across, along = (1, 0) if tile.sideways else (0, 1)
    reach: dict[float, float] = {}  # of each rank's boxes, from its centre line
    for box, centre in zip(tile.boxes.values(), layout.centres):
        rank = round(centre[along])
        reach[rank] = max(reach.get(rank, 0), (box.width, box.height)[along] / 2)
    ranks = sorted(reach)
    travel = np.zeros(len(ranks))
    for curve in layout.curves:
        points = np.array(_outline(curve))
        passing = np.interp(ranks, np.maximum.accumulate(points[:, along]), points[:, across])
        travel[1:] = np.maximum(travel[1:], np.abs(np.diff(passing)))
    shifts = np.cumsum(np.clip(0.45 * travel - 16, 0, MOST_ADDED_ROOM))
    borders = [rank + side * reach[rank] for rank in ranks for side in (-1, 1)]

    def moved(point: Point) -> Point:
        shift = float(np.interp(point[along], borders, shifts.repeat(2)))
        return (point[0] + shift, point[1]) if tile.sideways else (point[0], point[1] + shift)

    return layout.mapped(moved, *moved((layout.width, layout.height)))


def _crossings(layout: Layout) -> int:
    """How often links cross."""
    pieces = [piece for curve in layout.curves for piece in itertools.pairwise(_outline(curve))]
    start, end = np.reshape(pieces, (-1, 2, 2)).transpose(1, 0, 2)
    along = (end - start)[:, None]

    def side(points: np.ndarray) -> np.ndarray:
        offset = points[None] - start[:, None]
        return along[..., 0] * offset[..., 1] - along[..., 1] * offset[..., 0]

    straddles = side(start) * side(end) < 0
    return int(np.triu(straddles & straddles.T, 2).sum())


def _outline(curve: list[Point]) -> list[Point]:
    """A spline as straight pieces: its ends, and two points of each of its cubic segments."""
    points = [curve[0]]
    for a, b, c, d in zip(curve[::3], curve[1::3], curve[2::3], curve[3::3]):
        for p, q, r, s in ((a, b, c, d), (d, c, b, a)):  # a quarter of the way from each end
            x = (27 * p[0] + 27 * q[0] + 9 * r[0] + s[0]) / 64
            points.append((x, (27 * p[1] + 27 * q[1] + 9 * r[1] + s[1]) / 64))
    return [*points, curve[-1]]


def _in_the_way(layout: Layout, wanted: dict[int, int]) -> int:
    """How many boxes stand between the state and the border that it should use."""
    return sum(
        abs(y - layout.centres[index][1]) < 1 and side * x > side * layout.centres[index][0]
        for index, side in wanted.items()
        for x, y in layout.centres
    )


def _swapped(tile: Tile, layout: Layout) -> int:
    """How many operations such as `a − b` have b where one would look for a."""
    arrivals: dict[FunctionNode, list[float]] = {}
    for (_, head, _), curve in zip(tile.links, layout.curves):
        if isinstance(head.subject, FunctionNode) and head.subject.name in ORDERED:
            arrivals.setdefault(head.subject, []).append(curve[-1][tile.sideways])
    return sum(places != sorted(places) for places in arrivals.values())


def _wandering(tile: Tile, layout: Layout) -> float:
    """How far the links run across the direction of flow."""
    pieces = (piece for curve in layout.curves for piece in itertools.pairwise(_outline(curve)))
    return sum(abs(end[tile.sideways] - start[tile.sideways]) for start, end in pieces)


def _place(tile: Tile, layout: Layout) -> None:
    framed = tile.block.loop is not None
    is_padded = tile.block.loop is not None and tile.block.loop.mask is not None
    narrowest = NARROWEST_PADDED_STEP if is_padded else NARROWEST_STEP
    tile.width = max(layout.width + 2 * PADDING, narrowest) if framed else layout.width
    tile.height = layout.height + HEADER + PADDING if framed else layout.height
    left, top = (tile.width - layout.width) / 2, HEADER if framed else 0
    for box, (x, y) in zip(tile.boxes.values(), layout.centres):
        box.x, box.y = left + x, top + y
    for (tail, head, edge), curve, tip in zip(tile.links, layout.curves, layout.tips):
        edge.points = [(left + x, top + y) for x, y in curve]
        edge.tip = tip and (left + tip[0], top + tip[1])
        if edge.tip is not None:  # a widened gap may have pulled the line and its arrow apart
            edge.points[-1] = toward(edge.tip, edge.points[-1], ARROW)
        if tail.subject is None:
            edge.points[0] = tail.x, tail.y
        if head.subject is None:
            edge.points[-1] = head.x, head.y
