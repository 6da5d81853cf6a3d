"""Measure the tables of docs/benchmarks.md again, and write each below the comment that names it.

What has been measured stays in the output folder, so an interrupted run goes on where it stopped.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import compare
import deformable
import poses
from matplotlib import ticker
from matplotlib.figure import Figure
from tables import cell, markdown

from itkcnnreg.cli.terminal import progress_bar
from itkcnnreg.progress import Progress

HERE = Path(__file__).parent
Table = list[list]
FIELDS = (
    "default",
    "network",
    "rigid",
    "demons",
    "greedy",
    "bspline",
    "syn",
    "convexadam",
    "fireants",
)
ON_SKULLS = "default", "greedy", "convexadam"  # the others would take hours
SETS = {
    "oasis": ("OASIS: Dice", "dice"),
    "hippocampus": ("Hippocampus: Dice", "dice"),
    "stains": ("Stains: px", "median_landmark_error"),
    "skulls": ("Skulls: mm", "landmark_error"),
}


def where(rows: list[dict], **wanted: object) -> list[dict]:
    return [row for row in rows if wanted.items() <= row.items()]


def over(summary, column: str, rows: list[dict], **wanted: object):
    """None unless every such run gave the figure, so that failures flatter no method."""
    values = [row.get(column) for row in where(rows, **wanted)]
    return summary(values) if values and None not in values else None


def each(rows: list[dict], column: str) -> list:
    return [*dict.fromkeys(row[column] for row in rows)]


def ratio(first: float | None, second: float | None) -> float | None:
    return first / second if first and second else None


def milliseconds(rows: list[dict], method: str, group: str) -> float | None:
    totals = (over(sum, name, rows, method=method, group=group) for name in ("seconds", "sections"))
    return (each := ratio(*totals)) and 1000 * each


@dataclass
class Tables:
    """Each public method gives the table of its name."""

    data: Path
    output: Path
    docs: Path
    methods: list[str] | None
    tiny: bool
    progress: Progress
    beside: Path | None = None

    def stacks(self) -> Table:
        rows = self._stacks()
        self._plot(rows)
        methods = [name for name in compare.BESIDE_PEERS if where(rows, method=name)]
        return self._by_layout(methods)

    def variants(self) -> Table:
        return self._by_layout(
            [name for name in compare.OTHERS if where(self._stacks(), method=name)]
        )

    def commands(self) -> Table:
        words = ["--cases", *(["pair"] if self.tiny else ["sections", "nissl", "slides", "pair"])]
        words += ["--sizes", "tiny"] if self.tiny else ["--repeats", "3"]
        words += ["--only", "align", "finish", "finish --grey", "register"]
        rows = self._script(
            "commands", "features.py", "--data", self.data, "--beside", self.beside, *words
        )
        columns = "input", "command s", "beside command s", "ratio"
        return [["Command", "Input", "This version", "The other", "Ratio"]] + [
            [f"`{row['feature']}`", *map(row.get, columns)]
            for row in rows
            if row["large"] or row["case"] == "pair"
        ]

    def features(self) -> Table:
        words = ["--sizes", "tiny", "--only", "register", "--cases", "pair"] * self.tiny
        rows = self._script("features", "features.py", "--data", self.data, *words)
        figures = "Python s", "command s", "peak MB"
        table = [["Feature", *(f"{size}: {' / '.join(figures)}" for size in ("Small", "Large"))]]
        for runs in (where(rows, case=case) for case in each(rows, "case")):
            sizes = [where(runs, large=large) for large in (False, True)]
            table.append(["", *(f"**{size[0]['input']}**" if size else "" for size in sizes)])
            for name in each(runs, "feature"):
                cells = (tuple(over(min, f, size, feature=name) for f in figures) for size in sizes)
                table.append([f"`{name.partition(' --fixed-labels')[0]}`", *cells])
        return table

    def scale(self) -> Table:
        table = [["Sections", "Side", "Cap (GiB)", "Peak MB", "Seconds: align / write"]]
        table[0] += ["Seconds a section", "Joint error: median / worst (px)"]
        for row in self._script("scale", "scale.py", *["--cases", "3x512:2"] * self.tiny):
            times, errors = (row["align s"], row["write s"]), (row["joint px"], row["worst px"])
            sizes = (row[name] for name in ("sections", "side", "cap GiB", "peak MB"))
            table.append([*sizes, times, row["s a section"], errors])
        return table

    def pairs(self) -> Table:
        rows = poses.published(self.data, self.output / "pairs", self.methods, **self._options)
        return [["Fixed and moving", *map(str.capitalize, each(rows, "method"))]] + [
            [case, *(row["landmark_error"] for row in where(rows, case=case))]
            for case in each(rows, "case")
        ]

    def rotations(self) -> Table:
        given = self.data, self.output / "rotations", self.methods, 1 if self.tiny else None
        rows = poses.rotations(*given, **self._options)
        table = [["Method", *map(str.capitalize, each(rows, "group")), "Seconds"]]
        for method in each(rows, "method"):
            groups = (where(rows, method=method, group=group) for group in each(rows, "group"))
            counts = (f"{over(sum, 'found', runs)} of {len(runs)}" for runs in groups)
            seconds = over(median, "seconds", rows, method=method, status="done")
            table.append([f"`{method}`", *counts, seconds])
        return table

    def fields(self) -> Table:
        return self._by_set([*SETS], FIELDS)

    def field_variants(self) -> Table:
        return self._by_set([*SETS][:3], (*deformable.TRAINED, "syn-cc"))

    def _by_set(self, names: list[str], methods: tuple[str, ...]) -> Table:
        names = names[: 1 if self.tiny else None]
        found = {
            name: self._fields(name, ON_SKULLS if name == "skulls" else methods) for name in names
        }
        table = [["Method", *(f"{SETS[name][0]} / folded % / s" for name in names)]]
        for method in (method for method in methods if not self.methods or method in self.methods):
            table.append([f"`{method}`"])
            for name, rows in found.items():
                runs = where(rows, method=method)
                folded = over(lambda shares: 100 * fmean(shares), "folding", runs)
                table[-1].append(
                    (over(fmean, SETS[name][1], runs), folded, over(median, "seconds", runs))
                )
        return table

    def slices(self) -> Table:
        ours, peers = ("default", "field-only"), ("demons", "greedy")
        rows = self._fields("oasis", (*ours, *peers))
        times = {m: over(median, "seconds", rows, method=m) for m in (*ours, *peers)}
        table: Table = [["Method", "Dice", "ms a pair", "Times as fast as `demons` / `greedy`"]]
        for method, time in times.items():
            ratios = tuple(ratio(times[peer], time) for peer in peers) if method in ours else None
            dice = over(fmean, "dice", rows, method=method)
            table.append([f"`{method}`", dice, time and 1000 * time, ratios])
        return table

    def large_fields(self) -> Table:
        table = [["Pair", "Mean error", "Seconds", "Peak MB"]]
        titles = {
            "large": "Generated, 256³ (px)",
            "huge": "Generated, 512³ (px)",
        }
        for name, title in ({"generated": "Generated (px)"} if self.tiny else titles).items():
            runs = where(self._fields(name, ["default"]), method="default")
            columns = (fmean, "landmark_error"), (median, "seconds"), (max, "peak_mb")
            table.append([title, *(over(*column, runs) for column in columns)])
        return table

    def tuning(self) -> Table:
        table, both = [["Training images", "Dice: shipped", "Dice: tuned"]], ("default", "tuned")
        titles = {
            "oasis": "The first 260 of OASIS",
            "hippocampus": "The first 120 of the hippocampus",
        }
        for name, title in [*titles.items()][: 1 if self.tiny else None]:
            rows = self._fields(name, both)
            table.append([title, *(over(fmean, "dice", rows, method=method) for method in both)])
        return table

    def movie_shaking(self) -> Table:
        rows = self._recordings("shaking")
        methods, figures = each(rows, "method"), ("px", "with pixels")
        table = [["Frames", *methods]]
        for movie in each(rows, "movie"):
            runs = (where(rows, movie=movie, method=method) for method in methods)
            table.append([movie, *(tuple(over(sum, f, run) for f in figures) for run in runs)])
        return table

    def movie_activity(self) -> Table:
        table = [["Movie", "Motion", "Kept: mean / least", "Match: before / after"]]
        for row in self._recordings("activity"):
            channels = map(cell, zip(row["before"], row["after"], strict=True))
            kept, match = (row["kept"], row["least kept"]), "; other channel ".join(channels)
            table.append([f"`{row['movie']}.tif`", f"`{row['motion']}`", kept, match])
        return table

    def movie_peers(self) -> Table:
        rows, names = self._movies("peers"), ("default", "no-spots", "syn", "greedy")
        cells = {(row["movie"], row["method"]): (row["dice"], row["seconds"]) for row in rows}
        return [["Neurons", *(f"`{name}`" for name in names)]] + [
            [movie, *(cells[movie, name] for name in names)] for movie in each(rows, "movie")
        ]

    def movie_nuclei(self) -> Table:
        table = [["Method", "Frames 1 and 2", "Frames 3 to 5"]]
        for row in self._movies("nuclei"):
            cells = (
                (row[f"frames {k}: median"], f"{row[f'{k}: % within 4']:.0f}%")
                for k in ("1, 2", "3 to 5")
            )
            table.append([row["method"], *cells])
        return table

    def movie_losses(self) -> Table:
        rows, kinds = self._movies("losses"), ("unsupervised", "semi-supervised")
        table = {"": ["Loss, λ", *(f"{mode} {kind}" for mode in ("3D", "2D") for kind in kinds)]}
        for row in rows:
            title = f"{row['loss']}, {row['λ']}".removesuffix(", ")
            for kind in kinds:
                figures = tuple(filter(None, (row[f"{kind} dice"], row[f"{kind} ncc"])))
                kept = row[f"{kind} kept"] or not row["λ"]
                table.setdefault(title, [title]).append(figures if kept else "not kept")
        return [*table.values()]

    def movie_transfer(self) -> Table:
        return [
            ["Movie", "Shipped", "Reused", "Its own"],
            *map(dict.values, self._movies("transfer")),
        ]

    def movie_size(self) -> Table:
        return [[*(rows := self._movies("size"))[0]], *map(dict.values, rows)]

    def thesis(self) -> Table:
        words = [self.data / "train", "--test", self.data / "volumes" / "embryo.tif"]
        words += ["--networks", "fcn", "--varied", "--steps", 2, "--sections", 5] * self.tiny
        rows = self._script("thesis", "thesis.py", *words, "--schedule", "constant")
        names = ["vgg16", "vgg19", "resnet50", "fcn"]
        table = [["Model", "VGG16", "VGG19", "ResNet50", "FCN"]]
        table.append(["The thesis's best NCC, on its own data", 0.839, 0.809, 0.794, 0.862])
        figures = "recover NCC", "recover px", "realign px"
        for variant in each(rows, "variant")[1:]:
            runs = (where(rows, variant=variant, network=name) for name in names)
            cells = (tuple(over(fmean, figure, run) for figure in figures) for run in runs)
            table.append([variant[0].upper() + variant[1:], *cells])
        return table

    @property
    def _options(self) -> dict:
        return {"threads": 1, "timeout": 3600, "progress": self.progress}

    def _stacks(self) -> list[dict]:
        sizes = {"sections": 6, "repeats": 1} if self.tiny else {}
        return compare.stacks(
            self.data, self.output / "stacks", self.methods, **sizes, **self._options
        )

    def _fields(self, name: str, methods) -> list[dict]:
        methods = [method for method in methods if not self.methods or method in self.methods]
        given = name, self.data, self.output / "fields", methods, *(1, 2) * self.tiny
        return deformable.fields(*given, **self._options) if methods else []

    def _movies(self, part: str) -> list[dict]:
        words = ["--frames", 3, "--long", 3, "--steps", 1, "--scored", 1] * self.tiny
        return self._script(f"movie-{part}", "movies.py", part, self.data, "--scored", 4, *words)

    def _recordings(self, part: str) -> list[dict]:
        words = ["--frames", 8] * self.tiny
        return self._script(f"movie-{part}", "movie_recordings.py", part, self.data, *words)

    def _script(self, name: str, script: str, *words: object) -> list[dict]:
        folder = self.output / name
        if not (finished := folder / "finished").exists():
            subprocess.run(
                [sys.executable, HERE / script, *map(str, words), "-o", folder], check=True
            )
            finished.touch()
        return json.loads((folder / "results.json").read_bytes())["rows"]

    def _by_layout(self, methods: list[str]) -> Table:
        rows, layouts = self._stacks(), ("jitter", "rough")
        columns = (fmean, "joint_error"), (fmean, "shape_error"), (sum, "lost_joints")
        table = [
            ["Method", "Aligned: shape", *(f"{g.title()}: joint / shape / lost" for g in layouts)]
        ]
        table[0] += ["ms a section: jitter / rough", "Over the default's", "Peak MB"]
        usual = [milliseconds(rows, "default", group) for group in layouts]
        for method in methods:
            runs = where(rows, method=method)
            errors = (tuple(over(*column, runs, group=g) for column in columns) for g in layouts)
            still = over(fmean, "shape_error", runs, group="aligned")
            times = tuple(milliseconds(rows, method, group) for group in layouts)
            costs = times, tuple(map(ratio, times, usual)), over(max, "peak_mb", runs)
            table.append([f"`{method}`", still, *errors, *costs])
        return table

    def _plot(self, rows: list[dict]) -> None:
        figure = Figure((11.5, 3.6), layout="constrained")
        for panel, group in zip(figure.subplots(1, 3), each(rows, "group"), strict=True):
            for method, marker in zip(compare.BESIDE_PEERS, "*sD^v<", strict=True):
                if time := milliseconds(rows, method, group):
                    error = max(over(fmean, "shape_error", rows, method=method, group=group), 0.01)
                    panel.scatter(
                        time, error, 200 if marker == "*" else 50, marker=marker, label=method
                    )
            panel.set(title=group, xscale="log", yscale="log", xlabel="ms a section")
            for axis in (panel.xaxis, panel.yaxis):
                axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter(ticker.NullFormatter())
        figure.axes[0].set_ylabel("distance from the true shape (px)")
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right")
        figure.savefig(self.docs.with_name("accuracy-runtime.png"), dpi=100)


NAMES = [name for name, value in vars(Tables).items() if callable(value) and name[0] != "_"]


def place_of(name: str) -> re.Pattern:
    return re.compile(rf"(?<=<!-- table: {name} -->\n)(\|.*\n)+")


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the public data")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--tables", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument(
        "--methods", nargs="+", help="only these, in the tables of stacks and pairs"
    )
    parser.add_argument("--tiny", action="store_true", help="a few small cases, to try it out")
    parser.add_argument("--beside", type=Path, help="another checkout, for the table of commands")
    options = parser.parse_args(words)

    docs = HERE.parent / "docs" / "benchmarks.md"
    if options.tiny or options.methods:  # whose figures do not belong in the manual
        options.output.mkdir(parents=True, exist_ok=True)
        docs = Path(shutil.copy(docs, options.output))
    with progress_bar() as progress:
        tables = Tables(
            options.data,
            options.output,
            docs,
            options.methods,
            options.tiny,
            progress,
            options.beside,
        )
        for name in (name for name in options.tables if name != "commands" or options.beside):
            table = markdown(getattr(tables, name)())
            before, _, after = place_of(name).split(docs.read_text("utf-8"))
            docs.write_text(before + table + after, "utf-8")
            print(table, flush=True)
    print(f"Wrote {docs}; the text around its tables is yours to check.")


if __name__ == "__main__":
    main()
