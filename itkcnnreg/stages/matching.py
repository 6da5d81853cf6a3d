"""The interface that every rigid method offers to `register` and to the stack solvers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from ..core.geometry import View, rigid
from .window import Window


class Viewed(Protocol):
    @property
    def view(self) -> View: ...


Prepared = TypeVar("Prepared", bound=Viewed)


class Proposals(NamedTuple):
    """Rough answers for n pairs, k for each. Matrices map fixed to moving physical points."""

    matrices: np.ndarray  # (n, k, 3, 3)
    scores: np.ndarray  # (n, k): 0 is no likeness and 1 is the same image


class Matches(NamedTuple):
    """Precise answers for n pairs.

    `information` is the inverse covariance, up to a factor, of a small turn about the centre of the
    fixed view and a shift along its axes, in half-widths.
    """

    matrices: np.ndarray  # (n, 3, 3)
    scores: np.ndarray  # (n,): on the scale of the proposals' scores
    information: np.ndarray  # (n, 3, 3)

    @classmethod
    def by_score(cls, matrices: np.ndarray, scores: np.ndarray) -> "Matches":
        """For methods that know no more of their precision than how well the images agree."""
        odds = scores.clip(0.02, 0.98) / (1 - scores.clip(0.02, 0.98))
        return cls(matrices, scores, odds[:, None, None] * np.diag([0.36, 1, 1]))


class Match(NamedTuple):
    """The answer for a lone pair."""

    matrix: np.ndarray
    score: float
    lead: float  # over the best pose that lies elsewhere

    @property
    def confidence(self) -> float:
        """One half where the answer barely leads its rival, or is itself a poor likeness."""
        doubts = max(self.lead, 0) / 0.04, (max(self.score, 0) / 0.25) ** 2
        return float(1 - 0.5 ** min(doubts))


class Method(Protocol[Prepared]):
    def prepare(self, windows: Sequence[Window]) -> list[Prepared]:
        """Do the work that each image needs once, and keep nothing of full size."""

    def propose(
        self, pairs: Sequence[tuple[Prepared, Prepared]], starts: np.ndarray | None = None
    ) -> Proposals:
        """Search each (fixed, moving) pair at all angles, or only near `starts` (n, k, 3, 3)."""

    def refine(self, pairs: Sequence[tuple[Prepared, Prepared]], starts: np.ndarray) -> Matches:
        """Improve one proposal for each pair."""

    def likeness(
        self, pairs: Sequence[tuple[Prepared, Prepared]], starts: np.ndarray
    ) -> np.ndarray:
        """How well each pair agrees near its start, in the finest detail that the method sees."""
        return self.refine(pairs, starts).scores

    def balance(self, pairs: Sequence[tuple[Prepared, Prepared]], starts: np.ndarray) -> np.ndarray:
        """Refined matrices that suit distorted pairs as a whole. Stacks gain nothing from this."""
        return starts


def centred_starts(pairs: Sequence[tuple[Viewed, Viewed]], angles: int) -> np.ndarray:
    """Matrices (n, angles, 3, 3) that put tissue on tissue at evenly spaced turns, from none."""
    turns = rigid(np.arange(angles) * 2 * np.pi / angles)
    return np.stack([rigid(0, b.view.centre) @ turns @ rigid(0, -a.view.centre) for a, b in pairs])
