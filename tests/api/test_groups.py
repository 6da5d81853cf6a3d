import csv

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from support import Scene, carried, image_on, pixels, refused

import itkcnnreg
from itkcnnreg.core.geometry import move
from itkcnnreg.core.image import MaskedImage
from itkcnnreg.core.models import RIGID, to_matrix
from itkcnnreg.io.batches import names_of


def test_many_give_what_each_gives_alone_with_the_fixed_image_read_once(scene, monkeypatch):
    images = [scene.image(scene.linear(degrees=degrees)) for degrees in (8, -20)]
    options = {"fixed_mask": scene.moving > -1, "search": False}
    alone = itkcnnreg.register(scene.moving, images[1], **options)
    read, calls, threads = MaskedImage.read, [], torch.get_num_threads()
    monkeypatch.setattr(MaskedImage, "read", lambda *given: calls.append(1) or read(*given))
    torch.set_num_threads(2)
    try:
        first, second = itkcnnreg.register_many(scene.moving, images, **options)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert len(calls) == 3
    assert scene.error(first.transform, scene.linear(degrees=8).GetInverse()) < 0.1
    assert scene.error(second.transform, alone.transform) < 1e-3


@pytest.fixture
def files(tmp_path):
    scene = Scene(2)
    sitk.WriteImage(scene.moving, tmp_path / "fixed.mha")
    (tmp_path / "in").mkdir()
    for degrees in (9, 100):
        sitk.WriteImage(scene.image(scene.linear(degrees=degrees)), tmp_path / f"in/s{degrees}.mha")
    return scene, tmp_path / "fixed.mha", tmp_path / "in"


def summary(folder):
    with (folder / "summary.csv").open(encoding="utf-8-sig") as file:
        return {row["name"]: row["status"] for row in csv.DictReader(file)}


def test_the_command_writes_a_result_for_each_and_outlives_a_bad_one(
    files, run_command, tmp_path, monkeypatch
):
    (scene, fixed, folder), out = files, tmp_path / "out"
    assert "Registered 2 images" in run_command("register", fixed, folder, "-o", out)
    truth = scene.linear(degrees=100).GetInverse()
    assert scene.error(itkcnnreg.load(out / "s100").transform, truth) < 0.1
    with pytest.raises(SystemExit, match="already exists"):
        run_command("register", fixed, folder, "-o", out)
    itkcnnreg.write_image(folder / "s0.mha", scene.moving[:4, :4])
    (out / "summary.csv").write_text("my notes")

    def register(fixed, moving, **options):
        if moving.stem == "s100":
            raise MemoryError
        return itkcnnreg.register(fixed, moving, **options)

    monkeypatch.setattr("itkcnnreg.groups.register", register)
    with pytest.raises(SystemExit, match="2 of 3 images failed"):
        run_command("register", fixed, *sorted(folder.iterdir()), "-o", out, "--overwrite")
    assert summary(out) == {"s0": "failed", "s100": "failed", "s9": "ok"}
    assert str(folder / "s9.mha") in (out / "summary.csv").read_text()
    assert (out / "previous-summary.csv").read_text() == "my notes"
    with refused("is a stack of 9 images"):
        itkcnnreg.register_many(fixed, [fixed, np.zeros((9, 9, 9))])


def test_dask_gives_the_same(files, tmp_path):
    distributed, (scene, fixed, folder) = pytest.importorskip("distributed"), files
    options = {"processes": False, "dashboard_address": None, "local_directory": tmp_path}
    with distributed.Client(n_workers=1, set_as_default=False, **options) as client:
        found = itkcnnreg.register_many(fixed, folder, scheduler=client)
    for result, degrees in zip(found, (9, 100), strict=True):
        assert scene.error(result.transform, scene.linear(degrees=degrees).GetInverse()) < 0.1
    assert np.abs(pixels(found[0].resample()) - pixels(scene.moving)).mean() < 0.01


def test_names_tell_files_apart():
    assert names_of(["x/a.nii.gz", "y/b.1.ome.tif"]) == ["a", "b.1"]
    assert names_of(["s/01/t1.nii", "s/02/t1.nii"]) == ["01_t1", "02_t1"]
    assert names_of(["a.png", "a.tif"]) == ["a_png", "a_tif"]


def test_an_unrelated_first_image_stays_out_of_a_template(files):
    scene, fixed, folder = files
    noise = image_on(scene.grid, np.random.default_rng(0).random(scene.grid.size[::-1]))
    images = [sitk.SmoothingRecursiveGaussian(noise, 2 * scene.pixel), fixed, folder / "s100.mha"]
    found = itkcnnreg.template(images, transform="rigid", deformable=False, rounds=1)
    assert [each.status for each in found.results] == ["doubtful", "ok", "ok"]
    assert found.left_out == [0]
    seen = pixels(sitk.Resample(scene.moving, found.image))
    assert np.corrcoef(pixels(found.image).ravel(), seen.ravel())[0, 1] > 0.98


def test_a_template_has_the_mean_shape_and_not_the_first_images(tmp_path, run_command):
    scene, truths = Scene(2), []
    for k, (sign, degrees) in enumerate(((1, 0), (-1, 70), (0, -30))):
        size = sitk.Similarity2DTransform(1 / (1 + 0.1 * sign), 0, (0, 0), scene.centre)
        turn = sitk.Euler2DTransform(scene.centre, np.radians(degrees))
        (spline := scene.spline()).SetParameters(np.multiply(spline.GetParameters(), sign))
        truths.append(sitk.CompositeTransform([size, spline, turn]))
        sitk.WriteImage(scene.image(truths[-1]) * 3**k, tmp_path / f"{k}.mha")
    sitk.WriteImage(scene.moving * 0, tmp_path / "3.mha")
    said = run_command("template", tmp_path, "-o", out := tmp_path / "out", "--rounds", 1)
    assert "Left out of the average: 3" in said
    assert summary(out) == {"0": "ok", "1": "ok", "2": "ok", "3": "blank"}

    # From the template through any image to the specimen, all that is left is one rigid pose.
    last = itkcnnreg.load(out / "2")
    places = [
        carried(
            sitk.CompositeTransform([truth, itkcnnreg.load(out / str(k)).transform]), scene.points
        )
        for k, truth in enumerate(truths)
    ]
    pose = RIGID.fit(scene.points, places[2])
    assert np.linalg.norm(places - move(pose, scene.points), axis=2).mean() < 0.4 * scene.pixel
    assert np.linalg.det(to_matrix(last.rigid)) == pytest.approx(1, abs=0.03)
    average = pixels(itkcnnreg.read_image(out / "template.nii.gz"))
    assert np.corrcoef(average.ravel(), pixels(last.resample()).ravel())[0, 1] > 0.99
