"""What every stage is given, the pair and the transform so far, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import SimpleITK as sitk

from ..core.displacement import chain, linear_part, parts_of
from ..core.foreground import Mask
from ..core.geometry import Grid
from ..core.image import MaskedImage
from ..core.models import TransformModel, is_rigid, to_matrix
from ..core.overlays import find_overlays
from ..io.planes import Kept
from ..io.series import Series


@dataclass(frozen=True)
class Chain:
    """The transform so far: parts that stay as they are, and a linear one that later ones join."""

    centre: np.ndarray  # of rotation
    parts: tuple[sitk.Transform, ...] = ()
    tail: np.ndarray | None = None
    model: TransformModel = TransformModel.translation  # of the tail

    def then(self, step: np.ndarray | sitk.Transform, model: TransformModel | None = None) -> Self:
        """With a step that moves fixed points first, of `model` or else of the narrowest."""
        if isinstance(step, np.ndarray):
            model = max(self.model, TransformModel.of(step) if model is None else model)
            return replace(self, tail=step if self.tail is None else self.tail @ step, model=model)
        for part in parts_of(step):
            if part.IsLinear():
                self = self.then(to_matrix(part))
            else:
                self = type(self)(self.centre, (*self._whole, part))
        return self

    @property
    def _whole(self) -> list[sitk.Transform]:
        tail = [] if self.tail is None else [self.model.to_itk(self.tail, self.centre)]
        return [*self.parts, *tail]

    @property
    def started(self) -> bool:
        return bool(self.parts) or self.tail is not None

    @cached_property
    def transform(self) -> sitk.Transform:
        if self.parts:
            return chain(*self._whole)
        return self._whole[0] if self.started else sitk.TranslationTransform(len(self.centre))


@dataclass(frozen=True)
class Pair:
    fixed: MaskedImage
    moving: MaskedImage
    originals: Sequence[Series] = ()  # each a series of one image, at full resolution

    @classmethod
    def read(
        cls,
        originals: Sequence[Series],
        channel: int | None,
        masks: Sequence[Mask | None],
        ignore_marks: bool,
    ) -> Self:
        # A grey image pairs with any channel of a colour one.
        coloured = any(series.components > 1 for series in originals)
        channels = [None if coloured and each.components == 1 else channel for each in originals]
        for series, chosen in zip(originals, channels, strict=True):
            series.check(chosen)
        fixed, moving = (series.overview() for series in originals)
        kept = fixed.kept or Kept()
        images = [kept.get("overview", lambda: fixed[0]), moving[0]]
        cleaned = images[0].GetDimension() == 2 and ignore_marks and channels[0] == channels[1]
        overlays = find_overlays(images, channels[0]) if cleaned else None

        def read(k: int) -> MaskedImage:
            image = overlays.removed(images[k]) if overlays else images[k]
            return MaskedImage.read(image, channels[k], masks[k])

        if overlays and overlays.masks:  # then the fixed image depends on the moving one
            return cls(read(0), read(1), originals)
        return cls(kept.get((channels[0], masks[0], cleaned), lambda: read(0)), read(1), originals)

    @property
    def dimension(self) -> int:
        return len(self.fixed.grid.size)

    @property
    def blank(self) -> bool:
        return not (self.fixed.foreground.area and self.moving.foreground.area)

    def laid(self, grid: Grid, transform: sitk.Transform | np.ndarray) -> MaskedImage:
        """The moving image on a grid of the fixed space."""
        matrix = transform if isinstance(transform, np.ndarray) else linear_part(transform)
        scale = abs(np.linalg.det(matrix)) ** (1 / self.dimension)
        return self.moving.reduced(min(grid.spacing) * scale).resampled(grid, transform)

    def remaining(self, so_far: Chain) -> tuple[MaskedImage, np.ndarray]:
        """A moving image and a rigid matrix that together stand for the transform so far."""
        if is_rigid(so_far.transform):
            return self.moving, to_matrix(so_far.transform)
        grid = self.fixed.grid
        if so_far.transform.IsLinear():  # a field says nothing of what lies beyond the image
            grid = grid.padded(np.array(grid.size) // (2 * self.dimension))
        return self.laid(grid, so_far.transform).located(), np.eye(self.dimension + 1)


class Estimate(NamedTuple):
    """A stage's answer and, if it compared poses, the matrices of the best that lie elsewhere."""

    chain: Chain
    rivals: Sequence[np.ndarray] = ()


class Stage(ABC):
    """One step of a registration."""

    automatic = True
    """Whether it goes by the images alone, and so is undone if it makes them clearly less alike."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def check(self, dimension: int) -> None:  # noqa: B027
        """Raise an InputError unless it fits images of this dimension."""

    @abstractmethod
    def estimate(self, pair: Pair, so_far: Chain, exact: bool) -> Estimate:
        """`exact` is false where a field follows, which makes the finest levels needless."""

    def unmoved(self, pair: Pair, so_far: Chain) -> Chain:
        """The transform so far, in the form that this stage would have given it."""
        return so_far
