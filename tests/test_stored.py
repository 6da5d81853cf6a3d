"""What earlier releases stored must open, whole."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from support import kinds_of, pixels

import itkcnnreg
from itkcnnreg.io.matches import MatchBook
from itkcnnreg.networks.pyramid import build_pyramid

STORED = Path(__file__).parent / "stored"


def test_a_result_of_format_1():
    stack = itkcnnreg.load(STORED / "result-1")
    assert [stack.record.z(section) for section in stack.sections] == [0, 0.01, 0.02]
    again = stack.resample(STORED / "sections.nii.gz")
    saved = sitk.ReadImage(STORED / "result-1/aligned.nii.gz")
    apart = abs(pixels(again).astype(int) - pixels(saved))
    assert apart.max() <= 1  # a value on a half may round either way
    assert apart.mean() < 1e-3


def test_a_model_of_format_1():
    model = itkcnnreg.load_model(STORED / "model-1.safetensors")
    assert (model.inputs.kind, model.inputs.blur) == ("edges", 2)
    maps = model.network.encoder(torch.linspace(0, 40, 2 * 32 * 32).view(1, 2, 32, 32).sin())
    found = [*maps.coarse[0, :3, 4, 4].tolist(), *maps.fine[0, :2, 7, 9].tolist()]
    np.testing.assert_allclose(found, [0.00327, 0.00787, -0.00325, -0.06626, -0.03699], atol=1e-4)


def test_a_deformable_result_of_format_1():
    result = itkcnnreg.load(STORED / "result-1-deformable")
    saved = sitk.ReadImage(STORED / "result-1-deformable/aligned.nii.gz")
    np.testing.assert_array_equal(pixels(result.resample(STORED / "moving.png")), pixels(saved))
    inverse = sitk.ReadTransform(STORED / "result-1-deformable/inverses/0000.h5")
    there = result.transform.TransformPoint((20, 18))
    for back in (inverse, result.inverse):
        np.testing.assert_allclose(back.TransformPoint(there), (20, 18), atol=0.1)


def test_a_deformable_model_of_format_1():
    """Its weights mean nothing if the network's input changes, so this pins that input too."""
    model = itkcnnreg.load_model(STORED / "model-1-deformable.safetensors")
    y, x = torch.meshgrid(torch.arange(40.0), torch.arange(48.0), indexing="ij")
    waves = [((x + shift * y / 40) / 4).sin() * (y / 3).cos() for shift in (0, 2)]
    views = (torch.stack([wave, torch.ones_like(wave)])[None] for wave in waves)
    *_, (field, _) = model.network(build_pyramid(*views, model.inputs))
    np.testing.assert_allclose(
        field[0, 0, [4, 10, 16], 12].tolist(), [-0.0213, -0.0441, -0.06875], atol=1e-4
    )


def test_a_finished_result_of_format_2(monkeypatch):
    monkeypatch.chdir(STORED)
    stack = itkcnnreg.load("result-2")
    assert (stack.sections[1].status, stack.record.filled[0]["plane"]) == ("excluded", 1)
    saved = sitk.ReadImage("result-2/aligned.nii.gz")
    np.testing.assert_array_equal(pixels(stack.resample()), pixels(saved))
    monkeypatch.delattr("itkcnnreg.stages.learned.Correlation.propose")
    assert stack.finish(include=[1]).record.filled == []


def test_a_movie_of_format_2(monkeypatch):
    monkeypatch.chdir(STORED)
    result = itkcnnreg.load("result-2-movie")
    saved = pixels(sitk.ReadImage("result-2-movie/aligned.nii.gz"))
    np.testing.assert_array_equal(pixels(result.resample(1)), saved[1, 0])
    x, y = (round(result.trace(3, axis)[1]) for axis in "xy")
    assert (result.labels(1)[x, y], result.model.dimension) == (3, 2)


def test_a_stack_of_format_3_keeps_its_masks():
    """The masked left parts lie 0, 3, -2 and 2 px down, and the rest as far up."""
    stack = itkcnnreg.load(STORED / "result-3/stack")
    saved = sitk.ReadImage(STORED / "result-3/stack/aligned.nii.gz")
    np.testing.assert_array_equal(pixels(stack.resample()), pixels(saved))
    for each in (stack, stack.finish(flip=[3]).finish(flip=[3])):
        points = each.to_volume(range(4), [[15, 24 + shift] for shift in (0, 3, -2, 2)])
        assert np.ptp(points[:, :2], axis=0).max() < 0.4
    masks = MatchBook.read(STORED / "result-3/stack/matches.json").masks
    assert [masks[k].pixels().sum() for k in range(4)] == [48 * (32 + k) for k in range(4)]


def test_a_pair_of_format_3_keeps_its_stages():
    result = itkcnnreg.load(STORED / "result-3/pair")
    saved = sitk.ReadImage(STORED / "result-3/pair/aligned.nii.gz")
    np.testing.assert_array_equal(pixels(result.resample()), pixels(saved))
    assert [s.name for s in result.stages] == ["Learned(rigid)", "Mattes(affine)", "Deformable"]
    assert [kinds_of(stage.transform) for stage in result.stages] == [
        ["Euler2DTransform"],
        ["AffineTransform"],
        ["AffineTransform", "DisplacementFieldTransform"],
    ]
    assert result.stages[0].score < result.stages[1].score < result.stages[2].score
    inverse = sitk.ReadTransform(STORED / "result-3/pair/inverses/0000.h5")
    there = result.transform.TransformPoint((20, 18))
    for back in (inverse, result.inverse):
        np.testing.assert_allclose(back.TransformPoint(there), (20, 18), atol=0.1)
