"""The user's images for deformable training, each with its labels if it has any."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..io.opening import SeriesLike, open_stacks
from ..io.series import Series

Keys = Callable[[Path], list[object]]


@dataclass(eq=False)
class Example:
    image: Series  # of one 2D or 3D image
    labels: Series | None = None


def open_groups(stacks: list[Series], dimension: int) -> list[list[Example]]:
    """Images that may pair with one another: all volumes, or the planes of each stack."""
    if dimension == 3:
        if flat := next((s for s in stacks if len(s) == 1), None):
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
    """By name or, where no name fits at all, by position: None skips, and the atlas is last."""
    examples = images + ([atlas] if atlas and atlas not in images else [])
    found: list[Series | None] = []
    for item in labels:
        groups = [] if item is None else open_groups(open_stacks([item], labels=True), dimension)
        found += [each.image for group in groups for each in group] or [None]
    owners = _by_name(examples, [series for series in found if series])
    if not owners:
        if len(found) not in (len(images), len(examples)):
            raise InputError(
                f"there are {len(found)} label images for {len(examples)} images; give each the "
                "file name of its image"
            )
        owners = {each: series for each, series in zip(examples, found, strict=False) if series}
    for example, series in owners.items():
        _check_fit(series, example.image)
        example.labels = series


def _by_name(examples: list[Example], labels: list[Series]) -> dict[Example, Series]:
    """By the first rule that finds every label's image. Equal names may leave labels over."""
    partial: list[Series] = []
    for image_keys, label_keys in (
        (_stem, _stem),
        (_beginnings, _stem),  # case_01_0000 and case_01
        (_stem, _beginnings),  # anna and anna_mask
        (_numbers, _numbers),
        (_folder, _folder),
    ):
        index = defaultdict(list)
        for example in examples:
            for key in _keys(example.image, image_keys):
                index[key].append(example)
        owners = [[each for key in _keys(s, label_keys) for each in index[key]] for s in labels]
        matched = {o[0]: s for o, s in zip(owners, labels, strict=True) if len(o) == 1}
        if len(matched) == len(labels) or (matched and image_keys is label_keys is _stem):
            return matched
        if matched and not partial:
            partial = [series for series in labels if series not in matched.values()]
    if partial:
        name = partial[0].sources[0].path
        raise InputError(f"{name}: belongs to no one image; give it the file name of its image")
    return {}


def _keys(series: Series, keys: Keys) -> list[object]:
    source = series.sources[0]
    return [(key, source.page) for key in keys(Path(source.path))] if source.path else []


def _stem(path: Path) -> list[object]:
    return [Path(re.sub(r"\.gz$", "", path.name, flags=re.IGNORECASE)).stem]


def _beginnings(path: Path) -> list[object]:
    stem = str(*_stem(path))
    return [stem[: mark.start()] for mark in re.finditer(r"[-_. ]", stem)]


def _numbers(path: Path) -> list[object]:
    numbers = tuple(map(int, re.findall(r"\d+", str(*_stem(path)))))
    return [numbers] if numbers else []


def _folder(path: Path) -> list[object]:
    return [path.parent.name]


def _check_fit(labels: Series, image: Series) -> None:
    name, owner = labels.sources[0].name, image.sources[0].name
    given, wanted = labels.grids[0], image.grids[0]
    if given.size != wanted.size or labels.components > 1:
        size = "×".join(map(str, wanted.size))
        raise InputError(
            f"{name}: must be a label image of one channel and the size of {owner} ({size})"
        )
    turned = not np.allclose(given.axes, wanted.axes, atol=1e-3)
    bare = not any(given.origin) and np.array_equal(given.axes, np.eye(len(given.size)))
    if turned and not bare:
        raise InputError(
            f"{name}: is stored in another orientation than {owner}; save both with the same axes"
        )
