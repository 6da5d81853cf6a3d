"""A mask for each section of a stack."""

import numpy as np
import pytest
import tifffile
from support import Scene, pixels, refused

import itkcnnreg

SHIFTS = np.array([0, 3, -2, 2, -3])  # along y, of the left part; the rest goes the other way


@pytest.fixture(scope="module")
def torn():
    """Sections, and masks of their smaller part, which differ in width."""
    plane = pixels(Scene(2, (110, 80), filled=True).moving)
    masks = np.array([np.indices((64, 110))[1] < 40 + k for k in range(len(SHIFTS))])
    left, rest = ([plane[8 - s : 72 - s] for s in sign * SHIFTS] for sign in (1, -1))
    return np.where(masks, left, rest), masks


def error(stack, sections=slice(None)):
    """How far the left part of any section lies from that of the first, in pixels."""
    points = [stack.to_volume(k, [[20, 32 + shift]])[0, :2] for k, shift in enumerate(SHIFTS)]
    return np.abs(np.subtract(points, points[0]))[sections].max()


OPTIONS = {"drift": "remove", "flip": False}


def test_the_masked_part_is_aligned(torn):
    sections, masks = torn
    assert error(itkcnnreg.align_stack(sections, **OPTIONS)) > 1.5
    assert error(itkcnnreg.align_stack(sections, mask=masks, **OPTIONS)) < 0.3
    assert error(itkcnnreg.align_stack(sections, mask=masks[0], **OPTIONS)) < 0.3
    assert error(itkcnnreg.align_stack(np.where(masks, sections, np.nan), **OPTIONS)) < 0.3


@pytest.mark.parametrize(
    "options", [{"method": "mattes"}, {"method": "chamfer"}, {"deformable": True}], ids=str
)
def test_every_method_takes_the_masks(torn, options):
    stack = itkcnnreg.align_stack(torn[0], mask=torn[1], search=False, **OPTIONS, **options)
    assert error(stack) < 0.4


def test_the_commands_masks_outlast_their_files(torn, run_command, tmp_path):
    """Leaving out the three in the middle makes a pair that was not matched before."""
    tifffile.imwrite(tmp_path / "in.tif", torn[0], photometric="minisblack")
    (tmp_path / "masks").mkdir()
    for index, mask in enumerate(torn[1]):
        tifffile.imwrite(tmp_path / f"masks/{index}.tif", mask.astype(np.uint8))
    words = ["--mask", tmp_path / "masks", "--drift", "remove", "--no-flip", "-o", tmp_path / "a"]
    run_command("align", tmp_path / "in.tif", *words)
    (tmp_path / "masks").rename(tmp_path / "elsewhere")
    stack = itkcnnreg.load(tmp_path / "a")
    assert error(stack) < 0.3
    stack.finish(exclude=[1, 2, 3], rotate=90).save(tmp_path / "b")
    assert error(itkcnnreg.load(tmp_path / "b"), [0, 4]) < 0.3
    assert error(itkcnnreg.load(tmp_path / "b").finish(include=[1, 2, 3])) < 0.3
    assert error(stack.finish(flip=[2]).finish(flip=[2])) < 0.3
    assert error(stack.finish(spacing=(0.5, 0.5, 2), exclude=[1, 2, 3]), [0, 4]) < 0.15


def test_masks_that_do_not_fit_are_named(torn):
    sections, masks = torn
    with refused("is part of 3 masks; give one, or 5"):
        itkcnnreg.align_stack(sections, mask=list(masks[:3]))
    with refused("the mask of section 2: the mask is empty"):
        itkcnnreg.align_stack(sections, mask=masks * (SHIFTS != -2)[:, None, None])
    with refused("the mask of section 0: is 40×64"):
        itkcnnreg.align_stack(sections, mask=masks[..., :40])
