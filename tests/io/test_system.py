"""What the operating system may do to reading and writing."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from time import sleep

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from support import assert_pixels, noise, refused

import itkcnnreg
from itkcnnreg.io.itkfiles import quiet
from itkcnnreg.io.movies import open_movie
from itkcnnreg.io.staging import staged_file
from itkcnnreg.io.transforms import read_transform, write_transform
from itkcnnreg.io.volume import write_image, write_movie
from itkcnnreg.networks.model import load_model

resource = pytest.importorskip("resource")
IMAGES = [".png", ".ome.tif", ".nii", ".nii.gz", ".mha", ".nrrd", ".ome.zarr"]
LATIN = os.fsdecode(b"caf\xe9")


@contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def content(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_survives_a_full_disk(folder, write):
    """However early or late the writing is cut short."""
    write()
    before = content(folder)
    size = max(len(data) for data in before.values() if data)
    for most in (0, 100, size // 2, size - 20):
        with refused("cannot be written"), limited(resource.RLIMIT_FSIZE, most):
            write()
        assert content(folder) == before


@pytest.mark.parametrize("suffix", IMAGES)
@pytest.mark.parametrize("shape", [(20, 30), (600, 700, 3)])
def test_a_full_disk_spares_an_image(tmp_path, suffix, shape):
    if "zarr" in suffix:
        pytest.importorskip("ome_zarr")
    image = sitk.GetImageFromArray(noise(shape, "u2"), len(shape) == 3)
    assert_survives_a_full_disk(tmp_path, lambda: write_image(tmp_path / f"a{suffix}", image))


@pytest.mark.parametrize("name", ["a.tfm", "a.h5"])
def test_a_full_disk_spares_a_transform(tmp_path, name):
    field = sitk.GetImageFromArray(np.random.default_rng(0).random((90, 90, 2)), True)
    transform = sitk.DisplacementFieldTransform(field)

    def write():
        with staged_file(tmp_path / name, overwrite=True, inputs=[]) as staged:
            write_transform(staged, transform)

    assert_survives_a_full_disk(tmp_path, write)


def test_a_full_disk_spares_a_model(tmp_path):
    model = load_model()
    model.save(tmp_path / "a.safetensors")
    before = content(tmp_path)
    with pytest.raises(OSError, match="too large"), limited(resource.RLIMIT_FSIZE, 1000):
        model.save(tmp_path / "a.safetensors")
    assert content(tmp_path) == before


def test_a_full_disk_spares_a_table(tmp_path, result):
    (tmp_path / "a.csv").write_text("source,x,y\n" + "s10.png,40,50\n" * 50)
    files = tmp_path / "a.csv", tmp_path / "b.csv"
    assert_survives_a_full_disk(tmp_path, lambda: itkcnnreg.apply(result, *files, overwrite=True))


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "zlib"}, {"tile": (16, 16)}, {"ome": True, "compression": "zlib"}],
)
@pytest.mark.parametrize("shape", [(20, 30), (5, 20, 30)])
def test_more_frames_than_may_be_open(tmp_path, options, shape):
    frames = noise((150, *shape))
    for k, frame in enumerate(frames):
        axes = {"axes": "ZYX"[-len(shape) :]}
        tifffile.imwrite(tmp_path / f"t{k}.tif", frame, metadata=axes, **options)
    with limited(resource.RLIMIT_NOFILE, 100):
        movie = open_movie(tmp_path)
        found = [movie.read(k)[..., 0] for k in range(len(movie))]
    np.testing.assert_array_equal(found, frames)


def test_more_channels_than_files_may_be_open(tmp_path):
    frames = noise((3, 6, 7, 150), "u2")
    grid = open_movie(frames[..., 0]).grid
    with limited(resource.RLIMIT_NOFILE, 100):
        write_movie(tmp_path / "a.nii.gz", frames, 3, grid, frames.dtype, 150, False)
        np.testing.assert_array_equal(open_movie(tmp_path / "a.nii.gz").read(1), frames[1])


def test_stderr_outlives_threads_that_silence_it(capfd):
    def hush(start):
        sleep(start)
        with quiet():
            sleep(0.1)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(hush, (0, 0.05)))
    os.write(2, b"heard")
    assert capfd.readouterr().err == "heard"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
class TestNamesThatAreNotUtf8:
    @pytest.mark.parametrize("suffix", IMAGES[:-1])
    @pytest.mark.parametrize("stem", [LATIN, f"{LATIN}/a"])
    def test_images(self, tmp_path, stem, suffix):
        write_image(tmp_path / f"{stem}{suffix}", sitk.GetImageFromArray(noise((5, 7))))
        assert_pixels(itkcnnreg.read_image(tmp_path / f"{stem}{suffix}"), noise((5, 7)))

    @pytest.mark.parametrize("name", [f"{LATIN}.tfm", f"{LATIN}.h5", "a.h5"])
    def test_transforms(self, tmp_path, name):
        (tmp_path / LATIN).mkdir()
        write_transform(tmp_path / LATIN / name, sitk.TranslationTransform(2, (3, 4)))
        assert read_transform(tmp_path / LATIN / name).GetParameters() == (3, 4)

    def test_a_header_finds_its_data(self, tmp_path):
        (tmp_path / "in").mkdir()
        sitk.WriteImage(sitk.GetImageFromArray(noise((5, 7))), tmp_path / "in" / "a.mhd")
        folder = (tmp_path / "in").rename(tmp_path / LATIN)
        assert_pixels(itkcnnreg.read_image(folder / "a.mhd"), noise((5, 7)))

    def test_a_command(self, tmp_path, specimen):
        files = [tmp_path / f"{LATIN}{k}.png" for k in range(3)]
        for file, plane in zip(files, specimen, strict=False):
            Image.fromarray((plane * 255).astype(np.uint8)).save(file)
        words = sys.executable, "-m", "itkcnnreg", "align", *files, "-o", tmp_path / LATIN
        strict = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
        done = subprocess.run(words, capture_output=True, text=True, env=strict)
        assert done.returncode == 0, done.stderr
        assert itkcnnreg.load(tmp_path / LATIN).resample().GetDepth() == 3
