"""The parts of benchmarks/layers.py that need no GPU."""

import importlib
import itertools
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# What the first layers of seed 0 still suffer from. Take a line out when its cause is fixed.
KNOWN_HAZARDS = {
    ("f16 pixel shuffle of 32×12×487×487 by 2, after a 1×1 conv", "narrow loads"),
    ("f16 pixel shuffle of 32×12×487×487 by 2, after a 1×1 conv", "narrow stores"),
}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_drawn_layers_have_no_new_hazard_on_amd_chips(tmp_path):
    pytest.importorskip("onnxscript")
    pytest.importorskip("torch")
    words = ["--count", "7", "--jobs", "1", "--survey", "gfx942", "gfx1100", "--json"]
    subprocess.run([sys.executable, BENCHMARKS / "layers.py", *words, tmp_path / "rows.json"], check=True)
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert len(rows) == 7
    assert {(row["title"], x["kind"]) for row in rows for x in row["hazards"]} <= KNOWN_HAZARDS


def test_a_seed_decides_the_layers_whatever_the_families(load):
    pytest.importorskip("torch")
    draws = load("layer_draws")

    def titles(seed, count, *families):
        return [(x.family, x.title) for x in itertools.islice(draws.drawn(seed, families), count)]

    layers = titles(1, 49)
    assert {family for family, _ in layers} == set(draws.FAMILIES)
    assert [each for each in layers if each[0] == "norm"] == titles(1, 5, "norm") != titles(2, 5, "norm")


def test_a_worker_that_dies_or_hangs_loses_only_its_own_item(load):
    def step(item):
        if item == "dies":
            os._exit(3)
        time.sleep(600 * (item == "hangs"))
        return {"half": item / 2}

    records = dict(load("steps").in_workers(step, [2, "dies", "raises", "hangs", 4], 1, 2, math.inf))
    assert (records[2], records[4]) == ({"half": 1}, {"half": 2})
    assert records["dies"] == {"failure": "its process ended with status 3"}
    assert records["raises"]["failure"].startswith("TypeError")
    assert records["hangs"]["failure"].startswith("no result after")


def test_the_worst_comes_first_and_a_failure_counts_as_slow(load):
    def row(title, us, **more):
        timed = {"us": us, "peers": {"eager": 9.0, "Inductor": 4.0}, "roofline_us": 1.0}
        about = {"machine": "M", "target": "T", "family": "norm", "is_fixed": False}
        return {"title": title, "launches": [["kernel", 3, 64]]} | timed | about | more

    rows = [row("fast", 1.0), row("slow", 16.0), row("wrong", 0.1, failure="two runs differ")]
    lines = [" ".join(line.split()) for line in load("layer_table").report(rows).splitlines()]
    assert lines[3:6] == ["0.25 16.0 4.0 1.0 1 slow", "kernel: 3 × 64 threads", "4.00 1.0 4.0 1.0 1 fast"]
    assert lines[-2:] == ["all drawn 2 1 1.00 33% 1 0.25 25%", "FAILED wrong: two runs differ"]
