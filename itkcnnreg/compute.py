"""Where the networks run, and on how many threads."""

from typing import Any, TypeVar

import SimpleITK as sitk
import torch

from .errors import InputError
from .options import Device, check_choices

_Tensors = TypeVar("_Tensors")
_chosen: dict[str, torch.device] = {}


@check_choices
def configure(*, device: Device = "auto", threads: int | None = None) -> None:
    """Set both for all later calls. "auto" is CUDA where there is one, and else the CPU."""
    if device in ("cuda", "mps") and not getattr(torch, device).is_available():
        raise InputError(f"device {device}: torch finds none on this machine")
    if threads is not None:
        if threads < 1:
            raise InputError(f"threads {threads}: give 1 or more")
        torch.set_num_threads(threads)
        sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(threads)
    found = "cuda" if device == "auto" and torch.cuda.is_available() else "cpu"
    _chosen["device"] = torch.device(found if device == "auto" else device)


def device() -> torch.device:
    if not _chosen:
        configure()
    return _chosen["device"]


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
