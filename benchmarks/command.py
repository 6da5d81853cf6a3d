"""Where the time of a whole `align` command goes, on 125 generated colour sections."""

import runpy
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path


def timed_command() -> None:
    """Run the program in this process, noting when its two calls begin and end."""
    start, marks = time.perf_counter(), {}

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("align_stack", "save"):
            marks.setdefault(frame.f_code.co_name, time.perf_counter())

    sys.settrace(note)
    try:
        runpy.run_module("itkcnnreg", run_name="__main__")
    finally:
        ends = start, marks["align_stack"], marks["save"], time.perf_counter()
        for name, (first, last) in zip(("import", "align", "write"), pairwise(ends), strict=True):
            print(f"{name}: {last - first:.1f} s")


def main() -> None:
    from PIL import Image

    from itkcnnreg.synthetic.sectioning import mount
    from itkcnnreg.synthetic.specimen import larva

    with tempfile.TemporaryDirectory() as folder:
        for k, image in enumerate(mount(larva(125, 300), angle=180, shift=25, damaged=True).images):
            Image.fromarray(image).save(Path(folder, f"s{k}.png"))
        words = ["align", folder, "-o", f"{folder}/out", "--overwrite"]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "itkcnnreg", *words], check=True)
        print(f"The whole command: {time.perf_counter() - start:.1f} s. Again, with tracing:")
        subprocess.run([sys.executable, __file__, *words], check=True)


if __name__ == "__main__":
    timed_command() if sys.argv[1:] else main()
