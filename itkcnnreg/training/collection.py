"""Pairs of the user's images, laid on one another rigidly and read only when they are drawn."""

import itertools
import math
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import torch
import torch.nn.functional as F
from scipy.linalg import expm
from torch import Tensor

from ..core.fields import sample
from ..core.geometry import Grid, affine
from ..core.image import MaskedImage, points_on, working_grid
from ..core.resample import resample
from ..errors import InputError
from ..progress import Progress
from .examples import Example
from .pairing import Placed, place

_MOST_PIXELS = {2: 256**2, 3: 80**3}  # of a pair; a larger one gives a part, or a reduced copy
_CACHE = 400e6  # bytes
_MOST_LABELS = 32  # of one pair


class Batch(NamedTuple):
    fixed: Tensor  # (n, 2, *shape): the image and its mask
    moving: Tensor
    labels: list[tuple[Tensor, Tensor] | None]  # each (1, labels, *shape): those in both images


class _Loaded(NamedTuple):
    copy: MaskedImage
    labels: np.ndarray  # on the copy's grid, or empty
    names: np.ndarray  # the values that they take, but for 0

    def masks(self, names: np.ndarray, grid: Grid, matrix: np.ndarray) -> Tensor:
        points, masks = points_on(self.copy.grid, grid, matrix), []
        for some in np.array_split(
            names, min(len(names) * self.labels.size // 10**7 + 1, len(names))
        ):
            masks.append(
                sample(torch.from_numpy(np.equal.outer(some, self.labels))[None].float(), points)
            )
        return torch.cat(masks, 1)


class Collection:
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
        self.placed: dict[Example, Placed] = {}
        for group in [examples] if atlas else groups:
            self.placed |= place(group, atlas, channel, progress)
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

    def draw(self, count: int, rng: np.random.Generator) -> Batch:
        """Labelled pairs come up at least half of the time, however few they are."""
        pairs = []
        for _ in range(count):
            labelled = bool(self.labelled) and rng.random() < 0.5
            choices = self.labelled if labelled else self.training
            first = choices[rng.integers(len(choices))]
            mates = [m for m in self._mates(first, self.held_out) if m.labels or not labelled]
            pair = first, mates[rng.integers(len(mates))]
            pairs.append(self._cut(*(pair if rng.random() < 0.5 else pair[::-1]), rng, jitter=True))
        return _padded(pairs)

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

    def _mates(self, example: Example, barred: set[Example]) -> list[Example]:
        if example in barred or example not in self.placed:
            return []
        partners = self.placed[example].partners
        return [each for each in partners if each is not example and each not in barred]

    def _cut(
        self, fixed: Example, moving: Example, rng: np.random.Generator, jitter: bool
    ) -> Batch:
        grid = _window(working_grid(fixed.image.grids[0]), rng)
        matrix = self.placed[moving].pose @ np.linalg.inv(self.placed[fixed].pose)
        first, second = self._load(fixed), self._load(moving)
        placed = (
            (first, np.eye(len(matrix))),
            (second, matrix @ _jitter(grid, rng) if jitter else matrix),
        )
        views = [
            each.copy.reduced(min(grid.spacing)).resampled(grid, pose).maps for each, pose in placed
        ]
        names = rng.permutation(np.intersect1d(first.names, second.names))[:_MOST_LABELS]
        if not len(names):
            return Batch(views[0], views[1], [None])
        masks = [each.masks(names, grid, pose) for each, pose in placed]
        return Batch(views[0], views[1], [(masks[0] * views[0][:, 1:], masks[1] * views[1][:, 1:])])


def _load(example: Example, channel: int | None) -> _Loaded:
    image = example.image[0]
    grid = Grid.of(image)
    copy = MaskedImage.read(image, channel).reduced(min(working_grid(grid).spacing))
    if example.labels is None:
        return _Loaded(copy, np.empty(0), np.empty(0))
    identity = sitk.Transform(len(grid.size), sitk.sitkIdentity)
    labels = resample(grid.place(example.labels[0]), copy.grid, identity, labels=True)
    values = sitk.GetArrayFromImage(labels)
    names = np.unique(values[values != 0])
    if (names != np.rint(names)).any():
        raise InputError(f"{example.labels.sources[0].name}: labels must be whole numbers")
    return _Loaded(copy, values, names)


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
    """A small turn and shift, as the rigid stage leaves between any two images."""
    spin = rng.normal(0, 0.012, (len(grid.size),) * 2)
    rotation = expm(spin - spin.T)
    return affine(
        rotation, grid.centre - rotation @ grid.centre + rng.normal(0, 0.6 * np.array(grid.spacing))
    )


def _padded(pairs: list[Batch]) -> Batch:
    shape = np.max([pair.fixed.shape[2:] for pair in pairs], 0)

    def pad(maps: Tensor) -> Tensor:
        return F.pad(maps, [int(n) for gap in (shape - maps.shape[2:])[::-1] for n in (0, gap)])

    masks = [pair.labels[0] for pair in pairs]
    return Batch(
        torch.cat([pad(pair.fixed) for pair in pairs]),
        torch.cat([pad(pair.moving) for pair in pairs]),
        [both and (pad(both[0]), pad(both[1])) for both in masks],
    )
