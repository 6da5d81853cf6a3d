"""Knowing a result's input files by their content, and finding them after they have moved."""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from ..errors import InputError
from .formats import format_of
from .paths import is_folder
from .stored import reading
from .textheader import TextHeader

_STRAYS = re.compile(r"\.[^z].*|thumbs\.db|desktop\.ini|labels", re.I)  # in an OME-Zarr
_SPELLINGS = (os.path.abspath, os.path.realpath)  # a link may move with a project, or stay behind
_TICK = 2.0  # seconds within which a file may be written twice and show the same times
_digests: dict[Path, tuple[int, str]] = {}


class Input(NamedTuple):
    sha256: str | None  # None where the result has not recorded it
    places: tuple[str, ...]  # where it may be, the likeliest first


def fingerprinted(paths: Iterable[str]) -> dict[str, Input]:
    paths = list(paths)
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(digest, paths)
        return {path: Input(each, (path,)) for path, each in zip(paths, found, strict=True)}


def digest(image: str | Path) -> str:
    """Of all its bytes, which are read again only if the file system shows a change."""
    with reading(path := Path(image)):
        files, now = _files(path), time.time()
        stats = [file.stat() for file in files]
        state = hash((*files, *((s.st_ino, s.st_size, s.st_mtime, s.st_ctime) for s in stats)))
        if (known := _digests.get(path)) and known[0] == state:
            return known[1]
        total = hashlib.sha256()
        for file in files:
            total.update(os.fsencode(file.relative_to(path).as_posix()) if path.is_dir() else b"")
            with file.open("rb") as opened:
                hashlib.file_digest(opened, lambda: total)
    if all(abs(now - max(s.st_mtime, s.st_ctime)) > _TICK for s in stats):
        _digests[path] = state, total.hexdigest()
    return total.hexdigest()


def _files(path: Path) -> list[Path]:
    """All that holds an image: the chunks of an OME-Zarr, or a header and its data files."""
    if path.is_dir():
        entries = sorted(path.iterdir(), key=lambda entry: entry.name)
        kept = (entry for entry in entries if not _STRAYS.fullmatch(entry.name))
        return [file for entry in kept for file in (_files(entry) if entry.is_dir() else [entry])]
    detachable = format_of(path) in ("MetaImage", "NRRD")
    return [path, *(TextHeader(path).data_files() if detachable else ())]


def relatives(path: str, folder: Path) -> list[str]:
    """The ways from a result's folder to a file."""
    ways, file = [], Path(path)
    for spelled in _SPELLINGS:
        with suppress(ValueError):  # on another drive
            ways.append(Path(os.path.relpath(spelled(file.parent), spelled(folder)), file.name))
    return list(dict.fromkeys(way.as_posix() for way in ways))


def recalled(
    path: str, sha256: str | None, ways: list[str], folder: Path, source: Path | None
) -> Input:
    """Where a recorded file may be now. With no `ways`, the folders around the result are tried."""
    homes = [Path(home) for home in dict.fromkeys(spelled(folder) for spelled in _SPELLINGS)]
    places = [*(os.path.normpath(home / way) for way in ways for home in homes), path]
    if not sha256:
        places += [place for home in homes[0].parents[:3] for place in _under(home, path)]
    if source:
        places[:0] = _under(source if is_folder(source) else source.parent, path)
        if not is_folder(source) and sha256 == digest(source):  # under a new name
            places.insert(0, str(source))
    return Input(sha256, tuple(filter(os.path.exists, dict.fromkeys(places))) or (path,))


def _under(folder: Path, path: str) -> Iterator[str]:
    parts = PureWindowsPath(path).parts  # which takes either kind of slash
    return (str(folder.joinpath(*parts[-n:])) for n in range(1, min(len(parts), 4) + 1))


def found(inputs: Mapping[str, Input]) -> dict[str, str]:
    """The place of each file at which it is unchanged."""
    chosen: dict[str, str] = {}
    changed: list[str] = []
    for path, (sha256, places) in inputs.items():
        if not (places := tuple(filter(os.path.exists, places))):
            raise InputError(
                f"{path}: is no longer there; say where it went with --source, or load(source=...)"
            )
        for place in places:
            if sha256 in (None, sha256 and digest(place)):
                chosen[path] = place
                break
            changed.append(place)
        else:
            raise has_changed(places[0])
    # A namesake is passed over, unless it lies among the result's own files.
    homes = {Path(place).parent for place in chosen.values()}
    if stray := next((place for place in changed if Path(place).parent in homes), None):
        raise has_changed(stray)
    return chosen


def has_changed(path: str, sign: str = "") -> InputError:
    data = _files(Path(path))[1:] if Path(path).is_file() else []
    what = f"it or its data file {data[0].name}{'…' * (len(data) > 1)} " if data else ""
    return InputError(
        f"{path}: {what}has changed since the result was made{sign and f' ({sign})'}; "
        "put the original back, say where it is with --source, or start again"
    )
