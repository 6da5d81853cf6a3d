"""The task of finding one volume in another at any rotation, which trains the 3D encoder."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..compute import device_of
from ..core.fields import lattice, moved, sample
from ..core.filters import smoothed
from ..networks.descriptors import in_gradients
from ..networks.model import Model
from ..synthetic.draws import Draws
from .distortions import Distortions
from .loop import Task
from .specimens import Specimen, hold_out

_SIDE, _BOX = 48, 1.25  # of the volumes as they are made, and of the box that they turn in
# A search has two levels: their sides, and the most degrees that the right rotation is off there.
_LEVELS = (16, 17), (29, 5)
_SHARPNESS = 40  # of the likelihood, for correlations from 0 to 1
_VALIDATION_BATCHES = 4


class Rotations(Task):
    """A batch is (n, 7, 2, *shape): a volume, its match, and that at five wrong rotations."""

    def __init__(self, model: Model, specimens: list[Specimen]) -> None:
        super().__init__(model)
        self.training, self.validation = (
            Distortions(part, 3, self.settings["generated"], device_of(self.network), _SIDE)
            for part in hold_out(specimens)
        )
        self.training.check()

    def draw(self, rng: np.random.Generator) -> Tensor:
        return self._laid(self.training, *_LEVELS[int(rng.random() < 0.3)], rng)

    def loss(self, laid: Tensor) -> Tensor:
        """The cross-entropy over rotations and shifts. Some pairs have no answer to be found."""
        scores = _SHARPNESS * self._correlations(laid)
        right = scores[:, 0].roll([1] * 3, [1, 2, 3])[:, :3, :3, :3].flatten(1).logsumexp(1)
        return 4 * torch.log1p((scores.flatten(1).logsumexp(1) - right) / 4).mean()

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """The median error of the best shift in pixels, and the share of pairs that are lost."""
        scores = torch.cat([*map(self._correlations, self._validation_pairs)])
        turn, *shift = torch.unravel_index(scores.flatten(1).argmax(1), scores.shape[1:])
        shifts = torch.stack(shift).float()
        errors = torch.minimum(shifts, scores.shape[-1] - shifts).norm(dim=0)
        lost = (turn > 0) | (errors > 2)
        return {"error": float(errors.median()), "lost": float(lost.float().mean())}

    @cached_property
    def _validation_pairs(self) -> list[Tensor]:
        rng = np.random.default_rng([self.settings["seed"], 0, 1])
        return [self._laid(self.validation, *_LEVELS[0], rng) for _ in range(_VALIDATION_BATCHES)]

    def _correlations(self, laid: Tensor) -> Tensor:
        maps = self.network(laid.flatten(0, 1))[:, :-1]
        maps = F.normalize(maps.flatten(1)).view(len(laid), -1, *maps.shape[1:])
        spectra = torch.fft.rfftn(maps, laid.shape[3:])
        return torch.fft.irfftn((spectra[:, 1:] * spectra[:, :1].conj()).sum(2), laid.shape[3:])

    def _laid(
        self, source: Distortions, side: int, degrees: float, rng: np.random.Generator
    ) -> Tensor:
        count, shape = self.settings["batch"], (_SIDE,) * 3
        pairs, draws = source.draw(rng, count, shape), Draws(rng, count, shape, source.device)
        views = [pairs.fixed * _frame(draws, 0.1), pairs.moving * _frame(draws, 0.45)]
        views = [in_gradients(smoothed(each, (side,) * 3, 0.5 * _SIDE / side)) for each in views]
        axes = Rotation.random(2 * count, rng).apply([1, 0, 0])
        angles = np.r_[degrees * rng.random(count) ** 0.5, rng.uniform(30, 60, count)]
        near, off = (
            Rotation.from_rotvec(axes * angles[:, None], True).as_matrix().reshape(2, -1, 3, 3)
        )
        # Half turns about an oval body's own axes are the hardest to tell from the truth.
        halves = [np.diag(2 * axis - 1) @ near for axis in np.eye(3)]
        base, far = Rotation.random(2 * count, rng).as_matrix().reshape(2, -1, 3, 3)
        zoom = np.exp(rng.normal(0, degrees / 400, (count, 1, 1)))
        turns = [base, *(each @ base * zoom for each in (near, *halves, off, far))]
        box, laid = lattice((round(_BOX * side),) * 3, pairs.fixed), []
        for number, turn in enumerate(turns):
            shift = rng.uniform(-1, 1, (count, 3, 1)) / side * (number > 0)
            matrices = np.pad(np.concatenate([_BOX * turn, shift], 2), [(0, 0), (0, 1), (0, 0)])
            laid.append(sample(views[min(number, 1)], moved(box, matrices)))
        return torch.stack(laid, 1)


def _frame(draws: Draws, share: float) -> Tensor:
    """Factors of image and mask. A `share` shows only a part, padded or masked where it is cut.

    Each is its own, so that the frames of a pair say nothing of its pose.
    """
    points = draws.points() / (_SIDE / 2)
    part = draws.chance(share)
    away = points - draws.uniform(-0.3, 0.3, 3) * (0.3 + part)
    turned = (draws.rotations() @ away.flatten(2)).view(away.shape)
    half = draws.uniform(0.75, 1.3, 3).lerp(draws.between(0.3, 0.9, 3), part)
    scanned = ((half - turned.abs()).amin(1, keepdim=True) * _SIDE / 2 + 0.5).clamp(0, 1)
    ball = (8 * (1 - points.square().sum(1, keepdim=True).sqrt())).clamp(0, 1)
    return torch.cat([scanned * ball, torch.maximum(scanned, draws.chance(0.5))], 1)
