"""Laying training images in one space, rigidly and once, and choosing which may pair."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.image import MaskedImage
from ..progress import Progress, counted
from ..stages.learned import Learned
from ..stages.linear import Match
from ..stages.stage import Pair
from .examples import Example

_LEAST_SCORE = 0.2
_NEIGHBOURS = 2  # how far apart serial sections pair

Matcher = Callable[[Example, Example], Match]


class Placed(NamedTuple):
    pose: np.ndarray  # from the group's space to the image
    partners: list[Example]  # which may include itself


def place(
    group: list[Example], atlas: Example | None, channel: int | None, progress: Progress
) -> dict[Example, Placed]:
    """Images pair with the atlas, with near sections, or else with any. Misfits are left out."""
    dimension = len(group[0].image.grids[0].size)
    unmoved = np.eye(dimension + 1)

    def match(*examples: Example) -> Match:
        pair = Pair(*(MaskedImage.read(each.image[0], channel) for each in examples))  # type: ignore[arg-type]
        return (
            Match(unmoved, 0.0, None)
            if pair.blank
            else Learned().match(pair.fixed, pair.moving, None, False)
        )

    anchor = atlas or _typical(group, match)
    serial, poses = atlas is None and _is_serial(group, match), {anchor: unmoved}
    middle = group.index(anchor) if serial else 0
    for side in (group[middle:], group[:middle][::-1]):
        last = anchor
        for example in counted(side, "Placing", len(side), progress):
            if example is not anchor and (found := match(last, example)).score > _LEAST_SCORE:
                poses[example] = found.matrix @ poses[last]
                last = example if serial else anchor

    if atlas:
        return {each: Placed(pose, [atlas]) for each, pose in poses.items()}
    kept = [example for example in group if example in poses]
    near = [kept[max(k - _NEIGHBOURS, 0) : k + _NEIGHBOURS + 1] for k in range(len(kept))]
    return {each: Placed(poses[each], near[k] if serial else kept) for k, each in enumerate(kept)}


def _typical(group: list[Example], match: Matcher) -> Example:
    """Of a few images, the one most like the others, which is neither blank nor a stray."""
    some = [group[k] for k in sorted({len(group) * part // 5 for part in range(1, 5)})]
    return max(some, key=lambda a: sum(match(a, b).score for b in some if b is not a))


def _is_serial(group: list[Example], match: Matcher) -> bool:
    """Whether each image is steadily more like the next than like a distant one."""
    if len(group) < 8:
        return False
    leads = [
        match(group[k], group[k + 1]).score - match(group[k], group[k - len(group) // 2]).score
        for k in np.unique(np.linspace(0, len(group) - 2, 10).astype(int))
    ]
    return bool(np.mean(leads) > max(float(np.std(leads)), 0.05))
