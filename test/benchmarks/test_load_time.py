"""benchmarks/load_time.py, on the simulator."""

import importlib
from pathlib import Path

import pytest

from hip_double.harness import needs_hip_python
from runtime import plans
from stridewise.runtime.program import Program


@needs_hip_python
def test_the_steps_add_up_to_the_total(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setenv("STRIDEWISE_DEVICE", "sim")
    load_time = importlib.import_module("load_time")
    monkeypatch.setattr(load_time, "_LOADS", ["first"])
    load_time.measure(Program(plans.affine()), {"x": plans.sample()})
    _, _, *rows, verdict = capsys.readouterr().out.splitlines()
    times = {step: float(ms) for step, ms in (row.rsplit(None, 1) for row in rows if row[0] != "(")}
    assert times.pop("total") == pytest.approx(sum(times.values()), abs=0.05)
    assert {"imports", "checksum and header", "module load", "upload", "first run"} <= times.keys()
    assert verdict.endswith("0.0e+00")
