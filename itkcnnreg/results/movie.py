"""What `track` returns, and `load` reads back."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

import numpy as np
import SimpleITK as sitk

from ..core.geometry import to_image
from ..errors import InputError
from ..io.movies import Movie, open_movie
from ..io.record import MODEL, Record
from ..io.regions import Regions, draw_regions, regions_of
from ..io.sources import found
from ..io.table import Table, read_table, write_table
from ..io.transforms import Lazy
from ..io.volume import write_movie
from ..movie.frames import Frames
from ..options import MovieFormat
from ..progress import Progress, counted
from ..report.movie import Projections, write_movie_page
from ..workers import Workers
from .resampler import resample_frame
from .result import Result, check_sizes

if TYPE_CHECKING:
    from ..networks.model import Model

_LABELS, _TRACES = "labels.nii.gz", "traces.csv"
_COMPARED = 16  # frames, of a movie whose result has no hashes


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
    ) -> None:
        super().__init__(record, movie)
        self._regions = regions
        self.model = model
        """The network that was used, which `track(model=...)` takes for another movie."""
        self.traces = traces
        """The columns of traces.csv, with NaN for an empty cell."""

    @classmethod
    def stored(cls, record: Record, model: "Model", folder: Path) -> Self:
        traces: dict[str, np.ndarray] = {"frame": np.zeros(0, int), "label": np.zeros(0, int)}
        if not record.settings["labelled"]:
            return cls(record, model, traces, [{}] * len(record.sections))
        table, labels = read_table(folder / _TRACES), open_movie(folder / _LABELS, labels=True)
        kinds = {"frame": int, "label": int, "name": str}
        traces = {
            name: np.array([text or "nan" for text in table.text(name)], kinds.get(name, float))
            for name in table.columns
        }
        regions = Lazy(len(labels), lambda k: regions_of(labels.read(k)[..., 0]))
        return cls(record, model, traces, regions)

    def __getstate__(self) -> dict[str, Any]:
        """Another process opens the movie's files for itself, or gets its frames if it has none."""
        if movie := None if self.record.files() else self._opened["moving"]:
            movie = replace(movie, read=[*map(movie.read, range(len(movie)))].__getitem__)
        return vars(self) | {"_opened": self._opened | {"moving": movie}}

    @property
    def atlas(self) -> int:
        return self.record.settings["atlas"]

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
        return to_image(self._registered(movie, frame)[1], self.record.canvas)

    def _write(
        self, folder: Path, suffix: str, movie: Movie, workers: Workers, progress: Progress
    ) -> None:
        record, count = self.record, len(movie)
        pictures, header = Projections(record), (record.calibrated, movie.time_step)

        def registered() -> Iterator[np.ndarray]:
            for index in counted(range(count), "Writing", count, progress):
                pixels, moved = self._registered(movie, index)
                yield moved
                pictures.add(index, pixels, moved, self._regions.__getitem__)

        path, pixel = folder / f"aligned{suffix}", (movie.dtype, movie.components)
        write_movie(path, registered(), count, record.canvas, *pixel, *header, movie.channels)
        if record.settings["labelled"]:
            drawn, grid = map(self._drawn, range(count)), self._frames(movie).grid
            write_movie(folder / _LABELS, drawn, count, grid, self._label_type, 1, *header)
            write_table(folder / _TRACES, self._table())
        self.model.save(folder / MODEL)
        write_movie_page(folder / "report.html", record, self.traces, pictures)

    @property
    def _label_type(self) -> np.dtype:
        return np.min_scalar_type(int(self.traces["label"].max(initial=0)))

    def _drawn(self, frame: int) -> np.ndarray:
        return draw_regions(self._regions[frame], self.sections[frame].grid, self._label_type)

    def _table(self) -> Table:
        """To 7 figures, which is more than any camera gives."""
        columns = [
            ["" if np.isnan(v) else f"{v:.7g}" for v in values.tolist()]
            if values.dtype.kind == "f"
            else values.astype(str).tolist()
            for values in self.traces.values()
        ]
        return Table(list(self.traces), list(map(list, zip(*columns, strict=True))))

    def _frames(self, movie: Movie) -> Frames:
        settings = self.record.settings
        return Frames(movie, settings["channel"], settings["project"], settings["dense"])

    def _registered(self, movie: Movie, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A frame before and after."""
        pixels = self._frames(movie).shown(movie.read(index), self.record.settings["mask"])
        background = self.sections[index].background
        return pixels, resample_frame(self.record, index, pixels, background, False)

    def _open(self, role: str) -> Movie:
        movie = open_movie(self.record.files(), spacing=self.record.settings["spacing"])
        grids = [self._frames(movie).grid] * len(movie)
        check_sizes(movie.sources, grids, [frame.grid for frame in self.sections])
        return movie

    def _beside(self, movie: Movie, volume: Path) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        saved = open_movie(volume)
        if (len(saved), saved.grid.size) == (len(movie), self.record.canvas.size):
            for index in range(0, len(saved), -(-len(saved) // _COMPARED)):
                yield index, self._registered(movie, index)[1], saved.read(index)
