"""Transform files."""

import errno
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import SimpleITK as sitk

from ..core.geometry import Grid, to_image
from ..errors import InputError
from .elastix import is_elastix, read_elastix
from .formats import format_of
from .itkfiles import itk_name, quiet
from .nifti import holds_ras_vectors
from .stored import reading
from .whole import read_image

_Item = TypeVar("_Item")


class Lazy(Sequence[_Item]):
    """Items that are made when they are asked for, since a movie's would fill the memory."""

    def __init__(self, count: int, make: Callable[[int], _Item]) -> None:
        self._indices, self._make = range(count), make

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)


def read_transform(path: Path) -> sitk.Transform:
    """One of ITK or elastix, or a vector image of displacements such as a warp of ANTs."""
    if not path.is_file():
        hint = "is a folder; name a file, such as its transforms/0000.tfm"
        raise InputError(f"{path}: {hint if path.is_dir() else 'no such file'}")
    if format_of(path):
        return _read_field(path)
    with reading(path, "a transform"):
        if is_elastix(path):
            return read_elastix(path, read_transform)
    try:
        with itk_name(path) as name, quiet():
            transform = sitk.ReadTransform(name)
    except RuntimeError as error:
        raise InputError(
            f"{path}: is damaged, or is no transform of ITK, ANTs or elastix"
        ) from error
    return transform.Downcast()


def _read_field(path: Path) -> sitk.Transform:
    image = read_image(path)
    grid, vectors = Grid.of(image), sitk.GetArrayFromImage(image).astype(float)
    if image.GetNumberOfComponentsPerPixel() != len(grid.size):
        raise InputError(f"{path}: is an image, but not a field with a component for each axis")
    if format_of(path) == "NIfTI" and holds_ras_vectors(path):
        vectors[..., :2] *= -1
    return sitk.DisplacementFieldTransform(to_image(vectors, grid))


def write_transform(path: Path, transform: sitk.Transform) -> None:
    """As text or, in an .h5 file, with any field compressed, which SimpleITK cannot ask for."""
    if path.suffix == ".h5":  # HDF5 crashes the process if it runs out of room, so try that first.
        path.write_bytes(bytes(_room(transform)))
    try:
        with itk_name(path, writing=True) as name, quiet():
            sitk.WriteTransform(transform, name)
        if path.suffix != ".h5":  # ITK does not notice when text is cut short
            with path.open("ab") as file:
                file.write(b"\n")
            return
    except RuntimeError as error:  # which gives no reason
        raise OSError(
            errno.ENOSPC, "a transform could not be written; is the disk full?"
        ) from error
    import h5py  # which is slow to load

    with h5py.File(path) as old, h5py.File(packed := io.BytesIO(), "w") as new:
        items: dict[str, Any] = {}
        old.visititems(items.__setitem__)
        for name, item in items.items():
            if not isinstance(item, h5py.Dataset):
                continue
            if item.size > 1000:
                packing = {"compression": "gzip", "compression_opts": 1, "shuffle": True}
                chunks = (min(item.size, 2**16),)
                new.create_dataset(name, data=item[()], chunks=chunks, **packing)
            else:
                old.copy(name, new, name)
    path.write_bytes(packed.getvalue())


def _room(transform: sitk.Transform) -> int:
    """More bytes than ITK takes for it in HDF5."""
    transform = transform.Downcast()
    if isinstance(transform, sitk.CompositeTransform):
        parts = map(transform.GetNthTransform, range(transform.GetNumberOfTransforms()))
        return 2**15 + sum(map(_room, parts))
    return 2**15 + 9 * transform.GetNumberOfParameters()
