"""The verifier's verdict on each section of a stack, from its joints with those around it."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..core.fields import resampled
from ..core.models import to_linear
from ..stages.evidence import Measures, measure, measure_laid
from ..stages.matcher import to_tensor
from ..stages.stage import Pair
from ..stages.verifier import Verdict, weigh
from ..workers import batches
from .neighbours import NEAR
from .sections import Sections

REASONS = {
    "unrelated": "shares little with its neighbours as it lies; look for damage, the wrong face "
    "or a wrong place in the order, and exclude or place it with finish",
    "offset": "fits its neighbour only in part, as where it is larger, smaller or distorted; "
    "check that joint and the pixel sizes, or try --deformable",
    "rival": "another placement fits nearly as well; check it against its neighbours, and "
    "place it with finish if it is wrong",
    "plane": "fits its plane of the reference volume poorly; look for damage or a wrong z, or "
    "try --transform affine",
    "elsewhere": "another place in the reference volume fits nearly as well; compare the two "
    "in a viewer, or give more sections",
    "double": "holds two sections, and was placed by one of them; give --split, or crop it",
    "torn": "lies in two pieces that moved apart, and was placed by the larger; exclude it with "
    "finish, or mend the image",
}
_BATCH = 24
_CLOSE = 0.2  # the confidence from which a joint that shares too little is looked at more closely
_ENOUGH = 0.9  # the confidence of a joint from which no longer one is tried


def judge_sections(sections: Sections, poses: np.ndarray, leads: np.ndarray) -> list[Verdict]:
    """A section is as sure as its best joint, and as the best across the cut before it.

    So one that is damaged casts no doubt on the next. `leads` is the chance that no other place
    suits each as well.
    """
    count, nothing = len(sections), weigh({})
    own, across = [nothing] * count, [nothing] * count
    for step in range(1, NEAR + 1):
        weak = np.array([[v.confidence < _ENOUGH for v in each] for each in (own, across)])
        firsts = [
            k
            for k in range(count - step)
            if weak[0, [k, k + step]].any() or weak[1, k + 1 : k + step + 1].any()
        ]
        for k, verdict in zip(firsts, _joints(sections, poses, firsts, step), strict=True):
            for verdicts, places in (own, (k, k + step)), (across, range(k + 1, k + step + 1)):
                for place in places:
                    verdicts[place] = max(verdicts[place], verdict, key=_telling)
    for k in range(1, count):
        if across[k].cause == "unrelated" and _CLOSE < across[k].confidence < 0.5:
            found = _closely(sections, poses, k)
            closer = weigh({name: found[name] for name in across[k].measures if name in found})
            for verdicts, place in (across, k), (own, k - 1), (own, k):
                verdicts[place] = max(verdicts[place], closer, key=_telling)
    across[0] = own[0]
    worse = (a if a.confidence < b.confidence else b for a, b in zip(own, across, strict=True))
    return [weigh(v.measures, rival=lead) for v, lead in zip(worse, leads.tolist(), strict=True)]


def _joints(
    sections: Sections, poses: np.ndarray, firsts: list[int], step: int
) -> Iterator[Verdict]:
    views, thumbnails = sections.views, sections.thumbnails()

    def laid(some: list[int]) -> tuple[list[Tensor], list[Tensor], Tensor]:
        matrices = poses[np.add(some, step)] @ np.linalg.inv(poses[some])
        between = to_tensor(matrices, [(views[k], views[k + step]) for k in some], torch.zeros(()))
        return [thumbnails[k] for k in some], [thumbnails[k + step] for k in some], between

    calls = (laid(firsts[part]) for part in batches(len(firsts), _BATCH))
    return map(weigh, chain.from_iterable(sections.workers(_measure, calls)))


def _measure(fixed: list[Tensor], moving: list[Tensor], matrices: Tensor) -> list[Measures]:
    return measure_laid(
        torch.stack(fixed).float(), resampled(torch.stack(moving).float(), matrices)
    )


def _closely(sections: Sections, poses: np.ndarray, second: int) -> Measures:
    """The joint before a section, on a window that its tissue fills and so with more tiles."""
    pair = Pair(sections.image(second - 1), sections.image(second))
    matrix = poses[second] @ np.linalg.inv(poses[second - 1])
    return measure(pair, to_linear(matrix, pair.fixed.grid.centre), [])


def _telling(verdict: Verdict) -> tuple[bool, float]:
    """Of joints that leave a doubt, the one whose tiles are matched best says the most."""
    return verdict.confidence >= _ENOUGH, verdict.measures.get("fitted", -np.inf)
