import numpy as np
import pytest

from itkcnnreg.core.geometry import Grid, gap, rigid
from itkcnnreg.stack.chaining import solve
from itkcnnreg.stack.graph import Graph, margins, most_consistent
from itkcnnreg.stages.matcher import Matches, Proposals

COUNT = 20
PAIRS = np.array([(j - step, j) for j in range(COUNT) for step in (1, 2, 3) if step <= j])


def scene(seed):
    """True poses, a view of each section, and the true match of each pair."""
    rng = np.random.default_rng(seed)
    poses = rigid(rng.uniform(-np.pi, np.pi, COUNT), rng.normal(200, 20, (COUNT, 2)))
    views = [
        Grid.plain((1, 1), (2 * rng.uniform(90, 110),) * 2).moved(rigid(rng.normal(), pose[:2, 2]))
        for pose in poses
    ]
    return rng, poses, views, poses[PAIRS[:, 1]] @ np.linalg.inv(poses[PAIRS[:, 0]])


def errors(found, poses):
    placed = np.linalg.inv(poses) @ found
    return gap(placed, placed[0], np.linalg.inv(placed[0])[:2, 2], 60)


@pytest.mark.parametrize("seed", range(3))
def test_the_solve_ignores_wrong_matches(seed):
    rng, poses, views, matrices = scene(seed)
    matrices[[10, 25, 41]] = rigid(0, (8, -6)) @ matrices[[10, 25, 41]]
    starts = poses @ rigid(rng.normal(0, 0.02, COUNT), rng.normal(0, 2, (COUNT, 2)))
    found = solve(starts, PAIRS, Matches.by_score(matrices, np.full(len(PAIRS), 0.7)), views)
    assert errors(found, poses).max() < 0.05


def test_distant_matches_that_share_a_bias_do_not_outvote_a_near_one():
    _, poses, views, matrices = scene(0)
    slipped = poses @ rigid(0, np.outer(np.arange(COUNT) >= 2, (12, 0)))
    far = np.diff(PAIRS)[:, 0] > 1
    matrices[far] = slipped[PAIRS[far, 1]] @ np.linalg.inv(slipped[PAIRS[far, 0]])
    found = solve(slipped, PAIRS, Matches.by_score(matrices, np.full(len(PAIRS), 0.7)), views)
    assert errors(found, poses).max() < 0.5


def with_half_turns(seed, rivals):
    """Each pair's true match scores 0.7, and the same turned by half a circle scores `rivals`."""
    _, poses, views, matrices = scene(seed)
    turned = poses[PAIRS[:, 1]] @ rigid(np.pi) @ np.linalg.inv(poses[PAIRS[:, 0]])
    scores = np.c_[np.full(len(PAIRS), 0.7), rivals]
    return Graph.of(PAIRS, Proposals(np.stack([matrices, turned], 1), scores), views), poses


@pytest.mark.parametrize("seed", range(3))
def test_other_pairs_outvote_a_false_best_match(seed):
    graph, poses = with_half_turns(seed, np.where(np.arange(len(PAIRS)) % 7, 0.55, 0.78))
    assert errors(most_consistent(graph, COUNT), poses).max() < 1e-6


def test_only_the_ambiguous_cut_has_no_margin():
    across = (PAIRS[:, 0] <= 11) & (PAIRS[:, 1] > 11)
    graph, poses = with_half_turns(0, np.where(across, 0.7, 0.4))
    _, cuts = margins(graph, poses)
    assert cuts[11] == pytest.approx(0, abs=1e-6)
    assert np.delete(cuts, 11).min() > 20
