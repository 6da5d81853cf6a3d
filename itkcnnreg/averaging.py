"""The unbiased average of many images: register them to it, average them, and undo their mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from .core.displacement import chain, displacements, invert, last_field, linear_part
from .core.foreground import find_foreground
from .core.geometry import Grid, move, to_image
from .core.grey import to_grey
from .core.models import RIGID, to_linear
from .core.resample import cast, resample
from .errors import InputError
from .groups import (
    Group,
    Images,
    check_folders,
    listed,
    outcome_of,
    write_summary,
)
from .io.batches import names_of
from .io.opening import Spacing, open_series
from .io.paths import as_items
from .io.series import Series
from .io.staging import PathLike, check_target, staged_beside
from .io.stored import with_channels
from .io.volume import check_writable, write_image
from .networks.model import load_model
from .options import Format, MethodName, TransformName, check_choices
from .progress import Progress, counted, silent
from .results.pair import Registration
from .stages.pipeline import Models
from .workers import Scheduler

_STARTS = 3  # images that are tried as the first template


@dataclass(frozen=True, repr=False)
class Template:
    """An average image, and how each of the images lies on it.

    Attributes:
        image: The average.
        results: Each image's registration to it, in order.
        names: By which they are saved.
        left_out: The indices of those that did not fit, and so are not in the average.
    """

    image: sitk.Image
    results: list[Registration]
    names: list[str]
    left_out: list[int]

    def save(
        self,
        folder: PathLike,
        *,
        format: Format = "nii.gz",
        overwrite: bool = False,
        progress: Progress = silent,
    ) -> None:
        """Write the template, a result folder for each image, and summary.csv."""
        folder, files = Path(folder), [f for each in self.results for f in each.record.files()]
        path = check_output(folder, self.names, format, overwrite, files)
        with staged_beside(path) as staged:
            write_image(staged, self.image)
        named = [*zip(self.names, self.results, strict=True)]
        for name, result in counted(named, "Writing", len(named), progress):
            result.save(folder / name, format=format, overwrite=overwrite)
        write_summary(folder, [outcome_of(*each) for each in named])

    def __repr__(self) -> str:
        size, count = "×".join(map(str, self.image.GetSize())), len(self.results)
        return f"<Template: {count - len(self.left_out)} of {count} images on {size}>"


def check_output(
    folder: Path, names: list[str], format: Format, overwrite: bool, inputs: Sequence[PathLike]
) -> Path:
    """The template's own file, if all can be written."""
    check_writable(path := folder / f"template.{format}")
    check_target(path, overwrite=overwrite, inputs=inputs, folder=False)
    check_folders(folder, names, overwrite, inputs)
    return path


@check_choices
def template(
    images: Images,
    *,
    transform: TransformName = "affine",
    deformable: bool = True,
    rounds: int = 3,
    method: MethodName = "learned",
    model: Models = None,
    stiffness: float = 1.0,
    spacing: Spacing | None = None,
    channel: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress = silent,
) -> Template:
    """Build the average of 2D images or volumes, in their mean size and shape.

    It starts from the first image that most others fit, which gives it only its position and its
    axes. Images that are flagged are left out of the average.

    Args:
        images: A list of two or more, or a folder of them, with the same channels.
        transform, deformable: How each is registered to the average.
        rounds: How often the average is made anew. With a field, a linear round comes first.

    The other arguments are those of `register` and `register_many`.

    Returns:
        The average, and each image's registration to it.

    >>> from skimage.data import camera
    >>> crops = [camera()[k : k + 300 : 2, 100:400:2] for k in (40, 60)]
    >>> template(crops, transform="rigid", deformable=False, rounds=1)
    <Template: 2 of 2 images on 150×160>
    """
    sources = listed(images)
    if len(sources) < 2 or rounds < 1:
        raise InputError("a template needs two or more images, and one or more rounds")
    opened = [open_series(source, spacing=spacing) for source in sources]
    if odd := next((each for each in opened if each.components != opened[0].components), None):
        raise InputError(
            f"{odd.sources[0].path or 'an image'}: has {odd.components} channel(s), but the first "
            f"image has {opened[0].components}"
        )
    options = {"transform": transform, "method": method, "spacing": spacing, "channel": channel}
    models = [] if model is None else [*map(load_model, as_items(model))]
    rigid = [each for each in models if each.kind == "rigid"]
    whole = options | {"deformable": deformable, "model": models, "stiffness": stiffness}

    schedule = [options | {"model": rigid}] * deformable + [whole] * (rounds + 1)

    def registered_to(fixed: Any, number: int) -> list[Registration]:
        group = Group.of(fixed, sources, None, schedule[number])
        return group.map(
            Group.register, scheduler, progress, f"Round {number + 1} of {len(schedule)}"
        )

    results: list[Registration] = []
    for start in sources[:_STARTS]:
        results = max(results, registered_to(start, 0), key=lambda each: len(_fitting(each)))
        if len(_fitting(results)) > len(sources) / 2:
            break
    for number in range(1, len(schedule)):
        if not (kept := _fitting(results)):
            raise InputError("no image fits the template; put a typical one first")
        average = _average([results[k] for k in kept], [opened[k] for k in kept], number == 1)
        results = registered_to(average := with_channels(average, opened[0].channels), number)
    return Template(average, results, names_of(sources), sorted({*range(len(sources))} - {*kept}))


def _fitting(results: list[Registration]) -> list[int]:
    """No other may enter the average, where it would then match itself and pass for right."""
    return [k for k, each in enumerate(results) if each.status == "ok"]


def _average(results: list[Registration], opened: list[Series], first: bool) -> sitk.Image:
    """Each image counts alike, whatever its brightness, and only where it reaches."""
    grid = results[0].record.canvas
    centred = invert(_mean_change([each.transform for each in results], grid), grid)
    transforms = [chain(each.transform, centred) for each in results]
    if first:
        grid = _shared_grid(grid, [each.sections[0].grid for each in results], transforms)
    total = np.zeros((*grid.size[::-1], opened[0].components), np.float32)
    counts, levels, contrasts = np.zeros_like(total), [], []
    for series, transform in zip(opened, transforms, strict=True):
        image = series.as_image()[0]
        levels.append(np.array(find_foreground(image).background, np.float32))
        pixels = sitk.GetArrayViewFromImage(image).reshape(*image.GetSize()[::-1], -1) - levels[-1]
        signal = np.abs(to_grey(image) - levels[-1].mean())
        contrasts.append(float(signal[signal >= signal.mean()].mean()))
        scaled = to_image((pixels / contrasts[-1]).astype(np.float32), Grid.of(image))
        laid = resample(scaled, grid, transform, background=[np.nan])
        values = sitk.GetArrayViewFromImage(laid).reshape(total.shape)
        counts += (reached := np.isfinite(values))
        total += np.where(reached, values, 0)
    mean = total / counts.clip(1) * np.mean(contrasts) + np.mean(levels, 0)
    colour = opened[0].components == 3 and all(each.dtype == np.uint8 for each in opened)
    return to_image(cast(mean, np.dtype(np.uint8 if colour else np.float32)), grid)


def _mean_change(transforms: list[sitk.Transform], grid: Grid) -> sitk.Transform:
    """What the transforms do on average, beside turning and shifting."""
    matrices = [*map(linear_part, transforms)]
    poses = (RIGID.fit(grid.corners, move(matrix, grid.corners)) for matrix in matrices)
    stretch = np.mean([*map(np.linalg.solve, poses, matrices)], 0)
    if not (fields := [*filter(None, map(last_field, transforms))]):
        return to_linear(stretch, grid.centre)
    nodes = Grid.of(fields[0].GetDisplacementField())
    vectors = sum(sitk.GetArrayFromImage(displacements(each, nodes)) for each in fields)
    field = sitk.DisplacementFieldTransform(to_image(np.divide(vectors, len(fields)), nodes))
    return chain(to_linear(stretch, grid.centre), field)


def _shared_grid(grid: Grid, grids: list[Grid], transforms: list[sitk.Transform]) -> Grid:
    """Along the axes of `grid`: all that half of the images show, in their usual pixel size."""
    ranks = np.argsort(np.argsort(grid.spacing))  # the files may order their axes otherwise
    usual = np.median([sorted(each.spacing) for each in grids], 0)
    grid = grid.finer(grid.spacing / usual[ranks])
    corners = np.array(
        [
            grid.to_index(move(np.linalg.inv(linear_part(transform)), each.corners))
            for each, transform in zip(grids, transforms, strict=True)
        ]
    )
    low = np.rint(np.quantile(corners.min(1), 0.5, 0, method="lower") + 0.5)
    high = np.rint(np.quantile(corners.max(1), 0.5, 0, method="higher") + 0.5)
    return grid.window(low, tuple((high - low).astype(int).tolist()))
