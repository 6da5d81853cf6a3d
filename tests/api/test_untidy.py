"""Slides, scans and disks as they really are."""

import json
import resource
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image, ImageDraw
from scipy import ndimage as ndi
from support import known_pair, pixel_error, pixels, refused, texture

import itkcnnreg
from itkcnnreg.core.models import to_matrix
from itkcnnreg.core.overlays import find_overlays
from itkcnnreg.synthetic.sectioning import mount


@pytest.fixture(scope="module")
def lopsided():
    """Planes of a specimen with no symmetry."""
    return texture((60, 110, 120), 3, 3)[22:38]


def face_down(slides, indices, axis=1):
    images, poses = slides.images.copy(), slides.poses.copy()
    flip = np.eye(3)
    flip[1 - axis, [1 - axis, 2]] = -1, images.shape[1 + axis] - 1
    for index in indices:
        images[index], poses[index] = np.flip(images[index], axis), flip @ poses[index]
    return replace(slides, images=images, poses=poses)


def marked(image, number, ink):
    picture = Image.fromarray(image)
    pen = ImageDraw.Draw(picture)
    pen.rectangle(
        (picture.width - 52, picture.height - 12, picture.width - 8, picture.height - 7), ink
    )
    pen.text((picture.width - 48, picture.height - 26), "500 um", ink)
    pen.text((4, 3), f"Slide 7, section {number}", ink)
    pen.line((40, 0, 40, picture.height), ink)
    return np.asarray(picture)


@pytest.mark.parametrize(
    ("count", "down", "axis", "angle"),
    [(9, [4], 1, 180), (9, [0], 0, 8), (16, [3, 4, 5, 11], 0, 8), (16, range(10, 16), 1, 180)],
)
def test_sections_that_lie_face_down_are_turned_and_reported(lopsided, count, down, axis, angle):
    slides = face_down(mount(lopsided[:count], angle=angle, shift=6), down, axis)
    stack = itkcnnreg.align_stack(slides.images)
    assert {k: stack.sections[k].status for k in stack.flagged} == dict.fromkeys(down, "mirrored")
    assert slides.errors(stack.transforms).joints.max() < 1.5


@pytest.mark.parametrize("seed", range(3))
def test_a_symmetric_specimen_is_never_flipped(lopsided, seed):
    symmetric = np.dstack([lopsided[..., :60], lopsided[..., 59::-1]])
    slides = mount(symmetric, angle=180, shift=6, damaged=True, seed=seed)
    assert all(
        np.linalg.det(to_matrix(t)) > 0 for t in itkcnnreg.align_stack(slides.images).transforms
    )


@pytest.mark.parametrize("deformable", [False, True])
def test_a_flipped_section_is_saved_and_carries_points(lopsided, tmp_path, deformable):
    slides = face_down(mount(lopsided[:7], angle=20, shift=4), [2])
    stack = itkcnnreg.align_stack(slides.images, deformable=deformable)
    stack.save(tmp_path)
    plane = sitk.ReadImage(tmp_path / "aligned.nii.gz", sitk.sitkFloat32)[:, :, 2]
    (file,) = (tmp_path / "transforms").glob("0002.*")
    moving = sitk.GetImageFromArray(slides.images[2].astype(np.float32))
    transform = sitk.ReadTransform(file).Downcast()
    assert isinstance(transform, sitk.CompositeTransform)
    assert np.abs(pixels(sitk.Resample(moving, plane, transform)) - pixels(plane)).mean() < 0.6
    point = stack.to_volume(2, [[70, 40]])[0]
    assert stack.transforms_3d[2].TransformPoint(point) == pytest.approx((70, 40, 2), abs=0.01)
    assert "face down" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("bright_field", [False, True])
@pytest.mark.parametrize("ragged", [False, True])
def test_scale_bars_lettering_and_dead_columns_do_not_steer(specimen, bright_field, ragged):
    slides = mount(np.pad(specimen[:12], [(0, 0), (16, 16), (16, 16)]) / 3, angle=25, shift=10)
    images = 255 - slides.images if bright_field else slides.images
    images = [
        i[: 160 - 3 * (k % 3) * ragged, : 160 - 4 * (k % 4) * ragged] for k, i in enumerate(images)
    ]
    images = [marked(image, 5 + k, 0 if bright_field else 255) for k, image in enumerate(images)]
    stack = itkcnnreg.align_stack(images)
    assert stack.flagged == []
    assert slides.errors(stack.transforms).joints.max() < 1.5
    assert (pixels(stack.resample()) == (0 if bright_field else 255)).sum() > 1000  # yet they stay


def test_they_do_not_steer_a_pair(section):
    fixed, moving, truth = known_pair(section, 9)
    images = [marked((pixels(i).clip(0, 1) * 70).astype(np.uint8), 1, 255) for i in (fixed, moving)]
    assert pixel_error(itkcnnreg.register(*images).transform, truth, fixed) < 0.3
    steered = itkcnnreg.register(*images, ignore_marks=False)
    assert pixel_error(steered.transform, truth, fixed) > 1


def test_tissue_that_stands_still_is_no_fixture(specimen):
    noise = np.random.default_rng(0).normal(0, 0.01, (7, *specimen.shape[1:]))
    for planes in (specimen[5] + noise, specimen[5:12] + noise, specimen[5:7]):
        assert not find_overlays([*map(sitk.GetImageFromArray, planes)], None).masks


def test_hot_and_nan_pixels_do_not_steer_a_stack(specimen, tmp_path):
    slides, rng = mount(specimen[:8], angle=30, shift=8), np.random.default_rng(0)
    images = slides.images.astype(np.float32)
    images[range(8), rng.integers(128, size=8), rng.integers(128, size=8)] = 1e6
    images[2, 50:54, 60:70], images[5] = np.nan, np.nan
    stack = itkcnnreg.align_stack(images)
    assert stack.flagged == [5]
    assert np.delete(slides.errors(stack.transforms).joints, [4, 5]).max() < 1
    stack.finish(even=True, grey=True, fill="linear").save(tmp_path)
    assert "NaN" not in (tmp_path / "report.json").read_text()


def test_two_unrelated_images_are_flagged(section):
    other = ndi.gaussian_filter(np.random.default_rng(0).normal(size=section.shape), 2)
    assert itkcnnreg.align_stack([section.astype(float), other]).flagged


def test_a_list_file_gives_the_order_and_the_gaps(scans, result, tmp_path):
    (tmp_path / "my scans").symlink_to(scans)
    lines = (
        "# rostral first",
        "my scans\\s30.png",
        '"my scans/s10.png"',
        "",
        "-",
        "my scans/s20.png",
    )
    (tmp_path / "order.TXT").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    stack = itkcnnreg.align_stack(tmp_path / "order.TXT")
    assert [(s.source.name, s.plane) for s in stack.sections] == [
        ("s30.png", 0),
        ("s10.png", 1),
        ("s20.png", 3),
    ]
    stack.save(tmp_path / "out")
    carried = itkcnnreg.apply(tmp_path / "out", tmp_path / "order.TXT", tmp_path / "a.mha")
    assert carried == "intensities"
    saved = sitk.ReadImage(tmp_path / "out" / "aligned.nii.gz")
    np.testing.assert_array_equal(pixels(sitk.ReadImage(tmp_path / "a.mha")), pixels(saved))
    for lines, message in (
        ("s10.png s11.png", "line 2: .* no image"),
        ("s10.png s10.png", "twice"),
    ):
        (tmp_path / "bad.txt").write_text("\n".join(f"my scans/{name}" for name in lines.split()))
        with refused(message):
            itkcnnreg.align_stack(tmp_path / "bad.txt")


def test_a_killed_run_leaves_the_earlier_result_whole(result, tmp_path):
    itkcnnreg.load(result).save(tmp_path / "old")
    before = {p: p.read_bytes() for p in (tmp_path / "old").rglob("*") if p.is_file()}
    program = (
        "import itkcnnreg, os, sys; itkcnnreg.load(sys.argv[1]).save(sys.argv[2], overwrite=True,"
        " progress=lambda stage, done, total: done == 9 and os.kill(os.getpid(), 9))"
    )
    for name in ("old", "new"):
        ended = subprocess.run([sys.executable, "-c", program, result, tmp_path / name])
        assert ended.returncode == -signal.SIGKILL
    assert all(path.read_bytes() == content for path, content in before.items())
    assert not (tmp_path / "new").exists()
    itkcnnreg.load(result).save(tmp_path / "old", overwrite=True)
    assert json.loads((tmp_path / "old" / "report.json").read_text())["format"] == 3


@pytest.mark.parametrize("name", ["a.tfm", "a.h5"])
def test_a_transform_that_does_not_fit_on_the_disk_is_not_left_cut_short(tmp_path, name):
    program = (
        "import sys, pathlib, resource, SimpleITK as sitk, itkcnnreg\n"
        "from itkcnnreg.io.staging import staged_file\n"
        "from itkcnnreg.io.transforms import write_transform\n"
        f"resource.setrlimit({resource.RLIMIT_FSIZE}, (60, 60))\n"
        "try:\n"
        "    with staged_file(sys.argv[1], overwrite=False, inputs=[]) as staged:\n"
        "        write_transform(staged, sitk.Euler2DTransform())\n"
        "except itkcnnreg.InputError as error:\n"
        "    print(error, flush=True)"
    )
    ended = subprocess.run([sys.executable, "-c", program, tmp_path / name], capture_output=True)
    assert b"cannot be written" in ended.stdout
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("trouble", ["border", "some", "jpeg"])
def test_less_tidy_marks_do_not_steer_either(specimen, tmp_path, trouble):
    count = 4 if trouble == "jpeg" else 12
    slides = mount(np.pad(specimen[:count], [(0, 0), (16, 16), (16, 16)]) / 3, angle=25, shift=10)
    for index, image in enumerate(slides.images):
        image = np.array(image if trouble == "some" and index % 4 == 1 else marked(image, 1, 255))
        if trouble == "border":
            image[[2, -3], 2:-2] = image[2:-2, [2, -3]] = 255
        Image.fromarray(image).save(tmp_path / f"s{index}.{'jpg' if trouble == 'jpeg' else 'png'}")
    assert slides.errors(itkcnnreg.align_stack(tmp_path).transforms).joints.max() < 1.5


def test_still_tissue_is_kept_though_dust_or_a_cell_moves(section):
    y, x = np.mgrid[:160, :160]
    cells = [np.exp(-((x - 20 - 12 * k) ** 2 + (y - 20) ** 2) / 20) for k in range(8)]
    frames = [(section + cell).astype(np.float32) for cell in cells]
    assert not find_overlays([*map(sitk.GetImageFromArray, frames)], None).masks
    found = itkcnnreg.register(frames[0], frames[3]).transform
    assert found.TransformPoint((80, 80)) == pytest.approx((80, 80), abs=0.1)


def test_a_grey_label_beside_moving_tissue_is_a_mark(specimen):
    slides = mount(np.pad(specimen[:7], [(0, 0), (16, 16), (16, 16)]), angle=90, shift=12)
    slides.images[:, 6:22, 8:24] = 70 * ndi.zoom(np.eye(2) + 0.5, 8, order=0)
    (mask,) = find_overlays([*map(sitk.GetImageFromArray, slides.images)], None).masks.values()
    assert mask[6:22, 8:24].all()
    assert not mask[40:120, 40:120].any()


def test_an_upright_bar_beside_the_tissue_does_not_take_the_tissue_with_it(specimen):
    slides = mount(np.pad(specimen[6:12], ((0, 0), (0, 0), (30, 30))), angle=20, shift=5)
    slides.images[:, 25:100, 6:11] = 255
    stack = itkcnnreg.align_stack(slides.images)
    assert stack.record.settings["marks"]
    assert stack.flagged == []
    assert slides.errors(stack.transforms).joints.max() < 1
