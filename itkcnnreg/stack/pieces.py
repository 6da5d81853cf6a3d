"""Scans with more than one piece of tissue: two sections, or one section that came apart."""

import numpy as np
from scipy import ndimage as ndi

from ..core.foreground import Mask, find_foreground
from ..core.geometry import TISSUE, gap, move
from ..core.models import RIGID
from ..io.series import Series
from .neighbours import dips, near_pairs, shares_of_usual
from .sections import Sections
from .tissue import density, outline_mask

_SIDE = 256  # pixels at most, on which pieces are told apart
_WEAK = 0.85  # of the usual score, on both sides of a section
_LEAST = 0.15  # of the tissue, in the smaller piece
_APART = 0.05  # half-widths of the view by which the pieces have moved


def label_pieces(scan: Series, channel: int | None, side: int) -> np.ndarray:
    """The connected pieces of tissue on a reduced copy of one scan, numbered from 1."""
    image = scan.overview(side)[0]
    found = find_foreground(image, channel)
    return ndi.label(outline_mask(density(image, found, found.dark), found))[0]


def isolate_pieces(sections: Sections) -> None:
    """Confine each such scan to one piece, by which it is then placed, and note why."""
    count = len(sections)
    if count < 3:
        return
    scores = sections.best(near_pairs(count, 1))[1]
    shares = shares_of_usual(scores)
    usual = np.pad(np.maximum(scores / shares, _WEAK * np.quantile(scores, 0.75)), 1, "edge")
    shares = np.pad(dips(scores), 1)
    areas = np.array([sections.foreground(side).area for side in sections.chosen])
    around = np.pad(areas, 1, "reflect")
    doubled = areas > 1.5 * np.maximum(around[2:], around[:-2])
    for k in np.flatnonzero((np.maximum(shares[1:], shares[:-1]) < _WEAK) | doubled).tolist():
        index = sections.chosen[k][0]
        found = sections.foregrounds[index]
        if found.mask or found.fills_frame:
            continue
        if halves := _two_pieces(sections.series.take([index]), found.channel):
            beside = sorted({*range(count)} - {k}, key=lambda j: abs(j - k))[:2]
            if verdict := _compare(sections, k, beside, halves, usual[k : k + 2].min()):
                sections.book.pieces[index] = verdict[0]
                sections.confine(index, halves[verdict[1]])


def _two_pieces(scan: Series, channel: int | None) -> list[Mask]:
    """The parts of the frame that are nearest to each of the two largest, if both are large."""
    labels = label_pieces(scan, channel, _SIDE)
    areas = np.bincount(labels.ravel(), minlength=3)[1:]
    largest = np.argsort(-areas)[:2]
    if areas[largest[1]] <= _LEAST * areas.sum():
        return []
    first, second = (ndi.distance_transform_edt(labels != k + 1) for k in largest)
    return [Mask.of(first < second), Mask.of(second < first)]


def _compare(
    sections: Sections, place: int, beside: list[int], halves: list[Mask], usual: float
) -> tuple[str, int] | None:
    """Match each piece alone with the neighbours: what they are, and the one to go by."""
    chosen, count = sections.chosen, len(beside)
    rows = [(chosen[j], None, None) for j in beside]
    trial = sections.variants([*rows, *((chosen[place], None, half) for half in halves)])
    pairs = np.array([(count + piece, j) for piece in range(2) for j in range(count)])
    found = trial.fit(pairs, trial.best(pairs)[0], RIGID)
    matrices, scores = found.matrices.reshape(2, count, 3, 3), found.scores.reshape(2, count)
    *others, first, second = (trial.foreground(side) for side in trial.chosen)
    areas, whole = np.array([first.area, second.area]), max(each.area for each in others)
    if areas.min() > 0.6 * whole and areas.sum() > 1.5 * whole:
        return ("double", int(scores.sum(1).argmax())) if scores.max() > 0.75 * usual else None

    steady = areas.sum() > 0.7 * whole  # at a tip, everything changes too fast to tell
    # Scores are cosines, so those of the parts add up in squares.
    together = sections.best(np.sort([(place, j) for j in beside], 1))[1]
    fit = (scores > 0.7 * usual * np.sqrt(areas / areas.sum())[:, None]).all()
    better = (np.hypot(*scores) > 1.05 * together).all()
    width = trial.views[0].half_width
    moved = gap(matrices[0], matrices[1], second.centre, TISSUE * second.radius) / width
    # Anatomy that drifts apart asks for opposite moves from the two sides, or ever longer ones.
    moves = np.array([move(np.linalg.solve(*m), second.centre) for m in matrices.swapaxes(0, 1)])
    near, far = moves - second.centre
    agreed = near @ far > 0 and (min(beside) < place < max(beside) or moved[1] < 1.5 * moved[0])
    return ("torn", 0) if fit and better and steady and agreed and moved.min() > _APART else None
