"""Registering many images to one, which is read and prepared once."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .compute import spread
from .errors import InputError, one_line
from .io.ants import read_chain
from .io.batches import names_of, separate
from .io.images import ImageLike
from .io.opening import open_pair, open_series
from .io.paths import as_items
from .io.planes import Kept
from .io.series import Series
from .io.staging import PathLike, check_target, staged_beside
from .io.table import Table, write_table
from .networks.model import load_model
from .progress import Progress, counted, silent
from .registration import register
from .results.pair import Registration
from .workers import Scheduler

SUMMARY = "summary.csv"
_Result = TypeVar("_Result")
Images = Sequence[ImageLike] | PathLike


class Outcome(NamedTuple):
    """A row of the summary."""

    name: str
    status: str
    confidence: float | None
    reason: str | None
    file: str | None


def register_many(
    fixed: ImageLike,
    moving: Images,
    *,
    moving_mask: Images | ImageLike | None = None,
    scheduler: Scheduler = None,
    progress: Progress = silent,
    **options: Any,
) -> list[Registration]:
    """Register each of several images to one, a few at a time or on Dask.

    Args:
        fixed: The image that stays still. It is read and prepared once in each process.
        moving: A list of images, or a folder of them.
        moving_mask: One for all, or a list or a folder with one for each, in the same order.
        scheduler: The address of a Dask scheduler, or a client, to register on.
        progress: Called with a stage's name, how much is done and its total.
        options: Any other keywords of `register`.

    Returns:
        What `register` would give for each, in order.

    >>> from skimage.data import camera
    >>> crops = [camera()[k : k + 200, :200] for k in (10, 30)]
    >>> found = register_many(camera()[:200, :200], crops, transform="translation")
    >>> [round(each.transform.GetOffset()[1]) for each in found]
    [-10, -30]
    """
    group = Group.of(fixed, moving, moving_mask, options)
    return group.map(Group.register, scheduler, progress)


def register_into(
    folder: Path,
    saving: dict[str, Any],
    fixed: ImageLike,
    moving: Images,
    *,
    moving_mask: Images | ImageLike | None = None,
    scheduler: Scheduler = None,
    progress: Progress = silent,
    **options: Any,
) -> list[Outcome]:
    """Save each result as it comes, under its image's name. One that fails stops no other."""
    group = Group.of(fixed, moving, moving_mask, options)
    inputs = [fixed, *group.images, *group.masks, options.get("fixed_mask")]
    check_folders(folder, group.names, saving["overwrite"], inputs)
    outcomes = group.map(partial(_saved, folder.absolute(), saving), scheduler, progress)
    write_summary(folder, outcomes)
    return outcomes


class Group(NamedTuple):
    fixed: Series
    options: dict[str, Any]
    images: list[Any]
    names: list[str]
    masks: list[Any]

    @classmethod
    def of(cls, fixed: Any, moving: Any, masks: Any, options: dict[str, Any]) -> "Group":
        """Only headers are read, but those of all, so that a wrong file is refused at once."""
        images, options = listed(moving), dict(options)
        masks = [None] if masks is None else listed(masks)
        if len(masks) not in (1, len(images)):
            raise InputError(f"moving_mask: give one, or {len(images)}, not {len(masks)}")
        series = replace(open_series(fixed), kept=Kept())
        for image in images:
            open_pair(series, image, options.get("spacing"))
        if options.get("fixed_mask") is not None:
            mask = open_series(options["fixed_mask"], labels=True)
            options["fixed_mask"] = replace(mask, kept=Kept())
        if options.get("model") is not None:
            options["model"] = [*map(load_model, as_items(options["model"]))]
        if "initial" in options:
            options["initial"] = read_chain(options["initial"])
        return cls(series, options, images, names_of(images), masks * (len(images) // len(masks)))

    def register(self) -> Registration:
        """The first image."""
        fixed: Any = self.fixed
        return register(fixed, self.images[0], moving_mask=self.masks[0], **self.options)

    def _each(self) -> Iterator["Group"]:
        for image, name, mask in zip(self.images, self.names, self.masks, strict=True):
            yield self._replace(images=[image], names=[name], masks=[mask])

    def map(
        self,
        task: Callable[["Group"], _Result],
        scheduler: Scheduler,
        progress: Progress,
        title: str = "Registering",
    ) -> list[_Result]:
        """`task` of each image as a group of one."""
        stages = self.options.get("stages") or ()
        # A user's own method, function or network may not bear two calls at once.
        ours = all(isinstance(s, str) or getattr(s, "automatic", False) for s in stages)
        with spread(scheduler, len(self.images) if ours else 1) as workers:
            done = workers(task, zip(self._each()))
            return [*counted(done, title, len(self.images), progress)]


def listed(images: Any) -> list[Any]:
    """With whole paths, as workers have other working folders."""
    if not (found := separate(as_items(images))):
        raise InputError("give at least one image")
    found = [each.absolute() if isinstance(each, Path) else each for each in found]
    paths = Counter(os.path.normpath(each) for each in found if isinstance(each, Path))
    if twice := [path for path, count in paths.items() if count > 1]:
        raise InputError(f"{twice[0]}: is given twice")
    return found


def check_folders(folder: Path, names: list[str], overwrite: bool, inputs: Iterable[Any]) -> None:
    paths = [each for each in as_items([*inputs]) if isinstance(each, Path)]
    check_target(folder / SUMMARY, overwrite=overwrite, inputs=paths, folder=False)
    for name in names:
        check_target(folder / name, overwrite=overwrite, inputs=paths, folder=True)


def write_summary(folder: Path, outcomes: list[Outcome]) -> None:
    columns = dict(zip(Outcome._fields, zip(*outcomes, strict=True), strict=True))
    with staged_beside(folder / SUMMARY) as staged:
        write_table(staged, Table([], [[] for _ in outcomes]).with_columns(columns))


def outcome_of(name: str, result: Registration) -> Outcome:
    file = result.sections[0].source.path
    return Outcome(name, result.status, round(result.confidence, 3), result.reason, file)


def _saved(folder: Path, saving: dict[str, Any], one: Group) -> Outcome:
    try:
        result = one.register()
        result.save(folder / one.names[0], **saving)
    except Exception as error:  # such as ITK's, or a lack of memory
        return Outcome(one.names[0], "failed", None, one_line(error), str(one.images[0]))
    return outcome_of(one.names[0], result)
