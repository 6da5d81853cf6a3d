"""Sections that have lost their specimen's shape, placed in a volume of another contrast."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage as ndi
from scipy.spatial.transform import Rotation
from support import image_on, pixels, refused, texture

import itkcnnreg
from itkcnnreg import align_stack
from itkcnnreg.core.geometry import Grid, affine, move
from itkcnnreg.core.models import RIGID
from itkcnnreg.core.resample import resample
from itkcnnreg.errors import NoMatchWarning
from itkcnnreg.synthetic.sectioning import mount

PIXEL, STEP = 0.02, 3  # mm, and planes from one section to the next


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    """A bent specimen, its sections each centred on its frame, and a tilted, coarser scan."""
    straight = texture((56, 80, 88), grain=3)
    bends = np.rint(9 * np.linspace(-1, 1, 56) ** 2).astype(int) - 4
    planes, folder = np.arange(11, 46, STEP), tmp_path_factory.mktemp("block")
    whole = np.stack([np.roll(plane, x, 1) for plane, x in zip(straight, bends, strict=True)])
    slides, truth = (
        mount(straight[planes], angle=180, shift=2),
        Grid.plain((88, 80, 56), (PIXEL,) * 3),
    )
    turn = Rotation.from_euler("xyz", [50, -20, 110], degrees=True).as_matrix()
    to_scan = affine(turn, [3, -1, 2] - turn @ truth.centre)
    grid = Grid((60, 56, 50), (0.03, 0.032, 0.036), (0.0, 0.0, 0.0), (-1, 0, 0, 0, 1, 0, 0, 0, 1))
    grid = grid.moved(affine(np.eye(3), [3, -1, 2] - grid.centre))
    back = RIGID.to_itk(np.linalg.inv(to_scan), np.zeros(3))
    labels = (
        np.digitize(ndi.gaussian_filter(whole, (0, 3, 3)), [0.2, 0.55]).astype(np.uint32)
        * 614454277
    )
    contrast = np.where(whole > 0.1, 1.2 - whole, 11 * whole).astype(np.float32)
    sitk.WriteImage(resample(image_on(truth, contrast), grid, back), folder / "scan.mha")
    sitk.WriteImage(
        resample(image_on(truth, labels), grid, back, labels=True), folder / "labels.mha"
    )
    (folder / "in").mkdir()
    for k, image in enumerate(slides.images):
        sitk.WriteImage(sitk.GetImageFromArray(image), folder / "in" / f"s{k}.png")

    def errors(stack, indices=range(12)):
        """In pixels, for each section."""
        for k, index in enumerate(indices):
            points = slides.tissue[index]
            true = np.c_[
                points + np.array([bends[planes[index]], 0]), [planes[index]] * len(points)
            ]
            found = stack.to_volume(k, move(slides.poses[index], points))
            yield np.linalg.norm(found - move(to_scan, true * PIXEL), axis=1).mean() / PIXEL

    shown = np.digitize(ndi.gaussian_filter(straight, (0, 3, 3)), [0.2, 0.55])[planes]
    return SimpleNamespace(folder=folder, slides=slides, errors=errors, labels=shown)


@pytest.fixture(scope="module")
def placed(block):
    spacing = (PIXEL, PIXEL, STEP * PIXEL)
    stack = align_stack(
        block.folder / "in", spacing=spacing, reference_volume=block.folder / "scan.mha"
    )
    stack.save(block.folder / "out", format="mha")
    return stack


def test_the_stack_gets_its_shape_and_place_from_the_volume(block, placed):
    assert max(block.errors(placed)) < 1.2
    assert placed.flagged in ([], [0])  # the tip is nearly round
    assert {each.GetName() for each in placed.transforms} == {"Euler2DTransform"}
    aligned, scan = (
        sitk.ReadImage(block.folder / name) for name in ("out/aligned.mha", "scan.mha")
    )
    tissue, seen = pixels(aligned) > 25, pixels(sitk.Resample(scan, aligned)) > 0.3
    assert (tissue & seen).sum() / (tissue | seen).sum() > 0.85


def test_its_labels_come_back_onto_each_slide(block, placed, tmp_path):
    kind = itkcnnreg.apply(
        block.folder / "out", block.folder / "labels.mha", tmp_path / "back", inverse=True
    )
    assert kind == "labels"
    for k in (2, 6, 9):
        found = pixels(itkcnnreg.read_image(tmp_path / f"back/s{k}.tif"))
        assert set(np.unique(found)) == {0, 614454277, 2 * 614454277}
        back = np.linalg.inv(block.slides.poses[k])[[1, 0, 2]][:, [1, 0, 2]]
        true = ndi.affine_transform(block.labels[k], back, order=0)
        assert (found // 614454277 == true)[true > 0].mean() > 0.8


def test_a_bare_volume_shows_the_whole_reference_at_any_resolution(block, placed, tmp_path):
    def back(source):
        return pixels(placed.resample(source, inverse=True, labels=True))

    scan = sitk.Cast(sitk.ReadImage(block.folder / "labels.mha") // 614454277, sitk.sitkUInt8)
    true, labels = back(scan), pixels(scan)
    assert true.any()
    np.testing.assert_array_equal(back(labels.repeat(2, 0).repeat(2, 1).repeat(2, 2)), true)
    for k, plane in enumerate(labels):
        sitk.WriteImage(sitk.GetImageFromArray(plane), tmp_path / f"b{k}.png")
    np.testing.assert_array_equal(back(tmp_path), true)
    with refused("is 60×56×40 and has no spacing"):
        back(labels[:40])


def test_finish_keeps_the_stack_in_that_space(block, placed):
    done = itkcnnreg.load(block.folder / "out").finish(exclude=[5], crop="tissue")
    assert max(block.errors(done)) < 1.2
    with refused("lies in the space of its reference volume"):
        placed.finish(rotate=10)


def test_the_example_finds_the_sizes_and_draws_the_volume_on_the_slides(
    block, tmp_path, monkeypatch
):
    arguments = block.folder / "in", block.folder / "scan.mha", tmp_path
    monkeypatch.setattr(sys, "argv", ["", *map(str, arguments)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/into_a_reference.py"))
    stack = itkcnnreg.load(tmp_path)
    assert np.mean([*block.errors(stack)]) < 1
    assert stack.record.output.spacing == pytest.approx((PIXEL, PIXEL, STEP * PIXEL), rel=0.05)
    overlay = pixels(itkcnnreg.read_image(tmp_path / "on_slides.png"))[360:]
    assert np.mean((overlay[..., 0] > 40) == (overlay[..., 1] > 60)) > 0.9


def test_a_reversed_order_is_found_and_takes_a_field(block):
    options = {"spacing": (PIXEL, PIXEL, None), "reference_volume": block.folder / "scan.mha"}
    stack = align_stack(block.slides.images[9:1:-1], deformable=True, **options)
    assert np.mean([*block.errors(stack, range(9, 1, -1))]) < 1
    assert stack.record.output.mirrored


def test_a_single_section_is_placed(block, tmp_path, run_command):
    scan = block.folder / "scan.mha"
    said = run_command(
        "align",
        block.folder / "in/s5.png",
        "--spacing",
        "20um",
        "--reference-volume",
        scan,
        "-o",
        tmp_path,
    )
    assert "lies in the space of scan.mha" in said
    stack = itkcnnreg.load(tmp_path)
    assert max(block.errors(stack, [5])) < 1
    assert stack.flagged == []


def test_another_specimen_leaves_the_plain_alignment(block, specimen, monkeypatch):
    monkeypatch.setattr(
        "itkcnnreg.stack.locating._SPANS", [0.82]
    )  # each further scale takes as long
    images = mount(specimen[:16:2], angle=20, shift=3).images
    with pytest.warns(NoMatchWarning, match="do not match scan.mha"):
        stack = align_stack(images, reference_volume=block.folder / "scan.mha")
    plain = align_stack(images)
    assert stack.record.output == plain.record.output
    assert stack.transforms[3].GetParameters() == plain.transforms[3].GetParameters()
    with refused("must be a volume"):
        align_stack(images, reference_volume=images[0])
