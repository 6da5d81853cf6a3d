"""The probability that a finished transform is right, for pairs, joints and frames alike.

Each way of being wrong has a logistic model of the chance that it is absent. The confidence is the
product of those chances, and the smallest names the cause.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy.special import expit

from .evidence import Measures, measure
from .stage import Pair

# For each cause, the intercept and each measure's weight, as benchmarks/calibrate.py prints them.
CAUSES: dict[str, tuple[float, dict[str, float]]] = {
    "unrelated": (-3.57, {"related": 2.43}),
    "rival": (-0.55, {"lead": 3.6}),
    "offset": (6.95, {"sure_offset": -52.25, "fitted": -0.25}),
    "mirror": (5.69, {"sure_mirror": -8.01}),
    "pieces": (6.39, {"pieces": -69.58}),
    "field": (5.42, {"astray": -55.87, "spoilt": -9.79}),
}


class Verdict(NamedTuple):
    chances: dict[str, float]  # that each cause is absent
    measures: Measures

    @property
    def confidence(self) -> float:
        return math.prod(self.chances.values())

    @property
    def ok(self) -> bool:
        return self.confidence >= 0.5

    @property
    def cause(self) -> str:
        """The likeliest. Between unrelated images, the other measures mean nothing."""
        if self.chances.get("unrelated", 1) < 0.5:
            return "unrelated"
        return min(self.chances, key=self.chances.__getitem__)


def weigh(measures: Measures, **known: float) -> Verdict:
    """Causes whose first measure was not taken are left out; `known` gives the chances of some."""
    chances = {
        cause: float(expit(bias + sum(w * measures.get(name, 0) for name, w in weights.items())))
        for cause, (bias, weights) in CAUSES.items()
        if next(iter(weights)) in measures
    }
    return Verdict((chances | known) if measures else {"overlap": 0.0}, measures)


def judge(pair: Pair, transform: sitk.Transform, rivals: Sequence[np.ndarray] = ()) -> Verdict:
    """`rivals` are the matrices of other poses that a search found."""
    return weigh({} if pair.blank else measure(pair, transform, rivals))
