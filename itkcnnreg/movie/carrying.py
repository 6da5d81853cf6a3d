"""Carrying the atlas's labels into a frame, and saying how far each can be trusted there."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage as ndi

from ..core.displacement import Warp
from ..core.geometry import Grid
from ..io.regions import Region, Regions
from .marker import Marker
from .places import FOUND, Place
from .spots import offsets_within

_RIM = 3  # pixels around a label that are kept with it
_PROBES = 600


class _Shape(NamedTuple):
    """A label in the atlas."""

    corner: np.ndarray  # the index of the first pixel of `soft`, x first
    soft: np.ndarray  # its mask, smoothed so that it can be moved by part of a pixel
    near: np.ndarray  # (n, dimension): the physical points of the mask and the pixels next to it
    probes: np.ndarray  # some of those
    marker: np.ndarray  # at the probes; empty if it shows nothing there


class _Claim(NamedTuple):
    """Where a label would lie in a frame, if no other wanted its voxels."""

    centre: np.ndarray
    voxels: np.ndarray
    depths: np.ndarray  # of each voxel within the label


class Carrier:
    """`regions` lie in the atlas. Those that the field carries are held against its `marker`."""

    def __init__(self, regions: Regions, marker: Marker, grid: Grid) -> None:
        self.regions, self.marker, self.grid = regions, marker, grid
        self.shapes = {name: _shape(region, marker, grid) for name, region in regions.items()}

    def carry(
        self, marker: Marker, places: dict[int, Place], warp: Warp, confidence: float
    ) -> tuple[Regions, dict[int, float]]:
        """The labels that were found, and the confidence of all. `confidence` is the frame's."""
        chances = {name: place.chance for name, place in places.items()}
        pinned = [n for n, place in places.items() if place.pinned and place.chance >= FOUND]
        claims = self._on_spots({name: places[name].point for name in pinned}, warp)
        loose = [name for name, place in places.items() if not place.pinned]
        taken = (
            {*map(tuple, np.vstack([c.voxels for c in claims.values()]).tolist())}
            if loose and claims
            else ()
        )
        gain = self._gain(marker, warp) if loose else 1.0
        for name in loose:
            shift = places[name].point - self.grid.to_physical(self.regions[name].centre)
            chances[name] *= self._similarity(name, marker, warp, gain, shift)
            if chances[name] >= FOUND:
                _, voxels, _ = claims[name] = self._by_field(name, warp, shift)
                chances[name] *= min(
                    2 * np.mean([tuple(v) not in taken for v in voxels.tolist()]), 1
                )
        for name, (centre, voxels, _) in claims.items():
            # An object that was found at the edge is no less itself for being cut off.
            shown = self.grid.holds(voxels).mean() / (0.7 if name in loose else 0.4)
            chances[name] *= min(shown, 1) ** 3 * self.grid.holds(centre)
        chances = {name: float(confidence * chance) for name, chance in chances.items()}
        regions = self._shared_out({n: c for n, c in claims.items() if chances[n] >= FOUND})
        return regions, {n: c if n in regions else min(c, FOUND - 0.01) for n, c in chances.items()}

    def placed(self, name: int, point: np.ndarray, warp: Warp) -> Region:
        """At a point that the user gave, in voxels."""
        voxels = self._on_spots({name: self.grid.to_physical(point)}, warp)[name].voxels
        nearest = np.rint(point).clip(0, np.subtract(self.grid.size, 1)).astype(np.int32)
        return Region(
            point, np.unique(np.vstack([voxels[self.grid.holds(voxels)], nearest]), axis=0)
        )

    def _on_spots(self, targets: dict[int, np.ndarray], warp: Warp) -> dict[int, _Claim]:
        """A nucleus keeps its shape and volume, whatever the tissue around it does."""
        if not targets:
            return {}
        grid, shapes = self.grid, [self.shapes[name] for name in targets]
        turn = (np.linalg.inv(grid.matrix) @ warp.matrix @ grid.matrix)[:-1, :-1]
        ends = grid.to_index([*targets.values()])
        centres = np.array([self.regions[name].centre for name in targets])
        arms = [self.regions[n].voxels - at for n, at in zip(targets, centres, strict=True)]
        reach = np.abs(np.vstack(arms) @ turn.T).max(0) + 1.5
        voxels = (np.rint(ends)[:, None] + offsets_within(reach)).astype(np.int32)
        corners = np.array([shape.corner for shape in shapes])
        indices = (voxels - ends[:, None]) @ np.linalg.inv(turn).T + (centres - corners)[:, None]
        claims = {}
        for name, shape, end, own, at in zip(targets, shapes, ends, voxels, indices, strict=True):
            depths = ndi.map_coordinates(shape.soft, at.T[::-1], order=1)
            kept = np.argsort(-depths, kind="stable")[: len(self.regions[name].voxels)]
            claims[name] = _Claim(end, own[kept], depths[kept] + 1)
        return claims

    def _by_field(self, name: int, warp: Warp, shift: np.ndarray) -> _Claim:
        shape, region = self.shapes[name], self.regions[name]
        voxels = _around(self.grid.to_index(warp.forward(shape.near + shift)))
        indices = self._on(shape, warp.back(self.grid.to_physical(voxels)) - shift)
        volume = ndi.map_coordinates(shape.soft > 0.5, indices, float, 1).sum()
        depths = ndi.map_coordinates(shape.soft, indices, order=1)
        # A field that evens out brightness changes sizes too much; tissue itself barely does.
        count = max(round(np.sqrt(volume * len(region.voxels))), 1)
        kept = np.argsort(-depths, kind="stable")[:count]
        centre = warp.forward(self.grid.to_physical(region.centre[None]) + shift)[0]
        return _Claim(self.grid.to_index(centre), voxels[kept], depths[kept])

    def _on(self, shape: _Shape, points: np.ndarray) -> np.ndarray:
        return (self.grid.to_index(points) - shape.corner).T[::-1]

    def _gain(self, marker: Marker, warp: Warp) -> float:
        """How bright the labelled tissue is in this frame, beside the atlas."""
        shapes = [shape for shape in self.shapes.values() if len(shape.marker)]
        if not shapes:
            return 1.0
        seen = marker.at(warp.forward(np.vstack([shape.probes for shape in shapes])))
        return max(float(seen.sum() / sum(shape.marker.sum() for shape in shapes)), 0.2)

    def _similarity(
        self, name: int, marker: Marker, warp: Warp, gain: float, shift: np.ndarray
    ) -> float:
        """Whether the marker under a label has the pattern and the strength that it had.

        A neuron that has faded to a quarter is no less there.
        """
        shape = self.shapes[name]
        if not len(shape.marker):
            return 1.0
        seen, wanted = (
            marker.at(warp.forward(shape.probes + shift)),
            self.marker.at(shape.probes + shift),
        )
        strength = seen @ wanted / (wanted @ wanted + 1e-30) / gain
        pattern = seen @ wanted / (np.linalg.norm(seen) * np.linalg.norm(wanted) + 1e-30)
        return float(np.clip(strength / 0.25, 0, 1) * np.clip((pattern - 0.2) / 0.5, 0, 1))

    def _shared_out(self, claims: dict[int, _Claim]) -> Regions:
        """A voxel that several labels claim goes to the one that it lies deepest in."""
        if not claims:
            return {}
        _, voxels, depths = map(np.concatenate, zip(*claims.values(), strict=True))
        owners = np.repeat(list(claims), [len(claim.voxels) for claim in claims.values()])
        order = np.argsort(-depths, kind="stable")
        order = order[self.grid.holds(voxels[order])]
        flat = np.ravel_multi_index(tuple(voxels[order].T), self.grid.size)
        won = order[np.unique(flat, return_index=True)[1]]
        parts = {name: voxels[won[owners[won] == name]] for name in claims}
        return {n: Region(claims[n].centre, part) for n, part in parts.items() if len(part)}


def _shape(region: Region, marker: Marker, grid: Grid) -> _Shape:
    corner = region.voxels.min(0) - _RIM
    mask = np.zeros((region.voxels.max(0) + _RIM + 1 - corner)[::-1], bool)
    mask[tuple((region.voxels - corner).T[::-1])] = True
    # Smoothing must leave every pixel on its own side of one half, or thin labels would vanish.
    soft = ndi.gaussian_filter(mask.astype(float), 0.6)
    soft = np.where(mask, np.maximum(soft, 0.5 + 0.2 * soft), np.minimum(soft, 0.49))
    near = grid.to_physical(np.argwhere(ndi.binary_dilation(mask))[:, ::-1] + corner)
    probes = near[:: -(-len(near) // _PROBES)]
    values = marker.at(probes)
    shown = values.mean() > max(marker.noise, 0.01 * marker.smooth.max())
    return _Shape(corner, soft, near, probes, values if shown else values[:0])


def _around(indices: np.ndarray) -> np.ndarray:
    """The voxels at the corners of the cells that hold these points."""
    low = np.floor(indices).astype(np.int32)
    corner = low.min(0)
    cells = np.zeros(low.max(0) + 2 - corner, bool)
    cells[tuple((low - corner).T)] = True
    for axis in range(cells.ndim):
        cells |= np.roll(cells, 1, axis)
    return np.argwhere(cells).astype(np.int32) + corner
