"""Running each method in a process of its own, so that the peak memory is that method's."""

import multiprocessing
import os
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_THREAD_SETTINGS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"


def isolated(name: str, threads: int, function: Callable, *arguments: object) -> Any:
    """The function's result, or None if it needs a package that is missing."""
    os.environ.update(dict.fromkeys(_THREAD_SETTINGS, str(threads)))
    # A fork server is small, whereas a child of this process would inherit its peak memory.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([])
    with ProcessPoolExecutor(1, context) as pool:
        try:
            result = pool.submit(function, *arguments).result()
        except ModuleNotFoundError as error:
            print(f"{name}: skipped, as {error.name} is missing; install the bench extra")
            return None
    print(f"{name}: done", flush=True)
    return result


def peak_megabytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak // (2**20 if sys.platform == "darwin" else 2**10)
