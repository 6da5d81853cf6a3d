"""Arrays as the pictures of a page."""

import base64

import imagecodecs
import numpy as np

GAP = 6  # pixels between the cuts of a volume
_LINES = 22  # of a field's mesh, across the longer side
_RAMP = np.array([(31, 111, 178), (255, 255, 255), (196, 35, 47)])  # blue, white and red
_GUESSED, _MESH = (240, 140, 20), (255, 176, 46)
_SQUARES = 10  # of a checkerboard, across the longer side


def meshed(picture: np.ndarray, field: np.ndarray) -> np.ndarray:
    """The picture under the lines of the moving image's square grid. `field` is in its pixels."""
    shape = picture.shape[:2]
    gap = max(max(shape) / _LINES, 4)
    cells = (np.indices(shape)[::-1] + field[:2].reshape(2, *shape)) / gap - 0.5
    lines = (1.1 - gap * np.abs(cells - np.rint(cells)).min(0)).clip(0, 1)
    grey = _grey(picture) * 0.75
    return np.dstack([grey + lines * (level - grey) for level in _MESH])


def _grey(picture: np.ndarray) -> np.ndarray:
    channels = np.atleast_3d(picture)
    return channels @ np.full(channels.shape[2], 1 / channels.shape[2], np.float32)


def checked(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A checkerboard of two pictures, in grey."""
    squares = (np.indices(first.shape[:2]) * _SQUARES // max(first.shape[:2])).sum(0)
    return np.where(squares % 2, _grey(first), _grey(second))


def tinted(picture: np.ndarray, support: np.ndarray) -> np.ndarray:
    """From orange where `support` is 0 to blue where it is 1."""
    grey, shares = _grey(picture), support.reshape(picture.shape[:2])
    ends = zip(_GUESSED, _RAMP[0].tolist(), strict=True)
    return np.dstack([(grey + low + shares * (high - low)) / 2 for low, high in ends])


def side_by_side(pictures: list[np.ndarray]) -> str:
    height, padded = max(map(len, pictures)), []
    for picture in pictures:
        widths = [(0, height - len(picture)), (0, GAP), (0, 0)][: picture.ndim]
        padded.append(np.pad(picture.astype(np.uint8), widths, constant_values=255))
    return encoded(np.concatenate(padded, 1)[:, :-GAP])


def overlaid(fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """Magenta on green."""
    return np.dstack([_grey(moving), _grey(fixed), _grey(moving)])


def ramped(jacobians: np.ndarray) -> np.ndarray:
    """From blue at a half to red at double."""
    doublings = np.log2(jacobians.clip(1e-3))
    return np.dstack([np.interp(doublings, (-1, 0, 1), each) for each in _RAMP.T])


def display(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Grey or RGB bytes. Two channels become magenta and green; beyond three are left out."""
    if values.dtype == np.uint8 and values.shape[-1] == 3 and (limits.T == (0, 255)).all():
        return values
    low, high = limits.astype(np.float32)
    scaled = ((values[..., :3] - low) * (255 / (high - low)) + 0.5).clip(0, 255).astype(np.uint8)
    return scaled[..., [0, 1, 0]] if scaled.shape[-1] == 2 else scaled


def encoded(pixels: np.ndarray, kind: str = "jpeg") -> str:
    pixels = np.ascontiguousarray(pixels)
    data = imagecodecs.png_encode(pixels) if kind == "png" else imagecodecs.jpeg8_encode(pixels, 80)
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
