import numpy as np
import pytest
import torch
import torch.nn.functional as F

from itkcnnreg.core.fields import lattice
from itkcnnreg.core.filters import blur
from itkcnnreg.core.optimiser import match_maps
from itkcnnreg.networks.correlation import CorrelationNetwork
from itkcnnreg.networks.poses import as_matrices, as_poses, distance, warp


def blobs(side, channels, seed):
    """Smooth maps (1, channels, side, side) of unit norm that fade out towards the frame."""
    values = torch.randn(channels, 1, side, side, generator=torch.Generator().manual_seed(seed))
    fade = (1 - lattice((side, side), values).norm(dim=1) / 0.7).clamp(0, 0.3).view(side, side)
    maps = (blur(values, 1.5) * fade).transpose(0, 1)
    return maps / maps.norm()


def random_pose(seed):
    rng = np.random.default_rng(seed)
    return torch.tensor([[rng.uniform(-np.pi, np.pi), *rng.uniform(-0.2, 0.2, 2)]]).float()


@torch.no_grad()
def test_the_maps_turn_with_the_image():
    encoder, views = CorrelationNetwork(side=32, width=8).encoder, torch.rand(1, 2, 32, 32)
    for plain, turned in zip(encoder(views), encoder(views.rot90(1, (2, 3))), strict=True):
        torch.testing.assert_close(plain.rot90(1, (2, 3)), turned)


@pytest.mark.parametrize("seed", range(8))
def test_the_search_finds_any_pose_within_half_a_cell(seed):
    network, moving, pose = CorrelationNetwork(width=8), blobs(32, 3, seed), random_pose(seed)
    zoom = torch.tensor([1 + (seed - 4) / 50])
    scores = network.correlate(warp(moving, pose, zoom), network.spectra(moving), zoom)
    poses, heights = network.peaks(scores, 3)
    assert distance(poses[:, 0], pose) * 16 < 0.5
    assert heights[distance(poses, pose) > 0.2].max() < heights[0, 0] - 0.2


@pytest.mark.parametrize("seed", range(4))
def test_refinement_reaches_the_truth_past_a_blot(seed):
    moving, pose, valid = blobs(64, 2, seed), random_pose(seed), torch.ones(1, 1, 64, 64)
    fixed = warp(moving, pose) + F.pad(torch.full((8, 8), 0.05), (20, 36, 30, 26))
    maps = (torch.cat([each, valid], 1) for each in (fixed, moving))
    found = match_maps(*maps, as_matrices(pose + 0.03), 10)
    assert distance(as_poses(found.matrices), pose) * 32 < 0.05
