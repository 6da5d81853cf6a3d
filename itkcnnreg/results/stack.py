"""What `align_stack` returns, and how it is finished."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from ..core.displacement import in_volume
from ..core.foreground import Foreground, Mask
from ..errors import InputError
from ..io.matches import MATCHES, MatchBook
from ..io.opening import Spacing, open_series
from ..io.record import MODEL, Record
from ..io.rulings import RulingsLike, read_rulings
from ..io.series import OVERVIEW, Series
from ..io.spool import read_once
from ..io.volume import write_volume
from ..options import Fill, check_choices
from ..progress import Progress, counted, silent
from ..stack import framing
from ..stack.filling import made_up
from ..stack.reading import locate_tissue
from ..stack.rivals import runners_up
from ..stack.stain import evened
from ..stack.tissue import GREY_SIDE, GreyVolume
from ..workers import Workers
from .points import to_aligned, to_source
from .result import Result

if TYPE_CHECKING:
    from ..networks.model import Model


class AlignedStack(Result):
    """Aligned sections, with their matches and any model of the user's, to solve them again."""

    def __init__(
        self,
        record: Record,
        series: Series | None,
        matches: MatchBook,
        model: "Model | bytes | None",
    ) -> None:
        """A `model` that was stored stays its file's bytes, since loading it would need torch."""
        super().__init__(record, series)
        self._matches, self._model = matches, model

    @cached_property
    def inverses(self) -> list[sitk.Transform]:
        """From each section to the aligned space."""
        return [self.record.inverse(index) for index in range(len(self.sections))]

    @property
    def transforms_3d(self) -> list[sitk.Transform]:
        """The transforms in the volume's space, for tools that take only 3D ones."""
        return [in_volume(each, self.record.canvas, self.record.output) for each in self.transforms]

    @property
    def in_reference(self) -> bool:
        """Whether a reference volume matched, so that the output lies in its space."""
        return self.record.guided

    def to_volume(self, sections: int | Sequence[int], pixels: ArrayLike) -> np.ndarray:
        """Physical points (n, 3) of the volume from (x, y) pixels (n, 2) of sections."""
        return to_aligned(self.record, sections, pixels)

    def to_sections(self, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The section (n,) and pixel (n, 2) of volume points; -1 and NaN where no section lies."""
        return to_source(self.record, points)

    def grey(self) -> sitk.Image:
        """The tissue, bright on black, without dust, padding or marks."""
        return self._grey(self._input(), self.record).image(GreyVolume.grey)

    def mask(self) -> sitk.Image:
        """1 on the tissue."""
        return self._grey(self._input(), self.record).image(GreyVolume.mask)

    @check_choices
    def finish(
        self,
        *,
        corrections: RulingsLike | None = None,
        exclude: Sequence[int | str] = (),
        include: Sequence[int | str] = (),
        place: Mapping[int | str, sitk.Transform] | None = None,
        flip: Sequence[int | str] = (),
        order: Sequence[int | str] = (),
        reorder: bool = False,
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
            corrections: The corrections.json that this result's page saved, or its content.
            exclude, include: Sections to leave out of the solve and the volume, or to keep
                although they were excluded or looked blank.
            place: For some sections, a transform from this result's plane to the section.
            flip: Sections to turn over.
            order: Sections that share out their planes again in this order; `[8, 7]` swaps two.
                Each keeps its index.
            reorder: Whether to move the misordered sections to where they fit better.
            spacing: The true (x, y, z) in mm. z, or x and y, may be None.
            rotate: Degrees by which to turn every plane, clockwise as it is shown.
            crop: "tissue", or slices along x, y and perhaps z, such as `np.s_[10:200, :150]`.
            orientation: "coronal", "sagittal", "axial", or where x, y and z point, such as "LIP".
            fill: How blank, missing and excluded planes are made up.
            even: Whether to even out the staining. This changes the pixels' values.
            grey: Whether `save` also writes the grey volume and the mask.

        Returns:
            A result to save, or to finish further.
        """
        fine = isinstance(crop, str) or (self.record.settings.get("grey") if grey is None else grey)
        series = read_once(self._input(), GREY_SIDE if fine else OVERVIEW)
        record, book = self.record, self._matches.copy()
        if record.guided and (spacing is not None or rotate or orientation is not None):
            raise InputError(
                "this stack lies in the space of its reference volume, which gives its spacing, "
                "rotation and orientation"
            )
        if orientation is not None:
            framing.oriented(record, orientation)  # refuse a slip before the work
        placed = {self._index(key): each for key, each in (place or {}).items()}
        out, back, over = ({*map(self._index, _listed(each))} for each in (exclude, include, flip))
        if both := out & {*back, *placed, *over}:
            raise InputError(f"section {min(both)}: cannot be both excluded and kept")
        if reorder and len(order):
            raise InputError("give order or reorder, not both")
        found = cache(partial(self._located, series, progress))  # if a change needs it

        def located() -> tuple[Series, list[Foreground]]:
            """The clean sections, on the planes that they have by now, and their tissue."""
            clean, foregrounds = found()
            planes = [section.plane for section in record.sections]
            return replace(clean, planes=planes).in_usual_steps(), foregrounds

        if corrections is not None:
            rulings = read_rulings(corrections, record)
            from ..stack.correction import corrected

            record = corrected(record, book, *rulings, series, located())
        order = (record.settings.get("better_order") or ()) if reorder else _listed(order)
        if order:
            from ..stack.revision import reordered  # only a new solve needs torch, which is slow

            record = reordered(record, [*map(self._index, order)])
        moved = {*record.settings.get("held", ())} - {*self.record.settings.get("held", ())}
        needless = {k for k in back if record.sections[k].usable}
        record = replace(record, settings=record.settings | {"never_left_out": sorted(needless)})
        if out or back - needless or placed or over or order:
            from ..stack.revision import matcher_of, revise
            from ..stack.sections import Sections

            matcher = cache(partial(matcher_of, record.settings, self._model))
            search, full = record.settings["search"], None if record.deformable else series
            sections = Sections(*located(), matcher, search, progress, book, full)
            record = revise(record, sections, out, back - needless, placed, over, moved)

        if spacing is not None:
            record, moves = framing.respaced(record, spacing)
            keeps_shape = np.allclose(np.linalg.cond(np.array(moves)[:, :2, :2]), 1)
            book = book.scaled(moves) if keeps_shape else book.emptied()
        record = framing.rotated(record, rotate) if rotate else record
        if rotate or not record.tissue:
            record = framing.with_tissue_box(record, located()[1], [s.grid for s in self.sections])
        series = open_series(series, spacing=record.settings["spacing"])
        # The foregrounds leave out small pieces, and the mask does not.
        if isinstance(crop, str) and (box := self._grey(series, record, progress).box()):
            record = replace(record, tissue=framing.box_of(np.array((record.tissue or []) + box)))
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

    def _write(
        self, folder: Path, suffix: str, series: Series, workers: Workers, progress: Progress
    ) -> None:
        record, with_grey = self.record, self.record.settings.get("grey")
        series = read_once(series, GREY_SIDE) if with_grey else series
        super()._write(folder, suffix, series, workers, progress)
        self._matches.write(folder / MATCHES)
        if isinstance(self._model, bytes):
            (folder / MODEL).write_bytes(self._model)
        elif self._model:
            self._model.save(folder / MODEL)
        if not with_grey:
            return
        volume, depth, masks = self._grey(series, record, progress), record.output.size[2], []

        def greys() -> Iterator[np.ndarray]:
            """Each plane's mask is found along with it, and waits packed."""
            for plane in counted(range(depth), "Writing the grey", depth, progress):
                masks.append(Mask.of(volume.mask(plane)))
                yield volume.grey(plane)

        write = partial(
            write_volume, grid=volume.output, components=1, calibrated=record.calibrated
        )
        write(folder / f"grey{suffix}", greys(), dtype=volume.dtype)
        write(folder / f"mask{suffix}", map(Mask.pixels, masks), dtype=np.uint8, labels=True)

    def _rivals(self) -> list[list[np.ndarray]]:
        return runners_up(self.record, self._matches)

    def _grey(self, series: Series, record: Record, progress: Progress = silent) -> GreyVolume:
        located = self._located(read_once(series, GREY_SIDE), progress, GREY_SIDE)
        return GreyVolume(record, *located)

    def _located(
        self, series: Series, progress: Progress, side: int = OVERVIEW
    ) -> tuple[Series, list[Foreground]]:
        channel, marked = self.record.settings["channel"], bool(self.record.settings.get("marks"))
        masks = self._matches.masks if side == OVERVIEW else {}
        return locate_tissue(series.overview(side), channel, marked, masks, progress)[:2]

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
