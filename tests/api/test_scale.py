"""Large sections, tiles, OME-Zarr and Dask."""

import pickle
import runpy
import struct
import tracemalloc
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from scipy import ndimage as ndi
from support import assert_grid, awkward_grid, image_on, noise, pixels, refused

import itkcnnreg
from itkcnnreg.core.geometry import Grid, move
from itkcnnreg.core.models import to_matrix
from itkcnnreg.io import tiff
from itkcnnreg.io.opening import open_series
from itkcnnreg.results.resampler import Resampler
from itkcnnreg.synthetic.sectioning import mount

Slide = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "slide.py"))["Slide"]


@pytest.fixture
def small_bands(monkeypatch):
    """Make the test's planes count as large."""
    monkeypatch.setattr("itkcnnreg.io.stored.WHOLE_PLANE", 1000)
    monkeypatch.setattr("itkcnnreg.io.stored.BAND", 512)
    monkeypatch.setattr("itkcnnreg.results.resampler._TILE", 200)
    monkeypatch.setattr("itkcnnreg.results.resampler.OVERVIEW", 100)


def joint_error(first, second, true_first, true_second, side):
    points = np.array([[0.2, 0.2], [0.8, 0.2], [0.2, 0.8], [0.8, 0.8]]) * side
    found, true = second @ np.linalg.inv(first), true_second @ np.linalg.inv(true_first)
    return np.linalg.norm(move(found, points) - move(true, points), axis=1).max()


def test_large_sections_are_recovered_to_a_quarter_of_a_pixel():
    slide = Slide(2048)
    poses = [slide.pose(k) for k in range(3)]
    images = [slide.draw(pose, (0, 0, 2048, 2048))[..., 1] for pose in poses]
    found = [to_matrix(each) for each in itkcnnreg.align_stack(images).transforms]
    for k in range(2):
        assert joint_error(*found[k : k + 2], *poses[k : k + 2], 2048) < 0.25
    pair = to_matrix(itkcnnreg.register(*images[:2]).transform)
    assert joint_error(np.eye(3), pair, *poses[:2], 2048) < 0.1


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((301, 415, 3), {"photometric": "rgb", "compression": "jpeg"}),
        ((3, 301, 415), {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"}),
        ((2, 2, 301, 415), {"ome": True, "metadata": {"axes": "ZCYX"}}),
    ],
)
def test_part_of_a_tiled_section_equals_that_part_of_the_whole(tmp_path, shape, options):
    tifffile.imwrite(tmp_path / "a.tif", noise(shape), tile=(64, 96), **options)
    series, rng = open_series(tmp_path / "a.tif"), np.random.default_rng(0)
    whole = pixels(open_series(tmp_path / "a.tif")[-1])
    for _ in range(10):
        (left, right), (top, bottom) = (
            sorted(rng.choice(n + 1, 2, False).tolist()) for n in (415, 301)
        )
        part = series.region(len(series) - 1, (left, top, right, bottom))
        np.testing.assert_array_equal(pixels(part), whole[top:bottom, left:right])
        assert part.GetOrigin() == (left, top)


def test_windows_that_overlap_decode_each_tile_once(tmp_path, monkeypatch):
    monkeypatch.setattr("itkcnnreg.io.planes._BLOCK", 64)
    tifffile.imwrite(tmp_path / "a.tif", noise((301, 415)), tile=(64, 64))
    series, boxes, read = open_series(tmp_path / "a.tif"), [], tiff._read_tiles
    monkeypatch.setattr(tiff, "_read_tiles", lambda page, box: boxes.append(box) or read(page, box))
    for step in (0, 30, 60, 0):
        series.region(0, (step, step, step + 100, step + 100))
    assert len(boxes) == len(set(boxes)) == 9
    monkeypatch.setattr("itkcnnreg.io.planes._BLOCK_BYTES", 1)
    for _ in range(2):
        series.region(0, (0, 0, 10, 10))
    assert len(boxes) == 10  # what does not fit is let go


@pytest.mark.parametrize("pyramid", [False, True])
def test_an_overview_lies_where_its_section_does(tmp_path, pyramid):
    ramp = np.add.outer(3 * np.arange(403), np.arange(610)).astype(np.float32)
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(ramp, tile=(64, 64), compression="zlib", subifds=int(pyramid))
        if pyramid:  # marked, to show that it is used
            halved = ramp[:402].reshape(201, 2, 305, 2).mean((1, 3))
            file.write(halved + 5000, tile=(64, 64), subfiletype=1)
    small = open_series(tmp_path / "a.tif").overview(160)[0]
    x, y = small.TransformIndexToPhysicalPoint((30, 20))
    assert small.GetSize() == (153, 101)
    assert small[30, 20] == pytest.approx(3 * y + x + 5000 * pyramid)


@pytest.mark.parametrize("format", ["nii.gz", "mha", "nrrd", "ome.tif", "ome.zarr"])
def test_tiles_give_the_volume_that_whole_planes_do(specimen, tmp_path, request, format):
    if format == "ome.zarr":
        pytest.importorskip("ome_zarr")
    grey = mount(ndi.zoom(specimen[:3], (1, 4.2, 3), order=1), angle=20, shift=5).images
    images = [sitk.GetImageFromArray(np.dstack([i, i // 2]), True) for i in grey]
    stack = itkcnnreg.align_stack(images, deformable=format == "mha").finish(
        exclude=[1], fill="linear"
    )
    whole = stack.resample()
    request.getfixturevalue("small_bands")
    stack.save(tmp_path, format=format, fields=format == "mha")
    tiled = itkcnnreg.read_image(tmp_path / f"aligned.{format}")
    assert np.abs(pixels(tiled).astype(int) - pixels(whole)).max() <= 1
    assert (pixels(tiled) != pixels(whole)).mean() < 1e-3
    assert_grid(Grid.of(tiled), Grid.of(whole))


def test_a_worker_gets_only_its_part_of_a_section_in_memory(specimen, small_bands):
    images = mount(ndi.zoom(specimen[:2], (1, 9, 5), order=1), angle=20, shift=5).images
    stack, sizes = itkcnnreg.align_stack(images), []

    def elsewhere(task, calls):
        for arguments in calls:
            sizes.append(len(pickle.dumps(arguments)))
            yield task(*arguments)

    sent = np.concatenate([*Resampler(stack.record, open_series(images)).bands(elsewhere)])
    assert np.abs(sent.ravel().astype(int) - pixels(stack.resample()).ravel()).max() <= 1
    assert max(sizes) < images[0].nbytes / 2


def test_memory_does_not_grow_with_the_stack(tmp_path):
    planes, peaks = (
        mount(
            ndi.zoom(
                Slide(128).draw(np.eye(3), (0, 0, 128, 128))[None, ..., 1] / 255, (2, 3, 3), order=1
            ),
            angle=5,
            shift=3,
        ).images,
        [],
    )
    for count in (16, 56):
        (folder := tmp_path / str(count)).mkdir()
        for index in range(count):
            tifffile.imwrite(folder / f"s{index}.tif", planes[index % 2].astype(np.float32))
        tracemalloc.start()
        itkcnnreg.align_stack(folder).save(folder / "out", format="nii")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.4 * 40 * planes[0].size * 4


def test_ome_zarr_is_multiscale_and_its_own_library_reads_it(tmp_path):
    reader, io = (pytest.importorskip(f"ome_zarr.{name}") for name in ("reader", "io"))
    grid, data = awkward_grid((700, 301, 2)), noise((2, 301, 700, 3))
    itkcnnreg.write_image(tmp_path / "a.ome.zarr", image_on(grid, data))
    (node,) = reader.Reader(io.parse_url(tmp_path / "a.ome.zarr"))()
    assert [level.shape[2:] for level in node.data] == [(301, 700), (151, 350), (76, 175)]
    np.testing.assert_array_equal(np.moveaxis(np.asarray(node.data[0]), 0, -1), data)
    assert abs(int(np.asarray(node.data[1])[1, 0, 4, 5]) - data[0, 8:10, 10:12, 1].mean()) <= 0.5
    assert node.metadata["coordinateTransformations"][1][0]["scale"] == pytest.approx(
        [1, 2500, 0.76, 920]
    )
    assert Grid.of(itkcnnreg.read_image(tmp_path / "a.ome.zarr")) == grid


def test_ome_zarr_from_elsewhere_is_aligned_and_labels_are_not_blended(specimen, tmp_path):
    zarr, writer = (pytest.importorskip(name) for name in ("zarr", "ome_zarr.writer"))
    slides = mount(specimen[:5], angle=20, shift=5)
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    group = zarr.open_group(tmp_path / "in.zarr", mode="w")
    steps = [[{"type": "scale", "scale": [20, 2, 2]}]]
    writer.write_multiscale([slides.images], group, axes=axes, coordinate_transformations=steps)
    stack = itkcnnreg.align_stack(tmp_path / "in.zarr")
    assert stack.record.output.spacing == pytest.approx((0.002, 0.002, 0.02))
    assert slides.errors(stack.transforms, 0.002).joint < 1
    stack.save(tmp_path / "out")
    labels = (slides.images > 90) * np.uint8(200)
    for overwrite in (False, True):
        itkcnnreg.apply(
            tmp_path / "out", labels, tmp_path / "l.zarr", labels=True, overwrite=overwrite
        )
    assert set(np.unique(zarr.open_group(tmp_path / "l.zarr")["1"][:])) == {0, 200}
    with refused("is a folder"):
        itkcnnreg.apply(tmp_path / "out", labels, tmp_path / "in.zarr", overwrite=True)
    with refused("already exists"):
        itkcnnreg.apply(tmp_path / "out", labels, tmp_path / "l.zarr")


def test_a_dask_cluster_gives_the_same_result(scans, result, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        stack = itkcnnreg.align_stack(scans, spacing=(0.002, 0.002, 0.01), scheduler=client)
        stack.save(tmp_path / "out", scheduler=cluster.scheduler_address)
        done = set(
            client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.task_prefixes))
        )
        slide = Slide(512)
        images = [slide.draw(slide.pose(k), (0, 0, 512, 512)).astype(np.uint16) for k in range(3)]
        there, here = (
            itkcnnreg.align_stack(images, deformable=True, scheduler=s) for s in (client, None)
        )
        there.save(tmp_path / "bent", scheduler=client)
    assert {"foreground", "encode", "propose", "refine", "draw"} <= done
    for found, wanted in zip(stack.transforms, itkcnnreg.load(result).transforms, strict=True):
        np.testing.assert_allclose(found.GetParameters(), wanted.GetParameters(), atol=2e-5)
    volumes = [
        pixels(sitk.ReadImage(each / "aligned.nii.gz")) for each in (tmp_path / "out", result)
    ]
    assert np.abs(volumes[0].astype(int) - volumes[1]).max() <= 1
    bent = pixels(itkcnnreg.read_image(tmp_path / "bent" / "aligned.nii.gz"))
    assert np.abs(bent.astype(int) - pixels(here.resample())).mean() < 0.1


def test_a_header_past_the_limits_is_refused_before_memory_is_taken(tmp_path):
    tifffile.imwrite(
        tmp_path / "wide.tif", np.zeros((8, 8), np.uint8), metadata=None, compression="zlib"
    )
    content = bytearray((tmp_path / "wide.tif").read_bytes())
    with tifffile.TiffFile(tmp_path / "wide.tif") as file:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            struct.pack_into("<I", content, file.pages[0].tags[name].valueoffset, 200_000)
    (tmp_path / "wide.tif").write_bytes(content)
    tifffile.imwrite(
        tmp_path / "many.tif",
        np.zeros((100_001, 1, 2), np.uint8),
        photometric="minisblack",
        truncate=True,
    )
    header = nibabel.Nifti1Header()
    header.set_data_shape((8, 8, 1, 1, 30_000))
    (tmp_path / "deep.nii").write_bytes(header.binaryblock + bytes(100))
    tracemalloc.start()
    for name in ("wide.tif", "many.tif", "deep.nii"):
        with refused(f"{name}: .*the limit is"):
            open_series(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
