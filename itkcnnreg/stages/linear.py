"""What the linear stages share: search, choose among the poses found, and refine the best."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, get_args

import numpy as np
import torch

from ..core.image import MaskedImage
from ..core.models import TransformModel
from ..errors import InputError
from ..options import TransformName
from .matcher import Matcher, apart, centred_starts, distinct
from .search import Gradients
from .stage import Chain, Estimate, Pair, Stage

_START_BONUS = 0.03  # of score, which two answers for a symmetric specimen differ by: a start wins
_CLOSE, _TRIED = 0.05, 3  # poses that score this near the best are refined too, up to so many
# Pixels of the finest level. In 3D, the second is enough where a field follows.
MOST_PIXELS = {2: (384**2, 384**2), 3: (128**3, 32**3)}


class Match(NamedTuple):
    matrix: np.ndarray
    score: float
    rival: float | None  # the score of the best pose that lies elsewhere, if any was tried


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

    def __post_init__(self) -> None:
        self.kind = model_named(self.transform, type(self).__name__)

    @property
    def name(self) -> str:
        return f"{type(self).__name__}({self.transform})"

    @abstractmethod
    def matcher(self, dimension: int, exact: bool = True) -> Matcher: ...

    def searches(self, started: bool) -> bool:
        return not started if self.search is None else self.search

    def unmoved(self, pair: Pair, so_far: Chain) -> Chain:
        return so_far.then(np.eye(pair.dimension + 1), self.kind)

    def estimate(self, pair: Pair, so_far: Chain, exact: bool) -> Estimate:
        moving, start = pair.remaining(so_far)
        if not moving.foreground.area:  # the transform so far has taken it out of view
            return Estimate(self.unmoved(pair, so_far), 0.0)
        found = self.match(pair.fixed, moving, start if so_far.started else None, exact)
        step = self.kind.project(np.linalg.solve(start, found.matrix))
        return Estimate(so_far.then(step, self.kind), *found[1:])

    @torch.inference_mode()
    def match(
        self, fixed: MaskedImage, moving: MaskedImage, start: np.ndarray | None, exact: bool
    ) -> Match:
        """The best transform between two images with tissue, from any rigid `start`."""
        images, dimension = [fixed, moving], len(fixed.grid.size)
        search, unmoved = self.searches(start is not None), np.eye(dimension + 1)
        matcher = proposer = self.matcher(dimension, exact)
        pair = rough = [_prepared(matcher, images)]
        # No other matcher searches all rotations in 3D, or searches without rotating.
        shifts = self.kind == TransformModel.translation
        if (shifts or (search and dimension == 3)) and type(matcher) is not Gradients:
            proposer = Gradients.of(self.kind, dimension, 0)
            rough = [_prepared(proposer, images)]

        tries = [unmoved if start is None else start]  # as the headers lay them
        if start is None:
            tries.append(centred_starts(rough)[0, 0])
        found = (
            [proposer.propose(rough, np.array([tries]))]
            if start is not None or not search or dimension == 3
            else []
        )
        if search and shifts:
            assert isinstance(proposer, Gradients)
            found.append(
                proposer.propose(rough, proposer.shifts(rough[0][0], rough[0][1], tries[0])[None])
            )
        elif search:
            found.append(proposer.propose(rough))
        matrices, scores = (np.concatenate(part, 1)[0] for part in zip(*found, strict=True))

        view = rough[0][0].view
        ranks = scores.copy()
        if start is not None or dimension == 3:
            ranks += _START_BONUS * ~apart(matrices, tries[0], view)
        best = int(ranks.argmax())
        matrix = matrices[best]
        if self.refine:
            tried = [
                *dict.fromkeys(distinct(matrices, ranks, view, _TRIED if dimension == 2 else 1))
            ]
            tried = [k for k in tried if ranks[k] > ranks[best] - _CLOSE]
            matches = matcher.refine(pair * len(tried), matrices[tried])
            winner = int((matches.scores + ranks[tried]).argmax())
            best, matrix = tried[winner], matcher.balance(pair, matches.matrices[winner, None])[0]
        rival = float(scores[apart(matrices, matrices[best], view)].max(initial=0))
        return Match(matrix, float(scores[best]), rival if len(scores) > 1 else None)


def _prepared(matcher: Matcher, images: list[MaskedImage]) -> tuple:
    return tuple(matcher.prepare(images, [matcher.width(images)] * 2))
