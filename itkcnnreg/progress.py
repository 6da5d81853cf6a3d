"""How long work tells its caller where it is."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias, TypeVar

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with the name of a stage, how much of it is done, and its total."""

_Item = TypeVar("_Item")


def silent(stage: str, done: int, total: int) -> None:
    """The default `Progress`."""


def counted(items: Iterable[_Item], stage: str, total: int, progress: Progress) -> Iterator[_Item]:
    if total:
        progress(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        progress(stage, done, total)
