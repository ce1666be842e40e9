"""Pieces of SVG: elements, text and paths. Users' words enter a picture only through here."""

from __future__ import annotations

import html
import itertools
import math
import re
import unicodedata
from typing import Any

Point = tuple[float, float]

FAMILY = "'Helvetica Neue', Helvetica, Arial, 'Liberation Sans', sans-serif"
INK = "#1c2430"
FONT = 12.0
SMALL_FONT = 10.0
WIDEST_LABEL = 112.0
ARROW = 6.0
CORNER = 7.0  # the radius of a wire's bends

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


def text(
    words: str, x: float, y: float, size: float = FONT, then: str = "", **attributes: Any
) -> str:
    """`words`, `then` some markup, centred on `y`. Not every reader knows `dominant-baseline`."""
    font_size = None if size == FONT else size
    return element(
        "text", escaped(words) + then, x=x, y=y + 0.35 * size, font_size=font_size, **attributes
    )


def text_width(text: str, font: float = FONT) -> float:
    """A little more than the width of `text` in the common sans-serif fonts."""
    return font * sum(map(_character_width, text))


def _character_width(character: str) -> float:
    if unicodedata.combining(character):
        return 0
    if character in " .,:;!|'′()[]fijlrtI":
        return 0.34
    if character in "mwMW@%…∞" or unicodedata.east_asian_width(character) in "WF":
        return 1.02
    return 0.74 if character.isupper() else 0.6


def shortened(text: str, widest: float = WIDEST_LABEL) -> str:
    """`text` on one line, with its middle left out if it is too wide."""
    text = " ".join(text.split())
    if text_width(text) <= widest:
        return text
    keep = min(len(text) // 2, int(widest / 4))
    while keep > 1 and text_width(f"{text[:keep]}…{text[-keep:]}") > widest:
        keep -= 1
    return f"{text[:keep]}…{text[-keep:]}"


def document(body: str, width: float, height: float, role: str) -> str:
    """An `<svg>` element of class `role`."""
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


def moved(content: str, x: float, y: float, **attributes: Any) -> str:
    """A group whose origin is at (x, y)."""
    return element("g", content, transform=f"translate({x:.1f} {y:.1f})", **attributes)


def _pair(point: Point) -> str:
    return f"{point[0]:.1f} {point[1]:.1f}"


def curve(points: list[Point]) -> str:
    """A path of cubic segments: a start, then three points for each."""
    return f"M{_pair(points[0])}C{' '.join(map(_pair, points[1:]))}"


def rounded(points: list[Point]) -> str:
    """A path through `points` with round corners."""
    path = [f"M{_pair(points[0])}"]
    for (before, corner), after in zip(itertools.pairwise(points), points[2:]):
        radius = min(CORNER, math.dist(before, corner) / 2, math.dist(corner, after) / 2)
        start, end = toward(corner, before, radius), toward(corner, after, radius)
        path.append(f"L{_pair(start)}Q{_pair(corner)} {_pair(end)}")
    return "".join(path) + f"L{_pair(points[-1])}"


def toward(start: Point, end: Point, distance: float) -> Point:
    """The point at `distance` from `start`, on the way to `end`."""
    share = distance / (math.dist(start, end) or 1)
    return start[0] + share * (end[0] - start[0]), start[1] + share * (end[1] - start[1])


def arrow(base: Point, tip: Point) -> str:
    """An arrowhead at `tip`, coming from the direction of `base`."""
    x, y = toward(tip, base, ARROW + 0.5)
    dx, dy = 0.48 * (tip[1] - y), 0.48 * (x - tip[0])
    corners = " ".join(map(_pair, [tip, (x + dx, y + dy), (x - dx, y - dy)]))
    return element("polygon", points=corners, fill="currentColor")
