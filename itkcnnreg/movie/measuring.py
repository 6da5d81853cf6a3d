"""The last reading of a movie, which gives each frame its labels and their values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.displacement import Warp
from ..core.geometry import Grid
from ..io.corrections import Points
from ..io.regions import Region, Regions
from ..io.transforms import Lazy
from ..progress import Progress, counted
from ..workers import Workers
from .atlas import with_masks
from .carrying import Carrier
from .frames import Frames
from .places import FOUND, Place, Places
from .registered import Registered
from .shelf import Shelf, packed, unpacked
from .traces import columns_of, dark_level, measure
from .validation import Comparison, compare, correlations


class Measured(NamedTuple):
    names: list[int]
    regions: Sequence[Regions]  # of each frame
    values: np.ndarray  # (frames, labels, `columns_of`)
    comparisons: dict[int, Comparison]  # with the labels of frames that were held out

    def swapped(self, frame: int, first: int, second: int) -> "Measured":
        """With the tracks of two labels exchanged from a frame on."""
        values, columns = self.values.copy(), [*map(self.names.index, (first, second))]
        values[frame:, columns] = values[frame:, columns[::-1]]

        def regions(index: int) -> Regions:
            other = {first: second, second: first} if index >= frame else {}
            return {other.get(name, name): each for name, each in self.regions[index].items()}

        return self._replace(values=values, regions=Lazy(len(values), regions))


class _Task(NamedTuple):
    """What is known of a frame."""

    warp: Warp
    confidence: float
    places: dict[int, Place]
    masks: Regions  # the user's
    points: dict[int, np.ndarray]  # and those of the user's labels that have no mask


@dataclass
class _Measurer:
    frames: Frames
    carrier: Carrier
    steadied: bool
    activity: int | None
    dark: np.ndarray | None  # the background, where tissue leaves none to be seen

    def __call__(
        self, batch: list[np.ndarray], tasks: list[_Task]
    ) -> list[tuple[list[np.ndarray], np.ndarray]]:
        found = map(self.measure, batch, tasks)
        return [(packed(regions), values) for regions, values in found]

    def measure(self, pixels: np.ndarray, task: _Task) -> tuple[Regions, np.ndarray]:
        """A frame keeps the labels that it was given, and gets the others."""
        frames, carrier, exact = self.frames, self.carrier, dict[int, np.ndarray]()
        given = {n: Region(at, own[frames.grid.holds(own)]) for n, (at, own) in task.masks.items()}
        given |= {n: carrier.placed(n, at, task.warp) for n, at in task.points.items()}
        whole = frames.isolate(pixels) if self.dark is None or frames.projected else None
        if self.steadied:
            regions, chances, exact = _on_tissue(carrier.regions, task, frames.grid)
        else:
            assert whole
            regions, chances = carrier.carry(
                frames.flatten(whole), task.places, task.warp, task.confidence
            )
        if given:
            taken = {*map(tuple, np.vstack([each.voxels for each in given.values()]).tolist())}
            for name, (centre, voxels) in [*regions.items()]:
                free = np.array([voxel not in taken for voxel in map(tuple, voxels.tolist())])
                regions[name] = Region(centre, voxels[free])
                if free.mean() < 0.5:
                    del regions[name]
                    chances[name] = 0.0
            regions, chances = regions | given, chances | dict.fromkeys(given, 1.0)
        exact = {n: at for n, at in exact.items() if n not in given and not frames.projected}
        chances = {name: chances.get(name, 0.0) for name in sorted(carrier.regions)}
        mask = frames.mask(whole) if whole else None
        values = measure(
            pixels, mask, regions, chances, frames.channel, self.activity, exact, self.dark
        )
        return {
            n: regions[n] for n, row in zip(chances, values, strict=True) if row[-1] >= FOUND
        }, values


def carry_labels(
    movie: Registered,
    labelled: dict[int, Regions],
    given: Points,
    held_out: set[int],
    activity: int | None,
    workers: Workers,
    progress: Progress,
) -> Measured:
    """`labelled` has the frames' own labels, and `given` their centres with the corrections."""
    frames, atlas, count = movie.frames, movie.atlas, len(movie.frames)
    shapes = _shapes(movie, movie.later | labelled, given)
    values = np.zeros((count, len(shapes), len(columns_of(frames.movie.components))))
    if not shapes:
        return Measured([], [{}] * count, values, {})
    dark = dark_level(frames) if movie.steadied else None
    carrier = Carrier(shapes, atlas.marker, frames.grid)
    measurer = _Measurer(frames.detached(), carrier, movie.steadied, activity, dark)
    found = {k: {n: r.centre for n, r in regions.items()} for k, regions in movie.later.items()}

    def places_of(given: Points) -> Places:
        return Places(movie, {k: found.get(k, {}) | given.get(k, {}) for k in {*found, *given}})

    def task(places: Places, index: int) -> _Task:
        warp, section = movie.warp(index), movie.sections[index]
        own = atlas.regions if index == atlas.index else labelled.get(index, {})
        said = places.given.get(index, {}) if section.status != "empty" else {}
        points = {name: at for name, at in said.items() if at is not None}
        # A correction overrules the mask that a frame was given.
        kept = [n for n, at in points.items() if n in own and np.array_equal(at, own[n].centre)]
        masks = {n: own[n] for n in own if n in kept or (index == atlas.index and n not in said)}
        points = {name: at for name, at in points.items() if name not in masks}
        return _Task(
            warp, section.confidence, places.at(index, warp.matrix[:-1, :-1]), masks, points
        )

    places, shelf = places_of(given), Shelf()
    calls = (
        (pixels, [task(places, k) for k in some]) for some, pixels in frames.batches(range(count))
    )
    results = (each for batch in workers(measurer, calls) for each in batch)
    for index, (regions, rows) in enumerate(counted(results, "Measuring", count, progress)):
        shelf.put(index, *regions)
        values[index] = rows

    comparisons = {}
    places = (
        places_of({k: own for k, own in given.items() if k not in held_out}) if held_out else places
    )
    for index in sorted(held_out):
        own = task(places, index)
        # A frame that its own labels had to put in place would have been lost without them.
        carried = (
            {} if index in movie.guided else measurer.measure(frames.movie.read(index), own)[0]
        )
        dice = compare(atlas.regions, labelled[index], carried, own.warp.matrix, frames.grid)
        comparisons[index] = Comparison(
            dice, correlations(atlas.marker, frames.marker(index), own.warp, atlas.work)
        )
    return Measured(
        sorted(shapes), Lazy(count, lambda k: unpacked(shelf.get(k))), values, comparisons
    )


def _shapes(movie: Registered, labelled: dict[int, Regions], given: Points) -> Regions:
    """Every label in the atlas. One that it lacks is taken there from its own first frame."""
    shapes, grid = dict(movie.atlas.regions), movie.frames.grid
    for index in sorted({*labelled, *given}):
        points = {
            n: Region(at, np.zeros((0, len(at))))
            for n, at in given.get(index, {}).items()
            if at is not None and n not in shapes
        }
        for name, (centre, voxels) in (
            with_masks(movie.frames, points, movie.motion == "wandering") | labelled.get(index, {})
        ).items():
            if name not in shapes:
                back = grid.to_index(
                    movie.warp(index).back(grid.to_physical(np.vstack([centre, voxels])))
                )
                voxels = (
                    voxels + np.rint(back[0] - centre)
                    if movie.motion != "bending"
                    else np.rint(back[1:])
                )
                shapes[name] = Region(back[0], np.unique(voxels.astype(np.int32), axis=0))
    return shapes


def _on_tissue(
    shapes: Regions, task: _Task, grid: Grid
) -> tuple[Regions, dict[int, float], dict[int, np.ndarray]]:
    """Labels that go with the tissue, lit or dark: their voxels, chances and exact points."""
    names = [name for name, place in task.places.items() if place.chance]
    if not names:
        return {}, {}, {}
    centres = np.array([shapes[name].centre for name in names])
    counts = [len(shapes[name].voxels) for name in names]
    homes = grid.to_index([task.places[name].point for name in names])
    voxels = np.vstack([shapes[name].voxels for name in names])
    points = np.vstack([homes, voxels + np.repeat(homes - centres, counts, 0)])
    moved, exact = np.split(
        grid.to_index(task.warp.forward(grid.to_physical(points))), [len(names)]
    )
    voxels = voxels + np.repeat(np.rint(moved - centres).astype(np.int32), counts, 0)
    inside, starts = grid.holds(voxels) & grid.holds(exact), np.cumsum(counts)
    shown = np.add.reduceat(inside, starts - counts, dtype=float) / counts
    chances = dict(
        zip(names, (task.confidence * np.minimum(shown / 0.7, 1) ** 3).tolist(), strict=True)
    )
    regions, places = {}, {}
    for name, centre, end, size in zip(names, moved, starts, counts, strict=True):
        if chances[name] >= FOUND:
            kept = np.flatnonzero(inside[end - size : end]) + end - size
            regions[name], places[name] = Region(centre, voxels[kept]), exact[kept]
    return regions, chances, places
