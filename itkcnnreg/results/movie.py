"""What `track` returns, and `load` reads back."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import SimpleITK as sitk

from ..core.geometry import Grid, to_image
from ..errors import InputError
from ..io.movies import Movie, open_movie
from ..io.record import MODEL, Record, Section, write_record
from ..io.regions import Regions, draw_regions, regions_of
from ..io.series import Source
from ..io.sources import found
from ..io.staging import staged_folder
from ..io.table import Table, read_table, write_table
from ..io.transforms import Lazy
from ..io.volume import FORMATS, write_movie
from ..movie.frames import Frames
from ..movie.resampling import registered_frame
from ..networks.model import Model, load_model
from ..options import MovieFormat, check_choices
from ..progress import Progress, counted, silent
from ..report.movie import Projections, write_movie_page
from .result import Result

_LABELS, _TRACES = "labels.nii.gz", "traces.csv"
_COMPARED = 16  # frames, of a movie whose result has no hashes


class Tracking(Result):
    """A registered movie, with the labels and traces of each frame."""

    def __init__(
        self,
        record: Record,
        model: Model,
        traces: dict[str, np.ndarray],
        regions: Sequence[Regions],
        movie: Movie | None = None,
    ) -> None:
        super().__init__(record, movie is not None)
        self._regions, self._movie = regions, movie
        self.model = model
        """The network that was used, which `track(model=...)` takes for another movie."""
        self.traces = traces
        """The columns of traces.csv, with NaN for an empty cell."""

    @classmethod
    def stored(cls, record: Record, folder: Path) -> Self:
        model = load_model((folder / MODEL).absolute())
        if not record.settings["labelled"]:
            return cls(
                record,
                model,
                {"frame": np.zeros(0, int), "label": np.zeros(0, int)},
                [{}] * len(record.sections),
            )
        table, labels = read_table(folder / _TRACES), open_movie(folder / _LABELS, labels=True)
        kinds = {"frame": int, "label": int, "name": str}
        traces: dict[str, np.ndarray] = {
            name: np.array([text or "nan" for text in table.text(name)], kinds.get(name, float))
            for name in table.columns
        }
        return cls(
            record, model, traces, Lazy(len(labels), lambda k: regions_of(labels.read(k)[..., 0]))
        )

    def __getstate__(self) -> dict[str, Any]:
        """Another process opens the movie's files for itself, or gets its frames if it has none."""
        if self._movie is None or self.record.files():
            return vars(self) | {"_movie": None, "_opened": set()}
        frames = [*map(self._movie.read, range(len(self._movie)))]
        return vars(self) | {"_movie": replace(self._movie, read=frames.__getitem__)}

    @property
    def atlas(self) -> int:
        return self.record.settings["atlas"]

    @property
    def transforms(self) -> Sequence[sitk.Transform]:
        """For each frame, from physical points of the atlas to its own."""
        return self.record.transforms

    @property
    def frames(self) -> list[Section]:
        """Each frame's source, status and confidence."""
        return self.record.sections

    @property
    def confidence(self) -> np.ndarray:
        return np.array([frame.confidence for frame in self.frames])

    @property
    def flagged(self) -> list[int]:
        """The indices of the frames that need a look."""
        return [index for index, frame in enumerate(self.frames) if frame.flagged]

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
        grid = self.frames[frame].grid
        return to_image(draw_regions(self._regions[frame], grid, self._label_type), grid)

    def resample(self, frame: int) -> sitk.Image:
        """A frame with all its channels, registered to the atlas."""
        if not self._opened:
            self._check_sources()
        elif path := self.frames[frame].source.path:
            found({path: self.record.inputs[path]})  # there may be thousands of other files
        return to_image(self._registered(frame)[1], self.record.canvas)

    @check_choices
    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        format: MovieFormat = "nii.gz",
        overwrite: bool = False,
        progress: Progress = silent,
    ) -> None:
        """Write the movie, labels, traces, transforms, model and report, whole or not at all."""
        self._check_sources()
        record, frames = self.record, self._frames()
        inputs = {*record.files(), *record.settings["labels"]}
        count, pictures = len(frames), Projections(record, frames.channel)

        def registered() -> Iterator[np.ndarray]:
            for index in counted(range(count), "Writing", count, progress):
                pixels, moved = self._registered(index)
                yield moved
                pictures.add(index, pixels, moved, self._regions.__getitem__)

        with staged_folder(folder, overwrite=overwrite, inputs=filter(None, inputs)) as staged:
            path, movie = staged / f"aligned{FORMATS[format]}", frames.movie
            pixel = movie.dtype, movie.components, record.calibrated
            write_movie(path, registered(), count, record.canvas, *pixel, movie.time_step)
            if record.settings["labelled"]:
                drawn = (
                    draw_regions(self._regions[k], frames.grid, self._label_type)
                    for k in range(count)
                )
                pixel = self._label_type, 1, record.calibrated
                write_movie(staged / _LABELS, drawn, count, frames.grid, *pixel, movie.time_step)
                write_table(staged / _TRACES, self._table())
            self.model.save(staged / MODEL)
            write_movie_page(staged / "report.html", record, self.traces, pictures)
            write_record(staged, record, Path(folder), progress)
            self._check_sources()  # they may have changed meanwhile

    @property
    def _label_type(self) -> np.dtype:
        return np.min_scalar_type(int(self.traces["label"].max(initial=0)))

    def _table(self) -> Table:
        """To 7 figures, which is more than any camera gives."""
        columns = [
            ["" if np.isnan(v) else f"{v:.7g}" for v in values.tolist()]
            if values.dtype.kind == "f"
            else values.astype(str).tolist()
            for values in self.traces.values()
        ]
        return Table(list(self.traces), list(map(list, zip(*columns, strict=True))))

    def _frames(self) -> Frames:
        settings = self.record.settings
        movie = cast(Movie, self._movie)
        return Frames(movie, settings["channel"], settings["project"], settings["dense"])

    def _registered(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A frame before and after."""
        frames = self._frames()
        pixels = frames.shown(frames.movie.read(index), self.record.settings["mask"])
        return pixels, registered_frame(self.record, index, pixels)

    def _open(self, role: str) -> tuple[list[Source], list[Grid]]:
        self._movie = open_movie(self.record.files(), spacing=self.record.settings["spacing"])
        return self._movie.sources, [self._frames().grid] * len(self._movie)

    def _beside(self, volume: Path) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        saved = open_movie(volume)
        if (len(saved), saved.grid.size) == (len(self.frames), self.record.canvas.size):
            for index in range(0, len(saved), -(-len(saved) // _COMPARED)):
                yield index, self._registered(index)[1], saved.read(index)
