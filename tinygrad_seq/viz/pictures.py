"""`draw` and `step_through`, and what they return."""

from __future__ import annotations

import base64
import gc
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_seq.autograd.mode import override
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.tree import describe
from tinygrad_seq.viz.contents import contents_of
from tinygrad_seq.viz.figure import Figure
from tinygrad_seq.viz.gating import in_detail
from tinygrad_seq.viz.markup import escaped
from tinygrad_seq.viz.names import Names
from tinygrad_seq.viz.python_names import Namespace
from tinygrad_seq.viz.run import watch
from tinygrad_seq.viz.svg import Drawing

SCRIPTS = (
    *("values.js", "arrays.js", "tables.js", "panel.js", "camera.js"),
    *("timeline.js", "steps.js", "walk.js", "controls.js"),
)


class Picture:
    """A static picture of a graph. It displays in a notebook, and holds no tensors.

    Attributes:
        svg: the picture as a standalone SVG document.
    """

    def __init__(self, drawing: Drawing) -> None:
        self.svg = drawing.whole()
        run = drawing.run
        self._title = f"The graph of {drawing.names.label(run.root)}"
        self._counts = f"{len(run.shown):,} of {len(run.block_of):,} operations shown"

    @property
    def html(self) -> str:
        """A complete page that needs no other file and no network."""
        return (
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f'<link rel="icon" href="data:,"><title>{escaped(self._title)}</title></head>'
            f'<body style="margin:0">{self._fragment("tgs-alone")}</body></html>\n'
        )

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a `.svg` picture or a `.html` page, and return its path."""
        path = Path(path)
        suffix = path.suffix.lower()
        if suffix not in (".svg", ".html"):
            raise ValueError(
                f"save expected a path that ends in .svg or .html, but got {str(path)!r}. For "
                "another format, save an .svg and convert it."
            )
        path.write_text(self.svg if suffix == ".svg" else self.html, encoding="utf-8")
        return path

    def _content(self) -> str:
        return f'<div class="tgs-still">{self.svg}</div>'

    def _fragment(self, setting: str) -> str:
        # The styles reveal the content. A viewer that removes them removes SVG and scripts too.
        return (
            f"<style>{_asset('page.css')}</style>"
            f'<div class="tgs {setting}" style="display:none">{self._content()}</div>'
        )

    def _repr_html_(self) -> str:
        source = "data:image/svg+xml;base64," + base64.b64encode(self.svg.encode()).decode()
        image = f'<img class="tgs-fallback" alt="{escaped(self._title)}" src="{source}">'
        return image + self._fragment("tgs-output")

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return f"<{self._title}, {self._counts}; display it in a notebook, or .save(path)>"


class Walkthrough(Picture):
    """A picture that steps through forward and backward. As `.svg`, it is the static picture."""

    def __init__(self, drawing: Drawing) -> None:
        super().__init__(drawing)
        data, steps = contents_of(drawing)
        story = json.dumps(data, separators=(",", ":"))
        self._parts = {
            "scene": drawing.scene(),
            "steps": "".join(steps),
            "key": drawing.key(),
            "mark": zlib.crc32(story.encode()),
            "story": story.replace("<", "\\u003c"),  # so that no name can close the element
        }

    def _content(self) -> str:
        script = "".join(map(_asset, SCRIPTS))
        return _asset("page.html").format(script=script, **self._parts)


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("page", name).read_text(encoding="utf-8")


def draw(
    y: Tensor | Callable[[], Tensor],
    steps: Any = None,
    *,
    gradients: bool = True,
    detail: str = "operations",
) -> Picture:
    """Draw the graph behind `y`: round variables, square functions, time from left to right.

    No `.grad` changes and nothing is released.

    Args:
        y: a tensor, or a function without arguments that returns one. After `backward` has
            released a graph of large arrays, only the function will do.
        steps: the time steps to show of each loop: a list (negative ones count from the end), a
            range, a slice, a count of leading steps, or "all". The rest are folded. By default,
            the first two and the last two, and the step at which `detect_anomaly` would stop.
        gradients: colour each edge by the size of its gradient, and give those of scalars. If `y`
            is not a scalar, they are the gradients of its sum.
        detail: "gates" draws the operations between named values as one box, with the weights
            inside it, as in a textbook's figure of an LSTM.
    """
    y = _result("draw", y)
    with _undisturbed():
        return Picture(_drawing(y, steps, detail, gradients))


def step_through(
    y: Tensor | Callable[[], Tensor], steps: Any = None, *, detail: str = "operations"
) -> Walkthrough:
    """Walk through the forward and backward pass of `y`, one node at a time, with the numbers.

    The result displays in a notebook, and `.save("graph.html")` writes it as a page that works
    offline. The arguments are those of `draw`.
    """
    y = _result("step_through", y)
    with _undisturbed():
        return Walkthrough(_drawing(y, steps, detail, True, keep_folded=True))


@contextmanager
def _undisturbed() -> Iterator[None]:
    """NaN is something to show, not to warn of. And a graph has no cycles for the collector to
    find, but looking for them would take a third of the time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        if collecting:
            gc.enable()


def _result(caller: str, y: Any) -> Tensor:
    if callable(y):
        with override(recording=True):
            y = y()
    if not isinstance(y, Tensor):
        raise TypeError(
            f"{caller} expected a tensor, or a function without arguments that returns one, but "
            f"got {describe(y)}. Pick one result, such as the loss or `layer(xs)[0]`."
        )
    if not y.requires_grad:
        raise ValueError(
            f"{caller} expected a tensor with a recorded graph, but this one depends on nothing "
            "that needs a gradient. Make an input with requires_grad=True, and compute outside "
            "no_grad."
        )
    return y


def _drawing(
    y: Tensor, steps: Any, detail: str, gradients: bool, keep_folded: bool = False
) -> Drawing:
    user = sys._getframe(2)
    namespace = Namespace({**user.f_globals, **user.f_locals})
    run = watch(in_detail(y, detail, namespace), steps, keep_folded)
    return Drawing(Figure(run, Names(run, namespace), gradients))
