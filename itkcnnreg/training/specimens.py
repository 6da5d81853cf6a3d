"""The specimens to train on: the user's stacks at a working size, among generated ones."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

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
from .loop import ahead

_LARGEST_SIDE = 288
_MOST_SECTIONS = 400  # of one stack; a longer one gives its middle


@dataclass(frozen=True)
class Specimen:
    """Planes (z, y, x) from 0 to 1 with tissue bright on zero, and square pixels."""

    planes: Tensor
    aligned: bool  # whether neighbouring planes may be paired
    fills_frame: bool


@dataclass
class Pool:
    """Draws real specimens and generated ones, which are made when first drawn."""

    real: list[Specimen]
    generated: float  # their share of the draws
    count: int  # of different ones
    generate: Callable[[np.random.Generator, int], Any]  # the one of this index
    seed: tuple[int, int]
    made: dict[int, Any] = field(default_factory=dict)

    def draw(self, rng: np.random.Generator) -> Any:
        if not self.real or rng.random() < self.generated:
            return self._make(int(rng.integers(self.count)))
        sizes = np.sqrt([specimen.planes.numel() for specimen in self.real])
        return self.real[rng.choice(len(sizes), p=sizes / sizes.sum())]

    def make_all(self, workers: int) -> None:
        """Before workers start to draw, or each would have to make its own."""
        numbers = range(self.count if self.generated else 0)
        for index, made in enumerate(ahead(self._make, numbers, workers)):
            self.made[index] = copy.deepcopy(made)  # out of shared memory

    def _make(self, index: int) -> Any:
        if index not in self.made:
            self.made[index] = self.generate(np.random.default_rng([*self.seed, index]), index)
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
        training.append(replace(whole, planes=whole.planes[:kept]))
        if kept < len(whole.planes):
            validation.append(replace(whole, planes=whole.planes[kept:]))
    return training, validation


def _load(stack: Series) -> Specimen | None:
    first = max(len(stack) - _MOST_SECTIONS, 0) // 2
    middle = range(len(stack))[first : first + _MOST_SECTIONS]
    foregrounds = {k: found for k in middle if (found := find_foreground(stack[k])).area}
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
    return MaskedImage.of(image, found, flat=True).cut(view.resized((side, side)))[0, 0]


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
