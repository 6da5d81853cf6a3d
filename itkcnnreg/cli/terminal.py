"""What the commands show: progress while they work, and a summary when they end."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich import progress as bars
from rich.console import Console

from ..errors import InputError
from ..progress import Progress

if TYPE_CHECKING:
    from ..groups import Outcome
    from ..io.record import Record
    from ..results.movie import Tracking

_LISTED = 12  # flagged sections; the report has the rest


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on a terminal, and a line every half minute in a log."""
    console = Console(stderr=True)
    columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TaskProgressColumn()
    hidden = not console.is_terminal
    with bars.Progress(
        *columns, bars.TimeRemainingColumn(), console=console, transient=True, disable=hidden
    ) as bar:
        task, current, logged = bar.add_task("Starting", total=None), "", bar.get_time()

        def show(stage: str, done: int, total: int) -> None:
            nonlocal current, logged
            if stage != current or done == 0:
                bar.reset(task, total=total, description=stage)
            current = stage
            bar.update(task, completed=done)
            if hidden and bar.get_time() > logged + 30:
                logged = bar.get_time()
                console.out(f"{stage}: {done / total:.0%}", highlight=False)

        yield show


def summarise(record: "Record", folder: Path, format: str) -> bool:
    """Returns whether anything is flagged."""
    from ..report.wording import notes, tissue_extent

    size, sections = "×".join(map(str, record.output.size)), record.sections
    if record.kind == "stack":
        print(f"Aligned {len(sections)} sections. {tissue_extent(record)}".strip())
    elif record.kind == "movie":
        print(f"Registered {len(sections)} frames to frame {record.settings['atlas']}.")
    else:
        for stage in record.stages:
            print(f"{stage.name}: score {stage.score:.3f} after {stage.seconds:.1f} s.")
        print(f"Registered with confidence {sections[0].confidence:.2f}.")
    for note in notes(record):
        print(note)
    transforms = folder / ("transforms" if (folder / "transforms").exists() else "motion.csv")
    print(f"Wrote {folder / f'aligned.{format}'} ({size}), {transforms} and the report.")
    if record.settings.get("grey"):
        print(f"The grey volume is {folder / f'grey.{format}'}, and its mask is beside it.")
    flagged = [(k, section) for k, section in enumerate(sections) if section.flagged]
    # The notes have named those that were rescaled, which may be hundreds.
    for index, section in [each for each in flagged if each[1].status != "rescaled"][:_LISTED]:
        print(f"  {index}: {section.source.name} is {section.status}: {section.reason}")
    print(f"{_flagged(len(flagged))}; open {folder / 'report.html'}")
    return bool(flagged)


def summarise_group(outcomes: list["Outcome"], folder: Path) -> bool:
    """Returns whether anything is flagged."""
    flagged = [each for each in outcomes if each.status != "ok"]
    failed = sum(each.status == "failed" for each in outcomes)
    print(f"Registered {len(outcomes) - failed} images, each into a folder of {folder}.")
    for each in flagged[:_LISTED]:
        print(f"  {each.name} is {each.status}: {each.reason}")
    print(f"{_flagged(len(flagged))}; see {folder / 'summary.csv'}")
    if failed:
        raise InputError(f"{failed} of {len(outcomes)} images failed")
    return bool(flagged)


def _flagged(count: int) -> str:
    return {0: "Nothing is flagged", 1: "1 needs a look"}.get(count, f"{count} need a look")


def summarise_traces(result: "Tracking") -> None:
    if count := len(set(result.traces["label"].tolist())):
        share = (result.traces["confidence"] >= 0.5).mean()
        print(
            f"Followed {count} labels, found in {share:.1%} of frames on average; see traces.csv."
        )
    if suggested := result.suggested:
        print(f"Most worth labelling: frame(s) {', '.join(map(str, suggested))}.")
    if checked := result.validation:
        dice, frames = checked["dice"], len(checked["frames"])
        print(
            f"Dice on {frames} held-out frame(s): {dice['tracked']:.2f}, "
            f"from {dice['rigid']:.2f} after the rigid stage."
        )
