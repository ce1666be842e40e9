"""Finding installed fonts for the characters of a plot's labels."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.font_manager import FontEntry


def font_families(text: str) -> list[str]:
    """matplotlib's current font families, then installed ones with the rest of `text`'s characters.

    Pass the list as a label's `fontfamily`, to show Japanese or another script in your own plot.
    """
    from matplotlib import font_manager, rcParams

    families = list(rcParams["font.family"])
    current = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    missing = set(map(ord, text.replace("\n", ""))) - current.get_charmap().keys()
    fonts = _installed_fonts()
    while missing and (font := next(fonts, None)):
        if covered := missing & font_manager.get_font(font.fname).get_charmap().keys():
            families.append(font.name)
            missing -= covered
    return list(dict.fromkeys(families))


def _installed_fonts() -> Iterator[FontEntry]:
    """The fonts on matplotlib's list, and then any that were installed after it cached the list."""
    from matplotlib.font_manager import findSystemFonts, fontManager

    listed = list(fontManager.ttflist)
    yield from _plainest_first(listed)
    for path in sorted(set(findSystemFonts()) - {font.fname for font in listed}):
        with suppress(Exception):  # as matplotlib does, for a font that it cannot read
            fontManager.addfont(path)
    yield from _plainest_first(fontManager.ttflist[len(listed) :])


def _plainest_first(fonts: Iterable[FontEntry]) -> list[FontEntry]:
    """The upright fonts that can be used, starting with sans-serif ones of regular weight."""
    usable = [
        font
        for font in fonts
        if font.style == "normal"
        and os.path.exists(font.fname)  # the cached list outlives a font that is removed
        and not font.name.startswith("Last Resort")  # claims every character, and draws boxes
    ]
    return sorted(usable, key=_preference)


def _preference(font: FontEntry) -> tuple[bool, bool, int, str]:
    # Of a file with several faces, we check the first. matplotlib lists the others from 3.11 on.
    face = getattr(font, "index", 0)
    return font.weight != 400, "Sans" not in font.name, face, font.name
