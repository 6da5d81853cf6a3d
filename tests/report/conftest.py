import shlex
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import itkcnnreg

OWN = "data:", "blob:"


@pytest.fixture(scope="package")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if program is None:
        pytest.skip("neither chromium nor google-chrome is on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-background-networking"]
        )


@pytest.fixture
def show(browser):
    """Open a result's page. It must raise no error and ask for nothing but itself."""
    page, faults = browser.new_page(viewport={"width": 1366, "height": 768}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "request",
        lambda r: r.url.startswith(OWN) or r.url.endswith("/report.html") or faults.append(r.url),
    )

    def show(folder):
        page.goto((folder / "report.html").as_uri())
        if page.locator("#caption").count():
            expect(page.locator("#caption")).to_contain_text("confidence")
        return page

    yield show
    page.close()
    assert faults == []


@pytest.fixture
def apply_page(run_command, tmp_path, monkeypatch):
    """Save a page's corrections, run the command that it shows, and open what that writes."""

    def apply_page(page, place=tmp_path):
        with page.expect_download() as saved:
            page.click("#save")
        saved.value.save_as(place / saved.value.suggested_filename)
        monkeypatch.chdir(place)
        _, *words = shlex.split(page.inner_text("#command"))
        run_command(*words)
        return itkcnnreg.load(words[words.index("-o") + 1])

    return apply_page
