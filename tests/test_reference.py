import runpy
from pathlib import Path


def test_the_reference_is_current():
    writer = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "write_reference.py"))
    written = writer["PAGE"].read_text("utf-8")
    assert written == writer["reference"](), "run python docs/write_reference.py"
