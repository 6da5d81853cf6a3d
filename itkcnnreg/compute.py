"""Where the networks run, and on how many threads."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from threading import Lock
from typing import Any, TypeVar

import cv2
import SimpleITK as sitk
import torch
from threadpoolctl import ThreadpoolController

from .errors import InputError
from .options import Device, check_choices
from .workers import Scheduler, Workers, in_threads, workers_of

_AT_ONCE = 4  # threads; more would mostly wait for Python, and each needs memory
_ITK = sitk.ProcessObject
_Tensors = TypeVar("_Tensors")
_Network = TypeVar("_Network", bound=torch.nn.Module)
_limits, _lock = list[Any](), Lock()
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
        _ITK.SetGlobalDefaultNumberOfThreads(threads)


@contextmanager
def spread(scheduler: Scheduler, tasks: int) -> Iterator[Workers]:
    """Dask's workers or else threads that share out this process's cores.

    Images of the sizes that we work on are too small for one operation to keep two cores busy.
    """
    threads, itk_threads = torch.get_num_threads(), _ITK.GetGlobalDefaultNumberOfThreads()
    if scheduler is not None or (at_once := min(threads, tasks, _AT_ONCE)) < 2:
        with workers_of(scheduler) as workers:
            yield workers
        return

    def start() -> None:
        torch.get_num_threads()  # A thread's first call into torch sets its count.
        torch.set_num_threads(threads // at_once)

    try:
        _ITK.SetGlobalDefaultNumberOfThreads(max(itk_threads // at_once, 1))
        with in_threads(at_once, start) as workers:
            yield workers
    finally:
        torch.set_num_threads(threads)
        _ITK.SetGlobalDefaultNumberOfThreads(itk_threads)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For a job, in which NumPy's idle threads would spin on torch's cores and double its time."""
    with _lock:
        _limits.append(_blas(len(sys.modules)).limit(limits=1))
    try:
        yield
    finally:
        with _lock:  # The latest first, even where jobs in several threads end in another order.
            _limits.pop().restore_original_limits()


@lru_cache(1)
def _blas(modules: int) -> ThreadpoolController:
    """Looking for the libraries takes milliseconds, and only new `modules` can bring more."""
    return ThreadpoolController().select(threading_layer="pthreads")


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


def ready(network: _Network) -> _Network:
    """To predict on the chosen device. Going through its layers takes as long as a small image."""
    if network.training or device_of(network).type != device().type:
        network.eval().to(device())
    return network


def mixed_precision(network: torch.nn.Module) -> torch.autocast:
    """Convolutions in bfloat16 on a processor that has it, where they take about half the time."""
    abilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # not in older torch
    native = device_of(network).type == "cpu" and abilities.get("avx512_bf16")
    return torch.autocast("cpu", enabled=bool(native))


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
