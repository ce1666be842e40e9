"""The page, driven in Chromium."""

import re

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.viz.browsing import notebook, numbers, panel, position, press, view
from tests.viz.reading import GRAPHS, HOSTILE, Told, leaf, loss_of, scalar_expression
from tinygrad_seq import nn, viz

pytestmark = pytest.mark.browser
PHONE = {"width": 360, "height": 740}


def recurrent(steps=9):
    return viz.step_through(loss_of(nn.LSTM(3, 4), steps))


def test_buttons_slider_and_time_steps(visit):
    picture = recurrent()
    count, page = len(Told(picture).actors), visit(picture.html)
    last = 2 * count + 2
    for action, expected in [
        ("back", 0),
        ("next", 1),
        ("next", 2),
        ("back", 1),
        ("backward", count + 1),
        ("end", last),
        ("next", last),
        ("start", 0),
    ]:
        press(page, action)
        assert position(page) == expected
    for action, title in [
        ("later", "t = 0"),
        ("later", "t = 1"),
        ("later", "t = 2 … 6"),
        ("earlier", "t = 1"),
    ]:
        press(page, action)
        assert title in panel(page) and "FORWARD" in panel(page)
    fold = page.locator("optgroup[label=Backward] option", has_text="t = 2 … 6")
    page.locator(".tgs-bar select").select_option(fold.get_attribute("value"))
    assert all(words in panel(page) for words in ("BACKWARD", "5 folded steps", "7 of 9 uses"))
    page.locator("input").fill("3")
    assert page.locator(".function.active").get_attribute("data-actor") == "2"


def test_keys_work_without_a_click(visit):
    page = visit(viz.step_through(scalar_expression()[2]).html)
    keys = ["ArrowRight", "ArrowRight", "ArrowLeft", "b", "End", "PageUp", "Home"]
    for key, expected in zip(keys, [1, 2, 1, 7, 14, 13, 0]):
        page.keyboard.press(key)
        assert position(page) == expected
    page.locator("input").focus()
    page.keyboard.press("ArrowRight")
    assert position(page) == 1


def test_play_pauses_and_stops_at_the_end(visit):
    page = visit(viz.step_through(scalar_expression()[2]).html)
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now() / 1000 + 60"))
    press(page, "play")
    page.clock.run_for(2000)
    press(page, "play")
    page.clock.run_for(5000)
    assert position(page) == 3
    page.locator(".tgs-walk").focus()
    page.keyboard.press(" ")
    page.clock.run_for(60_000)
    assert position(page) == 14 and page.locator("[data-do=play]").inner_text() == "Play"


def test_pan_zoom_and_follow(visit):
    page = visit(recurrent().html)
    whole = view(page)
    press(page, "zoomIn")
    assert view(page)[2] < whole[2]
    press(page, "zoomOut")
    assert view(page) == pytest.approx(whole)
    page.mouse.move(300, 300)
    page.mouse.down()
    page.mouse.move(200, 300, steps=2)
    page.mouse.up()
    assert view(page)[0] > whole[0] and view(page)[1:] == pytest.approx(whole[1:])
    page.mouse.wheel(0, -100)
    page.wait_for_function(
        f"document.querySelector('.scene').viewBox.baseVal.width < {whole[2] - 9}"
    )
    press(page, "fit")
    assert view(page) == pytest.approx(whole)

    stage = page.locator(".tgs-stage").bounding_box()
    for at in (1, 16, 40, 70, 90, 140):
        page.locator("input").fill(str(at))
        box = page.locator("[data-actor].active").bounding_box()
        assert (
            0 < box["x"] - stage["x"] < stage["width"]
            and 0 < box["y"] - stage["y"] < stage["height"]
        )
    assert view(page)[2] < whole[2]
    press(page, "follow")
    held = view(page)
    page.locator("input").fill("70")
    assert view(page) == held


def test_scalars_show_the_chain_rule_and_end_at_grad(visit):
    a, b, loss = scalar_expression()
    page = visit(viz.step_through(loss).html)
    loss.backward()
    page.locator("input").fill("13")
    assert "grad × b = (−0.5898) × (−3) = 1.77" in panel(page)
    assert "∂loss/∂a = −2.3593 + 1.7695 = −0.5898" in panel(page)
    labels = []
    for at in (1, 12, 13):
        page.locator("input").fill(str(at))
        labels.append(page.locator(".variable.parameter .gradient").first.text_content())
    assert labels == ["", "grad −2.359", "grad −0.5898"]
    press(page, "end")
    shown = numbers(page.locator("[data-role=gradient]"))
    np.testing.assert_allclose(shown, [a.grad.item(), b.grad.item()], rtol=1e-6)


def test_clicked_parameters_show_their_grad(visit, compile):
    layer = nn.LSTM(3, 4, num_layers=2, bidirectional=True).astype(np.float64)
    loss = loss_of(layer, 7, compile=compile)
    page = visit(viz.step_through(loss).html)
    loss.backward()
    press(page, "fit")
    for path, parameter in layer.named_parameters():
        page.locator(".variable", has_text=re.compile(f"^layer.{path}")).first.click()
        for role, expected in [("value", parameter), ("gradient", parameter.grad)]:
            shown, last_row = page.locator(f"[data-role={role}]"), expected.numpy().ravel()[-16:]
            if expected.ndim == 2:
                shown.locator("select").select_option(index=len(expected) - 1)
            np.testing.assert_allclose(numbers(shown), last_row, rtol=1e-6)
        assert "×".join(map(str, parameter.shape)) in panel(page)
    page.keyboard.press("Escape")
    assert "The graph of loss" in panel(page)


def test_a_clicked_function_shows_its_line_and_rule(visit):
    page = visit(viz.step_through(scalar_expression()[2]).html)
    page.locator(".node.function", has_text="tanh").click()
    assert "ts.tanh((a * b + a**2) / 4)" in panel(page) and "def backward" in panel(page)
    page.get_by_text("Go to its backward").click()
    assert "grad × (1 − u5 × u5)" in panel(page)


@pytest.mark.parametrize("name", GRAPHS)
def test_every_frame_has_something_to_say_and_labels_fit(visit, name):
    page = visit(viz.step_through(GRAPHS[name]()).html)
    press(page, "follow")
    texts = page.evaluate("""() => {
        const [slider, panel] = ["input", ".tgs-panel"].map((s) => document.querySelector(s));
        return Array.from({ length: Number(slider.max) + 1 }, (_, position) => {
            slider.value = position;
            slider.dispatchEvent(new Event("input"));
            return panel.textContent;
        });
    }""")
    assert all(len(text) > 30 and not re.search("undefined|null|object", text) for text in texts)
    overflowing = page.evaluate("""() => [...document.querySelectorAll(".node > text")]
        .filter((text) => {
            const shape = text.parentNode.querySelector(".shape");
            return text.getBBox().width > shape.getBBox().width - 3;
        })
        .map((text) => text.textContent)""")
    assert overflowing == []


def test_nan_is_pointed_out(visit):
    page = visit(viz.step_through(GRAPHS["nan"]()).html)
    page.get_by_text("Go there").click()
    assert "t = 17" in panel(page) and "h = log(v3)" in panel(page)
    assert page.locator("[data-role=result] .tgs-nan").inner_text() == "NaN"


def test_a_result_that_is_not_a_scalar_says_so(visit):
    page = visit(viz.step_through(leaf(np.ones((30, 40))) * 2).html)
    press(page, "backward")
    assert "starts from ones" in panel(page) and page.locator("canvas").count() == 2


@pytest.mark.parametrize("name", [*HOSTILE, "隠れ状態", "とても長い名前" * 9])
def test_names_stay_text(visit, name):
    class Marked(ts.Function):
        def forward(self, x):
            return x

        def backward(self, grad, out, x):
            return grad  # </script><img src=x>

    Marked.__name__ = name
    picture = viz.step_through(Marked()(leaf(2.0, name)).named(name))
    for page in (visit(picture.html), visit(notebook(picture))):
        for _ in range(4):
            press(page, "next")
            assert name in panel(page)
        page.locator(".variable").first.click()
        assert name in panel(page) and page.locator(".variable title").first.text_content() == name
        assert page.evaluate("window.ran") is None and page.locator(".tgs img").count() == 0


def test_outputs_do_not_interfere(visit):
    same = viz.step_through(scalar_expression()[2])
    page = visit(notebook(same, recurrent(3), same, viz.draw(leaf(1.0) * 2)))
    outputs = page.locator(".tgs-walk").all()
    page.keyboard.press("ArrowRight")
    press(outputs[2], "next")
    page.keyboard.press("ArrowRight")
    outputs[1].locator(".tgs-panel").click()
    page.keyboard.press("ArrowRight")
    assert [position(output) for output in outputs] == [0, 1, 2]
    assert page.locator("[id]").count() == 0


def test_without_scripts_the_picture_shows(visit):
    picture = recurrent(3)
    for markup in (picture.html, notebook(picture)):
        page = visit(markup, java_script_enabled=False)
        assert page.locator(".scene").bounding_box()["height"] > 400
        assert page.locator("button:visible, img:visible").count() == 0
    # An untrusted notebook loses the tags but keeps their text, beside a trusted one's styles.
    stripped = re.sub(
        r"<(style|script)\b.*?</\1>|</?svg\b.*?>", "", picture._repr_html_(), flags=re.S
    )
    page = visit(notebook(picture) + stripped)
    assert page.locator("img:visible").count() == page.locator(".tgs:visible").count() == 1
    # A code host removes styles, scripts and SVG.
    page = visit(re.sub(r"<(style|script|svg)\b.*?</\1>", "", notebook(picture), flags=re.S))
    assert page.locator("img").evaluate("image => image.naturalHeight") > 400
    assert page.locator("img").is_visible() and page.locator("body").inner_text().strip() == ""


def test_themes(visit):
    picture = viz.step_through(scalar_expression()[2])
    for markup, system, dark in [
        (picture.html, "light", False),
        (picture.html, "dark", True),
        (notebook(picture, body='data-jp-theme-light="false"'), "light", True),
        (notebook(picture, body='data-jp-theme-light="true"'), "dark", False),
    ]:
        page = visit(markup, color_scheme=system)
        paper = page.locator(".tgs-walk").evaluate("e => getComputedStyle(e).backgroundColor")
        ink = page.locator(".named .label").evaluate("e => getComputedStyle(e).fill")
        paper, ink = (sum(map(int, re.findall(r"\d+", colour))) for colour in (paper, ink))
        assert (ink - paper if dark else paper - ink) > 500


def test_a_deep_model_opens_legibly_and_the_menu_names_its_layers(visit):
    deep = nn.LSTM(3, 4, num_layers=2, bidirectional=True)
    page = visit(viz.step_through(loss_of(deep, 7)).html)
    first = page.locator('[data-actor="0"]').bounding_box()
    assert first["height"] > 11 and 0 < first["y"] < page.viewport_size["height"]
    press(page, "fit")
    assert page.locator('[data-actor="0"]').bounding_box()["height"] < first["height"] / 2

    menu = page.locator("select")
    width = menu.bounding_box()["width"]
    menu.evaluate("menu => menu.style.cssText = 'width: max-content; max-width: none'")
    assert width >= menu.bounding_box()["width"]


def test_space_plays_after_a_click_and_presses_a_button_that_was_tabbed_to(visit):
    page = visit(recurrent(3).html)
    press(page, "backward")
    seed = position(page)
    page.keyboard.press(" ")
    assert position(page) > seed and page.locator("[data-do=play]").inner_text() == "Pause"
    page.locator("[data-do=start]").focus()
    page.keyboard.press(" ")
    assert position(page) == 0


def test_a_pinch_zooms_about_the_fingers(visit):
    page = visit(recurrent(3).html, viewport=PHONE, has_touch=True, is_mobile=True)
    node, touch = page.locator('[data-actor="20"]'), page.context.new_cdp_session(page)
    press(page, "fit")

    def centre_and_size():
        box = node.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, box["width"]

    x, y, size = centre_and_size()
    for kind, reach in [("touchStart", 30), ("touchMove", 45), ("touchMove", 60), ("touchEnd", 0)]:
        fingers = [{"x": x + side * reach, "y": y} for side in (-1, 1) if reach]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    assert centre_and_size() == pytest.approx((x, y, 2 * size), abs=1)
    assert page.locator(".chosen").count() == 0


@pytest.mark.parametrize("name", ["scalars", "folded", "nan"])
def test_it_fits_a_phone(visit, name):
    page = visit(viz.step_through(GRAPHS[name]()).html, viewport=PHONE)
    press(page, "fit")
    for fold in page.locator(".fold").all()[:1]:
        fold.click()
        page.locator(".tgs-charts").click()
    press(page, "backward")
    press(page, "next")
    parts = page.locator(":is(button, select, input, .tgs-count, .tgs-panel, canvas, td):visible")
    boxes = parts.evaluate_all("all => all.map((each) => each.getBoundingClientRect().toJSON())")
    assert all(box["left"] >= 0 and box["right"] <= PHONE["width"] for box in boxes)
    assert page.locator(".tgs-walk").bounding_box()["height"] == PHONE["height"]
    assert page.locator(".tgs-stage").bounding_box()["height"] > 150


def test_an_untrusted_output_does_not_stop_the_others(visit):
    picture = viz.step_through(scalar_expression()[2])
    untrusted = re.sub(r"<(style|script)\b.*?</\1>", "", picture._repr_html_(), flags=re.S)
    page = visit(notebook() + untrusted + notebook(picture, recurrent(3)))
    for output in page.locator(".tgs-walk").all()[1:]:
        press(output, "next")
        assert position(output) == 1
    assert page.locator(".tgs-live").count() == 2


def test_other_keys_are_left_to_the_notebook(visit):
    page = visit(notebook(recurrent(3)))
    page.evaluate("""() => {
        window.heard = [];
        addEventListener("keydown", (event) => event.defaultPrevented || heard.push(event.key));
    }""")
    press(page, "next")
    for key in ["ArrowRight", "b", "Escape", "a", "ArrowDown", "Shift+Home", "Control+b"]:
        page.keyboard.press(key)
    assert page.evaluate("heard") == ["Escape", "a", "ArrowDown", "Shift", "Home", "Control", "b"]


def test_made_up_names_avoid_the_users(visit):
    u1, u2 = leaf(2.0), leaf(3.0)
    page = visit(viz.step_through(u1 * u2).html)
    press(page, "next")
    assert "u3 = u1 × u2" in panel(page)


def test_numbers_have_enough_digits_to_be_true(visit):
    a = leaf(1.0001)
    page = visit(viz.step_through((a - 1).named("d")).html)
    press(page, "next")
    assert "d = 1.0001 − 1 = 0.0001" in panel(page) and "a = 1.0001" in panel(page)
    assert page.locator(".parameter .label").text_content() == "a = 1.0001"
    page = visit(viz.step_through(a * np.float32(1.00002) - a).html)
    page.locator("input").fill("5")
    assert "∂u2/∂a = −1 + 1.00002" in panel(page)
