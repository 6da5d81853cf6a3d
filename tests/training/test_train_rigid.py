import csv

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from support import known_pair, pixel_error, refused

import itkcnnreg
from itkcnnreg import train_rigid
from itkcnnreg.core.similarity import ncc
from itkcnnreg.networks.inputs import Inputs
from itkcnnreg.networks.poses import warp
from itkcnnreg.synthetic.sectioning import mount
from itkcnnreg.training import rigid
from itkcnnreg.training.pairs import Recipe, draw_pairs, in_four_turns
from itkcnnreg.training.specimens import Specimen

QUICK = {"network": "fcn", "from_scratch": True, "generated": 0, "batch": 4}


@pytest.fixture(autouse=True)
def short_validation(monkeypatch):
    monkeypatch.setattr(rigid, "_VALIDATION_BATCHES", 1)


def weights(model):
    return torch.cat([each.flatten() for each in model.network.parameters()]).detach()


@pytest.mark.parametrize("motion", ["uniform", "normal"])
def test_a_pairs_pose_brings_its_views_together(specimen, motion):
    specimens = [Specimen(torch.from_numpy(specimen), aligned=True, fills_frame=False)] * 8
    recipe = Recipe(64, Inputs(), 0, motion, np.pi, damage=1e-9)
    pairs = in_four_turns(draw_pairs(specimens, recipe, np.random.default_rng(0)))
    fixed, moving = pairs.fixed[:, :1], pairs.moving[:, :1]
    right, off = (ncc(fixed, warp(moving, pairs.poses + slip, pairs.zoom)) for slip in (0, 0.08))
    assert right.median() > 0.8
    assert (right > off).all()


def test_the_correlation_network_learns_from_scratch(specimen, tmp_path):
    model = train_rigid(specimen, tmp_path / "m", from_scratch=True, steps=30, batch=4, generated=0)
    rows = list(csv.DictReader((tmp_path / "m.csv").read_text().splitlines()))
    assert [int(row["step"]) for row in rows] == [row["step"] for row in model.training["curve"]]
    assert float(rows[-1]["loss"]) < 0.9 * float(rows[1]["loss"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "m.csv"]


def test_fine_tuning_starts_from_the_shipped_model_and_still_registers(specimen, section, tmp_path):
    model = train_rigid(specimen, tmp_path / "m", steps=3, batch=2)
    change = (weights(model) - weights(itkcnnreg.load_model())).abs().max()
    assert 0 < change < 0.01
    fixed, moving, truth = known_pair(section, 140)
    found = itkcnnreg.register(fixed, moving, model=tmp_path / "m")
    assert pixel_error(found.transform, truth, fixed) < 0.1


@pytest.mark.parametrize("loss", ["supervised", "ncc", "mse"])
def test_a_regressor_improves_on_raw_16_bit_sections(specimen, tmp_path, loss):
    raw = np.pad(specimen * 3000, ((0, 0), (90, 90), (90, 90))).astype(np.uint16) + 500
    options = QUICK | {"batch": 8, "rate": 0.01}
    curve = train_rigid(raw, tmp_path / "m", steps=100, loss=loss, **options).training["curve"]
    assert curve[-1]["error"] < 0.9 * curve[0]["error"]


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_penalties_shrink_the_weights(specimen, tmp_path, penalty):
    free, held = (
        weights(train_rigid(specimen, tmp_path / str(size), steps=15, **QUICK, **{penalty: size}))
        for size in (0, 0.1)
    )
    assert held.abs().sum() < 0.95 * free.abs().sum()


def test_the_input_filter_is_stored_with_the_model(specimen, tmp_path):
    train_rigid(specimen, tmp_path / "m", steps=2, input="edges-otsu", blur=2, top_hat=15, **QUICK)
    assert itkcnnreg.load_model(tmp_path / "m").inputs == Inputs("edges-otsu", 2, 15)


@pytest.mark.parametrize("network", ["fcn", "correlation"])
def test_a_resumed_run_equals_a_whole_one(specimen, tmp_path, network):
    def interrupt(stage, done, total):
        if stage == "Training" and done > 0.85 * total:
            raise KeyboardInterrupt

    options = QUICK | {"network": network, "steps": 13, "batch": 2}
    with pytest.raises(KeyboardInterrupt):
        train_rigid(specimen, tmp_path / "m", progress=interrupt, **options)
    assert not (tmp_path / "m").exists()
    with refused("an unfinished run"):
        train_rigid(specimen, tmp_path / "m", **options)
    with refused("started with another seed"):
        train_rigid(specimen, tmp_path / "m", resume=True, seed=1, **options)
    resumed = train_rigid(specimen, tmp_path / "m", resume=True, **options)
    assert weights(resumed).equal(weights(train_rigid(specimen, tmp_path / "whole", **options)))


def test_a_step_that_is_not_finite_never_reaches_the_weights(specimen, tmp_path, monkeypatch):
    loss, factors = rigid.RigidTask.loss, iter([1, np.nan, np.inf, 1])
    monkeypatch.setattr(rigid.RigidTask, "loss", lambda self, rng: loss(self, rng) * next(factors))
    assert weights(train_rigid(specimen, tmp_path / "m", steps=4, **QUICK)).isfinite().all()


def test_only_aligned_stacks_give_neighbours(specimen, tmp_path):
    stacks = [specimen, mount(specimen, angle=20, shift=8).images]
    assert train_rigid(stacks, tmp_path / "m", steps=1, **QUICK).training["aligned"] == [
        True,
        False,
    ]


def test_bad_arguments_are_named(specimen, tmp_path):
    with refused("steps or minutes, not both"):
        train_rigid(specimen, tmp_path / "m", steps=1, minutes=1)
    with refused("holds no image with tissue"):
        train_rigid(np.zeros((5, 30, 30)), tmp_path / "m", steps=1)
    with refused("is a fcn model, not vgg16"):
        train_rigid(specimen, tmp_path / "m", network="vgg16", start="fcn")


def test_workers_give_the_same_weights(specimen, tmp_path, monkeypatch):
    monkeypatch.setattr("itkcnnreg.training.rigid._PHANTOMS", 4)
    options = QUICK | {"steps": 4, "generated": 0.5}
    alone, helped = (train_rigid(specimen, tmp_path / f"{n}", **options, workers=n) for n in (0, 1))
    assert torch.equal(weights(alone), weights(helped))
    with refused("workers cannot be negative"):
        train_rigid(specimen, tmp_path / "m", workers=-1)


def test_ome_zarr_is_a_stack_alone_and_in_a_folder(specimen, tmp_path):
    pytest.importorskip("ome_zarr")
    (tmp_path / "data").mkdir()
    itkcnnreg.write_image(tmp_path / "data" / "v.ome.zarr", sitk.GetImageFromArray(specimen))
    for data in (tmp_path / "data", tmp_path / "data" / "v.ome.zarr"):
        model = train_rigid(data, tmp_path / "m", steps=1, overwrite=True, **QUICK)
        assert model.training["settings"]["sections"] == [len(specimen)]
