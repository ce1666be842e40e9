"""The figure as SVG.

Colours are plain attributes, which every SVG reader knows. The page's styles override them by class,
for the dark theme and the state of the walk. There are no ids, so pictures can share a page.
"""

from __future__ import annotations

import html
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.viz.figure import (
    FONT,
    SMALL_FONT,
    Box,
    Edge,
    Figure,
    Point,
    Tile,
    Wire,
    shortened,
    text_width,
)
from tinygrad_seq.viz.notation import number
from tinygrad_seq.viz.routing import MARGIN, TITLE

INK, MUTED, LINE, ALARM, STATE = "#1c2430", "#5d6877", "#77828f", "#d0104c", "#19a596"
FILL_AND_STROKE = {
    "parameter": ("#e6dcfb", "#6a48bd"),
    "input": ("#d5f0ea", "#1b7f72"),
    "named": ("#ffe9a8", "#a67a00"),
    "plain": ("#ffffff", "#8a94a1"),
    "constant": ("#eceff3", "#eceff3"),
    "function": ("#d6e6fb", "#3568a8"),
}
# From small gradients to large. Width grows too, so the order shows without any colour.
RAMP = ("#8fbfe6", "#5fa0e0", "#4f7fdc", "#7566d2", "#a458b8", "#cf5f7c", "#ee7a1a")
FAMILY = "'Helvetica Neue', Helvetica, Arial, 'Liberation Sans', sans-serif"
CORNER = 7.0
KEY_HEIGHT = 24.0

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def escaped(text: str) -> str:
    """`text` as markup that means that text."""
    return html.escape(_NOT_XML.sub("\ufffd", text))


def element(tag: str, content: str = "", **attributes: Any) -> str:
    """One element around `content`, which is markup already."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for name, value in attributes.items()
        if value is not None
    )
    return f"<{tag}{written}>{content}</{tag}>" if content else f"<{tag}{written}/>"


def _attribute(value: Any) -> str:
    return f"{value:.1f}".removesuffix(".0") if isinstance(value, float) else escaped(str(value))


def _text(text: str, x: float, y: float, size: float = FONT, **attributes: Any) -> str:
    """Text centred on `y`. Not every reader knows `dominant-baseline`."""
    font_size = None if size == FONT else size
    return element("text", escaped(text), x=x, y=y + 0.35 * size, font_size=font_size, **attributes)


class Scale:
    """Gradient sizes on a logarithmic scale of whole decades."""

    def __init__(self, sizes: list[float | None]) -> None:
        decades = [math.log10(size) for size in sizes if size and math.isfinite(size)] or [0.0]
        self.high = math.ceil(max(decades))
        self.low = min(math.floor(min(decades)), self.high - 2)
        self.specials = sorted({self.level(size) for size in sizes} & {"zero", "nan"})

    def level(self, size: float | None) -> str:
        if size is None:
            return "none"
        if size == 0 or not math.isfinite(size):
            return "nan" if size else "zero"
        share = (math.log10(size) - self.low) / (self.high - self.low)
        return str(min(int(share * len(RAMP)), len(RAMP) - 1))


def _pen(level: str) -> dict[str, Any]:
    if level.isdigit():
        return {"color": RAMP[int(level)], "stroke_width": 1.0 + 0.25 * int(level)}
    if level == "nan":
        return {"color": ALARM, "stroke_width": 3.0, "stroke_dasharray": "5 2"}
    dashes = "2 3" if level == "zero" else None
    return {"color": LINE, "stroke_width": 1.0, "stroke_dasharray": dashes}


class Drawing:
    """The markup of a figure that has been laid out."""

    def __init__(self, figure: Figure) -> None:
        self.figure, self.run, self.names = figure, figure.run, figure.names
        links = [edge for tile in figure.tiles.values() for _, _, edge in tile.links]
        self._sizes = {e: e.size() if figure.gradients else None for e in links + figure.wires}
        self.scale = Scale(list(self._sizes.values()))

        tiles = figure.tiles.values()
        # On a shared lane the shorter wire lies on top, so that each shows where it joins.
        wires = sorted(figure.wires, key=lambda wire: -abs(wire.points[0][0] - wire.points[-1][0]))
        parts = [self._frame(tile) for tile in tiles if tile.block.loop]
        parts += [self._loop_title(row) for row in figure.rows if row[0].block.loop]
        parts += [self._edge(wire, _rounded(wire.points)) for wire in wires]
        self._body = "".join(parts + [self._contents(tile) for tile in tiles])

    def scene(self) -> str:
        """The graph alone, for the page."""
        return _document(self._body, self.figure.width, self.figure.height, "scene")

    def key(self) -> str:
        """The legend alone, as pieces that a page can wrap."""
        return "".join(_document(item, width, KEY_HEIGHT, "key") for item, width in self._key())

    def whole(self) -> str:
        """The graph above its legend, on white."""
        items = list(self._key())
        width = max(self.figure.width, 2 * MARGIN + max(width for _, width in items), 420.0)
        lines: list[list[tuple[str, float]]] = [[]]
        for item in items:
            if sum(width for _, width in [*lines[-1], item]) > width - MARGIN:
                lines.append([])
            lines[-1].append(item)
        height = self.figure.height + KEY_HEIGHT * len(lines) + MARGIN / 2
        parts = [element("rect", class_="paper", width=width, height=height, fill="#ffffff")]
        parts.append(_moved(self._body, (width - self.figure.width) / 2, 0))
        for index, line in enumerate(lines):
            x = (width - sum(width for _, width in line)) / 2
            for item, item_width in line:
                parts.append(_moved(item, x, self.figure.height + index * KEY_HEIGHT))
                x += item_width
        return _document("".join(parts), width, height, "scene")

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
        muted = {"fill": MUTED, "class_": "muted"}
        if not block.folded:
            title = _text(block.title, _title_x(tile), 14, font_weight="bold", **muted)
            return _moved(outline + title, tile.x, tile.y, class_="frame")
        count, y = len(block.steps), tile.height / 2
        title_size = min(FONT, FONT * (tile.width - 10) / text_width(block.title))
        texts = [
            _text(block.title, middle, 14, title_size, font_weight="bold", **muted),
            _text("· · ·", middle, y - 18, 20.0, font_weight="bold", **muted),
            _text(f"{count:,} step{'s' * (count > 1)}", middle, y + 4, **muted),
            _text("folded", middle, y + 19, **muted),
        ]
        actor = self.run.actors[block]
        content = outline + "".join(texts)
        return _moved(content, tile.x, tile.y, class_="frame fold", data_actor=actor)

    def _loop_title(self, row: list[Tile]) -> str:
        tile = row[0]
        title = self.names.loop_title(next((t for t in row if not t.block.folded), tile).block)
        if tile.block.loop is not None and tile.block.loop.reverse:
            title = f"{title} · reversed" if title else "reversed"
        if not title:
            return ""
        text = _text(shortened(title, 0.9 * tile.height), 0, 0, fill=MUTED, class_="muted")
        place = f"translate({tile.x - TITLE / 2:.1f} {tile.y + tile.height / 2:.1f}) rotate(-90)"
        return element("g", element("title", escaped(title)) + text, transform=place)

    def _contents(self, tile: Tile) -> str:
        parts = [self._edge(edge, _curve(edge.points)) for _, _, edge in tile.links]
        parts += [self._box(box) for box in tile.boxes.values() if box.subject]
        return _moved("".join(parts), tile.x, tile.y) if parts else ""

    def _edge(self, edge: Edge, path: str) -> str:
        size = self._sizes[edge]
        level = self.scale.level(size)
        parts = [] if size is None else [element("title", f"gradient norm {number(size)}")]
        if isinstance(edge, Wire) and edge.is_state:
            parts.append(_state_band(path))
        parts.append(element("path", class_="line", d=path, fill="none", stroke="currentColor"))
        if edge.tip is not None:
            parts.append(_arrow(edge.points[-1], edge.tip))
        actors = " ".join(map(str, sorted(edge.actors)))
        classes = f"edge size-{level}"
        return element("g", "".join(parts), class_=classes, data_actors=actors, **_pen(level))

    def _box(self, box: Box) -> str:
        subject = box.subject
        if isinstance(subject, FunctionNode):
            size = 15.0 if len(box.label) == 1 else FONT
            content = element("title", escaped(subject.name))
            content += _shape("function", box.width, box.height) + _text(box.label, 0, 0, size)
            actor = self.run.actors[subject]
            return _moved(content, box.x, box.y, class_="node function", data_actor=actor)

        assert isinstance(subject, Variable)
        kind, name = self.names.kinds[subject], self.names.label(subject)
        path = self.names.paths.get(subject, name)
        parts = [element("title", escaped(path if path.endswith(name) else f"{name} ({path})"))]
        parts.append(_shape(kind, box.width, box.height, box.is_copy))
        style = {"fill": MUTED, "class_": "label muted"} if kind == "plain" else {"class_": "label"}
        parts.append(_text(box.label, 0, -6.0 if box.detail else 0, **style))
        if box.detail:
            role = "gradient" if box.detail.startswith("grad") else "muted"
            colour = "#b45309" if role == "gradient" else MUTED
            parts.append(_text(box.detail, 0, 8, SMALL_FONT, fill=colour, class_=role))
        parts.append(self._alarm(subject, box))
        index = self.run.variables[subject]
        classes = f"node variable {kind}"
        return _moved("".join(parts), box.x, box.y, class_=classes, data_variable=index)

    def _alarm(self, variable: Variable, box: Box) -> str:
        """A ring and a tag on a value that is not finite."""
        value = self.run.values[variable]
        if np.isfinite(value).all() or self.names.kinds[variable] == "constant":
            return ""
        pen = {"fill": "none", "stroke": ALARM, "stroke_width": 3}
        ring = element("ellipse", rx=box.width / 2, ry=box.height / 2, **pen)
        tag = element("rect", x=-12, y=-6, width=24, height=12, rx=3, fill=ALARM)
        word = "NaN" if np.isnan(value).any() else "inf"
        tag += _text(word, 0, 0, 9.0, fill="#ffffff", font_weight="bold")
        placed = _moved(tag, box.width / 2 - 1, -box.height / 2 - 1)
        return element("g", ring + placed, class_="alarm")

    def _key(self) -> Iterator[tuple[str, float]]:
        """The legend's entries, each with its width."""
        present = {self.names.kinds[variable] for variable in self.run.variables} | {"function"}
        words = {"named": "named value", "plain": "other value"}
        for kind in ("parameter", "input", "named", "plain", "function"):
            if kind in present:
                sample = _moved(_shape(kind, 14.0, 14.0), 8, 12, class_=f"sample {kind}")
                yield _entry(sample, 16, words.get(kind, kind))
        if any(wire.is_state for wire in self.figure.wires):
            line = element("path", d="M2 12H26", stroke=LINE)
            yield _entry(_state_band("M2 12H26") + line, 28, "state")
        if not self.figure.gradients:
            return
        lead, x = _entry("", 0, f"gradient norm {number(10.0**self.scale.low)}")
        steps = "".join(_stroke(str(n), x - 10 + 11 * n, 11) for n in range(len(RAMP)))
        high = number(10.0 ** min(self.scale.high, 308))
        yield _entry(lead + steps, x - 10 + 11 * len(RAMP), high)
        for level in self.scale.specials:
            yield _entry(_stroke(level, 1, 20), 22, "zero" if level == "zero" else "NaN or inf")
        if math.prod(self.run.root.shape) != 1:
            yield _entry("", 0, "gradients of the result's sum")


def _document(body: str, width: float, height: float, role: str) -> str:
    return element(
        "svg",
        body,
        xmlns="http://www.w3.org/2000/svg",
        class_=role,
        width=width,
        height=height,
        viewBox=f"0 0 {width:.1f} {height:.1f}",
        font_family=FAMILY,
        font_size=FONT,
        text_anchor="middle",
        fill=INK,
    )


def _moved(content: str, x: float, y: float, **attributes: Any) -> str:
    return element("g", content, transform=f"translate({x:.1f} {y:.1f})", **attributes)


def _shape(kind: str, width: float, height: float, dashed: bool = False) -> str:
    fill, stroke = FILL_AND_STROKE[kind]
    pen = {"class_": "shape", "fill": fill, "stroke": stroke}
    if kind == "function":
        return element("rect", x=-width / 2, y=-height / 2, width=width, height=height, rx=2, **pen)
    pen |= {"stroke_width": "2.2"} if kind == "parameter" else {}
    pen |= {"stroke_dasharray": "3 2"} if dashed else {}
    if width == height:
        return element("circle", r=width / 2, **pen)
    return element("ellipse", rx=width / 2, ry=height / 2, **pen)


def _entry(sample: str, room: float, words: str) -> tuple[str, float]:
    text = _text(words, room + 5.0, 12, 11.0, text_anchor="start", fill=MUTED, class_="muted")
    return sample + text, room + 5 + text_width(words, 11) + 12


def _stroke(level: str, x: float, length: float) -> str:
    pen = _pen(level)
    return element("path", d=f"M{x:.1f} 12h{length}", stroke=pen.pop("color"), **pen)


def _state_band(path: str) -> str:
    pen = {"stroke": STATE, "stroke_width": 7, "stroke_opacity": "0.22", "stroke_dasharray": "none"}
    return element("path", class_="state", d=path, fill="none", **pen)


def _title_x(tile: Tile) -> float:
    """The leftmost place for a step's title that no wire comes down through."""
    half = text_width(tile.block.title) / 2
    wires = [box.x for box in tile.boxes.values() if box.rank == "min"]
    places = [10 + half, *(x + half + 8 for x in sorted(wires))]
    free = (x for x in places if all(abs(x - wire) > half + 4 for wire in wires))
    return min(next(free), tile.width - half - 2)


def _pair(point: Point) -> str:
    return f"{point[0]:.1f} {point[1]:.1f}"


def _curve(points: list[Point]) -> str:
    return f"M{_pair(points[0])}C{' '.join(map(_pair, points[1:]))}"


def _rounded(points: list[Point]) -> str:
    """A path through `points` with round corners."""
    path = [f"M{_pair(points[0])}"]
    for (before, corner), after in zip(itertools.pairwise(points), points[2:]):
        radius = min(CORNER, math.dist(before, corner) / 2, math.dist(corner, after) / 2)
        start, end = _toward(corner, before, radius), _toward(corner, after, radius)
        path.append(f"L{_pair(start)}Q{_pair(corner)} {_pair(end)}")
    return "".join(path) + f"L{_pair(points[-1])}"


def _toward(start: Point, end: Point, distance: float) -> Point:
    share = distance / (math.dist(start, end) or 1)
    return start[0] + share * (end[0] - start[0]), start[1] + share * (end[1] - start[1])


def _arrow(base: Point, tip: Point) -> str:
    x, y = _toward(tip, base, 6.5)
    dx, dy = 0.48 * (tip[1] - y), 0.48 * (x - tip[0])
    corners = " ".join(map(_pair, [tip, (x + dx, y + dy), (x - dx, y - dy)]))
    return element("polygon", points=corners, fill="currentColor")
