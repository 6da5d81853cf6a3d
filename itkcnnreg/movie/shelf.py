"""What each frame leaves behind waits on disk, because a long movie's would fill the memory."""

import io
import tempfile
import weakref
import zlib
from threading import Lock

import numpy as np
import SimpleITK as sitk

from ..core.displacement import Warp, chain, rounding_step
from ..core.geometry import Grid, to_image, to_vectors
from ..core.models import RIGID, TransformModel
from ..io.regions import Region, Regions


class Shelf:
    """A few arrays for each frame."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), Lock()  # noqa: SIM115
        self._entries: dict[int, tuple[int, int, int]] = {}
        weakref.finalize(self, self._file.close)

    def put(self, index: int, *arrays: np.ndarray) -> None:
        data = io.BytesIO()
        for array in arrays:
            np.save(data, array, allow_pickle=False)
        packed = zlib.compress(data.getbuffer(), 1)
        with self._lock:
            self._entries[index] = self._file.seek(0, 2), len(packed), len(arrays)
            self._file.write(packed)

    def get(self, index: int) -> list[np.ndarray]:
        start, length, count = self._entries[index]
        with self._lock:
            self._file.seek(start)
            data = io.BytesIO(zlib.decompress(self._file.read(length)))
        return [np.load(data) for _ in range(count)]


class Store:
    """The transforms of a movie: one of `model`, about the middle of `grid`, after a field."""

    def __init__(self, grid: Grid, model: TransformModel = RIGID) -> None:
        self._shelf, self._grid, self._model = Shelf(), grid, model

    def add(self, index: int, warp: Warp) -> None:
        nodes = warp.nodes
        steps = np.rint(to_vectors(warp.field, nodes) / rounding_step(nodes)).astype(np.int16)
        self._shelf.put(
            index, warp.matrix, steps, np.r_[nodes.spacing, nodes.origin, nodes.direction]
        )

    def transform(self, index: int) -> sitk.Transform:
        matrix, steps, geometry = self._shelf.get(index)
        parts = np.split(geometry, np.multiply([1, 2], steps.shape[-1]))
        nodes = Grid(steps.shape[-2::-1], *(tuple(part.tolist()) for part in parts))
        field = sitk.DisplacementFieldTransform(to_image(steps * rounding_step(nodes), nodes))
        return chain(self._model.to_itk(matrix, self._grid.centre), field)


def packed(regions: Regions) -> list[np.ndarray]:
    counts = [len(region.voxels) for region in regions.values()]
    centres, voxels = zip(*regions.values(), strict=True) if regions else ((), [np.zeros(0)])
    return [
        np.array([*regions], int),
        np.array(counts, int),
        np.array(centres),
        np.concatenate(voxels),
    ]


def unpacked(arrays: list[np.ndarray]) -> Regions:
    names, counts, centres, voxels = arrays
    parts = zip(names.tolist(), centres, np.split(voxels, counts.cumsum()[:-1]), strict=False)
    return {name: Region(centre, part) for name, centre, part in parts}
