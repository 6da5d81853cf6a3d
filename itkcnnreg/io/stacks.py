"""Opening many stacks at once, as training data is given."""

from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from .images import is_image_file
from .ordering import order_files
from .paths import as_items, is_folder
from .series import Series, open_series


def open_stacks(data: Any, labels: bool = False, without: Container[Path] = ()) -> list[Series]:
    """Each item is a stack, or a folder whose volumes, subfolders and loose images each are one.

    Files whose resolved paths are in `without` are passed over.
    """
    return [stack for item in as_items(data) for stack in _stacks_in(item, labels, without)]


def _stacks_in(item: Any, labels: bool, without: Container[Path]) -> Iterator[Series]:
    if isinstance(item, Path) and item.resolve() in without:
        return
    if not (isinstance(item, Path) and is_folder(item)):
        yield open_series(item, labels=labels)
        return
    entries = sorted(path for path in item.iterdir() if not path.name.startswith("."))
    folders = [*filter(is_folder, entries)]
    paths = [p for p in entries if p.exists() and p not in folders and is_image_file(p)]
    files = {p: open_series(p, labels=labels) for p in paths if p.resolve() not in without}
    yield from (stack for stack in files.values() if len(stack) > 1)
    loose = [path for path, stack in files.items() if len(stack) == 1]
    if loose:
        with suppress(InputError):  # pictures in no order still pair with themselves
            loose = order_files(loose)
        yield open_series(loose, labels=labels)
    for folder in folders:
        yield from _stacks_in(folder, labels, without)
