import json

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from scipy import ndimage as ndi
from support import image_on, noise, pixels, refused

import itkcnnreg
from itkcnnreg import align_stack
from itkcnnreg.core.geometry import Grid, gap, rigid
from itkcnnreg.core.models import to_matrix
from itkcnnreg.synthetic.sectioning import mount


@pytest.fixture(scope="module")
def curved(specimen):
    """The specimen, bent by 12 pixels."""
    bend = 12 * np.linspace(-1, 1, len(specimen)) ** 2 - 6
    return np.stack([ndi.shift(p, (0, x), order=1) for p, x in zip(specimen, bend, strict=True)])


def motion(stack):
    """How far the transforms lie from the first, in pixels of 128."""
    matrices = np.array([to_matrix(transform) for transform in stack.transforms])
    return gap(matrices, matrices[0], np.full(2, 63.5), 30)


def test_a_rough_stack_is_aligned_and_its_blank_flagged(rough, result):
    stack = itkcnnreg.load(result)
    errors = rough.errors(stack.transforms, 0.002)
    assert errors.joint < 0.5
    assert errors.joints.max() < 2
    assert errors.shape < 1.5
    assert stack.flagged == [16]
    assert stack.sections[16].status == "blank"


def test_an_aligned_curved_specimen_stays_put(curved):
    stack = align_stack(mount(curved, angle=0, shift=0).images)
    assert motion(stack).max() < 0.2


def test_jitter_goes_and_the_curve_stays(curved):
    slides = mount(curved, angle=10, shift=4)
    kept, removed = (
        slides.errors(align_stack(slides.images, drift=drift).transforms).shape
        for drift in ("auto", "remove")
    )
    assert kept < 1.3
    assert removed > 2.5


def test_one_section_upside_down_is_turned_back_alone(specimen):
    images = mount(specimen, angle=0, shift=0).images
    images[9] = images[9, ::-1, ::-1]
    stack = align_stack(images)
    assert abs(stack.transforms[9].GetAngle()) == pytest.approx(np.pi, abs=0.01)
    assert np.delete(motion(stack), 9).max() < 0.4


def test_noisy_copies_gain_no_jitter(specimen):
    copies = specimen[8] + np.random.default_rng(0).normal(0, 0.03, (30, 128, 128))
    assert motion(align_stack(copies)).max() < 0.05


def test_a_time_lapse_loses_its_drift_by_default(specimen, tmp_path):
    frames = np.stack([ndi.shift(specimen[8], (0.5 * t, -t)) for t in range(8)])
    tifffile.imwrite(tmp_path / "t.tif", frames, imagej=True, metadata={"axes": "TYX"})
    stack = align_stack(tmp_path / "t.tif", reference=0)
    np.testing.assert_allclose(stack.transforms[7].TransformPoint((64, 64)), (57, 67.5), atol=0.15)


def test_a_run_of_bad_sections_is_bridged(specimen):
    slides = mount(specimen, angle=180, shift=8)
    slides.images[0] = slides.images[10] = slides.images[12] = 0
    slides.images[11] = ndi.gaussian_filter(noise((128, 128)), 2)
    for index in (0, 10, 11, 12):
        slides.tissue[index] = np.empty((0, 2))
    stack = align_stack(slides.images)
    assert stack.flagged == [0, 10, 11, 12]
    assert slides.errors(stack.transforms).joints.max() < 2.5


@pytest.mark.parametrize("damaged", [False, True], ids=["noise", "dust"])
@pytest.mark.parametrize("run", [range(3), range(9, 15), range(19, 24)], ids=str)
def test_a_run_of_blank_slides_moves_nothing(specimen, run, damaged):
    volume = specimen.copy()
    volume[run] = 0
    slides = mount(volume, angle=30, shift=6, damaged=damaged, seed=1)
    stack = align_stack(slides.images)
    blank = [index for index, section in enumerate(stack.sections) if section.status == "blank"]
    assert blank == [index for index, points in enumerate(slides.tissue) if not len(points)]
    assert slides.errors(stack.transforms).joints.max() < 3


def test_sections_that_are_only_dim_are_aligned(specimen):
    slides = mount(specimen, angle=90, shift=6)
    images = slides.images.astype(np.float32)
    images[5] *= 0.1
    images[12:] *= 0.1
    stack = align_stack(images)
    assert stack.flagged == []
    assert slides.errors(stack.transforms).joints.max() < 1.2


def test_a_torn_section_harms_no_other(specimen):
    slides = mount(specimen, angle=180, shift=5)
    slides.images[7, :, :70] = 0
    stack = align_stack(slides.images)
    joints = slides.errors(stack.transforms).joints
    assert np.delete(joints, [6, 7]).max() < 1.2
    assert 7 in stack.flagged or joints[6:8].max() < 2


def test_the_reference_keeps_its_pixels(rough):
    stack = align_stack(rough.images[:6], reference=2)
    volume = stack.resample()
    x, y, _ = volume.TransformPhysicalPointToIndex((0, 0, 0))
    np.testing.assert_array_equal(pixels(volume)[2, y : y + 128, x : x + 128], rough.images[2])


def test_a_blank_reference_or_a_blank_stack_gives_no_nan(rough):
    stack = align_stack(rough.images[12:20], reference=4)
    assert stack.transforms[4].GetParameters() == (0, 0, 0)
    assert np.isfinite([transform.GetParameters() for transform in stack.transforms]).all()
    assert align_stack(np.zeros((5, 20, 30))).flagged == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "options",
    [
        {"method": "mattes", "search": False},
        {"method": "chamfer"},
        {"model": "fcn"},
        {"model": "vgg16", "strategy": "middle-out", "search": False},
        {"strategy": "middle-out"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_every_method_and_strategy_aligns(specimen, options):
    slides = mount(specimen[4:12], angle=180 if options.get("search", True) else 8, shift=6)
    assert slides.errors(align_stack(slides.images, **options).transforms).joints.max() < 1.2


def test_an_oblique_volume_keeps_its_place_in_space(specimen, tmp_path):
    slides = mount(specimen[:8], angle=30, shift=5)
    direction = rigid(0.4) @ np.roll(rigid(-0.3), 1, axis=(0, 1))
    grid = Grid((128, 64, 8), (0.2, 0.4, 1.5), (-3.5, 12.25, 7.0), tuple(direction.flat))
    volume = image_on(grid, slides.images[:, ::2].astype(np.float32))
    align_stack(volume).save(tmp_path / "out", format="mha")
    aligned = sitk.ReadImage(tmp_path / "out/aligned.mha")
    np.testing.assert_allclose(aligned.GetDirection(), grid.direction)
    planes = pixels(aligned).reshape(8, -1)
    assert np.corrcoef(planes).diagonal(1).min() > 0.9
    for index in (0, 5):
        lifted = sitk.ReadTransform(tmp_path / f"out/transforms3d/{index:04}.tfm")
        again = pixels(sitk.Resample(volume, aligned, lifted))[index]
        np.testing.assert_allclose(again.ravel(), planes[index], atol=2)


def test_the_result_folder(result, scans):
    report = json.loads((result / "report.json").read_text())
    assert (report["format"], report["missing"]) == (3, [100])
    rows = report["sections"]
    assert [row["z"] for row in rows[8:10]] == pytest.approx([0.08, 0.1])
    assert rows[9]["source"] == str(scans / "s110.png")
    assert len(list((result / "transforms").iterdir())) == 24

    header = nibabel.load(result / "aligned.nii.gz").header
    assert header.get_data_dtype().names == ("R", "G", "B")
    assert header.get_zooms() == pytest.approx((0.002, 0.002, 0.01))
    volume = sitk.ReadImage(result / "aligned.nii.gz")
    assert np.ptp(pixels(volume)[9], axis=(0, 1)).max() == 0
    assert pixels(volume)[:, 0, 0].min() > 200

    source = sitk.Cast(itkcnnreg.read_image(rows[9]["source"]), sitk.sitkVectorFloat32)
    source.SetSpacing((0.002, 0.002))
    transform = sitk.ReadTransform(result / "transforms/0009.tfm")
    again = pixels(sitk.Resample(source, volume[:, :, 10], transform, sitk.sitkLinear, np.nan))
    assert np.nanmax(np.abs(again - pixels(volume)[10])) < 0.51
    assert np.isfinite(again).sum() == pytest.approx(pixels(source).size, rel=0.01)


def test_the_same_call_gives_the_same_transforms(rough):
    first, second = (align_stack(rough.images[:6]).transforms for _ in range(2))
    assert [t.GetParameters() for t in first] == [t.GetParameters() for t in second]


def test_one_channel_can_steer(specimen):
    slides = mount(specimen[:6], angle=60, shift=5)
    images = [
        sitk.GetImageFromArray(np.stack([noise((128, 128)), image], -1), isVector=True)
        for image in slides.images
    ]
    assert slides.errors(align_stack(images, channel=1).transforms).joints.max() < 1


def test_bad_arguments_are_named(specimen):
    with refused("a stack needs at least two sections"):
        align_stack([specimen[0]])
    with refused("reference 24: sections count from 0 to 23"):
        align_stack(specimen, reference=24)
    with refused("give three lengths in mm"):
        align_stack(specimen, spacing=0.005)
    with refused("method is None"):
        align_stack(specimen, method=None)
    with refused("section 0: has spacing 1 and section 1 has 0.0005"):
        align_stack([specimen[0], image_on(Grid.plain((128, 128), (5e-4, 5e-4)), specimen[1])])
    with refused("has no channel 1"):
        align_stack(specimen, channel=1)
