"""What `register` returns."""

from functools import cached_property

import SimpleITK as sitk

from ..core.displacement import last_field, parts_of
from .results import Result


class Registration(Result):
    @property
    def transform(self) -> sitk.Transform:
        """From physical points of the fixed image to those of the moving image."""
        return self.record.transforms[0]

    @cached_property
    def inverse(self) -> sitk.Transform:
        """From the moving image to the fixed one."""
        return self.record.inverse(0)

    @property
    def rigid(self) -> sitk.Transform:
        """The turn and shift that were found."""
        return parts_of(self.transform)[-2 if self.record.deformable else -1]

    @property
    def field(self) -> sitk.DisplacementFieldTransform | None:
        """The deformable part, which moves a fixed point before the rigid part does."""
        return last_field(self.transform) if self.record.deformable else None

    @property
    def confidence(self) -> float:
        """From 0 to 1; below one half the result needs a look."""
        return self.record.sections[0].confidence

    @property
    def status(self) -> str:
        return self.record.sections[0].status
