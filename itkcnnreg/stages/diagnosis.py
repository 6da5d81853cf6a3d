"""Why a pair's result is in doubt, and what to do next."""

import numpy as np
import SimpleITK as sitk

from ..core.displacement import linear_part
from ..core.geometry import affine
from ..core.models import TransformModel
from .learned import Learned
from .stage import Chain, Pair
from .verifier import Verdict, judge

_REASONS = {
    "overlap": "the images overlap too little under this transform, or their masks are too small; "
    "check their origins and masks",
    "unrelated": "the images look unrelated, or share too little detail; check the files and the "
    "channel, or give landmarks",
    "repeats": "the pattern repeats, and fits as well at another shift; give a start with "
    "--initial and --no-search, or landmarks, and check the overlay",
    "rival": "another pose fits as well or better, as in a symmetric specimen or unrelated "
    "images; check the overlay, then give landmarks, or --initial with --no-search",
    "mirror": "the mirror image fits better; check whether a section lies face down or a header "
    "swaps left and right, and flip one image",
    "pieces": "two pieces moved separately; register each with --fixed-mask",
    "offset": "parts of the images lie about {offset:.0%} of the tissue's width from their best "
    "match; try --transform affine or --deformable",
    "scale": "the moving image is about {factor:.2f} times {way} than this transform allows; check "
    "the pixel sizes, or use --transform similarity",
    "stretch": "one image is about {stretch:.2f} times longer along one axis than this transform "
    "allows; check the pixel sizes and slice thickness, or use --transform affine",
    "elsewhere": "another pose fits better; register again with the default method and its search",
    "field": "the field moves tissue where the images do not bear it out; look at the support map, "
    "then mask what only one image shows or raise --stiffness",
}
_SCALED = 0.07  # the log of a scale that is worth naming
_FOLLOWED = 0.06  # of the width: an offset that tiles measure in full
_TIED = 0.1  # a lead that is none
_LITTLE = 0.1  # of the tissue, in an overlap or a mask


class _Quick(Learned):
    """A cause is not worth many times what the registration cost."""

    thorough = False


def diagnose(pair: Pair, transform: sitk.Transform, verdict: Verdict) -> str:
    """Where the pose itself is in doubt, this searches for a scale or a mirror that mends it."""
    cause, pose = verdict.cause, linear_part(transform)
    growth, centre = verdict.measures.get("growth", 0.0), pair.fixed.grid.centre
    if _repeats(verdict):
        return _REASONS["repeats"]
    if not transform.IsLinear() and judge(pair, TransformModel.affine.to_itk(pose, centre)).ok:
        return _REASONS["field"]
    # Tiles that have settled in a pose with no rival have measured what is amiss.
    held = cause == "offset" and verdict.measures["offset"] < _FOLLOWED
    held = held and min(v for name, v in verdict.chances.items() if name != cause) > 0.7
    if not (held or cause in ("field", "overlap")):
        signs = np.diag([-1, 1, 1][: pair.dimension])
        mirrored = Chain(centre).then(pose @ affine(signs, centre - signs @ centre))
        least = max(2 * verdict.confidence, 0.5)
        for stage, start in (_Quick("similarity"), Chain(centre)), (_Quick(), mirrored):
            found, rivals = stage.estimate(pair, start, exact=False)
            other = judge(pair, found.transform, [*rivals, pose])
            if _repeats(other):
                return _REASONS["repeats"]
            if other.confidence > least:
                least, change = (
                    other.confidence,
                    np.linalg.solve(pose, linear_part(found.transform)),
                )
                growth = np.log(abs(np.linalg.det(change))) / pair.dimension
                if np.linalg.det(change) < 0:
                    cause = "mirror"
                elif abs(growth) > _SCALED:
                    cause = "scale"
                elif cause != "offset" and (cause != "pieces" or other.confidence > 0.9):
                    cause = "elsewhere"
                if cause == "scale" or other.confidence > 0.9:
                    break
    uneven = verdict.measures.get("uneven", 0.0)
    if cause == "offset" and uneven > max(2 * _SCALED, 1.5 * abs(growth)):
        cause = "stretch"
    if cause == "offset" and abs(growth) > _SCALED:
        cause = "scale"
    if cause in ("unrelated", "rival") and _overlap(pair, pose) < _LITTLE:
        cause = "overlap"
    sizes = {"factor": np.exp(abs(growth)), "way": "larger" if growth > 0 else "smaller"}
    return _REASONS[cause].format(**verdict.measures, **sizes, stretch=np.exp(uneven))


def _repeats(verdict: Verdict) -> bool:
    """Whether the images match well, and as well at another shift."""
    sound = min(verdict.chances.get(cause, 0) for cause in ("unrelated", "offset")) > 0.9
    return sound and abs(verdict.measures["shifts"]) < _TIED


def _overlap(pair: Pair, pose: np.ndarray) -> float:
    """The greater share of either image that lies on the other, where both count."""
    shares = []
    for one, other, matrix in (
        (pair.fixed, pair.moving, pose),
        (pair.moving, pair.fixed, np.linalg.inv(pose)),
    ):
        grid = one.grid.resized((32,) * pair.dimension)
        own, seen = one.resampled(grid), other.resampled(grid, matrix)
        shares.append(float((own.maps[:, -1] * seen.maps[:, -1]).mean()))
    return max(shares)
