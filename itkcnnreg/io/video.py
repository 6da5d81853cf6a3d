"""MP4 and AVI, which PyAV decodes."""

import re
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from ..core.geometry import Grid
from ..errors import InputError, extra
from .formats import head_of
from .stored import Stored, check_sizes, reading

_MARKS = rb"RIFF.{4}AVI |.{4}ftyp(?!avi[fs]|hei[cx]|mif1)"
_AHEAD = 32  # frames that are decoded and dropped sooner than seeking past them
_TINT = 4  # levels by which compression colours a grey picture


def is_video(path: Path) -> bool:
    with reading(path, "a movie"):
        marked = path.is_file() and re.match(_MARKS, head_of(path), re.DOTALL)
    return bool(marked) or path.suffix.lower() in (".mp4", ".avi", ".mov", ".m4v")


def open_video(path: Path) -> Stored:
    """Its frames as planes: grey, unless some are in colour."""
    with reading(path, "a movie"):
        video = _Video(path)
        samples = [video.read(k) for k in np.linspace(0, len(video.times) - 1, 5).astype(int)]
    colour = any(np.ptp(each, axis=2).max() > _TINT for each in samples if each.shape[2] == 3)
    (height, width, _), rate = samples[0].shape, video.rate

    def read(index: int) -> np.ndarray:
        with reading(path, "a movie"):
            pixels = video.read(index)
        return pixels if colour or pixels.shape[2] == 1 else pixels[..., 1:2]

    grid, step = Grid.plain((width, height, len(video.times))), rate and float(1 / rate)
    stored = Stored(grid, samples[0].dtype, 3 if colour else 1, read, is_time=True, time_step=step)
    check_sizes(path, stored)
    return stored


class _Video:
    def __init__(self, path: Path) -> None:
        with extra(f"{path}: a video", "video", "av"):
            import av
        # Only these two containers are tried, as others may point to further files or to addresses.
        self.kind, self.path, self.av = "avi" if head_of(path)[:4] == b"RIFF" else "mp4", path, av
        with self._open() as file:
            if not file.streams.video:
                raise InputError(f"{path}: holds no video")
            stream = file.streams.video[0]
            packets = [p.pts for p in file.demux(stream) if p.size and not p.is_discard]
            self.rate = stream.average_rate
            if not packets or (self.kind == "mp4" and 2 + len(packets) < 0.9 * stream.frames):
                raise InputError(f"{path}: the file is truncated; it ends before its last frame")
            # AVI does not say when a frame is shown, so one out of order is read from its start.
            ordered = self.kind == "mp4" or not stream.codec_context.has_b_frames
        self.times = sorted(packets) if ordered else [None] * len(packets)
        self._frames: Any = None
        self._next, self._lock = 0, Lock()

    def read(self, index: int) -> np.ndarray:
        with self._lock:
            far = index > self._next + _AHEAD and self.times[index] is not None
            if self._frames is None or index < self._next or far:
                self._frames, self._next = self._from(index), index
            wanted, self._next = index - self._next, index + 1
            frame = next((f for k, f in enumerate(self._frames) if k == wanted), None)
        if frame is None:
            raise InputError(f"{self.path}: the file is truncated; it ends before frame {index}")
        deep, grey = frame.format.components[0].bits > 8, frame.format.name.startswith("gray")
        names = ("rgb24", "rgb48le"), ("gray", "gray16le")
        return np.atleast_3d(frame.to_ndarray(format=names[grey][deep]))

    def _open(self) -> Any:
        return self.av.open(str(self.path.absolute()), format=self.kind)

    def _from(self, index: int) -> Any:
        with self._open() as file:
            stream, time = file.streams.video[0], self.times[index]
            if time is not None and index:
                file.seek(time, stream=stream)
            for number, frame in enumerate(file.decode(stream)):
                if number >= index if time is None else frame.pts >= time:
                    yield frame
