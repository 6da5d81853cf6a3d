import nibabel
import numpy as np
import pytest
import tifffile
from support import noise

from itkcnnreg.core.geometry import Grid
from itkcnnreg.io.movies import open_movie
from itkcnnreg.io.volume import write_movie

FRAMES = noise((5, 6, 7))


@pytest.mark.parametrize(
    ("kind", "metadata", "step"),
    [
        ("imagej", {"finterval": 0.25, "fps": 7}, 0.25),
        ("imagej", {"finterval": 2, "tunit": "min"}, 120),
        ("imagej", {"fps": 20}, 0.05),
        ("imagej", {}, None),
        ("ome", {"TimeIncrement": 40, "TimeIncrementUnit": "ms"}, 0.04),
        ("ome", {"Plane": {"DeltaT": [0, 1.5, 3, 4.5, 7]}}, 1.5),
        ("ome", {}, None),
    ],
)
def test_tiff(tmp_path, kind, metadata, step):
    tifffile.imwrite(
        tmp_path / "a.tif", FRAMES, metadata={"axes": "TYX"} | metadata, **{kind: True}
    )
    assert open_movie(tmp_path / "a.tif").time_step == pytest.approx(step)


@pytest.mark.parametrize(
    ("stated", "unit", "step"),
    [
        (0.8, "sec", 0.8),
        (800, "msec", 0.8),
        (2, "unknown", 2),
        (1, "unknown", None),
        (2, "hz", None),
    ],
)
def test_nifti(tmp_path, stated, unit, step):
    image = nibabel.Nifti1Image(noise((7, 6, 3, 5)), np.eye(4))
    image.header.set_zooms((1, 1, 1, stated))
    image.header.set_xyzt_units("mm", unit)
    nibabel.save(image, tmp_path / "a.nii")
    assert open_movie(tmp_path / "a.nii").time_step == pytest.approx(step)


def test_zarr(tmp_path):
    zarr, writer = (pytest.importorskip(name) for name in ("zarr", "ome_zarr.writer"))
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    group.create_array("0", shape=FRAMES.shape, dtype=FRAMES.dtype)[:] = FRAMES
    axes = [{"name": "t", "type": "time", "unit": "millisecond"}]
    axes += [{"name": name, "type": "space"} for name in "yx"]
    scale = [{"type": "scale", "scale": [250.0, 1.0, 1.0]}]
    datasets = [{"path": "0", "coordinateTransformations": scale}]
    writer.write_multiscales_metadata(group, datasets, axes=axes)
    assert open_movie(tmp_path / "a.zarr").time_step == 0.25


@pytest.mark.parametrize("name", ["a.nii.gz", "a.ome.tif"])
@pytest.mark.parametrize("size", [(7, 6), (7, 6, 3)])
@pytest.mark.parametrize("step", [0.8, 1, None])
def test_it_is_written(tmp_path, name, size, step):
    frames = noise((5, *size[::-1], 2))
    write_movie(tmp_path / name, frames, 5, Grid.plain(size), frames.dtype, 2, False, step)
    movie = open_movie(tmp_path / name)
    assert movie.time_step == step
    np.testing.assert_array_equal(movie.read(3), frames[3])
