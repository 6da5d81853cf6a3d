"""Compare every method on stacks with known truth: error, failures, time and peak memory."""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt
from cases import CASES, load_volume
from contenders import CONTENDERS
from isolation import isolated, peak_megabytes
from matplotlib import ticker
from tables import write_results

from itkcnnreg.synthetic.sectioning import Slides, mount


def measure(name: str, cases: dict[str, list[Slides]], threads: int) -> list[dict]:
    align, rows = CONTENDERS[name](threads), []
    first = next(iter(cases.values()))[0]
    align(replace(first, images=first.images[:3]), False)  # loading is not timed
    for case, stacks in cases.items():
        start = time.perf_counter()
        found = [align(slides, CASES[case]["angle"] > 45) for slides in stacks]
        seconds = time.perf_counter() - start
        errors = [slides.errors(each) for slides, each in zip(stacks, found, strict=True)]
        rows.append(
            {
                "case": case,
                "method": name,
                "joint px": round(fmean(each.joint for each in errors), 2),
                "shape px": round(fmean(each.shape for each in errors), 2),
                "lost joints": sum(each.lost for each in errors),
                "ms a section": 1000 * seconds / sum(map(len, found)),
                "peak MB": peak_megabytes(),
            }
        )
    return rows


def plot(rows: list[dict], path: Path) -> None:
    cases, methods = (list(dict.fromkeys(row[key] for row in rows)) for key in ("case", "method"))
    figure, panels = plt.subplots(
        1, len(cases), figsize=(3.3 * len(cases) + 1.6, 3.6), squeeze=False, layout="constrained"
    )
    for panel, case in zip(panels[0], cases, strict=True):
        for row in (row for row in rows if row["case"] == case):
            index = methods.index(row["method"])
            style = {"marker": "*sD^v<>PXxohpd"[index], "s": 50 if index else 200}
            error = max(row["shape px"], 0.01)
            panel.scatter(row["ms a section"], error, label=row["method"], **style)
        panel.set(title=case, xscale="log", yscale="log", xlabel="ms a section")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(ticker.NullFormatter())
    panels[0, 0].set_ylabel("distance from the true shape (px)")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("volume", nargs="?", type=Path, help="an aligned volume; else generated")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sections", type=int, default=64, help="at most this many")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="a stack for each")
    options = parser.parse_args()

    volume = load_volume(options.volume, options.sections)
    cases = {
        case: [mount(volume, **CASES[case], seed=seed) for seed in options.seeds]
        for case in options.cases
    }
    rows = []
    for name in options.methods:
        rows += isolated(name, options.threads, measure, name, cases, options.threads) or []
    rows.sort(key=lambda row: options.cases.index(row["case"]))
    write_results(options.output, vars(options) | {"sections": len(volume)}, rows)
    plot(rows, options.output / "accuracy-runtime.png")
    print((options.output / "results.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
