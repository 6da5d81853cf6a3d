"""Building the template: frames from all through a movie are registered to their own mean."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from scipy import ndimage as ndi
from torch import Tensor

from ..core.filters import blur
from ..core.geometry import Grid
from .features import reduced, unrest
from .solvers import laid, no_field, search
from .template import CLEAR, FIELD_STEPS, Described, Fit, Template

_BORNE_OUT = 0.05  # the share of held-out mismatch that a field must explain
_UNMISTAKABLE = 0.7  # the log of a match's lead over the next best
_LINKED = 0.2  # the least with which a frame leads the search for the next
_QUIET = 30.0  # the power of a structure over its variance in time, if it stays put
_MOST_MASKED = 0.85
_BROAD = 12.0  # pixels: a field also needs broad structure, where a few shifts need only detail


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
            if level.clarity >= CLEAR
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
                if level.clarity >= CLEAR:
                    arguments = self.others[number], maps[number], self.fit.matrices, amounts
                    level.choose_stiffness(*arguments)
                    amounts = level.fit_field(*arguments, FIELD_STEPS)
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
