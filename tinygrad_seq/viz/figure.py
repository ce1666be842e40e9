"""What a picture holds, before it has coordinates.

Each block is a tile of boxes and links. A tile has its own copy of every leaf that it reads, so a
shared weight needs no edges across the page. Computed values travel between tiles on wires.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.viz.arrays import norm, real_part
from tinygrad_seq.viz.gate import Gate, drawn_inputs, timeless
from tinygrad_seq.viz.markup import SMALL_FONT, Point, shortened, text_width
from tinygrad_seq.viz.names import Names
from tinygrad_seq.viz.notation import number, shape_text, symbol
from tinygrad_seq.viz.run import Run
from tinygrad_seq.viz.timeline import Block, rows_of

LONGEST_COLUMN = 3  # more operations than this between loops run from left to right


@dataclass(eq=False)
class Box:
    """A node of the picture. A port, where a wire meets a tile's border, has no subject."""

    subject: Variable | FunctionNode | None = None
    label: str = ""
    value: str = ""  # follows the label of a scalar
    detail: str = ""  # a second line: a scalar's gradient, or an array's shape, or its NaN
    width: float = 1
    height: float = 1
    is_copy: bool = False  # of a value that another tile computed
    rank: str = ""  # "min" or "max" pins it to the tile's first or last rank
    x: float = 0  # of the centre, within the tile
    y: float = 0


@dataclass(eq=False)
class Edge:
    """A line along which values go forward and gradients come back.

    Attributes:
        actors: the numbers of the operations that it takes part in.
        grads: the gradients that it carries, by variable.
    """

    actors: set[int] = field(default_factory=set)
    grads: dict[Variable, Any] = field(default_factory=dict)
    points: list[Point] = field(default_factory=list)
    tip: Point | None = None  # of its arrow

    def carry(self, actor: int, variable: Variable, grad: Any) -> None:
        self.actors.add(actor)
        if grad is not None:
            self.grads[variable] = self.grads[variable] + grad if variable in self.grads else grad

    def size(self) -> float | None:
        """The norm of its gradient, if it carries one."""
        return norm(*self.grads.values()) if self.grads else None


@dataclass(eq=False)
class Tile:
    block: Block
    row: int
    column: int
    boxes: dict[Hashable, Box] = field(default_factory=dict)
    links: list[tuple[Box, Box, Edge]] = field(default_factory=list)
    sideways: bool = False
    x: float = 0  # of the top left corner
    y: float = 0
    width: float = 0
    height: float = 0

    def numbered_links(self) -> list[tuple[int, int]]:
        """Each link's ends, as positions among the boxes."""
        numbers = {box: index for index, box in enumerate(self.boxes.values())}
        return [(numbers[tail], numbers[head]) for tail, head, _ in self.links]


@dataclass(eq=False)
class Wire(Edge):
    """An edge between tiles. At a folded tile it has no box to end on."""

    source: Any = None
    start: Box | None = None
    target: Any = None
    end: Box | None = None

    @property
    def is_state(self) -> bool:
        return self.source.row == self.target.row


class Figure:
    """The tiles and wires that show `run`."""

    def __init__(self, run: Run, names: Names, gradients: bool) -> None:
        self.run, self.names, self.gradients = run, names, gradients
        blocks = rows_of(run.blocks) or [[Block([], None, [], False)]]
        self.rows = [[Tile(b, r, c) for c, b in enumerate(row)] for r, row in enumerate(blocks)]
        self.tiles = {tile.block: tile for row in self.rows for tile in row}
        self.has_loops = any(block.loop for block in self.tiles)
        self.width = self.height = 0.0
        self._wires: dict[Hashable, Wire] = {}
        self._exits: dict[Variable, Edge] = {}

        for block in run.blocks:
            tile = self.tiles[block]
            long = len(block.nodes) > LONGEST_COLUMN or not self.has_loops
            tile.sideways = block.loop is None and long
            if block.folded:
                self._add_fold(tile)
            else:
                for node in block.nodes:
                    self._add_operation(tile, node)
        if not run.blocks:
            self._variable_box(self.rows[0][0], run.root)
        self.wires = list(self._wires.values())

    def _add_operation(self, tile: Tile, node: FunctionNode) -> None:
        actor = self.run.actors[node]
        label = self._caption(node, tile.block)
        box = tile.boxes[node] = Box(node, label, width=max(24, text_width(label) + 12), height=24)
        gathering: dict[Box, Edge] = {}
        homes = {self.run.home(variable) for variable in node.inputs}
        for index in drawn_inputs(node):
            variable, grad = node.inputs[index], self.run.sent[node][index]
            home = self.run.home(variable)
            edge = Edge()
            if home is None or home is tile.block:
                tail = self._variable_box(tile, variable)
            elif tile.block.loop is not None and variable in self.run.variables:
                tail = self._variable_box(tile, variable)
                tail.rank = "" if self.tiles[home].row == tile.row else "min"
                self._connect(variable, tile, tail, actor, grad)
            else:
                # The outputs of a loop's steps join on their way to a stack.
                joined = sum(1 for each in homes if each and each.loop is home.loop) > 1
                key = ("entry", node, home.loop) if joined else ("entry", variable)
                tail = tile.boxes.setdefault(key, Box(rank="min"))
                self._connect(variable, tile, tail, actor, grad)
                if joined and tail in gathering:
                    gathering[tail].carry(actor, variable, grad)
                    continue
                gathering[tail] = edge
            edge.carry(actor, variable, grad)
            tile.links.append((tail, box, edge))

        out, edge = self.run.output[node], Edge()
        edge.carry(actor, out, self.run.grads.get(out))
        tile.links.append((box, self._variable_box(tile, out), edge))

    def _caption(self, node: FunctionNode, block: Block) -> str:
        if not isinstance(node.operation, Gate):
            return shortened(symbol(node.operation))
        labels = [self.names.label(each, block) for each in node.inputs]
        return node.operation.caption(
            [*map(timeless, labels, node.inputs)] if block.loop else labels
        )

    def _add_fold(self, tile: Tile) -> None:
        read = dict.fromkeys(v for node in tile.block.nodes for v in node.inputs)
        tallies = self.run.sent_by_fold[tile.block]
        for variable in read:
            if variable in self.run.variables:
                home = self.run.home(variable)
                if home is not None and not home.folded:
                    grad = tallies[variable].total() if variable in tallies else None
                    self._connect(variable, tile, None, self.run.actors[tile.block], grad)

    def _connect(
        self, variable: Variable, target: Tile, end: Box | None, actor: int, grad: Any
    ) -> None:
        """Bring `variable` on a wire from the tile that computed it."""
        assert variable.creator is not None
        source = self.tiles[self.run.block_of[variable.creator]]
        if source.row == target.row and abs(source.column - target.column) > 1:
            return  # the copy's label says which step it is from
        start = source.boxes.get(variable)
        if start is not None and source.row != target.row:
            port = source.boxes.setdefault(("exit", variable), Box(rank="max"))
            if variable not in self._exits:
                self._exits[variable] = Edge()
                source.links.append((start, port, self._exits[variable]))
            self._exits[variable].carry(actor, variable, grad)
            start = port
        wire = Wire(source=source, start=start, target=target, end=end)
        self._wires.setdefault((source, start, target, end), wire).carry(actor, variable, grad)

    def _variable_box(self, tile: Tile, variable: Variable) -> Box:
        # Data is drawn beside each operation of a step that reads it, which saves long edges.
        repeated = tile.block.loop is not None and not variable.requires_grad
        key = (variable, len(tile.boxes)) if repeated and self._is_data(variable) else variable
        if key in tile.boxes:
            return tile.boxes[key]
        label = shortened(self.names.label(variable, tile.block))
        value = detail = widest = ""
        if self.names.kinds[variable] == "constant":
            pass
        elif self.run.values[variable].size == 1:
            value = f" = {number(self.run.values[variable], self.names.digits[variable])}"
            if self.gradients and variable in self.run.grads:
                detail = f"grad {number(self.run.grads[variable])}"
                widest = "grad −0.0000"  # the page shows running sums here
        elif alarm := self.alarm(variable):
            detail = alarm
        elif tile.block.loop is None:
            detail = shortened(shape_text(variable.shape))

        across = text_width(label + value)
        if detail:
            below = max(text_width(text, SMALL_FONT) for text in (detail, widest))
            width, height = max(42, 1.12 * max(across, below) + 16), 42.0
        else:
            width, height = max(24, across + (9 if len(label + value) < 3 else 14)), 24.0
        is_copy = variable.creator is not None and self.run.home(variable) is not tile.block
        tile.boxes[key] = Box(variable, label, value, detail, width, height, is_copy)
        return tile.boxes[key]

    def alarm(self, variable: Variable) -> str:
        """What is wrong with a value: "NaN", "inf" or nothing. Masks and padding are not wrong."""
        if variable not in self.run.trouble.reached or self.names.kinds[variable] == "constant":
            return ""
        real = real_part(self.run.values[variable], self.run.padding.of(variable))
        return "NaN" if np.isnan(real).any() else "inf" if np.isinf(real).any() else ""

    def _is_data(self, variable: Variable) -> bool:
        # An initial state keeps one box, as the state has in the other steps.
        is_state = variable.creator is not None or variable in self.run.initial_states
        return not (is_state or self.names.label(variable).endswith(" init"))
