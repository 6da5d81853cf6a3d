"""The pairs that the general weights learn from must be what their truth says."""

import numpy as np
import pytest
import torch
from support import bent_pair, errors_on_tissue, oblique_volume, refused, texture, turn_about_slices

import itkcnnreg
from itkcnnreg.core.fields import pixel, warp
from itkcnnreg.core.similarity import ncc
from itkcnnreg.networks.descriptors import orientations
from itkcnnreg.synthetic.draws import Draws
from itkcnnreg.training import volumes
from itkcnnreg.training.distortions import Distortions
from itkcnnreg.training.specimens import Specimen

CPU = torch.device("cpu")


def test_noise_has_unit_variance_and_its_grain_along_every_axis():
    noise = Draws(np.random.default_rng(0), 64, (40, 90), CPU).noise(3, 3.001)
    assert noise.std() == pytest.approx(1, abs=0.05)
    for axis in (2, 3):  # the slope of such noise is 1 / (grain √2)
        assert noise.diff(dim=axis).std() == pytest.approx(1 / 3 / 2**0.5, rel=0.15)


@pytest.mark.parametrize("shape", [(48, 64), (20, 24, 32)], ids=str)
@pytest.mark.parametrize("generated", [0, 1])
def test_the_true_field_lays_the_anatomy_on_itself(shape, generated):
    real = Specimen(torch.from_numpy(texture((40, 48, 48))).float(), True, False)
    source = Distortions([real], len(shape), generated, CPU)
    pairs = source.draw(np.random.default_rng(1), 16, shape)
    assert all(part.isfinite().all() for part in pairs)
    fixed, moving = pairs.anatomy.split(1, 1)
    moved = (pairs.truth / pixel(fixed)).norm(dim=1).flatten(1).mean(1) > 1
    before, after = (ncc(fixed, each)[moved] for each in (moving, warp(moving, pairs.truth)))
    assert (1 - after).median() < (1 - before).median() / 3


def test_the_right_rotation_of_a_volume_is_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(volumes, "_VALIDATION_BATCHES", 1)
    options = {"network": "encoder-3d", "from_scratch": True, "steps": 1, "batch": 2}
    model = itkcnnreg.train_rigid(texture((24, 40, 40)), tmp_path / "m", **options)
    assert (model.kind, model.dimension) == ("rigid", 3)
    model.training["settings"]["generated"] = 1
    task = volumes.Rotations(model, [])
    laid = torch.cat([task._laid(task.training, 16, 5, np.random.default_rng(k)) for k in range(3)])
    task.network = orientations
    assert (task._correlations(laid).flatten(2).amax(2).argmax(1) == 0).sum() >= 4


def test_the_volume_encoder_needs_volumes_and_takes_no_options_of_sections(tmp_path):
    options = {"network": "encoder-3d", "from_scratch": True}
    with refused("no volume of 20 planes"):
        itkcnnreg.train_rigid(texture((40, 40)), tmp_path / "m", **options)
    with refused("encoder-3d: takes no options of"):
        itkcnnreg.train_rigid(texture((40, 40)), tmp_path / "m", input="edges", **options)


def test_the_shipped_encoder_finds_a_volume_upside_down():
    grid = oblique_volume()
    fixed, moving, truth = bent_pair(grid, turn_about_slices(grid, 160, 8), 0.01)
    found = itkcnnreg.register(fixed, moving, model="encoder-3d").transform
    assert errors_on_tissue(found, truth, fixed).mean() < 0.3
