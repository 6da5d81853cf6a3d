"""The matches between a stack's sections, which a result keeps so that it can be solved again."""

import json
from collections.abc import Container
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from ..core.foreground import Mask
from ..core.geometry import Grid, about
from ..errors import InputError

Side: TypeAlias = tuple[int, int]  # a section, and 0 as it lies or 1 or 2 mirrored along x or y
Key: TypeAlias = tuple[Side, Side]

MATCHES = "matches.json"


class Refined(NamedTuple):
    start: np.ndarray
    matrix: np.ndarray
    score: float
    information: np.ndarray
    # The finest pixel at which the two agree, in half-widths of the view: 1 if none, 0 if untried.
    detail: float = 0.0


@dataclass
class MatchBook:
    """Matrices map the first section's points to the second's, each turned and unstretched."""

    proposals: dict[Key, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    refined: dict[Key, Refined] = field(default_factory=dict)
    products: set[Key] = field(default_factory=set)  # not matched, but made of two joints
    sides: dict[int, int] = field(default_factory=dict)  # of the sections that were turned over
    masks: dict[int, Mask] = field(default_factory=dict)  # under which all were matched
    # (2, 2): what has happened to a section's shape, about the centre of its frame.
    stretches: dict[int, np.ndarray] = field(default_factory=dict)
    rescans: dict[int, float] = field(default_factory=dict)  # the magnification in that stretch
    pieces: dict[int, str] = field(default_factory=dict)  # why a section is masked to one piece

    def to_scan(self, side: Side, grid: Grid, stretch: np.ndarray | None = None) -> np.ndarray:
        """From a section as it is matched to its own points: turned over, then stretched."""
        stretch = self.stretches.get(side[0], np.eye(2)) if stretch is None else stretch
        turn = grid.axes * [(-1, 1), (1, -1)][side[1] - 1] @ grid.axes.T if side[1] else np.eye(2)
        return about(stretch @ turn, grid.centre)

    def scaled(self, changes: list[np.ndarray]) -> Self:
        """A copy for sections whose physical points each of `changes` has moved."""
        backs = np.linalg.inv(changes)

        def moved(key: Key, matrices: np.ndarray) -> np.ndarray:
            return changes[key[1][0]] @ matrices @ backs[key[0][0]]

        proposals = {key: (moved(key, m), scores) for key, (m, scores) in self.proposals.items()}
        refined = {
            key: each._replace(start=moved(key, each.start), matrix=moved(key, each.matrix))
            for key, each in self.refined.items()
        }
        stretches = {
            k: changes[k][:2, :2] @ s @ backs[k, :2, :2] for k, s in self.stretches.items()
        }
        return replace(self.copy(), proposals=proposals, refined=refined, stretches=stretches)

    def copy(self) -> Self:
        """One whose entries can be replaced."""
        return replace(self, **{name: entries.copy() for name, entries in vars(self).items()})

    def emptied(self) -> Self:
        """For matching the same sections again."""
        return replace(self, proposals={}, refined={}, products=set())

    def forget(self, indices: Container[int]) -> None:
        """The matches of these sections."""
        for entries in (self.proposals, self.refined):
            for key in [(a, b) for a, b in entries if a[0] in indices or b[0] in indices]:
                del entries[key]
        self.products &= self.refined.keys()

    def write(self, path: Path) -> None:
        def rows(entries: dict) -> list:
            return [[key, *(np.asarray(v).tolist() for v in each)] for key, each in entries.items()]

        parts = {"proposals": rows(self.proposals), "refined": rows(self.refined)}
        parts["products"] = sorted(self.products)
        parts |= {n: [*getattr(self, n).items()] for n in ("masks", "sides", "rescans", "pieces")}
        parts["stretches"] = [(k, each.tolist()) for k, each in self.stretches.items()]
        path.write_text(json.dumps(parts, separators=(",", ":")))

    @classmethod
    def read(cls, path: Path) -> Self:
        """Empty for a result of format 1, which kept none."""
        if not path.exists():
            return cls()
        try:
            content = json.loads(path.read_bytes())
            proposals, refined = (
                {((a, b), (c, d)): [*map(np.array, rest)] for ((a, b), (c, d)), *rest in content[n]}
                for n in ("proposals", "refined")
            )
            return cls(
                {k: (matrices, scores) for k, (matrices, scores) in proposals.items()},
                {k: Refined(a, b, float(c), d, float(e)) for k, (a, b, c, d, e) in refined.items()},
                {((a, b), (c, d)) for (a, b), (c, d) in content.get("products", [])},
                dict(content["sides"]),
                {k: Mask(tuple(shape), bits) for k, (shape, bits) in content.get("masks", [])},
                {k: np.reshape(each, (2, 2)) for k, each in content.get("stretches", [])},
                dict(content.get("rescans", [])),
                dict(content.get("pieces", [])),
            )
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path}: is damaged; delete it to have the pairs matched again"
            ) from error
