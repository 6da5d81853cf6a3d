import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import known_pair

import itkcnnreg

DISAGREEMENT = """id => {
  const canvas = document.getElementById(id);
  const data = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
  let total = 0;
  for (let i = 0; i < data.length; i += 4) total += Math.abs(data[i] - data[i + 1]);
  return 4 * total / data.length;
}"""


@pytest.fixture(scope="module")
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
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda r: r.url.endswith("/report.html") or faults.append(r.url))

    def show(folder):
        page.goto((folder / "report.html").as_uri())
        expect(page.locator("#caption")).to_contain_text("confidence")
        return page

    yield show
    page.close()
    assert faults == []


def test_flagged_sections_come_first_and_lead_to_the_viewer(show, result):
    page = show(result)
    assert page.locator("section").first.get_attribute("id") == "flagged"
    expect(page.locator("#flagged td.name")).to_have_text(["s180.png"])
    page.click("#flagged a")
    expect(page.locator("#caption")).to_contain_text("16: s180.png · blank")


def test_the_slider_and_the_overlay_show_the_alignment(show, result):
    page = show(result)
    page.locator("#slider").fill("3")
    expect(page.locator("#caption")).to_contain_text("3: s40.png")
    assert page.evaluate(DISAGREEMENT, "after") < 0.5 * page.evaluate(DISAGREEMENT, "before")
    page.locator("#plots svg").first.locator("circle").nth(20).click()
    expect(page.locator("#caption")).to_contain_text("20: s220.png")


def test_cuts_have_true_aspect_and_a_true_scale_bar(show, result):
    figure = show(result).locator("#cuts figure").first
    picture, bar = (figure.locator(part).bounding_box() for part in ("img", ".bar"))
    length, unit = figure.locator(".bar").inner_text().split()
    assert unit == "µm"
    assert picture["height"] / bar["width"] * float(length) == pytest.approx(25 * 10, rel=0.02)


def test_a_pair_is_overlaid_on_its_fixed_image(show, section, tmp_path):
    itkcnnreg.register(*known_pair(section, 60)[:2]).save(tmp_path / "out")
    page = show(tmp_path / "out")
    assert page.evaluate(DISAGREEMENT, "after") < 0.2 * page.evaluate(DISAGREEMENT, "before")


def test_file_names_stay_text(show, specimen, tmp_path):
    name = "&lt;b&gt; {{x}} 'é'"
    for index, plane in enumerate([*specimen[:2], 0 * specimen[0]]):
        Image.fromarray(np.uint8(plane * 255)).save(tmp_path / f"{name}{index}.png")
    itkcnnreg.align_stack(tmp_path).save(tmp_path / "out")
    page = show(tmp_path / "out")
    expect(page.locator("#flagged td.name")).to_have_text([f"{name}2.png"])
    expect(page.locator("#caption")).to_contain_text(f"{name}1.png")


def test_a_deformable_page_shows_the_field_and_its_jacobian(show, bent):
    page = show(bent.folder / "out")
    expect(page.locator("#field")).to_contain_text("Jacobian runs from 0.")
    assert page.evaluate(DISAGREEMENT, "after") < 0.3 * page.evaluate(DISAGREEMENT, "before")
    assert min(page.evaluate(DISAGREEMENT, name) for name in ("mesh", "change", "support")) > 2
    expect(page.locator("#checks")).to_be_visible()


def test_a_movies_page_moves_through_time(show, tracked):
    page, picture = show(tracked.out), "id => document.getElementById(id).toDataURL()"
    expect(page.locator("h1")).to_contain_text("14 labels tracked through 8 frames")
    first = page.evaluate(picture, "own")
    page.locator("#slider").fill("5")
    expect(page.locator("#caption")).to_contain_text("5: t5.mha · ok")
    assert page.evaluate(picture, "own") != first
    assert page.evaluate(DISAGREEMENT, "own") > 0.5 > page.evaluate(DISAGREEMENT, "after")
    page.locator("#plot").click(position={"x": 100, "y": 20})
    expect(page.locator("#caption")).to_contain_text("0: t0.mha")
