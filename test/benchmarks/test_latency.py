"""The parts of benchmarks/latency.py that need neither a GPU nor PyTorch."""

import importlib
import json
import sys
from pathlib import Path

import pytest


@pytest.fixture
def latency(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for name in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        monkeypatch.setenv(name, "1")

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["latency.py", *map(str, words)])
        return importlib.import_module("latency").main(), capsys.readouterr().out

    return run


def row(case, runner, ms, **more):
    return {"case": case, "group": "batch-1", "runner": runner, "ms": ms} | more


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ({"ms": 1.02}, "+2.0%"),
        ({"ms": 0.5}, "faster"),
        ({"ms": 1.2}, "REGRESSION"),
        ({"failure": "wrong"}, "REGRESSION"),
    ],
)
def test_a_slower_or_failing_case_is_a_regression(latency, tmp_path, new, verdict):
    files = tmp_path / "old.json", tmp_path / "new.json"
    for file, changes in zip(files, ({}, new)):
        file.write_text(json.dumps([row("bert", "stridewise", 1.0) | changes]))
    status, text = latency("--compare", *files)
    assert (status, text.split()[-1]) == (verdict == "REGRESSION", verdict)


def test_ratios_take_the_best_peer_and_leave_out_wrong_results(latency):
    rows = [row(case, "stridewise", 1.0) for case in "ab"] + [row("c", "stridewise", 0.1, failure="wrong")]
    rows += [row(case, "eager", 8.0) for case in "abc"] + [row("a", "graph", 2.0)]
    text = importlib.import_module("results").summary(rows)
    assert "geometric mean 4.00 over 2 of 3 cases, worst 2.00 (a)" in text
    assert "FAILED c, stridewise: wrong" in text


def test_our_backend_has_a_table_of_its_own_and_is_no_peer(latency):
    rows = [
        row("a", "stridewise", 1.0, gpu_ms=0.9),
        row("a", "freeze", 1.2, gpu_ms=0.95),
        row("a", "Inductor", 3),
    ]
    lines = importlib.import_module("results").summary(rows).splitlines()
    assert lines[-2].split() == ["a", "0.900", "0.950", "1.200", "3.000"]
    assert "geometric mean 3.00" in lines[-1]


def test_every_case_that_cannot_prepare_gets_a_row(latency, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('no PyTorch')")
    monkeypatch.syspath_prepend(tmp_path)
    status, _ = latency("softmax", "small", "--json", tmp_path / "rows.json")
    failures = {row["case"]: row["failure"] for row in json.loads((tmp_path / "rows.json").read_text())}
    assert (status, failures) == (1, dict.fromkeys(("minilm", "softmax"), "ImportError: no PyTorch"))
