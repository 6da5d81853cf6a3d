"""The default linear stage: a network's search and features, and then the images' own detail."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compute import beside, device_of, mixed_precision, ready
from ..core.fields import resampled
from ..core.geometry import Grid
from ..core.image import MaskedImage
from ..core.models import RIGID, TransformModel, to_matrix
from ..core.optimiser import Optimum
from ..core.similarity import ncc, standardise
from ..networks.balance import balance
from ..networks.correlation import match_features
from ..networks.encoder import Features
from ..networks.model import DEFAULT, Model, ModelLike, load_model, shipped_model
from ..networks.poses import as_matrices, distance
from .intensities import FINEST, refine_laid, refine_on_pyramid
from .linear import LinearStage, Match
from .matcher import (
    CANDIDATES,
    Matcher,
    Matches,
    Pairs,
    Prepared,
    Proposals,
    centred_starts,
    to_array,
    to_physical,
    to_tensor,
)
from .mattes import Mattes
from .patches import Sheet, refine_on_patches
from .search import Gradients
from .stage import Chain, Estimate, Pair

_SEARCHED = 6  # pairs at a time, as many as a processor's cache holds
_STRIP = 12  # an image this many times as long as wide is too thin for the networks' maps
_FEATURES = 48**3  # the most voxels of the gradient features; intensities go on from there
_BORNE_OUT = 0.98  # of the features' score, which a result of the intensities must keep


@dataclass
class Learned(LinearStage):
    """Search every rotation and shift, by a network in 2D and by gradients in 3D, and refine.

    Args:
        transform: "translation", "rigid", "similarity" or "affine".
        model: A rigid model: a file, a shipped model's name or a loaded model.
        search: Whether to try all rotations. The transform so far is preferred in a tie.
        refine: Whether to optimise on the pair after the search.

    >>> Learned("affine", model="vgg16").name
    'Learned(affine)'
    """

    search: bool | None = field(default=True, kw_only=True)
    model: ModelLike = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.model = None if self.model is None else load_model(self.model)

    def check(self, dimension: int) -> None:
        if isinstance(self.model, Model):
            self.model.check("rigid", dimension)

    def matcher(self, dimension: int, exact: bool = True) -> Matcher:
        if dimension == 3:
            return Gradients.of(self.kind, dimension, _FEATURES if exact else 1)
        model = load_model(self.model) if self.model else shipped_model(DEFAULT)
        ready(model.network)
        matcher = Correlation if model.architecture == "correlation" else Regression
        return matcher(self.kind, model)

    def searcher(self, dimension: int) -> Gradients:
        plain = super().searcher(dimension)
        if dimension == 2 or self.model is None:
            return plain
        network = ready(load_model(self.model).network)
        return replace(plain, describe=lambda maps: network(beside(network, maps)).cpu())

    def match(
        self, fixed: MaskedImage, moving: MaskedImage, start: np.ndarray | None, exact: bool
    ) -> Match:
        found, extent = super().match(fixed, moving, start, exact), fixed.grid.extent
        if not (self.refine and (exact or extent.max() > _STRIP * extent.min())):
            return found
        matrix = refine_on_pyramid(fixed, moving, found.matrix, self.kind)
        if matrix is None and len(extent) == 3:  # two contrasts, whose edges need not coincide
            matrix = Mattes(self.transform).match(fixed, moving, found.matrix, exact).matrix
        if matrix is not None and len(extent) == 3 and self.kind > RIGID:
            # Intensities stretch a volume that was cut short until the cut lies on an outline.
            matrices = np.array([found.matrix, matrix])
            before, after = Gradients.of(self.kind, 3, _FEATURES).rate(fixed, moving, matrices)
            matrix = matrix if after > _BORNE_OUT * before else None
        return found if matrix is None else found._replace(matrix=matrix)

    def estimate(self, pair: Pair, so_far: Chain, exact: bool) -> Estimate:
        found = super().estimate(pair, so_far, exact)
        fine = exact and self.refine and found.chain.transform.IsLinear()
        large = pair.originals and max(pair.originals[0].grids[0].size) > FINEST
        if not (fine and large and pair.dimension == 2):
            return found
        tissues = pair.fixed.foreground, pair.moving.foreground
        sheets = [Sheet(s, s.overview(), t) for s, t in zip(pair.originals, tissues, strict=True)]
        matrix = to_matrix(found.chain.transform)
        finer, _ = refine_on_patches(sheets[0], sheets[1], matrix, self.kind)
        return found._replace(chain=found.chain.then(np.linalg.solve(matrix, finer), self.kind))


@dataclass
class _Network(Matcher):
    model: TransformModel
    weights: Model

    @property
    def network(self) -> Any:
        return self.weights.network

    def _shown(self, images: Sequence[MaskedImage], widths: Sequence[float], side: int) -> tuple:
        """Each image's view, and its values and mask there, both (n, 1, side, side)."""
        views = [image.foreground.view(width) for image, width in zip(images, widths, strict=True)]
        cuts = [image.view(width, side) for image, width in zip(images, widths, strict=True)]
        return views, *torch.cat(cuts).to(device_of(self.network)).split(1, 1)

    def _tensor(self, matrices: np.ndarray, pairs: Pairs) -> Tensor:
        return to_tensor(matrices, _views(pairs), next(self.network.parameters()))

    def _matches(self, pairs: Pairs, found: Optimum, scores: Tensor) -> Matches:
        matrices = to_physical(found.matrices, _views(pairs), self.model)
        return Matches(matrices, to_array(scores), to_array(found.information))


class Correlation(_Network):
    """Learned maps, correlated at every rotation and shift."""

    @torch.inference_mode()
    def prepare(self, images: Sequence[MaskedImage], widths: Sequence[float]) -> list[Prepared]:
        views, *shown = self._shown(images, widths, self.network.side)
        inputs = self.weights.inputs(*shown)
        with mixed_precision(self.network):
            features = self.network.encoder(inputs)
        return [Prepared(view, features.take(slice(k, k + 1))) for k, view in enumerate(views)]

    @torch.inference_mode()
    def propose(self, pairs: Pairs, starts: np.ndarray | None = None) -> Proposals:
        count = CANDIDATES if starts is None else len(starts[0])
        tries = [pair for pair in pairs for _ in range(count)]
        if starts is None:
            matrices, scores = self._search(pairs)
        else:
            both, matrices = _features(tries), self._tensor(starts.reshape(-1, 3, 3), tries)
            matrices = match_features(*both, matrices, 12, fine=False, model=RIGID).matrices
            scores = _score(*both, matrices)
        found = to_physical(matrices, _views(tries), RIGID).reshape(len(pairs), -1, 3, 3)
        return Proposals(found, to_array(scores).reshape(len(pairs), -1))

    @torch.inference_mode()
    def refine(self, pairs: Pairs, starts: np.ndarray) -> Matches:
        both, matrices, steps = _features(pairs), self._tensor(starts, pairs), 5
        if self.model > RIGID:  # a change of scale moves the rim further than the fine maps reach
            rough = match_features(*both, matrices, 15, False, model=self.model, tolerance=0.02)
            matrices, steps = rough.matrices, 15
        found = match_features(*both, matrices, steps, model=self.model, tolerance=0.1)
        return self._matches(pairs, found, _score(*both, found.matrices))

    @torch.inference_mode()
    def scores(self, pairs: Pairs, matrices: np.ndarray) -> np.ndarray:
        return to_array(_score(*_features(pairs), self._tensor(matrices, pairs)))

    @torch.inference_mode()
    def similarity(self, pairs: Pairs, starts: np.ndarray) -> np.ndarray:
        found = match_features(*_features(pairs), self._tensor(starts, pairs), 5, tolerance=0.1)
        return to_array(found.similarity)

    @torch.inference_mode()
    def balance(self, pairs: Pairs, starts: np.ndarray) -> np.ndarray:
        if self.model != RIGID:
            return starts
        fixed, moving = _features(pairs)
        matrices = balance(fixed.fine, moving.fine, self._tensor(starts, pairs))
        return to_physical(matrices, _views(pairs), RIGID)

    @torch.inference_mode()
    def warped(self, prepared: Prepared, view: Grid, matrix: np.ndarray) -> Prepared:
        between = to_tensor(matrix[None], [(view, prepared.view)], prepared.levels.fine)
        coarse, fine, valid = (resampled(each, between) for each in prepared.levels)
        coarse, fine = (each / each.norm().clamp_min(1e-6) for each in (coarse, fine))
        return Prepared(view, Features(coarse, fine, valid))

    def _search(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        network, (fixed, moving), found = self.network, _features(pairs), []
        zoom = fixed.coarse.new_tensor([a.half_width / b.half_width for a, b in _views(pairs)])
        batches = (each.split(_SEARCHED) for each in (fixed.coarse, moving.coarse, zoom))
        for first, second, scale in zip(*batches, strict=True):
            heights = network.correlate(first, network.spectra(second), scale)
            found.append(network.peaks(heights, CANDIDATES))
        poses, scores = map(torch.cat, zip(*found, strict=True))
        matrices = as_matrices(poses, zoom[:, None])

        # Rank up to three close rivals by the fine maps too, which tell a section's two ends apart.
        close = (scores > scores[:, :1] - 0.1) & (distance(poses, poses[:, :1]) > 0.15)
        close[:, 0], close[:, 3:] = close.any(1), False
        if close.any():
            rows = close.nonzero()[:, 0]
            both = fixed.take(rows), moving.take(rows)
            rivals = match_features(*both, matrices[close], 3, tolerance=0.2)
            merits = torch.full_like(scores, -torch.inf)
            merits[close] = 0.6 * scores[close] + 1.2 * rivals.similarity
            # The winner takes the best score, so that pairs stay comparable. The rest fall behind.
            losses = merits.amax(1, keepdim=True) - merits
            scores = torch.where(close, scores[:, :1] - losses, scores - losses[:, :1].nan_to_num())
        return matrices.flatten(0, 1), scores


class Regression(_Network):
    """A network that regresses the pose, and predicts again while the images get more alike."""

    @torch.inference_mode()
    def prepare(self, images: Sequence[MaskedImage], widths: Sequence[float]) -> list[Prepared]:
        """The network's input, and the image at twice its size to judge and refine on."""
        shown = self.weights.inputs(*self._shown(images, widths, self.network.side)[1:])
        views, values, mask = self._shown(images, widths, 2 * self.network.side)
        larger = torch.cat([standardise(values, mask), mask], 1)
        return [*map(Prepared, views, zip(shown, larger, strict=True))]

    @torch.inference_mode()
    def propose(self, pairs: Pairs, starts: np.ndarray | None = None) -> Proposals:
        starts = centred_starts(pairs, 8) if starts is None else starts  # it was trained to 45°
        tries = [pair for pair in pairs for _ in starts[0]]
        shown, images = (_stacked(tries, part) for part in range(2))
        matrices = self._tensor(starts.reshape(-1, 3, 3), tries)
        scores, active = _ncc(*images, matrices), torch.arange(len(tries), device=matrices.device)
        for _ in range(10):
            # Always from the original copy, through the composed pose, so that nothing blurs.
            step = self.network(shown[0][active], resampled(shown[1][active], matrices[active]))
            tried = matrices[active] @ as_matrices(step)
            found = _ncc(images[0][active], images[1][active], tried)
            active = active[better := found > scores[active]]
            matrices[active], scores[active] = tried[better], found[better]
            if not len(active):
                break
        physical = to_physical(matrices, _views(tries), RIGID).reshape(starts.shape)
        return Proposals(physical, to_array(scores).reshape(starts.shape[:2]))

    @torch.inference_mode()
    def refine(self, pairs: Pairs, starts: np.ndarray) -> Matches:
        (fixed, moving), matrices = _stacked(pairs, 1), self._tensor(starts, pairs)
        found = refine_laid(fixed, resampled(moving, matrices), 15, self.model)
        found = found._replace(matrices=matrices @ found.matrices)
        return self._matches(pairs, found, _ncc(fixed, moving, found.matrices))


def _views(pairs: Pairs) -> list[tuple]:
    return [(fixed.view, moving.view) for fixed, moving in pairs]


def _features(pairs: Pairs) -> tuple[Features, Features]:
    fixed, moving = (zip(*(pair[k].levels for pair in pairs), strict=True) for k in range(2))
    return Features(*map(torch.cat, fixed)), Features(*map(torch.cat, moving))


def _score(fixed: Features, moving: Features, matrices: Tensor) -> Tensor:
    zoom = matrices.det().abs().sqrt()
    return (fixed.coarse * resampled(moving.coarse, matrices)).sum((1, 2, 3)) * zoom


def _stacked(pairs: Pairs, part: int) -> tuple[Tensor, Tensor]:
    fixed, moving = (torch.stack([pair[k].levels[part] for pair in pairs]) for k in range(2))
    return fixed, moving


def _ncc(fixed: Tensor, moving: Tensor, matrices: Tensor) -> Tensor:
    return ncc(fixed[:, 0], resampled(moving[:, :1], matrices))
