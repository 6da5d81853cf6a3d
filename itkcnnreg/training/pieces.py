"""Random pieces of real specimens, in the place of generated scenes."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.filters import blur, resize
from ..synthetic.draws import Draws
from ..synthetic.scenes import Scenes
from .specimens import Specimen

_THIN = 16  # fewer planes are no volume


class Pieces:
    def __init__(
        self, specimens: list[Specimen], dimension: int, device: torch.device, whole: int
    ) -> None:
        """With `whole`, each specimen is shown entire, across about that many pixels."""
        self.whole, self.real = whole, list[list[Specimen]]()  # each at a few scales
        for each in specimens:
            if dimension == 2 or _is_volume(each):
                largest = max(each.planes.shape)
                factors = [largest / whole] if whole else [k for k in (1, 2, 3) if k < largest / 50]
                self.real.append([_reduced(each, factor, device) for factor in factors or [1]])

    def put(self, scenes: Scenes, count: int, draws: Draws, gap: Tensor, other: Tensor) -> None:
        """In place of the first `count` scenes."""
        rng = draws.rng
        sizes = np.array([copies[0].planes.numel() for copies in self.real]) ** 0.4
        chosen = np.bincount(rng.choice(len(sizes), count, p=sizes / sizes.sum()))
        gaps, pieces = iter(gap.flatten().tolist()), []
        for copies, number in zip(self.real, chosen, strict=False):
            if number:
                specimen = copies[rng.integers(len(copies))]
                windows = [self._window(specimen, draws, next(gaps)) for _ in range(number)]
                pieces.append(self._pieces(specimen.planes, np.array(windows), draws.shape))
        real = torch.cat(pieces)
        real = real / real.flatten(1).amax(1).view(gap[:count].shape).clamp_min(0.05)
        draws = Draws(rng, count, draws.shape, draws.device)
        body = draws.blur((real > 0.1).float(), draws.between(2, 6))
        scenes.core[:count] = ((body - draws.uniform(0.6, 0.9)) * 12).clamp(0, 1)
        scenes.anatomy[:count] = blur(real, 0.5)
        scenes.shown[:count] = real.lerp(
            _other_greys(draws, real), other[:count] * draws.chance(0.75, 2)
        )

    def _window(self, specimen: Specimen, draws: Draws, gap: float) -> np.ndarray:
        """(3, 4): a turned and scaled view of it. In 2D its third axis crosses the gap."""
        rng, size = draws.rng, np.array(specimen.planes.shape[::-1])
        free = 3 if _is_volume(specimen) else 2
        rotation = np.eye(3)
        rotation[:free, :free] = np.linalg.qr(rng.normal(size=(free, free)))[0]
        zoom = rng.uniform(0.75, 1.15) if self.whole else math.exp(rng.uniform(-0.4, 0.3))
        centre = rng.uniform(-0.5, 0.5, 3) * (0.1 if self.whole else 1)
        if free == 2:  # whole planes, one apart if they are aligned
            gap = float(specimen.aligned and gap > 0)
            centre[2] = (2 * rng.integers(size[2] - gap) + 1 + gap) / size[2] - 1
        sides = [*np.multiply(draws.shape[::-1], zoom), 2 * gap][:3]
        return np.c_[rotation * sides / size[:, None], centre]

    def _pieces(self, planes: Tensor, windows: np.ndarray, shape: tuple[int, ...]) -> Tensor:
        size = [len(windows), 1, *(2, *shape)[-3:]]
        points = F.affine_grid(planes.new_tensor(windows), size, False).flatten(0, 1)[None]
        padding = "zeros" if self.whole else "reflection"
        pieces = F.grid_sample(planes[None, None], points, "bilinear", padding, False)
        return pieces.view(len(windows), -1, *shape).expand(-1, 2, *shape)


def _is_volume(specimen: Specimen) -> bool:
    return specimen.aligned and len(specimen.planes) >= _THIN


def _reduced(specimen: Specimen, factor: float, device: torch.device) -> Specimen:
    planes = specimen.planes.to(device)
    factors = np.array([factor if _is_volume(specimen) else 1, factor, factor])
    shape = np.ceil(planes.shape / factors).astype(int).tolist()
    if factor > 1:
        shape[0] = max(shape[0], min(_THIN, len(planes)))
        planes = resize(planes[None, None], shape, (0.4 * factors * (factors > 1)).tolist())[0, 0]
    return Specimen(planes, specimen.aligned, specimen.fills_frame)


def _other_greys(draws: Draws, views: Tensor) -> Tensor:
    """Each view through a random curve that keeps only black."""
    place = 4 * views ** draws.between(0.6, 1.5, 2)
    hats = [(1 - (place - k).abs()).relu() * draws.uniform(0.05, 1, 2) for k in range(1, 5)]
    return torch.stack(hats).sum(0)
