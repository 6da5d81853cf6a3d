"""Sections that lie face down, whose mirror images match their neighbours better."""

import numpy as np

from ..core.geometry import angle_of
from .neighbours import DIP, NEAR, near_pairs, shares_of_usual
from .sections import Sections

_NOISE = 0.03  # differences of similarity that a symmetric specimen shows by chance
_SWITCH, _EACH = 0.1, 0.005  # the cost of a change of face, and of each section turned


def looks_symmetric(sections: Sections) -> bool:
    """Whether a few good sections match their neighbours nearly as well face down."""
    thirds = np.array_split(near_pairs(len(sections), 1), min(len(sections) - 1, 3))
    pairs = np.array([joints[sections.best(joints)[1].argmax()] for joints in thirds])
    both = sections.showing(sections.chosen + [(k, int(not side)) for k, side in sections.chosen])

    def losses(some: np.ndarray) -> np.ndarray:
        return np.abs(_mirror_gains(both, some))

    (middle,) = losses(pairs[[len(pairs) // 2]])  # which mostly settles it
    return bool((middle if abs(middle / _SWITCH - 1) > 0.5 else np.median(losses(pairs))) < _SWITCH)


def _mirror_gains(both: Sections, pairs: np.ndarray) -> np.ndarray:
    """In similarity, if the second of each pair is turned over. `both` shows all and then those."""
    crossed = pairs + np.array([0, len(both) // 2])
    return np.subtract(*both.similarity(np.r_[crossed, pairs]).reshape(2, -1))


def turn_face_up(sections: Sections) -> Sections:
    """Mirror the sections that clearly match their neighbours better that way."""
    count = len(sections)
    both = sections.showing(sections.chosen + [(index, 1) for index, _ in sections.chosen])
    pairs, joints = near_pairs(count), near_pairs(count, 1)
    scores = sections.propose(joints).scores.max(1)

    def advantages(pairs: np.ndarray) -> np.ndarray:
        """Of mirroring one of each pair. Only a mirror image that matches well counts."""
        crossed = pairs + np.array([0, count])
        gain = _mirror_gains(both, pairs)
        gain = np.sign(gain) * (np.abs(gain) - _NOISE).clip(0)
        gain = np.minimum(gain, 0.9 * _SWITCH)  # two distortions can mirror each other by chance
        share = both.propose(crossed).scores.max(1) / np.quantile(scores, 0.75)
        return gain * np.where(gain > 0, (3 * share - 1.3).clip(0, 1), 1)

    # Mirror images double the work, so go from the weak joints to the pairs around them to all.
    shares = shares_of_usual(scores)
    suspects = np.sort(np.argsort(shares)[: max((shares < DIP).sum(), 2)])
    suspects = suspects[advantages(joints[suspects]) >= _SWITCH / 5]
    around = pairs[((pairs[:, :1] <= suspects + 1) & (pairs[:, 1:] >= suspects)).any(1)]
    if not len(around) or not np.diff(_likeliest(around, 2 * advantages(around), count)).any():
        return sections
    down = _likeliest(pairs, advantages(pairs), count)
    return with_sides(sections, down if 2 * down.sum() <= count else ~down)


def with_sides(sections: Sections, turned: np.ndarray) -> Sections:
    """Turn these over, about whichever axis leaves each nearer to its neighbour's heading."""
    if not turned.any():
        return sections
    chosen, first = list(sections.chosen), int(np.argmin(turned))
    if turned.all():
        chosen[0] = chosen[0][0], int(not chosen[0][1])
        sections.book.sides[chosen[0][0]] = chosen[0][1]
    for k in [*range(first + 1, len(chosen)), *range(first - 1, -1, -1)]:
        if turned[k]:
            index, side = chosen[k]
            pair = sections.showing([chosen[k - 1 if k > first else k + 1], (index, int(not side))])
            matrices, scores = pair.propose(np.array([[0, 1]]))
            upside_down = abs(angle_of(matrices[0, scores.argmax()])) > np.pi / 2
            chosen[k] = index, 0 if side else 1 + int(upside_down)
            sections.book.sides[index] = chosen[k][1]
    return sections.showing(chosen)


def _likeliest(pairs: np.ndarray, advantages: np.ndarray, count: int) -> np.ndarray:
    """Which sections lie face down, by dynamic programming over the faces of the last few."""
    gains = np.zeros((count, NEAR))
    gains[pairs[:, 1], np.diff(pairs)[:, 0] - 1] = advantages
    gains[1:, 0] -= _SWITCH
    states = np.arange(2 ** (NEAR + 1))  # bit 0 is this section's face, and bit k that k before
    differs = (states[:, None] >> np.arange(1, NEAR + 1) & 1) != (states & 1)[:, None]
    totals, choices = np.zeros(2**NEAR), []
    for gain in gains:
        options = (totals[states >> 1] + differs @ gain - _EACH * (states & 1)).reshape(2, -1)
        totals = options.max(0)
        choices.append(options.argmax(0))
    state, down = int(totals.argmax()), []
    for choice in reversed(choices):
        down.append(bool(state & 1))
        state = (int(choice[state]) << NEAR | state) >> 1
    return np.array(down[::-1])
