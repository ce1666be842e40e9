"""How nodes and edges look, and the legend that says what the looks mean.

Colours are plain attributes, which every SVG reader knows. The page's styles override them by
class, for the dark theme and the state of the walk.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from tinygrad_seq.viz.figure import Figure
from tinygrad_seq.viz.markup import element, moved, text, text_width
from tinygrad_seq.viz.notation import number

MUTED, LINE, ALARM, STATE = "#5d6877", "#77828f", "#d0104c", "#19a596"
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
KEY_HEIGHT = 24.0
LEAST_DECADES = 2.0  # a narrower scale would make ordinary differences look alarming


class Scale:
    """Gradient sizes on a logarithmic scale, from the smallest in a picture to the largest."""

    def __init__(self, sizes: list[float | None]) -> None:
        decades = [math.log10(size) for size in sizes if size and math.isfinite(size)] or [0.0]
        spare = max(0, LEAST_DECADES - (max(decades) - min(decades))) / 2
        self.low, self.high = min(decades) - spare, min(max(decades) + spare, 308)
        self.specials = sorted({self.level(size) for size in sizes} & {"zero", "nan"})

    def share(self, size: float) -> float:
        """Where `size` lies on the scale, from 0 to 1."""
        if size == 0 or not math.isfinite(size):
            return float(size != 0)
        return (math.log10(size) - self.low) / (self.high - self.low)

    def level(self, size: float | None) -> str:
        """A number in the ramp of colours, "zero", "nan", or "none" for no gradient."""
        if size is None:
            return "none"
        if size == 0 or not math.isfinite(size):
            return "nan" if size else "zero"
        return str(min(int(self.share(size) * len(RAMP)), len(RAMP) - 1))

    def data(self) -> dict[str, Any]:
        """This scale for the page, which colours the edges of an opened step."""
        levels = ["none", "zero", "nan", *map(str, range(len(RAMP)))]
        pens = {
            level: {name.replace("_", "-"): value for name, value in pen(level).items() if value}
            for level in levels
        }
        return {"low": self.low, "high": self.high, "levels": len(RAMP), "pens": pens}


def pen(level: str) -> dict[str, Any]:
    if level.isdigit():
        return {"color": RAMP[int(level)], "stroke_width": 1.0 + 0.25 * int(level)}
    if level == "nan":
        return {"color": ALARM, "stroke_width": 3.0, "stroke_dasharray": "5 2"}
    dashes = "2 3" if level == "zero" else None
    return {"color": LINE, "stroke_width": 1.0, "stroke_dasharray": dashes}


def shape(kind: str, width: float, height: float, dashed: bool = False) -> str:
    fill, stroke = FILL_AND_STROKE[kind]
    look = {"class_": "shape", "fill": fill, "stroke": stroke}
    if kind == "function":
        return element(
            "rect", x=-width / 2, y=-height / 2, width=width, height=height, rx=2, **look
        )
    look |= {"stroke_width": "2.2"} if kind == "parameter" else {}
    look |= {"stroke_dasharray": "3 2"} if dashed else {}
    if width == height:
        return element("circle", r=width / 2, **look)
    return element("ellipse", rx=width / 2, ry=height / 2, **look)


def state_band(path: str) -> str:
    look: dict[str, Any] = {
        "stroke": STATE,
        "stroke_width": 7,
        "stroke_opacity": "0.22",
        "stroke_dasharray": "none",
    }
    return element("path", class_="state", d=path, fill="none", **look)


def legend(figure: Figure, scale: Scale) -> Iterator[tuple[str, float]]:
    """The legend's entries, each with its width."""
    drawn = {box.subject for tile in figure.tiles.values() for box in tile.boxes.values()}
    present = {"function", *(kind for each, kind in figure.names.kinds.items() if each in drawn)}
    words = {"named": "named value", "plain": "other value"}
    for kind in ("parameter", "input", "named", "plain", "function"):
        if kind in present:
            sample = moved(shape(kind, 14.0, 14.0), 8, 12, class_=f"sample {kind}")
            yield _entry(sample, 16, words.get(kind, kind))
    if any(wire.is_state for wire in figure.wires):
        line = element("path", d="M2 12H26", stroke=LINE)
        yield _entry(state_band("M2 12H26") + line, 28, "state")
    if not figure.gradients:
        return
    lead, x = _entry("", 0, f"gradient norm {_rough(10**scale.low)}")
    ramp = "".join(_stroke(str(level), x - 14 + 12 * level, 12) for level in range(len(RAMP)))
    yield _entry(lead + ramp, x - 14 + 12 * len(RAMP), _rough(10**scale.high))
    for level in scale.specials:
        yield _entry(_stroke(level, 1, 20), 22, "zero" if level == "zero" else "NaN or inf")
    if math.prod(figure.run.root.shape) != 1:
        yield _entry("", 0, "backward starts from ones")


def _rough(value: float) -> str:
    return number(float(f"{value:.2g}"))


def _entry(sample: str, room: float, words: str) -> tuple[str, float]:
    caption = text(words, room + 5.0, 12, 11.0, text_anchor="start", fill=MUTED, class_="muted")
    return sample + caption, room + 5 + text_width(words, 11) + 12


def _stroke(level: str, x: float, length: float) -> str:
    look = pen(level)
    return element("path", d=f"M{x:.1f} 12h{length}", stroke=look.pop("color"), **look)
