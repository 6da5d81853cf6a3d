import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from support import known_pair

import itkcnnreg

DISAGREEMENT = """id => {
  const shown = document.getElementById(id);
  const [width, height] = [shown.naturalWidth ?? shown.width, shown.naturalHeight ?? shown.height];
  const pen = new OffscreenCanvas(width, height).getContext("2d");
  pen.drawImage(shown, 0, 0);
  const data = pen.getImageData(0, 0, width, height).data;
  let total = 0;
  for (let i = 0; i < data.length; i += 4) total += Math.abs(data[i] - data[i + 1]);
  return 4 * total / data.length;
}"""


def test_flagged_sections_come_first_and_lead_to_the_viewer(show, result):
    page = show(result)
    assert page.locator("section").first.get_attribute("id") == "flagged"
    expect(page.locator("#flagged td.name")).to_have_text(["s180.png"])
    page.click("#flagged a")
    expect(page.locator("#caption")).to_contain_text("16: s180.png · blank")


def test_the_slider_the_keys_the_sheet_and_the_plots_step_through_sections(show, result):
    page = show(result)
    caption = expect(page.locator("#caption"))
    page.locator("#slider").fill("3")
    page.keyboard.press("ArrowRight")
    caption.to_contain_text("4: s50.png")
    page.keyboard.press("Shift+ArrowRight")
    caption.to_contain_text("16: s180.png")
    expect(page.locator("#reason")).to_contain_text("little or no tissue")
    page.locator("#plots svg").first.locator("circle").nth(20).click()
    caption.to_contain_text("20: s220.png")
    page.locator("#cards button").nth(7).click()
    caption.to_contain_text("7: s80.png")
    page.check("#only-flagged")
    expect(page.locator("#cards button:visible")).to_have_count(1)


def test_cuts_have_true_aspect_and_a_true_scale_bar(show, result):
    figure = show(result).locator("#cuts figure").first
    picture, bar = (figure.locator(part).bounding_box() for part in ("canvas", ".bar"))
    length, unit = figure.locator(".bar").inner_text().split()
    assert unit == "µm"
    assert picture["height"] / bar["width"] * float(length) == pytest.approx(25 * 10, rel=0.02)


def test_a_pair_is_overlaid_on_its_fixed_image(show, section, tmp_path):
    itkcnnreg.register(*known_pair(section, 60)[:2]).save(tmp_path / "out")
    page = show(tmp_path / "out")
    assert page.evaluate(DISAGREEMENT, "overlay") < 0.2 * page.evaluate(DISAGREEMENT, "before")


def test_file_names_stay_text(show, specimen, tmp_path):
    name = "&lt;b&gt; {{x}} 'é'"
    for index, plane in enumerate([*specimen[:2], 0 * specimen[0]]):
        Image.fromarray(np.uint8(plane * 255)).save(tmp_path / f"{name}{index}.png")
    itkcnnreg.align_stack(tmp_path).save(tmp_path / "out")
    page = show(tmp_path / "out")
    expect(page.locator("#flagged td.name")).to_have_text([f"{name}2.png"])
    expect(page.locator("#caption")).to_contain_text(f"{name}1.png")
    expect(page.locator("#cards .name").first).to_have_text(f"0: {name}0.png")


def test_a_deformable_page_shows_the_field_and_its_jacobian(show, bent):
    page = show(bent.folder / "out")
    expect(page.locator("#figures")).to_contain_text("Jacobian runs from 0.")
    assert page.evaluate(DISAGREEMENT, "overlay") < 0.3 * page.evaluate(DISAGREEMENT, "before")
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
