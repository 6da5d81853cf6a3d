"""The body's posture in every frame. What the first frames teach of it serves for the rest."""

from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import logsumexp

from ..core.geometry import Grid
from ..progress import Progress
from .body import Body, fit_rigid
from .matching import Posture, match
from .spots import Spots, brightness_of

FEWEST = 3  # spots that make a posture
_REACHES = 8, 24, 72  # frames on each side of the atlas, in the sweeps that come before all
_HEADINGS, _SHAKES = 12, 20
_TAUGHT = 0.8  # the share of frames, the best matched, that the body is learned from
_STEADY = 3  # how steeply the odds of a change between frames fall with its size
_TEMPER = 0.5  # spots do not err independently, so their log odds count for this much
_MOST_INERTIA = 0.85


class Hint(NamedTuple):
    """What a frame's own labels say of the body."""

    shape: np.ndarray  # roughly where all its spots lie
    near: np.ndarray  # the spots that are nearest to the labels, where that is precise

    def fits(self, posture: Posture, gap: float) -> bool:
        misses = np.linalg.norm(posture.points - self.shape, axis=1)[self.near]
        return bool(np.median(misses) < gap / 2)


def follow(
    first: Body, spots: list[Spots], atlas: int, progress: Progress
) -> tuple[Body, dict[int, Posture]]:
    """The body as learned from its `first` guess, and its posture in each frame that has spots."""
    body, count, start = first, len(spots), first.mean
    known = Posture(start, start, np.arange(len(start)), np.ones(len(start)), 0.0)
    reaches = [reach for reach in _REACHES if 3 * reach < count] + [count] * 2
    sweeps = [outward(atlas, count, reach) for reach in reaches]
    postures, done, total = {atlas: known}, 0, sum(map(len, sweeps))
    for sweep in sweeps:
        options, usual = {atlas: [known]}, _usual(postures, atlas)
        inertia = _inertia(body, {k: p for k, p in postures.items() if k != atlas})
        for index in sweep:
            if len(spots[index].points) >= FEWEST:
                beside = [
                    postures[k] for k in (index - 1, index + 1) if k in postures and k != atlas
                ]
                own, offsets = _foretold(body, beside, inertia)
                near, earlier = _neighbours(postures, index, count), postures.get(index)
                found = _search(own, spots[index], near, earlier, usual)
                options[index] = [
                    p._replace(smooth=p.smooth - offsets @ fit_rigid(own.mean, p.smooth)[0])
                    for p in found
                ]
                postures[index] = options[index][0]
            progress("Following the spots", done := done + 1, total)
        postures = _smoothest(body, options)
        body = _learn(first, body, spots, {k: p for k, p in postures.items() if k != atlas})
    return body, postures


def guide(
    body: Body,
    spots: list[Spots],
    postures: dict[int, Posture],
    sure: Container[int],
    hints: dict[int, Hint],
) -> dict[int, Posture]:
    """New postures where a frame's own labels overrule the search, and in the frames beyond."""
    changed: dict[int, Posture] = {}
    for index, hint in sorted(hints.items()):
        present = changed.get(index) or postures.get(index)
        if present is None or (index in sure and hint.fits(present, body.gap)):
            continue
        tries = np.r_[[hint.shape], _shaken(body, present._replace(smooth=hint.shape))]
        found = [
            present,
            *match(body, spots[index], tries[:1]),
            *match(body, spots[index], tries, near=True),
        ]
        if not (found := [each for each in found if hint.fits(each, body.gap)]):
            continue
        changed[index] = max(found, key=lambda each: each.log_odds)._replace(certainty=1.0)
        for side in (range(index + 1, len(spots)), range(index - 1, -1, -1)):
            last = changed[index]
            for k in filter(postures.__contains__, side):
                old, start = changed.get(k, postures[k]), last.smooth
                new = match(
                    body, spots[k], np.array([start, start - start.mean(0) + _middle(spots[k])])
                )[0]
                alike = np.median(np.linalg.norm(new.smooth - old.smooth, axis=1)) < body.gap / 3
                poor = new.log_odds < 0.6 * max(old.log_odds, changed[index].log_odds, 0)
                if k in hints or not old.log_odds or (alike and k in sure) or poor:
                    break
                changed[k] = last = new._replace(certainty=1.0)
    return changed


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


def _inertia(body: Body, postures: dict[int, Posture]) -> float:
    """The correlation of a spot's own jitter from one frame to the next."""
    own = {k: _jitter(body, each) for k, each in postures.items()}
    pairs = np.array([(own[k], own[k + 1]) for k in own if k + 1 in own])
    if len(pairs) < 8:
        return 0.0
    return float(
        np.clip(pairs.prod(1).sum() / (np.square(pairs).sum() / 2 + 1e-30), 0, _MOST_INERTIA)
    )


def _jitter(body: Body, posture: Posture) -> np.ndarray:
    rotation = fit_rigid(body.mean, posture.smooth)[0]
    return (posture.points - posture.smooth) @ rotation.T * posture.chances[:, None]


def _foretold(body: Body, beside: list[Posture], inertia: float) -> tuple[Body, np.ndarray]:
    """The body with each spot where the frames before and after lead one to expect it; and how far
    that has moved them."""
    if not (beside and inertia):
        return body, 0 * body.mean
    known = sum(each.chances[:, None] for each in beside) / 2
    spread = 1 + np.maximum(2 * known - 1, 0) * inertia**2
    offsets = inertia * sum(_jitter(body, each) for each in beside) / spread
    jitter = body.jitter * (1 - known * inertia**2)
    return replace(body, mean=body.mean + offsets, jitter=jitter), offsets


def _middle(spots: Spots) -> np.ndarray:
    return np.average(spots.points, 0, np.minimum(spots.heights, np.median(spots.heights)))


def _search(
    body: Body, spots: Spots, neighbours: list[Posture], earlier: Posture | None, usual: float
) -> list[Posture]:
    """From the neighbours' postures and end for end; failing that, from every side."""
    if earlier and earlier.certainty > 0.99 and earlier.log_odds > 1.3 * usual:
        found = match(body, spots, earlier.smooth[None], near=True)
        if found[0].log_odds > usual:
            return found
    middle = _middle(spots)
    rotation, _ = fit_rigid(body.mean, neighbours[0].smooth)
    straight = (body.mean - body.mean.mean(0)) @ rotation
    guesses = [earlier.smooth] if earlier else []
    guesses += [*(straight @ _rotations(body.view, [0, np.pi]) + middle)]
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


def _shaken(body: Body, posture: Posture, rng: np.random.Generator | None = None) -> np.ndarray:
    """Bent at random by about the gap between spots, which frees a part that has slipped."""
    rng = rng or np.random.default_rng(0)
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
