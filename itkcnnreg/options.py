"""The choices that the Python functions and the command line share. Quick to import."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar, get_args, get_origin

from .errors import InputError

Device: TypeAlias = Literal["auto", "cpu", "cuda", "mps"]
MethodName: TypeAlias = Literal["learned", "mattes", "chamfer"]
TransformName: TypeAlias = Literal["translation", "rigid", "similarity", "affine"]
SectionTransform: TypeAlias = Literal["rigid", "similarity", "affine"]
Drift: TypeAlias = Literal["auto", "keep", "remove"]
Fill: TypeAlias = Literal["none", "nearest", "linear"]
Strategy: TypeAlias = Literal["joint", "middle-out"]
Trial: TypeAlias = Literal["auto", "stack", "pairs"]
Format: TypeAlias = Literal["nii.gz", "nii", "mha", "nrrd", "ome.tif", "ome.zarr"]
MovieFormat: TypeAlias = Literal["nii.gz", "nii", "ome.tif"]

Network: TypeAlias = Literal["correlation", "encoder-3d", "vgg16", "vgg19", "resnet50", "fcn"]
UNet: TypeAlias = Literal["voxelmorph", "voxelmorph-classic", "localnet"]
Input: TypeAlias = Literal["image", "edges", "edges-otsu"]
FieldInput: TypeAlias = Literal["image", "edges"]
Loss: TypeAlias = Literal["supervised", "ncc", "mse"]
MovieMotion: TypeAlias = Literal["auto", "shaking", "deforming", "bending", "wandering"]
MovieLoss: TypeAlias = Literal["ncc", "mse"]
Motion: TypeAlias = Literal["uniform", "normal"]
Schedule: TypeAlias = Literal["linear", "three-step", "constant"]

_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")


def check_choices(function: Callable[_Arguments, _Returned]) -> Callable[_Arguments, _Returned]:
    """Refuse a keyword argument that is not among the choices of its annotation."""
    choices = {name: _choices(hint) for name, hint in function.__annotations__.items()}
    defaults = inspect.unwrap(function).__kwdefaults__ or {}

    @functools.wraps(function)
    def checked(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Returned:
        for name, value in keywords.items():
            allowed = [*choices.get(name, []), defaults.get(name)]
            if choices.get(name) and value not in allowed:
                raise InputError(f"{name} is {value!r}; choose from {', '.join(choices[name])}")
        return function(*arguments, **keywords)

    return checked


def _choices(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [choice for part in get_args(hint) for choice in _choices(part)]
