"""Corrections of stacks and pairs, from the page to the result that its command writes."""

import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from playwright.sync_api import expect
from scipy import ndimage as ndi
from skimage.registration import phase_cross_correlation
from support import known_pair, tilted_grid

import itkcnnreg
from itkcnnreg.core.displacement import linear_part
from itkcnnreg.core.geometry import gap, rigid
from itkcnnreg.core.models import to_linear
from itkcnnreg.synthetic.sectioning import mount

GREYS = """async id => {
  for (let k = 0; k < 3 || document.body.ariaBusy === "true"; k++) {
    await new Promise(requestAnimationFrame);
  }
  const canvas = document.getElementById(id);
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return [canvas.height, [...data.filter((_, k) => k % 4 === 0)].join(" ")];
}"""


def greys(page, name="section"):
    height, text = page.evaluate(GREYS, name)
    return np.array(text.split(), float).reshape(height, -1)


def view_of(page):
    """From the editor's pixels, counted from their corner, to the aligned plane."""
    return np.array([*json.loads(page.inner_text("#data"))["view"], (0, 0, 1)])


def on_screen(page, point, name="section"):
    canvas = page.locator(f"#{name}")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    zoom = box["width"] / int(canvas.get_attribute("width"))
    return box["x"] + point[0] * zoom, box["y"] + point[1] * zoom


def drag(page, start, step):
    page.mouse.move(*on_screen(page, start))
    page.mouse.down()
    page.mouse.move(*on_screen(page, np.add(start, step)), steps=3)
    page.mouse.up()


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def pixels_apart(first, second, index=0):
    *centre, reach = first.record.focus
    poses = (linear_part(each.transforms[index]) for each in (first, second))
    return gap(*poses, np.array(centre), reach / 2) / min(first.record.canvas.spacing)


def spoilt(result, index, degrees, shift):
    centre = np.array(result.record.focus[:2])
    step = rigid(np.radians(degrees), centre + np.multiply(shift, result.record.canvas.spacing))
    pose = linear_part(result.transforms[index]) @ step @ rigid(0, -centre)
    return result.finish(place={index: to_linear(pose, centre)})


@pytest.fixture(scope="module")
def small(specimen, tmp_path_factory):
    """Eight sections with oblong pixels, turned, cropped and oriented."""
    folder = tmp_path_factory.mktemp("small")
    sitk.WriteImage(
        sitk.GetImageFromArray(mount(specimen[:8], angle=20, shift=4).images), folder / "s.tif"
    )
    found = itkcnnreg.align_stack(folder / "s.tif", spacing=(0.002, 0.002, 0.01))
    found.finish(rotate=30, crop="tissue", orientation="coronal").save(folder / "out")
    return folder / "out"


@pytest.fixture
def own(small, tmp_path):
    """A copy under a name that a shell needs quoted."""
    return shutil.copytree(small, tmp_path / "it's mine")


def test_a_spoilt_section_of_a_real_stack_is_mended(show, apply_page, shared, tmp_path):
    files = sorted((shared / "series/mouse_nissl").iterdir(), key=lambda file: file.name[-8:])
    good = itkcnnreg.align_stack(files[30:39])
    spoilt(good, 4, 100, (25, -14)).save(tmp_path / "bad")
    page = show(tmp_path / "bad")
    page.click("#flagged a")
    press(page, "r")
    drag(page, (100, 100), (22, -11))
    mended = apply_page(page)
    assert pixels_apart(good, mended, 4) < 1
    assert (mended.flagged, mended.sections[4].status) == ([], "placed")


def test_what_the_page_shows_is_what_is_written(show, apply_page, own):
    page = show(own)
    page.locator("#slider").fill("4")
    drag(page, (40, 40), (6, -4))
    press(page, "e e e f d")
    page.check("#locked")
    page.check("#follow")
    page.select_option("#mode", "alone")
    shown = {}
    for index in (3, 4, 6):
        page.locator("#slider").fill(str(index))
        shown[index] = greys(page)
    done, view = apply_page(page), view_of(page)
    volume = sitk.GetArrayFromImage(itkcnnreg.read_image(done.record.saved_image()))
    for index, picture in shown.items():
        centres = np.indices(picture.shape)[::-1].T + 0.5
        at = done.record.canvas.to_index(centres @ view[:2, :2].T + view[:2, 2])
        written = ndi.map_coordinates(volume[index].astype(float), at.T[::-1], order=1)
        assert np.corrcoef(picture.ravel(), written.ravel())[0, 1] > 0.98
        assert abs(phase_cross_correlation(picture, written, upsample_factor=10)[0]).max() < 0.3
    before = itkcnnreg.load(own)
    assert [pixels_apart(before, done, k) > 5 for k in range(8)] == [k >= 4 for k in range(8)]


def test_the_cuts_move_and_follow_the_corrections(show, own):
    page = show(own)
    page.locator("#cuts").scroll_into_view_if_needed()
    first = greys(page, "cut-x")
    page.locator("#at-y").fill("30")
    moved = greys(page, "cut-x")
    assert abs(first - moved).mean() > 5
    page.evaluate("document.activeElement.blur()")
    press(page, "d d d")
    shifted = greys(page, "cut-x")
    assert np.flatnonzero(abs(shifted - moved).mean(1) > 1).tolist() == [4]
    assert shifted[4, 10:-10] == pytest.approx(moved[4, 7:-13], abs=3)


def test_landmarks_and_runners_up_place_a_section(show, apply_page, small, tmp_path):
    good = itkcnnreg.load(small)
    bad = spoilt(good, 4, 150, (5, 3))
    bad.save(tmp_path / "bad")
    page = show(tmp_path / "bad")
    page.select_option("#rivals", "0")
    assert pixels_apart(good, apply_page(page), 4) < 1

    page.click("#undo")
    page.select_option("#mode", "landmarks")
    poses, view = [linear_part(each.transforms[4]) for each in (bad, good)], view_of(page)
    for point in (30, 30, 1), (70, 35, 1), (45, 70, 1):
        page.mouse.click(
            *on_screen(page, np.linalg.solve(poses[0] @ view, poses[1] @ view @ point))
        )
        page.mouse.click(*on_screen(page, point, "neighbour"))
    page.click("#fit")
    page.check("#locked")
    assert pixels_apart(good, apply_page(page), 4) < 0.5


def test_sections_are_excluded_moved_and_accepted(show, apply_page, result, tmp_path):
    page = show(shutil.copytree(result, tmp_path / "copy"))
    press(page, "x Shift+ArrowRight k")
    expect(page.locator("#cards .flagged")).to_have_count(0)
    page.locator("#slider").fill("2")
    page.fill("#position", "3")
    page.keyboard.press("Enter")
    done = apply_page(page)
    assert (done.flagged, done.record.order[:5]) == ([], [0, 1, 3, 2, 4])
    assert [done.sections[k].status for k in (2, 12, 16)] == ["placed", "excluded", "blank"]


def test_changes_are_undone_kept_over_a_reload_and_loaded_again(show, own, tmp_path):
    page = show(own)
    count = expect(page.locator("#count"))
    press(page, "x ArrowRight k Control+z")
    count.to_have_text("1 correction")
    press(page, "Control+y")
    page.reload()
    count.to_have_text("2 corrections")
    with page.expect_download() as saved:
        page.click("#save")
    page.click("#reset")
    press(page, "ArrowLeft f")
    page.set_input_files("#load", saved.value.path())
    count.to_have_text("3 corrections")

    content = json.loads(saved.value.path().read_text())
    for change, words in (
        ({"result": "0"}, "another result"),
        ({"sections": {"9": {}}}, "no section 9"),
        ({"sections": {"1": {"transform": [[0, 0, 0]] * 2}}}, "malformed"),
        ({"order": [0, 1]}, "each section once"),
    ):
        (tmp_path / "<b>.json").write_text(json.dumps(content | change))
        page.set_input_files("#load", tmp_path / "<b>.json")
        expect(page.locator("#message")).to_contain_text("<b>.json was not loaded")
        expect(page.locator("#message")).to_contain_text(words)
        count.to_have_text("3 corrections")


def test_a_pair_is_mended(show, apply_page, section, tmp_path):
    fixed, moving, _ = known_pair(section, 180, grid=tilted_grid())
    files = tmp_path / "a.mha", tmp_path / "b.mha"
    for image, file in zip((fixed, moving), files, strict=True):
        sitk.WriteImage(image, file)
    bad = itkcnnreg.register(*files, search=False)
    bad.save(tmp_path / "bad")
    page = show(tmp_path / "bad")
    press(page, "r r")
    mended = apply_page(page)
    assert (bad.status, mended.status) == ("doubtful", "ok")
    assert pixels_apart(itkcnnreg.register(*files), mended) < 0.2
