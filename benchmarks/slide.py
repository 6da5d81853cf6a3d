"""A stained section of any size, with detail down to its pixels, drawn a part at a time."""

import numpy as np
from scipy import ndimage as ndi

from itkcnnreg.core.geometry import move, rigid
from itkcnnreg.synthetic.specimen import larva

_STAIN = np.array([1.25, 2.0, 0.85], np.float32)
_GRAINS = 3.0, 17.0, 90.0  # pixels


class Slide:
    def __init__(self, side: int, seed: int = 0) -> None:
        self.side, self.seed = side, seed
        self.anatomy = larva(10, 256, seed=seed)[3, 32:-32, 32:-32].astype(np.float32)
        grain = ndi.gaussian_filter(
            np.random.default_rng(seed).normal(size=(509, 509)), 1, mode="wrap"
        )
        self.grain = (grain / grain.std()).astype(np.float32)

    def pose(self, index: int, angle: float = 20) -> np.ndarray:
        """A random one, from the specimen to a scan of it, within ±`angle` degrees."""
        rng, centre = np.random.default_rng([self.seed, index]), np.full(2, (self.side - 1) / 2)
        shift = rng.uniform(-0.03, 0.03, 2) * self.side
        return rigid(np.radians(rng.uniform(-angle, angle)), centre + shift) @ rigid(0, -centre)

    def draw(self, pose: np.ndarray, box: tuple[int, int, int, int], step: int = 1) -> np.ndarray:
        """RGB bytes of left, top, right and bottom in a scan, whose pixels are `step` wide."""
        left, top, right, bottom = box
        back = np.linalg.inv(pose) @ rigid(0, np.full(2, (step - 1) / 2)) @ np.diag([step, step, 1])
        corner, shape = move(back, [left, top])[::-1], (bottom - top, right - left)

        def layer(values: np.ndarray, size: float, mode: str) -> np.ndarray:
            linear = back[1::-1, 1::-1] / size
            return ndi.affine_transform(values, linear, corner / size, shape, order=1, mode=mode)

        density = layer(self.anatomy, self.side / len(self.anatomy), "constant")
        if density.any():
            grains = (layer(self.grain, size, "grid-wrap") for size in _GRAINS if size > step)
            density *= (1 + 0.15 * sum(grains, np.float32(0))).clip(0)
        return np.rint(240 * np.exp(-density[..., None] * _STAIN)).astype(np.uint8)
