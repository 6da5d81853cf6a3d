"""The correlation network as a pairwise method."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..compute import device_of
from ..core.geometry import View
from ..core.optimiser import Refined, refine
from ..networks.balance import balance
from ..networks.correlation import CorrelationNetwork
from ..networks.encoder import Features
from ..networks.inputs import Inputs
from ..networks.poses import distance, warp
from ..pairwise.tensors import cut, to_array, to_matrices, to_poses, zooms
from .matching import Matches, Method, Proposals
from .window import Window

_CANDIDATES = 5
_TIE, _MOST_RIVALS = 0.1, 3  # how close a score is a rival, and how many are compared
_FINE_STEPS, _COARSE_STEPS = 5, 12
_SETTLED, _NEARLY = 0.1, 0.2  # a last step in pixels of the maps: for an answer, and for a rival


class Encoded(NamedTuple):
    view: View
    features: Features  # a batch of one


Pairs = Sequence[tuple[Encoded, Encoded]]


class Correlation(Method[Encoded]):
    def __init__(self, network: CorrelationNetwork, inputs: Inputs) -> None:
        self.network, self.inputs, self.device = network.eval(), inputs, device_of(network)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a Dask worker: torch cannot send shared filters as they are."""
        return _rebuilt, (self.network.settings, self.network.state_dict(), self.inputs)

    @torch.inference_mode()
    def prepare(self, windows: Sequence[Window]) -> list[Encoded]:
        features = self.network.encoder(
            self.inputs(*cut(windows, self.network.side, device=self.device))
        )
        return [Encoded(w.view, features.take(slice(k, k + 1))) for k, w in enumerate(windows)]

    @torch.inference_mode()
    def propose(self, pairs: Pairs, starts: np.ndarray | None = None) -> Proposals:
        poses, scores = (
            self._search(pairs) if starts is None else _descend(pairs, starts, self.device)
        )
        return Proposals(to_matrices(poses, pairs), to_array(scores))

    @torch.inference_mode()
    def refine(self, pairs: Pairs, starts: np.ndarray) -> Matches:
        (fixed, moving), zoom = _batches(pairs), zooms(pairs, self.device)
        found = _refined(fixed, moving, to_poses(starts, pairs, self.device), zoom)
        scores = to_array(_score(fixed, moving, found.poses, zoom))
        return Matches(to_matrices(found.poses, pairs), scores, to_array(found.information))

    @torch.inference_mode()
    def likeness(self, pairs: Pairs, starts: np.ndarray) -> np.ndarray:
        (fixed, moving), zoom = _batches(pairs), zooms(pairs, self.device)
        poses = to_poses(starts, pairs, self.device)
        return to_array(_refined(fixed, moving, poses, zoom).similarity)

    @torch.inference_mode()
    def balance(self, pairs: Pairs, starts: np.ndarray) -> np.ndarray:
        (fixed, moving), poses = _batches(pairs), to_poses(starts, pairs, self.device)
        return to_matrices(
            balance(fixed.fine, moving.fine, poses, zooms(pairs, self.device)), pairs
        )

    def _search(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        # The moving image's spectra are the costly part, so pairs that share one go together.
        groups: dict[int, list[int]] = {}
        for index, (_, moving) in enumerate(pairs):
            groups.setdefault(id(moving), []).append(index)
        zoom, correlations = zooms(pairs, self.device), []
        for members in groups.values():
            spectra = self.network.spectra(pairs[members[0]][1].features.coarse)
            fixed = torch.cat([pairs[k][0].features.coarse for k in members])
            correlations.append(self.network.correlate(fixed, spectra, zoom[torch.tensor(members)]))
        # Joined as they lie in memory, with the shifts outermost.
        joined = torch.cat([each.permute(2, 3, 0, 1) for each in correlations], 2)
        poses, scores = self.network.peaks(joined.permute(2, 3, 0, 1), _CANDIDATES)
        order = torch.tensor([k for members in groups.values() for k in members]).argsort()
        return poses[order], _settle_ties(pairs, poses[order], scores[order])


def _rebuilt(settings: dict[str, int], weights: dict[str, Tensor], inputs: Inputs) -> Correlation:
    network = CorrelationNetwork(**settings)
    network.load_state_dict(weights)
    return Correlation(network, inputs)


def _refined(fixed: Features, moving: Features, poses: Tensor, zoom: Tensor) -> Refined:
    maps = fixed.fine, fixed.valid, moving.fine, moving.valid
    return refine(*maps, poses, zoom, _FINE_STEPS, _SETTLED)


def _settle_ties(pairs: Pairs, poses: Tensor, scores: Tensor) -> Tensor:
    """Rank close rivals by the fine maps too, which tell the ends of a symmetric section apart."""
    close = (scores > scores[:, :1] - _TIE) & (distance(poses, poses[:, :1]) > 0.15)
    close[:, 0] = close.any(1)
    close[:, _MOST_RIVALS:] = False
    if not close.any():
        return scores
    tried = [pairs[row] for row in close.nonzero()[:, 0].tolist()]
    (fixed, moving), zoom = _batches(tried), zooms(tried, scores.device)
    found = refine(
        fixed.fine, fixed.valid, moving.fine, moving.valid, poses[close], zoom, 3, _NEARLY
    )
    merits = torch.full_like(scores, -torch.inf)
    merits[close] = 0.6 * scores[close] + 1.2 * found.similarity
    # The winner takes the best score, so that pairs stay comparable. The rest fall behind.
    losses = merits.amax(1, keepdim=True) - merits
    return torch.where(close, scores[:, :1] - losses, scores - losses[:, :1].nan_to_num())


def _descend(pairs: Pairs, starts: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    (fixed, moving), zoom = _batches(pairs), zooms(pairs, device)
    masks = [F.avg_pool2d(features.valid, 2) for features in (fixed, moving)]
    poses = [
        refine(fixed.coarse, masks[0], moving.coarse, masks[1], start, zoom, _COARSE_STEPS).poses
        for start in to_poses(starts, pairs, device).unbind(1)
    ]
    return torch.stack(poses, 1), torch.stack([_score(fixed, moving, p, zoom) for p in poses], 1)


def _score(fixed: Features, moving: Features, poses: Tensor, zoom: Tensor) -> Tensor:
    return (fixed.coarse * warp(moving.coarse, poses, zoom)).sum((1, 2, 3)) * zoom


def _batches(pairs: Pairs) -> list[Features]:
    """The fixed images' features, and the moving images'."""
    return [
        Features(*map(torch.cat, zip(*(item.features for item in side), strict=True)))
        for side in zip(*pairs, strict=True)
    ]
