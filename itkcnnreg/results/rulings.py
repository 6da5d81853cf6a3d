"""Checking the user's rulings on a stack's sections, and solving it again under them."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import SimpleITK as sitk

from ..core.displacement import linear_part, parts_of
from ..core.foreground import Foreground
from ..core.geometry import move
from ..errors import InputError
from ..io.interop import as_transform
from ..io.matches import MatchBook
from ..io.record import MODEL, Record
from ..io.series import Series
from ..progress import Progress

if TYPE_CHECKING:
    from ..networks.model import Model
    from ..stages.pipeline import Models


def rigid_model(models: "Models") -> "Model | None":
    """The one that the user gave, which a result keeps for the pairs that it matches later."""
    if models is None:
        return None
    from ..stages.pipeline import models_by_kind

    return models_by_kind(models, 2).get("rigid")


def checked_transform(
    transform: Any, record: Record, index: int, found: Foreground
) -> sitk.Transform:
    transform = as_transform(transform).Downcast()
    if transform.GetDimension() != 2:
        raise InputError("place: give a 2D transform, like those in transforms/")
    for part in parts_of(transform):
        if not (part.IsLinear() or isinstance(part, sitk.DisplacementFieldTransform)):
            raise InputError(
                f"place: a {part.GetName()} is neither linear nor a displacement field"
            )
    if not 1e-6 < abs(np.linalg.det(linear_part(transform))) < np.inf:
        raise InputError("place: the transform has no inverse")
    middle, canvas = move(np.linalg.inv(linear_part(transform)), found.centre), record.canvas
    near = canvas.padded(np.array(canvas.size) // 2)
    if not near.holds(near.to_index(middle)):
        raise InputError(
            f"place: section {index} would lie far off the volume; give the transform from the "
            f"volume to the section, in {'millimetres' if record.calibrated else 'pixels'}"
        )
    return transform


class Changes(NamedTuple):
    excluded: set[int]
    included: set[int]
    given: dict[int, sitk.Transform]
    flipped: set[int]


class _Method:
    """A result's own, loaded only if a pair has to be matched."""

    def __init__(self, settings: dict[str, Any], model: "Model | None") -> None:
        self._settings, self._model = settings, model

    def __getattr__(self, step: str) -> Any:
        return lambda *arguments: getattr(self._loaded, step)(*arguments)

    @cached_property
    def _loaded(self) -> Any:
        from ..stages.pipeline import make_stages

        try:
            (stage,) = make_stages(
                self._settings["method"], 2, models=self._model or self._settings["model"]
            )
            return cast(Any, stage).matcher(2)
        except InputError as error:
            raise InputError(
                f"this needs new matches, by the model that made the result ({error}); "
                f"save that in the result's folder as {MODEL}"
            ) from error


def revised(
    record: Record,
    full: Series,
    clean: Series,
    foregrounds: list[Foreground],
    book: MatchBook,
    model: "Model | None",
    changes: Changes,
    progress: Progress,
) -> Record:
    from ..stack.finishing.revision import revise  # torch is slow to load, and only this needs it
    from ..stack.sections import Sections

    if len(changes.excluded) == len(foregrounds):
        raise InputError("exclude: leaves no section")
    if not book.proposals:
        mirrored = [np.linalg.det(linear_part(each)) < 0 for each in record.transforms]
        book.sides = dict.fromkeys(np.flatnonzero(mirrored).tolist(), 1) | book.sides
    method, search = cast(Any, _Method(record.settings, model)), record.settings["search"]
    sections = Sections(clean, foregrounds, method, search, progress, book)
    sections.full = None if record.deformable else full
    sections.settled = bool(book.proposals) and not changes.flipped
    return revise(record, sections, *changes)
