"""The page in Firefox and WebKit, with real clicks and keys."""

import pytest

from tests.viz.drivers import firefox, webkit
from tests.viz.reading import Told, loss_of
from tinygrad_seq import nn, viz

pytestmark = pytest.mark.browser
RIGHT, ESCAPE = "\ue014", "\ue00c"


@pytest.mark.parametrize("browser", [firefox, webkit])
def test_it_steps_and_opens_a_folded_step(browser, tmp_path):
    picture = viz.step_through(loss_of(nn.LSTM(3, 8), 21))
    story = Told(picture)
    with browser(tmp_path) as send:

        def of(selector, expression):
            script = f"const e = document.querySelector(arguments[0]); return {expression};"
            return send("execute/sync", script=script, args=[selector])

        def click(selector):
            x, y, width, height = of(
                selector,
                "(({x, y, width, height}) => [x, y, width, height])(e.getBoundingClientRect())",
            )
            move = {"type": "pointerMove", "x": round(x + width / 2), "y": round(y + height / 2)}
            presses = [{"type": each, "button": 0} for each in ("pointerDown", "pointerUp")]
            send(
                "actions", actions=[{"type": "pointer", "id": "mouse", "actions": [move, *presses]}]
            )

        def press(key):
            strokes = [{"type": each, "value": key} for each in ("keyDown", "keyUp")]
            send("actions", actions=[{"type": "key", "id": "keys", "actions": strokes}])

        def panel():
            return of(".tgs-panel", "e.textContent")

        send("window/rect", width=1280, height=800)
        send("url", url=picture.save(tmp_path / "page.html").as_uri())
        assert "The graph of loss" in panel()
        assert of(".tgs-walk", "getComputedStyle(e).backgroundColor") == "rgb(255, 255, 255)"

        click(".fold")
        click(".tgs-charts")
        assert "The step t = 10" in panel()
        click(".tgs-glance tbody tr:nth-child(9)")
        shown = of("[data-role=value] td", "Number(e.dataset.value)")
        step = story.step(10)
        assert shown == step.value(step.actors[8]["label"])[0, 0]
        press(ESCAPE)
        press(ESCAPE)

        click("[data-do=start]")
        click("[data-do=next]")
        press(RIGHT)
        assert of("input", "e.value") == "2" and story.actors[1]["formula"] in panel()
        assert of(".function.active", "e.dataset.actor") == "1"
        press("b")
        assert "Backward begins" in panel()
        click("[data-do=end]")
        assert "Every gradient is complete" in panel()
