"""`stridewise perf`, `--tune` and the progress bar."""

import contextlib
import io
import json
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import stridewise as sw
from hip_double.harness import under_double
from stridewise.cli import main
from stridewise.runtime import stopwatch
from stridewise.runtime.program import plan_of
from stridewise.support import progress
from stridewise.tools import performance
from stridewise.tools import roofline as arithmetic

MATMUL_BYTES, MATMUL_FLOPS = 2 * (16 * 32 + 32 * 48 + 16 * 48), 2 * 16 * 32 * 48


@pytest.fixture
def model(tmp_path):
    g = sw.Graph()
    y = g.input("x", (16, 32), "f16") @ np.random.default_rng(0).standard_normal((32, 48)).astype("f2")
    g.output("y", y)
    g.output("z", g.softmax(y))
    path = tmp_path / "model.mlir"
    path.write_text(str(g))
    return str(path)


def perf_on_the_double(*words):
    stdout = io.TextIOWrapper(io.BytesIO())
    with (
        contextlib.redirect_stdout(stdout),
        mock.patch.object(arithmetic, "GEMM_SIZE", 32),
        mock.patch.object(stopwatch, "_MOST_REPEATS", 2),
        mock.patch.multiple(performance, COPY_BYTES=1 << 16, _SECONDS=0),
    ):
        assert main.main(["perf", *words]) == 0
    return stdout.buffer.getvalue().decode()


@under_double
def test_each_kernel_is_set_against_the_lower_ceiling(double, model):
    found = json.loads(perf_on_the_double(model, "--json"))
    assert (found["device"], found["simulated"]) == ("hip:0", False)
    assert list(found["latency_ms"].values()) == sorted(found["latency_ms"].values())
    softmax, matmul = sorted(found["kernels"], key=lambda kernel: kernel["flops"])
    assert (matmul["bytes"], matmul["flops"], softmax["bound"]) == (MATMUL_BYTES, MATMUL_FLOPS, "memory")
    floors = (
        MATMUL_BYTES / found["copy_bytes_per_second"],
        MATMUL_FLOPS / found["gemm_flops_per_second"]["f16"],
    )
    assert matmul["roofline_us"] == pytest.approx(max(floors) * 1e6)


@under_double
def test_a_saved_program_has_no_flops(double, model):
    saved = Path(model).with_suffix(".swx")
    sw.compile(model).save(saved)
    text = perf_on_the_double(str(saved))
    assert all(words in text for words in ("hip:0", "p99", "runs/s", "count only bytes", "roofline µs"))
    assert "TFLOP/s" not in text


def test_the_simulator_gives_work_and_no_times(stridewise, model):
    text = stridewise("perf", model).out
    assert all(words in text for words in ("the simulator", "not measured", f"{MATMUL_FLOPS:,}"))
    found = json.loads(stridewise("perf", model, "--json").out)
    assert (found["simulated"], found["latency_ms"], found["runs_per_second"]) == (True, None, None)
    assert [kernel["time_us"] for kernel in found["kernels"]] == [None, None]


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_gather_counts_the_rows_that_it_takes_at_each_size(stridewise, is_saved):
    g = sw.Graph()
    g.output(
        "y", g.gather(g.input("table", (100, 64)), g.input("rows", (sw.Dim("n", 1, 500),), "i64"), axis=0)
    )
    Path("m.mlir").write_text(str(g))
    if is_saved:
        stridewise("compile", "m.mlir", "-o", "m.swx")
    found = json.loads(stridewise("perf", "m.swx" if is_saved else "m.mlir", "--at", "n=3,500", "--json").out)
    assert [each["kernels"][0]["bytes"] for each in found] == [
        3 * (8 + 256 + 256),
        500 * (8 + 256) + 100 * 256,
    ]


def test_a_launch_that_does_not_say_what_it_touches_counts_its_arguments(model):
    plan = plan_of(sw.compile(model))
    silent = replace(plan, launches=tuple(replace(each, touched_bytes=0) for each in plan.launches))
    assert performance.count_work(silent, None, {})[0].bytes == MATMUL_BYTES


def test_an_input_must_fit_the_saved_program(stridewise, model):
    stridewise("compile", model, "-o", "m.swx")
    np.save("x.npy", np.ones(32, "f2"))
    outcome = stridewise("perf", "m.swx", "--input", "x=x.npy")
    assert outcome.status == 1
    assert 'input "x" has shape (32,)' in outcome.err


@pytest.mark.parametrize(
    "words", [["compile"], ["compile", "--emit=gpu"], ["verify", "--each-kernel"], ["perf"]]
)
def test_tuning_without_a_gpu_warns(stridewise, model, words):
    outcome = stridewise(*words, model, "--tune")
    assert outcome.status == 0
    assert "warning: there is no gfx942 GPU to tune on" in outcome.err


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar(stridewise, model, monkeypatch, tmp_path, is_terminal):
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    assert ("0/2" in stridewise("compile", model).err) == is_terminal


def test_the_command_runs_from_a_plain_checkout(stridewise):
    with mock.patch.object(metadata, "version", side_effect=metadata.PackageNotFoundError):
        assert stridewise("--version").out == "stridewise (not installed)\n"
