"""The runner-up poses of each section, which a report page offers."""

import numpy as np

from ..core.displacement import linear_part
from ..core.geometry import TISSUE, gap
from ..io.matches import MatchBook
from ..io.record import Record

_MOST = 3
_APART = 0.15  # of the tissue's half-width


def runners_up(record: Record, book: MatchBook) -> list[list[np.ndarray]]:
    """The best other places that a section's matches with its two neighbours gave it."""
    poses, (*centre, reach) = [*map(linear_part, record.transforms)], record.focus
    places = {k: n for n, k in enumerate(k for k in record.order if record.sections[k].usable)}
    offers: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in poses]
    for (a, b), (matrices, scores) in book.proposals.items():
        if abs(places.get(a[0], np.inf) - places.get(b[0], -np.inf)) == 1:
            first, second = (book.to_scan(side, record.sections[side[0]].grid) for side in (a, b))
            matrices = second @ matrices @ np.linalg.inv(first)
            offers[b[0]].append((matrices @ poses[a[0]], scores))
            offers[a[0]].append((np.linalg.solve(matrices, poses[b[0]]), scores))
    found: list[list[np.ndarray]] = [[] for _ in poses]
    for pose, offered, kept in zip(poses, offers, found, strict=True):
        if offered:
            matrices, scores = map(np.concatenate, zip(*offered, strict=True))
            steps = np.linalg.solve(pose, [pose, *matrices[np.argsort(-scores)]])
            near = gap(steps[:, None], steps, np.array(centre), TISSUE * reach) < _APART * reach
            signs = np.linalg.det(steps) > 0
            firsts = np.flatnonzero(~np.tril(near & (signs[:, None] == signs), -1).any(1))
            kept += [*pose @ steps[firsts[1 : _MOST + 1]]]
    return found
