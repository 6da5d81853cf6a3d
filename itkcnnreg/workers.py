"""Where tasks run: in this process, in a thread of it, or on a Dask cluster."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar

from .errors import InputError

_Result = TypeVar("_Result")
_PATIENCE = 15  # seconds

Scheduler: TypeAlias = Any
"""The address of a Dask scheduler, a `distributed.Client`, or None for this process."""


class Workers(Protocol):
    def __call__(self, task: Callable[..., _Result], calls: Iterable[Any], /) -> Iterator[_Result]:
        """`task(*arguments)` for each of `calls`, in order, and never far ahead of the reader."""


def here(task: Callable[..., _Result], calls: Iterable[Any], /) -> Iterator[_Result]:
    return itertools.starmap(task, calls)


@contextmanager
def background() -> Iterator[Callable[..., None]]:
    """A way to start `task(*arguments)` in another thread, once the task before it has ended."""
    running: deque[Future[Any]] = deque()

    def start(task: Callable[..., Any], *arguments: Any) -> None:
        while running:
            running.pop().result()
        running.append(thread.submit(task, *arguments))

    with ThreadPoolExecutor(1) as thread:
        yield start
        while running:
            running.pop().result()


@contextmanager
def workers_of(scheduler: Scheduler) -> Iterator[Workers]:
    if scheduler is None:
        yield here
    elif isinstance(scheduler, str):
        with _connect(scheduler) as client:
            yield _on(client)
    else:
        yield _on(scheduler)


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("a scheduler needs Dask: pip install 'itkcnnreg[dask]'") from error
    try:
        return Client(address, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(f"{address}: no Dask scheduler answers there") from error


def _on(client: Any) -> Workers:
    def run(task: Callable[..., _Result], calls: Iterable[Any], /) -> Iterator[_Result]:
        ahead, running = 2 * max(sum(client.nthreads().values()), 2), deque[Any]()
        for arguments in calls:
            # Bound first, as Dask would take lists and tuples among the arguments apart.
            running.append(client.submit(partial(task, *arguments), pure=False))
            if len(running) >= ahead:
                yield _result(client, running.popleft())
        while running:
            yield _result(client, running.popleft())

    return run


def _result(client: Any, future: Any) -> Any:
    """Dask itself waits for ever, whether no worker has come or the last one has gone."""
    idle = 0
    while idle < _PATIENCE:
        with suppress(TimeoutError):
            future.exception(timeout=1)
        if future.done():
            return future.result()
        coming = getattr(client.cluster, "plan", None)  # as from a queue of jobs
        idle = 0 if coming or client.nthreads() else idle + 1
    raise InputError(
        f"{client.scheduler.address}: the Dask scheduler has had no worker for {_PATIENCE} s; "
        "start one with dask worker"
    )
