"""The transforms of a movie, which wait on disk because they would fill the memory."""

import tempfile
import weakref
import zlib
from threading import Lock

import numpy as np
import SimpleITK as sitk

from ..core.displacement import Warp, chain, rounding_step
from ..core.geometry import Grid, to_image, to_vectors
from ..core.models import RIGID


class Store:
    def __init__(self, canvas: Grid) -> None:
        self.canvas, self._file, self._lock = canvas, tempfile.TemporaryFile(), Lock()  # noqa: SIM115
        self._entries: list[tuple[np.ndarray, Grid, int, int]] = []
        weakref.finalize(self, self._file.close)

    def add(self, warp: Warp) -> None:
        steps = np.rint(to_vectors(warp.field, warp.nodes) / rounding_step(warp.nodes))
        packed = zlib.compress(steps.astype(np.int16).tobytes(), 1)
        self._entries.append((warp.matrix, warp.nodes, self._file.seek(0, 2), len(packed)))
        self._file.write(packed)

    def transform(self, index: int) -> sitk.Transform:
        """With zeros added to the field until it reaches past the canvas."""
        matrix, nodes, start, length = self._entries[index]
        with self._lock:
            self._file.seek(start)
            steps = np.frombuffer(zlib.decompress(self._file.read(length)), np.int16)
        corners = nodes.to_index(self.canvas.corners)
        before = np.ceil(1 - corners.min(0)).clip(0).astype(int)
        after = np.ceil(corners.max(0) + 2 - nodes.size).clip(0).astype(int)
        widths = [*zip(before[::-1], after[::-1], strict=True), (0, 0)]
        vectors = np.pad(steps.reshape(*nodes.size[::-1], -1), widths) * rounding_step(nodes)
        grid = nodes.window(-before, vectors.shape[-2::-1])
        field = sitk.DisplacementFieldTransform(to_image(vectors, grid))
        return chain(RIGID.to_itk(matrix, self.canvas.centre), field)
