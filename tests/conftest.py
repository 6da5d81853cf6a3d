from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared() -> Path:
    """Public evaluation data, kept beside the checkout and not in it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("no ../shared/data beside the checkout")
    return folder
