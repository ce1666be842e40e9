"""Tiles arranged on the page, and the wires between them.

Wires run at right angles, where there are no nodes. The state crosses the gutter between two steps.
Other values use the channel between two rows, and go round the side of any rows that they skip.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field

from tinygrad_seq.viz.figure import Box, Edge, Figure, Tile, Wire
from tinygrad_seq.viz.markup import ARROW, Point, toward

LANE = 9.0  # between parallel wires
CLEARANCE = 14.0  # between a tile and the nearest lane
MARGIN = 16.0
TITLE = 24.0  # at the left of a loop, for its title


def arrange(figure: Figure) -> None:
    """Place the tiles, which have their sizes, route the wires, and size the figure."""
    gutters: dict[tuple[int, int], list[Wire]] = {}
    for wire in figure.wires:
        if wire.is_state:
            column = min(wire.source.column, wire.target.column)
            gutters.setdefault((wire.source.row, column), []).append(wire)
    gutter = 2 * CLEARANCE + LANE * (max(map(len, gutters.values()), default=0) - 1)
    _place_across(figure, gutter)

    descending = [wire for wire in figure.wires if not wire.is_state]
    channels = _Channels(figure, descending)
    top = MARGIN
    for row, height in zip(figure.rows, channels.heights):
        tallest = max(tile.height for tile in row)
        for tile in row:
            tile.y, tile.height = top, tallest
        top += tallest + height
    figure.height = top - channels.heights[-1] + MARGIN

    for wire in descending:
        channels.route(wire)
    for wires in gutters.values():
        _route_state(wires, gutter)
    _move_into_view(figure)


def _place_across(figure: Figure, gutter: float) -> None:
    """Centre each row on x = 0. Loops over the same steps line up."""
    alike: dict[Hashable, list[list[Tile]]] = {}
    for index, row in enumerate(figure.rows):
        key = tuple(tile.block.title for tile in row) if row[0].block.loop else index
        alike.setdefault(key, []).append(row)
    for rows in alike.values():
        widths = [max(tile.width for tile in column) for column in zip(*rows)]
        left = -(sum(widths) + gutter * (len(widths) - 1)) / 2
        for width, column in zip(widths, zip(*rows)):
            for tile in column:
                _widen(tile, width)
                tile.x = left
            left += width + gutter


def _widen(tile: Tile, width: float) -> None:
    shift = (width - tile.width) / 2
    tile.width = width
    for box in tile.boxes.values():
        box.x += shift
    for _, _, edge in tile.links:
        _shift(edge, shift)


def _shift(edge: Edge, by: float) -> None:
    edge.points = [(x + by, y) for x, y in edge.points]
    edge.tip = edge.tip and (edge.tip[0] + by, edge.tip[1])


def _move_into_view(figure: Figure) -> None:
    xs = [x for wire in figure.wires for x, _ in wire.points]
    for tile in figure.tiles.values():
        xs += [tile.x - (TITLE if tile.block.loop else 0), tile.x + tile.width]
    shift = MARGIN - min(xs)
    figure.width = max(xs) + shift + MARGIN
    for tile in figure.tiles.values():
        tile.x += shift
    for wire in figure.wires:
        _shift(wire, shift)


# The state, from one step to the next


def _route_state(wires: list[Wire], gutter: float) -> None:
    source, target = wires[0].source, wires[0].target
    side = 1 if target.x > source.x else -1
    border = source.x + (source.width if side > 0 else 0)
    taken: list[set[float]] = [set(), set()]
    ends = [
        (
            _to_border(source, wire.start, side, 1, taken[0]),
            _to_border(target, wire.end, -side, -1, taken[1])[::-1],
            wire,
        )
        for wire in wires
    ]
    # Wires climb. The one that leaves highest turns first, so that those below need not cross it.
    ends.sort(key=lambda each: (each[0] or each[1])[-1][1])
    for lane, (leaving, entering, wire) in enumerate(ends):
        x = border + side * (CLEARANCE + lane * LANE)
        leaving = leaving or [(border, entering[0][1])]
        entering = entering or [(border + side * gutter, leaving[-1][1])]
        _finish(wire, [*leaving, (x, leaving[-1][1]), (x, entering[0][1]), *entering], True)


def _to_border(
    tile: Tile, box: Box | None, side: int, vertical: int, taken: set[float]
) -> list[Point]:
    """A way from `box` to the left or right border: level if it is free, or else between ranks."""
    if box is None:
        return []
    border = tile.x + (tile.width if side > 0 else 0)
    rank = [other for other in tile.boxes.values() if abs(other.y - box.y) < 1 and other.subject]
    if all(side * other.x <= side * box.x for other in rank):
        return [(tile.x + box.x + side * box.width / 2, tile.y + box.y), (border, tile.y + box.y)]
    y = box.y + vertical * (max(other.height for other in rank) / 2 + (11 if vertical < 0 else 5))
    while y in taken:
        y += 3.5
    taken.add(y)
    # An output leaves off centre, where the ellipse is 0.8 as tall, clear of its own links.
    x, reach = (box.x + side * 0.3 * box.width, 0.4) if vertical > 0 else (box.x, 0.5)
    way = [(x, box.y + vertical * reach * box.height), (x, y)]
    return [*((tile.x + x, tile.y + y) for x, y in way), (border, tile.y + y)]


def _finish(wire: Wire, points: list[Point], arrow: bool) -> None:
    points = [point for point, _ in itertools.groupby(points)]
    if arrow:
        wire.tip, points[-1] = points[-1], toward(points[-1], points[-2], ARROW)
    wire.points = points


# Values that go down to a later row


@dataclass(eq=False)
class _Net:
    """Wires that share a lane of a channel, because they share an end."""

    above: list[float] = field(default_factory=list)  # where they come down into the lane
    below: list[float] = field(default_factory=list)  # and where they leave it
    lane: int = 0

    def span(self) -> tuple[float, float]:
        return min(self.above + self.below), max(self.above + self.below)

    def crossings_over(self, other: _Net) -> int:
        """How many crossings it costs to run above `other`."""
        (left, right), (other_left, other_right) = self.span(), other.span()
        mine = sum(other_left < x < other_right for x in set(self.below))
        # Two wires on one vertical would merge, which is worse than a crossing.
        merged = sum(abs(x - y) < 3 for x in self.below for y in other.above)
        return mine + sum(left < x < right for x in set(other.above)) + 100 * merged


class _Channels:
    """The lanes under each row, and those at the sides of the page."""

    def __init__(self, figure: Figure, wires: list[Wire]) -> None:
        self.rows = figure.rows
        self._sides: dict[Hashable, tuple[float, int, int]] = {}
        self._nets: list[dict[Hashable, _Net]] = [{} for _ in figure.rows]
        self._ways: dict[Wire, list[tuple[int, _Net, float, float]]] = {}
        joining = [wire.end for wire in wires if wire.end is not None]
        for wire in wires:
            origin = wire.source, wire.start
            shared = wire.end if joining.count(wire.end) > 1 else origin  # type: ignore[arg-type]
            start, end = _outside(wire.source, wire.start, 1), _outside(wire.target, wire.end, -1)
            first, last = wire.source.row, wire.target.row - 1
            if first == last:
                legs = [(first, shared, start, end)]
            else:
                side = self._side((shared, first, last), first + 1, last, start + end)
                legs = [(first, (shared, last), start, side), (last, shared, side, end)]
            self._ways[wire] = []
            for channel, key, above, below in legs:
                net = self._nets[channel].setdefault(key, _Net())
                net.above.append(above)
                net.below.append(below)
                self._ways[wire].append((channel, net, above, below))
        lanes = [_assign_lanes(list(nets.values())) for nets in self._nets]
        self.heights = [2 * CLEARANCE + LANE * max(count - 1, 0) for count in lanes]

    def _side(self, key: Hashable, first: int, last: int, leaning: float) -> float:
        """A free vertical beside the rows from `first` to `last`."""
        if key not in self._sides:
            sign = -1 if leaning < -1 else 1
            tiles = [tile for row in self.rows[first : last + 1] for tile in row]
            reach = max(-tile.x + (TITLE if sign < 0 else 0) + _turning(tile) for tile in tiles)
            x = sign * (reach + CLEARANCE)
            near = [at for at, a, b in self._sides.values() if a <= last + 1 and first <= b + 1]
            while any(abs(x - at) < LANE - 1 for at in near):
                x += sign * LANE
            self._sides[key] = x, first, last
        return self._sides[key][0]

    def route(self, wire: Wire) -> None:
        points = _stub(wire.source, wire.start, 1)
        for channel, net, above, below in self._ways[wire]:
            tile = self.rows[channel][0]
            y = tile.y + tile.height + CLEARANCE + net.lane * LANE
            points += [(above, y), (below, y)]
        points += _stub(wire.target, wire.end, -1)[::-1]
        _finish(wire, points, wire.end is None or wire.end.subject is not None)


def _assign_lanes(nets: list[_Net]) -> int:
    """Put each net in a lane, in an order with few crossings. Return the number of lanes."""
    placed: list[_Net] = []
    while nets:
        net = min(nets, key=lambda a: sum(a.crossings_over(b) - b.crossings_over(a) for b in nets))
        nets.remove(net)
        left, right = net.span()
        touching = [o for o in placed if o.span()[0] - LANE < right and left < o.span()[1] + LANE]
        net.lane = max((other.lane + 1 for other in touching), default=0)
        placed.append(net)
    return max((net.lane + 1 for net in placed), default=0)


def _turning(tile: Tile) -> float:
    """The room beside a sideways tile for wires to turn into its ports."""
    return LANE * sum(1 for box in tile.boxes.values() if box.rank) if tile.sideways else 0


def _outside(tile: Tile, box: Box | None, direction: int) -> float:
    """The x at which a wire runs down from `box` (direction 1) or down to it (-1)."""
    if box is None:
        return tile.x + tile.width / 2
    if not tile.sideways:
        return tile.x + box.x
    ports = [other for other in tile.boxes.values() if other.rank == box.rank]
    inner = sum(direction * other.y > direction * box.y for other in ports)
    return tile.x + (tile.width if direction > 0 else 0) + direction * LANE * (inner + 1)


def _stub(tile: Tile, box: Box | None, direction: int) -> list[Point]:
    """The way from `box` to that vertical."""
    x = _outside(tile, box, direction)
    if box is None:
        return [(x, tile.y + (tile.height if direction > 0 else 0))]
    y = tile.y + box.y + (direction * box.height / 2 if box.subject else 0)
    return [(tile.x + box.x, y), (x, y)]
