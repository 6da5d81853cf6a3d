"""The order of sections, and the gaps between them, from the numbers in their file names."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from statistics import median_low

from ..errors import InputError
from .images import is_image_file

# The text before a number, a possible sign, and the number. A dotted date is three numbers.
_NUMBER = re.compile(r"(\D*?)([-+]?)((?<!\d\.)\d+\.\d+(?!\.?\d)|\d+)")
# Labels of a number that counts something other than sections.
_OTHER_AXIS = re.compile(r"(?<![a-z])(c|ch|chan|channel|w|t|time|x|y|tile)[ _-]?$", re.IGNORECASE)
_FIX = "rename the files, or give a .txt that lists them in order"

Token = tuple[str, str, str]


def order_files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Sort files by section number, or by name if none has one. Files that are not images go last.

    Raises InputError where the names allow more than one order.
    """
    files = sorted(map(Path, paths), key=lambda path: (str(path).casefold(), path))
    images = [path for path in files if _is_section(path)]
    keys = dict(zip(images, _keys(images), strict=True))
    return sorted(images, key=keys.__getitem__) + [path for path in files if path not in keys]


def section_numbers(paths: Sequence[Path]) -> list[Fraction]:
    """The number of each file, or none if no one number counts the sections."""
    try:
        keys = _keys(paths)
    except InputError:
        return []
    return [key[0] for key in keys] if all(len(key) == 1 for key in keys) else []


def find_gaps(paths: Sequence[Path]) -> tuple[list[int], list[float]]:
    """Each file's plane, and the absent section numbers, for files in the order given."""
    consecutive, numbers = list(range(len(paths))), section_numbers(paths)
    if not numbers or numbers not in (sorted(numbers), sorted(numbers, reverse=True)):
        return consecutive, []
    steps = _steps(numbers)
    step = _step(numbers) or median_low(steps)
    absent = [max(round(each / step) - 1, 0) for each in steps]
    regular = sum(abs(each - step) <= step / 5 for each in steps) >= len(steps) / 2
    if not regular or sum(absent) > 10 * len(paths):
        return consecutive, []
    missing = [
        number + step * k
        for number, count in zip(sorted(numbers), absent, strict=False)
        for k in range(1, count + 1)
    ]
    kept = _step(numbers) and len(missing) <= len(paths)
    planes = [int(abs(number - numbers[0]) / step) for number in numbers] if kept else consecutive
    return planes, [int(n) if n.denominator == 1 else float(n) for n in missing]


def _is_section(path: Path) -> bool:
    return is_image_file(path) and not path.name.startswith(".")


def _keys(paths: Sequence[Path]) -> list[tuple[Fraction, ...]]:
    """What to sort each file by: its section number or, failing that, all numbers that vary."""
    if len(paths) < 2:
        return [()] * len(paths)
    whole = [path.absolute() for path in paths]
    root = Path(os.path.commonpath([path.parent for path in whole]))
    names = [str(path.relative_to(root)) for path in whole]
    tokens: list[list[Token]] = [_NUMBER.findall(name) for name in names]
    if not any(tokens):
        return [()] * len(paths)
    fewest, most = min(map(len, tokens)), max(map(len, tokens))
    if not fewest:
        raise InputError(
            f"{paths[tokens.index([])]}: has no section number, unlike the other images; "
            f"move it away, {_FIX}"
        )
    # Where names hold unequal counts of numbers, count from either end.
    places = range(fewest) if fewest == most else range(-fewest, fewest)
    columns = [[row[place] for row in tokens] for place in places]
    varying = [(c, values) for c in columns if len(set(values := _values(c, root))) > 1]

    if unique := [values for _, values in varying if len(set(values)) == len(paths)]:
        first, *others = sorted(unique, key=lambda v: (not _step(v), -_evenness(v)))
        for other in others:
            if _ranking(other) != _ranking(first) and (_step(other) or not _step(first)):
                raise InputError(
                    f"{root}: the order is ambiguous, as the numbers in names such as "
                    f"{names[0]} give different orders; {_FIX}"
                )
        _check_ends(paths, next(column for column, values in varying if values is first), first)
        return [(value,) for value in first]

    keys = [tuple(values[i] for _, values in varying) for i in range(len(paths))]
    if not varying and fewest == most and len({path.stem for path in paths}) == len(paths):
        return keys  # One number throughout names the specimen, and letters give the order.
    for a, b in pairwise(sorted(range(len(keys)), key=keys.__getitem__)):
        if keys[a] == keys[b]:
            raise InputError(
                f"{root}: the order is ambiguous, as {names[a]} and {names[b]} have the same "
                f"section number; {_FIX}"
            )
    labels = [column[0][0] for column, _ in varying]
    if fewest != most or any(map(_OTHER_AXIS.search, labels)) or "slide" in labels[-1].lower():
        raise InputError(
            f"{root}: the order is ambiguous, as no one number in names such as {names[0]} "
            f"counts the sections; choose one channel or series, or {_FIX}"
        )
    return keys


def _check_ends(paths: Sequence[Path], column: list[Token], values: list[Fraction]) -> None:
    """Refuse a first or last file that is set apart from the rest by its words and its number."""
    labels = ["".join(filter(str.isalpha, label)).casefold() for label, _, _ in column]
    ((usual, count),) = Counter(labels).most_common(1)
    order, steps = _ranking(values), _steps(values)
    for end in (0, -1):
        if count >= 0.75 * len(paths) and labels[order[end]] != usual and steps[end] > min(steps):
            raise InputError(
                f"{paths[order[end]]}: is named unlike {paths[labels.index(usual)].name} and the "
                f"other images, so its place is ambiguous; move it away, {_FIX}"
            )


def _values(column: list[Token], root: Path) -> list[Fraction]:
    labels, signs, digits = zip(*column, strict=True)
    values = [Fraction(number) for number in digits]
    parts = [tuple(map(int, number.split("."))) for number in digits]
    if len(set(parts)) == len(parts) and _ranking(parts) != _ranking(values):
        raise InputError(
            f"{root}: the order is ambiguous, as a number such as {max(digits, key=len)} may be "
            f"a decimal or two counts; {_FIX}"
        )
    # A dash in every name is a separator.
    if len(set(labels)) == 1 and set(signs) != {"-"}:
        return [-v if sign == "-" else v for v, sign in zip(values, signs, strict=True)]
    return values


def _ranking(values: Sequence[Fraction] | Sequence[tuple[int, ...]]) -> list[int]:
    return sorted(range(len(values)), key=lambda index: values[index])


def _steps(values: Sequence[Fraction] | Sequence[int]) -> list[Fraction]:
    return [b - a for a, b in pairwise(sorted(map(Fraction, values)))]


def _evenness(values: Sequence[Fraction] | Sequence[int]) -> float:
    """The share of steps that equal the smallest."""
    steps = _steps(values)
    return steps.count(min(steps)) / len(steps)


def _step(values: Sequence[Fraction] | Sequence[int]) -> Fraction:
    """The step of an evenly numbered series, which may have gaps, or else 0."""
    steps = _steps(values)
    step = min(steps)
    return step if _evenness(values) >= 0.5 and not any(s % step for s in steps) else Fraction(0)
