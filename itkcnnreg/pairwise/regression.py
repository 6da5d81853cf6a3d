"""The regressing networks as a pairwise method: predict again while the images get more alike."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compute import device_of
from ..core.geometry import View
from ..core.similarity import ncc
from ..networks.inputs import Inputs, standardise
from ..networks.poses import compose, warp
from ..networks.regressors import Regressor
from ..stages.matching import Matches, Method, Proposals, centred_starts
from ..stages.window import Window
from .intensities import refine_on_detail
from .tensors import cut, to_array, to_matrices, to_poses, zooms

_ANGLES = 8
_MOST_PREDICTIONS = 10


class Copies(NamedTuple):
    view: View
    shown: Tensor  # (2, side, side): the network's input
    image: Tensor  # (2, 2 side, 2 side): the standardised image and its mask, to judge and refine


Pairs = Sequence[tuple[Copies, Copies]]


class Regression(Method[Copies]):
    def __init__(self, network: Regressor, inputs: Inputs) -> None:
        self.network, self.inputs, self.device = network.eval(), inputs, device_of(network)

    @torch.inference_mode()
    def prepare(self, windows: Sequence[Window]) -> list[Copies]:
        shown = self.inputs(*cut(windows, self.network.side, device=self.device))
        signal, valid = cut(windows, 2 * self.network.side, device=self.device)
        images = torch.cat([standardise(signal, valid), valid], 1)
        return [Copies(window.view, shown[k], images[k]) for k, window in enumerate(windows)]

    @torch.inference_mode()
    def propose(self, pairs: Pairs, starts: np.ndarray | None = None) -> Proposals:
        starts = centred_starts(pairs, _ANGLES) if starts is None else starts
        tries = [pair for pair in pairs for _ in starts[0]]
        poses, zoom = (
            to_poses(starts.reshape(-1, 3, 3), tries, self.device),
            zooms(tries, self.device),
        )
        shown = [torch.stack([pair[k].shown for pair in tries]) for k in range(2)]
        images = _images(tries)
        scores, active = (
            _likeness(images[0], images[1], poses, zoom),
            torch.arange(len(tries), device=self.device),
        )
        for _ in range(_MOST_PREDICTIONS):
            # Always from the original copy, through the composed pose, so that nothing blurs.
            step = self.network(
                shown[0][active], warp(shown[1][active], poses[active], zoom[active])
            )
            tried = compose(poses[active], step, zoom[active])
            likeness = _likeness(images[0][active], images[1][active], tried, zoom[active])
            better = likeness > scores[active]
            active = active[better]
            poses[active], scores[active] = tried[better], likeness[better]
            if not len(active):
                break
        shape = starts.shape
        return Proposals(to_matrices(poses, tries).reshape(shape), to_array(scores.view(shape[:2])))

    @torch.inference_mode()
    def refine(self, pairs: Pairs, starts: np.ndarray) -> Matches:
        (fixed, moving), zoom = _images(pairs), zooms(pairs, self.device)
        found = refine_on_detail(fixed, moving, to_poses(starts, pairs, self.device), zoom, 15)
        scores = to_array(_likeness(fixed, moving, found.poses, zoom))
        return Matches(to_matrices(found.poses, pairs), scores, to_array(found.information))


def _images(pairs: Pairs) -> list[Tensor]:
    return [torch.stack([pair[k].image for pair in pairs]) for k in range(2)]


def _likeness(fixed: Tensor, moving: Tensor, poses: Tensor, zoom: Tensor) -> Tensor:
    return ncc(fixed[:, 0], warp(moving[:, :1], poses, zoom))
