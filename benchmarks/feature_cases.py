"""Generated files on which every feature is timed. Each function fills a folder, at one size."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
import tifffile
from PIL import Image
from scale import write_series
from slide import Slide

from itkcnnreg.core.displacement import chain
from itkcnnreg.core.geometry import Grid
from itkcnnreg.synthetic.sectioning import bend, mount
from itkcnnreg.synthetic.specimen import larva
from itkcnnreg.synthetic.worm import Worm


def sections(folder: Path, count: int) -> None:
    """Damaged colour scans at any angle, their labels, and the volume that they were cut from."""
    tifffile.imwrite(folder / "volume.tif", volume := larva(count, 300))
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for k, image in enumerate(mount(volume, angle=180, shift=25, damaged=True).images):
        Image.fromarray(image).save(folder / "images" / f"s{k}.png")
        Image.fromarray(3 - image[..., 1] // 64).save(folder / "labels" / f"s{k}.png")


def nissl(folder: Path, data: Path) -> None:
    (folder / "images").symlink_to(data.absolute() / "series" / "mouse_nissl")


def slides(folder: Path, side: int) -> None:
    (folder / "images").mkdir()
    write_series(folder / "images", 2, side)


def pair(folder: Path, side: int, count: int = 1) -> None:
    drawn = Slide(side).draw(np.eye(3), (0, 0, side, side))
    _distorted(folder, sitk.GetImageFromArray(240 - drawn[..., 1]), count)


def volumes(folder: Path, side: int) -> None:
    _distorted(folder, sitk.GetImageFromArray((larva(side, side) * 240).astype(np.uint8)), 1)


def group(folder: Path, count: int) -> None:
    pair(folder, 256, count)


def _distorted(folder: Path, fixed: sitk.Image, count: int) -> None:
    """An image, and copies of it that are turned and bent; with the labels of it and the last."""
    grid, rng = Grid.of(fixed), np.random.default_rng(0)
    (folder / "images").mkdir()
    for k in range(count):
        turn = sitk.AffineTransform(len(grid.size))
        turn.SetCenter(grid.centre.tolist())
        turn.Rotate(0, 1, rng.uniform(-0.6, 0.6))
        moving = sitk.Resample(fixed, chain(turn, bend(grid, grid.size[0] / 150, rng)))
        sitk.WriteImage(moving, folder / "images" / f"image{k}.nii.gz")
    for role, image in (("fixed", fixed), ("moving", moving)):
        sitk.WriteImage(image, folder / f"{role}.nii.gz")
        sitk.WriteImage(image // 64, folder / f"{role}_labels.nii.gz")


def movie(folder: Path, frames: int) -> None:
    worm = Worm.crawling(frames)
    stack = np.moveaxis(worm.movie(), -1, 2)
    notes = {"metadata": {"axes": "TZCYX", "unit": "um", "spacing": 1.6}, "resolution": (1, 1)}
    tifffile.imwrite(folder / "movie.tif", stack, imagej=True, **notes)
    tifffile.imwrite(folder / "labels.tif", worm.labels(0))
