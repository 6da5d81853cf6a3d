"""Where each label is to be put in each frame: on its track, or as the user's corrections lead."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..io.corrections import Points
from .atlas import NEAR
from .registered import Registered
from .spots import Links, paired

FOUND = 0.5  # the confidence below which a label counts as lost
_LOOSE = -2  # in a path: on no spot by the user's word, where -1 is a spot that was not found
_ABSENT = 0.25  # the doubt about a label whose spot is always found, but not in this frame
_REACH = 10  # frames over which a correction that is on no spot fades
_CLEARLY = 8.0  # variances by which a label's own track must be the better way on
_PLAUSIBLE = 2.5  # spot widths by which a tracker may have slipped from one spot to another


class Place(NamedTuple):
    point: np.ndarray  # physical, of the label's centre
    chance: float
    pinned: bool  # whether the point is the frame's; else the atlas's, which the field carries


class _Anchor(NamedTuple):
    """What the user says of a label in a frame."""

    point: np.ndarray  # physical
    spot: int  # that it is on, or -1
    home: np.ndarray  # the point in the atlas
    rotation: np.ndarray  # of the frame
    swapped: bool = False  # whether that is another label's place


@dataclass
class Places:
    movie: Registered
    given: Points
    anchors: dict[int, dict[int, _Anchor]] = field(default_factory=dict)
    paths: dict[int, np.ndarray] = field(default_factory=dict)  # each label's spot in each frame
    chances: dict[int, np.ndarray] = field(default_factory=dict)
    owners: dict[int, np.ndarray] = field(
        default_factory=dict
    )  # the anchor that each frame goes by

    def __post_init__(self) -> None:
        movie, links, count = self.movie, self.movie.links, len(self.movie.frames)
        atlas, grid = movie.atlas, movie.frames.grid
        self.scale = float((movie.frames.width * grid.spacing).mean())
        for name, region in atlas.regions.items():
            home, spot = grid.to_physical(region.centre), atlas.pinned.get(name, -1)
            self.anchors[name] = {atlas.index: _Anchor(home, spot, home, np.eye(len(home)))}
        for index, points in sorted(self.given.items()):
            self._anchor(index, {n: at for n, at in points.items() if at is not None})
        if not links:
            return
        for name, anchors in self.anchors.items():
            first = atlas.index if atlas.index in anchors else min(anchors)
            self.paths[name] = links.track(first, anchors[first].spot)
            self.owners[name] = np.full(count, first, np.int32)
        self.usual = {name: float(np.mean(path >= 0)) for name, path in self.paths.items()}
        before = {name: path.copy() for name, path in self.paths.items()}
        for name, anchors in self.anchors.items():
            for index in sorted(anchors):
                self._correct(links, name, index)
        self._make_way(before)
        self.chances = {name: self._chances(links, name) for name in self.paths}

    def at(self, index: int, rotation: np.ndarray) -> dict[int, Place]:
        places, links, given = {}, self.movie.links, self.given.get(index, {})
        for name, anchors in self.anchors.items():
            spot = self.paths[name][index] if links else -1
            chance = float(self.chances[name][index]) if links else 1.0
            if name in given and given[name] is None:
                places[name] = Place(np.zeros(len(rotation)), 0.0, True)
            elif index in anchors:
                places[name] = Place(anchors[index].point, 1.0, True)
            elif links and spot >= 0 and (chance > FOUND or self.movie.motion == "wandering"):
                anchor = anchors[owner := int(self.owners[name][index])]
                offset = (anchor.point - links.points[owner][anchor.spot]) @ anchor.rotation
                places[name] = Place(links.points[index][spot] + rotation @ offset, chance, True)
            elif self.movie.motion == "wandering":
                places[name] = Place(np.zeros(len(rotation)), 0.0, True)
            else:
                doubt = _ABSENT * self.usual[name] if links and spot != _LOOSE else 0.0
                places[name] = Place(self._home(anchors, index), 1 - doubt, False)
        return places

    def _anchor(self, index: int, points: dict[int, np.ndarray]) -> None:
        if not points:
            return
        movie, warp = self.movie, self.movie.warp(index)
        grid, width, atlas = movie.frames.grid, movie.frames.width, movie.atlas
        physical = grid.to_physical([*points.values()])
        homes = dict(zip(points, grid.to_index(warp.back(physical)), strict=True))
        names, centres = [*atlas.regions], np.array([r.centre for r in atlas.regions.values()])
        taken = {n: names[k] for n, k in paired(homes, centres, width, 1.0).items()}
        # A point on a label that has no spot is not on its neighbour's spot either.
        free = {
            n: at
            for n, at in points.items()
            if n not in taken or taken[n] in atlas.pinned or movie.motion == "wandering"
        }
        spots = (
            paired(free, grid.to_index(movie.links.points[index]), width, NEAR)
            if movie.links
            else {}
        )
        for (name, home), point in zip(homes.items(), physical, strict=True):
            parts = grid.to_physical(home), warp.matrix[:-1, :-1], taken.get(name, name) != name
            self.anchors.setdefault(name, {})[index] = _Anchor(point, spots.get(name, -1), *parts)

    def _home(self, anchors: dict[int, _Anchor], index: int) -> np.ndarray:
        """A small move is shared out among the frames between anchors; a large one is a step."""
        times, atlas = sorted(anchors), self.movie.atlas.index
        before = max((k for k in times if k < index), default=times[0])
        after = min((k for k in times if k > index), default=times[-1])
        first, second = anchors[before], anchors[after]
        step = first.swapped or second.swapped or before == after
        if step or np.linalg.norm(first.home - second.home) > 2 * self.scale:
            home, away = first.home, abs(index - before)
        else:
            home = first.home + (second.home - first.home) * (index - before) / (after - before)
            away = min(index - before, after - index)
        if self.movie.steadied or first.swapped or atlas not in anchors:
            return home
        # A field errs anew in each posture, so it is put right only nearby.
        return home + (anchors[atlas].home - home) * np.clip(2 * away / _REACH - 1, 0, 1)

    def _correct(self, links: Links, name: int, index: int) -> None:
        """Follow the spot that the user chose, both ways, until it meets the label's own track."""
        path, anchors, count = self.paths[name], self.anchors[name], len(self.paths[name])
        if (spot := anchors[index].spot) == path[index]:
            return
        later = min((k for k in anchors if k > index), default=count)
        earlier = max((k for k in anchors if k < index), default=-1)
        if spot < 0:  # so the field carries it
            if self.movie.motion != "wandering":
                path[index : later if anchors[index].swapped else min(index + _REACH, later)] = (
                    _LOOSE
                )
            path[index] = _LOOSE
            return
        walks = [
            self._walk(links, path, index, spot, range(index + 1, later), False),
            self._walk(
                links, path, index, spot, range(index - 1, max(earlier - 1, -1), -1), earlier >= 0
            ),
        ]
        for time, chosen in (*walks[0].items(), *walks[1].items(), (index, spot)):
            path[time], self.owners[name][time] = chosen, index

    def _walk(
        self,
        links: Links,
        own: np.ndarray,
        last: int,
        spot: int,
        times: Iterable[int],
        must_meet: bool,
    ) -> dict[int, int]:
        """If it `must_meet` that track and does not, it ends where they came closest or, if
        that was far, where the label has a spot of its own.
        """
        track, walked, misses = links.track(last, spot), dict[int, int](), dict[int, float]()
        body = self.movie.motion != "wandering"
        for time in filter(lambda k: len(links.points[k]), times):
            point, noise = links.foretold(last, spot, time)
            gaps = np.linalg.norm(links.points[time] - point, axis=1) / self.scale
            free, chosen = np.where(links.ids[time] < 0, gaps, np.inf), int(track[time])
            if chosen < 0 and abs(time - last) == 1 and free.min() < NEAR:
                chosen = int(free.argmin())
            if (home := own[time]) >= 0:
                miss, noise = gaps[chosen] if chosen >= 0 else 1.5, noise / self.scale
                ahead = track[time:] if time > last else track[:time]
                # Where spots stray further than the two lie apart, time tells nothing.
                apart = np.linalg.norm(links.points[time][home] - links.points[time][chosen])
                blind = chosen >= 0 and apart / self.scale < noise and body
                lost = chosen < 0 and ahead.max(initial=-1) < 0 and body
                if (
                    home == chosen
                    or blind
                    or lost
                    or miss**2 - gaps[home] ** 2 > _CLEARLY * noise**2
                ):
                    return walked
                misses[time] = gaps[home] - miss
            walked[time] = chosen
            last, spot = (time, chosen) if chosen >= 0 else (last, spot)
        if not must_meet:
            return walked
        slip = min(misses, key=misses.__getitem__, default=-1)
        slip = slip if misses.get(slip, 0) < _PLAUSIBLE else max(misses)
        return {time: chosen for time, chosen in walked.items() if time > slip}

    def _make_way(self, before: dict[int, np.ndarray]) -> None:
        """A label loses a spot that a correction has led another to."""
        for name, path in self.paths.items():
            if (taken := np.flatnonzero((path != before[name]) & (path >= 0))).size:
                for other, theirs in self.paths.items():
                    lost = taken[
                        (theirs[taken] == path[taken]) & (theirs[taken] == before[other][taken])
                    ]
                    theirs[lost] = -1

    def _chances(self, links: Links, name: int) -> np.ndarray:
        path, times = self.paths[name], np.arange(len(self.paths[name]))
        own = np.array(
            [links.chances[k][spot] if spot >= 0 else 1.0 for k, spot in enumerate(path)]
        )
        if self.movie.motion != "wandering":
            return own
        # A doubt about one link stays with the label, until a frame that the user has labelled.
        doubts = np.cumsum(-np.log(own.clip(1e-6)))
        return np.exp(-np.abs(doubts[:, None] - doubts[times[[*self.anchors[name]]]]).min(1))
