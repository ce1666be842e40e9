"""One run of Graphviz on one tile. It sees numbers and sizes only, never a name."""

from __future__ import annotations

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tinygrad_seq.autograd.nodes import FunctionNode
from tinygrad_seq.viz.figure import Tile
from tinygrad_seq.viz.markup import Point

POINTS_PER_INCH = 72


@dataclass
class Layout:
    """The places of a tile's boxes and links, in their order, from the top left corner."""

    width: float
    height: float
    centres: list[Point]
    curves: list[list[Point]]
    tips: list[Point | None]

    def mapped(self, move: Callable[[Point], Point], width: float, height: float) -> Layout:
        """This layout with every point moved, and a new size."""
        curves = [[*map(move, curve)] for curve in self.curves]
        tips = [tip and move(tip) for tip in self.tips]
        return Layout(width, height, [*map(move, self.centres)], curves, tips)

    def mirrored(self) -> Layout:
        return self.mapped(lambda point: (self.width - point[0], point[1]), self.width, self.height)


def _dot(tile: Tile, attempt: int) -> str:
    boxes = list(tile.boxes.values())
    links = tile.numbered_links()
    # Graphviz keeps a group's links straight and uncrossed: here, an operation and its result.
    groups = {head: tail for tail, head in links if isinstance(boxes[tail].subject, FunctionNode)}
    nodes, edges = [], []
    for index, box in enumerate(boxes):
        shape = "box" if isinstance(box.subject, FunctionNode) else "ellipse"
        width, height = box.width / POINTS_PER_INCH, box.height / POINTS_PER_INCH
        size = f"width={width:.4f} height={height:.4f}"
        node = f"{index} [shape={shape} {size} group={groups.get(index, index)}]"
        nodes.append(f"{{rank={box.rank}; {node}}}" if box.rank else node)
    for index, (tail, head) in enumerate(links):
        weight = 3 if tail in groups else 1  # chains bend less than a leaf's link
        arrow = "normal" if boxes[head].subject else "none"
        edges.append(f"{tail} -> {head} [id={index} weight={weight} arrowhead={arrow}]")
    if attempt:
        shuffler = random.Random(attempt)
        shuffler.shuffle(nodes)
        shuffler.shuffle(edges)
    direction, between_ranks = ("LR", 0.3) if tile.sideways else ("TB", 0.22)
    defaults = [
        f"graph [rankdir={direction} ranksep={between_ranks} nodesep=0.17 nslimit=8 nslimit1=8]",
        'node [fixedsize=true label=""]',
        "edge [arrowsize=0.55]",
    ]
    return "digraph {\n" + "\n".join(defaults + nodes + edges) + "\n}"


def run_graphviz(tile: Tile, attempt: int) -> Layout:
    """Lay out `tile` from an order that `attempt` decides."""
    try:
        import pygraphviz
    except ImportError as error:
        raise ImportError(
            'pictures need pygraphviz. In a clone of tinygrad_seq, run: pip install ".[viz]"'
        ) from error
    graph = pygraphviz.AGraph(string=_dot(tile, attempt), strict=False, directed=True)
    result = json.loads(graph.draw(format="json0", prog="dot"))
    _, _, width, height = map(float, result["bb"].split(","))

    def point(text: str) -> Point:
        x, y = text.split(",")[-2:]
        return float(x), height - float(y)  # Graphviz's y runs upward

    def in_order(items: list[Any], number: str) -> list[list[str]]:
        placed = sorted((item for item in items if "pos" in item), key=lambda i: int(i[number]))
        return [item["pos"].split() for item in placed]

    centres = [point(parts[0]) for parts in in_order(result["objects"], "name")]
    splines = in_order(result.get("edges", []), "id")
    # A spline lists its arrow's tip first, after an "e".
    curves = [[point(part) for part in parts if part[0] != "e"] for parts in splines]
    tips = [point(parts[0]) if parts[0][0] == "e" else None for parts in splines]
    return Layout(width, height, centres, curves, tips)
