"""Corrections of a movie, from the page to the result that its command writes."""

import json
import shutil

import numpy as np
import pytest
import tifffile
from playwright.sync_api import expect
from support import refused

import itkcnnreg


def places(result, label):
    axes = "xyz"[: result.record.dimension]
    return np.column_stack([result.trace(label, axis) for axis in axes])


def on_screen(page, voxel, view=0):
    data = json.loads(page.inner_text("#data"))
    page.locator("#own").scroll_into_view_if_needed()
    box, (axes, corner) = page.locator("#own").bounding_box(), data["views"][view].values()
    at = corner + ((np.add(voxel, 0.5)) * data["scale"])[axes]
    return at * box["width"] / data["width"] + (box["x"], box["y"])


def test_two_swapped_neurons_of_a_real_movie_are_mended(show, apply_page, shared, tmp_path):
    movie, labels = tmp_path / "worm.tif", shared / "movies/worm_head.csv"
    frames = tifffile.imread(shared / "movies/worm_head.tif")[:6]
    tifffile.imwrite(movie, frames, imagej=True, metadata={"axes": "TYX"})
    good = itkcnnreg.track(movie, atlas=0, labels=labels)
    a, b = [
        n for n in np.unique(good.traces["label"]).tolist() if np.isfinite(places(good, n)).all()
    ][:2]
    wrong = itkcnnreg.Corrections(
        {k: {a: places(good, b)[k], b: places(good, a)[k]} for k in (3, 4, 5)}
        | {2: {n: places(good, n)[2] for n in (a, b)}}
    )
    bad = itkcnnreg.track(movie, atlas=0, labels=labels, corrections=wrong, reuse=good)
    bad.save(tmp_path / "out")
    assert np.linalg.norm(places(bad, a) - places(good, a), axis=1)[3:].min() > 3

    page = show(tmp_path / "out")
    page.locator("#slider").fill("3")
    page.mouse.click(*on_screen(page, places(bad, a)[3]))
    page.keyboard.down("Shift")
    page.mouse.click(*on_screen(page, places(bad, b)[3]))
    page.keyboard.up("Shift")
    page.click("#swap")
    expect(page.locator("#count")).to_have_text("1 correction")
    mended = apply_page(page)
    for label in (a, b):
        assert np.linalg.norm(places(mended, label) - places(good, label), axis=1).max() < 1


def test_labels_are_moved_in_depth_marked_absent_named_and_swapped(
    show, apply_page, tracked, tmp_path
):
    page, name = show(shutil.copytree(tracked.out, tmp_path / "out")), "</script>=1+1"
    page.locator("#slider").fill("4")
    wanted = places(tracked.result, 2)[4] + (2, 0, -1)
    page.mouse.move(*on_screen(page, places(tracked.result, 2)[4], 1))
    page.mouse.down()
    page.mouse.move(*on_screen(page, wanted, 1), steps=2)
    page.mouse.up()
    expect(page.locator("#label")).to_have_value("2")
    page.select_option("#label", "5")
    page.click("#absent")
    page.fill("#name", name)
    page.keyboard.press("Enter")
    page.select_option("#other", "7")
    page.fill("#from", "6")
    page.click("#swap")
    done = apply_page(page, tmp_path / "out")  # saved beside the page
    assert places(done, 2)[4] == pytest.approx(wanted, abs=0.3)
    assert np.isnan(places(done, 5)[4]).all()
    assert places(done, 5)[6:] == pytest.approx(places(tracked.result, 7)[6:], abs=0.5)

    page.reload()  # The new page has these, and adds to them.
    expect(page.locator("#count")).to_have_text("No corrections")
    expect(page.locator("#label option").nth(4)).to_have_text(name)
    page.locator("#slider").fill("7")
    page.select_option("#label", "7")
    page.click("#absent")
    again = apply_page(page)
    assert [np.isnan(places(again, n)[k]).all() for n, k in ((5, 4), (7, 7), (5, 7))] == [1, 1, 0]

    file = tmp_path / "corrections-2.json"
    content, options = json.loads(file.read_text()), {"labels": tracked.folder / "atlas.tif"}
    for change, words in (
        ({"result": "0"}, "another result"),
        ({"points": {"1": {"2": "x"}}}, "malformed"),
        ({"swaps": [[99, 1, 2]]}, "a swap is a frame"),
    ):
        file.write_text(json.dumps(content | change))
        with refused(words):
            itkcnnreg.track(
                tracked.folder / "frames", atlas=0, steps=2, corrections=file, **options
            )


def test_it_plays_and_a_click_on_a_trace_goes_to_its_frame_and_label(show, tracked):
    page = show(tracked.out)
    page.click("#play")
    page.wait_for_function("document.getElementById('slider').value > 1")
    page.click("#play")
    zoom = page.locator("#plot").bounding_box()["width"] / 2100
    page.click("#plot", position={"x": 1800 * zoom, "y": 5.5 * 60 * zoom})
    expect(page.locator("#caption")).to_contain_text("7: t7.mha")
    expect(page.locator("#label")).to_have_value("3")
