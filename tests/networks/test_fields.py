from typing import get_args

import numpy as np
import pytest
import torch
from monai.networks.blocks import Warp

from itkcnnreg.core import fields
from itkcnnreg.core.displacement import carry_back, jacobian, to_transform
from itkcnnreg.core.filters import blur
from itkcnnreg.core.folds import fade, unfold
from itkcnnreg.core.geometry import Grid
from itkcnnreg.networks.inputs import Inputs
from itkcnnreg.networks.pyramid import build_pyramid
from itkcnnreg.networks.unets import MEMORY, FieldNetwork
from itkcnnreg.options import UNet

SHAPES = [(23, 31), (9, 14, 11)]


def random_field(shape, seed, pixels):
    field = blur(torch.randn(1, len(shape), *shape, generator=torch.manual_seed(seed)), 1.5)
    return field * pixels / field.std()


@pytest.mark.filterwarnings("ignore:.*grid_sample")
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_warp_is_monais(shape):
    field, image = random_field(shape, 0, 2), torch.rand(1, 2, *shape)
    found = fields.warp(image, field * fields.pixel(field))
    torch.testing.assert_close(found, Warp()(image, field.flip(1)), atol=1e-4, rtol=0)


def test_an_even_velocity_does_not_decay_at_the_edge():
    velocity = torch.full((1, 2, 12, 9), 0.4)
    torch.testing.assert_close(fields.integrate(velocity), velocity)


def test_roughness_sees_a_checkerboard():
    board = (torch.arange(8) + torch.arange(8)[:, None]).remainder(2).float().expand(1, 2, 8, 8)
    assert fields.roughness(board * fields.pixel(board)).item() == pytest.approx(1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_folded_field_comes_out_one_to_one(shape, seed):
    folded = fade(random_field(shape, seed, 2), [12] * len(shape))
    grid = Grid.plain(tuple(folded.shape[:1:-1]))
    before, after = (to_transform(f[0].numpy(), grid) for f in (folded, unfold(folded)))
    fine = grid.with_pixel(0.5)
    assert jacobian(before, fine).min() < 0 < jacobian(after, fine).min()
    points = np.random.default_rng(seed).uniform(8, 24, (300, len(shape)))
    moved = np.array([after.TransformPoint(point) for point in points.tolist()])
    np.testing.assert_allclose(carry_back(after, moved), points, atol=0.02)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", get_args(UNet))
def test_each_network_takes_any_size_and_starts_at_no_motion(name, shape):
    views = torch.cat([torch.rand(2, 1, 1, *shape), torch.ones(2, 1, 1, *shape)], 2)
    network = FieldNetwork(name, len(shape), MEMORY[len(shape)])
    *_, (field, _) = network(build_pyramid(*views, Inputs()))
    assert field.shape == (1, len(shape), *[(side + 1) // 2 for side in shape])
    assert field.eq(0).all()


@pytest.mark.parametrize("shape", [(30, 41), (14, 25, 18)], ids=str)
@pytest.mark.parametrize("name", get_args(UNet))
def test_a_network_that_gains_memory_gives_the_same_field(name, shape):
    torch.manual_seed(0)
    simpler, grown = (FieldNetwork(name, len(shape), k) for k in (0, MEMORY[len(shape)]))
    for weight in simpler.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    grown.take_over(simpler)
    views = torch.cat([torch.rand(2, 1, 1, *shape), torch.ones(2, 1, 1, *shape)], 2)
    wanted, found = (
        [*each(build_pyramid(*views, Inputs()))][-1].field for each in (simpler, grown)
    )
    assert wanted.abs().max() > 1e-3
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_the_classic_voxelmorph_has_its_published_widths():
    layers = FieldNetwork("voxelmorph-classic", 3).unet.modules()
    widths = [layer.out_channels for layer in layers if isinstance(layer, torch.nn.Conv3d)]
    assert widths == [16, 32, 32, 32] + [32, 32, 32, 32, 32, 16, 16] + [3]  # noqa: RUF005
