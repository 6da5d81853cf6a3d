from importlib.util import find_spec

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from support import assert_grid, assert_pixels, awkward_grid, image_on, noise, pixels, refused

from itkcnnreg.core.geometry import Grid
from itkcnnreg.io.opening import open_series
from itkcnnreg.io.volume import FORMATS, check_writable, write_image, write_volume
from itkcnnreg.io.whole import read_image

PIXELS = [("u1", 1), ("u1", 3), ("u1", 4), ("i1", 1), ("u2", 3), ("i4", 1), ("f4", 2), ("f8", 1)]

SUFFIXES = [s for s in FORMATS.values() if "zarr" not in s or find_spec("ome_zarr")]


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".TIF", ".MHA", ".NII.GZ"])
@pytest.mark.parametrize("size", [(7, 5, 3), (4, 6, 1), (7, 5)])
def test_round_trip(tmp_path, capfd, suffix, size):
    grid, path = awkward_grid(size), tmp_path / f"é v{suffix}"
    for dtype, components in PIXELS:
        array = noise(size[::-1] + (components,) * (components > 1), dtype)
        write_image(path, image_on(grid, array))
        readers = [read_image] + [sitk.ReadImage] * (suffix in (".nii.gz", ".nii", ".mha", ".nrrd"))
        for read in readers:
            image = read(path)
            if size[2:] == (1,) and components > 1 and "nii" in suffix.lower():
                assert np.array_equal(pixels(image).reshape(array.shape), array)
                continue  # A NIfTI of channels cannot tell one slice from 2D.
            assert_pixels(image, array)
            assert_grid(Grid.of(image), grid)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("calibrated", [False, True])
def test_streamed_output_is_reproducible_and_keeps_calibration(tmp_path, suffix, calibrated):
    grid = Grid.plain((7, 5, 3), (0.5, 0.25, 2.0) if calibrated else None).window(
        (-2, 3, 0), (7, 5, 3)
    )
    paths = [tmp_path / f"{name}{suffix}" for name in "ab"]
    for path in paths:
        write_volume(path, iter(noise((3, 5, 7))), grid, np.uint8, 1, calibrated=calibrated)
    first, second = (
        [f.read_bytes() for f in [p, *sorted(p.rglob("*"))] if f.is_file()] for p in paths
    )
    assert first == second != []
    series = open_series(paths[0])
    assert (series.calibrated, series.thickness_known) == (calibrated, calibrated)
    assert series.frame == grid


def test_other_libraries_see_colour_and_units(tmp_path):
    array, grid = noise((2, 5, 7, 3)), Grid.plain((7, 5, 2), (0.5, 0.25, 2.0))
    for name in ("a.nii.gz", "a.ome.tif"):
        write_volume(tmp_path / name, iter(array), grid, np.uint8, 3, calibrated=True)
    nifti = nibabel.load(tmp_path / "a.nii.gz")
    assert nifti.header["datatype"] == 128
    assert np.array_equal(np.asarray(nifti.dataobj)["G"].T, array[..., 1])
    assert np.array_equal(nifti.affine, np.diag([-0.5, -0.25, 2, 1]))
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as tiff:
        assert np.array_equal(tiff.asarray(), array)
        assert 'PhysicalSizeY="250.0"' in tiff.ome_metadata


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("shape", [(2, 5, 7), (3, 7, 5)])
def test_wrong_planes_are_not_written_silently(tmp_path, suffix, shape):
    grid = Grid.plain((7, 5, 3))
    with pytest.raises(ValueError):
        write_volume(tmp_path / f"a{suffix}", iter(noise(shape)), grid, "u1", 1, calibrated=False)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3)])
def test_png(tmp_path, dtype, shape):
    grid, array = Grid.plain((7, 5), (0.5, 0.25)), noise(shape, dtype)
    write_image(tmp_path / "a.png", image_on(grid, array))
    assert_pixels(read_image(tmp_path / "a.png"), array)
    assert Grid.of(read_image(tmp_path / "a.png")) == grid


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    for name, image, cause in [
        ("a.png", sitk.Image([4, 4], sitk.sitkFloat32), "PNG holds"),
        ("a.png", sitk.Image([4, 4, 4], sitk.sitkUInt8), "PNG holds"),
        ("a.tif", sitk.Image([4, 4], sitk.sitkInt64), "64-bit"),
        ("a.nii", sitk.Image([40000, 1], sitk.sitkUInt8), "32767"),
    ]:
        with refused(cause):
            write_image(tmp_path / name, image)
    with refused(r"a\.jpg.*nii\.gz"):
        check_writable("a.jpg")
    assert not list(tmp_path.iterdir())
