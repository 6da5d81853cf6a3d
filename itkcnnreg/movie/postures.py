"""The body's posture in every frame. What the first frames teach of it serves for the rest."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import logsumexp

from ..core.geometry import Grid
from ..progress import Progress
from .body import Body, brightness_of, fit_rigid
from .matching import Posture, match
from .spots import Spots

FEWEST = 3  # spots that make a posture
_REACHES = 8, 24, 72  # frames on each side of the atlas, in the sweeps that come before all
_HEADINGS, _SHAKES = 12, 20
_TAUGHT = 0.8  # the share of frames, the best matched, that the body is learned from
_STEADY = 3  # how steeply the odds of a change between frames fall with its size
_TEMPER = 0.5  # spots do not err independently, so their log odds count for this much


def follow(
    first: Body, spots: list[Spots], atlas: int, hints: dict[int, np.ndarray], progress: Progress
) -> dict[int, Posture]:
    """The posture in each frame that has spots, from the `first` guess of the body.

    `hints` say roughly where the atlas's spots lie in some frames. Lengths are physical.
    """
    body, count, start = first, len(spots), first.mean
    known = Posture(start, start, np.arange(len(start)), np.ones(len(start)), 0.0)
    reaches = [reach for reach in _REACHES if 3 * reach < count] + [count] * 2
    sweeps = [outward(atlas, count, reach) for reach in reaches]
    postures, done, total = {atlas: known}, 0, sum(map(len, sweeps))
    for sweep in sweeps:
        options, usual = {atlas: [known]}, _usual(postures, atlas)
        for index in sweep:
            if len(spots[index].points) >= FEWEST:
                near = _neighbours(postures, index, count)
                given = [hints[index]] if index in hints else []
                earlier = [postures[index].smooth] if index in postures else []
                found = _search(body, spots[index], near, given + earlier, usual)
                options[index] = _agreeing(found, given, body.gap)
                postures[index] = options[index][0]
            progress("Following the spots", done := done + 1, total)
        postures = _smoothest(body, options)
        body = _learn(first, body, spots, {k: p for k, p in postures.items() if k != atlas})
    return postures


def outward(atlas: int, count: int, reach: int) -> list[int]:
    later = range(atlas + 1, min(atlas + reach + 1, count))
    return [*later, *range(atlas - 1, max(atlas - reach - 1, -1), -1)]


def _neighbours(postures: dict[int, Posture], index: int, count: int) -> list[Posture]:
    """The nearest on each side."""
    sides = range(index - 1, -1, -1), range(index + 1, count)
    return [found for side in sides if (found := next(filter(None, map(postures.get, side)), None))]


def _usual(postures: dict[int, Posture], atlas: int) -> float:
    """The log odds below which a frame is searched widely."""
    values = [each.log_odds for k, each in postures.items() if k != atlas]
    return 0.6 * float(np.median(values)) if len(values) > 10 and np.median(values) > 0 else np.inf


def _search(
    body: Body, spots: Spots, neighbours: list[Posture], given: list[np.ndarray], usual: float
) -> list[Posture]:
    """From the neighbours' postures and end for end; failing that, from every side."""
    middle = np.average(spots.points, 0, np.minimum(spots.heights, np.median(spots.heights)))
    rotation, _ = fit_rigid(body.mean, neighbours[0].smooth)
    straight = (body.mean - body.mean.mean(0)) @ rotation
    guesses = [*given, *(straight @ _rotations(body.view, [0, np.pi]) + middle)]
    for near in neighbours:
        guesses += [near.smooth, near.smooth - near.smooth.mean(0) + middle]
    found = match(body, spots, np.array(guesses))
    headings = _rotations(body.view, np.arange(_HEADINGS) * 2 * np.pi / _HEADINGS)
    rng, (upright, *rolled) = np.random.default_rng(0), _rolled(straight)
    for start in [upright, None, *rolled, None, None]:
        if (best := max(found, key=lambda posture: posture.log_odds)).log_odds >= usual:
            break
        tries = _shaken(body, best, rng) if start is None else start @ headings + middle
        found += match(body, spots, tries, near=start is None)
    return sorted(found, key=lambda posture: -posture.log_odds)[:6]


def _shaken(body: Body, posture: Posture, rng: np.random.Generator) -> np.ndarray:
    """Bent at random by about the gap between spots, which frees a part that has slipped."""
    bends = np.moveaxis(body.modes @ rng.normal(size=(body.modes.shape[2], _SHAKES)), 2, 0)
    bends += 0.5 * bends.std() * rng.normal(size=(_SHAKES, 1, bends.shape[2]))
    sizes = np.sqrt(np.square(bends).sum(2).mean(1)) / rng.uniform(0.6, 2, _SHAKES) / body.gap
    return posture.smooth + bends / sizes[:, None, None] @ fit_rigid(body.mean, posture.smooth)[0]


def _rotations(frame: Grid, angles: Sequence[float] | np.ndarray) -> np.ndarray:
    """Within the frame's planes."""
    dimension = len(frame.size)
    rotations = Rotation.from_rotvec(np.outer(angles, [0, 0, 1])).as_matrix()
    return frame.axes @ rotations[:, :dimension, :dimension] @ frame.axes.T


def _rolled(shape: np.ndarray) -> list[np.ndarray]:
    """About its long axis."""
    if shape.shape[1] == 2:
        return [shape]
    axis = np.linalg.svd(shape, full_matrices=False)[2][0]
    return [Rotation.from_rotvec(axis * np.pi * k / 2).apply(shape) for k in (0, 2, 1, 3)]


def _agreeing(found: list[Posture], given: list[np.ndarray], gap: float) -> list[Posture]:
    """Those that lie as the frame's own labels say, if any does."""
    near = found
    for hint in given:
        near = [p for p in near if np.median(np.linalg.norm(p.points - hint, axis=1)) < gap / 2]
    return near or found


def _smoothest(body: Body, options: dict[int, list[Posture]]) -> dict[int, Posture]:
    """Each frame's likeliest option and its chance, given that bodies seldom change at once."""
    frames = sorted(options)
    shapes = [np.array([each.smooth for each in options[k]]) for k in frames]
    rotations = [fit_rigid(body.mean, each)[0] for each in shapes]
    own = [_TEMPER * np.array([each.log_odds for each in options[k]]) for k in frames]
    chords = (np.linalg.norm(a[:, None] - b, axis=(2, 3)) for a, b in pairwise(rotations))
    angles = [2 * np.arcsin(np.minimum(chord / np.sqrt(8), 1)) for chord in chords]
    bodies = [(s - s.mean(1, keepdims=True)) @ r.mT for s, r in zip(shapes, rotations, strict=True)]
    bends = [np.linalg.norm(a[:, None] - b, axis=3).mean(2) for a, b in pairwise(bodies)]
    steps = [a + b for a, b in zip(_costs(angles, 0.1), _costs(bends, body.width / 2), strict=True)]
    ahead, behind = [own[0]], [np.zeros_like(own[-1])]
    for k, step in enumerate(steps):
        ahead.append(own[k + 1] + logsumexp(ahead[-1][:, None] + step, 0))
        behind.append(logsumexp(steps[-1 - k] + own[-1 - k] + behind[-1], 1))
    chosen = {}
    for index, shape, a, b in zip(frames, shapes, ahead, behind[::-1], strict=True):
        chances = np.exp(a + b - logsumexp(a + b))
        best = int(chances.argmax())
        alike = np.median(np.linalg.norm(shape - shape[best], axis=2), 1) < body.gap / 3
        posture = options[index][best]
        agreed = chances * alike @ [each.matches == posture.matches for each in options[index]]
        sure = float(chances[alike].sum())
        chosen[index] = posture._replace(chances=posture.chances * agreed / sure, certainty=sure)
    return chosen


def _costs(changes: list[np.ndarray], least: float) -> list[np.ndarray]:
    """The log odds of each change, beside those that this movie usually makes."""
    usual = max(float(np.median([each[0].min() for each in changes] or [0])), least)
    return [-_STEADY * np.log1p(np.square(each / (2 * usual))) for each in changes]


def _learn(first: Body, body: Body, spots: list[Spots], postures: dict[int, Posture]) -> Body:
    usable = {k: posture for k, posture in postures.items() if posture.certainty > 0.8}
    ranked = sorted(usable, key=lambda k: -usable[k].log_odds)
    taught = {k: usable[k] for k in ranked[: int(_TAUGHT * len(ranked))]}
    if not taught:
        return body
    found = np.array([each.chances > 0.5 for each in taught.values()])
    points, smooth = (np.array([each[part] for each in taught.values()]) for part in (0, 1))
    points = np.where(found[..., None], points, smooth)
    rotations, shifts = fit_rigid(body.mean, points)
    brightness = np.array([brightness_of(spots[k])[p.matches] for k, p in taught.items()])
    return first.learned((points - shifts) @ rotations.mT, brightness, found, body.in_view(points))
