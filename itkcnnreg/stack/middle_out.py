"""The middle-outward strategy: chain neighbours from the middle, again while the stack improves."""

import numpy as np

from .joint import Chain
from .sections import Sections

_MOST_ROUNDS = 5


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
    # With no rival matches to weigh, all that can be said is how a match compares with the rest.
    share = similarity.clip(0) / max(np.median(scores), 0.3)
    return Chain(poses, np.ones(count, bool), 1 - 0.5 ** ((share / 0.7) ** 4), similarity, None)
