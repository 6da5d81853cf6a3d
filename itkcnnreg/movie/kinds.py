"""Which kind of motion a movie has."""

import itertools

import numpy as np
from scipy.spatial import KDTree

from ..core.geometry import move
from ..io.regions import Regions
from .atlas import plain_atlas
from .frames import evenly
from .inspection import Glanced
from .linking import link
from .registered import Registered
from .spots import Links, Spots, bright
from .steadying import Steadier

_AROUND = 20  # frames on each side of the atlas that are linked on trial
_COMPARED = 10  # frames
_LAG = 10  # frames, in which objects that wander part three times as far as in one
_TRIAL = 2**21  # pixels of a template that is unlikely to serve


def field_of_view(
    frames: Glanced, atlas: int | None, linking: bool
) -> tuple[Steadier, bool] | None:
    """The movie's template and whether its tissue deforms, or None if frames do not lie on that.

    Spots that move among one another are better followed one by one. `linking` allows that where
    they fill the view.
    """
    sparse = frames.spotted and not frames.dense
    steadier = Steadier.of(frames, atlas, _TRIAL) if sparse else Steadier.of(frames, atlas)
    serves, deforms = steadier.serves(), steadier.deforms()
    # An affine fits a few spots fairly well however they move. A rim is no row of spots.
    if not serves or (sparse and steadier.sample.template.masks[0].mean() > 0.8):
        if not _stand_still(frames, steadier):
            return None
    elif deforms and frames.spotted and linking and wander(frames, steadier.atlas, {}):
        return None
    if sparse and steadier.thin:
        steadier = Steadier.of(frames, atlas)
    return steadier, serves and deforms


def _stand_still(frames: Glanced, steadier: Steadier) -> bool:
    """Whether spots keep their places, as recorded or on the template, in frames far apart.

    A cell that is dark in one of two frames has no spot near it there, and so has no say.
    """
    shown = []
    for number in evenly(len(steadier.sampled), _COMPARED):
        spots = frames.spots_of(steadier.sampled[number])
        both = [spots.points, move(np.linalg.inv(steadier.matrix(number)), spots.points)]
        shown += [(frames.grid.to_index(both) / frames.width, bright(spots))] * bool(len(both[0]))
    counts = [len(clear) for _, clear in shown]
    if steadier.sample.template.reach and shown and np.std(counts) > 0.35 * np.mean(counts):
        return True  # Cells that come and go in a view that hardly moves are no body's.
    for way in (0, 1):
        pairs = itertools.permutations(shown, 2)
        gaps = np.concatenate(
            [[], *(KDTree(b[way]).query(a[way, clear])[0] for (a, clear), (b, _) in pairs)]
        )
        if np.sum(gaps < 0.3) > max(0.7 * np.sum(gaps < 2.5), 0.05 * len(gaps)):
            return True
    return False


def wander(frames: Glanced, atlas: int, regions: Regions) -> bool:
    """Whether spots can be linked, and then part from their neighbours for good, unlike a body's.

    If the atlas has only one or two `regions`, those need only be easy to link.
    """
    first, spots, links = _on_trial(frames, atlas)
    if len(regions) < 3 and _followed(frames, atlas, regions, first, spots, links):
        return True
    (step, linked), (parting, lasting) = (
        _changes(links, spots, lag) for lag in (1, min(_LAG, len(spots) - 1))
    )
    width = (frames.width * frames.grid.spacing).mean()
    return bool(linked > 0.8 and lasting > 0.7 and parting > max(2.1 * step, 0.25 * width))


def leave_tissue(movie: Registered, regions: Regions) -> bool:
    """Whether labelled objects move on their own, over a background that made a template."""
    frames, atlas = movie.frames, movie.atlas.index
    if not _pinned(frames, atlas, regions, frames.spots_of(atlas)):
        return False
    first, spots, links = _on_trial(frames, atlas)
    if not (paths := _followed(frames, atlas, regions, first, spots, links)):
        return False
    homes, gaps = np.array([links.points[atlas - first][p[atlas - first]] for p in paths]), []
    for k, (points, own) in enumerate(zip(links.points, np.transpose(paths), strict=True)):
        moves = frames.grid.to_index(
            [points[own[own >= 0]], movie.warp(first + k).forward(homes)[own >= 0]]
        )
        lost = np.inf if movie.sections[first + k].status == "doubtful" else 0
        gaps += [*np.linalg.norm((moves[0] - moves[1]) / frames.width, axis=1) + lost]
    return bool(np.mean(np.greater(gaps, 1.5)) > 0.3)


def _on_trial(frames: Glanced, atlas: int) -> tuple[int, list[Spots], Links]:
    """The first of some frames around the atlas, their spots and their links."""
    first = max(min(atlas - _AROUND, len(frames) - 2 * _AROUND), 0)
    spots = [*map(frames.spots_of, range(len(frames))[first : first + 2 * _AROUND + 1])]
    return first, spots, link(spots, frames.width, frames.grid)


def _pinned(frames: Glanced, atlas: int, regions: Regions, spots: Spots) -> list[int]:
    """The spots of the labels, if most have one."""
    pinned = plain_atlas(frames, atlas, regions, spots).pinned
    return [*pinned.values()] if len(pinned) >= 0.75 * len(regions) else []


def _followed(
    frames: Glanced, atlas: int, regions: Regions, first: int, spots: list[Spots], links: Links
) -> list[np.ndarray]:
    """The tracks of the labels, if they are easy to link."""
    paths = [
        links.track(atlas - first, spot)
        for spot in _pinned(frames, atlas, regions, spots[atlas - first])
    ]
    sure = [spot >= 0 and links.chances[k][spot] > 0.8 for p in paths for k, spot in enumerate(p)]
    return paths if paths and len(spots) > 5 and np.mean(sure) >= 0.8 else []


def _changes(links: Links, spots: list[Spots], lag: int) -> tuple[float, float]:
    """How much the gaps between neighbouring bright spots change in this many frames, which a bend
    leaves nearly alone; and the share of those spots that are followed so far."""
    changes, shares = [np.zeros(0)], []
    for before in range(len(spots) - lag):
        rows, columns = links.shared(before, before + lag)
        kept = np.isin(rows, clear := bright(spots[before])) & (
            links.chances[before + lag][columns] > 0.7
        )
        shares += [kept.sum() / len(clear)] if clear else []
        if kept.sum() >= 3:
            starts, ends = (
                links.points[before][rows[kept]],
                links.points[before + lag][columns[kept]],
            )
            gaps, nearest = KDTree(starts).query(starts, [2, 3])
            changes.append(
                np.abs(np.linalg.norm(ends[nearest] - ends[:, None], axis=2) - gaps).ravel()
            )
    whole = np.concatenate(changes)
    return float(np.median(whole)) if len(whole) else 0.0, float(np.mean(shares or [0]))
