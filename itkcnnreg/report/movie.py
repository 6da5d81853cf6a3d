"""The report of a movie: traces, labels over projections, and the frames that need a look."""

import colorsys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..core.geometry import Grid
from ..core.grey import resize
from ..io.record import Record
from ..io.regions import Regions
from .drawing import encoded
from .page import render, scale_bar

_SHOWN, _FLAGGED = 400, 100  # the most frames with pictures, and flagged ones beside those
_SIDE, _GAP = 384, 3  # pixels of a picture
_POINTS, _LINES = 2000, 100  # the most frames across a plot, and labels that get a line
_HEAT = (0, 0, 0), (90, 20, 110), (220, 80, 60), (255, 240, 120)


class Projections:
    """Pictures of the marker along each axis, gathered while the frames pass to disk."""

    def __init__(self, record: Record) -> None:
        count, self.record, self.channel = len(record.sections), record, record.settings["channel"]
        flagged = [k for k, frame in enumerate(record.sections) if frame.flagged]
        regular = range(0, count, -(-count // _SHOWN))
        self.wanted = {*regular, *flagged[:_FLAGGED], record.settings["atlas"]}
        self.greys: list[dict[str, Any]] = []
        self._brightest, self.sparse = 0.0, record.settings.get("motion", "bending") == "bending"

    def add(self, index: int, pixels: np.ndarray, moved: np.ndarray) -> None:
        if index not in self.wanted:
            return
        own, after = (
            _views(np.nan_to_num(each[..., self.channel], posinf=0, neginf=0), on)
            for each, on in (
                (pixels, self.record.sections[index].grid),
                (moved, self.record.canvas),
            )
        )
        # An empty frame is shown on the scale of those before it, so that it looks empty.
        low = float(np.median(own[0]) if self.sparse else np.quantile(own[0], 0.01))
        self._brightest = max(float(own[0].max()) - low, 0.7 * self._brightest, 1e-30)
        picture: dict[str, Any] = {"frame": index}
        for stage, views in (("own", own), ("after", after)):
            greys = [np.sqrt(((view - low) / self._brightest).clip(0, 1)) * 255 for view in views]
            picture[stage] = encoded(_arranged(greys, 255))
        self.greys.append(picture)

    def with_labels(
        self, regions: Sequence[Regions], labels: list[int]
    ) -> Iterator[dict[str, Any]]:
        for picture in self.greys:
            grid, found = self.record.sections[picture["frame"]].grid, regions[picture["frame"]]
            centres = {name: region.centre.round(2).tolist() for name, region in found.items()}
            masks = _arranged(_painted(found, grid, labels), 0)
            yield picture | {"labels": encoded(masks, "png"), "centres": centres}


def write_movie_page(
    path: Path,
    record: Record,
    traces: dict[str, np.ndarray],
    moves: dict[str, np.ndarray],
    pictures: Projections,
    regions: Sequence[Regions],
    format: str,
) -> None:
    rows = [{} if f.source.path else {"name": f"frame {k}"} for k, f in enumerate(record.sections)]
    settings, count, stride = record.settings, len(rows), -(-len(rows) // _POINTS)
    single = settings["activity"] is None
    column = f"mean_{settings['channel']}" if single else "ratio"
    lines = []
    for number, label in enumerate(traces["label"][: len(traces["label"]) // count].tolist()):
        name = str(traces["name"][number] if "name" in traces else label)
        values = traces[column].reshape(count, -1)[: count * (number < _LINES) : stride, number]
        lines.append(
            {
                "label": label,
                "rgb": _colour(label),
                "name": name,
                "colour": "#" + bytes(_colour(label)).hex(),
                "values": _short(values),
            }
        )
    shifts = [
        {
            "name": f"shift {axis}",
            "colour": "#59636e",
            "values": _short(moves[f"shift_{axis}"][::stride]),
        }
        for axis in "xy"
    ]
    change = "dff" if single else "drr"
    heat = _heat_map(traces[change].reshape(count, -1)) if lines and change in traces else None
    sizes, bars = {}, {}
    for stage, grid in (("own", record.sections[0].grid), ("after", record.canvas)):
        sizes[stage] = _arranged(_views(np.zeros(grid.size[::-1]), grid), 0).shape
        width = grid.extent[0] * sizes[stage][1] / _sides(grid)[0]
        bars[stage] = scale_bar(width, record.calibrated)
    viewer = {"lines": lines, "shifts": shifts, "stride": stride, "atlas": settings["atlas"]}
    viewer["pictures"] = [*pictures.with_labels(regions, [line["label"] for line in lines])]
    viewer |= _layout(record.sections[0].grid) | {"width": sizes["own"][1]}
    tracking = settings.get("tracking", {})
    command = tracking.get("command")
    viewer["command"] = command and command + ["--format", format] * (format != "nii.gz")
    viewer["earlier"] = tracking.get("corrections", {"points": {}, "names": {}, "swaps": []})
    shown = {"column": column, "lines": lines, "plotted": min(len(lines), _LINES), "heat": heat}
    render(path, record, rows, viewer, **shown, sizes=sizes, bars=bars)


def _short(values: Iterable[float]) -> list[float | None]:
    return [float(f"{v:.4g}") if np.isfinite(v) else None for v in values]


def _heat_map(changes: np.ndarray) -> dict[str, Any]:
    """A row for each label, from black at rest to yellow. A pixel shows its highest frame."""
    values = np.fmax.reduceat(changes, np.arange(0, len(changes), -(-len(changes) // _POINTS))).T
    known = np.isfinite(values)
    top = max(float(np.quantile(values[known], 0.995)), 0.01) if known.any() else 1.0
    shares = np.nan_to_num(values / top)
    colours = np.dstack(
        [np.interp(shares, np.linspace(0, 1, len(_HEAT)), c) for c in zip(*_HEAT, strict=True)]
    )
    colours[~known] = 200
    return {"picture": encoded(colours.astype(np.uint8), "png"), "top": top}


def _sides(grid: Grid) -> np.ndarray:
    """Of the pictures along each axis, in square pixels."""
    pixel = max(grid.extent[:2].max() / _SIDE, min(grid.spacing[:2]))
    return np.rint(grid.extent / pixel).clip(4, _SIDE).astype(int)


def _planes(grid: Grid) -> list[tuple[int, int]]:
    """The axes that run across and down each view."""
    return [(0, 1), (0, 2), (2, 1)] if len(grid.size) == 3 else [(0, 1)]


def _layout(grid: Grid) -> dict[str, Any]:
    """Where the views lie in a picture, by which the page finds a voxel."""
    sides = _sides(grid)
    corners = (0, 0), (0, int(sides[1]) + _GAP), (int(sides[0]) + _GAP, 0)
    views = [{"axes": a, "corner": c} for a, c in zip(_planes(grid), corners, strict=False)]
    return {"views": views, "sides": grid.size, "scale": (sides / grid.size).tolist()}


def _views(values: np.ndarray, grid: Grid) -> list[np.ndarray]:
    flat = [values] if values.ndim == 2 else [values.max(0), values.max(1), values.max(2).T]
    sizes = [tuple(_sides(grid)[list(axes)].tolist()) for axes in _planes(grid)]
    return [resize(view.astype(np.float32), size) for view, size in zip(flat, sizes, strict=True)]


def _painted(regions: Regions, grid: Grid, labels: list[int]) -> list[np.ndarray]:
    """Red and green hold each label's place among the `labels`."""
    views, sides = [], zip(grid.size, _sides(grid), strict=True)
    nearest = [((np.arange(new) + 0.5) * old / new).astype(int) for old, new in sides]
    for across, down in _planes(grid):
        view = np.zeros((grid.size[down], grid.size[across], 4), np.uint8)
        for name, region in regions.items():
            high, low = divmod(labels.index(name), 256)
            view[region.voxels[:, down], region.voxels[:, across]] = [low, high, 0, 255]
        views.append(view[np.ix_(nearest[down], nearest[across])])
    return views


def _arranged(views: list[np.ndarray], fill: int) -> np.ndarray:
    """x-y, with x-z below it and z-y on its right."""
    if len(views) == 1:
        return views[0].astype(np.uint8)
    (height, width), depth = views[0].shape[:2], len(views[1])
    shape = (height + _GAP + depth, width + _GAP + depth, *views[0].shape[2:])
    picture = np.full(shape, fill, np.uint8)
    picture[:height, :width], picture[-depth:, :width], picture[:height, -depth:] = views
    return picture


def _colour(label: int) -> list[int]:
    return [round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.85, 0.9)]
