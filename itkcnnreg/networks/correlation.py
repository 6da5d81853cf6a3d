"""The correlation head: score every turn and shift of two feature maps, by their spectra."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.fields import lattice, moved
from ..core.optimiser import Optimum, match_maps
from .encoder import Encoder, Features
from .fourier import PERIOD, transform, transform_back
from .poses import as_matrices, rotate, warp


class CorrelationNetwork(nn.Module):
    """An encoder, and a head whose scores are the log-odds of each pose."""

    def __init__(
        self,
        side: int = 128,
        width: int = 32,
        coarse_channels: int = 12,
        fine_channels: int = 4,
        angles: int = 64,
    ) -> None:
        super().__init__()
        self.settings = {
            "side": side,
            "width": width,
            "coarse_channels": coarse_channels,
            "fine_channels": fine_channels,
            "angles": angles,
        }
        self.side, self.angles = side, angles
        self.cells = side // 4
        self.span = int(self.cells * PERIOD)  # shifts searched along each axis, in cells
        # Only waves of four cells or longer are compared, and this many samples across hold them.
        self.reach, self.samples = self.span // 4, self.cells * 5 // 8
        self.encoder = Encoder(width, coarse_channels, fine_channels)
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(50.0)))

    @property
    def sharpness(self) -> Tensor:
        """Log-odds for each unit of correlation."""
        return self.log_sharpness.exp()

    def spectra(self, moving: Tensor, rotations: Tensor | None = None) -> Tensor:
        """The spectra of coarse maps at each angle of the first quadrant, for `correlate`.

        `turns` (n, k) picks k of those angles for each map, by index.
        """
        (n, channels, _, _), side = moving.shape, self.samples
        if rotations is None:
            rotations = torch.arange(self.angles // 4, device=moving.device)[None]
        poses = F.pad(rotations.reshape(-1, 1) * (2 * math.pi / self.angles), (0, 2))
        grid = moved(lattice((side, side), moving), as_matrices(poses)).movedim(1, -1)
        grid = grid.reshape(len(rotations), -1, side, 2)
        turned = F.grid_sample(moving, grid.expand(n, -1, -1, -1), align_corners=False)
        turned = turned.view(n, -1, side, side).permute(0, 2, 3, 1)
        return transform(turned, self.reach).view(n, -1, 2 * channels, rotations.shape[1])

    def correlate(self, fixed: Tensor, spectra: Tensor, zoom: Tensor) -> Tensor:
        """Correlations (n, angles, span, span), with no shift at index 0 and wrapping around.

        There are `spectra` for each fixed map, or one for all. The fixed maps supply the other
        three quadrants, which need no interpolation.
        """
        (n, channels, _, _), (groups, waves, _, _) = fixed.shape, spectra.shape
        side, span = self.samples, self.span
        fixed = warp(fixed, fixed.new_zeros(n, 3), 1 / zoom, side) / zoom.view(-1, 1, 1, 1)
        quarters = torch.stack([fixed.rot90(-k, (2, 3)) for k in range(4)], 1)
        quarters = quarters.view(groups, -1, channels, side, side).permute(0, 3, 4, 2, 1)
        own = transform(quarters.flatten(3), self.reach).view(groups, waves, 2, channels, -1)
        # conj(own) × spectra as real products, which are several times faster than a complex one.
        across = torch.stack([-own[:, :, 1], own[:, :, 0]], 2)
        both = torch.cat([own, across], 4).flatten(2, 3)
        maps = transform_back(both.mT @ spectra, self.reach, span)
        return maps.view(groups, span, span, n // groups, -1).permute(0, 3, 4, 1, 2).flatten(0, 1)

    def log_likelihood(
        self, fixed: Tensor, moving: Tensor, zoom: Tensor, poses: Tensor, rivals: Tensor
    ) -> Tensor:
        """The log-probability of the true `poses`, interpolated between the eight nearest bins.

        To save time, only the angles beside the true one and those `rivals` (n, k) steps on are
        scored in each quadrant; the rivals stand for all the rest.
        """
        step, quarter, k = 2 * math.pi / self.angles, self.angles // 4, rivals.shape[1]
        angle = poses[:, :1] / step
        rotations = angle.floor().long() + F.pad(F.pad(rivals, (1, 0), value=1), (1, 0))
        spectra = self.spectra(moving, rotations % quarter)
        scores = self.correlate(fixed, spectra, zoom) * self.sharpness
        totals = scores.flatten(2).logsumexp(2).view(-1, 4, 2 + k)
        totals = totals + F.pad(totals.new_full((k,), math.log((quarter - 2) / k)), (2, 0))

        corners = torch.cartesian_prod(*[torch.arange(2, device=poses.device)] * 3)
        angles = rotations[:, :1] + corners[:, 0]
        shift = rotate(-(angles % quarter) * step, poses[:, None, 1:]) * (self.cells / 2)
        shifts = shift.floor() + corners[:, 1:]
        weights = (1 - (angles - angle).abs()) * (1 - (shifts - shift).abs()).prod(-1)
        column, row = (shifts.long() % self.span).unbind(-1)
        plane = angles % self.angles // quarter * (2 + k) + corners[:, 0]
        bins = (plane * self.span + row) * self.span + column
        true = scores.flatten(1).gather(1, bins)
        return (true * weights).sum(1) - totals.flatten(1).logsumexp(1)

    def peaks(self, correlations: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Poses (n, count, 3) and their correlations, best first.

        They are the highest peaks at distinct angles, and always the best pose with no turn.
        """
        n, quarter = len(correlations), self.angles // 4
        profile = correlations.amax((2, 3))
        summit = (profile >= profile.roll(1, 1)) & (profile > profile.roll(-1, 1))
        angle = F.pad(torch.where(summit, profile, profile - 4).topk(count - 1).indices, (0, 1))

        # Fit a parabola over the shifts at this angle and at its neighbours, then over the three.
        angles = (angle[..., None] + torch.arange(-1, 2, device=angle.device)) % self.angles
        rows = torch.arange(n, device=angle.device).view(-1, 1, 1)
        best = correlations[rows[..., 0], angle].flatten(2).argmax(2)
        centre = torch.stack([best % self.span, best // self.span], -1).float()
        centre = (centre + self.span / 2) % self.span - self.span / 2
        step = 2 * math.pi / self.angles
        shift = rotate(angle % quarter * step, centre)
        centres = rotate(-(angles % quarter) * step, shift[:, :, None]).round()
        x, y = centres.long().unbind(-1)

        dx, dy = centres.new_tensor([[0, -1, 1, 0, 0], [0, 0, 0, -1, 1]]).long()[
            ..., None, None, None
        ]
        top, left, right, above, below = correlations[
            rows, angles, (y + dy) % self.span, (x + dx) % self.span
        ]
        dx, gain_x = _vertex(left, top, right)
        dy, gain_y = _vertex(above, top, below)
        heights = top + gain_x + gain_y
        shifts = rotate(angles % quarter * step, centres + torch.stack([dx, dy], -1))
        offset, gain = _vertex(*heights.unbind(-1))
        shift = shifts[:, :, 1] + offset[..., None] * (shifts[:, :, 2] - shifts[:, :, 0]) / 2
        poses = torch.cat([((angle + offset) * step)[..., None], shift * (2 / self.cells)], -1)
        scores, order = (heights[..., 1] + gain).sort(1, descending=True)
        return poses.take_along_dim(order[..., None], 1), scores


def match_features(
    fixed: Features,
    moving: Features,
    matrices: Tensor,
    steps: int,
    fine: bool = True,
    **options: Any,
) -> Optimum:
    """`match_maps` on the fine maps or the coarse ones, whose unit norms the zoom makes unequal."""
    zoom = matrices.detach().det().abs().sqrt().view(-1, 1, 1, 1)
    masks = [each.valid if fine else F.avg_pool2d(each.valid, 2) for each in (fixed, moving)]
    maps = fixed[fine], moving[fine] * zoom
    first, second = (torch.cat(both, 1) for both in zip(maps, masks, strict=True))
    return match_maps(first, second, matrices, steps, **options)


def _vertex(before: Tensor, middle: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """The offset, within one step, and the gain in height of a parabola's top."""
    slope, bend = (after - before) / 2, (2 * middle - before - after).clamp_min(1e-9)
    offset = (slope / bend).clamp(-1, 1)
    return offset, slope * offset - bend * offset**2 / 2
