import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium")
    assert path, "the browser tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens markup from a file. Any script error or further request fails the test."""
    pages, errors, requests = [], [], []

    def open_page(markup, **options):
        path = tmp_path / f"{len(pages)}.html"
        path.write_text(markup, encoding="utf-8")
        page = browser.new_page(**{"reduced_motion": "reduce"} | options)
        pages.append(page)
        page.set_default_timeout(10_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda sent: sent.url == path.as_uri() or requests.append(sent.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not errors and not requests
