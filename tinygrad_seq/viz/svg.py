"""The figure as SVG. There are no ids in it, so any number of pictures can share a page."""

from __future__ import annotations

from typing import Any

from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.viz import style
from tinygrad_seq.viz.figure import Box, Edge, Figure, Tile, Wire
from tinygrad_seq.viz.layout import lay_out_tiles
from tinygrad_seq.viz.markup import (
    FONT,
    SMALL_FONT,
    arrow,
    curve,
    document,
    element,
    escaped,
    moved,
    rounded,
    shortened,
    text,
    text_width,
)
from tinygrad_seq.viz.notation import number
from tinygrad_seq.viz.padding import padding_note
from tinygrad_seq.viz.routing import MARGIN, TITLE, arrange
from tinygrad_seq.viz.style import ALARM, KEY_HEIGHT, MUTED, Scale, legend

CHART_HEIGHT = 48.0


class Drawing:
    """A figure, laid out and written as markup."""

    def __init__(self, figure: Figure) -> None:
        lay_out_tiles(figure)
        arrange(figure)
        self.figure, self.run, self.names = figure, figure.run, figure.names
        links = [edge for tile in figure.tiles.values() for _, _, edge in tile.links]
        self._sizes = {e: e.size() if figure.gradients else None for e in links + figure.wires}
        self._profiles = self.run.profiles if figure.gradients else {}
        folded = [size for profile in self._profiles.values() for size in profile.values()]
        self.scale = Scale([*self._sizes.values(), *folded])

        tiles = figure.tiles.values()
        # On a shared lane the shorter wire lies on top, so that each shows where it joins.
        wires = sorted(figure.wires, key=lambda wire: -abs(wire.points[0][0] - wire.points[-1][0]))
        parts = [self._frame(tile) for tile in tiles if tile.block.loop]
        parts += [self._loop_title(row) for row in figure.rows if row[0].block.loop]
        parts += [self._edge(wire, rounded(wire.points)) for wire in wires]
        self._body = "".join(parts + [self._contents(tile) for tile in tiles])

    def scene(self) -> str:
        """The graph alone, for the page."""
        return document(self._body, self.figure.width, self.figure.height, "scene")

    def key(self) -> str:
        """The legend alone, as pieces that a page can wrap."""
        return "".join(
            document(item, width, KEY_HEIGHT, "key")
            for item, width in legend(self.figure, self.scale)
        )

    def whole(self) -> str:
        """The graph above its legend, on white."""
        items = list(legend(self.figure, self.scale))
        width = max(self.figure.width, 2 * MARGIN + max(width for _, width in items), 420.0)
        lines: list[list[tuple[str, float]]] = [[]]
        for item in items:
            if sum(width for _, width in [*lines[-1], item]) > width - MARGIN:
                lines.append([])
            lines[-1].append(item)
        height = self.figure.height + KEY_HEIGHT * len(lines) + MARGIN / 2
        parts = [element("rect", class_="paper", width=width, height=height, fill="#ffffff")]
        parts.append(moved(self._body, (width - self.figure.width) / 2, 0))
        for index, line in enumerate(lines):
            x = (width - sum(width for _, width in line)) / 2
            for entry, entry_width in line:
                parts.append(moved(entry, x, self.figure.height + index * KEY_HEIGHT))
                x += entry_width
        return document("".join(parts), width, height, "scene")

    def _frame(self, tile: Tile) -> str:
        block, middle = tile.block, tile.width / 2
        outline = element(
            "rect",
            width=tile.width,
            height=tile.height,
            rx=9,
            fill="#ffffff" if block.folded else "#f5f7fa",
            stroke="#c3cad4",
            stroke_dasharray="5 4" if block.folded else None,
        )
        muted: dict[str, Any] = {"fill": MUTED, "class_": "muted"}
        if not block.folded:
            return moved(outline + _step_title(tile), tile.x, tile.y, class_="frame")
        count, y = len(block.steps), tile.height / 2 - 36
        title_size = min(FONT, FONT * (tile.width - 10) / text_width(block.title))
        texts = [
            text(block.title, middle, 14, title_size, font_weight="bold", **muted),
            text("· · ·", middle, y - 18, 20.0, font_weight="bold", **muted),
            text(f"{count:,} step{'s' * (count > 1)}", middle, y + 4, **muted),
            text("folded", middle, y + 19, **muted),
            text("click to open", middle, y - 38, class_="hint", display="none"),  # for the page
        ]
        actor = self.run.actors[block]
        content = outline + "".join(texts) + self._chart(tile, y + 36)
        return moved(content, tile.x, tile.y, class_="frame fold", data_actor=actor)

    def _chart(self, tile: Tile, top: float) -> str:
        """Bars for the state's gradient through a fold, where it would vanish or explode unseen."""
        sizes = [size for _, size in sorted(self._profiles.get(tile.block, {}).items())]
        if len(sizes) < 4:
            return ""
        pitch, floor = (tile.width - 20) / len(sizes), top + CHART_HEIGHT
        bars = [element("title", "the norm of the state's gradient, on the legend's scale")]
        for index, size in enumerate(sizes):
            height = 1 + (CHART_HEIGHT - 1) * self.scale.share(size)
            place = {"x": 10 + index * pitch, "y": floor - height, "width": 0.8 * pitch}
            colour = style.pen(self.scale.level(size))["color"]
            bars.append(element("rect", "", height=height, fill=colour, **place))
        caption = text(
            "state gradient", tile.width / 2, floor + 10, SMALL_FONT, fill=MUTED, class_="muted"
        )
        return element("g", "".join(bars) + caption, class_="chart")

    def _loop_title(self, row: list[Tile]) -> str:
        tile = row[0]
        title = self.names.loop_title(tile.block)
        if tile.block.loop is not None and tile.block.loop.reverse:
            title = f"{title} · reversed" if title else "reversed"
        if not title:
            return ""
        words = text(shortened(title, 0.9 * tile.height), 0, 0, fill=MUTED, class_="muted")
        place = f"translate({tile.x - TITLE / 2:.1f} {tile.y + tile.height / 2:.1f}) rotate(-90)"
        return element("g", element("title", escaped(title)) + words, transform=place)

    def _contents(self, tile: Tile) -> str:
        parts = [self._edge(edge, curve(edge.points)) for _, _, edge in tile.links]
        parts += [self._box(box) for box in tile.boxes.values() if box.subject]
        return moved("".join(parts), tile.x, tile.y) if parts else ""

    def _edge(self, edge: Edge, path: str) -> str:
        size = self._sizes[edge]
        level = self.scale.level(size)
        parts = [] if size is None else [element("title", f"gradient norm {number(size)}")]
        if isinstance(edge, Wire) and edge.is_state:
            parts.append(style.state_band(path))
        parts.append(element("path", class_="line", d=path, fill="none", stroke="currentColor"))
        if edge.tip is not None:
            parts.append(arrow(edge.points[-1], edge.tip))
        actors = " ".join(map(str, sorted(edge.actors)))
        classes = f"edge size-{level}"
        return element("g", "".join(parts), class_=classes, data_actors=actors, **style.pen(level))

    def _box(self, box: Box) -> str:
        subject = box.subject
        if isinstance(subject, FunctionNode):
            size = 15.0 if len(box.label) == 1 else FONT
            content = element("title", escaped(subject.name))
            content += style.shape("function", box.width, box.height) + text(box.label, 0, 0, size)
            actor = self.run.actors[subject]
            return moved(content, box.x, box.y, class_="node function", data_actor=actor)

        assert isinstance(subject, Variable)
        kind, name = self.names.kinds[subject], self.names.label(subject)
        path = self.names.paths.get(subject, name)
        parts = [element("title", escaped(path if path.endswith(name) else f"{name} ({path})"))]
        parts.append(style.shape(kind, box.width, box.height, box.is_copy))
        look = {"fill": MUTED, "class_": "label muted"} if kind == "plain" else {"class_": "label"}
        value = element("tspan", escaped(box.value), class_="value") if box.value else ""
        parts.append(text(box.label, 0, -6.0 if box.detail else 0, FONT, value, **look))
        alarm = self._alarm(subject, box)
        if box.detail and (box.value or not alarm):
            role = "gradient" if box.value else "muted"
            colour = "#b45309" if role == "gradient" else MUTED
            parts.append(text(box.detail, 0, 8, SMALL_FONT, fill=colour, class_=role))
        parts.append(alarm)
        index = self.run.variables[subject]
        classes = f"node variable {kind}"
        return moved("".join(parts), box.x, box.y, class_=classes, data_variable=index)

    def _alarm(self, variable: Variable, box: Box) -> str:
        """A ring around a value that is not finite, and a tag in place of an array's shape."""
        if not self.figure.alarm(variable):
            return ""
        pen: dict[str, Any] = {"fill": "none", "stroke": ALARM, "stroke_width": 3.5}
        ring = element("ellipse", rx=box.width / 2, ry=box.height / 2, **pen)
        tag = element("rect", x=-13, y=2, width=26, height=12, rx=3, fill=ALARM)
        tag += text(box.detail, 0, 8, SMALL_FONT, fill="#ffffff", font_weight="bold")
        return element("g", ring + ("" if box.value else tag), class_="alarm")


def _step_title(tile: Tile) -> str:
    """A step's title and its padding, at the leftmost place that no wire comes down through."""
    block = tile.block
    note = padding_note(block.loop, block.steps)
    width = text_width(block.title) + text_width(note and f"  {note}", SMALL_FONT)
    wires = [box.x for box in tile.boxes.values() if box.rank == "min"]
    places = [10, *(x + 8 for x in sorted(wires))]
    free = (x for x in places if not any(x - 4 <= wire <= x + width + 4 for wire in wires))
    x = max(2.0, min(next(free), tile.width - width - 2))
    parts = element("tspan", escaped(block.title), class_="title", font_weight="bold")
    parts += element(
        "tspan", note, class_="padded", dx=7, font_size=SMALL_FONT, font_style="italic"
    )
    return text("", x, 14, FONT, parts, fill=MUTED, class_="muted", text_anchor="start")
