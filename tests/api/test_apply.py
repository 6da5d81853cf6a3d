import csv
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from scipy import ndimage as ndi
from support import image_on, pixels, refused

import itkcnnreg
from itkcnnreg.core.geometry import Grid

DOT = np.array([83.3, 41.7])


def write_series(scans, folder, draw, factor=1):
    """For each scan, a TIFF of `draw(x, y)`, whose arguments are in the scan's pixels."""
    folder.mkdir()
    for path in scans.iterdir():
        with Image.open(path) as scan:
            y, x = (np.indices((scan.height * factor, scan.width * factor)) + 0.5) / factor - 0.5
        tifffile.imwrite(folder / f"{path.stem}.tif", draw(x, y))
    return folder


def dot(x, y):
    return (6e4 * np.exp(-((x - DOT[0]) ** 2 + (y - DOT[1]) ** 2) / 8)).astype(np.uint16)


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


@pytest.mark.parametrize("factor", [1, 3])
def test_a_point_lands_on_its_dot_in_another_channel(result, scans, tmp_path, factor):
    dots = write_series(scans, tmp_path / "dots", dot, factor)
    assert itkcnnreg.apply(result, dots, tmp_path / "dots.mha") == "intensities"
    volume = sitk.ReadImage(tmp_path / "dots.mha")
    assert volume.GetPixelID() == sitk.sitkUInt16
    assert volume.GetSpacing() == pytest.approx((0.002 / factor, 0.002 / factor, 0.01))
    for index, plane in ((0, 0), (13, 14)):
        point = itkcnnreg.load(result).to_volume(index, DOT)[0]
        y, x = ndi.center_of_mass(pixels(volume)[plane])
        found = volume.TransformPhysicalPointToContinuousIndex(point)
        np.testing.assert_allclose(found, (x, y, plane), atol=0.02 * factor)


def test_labels_keep_their_exact_values(result, scans, tmp_path):
    values = np.array([0, 7, 16777217, 614454277], np.uint32)
    labels = write_series(scans, tmp_path / "in", lambda x, y: values[(x > 50) + 2 * (y > 70)])
    assert itkcnnreg.apply(result, labels, tmp_path / "labels.nii.gz") == "labels"
    found = np.unique(pixels(sitk.ReadImage(tmp_path / "labels.nii.gz")))
    np.testing.assert_array_equal(found, values, strict=True)


def test_a_table_goes_to_the_volume_and_back(result, tmp_path):
    (tmp_path / "in.csv").write_text("source,x,y,cell\ns20.png,83.3,41.7,007\ns150,5,120,b\n")
    assert itkcnnreg.apply(result, tmp_path / "in.csv", tmp_path / "volume.csv") == "points"
    rows = rows_of(tmp_path / "volume.csv")
    wanted = itkcnnreg.load(result).to_volume([1, 13], [DOT, (5, 120)])
    np.testing.assert_allclose([[float(row[k]) for k in "xyz"] for row in rows], wanted)

    itkcnnreg.apply(result, tmp_path / "volume.csv", tmp_path / "back.csv", inverse=True)
    rows = rows_of(tmp_path / "back.csv")
    assert [(row["source"], row["cell"]) for row in rows] == [("s20.png", "007"), ("s150.png", "b")]
    np.testing.assert_allclose([[float(row[k]) for k in "xy"] for row in rows], [DOT, (5, 120)])


def test_a_point_in_a_gap_has_no_section(result):
    sections, found = itkcnnreg.load(result).to_sections([0.1, 0.1, 0.09])
    assert sections.tolist() == [-1]
    assert np.isnan(found).all()


def test_a_loaded_result_resamples_as_it_was_saved(result):
    saved = sitk.ReadImage(result / "aligned.nii.gz")
    np.testing.assert_array_equal(pixels(itkcnnreg.load(result).resample()), pixels(saved))


def test_input_that_does_not_belong_is_refused(result, scans, tmp_path):
    output = tmp_path / "out.mha"
    with refused("is part of 5 section.*the result has 24"):
        itkcnnreg.apply(result, np.zeros((5, 128, 128)), output)
    with refused("does not show the same field"):
        itkcnnreg.apply(result, np.zeros((24, 128, 90)), output)
    with refused("is not a finished itkcnnreg result"):
        itkcnnreg.apply(scans, scans, output)
    (tmp_path / "in.csv").write_text("source,x,y\ns100.png,1,2\n")
    with refused("line 2: 's100.png' was not aligned"):
        itkcnnreg.apply(result, tmp_path / "in.csv", tmp_path / "out.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_files_pair_up_by_name_or_number(scans, tmp_path):
    files = [scans / f"s{number}.png" for number in (40, 30, 20, 10)]
    stack = itkcnnreg.align_stack(files)
    for file in files:
        shutil.copy(file, tmp_path / f"gfp_{file.name}")
    for same in (files[::-1], tmp_path):
        np.testing.assert_array_equal(pixels(stack.resample(same)), pixels(stack.resample()))
    (tmp_path / "gfp_s10.png").rename(tmp_path / "gfp_s50.png")
    with refused("gfp_s50.png: no section with its number was aligned, and s10.png has no"):
        stack.resample(tmp_path)


def test_the_full_scans_calibration_is_kept(specimen):
    full = image_on(Grid.plain((128, 128, 4), (0.0005, 0.0005, 0.01)), specimen[:4])
    volume = itkcnnreg.align_stack(specimen[:4, ::2, ::2]).resample(full)
    assert volume.GetSpacing() == (0.0005, 0.0005, 0.01)


def test_headers_that_contradict_the_result_are_refused(specimen):
    volume = image_on(Grid.plain((128, 128, 4), (0.002, 0.002, 0.01)), specimen[:4])
    stack = itkcnnreg.align_stack(volume)
    for flipped in (volume[::-1], volume[:, :, ::-1]):
        with refused("stored in another orientation"):
            stack.resample(flipped)
    with refused("is 0.128 mm wide"):
        stack.resample(volume[32:96, 32:96])


def test_the_aligned_images_can_be_labels(specimen):
    stack = itkcnnreg.align_stack(np.digitize(specimen[:4], [0.1, 0.5]).astype(np.uint8) * 100)
    assert np.unique(pixels(stack.resample(labels=True))).tolist() == [0, 100, 200]


def test_points_in_the_wrong_space_are_refused(result, tmp_path):
    (tmp_path / "in.csv").write_text("section,x,y,z\n3,10,20,own\n")
    itkcnnreg.apply(result, tmp_path / "in.csv", tmp_path / "volume.csv")
    assert rows_of(tmp_path / "volume.csv")[0]["source_z"] == "own"
    with refused("pass --inverse"):
        itkcnnreg.apply(result, tmp_path / "volume.csv", tmp_path / "out.csv")
    (tmp_path / "in.csv").write_text("section,x,y\n3,10,20\n3,400,500\n")
    with refused("line 3: lies outside its section"):
        itkcnnreg.apply(result, tmp_path / "in.csv", tmp_path / "out.csv")
    with refused("each needs 2 coordinates"):
        itkcnnreg.load(result).to_volume(0, np.zeros((2, 3)))
    with refused("from 0 to 23"):
        itkcnnreg.load(result).to_volume(-1, DOT)


def test_a_movie_is_saved_with_the_options_of_any_result(tracked, tmp_path):
    tracked.result.save(tmp_path / "out", fields=True, inverses=False)
    saved = sitk.ReadImage(tmp_path / "out/fields/0003.nii.gz")
    np.testing.assert_allclose(pixels(saved), pixels(tracked.result.displacement(3)), atol=1e-5)
    assert not (tmp_path / "out/inverses").exists()
    with refused("choose from nii.gz, nii, ome.tif"):
        tracked.result.save(tmp_path / "other", format="mha")
