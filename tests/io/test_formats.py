"""Knowing a file by its content, and what comes through with its pixels."""

import json
import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from support import assert_grid, assert_pixels, awkward_grid, image_on, noise, pixels, refused

import itkcnnreg
from itkcnnreg import read_image, write_image
from itkcnnreg.core.geometry import Grid
from itkcnnreg.io.movies import open_movie
from itkcnnreg.io.opening import open_series
from itkcnnreg.io.transforms import read_transform, write_transform
from itkcnnreg.io.volume import write_movie
from itkcnnreg.workers import workers_of

NAMES = ["DAPI", "CD8 <δ & β>", "=Ki67"]


def save_channels(path, array, names):
    metadata = {"axes": "ZCYX"[-array.ndim :], "Channel": {"Name": names}}
    tifffile.imwrite(path, array, ome=True, photometric="minisblack", metadata=metadata)


def names_in(path):
    return json.loads(read_image(path)["channel_names"])


@pytest.mark.parametrize("suffix", [".png", ".tif", ".nii", ".nii.gz", ".mha", ".nrrd", ".zarr"])
def test_a_name_does_not_matter(tmp_path, suffix):
    if suffix == ".zarr":
        pytest.importorskip("ome_zarr")
    grid = Grid.plain((7, 5), (0.5, 0.25)) if suffix == ".png" else awkward_grid((7, 5, 3))
    array, path = noise(grid.size[::-1], "u2"), tmp_path / f"a{suffix}"
    write_image(path, image_on(grid, array))
    for name in ("b.jpg", "b.nii", "b.nii.gz", "b.mha", "b.ndpi", "b.dcm", "b"):
        image = read_image(path := path.rename(tmp_path / name))
        assert_pixels(image, array)
        assert_grid(Grid.of(image), grid)


def test_originals_and_backups_beside_a_series_are_skipped(tmp_path):
    for name in ("s1.jpg", "s2", "s3.png", "s4.png", "s3.png.bak", "s4.tif~", "project.lif"):
        Image.fromarray(noise((5, 7))).save(tmp_path / name, "TIFF")
    for name in ("s5.png", "s6.png"):
        Image.fromarray(noise((5, 7))).save(tmp_path / name)
    series = open_series(tmp_path)
    assert [source.name[:2] for source in series.sources] == [f"s{n}" for n in range(1, 7)]
    assert series.skipped == ["project.lif", "s3.png.bak", "s4.tif~"]


@pytest.mark.parametrize("axis", range(3))
def test_a_volume_one_voxel_wide_is_a_slice(tmp_path, axis):
    size = tuple(1 if k == axis else side for k, side in enumerate((7, 6, 5)))
    grid = replace(Grid.plain(size, (0.5, 0.7, 0.9)), origin=(1, 2, 3))
    volume = image_on(grid, noise(size[::-1]))
    sitk.WriteImage(volume, tmp_path / "a.nii.gz")
    wanted = volume[tuple(0 if k == axis else slice(None) for k in range(3))]
    for source in (volume, tmp_path / "a.nii.gz"):
        series = open_series(source)
        for (found,) in (series, pickle.loads(pickle.dumps(series))):
            assert_pixels(found, pixels(wanted))
            assert_grid(Grid.of(found), Grid.of(wanted))


@pytest.mark.parametrize("named", [False, True])
def test_cycles_keep_all_their_channels(tmp_path, section, named):
    counts, shifts = (3, 4, 2, 3), (0, 5, -4, 2)
    for k, (count, shift) in enumerate(zip(counts, shifts, strict=True)):
        cycle = noise((count, *section.shape), seed=k)
        cycle[0] = np.roll(section, shift, 1) * 255
        if named:
            save_channels(tmp_path / f"c{k}.tif", cycle, ["DAPI", *[f"m{k}"] * (count - 1)])
        else:
            colours = {"photometric": "rgb" if count > 2 else "minisblack"}
            interleaved = np.moveaxis(cycle, 0, -1)
            tifffile.imwrite(tmp_path / f"c{k}.tif", interleaved, planarconfig="contig", **colours)
    for channel in (None, 2):
        with refused("from 2 to 4 channels.*--channel"):
            itkcnnreg.align_stack(tmp_path, channel=channel)
    stack = itkcnnreg.align_stack(tmp_path, channel=0, reference=0, drift="remove")
    found = [each.TransformPoint((80, 80))[0] - 80 for each in stack.transforms]
    np.testing.assert_allclose(found, shifts, atol=0.1)
    stack.save(tmp_path / "out", format="ome.tif")
    volume = pixels(itkcnnreg.load(tmp_path / "out").resample())
    assert volume.any((1, 2)).sum(1).tolist() == [*counts]
    if named:
        wanted = ["DAPI", "m0 / m1 / m2 / m3", "m0 / m1 / m3", "m1"]
        assert names_in(tmp_path / "out" / "aligned.ome.tif") == wanted


@pytest.mark.parametrize("suffix", [".ome.tif", ".ome.zarr"])
@pytest.mark.parametrize("tiled", [False, True])
def test_channel_names_come_through(tmp_path, monkeypatch, suffix, tiled):
    if "zarr" in suffix:
        pytest.importorskip("ome_zarr")
    if tiled:
        monkeypatch.setattr("itkcnnreg.io.stored.WHOLE_PLANE", 1000)
        monkeypatch.setattr("itkcnnreg.io.stored.BAND", 512)
    array = noise((2, 3, 600, 9))
    save_channels(tmp_path / "a.tif", array, NAMES)
    write_image(tmp_path / f"b{suffix}", read_image(tmp_path / "a.tif"))
    assert names_in(tmp_path / f"b{suffix}") == NAMES
    assert_pixels(read_image(tmp_path / f"b{suffix}"), np.moveaxis(array, 1, -1))


def test_imagejs_labels_name_channels_only_if_planes_share_them(tmp_path):
    for labels, names in ((["a", "b"] * 3, ("a", "b")), ([*"abcdef"], ())):
        metadata = {"axes": "ZCYX", "Labels": labels}
        tifffile.imwrite(tmp_path / "a.tif", noise((3, 2, 5, 7)), imagej=True, metadata=metadata)
        assert open_series(tmp_path / "a.tif").channels == names


def test_a_tiff_has_resolution_tags(tmp_path):
    write_image(tmp_path / "a.tif", image_on(Grid.plain((7, 5), (5e-4, 2.5e-4)), noise((5, 7))))
    assert sitk.ReadImage(tmp_path / "a.tif").GetSpacing() == pytest.approx((5e-4, 2.5e-4))


def test_a_time_lapse_that_is_aligned_keeps_its_step(tmp_path, specimen):
    metadata = {"axes": "TYX", "finterval": 0.25}
    tifffile.imwrite(tmp_path / "a.tif", specimen[:3], imagej=True, metadata=metadata)
    itkcnnreg.align_stack(tmp_path / "a.tif").save(tmp_path / "out", format="ome.tif")
    assert open_movie(tmp_path / "out" / "aligned.ome.tif").time_step == 0.25


@pytest.mark.parametrize("suffix", [".mha", ".nrrd"])
@pytest.mark.parametrize("compress", [False, True])
def test_a_fourth_axis_is_time(tmp_path, suffix, compress):
    grid, frames = awkward_grid((7, 5, 3)), noise((4, 3, 5, 7), "i2")
    series = sitk.JoinSeries([image_on(grid, frame) for frame in frames], 0, 0.8)
    sitk.WriteImage(series, tmp_path / f"a{suffix}", compress)
    movie = open_movie(tmp_path / f"a{suffix}")
    assert movie.time_step == pytest.approx(0.8)
    assert_grid(movie.grid, grid)
    np.testing.assert_array_equal(movie.read(2)[..., 0], frames[2])


def test_a_movie_as_ome_zarr(tmp_path):
    pytest.importorskip("ome_zarr")
    grid, frames = awkward_grid((7, 5, 2)), noise((4, 2, 5, 7, 3))
    write_movie(tmp_path / "a.zarr", frames, 4, grid, frames.dtype, 3, True, 0.8, (*NAMES,))
    movie = open_movie(tmp_path / "a.zarr")
    assert (movie.grid, movie.time_step, [*movie.channels]) == (grid, 0.8, NAMES)
    np.testing.assert_array_equal(movie.read(3), frames[3])


@pytest.mark.parametrize("links", [False, True])
def test_where_itk_opens_only_ascii_names(tmp_path, monkeypatch, links):
    """As on Windows, which may forbid links too."""

    def forbid(*_):
        raise OSError

    (folder := tmp_path / "Größe").mkdir()
    sitk.WriteImage(sitk.GetImageFromArray(noise((3, 5, 7))), folder / "a.mhd")
    monkeypatch.setattr("itkcnnreg.io.itkfiles._ENCODING", "ascii")
    if not links:
        monkeypatch.setattr("pathlib.Path.symlink_to", forbid)
    assert_pixels(read_image((folder / "a.mhd").rename(folder / "é.mhd")), noise((3, 5, 7)))
    write_transform(folder / "é.h5", sitk.TranslationTransform(2, (3, 4)))
    assert read_transform(folder / "é.h5").GetParameters() == (3, 4)


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [
        ("a.czi", "pylibCZIrw", "pylibCZIrw"),
        ("a.nd2", "nd2", "nd2"),
        ("a.lif", "liffile", "liffile"),
        ("a.zarr", "zarr", "ome-zarr"),
        (None, "distributed", '"dask'),
    ],
)
def test_a_missing_extra_says_how_to_install_it(tmp_path, monkeypatch, name, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with refused(f"extra: pip install {package}"):
        if name is None:
            workers_of("tcp://127.0.0.1:1").__enter__()
        (tmp_path / name).write_bytes(bytes(9))
        read_image(tmp_path / name)
