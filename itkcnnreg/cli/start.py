"""What every command does first: take the options that all share, and load MONAI without delay."""

import functools
import gc
import inspect
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

from typer import Exit, Option

import itkcnnreg

from ..options import Device

_DEVICE = Annotated[Device, Option(help="Where the networks run; auto is cuda if there is one.")]
_THREADS = Annotated[int | None, Option(min=1, help="By default, one for each core.")]
_STRICT = Annotated[bool, Option("--strict", help="Exit with status 3 if anything is flagged.")]
_POOLS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"
# MONAI loads whichever of these are installed, which takes seconds, and we use none through it.
_UNUSED = (
    *("cv2", "itk", "matplotlib", "pandas", "requests", "sklearn", "zarr", "yaml", "psutil"),
    *("ignite", "mlflow", "tensorboard", "torchvision", "transformers", "onnx", "pydicom"),
    *("scipy.signal", "scipy.stats", "scipy.interpolate", "scipy.optimize", "skimage"),
)


def started(command: Callable[..., bool | None], *, networks: bool = True) -> Callable[..., None]:
    """A `command` that returns whether anything is flagged gets --strict."""

    @functools.wraps(command)
    def run(*, device: Device, threads: int | None, strict: bool = False, **options: Any) -> None:
        if threads:  # for the libraries that read it only as they load
            os.environ.update(dict.fromkeys(_POOLS, str(threads)))
        if networks and "monai" not in sys.modules:
            _load_monai()
        if networks or threads or device != "auto":
            itkcnnreg.configure(device=device, threads=threads)
        if command(**options) and strict:
            raise Exit(3)

    signature = inspect.signature(command)
    added: list[Any] = [("strict", False, _STRICT)] * (signature.return_annotation is bool)
    added += [("device", "auto", _DEVICE), ("threads", None, _THREADS)]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint)
        for name, default, hint in added
    ]
    whole = signature.replace(parameters=[*signature.parameters.values(), *shared])
    vars(run)["__signature__"] = whole
    run.__annotations__ = {name: each.annotation for name, each in whole.parameters.items()}
    return run


def _load_monai() -> None:
    """This process is ours, so MONAI may take those packages for absent."""
    hidden: dict[str, Any] = {name: None for name in _UNUSED if name not in sys.modules}
    sys.modules.update(hidden)
    gc.disable()  # modules make no garbage, and searching them for it is slow
    try:
        import monai  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]
