"""A short run of `scripts/fuzz`, and proof that it notices each kind of failure."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import stridewise as sw
from fuzzing import cases, fuzz, seeds


def test_mutated_files_are_accepted_or_refused():
    # A process of its own, since the cap on memory would count all that earlier tests have mapped.
    command = [sys.executable, "-m", fuzz.__name__, "--cases", "400"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    accepted, refused = map(
        int, re.fullmatch(r"400 files: (\d+) accepted, (\d+) refused\n", run.stdout).groups()
    )
    assert min(accepted, refused) > 40


def test_the_seeds_are_sound(tmp_path):
    (tmp_path / seeds.DATA_FILE).write_bytes(seeds.DATA)
    compilable, others = seeds.onnx_models()
    for model in compilable:
        (tmp_path / "seed.onnx").write_bytes(model.SerializeToString())
        assert "func.func" in seeds.mlir_text(tmp_path / "seed.onnx", fused=False)
    for model in others:
        assert sw.InferenceSession(model, device="sim").get_outputs()


def refuse(path):
    raise sw.Error("no")


def spin(path):
    while True:
        pass


def hide_a_huge_allocation(path):
    try:
        np.ones(1 << 50, np.uint8)
    except MemoryError:
        raise sw.Error("no") from None


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_each_kind_of_failure_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(fuzz, "MOST_CPU_SECONDS", 0.5)
    monkeypatch.setattr(fuzz, "MOST_BYTES", 1 << 46)
    uses = [lambda _: os.abort(), spin, lambda _: [][0], hide_a_huge_allocation, refuse, str]
    faulty = SimpleNamespace(make=lambda number: cases.Case(".onnx", b"", uses[number]))
    outcomes = [result.outcome for result in sorted(fuzz.run_cases(faulty, range(6), tmp_path, jobs=2))]
    assert outcomes == ["aborted", "hung", "raised", "ran out of memory", "refused", "accepted"]
