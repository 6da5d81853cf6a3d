"""The HDF5 movies of the Rahi lab's tools: a group for each frame, whose arrays are x first."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from ..errors import InputError
from .stored import itk_dtype, reading

SUFFIXES = (".h5", ".hdf5")


class Hdf5Movie(NamedTuple):
    path: Path
    keys: list[str]  # of the frames, in order
    size: tuple[int, ...]
    dtype: np.dtype
    components: int
    masked: list[int]  # the indices of frames with a mask
    points: np.ndarray | None  # (frames, neurons + 1, 3), by key

    def frame(self, index: int) -> np.ndarray:
        """(z, y, x, channel)."""
        return self._read(index, "frame").astype(self.dtype, copy=False)

    def mask(self, index: int) -> np.ndarray:
        return self._read(index, "mask")

    def _read(self, index: int, name: str) -> np.ndarray:
        with reading(self.path), h5py.File(self.path, locking=False) as file:
            return np.ascontiguousarray(file[f"{self.keys[index]}/{name}"][()].T)


def open_hdf5(path: Path) -> Hdf5Movie:
    with reading(path), h5py.File(path, locking=False) as file:
        holds = partial(_holds, file)
        keys = sorted((key for key in file if key.isdecimal() and holds(f"{key}/frame")), key=int)
        if not keys:
            raise InputError(f'{path}: has no frames named "0/frame", "1/frame" and so on')
        first = file[f"{keys[0]}/frame"]
        for key in keys:
            shape = file[f"{key}/frame"].shape
            if shape != first.shape or len(shape) != 4:
                raise InputError(
                    f"{path}: frame {key} has shape {shape}; all need the same (channel, x, y, z)"
                )
        dtype = itk_dtype(np.result_type(*{file[f"{key}/frame"].dtype for key in keys}), path)
        masked = [index for index, key in enumerate(keys) if holds(f"{key}/mask")]
        points = file["pointdat"][()] if holds("pointdat") else None
        return Hdf5Movie(path, keys, first.shape[1:], dtype, first.shape[0], masked, points)


def _holds(file: h5py.File, name: str) -> bool:
    return isinstance(file.get(name), h5py.Dataset)
