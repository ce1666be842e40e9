"""Coordinates within a tile, from Graphviz.

Graphviz sees numbers and sizes only, never a name. Steps with the same structure are laid out once,
so that they look alike, and a picture of many steps costs no more than a picture of one.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from tinygrad_seq.autograd.nodes import FunctionNode
from tinygrad_seq.viz.figure import Point, Tile

POINTS_PER_INCH = 72
PADDING = 12.0  # between a step's frame and its nodes
HEADER = 26.0  # for the step's title
FOLD_WIDTH = 104.0
NARROWEST_STEP = 96.0


def lay_out_tiles(tiles: Iterable[Tile]) -> None:
    """Give each tile a size, and its boxes and links their places within it."""
    alike: dict[Hashable, list[Tile]] = {}
    for tile in tiles:
        if tile.block.folded:
            tile.width, tile.height = FOLD_WIDTH, 4 * HEADER
        else:
            alike.setdefault(_structure(tile), []).append(tile)
    for group in alike.values():
        for boxes in zip(*(tile.boxes.values() for tile in group)):
            width, height = max(box.width for box in boxes), max(box.height for box in boxes)
            for box in boxes:
                box.width, box.height = width, height
        graph = _graphviz(_dot(group[0]))
        for tile in group:
            _place(tile, graph)


def _structure(tile: Tile) -> Hashable:
    numbers = {box: index for index, box in enumerate(tile.boxes.values())}
    boxes = tuple((type(box.subject), box.rank) for box in numbers)
    links = tuple((numbers[tail], numbers[head]) for tail, head, _ in tile.links)
    return tile.sideways, tile.block.loop is None, boxes, links


def _dot(tile: Tile) -> str:
    numbers = {box: index for index, box in enumerate(tile.boxes.values())}
    direction, between_ranks = ("LR", 0.3) if tile.sideways else ("TB", 0.22)
    lines = [
        f"graph [rankdir={direction} ranksep={between_ranks} nodesep=0.17 nslimit=8 nslimit1=8]",
        'node [fixedsize=true label=""]',
        "edge [arrowsize=0.55]",
    ]
    for box, index in numbers.items():
        shape = "box" if isinstance(box.subject, FunctionNode) else "ellipse"
        width, height = box.width / POINTS_PER_INCH, box.height / POINTS_PER_INCH
        lines.append(f"{index} [shape={shape} width={width:.4f} height={height:.4f}]")
        if box.rank:
            lines.append(f"{{rank={box.rank}; {index}}}")
    for index, (tail, head, _) in enumerate(tile.links):
        # An operation sits straight above its result.
        weight = 8 if isinstance(tail.subject, FunctionNode) else 1
        arrow = "normal" if head.subject else "none"
        lines.append(
            f"{numbers[tail]} -> {numbers[head]} [id={index} weight={weight} arrowhead={arrow}]"
        )
    return "digraph {\n" + "\n".join(lines) + "\n}"


def _graphviz(dot: str) -> Any:
    try:
        import pygraphviz
    except ImportError as error:
        raise ImportError(
            'pictures need pygraphviz. In a clone of tinygrad_seq, run: pip install ".[viz]"'
        ) from error
    graph = pygraphviz.AGraph(string=dot, strict=False, directed=True)
    graph.layout("dot")
    return graph


def _place(tile: Tile, graph: Any) -> None:
    _, _, width, height = map(float, graph.graph_attr["bb"].split(","))
    framed = tile.block.loop is not None
    tile.width = max(width + 2 * PADDING, NARROWEST_STEP) if framed else width
    tile.height = height + HEADER + PADDING if framed else height
    left, top = (tile.width - width) / 2, HEADER if framed else 0

    def point(text: str) -> Point:
        x, y = text.split(",")[-2:]
        return left + float(x), top + height - float(y)  # Graphviz's y runs upward

    for index, box in enumerate(tile.boxes.values()):
        box.x, box.y = point(graph.get_node(index).attr["pos"])
    for drawn in graph.edges():
        tail, head, edge = tile.links[int(drawn.attr["id"])]
        parts = drawn.attr["pos"].split()
        edge.points = [point(part) for part in parts if not part.startswith("e,")]
        edge.tip = next((point(part) for part in parts if part.startswith("e,")), None)
        if tail.subject is None:
            edge.points[0] = tail.x, tail.y
        if head.subject is None:
            edge.points[-1] = head.x, head.y
