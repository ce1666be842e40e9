"""Working the page, and reading it, through Playwright."""

import numpy as np


def notebook(*pictures, body=""):
    outputs = "".join(picture._repr_html_() for picture in pictures)
    return f'<!DOCTYPE html><meta charset="utf-8"><body {body}>{outputs}'


def position(within):
    return int(within.locator("input").input_value())


def press(within, action):
    within.locator(f"[data-do={action}]").click()


def panel(within):
    return within.locator(".tgs-panel").inner_text()


def view(page):
    return [*map(float, page.locator(".scene").get_attribute("viewBox").split())]


def numbers(locator):
    cells = locator.locator(":scope > .tgs-number, td")
    return np.array(cells.evaluate_all("cells => cells.map((cell) => Number(cell.dataset.value))"))


def click_value(page, name):
    page.locator(f".variable:has(> title:text-is('{name}'))").first.click()


def point_at_step(page, time):
    """Move the mouse to a step of the timeline, by the axis's own labels."""
    ticks = page.locator(".tgs-tick")
    (first, start), (last, end) = (
        (int(tick.text_content()), box["x"] + box["width"] / 2)
        for tick in (ticks.first, ticks.last)
        for box in [tick.bounding_box()]
    )
    y = page.locator(".tgs-charts").bounding_box()["y"] + 40
    page.mouse.move(round(start + (end - start) * (time - first) / (last - first)), y)


def open_step(page, time):
    point_at_step(page, time)
    page.mouse.down()
    page.mouse.up()
