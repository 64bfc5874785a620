import pytest


@pytest.fixture(autouse=True)
def _simulated(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_DEVICE", "sim:check")
