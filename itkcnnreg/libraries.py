"""Loading the libraries quickly in a process that is ours: a command's, or a worker's."""

import ast
import ctypes
import gc
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

_POOLS = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS", "OPENCV_FOR_THREADS_NUM"),
)
_DEFERRED = "numpy.f2py", "numpy.testing"  # until something in them is used
_PACKAGES = __package__, "monai", "nibabel"  # which load the rest, with the collector paused
# MONAI and nibabel load whichever of these are installed, and we use none through them.
_UNUSED = (
    *("cv2", "itk", "matplotlib", "pandas", "requests", "sklearn", "zarr", "yaml", "psutil"),
    *("ignite", "mlflow", "tensorboard", "torchvision", "transformers", "onnx", "pydicom"),
    *("scipy.signal", "scipy.stats", "scipy.interpolate", "scipy.optimize", "skimage"),
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_hidden = ContextVar[tuple[str, ...]]("hidden", default=())


def thread_settings(threads: int) -> dict[str, str]:
    """For the environment, which the libraries read as they load."""
    return dict.fromkeys(_POOLS, str(threads))


def own_process() -> None:
    """All that quickens a command, and that a library must not do to a user's process."""
    load_quickly()
    # torch's threads would spin so long that commands which share cores were ten times as slow.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    # Both would search every installed package for plug-ins.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # Keep the memory of freed arrays, whose pages would be faulted in again for the next ones.
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**27)


def load_quickly() -> None:
    """From now on, run only those modules of MONAI that are used, and none of the `_DEFERRED`."""
    if "monai" not in sys.modules and _Loader not in sys.meta_path:
        sys.meta_path.insert(0, _Loader)


class _Loader(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in _hidden.get():
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if name not in _DEFERRED and name.partition(".")[0] not in _PACKAGES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = cls(name, spec.loader.path)
            return spec
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        if self.name in _DEFERRED:
            names["__getattr__"] = partial(_after, self._run, module)
        elif self.name.startswith("monai") and "__path__" in names:
            names["__getattr__"] = partial(self._exported, module, _exports(self.path))
        else:
            self._run(module)

    def _run(self, module: ModuleType) -> None:
        if collecting := gc.isenabled():
            gc.disable()  # modules make no garbage, and searching them for it is slow
        earlier = _hidden.set(_UNUSED if self.name.startswith(("monai", "nibabel")) else ())
        try:
            super().exec_module(module)
        finally:
            _hidden.reset(earlier)
            if collecting:
                gc.freeze()
                gc.enable()

    def _exported(self, package: ModuleType, exports: dict[str, tuple[str, str]], name: str) -> Any:
        """A name in one of MONAI's packages, each of which would import all that it holds."""
        if name in exports:
            home, own = exports[name]
            return getattr(import_module(home, self.name), own)
        if name == "__version__":
            return import_module("importlib.metadata").version("monai")
        if PathFinder.find_spec(name, package.__path__):
            return import_module(f"{self.name}.{name}")
        return _after(self._run, package, name)


def _after(run: Callable[[ModuleType], None], module: ModuleType, name: str) -> Any:
    """A name in a module that has yet to run. Looking any module over does not run it."""
    if name.startswith("__") and name != "__all__":
        raise AttributeError(name)
    del vars(module)["__getattr__"]
    run(module)
    return getattr(module, name)


def _exports(file: str) -> dict[str, tuple[str, str]]:
    """The module and the own name of all that a file takes `from` elsewhere."""
    return {
        each.asname or each.name: ("." * line.level + line.module, each.name)
        for line in ast.parse(Path(file).read_bytes()).body
        if isinstance(line, ast.ImportFrom) and line.module
        for each in line.names
    }
