"""Objects that move on their own, linked from frame to frame and then across gaps."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from ..core.geometry import Grid
from .matching import assigned, chances_of, unswapped
from .spots import Links, Spots, brightness_of

_TAILS = 5  # degrees of freedom of Student's t
_LINKED = 40.0  # the odds that an object is found again in the next frame
_DARTING = 0.03  # the share of steps that may be of any length short of the next object
_TOUCHING, _PARTED = 3.2, 0.7  # spot widths; and the chance that two part as they met
_SURE = 0.95  # a link that is likelier counts as certain, or long tracks would all fade
_MOST_WAITING = 2000  # lost objects that may yet return


class _Step(NamedTuple):
    """From one frame to the next that has spots."""

    rows: np.ndarray
    columns: np.ndarray
    chances: np.ndarray
    shift: np.ndarray  # that all share


class _Habits(NamedTuple):
    """Of the objects, in spot widths."""

    step: np.ndarray  # along each axis, beyond what the steps before and after foretell
    inertia: float  # the share of those that a step keeps
    flicker: float  # of the log of a spot's height
    gap: float  # to the nearest neighbour


def link(spots: list[Spots], width: np.ndarray, view: Grid) -> Links:
    """Each link is weighed against its rivals, given the steps before it and after it."""
    times = [k for k, each in enumerate(spots) if len(each.points)]
    points = [view.to_index(spots[k].points) / width for k in times]
    levels, heights = [brightness_of(spots[k]) for k in times], [spots[k].heights for k in times]
    shifts = [
        common_shift(*ends, *weights)
        for ends, weights in zip(pairwise(points), pairwise(heights), strict=True)
    ]
    habits, still = (
        _first_habits(points, heights, shifts, view.size / width),
        [0 * p for p in points],
    )
    arriving, leaving, steps = still, still, list[_Step]()
    for _ in range(3 * (len(times) > 1)):
        steps = []
        for k, shift in enumerate(shifts):
            before = points[k] + shift + habits.inertia * arriving[k] / 2
            after = points[k + 1] - habits.inertia * leaving[k + 1] / 2
            # An object that is on the move errs more than one that rests.
            haste = (np.square(arriving[k])[:, None] + np.square(leaving[k + 1])).sum(2) / 8
            odds = _density(before, after, habits.step, haste)
            odds += _DARTING * _density(
                before, after, np.maximum(habits.step, habits.gap / 2), haste
            )
            odds *= _alike(levels[k], levels[k + 1], habits.flicker)
            steps.append(_Step(*_assigned(odds * _LINKED * habits.gap ** len(width)), shift))
        arriving, leaving = [0 * p for p in points], [0 * p for p in points]
        for k, (rows, columns, chances, shift) in enumerate(steps):
            moves = (points[k + 1][columns] - points[k][rows] - shift) * chances[:, None]
            leaving[k][rows] = arriving[k + 1][columns] = moves
        habits = _learned(habits, steps, arriving, leaving, levels, heights)

    links = Links(
        [each.points for each in spots],
        *([np.zeros(0, kind)] * len(spots) for kind in (int, float)),
    )
    tracks = _tracks(times, points, levels, steps, habits, float(np.prod(view.size / width)))
    for index, (ids, chances) in zip(times, tracks, strict=True):
        links.ids[index], links.chances[index] = ids, np.where(chances > _SURE, 1, chances)
    return links


def common_shift(a: np.ndarray, b: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The shift that lays most of the bright points `a` on `b`, if it clearly beats none."""
    a, b = (each[np.argsort(-heights)[:40]] for each, heights in ((a, first), (b, second)))
    moves = (b - a[:, None]).reshape(-1, a.shape[1])
    tree = KDTree(moves)
    votes = tree.query_ball_point(moves, 1.0, return_length=True)
    unmoved = tree.query_ball_point(0 * moves[0], 2.0, return_length=True)
    if votes.max() < max(3, 1.5 * unmoved, 0.3 * min(len(a), len(b))):
        return 0 * moves[0]
    return np.median(moves[tree.query_ball_point(moves[votes.argmax()], 1.5)], 0)


def _first_habits(
    points: list[np.ndarray], heights: list[np.ndarray], shifts: list[np.ndarray], view: np.ndarray
) -> _Habits:
    gaps = [np.median(KDTree(each).query(each, [2])[0]) for each in points]
    gap = float(min(np.median(gaps or [1]), view.prod() ** (1 / len(view)) / 2))
    nearest = [
        KDTree(b).query(a + s)[0] for (a, b), s in zip(pairwise(points), shifts, strict=True)
    ]
    step = _median(np.concatenate([[0], *nearest]), np.concatenate([[1e-30], *heights[:-1]]) ** 2)
    return _Habits(np.full(len(view), max(step, 0.2)), 0.0, 0.4, gap)


def _learned(
    habits: _Habits,
    steps: list[_Step],
    arriving: list[np.ndarray],
    leaving: list[np.ndarray],
    levels: list[np.ndarray],
    heights: list[np.ndarray],
) -> _Habits:
    """From the bright objects, as faint spots may be noise."""
    parts = [
        (
            leaving[k][rows],
            (arriving[k][rows] + leaving[k + 1][columns]) / 2,
            levels[k + 1][columns] - levels[k][rows],
            heights[k][rows] ** 2 * chances,
        )
        for k, (rows, columns, chances, _) in enumerate(steps)
    ]
    moves, around, changes, weights = map(np.concatenate, zip(*parts, strict=True))
    if len(weights) < 4:
        return habits
    inertia = weights @ (moves * around).sum(1) / (weights @ (around**2).sum(1) + 1e-30)
    inertia = float(np.clip(inertia, 0, 1))
    step = [1.6 * _median(np.abs(axis), weights) for axis in (moves - inertia * around).T]
    flicker = 1.6 * _median(np.abs(changes), weights)
    return _Habits(np.hypot(step, 0.15), inertia, float(np.hypot(flicker, 0.12)), habits.gap)


def _tracks(
    times: list[int],
    points: list[np.ndarray],
    levels: list[np.ndarray],
    steps: list[_Step],
    habits: _Habits,
    volume: float,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each spot's track and the chance of its link. A new spot may be one that was lost before."""
    if not times:
        return []
    count, dimension = points[0].shape
    tracks = [(np.arange(count), np.ones(count))]
    births = sum(
        len(each) - len(step.columns) for each, step in zip(points[1:], steps, strict=True)
    )
    rarity = volume * len(times) / (births + 1)
    waiting = np.zeros((0, dimension + 3))  # the place, level, frame and track of each that is lost
    for k, step in enumerate(steps):
        ids, chances = np.full(len(points[k + 1]), -1), np.ones(len(points[k + 1]))
        ids[step.columns], chances[step.columns] = tracks[k][0][step.rows], step.chances
        ended = np.c_[points[k], levels[k], np.full(len(points[k]), times[k]), tracks[k][0]]
        waiting = np.vstack([waiting, np.delete(ended, step.rows, 0)])[-_MOST_WAITING:]
        waiting[:, :dimension] += step.shift
        new, gaps = np.flatnonzero(ids < 0), times[k + 1] - waiting[:, -2, None]
        stride = habits.step / np.sqrt(1 - 0.9 * habits.inertia**2)
        haste = np.square(stride).mean() * (gaps ** (1 + 0.7 * habits.inertia) - 1)
        odds = _density(waiting[:, :dimension], points[k + 1][new], stride, haste)
        odds *= _alike(waiting[:, -3], levels[k + 1][new], 2 * habits.flicker) * rarity / gaps
        rows, columns, sure = _assigned(odds)
        ids[new[columns]], chances[new[columns]] = waiting[rows, -1], sure
        if len(rows) and len(step.columns):
            # One that comes out of another object, in which it was lost, may be that other.
            ends = points[k + 1][new[columns]], waiting[rows, :dimension]
            found, lost = (cdist(each, points[k + 1][step.columns]) for each in ends)
            alike = np.abs(waiting[rows, -3, None] - levels[k + 1][step.columns]) < 0.7
            hidden, hiding = np.nonzero((found < _TOUCHING) & (lost < 1.5 * _TOUCHING) & alike)
            chances[np.r_[new[columns[hidden]], step.columns[hiding]]] *= _PARTED
        waiting, new = np.delete(waiting, rows, 0), np.flatnonzero(ids < 0)
        ids[new], count = count + np.arange(len(new)), count + len(new)
        tracks.append((ids, chances))
    return tracks


def _density(a: np.ndarray, b: np.ndarray, step: np.ndarray, haste: np.ndarray) -> np.ndarray:
    """(n, m): of each move, where `haste` adds to its variance."""
    wider, dimension = 1 + haste / np.square(step).mean(), len(step)
    falling = (1 + cdist(a / step, b / step, "sqeuclidean") / wider / _TAILS) ** (
        -(_TAILS + dimension) / 2
    )
    return falling / (2 * np.pi * wider) ** (dimension / 2) / step.prod()


def _alike(first: np.ndarray, second: np.ndarray, flicker: float) -> np.ndarray:
    """A rare brightness tells an object from the rest, but one that lights up is still itself."""
    alike = 0.03 + (1 + np.square((first[:, None] - second) / flicker) / 3) ** -2
    return alike / ((alike.sum(1, keepdims=True) + 1) / (len(second) + 1))


def _assigned(odds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows, columns = assigned(odds)
    return rows, columns, unswapped(odds, rows, columns, chances_of(odds, 8)[rows, columns])


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights + 1e-30, method="inverted_cdf"))
