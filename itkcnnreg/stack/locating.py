"""Where a few key sections lie in a reference volume, and whether they lie in it at all."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage as ndi
from torch import Tensor

from ..core.filters import blur
from ..core.geometry import angle_of, rigid
from ..core.models import RIGID, TransformModel
from .slicing import Cuts, Volume, correlate, refine, search, shrunk, similarity

_SHRUNK = 1.25  # the most by which sections differ from the thickness that they are said to have
_EXACT = 0.04  # a stated pixel size that is this near is tried as it is
_TIED, _RIVAL = 0.96, 0.88  # of the best score: as good, and near enough to raise a doubt
_FAIR, _GOOD = 0.25, 0.5  # scores of a match
# Detail shared within the outline, for a match and for one without doubt. Unrelated specimens
# reach 0.07, a wrong tilt 0.08, and a stain in its place on an atlas 0.11 to 0.2.
_INNER, _AMPLE = 0.085, 0.1
_ASIDE = (4, 0), (-4, 0), (0, 4), (0, -4), (3, 3), (-3, 3), (3, -3), (-3, -3)  # pixels of 64
_ALIKE = 0.7  # the similarity of the two ends of a stack that counts as thin
_SPANS = 0.82, 0.68, 1, 0.56, 0.46  # of the volume's longest axis, by the widest section
_SIMILARITY = TransformModel.similarity


class Located(NamedTuple):
    cuts: Cuts
    mirrored: bool  # whether the volume's mirror image fits as well
    lead: float  # the chance that no other place does


def locate(
    volume: Volume,
    patches: Tensor,
    depths: np.ndarray,
    width: float,
    thickness: float | None,
    stated: bool,
    model: TransformModel,
) -> Located | None:
    """None if the volume does not match.

    `width`, the patches' half-width, and any `thickness` of a plane are in the sections' units.
    `stated` says that those are the volume's too.
    """
    span, ends = np.ptp(depths) or 1, shrunk(patches[[0, -1]], 24).split(1)
    thin = thickness * span < width / 2 if thickness else similarity(*ends) > _ALIKE
    thin, least = thin or len(patches) < 6, width / span / (100 if thin else 3)
    ranked, found = list[Cuts](), None
    for tries, zoom in enumerate(_zooms(volume, width, stated), 1):
        pitch = zoom * (thickness or 0)
        pitches = (pitch / _SHRUNK, pitch * _SHRUNK) if pitch else (zoom * least, np.inf)
        ranked += _candidates(volume, patches, depths, zoom * width, pitches, model, thin)
        ranked = _distinct(ranked, len(ranked))
        chosen, score = _weighed(volume, ranked), ranked[0].score
        # An outline alone may fit by luck, but then it does so poorly or in several places.
        inner = _inner_similarity(volume, patches, chosen.cuts) if score > _FAIR else 0.0
        if inner > _AMPLE or (chosen.lead == 1 and not thin and score > _GOOD):
            found = chosen
        else:
            found = chosen._replace(lead=0.4) if inner > _INNER else None
        if found and (found.lead == 1 or tries > 2):
            break
    if not found:
        return None
    best = found.cuts
    if stated and abs(np.log(zoom := best.width / width)) < _EXACT:
        start = replace(best, maps=best.maps @ np.diag([1 / zoom, 1 / zoom, 1]))
        start = start.with_pitch(thickness or best.pitch)
        (exact,), _ = refine(volume, shrunk(patches, 64), [start], 6, RIGID, RIGID)
        return found._replace(cuts=exact) if exact.score > _TIED * best.score else found
    return found


def _weighed(volume: Volume, ranked: list[Cuts]) -> Located:
    """The best against its rivals. Where its mirror image ties, the right-handed one is taken."""
    if not np.ptp(ranked[0].depths):  # one plane has no handedness
        ranked = [each.with_pitch(0.0) for each in ranked]
        ranked = [replace(c, axes=c.axes * [1, 1, np.linalg.det(c.axes).round()]) for c in ranked]
    best, rivals = ranked[0], [each for each in ranked[1:] if each.score > _RIVAL * ranked[0].score]
    same = [best, *[each for each in rivals if _mirrors(volume, best, each)][:1]]
    alone = all(min(each.apart(other) for other in same) < 0.25 for each in rivals)
    if tied := len(same) > 1 and same[1].score > _TIED * best.score:
        best = max(same, key=lambda cuts: np.linalg.det(cuts.axes).round())
    return Located(best, bool(tied), 1.0 if alone else 0.4)


def _inner_similarity(volume: Volume, patches: Tensor, cuts: Cuts) -> float:
    """Of the edges well inside the sections' outlines, less what it is a little to one side.

    Layers that run along an outline are alike in any two specimens, and stay so when shifted.
    """
    patches, masks = shrunk(patches, 64), []
    for values in blur(patches[:, :1], 1)[:, 0].relu().numpy():
        tissue = ndi.binary_fill_holes(values * values.sum() > 0.3 * np.square(values).sum())
        masks.append(ndi.distance_transform_edt(tissue) > len(values) / 16)
    planes, inner = volume.planes(cuts.matrices, len(values)), torch.from_numpy(np.array(masks))
    own, *aside = (
        similarity(patches, planes.roll(d, (2, 3)), inner[:, None]) for d in ((0, 0), *_ASIDE)
    )
    return own - float(np.mean(aside))


def shifted(volume: Volume, patches: Tensor, cuts: Cuts, turns: np.ndarray) -> Cuts:
    """Each patch at its best shift in its plane, and under the best of `turns`."""
    wider, side = replace(cuts, maps=cuts.maps @ np.diag([1.5, 1.5, 1])), 24
    planes, moves = volume.planes(wider.matrices, side * 3 // 2), []
    for plane, patch in zip(planes.split(1), shrunk(patches, side).split(1), strict=True):
        ((heights,),), ((shifts,),) = correlate(plane, patch, turns)
        moves.append(rigid(0, shifts[heights.argmax()] * 2 / side) @ turns[heights.argmax()])
    return replace(cuts, maps=cuts.maps @ moves)


def between(
    matrices: np.ndarray, known: np.ndarray, centres: np.ndarray, model: TransformModel
) -> np.ndarray:
    """A matrix that acts near each centre, from those at the rising places `known`."""
    at = np.interp(np.arange(len(centres)), known, np.arange(len(known)))
    before, nearest, after = (
        matrices[step(at).astype(int)] for step in (np.floor, np.rint, np.ceil)
    )
    blended = before + at[:, None, None] % 1 * (after - before)
    turned = np.abs(angle_of(np.linalg.solve(before, after))) > np.pi / 4
    blended = np.where(turned[:, None, None], nearest, blended)
    return model.project(blended @ rigid(0, centres)) @ rigid(0, -centres)


def _zooms(volume: Volume, width: float, stated: bool) -> Iterator[float]:
    """The likeliest first. A search bears over a tenth, and a section is seldom the longest cut."""
    tried = [1.0, 1.22, 1 / 1.22] * stated
    yield from tried
    for zoom in 1.22 * volume.found.radius / width * np.array(_SPANS):
        if all(abs(np.log(zoom / other)) > 0.12 for other in tried):
            yield float(zoom)


def _candidates(
    volume: Volume,
    patches: Tensor,
    depths: np.ndarray,
    width: float,
    pitches: tuple[float, float],
    model: TransformModel,
    thin: bool,
) -> list[Cuts]:
    """The best few places, as ever fewer go on to ever finer patches.

    A `thin` stack shows little of the volume, so it is sought more thoroughly.
    """
    shares = np.array([0, 1] if thin else [0.18, 0.5, 0.82])
    first = np.unique(np.rint(shares * (len(patches) - 1)).astype(int))
    counts, steps = ((48, 12, 5), 10) if thin else ((12, 4, 3), 8)
    found = search(volume, patches[first], depths[first], width, pitches, counts[0], thin)
    found = refine(volume, shrunk(patches[first], 24), found, steps, RIGID, _SIMILARITY)[0]
    found, turns = _distinct(found, counts[1]), rigid(np.radians([-12, 0, 12]))
    for k, cuts in enumerate(found if len(first) < len(patches) else ()):
        maps = between(cuts.maps, first, np.zeros((len(patches), 2)), _SIMILARITY)
        found[k] = shifted(volume, patches, replace(cuts, depths=depths, maps=maps), turns)
    found = refine(volume, shrunk(patches, 32), found, steps, RIGID, _SIMILARITY)[0]
    found = _distinct(found, counts[2])
    found = [each for each in found if each.score >= 0.8 * abs(found[0].score)] or found[:1]
    return refine(volume, shrunk(patches, 64), found, steps, RIGID, max(model, _SIMILARITY))[0]


def _distinct(found: list[Cuts], count: int) -> list[Cuts]:
    kept: list[Cuts] = []
    for cuts in sorted(found, key=lambda each: -each.score):
        kept += [cuts] * all(cuts.apart(other) > 0.15 for other in kept)
    return kept[:count]


def _mirrors(volume: Volume, best: Cuts, other: Cuts) -> bool:
    """Whether the other is the same place with left and right exchanged."""
    axes = other.axes.T @ best.axes
    facing = np.linalg.det(axes) if np.ptp(best.depths) else axes[2, 2]
    planes = (volume.planes(each.matrices, 24) for each in (best, other))
    return bool(facing < 0) and similarity(*planes) > 0.6
