"""Several separate images, told from the slices of one volume, and a name for each."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from .formats import format_of
from .images import is_image_file
from .opening import open_series
from .paths import is_folder

_SUFFIX = re.compile(r"(\.ome)?(\.[a-z]\w{1,4})(\.gz)?$", re.I)


def separate(items: Sequence[Any]) -> list[Any]:
    """As they are or, for a lone folder that is no DICOM series, the images in it."""
    if len(items) != 1 or not (isinstance(items[0], Path) and is_folder(items[0])):
        return [*items]
    files = [p for p in items[0].iterdir() if p.name[0] != "." and p.exists() and not is_folder(p)]
    if not (images := [*filter(is_image_file, files)]):
        raise InputError(f"{items[0]}: holds no image, outside any subfolders")
    if any(format_of(path) == "DICOM" for path in images):
        return [*items]
    return sorted(images, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), p.name))


def holds_several(moving: Path, fixed: Path) -> bool:
    """Whether a folder's images are not the slices of one volume, to pair with `fixed`."""
    images = separate([moving])
    return len(images) > 1 and (len(open_series(images[0])) > 1 or len(open_series(fixed)) == 1)


def names_of(images: Sequence[Any]) -> list[str]:
    """The shortest that tell the files apart, and numbers for images in memory."""
    if not all(isinstance(image, str | os.PathLike) for image in images):
        return [f"image-{number}" for number in range(len(images))]
    paths = [Path(os.path.abspath(image)) for image in images]  # noqa: PTH100
    for depth in range(1, max(len(path.parts) for path in paths)):
        whole = ["_".join(path.parts[1:][-depth:]) for path in paths]
        for names in ([_SUFFIX.sub("", n) for n in whole], [n.replace(".", "_") for n in whole]):
            if len({name.casefold() for name in names}) == len({*paths}):
                return names
    return [f"image-{number}" for number in range(len(images))]
