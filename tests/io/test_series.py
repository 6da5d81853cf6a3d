import tracemalloc
import zlib
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from support import assert_grid, assert_pixels, awkward_grid, image_on, noise, pixels, refused

from itkcnnreg.core.geometry import Grid, rigid
from itkcnnreg.io.opening import open_series
from itkcnnreg.io.series import Source
from itkcnnreg.io.volume import FORMATS, write_image


def test_untidy_folder(tmp_path):
    grey, colour = noise((5, 7)), noise((6, 4, 4))
    Image.fromarray(grey).save(tmp_path / "s9.PNG")
    Image.fromarray(colour[..., :3]).save(tmp_path / "s10.tif", dpi=(72, 72))
    Image.fromarray(colour).save(tmp_path / "s12.png")
    for name in ("._s9.PNG", "notes.txt"):
        (tmp_path / name).write_text("stray")
    (tmp_path / "out").mkdir()
    series = open_series(tmp_path)
    assert [source.name for source in series.sources] == ["s9.PNG", "s10.tif", "s12.png"]
    assert series.sources[0] == Source(str(tmp_path / "s9.PNG"), None)
    assert (series.planes, series.missing, series.skipped) == ([0, 1, 3], [11], ["notes.txt"])
    assert series.grids == [Grid.of(section) for section in series]
    assert (series.calibrated, series.thickness_known, series.frame) == (False, False, None)
    assert_pixels(series[0], np.dstack([grey] * 3))
    assert_pixels(series[-1], colour[..., :3])
    listed = open_series([tmp_path / "s10.tif", tmp_path / "s9.PNG", tmp_path / "s12.png"])
    assert (listed.sources[0].name, listed.planes) == ("s10.tif", [0, 1, 2])


def test_sections_are_read_only_when_indexed(tmp_path):
    for n in (1, 2):
        Image.fromarray(noise((50, 70))).save(tmp_path / f"{n}.png")
    (tmp_path / "2.png").write_bytes((tmp_path / "2.png").read_bytes()[:900])
    series = open_series(tmp_path)
    assert series[0].GetSize() == (70, 50)
    with refused(r"2\.png.*truncated"):
        series[1]


def test_unlike_sections(tmp_path):
    small, wide = noise((5, 7)), noise((5, 7), "u2")
    with refused("section 1.*bit depth"):
        open_series([small, wide])
    assert_pixels(open_series([small, wide], labels=True)[0], small.astype("u2"))
    with refused("section 1: is a stack"):
        open_series([small, noise((2, 5, 7))])
    with refused("channel"):
        open_series([small, noise((5, 7, 4))], labels=True)
    with refused("holds no"):
        open_series(tmp_path)
    write_image(tmp_path / "1.tif", image_on(awkward_grid((7, 5)), small))
    write_image(tmp_path / "2.tif", sitk.GetImageFromArray(small))
    with refused(r"2\.tif.*--spacing"):
        open_series(tmp_path)
    assert open_series(tmp_path, spacing=(2, 2, None)).thickness == 2


@pytest.mark.parametrize("suffix", FORMATS.values())
@pytest.mark.parametrize("shape", [(6, 5, 7), (6, 5, 7, 2)])
def test_volume_in_any_order(tmp_path, suffix, shape):
    if "zarr" in suffix:
        pytest.importorskip("ome_zarr")
    grid, array = awkward_grid((7, 5, 6)), noise(shape, "u2")
    write_image(tmp_path / f"v{suffix}", image_on(grid, array))
    series = open_series(tmp_path / f"v{suffix}")
    for index in np.random.default_rng(0).integers(6, size=20):
        assert_pixels(series[index], array[index])
    assert_grid(series.frame, grid)
    assert_grid(series.grids[3], Grid((7, 5), grid.spacing[:2], grid.origin[:2], (1, 0, 0, 1)))
    assert (series.sources[3].name, series.thickness) == (f"v{suffix}[3]", 2.5)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd", ".ome.tif"])
def test_compressed_volumes_stream(tmp_path, monkeypatch, suffix):
    array = noise((100, 200, 200)) // 64
    write_image(tmp_path / f"v{suffix}", sitk.GetImageFromArray(array))
    series = open_series(tmp_path / f"v{suffix}")
    restarts, start = [], zlib.decompressobj
    monkeypatch.setattr(zlib, "decompressobj", lambda *args: restarts.append(1) or start(*args))
    tracemalloc.start()
    same = [np.array_equal(pixels(s), plane) for s, plane in zip(series, array, strict=True)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert all(same)
    assert not restarts
    assert peak < array.nbytes / 4


def test_pages_of_unequal_size_keep_their_order(tmp_path):
    pages = [noise(shape, seed=i) for i, shape in enumerate([(5, 7), (10, 14), (5, 7)])]
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for page in pages:
            tiff.write(page, metadata=None)
    for section, page in zip(open_series(tmp_path / "a.tif"), pages, strict=True):
        assert_pixels(section, page)


def test_time_axis(tmp_path):
    array = noise((5, 6, 7))
    tifffile.imwrite(tmp_path / "a.tif", array, imagej=True, metadata={"axes": "TYX"})
    nibabel.save(nibabel.Nifti1Image(array.T[:, :, None], np.eye(4)), tmp_path / "a.nii")
    for name in ("a.tif", "a.nii"):
        series = open_series(tmp_path / name)
        assert (series.is_time, series.thickness_known) == (True, False)
        assert_pixels(series[3], array[3])


def test_memory_and_spacing():
    grid = Grid((7, 5, 2), (0.5, 0.25, 3.0), (1.0, 2.0, 3.0), tuple(rigid(0.4).flat))
    series = open_series(image_on(grid, noise((2, 5, 7))))
    assert_pixels(series[1], noise((2, 5, 7))[1])
    assert series[1].GetDirection() == tuple(rigid(0.4)[:2, :2].flat)
    assert (series.frame, series.sources[1].name) == (grid, "section 1")
    assert open_series(series, spacing=(2, 4, None)).frame.spacing == (2, 4, 3)
    thick = open_series(noise((2, 5, 7)), spacing=(None, None, 5))
    assert (thick.thickness, thick.thickness_known, thick.calibrated) == (5, True, False)
    for spacing in [(1, None, 1), (0, 0, 1), (1, 1, np.nan)]:
        with refused("spacing"):
            open_series(series, spacing=spacing)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
@pytest.mark.parametrize(
    ("heights", "thickness"),
    [
        ((0, 0, 0), 0.02),
        ((1, 1.1, 1.3), 0.1),
        ((3, 2.5, 1.5), 0.5),
        ((0, 1, 1.2), 0.02),
        ((0, 2, 4), 2),
    ],
)
def test_single_slices_give_their_thickness(tmp_path, suffix, heights, thickness):
    for number, z in zip((1, 2, 4), heights, strict=True):
        grid = replace(Grid.plain((7, 5, 1), (0.005, 0.005, 0.02)), origin=(0, 0, z))
        sitk.WriteImage(image_on(grid, noise((1, 5, 7))), tmp_path / f"s{number}{suffix}")
    series = open_series(tmp_path)
    assert (series.thickness, series.thickness_known) == (pytest.approx(thickness), True)
    assert series.planes == [0, 1, 2 if heights[2] == 4 else 3]
    assert ("were ignored" in str(series.assumptions)) == (heights[2] == 1.2)


def test_gaps_are_weighed_by_the_usual_step(tmp_path):
    for number in (0, 10, 20, 31, 40, 60):
        Image.fromarray(noise((5, 7))).save(tmp_path / f"s{number}.png")
    series = open_series(tmp_path)
    assert series.planes == [0, 10, 20, 31, 40, 60]
    assert series.in_usual_steps().planes == [0, 1, 2, 3, 4, 6]
    with refused("have gaps.*lists the files"):
        series.as_volume()


def test_real_folders(shared):
    nissl = open_series(shared / "series" / "mouse_nissl")
    assert [int(s.name[-8:-4]) for s in nissl.sources] == [20 + 20 * z for z in nissl.planes]
    assert (len(nissl), nissl.missing) == (68, [1340])
    names = [source.name for source in open_series(shared / "series" / "sstem").sources]
    assert names == [f"{n}.png" for n in range(30)]
    assert open_series(shared / "series" / "lung").planes == list(range(12))
