import json
from typing import get_args

import pytest
import safetensors.torch
import torch
from support import refused

from itkcnnreg import Model, load_model
from itkcnnreg.networks.inputs import Inputs
from itkcnnreg.networks.model import SHIPPED
from itkcnnreg.options import Network


@pytest.fixture
def saved(tmp_path):
    model = Model.untrained("correlation", Inputs("edges", 2.0, 5), side=32, width=8)
    model.save(tmp_path / "model.safetensors")
    return model, tmp_path / "model.safetensors"


def test_a_file_holds_the_weights_and_the_configuration(saved):
    model, path = saved
    again = load_model(path)
    assert (again.inputs, again.network.settings) == (model.inputs, model.network.settings)
    torch.testing.assert_close(again.network.state_dict(), model.network.state_dict())


@pytest.mark.parametrize("name", get_args(Network))
def test_each_network_ships_trained_in_a_small_file(name):
    model = load_model(name)
    assert model.architecture == name
    assert model.training["curve"][-1]["step"] == model.training["settings"]["steps"]
    assert (SHIPPED / f"{name}.safetensors").stat().st_size < 5e6


@pytest.mark.parametrize("name", ["vgg16", "vgg19", "resnet50", "fcn"])
def test_a_regressor_starts_at_no_motion(name):
    views = torch.rand(2, 3, 2, 64, 64)
    assert Model.untrained(name, Inputs()).network(*views).eq(0).all()


def test_damaged_files_and_pickles_are_refused(saved):
    model, path = saved
    path.write_bytes(path.read_bytes()[:-100])
    with refused("model.safetensors: damaged"):
        load_model(path)
    torch.save(model.network.state_dict(), path)
    with refused("not an itkcnnreg model"):
        load_model(path)
    with refused("vgg11: neither a model file nor a shipped model"):
        load_model("vgg11")


def test_a_later_format_is_refused(tmp_path):
    safetensors.torch.save_file({}, tmp_path / "m", {"itkcnnreg": json.dumps({"format": 99})})
    with refused("format 99 needs a newer"):
        load_model(tmp_path / "m")


def test_weights_that_are_not_finite_are_refused(saved):
    model, path = saved
    model.network.log_sharpness.data.fill_(torch.nan)
    model.save(path)
    with refused("not finite"):
        load_model(path)


@pytest.mark.parametrize("dimension", [2, 3])
def test_general_deformable_weights_ship_fully_trained(dimension):
    model = load_model(f"voxelmorph-{dimension}d")
    assert (model.kind, model.dimension) == ("deformable", dimension)
    assert model.training["curve"][-1]["step"] == model.training["settings"]["steps"]
    assert (SHIPPED / f"{model.name}.safetensors").stat().st_size < 5e6
