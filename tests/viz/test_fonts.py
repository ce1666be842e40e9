"""matplotlib lists the system's fonts once, and keeps that list on disk while fonts come and go."""

import dataclasses
import io
import warnings

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from fontTools.ttLib import TTCollection, TTFont
from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure

from tinygrad_seq import viz

RARE = "\U0010fffd"  # for private use, so no real font has it


def write_font(path, family):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((250, 500))
    pen.lineTo((500, 0))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "rare"], pen.glyph())
    font = FontBuilder(1000)
    font.setupGlyphOrder(list(glyphs))
    font.setupCharacterMap({ord(RARE): "rare"})
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (500, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": family, "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)


@pytest.fixture
def system_fonts(tmp_path, monkeypatch):
    """A folder that stands for the system's, of which matplotlib's list knows nothing."""
    manager = font_manager.fontManager
    monkeypatch.setattr(manager, "ttflist", list(manager.ttflist))
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [*map(str, tmp_path.iterdir())])
    return tmp_path


def test_a_font_installed_since_the_list_was_made_is_found(system_fonts):
    assert viz.font_families(RARE) == rcParams["font.family"]
    (system_fonts / "broken.ttf").write_text("not a font")
    write_font(system_fonts / "late.ttf", "Late")
    families = viz.font_families(f"a{RARE}")
    assert families == [*rcParams["font.family"], "Late"]
    figure = Figure()
    figure.suptitle(f"a{RARE}", fontfamily=families)
    with warnings.catch_warnings(action="error"):  # a missing glyph warns
        figure.savefig(io.BytesIO(), format="png", dpi=30)


def test_a_font_is_listed_once_however_often_a_character_is_sought(system_fonts):
    write_font(system_fonts / "late.ttf", "Late")
    for _ in range(2):
        viz.font_families("\U0010fffc")
    assert [font.name for font in font_manager.fontManager.ttflist].count("Late") == 1


def test_a_font_removed_since_the_list_was_made_is_passed_over(system_fonts):
    listed = font_manager.fontManager.ttflist
    gone = {"fname": str(system_fonts / "gone.ttf"), "name": "A Sans", "style": "normal"}
    listed.append(dataclasses.replace(listed[0], weight=400, **gone))
    write_font(system_fonts / "late.ttf", "Late")
    assert viz.font_families(RARE) == [*rcParams["font.family"], "Late"]


def test_of_a_collection_the_first_face_is_used(system_fonts):
    collection = TTCollection()
    for family in ("Main", "Another"):
        write_font(saved := io.BytesIO(), family)
        collection.fonts.append(TTFont(saved))
    collection.save(system_fonts / "both.ttc")
    assert viz.font_families(RARE) == [*rcParams["font.family"], "Main"]


def test_a_line_break_starts_no_search(system_fonts):
    write_font(system_fonts / "late.ttf", "Late")
    assert viz.font_families("two\nlines") == rcParams["font.family"]
    assert "Late" not in font_manager.get_font_names()
