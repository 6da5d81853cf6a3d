"""Write output under a hidden name and move it into place only when it is complete."""

import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from ..errors import InputError
from .paths import is_our_zarr

PathLike: TypeAlias = str | os.PathLike[str]

REPORT = "report.json"  # Its presence marks a finished result.
_MANIFEST = ".written.json"  # tells a result's own files from those that the user adds
_VOLUMES = (".nii", ".nii.gz", ".mha", ".nrrd", ".tif", ".tiff", ".zarr")
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)


def check_target(
    target: PathLike, *, overwrite: bool, inputs: Iterable[PathLike], folder: bool
) -> None:
    """Refuse an output that cannot be written, or whose writing would destroy something."""
    place = Path(target).resolve()
    with _writing(target):
        home = next(p for p in ([place] if folder else []) + list(place.parents) if p.exists())
        if place.exists() and (place.is_dir() and (folder or not is_our_zarr(place))) != folder:
            found, wanted = ("file", "folder") if folder else ("folder", "file")
            raise InputError(f"{target}: is a {found}, but the output is a {wanted}")
        if not home.is_dir() or not os.access(home, os.W_OK | os.X_OK):
            raise InputError(f"{target}: cannot be written, as {home} is not a writable folder")
        if not place.exists():
            if folder and place.name.lower().endswith(_VOLUMES):
                raise InputError(
                    f"{target}: the output is a folder; --format sets the image's type"
                )
            return
        if any(_holds(place, Path(source)) for source in inputs):
            raise InputError(f"{target}: is an input or holds one; choose another output")
        if folder:
            if all(entry.name.startswith(".") for entry in place.iterdir()):
                return
            if not _is_result(place):
                raise InputError(
                    f"{target}: is not empty and is not an itkcnnreg result, so even --overwrite "
                    "does not replace it; choose a new or empty folder"
                )
        if not overwrite and (folder or place.stat().st_size):
            raise InputError(f"{target}: already exists; pass --overwrite to replace it")


@contextmanager
def staged_file(target: PathLike, *, overwrite: bool, inputs: Iterable[PathLike]) -> Iterator[Path]:
    """A path to write, with the suffix of `target`, which becomes `target` on success."""
    inputs = list(inputs)
    check_target(target, overwrite=overwrite, inputs=inputs, folder=False)
    place = Path(target).resolve()
    staged, earlier = (_hidden(place.parent, s, Path(target).name) for s in ("partial", "earlier"))
    try:
        with _writing(target, staged):
            place.parent.mkdir(parents=True, exist_ok=True)
            yield staged
            check_target(target, overwrite=overwrite, inputs=inputs, folder=False)
            if place.is_dir():  # an OME-Zarr, which cannot be replaced in one step
                place.rename(earlier)
            staged.replace(place)
    finally:
        if earlier.exists() and not place.exists():
            earlier.rename(place)
        for each in (staged, earlier):
            shutil.rmtree(each) if each.is_dir() else each.unlink(missing_ok=True)


@contextmanager
def staged_folder(
    target: PathLike, *, overwrite: bool, inputs: Iterable[PathLike]
) -> Iterator[Path]:
    """An empty folder to fill, whose content becomes that of `target` on success."""
    inputs = list(inputs)
    check_target(target, overwrite=overwrite, inputs=inputs, folder=True)
    place = Path(target).resolve()
    # An existing folder stays where it is: it may be a mount point or a shell's working folder.
    staged = _hidden(place if place.exists() else place.parent, "partial", place.name)
    try:
        with _writing(target, staged):
            staged.mkdir(parents=True)
            yield staged
            check_target(target, overwrite=overwrite, inputs=inputs, folder=True)
            (staged / _MANIFEST).write_text(json.dumps(_files(staged, staged)))
            if place.exists():
                _swap(staged, place, _keep_additions(staged, place))
            else:
                staged.rename(place)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _hidden(folder: Path, state: str, name: str) -> Path:
    return folder / f".{state}-{secrets.token_hex(4)}-{name}"


@contextmanager
def _writing(target: PathLike, staged: Path | None = None) -> Iterator[None]:
    """Report failures in one line, under the name that the user gave."""
    try:
        yield
    except InputError as error:
        if staged and str(staged) in str(error):
            raise InputError(str(error).replace(str(staged), str(target))) from error
        raise
    except OSError as error:
        if error.errno not in _UNWRITABLE:
            raise
        raise InputError(f"{target}: cannot be written ({error.strerror})") from error


def _holds(place: Path, source: Path) -> bool:
    """Whether `place` is the input, a folder above it, or a file of an input folder."""
    if not source.exists():
        return False
    above = [source, *source.resolve().parents, *Path(os.path.normpath(source.absolute())).parents]
    return any(map(place.samefile, above)) or (place.is_file() and place.parent.samefile(source))


def _is_result(folder: Path) -> bool:
    try:
        report = json.loads((folder / REPORT).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(report, dict) and "format" in report


def _files(entry: Path, root: Path) -> list[str]:
    """The files at or under `entry`, relative to `root`. Links are files."""
    if entry.is_dir() and not entry.is_symlink():
        return [name for child in sorted(entry.iterdir()) for name in _files(child, root)]
    return [entry.relative_to(root).as_posix()] if os.path.lexists(entry) else []


def _keep_additions(staged: Path, place: Path) -> list[str]:
    """Name the entries of `place` that must go, and copy the user's files in them to `staged`."""
    new = _files(staged, staged)
    manifest = place / _MANIFEST
    ours = {_MANIFEST, *(json.loads(manifest.read_bytes()) if manifest.exists() else new)}
    tops = {name.partition("/")[0] for name in ours} | {entry.name for entry in staged.iterdir()}
    leaving = [entry.name for entry in place.iterdir() if entry.name in tops]
    for name in (name for top in leaving for name in _files(place / top, place)):
        if name not in ours:
            copy = staged / name
            while os.path.lexists(copy) or (copy != staged / name and (place / copy.name).exists()):
                copy = copy.with_name(f"previous-{copy.name}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(place / name, copy, follow_symlinks=False)
    return leaving


def _swap(staged: Path, place: Path, leaving: list[str]) -> None:
    """Exchange entries by renaming. The report leaves first and arrives last."""
    earlier = _hidden(place, "earlier", place.name)
    arriving = sorted((entry.name for entry in staged.iterdir()), key=REPORT.__eq__)
    moves = [(place / name, earlier / name) for name in sorted(leaving, key=REPORT.__ne__)]
    moves += [(staged / name, place / name) for name in arriving]
    earlier.mkdir()
    try:
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if os.path.lexists(destination) and not os.path.lexists(source):
                destination.rename(source)
        earlier.rmdir()
        raise
    shutil.rmtree(earlier, ignore_errors=True)
