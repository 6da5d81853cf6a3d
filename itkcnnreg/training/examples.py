"""The user's images for deformable training, each with its labels if it has any."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..io.series import Series, SeriesLike
from .specimens import open_stacks


@dataclass(eq=False)
class Example:
    image: Series  # of one 2D or 3D image
    labels: Series | None = None


def open_groups(stacks: list[Series], dimension: int) -> list[list[Example]]:
    """Images that may pair with one another: all volumes, or the planes of each stack."""
    if dimension == 3:
        if flat := next((stack for stack in stacks if len(stack) == 1), None):
            raise InputError(f"{flat.sources[0].name}: is 2D, but the model is to be 3D")
        return [[Example(stack.as_volume()) for stack in stacks]]
    groups = [[Example(stack.take([k])) for k in range(len(stack))] for stack in stacks]
    single = [group[0] for group in groups if len(group) == 1]
    return [group for group in groups if len(group) > 1] + ([single] if single else [])


def attach_labels(
    images: list[Example],
    atlas: Example | None,
    labels: Sequence[SeriesLike | None],
    dimension: int,
) -> None:
    """By file name, else by the numbers in it, else by position: the atlas last, None to skip."""
    examples = images + ([atlas] if atlas and atlas not in images else [])
    found: list[Series | None] = []
    for item in labels:
        groups = [] if item is None else open_groups(open_stacks([item], labels=True), dimension)
        found += [each.image for group in groups for each in group] or [None]
    given = [series for series in found if series is not None]
    owners = _by_key(examples, given, _stem) or _by_key(examples, given, _numbers)
    if owners is None:
        if not given or len(found) not in (len(images), len(examples)):
            raise InputError(
                f"there are {len(given)} label images for {len(examples)} images; give each the "
                "file name of its image"
            )
        owners = [each for each, series in zip(examples, found, strict=False) if series is not None]
    for example, series in zip(owners, given, strict=True):
        size, wanted = series.grids[0].size, example.image.grids[0].size
        if size != wanted or series.components > 1:
            raise InputError(
                f"{series.sources[0].name}: must be a label image of one channel and the size of "
                f"{example.image.sources[0].name} ({'×'.join(map(str, wanted))})"
            )
        example.labels = series


def _by_key(
    examples: list[Example], labels: list[Series], key: Callable[[str], object]
) -> list[Example] | None:
    def keys(all_series: list[Series]) -> list[object]:
        sources = [series.sources[0] for series in all_series]
        return [source.path and (key(source.path), source.page) for source in sources]

    theirs, ours = keys(labels), keys([each.image for each in examples])
    if not labels or any(not name or ours.count(name) != 1 for name in theirs):
        return None
    return [examples[ours.index(name)] for name in theirs]


def _stem(path: str) -> str:
    return Path(re.sub(r"\.gz$", "", path, flags=re.IGNORECASE)).stem


def _numbers(path: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", _stem(path))))
