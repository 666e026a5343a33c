import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.files import run


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def view(browser, tmp_path):
    """Opens a command's report, which may raise no error and ask for no other file."""
    page, report, trouble = browser.new_page(offline=True), tmp_path / "report.html", []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on("request", lambda request: request.url == report.as_uri() or trouble.append(request))

    def open_report(*arguments, status):
        done = run(*arguments, "-o", report, cwd=tmp_path)
        assert done.returncode == status, done.stderr
        page.goto(report.as_uri())
        return page

    yield open_report
    page.close()
    assert trouble == []
