"""What `align_stack` returns, and how it is finished."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from ..core.displacement import in_volume, linear_part
from ..core.foreground import Foreground
from ..errors import InputError
from ..io.matches import MATCHES, MatchBook
from ..io.record import MODEL, Record, Section
from ..io.series import OVERVIEW, Series, Spacing, open_series
from ..io.volume import write_volume
from ..options import Fill, check_choices
from ..progress import Progress, counted, silent
from ..stack.canvas import find_tissue
from ..stack.filling import made_up
from ..stack.finishing import framing
from ..stack.finishing.masking import GREY_SIDE, GreyVolume
from ..stack.finishing.staining import evened
from ..stack.reading import find_foregrounds, for_matching, read_once
from .points import to_aligned, to_source
from .resampled import ResampledResult
from .rulings import Changes, checked_transform, revised, rigid_model

if TYPE_CHECKING:
    from ..stages.pipeline import Models


class AlignedStack(ResampledResult):
    def __init__(
        self,
        record: Record,
        series: Series | None = None,
        matches: MatchBook | None = None,
        model: "Models" = None,
    ) -> None:
        super().__init__(record, series)
        self._matches, self._model = matches or MatchBook(), rigid_model(model)

    @property
    def transforms(self) -> list[sitk.Transform]:
        """One for each section, in order."""
        return list(self.record.transforms)

    @cached_property
    def inverses(self) -> list[sitk.Transform]:
        """From each section to the aligned space."""
        return [self.record.inverse(index) for index in range(len(self.sections))]

    @property
    def transforms_3d(self) -> list[sitk.Transform]:
        """The transforms in the volume's space, for tools that take only 3D ones."""
        return [in_volume(each, self.record.canvas, self.record.output) for each in self.transforms]

    @property
    def sections(self) -> list[Section]:
        """Each section's source, status, confidence, plane and geometry."""
        return self.record.sections

    @property
    def confidence(self) -> np.ndarray:
        return np.array([section.confidence for section in self.sections])

    @property
    def flagged(self) -> list[int]:
        """The indices of the sections that need a look."""
        return [index for index, section in enumerate(self.sections) if section.flagged]

    def to_volume(self, sections: int | Sequence[int], pixels: ArrayLike) -> np.ndarray:
        """Physical points (n, 3) of the volume from (x, y) pixels (n, 2) of sections."""
        return to_aligned(self.record, sections, pixels)

    def to_sections(self, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The section (n,) and pixel (n, 2) of volume points; -1 and NaN where no section lies."""
        return to_source(self.record, points)

    def grey(self) -> sitk.Image:
        """The tissue, bright on black, without dust, padding or marks."""
        return self._grey(self._own()).image(mask=False)

    def mask(self) -> sitk.Image:
        """1 on the tissue."""
        return self._grey(self._own()).image(mask=True)

    @check_choices
    def finish(
        self,
        *,
        exclude: Sequence[int | str] = (),
        include: Sequence[int | str] = (),
        place: Mapping[int | str, sitk.Transform] | None = None,
        flip: Sequence[int | str] = (),
        spacing: Spacing | None = None,
        rotate: float = 0.0,
        crop: str | tuple[slice, ...] | None = None,
        orientation: str | None = None,
        fill: Fill | None = None,
        even: bool | None = None,
        grey: bool | None = None,
        progress: Progress = silent,
    ) -> "AlignedStack":
        """A changed copy of this result, made without aligning again, in the order listed here.

        Sections are given by index, from 0, or by file name. What is not given stays as it is.

        Args:
            exclude, include: Sections to leave out of the solve and the volume, or to keep
                although they were excluded or looked blank.
            place: For some sections, a transform from this result's plane to the section.
            flip: Sections to turn over.
            spacing: The true (x, y, z) in mm. z, or x and y, may be None.
            rotate: Degrees by which to turn every plane, clockwise as it is shown.
            crop: "tissue", or slices along x, y and perhaps z, such as `np.s_[10:200, :150]`.
            orientation: "coronal", "sagittal", "axial", or where x, y and z point, such as "LIP".
            fill: How blank, missing and excluded planes are made up.
            even: Whether to even out the staining. This changes the pixels' values.
            grey: Whether `save` also writes the grey volume and the mask.
        """
        fine = isinstance(crop, str) or (self.record.settings.get("grey") if grey is None else grey)
        series = read_once(self._own(), GREY_SIDE if fine else OVERVIEW)
        record, book = self.record, self._matches
        if orientation is not None:
            framing.oriented(record, orientation)  # refuse a slip before the work
        placed = {self._index(key): each for key, each in (place or {}).items()}
        out, back, over = ({*map(self._index, _listed(each))} for each in (exclude, include, flip))
        if both := out & {*back, *placed, *over}:
            raise InputError(f"section {min(both)}: cannot be both excluded and kept")
        located = cache(partial(self._located, series, progress))  # only if a change needs it
        needless = {k for k in back if self.sections[k].usable}
        record = replace(record, settings=record.settings | {"never_left_out": sorted(needless)})
        if out or back - needless or placed or over:
            clean, foregrounds = located()
            given = {k: checked_transform(t, record, k, foregrounds[k]) for k, t in placed.items()}
            out |= {k for k, s in enumerate(self.sections) if s.status == "excluded"}
            book = book.scaled([np.eye(3)] * len(foregrounds))  # a copy
            changes = Changes(out - {*back, *given}, back - needless, given, over)
            record = revised(
                record, series, clean, foregrounds, book, self._model, changes, progress
            )
            record = framing.widened(
                replace(record, tissue=_tissue(record, self.sections, foregrounds))
            )

        if spacing is not None:
            record, moves = framing.respaced(record, spacing)
            keeps_shape = np.allclose(np.linalg.cond(np.array(moves)[:, :2, :2]), 1)
            book = book.scaled(moves) if keeps_shape else book.emptied()
            record = (
                record if np.allclose(moves, moves[0], 1e-9, 0) else replace(record, tissue=None)
            )
        record = framing.rotated(record, rotate) if rotate else record
        if rotate or not record.tissue:
            record = replace(record, tissue=_tissue(record, self.sections, located()[1]))
        series = open_series(series, spacing=record.settings["spacing"])
        if isinstance(crop, str):  # the survey leaves out small pieces, and the mask does not
            box = AlignedStack(record, series)._grey(series, progress).box()
            corners = np.array([*(record.tissue or []), *box]).reshape(-1, 2)
            record = replace(
                record,
                tissue=[corners.min(0).tolist(), corners.max(0).tolist()] if box else record.tissue,
            )
        record = record if crop is None else framing.cropped(record, crop)
        record = record if orientation is None else framing.oriented(record, orientation)

        asked: dict[str, Any] = {"fill": fill, "even": even, "grey": grey}
        settings = record.settings | {name: v for name, v in asked.items() if v is not None}
        settings |= {"fill": None} if fill == "none" else {}
        rows = [replace(section, stain=None) for section in record.sections]
        record = replace(record, settings=settings, sections=rows)
        record = evened(record, *located(), progress) if settings.get("even") else record
        record = replace(record, filled=made_up(record))
        return AlignedStack(record, series, book, self._model)

    def _for_saving(self) -> Series:
        series = self._own()
        return read_once(series, GREY_SIDE) if self.record.settings.get("grey") else series

    def _write_more(self, folder: Path, series: Series, suffix: str, progress: Progress) -> None:
        record = self.record
        self._matches.write(folder / MATCHES)
        if self._model:
            self._model.save(folder / MODEL)
        if record.settings.get("grey"):
            volume, depth = self._grey(series, progress), record.output.size[2]
            for name, dtype in (("grey", volume.dtype), ("mask", np.dtype(np.uint8))):
                planes = counted(
                    volume.planes(name == "mask"), f"Writing the {name}", depth, progress
                )
                path = folder / f"{name}{suffix}"
                options = {"calibrated": record.calibrated, "labels": name == "mask"}
                write_volume(path, planes, volume.output, dtype, 1, **options)

    def _grey(self, series: Series, progress: Progress = silent) -> GreyVolume:
        located = self._located(read_once(series, GREY_SIDE), progress, GREY_SIDE)
        return GreyVolume(self.record, *located)

    def _located(
        self, series: Series, progress: Progress, side: int = OVERVIEW
    ) -> tuple[Series, list[Foreground]]:
        channel = self.record.settings["channel"]
        series = replace(
            series, planes=[section.plane for section in self.sections]
        ).in_usual_steps()
        clean, _ = for_matching(series, channel, bool(self.record.settings.get("marks")), side)
        return clean, find_foregrounds(
            clean, channel, self._matches.masks if side == OVERVIEW else {}, progress
        )

    def _index(self, key: int | str) -> int:
        names = [section.source.name for section in self.sections]
        if isinstance(key, str):
            found = [k for k, name in enumerate(names) if Path(key).name in (name, Path(name).stem)]
            if len(found) != 1:
                raise InputError(f"{key}: names {'several sections' if found else 'no section'}")
            return found[0]
        if key not in range(len(names)):
            raise InputError(f"section {key}: sections count from 0 to {len(names) - 1}")
        return int(key)


def _listed(keys: Any) -> list[Any]:
    if np.asarray(keys).dtype == bool:  # one for each section
        return np.flatnonzero(keys).tolist()
    return [keys] if np.ndim(keys) == 0 else list(keys)


def _tissue(
    record: Record, earlier: list[Section], foregrounds: list[Foreground]
) -> list[list[float]] | None:
    """The surveys have the spacing of the `earlier` sections."""
    shown = [section.holds_tissue for section in record.sections]
    poses = [
        before.grid.frame @ np.linalg.inv(section.grid.frame) @ linear_part(transform)
        for before, section, transform in zip(
            earlier, record.sections, record.transforms, strict=True
        )
    ]
    return find_tissue(list(compress(foregrounds, shown)), np.array(poses)[shown], record.canvas)
