"""What `register` and `verify` return."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import SimpleITK as sitk

from ..core.displacement import parts_of
from ..core.models import RIGID
from ..errors import InputError
from ..io.record import StageResult
from ..io.rulings import Ruling, RulingsLike, read_rulings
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

    def finish(self, *, corrections: RulingsLike) -> "Registration":
        """A copy of this 2D result with the corrections that its page saved.

        Args:
            corrections: The corrections.json, or its content.

        Returns:
            A result that is judged anew, if the image was moved.
        """
        if self.record.dimension != 2:
            raise InputError("only a 2D pair is corrected in its page; give a volume --initial")
        ruling = read_rulings(corrections, self.record)[0].get(0, Ruling())
        originals = [self._input("fixed"), self._input()]
        record, accepted = self.record, ruling.accept or self.sections[0].accepted
        if ruling.transform is not None:
            from .judging import placed  # only this needs torch, which is slow to load

            record, accepted = (
                placed(record, originals, ruling.transform, ruling.locked),
                ruling.accept,
            )
        record = replace(record, sections=[replace(record.sections[0], accepted=accepted)])
        return Registration(record, *originals[::-1])

    def __repr__(self) -> str:
        parts = " ∘ ".join(part.GetName() for part in parts_of(self.transform))
        stages = "".join(f"\n  {line}" for line in [*self.stages, self.reason] if line)
        return f"<Registration: {self.status}, confidence {self.confidence:.2f}, {parts}{stages}>"

    @property
    def confidence(self) -> float:  # type: ignore[override]
        """The probability that the transform is right; below one half it needs a look."""
        return self.record.sections[0].confidence

    @property
    def status(self) -> str:
        return self.record.sections[0].status

    @property
    def reason(self) -> str | None:
        """The likely cause of a flag, and the next step; None if the status is "ok"."""
        return self.record.sections[0].reason

    @property
    def support(self) -> sitk.Image | None:
        """Of a field, coarsely: 1 where the images bear it out, and 0 where it is a guess."""
        return self.record.support
