"""Drawing training data in other processes, so that a GPU need not wait for it."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader, Dataset

from ..errors import InputError

_Made = TypeVar("_Made")


def check_workers(workers: int) -> None:
    if workers < 0:
        raise InputError("workers cannot be negative")
    if workers and "fork" not in multiprocessing.get_all_start_methods():
        raise InputError("workers need a system that can fork, such as Linux")


def ahead(make: Callable[[int], _Made], numbers: Iterable[int], workers: int) -> Iterator[_Made]:
    """`map(make, numbers)`. Workers are forks, so they share what was made before they start."""
    if not workers:
        return map(make, numbers)
    options: dict[str, Any] = {"multiprocessing_context": "fork", "collate_fn": lambda made: made}
    return iter(DataLoader(_Calls(make), None, sampler=numbers, num_workers=workers, **options))


class _Calls(Dataset[Any]):
    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make = make

    def __getitem__(self, index: int) -> Any:
        return self.make(index)
