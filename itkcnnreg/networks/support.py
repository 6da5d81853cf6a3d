"""Keeping a change of the field only where the images bear it out."""

import torch
from torch import Tensor

from ..core.filters import blur
from ..core.similarity import local_correlation
from .pyramid import Level

_REACH, _SHARED = 2.5, 0.05  # nodes that have a say in a place, and the say of the whole image
_DOUBTED, _BORNE_OUT = 0.1, 0.5  # gains less losses, as a share of both


class Support:
    """Judges by a measure that ignores contrast, and that no step optimises.

    It counts a close match for far more than a fair one. Stretching a bare brain over a scalp, or
    crushing a cavity, gains fair matches and spoils close ones.
    """

    def __init__(self, level: Level, field: Tensor, stiffness: float) -> None:
        self.level, self.reach = level, _REACH * max(stiffness, 1)
        self.field, self.merit = field, self._merit(field)

    def move_towards(self, field: Tensor) -> Tensor:
        """Take as much of the way to `field` as gains, place by place, and return the result."""
        merit = self._merit(field)
        gain = (merit[0] - self.merit[0]) * torch.minimum(merit[1], self.merit[1])
        sums = blur(torch.cat([gain, gain.abs()], 1), self.reach)
        net, gross = (sums + _SHARED * sums.mean(tuple(range(2, sums.ndim)), True)).split(1, 1)
        share = ((net / (gross + 1e-6) - _DOUBTED) / (_BORNE_OUT - _DOUBTED)).clamp(0, 1)
        self.field = self.field.lerp(field, share)
        self.merit = self.merit[0].lerp(merit[0], share), self.merit[1].lerp(merit[1], share)
        return self.field

    def _merit(self, field: Tensor) -> tuple[Tensor, Tensor]:
        """The cube of the information that a window of one image gives on the other; its cover."""
        squared, cover = local_correlation(
            self.level.fixed[:, :1], *self.level.seen(field), 1, 1e-3
        )
        return (-(1.02 - squared.clamp_max(1)).log()).relu() ** 3, cover
