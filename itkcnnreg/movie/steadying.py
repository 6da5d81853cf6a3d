"""Registering a field of view that shakes, or tissue that deforms, to the movie's template."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import SimpleITK as sitk
import torch
from torch import Tensor

from ..core.displacement import Warp
from ..core.geometry import Grid
from ..core.models import TransformModel
from ..io.transforms import Lazy
from ..progress import Progress, counted
from ..stages.deformable import one_to_one
from ..stages.verifier import weigh
from ..workers import Workers
from .atlas import plain_atlas
from .averaging import Sample
from .features import as_tensor
from .frames import Frames
from .inspection import Glanced
from .judging import EMPTY, Judged, empty_atlas, sections_of, statuses_of
from .registered import Registered
from .shelf import Store
from .solvers import field_of
from .template import Described, Fit, Template

_SAMPLED, _MOST_PIXELS = 32, 2**26  # frames of the template, and their pixels in all
_EXPLAINED = 0.6  # how well frames must agree with the template for it to serve
_LOST = 0.1  # the confidence below which a frame takes its neighbours' place
_CLEARLY = 16.0  # times the variance of noise: a motion that is kept, even if no other frame has it


class _Placed(NamedTuple):
    """One frame."""

    matrix: np.ndarray  # in the networks' coordinates
    covariance: np.ndarray
    contrast: list[float]
    field: tuple[np.ndarray, Grid] | None
    judged: Judged


@dataclass
class Steadier:
    frames: Glanced
    sampled: list[int]
    pixels: Tensor
    sample: Sample

    @classmethod
    @torch.inference_mode()
    def of(cls, frames: Glanced, atlas: int | None, budget: int = _MOST_PIXELS) -> Self:
        """With the template that a shaking field of view would have, from so many pixels."""
        count = np.clip(budget // np.prod(frames.grid.size), 4, _SAMPLED)
        spread = np.linspace(0, len(frames) - 1, count).round().astype(int).tolist()
        sampled = sorted({*spread, spread[0] if atlas is None else atlas})

        def read(indices: list[int]) -> Tensor:
            return as_tensor([frames.plain(frames.movie.read(k)) for k in indices])

        pixels, own = read(sampled), None if atlas is None else sampled.index(atlas)
        following = [k + 1 if k + 1 < len(frames) else k - 1 for k in sampled]
        sample = Sample.shaking(pixels, frames.grid, own).held_near(lambda: read(following))
        return cls(frames, sampled, pixels, sample)

    @property
    def atlas(self) -> int:
        return self.sampled[self.sample.atlas]

    def matrix(self, number: int) -> np.ndarray:
        """Of one of the sampled frames, in physical space."""
        return _physical(self.sample.fit.matrices[number].double().numpy(), self.frames.grid)

    @property
    def thin(self) -> bool:
        return len(self.sampled) < min(_SAMPLED, len(self.frames))

    @torch.inference_mode()
    def deforms(self) -> bool:
        return self.sample.deforms()

    @torch.inference_mode()
    def deform(self) -> None:
        self.sample.deform(self.pixels)

    @torch.inference_mode()
    def serves(self) -> bool:
        return self.sample.explained(self.pixels) >= _EXPLAINED

    @torch.inference_mode()
    def register(self, workers: Workers, progress: Progress) -> Registered:
        frames, sample, grid, count = self.frames, self.sample, self.frames.grid, len(self.frames)
        strengths = sample.frames.contrast[:, 0]
        if strengths[sample.atlas] <= EMPTY * strengths.quantile(0.8) + 1e-20:
            raise empty_atlas(frames, self.atlas)
        template, course = sample.template, sample.course.numpy()
        course = np.transpose([np.interp(range(count), self.sampled, axis) for axis in course.T])
        # The template's own frames have been matched to the mean of the others.
        levels = [frames.background(frames.movie.read(k)) for k in self.sampled]
        own = _judged(template, sample.frames, sample.others, sample.fit, grid, levels)
        known, light = dict(zip(self.sampled, own, strict=True)), frames.detached()
        batches = frames.batches(k for k in range(count) if k not in known)
        calls = ((light, template, pixels, course[some]) for some, pixels in batches)
        others = (each for batch in workers(_place, calls) for each in batch)

        # Small arrays that outlived each frame's large ones would keep their memory from reuse.
        store, judged = Store(grid, TransformModel.affine), list[Judged]()
        matrices, covariances, contrasts = (np.zeros((count, *np.shape(e))) for e in own[0][:3])
        for index in counted(range(count), "Registering", count, progress):
            each = known.get(index) or next(others)
            matrices[index], covariances[index], contrasts[index] = each[:3]
            judged.append(each.judged)
            if each.field:
                store.add(index, Warp(_physical(each.matrix, grid), *each.field))

        statuses = statuses_of(*contrasts.T)
        trusted = (statuses != "empty") & (np.array([each.confidence for each in judged]) >= _LOST)
        if template.reach:  # in which some frames show no cell at all
            similarity = np.array([each.similarity for each in judged])
            trusted &= similarity > 0.6 * np.quantile(similarity, 0.75)
        trusted[self.atlas] |= not (template.reach and trusted.any())
        if not template.deforming:
            matrices[trusted] = _without_noise(matrices[trusted], covariances[trusted])
        entries, times = matrices[trusted].reshape(trusted.sum(), -1).T, np.flatnonzero(trusted)
        entries = np.transpose([np.interp(range(count), times, each) for each in entries])
        matrices = entries.reshape(matrices.shape)
        matrices = _physical(matrices @ np.linalg.inv(matrices[self.atlas]), grid)
        matrices[self.atlas] = np.eye(len(grid.size) + 1)
        for index in np.flatnonzero(~trusted & template.deforming).tolist():
            store.add(index, Warp.unbent(matrices[index], grid))

        def linear(index: int) -> sitk.Transform:
            return TransformModel.affine.to_itk(matrices[index], grid.centre)

        sections = sections_of(frames, self.atlas, statuses.tolist(), judged, matrices, grid)
        transforms = Lazy(count, store.transform if template.deforming else linear)
        motion = "deforming" if template.deforming else "shaking"
        return Registered(motion, frames, plain_atlas(frames, self.atlas, {}), sections, transforms)


@torch.inference_mode()
def _place(
    frames: Frames, template: Template, pixels: list[np.ndarray], expected: np.ndarray
) -> list[_Placed]:
    seen = template.describe(as_tensor([*map(frames.plain, pixels)]))
    fit = template.fit(seen, template.means, torch.from_numpy(expected).float())
    return _judged(
        template, seen, template.means, fit, frames.grid, [*map(frames.background, pixels)]
    )


def _judged(
    template: Template,
    frames: Described,
    means: list[Tensor],
    fit: Fit,
    grid: Grid,
    backgrounds: list[tuple[float, ...]],
) -> list[_Placed]:
    placed = []
    for k, measures in enumerate(template.measures(frames, means, fit)):
        verdict, field = weigh(measures), None
        if fit.amounts is not None:
            field = one_to_one(field_of(fit.amounts[k, None], template.grids[0]), grid, grid)
        judged = Judged(verdict.confidence, verdict.cause, float(fit.similarity[k]), backgrounds[k])
        matrix, covariance = fit.matrices[k].double().numpy(), fit.covariance[k].numpy()
        placed.append(_Placed(matrix, covariance, frames.contrast[k].tolist(), field, judged))
    return placed


def _without_noise(matrices: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """Each kind of motion, as far as the frames vary in it by more than noise would make them."""
    entries = matrices[:, :-1].reshape(len(matrices), -1)
    usual, (count, size) = np.median(entries, 0), entries.shape
    # Neighbouring cells share a little noise.
    values, vectors = np.linalg.eigh(1.5 * covariances.mean(0, float))
    values = values.clip(1e-6 * values.max() + 1e-16)
    whitening = vectors / np.sqrt(values)
    moves = (entries - usual) @ whitening
    noise = np.maximum(1.5 * np.einsum("ik,nij,jk->n", whitening, covariances, whitening) / size, 1)
    spreads, kinds = np.linalg.eigh((moves / noise[:, None]).T @ moves / count)
    signal = (spreads - (1 + np.sqrt(size / count)) ** 2).clip(0)
    moves, noise = moves @ kinds, noise[:, None]
    moves *= np.maximum(signal / (signal + noise), 1 - _CLEARLY * noise / (moves**2 + 1e-30))
    steady = matrices.copy()
    steady[:, :-1] = (usual + moves @ kinds.T @ np.linalg.inv(whitening)).reshape(
        count, -1, size // (matrices.shape[1] - 1)
    )
    return steady


def _physical(matrices: np.ndarray, grid: Grid) -> np.ndarray:
    return grid.frame @ matrices @ np.linalg.inv(grid.frame)
