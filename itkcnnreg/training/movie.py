"""Fitting a deformable model to one movie."""

import copy
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..compute import device
from ..networks.model import Model
from ..progress import Progress
from .loop import fit
from .unsupervised import SMOOTHNESS, Batch, PairSampler, Unsupervised, masks_of

_SETTINGS, _DICE = {"batch": 2, "rate": 1e-3, "schedule": "linear", "seed": 0}, 4.0
_MOST_PIXELS = {2: 160**2, 3: 40**3}  # of a part of a pair
_MOST_LABELS = 10  # of one part
_MOST_FRAMES, _MOST_LABELLED = 48, 96  # which wait in memory


class Laid(NamedTuple):
    """A frame, roughly laid on the atlas."""

    maps: Tensor  # (1, 2, *shape): the marker, and 1 where the frame reaches
    labels: np.ndarray | None


class _Pairs(PairSampler):
    def __init__(self, atlas: Laid, frames: list[Laid], checks: list[Laid]) -> None:
        self.atlas, self.frames, self.checks = atlas, frames, checks
        self.labelled = [frame for frame in frames if frame.labels is not None]

    def validation(self, count: int) -> list[Batch]:
        return [Batch(self.atlas.maps, frame.maps.float(), [None]) for frame in self.checks[:count]]

    def pair(self, labelled: bool, rng: np.random.Generator) -> Batch:
        """A part of a frame and of the atlas around some tissue, mirrored at random."""
        choices = self.labelled if labelled else self.frames
        frame = choices[rng.integers(len(choices))]
        shape = np.array(frame.maps.shape[2:])
        size = shape.copy()
        while size.prod() > _MOST_PIXELS[len(size)]:
            size[size.argmax()] -= 1
        weights = self.atlas.maps[0, 0].relu().square().flatten().double().numpy() + 1e-12
        middle = np.unravel_index(rng.choice(len(weights), p=weights / weights.sum()), shape)
        start = (middle - size // 2).clip(0, shape - size)
        part: Any = (..., *map(slice, start, start + size))
        axes = (np.flatnonzero(rng.random(len(size)) < 0.5) + 2).tolist()
        fixed, moving = (each.maps[part].float().flip(axes) for each in (self.atlas, frame))
        if frame.labels is None or self.atlas.labels is None:
            return Batch(fixed, moving, [None])
        both = self.atlas.labels[part], frame.labels[part]
        names = rng.permutation(np.setdiff1d(np.intersect1d(*both), 0))[:_MOST_LABELS]
        a, b = (masks_of(each, names).flip(axes) for each in both)
        return Batch(fixed, moving, [(a, b) if len(names) else None])


def spread_frames(indices: list[int], labelled: Container[int]) -> list[int]:
    """Those to fit on: from all through the movie, and more of those that have labels."""
    groups = (indices, _MOST_FRAMES), ([k for k in indices if k in labelled], _MOST_LABELLED)
    return sorted({k for group, most in groups for k in group[:: len(group) // most + 1]})


def fit_to_movie(
    start: Model, laid: Iterator[Laid], settings: dict[str, Any], progress: Progress
) -> Model:
    """A copy of `start` that has been trained on the atlas, which comes first, and these frames.

    `settings` hold the steps, loss and smoothness. Without labels, it keeps the weights of `start`
    if those register frames that were held out better.
    """
    atlas = next(laid)
    frames = [Laid(maps.half(), labels) for maps, labels in laid]
    model, bare = copy.deepcopy(start), [frame for frame in frames if frame.labels is None]
    checks = bare[3::6][:8]
    training = [frame for frame in frames if not any(frame is each for each in checks)]
    settings = _SETTINGS | {"smoothness": SMOOTHNESS[settings["loss"]]} | settings
    settings["dice"] = _DICE if len(bare) < len(frames) else 0.0
    settings |= {"frames": len(training), "start": Path(start.name).name}
    model.name, model.training = "fitted", {"settings": settings, "curve": []}
    model.network.to(device())
    task = Unsupervised(model, _Pairs(atlas, training, checks or frames[:2]))
    fit(model, task, progress, checks=1)
    before, after = (row["ncc"] for row in model.training["curve"])
    if after < before and not settings["dice"]:
        model.network.load_state_dict(start.network.state_dict())
        model.training = copy.deepcopy(start.training)
        model.name = start.name
    return model
