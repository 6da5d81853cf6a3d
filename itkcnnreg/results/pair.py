"""What `register` returns."""

from functools import cached_property

import numpy as np
import SimpleITK as sitk

from ..core.displacement import parts_of
from ..core.models import RIGID
from ..io.record import StageResult
from .result import Result


class Registration(Result):
    """The transform between a pair, and what each stage did to find it."""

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
        """The linear part that was found last, or the identity if there is none."""
        linear = [part for part in parts_of(self.transform) if part.IsLinear()]
        unit = np.eye(self.record.dimension + 1)
        return linear[-1] if linear else RIGID.to_itk(unit, self.record.canvas.centre)

    @property
    def field(self) -> sitk.DisplacementFieldTransform | None:
        """The deformable part, if the transform ends in one. It moves a fixed point first."""
        return None if (last := parts_of(self.transform)[-1]).IsLinear() else last

    @property
    def stages(self) -> list[StageResult]:
        """Each one's `name`, the `transform` so far, its `score` and the `seconds` that it took."""
        return self.record.stages

    def __repr__(self) -> str:
        parts = " ∘ ".join(part.GetName() for part in parts_of(self.transform))
        stages = "".join(f"\n  {stage!r}" for stage in self.stages)
        return f"<Registration: {self.status}, confidence {self.confidence:.2f}, {parts}{stages}>"

    @property
    def confidence(self) -> float:  # type: ignore[override]
        """From 0 to 1; below one half the result needs a look."""
        return self.record.sections[0].confidence

    @property
    def status(self) -> str:
        return self.record.sections[0].status
