"""Stacks as labs have them: rescanned, shrunken, out of order, in pieces or in a printed frame."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage as ndi
from support import kinds_of, pixels, refused

import itkcnnreg
from itkcnnreg import align_stack
from itkcnnreg.core.geometry import about, rigid
from itkcnnreg.core.models import to_matrix
from itkcnnreg.report.wording import notes
from itkcnnreg.stack.sorting import out_of_order
from itkcnnreg.synthetic.sectioning import mount
from itkcnnreg.synthetic.specimen import larva


@pytest.fixture(scope="module")
def slides(specimen):
    return mount(specimen[4:18], angle=30, shift=4)


@pytest.fixture(scope="module")
def thick():
    """Sections that lie far enough apart for their order to show."""
    return mount(larva(28, 128)[5:21], angle=30, shift=4)


def stretched(slides, stretches):
    images, poses = slides.images.copy(), slides.poses.copy()
    for k, stretch in stretches.items():
        change = about(stretch, np.full(2, 63.5))
        back = np.linalg.inv(change)[[1, 0, 2]][:, [1, 0, 2]]
        images[k], poses[k] = ndi.affine_transform(images[k], back, order=1), change @ poses[k]
    return replace(slides, images=images, poses=poses)


def statuses(stack):
    return {k: each.status for k, each in enumerate(stack.sections) if each.status != "ok"}


@pytest.mark.parametrize(
    ("run", "factor"), [(range(9, 14), 0.8), (range(4), 1.12), (range(5, 9), 0.6)]
)
def test_a_rescan_is_brought_to_the_scale_of_most(slides, run, factor):
    scans = stretched(slides, dict.fromkeys(run, factor * np.eye(2)))
    stack = align_stack(scans.images)
    assert statuses(stack) == dict.fromkeys(run, "rescaled")
    assert stack.transforms[run[0]].GetScale() == pytest.approx(factor, abs=0.02)
    assert scans.errors(stack.transforms).shape < 1.2
    assert f"{run[0]}-{run[-1]} were scanned at {str(factor)[:2]}" in " ".join(notes(stack.record))


def test_a_rescan_stays_undone_through_finish_and_can_be_refused(slides, tmp_path):
    scans = stretched(slides, dict.fromkeys(range(9, 14), 0.8 * np.eye(2)))
    sitk.WriteImage(sitk.GetImageFromArray(scans.images), tmp_path / "in.mha")
    align_stack(tmp_path / "in.mha").save(tmp_path / "out")
    done = itkcnnreg.load(tmp_path / "out").finish(exclude=[8, 9])
    assert scans.errors(done.transforms).shape < 1.2
    assert done.sections[10].status == "rescaled"
    kept = align_stack(scans.images, rescale=False)
    assert {kind for each in kept.transforms for kind in kinds_of(each)} == {"Euler2DTransform"}


@pytest.mark.parametrize("model", ["similarity", "affine"])
def test_each_section_loses_its_own_stretch(slides, model):
    rng, stretches = np.random.default_rng(0), {}
    for k in range(len(slides.images)):
        axes = rigid(rng.uniform(0, 7))[:2, :2]
        stretches[k] = axes * rng.uniform(0.92, 1.08, 1 + (model == "affine")) @ axes.T
    scans = stretched(slides, stretches)
    stack = align_stack(scans.images, transform=model)
    assert stack.confidence.min() > 0.5
    assert scans.errors(stack.transforms).joint < 0.5
    assert scans.errors(align_stack(scans.images, rescale=False).transforms).joint > 0.7
    assert stack.transforms[3].GetName().startswith(model.title())


def test_a_cone_stays_a_cone(specimen):
    upright = mount(specimen[[8] * 12], angle=0, shift=0)
    cone = stretched(upright, {k: (1 - 0.035 * k) * np.eye(2) for k in range(12)})
    stack = align_stack(cone.images, transform="affine")
    scales = [np.linalg.svdvals(to_matrix(each)[:2, :2]) for each in stack.transforms]
    np.testing.assert_allclose(scales, 1, atol=0.01)


@pytest.mark.parametrize(
    ("order", "strays"),
    [
        ([0, 1, 2, 3, 9, 5, 6, 7, 8, 4, 10, 11, 12, 13, 14, 15], [4, 9]),
        ([0, 1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 3], [15]),
        ([0, 1, 2, 3, 4, 9, 8, 7, 6, 5, 10, 11, 12, 13, 14, 15], [5, 6, 7, 8, 9]),
    ],
    ids=["swapped", "last", "reversed"],
)
def test_misordered_sections_are_named_harm_none_and_are_moved(thick, order, strays):
    stack, back = align_stack(thick.images[order]), np.argsort(order)
    assert statuses(stack) == dict.fromkeys(strays, "misordered")
    before = back[order[strays[0]] - 1]
    assert f"fits better between section {before} and" in stack.sections[strays[0]].reason
    assert thick.errors([stack.transforms[k] for k in back]).joints.max() < 1.5
    done = stack.finish(reorder=True)
    assert ([each.plane for each in done.sections], done.flagged) == (order, [])
    assert thick.errors([done.transforms[k] for k in back]).joints.max() < 1.5
    gaps = pixels(done.resample()).astype(int) - pixels(stack.resample())[back]
    assert np.abs(gaps).mean() < 0.5


def test_an_order_that_is_given_is_kept(thick, tmp_path, run_command):
    sitk.WriteImage(sitk.GetImageFromArray(thick.images[:9]), tmp_path / "in.mha")
    stack = align_stack(tmp_path / "in.mha")
    stack.save(tmp_path / "out")
    run_command("finish", tmp_path / "out", "--order", "5-3", "-o", tmp_path / "done")
    done = itkcnnreg.load(tmp_path / "done")
    assert done.record.order == [0, 1, 2, 5, 4, 3, 6, 7, 8]
    assert "misordered" not in statuses(done).values()
    assert done.to_volume(3, [[60, 60]])[0, 2] == 5
    with refused("names a section twice"):
        stack.finish(order=[1, 1])


def test_the_fewest_sections_count_as_out_of_order():
    assert out_of_order([0, 1, 5, 2, 3, 4]) == {5}
    assert out_of_order([0, 2, 1, 3]) == {1, 2}
    assert out_of_order([0, 1, 2]) == out_of_order([]) == set()


def test_two_sections_on_a_scan_and_two_pieces_are_named(slides):
    images = np.pad(slides.images, [(0, 0), (0, 0), (0, 128)])
    images[4, :, 128:] = slides.images[5]
    images[9, :, 70:] = np.roll(images[9, :, 70:], (8, 14), (0, 1))
    stack = align_stack(images)
    assert statuses(stack) == {4: "doubtful", 9: "doubtful"}
    assert "holds two sections" in stack.sections[4].reason
    assert "two pieces" in stack.sections[9].reason
    assert np.delete(slides.errors(stack.transforms).joints, [3, 4]).max() < 1.5


@pytest.mark.parametrize("count", [2, 4])
def test_a_printed_frame_is_not_matched_on(specimen, count):
    some = mount(np.pad(specimen[8 : 8 + count], [(0, 0), (24, 24), (24, 24)]), angle=20, shift=6)
    y, x = np.indices((176, 176))
    rim = np.maximum(abs(y - 87.5), abs(x - 87.5))
    dots = (rim > 72) & (rim < 85) & (np.hypot(y % 8 - 3.5, x % 8 - 3.5) < 2.6)
    grain = np.random.default_rng(0).normal(0, 1.5, some.images.shape)
    stack = align_stack(np.where(dots, 60, 225 - some.images / 6) + grain)
    assert stack.record.settings["marks"]
    assert some.errors(stack.transforms).joints.max() < 1


def test_aligned_texture_that_runs_at_a_slant_stays_put_but_for_a_stray_section():
    fibres = ndi.gaussian_filter(np.random.default_rng(0).normal(size=(14, 100, 140)), (1.5, 2, 2))
    images = np.stack([plane[:, k + 8 * (k == 6) :][:, :100] for k, plane in enumerate(fibres)])
    shifts = np.array([each.TransformPoint((50, 50)) for each in align_stack(images).transforms])
    np.testing.assert_allclose(shifts - 50, np.outer(np.arange(14) == 6, [-8, 0]), atol=0.5)


def test_a_symmetric_specimen_is_said_to_hide_its_side(specimen, slides):
    both = np.maximum(specimen[8:14], specimen[8:14, :, ::-1])
    for images, count in (mount(both, angle=10, shift=4).images, 1), (slides.images[:6], 0):
        assert " ".join(notes(align_stack(images).record)).count("face down") == count
