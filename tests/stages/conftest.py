import pytest


@pytest.fixture(autouse=True)
def no_diagnosis(monkeypatch):
    """Naming a flag's cause searches again, and `api/test_verify.py` tests that."""
    monkeypatch.setattr("itkcnnreg.results.judging.diagnose", lambda *_: "in doubt")
