"""Parts of the pages of a tiled TIFF."""

import itertools
from contextlib import closing
from typing import Any

import numpy as np

from .stored import Box


def read_tiles(page: Any, box: Box) -> np.ndarray:
    """(separate samples, y, x, interleaved samples). A tile that the file leaves out is zero."""
    first, (left, top, right, bottom) = page.keyframe, box
    planes, _, height, width, samples = first.shaped
    down, across = first.tilelength, first.tilewidth
    counts = planes, -(-height // down), -(-width // across)
    pixels = np.zeros((planes, bottom - top, right - left, samples), first.dtype)
    rows, columns = (
        range(top // down, -(-bottom // down)),
        range(left // across, -(-right // across)),
    )
    page.parent.filehandle.open()
    with closing(page.parent.filehandle) as file:
        tables = {"jpegtables": page.jpegtables, "jpegheader": first.jpegheader}
        decode, lengths, offsets = (
            first.decode,
            page.databytecounts,
            page.dataoffsets,
        )  # all may seek
        for plane, row, column in itertools.product(range(planes), rows, columns):
            number = int(np.ravel_multi_index((plane, row, column), counts))
            if length := lengths[number]:
                file.seek(offsets[number])
                tile = decode(file.read(length), number, **tables)[0][0]
                y, x = row * down - top, column * across - left
                tile = tile[max(-y, 0) : bottom - top - y, max(-x, 0) : right - left - x]
                pixels[plane, max(y, 0) :, max(x, 0) :][: len(tile), : tile.shape[1]] = tile
    return pixels
