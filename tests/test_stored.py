"""What earlier releases stored must open, whole."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from support import pixels

import itkcnnreg

STORED = Path(__file__).parent / "stored"


def test_a_result_of_format_1():
    stack = itkcnnreg.load(STORED / "result-1")
    assert [stack.record.z(section) for section in stack.sections] == [0, 0.01, 0.02]
    again = stack.resample(STORED / "sections.nii.gz")
    saved = sitk.ReadImage(STORED / "result-1/aligned.nii.gz")
    np.testing.assert_array_equal(pixels(again), pixels(saved))


def test_a_model_of_format_1():
    model = itkcnnreg.load_model(STORED / "model-1.safetensors")
    assert (model.inputs.kind, model.inputs.blur) == ("edges", 2)
    maps = model.network.encoder(torch.linspace(0, 40, 2 * 32 * 32).view(1, 2, 32, 32).sin())
    found = [*maps.coarse[0, :3, 4, 4].tolist(), *maps.fine[0, :2, 7, 9].tolist()]
    np.testing.assert_allclose(found, [0.00327, 0.00787, -0.00325, -0.06626, -0.03699], atol=1e-4)
