"""Loading the libraries quickly in a process that is ours: a command's, or a worker's."""

import gc
import sys
from typing import Any

_POOLS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"
# MONAI loads whichever of these are installed, which takes seconds, and we use none through it.
_UNUSED = (
    *("cv2", "itk", "matplotlib", "pandas", "requests", "sklearn", "zarr", "yaml", "psutil"),
    *("ignite", "mlflow", "tensorboard", "torchvision", "transformers", "onnx", "pydicom"),
    *("scipy.signal", "scipy.stats", "scipy.interpolate", "scipy.optimize", "skimage"),
)


def thread_settings(threads: int) -> dict[str, str]:
    """For the environment, which some libraries read only as they load."""
    return dict.fromkeys(_POOLS, str(threads))


def load_monai() -> None:
    """MONAI takes those packages for absent."""
    if "monai" in sys.modules:
        return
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
