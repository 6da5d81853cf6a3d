"""A movie's template, which is a mean of registered frames, and the fit of any frame to it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..core.filters import blur, resize
from ..core.geometry import Grid
from ..core.models import TransformModel
from ..stages.agreement import PIXELS
from ..stages.evidence import Measures, measure_laid
from .features import COARSEST, described, pyramid_of, reduced, unrest
from .solvers import Level, laid, no_field, search

_SEARCHED = {2: 128**2, 3: 48**3}  # pixels of the level on which all shifts are tried
CLEAR = 0.25  # the correlation of two halves of the template, at a level that is worth using
FIELD_STEPS = 4


class Described(NamedTuple):
    """Frames at each level, finest first, and last as the verifier sees them."""

    maps: list[Tensor]  # (n, 2, *shape): values, which are zero where masked, and the mask
    contrast: Tensor  # (n, 2): the strength of each frame's structure, and its sharpness


class Fit(NamedTuple):
    """Of each of some frames."""

    matrices: Tensor
    amounts: Tensor | None  # of the fields' waves
    lead: Tensor
    similarity: Tensor
    covariance: Tensor  # of the matrices' entries


@dataclass
class Template:
    grids: list[Grid]  # of the levels, finest first, and last the verifier's
    masks: list[Tensor]  # where a frame counts, on each
    means: list[Tensor] = field(default_factory=list)
    levels: list[Level] = field(default_factory=list)
    deforming: bool = False
    coarsest: float = COARSEST
    reach: float | None = None  # of the search, in its pixels, if frames show too little to go by

    @classmethod
    def empty(cls, grid: Grid) -> Self:
        judged = grid.with_pixel(grid.pixel_for(PIXELS[len(grid.size)]))
        grids = [*pyramid_of(grid), judged]
        return cls(grids, [torch.ones(1, 1, *each.size[::-1]) for each in grids])

    def describe(self, frames: Tensor) -> Described:
        """From (n, 1, *shape)."""
        maps = []
        for number, (grid, mask) in enumerate(zip(self.grids[:-1], self.masks, strict=False)):
            features, band = described(frames, grid, self.coarsest, None if mask.all() else mask)
            maps.append(features)
            if number == self.searched:
                strength = band.abs().flatten(1).mean(1) + 1e-30
                slopes = [band.diff(dim=axis).abs().flatten(1).mean(1) for axis in (-1, -2)]
                contrast = torch.stack([strength, torch.minimum(*slopes) / strength], 1)
        maps.append(reduced(frames, self.grids[-1]))
        pairs = zip(maps, self.masks, strict=True)
        return Described([torch.cat([a * m, m.expand_as(a)], 1) for a, m in pairs], contrast)

    def fit(
        self,
        frames: Described,
        means: list[Tensor],
        expected: Tensor,
        finest: int = 0,
    ) -> Fit:
        """To `means`, which for a frame of the template itself are those of the others."""
        maps, at = frames.maps, self.searched
        matrices, lead = search(means[at], maps[at][:, :1], expected, self.reach)
        usable = [k for k, level in enumerate(self.levels) if level.clarity >= CLEAR or k == at]
        model, start = TransformModel.translation if self.reach else TransformModel.affine, matrices
        usable = [k for k in usable if k <= at] if self.reach else usable
        for number in (k for k in reversed(usable) if k >= min(finest, at)):
            steps, tolerance = (2, 0.15) if number < at else (10, 0.1 if number else 0.03)
            found = self.levels[number].fit_linear(
                means[number], maps[number], matrices, model, steps, tolerance
            )
            matrices = found[0]
        if self.reach:  # or a lone cell would slide onto another
            slid = (matrices - start)[:, :-1, -1] * torch.tensor(self.grids[at].size) / 2
            matrices = torch.where(slid.norm(dim=1).view(-1, 1, 1) > 1.5, start, matrices)
        amounts = no_field(len(matrices), self.grids[0]) if self.deforming else None
        for number in reversed(usable) if self.deforming else ():
            assert amounts is not None
            arguments = means[number], maps[number], matrices, amounts
            amounts = self.levels[number].fit_field(*arguments, FIELD_STEPS)
        return Fit(matrices, amounts, lead, *found[1:])

    def measures(self, frames: Described, means: list[Tensor], fit: Fit) -> list[Measures]:
        """What the verifier weighs."""
        seen = laid(frames.maps[-1], fit.matrices, fit.amounts, self.grids[0])
        seen[:, :1] /= seen[:, 1:].clamp_min(1e-3)
        fixed = torch.cat([means[-1].expand_as(seen[:, :1]), seen[:, 1:]], 1)
        found = zip(measure_laid(fixed, seen), fit.lead.tolist(), strict=True)
        return [own and own | {"lead": lead} for own, lead in found]

    def average(self, frames: Described, fit: Fit) -> list[Tensor]:
        """Become the mean of these frames, and return for each the mean of the others."""
        counts = fit.similarity > 0.4 * fit.similarity.median()
        counts |= bool(counts.sum() < 2)
        odd = counts.cumsum(0) % 2 == 1
        before, self.means, self.levels, others = self.levels, [], [], []
        for number, (maps, grid) in enumerate(zip(frames.maps, self.grids, strict=True)):
            seen = laid(maps, fit.matrices, fit.amounts, self.grids[0])
            seen[~counts] = 0
            halves = torch.stack([seen[odd].sum(0), seen[~odd].sum(0)])
            whole = halves.sum(0, keepdim=True)
            self.means.append(_mean(whole))
            others.append(_mean(whole - seen))
            if number < len(self.grids) - 1:
                stiffness = before[number].stiffness if before else math.inf
                self.levels.append(
                    Level(grid, self.grids[0], _mean(halves), unrest(seen), stiffness)
                )
        return others

    def masked(self, places: Tensor) -> Self:
        """An empty template, for which these places of a frame do not count."""
        masks, pixel = [], min(self.grids[self.searched].spacing)
        for grid in self.grids:  # A coarser level spreads an edge further.
            width = 0.5 + 2 * max(1 - pixel / min(grid.spacing), 0)
            masks.append((blur(resize(places, grid.size[::-1]), width) < 0.1).float())
        return type(self)(self.grids, masks)

    @property
    def searched(self) -> int:
        most = _SEARCHED[len(self.grids[0].size)]
        return next(k for k, grid in enumerate(self.grids) if math.prod(grid.size) <= most)


def _mean(sums: Tensor) -> Tensor:
    return sums[:, :1] / sums[:, 1:].clamp_min(0.5)
