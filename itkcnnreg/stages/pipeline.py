"""Running stages one after another, each from the transform so far."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import SimpleITK as sitk

from ..core.displacement import extended, linear_part, parts_of
from ..core.models import TransformModel, is_rigid
from ..errors import InputError
from ..io.record import StageResult
from ..networks.model import DEFAULT, Model, ModelLike, load_model
from ..options import TransformName
from .chamfer import Chamfer
from .custom import Function, Method
from .deformable import Deformable, folded_into_field
from .evidence import nearest_affine
from .intensities import similarity_of
from .learned import Learned
from .linear import LinearStage
from .mattes import Mattes
from .stage import Chain, Estimate, Pair, Stage
from .verifier import Verdict, judge

Models: TypeAlias = ModelLike | Sequence[ModelLike]
StageLike: TypeAlias = Stage | str | sitk.ImageRegistrationMethod | Callable[..., Any]
_LINEAR: dict[str, type[LinearStage]] = {"learned": Learned, "mattes": Mattes, "chamfer": Chamfer}
# A stage is undone if it leaves this many times as much unexplained. Between two contrasts much
# always is, so there the score overrules only a gross slip; within one it sees a tenth of a pixel.
_WORSE = 1.1
_STRETCHED = 1.15  # a field that scales the whole this much would do better after an affine


class Outcome(NamedTuple):
    stages: list[StageResult]  # the last one's transform is the answer
    rivals: list[np.ndarray]  # matrices: the searches' next best poses, and earlier stages' answers


def run_stages(pair: Pair, stages: list[Stage], initial: sitk.Transform | None) -> Outcome:
    so_far = Chain(pair.fixed.grid.centre)
    if initial is not None and is_rigid(initial):
        so_far = so_far.then(initial)
    elif initial is not None:
        so_far = Chain(so_far.centre, tuple(extended(part) for part in parts_of(initial)))
    laid = so_far.started or isinstance(stages[0], Deformable)
    score = similarity_of(pair, so_far.transform) if laid else -1.0
    results, rivals = [], list[np.ndarray]()
    for number, stage in enumerate(stages):
        began = time.perf_counter()
        exact = not any(isinstance(later, Deformable) for later in stages[number + 1 :])
        with _named(number, stage):
            skipped = pair.blank and stage.automatic
            found = Estimate(so_far) if skipped else stage.estimate(pair, so_far, exact)
        rivals += [*found.rivals, *[linear_part(so_far.transform)] * so_far.started]
        reached = similarity_of(pair, found.chain.transform)
        if skipped or (stage.automatic and 1 - reached > _WORSE * (1 - score) + 1e-4):
            so_far, score = stage.unmoved(pair, so_far), max(score, 0)
        else:
            so_far, score = found.chain, reached
        seconds = time.perf_counter() - began
        results.append(StageResult(stage.name, so_far.transform, score, seconds))
    return Outcome(results, rivals)


def run_and_judge(
    pair: Pair, stages: list[Any], initial: sitk.Transform | None, may_stretch: bool
) -> tuple[Outcome, Verdict]:
    """A rigid stage and a field that `may_stretch` start again from an affine, if they need it."""
    found = run_stages(pair, stages, initial)
    last = found.stages[-1]
    verdict = judge(pair, last.transform, found.rivals)
    if may_stretch and not pair.blank and (not verdict.ok or _stretches(pair, last.transform)):
        again = run_stages(pair, [replace(stages[0], transform="affine"), *stages[1:]], initial)
        folded = folded_into_field(again.stages[-1].transform, pair.fixed.foreground.grid)
        again.stages[-1] = again.stages[-1]._replace(transform=folded)
        other = judge(pair, folded, again.rivals)
        if other.ok and (not verdict.ok or again.stages[-1].score > last.score):
            return again, other
    return found, verdict


def _stretches(pair: Pair, transform: sitk.Transform) -> bool:
    scales = np.linalg.svdvals(nearest_affine(pair, transform)[:-1, :-1])
    return not 1 / _STRETCHED < scales.min() <= scales.max() < _STRETCHED


def make_stages(
    given: Sequence[StageLike] | str,
    dimension: int,
    *,
    models: Models = None,
    transform: TransformName = "rigid",
    stiffness: float = 1.0,
    search: bool | None = None,
    refine: bool = True,
) -> list[Stage]:
    """The options are for stages that are given by name, such as "mattes:affine"."""
    chosen, stages = models_by_kind(models, dimension), list[Stage]()
    unused = {*chosen, *["stiffness"] * (stiffness != 1), *["transform"] * (transform != "rigid")}
    given = given.split(",") if isinstance(given, str) else given
    if not (isinstance(given, Sequence) and given):
        raise InputError("stages: give a list of at least one, such as [Learned(), Deformable()]")
    for number, each in enumerate(given):
        if isinstance(each, str):
            name, _, kind = each.strip().lower().partition(":")
            options: dict[str, Any] = {"refine": refine}
            options |= {} if search is None else {"search": search}
            if name == "deformable" and not kind:
                each = Deformable(chosen.get("deformable"), stiffness=stiffness, refine=refine)
                unused -= {"deformable", "stiffness"}
            elif name in _LINEAR:
                options |= {"model": chosen.get("rigid")} if name == "learned" else {}
                each = _LINEAR[name](kind or transform, **options)  # type: ignore[arg-type]
                unused -= {"rigid" * (name == "learned"), "transform" * (not kind)}
            else:
                raise InputError(
                    f"stage {number + 1} is {each!r}; choose from {', '.join(_LINEAR)} or "
                    "deformable, as in learned,mattes:affine,deformable"
                )
        stages.append(_as_stage(each, number))
        with _named(number, stages[-1]):
            stages[-1].check(dimension)
    if "transform" in unused:
        raise InputError(f'transform: no stage takes it; give it to one: "mattes:{transform}"')
    if "rigid" in unused:
        raise InputError(f"{chosen['rigid'].name}: a rigid model is for the learned method")
    if unused:
        what = "stiffness" if "stiffness" in unused else f"{chosen['deformable'].name}: this model"
        raise InputError(f"{what} is for deformable registration; give --deformable too")
    return stages


def settings_of(stages: list[Stage], dimension: int) -> dict[str, Any]:
    """The first linear method, its model and any deformable one, as a result records them."""
    settings: dict[str, Any] = {"method": None, "model": None}
    for stage in stages[::-1]:
        if isinstance(stage, LinearStage):
            settings |= {"method": type(stage).__name__.lower(), "model": None}
            settings["transform"] = max(
                stage.kind, TransformModel[settings.get("transform", "translation")]
            ).name
        if isinstance(stage, Learned) and (dimension == 2 or stage.model):
            name = stage.model.name if isinstance(stage.model, Model) else DEFAULT
            settings["model"] = str(Path(name).absolute()) if Path(name).is_file() else name
        if isinstance(stage, Deformable):
            settings["deformable"] = stage.network_name(dimension)
            settings["stiffness"] = float(stage.stiffness)
    return settings


def models_by_kind(models: Models, dimension: int) -> dict[str, Model]:
    chosen: dict[str, Model] = {}
    given: Any = models if isinstance(models, list | tuple) else [models]
    for model in (load_model(each) for each in given if each is not None):
        if chosen.setdefault(model.kind, model) is not model:
            raise InputError(f"{model.name}: is a second {model.kind} model; give one of each kind")
        model.check(model.kind, dimension)
    return chosen


def _as_stage(given: Any, number: int) -> Stage:
    if isinstance(given, Stage):
        return given
    if isinstance(given, sitk.ImageRegistrationMethod):
        return Method(given)
    if hasattr(given, "state_dict") or isinstance(given, Model):
        advice = "wrap a network, as in Deformable(network)"
    elif isinstance(given, type):
        advice = f"call it, as in {given.__name__}()"
    elif callable(given):
        return Function(given)
    else:
        advice = "give a stage, a sitk.ImageRegistrationMethod or a function"
    kind = "class" if isinstance(given, type) else type(given).__name__
    raise InputError(f"stage {number + 1} is a {kind}; {advice}")


@contextmanager
def _named(number: int, stage: Stage) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"stage {number + 1}, {stage.name}: {error}") from error
