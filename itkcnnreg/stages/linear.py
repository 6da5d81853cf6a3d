"""What the linear stages share: search, choose among the poses found, and refine the best."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import repeat
from typing import ClassVar, NamedTuple, get_args

import numpy as np
import torch

from ..core.displacement import linear_part
from ..core.geometry import TISSUE, gap
from ..core.image import MaskedImage
from ..core.models import RIGID, TransformModel
from ..errors import InputError
from ..options import TransformName
from .intensities import ALIKE, similarity_of
from .matcher import RIVAL, Matcher, Multiresolution, Pairs, apart, centred_starts, distinct
from .search import Gradients, all_rotations
from .stage import Chain, Estimate, Pair, Stage

_START_BONUS = 0.05  # of score, which two answers for a symmetric specimen differ by: a start wins
_CLOSE = 0.05  # poses that score this near the best are refined too
# The score and the lead from which no other scale or second opinion is tried, in 2D and 3D.
_SURE = {2: (0.456, 0.133), 3: (0.0, 0.1)}
FAIR = 0.25, 0.04  # from which a second opinion counts
# Pixels of the finest level. In 3D, the second is enough where a field follows.
MOST_PIXELS = {2: (384**2, 384**2), 3: (128**3, 32**3)}


class Match(NamedTuple):
    matrix: np.ndarray
    score: float
    lead: float  # in score, over the best pose that lies elsewhere
    rivals: Sequence[np.ndarray] = ()  # that pose, if any was tried

    def reaches(self, score: float, lead: float) -> bool:
        return self.score >= score and self.lead >= lead


def model_named(name: str, stage: str) -> TransformModel:
    if name not in get_args(TransformName):
        choices = ", ".join(get_args(TransformName))
        raise InputError(f"{stage}: transform is {name!r}; choose from {choices}")
    return TransformModel[name]


@dataclass
class LinearStage(Stage):
    transform: TransformName = "rigid"
    _: KW_ONLY
    search: bool | None = None
    refine: bool = True
    thorough: ClassVar[bool] = True  # or else a volume is tried only at the scale of its radius

    def __post_init__(self) -> None:
        self.kind = model_named(self.transform, type(self).__name__)

    @property
    def name(self) -> str:
        return f"{type(self).__name__}({self.transform})"

    @abstractmethod
    def matcher(self, dimension: int, exact: bool = True) -> Matcher: ...

    def searcher(self, dimension: int) -> Gradients:
        """What searches where the matcher cannot."""
        return Gradients.of(self.kind, dimension)

    def searches(self, started: bool) -> bool:
        return not started if self.search is None else self.search

    def unmoved(self, pair: Pair, so_far: Chain) -> Chain:
        return so_far.then(np.eye(pair.dimension + 1), self.kind)

    def estimate(self, pair: Pair, so_far: Chain, exact: bool) -> Estimate:
        moving, start = pair.remaining(so_far)
        if not moving.foreground.area:  # the transform so far has taken it out of view
            return Estimate(self.unmoved(pair, so_far))
        found = self.match(pair.fixed, moving, start if so_far.started else None, exact)
        step, *others = np.linalg.solve(start, np.array([found.matrix, *found.rivals]))
        rivals = [linear_part(so_far.transform) @ other for other in others]
        return Estimate(so_far.then(self.kind.project(step), self.kind), rivals)

    @torch.inference_mode()
    def match(
        self, fixed: MaskedImage, moving: MaskedImage, start: np.ndarray | None, exact: bool
    ) -> Match:
        """The best transform between two images with tissue, from any rigid `start`."""
        dimension, search = len(fixed.grid.size), self.searches(start is not None)
        matcher, gradients = self.matcher(dimension, exact), self.searcher(dimension)
        whole = _Search(
            fixed.flattened(), moving.flattened(), start, search, self.refine, self.thorough
        )
        # No other matcher searches all rotations in 3D, or searches without rotating.
        if self.kind < RIGID or (search and dimension == 3):
            return whole.best(gradients, matcher)
        found = whole.best(matcher, matcher)
        if not search or found.reaches(*_SURE[dimension]):
            return found
        # The others see both images whole, where a small part or a shared corner is lost.
        finisher = matcher if isinstance(matcher, Multiresolution) else gradients
        other = whole.best(gradients, finisher)
        before, after = (similarity_of(Pair(fixed, moving), each.matrix) for each in (found, other))
        if not whole.apart(found.matrix, other.matrix):
            return found._replace(rivals=[*found.rivals, *other.rivals])
        if other.reaches(*FAIR) and after >= max(ALIKE, before + 0.1):
            found, other = other, found
        return found._replace(rivals=[*found.rivals, other.matrix])


@dataclass
class _Search:
    """The poses of one pair, at each scale that may be needed."""

    fixed: MaskedImage
    moving: MaskedImage
    start: np.ndarray | None
    search: bool
    refine: bool
    thorough: bool

    def __post_init__(self) -> None:
        self.view = self.fixed.foreground.view(self.fixed.foreground.half_width)
        self.dimension, self._kept = len(self.view.size), dict[tuple[int, float], Pairs]()
        self.apart = partial(apart, view=self.view)

    def best(self, proposer: Matcher, matcher: Matcher) -> Match:
        # The headers of two volumes mean something; those of two pictures seldom do.
        usual = self._zoom(1) if self.start is None and self.dimension == 3 else self.start
        rows, width = list[tuple[np.ndarray, float, float]](), self.view.half_width
        for scale, starts in self._starts(proposer):
            (matrices,), (scores,) = proposer.propose(self._prepared(proposer, scale), starts)
            rows += zip(self._zoom(scale) @ matrices, scores, repeat(scale))
            matrices, scores, scales = map(np.array, zip(*rows, strict=True))
            far = 0 if usual is None else gap(matrices, usual, self.view.centre, TISSUE * width)
            ranks = scores + _START_BONUS / (1 + far / (2 * RIVAL * width))
            best = int(ranks.argmax())
            rival = scores[self.apart(matrices, matrices[best])].max(initial=0)
            searched = starts is None or (proposer.model == RIGID and self.dimension == 3)
            so_far = Match(matrices[best], scores[best], scores[best] - rival)
            if searched and rival > 0 and so_far.reaches(*_SURE[self.dimension]):
                break
        proposed = matrices.copy()
        if self.refine:
            # A proposal of the wrong scale says less of how well it will fit.
            rough = matcher.model > RIGID and matcher is proposer
            count, margin = (6, 0.15) if rough else (3 if self.dimension == 2 else 1, _CLOSE)
            merits = {}
            for k in distinct(matrices, ranks, self.view, count):
                if ranks[k] > ranks[best] - margin:
                    pair, zoom = self._prepared(matcher, scales[k]), self._zoom(scales[k])
                    found = matcher.refine(pair, np.linalg.solve(zoom, matrices[k, None]))
                    merits[k] = found.scores[0] + ranks[k] - rough * scores[k]
                    matrices[k] = zoom @ matcher.balance(pair, found.matrices)[0]
                    scores[k] = found.scores[0] if rough else scores[k]
            best = max(merits, key=merits.__getitem__)
        rivals = self.apart(matrices, matrices[best]) & self.apart(proposed, proposed[best])
        lead = float(scores[best] - scores[rivals].max(initial=0))
        others = matrices[rivals][np.argsort(-scores[rivals])[:1]]
        return Match(matrices[best], float(scores[best]), lead, [*others])

    def _starts(self, proposer: Matcher) -> Iterator[tuple[float, np.ndarray | None]]:
        """Each scale with its starts, or None to search all rotations; the likeliest first."""
        pair = self._prepared(proposer, 1)
        start = self._zoom(1) if self.start is None else self.start
        tries = [start] if self.start is not None else [start, centred_starts(pair)[0, 0]]
        if self.search and isinstance(proposer, Gradients):  # with quarter turns, as its rivals
            square = all_rotations(self.dimension)[0][: 1 if proposer.model < RIGID else None]
            tries = [start, *proposer.starts(pair, (square, start[None, :-1, :-1]))[0]]
        if not self.search or self.start is not None or isinstance(proposer, Multiresolution):
            yield 1, np.array([tries])
        if self.search and proposer.model == RIGID:
            yield 1, None
        elif self.search and proposer.model > RIGID:
            # The radii give the scale only if both show the same extent. A search bears a tenth.
            radii = self.moving.foreground.radius / self.fixed.foreground.radius
            ratio = np.log2(radii).clip(-1, 1)
            steps = sorted(np.linspace(-1, 1, 13 - 2 * self.dimension) - ratio, key=abs)
            steps = steps[1:] if self.thorough or self.dimension == 2 else []
            yield from ((2 ** (ratio + step), None) for step in [0, *steps])

    def _prepared(self, matcher: Matcher, scale: float) -> Pairs:
        if (key := (id(matcher), scale)) not in self._kept:
            images = [self.fixed, self.moving.scaled(1 / scale) if scale != 1 else self.moving]
            first, second = matcher.prepare(images, [matcher.width(images)] * 2)
            self._kept[key] = [(first, second)]
        return self._kept[key]

    def _zoom(self, scale: float) -> np.ndarray:
        return np.diag([*[scale] * self.dimension, 1.0])
