"""The layers that scripts/check-gpu gives to ROCm's libraries, on PyTorch's CPU and on our MIGraphX API."""

import importlib
import sys
import types
from pathlib import Path

import pytest

import stridewise as sw
import stridewise.migraphx
from stridewise.tools.self_test.layers import attention, conv, layer
from stridewise.tools.verification import relative_error

LAYERS = {
    "matmul": layer(sw.Graph.matmul, "f32", (5, 7), (7, 3)),
    "conv": layer(conv, "f16", (2, 5, 6, 4), (8, 3, 3, 4)),
    "attention": layer(attention, "f16", (2, 5, 8), (2, 7, 8), (2, 7, 8)),
}


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setenv("STRIDEWISE_DEVICE", "sim")
    return importlib.import_module


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("peer", ["PyTorch", "MIGraphX"])
def test_a_peer_computes_the_same_layer(benchmarks, peer, name):
    peers, arrays = benchmarks("peers"), list(LAYERS[name].feeds().values())
    if peer == "PyTorch":
        prepared = peers.in_pytorch(pytest.importorskip("torch"), name, arrays, "cpu")
    else:
        prepared = peers.in_migraphx(stridewise.migraphx, name, arrays)
    result = prepared.enqueue()
    prepared.wait()
    assert relative_error(prepared.download(result), LAYERS[name].expected()) < LAYERS[name].tolerance


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("from stridewise.migraphx import *", {"seconds", "version", "error"}),
        ("import a_missing_dependency", {"failure"}),
        # As the folder of this name in ROCm's `lib`.
        ("", set()),
    ],
)
def test_a_peer_runs_in_a_process_of_its_own(benchmarks, tmp_path, monkeypatch, source, keys):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "migraphx.py").write_text(source)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    small = LAYERS["matmul"]
    workload = benchmarks("workloads").Workload(None, small.feeds(), {"y": small.expected()}, 1e-5, "matmul")
    assert set(benchmarks("check_gpu").benchmark_peer("MIGraphX", workload, 0, [sys.executable])) == keys


def test_the_report_gives_a_speed_only_where_both_are_right(benchmarks, monkeypatch):
    check_gpu, lines = benchmarks("check_gpu"), []
    right = {"seconds": 3e-3, "error": 1e-4, "version": "1.0"}
    others = {"A": right, "B": right | {"failure": "the error is large"}, "C": {}}
    monkeypatch.setattr(check_gpu, "in_process", lambda *_: {"seconds": 2e-3, "error": 0, "peers": others})
    assert check_gpu.report_benchmarks(types.SimpleNamespace(index=0), ["conv"], [], lines.append)
    assert lines[-3:] == [
        "| conv | A 1.0 | 3.0000 | 1.0e-04 | 1.50 |",
        "| conv | B 1.0 | 3.0000 | 1.0e-04 | the error is large |",
        "| conv | C | - | - | not installed |",
    ]
