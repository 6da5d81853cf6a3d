"""A pair's record with a transform and the verifier's verdict on it, be it found or corrected."""

from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from ..core.foreground import Mask
from ..core.models import TransformModel
from ..io.record import Record, StageResult
from ..io.series import Series
from ..stages.diagnosis import diagnose
from ..stages.evidence import support_of
from ..stages.intensities import similarity_of
from ..stages.pipeline import make_stages, run_stages
from ..stages.stage import Pair
from ..stages.verifier import Verdict, judge


def judged(
    record: Record,
    pair: Pair,
    transform: sitk.Transform,
    verdict: Verdict,
    stages: list[StageResult],
) -> Record:
    status = "blank" if pair.blank else "ok" if verdict.ok else "doubtful"
    section = replace(
        record.sections[0],
        status=status,
        confidence=verdict.confidence,
        similarity=stages[-1].score if stages else similarity_of(pair, transform),
        reason=diagnose(pair, transform, verdict) if status == "doubtful" else None,
    )
    support = None if transform.IsLinear() or pair.blank else support_of(pair, transform)
    return replace(
        record, sections=[section], transforms=[transform], stages=stages, support=support
    )


def placed(record: Record, originals: list[Series], matrix: np.ndarray, locked: bool) -> Record:
    """At the user's pose. Unless that is locked it is refined, and any field is estimated anew."""
    settings, stages = dict(record.settings), list[StageResult]()
    masks = [each and Mask(tuple(each[0]), each[1]) for each in settings.get("masks", {}).values()]
    pair = Pair.read(
        originals, settings["channel"], masks or [None] * 2, settings.get("ignore_marks", True)
    )
    transform = TransformModel.of(matrix).to_itk(matrix, record.canvas.centre)
    if locked:
        settings.pop("deformable", None)
    else:
        names = [f"learned:{settings.get('transform', 'rigid')}"]
        names += ["deformable"] * (not record.transforms[0].IsLinear())
        field = {"models": settings.get("deformable"), "stiffness": settings.get("stiffness", 1)}
        stages, _ = run_stages(pair, make_stages(names, 2, search=False, **field), transform)
        transform = stages[-1].transform
    record, rivals = replace(record, settings=settings), [*map(np.array, record.rivals)]
    return judged(record, pair, transform, judge(pair, transform, rivals), stages)
