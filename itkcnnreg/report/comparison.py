"""The offline page of a benchmark: accuracy against time, the spread, and the worst cases."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import ndimage as ndi

from ..core.foreground import find_foreground
from ..core.geometry import Grid, move, to_image
from ..core.grey import resize, to_grey
from ..core.resample import resample
from .drawing import overlaid, side_by_side
from .page import PAGES
from .previews import middle_cuts

Run = dict[str, Any]
_SIDE = 320  # pixels across a picture
_WORST = 4  # cases of a group that are shown
_COLOURS = "#1f6fb2 #e08a1e #2a9d5c #c4232f #8456c0 #8c564b #d45fb0 #59636e #9a9a1a #17a5b8".split()  # noqa: SIM905
# Each column's heading. The first three rank methods, and are plotted.
_HEADINGS = {
    "shape_error": "Shape error ({})",
    "landmark_error": "Landmark error ({})",
    "dice": "Dice",
    "joint_error": "Joint error ({})",
    "lost_joints": "Lost joints",
    "surface_distance": "Surface distance ({})",
    "folding": "Folded (%)",
    "inverse_consistency": "Inverse consistency ({})",
    "flagged": "Flagged",
    "seconds": "Seconds",
    "peak_mb": "Peak MB",
}
_RANKING = [*_HEADINGS][:3]
_OVER_CASES: dict[str, Any] = {"lost_joints": sum, "flagged": sum, "peak_mb": max}
_OVER_CASES |= {"seconds": np.median, "folding": lambda shares: 100 * np.mean(shares)}


class Group(NamedTuple):
    """Runs on cases that can be compared."""

    name: str
    unit: str
    runs: list[Run]

    @property
    def methods(self) -> list[str]:
        return [*dict.fromkeys(run["method"] for run in self.runs if run["status"] != "skipped")]

    @property
    def headings(self) -> dict[str, str]:
        """Of the figures that were measured. Folding is left out where nothing folds."""
        known = [name for name in _HEADINGS if self.values(name)]
        known = [name for name in known if name != "folding" or any(self.values(name))]
        return {name: _HEADINGS[name].format(self.unit) for name in known}

    def of(self, method: str | None, measure: str) -> list[Run]:
        runs = (run for run in self.runs if method in (None, run["method"]))
        return [run for run in runs if run.get(measure) is not None]

    def values(self, measure: str, method: str | None = None) -> list[float]:
        return [run[measure] for run in self.of(method, measure)]

    def figure(self, measure: str, method: str) -> float | None:
        """Over the cases that were done: a mean, but median seconds, and sums of counts."""
        values = self.values(measure, method)
        return float(_OVER_CASES.get(measure, np.mean)(values)) if values else None

    def table(self) -> list[list[str]]:
        rows = [["Method", "Done", *self.headings.values()]]
        for method in self.methods:
            counts = Counter(run["status"] for run in self.runs if run["method"] == method)
            figures = (number(self.figure(name, method)) for name in self.headings)
            rows.append([method, f"{counts['done']} of {counts.total()}", *figures])
        return rows


def groups_of(runs: list[Run]) -> list[Group]:
    keys = dict.fromkeys((run["group"], run["unit"]) for run in runs)
    return [Group(*key, [r for r in runs if (r["group"], r["unit"]) == key]) for key in keys]


def troubles_of(runs: list[Run]) -> dict[tuple[str, str, str], list[str]]:
    """The cases of each method, status and message that is not a finished run's."""
    troubles: dict[tuple[str, str, str], list[str]] = {}
    for run in (run for run in runs if run["status"] != "done"):
        troubles.setdefault((run["method"], run["status"], run["message"]), []).append(run["case"])
    return troubles


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"


def write_comparison(path: Path, runs: list[Run], settings: dict[str, Any]) -> None:
    methods = dict.fromkeys(run["method"] for run in runs)
    groups = groups_of(runs)
    page = PAGES.get_template("benchmark.html").render(
        groups=[(each, _plots(each), _worst(each)) for each in groups],
        colours={name: _COLOURS[k % len(_COLOURS)] for k, name in enumerate(methods)},
        cases=len({run["case"] for run in runs}),
        troubles=troubles_of(runs),
        settings=settings,
        number=number,
    )
    path.write_text(page, encoding="utf-8", errors="replace")


class Axis(NamedTuple):
    """From 0 to 1. Errors and times are logarithmic, and what is smaller still lies at the end."""

    low: float
    high: float
    log: bool

    @classmethod
    def of(cls, values: list[float], log: bool) -> "Axis":
        low, high = min(values), max(values)
        if log:
            return cls(max(low, high / 1e4, 1e-6) / 1.6, max(high, 1e-6) * 1.6, log)
        margin = max(high - low, 0.01) / 12
        return cls(low - margin, high + margin, log)

    def at(self, value: float) -> float:
        low, high, place = (np.log if self.log else np.array)(
            [self.low, self.high, max(value, self.low)]
        )
        return float((place - low) / (high - low))

    @property
    def ticks(self) -> list[float]:
        """Round values, at most seven."""
        if self.log:
            powers = 10.0 ** np.arange(np.floor(np.log10(self.low)), np.log10(self.high))
            tries = [np.outer(powers, each).ravel() for each in ((1, 2, 5), (1, 3), (1,))]
        else:
            steps = np.array([1, 2, 5, 10, 20]) * 10 ** np.floor(np.log10(self.high - self.low) - 1)
            tries = [np.arange(self.low // step * step, self.high, step) for step in steps]
        inside = ([float(t) for t in ticks if self.low <= t <= self.high] for ticks in tries)
        return next(ticks for ticks in inside if len(ticks) <= 7)


def _plots(group: Group) -> list[dict[str, Any]]:
    plots = []
    for measure in filter(group.values, _RANKING):
        methods = [method for method in group.methods if group.values(measure, method)]
        means = [
            (m, group.figure("seconds", m) or 0, group.figure(measure, m) or 0) for m in methods
        ]
        log, slowest = measure != "dice", max(seconds for _, seconds, _ in means)
        plots.append(
            {
                "measure": measure,
                "means": means,
                "time": Axis.of([max(each, slowest / 300) for _, each, _ in means], True),
                "mean": Axis.of([mean for _, _, mean in means], log),
                "each": Axis.of(group.values(measure), log),
            }
        )
    return plots


def _worst(group: Group) -> list[tuple[str, str | None, list[Run]]]:
    """Each method's worst case and then its next, with the measure and every method's picture."""
    measure = next(filter(group.values, _RANKING), None)
    ranked = [
        (0, run["case"]) for run in group.of(None, "picture") if run.get(measure or "") is None
    ]
    for method in group.methods if measure else ():
        runs = sorted(group.of(method, str(measure)), key=lambda run: run[str(measure)])
        ranked += enumerate(run["case"] for run in (runs if measure == "dice" else runs[::-1]))
    cases = [*dict.fromkeys(case for _, case in sorted(ranked, key=lambda each: each[0]))]
    shown = group.of(None, "picture")
    return [(case, measure, [r for r in shown if r["case"] == case]) for case in cases[:_WORST]]


def pair_picture(fixed: sitk.Image, moving: sitk.Image, transform: sitk.Transform) -> str:
    """The moved image in magenta on the fixed one in green; of volumes, three cuts."""
    grid = Grid.of(fixed)
    flat = len(grid.size) == 2
    planes = [grid.with_pixel(grid.extent.max() / _SIDE)] if flat else middle_cuts(grid)
    cuts = []
    for image, through in ((fixed, sitk.TranslationTransform(len(grid.size))), (moving, transform)):
        shown = _bright(image, planes[0].spacing[0])
        laid = (resample(shown, each, through, background=[np.nan]) for each in planes)
        cuts.append([sitk.GetArrayFromImage(each).reshape(each.GetSize()[1::-1]) for each in laid])
    # The levels are taken where both images reach, so that what agrees comes out grey.
    values = np.array([np.concatenate([cut.ravel() for cut in each]) for each in cuts])
    shared = np.isfinite(values).all(0)
    for each, own in zip(cuts, values, strict=True):
        low, high = np.quantile(own[shared] if shared.any() else np.nan_to_num(own), [0.02, 0.995])
        each[:] = (255 * np.nan_to_num((cut - low) / (high - low or 1)).clip(0, 1) for cut in each)
    return side_by_side([*map(overlaid, *cuts)])


def _bright(image: sitk.Image, pixel: float) -> sitk.Image:
    """With the tissue bright, so that two stains overlay, and no finer than `pixel`."""
    grid, sign = Grid.of(image), -1 if find_foreground(image).dark else 1
    small = grid.resized(tuple(np.minimum(grid.size, grid.with_pixel(pixel).size).tolist()))
    return to_image(sign * resize(to_grey(image), small.size), small)


def stack_picture(images: np.ndarray, found: np.ndarray, poses: np.ndarray) -> str:
    """Two cuts through the aligned stack in magenta, on the truth in green.

    `found` and `poses` take the aligned space and the truth to each image. The two stacks are
    laid on one another at their middle section.
    """
    greys = images.reshape(*images.shape[:3], -1).mean(-1)
    greys = np.abs(greys - np.median(greys[:, 0]))
    greys *= 255 / np.quantile(greys, 0.995).clip(1)
    middle, side, cuts = len(images) // 2, images.shape[1], []
    along = np.c_[np.arange(side), np.full(side, side / 2)]
    for line in (along, along[:, ::-1]):
        both = [
            [
                ndi.map_coordinates(grey, move(matrix, line).T[::-1], order=1)
                for grey, matrix in zip(greys, matrices, strict=True)
            ]
            for matrices in (poses, found @ np.linalg.solve(found[middle], poses[middle]))
        ]
        cuts.append(overlaid(*np.clip(both, 0, 255)).repeat(max(200 // len(images), 1), 0))
    return side_by_side(cuts)
