"""What `track` returns, and `load` reads back."""

import json
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, get_args
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import numpy as np
import SimpleITK as sitk

from ..core.displacement import Warp
from ..core.geometry import Grid, to_image
from ..errors import InputError
from ..io.motion import motion_of
from ..io.movies import Movie, open_movie
from ..io.record import MODEL, MOTION, Record, read_record
from ..io.regions import Regions, draw_regions, regions_of
from ..io.sources import found
from ..io.staging import is_intact
from ..io.table import read_table, write_columns
from ..io.transforms import Lazy
from ..io.volume import write_movie
from ..movie.frames import Frames
from ..options import MovieFormat
from ..progress import Progress, counted
from ..report.movie import Projections, write_movie_page
from ..workers import Workers
from .result import Result, check_sizes

if TYPE_CHECKING:
    from ..networks.model import Model

_LABELS, _TRACES, _ARCHIVE = "labels.nii.gz", "traces.csv", "registration.npz"
_COMPARED = 16  # frames, of a movie whose result has no hashes
_MOST_FILES = 2000  # frames, beyond which linear transforms are written as one table


class _Earlier(NamedTuple):
    """The result folder that a run went on from."""

    folder: Path
    notes: str  # of its archive, which tell whether another run has replaced it since
    changed: set[int]  # the frames that now lie otherwise
    alike: bool  # whether its registered movie is cropped and masked as this one


class Tracking(Result):
    """A registered movie, with the labels and traces of each frame."""

    _formats = get_args(MovieFormat)
    frames = Result.sections

    def __init__(
        self,
        record: Record,
        model: "Model",
        traces: dict[str, np.ndarray],
        regions: Sequence[Regions],
        movie: Movie | None = None,
        archive: dict[str, np.ndarray] | None = None,
    ) -> None:
        super().__init__(record, movie)
        self._regions = regions
        self._earlier: _Earlier | None = None
        self.archive = archive or {}
        """What `track(reuse=...)` goes on from."""
        self.model = model
        """The shipped network or one that was fitted, which `track(model=...)` takes."""
        self.traces = traces
        """The columns of traces.csv, with NaN for an empty cell."""

    @classmethod
    def stored(cls, record: Record, model: "Model", folder: Path, *, labels: bool = True) -> Self:
        traces: dict[str, np.ndarray] = {"frame": np.zeros(0, int), "label": np.zeros(0, int)}
        archive = _read_arrays(folder / _ARCHIVE)
        if not (labels and record.settings["labelled"]):
            return cls(record, model, traces, [{}] * len(record.sections), None, archive)
        table, drawn = read_table(folder / _TRACES), open_movie(folder / _LABELS, labels=True)
        kinds = {"frame": int, "label": int, "name": str}
        traces = {
            name: np.array([text or "nan" for text in table.text(name)], kinds.get(name, float))
            for name in table.columns
        }
        regions = Lazy(len(drawn), lambda k: regions_of(drawn.read(k)[..., 0]))
        return cls(record, model, traces, regions, None, archive)

    @classmethod
    def reusable(cls, source: "Tracking | str | os.PathLike[str] | None") -> "Tracking | None":
        """None for a folder that holds no movie's registration as it was written."""
        from ..networks.model import load_model

        if source is None or isinstance(source, Tracking):
            return source
        if not ((folder := Path(source)) / _ARCHIVE).is_file() or not is_intact(folder):
            return None
        return cls.stored(read_record(folder), load_model(folder / MODEL), folder, labels=False)

    def take_from(self, earlier: "Tracking", changed: set[int]) -> None:
        """Let `save` copy from the folder of a result whose frames, but for those, lie alike."""
        old, new = earlier.record, self.record
        alike = (old.canvas, old.settings["mask"]) == (new.canvas, new.settings["mask"])
        if old.folder:
            self._earlier = _Earlier(old.folder, str(earlier.archive["notes"]), changed, alike)

    def __getstate__(self) -> dict[str, Any]:
        """Another process opens the movie's files for itself, or gets its frames if it has none."""
        if movie := None if self.record.files() else self._opened["moving"]:
            movie = replace(movie, read=[*map(movie.read, range(len(movie)))].__getitem__)
        return vars(self) | {"_opened": self._opened | {"moving": movie}}

    @property
    def atlas(self) -> int:
        return self.record.settings["atlas"]

    @property
    def motion(self) -> str:
        """The kind that the movie has: "shaking", "deforming", "bending" or "wandering"."""
        return self.record.settings.get("motion", "bending")

    @cached_property
    def moves(self) -> dict[str, np.ndarray]:
        """The columns of motion.csv, with a row for each frame."""
        record, frames = self.record, np.arange(len(self.sections))
        step = record.settings.get("time_step")
        columns = {"frame": frames} | ({"time": frames * step} if step else {})
        columns |= {
            "status": np.array([s.status for s in self.sections]),
            "confidence": self.confidence,
        }
        return columns | motion_of(record.transforms, self.sections[0].grid, record.focus)

    @property
    def suggested(self) -> list[int]:
        """The few frames that are most worth labelling, the best first."""
        return self.record.settings.get("suggested", [])

    @property
    def validation(self) -> dict[str, Any]:
        """Dice and NCC on the labelled frames that were held out; empty if there are none."""
        return self.record.validation

    def trace(self, label: int, column: str = "ratio") -> np.ndarray:
        """One label's values in each frame, with NaN where it was lost."""
        if label not in self.traces["label"] or column not in self.traces:
            raise InputError(f"there is no {column} for a label {label}")
        return self.traces[column][self.traces["label"] == label]

    def labels(self, frame: int) -> sitk.Image:
        """The labels on a frame's own pixels."""
        return to_image(self._drawn(frame), self.sections[frame].grid)

    def resample(self, frame: int) -> sitk.Image:  # type: ignore[override]
        """A frame with all its channels, registered to the atlas."""
        movie = self._opened["moving"] or self._input()
        if path := self.sections[frame].source.path:
            found({path: self.record.inputs[path]})  # there may be thousands of other files
        return to_image(self._moved(movie, frame), self.record.canvas)

    def _write(
        self, folder: Path, suffix: str, movie: Movie, workers: Workers, progress: Progress
    ) -> None:
        record, count = self.record, len(movie)
        pictures, header = Projections(record), (record.calibrated, movie.time_step)
        path, frames = folder / f"aligned{suffix}", self._frames(movie)

        def registered() -> Iterator[np.ndarray]:
            shared = frames.detached(), record.settings["mask"], record.canvas
            calls = (
                (*shared, pixels, [self._placing(k) for k in some])
                for some, pixels in frames.batches(range(count))
            )
            pairs = (pair for batch in workers(_registered, calls) for pair in batch)
            for index, (pixels, moved) in enumerate(counted(pairs, "Writing", count, progress)):
                yield moved
                pictures.add(index, pixels, moved)

        earlier, kept = self._earlier, self._kept()
        if earlier and earlier.alike and len(kept) == count and (kept[0] / path.name).is_file():
            shutil.copyfile(kept[0] / path.name, path)
            pictures.greys = json.loads(_read_arrays(kept[0] / _ARCHIVE)["pictures"].tobytes())
        else:
            pixel = movie.dtype, movie.components
            write_movie(path, registered(), count, record.canvas, *pixel, *header, movie.channels)
        if record.settings["labelled"]:
            drawn = map(self._drawn, range(count))
            write_movie(folder / _LABELS, drawn, count, frames.grid, self._label_type, 1, *header)
            write_columns(folder / _TRACES, self.traces, 7)  # which is more than any camera gives
        write_columns(folder / MOTION, self.moves, 15)
        self.model.save(folder / MODEL)
        if self.archive:
            greys = np.frombuffer(json.dumps(pictures.greys).encode(), np.uint8)
            _write_arrays(folder / _ARCHIVE, self.archive | {"pictures": greys})
        write_movie_page(
            folder / "report.html",
            record,
            self.traces,
            self.moves,
            pictures,
            self._regions,
            suffix[1:],
        )

    @property
    def _tabled(self) -> bool:
        return len(self.sections) > _MOST_FILES and self.motion in ("shaking", "wandering")

    def _kept(self) -> dict[int, Path]:
        if not (self._earlier and is_intact(self._earlier.folder)):
            return {}
        folder, notes, changed, _ = self._earlier
        same = _read_arrays(folder / _ARCHIVE).get("notes") == notes
        return {k: folder for k in range(len(self.sections)) if same and k not in changed}

    @cached_property
    def _label_type(self) -> np.dtype:
        return np.min_scalar_type(int(self.traces["label"].max(initial=0)))

    def _drawn(self, frame: int) -> np.ndarray:
        return draw_regions(self._regions[frame], self.sections[frame].grid, self._label_type)

    def _frames(self, movie: Movie) -> Frames:
        settings = self.record.settings
        return Frames(movie, settings["channel"], settings["project"], settings["dense"])

    def _placing(self, index: int) -> tuple[Warp, tuple[float, ...]]:
        section = self.sections[index]
        return Warp.of(self.record.transforms[index], section.grid), section.background

    def _moved(self, movie: Movie, index: int) -> np.ndarray:
        shared = self._frames(movie), self.record.settings["mask"], self.record.canvas
        return _registered(*shared, [movie.read(index)], [self._placing(index)])[0][1]

    def _open(self, role: str) -> Movie:
        movie = open_movie(self.record.files(), spacing=self.record.settings["spacing"])
        grids = [self._frames(movie).grid] * len(movie)
        check_sizes(movie.sources, grids, [frame.grid for frame in self.sections])
        return movie

    def _beside(self, movie: Movie, volume: Path) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        saved = open_movie(volume)
        if (len(saved), saved.grid.size) == (len(movie), self.record.canvas.size):
            for index in range(0, len(saved), -(-len(saved) // _COMPARED)):
                yield index, self._moved(movie, index), saved.read(index)


def _registered(
    frames: Frames,
    masked: bool,
    canvas: Grid,
    batch: list[np.ndarray],
    placings: list[tuple[Warp, tuple[float, ...]]],
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each frame before and after."""
    from ..movie.resampling import registered  # torch is slow to load, and `apply` needs none

    shown = [frames.shown(pixels, masked) for pixels in batch]
    pairs = zip(shown, placings, strict=True)
    return [(own, registered(own, frames.grid, warp, canvas, fill)) for own, (warp, fill) in pairs]


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Empty if the file is missing or damaged, since a result is whole without it."""
    with suppress(OSError, ValueError, EOFError, BadZipFile, zlib.error), np.load(path) as arrays:
        return dict(arrays)
    return {}


def _write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """As `numpy.savez`, but with no date, so that the same command repeats the file."""
    with ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)
