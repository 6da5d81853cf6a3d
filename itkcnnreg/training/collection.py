"""Pairs of the user's images, laid on one another rigidly and read only when they are drawn."""

import itertools
import math
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import torch
from scipy.linalg import expm
from torch import Tensor

from ..core.fields import sample
from ..core.geometry import Grid, about
from ..core.image import MaskedImage, points_on, working_grid
from ..core.resample import resample
from ..errors import InputError
from ..progress import Progress, counted
from ..stages.learned import Learned
from ..stages.linear import Match
from ..stages.stage import Pair
from .examples import Example
from .unsupervised import Batch, PairSampler, masks_of

_MOST_PIXELS = {2: 256**2, 3: 80**3}  # of a pair; a larger one gives a part, or a reduced copy
_CACHE = 400e6  # bytes
_MOST_LABELS = 32  # of one pair
_LEAST_SCORE = 0.2  # of an image that is placed
_NEIGHBOURS = 2  # how far apart serial sections pair


class _Loaded(NamedTuple):
    image: MaskedImage
    labels: np.ndarray  # on the image's grid, or empty
    names: np.ndarray  # the values that they take, but for 0

    def masks(self, names: np.ndarray, grid: Grid, matrix: np.ndarray) -> Tensor:
        """A few at a time, as all at full size could fill the memory."""
        points = points_on(self.image.grid, grid, matrix)
        parts = np.array_split(names, min(len(names) * self.labels.size // 10**7 + 1, len(names)))
        return torch.cat([sample(masks_of(self.labels, some), points) for some in parts], 1)


class Collection(PairSampler):
    def __init__(
        self,
        groups: list[list[Example]],
        atlas: Example | None,
        channel: int | None,
        progress: Progress,
    ) -> None:
        examples = [example for group in groups for example in group]
        largest = max(math.prod(working_grid(each.image.grids[0]).size) for each in examples)
        self._load = lru_cache(max(int(_CACHE / 12 / largest), 2))(partial(_load, channel=channel))
        self._match = partial(_match, channel=channel)
        self.poses: dict[Example, np.ndarray] = {}  # from its group's space to each image
        self.partners: dict[Example, list[Example]] = {}  # which may include itself
        for group in [examples] if atlas else groups:
            self._place(group, atlas, progress)
        self.usable = usable = [each for each in examples if self._mates(each, set())]
        if not usable:
            raise InputError(
                "training needs at least two images with tissue that match one another; "
                "--loss supervised can learn from one"
            )
        scarce = sum(each.labels is not None for each in usable) < 10
        spare = [each for each in usable if not (scarce and each.labels)]
        self.held_out = set(spare[len(spare) - len(spare) // 10 :])
        self.training = [each for each in usable if self._mates(each, self.held_out)]
        self.labelled = [
            each
            for each in self.training
            if each.labels and any(mate.labels for mate in self._mates(each, self.held_out))
        ]

    def pair(self, labelled: bool, rng: np.random.Generator) -> Batch:
        choices = self.labelled if labelled else self.training
        first = choices[rng.integers(len(choices))]
        mates = [m for m in self._mates(first, self.held_out) if m.labels or not labelled]
        second = mates[rng.integers(len(mates))]
        fixed, moving = (first, second) if rng.random() < 0.5 else (second, first)
        return self._cut(fixed, moving, rng, jitter=True)

    def validation(self, count: int) -> list[Batch]:
        """Pairs with a held-out image. Scarce labels are all trained on, and serve here too."""
        held = [each for each in self.usable if each in self.held_out]
        choices = [each for each in held if each.labels] or self.labelled or held or self.training
        rng, pairs = np.random.default_rng(0), []
        for first in itertools.islice(itertools.cycle(choices), count):
            mates = self._mates(first, set())
            mates = [mate for mate in mates if mate.labels] or mates
            pairs.append(self._cut(first, mates[rng.integers(len(mates))], rng, jitter=False))
        return pairs

    def _place(self, group: list[Example], atlas: Example | None, progress: Progress) -> None:
        """Images pair with the atlas, with near sections, or else with any. Strays are left out."""
        anchor = atlas or self._typical(group)
        serial = atlas is None and self._is_serial(group)
        self.poses[anchor] = np.eye(len(group[0].image.grids[0].size) + 1)
        middle = group.index(anchor) if serial else 0
        for side in (group[middle:], group[:middle][::-1]):
            last = anchor
            for each in counted(side, "Placing", len(side), progress):
                if each is not anchor and (found := self._match(last, each)).score > _LEAST_SCORE:
                    self.poses[each] = found.matrix @ self.poses[last]
                    last = each if serial else anchor
        kept = [each for each in group if each in self.poses]
        for k, each in enumerate(kept):
            near = kept[max(k - _NEIGHBOURS, 0) : k + _NEIGHBOURS + 1]
            self.partners[each] = [atlas] if atlas else near if serial else kept

    def _typical(self, group: list[Example]) -> Example:
        """Of a few images, the one most like the others, which is neither blank nor a stray."""
        some = [group[k] for k in sorted({len(group) * part // 5 for part in range(1, 5)})]
        return max(some, key=lambda a: sum(self._match(a, b).score for b in some if b is not a))

    def _is_serial(self, group: list[Example]) -> bool:
        """Whether each image is steadily more like the next than like a distant one."""
        if len(group) < 8:
            return False
        leads = [
            self._match(group[k], group[k + 1]).score
            - self._match(group[k], group[k - len(group) // 2]).score
            for k in np.unique(np.linspace(0, len(group) - 2, 10).astype(int))
        ]
        return bool(np.mean(leads) > max(float(np.std(leads)), 0.05))

    def _mates(self, example: Example, barred: set[Example]) -> list[Example]:
        partners = [] if example in barred else self.partners.get(example, [])
        return [each for each in partners if each is not example and each not in barred]

    def _cut(
        self, fixed: Example, moving: Example, rng: np.random.Generator, jitter: bool
    ) -> Batch:
        grid = _window(working_grid(fixed.image.grids[0]), rng)
        matrix = self.poses[moving] @ np.linalg.inv(self.poses[fixed])
        matrix = matrix @ _jitter(grid, rng) if jitter else matrix
        first, second = self._load(fixed), self._load(moving)
        placed, pixel = [(first, np.eye(len(matrix))), (second, matrix)], min(grid.spacing)
        views = [each.image.reduced(pixel).resampled(grid, pose).maps for each, pose in placed]
        names = rng.permutation(np.intersect1d(first.names, second.names))[:_MOST_LABELS]
        if not len(names):
            return Batch(views[0], views[1], [None])
        masks = [each.masks(names, grid, pose) for each, pose in placed]
        return Batch(views[0], views[1], [(masks[0] * views[0][:, 1:], masks[1] * views[1][:, 1:])])


def _match(first: Example, second: Example, channel: int | None) -> Match:
    fixed, moving = (MaskedImage.read(each.image[0], channel) for each in (first, second))
    if Pair(fixed, moving).blank:
        return Match(np.eye(len(fixed.grid.size) + 1), 0.0, 0.0)
    return Learned().match(fixed, moving, None, False)


def _load(example: Example, channel: int | None) -> _Loaded:
    grid = Grid.of(whole := example.image[0])
    image = MaskedImage.read(whole, channel).reduced(min(working_grid(grid).spacing))
    if example.labels is None:
        return _Loaded(image, np.empty(0), np.empty(0))
    identity = sitk.Transform(len(grid.size), sitk.sitkIdentity)
    labels = resample(grid.place(example.labels[0]), image.grid, identity, labels=True)
    values = sitk.GetArrayFromImage(labels)
    names = np.unique(values[values != 0])
    if (names != np.rint(names)).any():
        raise InputError(f"{example.labels.sources[0].name}: labels must be whole numbers")
    return _Loaded(image, values, names)


def _window(grid: Grid, rng: np.random.Generator) -> Grid:
    """The whole grid if it is small enough; else a part of it, or of a coarser one."""
    dimension = len(grid.size)
    excess = (math.prod(grid.size) / _MOST_PIXELS[dimension]) ** (1 / dimension)
    if excess <= 1:
        return grid
    coarser = 2 ** int(rng.integers(math.ceil(math.log2(excess)) + 1))
    grid = grid.with_pixel(np.multiply(grid.spacing, coarser))
    size = np.ceil(np.multiply(grid.size, min(coarser / excess, 1))).astype(int)
    return grid.window(rng.integers(grid.size - size + 1), tuple(size.tolist()))


def _jitter(grid: Grid, rng: np.random.Generator) -> np.ndarray:
    """A small rotation and shift, as the rigid stage leaves between any two images."""
    spin = rng.normal(0, 0.012, (len(grid.size),) * 2)
    matrix = about(expm(spin - spin.T), grid.centre)
    matrix[:-1, -1] += rng.normal(0, 0.6 * np.array(grid.spacing))
    return matrix
