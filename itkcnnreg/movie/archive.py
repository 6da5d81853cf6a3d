"""A registered movie as plain arrays, from which a run with corrections goes on."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from .. import __version__
from ..core.geometry import Grid
from ..io.record import Record
from ..io.regions import Regions
from ..networks.model import Model
from .atlas import Atlas, whole
from .body import Body
from .frames import Frames
from .inspection import Glanced
from .matching import Posture
from .placing import Followed
from .registered import Registered
from .shelf import packed, unpacked
from .spots import Links, Spots

Archive = dict[str, np.ndarray]


def key_of(
    contents: Iterable[Any],
    settings: dict[str, Any],
    labelled: dict[int, Regions],
    atlas: int | None,
) -> str:
    """Of all that the registration depends on: the movie, these settings and the atlas's labels."""
    candidates = [k for k in (whole(labelled) if atlas is None else [atlas]) if k in labelled]
    total = hashlib.sha256(json.dumps([settings, candidates], default=str).encode())
    for each in itertools.chain(contents, *(packed(labelled[k]) for k in candidates)):
        total.update(each.encode() if isinstance(each, str) else np.ascontiguousarray(each).data)
    return total.hexdigest()


def archived(movie: Registered, key: str) -> Archive:
    frames, atlas, followed = movie.frames, movie.atlas, movie.followed
    notes = {
        "key": [__version__, key],
        "frames": [frames.dense, frames.ceiling, frames.width.tolist(), frames.spotted],
        "work": astuple(atlas.work),
        "pinned": [*atlas.pinned.items()],
        "later": [*movie.later],
        "guided": [
            [k, s.status, s.confidence, s.similarity, s.reason] for k, s in movie.guided.items()
        ],
    }
    groups: dict[str, Sequence[Any]] = {"atlas": atlas.spots, "labels": packed(atlas.regions)}
    groups |= {f"later{index}": packed(regions) for index, regions in movie.later.items()}
    if followed:
        groups["body"] = astuple(followed.body)[:-1]
        groups["spots"] = _joined(followed.spots)
        groups["postures"] = [[*followed.postures], *zip(*followed.postures.values(), strict=True)]
    elif movie.links:
        groups["links"] = _joined([*zip(*movie.links, strict=True)])
    arrays = {
        f"{name}/{k}": np.array(a) for name, group in groups.items() for k, a in enumerate(group)
    }
    return arrays | {"notes": np.array(json.dumps(notes))}


def restored(
    archive: Mapping[str, np.ndarray], key: str, frames: Frames, record: Record, network: Model
) -> Registered | None:
    """None unless it was made of the same movie in the same way."""
    notes, settings = json.loads(str(archive.get("notes", "{}"))), record.settings
    if notes.get("key") != [__version__, key]:
        return None

    def group(name: str) -> list[Any]:
        return [archive[each] for each in archive if each.startswith(f"{name}/")]

    dense, ceiling, width, spotted = notes["frames"]
    frames = replace(frames, dense=dense, ceiling=ceiling)
    glanced = Glanced(**vars(frames), width=np.array(width), sampled={}, spotted=spotted)
    index, work = settings["atlas"], Grid(*map(tuple, notes["work"]))
    regions, spots = unpacked(group("labels")), Spots(*group("atlas"))
    atlas = Atlas(index, frames.marker(index), regions, spots, dict(notes["pinned"]), work)
    followed = links = None
    if group("body"):
        indices, *columns = group("postures")
        postures = dict(zip(indices.tolist(), map(Posture, *columns), strict=True))
        mean, modes, jitter, brightness, flicker, seen, size = group("body")
        body = Body(mean, modes, jitter, brightness, float(flicker), seen, float(size), frames.grid)
        followed = Followed(body, [*map(Spots, *_parted(group("spots")))], postures)
        links = followed.links({})
    elif group("links"):
        links = Links(*_parted(group("links")))
    pairs = zip(record.sections, frames.movie.sources, strict=True)
    sections = [replace(section, source=source) for section, source in pairs]
    guided = {
        k: replace(
            sections[k], status=status, confidence=confidence, similarity=similarity, reason=reason
        )
        for k, status, confidence, similarity, reason in notes["guided"]
    }
    later = {k: unpacked(group(f"later{k}")) for k in notes["later"]}
    used = network if settings["network"] else None
    parts = record.transforms, links, followed, used, settings["steps"], guided, later
    return Registered(settings["motion"], glanced, atlas, sections, *parts)


def _joined(frames: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Each frame's arrays end to end, after their lengths."""
    columns = map(np.concatenate, zip(*frames, strict=True))
    return [np.array([len(each[0]) for each in frames]), *columns]


def _parted(joined: list[np.ndarray]) -> list[list[np.ndarray]]:
    return [np.split(column, joined[0].cumsum()[:-1]) for column in joined[1:]]
