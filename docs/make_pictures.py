"""Make the pictures under docs/images: `python docs/make_pictures.py`.

It needs the `viz` extra, Playwright, and chromium on PATH for the screenshots.
"""

import shutil
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import tinygrad_seq as ts
from tinygrad_seq import nn, viz

IMAGES = Path(__file__).parent / "images"


def chain_rule():
    a = ts.tensor(2.0, requires_grad=True)
    b = ts.tensor(-3.0, requires_grad=True)
    c = a * b + a**2
    loss = ts.tanh(c / 4) * b
    return viz.step_through(loss)


def lstm():
    layer = nn.Recurrent(nn.LSTMCell(3, 4))
    ys, _ = layer(np.random.default_rng(0).normal(size=(3, 2, 3)))
    loss = (ys**2).mean()
    return viz.step_through(loss)


def vanishing_gradient():
    layer = nn.Recurrent(nn.RNNCell(3, 4))
    _, h = layer(np.random.default_rng(0).normal(size=(50, 2, 3)))
    loss = (h**2).sum()
    return viz.draw(loss)


def lstm_gates():
    xs = np.random.default_rng(0).normal(size=(2, 2, 3))
    _, (h, _) = nn.Recurrent(nn.LSTMCell(3, 4))(xs)
    return viz.draw(h, detail="gates", gradients=False)


def saturated_rnn():
    layer = nn.Recurrent(nn.RNNCell(3, 4))
    layer.cell.U.assign(np.eye(4))
    layer.cell.W.assign(np.linspace(0.5, 1, 12).reshape(3, 4))
    xs = np.random.default_rng(0).normal(size=(200, 2, 3)) / 50
    xs[120] = 2.5
    loss = layer(xs)[1].sum()
    return viz.step_through(loss)


def timeline(browser):
    """Open the step at which the gradient drops."""
    page = browser.new_page(
        viewport={"width": 1280, "height": 720}, device_scale_factor=1.5, reduced_motion="reduce"
    )
    page.set_content(saturated_rnn().html)
    page.locator(".fold").click()
    page.locator(".tgs-tick", has_text="120").click()
    page.mouse.move(0, 0)
    page.screenshot(path=IMAGES / "timeline.png")


def screenshot(browser, walkthrough, name, size, words):
    """Step backward until the panel holds all of `words`, and save what the page shows."""
    page = browser.new_page(viewport=size, device_scale_factor=1.5, reduced_motion="reduce")
    page.set_content(walkthrough.html)
    page.keyboard.press("b")
    for _ in range(int(page.locator("input").get_attribute("max"))):
        page.keyboard.press("ArrowRight")
        if all(each in page.locator(".tgs-panel").inner_text() for each in words):
            page.screenshot(path=IMAGES / name)
            return
    raise LookupError(f"no step of the walk says {words}")


def main():
    ts.seed(0)
    IMAGES.mkdir(exist_ok=True)
    vanishing_gradient().save(IMAGES / "vanishing-gradient.svg")
    lstm_gates().save(IMAGES / "lstm-gates.svg")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        size = {"width": 1280, "height": 600}
        screenshot(browser, chain_rule(), "chain-rule.png", size, ["u1 = a × b"])
        size = {"width": 1280, "height": 1010}
        screenshot(browser, lstm(), "step-through.png", size, ["t = 1", "= f × c[0]"])
        timeline(browser)


if __name__ == "__main__":
    main()
