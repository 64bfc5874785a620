import sys
from typing import NamedTuple

import pytest

from stridewise.cli import main, opt


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def _in_process(entry_point, capsysbinary):
    """Starting Python would take most of each test's time."""

    def run(*words):
        sys.stderr.reconfigure(errors="backslashreplace")  # As Python sets up the real one.
        try:
            status = entry_point([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
        sys.stdout.flush()
        return Outcome(status, *(stream.decode(errors="replace") for stream in capsysbinary.readouterr()))

    return run


@pytest.fixture(autouse=True)
def _simulating_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STRIDEWISE_DEVICE", "sim")


@pytest.fixture
def stridewise(capsysbinary):
    return _in_process(main.main, capsysbinary)


@pytest.fixture
def stridewise_opt(capsysbinary):
    return _in_process(opt.main, capsysbinary)
