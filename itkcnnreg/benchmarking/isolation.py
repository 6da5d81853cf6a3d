"""A process of a method's own, whose crash or delay harms nothing, and whose memory is its own."""

import os
import re
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from loky import ProcessPoolExecutor

from ..libraries import thread_settings

_Result = TypeVar("_Result")


class Isolated:
    """Calls functions in one process, which is started on first use and again after it is lost."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool: Any = None

    @property
    def running(self) -> bool:
        return self._pool is not None

    def call(self, timeout: float | None, task: Callable[..., _Result], *arguments: Any) -> _Result:
        """Raises the task's own error, a TimeoutError or, after a crash, a BrokenExecutor."""
        settings = thread_settings(self._threads) | {"PYTHONFAULTHANDLER": ""}  # no dump of a crash
        settings["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e18"  # a new process would time its imports
        pool = self._pool or ProcessPoolExecutor(1, env=settings, initializer=_print_to_stderr)
        self._pool, future = pool, pool.submit(task, *arguments)
        try:
            return future.result(timeout)
        except BaseException as error:
            if not future.done() or isinstance(error, BrokenExecutor):
                self._stop(kill=True)
            raise

    def _stop(self, kill: bool) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.shutdown(kill_workers=kill)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        with suppress(BrokenExecutor, TimeoutError):  # after which it has been stopped
            self._stop(kill=bool(error) or (self.running and self.call(10, _lingers)))


def _lingers() -> bool:
    """Whether a method has left a thread running, for which its process would wait."""
    return sum(not thread.daemon for thread in threading.enumerate()) > 1


def _print_to_stderr() -> None:
    """Some programs chatter from C++, and the command's own output is its summary."""
    os.dup2(2, 1)
    sys.stdout = sys.stderr  # which holds nothing back


def peak_megabytes() -> int | None:
    """Of this process since the last call, on Linux. `getrusage` would count its parent's too."""
    with suppress(OSError):
        peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        return int(peak[0]) // 1024 if peak else None
    return None
