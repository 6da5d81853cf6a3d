"""Laying sections on one another as closely as they match: jointly, or from the middle out."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage as ndi
from scipy import sparse
from scipy.sparse.linalg import spsolve

from ..core.geometry import TISSUE, Grid, affine, angle_of, gap, rigid
from ..stages.matcher import RIVAL, Matches
from .graph import AGREEMENT, Graph, crossings, margins, most_consistent
from .neighbours import NEAR, near_pairs, shares_of_usual
from .sections import Sections
from .shape import Joints

FAR = 7  # how far apart sections are matched across doubtful ones
SURE = 3.0  # the margin, in log-odds, at which a place is a toss-up
_LEAST_SCORE, _LEAST_SHARE = 0.15, 0.4  # of a match, and of the score that is usual around it
_CLEAR, _USUAL = 0.12, 0.85  # a clear joint's lead in score, and its share of the score around it
_REWEIGHTINGS = 6  # of the least squares
_MOST_ROUNDS = 5  # of the middle-out strategy


class Chain(NamedTuple):
    """Sections laid on one another as closely as they match."""

    poses: np.ndarray  # (n, 3, 3)
    placed: np.ndarray  # (n,): false where nothing matched
    leads: np.ndarray  # (n,): the chance that no other place suits each section as well
    similarity: np.ndarray  # (n,): the score of each section's best match
    joints: Joints | None  # between the placed sections; None keeps no anatomy


def align_jointly(sections: Sections, refine: bool) -> Chain:
    """Match near sections, choose among the candidates, and solve for all poses at once."""
    count = len(sections)
    pairs = near_pairs(count)
    if refine and sections.search and not sections.settled:
        pairs = skip_clear_joints(sections)
    pairs = sections.worth_matching(pairs)
    graph, poses, own, cuts = _choose(sections, pairs)
    if len(far := sections.worth_matching(_bridges(own, cuts))):
        bridged = _choose(sections, np.r_[pairs, far])
        # Distant pairs settle a toss-up, but are too unlike to overrule near ones that are sure.
        sure = np.minimum(cuts, np.minimum(own[1:], own[:-1])) >= SURE
        overruled = np.flatnonzero(sure & _differ(poses, bridged[1], sections.views))
        across = ((far[:, :1] <= overruled) & (far[:, 1:] > overruled)).any(1)
        bridged = _choose(sections, np.r_[pairs, far[~across]]) if across.any() else bridged
        graph, poses, own, cuts = bridged

    pairs, starts, scores = graph.agreeing(poses)
    similarity = np.zeros(count)
    np.maximum.at(similarity, pairs.ravel(), scores.repeat(2))
    usual = ndi.median_filter(similarity, 15, mode="mirror")
    placed = similarity > np.maximum(_LEAST_SCORE, _LEAST_SHARE * usual)
    kept = placed[pairs].all(1) & (scores > _LEAST_SCORE)
    pairs, starts, scores = pairs[kept], starts[kept], scores[kept]
    placed = np.isin(np.arange(count), pairs)
    if not placed.any():
        return Chain(poses, placed, np.zeros(count), similarity, None)

    matches = sections.refine(pairs, starts) if refine else Matches.by_score(starts, scores)
    poses = solve(poses, pairs, matches, sections.views)

    # A weak cut counts against the placed section that follows it.
    order = np.flatnonzero(placed)
    linked = crossings(pairs, count)[order[:-1]] > 0
    across = np.minimum.reduceat(cuts[: order[-1]], order[:-1]) * linked
    margin = np.where(placed, own, 0)
    margin[order[1:]] = np.minimum(margin[order[1:]], across)
    similarity = np.minimum(similarity / np.maximum(usual, _LEAST_SCORE), 1)
    variances = _variances(pairs, matches, order)
    variances *= np.diff(sections.planes[order])[:, None]
    variances[~linked] = np.inf
    joints = Joints(variances[:, 0], variances[:, 1], across > 3 * SURE, sections.detail(pairs))
    return Chain(poses, placed, 1 - 0.5 ** (margin.clip(0) / SURE), similarity, joints)


def skip_clear_joints(sections: Sections) -> np.ndarray:
    """The near pairs that are needed. One across two clear joints is given their product.

    It is left to be searched if that scores less than the product of their scores, which is what
    unrelated changes at each joint would leave. Otherwise it stands for the longer pairs too.
    Matching either would add nothing to the joints' precision.
    """
    joints, views = near_pairs(len(sections), 1), sections.views
    centres, widths = _places(views)
    matrices, scores = sections.propose(joints)
    best, score = sections.best(joints)
    gaps = gap(matrices, best[:, None], centres[:-1, None], TISSUE * widths[:-1, None])
    leads = score - (scores * (gaps > AGREEMENT * widths[:-1, None])).max(1)
    clear = (leads > _CLEAR) & (shares_of_usual(score) > _USUAL)
    first = np.array(
        [k for k in np.flatnonzero(clear[1:] & clear[:-1]) if not sections.knows((k, k + 2))], int
    )
    confirmed = np.zeros(len(sections), bool)
    if len(first):
        variances = np.zeros_like(best)
        best[clear], _, information = sections.refine(joints[clear], best[clear])
        variances[clear] = np.linalg.inv(information)
        products = best[first + 1] @ best[first]
        found = sections.scores(np.c_[first, first + 2], products)
        information = np.linalg.inv(variances[first] + variances[first + 1])
        confirmed[first] = good = found > score[first] * score[first + 1]
        # It is as sure as its weaker joint, and counts for the pairs that it stands for.
        behind = np.minimum(leads[first], leads[first + 1]) * np.sqrt(2)
        rivals = np.arange(scores.shape[1]) > 0
        for k in np.flatnonzero(good):
            match = Matches(products[k], found[k], information[k])
            sections.accept((first[k], first[k] + 2), match, found[k] - behind[k] * rivals)
    pairs = near_pairs(len(sections))
    spared = [j - i > 2 and confirmed[i : j - 1].all() for i, j in pairs.tolist()]
    return pairs[[not s or sections.knows(p) for p, s in zip(pairs, spared, strict=True)]]


def _choose(
    sections: Sections, pairs: np.ndarray
) -> tuple[Graph, np.ndarray, np.ndarray, np.ndarray]:
    """The candidates of these pairs, the poses that suit them best, and those poses' margins."""
    graph = Graph.of(pairs, sections.propose(pairs), sections.views).with_mounting_prior()
    poses = most_consistent(graph, len(sections))
    return graph, poses, *margins(graph, poses)


def _differ(poses: np.ndarray, others: np.ndarray, views: list[Grid]) -> np.ndarray:
    """Whether two solutions give each joint different answers."""
    first, second = (each[1:] @ np.linalg.inv(each[:-1]) for each in (poses, others))
    centres, widths = _places(views[:-1])
    return gap(first, second, centres, TISSUE * widths) > RIVAL * widths


def _places(views: list[Grid]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([view.centre for view in views]), np.array([view.half_width for view in views])


def _bridges(own: np.ndarray, cuts: np.ndarray) -> list[tuple[int, int]]:
    """Longer pairs across every weak cut, and around every pair of doubtful sections."""
    weak = (cuts < 2 * SURE) | ((own[1:] < SURE) & (own[:-1] < SURE))
    return [
        (j - step, j)
        for j in range(len(own))
        for step in range(NEAR + 1, min(j, FAR) + 1)
        if weak[j - step : j].any() and min(own[j - step], own[j]) >= SURE
    ]


def solve(poses: np.ndarray, pairs: np.ndarray, matches: Matches, views: list[Grid]) -> np.ndarray:
    """Improve `poses` to fit the `matches` of `pairs` (n, 2), each as far as it is precise."""
    first, second = pairs.T
    frames = np.stack([affine(view.axes, view.centre) for view in views])
    widths = np.array([view.half_width for view in views])
    # Work in each view's own frame, where rotations and shifts are least entangled.
    local = np.linalg.inv(frames) @ poses
    measured = np.linalg.inv(frames[second]) @ matches.matrices @ frames[first]
    units = np.c_[np.ones(len(pairs)), widths[first], widths[first]]
    information = matches.information / np.median(matches.information[:, [1, 2], [1, 2]])
    # Anatomy pulls a match further off the further apart its sections are, unseen in its residual.
    trust = (second - first) ** -2.5
    columns = (3 * pairs[:, :, None] + np.arange(3)).reshape(-1, 6)
    places = np.repeat(columns, 6, 1).ravel(), np.tile(columns, 6).ravel()
    size = 3 * len(poses)

    for round_ in range(_REWEIGHTINGS):
        implied = local[second] @ np.linalg.inv(local[first])
        error = np.linalg.inv(implied) @ measured
        residuals = np.c_[angle_of(error), error[:, :2, 2]] / units
        squares = np.einsum("ni,nij,nj->n", residuals, information, residuals)
        # Start lenient, or distant matches that share a bias would outvote a true near one.
        scale = max(4 * np.median(squares), (0.5 / 3**round_) ** 2)
        weighted = information * (trust / (1 + squares / scale))[:, None, None]

        # Unknowns are a rotation and a shift of each section, in half-widths of its own view.
        turned_back = implied[:, :2, :2].swapaxes(1, 2)
        jacobian = np.zeros((len(pairs), 3, 6))
        jacobian[:, :, :3], jacobian[:, 0, 3] = -np.eye(3), 1
        lever = np.c_[-implied[:, 1, 2], implied[:, 0, 2]] / widths[first, None]
        jacobian[:, 1:, 3] = np.einsum("nij,nj->ni", turned_back, lever)
        jacobian[:, 1:, 4:] = turned_back * (widths[second] / widths[first])[:, None, None]
        pulled = jacobian.swapaxes(1, 2) @ weighted
        normal = sparse.csc_array(((pulled @ jacobian).ravel(), places), (size, size))
        gradient = np.bincount(columns.ravel(), (pulled @ residuals[..., None]).ravel(), size)
        step = spsolve(normal + 1e-9 * sparse.eye_array(size), gradient).reshape(-1, 3)
        local = rigid(step[:, 0], step[:, 1:] * widths[:, None]) @ local
    return frames @ local


def _variances(pairs: np.ndarray, matches: Matches, order: np.ndarray) -> np.ndarray:
    """Of rotation and of shift at each joint, relative to the usual: (joints, 2).

    Where neighbours differ most, a match is least precise and takes up the most anatomy.
    """
    variances = np.linalg.inv(matches.information).diagonal(axis1=1, axis2=2)
    variances = np.c_[variances[:, 0], variances[:, 1:].mean(1)]
    first, second = np.searchsorted(order, pairs.T)
    direct = second - first == 1
    relative = np.full((len(order) - 1, 2), 10.0)
    if direct.any():
        relative[first[direct]] = variances[direct] / np.median(variances[direct], 0)
    return relative.clip(0.3, 30)


def align_middle_out(sections: Sections, refine: bool) -> Chain:
    """Each section is matched to its inner neighbour alone, so every error is passed outward."""
    count = len(sections)
    middle = count // 2
    pairs = np.array([(k - 1 if k > middle else k + 1, k) for k in range(count) if k != middle])
    rows = np.arange(len(pairs))
    candidates, similarity = sections.propose(pairs)
    matrices, scores = candidates[rows, similarity.argmax(1)], similarity.max(1)
    for _ in range(_MOST_ROUNDS - 1):
        candidates, similarity = sections.propose(pairs, matrices[:, None])
        if similarity.mean() <= scores.mean() + 1e-4:
            break
        matrices, scores = candidates[:, 0], similarity[:, 0]
    if refine:
        matrices, scores, _ = sections.refine(pairs, matrices)

    poses, similarity = np.tile(np.eye(3), (count, 1, 1)), np.full(count, scores.max())
    for row in np.argsort(np.abs(pairs[:, 1] - middle)):
        inner, outer = pairs[row]
        poses[outer], similarity[outer] = matrices[row] @ poses[inner], scores[row]
    return Chain(poses, np.ones(count, bool), np.ones(count), similarity, None)
