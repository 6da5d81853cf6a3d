import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from support import Scene, known_pair, pixel_error, pixels, tilted_grid

import itkcnnreg

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def pair(section, tmp_path):
    fixed, moving, truth = known_pair(section, -140, grid=tilted_grid())
    sitk.WriteImage(fixed, tmp_path / "fixed.mha")
    sitk.WriteImage(moving, tmp_path / "moving.mha")
    return fixed, truth


@pytest.mark.parametrize("name", ["learned_then_mattes.py", "chamfer_then_learned.py"])
def test_methods_combine(run, pair, name):
    run(name, "fixed.mha", "moving.mha", "found.tfm")
    assert pixel_error(sitk.ReadTransform("found.tfm"), pair[1], pair[0]) < 0.3


def test_the_mixed_pipeline(run, capsys):
    scene = Scene(2)
    truth = sitk.CompositeTransform([scene.linear("affine", degrees=140), scene.spline()])
    sitk.WriteImage(scene.image(truth), "fixed.mha")
    sitk.WriteImage(scene.moving, "moving.mha")
    run("mixed_pipeline.py", "fixed.mha", "moving.mha", "out")
    stages = itkcnnreg.load("out").stages
    assert [each.name for each in stages] == [
        "Learned(rigid)",
        "ImageRegistrationMethod",
        "Deformable",
    ]
    assert "Registration: ok" in capsys.readouterr().out
    rigid, affine, field = (scene.error(each.transform, truth) for each in stages)
    assert field < 0.2 < affine < 0.7 * rigid


def test_the_itk_pipeline(run, pair):
    run("itk_pipeline.py", "fixed.mha", "moving.mha", "moved.mha")
    assert np.abs(pixels(sitk.ReadImage("moved.mha")) - pixels(pair[0])).mean() < 0.01


def test_the_export(run, scans, capsys):
    run("export_volume.py", scans, "out")
    said = capsys.readouterr().out
    assert "25) of 0.005 0.005 0.02 mm" in said
    assert "['s180.png']" in said
    nifti, mha = (sitk.ReadImage(f"out/{name}") for name in ("aligned.nii.gz", "volume.mha"))
    np.testing.assert_array_equal(pixels(nifti), pixels(mha))


def test_training_on_ones_own_stack(run, scans, rough):
    run("train_on_your_stack.py", scans, "out", 2)
    assert itkcnnreg.load_model("out/tuned.safetensors").training["aligned"] == [True]
    assert rough.errors(itkcnnreg.load("out/result").transforms).joint < 0.5


def test_the_readmes_python(section, scans, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sections").symlink_to(scans)
    fixed, moving, _ = known_pair(section, 50)
    itkcnnreg.write_image("a.tif", fixed)
    itkcnnreg.write_image("b.tif", moving)
    names = {}
    exec(re.search("```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1], names)
    assert np.abs(pixels(names["moved"]) - pixels(fixed)).mean() < 0.01
    assert itkcnnreg.load("out").flagged == [16]


def test_carrying_an_atlas(run, bent):
    labels = bent.moving > 0.5
    sitk.WriteImage(labels, "labels.mha")
    run(
        "carry_atlas_labels.py",
        bent.folder / "fixed.mha",
        bent.folder / "moving.mha",
        "labels.mha",
        "found.mha",
    )
    assert (pixels(sitk.ReadImage("found.mha")) != pixels(bent.fixed > 0.5)).mean() < 0.025


def test_tracking_neurons(run, tracked, capsys):
    inputs = (tracked.folder / name for name in ("frames", "atlas.tif"))
    run("track_neurons.py", *inputs, "out", tracked.out / "model.safetensors")
    assert capsys.readouterr().out.count("ΔR/R") == 14
    np.testing.assert_allclose(itkcnnreg.load("out").trace(5), tracked.result.trace(5), 1e-6)


def test_raw_scans_become_an_atlas_ready_volume(run, scans, specimen, capsys):
    run("atlas_ready.py", scans, "out", 10, 100)
    _, axes, volume, *_ = capsys.readouterr().out.split()
    assert axes == "LIP,"
    assert float(volume) == pytest.approx((specimen > 0.1).sum() * 1e-5, 0.12)
    assert pixels(sitk.ReadImage("out/grey.nii.gz")).any((1, 2)).all()
