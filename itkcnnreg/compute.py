"""Where the networks run, and on how many threads."""

import logging
from typing import Any, TypeVar

import cv2
import SimpleITK as sitk
import torch

from .errors import InputError
from .options import Device, check_choices

_Tensors = TypeVar("_Tensors")
_chosen: dict[str, torch.device] = {}


@check_choices
def configure(*, device: Device | None = None, threads: int | None = None) -> None:
    """Set where and how all later calls compute. What is left out stays as it is.

    Args:
        device: Where the networks run. At first it is "auto": CUDA if that works, else the CPU.
        threads: How many PyTorch, SimpleITK and OpenCV each use.

    Example:
        >>> configure(device="auto")
    """
    if threads is not None and threads < 1:
        raise InputError(f"threads {threads}: give 1 or more")
    if device is not None:
        _chosen["device"] = _usable(device)
    if threads is not None:
        torch.set_num_threads(threads)
        cv2.setNumThreads(threads)
        sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(threads)


def device() -> torch.device:
    if not _chosen:
        configure(device="auto")
    return _chosen["device"]


def _usable(wanted: Device) -> torch.device:
    name = wanted if wanted != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    if not getattr(torch, name).is_available():
        raise InputError(f"device {name}: torch finds none on this machine")
    try:
        torch.ones(1, device=name).add(1).item()
    except Exception as error:  # A missing kernel, a busy card and a bad driver differ in class.
        cause = str(error).strip().partition("\n")[0]
        fault = f"device {name}: torch finds one but cannot use it ({cause})"
        if wanted != "auto":
            raise InputError(fault) from error
        logging.getLogger("itkcnnreg").warning("%s; using the CPU", fault)
        return torch.device("cpu")
    return torch.device(name)


def device_of(network: torch.nn.Module) -> torch.device:
    return next(network.parameters()).device


def beside(network: torch.nn.Module, tensors: _Tensors) -> _Tensors:
    """A tensor, or any nest of tuples and lists of them, on the network's device."""
    nest: Any = tensors
    if isinstance(nest, torch.Tensor):
        nest = nest.to(device_of(network))
    elif isinstance(nest, list | tuple):
        parts = (beside(network, part) for part in nest)
        nest = nest._make(parts) if hasattr(nest, "_make") else type(nest)(parts)
    return nest
