import locale
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from support import Scene, assert_pixels, noise, oblique_volume, pixels, refused

import itkcnnreg
from itkcnnreg import read_image
from itkcnnreg.core.geometry import Grid
from itkcnnreg.io.opening import open_series

GRID, VOLUME = oblique_volume((37, 36, 5)), noise((5, 36, 37), "i2") // 16


@pytest.fixture(autouse=True)
def keep_locale():
    """ITK's DICOM writer resets it for the whole process."""
    before = locale.setlocale(locale.LC_ALL)
    yield
    locale.setlocale(locale.LC_ALL, before)


def write_series(folder, volume=VOLUME, grid=GRID, number=1, places=None, compress=False):
    """Files without a suffix, whose names and instance numbers are in no order."""
    folder.mkdir(exist_ok=True)
    places = places or [(0, 0, k) for k in range(len(volume))]
    names = np.random.default_rng(number).permutation(len(volume))
    files = [folder / f"IM{number}{name}" for name in names]
    for file, name, plane, place in zip(files, names, volume, places, strict=False):
        image, writer = sitk.GetImageFromArray(plane), sitk.ImageFileWriter()
        image.SetSpacing(grid.spacing[:2])
        tags = {"0008|0060": "CT", "0020|000e": f"1.2.{number}", "0020|0011": number}
        tags |= {"0020|0013": name, "0008|103e": f"scan {number}"}
        for tag, values in (("0032", grid.to_physical(place)), ("0037", grid.axes.T[:2].flat)):
            tags[f"0020|{tag}"] = "\\".join(f"{value:.6f}" for value in values)
        for tag, value in tags.items():
            image[tag] = str(value)
        writer.KeepOriginalImageUIDOn()
        writer.SetImageIO("GDCMImageIO")
        writer.SetFileName(str(file))
        writer.SetUseCompression(compress)
        writer.Execute(image)
    return files


def change(path, **tags):
    data = pydicom.dcmread(path)
    data.update(tags)
    data.save_as(path)


@pytest.mark.parametrize("compress", [False, True])
def test_a_folder_is_a_volume(tmp_path, compress):
    files = write_series(tmp_path, compress=compress)
    report = pydicom.dcmread(files[0])
    report.clear()
    report.file_meta.MediaStorageSOPClassUID = pydicom.uid.BasicTextSRStorage
    report.save_as(tmp_path / "report.dcm")
    sitk.WriteImage(sitk.Image(9, 9, sitk.sitkUInt8), tmp_path / "preview.png")
    assert len({*open_series(tmp_path).grids}) == 1
    for image in (read_image(tmp_path), open_series(sorted(files)).as_volume()[0]):
        assert_pixels(image, VOLUME)
        np.testing.assert_allclose(Grid.of(image).matrix, GRID.matrix, atol=1e-5)


def test_each_slice_has_its_own_scale(tmp_path):
    slopes = np.array([1, 0.5, 2, 1, 0.25])
    for file, slope in zip(write_series(tmp_path), slopes, strict=True):
        change(file, RescaleSlope=float(slope), RescaleIntercept=-1000)
    np.testing.assert_array_equal(pixels(read_image(tmp_path)), (VOLUME.T * slopes).T - 1000)


def test_several_series_are_listed(tmp_path):
    write_series(tmp_path)
    files = write_series(tmp_path, VOLUME[:3], number=2)
    with refused(r"2 DICOM series.*1 'scan 1' \(5 files.*2 'scan 2' \(3 files"):
        read_image(tmp_path)
    (tmp_path / "one.txt").write_text("\n".join(file.name for file in files[::-1]))
    backwards = open_series(tmp_path / "one.txt").as_volume()[0]
    assert_pixels(backwards, VOLUME[2::-1])
    np.testing.assert_allclose(
        backwards.TransformIndexToPhysicalPoint((0, 0, 2)), GRID.origin, 1e-5
    )


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ([(0, 0, z) for z in (0, 1, 2, 4, 5)], "lack 1 of 6 positions"),
        ([(0, 0, z) for z in (0, 1, 2, 3.5, 5)], "from 1.5 to 2.25 mm apart"),
        ([(0, z / 2, z) for z in range(5)], "tilted gantry"),
        ([(0, 0, z) for z in (0, 0, 1, 1, 2)], "at only 3 positions"),
    ],
)
def test_slices_that_are_no_volume(tmp_path, places, cause):
    write_series(tmp_path, places=places)
    with refused(cause):
        read_image(tmp_path)
    if "lack" in cause:  # They can still be aligned.
        series = open_series(tmp_path)
        assert (series.planes, series.thickness) == ([0, 1, 2, 4, 5], pytest.approx(1.5))


def test_frames_in_one_file(tmp_path):
    grid = replace(GRID, direction=(1, 0, 0, 0, 0, 1, 0, -1, 0))
    image = grid.place(sitk.GetImageFromArray(VOLUME))
    image["0008|0060"] = "CT"
    sitk.WriteImage(image, tmp_path / "a.dcm")
    for found in map(read_image, (tmp_path / "a.dcm", tmp_path)):
        assert_pixels(found, VOLUME)
        np.testing.assert_allclose(Grid.of(found).matrix, grid.matrix, atol=1e-5)


def test_what_is_too_large_or_cut_short_is_refused(tmp_path, capfd):
    file = write_series(tmp_path)[-1]
    whole = file.read_bytes()
    for length in (140, 400, len(whole) - 100, len(whole) - 10):
        file.write_bytes(whole[:length])
        with refused(file.name):
            read_image(tmp_path)
    file.write_bytes(whole)
    change(file, Rows=60_000, Columns=60_000, NumberOfFrames=9)
    with refused("the limit is"):
        read_image(file)
    assert capfd.readouterr() == ("", "")


def test_a_result_finds_its_slices_again(tmp_path):
    scene = Scene(3)
    write_series(tmp_path / "in", (pixels(scene.moving) * 1000).astype("i2"), scene.grid)
    truth = scene.linear("translation")
    found = itkcnnreg.register(
        scene.image(truth), tmp_path / "in", initial=truth, stages=["mattes"]
    )
    assert scene.error(found.transform, truth) < 0.2
    found.save(tmp_path / "out")
    assert_pixels(itkcnnreg.load(tmp_path / "out").resample(), pixels(found.resample()))
