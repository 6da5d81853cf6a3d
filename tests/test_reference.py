import re
import runpy
from pathlib import Path


def test_the_reference_is_current():
    writer = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "write_reference.py"))
    written = writer["PAGE"].read_text("utf-8")
    assert written == writer["reference"](), "run python docs/write_reference.py"


def test_the_manuals_links_lead_somewhere():
    root = Path(__file__).parents[1]
    for page in {root / "README.md", *root.glob("docs/*.md")} - {root / "docs" / "python.md"}:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, (page.name, file, anchor)
