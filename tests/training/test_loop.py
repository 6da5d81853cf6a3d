import numpy as np
import pytest
import torch

from itkcnnreg import Model
from itkcnnreg.networks.inputs import Inputs
from itkcnnreg.progress import silent
from itkcnnreg.training.loop import fit


class Slope:
    """A loss whose gradient is 1, so that each step moves the weight by the learning rate."""

    def __init__(self, network):
        self.weight, self.seen = next(network.parameters()).detach().zero_().requires_grad_(), []

    def optimisers(self):
        return [torch.optim.SGD([self.weight], 0.01)]

    def draw(self, rng):
        return None

    def loss(self, batch):
        self.weight.grad = None
        self.seen.append(self.weight.flatten()[0].item())
        return self.weight.flatten()[0]

    def validate(self):
        return {}


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("linear", [1 / 30, 1, 0.5 / 0.7, 0.1 / 0.7]),
        ("three-step", [1 / 30, 1, 0.5, 0.1]),
        ("constant", [1, 1, 1, 1]),
    ],
)
def test_the_schedule_reaches_the_optimiser(schedule, shares, tmp_path):
    model = Model.untrained("fcn", Inputs())
    settings = {"steps": 120, "schedule": schedule, "seed": 0}
    model.training, task = {"settings": settings, "curve": []}, Slope(model.network)
    fit(model, task, silent, checkpoint=tmp_path / "checkpoint")
    np.testing.assert_allclose(-np.diff(task.seen)[[0, 30, 60, 108]] / 0.01, shares, rtol=1e-3)
