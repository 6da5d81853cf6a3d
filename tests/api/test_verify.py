import json

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image, ImageDraw
from scipy import ndimage as ndi
from skimage.data import gravel
from support import (
    Scene,
    bent_pair,
    image_on,
    known_pair,
    pixels,
    refused,
    texture,
    tilted_grid,
)

from itkcnnreg import align_stack, load, register, track, verify
from itkcnnreg.core.displacement import displacements
from itkcnnreg.core.geometry import Grid, rigid
from itkcnnreg.core.ink import with_ink_dimmed
from itkcnnreg.movie.placing import Pose
from itkcnnreg.stages import Learned
from itkcnnreg.synthetic.sectioning import mount

UNMOVED = sitk.TranslationTransform(2)


def test_a_right_transform_is_trusted_and_a_wrong_one_is_not(scene):
    truth = scene.linear("affine")
    right = verify(scene.image(truth), scene.moving, truth)
    assert (right.status, right.reason) == ("ok", None)
    assert right.confidence > 0.8
    assert scene.error(right.transform, truth) == 0
    wrong = verify(scene.image(truth), scene.moving, scene.linear(degrees=50))
    assert wrong.confidence < 0.1
    assert "pose fits better" in wrong.reason


@pytest.mark.parametrize(("scale", "words"), [(1.25, "times larger"), (0.87, "times smaller")])
def test_another_scale_is_named(section, scale, words):
    fixed, moving, _ = known_pair(section, 40, grid=tilted_grid())
    moving.SetSpacing(np.multiply(moving.GetSpacing(), scale))
    reason = register(fixed, moving).reason
    assert words in reason
    assert float(reason.split()[5]) == pytest.approx(max(scale, 1 / scale), abs=0.02)


def test_a_slightly_larger_specimen_in_inverted_contrast_is_no_cause(section):
    fixed, moving, _ = known_pair(section, 40, grid=tilted_grid())
    moving.SetSpacing(np.multiply(moving.GetSpacing(), 1.04))
    assert register(fixed, 1 - moving).status == "ok"


def test_each_cause_is_named():
    picture, (y, x) = gravel()[:150, :190].astype(np.float32), np.indices((150, 190))
    torn = np.where(x < 60, np.roll(picture, 10, 0), np.roll(picture, -8, 0))
    lattice, organ = np.sin(x / 4) * np.sin(y / 4), texture((110, 140))
    assert "two pieces" in register(picture, torn).reason
    assert "repeats" in register(lattice[:128], lattice[17:]).reason
    assert "unrelated" in register(picture, gravel()[300:450, 300:490]).reason
    assert "mirror" in register(organ, organ[::-1]).reason
    assert "overlap" in verify(organ, organ, sitk.TranslationTransform(2, (900, 0))).reason


def test_a_mask_of_a_few_pixels_proves_nothing(section):
    fixed, moving, _ = known_pair(section, 100)
    mask = np.zeros((150, 170), np.uint8)
    mask[70:76, 60:66] = 1
    assert register(fixed, moving, fixed_mask=mask).status != "ok"


@pytest.mark.parametrize("model", [None, "fcn"])
def test_a_section_left_upside_down_is_flagged(section, model):
    fixed, moving, _ = known_pair(section, 180)
    assert register(fixed, moving, stages=[Learned(model=model, search=False)]).status == "doubtful"


def test_a_round_volume_is_flagged():
    grid = Scene(3).grid
    ball = np.linalg.norm(grid.points - grid.centre, axis=-1)
    image = image_on(grid, np.exp(-((ball / 10) ** 4)).astype(np.float32))
    assert verify(image, image, sitk.Euler3DTransform(grid.centre, 0, 0, 1)).status == "doubtful"


def test_a_padded_cut_at_the_wrong_place_is_flagged():
    whole = texture((36, 40, 48))
    cut = np.pad(whole[8:26, 8:28, 6:26], 5)
    truth, wrong = (sitk.TranslationTransform(3, (x, 3, 3)) for x in (1, 15))
    assert [verify(cut, whole, each).status for each in (truth, wrong)] == ["ok", "doubtful"]


def test_a_field_that_invents_motion_is_flagged():
    """It stretches a stripped specimen over the outline of the whole one."""
    whole = texture((130, 150))
    depth = ndi.distance_transform_edt(whole > 0.05)
    grid = Grid.plain((150, 130))
    inward = (grid.centre - grid.points) * 0.22 * np.clip(1.6 - depth / 20, 0, 1)[..., None]
    field = sitk.DisplacementFieldTransform(image_on(grid, inward))
    assert verify(whole, whole * (depth > 9), UNMOVED).status == "ok"
    assert "support map" in verify(whole, whole * (depth > 9), field).reason


def test_the_support_map_shows_where_a_field_is_a_guess(tmp_path):
    grid = tilted_grid((120, 150))
    fixed, moving, truth = bent_pair(grid, sitk.Euler2DTransform(grid.centre, 2.0, (3, -2)))
    values = pixels(fixed)
    values[55:95, 62:90] = 0.5
    verify(image_on(grid, values), moving, truth).save(tmp_path / "out")
    result = load(tmp_path / "out")
    lesion, healthy = (
        result.support.EvaluateAtPhysicalPoint(grid.to_physical(at)) for at in ((75, 75), (42, 75))
    )
    assert (result.status, lesion < 0.1, healthy > 0.9) == ("ok", True, True)


def test_a_joint_where_the_outline_jumps_is_flagged(specimen):
    images = mount(specimen[:10], angle=20, shift=4).images
    for k in range(6, 10):
        images[k] = ndi.affine_transform(images[k], 0.85 * np.eye(2), 64 * 0.15, order=1)
    stack = align_stack(images, rescale=False)
    assert stack.flagged == [6]
    assert [bool(section.reason) for section in stack.sections] == [k == 6 for k in range(10)]


def test_a_still_movie_that_was_turned_is_flagged(monkeypatch):
    frame, turn = texture((56, 64)), rigid(np.radians(68), (32, 28)) @ rigid(0, (-32, -28))
    poses = [Pose(np.eye(3), 1.0), Pose(np.eye(3), 1.0), Pose(turn, 0.9999)]
    monkeypatch.setattr("itkcnnreg.movie.registering.by_images", lambda *_: poses)
    result = track([frame] * 3, atlas=0, motion="bending", spots=False, steps=0)
    assert result.flagged == [2]
    assert "label this frame" in result.sections[2].reason


def test_a_symmetric_section_at_the_end_of_a_stack_is_flagged():
    whole = texture((96, 120))
    even = (whole + np.rot90(whole, 2)) / 2
    planes = np.array([even, even, even, even * (np.arange(120) < 85)])
    assert 3 in align_stack(mount(planes, angle=180, shift=3).images).flagged


def test_sections_that_are_stretched_differently_are_flagged(section):
    stretched = ndi.zoom(section, (1.16, 0.86), order=1)
    assert register(section, stretched).status == "doubtful"
    assert register(section, stretched, transform="affine").status == "ok"


def test_the_command_takes_ants_files_and_can_be_strict(run_command, tmp_path):
    grid = tilted_grid((120, 150))
    turn = sitk.Euler2DTransform(grid.centre, 2.0, (3, -2))
    fixed, moving, truth = bent_pair(grid, turn)
    names = [tmp_path / name for name in ("a.mha", "b.mha", "field.nii.gz", "pose.mat")]
    field = displacements(truth.GetNthTransform(1), grid)
    for name, image in zip(names, (fixed, moving, field), strict=False):
        sitk.WriteImage(image, name)
    sitk.WriteTransform(turn, names[3])
    assert json.loads(run_command("verify", *names, "--strict", "--json"))["confidence"] > 0.9
    assert "is doubtful" in run_command("verify", *names[:3], "-o", tmp_path / "out")
    (row,) = json.loads((tmp_path / "out/report.json").read_text())["sections"]
    assert row["reason"] in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    for words in ["verify", *names[:3]], ["register", *names[:2], "--transform", "translation"]:
        with pytest.raises(SystemExit, match="3"):
            run_command(*words, "--strict", "-o", tmp_path / words[0])
        assert (tmp_path / words[0] / "report.html").exists()
    with refused("a.mha"):
        verify(fixed, moving, names[0])
    with refused("3D transform"):
        verify(fixed, moving, sitk.Euler3DTransform())


@pytest.mark.parametrize(("degrees", "status"), [(1, "ok"), (13, "doubtful")])
def test_a_volume_that_is_left_a_little_turned_is_flagged(degrees, status):
    image = sitk.GetImageFromArray(texture((40, 48, 44), grain=4))
    turn = sitk.Euler3DTransform(Grid.of(image).centre.tolist(), 0, np.radians(degrees), 0)
    assert verify(image, image, turn).status == status


def test_a_wrong_slice_thickness_is_named():
    fixed = sitk.GetImageFromArray(texture((40, 48, 44), grain=4))
    moving = sitk.Image(fixed)
    moving.SetSpacing((1, 1, 1.25))
    assert "longer along one axis" in register(fixed, moving).reason


def test_a_field_that_is_far_off_in_one_place_is_flagged():
    whole, grid = texture((130, 150)), Grid.plain((150, 130))
    bump = np.exp(-0.5 * np.square((grid.points - (60, 70)) / 12).sum(-1))[..., None]
    fields = (sitk.DisplacementFieldTransform(image_on(grid, bump * (d, 0))) for d in (1.5, 17))
    assert [verify(whole, whole, each).status for each in fields] == ["ok", "doubtful"]


def test_the_mirror_image_of_a_nearly_symmetric_specimen_is_flagged():
    whole = texture((110, 140))
    nearly = 0.65 * whole + 0.35 * whole[:, ::-1]
    assert "mirror" in register(nearly, nearly[:, ::-1]).reason


def faint(plane, rng):
    return 8 + 20 * np.pad(plane, 24) + rng.normal(0, 0.5, np.add(plane.shape, 48))


@pytest.mark.parametrize("bright_field", [False, True])
def test_lettering_that_outshines_the_tissue_does_not_steer(specimen, bright_field):
    rng, slides = np.random.default_rng(0), []
    for k in range(3):
        slide = Image.fromarray(np.uint8(faint(specimen[10], rng)))
        ImageDraw.Draw(slide).text((10 + 25 * k, 15 + 55 * k), "Slide GFP", 255, font_size=18)
        slides.append(255 - np.array(slide) if bright_field else np.array(slide))
    found = [register(*slides[:2]).transform, *align_stack(slides, reference=0).transforms]
    for transform in found:
        assert transform.TransformPoint((60, 100)) == pytest.approx((60, 100), abs=0.5)


@pytest.mark.parametrize("seed", range(4))
def test_faint_tissue_beside_a_soft_dark_blot_is_flagged_where_it_is_misplaced(specimen, seed):
    rng, (y, x) = np.random.default_rng(seed), np.indices((176, 176))
    slides = [240 - faint(plane, rng) for plane in specimen[8:14]]
    slides[3] -= 200 * np.exp(-((x - 25) ** 2 + (y - 30) ** 2) / 200)
    stack, points = align_stack(np.uint8(slides)), [(60, 60), (116, 116)]
    before, blotted = ([*map(each.TransformPoint, points)] for each in stack.transforms[2:4])
    assert stack.flagged == ([] if np.allclose(before, blotted, 0, 1) else [3])


def test_saturated_beads_over_faint_dirt_are_not_taken_for_lettering():
    rng, beads = np.random.default_rng(0), np.zeros((200, 220))
    beads[*rng.integers(25, 175, (2, 25))] = 1e4
    beads, dirt = ndi.gaussian_filter(beads, 1.5), ndi.gaussian_filter(rng.random((200, 220)), 3)
    frames = (np.roll(beads, shift, (1, 0)) + 100 * dirt - 30 for shift in ((0, 0), (12, -7)))
    found = register(*(np.uint8(frame.clip(0, 255)) for frame in frames))
    assert found.transform.TransformPoint((100, 100)) == pytest.approx((112, 93), abs=0.3)


def test_a_row_of_bright_rings_on_noise_is_the_specimen():
    rng, (y, x) = np.random.default_rng(0), np.indices((200, 220))
    rings = sum(abs(np.hypot(x - centre, y - 100) - 9) < 1.5 for centre in (60, 85, 110, 135))
    image = sitk.GetImageFromArray(np.float32(200 * rings + rng.normal(0, 2, rings.shape)))
    assert with_ink_dimmed(image) is image
