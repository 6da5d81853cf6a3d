import json
from collections import Counter
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage as ndi
from support import image_on, pixels, refused, texture, tilted_grid

import itkcnnreg
from itkcnnreg.cli.terminal import summarise
from itkcnnreg.core.displacement import chain
from itkcnnreg.core.geometry import Grid, rigid
from itkcnnreg.core.models import RIGID, to_matrix
from itkcnnreg.io.raw import RawPlanes
from itkcnnreg.io.series import Series
from itkcnnreg.report.wording import notes, tissue_extent
from itkcnnreg.stack.tissue import GreyVolume
from itkcnnreg.stages.learned import Correlation
from itkcnnreg.synthetic.sectioning import mount

PIXEL = 0.002


@pytest.fixture
def stack(result):
    return itkcnnreg.load(result)


@pytest.fixture
def no_matching(monkeypatch):
    monkeypatch.delattr(Correlation, "propose")


def apart(first, second):
    """In pixels, near the middle of the frame."""
    points = [(0.09, 0.13), (0.17, 0.12)]
    gaps = [np.subtract(first.TransformPoint(p), second.TransformPoint(p)) for p in points]
    return np.linalg.norm(gaps, axis=1).max() / PIXEL


def test_an_excluded_section_leaves_the_solve_and_can_come_back(stack, rough, no_matching):
    without = stack.finish(exclude=["s50.png", 10])
    assert [without.sections[k].status for k in (4, 10)] == ["excluded"] * 2
    assert without.flagged == [16]
    assert np.ptp(pixels(without.resample())[4], axis=(0, 1)).max() == 0
    assert np.delete(rough.errors(without.transforms, PIXEL).joints, [3, 4, 9, 10]).max() < 2.5
    assert np.median([*map(apart, without.transforms, stack.transforms)]) < 1
    assert without.finish(exclude=7).sections[4].status == "excluded"
    assert max(map(apart, without.finish(include=[4, 10]).transforms, stack.transforms)) < 0.3


def test_a_long_excluded_run_is_bridged(stack, rough):
    without = stack.finish(exclude=range(3, 8))
    assert max(apart(without.transforms[k], stack.transforms[k]) for k in (2, 8, 9)) < 6


def test_a_supplied_transform_is_kept_exactly_and_drags_no_other(stack, no_matching):
    nudged = RIGID.to_itk(to_matrix(stack.transforms[6]) @ rigid(0, (6 * PIXEL, 0)), (0, 0))
    placed = stack.finish(place={6: nudged})
    assert (apart(placed.transforms[6], nudged), placed.sections[6].status) == (0, "placed")
    gaps = np.delete([*map(apart, placed.transforms, stack.transforms)], [6, 16])
    assert gaps.max() < 1.5
    assert apart(placed.finish(exclude=[20]).transforms[6], nudged) == 0


def test_sections_follow_one_that_is_turned_where_the_match_was_a_toss_up():
    volume = texture((60, 110, 110), 1, 3)[24:36]
    volume[:6] = (volume[:6] + volume[:6, ::-1, ::-1]) / 2
    stack = itkcnnreg.align_stack(mount(volume, angle=180, shift=3).images)
    middle = stack.record.focus[:2]
    half = sitk.Euler2DTransform(middle, np.pi)
    turned = stack.finish(
        place={6: RIGID.to_itk(to_matrix(chain(stack.transforms[6], half)), middle)}
    )
    for done in (turned, turned.finish(exclude=[10]).finish(include=[10])):
        pairs = zip(done.transforms, stack.transforms, strict=True)
        rotations = np.cos([a.GetAngle() - b.GetAngle() for a, b in pairs])
        np.testing.assert_allclose(rotations, [1] * 6 + [-1] * 6, atol=0.02)
        assert 6 not in done.flagged
        assert "the later sections followed" in " ".join(notes(done.record))
    for index, degrees in ((6, 90), (8, 180)):  # neither is a toss-up
        done = stack.finish(place={index: misplaced(stack, index, degrees)})
        assert index in done.flagged
        assert done.transforms[11].GetAngle() == pytest.approx(stack.transforms[11].GetAngle())


def misplaced(stack, index, degrees=0, shift=0):
    middle = np.array(stack.record.focus[:2])
    change = rigid(np.radians(degrees), middle + shift * PIXEL) @ rigid(0, -middle)
    return RIGID.to_itk(to_matrix(stack.transforms[index]) @ change, middle)


@pytest.mark.parametrize("indices", [[0], [23], [17], [6, 7], [3, 12]], ids=str)
@pytest.mark.parametrize(("degrees", "shift"), [(180, 0), (25, 0), (0, 15)])
def test_a_wrong_transform_moves_no_other_section_and_is_flagged(
    stack, no_matching, indices, degrees, shift
):
    wrong = {k: misplaced(stack, k, degrees, shift) for k in indices}
    placed = stack.finish(place=wrong)
    for done in (placed, placed.finish(exclude=[20]).finish(include=[20])):
        gaps = [*map(apart, done.transforms, stack.transforms)]
        assert np.delete(gaps, indices).max() < 0.5
        assert done.flagged == sorted([*indices, 16])
        assert all(apart(done.transforms[k], wrong[k]) == 0 for k in indices)


def test_a_disputed_section_is_shown_everywhere(stack, tmp_path, capsys):
    done = stack.finish(place={6: misplaced(stack, 6, 180), 7: stack.transforms[7]})
    done.save(tmp_path / "out")
    rows = json.loads((tmp_path / "out/report.json").read_text())["sections"]
    assert [(r["status"], r["flagged"]) for r in rows[6:8]] == [("placed", True), ("placed", False)]
    summarise(done.record, tmp_path / "out", "nii.gz")
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text("utf-8")):
        assert "disagrees with the neighbouring sections" in text
    assert done.finish(place={6: stack.transforms[6]}).flagged == [16]


def test_an_included_blank_keeps_its_pixels_and_is_matched(specimen):
    slides = mount(specimen[:12], angle=30, shift=5)
    images = slides.images.copy()
    images[5] //= 12
    images[5, :, 70:] = 0
    images[8] = 3
    stack = itkcnnreg.align_stack(images).finish(fill="linear")
    assert [each["plane"] for each in stack.record.filled] == [5, 8]
    done = stack.finish(include=[5, 8, 2])
    assert "Section(s) 2 were not left out" in " ".join(notes(done.record))
    done = done.finish(exclude=[0])
    assert [each["plane"] for each in done.record.filled] == [0]
    assert (done.sections[5].holds_tissue, done.sections[8].status) == (True, "unmatched")
    assert pixels(done.resample())[5].max() == pytest.approx(images[5].max(), abs=2)
    assert slides.errors(done.transforms).joints[4:6].max() < 4


def test_a_model_in_memory_serves_later_matches(specimen, tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(specimen[:4]), tmp_path / "in.mha")
    model = itkcnnreg.load_model()
    model.name = "unsaved"
    stack = itkcnnreg.align_stack(tmp_path / "in.mha", model=model)
    stack.save(tmp_path / "out")
    first, second = (each.finish(flip=[2]) for each in (stack, itkcnnreg.load(tmp_path / "out")))
    assert np.linalg.det(to_matrix(first.transforms[2])) < 0
    np.testing.assert_allclose(*(to_matrix(r.transforms[2]) for r in (first, second)), atol=1e-3)
    (tmp_path / "out/model.safetensors").unlink()
    with refused("save that in the result's folder as model.safetensors"):
        itkcnnreg.load(tmp_path / "out").finish(flip=[2])


@pytest.mark.parametrize(("zoom", "most"), [(1, 1), (5, 2)], ids=["small", "large"])
def test_each_section_is_read_once_or_twice(specimen, tmp_path, monkeypatch, zoom, most):
    monkeypatch.setattr("itkcnnreg.results.stack.GREY_SIDE", 320)
    monkeypatch.setattr("itkcnnreg.results.stack.OVERVIEW", 160)
    for function in (Series.overview, itkcnnreg.AlignedStack._located):
        monkeypatch.setattr(function, "__defaults__", (160,))
    images = mount(specimen[:9], angle=10, shift=4).images.repeat(zoom, 1).repeat(zoom, 2)
    sitk.WriteImage(sitk.GetImageFromArray(images), tmp_path / "in.mha", True)
    reads, read = Counter(), RawPlanes.__call__
    monkeypatch.setattr(RawPlanes, "__call__", lambda s, k: reads.update([k]) or read(s, k))
    itkcnnreg.align_stack(tmp_path / "in.mha").save(tmp_path / "raw")
    assert zoom > 1 or max(reads.values()) == 1
    reads.clear()
    options = {"exclude": [0], "fill": "linear", "crop": "tissue", "even": True, "grey": True}
    itkcnnreg.load(tmp_path / "raw").finish(**options).save(tmp_path / "done")
    assert max(reads.values()) == most
    monkeypatch.setattr("itkcnnreg.results.stack.read_once", lambda series, side: series)
    plain = itkcnnreg.load(tmp_path / "raw").finish(**options).resample()
    saved = sitk.ReadImage(tmp_path / "done/aligned.nii.gz")
    np.testing.assert_allclose(pixels(saved), pixels(plain).astype(int), atol=3 * (zoom > 1))


def test_a_section_is_turned_over_on_request(stack):
    flipped = stack.finish(flip=[5])
    assert [np.linalg.det(to_matrix(t)) < 0 for t in flipped.transforms[4:7]] == [
        False,
        True,
        False,
    ]
    assert apart(flipped.finish(flip=[5]).transforms[5], stack.transforms[5]) < 0.5


@pytest.mark.parametrize("fill", ["nearest", "linear"])
def test_made_up_planes_are_recorded_and_no_other_pixel_changes(stack, scans, fill, tmp_path):
    stack.finish(fill=fill).save(tmp_path / "out")
    filled = json.loads((tmp_path / "out" / "report.json").read_text())["filled"]
    assert [each["plane"] for each in filled] == [9, 17]
    before, after = (
        pixels(stack.resample()),
        pixels(sitk.ReadImage(tmp_path / "out/aligned.nii.gz")),
    )
    np.testing.assert_array_equal(np.delete(after, [9, 17], 0), np.delete(before, [9, 17], 0))
    wanted = before[8] if fill == "nearest" else before[[8, 10]].mean(0)
    np.testing.assert_allclose(after[9], wanted, atol=0.5)
    labels = [np.full(s.grid.size[::-1], 10 * k, np.uint8) for k, s in enumerate(stack.sections)]
    carried = itkcnnreg.load(tmp_path / "out").resample(labels, labels=True)
    assert set(np.unique(pixels(carried)[9])) == {0, 80}
    back = pixels(itkcnnreg.load(tmp_path / "out").resample(carried, labels=True, inverse=True))
    assert back[15].max() == 150
    assert not back[16].any()  # the blank, whose plane was made up


def test_staining_is_evened_out_on_request_only(specimen):
    slides, rng = mount(specimen, angle=10, shift=4), np.random.default_rng(0)
    strengths, lights = rng.uniform(0.5, 1, (2, 24, 1, 1))
    images = np.rint(150 + 100 * lights - 0.6 * strengths * slides.images).astype(np.uint8)
    stack = itkcnnreg.align_stack(images)

    def flicker(result):
        volume = pixels(result.resample()).astype(float)
        glass = np.median(volume, (1, 2))
        contrast = glass - np.quantile(volume, 0.02, (1, 2))
        return glass.std(), np.abs(np.diff(np.log(contrast))).mean()

    evened = stack.finish(even=True)
    assert np.all(np.array(flicker(evened)) < 0.2 * np.array(flicker(stack)))
    np.testing.assert_array_equal(pixels(evened.resample(images)), pixels(stack.resample(images)))
    np.testing.assert_array_equal(
        pixels(evened.finish(even=False).resample()), pixels(stack.resample())
    )


def test_the_grey_volume_and_its_mask_hold_the_tissue_alone(specimen):
    slides = mount(specimen[:14], angle=20, shift=5, damaged=True, seed=4)
    images = np.pad(slides.images, [(0, 0), (0, 25), (0, 0), (0, 0)], constant_values=255)
    images[3, 6:13, 8:15] = 30  # a crumb
    stack = itkcnnreg.align_stack(images)
    truth = mount(specimen[:14], angle=20, shift=5, seed=4).images > 20
    truth = pixels(stack.resample(np.pad(truth, [(0, 0), (0, 25), (0, 0)]), labels=True)) > 0
    grey, mask = pixels(stack.grey()), pixels(stack.mask()) > 0
    assert not mask[9].any()  # the blank slide
    assert (mask & ~ndi.binary_dilation(truth, np.ones((1, 9, 9)))).sum() < 0.002 * mask.sum()
    assert np.median(np.delete((mask & truth).sum((1, 2)) / truth.sum((1, 2)), 9)) > 0.95
    assert grey[~mask].max() == 0
    assert np.median(grey[mask]) > 40


@pytest.mark.parametrize("deformable", [False, True])
@pytest.mark.parametrize(
    "spacing", [(0.03, 0.0225, 0.2), (0.02, 0.03, None)], ids=["even", "uneven"]
)
def test_a_change_of_space_is_carried_to_transforms_labels_and_points(
    specimen, tmp_path, deformable, spacing
):
    slides, grid = mount(specimen[:6], angle=15, shift=4), tilted_grid((128, 128))
    stack = itkcnnreg.align_stack([image_on(grid, i) for i in slides.images], deformable=deformable)
    done = stack.finish(spacing=spacing, rotate=30, crop="tissue", orientation="coronal")
    assert done.finish(exclude=[2]).sections[1].status == "ok"
    done.finish(crop=np.s_[2:, :-3, 1:5]).save(tmp_path / "out")
    done, volume = itkcnnreg.load(tmp_path / "out"), sitk.ReadImage(tmp_path / "out/aligned.nii.gz")
    assert nibabel.aff2axcodes(nibabel.load(tmp_path / "out/aligned.nii.gz").affine) == tuple("LIP")
    assert volume.GetSpacing()[:2] == pytest.approx(spacing[:2])
    assert volume.GetDepth() == 4

    (file,) = (tmp_path / "out" / "transforms").glob("0003.*")
    section = image_on(done.sections[3].grid, slides.images[3].astype(np.float32))
    plane = image_on(done.record.canvas, pixels(volume)[2])
    again = sitk.Resample(section, plane, sitk.ReadTransform(file))
    assert np.abs(pixels(again) - pixels(plane)).mean() < 0.6
    assert pixels(plane).sum() == pytest.approx(slides.images[3].sum(), 0.06)

    dots = np.zeros((6, 128, 128), np.uint8)
    dots[3, 46:57, 66:77] = 7
    carried = pixels(done.resample(dots, labels=True))
    point = done.to_volume(3, [[71, 51]])
    voxel = Grid.of(volume).to_index(point)[0]
    np.testing.assert_allclose(ndi.center_of_mass(carried)[::-1], voxel, atol=0.35)
    np.testing.assert_allclose(done.to_sections(point)[1], [[71, 51]], atol=1e-3)
    back = pixels(done.resample(sitk.GetImageFromArray(carried), labels=True, inverse=True))
    assert ndi.center_of_mass(back) == pytest.approx((3, 51, 71), abs=0.4)
    moved = Grid.of(volume).to_index(done.transforms_3d[3].TransformPoint(point[0]))
    wanted = done.record.canvas.to_index(done.sections[3].grid.to_physical([71, 51]))
    np.testing.assert_allclose(moved, [*wanted, 2], atol=0.01)


def test_a_quarter_turn_is_clockwise_and_changes_no_value(specimen):
    stack = itkcnnreg.align_stack(specimen[:3, :100], reference=1)
    before, after = pixels(stack.resample())[1], pixels(stack.finish(rotate=90).resample())[1]
    np.testing.assert_array_equal(after, np.rot90(before, -1))


def test_the_extent_is_in_millimetres(specimen):
    stack = itkcnnreg.align_stack(specimen, spacing=(0.01, 0.01, 0.05))
    depth, height, width = np.ptp(np.argwhere(specimen > 0.1), axis=0) + 1
    said = tissue_extent(stack.finish(spacing=(0.02, 0.02, None)).record).split()
    wanted = 0.02 * width, 0.02 * height, 0.05 * depth
    assert [float(word) for word in said[3:8:2]] == pytest.approx(wanted, 0.05)


def test_a_result_of_format_1_can_be_finished():
    stored = Path(__file__).parents[1] / "stored"
    old = itkcnnreg.load(stored / "result-1", source=stored / "sections.nii.gz")
    done = old.finish(exclude=[1], fill="linear")
    assert done.record.filled == [{"plane": 1, "sections": [0, 2], "weights": [0.5, 0.5]}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": [24]}, "count from 0 to 23"),
        ({"exclude": ["s5.png"]}, "names no section"),
        ({"exclude": range(24)}, "leaves no section"),
        ({"exclude": [2], "flip": [2]}, "both excluded and kept"),
        ({"place": {2: sitk.Euler3DTransform()}}, "give a 2D transform"),
        ({"orientation": "LRP"}, "one each of"),
        ({"orientation": "frontal"}, "one each of"),
        ({"crop": np.s_[900:950, :]}, "leaves nothing"),
        ({"fill": "cubic"}, "choose from"),
    ],
)
def test_slips_are_named(stack, options, message):
    with refused(message):
        stack.finish(**options)


def test_atlas_labels_saved_along_other_axes_come_back_the_same(stack):
    done = stack.finish(orientation="coronal")
    labels = done.mask() * image_on(
        done.record.output, np.indices(done.record.output.size[::-1], np.uint8)[2]
    )
    straight, turned = (
        pixels(done.resample(each, labels=True, inverse=True))
        for each in (labels, sitk.DICOMOrient(labels, "RAS"))
    )
    np.testing.assert_array_equal(turned, straight)


def test_cropping_to_the_tissue_keeps_a_small_separate_piece(specimen):
    planes = np.pad(specimen[:5], [(0, 0), (0, 0), (0, 40)])
    planes[:, 58:68, 140:150] = 0.7
    done = itkcnnreg.align_stack(planes).finish(crop="tissue")
    assert ndi.label(pixels(done.mask())[2])[1] == 2
    assert done.record.canvas.size[1] < 100


def test_the_volume_grows_to_hold_a_placed_section(specimen):
    stack = itkcnnreg.align_stack(specimen[:4, 25:105])
    lower = sitk.Euler2DTransform((0, 0), 0, (0, -30))
    volume = pixels(stack.finish(place={3: lower}).resample())
    assert volume[3].sum() == pytest.approx(specimen[3].sum(), 0.01)
    with refused("far off the volume"):
        stack.finish(place={3: sitk.Euler2DTransform((0, 0), 0, (900, 0))})


def test_sections_may_be_chosen_as_numpy_gives_them(stack):
    for chosen in (stack.confidence < 0.01, stack.confidence.argmin()):
        assert [s.status for s in stack.finish(exclude=chosen).sections].count("excluded") == 1
    assert stack.finish(exclude=stack.confidence < 0).sections[0].status == "ok"


def test_a_whole_stack_can_be_turned_over(specimen):
    stack = itkcnnreg.align_stack(specimen[:3]).finish(flip=range(3))
    assert [section.status for section in stack.sections] == ["mirrored"] * 3


def test_a_change_of_the_header_surveys_nothing(stack, monkeypatch):
    located = stack.finish(spacing=(0.004, 0.004, 0.02), rotate=360)
    monkeypatch.setattr("itkcnnreg.results.stack.locate_tissue", None)
    quick = stack.finish(spacing=(0.004, 0.004, 0.02), orientation="axial")
    assert tissue_extent(quick.record) == tissue_extent(located.record)


def test_the_grey_of_each_section_is_made_once(stack, tmp_path, monkeypatch):
    made, make = Counter(), GreyVolume._grey
    monkeypatch.setattr(GreyVolume, "_grey", lambda s, k: made.update([k]) or make(s, k))
    done = stack.finish(crop="tissue", fill="linear", grey=True)
    done.save(tmp_path / "out")
    assert set(made.values()) == {1}
    for name, image in (("grey", done.grey()), ("mask", done.mask())):
        saved = sitk.ReadImage(tmp_path / f"out/{name}.nii.gz")
        np.testing.assert_array_equal(pixels(saved), pixels(image))
