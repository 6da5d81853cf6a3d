"""The specimens to train on: the user's stacks at a working size, and generated ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import SimpleITK as sitk
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.filters import blur
from ..core.foreground import Foreground, find_foreground
from ..core.image import MaskedImage
from ..errors import InputError
from ..io.series import Series
from ..progress import Progress, counted
from . import phantoms
from .ahead import ahead
from .pairs import Specimen

_LARGEST_SIDE = 288
_MOST_SECTIONS = 400  # of one stack; a longer one gives its middle
_PHANTOMS = 1500


class Pool:
    """Draws real and generated specimens. Generated ones are made when first drawn."""

    def __init__(
        self, real: list[Specimen], generated: float, textures: float, seed: Sequence[int]
    ) -> None:
        self.real, self.textures, self.seed = real, textures, seed
        self.generated = generated if real else 1.0
        sizes = np.sqrt([specimen.planes.numel() for specimen in real])
        self.odds = sizes / sizes.sum()
        self.made: dict[int, Specimen] = {}

    def draw(self, count: int, rng: np.random.Generator) -> list[Specimen]:
        return [
            self._phantom(int(rng.integers(_PHANTOMS)))
            if rng.random() < self.generated
            else self.real[rng.choice(len(self.real), p=self.odds)]
            for _ in range(count)
        ]

    def make_all(self, workers: int) -> None:
        """Before workers start to draw, or each would have to make its own."""
        numbers = range(_PHANTOMS if self.generated else 0)
        for index, made in enumerate(ahead(self._phantom, numbers, workers)):
            self.made[index] = replace(made, planes=made.planes.clone())  # out of shared memory

    def _phantom(self, index: int) -> Specimen:
        if index not in self.made:
            fills_frame = index < self.textures * _PHANTOMS
            planes = phantoms.generate(np.random.default_rng([*self.seed, index]), fills_frame)
            self.made[index] = Specimen(planes.half(), True, fills_frame)
        return self.made[index]


def load_specimens(stacks: list[Series], progress: Progress) -> list[Specimen]:
    loaded = [_load(stack) for stack in counted(stacks, "Reading", len(stacks), progress)]
    if not any(loaded):
        raise InputError("the training data holds no image with tissue in it")
    return [specimen for specimen in loaded if specimen]


def hold_out(specimens: list[Specimen]) -> tuple[list[Specimen], list[Specimen]]:
    """Split for training and validation: the smallest of many stacks, else the end of each."""
    if len(specimens) >= 4:
        ordered = sorted(specimens, key=lambda specimen: specimen.planes.numel())
        return ordered[1:], ordered[:1]
    training, validation = [], []
    for whole in specimens:
        kept = len(whole.planes) - round(0.15 * len(whole.planes))
        training.append(Specimen(whole.planes[:kept], whole.aligned, whole.fills_frame))
        if kept < len(whole.planes):
            validation.append(Specimen(whole.planes[kept:], whole.aligned, whole.fills_frame))
    return training, validation


def _load(stack: Series) -> Specimen | None:
    first = max(len(stack) - _MOST_SECTIONS, 0) // 2
    foregrounds = {
        k: find_foreground(stack[k]) for k in range(first, min(first + _MOST_SECTIONS, len(stack)))
    }
    foregrounds = {k: found for k, found in foregrounds.items() if found.area}
    if not foregrounds:
        return None
    grid = next(iter(foregrounds.values())).grid
    side = min(max(grid.size), _LARGEST_SIDE)
    planes = torch.stack([_whole_frame(stack[k], s, side) for k, s in foregrounds.items()])
    planes = planes * (-1 if planes.double().pow(3).sum() < 0 else 1)
    fills_frame = np.mean([found.fills_frame for found in foregrounds.values()]) > 0.5
    if fills_frame:
        low = float(np.quantile(planes[:, ::3, ::3], 0.005))
        rows, columns = (planes.ne(0).float().mean(axes) > 0.9 for axes in ((0, 2), (0, 1)))
        planes = planes[:, rows][:, :, columns] - low if rows.any() and columns.any() else planes
    top = float(np.quantile(planes[:, ::3, ::3], 0.999)) or float(planes.max())
    planes = (planes / top).clamp(0, 1)
    return Specimen(planes, _is_aligned(planes), bool(fills_frame))


def _whole_frame(image: sitk.Image, found: Foreground, side: int) -> Tensor:
    view = replace(found, centre=found.grid.centre).view(found.grid.half_width)
    return MaskedImage.of(image, found).cut(view.resized((side, side)))[0, 0]


def _is_aligned(planes: Tensor) -> bool:
    """Whether neighbours share their detail, and share it best where they lie."""
    if len(planes) < 2:
        return False
    small = F.interpolate(planes[:, None], (96, 96), mode="bilinear", antialias=True)
    detail = F.normalize((small - blur(small, 3)).flatten(1)).view(-1, 96, 96)
    spectra = torch.fft.rfft2(detail)
    correlations = torch.fft.irfft2(spectra[1:] * spectra[:-1].conj()).flatten(1)
    in_place = correlations[:, 0] >= (0.9 * correlations.amax(1)).clamp_min(0.25)
    return bool(in_place.float().mean() > 0.75)
