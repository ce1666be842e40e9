"""Pictures among JupyterLab's own outputs and keys."""

import json
import shutil

import pytest

from tests.test_notebooks import lab  # noqa: F401
from tests.viz.reading import leaf
from tinygrad_seq import viz

pytestmark = pytest.mark.browser
SOURCE = """import tinygrad_seq as ts
from tinygrad_seq import viz
viz.step_through(ts.tensor(2.0, requires_grad=True, name="a") * 3)"""


def write_notebook(path, outputs):
    import nbformat

    make = nbformat.v4
    cells = [make.new_code_cell(SOURCE, outputs=outputs), make.new_code_cell("6 * 7")]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(make.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


def test_an_output_starts_on_its_own_and_takes_only_its_own_keys(lab, tmp_path):  # noqa: F811
    import nbformat
    from playwright.sync_api import expect, sync_playwright

    stored = {"text/html": viz.step_through(leaf(2.0, "a") * 3)._repr_html_()}
    write_notebook(tmp_path / "untrusted.ipynb", [nbformat.v4.new_output("display_data", stored)])
    write_notebook(tmp_path / "run.ipynb", [])
    patience = {"timeout": 120_000}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 1100})
        page.goto(lab("untrusted.ipynb"))
        expect(page.locator("img[alt^='The graph of']")).to_be_visible(**patience)

        page.evaluate("""async () => {
            const { commands } = jupyterapp;
            const panel = await commands.execute("docmanager:open", { path: "run.ipynb" });
            await panel.sessionContext.ready;
            await commands.execute("notebook:run-cell");
        }""")
        notebook = page.locator(".jp-Notebook:visible")
        position = notebook.get_by_role("slider")
        notebook.get_by_role("button", name="Next").click(**patience)
        expect(position).to_have_value("1")

        # To JupyterLab, B means "insert a cell".
        page.keyboard.press("b")
        expect(position).to_have_value("2")
        expect(notebook.locator(".jp-Cell")).to_have_count(2)

        # Escape closes what is open in the picture. With nothing open, it is JupyterLab's.
        page.evaluate("""() => {
            window.escapes = 0;
            addEventListener("keydown", (event) => (escapes += event.key === "Escape"));
        }""")
        notebook.locator(".variable").first.click()
        page.keyboard.press("Escape")
        expect(notebook.locator(".chosen")).to_have_count(0)
        assert page.evaluate("escapes") == 0

        with page.expect_response(lambda r: r.request.method == "PUT" and "run.ipynb" in r.url):
            page.keyboard.press("Control+s")
        assert json.loads((tmp_path / "run.ipynb").read_text())["cells"][0]["outputs"]

        page.keyboard.press("Shift+Enter")
        expect(notebook.locator(".jp-InputPrompt").first).to_have_text("[2]:", **patience)
        notebook.get_by_role("button", name="Next").click()
        expect(position).to_have_value("1")
        page.evaluate(
            "jupyterapp.commands.commandExecuted.connect((_, { id }) => (window.ran = id))"
        )
        page.keyboard.press("Escape")
        page.wait_for_function("escapes === 1 || window.ran === 'notebook:enter-command-mode'")
