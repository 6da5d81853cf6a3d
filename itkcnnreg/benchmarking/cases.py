"""What a benchmark runs on: a table of pairs, a volume to cut up, or images with no truth."""

import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..io.batches import names_of, separate
from ..io.listing import beside, is_listing
from ..io.opening import Spacing, open_series
from ..io.paths import as_items
from ..io.table import READ, read_table
from .journal import fingerprint
from .pairs import KNOWN, PairTrial
from .stacks import LAYOUTS, StackTrial, cut

_TRUTH = "fixed_labels", "moving_labels", "fixed_points", "moving_points"
_FILES = "fixed", "moving", *_TRUTH


class Case(NamedTuple):
    name: str
    group: str  # of cases that are compared with one another
    key: str  # of all that the case is made of, but not of its name or group
    load: Callable[[], PairTrial | StackTrial]


@dataclass(frozen=True)
class Reader:
    trial: str
    kinds: Sequence[str] | None
    repeats: int
    sections: int
    spacing: Spacing | None
    units: str | None

    def cases(self, source: Any) -> list[Case]:
        items = as_items(source)
        if not items:
            raise InputError("cases: give a table, a volume or images")
        first, alone = items[0], len(items) == 1
        if all(isinstance(item, Mapping) for item in items):
            cases = [*self._of_rows(items)]
        elif alone and self.trial != "stack" and _is_table(first):
            cases = [*self._of_rows(_rows(first))]
        else:
            images = items if self.trial == "stack" else separate(items)
            if self.trial == "stack" and not alone:
                images = [items]
            volume = len(images) == 1 and len(open_series(images[0])) > 1
            if self.trial == "stack" or (self.trial == "auto" and volume):
                return [*self._of_volume(images[0])]
            named = zip(names_of(images), images, strict=True)
            cases = [case for name, image in named for case in self._known(name, image)]
        if twice := [name for name, n in Counter(case.name for case in cases).items() if n > 1]:
            raise InputError(f"case {twice[0]!r}: is listed twice; name each in a case column")
        return cases

    def _chosen(self, choices: Collection[str]) -> list[str]:
        if wrong := [kind for kind in self.kinds or () if kind not in choices]:
            raise InputError(f"kinds: {wrong[0]!r} is not one of {', '.join(choices)}")
        return [kind for kind in choices if kind in (self.kinds or choices)]

    def _of_volume(self, source: Any) -> Iterator[Case]:
        volume = cut(open_series(source), self.sections)
        key = fingerprint(volume)
        for layout in self._chosen(LAYOUTS):
            for seed in range(self.repeats):
                load = cache(partial(StackTrial.of, volume, layout, seed))
                yield Case(f"{layout} {seed + 1}", layout, f"{key} {layout} {seed}", load)

    def _known(self, name: str, source: Any) -> Iterator[Case]:
        def load(kind: str, seed: int) -> PairTrial:
            series = open_series(source, spacing=self.spacing)
            image = series.as_image()[0]
            return PairTrial.known(image, "mm" if series.calibrated else "px", kind, seed)

        open_series(source).check(None)
        key = fingerprint([source, self.spacing])
        for kind in self._chosen(KNOWN):
            for number in range(self.repeats):
                seed = zlib.crc32(os.fsencode(name)) + number
                own = f"{key} {kind} {seed}", partial(load, kind, seed)
                yield Case(f"{name}, {kind} {number + 1}", kind, *own)

    def _of_rows(self, rows: list[Mapping[str, Any]]) -> Iterator[Case]:
        """A pair without truth is run for its pictures, and its moving image is moved anew."""
        _check_columns("cases", [name for row in rows for name in row])
        if self.trial == "stack":
            raise InputError("the stack trial takes a volume, not a table of pairs")
        if lacking := [k for k, row in enumerate(rows, 1) if row.get("fixed") is None]:
            raise InputError(f"case {lacking[0]}: has no fixed image")
        lasts = [row["fixed"] if row.get("moving") is None else row["moving"] for row in rows]
        sides = names_of([row["fixed"] for row in rows]), names_of(lasts)
        alone = {}
        for row, first, last, image in zip(rows, *sides, lasts, strict=True):
            files = {name: row[name] for name in _FILES if row.get(name) is not None}
            if "moving" in files:
                key = fingerprint([files, self.spacing, self.units])
                load = partial(PairTrial.given, files, self.spacing, self.units)
                name = row.get("case") or f"{last} on {first}"
                yield Case(str(name), str(row.get("group") or "pairs"), key, load)
            if not files.keys() & _TRUTH:
                alone[last] = image
            elif "moving" not in files:
                raise InputError(f"{first}: has labels or points, but no moving image")
        for name, image in alone.items():
            yield from self._known(name, image)


def _is_table(item: Any) -> bool:
    return isinstance(item, Path) and item.suffix.lower() in READ and not is_listing(item)


def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def _check_columns(table: object, names: list[str]) -> None:
    """A misspelt one would be passed over."""
    for name in names:
        if name.startswith(("fixed", "moving")) and name not in _FILES:
            raise InputError(f"{table}: has a column {name}; choose from {', '.join(_FILES)}")


def _rows(path: Path) -> list[Mapping[str, Any]]:
    table = read_table(path, lambda names: "fixed" in map(_column, names), "a column named fixed")
    columns = {_column(name): name for name in table.columns}
    _check_columns(path, [*columns])
    rows: list[dict[str, Any]] = [{} for _ in table.rows]
    for name in (name for name in ("case", "group", *_FILES) if name in columns):
        for row, line, cell in zip(rows, table.lines, table.text(columns[name]), strict=True):
            if cell and name in _FILES:
                row[name] = beside(path, cell)
                if not row[name].exists():
                    raise InputError(f"{path}, line {line}: {row[name]}: no such file")
            elif cell:
                row[name] = cell
    if not rows:
        raise InputError(f"{path}: lists no case")
    return [*rows]
