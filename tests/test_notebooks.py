"""The course runs cleanly, its stored outputs are fit to publish, and it works in JupyterLab.

The notebooks assert their own claims, so running them checks those too.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / "notebooks"
each_notebook = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem
)


def sections_without_a_picture(cells):
    pictured, heading = {}, None
    for cell in cells:
        if cell["cell_type"] == "markdown":
            for heading in re.findall(r"^## (.*)", "".join(cell["source"]), re.MULTILINE):
                pictured[heading] = False
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            if "image/png" in data or "<img " in "".join(data.get("text/html", "")):
                pictured[heading] = True
    return [heading for heading, found in pictured.items() if not found]


@pytest.mark.slow
@each_notebook
def test_it_runs_without_an_error_or_a_warning(path):
    from notebooks.refresh import execute

    assert sections_without_a_picture(execute(path).cells) == ["Exercises"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "message"),
    [("assert 1 == 2, 'untrue'", "untrue"), ("import warnings; warnings.warn('odd')", "warned")],
)
def test_a_notebook_that_fails_or_warns_is_not_refreshed(tmp_path, source, message):
    import nbformat
    from nbclient.exceptions import CellExecutionError

    from notebooks.refresh import refresh

    path = tmp_path / "bad.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), path)
    before = path.read_bytes()
    with pytest.raises((CellExecutionError, RuntimeError), match=message):
        refresh(path)
    assert path.read_bytes() == before


@each_notebook
def test_the_stored_outputs_are_fit_to_publish(path):
    text = path.read_text(encoding="utf-8")
    cells = json.loads(text)["cells"]
    counts = [cell["execution_count"] for cell in cells if cell["cell_type"] == "code"]
    assert counts == list(range(1, len(counts) + 1)), "run notebooks/refresh.py"
    assert sections_without_a_picture(cells) == ["Exercises"]
    assert not any("execution" in cell["metadata"] for cell in cells)  # timestamps
    assert not re.findall(r"ipykernel_\d+|/[\w.-]+/[\w./-]+\.py\b", text)
    assert path.stat().st_size < 2**20


@each_notebook
def test_its_links_lead_somewhere(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    prose = "".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    links = re.findall(r"\]\((.*?)\)", prose)
    assert links
    assert [link for link in links if not (FOLDER / link).exists()] == []


@pytest.fixture
def lab(tmp_path):
    """A JupyterLab on loopback, with a copy of notebook 1. Gives that notebook's address."""
    name, token = "1_scalars.ipynb", secrets.token_hex()
    shutil.copy(FOLDER / name, tmp_path)
    settings = {
        f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")
    }
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        # These three would otherwise call out to the network.
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options],
        cwd=tmp_path,
        env=os.environ | settings | {"JUPYTER_TOKEN": token},
    ) as server:
        try:
            # The server writes this page once it listens, after the file that gives its port.
            while not any((tmp_path / "RUNTIME").glob("jpserver-*-open.html")):
                assert server.poll() is None, "JupyterLab did not start"
                time.sleep(0.1)
            (description,) = (tmp_path / "RUNTIME").glob("jpserver-*.json")
            port = json.loads(description.read_text())["port"]
            yield f"http://127.0.0.1:{port}/lab/tree/{name}?token={token}"
        finally:
            server.terminate()


@pytest.mark.browser
def test_a_student_steps_through_a_picture_in_jupyterlab(lab):
    from playwright.sync_api import expect, sync_playwright

    patience = {"timeout": 120_000}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 9000})  # every cell in view
        page.goto(lab)

        # JupyterLab runs no script from a notebook that it did not execute, so the stills show.
        stills = page.locator(".jp-OutputArea img[alt^='The graph of']:visible")
        expect(stills).to_have_count(3, **patience)

        expect(page.get_by_text("| Idle")).to_be_visible(**patience)
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => {})")
        walks = page.locator(".tgs-walk:visible")
        expect(walks).to_have_count(2, **patience)
        expect(stills).to_have_count(0)

        walk, other = walks.all()
        position = walk.get_by_role("slider")
        walk.get_by_role("button", name="Next").click()
        expect(position).to_have_value("1")
        page.keyboard.press("ArrowRight")
        expect(position).to_have_value("2")
        expect(walk.locator(".tgs-panel")).to_contain_text("prediction = w * 3 + b")

        # To JupyterLab, B means "insert a cell". Here it goes to the start of backward.
        cells = page.locator(".jp-Cell").count()
        page.keyboard.press("b")
        expect(position).not_to_have_value("2")
        assert page.locator(".jp-Cell").count() == cells

        page.keyboard.press("End")
        expect(walk.locator(".tgs-panel")).to_contain_text(re.compile(r"\b12\b"))  # w.grad
        expect(other.get_by_role("slider")).to_have_value("0")
