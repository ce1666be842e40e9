"""The page on models of a real size: anomalies, timelines, arrays and padding."""

import re

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.viz.browsing import (
    click_value,
    notebook,
    numbers,
    open_step,
    panel,
    point_at_step,
    position,
    press,
)
from tests.viz.reading import GRAPHS, HOSTILE, attention, leaf, loss_of, nan_at_step_17, sequence
from tinygrad_seq import nn, viz
from tinygrad_seq.check import AnomalyError

pytestmark = pytest.mark.browser


def visited_and_recorded(visit, loss_of_model, *names):
    with ts.record(*names) as recording:
        loss_of_model().backward()
    return visit(viz.step_through(loss_of_model).html), recording


def test_a_nan_in_an_input_is_not_blamed_on_a_mask(visit):
    healthy = visit(viz.step_through(attention).html)
    assert "NaN" not in panel(healthy) and healthy.locator(".alarm").count() == 0

    with pytest.raises(AnomalyError) as caught, ts.detect_anomaly():
        attention(nan_at=17)
    page = visit(viz.step_through(attention(nan_at=17)).html)
    assert str(caught.value).partition(":\n")[0] in panel(page)
    assert "It came in the input x[17]." in panel(page)
    page.get_by_text("Go there").click()
    assert "t = 17 · " in panel(page) and "matmul gave NaN" in panel(page)
    assert page.locator(".function.active title").text_content() == "matmul"


def test_a_nan_in_a_weight_or_a_fold_is_called_that(visit):
    page = visit(viz.step_through(leaf([1.0, np.nan], "w") * 2).html)
    assert "It came in the weight w." in panel(page)
    page = visit(viz.step_through(nan_at_step_17(), steps=[0]).html)
    assert "That step is in the fold t = 1 … 39." in panel(page)
    page.get_by_text("Go there").click()
    assert "t = 17" in panel(page) and "h = log(v3)" in panel(page)
    assert page.locator(".troubled title").all_text_contents() == ["h"]


def saturated_at_step_120(batch, hidden):
    layer, xs = nn.Recurrent(nn.RNNCell(3, hidden)), 0.01 * sequence(200, batch)
    layer.cell.U.assign(np.eye(hidden))
    layer.cell.W.assign(np.ones((3, hidden)))
    xs[120], xs[121] = 2, -1 / 3
    return lambda: layer(xs)[1].sum().named("loss")


def test_the_timeline_shows_where_a_gradient_drops_and_opens_that_step(visit):
    page, recording = visited_and_recorded(visit, saturated_at_step_120(2, 4), "h")
    values, grads = recording.values["h"], recording.grads["h"]
    page.locator(".fold").click()
    assert page.locator(".tgs-charts svg").bounding_box()["width"] == page.viewport_size["width"]
    curve = page.locator("[data-measure=grads] .tgs-curve").get_attribute("d")
    heights = np.array(re.findall(r"[ML]\S+ ([\d.]+)", curve), float)
    assert len(heights) == 200 and np.diff(heights).argmin() == 119
    assert "0.01" in page.locator(".tgs-level").all_text_contents()

    for time in (0, 119, 120, 199):
        point_at_step(page, time)
        assert page.locator(".tgs-readout b").first.inner_text() == f"t = {time}"
        shown = numbers(page.locator(".tgs-readout > span"))
        np.testing.assert_allclose(shown, [np.linalg.norm(a[time]) for a in (values, grads)], 1e-3)

    open_step(page, 120)
    assert page.locator(".frame .title").text_content() == "t = 120"
    assert {"x[120]", "h[119]"} < set(page.locator(".label").all_text_contents())
    into, out_of = page.locator(".edge").all()[-2:]  # of tanh, which is saturated
    assert float(into.get_attribute("stroke-width")) < float(out_of.get_attribute("stroke-width"))
    click_value(page, "h")
    for time in (120, 119):  # the clicked value is followed through time
        for role, arrays in [("value", values), ("gradient", grads)]:
            shown = numbers(page.locator(f"[data-role={role}]"))
            np.testing.assert_allclose(shown, arrays[time].ravel(), 1e-3, 1e-7)
        page.keyboard.press("Shift+ArrowLeft")

    press(page, "backward")
    press(page, "next")
    assert "t = 118" in panel(page) and "grad × (1 − h × h)" in panel(page)
    page.keyboard.press("Escape")
    assert position(page) == 0 and page.locator(".fold").is_visible()
    page.keyboard.press("Escape")
    assert not page.locator(".tgs-timeline").is_visible()


def test_a_large_step_opens_with_its_ranges_and_norms(visit):
    page, recording = visited_and_recorded(visit, saturated_at_step_120(32, 64), "h")
    page.locator(".fold").click()
    open_step(page, 77)
    h, grad = recording.values["h"][77], recording.grads["h"][77]
    row = page.locator(".tgs-glance tbody tr").last
    expected = [h.min(), h.max(), np.linalg.norm(h), np.linalg.norm(grad)]
    np.testing.assert_allclose(numbers(row), expected, 1e-2)
    row.click()
    assert "32×64 · from" in panel(page) and page.locator("td").count() == 0


@pytest.mark.parametrize("name", ["folded", "bidirectional", "translation", "nan"])
def test_every_frame_of_an_opened_step_has_something_to_say(visit, name):
    page = visit(viz.step_through(GRAPHS[name]()).html)
    press(page, "fit")
    page.locator(".fold").last.click()
    open_step(page, 3)
    texts = page.evaluate("""() => {
        const [slider, main] = ["input", ".tgs-main"].map((s) => document.querySelector(s));
        return Array.from({ length: Number(slider.max) + 1 }, (_, position) => {
            slider.value = position;
            slider.dispatchEvent(new Event("input"));
            return main.textContent;
        });
    }""")
    assert all("t = 3" in t and not re.search("undefined|null|object|\uffff", t) for t in texts)


def test_names_in_an_opened_step_stay_text(visit):
    w, h = leaf(0.5, HOSTILE[0]), 1.0
    for time in range(40):
        h = (w * h).named(f"{HOSTILE[1]}{time}")
    page = visit(viz.step_through(h).html)
    page.locator(".fold").click()
    open_step(page, 9)
    press(page, "start")
    press(page, "next")
    assert f"{HOSTILE[1]}9 = {HOSTILE[0]} × {HOSTILE[1]}8[8]" in panel(page)
    assert page.evaluate("window.ran") is None and page.locator(".tgs img").count() == 0


def test_a_step_that_the_page_lacks_says_how_to_see_it(visit):
    w, history = leaf(0.5), [leaf(1.0)]
    for _ in range(20):
        history.append(ts.stack(history).sum() * w)
    page = visit(viz.step_through(history[-1]).html)
    page.locator(".fold").click()
    open_step(page, 15)
    assert "steps=[15]" in panel(page)


def test_a_gate_of_a_batch_shows_a_chosen_row_and_its_differences(visit):
    layer, xs = nn.LSTM(8, 32), 0.1 * sequence(4, 16, 8)
    page, recording = visited_and_recorded(visit, lambda: (layer(xs)[0] ** 2).mean(), "f")
    f, grad = recording.values["f"][1], recording.grads["f"][1]
    click_value(page, "f[1]")
    value, gradient = page.locator("[data-role=value]"), page.locator("[data-role=gradient]")
    value.locator("select").select_option(label="row 11")
    np.testing.assert_allclose(numbers(value), f[11], 1e-5)
    np.testing.assert_allclose(numbers(gradient), grad[11], atol=1e-4 * abs(grad).max())
    assert value.locator("th").all_inner_texts() == [f"[11,{n}]" for n in range(0, 32, 4)]

    canvas = value.locator("canvas")
    box = canvas.bounding_box()
    canvas.click(position={"x": box["width"] * 20.5 / 32, "y": box["height"] * 5.5 / 16})
    index, reading = value.locator(".tgs-reading").inner_text().split(" = ")
    assert index == "[5, 20]" and float(reading) == pytest.approx(f[5, 20], rel=1e-6)
    assert value.locator("td").nth(20).get_attribute("title") == f"{index} = {reading}"

    assert f.min() > 0.6 and f.max() < 0.8
    pixels = canvas.evaluate("c => [...c.getContext('2d').getImageData(0, 0, 32, 16).data]")
    np.testing.assert_allclose(pixels[3::4], 255 * (f - f.min()).ravel() / np.ptp(f), atol=1)


def test_numbers_show_where_there_is_room_and_what_was_opened_stays_open(visit):
    page = visit(viz.step_through(loss_of(nn.LSTM(3, 8), 3)).html)
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now() / 1000 + 60"))
    press(page, "play")
    for _ in range(17):
        assert page.locator("[data-role=result] td:visible").count() >= 16
        page.clock.run_for(900)

    page = visit(viz.step_through(loss_of(nn.LSTM(3, 16), 3)).html)
    press(page, "next")
    result = page.locator("[data-role=result]")
    assert result.locator("td:visible").count() == 0
    result.locator("summary").click()
    result.locator("select").select_option("1")
    press(page, "next")
    assert result.locator("td:visible").count() == 64
    assert result.locator("th").first.inner_text() == "[1,0]"
    press(page, "backward")
    press(page, "next")
    page.get_by_text("as written").click()
    page.keyboard.press("ArrowRight")
    assert "def backward" in panel(page)


def test_padding_is_marked_as_padding(visit, compile):
    layer, xs = nn.LSTM(3, 4), sequence(4, 3)
    page, recording = visited_and_recorded(
        visit, lambda: layer(xs, lengths=[4, 1, 3], compile=compile)[0].sum(), "f"
    )
    unpadded = visit(viz.step_through(layer(xs, compile=compile)[0].sum()).html)
    ours, theirs = (
        each.locator(".node .label, .function text").all_text_contents()
        for each in (page, unpadded)
    )
    assert ours[:-1] == theirs[:-1] and "h[1]" in ours  # the last one has the loss in it
    assert page.locator(".frame .padded").nth(2).text_content() == "row 1 padded"
    click_value(page, "f[2]")
    rows = page.locator("[data-role=value] tr").all()
    assert rows[1].locator("td").all_inner_texts() == ["padding"] * 4
    for row in (0, 2):
        np.testing.assert_allclose(numbers(rows[row]), recording.values["f"][2, row], 1e-5)


def test_a_gradient_that_crosses_padding_is_called_that(visit):
    _, state = nn.Recurrent(nn.RNNCell(3, 4))(sequence(2), lengths=[2, 1])
    page = visit(viz.step_through(state.sum()).html)
    page.locator(".function", has_text="@").last.click()
    page.get_by_text("Go to its backward").click()
    assert "h[0] = its uses + what came back across the padding" in panel(page)
    assert numbers(page.locator("[data-role=sum]"))[4:].tolist() == [1, 1, 1, 1]


def test_an_array_too_large_for_the_page_has_a_coarser_map(visit):
    values = np.zeros((720, 960))
    values[0, 1], values[-1, -1] = 1, -3
    page = visit(viz.step_through(leaf(values, "x").sum()).html)
    click_value(page, "x")
    value = page.locator("[data-role=value]")
    assert "720×960 · from −3 to 1 · norm 3.16" in value.inner_text()
    box = value.locator("canvas").bounding_box()
    value.locator("canvas").hover(position={"x": box["width"] - 2, "y": box["height"] - 2})
    assert re.fullmatch(r"largest near .* ≈ −3", value.locator(".tgs-reading").inner_text())
    value.get_by_text("First numbers").click()
    assert numbers(value).tolist() == values[0, :32].tolist()


def test_in_a_notebook_the_timeline_comes_into_view(visit):
    markup = notebook(viz.step_through(GRAPHS["folded"]()), body='style="padding-top: 300px"')
    page = visit(markup)
    page.locator(".fold .hint").click()
    for part in (".tgs-bar", ".tgs-timeline"):
        box = page.locator(part).bounding_box()
        assert box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"] + 1
