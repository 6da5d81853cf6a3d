"""The batched steps of a linear stage, which stacks call for many pairs at once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..core.geometry import TISSUE, Grid, affine, gap, rigid
from ..core.image import MaskedImage
from ..core.models import RIGID, TransformModel

CANDIDATES = 5  # poses that a search gives for each pair
RIVAL = 0.2  # poses that differ by this many half-widths of the view are different answers


class Prepared(NamedTuple):
    view: Grid  # a square around the tissue
    levels: Any  # what the matcher keeps of the image


Pairs: TypeAlias = Sequence[tuple[Prepared, Prepared]]


class Proposals(NamedTuple):
    """Rough answers for n pairs, k for each. Matrices map fixed to moving physical points."""

    matrices: np.ndarray  # (n, k, dimension + 1, dimension + 1)
    scores: np.ndarray  # (n, k): 0 is nothing in common and 1 is the same image


class Matches(NamedTuple):
    """Precise answers for n pairs.

    A stack's solver reads `information` as the inverse covariance, up to a factor, of a small
    rotation about the centre of the fixed view and a shift along its axes, in half-widths.
    """

    matrices: np.ndarray
    scores: np.ndarray  # (n,): on the scale of the proposals' scores
    information: np.ndarray

    @classmethod
    def by_score(cls, matrices: np.ndarray, scores: np.ndarray) -> "Matches":
        """For methods that know no more of their precision than how well the images agree."""
        odds = scores.clip(0.02, 0.98) / (1 - scores.clip(0.02, 0.98))
        return cls(matrices, scores, odds[:, None, None] * np.diag([TISSUE**2, 1, 1]))


class Matcher(ABC):
    """Finds transforms of one `model`. A search keeps the scale, and refinement may change it."""

    model: TransformModel

    def width(self, images: Sequence[MaskedImage]) -> float:
        """The half-width of both views of a lone pair."""
        return max(image.foreground.half_width for image in images)

    @abstractmethod
    def prepare(self, images: Sequence[MaskedImage], widths: Sequence[float]) -> list[Prepared]:
        """Do the work that each image needs once, and keep nothing of full size."""

    @abstractmethod
    def propose(self, pairs: Pairs, starts: np.ndarray | None = None) -> Proposals:
        """Search each (fixed, moving) pair at all rotations, or only near `starts` (n, k, ...)."""

    @abstractmethod
    def refine(self, pairs: Pairs, starts: np.ndarray) -> Matches:
        """Improve one proposal for each pair."""

    def scores(self, pairs: Pairs, matrices: np.ndarray) -> np.ndarray:
        """Of matrices that need no refining."""
        return self.refine(pairs, matrices).scores

    def similarity(self, pairs: Pairs, starts: np.ndarray) -> np.ndarray:
        """How well each pair agrees near its start, in the finest detail that the method sees."""
        return self.refine(pairs, starts).scores

    def warped(self, prepared: Prepared, view: Grid, matrix: np.ndarray) -> Prepared | None:
        """On a `view` whose points `matrix` takes to the image, unless it must be prepared anew."""
        return None

    def balance(self, pairs: Pairs, starts: np.ndarray) -> np.ndarray:
        """Refined matrices that suit distorted pairs as a whole. Stacks gain nothing from this."""
        return starts


@dataclass
class Multiresolution(Matcher):
    """A matcher that optimises on each level of a pyramid. The first two serve the search."""

    model: TransformModel
    most: int  # pixels of the finest level
    coarsest: int  # pixels across the view
    angles: int = 0  # starts of a search in 2D

    @abstractmethod
    def features(self, level: MaskedImage) -> Any:
        """What is kept of a level. It has a `grid`."""

    @abstractmethod
    def optimise(self, fixed: Any, moving: Any, starts: np.ndarray, precise: bool) -> np.ndarray:
        """Improve each of some matrices on one level."""

    @abstractmethod
    def score(self, fixed: Any, moving: Any, matrices: np.ndarray) -> np.ndarray: ...

    def width(self, images: Sequence[MaskedImage]) -> float:
        """A part must still show in the coarsest level, and the whole still be quick to search."""
        narrow, wide = sorted(image.foreground.half_width for image in images)
        return max(narrow, wide / (6 - len(images[0].grid.size)))

    def prepare(self, images: Sequence[MaskedImage], widths: Sequence[float]) -> list[Prepared]:
        finest, prepared = max(image.cropped().grid.pixel_for(self.most) for image in images), []
        for image, width in zip(images, widths, strict=True):
            middling = width / self.coarsest
            count = max(round(np.log2(middling / finest) + 0.3), 0) + 1
            levels = image.pyramid([2 * middling, *np.geomspace(middling, finest, count)])
            prepared.append(Prepared(image.foreground.view(width), [*map(self.features, levels)]))
        return prepared

    def propose(self, pairs: Pairs, starts: np.ndarray | None = None) -> Proposals:
        found, starts = [], self.starts(pairs) if starts is None else starts
        unscaled = replace(self, model=min(self.model, RIGID))
        for (fixed, moving), tries in zip(pairs, starts, strict=True):
            count = min(len(tries), CANDIDATES)
            coarse, middling, *_ = zip(fixed.levels, moving.levels, strict=False)
            tries = unscaled.optimise(*coarse, tries, False)
            scores = self.score(*coarse, tries)
            # The next level costs more, and overturns only a narrow lead; one rival always goes on.
            kept = distinct(tries, scores, fixed.view, count)
            kept = kept[:2] + [k for k in kept[2:] if scores[k] > scores.max() - 0.1]
            tries = self.optimise(*middling, tries[kept], False)
            padded = np.arange(count).clip(0, len(kept) - 1)
            found.append((tries[padded], self.score(*middling, tries)[padded]))
        return Proposals(*map(np.stack, zip(*found, strict=True)))

    def starts(self, pairs: Pairs) -> np.ndarray:
        """Of a search."""
        return centred_starts(pairs, self.angles)

    def scores(self, pairs: Pairs, matrices: np.ndarray) -> np.ndarray:
        rows = zip(pairs, matrices[:, None], strict=True)
        return np.concatenate([self.score(a.levels[1], b.levels[1], m) for (a, b), m in rows])

    def refine(self, pairs: Pairs, starts: np.ndarray) -> Matches:
        found = []
        for (fixed, moving), matrices in zip(pairs, starts[:, None], strict=True):
            levels = [*zip(fixed.levels, moving.levels, strict=False)]
            for level in levels[1:]:
                matrices = self.optimise(*level, matrices, level is levels[-1])
            found.append((matrices, self.score(*levels[1], matrices)))
        return Matches.by_score(*map(np.concatenate, zip(*found, strict=True)))


def centred_starts(pairs: Pairs, angles: int = 1) -> np.ndarray:
    """Matrices (n, angles, ...) that put tissue on tissue, at even rotations in 2D from none."""
    unit = np.eye(len(pairs[0][0].view.size))
    rotations = rigid(np.arange(angles) * 2 * np.pi / angles)[:, :2, :2] if angles > 1 else [unit]
    return np.array(
        [[affine(t, b.view.centre - t @ a.view.centre) for t in rotations] for a, b in pairs]
    )


def apart(first: np.ndarray, second: np.ndarray, view: Grid) -> np.ndarray:
    """Whether matrices are different answers for the tissue in `view`."""
    return gap(first, second, view.centre, TISSUE * view.half_width) > RIVAL * view.half_width


def distinct(matrices: np.ndarray, scores: np.ndarray, view: Grid, count: int) -> list[int]:
    """The indices of the best different answers, up to `count`."""
    open_, kept = np.ones(len(scores), bool), list[int]()
    while open_.any() and len(kept) < count:
        kept.append(int(np.where(open_, scores, -np.inf).argmax()))
        open_ &= apart(matrices, matrices[kept[-1]], view)
    return kept


def to_tensor(matrices: np.ndarray, grids: Sequence[Sequence[Grid]], like: Tensor) -> Tensor:
    """Physical matrices as the optimiser's, between pairs of grids or one pair for all."""
    fixed, moving = _frames(grids)
    return like.new_tensor(np.linalg.solve(moving, matrices @ fixed))


def to_physical(
    matrices: Tensor, grids: Sequence[Sequence[Grid]], model: TransformModel
) -> np.ndarray:
    """The reverse of `to_tensor`, freed of the rounding that would make a rotation stretch."""
    fixed, moving = _frames(grids)
    return max(model, RIGID).project(moving @ to_array(matrices) @ np.linalg.inv(fixed))


def to_array(values: Tensor) -> np.ndarray:
    return values.to("cpu", torch.double).numpy()


def _frames(grids: Sequence[Sequence[Grid]]) -> np.ndarray:
    return np.array([[grid.frame for grid in pair] for pair in grids]).swapaxes(0, 1)
