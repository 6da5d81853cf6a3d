"""A result knows its input by content, wherever that has gone."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image
from support import pixels, refused

import itkcnnreg
from itkcnnreg.io.sources import digest
from itkcnnreg.io.volume import write_image
from itkcnnreg.synthetic.sectioning import mount

STORED = Path(__file__).parents[1] / "stored"
formats = pytest.mark.parametrize("old", [False, True], ids=["format 3", "format 2"])


@pytest.fixture(scope="module")
def images(specimen):
    return mount(specimen[:4], angle=10, shift=4).images


def write(folder, images):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / f"s{index}.png")
    return folder


def aged(folder, old):
    """As format 2 had it, with no hashes."""
    report = json.loads((folder / "report.json").read_text())
    if old:
        del report["inputs"]
        (folder / "report.json").write_text(json.dumps(report | {"format": 2}))


@pytest.fixture
def project(images, tmp_path, old):
    itkcnnreg.align_stack(write(tmp_path / "a/in", images)).save(tmp_path / "a/out")
    aged(tmp_path / "a/out", old)
    return tmp_path / "a"


def gives_its_volume(folder, **options):
    again = itkcnnreg.load(folder, **options).resample()
    return np.array_equal(pixels(again), pixels(sitk.ReadImage(folder / "aligned.nii.gz")))


@formats
@pytest.mark.parametrize("change", ["a patch", "its size", "all finer"])
def test_a_changed_section_is_named_and_replaces_nothing(project, images, change):
    before, changed = (project / "out/aligned.nii.gz").read_bytes(), list(images.copy())
    changed[2][60:65, 60:65] ^= 128
    changed[2] = images[2][:-1] if change == "its size" else changed[2]
    write(project / "in", images.repeat(2, 1).repeat(2, 2) if change == "all finer" else changed)
    with refused(f"s{0 if change == 'all finer' else 2}.png: has changed"):
        itkcnnreg.load(project / "out").finish(grey=True).save(project / "out", overwrite=True)
    assert (project / "out/aligned.nii.gz").read_bytes() == before


def test_a_change_within_one_process_is_noticed(images, tmp_path, monkeypatch):
    monkeypatch.setattr("itkcnnreg.io.sources._TICK", 0)
    sitk.WriteImage(sitk.GetImageFromArray(images), file := tmp_path / "in.mha")
    stack, times = itkcnnreg.align_stack(file), file.stat()
    sitk.WriteImage(sitk.GetImageFromArray(images[::-1].copy()), file)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    for use in (stack.finish, stack.resample, stack.mask, lambda: stack.save(tmp_path / "out")):
        with refused("in.mha: has changed"):
            use()


@formats
def test_a_moved_project_finds_its_files_and_records_the_new_places(project, tmp_path):
    moved = shutil.move(project, tmp_path / "b")
    itkcnnreg.load(moved / "out").finish(exclude=[1]).save(moved / "later/done")
    report = json.loads((moved / "later/done/report.json").read_text())
    assert report["sections"][0]["source"] == str(moved / "in/s0.png")
    assert report["inputs"][str(moved / "in/s0.png")]["relative"] == ["../../in/s0.png"]
    again = shutil.move(moved, tmp_path / "c")
    assert gives_its_volume(again / "later/done")
    with refused("is an input or holds one"):
        itkcnnreg.load(again / "out").save(again / "in", overwrite=True)


@formats
def test_a_copy_uses_its_own_files(project, images, tmp_path):
    copy = shutil.copytree(project, tmp_path / "b")
    write(project / "in", images[::-1])
    assert gives_its_volume(copy / "out")


@pytest.mark.parametrize("old", [False])
def test_a_change_in_a_copy_is_not_covered_up_by_the_original(project, images, tmp_path):
    copy = shutil.copytree(project, tmp_path / "b")
    write(copy / "in", images[1:2])
    with refused("s0.png: has changed"):
        itkcnnreg.load(copy / "out").resample()


@formats
def test_a_result_moved_alone_passes_over_namesakes(project, images, tmp_path):
    write(tmp_path / "b/in", images[::-1])
    assert gives_its_volume(shutil.move(project / "out", tmp_path / "b/out"))


@formats
def test_sources_that_went_elsewhere(project, images, tmp_path):
    there = shutil.move(project / "in", tmp_path / "archive")
    with refused("s0.png: is no longer there; say where it went with --source"):
        itkcnnreg.load(project / "out").finish()
    assert gives_its_volume(project / "out", source=there)
    with refused("is an input or holds one"):
        itkcnnreg.load(project / "out", source=there).save(there, overwrite=True)
    with refused("s0.png: has changed"):
        gives_its_volume(project / "out", source=write(tmp_path / "other", images[::-1]))
    with refused("holds none of the result's files"):
        itkcnnreg.load(project / "out", source=project)


@formats
def test_one_file_under_a_new_name(images, tmp_path, old):
    sitk.WriteImage(sitk.GetImageFromArray(images), tmp_path / "in.mha")
    itkcnnreg.align_stack(tmp_path / "in.mha").save(tmp_path / "out")
    aged(tmp_path / "out", old)
    assert gives_its_volume(
        tmp_path / "out", source=(tmp_path / "in.mha").rename(tmp_path / "b.mha")
    )


@pytest.mark.parametrize("name", ["a.mhd", "a.nhdr", "a.ome.zarr", "list.mhd", "numbered.mhd"])
def test_pixels_in_other_files_count(images, tmp_path, name):
    if name.endswith("zarr"):
        pytest.importorskip("zarr")
    image, path = sitk.GetImageFromArray(images), tmp_path / name
    write_image(path, image) if name.endswith("zarr") else sitk.WriteImage(image, path)
    if files := {"list.mhd": "LIST\np1.raw\np2.raw", "numbered.mhd": "p%d.raw 1 2 1"}.get(name):
        path.write_text(path.read_text().replace(f"{path.stem}.raw", files))
        path.with_suffix(".raw").rename(tmp_path / "p2.raw")
    before = digest(path)
    data = max(filter(Path.is_file, tmp_path.rglob("*")), key=lambda file: file.stat().st_size)
    data.with_name(".DS_Store").touch()
    assert digest(path) == before
    content = bytearray(data.read_bytes())
    content[len(content) // 2] ^= 1
    data.write_bytes(content)
    assert digest(path) != before


@formats
@pytest.mark.parametrize("volumes", [False, True], ids=["2D", "slices"])
def test_a_pair(specimen, tmp_path, volumes, old):
    planes = (specimen[:10, ::2, ::2] * 255).astype(np.uint8)
    folders = [write(tmp_path / "a" / n, np.roll(planes, k, 1)) for k, n in enumerate("fm")]
    itkcnnreg.register(*(f if volumes else f / "s0.png" for f in folders)).save(tmp_path / "a/out")
    aged(tmp_path / "a/out", old)
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    assert gives_its_volume(moved / "out")
    itkcnnreg.load(moved / "out").save(moved / "again")
    (moved / "f").rename(moved / "away")
    assert gives_its_volume(moved / "out")  # which needs no fixed image
    (moved / "away").rename(moved / "f")
    write(moved / "m", planes[:1, ::-1])
    with refused("has changed"):
        itkcnnreg.load(moved / "out").resample()
    write(moved / "f", planes[:1, ::-1])
    shutil.rmtree(moved / "m")
    with refused("s0.png: has changed"):
        itkcnnreg.load(moved / "again", source=write(tmp_path / "m", np.roll(planes, 1, 1))).save(
            tmp_path / "c"
        )


@formats
def test_a_movie(tmp_path, old):
    (tmp_path / "a").mkdir()
    shutil.copy(STORED / "movie.tif", tmp_path / "a")
    shutil.copytree(STORED / "result-2-movie", tmp_path / "a/out")
    if not old:
        itkcnnreg.load(tmp_path / "a/out").save(tmp_path / "a/out", overwrite=True)
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    saved = pixels(sitk.ReadImage(moved / "out/aligned.nii.gz"))
    np.testing.assert_array_equal(pixels(itkcnnreg.load(moved / "out").resample(1)), saved[1, 0])
    tifffile.memmap(moved / "movie.tif")[1] //= 2
    with refused("movie.tif: has changed"):
        itkcnnreg.load(moved / "out").save(moved / "out", overwrite=True)
