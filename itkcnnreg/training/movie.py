"""Fitting a deformable model to one movie."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compute import device
from ..networks.model import Model
from ..networks.unets import FieldNetwork
from ..options import MovieLoss
from ..progress import Progress
from .collection import Batch
from .loop import Budget, fit
from .unsupervised import SMOOTHNESS, Unsupervised

_RATE, _BATCH, _DICE = 1e-3, 2, 4.0
_MOST_PIXELS = {2: 160**2, 3: 40**3}  # of a part of a pair
_MOST_LABELS = 10  # of one part


class Laid(NamedTuple):
    """A frame, roughly laid on the atlas."""

    maps: Tensor  # (1, 2, *shape): the marker, and 1 where the frame reaches
    labels: np.ndarray | None


@dataclass
class _Pairs:
    atlas: Laid
    frames: list[Laid]
    checks: list[Laid]

    def draw(self, count: int, rng: np.random.Generator) -> Batch:
        """Labelled frames come up at least half of the time."""
        labelled, pairs = [frame for frame in self.frames if frame.labels is not None], []
        for _ in range(count):
            choices = labelled if labelled and rng.random() < 0.5 else self.frames
            pairs.append(self._cut(choices[rng.integers(len(choices))], rng))
        fixed, moving, labels = zip(*pairs, strict=True)
        return Batch(torch.cat(fixed), torch.cat(moving), [each[0] for each in labels])

    def validation(self, count: int) -> list[Batch]:
        return [Batch(self.atlas.maps, frame.maps.float(), [None]) for frame in self.checks[:count]]

    def _cut(self, frame: Laid, rng: np.random.Generator) -> Batch:
        """A part around some tissue, mirrored at random."""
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
        a, b = (torch.from_numpy(np.equal.outer(names, e))[None].float().flip(axes) for e in both)
        return Batch(fixed, moving, [(a, b) if len(names) else None])


def fit_to_movie(
    start: Model,
    atlas: Laid,
    frames: list[Laid],
    *,
    steps: int,
    loss: MovieLoss,
    smoothness: float | None,
    progress: Progress,
) -> Model:
    """A copy of `start` that has been trained on these frames, and on any labels that they have.

    Without labels, it keeps the weights of `start` if those register frames that were held out
    better.
    """
    model, bare = copy.deepcopy(start), [frame for frame in frames if frame.labels is None]
    checks = bare[3::6][:8]
    training = [frame for frame in frames if not any(frame is each for each in checks)]
    settings: dict[str, Any] = {
        "batch": _BATCH,
        "rate": _RATE,
        "loss": loss,
        "smoothness": SMOOTHNESS[loss] if smoothness is None else smoothness,
        "dice": _DICE if len(bare) < len(frames) else 0.0,
    }
    assert isinstance(model.network, FieldNetwork)
    pairs = _Pairs(atlas, training, checks or frames[:2])
    task = Unsupervised(model.network.to(device()), model.inputs, pairs, *settings.values())
    settings |= {"steps": steps, "frames": len(training), "start": Path(start.name).name}
    model.name, model.training = "fitted", {"settings": settings, "curve": []}
    budget = Budget(steps, None)
    fit(model, task, budget=budget, schedule="linear", seed=0, checks=1, progress=progress)
    before, after = (row["ncc"] for row in model.training["curve"])
    if after < before and not settings["dice"]:
        model.network.load_state_dict(start.network.state_dict())
        model.training = copy.deepcopy(start.training)
        model.name = start.name
    return model
