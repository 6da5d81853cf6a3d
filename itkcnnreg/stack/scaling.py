"""Sections of another size or shape: a change of magnification, and each one's own shrinkage.

Both are told from anatomy as placement is. A specimen tapers smoothly, a rescan is one lasting
step, and a section shrinks independently of the next.
"""

import numpy as np
from scipy import ndimage as ndi

from ..core.geometry import TISSUE
from ..core.models import RIGID, TransformModel
from .neighbours import DIP, dips, near_pairs, shares_of_usual
from .sections import Sections
from .shape import independent_parts

_STEP = 0.075  # the log of the least change of magnification, and of the most that counts as none
_CLEAR, _AROUND = 4.0, 6  # times the scatter of this many joints on either side
_LASTING = 3  # sections on either side
_FAR = 0.27  # the log of a scale from which refinement reaches those that it does not from 1
_TAPER = 0.004  # anatomy's usual change of shape at a joint, in half-widths of the view
_MOST = 0.3  # the log of the greatest stretch that is believed
_SIMILARITY = TransformModel.similarity


def undo_rescans(sections: Sections, reference: int | None) -> None:
    """Bring every run of sections to the scale that most have, or that the `reference` has."""
    if len(sections) < 2 * _LASTING or not (steps := _steps_in_scale(sections)):
        return
    levels, runs = (
        [0.0],
        np.searchsorted(sections.indices[list(steps)], np.arange(len(sections.series))),
    )
    for step in steps.values():  # one that comes back to an earlier level takes that exactly
        nearest = min(levels, key=lambda level: abs(level - levels[-1] - step))
        back = abs(nearest - levels[-1] - step) < _STEP / 1.5
        levels.append(nearest if back else levels[-1] + step)
    own = np.take(levels, runs)
    values, counts = np.unique(own[sections.indices], return_counts=True)
    own -= values[counts.argmax()] if reference is None else own[reference]
    sections.book.rescans = {k: float(np.exp(each)) for k, each in enumerate(own) if each}
    sections.restretch({k: factor * np.eye(2) for k, factor in sections.book.rescans.items()})


def _steps_in_scale(sections: Sections) -> dict[int, float]:
    """The log of each clear, lasting step, by the section before it."""
    joints = near_pairs(len(sections), 1)
    spans = np.diff(sections.planes)
    scores = sections.best(joints)[1]
    shares, usuals = dips(scores), scores / shares_of_usual(scores)
    growths = _growths(sections)
    taper = ndi.median_filter(growths, 7, mode="mirror")
    sudden = np.abs(growths - taper) > _STEP
    inner = (joints[:, 1] >= _LASTING) & (joints[:, 1] <= len(sections) - _LASTING)
    suspects = np.flatnonzero(inner & ((shares < DIP) | (sudden & (shares < 0.97))))
    if len(suspects):  # Where one damaged section is the cause, a pair that skips it does better.
        skipping = (sections.best(joints[suspects] + ends)[1] for ends in ((-1, 0), (0, 1)))
        suspects = suspects[
            np.maximum(*skipping) < np.maximum(1.1 * scores, 0.75 * usuals)[suspects]
        ]
    if not len(suspects):
        return {}
    sizes, fitted = _sizes(sections, joints[suspects])
    steps, clear, known = {}, list[float](), np.full(len(joints), np.nan)
    known[suspects] = sizes
    for k, size, score in zip(suspects.tolist(), sizes, fitted, strict=True):
        if score < (usual := usuals[k]) and shares[k] < 0.75:
            matrix, other = _searched(sections, k, [growths[k], -_FAR, _FAR], _SIMILARITY)
            size, score = (_strains(matrix[None])[0, 0], other) if other > score else (size, score)
        if abs(size - taper[k]) < 0.8 * _STEP or score < DIP * usual:
            continue
        near = np.setdiff1d(np.arange(k - _AROUND, k + _AROUND + 1).clip(0, len(joints) - 1), k)
        if len(new := near[np.isnan(known[near])]):
            known[new] = _sizes(sections, joints[new])[0]
        rates = known[near] / spans[near]
        trend = np.median(rates[np.abs(near - k) <= _LASTING])
        step, rest = size - trend * spans[k], (rates - trend) * spans[near]
        # The largest may be another rescan, or damage.
        scatter = np.sqrt(np.mean(np.sort(np.square(rates - np.median(rates)))[:-1])) * spans[k]
        # It must still be there between sections that lie further from the joint.
        wider = step + np.array([rest[np.abs(near - k) <= n].sum() for n in range(_LASTING)])
        left = (wider * np.sign(step)).min()
        least = max(_STEP, _CLEAR * scatter, abs(trend) * spans[k])
        if min(abs(step), left / 0.7) > _STEP:
            steps[k] = float(np.median(wider))
            clear += [steps[k]] * bool(min(abs(step), left / 0.7) > least)
    # The way back from a clear step need not be clear itself.
    back = {k for k, step in steps.items() if any(abs(step + each) < _STEP / 1.5 for each in clear)}
    return {k: step for k, step in steps.items() if step in clear or k in back}


def _sizes(sections: Sections, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of how much larger the second of each pair is, and the score at that scale."""
    found = sections.fit(pairs, sections.best(pairs)[0], _SIMILARITY)
    return np.log(np.linalg.det(found.matrices)) / 2, found.scores


def _growths(sections: Sections) -> np.ndarray:
    return np.diff(np.log([sections.foreground(side).radius for side in sections.chosen]))


def _searched(
    sections: Sections, joint: int, sizes: list[float], model: TransformModel
) -> tuple[np.ndarray, float]:
    """The linear part (2, 2) and the score of a joint's best match, searched at these log sizes."""
    (first, second), scales = sections.chosen[joint : joint + 2], np.exp(sizes)
    rows = [(second, scale * np.eye(2), None) for scale in scales]
    trial = sections.variants([(first, None, None), *rows])
    pairs = np.array([(0, k + 1) for k in range(len(rows))])
    matrices, scores, _ = trial.fit(pairs, trial.best(pairs)[0], model)
    return scales[scores.argmax()] * matrices[scores.argmax(), :2, :2], scores.max()


def undo_stretches(sections: Sections, model: TransformModel) -> None:
    """Take from each section the part of its size and shape that its neighbours do not share."""
    joints = near_pairs(len(sections), 1)
    found = sections.fit(joints, sections.best(joints)[0], model)
    matches, growths = found.matrices[:, :2, :2], _growths(sections)
    for k in np.flatnonzero((shares_of_usual(found.scores) < 0.8) & (np.abs(growths) > _FAR / 2)):
        matrix, score = _searched(sections, k, [growths[k]], model)
        if score > found.scores[k]:
            matches[k], found.scores[k] = matrix, score
    believed = (shares_of_usual(found.scores) > 0.6) & (
        np.abs(_strains(matches)).max(1) < 2 * _MOST
    )
    spans = np.diff(sections.planes)
    odds = (1 - found.scores.clip(0.02, 0.98)) / found.scores.clip(0.02, 0.98)
    looseness = np.where(believed, spans * (odds / np.median(odds)).clip(0.5, 5) ** 2, np.inf)
    headings = [np.eye(2)]  # stretches are compared along the axes of the first section
    for rotation in RIGID.project(found.matrices)[:, :2, :2]:
        headings.append(rotation @ headings[-1])
    turned = np.array(headings)
    matches = turned[1:].mT @ matches @ turned[:-1]
    own = np.zeros((len(sections), 3))
    for _ in range(2):  # stretches do not quite add up, so measure again what they leave
        stretches = _stretches(own)
        left = _strains(np.linalg.solve(stretches[1:], matches @ stretches[:-1]))
        steps = (left + np.diff(own, axis=0)) * TISSUE
        for part in [slice(0, 1), slice(1, 3)][: 1 + (model > _SIMILARITY)]:
            own[:, part] = independent_parts(steps[:, part], looseness, _TAPER) / TISSUE
        own = own.clip(-_MOST, _MOST)
    stretches, changed = turned @ _stretches(own) @ turned.mT, {}
    for side, stretch, strain in zip(sections.chosen, stretches, own, strict=True):
        if np.abs(strain).max() > 1e-3:
            shown = sections.to_scan(side)[:2, :2]
            before = sections.book.stretches.get(side[0], np.eye(2))
            changed[side[0]] = shown @ stretch @ np.linalg.inv(shown) @ before
    sections.adjust(changed)


def _strains(matrices: np.ndarray) -> np.ndarray:
    """(n, 3): the log of each one's scale, and of its stretch along x and along a diagonal."""
    values, axes = np.linalg.eigh(matrices.mT @ matrices)
    (a, b), (_, d) = np.moveaxis(axes * np.log(values)[:, None] / 2 @ axes.mT, 0, -1)
    return np.c_[(a + d) / 2, (a - d) / 2, b]


def _stretches(strains: np.ndarray) -> np.ndarray:
    """The symmetric matrices that have these `_strains`."""
    size, along, across = strains.T
    logs = np.c_[size + along, across, across, size - along]
    values, axes = np.linalg.eigh(logs.reshape(-1, 2, 2))
    return axes * np.exp(values)[:, None] @ axes.mT
