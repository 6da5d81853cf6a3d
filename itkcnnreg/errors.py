"""The error that users can act on."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Input that cannot be used. The message is one line that names the file and the cause."""


@contextmanager
def extra(subject: str, name: str, packages: str) -> Iterator[None]:
    """Around the imports of an optional dependency: says how to install it."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"{subject} needs the {name} extra: pip install {packages}") from error


class NoMatchWarning(UserWarning):
    """A stack was not placed in its reference volume."""


def one_line(error: BaseException) -> str:
    """For a table's cell. Any error but ours is named."""
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return kind + " ".join(str(error).split())[:500]
