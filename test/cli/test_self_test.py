"""`stridewise check`, on the simulator and through the HIP double."""

import contextlib
import io
import os
from pathlib import Path
from unittest import mock

import pytest

from hip_double.harness import under_double
from stridewise import api
from stridewise.cli import main
from stridewise.codegen import kernel
from stridewise.codegen.templates.gemm import kernel as gemm
from stridewise.dialects import module as modules
from stridewise.errors import Error
from stridewise.frontends.graph import module_of
from stridewise.passes.pipeline import run_passes
from stridewise.runtime.gpu import GpuDevice
from stridewise.targets.chips import find_target
from stridewise.tools.self_test.layers import LAYERS


def check(*words):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as out:
        status = main.main(["check", *map(str, words)])
    return status, out.buffer.getvalue().decode()


@under_double
def test_a_sound_gpu_passes(double, tmp_path):
    """test_help.py runs every check, on the simulator's faster mode."""
    status, report = check(
        "gemm-i8", "attention-f16", "replay-run", "replay-bind", "-o", tmp_path / "report.md"
    )
    assert status == 0, report
    assert "hip:0, gfx942, 304 compute units" in report and "HIP 6.3.42134" in report
    assert report.count("| ok |") == 4
    assert double.calls.count("hipGraphLaunch") == 19 + 20
    assert (tmp_path / "report.md").read_text() == report


@pytest.mark.parametrize("name", ["replay-run", "replay-bind"])
@under_double
def test_a_replay_that_reads_stale_inputs_is_caught(double, name):
    with mock.patch("stridewise.runtime.gpu._GpuModule._build_graph", return_value=lambda stream: None):
        status, report = check("scan", name)
    assert status == 1
    assert f"FAILED: {name}." in report and "set STRIDEWISE_GRAPHS=0" in report


@under_double
def test_a_driver_failure_does_not_stop_the_later_checks(double):
    with mock.patch.object(GpuDevice, "load", side_effect=Error("no\nbinary")):
        status, report = check("scan", "softmax")
    assert status == 1
    assert report.count("FAILED: no binary |") == 2 and "STRIDEWISE_GRAPHS" not in report


@under_double
def test_the_simulator_never_stands_in_for_a_gpu(double):
    double.pretend(devices=0)
    assert check() == (1, "")
    os.environ["STRIDEWISE_DEVICE"] = "sim"
    status, report = check("scan", "replay-bind", "--target", "gfx1100")
    assert status == 0 and "with gfx1100 kernels on the CPU; no GPU was tested" in report


def test_an_unknown_check_is_wrong_usage(stridewise):
    outcome = stridewise("check", "gemm")
    assert outcome.status == 2 and "gemm-f16" in outcome.err
    assert not list(Path().iterdir())


def test_the_layers_reach_every_template():
    with contextlib.ExitStack() as stack:
        templates = {
            name: stack.enter_context(mock.patch.object(module, name, wraps=getattr(module, name)))
            for module in (kernel, gemm)
            for name in dir(module)
            if name.startswith("emit_")
            if (module, name) != (gemm, "emit_gemm")
        }
        for name, layer in LAYERS.items():
            module = module_of(layer.graph())
            run_passes(module, api.pipeline())
            chips = ("gfx942", "sm_90") if "gemm" in name or "conv" in name else ("gfx942",)
            for chip in ("gfx950",) if "scaled" in name else chips:
                for function in modules.functions(module):
                    if function != modules.main_graph(module):
                        kernel.compile_kernel(function, find_target(chip), "gpu")
    assert [name for name, template in templates.items() if not template.called] == []
