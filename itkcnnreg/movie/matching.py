"""Which of a frame's spots is which of the body's, from several first guesses at once.

Each round predicts every spot from all the others, weighs the frame's spots against those
predictions, and fits the body's bends to the outcome.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from .body import Body, fit_rigid
from .spots import Spots, brightness_of

_BLURS = 0.9, 0.65, 0.5, 0.38, 0.29, 0.21, 0.13, 0.0, 0.0  # each round's, in gaps between spots
_FIRST_NEAR = 3  # the round at which guesses that are already near begin
_KEPT = {4: 6, 6: 3}  # how many guesses go on after these rounds
_STRAYS = 0.03  # spots that are not the body's, in a cube whose side is the gap between spots
_SPARE = 0.25  # the share of such spots that is usual
_TAILS = 8  # degrees of freedom of Student's t


class Posture(NamedTuple):
    """The body in one frame."""

    points: np.ndarray  # (n, dimension): where each spot is or, if not found, should be
    smooth: np.ndarray  # the same without each spot's own jitter
    matches: np.ndarray  # (n,): the index among the frame's spots, or -1
    chances: np.ndarray  # (n,): that each match is right
    log_odds: float  # the log odds of this posture against chance
    certainty: float = 0.0  # the chance that it is no other, given the frames around it


class _Fit(NamedTuple):
    """For each guess, in the body's space."""

    shape: np.ndarray  # (s, n, dimension)
    predicted: np.ndarray  # each spot from the others alone
    variance: np.ndarray  # of that
    cost: np.ndarray  # (s,): of the bends, in log odds


def match(body: Body, spots: Spots, guesses: np.ndarray, *, near: bool = False) -> list[Posture]:
    """The few best postures that `guesses` (s, n, dimension) lead to, the best first."""
    similarity = _similarity(body, spots)
    rotations, shifts = fit_rigid(body.mean, guesses)
    bent = (guesses - shifts) @ rotations.mT - body.mean
    smooth, predicted, variance = guesses, guesses, np.zeros_like(guesses)
    for number, blur in list(enumerate(_BLURS))[_FIRST_NEAR * near :]:
        rotations, shifts = fit_rigid(body.mean, smooth)
        points, centres = ((each - shifts) @ rotations.mT for each in (spots.points, predicted))
        spread = body.jitter + variance + (blur * body.gap) ** 2
        odds = _odds(body, centres, spread, points, _seen(body, predicted)) * similarity
        chances = chances_of(odds, 3 if blur else 8)
        weights = chances.sum(2, keepdims=True) + 1e-9
        middle = points.mean(1, keepdims=True)
        targets = chances @ (points - middle) / weights
        scatter = (chances @ np.square(points - middle) / weights - targets**2).clip(0)
        noise = body.jitter + scatter + (0.7 * blur * body.gap) ** 2
        base = body.mean + bent * min(max(3 - number / 2, 0), 1)
        fit = _bend(body, base, targets + middle, weights / noise)
        smooth, predicted = (each @ rotations + shifts for each in fit[:2])
        variance = fit.variance
        if kept := _KEPT.get(number):
            worth = (chances * np.log((odds + 1e-30) / (chances + 1e-30))).sum((1, 2))
            best = _distinct(smooth, np.argsort(fit.cost - worth), 0.15 * body.gap)[:kept]
            smooth, predicted = smooth[best], predicted[best]
            variance, bent = variance[best], bent[best]
    distinct = _distinct(smooth, np.arange(len(smooth)), 0.05 * body.gap)
    postures = [_settle(body, spots, smooth[k], predicted[k], variance[k]) for k in distinct]
    return sorted(postures, key=lambda posture: -posture.log_odds)


def _settle(
    body: Body, spots: Spots, smooth: np.ndarray, predicted: np.ndarray, variance: np.ndarray
) -> Posture:
    """One spot for each, or none."""
    rotation, shift = fit_rigid(body.mean, smooth)
    points, seen = (spots.points - shift) @ rotation.T, _seen(body, predicted)
    centres, similarity = (predicted - shift) @ rotation.T, _similarity(body, spots)
    for _ in range(2):
        odds = _odds(body, centres, body.jitter + variance, points, seen) * similarity
        rows, columns = assigned(odds)
        targets, precision = body.mean.copy(), np.zeros_like(body.mean)
        targets[rows] = points[columns]
        misses = (np.square(targets - centres) / (body.jitter + variance)).sum(1, keepdims=True)
        precision[rows] = (np.minimum(1.5 * _TAILS / (_TAILS + misses), 1) / body.jitter)[rows]
        fit = _bend(body, body.mean, targets[None], precision[None])
        shape, centres, variance, cost = (each[0] for each in fit)
    near = _odds(body, shape, body.jitter, points, seen) * similarity
    log_odds = np.log(near[rows, columns] + 1e-30).sum() + np.log(1 - seen).sum() - cost
    # The more spots a frame has to spare among the body's, the likelier that some fit by chance.
    among = (cdist(shape, points).min(0) < body.gap) & (similarity.max(0) > 1)
    spare = (among.sum() - among[columns].sum()) / len(shape)
    log_odds -= len(rows) * np.log1p(0.5 * max(spare - _SPARE, 0) / _STRAYS)
    smooth = shape @ rotation + shift
    found, matches, chances = smooth.copy(), np.full(len(shape), -1), np.zeros(len(shape))
    found[rows], matches[rows] = spots.points[columns], columns
    chances[rows] = unswapped(odds, rows, columns, chances_of(odds, 15)[rows, columns])
    return Posture(found, smooth, matches, chances, float(log_odds))


def _bend(body: Body, base: np.ndarray, targets: np.ndarray, precision: np.ndarray) -> _Fit:
    """Bayesian least squares for the modes."""
    freedoms, weights = body.freedoms, precision.reshape(len(targets), -1, 1)
    wanted = (targets - base).reshape(weights.shape)
    normal = freedoms.T @ (weights * freedoms) + np.eye(freedoms.shape[1])
    gains = freedoms @ np.linalg.inv(normal)
    amounts = gains.mT @ (weights * wanted)
    moved, variance = freedoms @ amounts, np.einsum("sik,ik->si", gains, freedoms)[..., None]
    others = (1 - weights * variance).clip(0.02)
    alone = wanted + (moved - wanted) / others
    cost = (np.square(amounts).sum((1, 2)) + np.linalg.slogdet(normal)[1]) / 2
    shape, predicted = (base + each.reshape(targets.shape) for each in (moved, alone))
    return _Fit(shape, predicted, (variance / others).reshape(targets.shape), cost)


def _odds(
    body: Body, centres: np.ndarray, variance: np.ndarray, points: np.ndarray, seen: np.ndarray
) -> np.ndarray:
    """(..., n, m): of each pair being one spot, against one being lost and the other a stray."""
    dimension, unit = centres.shape[-1], body.gap
    middle = body.mean.mean(0)
    a, b = (((each - middle) / unit).astype(np.float32) for each in (centres, points))
    sharpness = (unit**2 / variance).astype(np.float32)
    terms = np.concatenate([sharpness, -2 * a * sharpness], -1)
    squares = terms @ np.concatenate([b * b, b], -1).mT
    squares += (a * a * sharpness).sum(-1, keepdims=True)
    peak = np.sqrt((sharpness / (2 * np.pi)).prod(-1)) * seen / (1 - seen) / _STRAYS
    falling = np.exp(np.log1p(squares.clip(0) / _TAILS) * (-(_TAILS + dimension) / 2))
    return falling * peak[..., None].astype(np.float32)


def _similarity(body: Body, spots: Spots) -> np.ndarray:
    """How much likelier each brightness is for this spot than for any."""
    alike = (1 + (brightness_of(spots) - body.brightness[:, None]) ** 2 / body.flicker / 5) ** -3
    return (0.98 * alike / alike.mean(0).clip(0.1) + 0.02).astype(np.float32)


def assigned(odds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the likeliest matches, one to one, that are better than none."""
    rows, columns = linear_sum_assignment(np.log(odds.clip(1)), maximize=True)
    kept = odds[rows, columns] > 1
    return rows[kept], columns[kept]


def chances_of(odds: np.ndarray, rounds: int) -> np.ndarray:
    """The chance of each pair where no spot serves twice, by belief propagation."""
    free = np.ones_like(odds)
    for _ in range(rounds):
        wishes = odds * free
        claims = odds / np.maximum(wishes.sum(-1, keepdims=True) - wishes + 1, 1)
        free = 1 / np.maximum(claims.sum(-2, keepdims=True) - claims + 1, 1)
    wishes = odds * free
    return wishes / (1 + wishes.sum(-1, keepdims=True))


def unswapped(
    odds: np.ndarray, rows: np.ndarray, columns: np.ndarray, chances: np.ndarray
) -> np.ndarray:
    """The chances of these links, or less if two might be the other way round.

    Belief propagation is too sure of two that compete only with each other.
    """
    among = odds[np.ix_(rows, columns)].astype(float)
    among /= among.diagonal()[:, None]
    return np.minimum(chances, 1 / (among * among.T).sum(1))


def _seen(body: Body, points: np.ndarray) -> np.ndarray:
    return np.where(body.in_view(points), body.seen, 0.3 * body.seen)


def _distinct(shapes: np.ndarray, order: np.ndarray, distance: float) -> list[int]:
    gaps = np.linalg.norm(shapes[:, None] - shapes, axis=3).mean(2)
    kept: list[int] = []
    for index in order:
        if (gaps[index, kept] > distance).all():
            kept.append(int(index))
    return kept
