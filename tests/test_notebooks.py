"""The course runs cleanly, survives its exercises, is fit to publish, and works in JupyterLab.

course/claims.py holds what the notebooks claim, and course/exercises.py solves each exercise.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import symtable
import sys
import time

import pytest

from tests.course.exercises import EXERCISES, FOLDER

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


def sources_of(path, kind):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == kind]


def text_of(path, kind):
    return "\n".join(sources_of(path, kind))


def globals_read(table):
    own = {each.get_name() for each in table.get_symbols() if each.is_global()}
    return own.union(*map(globals_read, table.get_children()))


@each_notebook
def test_no_later_cell_replaces_what_a_cell_reads_so_any_can_run_again(path):
    replaced_later = set()
    for source in reversed(sources_of(path, "code")):
        table = symtable.symtable(source, path.name, "exec")
        assigned = {each.get_name() for each in table.get_symbols() if each.is_assigned()}
        assert (globals_read(table) - assigned) & replaced_later == set(), source
        replaced_later |= assigned


@pytest.mark.slow
@each_notebook
def test_its_claims_hold_and_it_survives_its_exercises(path):
    from tests.course.student import studying

    number = int(path.name[0])
    with studying(number) as student:
        assert sections_without_a_picture(student.cells) == ["Exercises"]
        for position in range(len(EXERCISES[number])):
            student.do_exercise(position)


@each_notebook
def test_it_holds_no_asserts_and_each_exercise_has_a_solution(path):
    assert "assert" not in text_of(path, "code")
    listed = re.findall(r"^\d+\. ", text_of(path, "markdown").partition("## Exercises")[2], re.M)
    assert len(listed) == len(EXERCISES[int(path.name[0])]) > 0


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
def test_its_links_stay_in_the_folder_that_jupyterlab_serves(path):
    links = set(re.findall(r"\]\((.*?)\)", text_of(path, "markdown")))
    assert links and links <= {each.name for each in FOLDER.iterdir()}


@pytest.fixture
def lab(tmp_path):
    """A JupyterLab on loopback, with a copy of the course. Gives each notebook's address."""
    token = secrets.token_hex()
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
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
            yield lambda name: f"http://127.0.0.1:{port}/lab/tree/{name}?token={token}"
        finally:
            server.terminate()


@contextlib.contextmanager
def opened(url, height):
    """A page in Chromium, which must be tall enough to have every cell in view."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": height})
        page.goto(url)
        yield page
        browser.close()


@pytest.mark.browser
def test_a_student_steps_through_a_picture_in_jupyterlab(lab):
    from playwright.sync_api import expect

    patience = {"timeout": 120_000}
    with opened(lab("1_scalars.ipynb"), height=9000) as page:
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


@pytest.mark.browser
def test_the_equations_are_typeset_and_the_last_link_opens_in_jupyterlab(lab):
    from playwright.sync_api import expect

    patience = {"timeout": 120_000}
    with opened(lab("7_your_own_cell.ipynb"), height=12000) as page:
        expect(page.locator(".jp-RenderedLatex mjx-mfrac")).to_be_visible(**patience)
        expect(page.locator("mjx-merror")).to_have_count(0)

        page.get_by_role("link", name="8. Forecasting").click(**patience)
        expect(page.get_by_role("heading", name="8. Forecasting")).to_be_visible(**patience)
