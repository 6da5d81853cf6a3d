"""Write output under a hidden name and move it into place only when it is complete."""

import errno
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from ..errors import InputError
from .paths import is_our_zarr, is_zarr

PathLike: TypeAlias = str | os.PathLike[str]

REPORT = "report.json"  # Its presence marks a finished result.
_MANIFEST = ".written.json"  # tells a result's own files from those that the user adds or edits
_VOLUMES = (".nii", ".nii.gz", ".mha", ".nrrd", ".tif", ".tiff", ".zarr")
_UNWRITABLE = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO),
    *(errno.EROFS, errno.EACCES, errno.EPERM, errno.EILSEQ),
)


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
        if not overwrite and (place.is_dir() or place.stat().st_size):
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
def staged_beside(target: Path) -> Iterator[Path]:
    """`staged_file` for a file of ours among the user's. An edited or foreign one is kept too."""
    note = target.with_name(f".{target.name}.sha256")
    with staged_file(target, overwrite=True, inputs=[]) as staged:
        yield staged
        if target.is_file() and not (note.is_file() and note.read_text() == _hash(target)):
            kept = target
            while os.path.lexists(kept):
                kept = kept.with_name(f"previous-{kept.name}")
            shutil.copy2(target, kept)
        if staged.is_file():
            note.write_text(_hash(staged))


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
            hashes = {name: _hash(staged / name) for name in _files(staged, staged)}
            (staged / _MANIFEST).write_text(json.dumps(hashes))
            if place.exists():
                _swap(staged, place, _keep_users_files(staged, place))
            else:
                staged.rename(place)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def is_intact(folder: Path) -> bool:
    """Whether every file of a result is as it was written."""
    return (folder / _MANIFEST).is_file() and all(_own_files(folder, []).values())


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


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _own_files(place: Path, new: list[str]) -> dict[str, bool]:
    """The files that were written as the result in `place`, and whether each is unchanged."""
    marker = place / _MANIFEST
    try:
        written = json.loads(marker.read_bytes())
    except (OSError, ValueError):
        marker, written = place / REPORT, [n for n in new if os.path.lexists(place / n)]

    def unchanged(name: str) -> bool:
        if (path := place / name).is_symlink() or not path.is_file():
            return False
        if isinstance(written, dict):
            return _hash(path) == written[name]
        # Earlier releases kept no hashes. A file that was moved here may bear an old date.
        now, then = path.stat(), marker.stat()
        return now.st_mtime_ns <= then.st_mtime_ns and now.st_ctime <= then.st_ctime + 2

    return {name: unchanged(name) for name in written if name != _MANIFEST} | {_MANIFEST: True}


def _keep_users_files(staged: Path, place: Path) -> list[str]:
    """Name the entries of `place` that must go, and copy to `staged` what the user made in them."""
    ours = _own_files(place, _files(staged, staged) if (place / REPORT).exists() else [])
    tops = {name.partition("/")[0] for name in ours} | {entry.name for entry in staged.iterdir()}
    leaving = [entry.name for entry in place.iterdir() if entry.name in tops]
    for top in leaving:
        names = _files(place / top, place)
        theirs = [name for name in names if not ours.get(name)]
        # An OME-Zarr is one image, of which a changed chunk is no use without the rest.
        whole = is_zarr(top) and (
            any(not same for name, same in ours.items() if name.startswith(f"{top}/"))
            or any(Path(name).name.isdecimal() for name in theirs)
        )
        for name in names if whole else theirs:
            entry = kept = Path(top if whole else name)
            if whole or name in ours or os.path.lexists(staged / entry):
                while os.path.lexists(place / kept) or (not whole and (staged / kept).exists()):
                    kept = kept.with_name(f"previous-{kept.name}")
            copy = staged / kept / Path(name).relative_to(entry)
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
