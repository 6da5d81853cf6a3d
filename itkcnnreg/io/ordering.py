"""The order of section files and the gaps between them, from the numbers in their names."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from statistics import median_high
from typing import Any, NamedTuple

from ..errors import InputError
from .dicom import in_order
from .formats import format_of
from .images import is_image_file
from .stored import MOST_SECTIONS

# The text before a number, a possible sign, and the number. 1.2.3 is three numbers.
_NUMBER = re.compile(r"(\D*?)([-+]?)((?<!\d\.)\d+\.\d+(?!\.?\d)|\d+)")
# Labels of a number that counts something other than sections.
_OTHER_AXIS = re.compile(r"(?<![a-z])(c|ch|chan|channel|w|t|time|x|y|tile)[ _-]?$", re.IGNORECASE)
_UUID = re.compile(r"[\da-f]{8}([-_][\da-f]{4}){3}[-_][\da-f]{12}", re.IGNORECASE)
_CODE = re.compile(r"(?<![^\W_])(?:[a-z\d]{8,}|[a-f\d]{6,})(?![^\W_])", re.IGNORECASE)
_DATE = re.compile(
    r"(?<!\d)(19|20)\d\d([-_.])(0\d|1[0-2])\2[0-3]\d([-_ T][0-2]\d([-_.:][0-5]\d){2})?(?!\d)"
)
_YEAR_LAST = re.compile(r"(?<!\d)([0-3]\d)([-_.])([0-3]\d)\2((?:19|20)\d\d)(?!\d)")
_FIX = "rename the files, or give a .txt that lists them in order"

Token = tuple[str, str, str]
Column = tuple[list[Token], list[Fraction]]  # one number of every name


class Gaps(NamedTuple):
    planes: list[int]  # of each file
    missing: list[float]  # the section numbers of the planes between them
    assumptions: list[str]


def all_dicom(items: Sequence[Any]) -> bool:
    return len(items) > 1 and all(isinstance(i, Path) and format_of(i) == "DICOM" for i in items)


def order_files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Sort files by section number, or by name if none has one. Files that are not images go last.

    DICOM files go by their positions. Raises InputError where the names allow more than one order.
    """
    files = sorted(map(Path, paths), key=lambda path: (str(path).casefold(), path))
    images = [path for path in files if is_image_file(path) and not path.name.startswith(".")]
    if all_dicom(images):
        return in_order(images) + sorted({*files} - {*images})
    keys = dict(zip(images, _keys(images), strict=True))
    return sorted(images, key=keys.__getitem__) + [path for path in files if path not in keys]


def section_numbers(paths: Sequence[Path]) -> list[Fraction]:
    """The number of each file, or none if no one number counts the sections."""
    try:
        keys = _keys(paths)
    except InputError:
        return []
    return [key[0] for key in keys] if all(len(key) == 1 for key in keys) else []


def find_gaps(paths: Sequence[Path]) -> Gaps:
    """A plane for each common step of the section numbers, for files in the order given."""
    numbers = section_numbers(paths)
    if not numbers:
        cause = "No one number in the names counts the sections"
    elif numbers not in (sorted(numbers), sorted(numbers, reverse=True)):
        cause = "The files are not in the order of their numbers"
    elif not _can_count(numbers):
        cause = f"The numbers in names such as {paths[-1].name} cannot be section numbers"
    else:
        step, usual = _common_step(numbers), median_high(_steps(numbers))
        planes = [int(abs(number - numbers[0]) / step) for number in numbers]
        unused = {*range(planes[-1])} - {*planes}
        absent = sorted(numbers[0] + (numbers[-1] - numbers[0]) * k / planes[-1] for k in unused)
        meaning = (
            f"The planes follow the section numbers in steps of {float(step):g}, though the files "
            f"usually lie {float(usual):g} apart; the z spacing is taken as that of one plane."
        )
        missing = [int(n) if n.denominator == 1 else float(n) for n in absent]
        return Gaps(planes, missing, [meaning] * (usual != step))
    assumed = f"{cause}, so equal distances were assumed; a list file can give gaps."
    return Gaps(list(range(len(paths))), [], [assumed])


def listed_gaps(lines: Sequence[Path | None]) -> Gaps:
    """A plane for each line of a list file, whatever the numbers in it."""
    places = [k for k, file in enumerate(lines) if file]
    planes, numbers = [k - places[0] for k in places], section_numbers([*filter(None, lines)])
    steps = _steps(numbers)
    neighbours = pairwise(zip(numbers, planes, strict=False))
    rates = {abs(b - a) / (q - p) for (a, p), (b, q) in neighbours}
    assumed = (
        "The numbers in the list have gaps, but a plane for each line was assumed; "
        "a line of - leaves a gap."
    )
    return Gaps(planes, [], [assumed] * (len(set(steps)) > 1 and len(rates) > 1))


def _keys(paths: Sequence[Path]) -> list[tuple[Fraction, ...]]:
    """What to sort each file by: its section number or, failing that, all numbers that vary."""
    if len(paths) < 2:
        return [()] * len(paths)
    whole = [path.absolute() for path in paths]
    root = Path(os.path.commonpath([path.parent for path in whole]))
    names = [str(path.relative_to(root)) for path in whole]
    tokens: list[list[Token]] = [_NUMBER.findall(name) for name in _plain(names, root)]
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
    varying = _without_ids(varying, fewest != most)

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


def _plain(given: list[str], root: Path) -> list[str]:
    """The names with each date as a long number, and without random codes of letters and digits."""
    names = [_UUID.sub("", name) for name in given]
    names = [_DATE.sub(lambda date: re.sub(r"\D", "", date[0]), name) for name in names]
    names = [_YEAR_LAST.sub(r"\g<4>\g<1>_\g<4>\g<3>", name) for name in names]
    # A word is a code if the pattern of its letters is rare, as that of section12 is not.
    words = [word for name in names for word in _CODE.findall(name)]
    shapes = {word: re.sub(r"\d+", "#", word) for word in words}
    counts = Counter(map(shapes.get, words))
    codes = {w for w, shape in shapes.items() if counts[shape] < max(len(names) / 2, 2)}
    rest = [_CODE.sub(lambda word: "" if word[0] in codes else word[0], name) for name in names]
    if sum(map(str.__ne__, names, rest)) >= 0.75 * len(names):
        if len({tuple(re.findall(r"\d+", name)) for name in rest}) > 1:
            return rest
        if not any(re.search("[g-z]", code.lower()) for code in codes):
            names = [""] * len(names)
    if len(set(names)) == 1 < len(set(given)):
        raise InputError(
            f"{root}: the order is ambiguous, as only IDs tell the files apart; {_FIX}"
        )
    return names


def _without_ids(columns: list[Column], ragged: bool) -> list[Column]:
    """Drop scanners' numbers and dates, where the other numbers have a better claim to the order.

    In `ragged` names, which hold unequal counts of numbers, a column may mix unrelated ones.
    """
    distinct = [each for each in columns if len(set(each[1])) == len(each[1])]
    ids = [each for each in distinct if not _can_count(each[1])]
    others = [each for each in columns if each not in ids]
    named = [each for each in others if len({label[-1:] for label in _labels(each[0])}) == 1]
    counters = [each for each in distinct if each in named or (each in others and _step(each[1]))]
    if counters:
        return counters if ragged else others
    rows = list(zip(*(values for _, values in named), strict=True))
    for each in ids if rows else ():
        if not _step(each[1]) and [rows[k] for k in _ranking(each[1])] != sorted(rows):
            columns.remove(each)
    return columns


def _labels(column: list[Token]) -> list[str]:
    return ["".join(filter(str.isalpha, label)).casefold() for label, _, _ in column]


def _check_ends(paths: Sequence[Path], column: list[Token], values: list[Fraction]) -> None:
    """Refuse a first or last file that is set apart from the rest by its words and its number."""
    labels = _labels(column)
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


def _common_step(values: Sequence[Fraction]) -> Fraction:
    scale = math.lcm(*(value.denominator for value in values))
    return Fraction(math.gcd(*(int(step * scale) for step in _steps(values))), scale)


def _can_count(values: Sequence[Fraction]) -> bool:
    """Whether these may be section numbers: not dates or IDs, nor absurdly far apart."""
    long = max(map(abs, values)) >= MOST_SECTIONS and any(value % 100 for value in values)
    most = max(500, min(50 * len(values), 10_000), 2 * len(values))
    return not long and (max(values) - min(values)) / _common_step(values) < most


def _evenness(values: Sequence[Fraction] | Sequence[int]) -> float:
    """The share of steps that equal the smallest."""
    steps = _steps(values)
    return steps.count(min(steps)) / len(steps)


def _step(values: Sequence[Fraction] | Sequence[int]) -> Fraction:
    """The step of an evenly numbered series, which may have gaps, or else 0."""
    steps = _steps(values)
    step = min(steps)
    return step if _evenness(values) >= 0.5 and not any(s % step for s in steps) else Fraction(0)
