"""Where tasks run: in this process, in a thread of it, or on a Dask cluster."""

import itertools
import math
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar

from .errors import InputError, extra

_Result = TypeVar("_Result")
_FEWEST = 4  # in a batch that is worth a task of its own
_PATIENCE = 15  # seconds
_RETRIES = 2  # of a task that fails, as it may on a shared disk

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


@dataclass
class Threads:
    """Workers that share this process's readers, which are quickest when asked in order."""

    pool: ThreadPoolExecutor
    count: int

    def __call__(self, task: Callable[..., _Result], calls: Iterable[Any], /) -> Iterator[_Result]:
        running = deque[Future[_Result]]()
        for arguments in calls:
            running.append(self.pool.submit(task, *arguments))
            if len(running) >= 2 * self.count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@contextmanager
def in_threads(count: int, start: Callable[[], Any] | None = None) -> Iterator[Workers]:
    """Each thread calls `start` first."""
    pool = ThreadPoolExecutor(count, initializer=start)
    try:
        yield Threads(pool, count)
    finally:
        pool.shutdown(cancel_futures=True)


def readers(workers: Workers) -> Workers:
    """For tasks that mostly read, which threads would do out of order."""
    return here if isinstance(workers, Threads) else workers


def batches(count: int, most: int) -> list[slice]:
    """Of equal length, and even in number so that two workers end together.

    They do not depend on the workers, so neither do the results.
    """
    parts = min(2 * math.ceil(count / (2 * most)), max(count // min(most, _FEWEST), 1))
    ends = [count * k // parts for k in range(parts + 1)] if count else []
    return [*itertools.starmap(slice, itertools.pairwise(ends))]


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
    with extra("a scheduler", "dask", '"dask[distributed]"'):
        from distributed import Client
    try:
        return Client(address, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(f"{address}: no Dask scheduler answers there") from error


def _on(client: Any) -> Workers:
    def run(task: Callable[..., _Result], calls: Iterable[Any], /) -> Iterator[_Result]:
        from dask.utils import funcname

        ahead, running = 2 * max(sum(client.nthreads().values()), 2), deque[Any]()
        for arguments in calls:
            # Bound first, as Dask would take lists and tuples among the arguments apart.
            bound, key = partial(_run, task, *arguments), f"{funcname(task)}-{uuid.uuid4().hex}"
            running.append(client.submit(bound, key=key.lstrip("_"), retries=_RETRIES))
            if len(running) >= ahead:
                yield _result(client, running.popleft())
        while running:
            yield _result(client, running.popleft())

    return run


def _run(task: Callable[..., _Result], *arguments: Any) -> _Result:
    return _unshared(task(*arguments))


def _unshared(value: Any) -> Any:
    """With a copy of each tensor that is part of a larger one, all of which would be sent."""
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(_unshared, value))
    is_part = hasattr(value, "untyped_storage") and value.untyped_storage().nbytes() > value.nbytes
    return value.clone() if is_part else value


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
