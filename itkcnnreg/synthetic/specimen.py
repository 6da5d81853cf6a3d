"""A generated fish larva, cut across from snout to trunk. No network is trained on it."""

import numpy as np
from scipy import ndimage as ndi


def larva(count: int = 64, side: int = 256, seed: int = 0) -> np.ndarray:
    """Stain density (count, side, side) from 0 to 1, with the tissue clear of the frame."""
    rng = np.random.default_rng(seed)
    steps = np.linspace(-1, 1, side, dtype=np.float32)
    z = np.linspace(0, 1, count, dtype=np.float32)[:, None, None]

    def noise(*cells: int) -> np.ndarray:
        coarse = rng.standard_normal(cells, np.float32)
        planes = ndi.zoom(coarse, (count / cells[0], 1, 1), order=1)
        return np.stack([ndi.zoom(plane, side / cells[1], order=2) for plane in planes])

    x = steps + 0.012 * noise(4, 7, 7)
    y = steps[:, None] + 0.012 * noise(4, 7, 7) - 0.05 * np.sin(3 * z)
    grain, cells = noise(24, 70, 70), noise(10, 36, 36)
    density = np.zeros((count, side, side), np.float32)

    def paint(radius: np.ndarray, value: np.ndarray | float) -> None:
        """Fill the region where `radius` is below 1, with a soft edge."""
        cover = np.clip((1 - radius) * 25 + 0.5, 0, 1)
        density[:] += cover * (value - density)

    def ellipsoid(at: tuple[float, float, float], size: tuple[float, float, float]) -> np.ndarray:
        """One on each side of the midline."""
        offsets = (np.abs(x) - at[0]) / size[0], (y - at[1]) / size[1], (z - at[2]) / size[2]
        return np.sqrt(offsets[0] ** 2 + offsets[1] ** 2 + offsets[2] ** 2)

    width = 0.24 + 0.26 * np.exp(-(((z - 0.33) / 0.3) ** 2)) + 0.1 * z
    height = 0.3 + 0.26 * np.sin(2.1 * np.sqrt(z))
    body = np.hypot(x / (width * (1 + 0.25 * y)), y / height)
    paint(ellipsoid((0.42, 0.2, 0.8), (0.2, 0.035, 0.2)), 0.55)  # fins
    paint(body, 0.75)  # skin
    paint(body / 0.94, 0.2 + 0.12 * (np.abs(cells) < 0.25))
    stripes = np.sin(70 * y + 30 * np.abs(x))
    paint(ellipsoid((0.17, -0.08, 1.1), (0.13, 0.3, 0.5)), 0.42 + 0.1 * stripes)
    brain = ellipsoid((0.06, -0.17, 0.3), (0.15, 0.2, 0.5))
    paint(brain, 0.72 + 0.08 * cells)
    paint(ellipsoid((0.1, -0.12, 0.3), (0.07, 0.1, 0.36)), 0.3)
    paint(ellipsoid((0, -0.22, 0.4), (0.022, 0.1, 0.4)), 0.03)  # ventricle
    eye = ellipsoid((0.3, 0.03, 0.3), (0.15, 0.17, 0.2))
    paint(eye, 0.95)
    paint(eye / 0.88, 0.5 + 0.22 * np.cos(17 * eye))
    paint(ellipsoid((0.36, 0.03, 0.3), (0.06, 0.06, 0.08)), 0.25)  # lens
    for at, size in (
        ((0.24, -0.12, 0.62), (0.08, 0.09, 0.11)),  # ears
        ((0, 0.03, 1.0), (0.06, 0.06, 0.58)),  # notochord
        ((0, 0.22, 0.2), (0.14, 0.04, 0.45)),  # mouth
    ):
        paint(ellipsoid(at, size), 0.8)
        paint(ellipsoid(at, size) / 0.72, 0.04)
    paint(ellipsoid((0, 0.32, 0.88), (0.2, 0.15, 0.3)), 0.45 + 0.2 * (cells > 0.3))  # yolk
    gut = np.hypot(np.hypot(x - 0.07 * np.sin(6 * z), y - 0.17) / 0.05, (z - 0.95) / 0.45)
    paint(gut, 0.85)
    paint(gut / 0.5, 0.05)
    return np.clip(density * (1 + 0.14 * grain), 0, 1)
