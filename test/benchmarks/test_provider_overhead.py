"""benchmarks/provider_overhead.py, on the simulator."""

import importlib
from pathlib import Path

import onnx
import pytest

from helpers.onnx_models import normal, parse_model


def test_it_times_both_ways_and_compares_their_results(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    onnx.save(parse_model("(float[3] x) => (float[3] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    measure = importlib.import_module("provider_overhead").measure
    measure(tmp_path / "m.onnx", {"x": normal(3)}, {"device": "sim"}, 20)
    verdict, *rows = capsys.readouterr().out.splitlines()
    times = {row.split()[0]: float(row.split()[1]) for row in rows}
    assert verdict.endswith("0.0e+00") and times["session"] > 0
    assert times["difference"] == pytest.approx(times["provider"] - times["session"], abs=0.2)
