"""Running every method on every case, each method in a process of its own."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import SimpleITK as sitk

import itkcnnreg

from ..errors import InputError, one_line
from ..io.interop import checked_transform
from ..io.opening import Spacing, check_spacing
from ..io.staging import PathLike, staged_beside
from ..options import Device, Trial, check_choices
from ..progress import Progress, counted, silent
from ..report.comparison import write_comparison
from .cases import Case, Reader
from .isolation import Isolated, peak_megabytes
from .journal import COLUMNS, Journal, Run, fingerprint
from .methods import Answer, FieldPeer, Job, Method, Ours
from .naming import methods_of
from .stacks import FEWEST

_LOADING = 300  # seconds that a method's imports may take, beside the user's limit
_REPEATED = 5  # a first run that takes fewer seconds is run again, as it fills caches


@check_choices
def benchmark(
    cases: Any,
    output: PathLike,
    *,
    methods: str | Sequence[Any] | Mapping[str, Any] | None = None,
    trial: Trial = "auto",
    kinds: str | Sequence[str] | None = None,
    repeats: int = 3,
    sections: int = 64,
    both_ways: bool = False,
    timeout: float = 600,
    threads: int | None = None,
    device: Device = "auto",
    spacing: Spacing | None = None,
    units: str | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> list[dict[str, Any]]:
    """Compare methods on your own data, and write results.csv and report.html.

    Args:
        cases: A table with the columns `fixed` and `moving`, and any of `fixed_labels`,
            `moving_labels`, `fixed_points`, `moving_points`, `case` and `group`; or its rows as
            dicts. Or an aligned volume, to cut into sections. Or images, to move by known
            transforms.
        output: The folder to write. Runs that it already holds are kept, and not made again.
        methods: Names such as "mattes:affine", "learned+deformable", "elastix" or "peers", model
            files, functions of (fixed, moving) that return a transform, lists of stages, or dicts
            of keywords for `register` or `align_stack`. A dict of any of these gives their names.
            By default, each of our methods that fits.
        trial: "stack" cuts a volume or a folder of sections up, and "pairs" moves each image
            whole. "auto" cuts only a lone volume.
        kinds: Which random cases to make: "aligned", "jitter" and "rough" stacks, or "upright",
            "turned" and "bent" pairs. By default, all.
        repeats: How many random cases of each kind are made of a volume or an image.
        sections: The most that a volume is cut into.
        both_ways: Whether to register each pair backwards too, for its inverse consistency.
        timeout: The seconds after which a run is stopped.
        threads: How many each method uses; by default, one for each core.
        device: Where our networks run.
        spacing, units: As for `register` and `evaluate`.
        overwrite: Whether to forget the folder's earlier runs.
        progress: Called with a method's name, how many cases are done and their total.

    Returns:
        The rows of results.csv, with None where a figure does not apply.

    >>> benchmark("cases.csv", "out", methods=["learned", "peers"])  # doctest: +SKIP
    """
    threads = sitk.ProcessObject.GetGlobalDefaultNumberOfThreads() if threads is None else threads
    if min(repeats, threads) < 1 or sections < FEWEST or not timeout > 0:
        raise InputError(
            f"give repeats, threads and a timeout above 0, and {FEWEST} or more sections"
        )
    check_spacing(spacing)
    kinds = kinds.split(",") if isinstance(kinds, str) else kinds
    listed = Reader(trial, kinds, repeats, sections, spacing, units).cases(cases)
    settings = {"version": itkcnnreg.__version__, "threads": threads, "device": device}
    settings |= {"both_ways": both_ways}
    journal = Journal.open(Path(output), settings, {c.name: c.key for c in listed}, overwrite)
    # Reading every case first keeps a bad file from ending the benchmark hours later.
    jobs = [_outline(case.load().job) for case in counted(listed, "Reading", len(listed), progress)]
    chosen = methods_of(methods, jobs)
    journal.begin(settings, overwrite)

    def runs() -> list[Run]:
        names = dict.fromkeys([*(method for _, method in journal.runs), *chosen])
        return [
            journal.runs[case.key, method] | {"case": case.name, "group": case.group}
            for case in listed
            for method in names
            if (case.key, method) in journal.runs
        ]

    try:
        for name, method in chosen.items():
            own = {"method": name, "method_key": fingerprint(method), "timeout": timeout}
            with Isolated(threads) as process:
                for case in counted(listed, name, len(listed), progress):
                    if not _stands(journal.runs.get((case.key, name)), own):
                        run = _run(case, method, process, timeout, settings)
                        journal.add(own | run | {"case": case.name, "case_key": case.key})
                        journal.write_results(runs())
    finally:  # An interrupted benchmark has a page too, of what it did.
        journal.write_results(done := runs())
        with staged_beside(journal.folder / "report.html") as staged:
            write_comparison(staged, done, settings)
    return [{name: run.get(name) for name in COLUMNS} for run in done]


def _outline(job: Job) -> Job:
    """Without its pixels."""
    return job._replace(images=[sitk.Image([1] * job.dimension, sitk.sitkUInt8)])


def _stands(run: Run | None, wanted: Run) -> bool:
    """One that failed is tried again, and so is one that may now have the time that it needs."""
    if run is None or run["method_key"] != wanted["method_key"]:
        return False
    late = run["status"] == "timed out" and run["timeout"] >= wanted["timeout"]
    return late or run["status"] == "done"


def _run(
    case: Case, method: Method, process: Isolated, timeout: float, settings: dict[str, Any]
) -> Run:
    trial, threads = case.load(), settings["threads"]
    job, run = trial.job, {"unit": trial.unit}
    if reason := method.unfit(job):
        return run | {"status": "skipped", "message": reason}
    try:
        if fresh := not process.running:
            process.call(max(timeout, _LOADING), _load, method, settings["device"])
        answer, cost = process.call(timeout, _timed, method, job, threads)
        if fresh and cost["seconds"] < _REPEATED:
            answer, cost = process.call(timeout, _timed, method, job, threads)
        back = None
        if settings["both_ways"] and not job.stack:
            backwards = job._replace(images=job.images[::-1])
            back = process.call(timeout, _timed, method, backwards, threads)[0]
        for transform in answer.transforms:
            checked_transform(transform, job.dimension, "its answer")
        figures = trial.figures(answer, back) | {"picture": trial.picture(answer)}
    except TimeoutError:
        return run | {"status": "timed out", "message": f"was stopped after {timeout:g} s"}
    except BrokenExecutor as error:
        how = re.findall(r"exit codes .* \{(.*)\}", str(error)) or ["no exit code"]
        return run | {"status": "crashed", "message": f"its process ended, with {how[0]}"}
    except Exception as error:  # of any class, as the method may be anyone's
        return run | {"status": "failed", "message": one_line(error)}
    return run | figures | cost | {"status": "done", "flagged": answer.flagged}


@contextmanager
def _as_text() -> Iterator[None]:
    """A method's own error may not be picklable, or be taken for the benchmark's exit or limit."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(one_line(error)) from None


@_as_text()
def _load(method: Method, device: Device) -> None:
    method.load()
    if isinstance(method, Ours | FieldPeer):
        itkcnnreg.configure(device=device)


@_as_text()
def _timed(method: Method, job: Job, threads: int) -> tuple[Answer, dict[str, Any]]:
    work = method.prepare(job, threads)
    peak_megabytes()
    start, used = time.perf_counter(), time.process_time()
    answer = work()
    cost = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - used}
    return answer, cost | {"peak_mb": peak_megabytes()}
