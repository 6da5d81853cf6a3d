"""The template of a movie: the mean of frames from all through it, registered to that mean."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage as ndi
from torch import Tensor

from ..core.filters import blur, resize
from ..core.geometry import Grid
from ..core.models import TransformModel
from ..stages.agreement import PIXELS
from ..stages.evidence import Measures, measure_laid
from .template import (
    COARSEST,
    Level,
    described,
    laid,
    no_field,
    pyramid_of,
    reduced,
    search,
    unrest,
)

_SEARCHED = {2: 128**2, 3: 48**3}  # pixels of the level on which all shifts are tried
_CLEAR = 0.25  # the correlation of two halves of the template, at a level that is worth using
_BORNE_OUT = 0.05  # the share of held-out mismatch that a field must explain
_UNMISTAKABLE = 0.7  # the log of a match's lead over the next best
_LINKED = 0.2  # the least with which a frame leads the search for the next
_QUIET = 30.0  # the power of a structure over its variance in time, if it stays put
_MOST_MASKED = 0.85
_FIELD_STEPS = 4
_BROAD = 12.0  # pixels: a field also needs broad structure, where a few shifts need only detail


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
        usable = [k for k, level in enumerate(self.levels) if level.clarity >= _CLEAR or k == at]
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
            amounts = self.levels[number].fit_field(*arguments, _FIELD_STEPS)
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


@dataclass
class Sample:
    """The frames that make a template, of which one, `atlas`, keeps its place."""

    template: Template
    frames: Described
    atlas: int
    fit: Fit
    others: list[Tensor]

    @classmethod
    def shaking(cls, frames: Tensor, grid: Grid, atlas: int | None) -> Self:
        """Without an `atlas`, the frame that is most like the others serves."""
        template = Template.empty(grid)
        seen, at = template.describe(frames), template.searched
        maps = seen.maps[at]
        if atlas is None:
            flat = maps[:, 0].flatten(1)
            atlas = int(((flat.sum(0) - flat) * flat).sum(1).argmax())
        sample, recorded = cls._rough(template, seen, atlas), unrest(maps)
        # A rim, dust or lettering stays put. If it has held the frames, the rest is steadier alone.
        quiet = _grown(blur(maps[:, :1].mean(0, keepdim=True).square(), 2.0) > _QUIET * recorded)
        if sample._usual_shift() >= 1:
            static = _grown(sample._unrest(maps) > 2 * recorded + 0.05)
        else:
            static = quiet
        if 0 < static.mean() < _MOST_MASKED:
            other = template.masked(static)
            rest, mask = other.describe(frames), other.masks[at]
            tried = cls._rough(other, rest, atlas)
            steadier = (tried._unrest(rest.maps[at]) < 0.5 * sample._unrest(rest.maps[at])) * mask
            sample = tried if static is not quiet or steadier.sum() > 0.15 * mask.sum() else sample
        sample._again(0)
        return sample

    def held_near(self, following: Callable[[], Tensor]) -> Self:
        """The same frames within reach of where they lie, if the search has led them astray.

        A few cells that light up by turns match one another, but each stays lit until the
        `following` frame, which so tells how far the view really moves.
        """
        template, at = self.template, self.template.searched
        if self.fit.lead.median() > _UNMISTAKABLE:
            return self
        both = self.frames.maps[at][:, :1], template.describe(following()).maps[at][:, :1]
        steps = search(*both, 0 * self.course)[0][:, :-1, -1]
        sides = torch.tensor(template.grids[at].size) / 2
        step = float((steps * sides).norm(dim=1).median())
        scatter = ((self.fit.matrices[:, :-1, -1] - self.course) * sides).norm(dim=1)
        if scatter.quantile(0.9) < (reach := 1.5 * step + 1.5) * 1.5:
            return self
        near = self._rough(replace(template, reach=reach), self.frames, self.atlas)
        near._again(0)
        return near

    @classmethod
    def _rough(cls, template: Template, frames: Described, atlas: int) -> Self:
        """From the mean of the frames as they lie or, if that is faint, outward from the atlas."""
        at, count, dimension = template.searched, len(frames.contrast), len(template.grids[0].size)
        features, matrices = frames.maps[at][:, :1], torch.eye(dimension + 1).repeat(count, 1, 1)
        early, late = (each.sum(0).flatten() for each in features.chunk(2))
        if template.reach or (count > 5 and F.cosine_similarity(early, late, dim=0) > 0.6):
            others, unmoved = features.sum(0) - features, matrices[:, :-1, -1]
            matrices, lead = search(others, features, unmoved, template.reach)
        else:
            lead = torch.ones(count)
            for side in (range(atlas + 1, count), range(atlas - 1, -1, -1)):
                so_far, last = features[atlas, None], atlas
                for k in side:
                    own = features[k, None]
                    matrices[k], lead[k] = search(so_far, own, matrices[last, None, :-1, -1])
                    if lead[k] > _LINKED:
                        so_far, last = (
                            0.8 * so_far + laid(own, matrices[k], None, template.grids[0]),
                            k,
                        )
        fit = Fit(matrices, None, lead, torch.ones(count), torch.zeros(0))
        sample = cls(template, frames, atlas, fit, template.average(frames, fit))
        sample._again(at)
        return sample

    @property
    def course(self) -> Tensor:
        """(n, dimension): each frame's shift as the frames around it have it."""
        shifts = self.fit.matrices[:, :-1, -1].numpy()
        if self.template.reach:
            return torch.zeros(shifts.shape)
        return torch.from_numpy(ndi.median_filter(shifts, (5, 1), mode="nearest"))

    def _usual_shift(self) -> float:
        """In pixels of the level that is searched."""
        shifts, grid = self.fit.matrices[:, :-1, -1], self.template.grids[self.template.searched]
        return float((shifts.std(0) * torch.tensor(grid.size) / 2).norm())

    def _unrest(self, maps: Tensor) -> Tensor:
        return unrest(laid(maps, self.fit.matrices, None, self.template.grids[0]))

    def deforms(self) -> bool:
        """Whether a field explains pixels that it was not fitted to, above the finest level."""
        levels = [*zip(self.template.levels, self.others, self.frames.maps, strict=False)]
        coarse = levels[len(levels) > 1 :]  # The coarsest show a little of any rim.
        return not self.template.reach and any(
            level.choose_stiffness(means, maps, self.fit.matrices, None) > _BORNE_OUT
            for level, means, maps in (coarse if self.template.masks[0].all() else coarse[:1])
            if level.clarity >= _CLEAR
        )

    def deform(self, frames: Tensor) -> None:
        """Give the same `frames` fields, each level as stiff as held-out pixels ask."""
        template = self.template
        if template.masks[0].all():  # or a rim would spread into the tissue
            template.coarsest = _BROAD
            self.frames = template.describe(frames)
            self.others = template.average(self.frames, self.fit)
        maps = self.frames.maps
        template.deforming, amounts = True, no_field(len(maps[0]), template.grids[0])
        for _ in range(3):
            for number in reversed(range(len(template.levels))):
                level = template.levels[number]
                if level.clarity >= _CLEAR:
                    arguments = self.others[number], maps[number], self.fit.matrices, amounts
                    level.choose_stiffness(*arguments)
                    amounts = level.fit_field(*arguments, _FIELD_STEPS)
            self.fit = self.fit._replace(amounts=(amounts := amounts - amounts[self.atlas]))
            self.others = template.average(self.frames, self.fit)

    def explained(self, frames: Tensor) -> float:
        """How well a usual one of the same `frames` agrees with the others' mean, noise apart."""
        template, fit = self.template, self.fit
        rows = 1 - 2 * (torch.arange(frames.shape[-2]) % 2)[:, None]
        noise = torch.cat([reduced(each[None] * rows, template.grids[-1]) for each in frames])
        seen = laid(
            torch.cat([self.frames.maps[-1], noise], 1),
            fit.matrices,
            fit.amounts,
            template.grids[0],
        )
        mask = (seen[:, 1:2] > 0.99).float()
        cover, parts = blur(mask, 2.0) + 1e-6, (seen[:, :1], self.others[-1], seen[:, 2:])
        a, b, c = ((each - blur(each * mask, 2.0) / cover) * mask for each in parts)
        a, b, c = (each / (a.abs().max() + 1e-30) for each in (a, b, c))
        sums = blur(torch.cat([a * b, a * a, b * b, c * c], 1), 2.0).flatten(2)
        both, own, other, chance = sums.unbind(1)
        own = torch.maximum(own - chance, 0.15 * own)
        weights = own.clamp_max(own.quantile(0.995, 1, keepdim=True))
        correlations = (both / (own * other + 1e-30).sqrt()).clamp(-1, 1)
        return float(((correlations * weights).sum(1) / (weights.sum(1) + 1e-30)).median())

    def _again(self, finest: int) -> None:
        fit = self.template.fit(self.frames, self.others, self.course, finest)
        if len(fit.matrices) == 2:  # each has gone the whole way to the other
            fit.matrices[self.atlas] = torch.eye(fit.matrices.shape[1])
        # A frame that shows little cannot hold the template in place.
        anchor = (
            torch.eye(fit.matrices.shape[1]) if self.template.reach else fit.matrices[self.atlas]
        )
        self.fit = fit._replace(matrices=fit.matrices @ torch.linalg.inv(anchor))
        self.others = self.template.average(self.frames, self.fit)


def _grown(places: Tensor) -> Tensor:
    return (blur(places.float(), 1.5) > 0.1).float()


def _mean(sums: Tensor) -> Tensor:
    return sums[:, :1] / sums[:, 1:].clamp_min(0.5)


def as_tensor(frames: list[np.ndarray]) -> Tensor:
    """(n, 1, *shape), each about its own level, which also stands in for NaN."""
    maps = torch.from_numpy(np.array(frames, np.float32))[:, None]
    some = maps.flatten(1)[:, :: maps[0].numel() // 500 | 1]
    levels = some.nanmedian(1).values.nan_to_num(0, 0, 0).view(-1, *[1] * (maps.ndim - 1))
    return maps.sub_(levels).nan_to_num_(0, 0, 0)
