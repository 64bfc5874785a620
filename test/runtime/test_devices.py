"""Choosing a device on a machine with no driver. test_hip.py covers machines that have one."""

import dataclasses
import sys

import numpy as np
import pytest

from runtime import plans
from stridewise.errors import Error
from stridewise.runtime import devices, hip_library
from stridewise.runtime.cuda import ptx_runs_on
from stridewise.runtime.program import Program

INPUTS = {"x": plans.sample()}


@pytest.fixture(autouse=True)
def no_bindings(monkeypatch):
    monkeypatch.delenv("STRIDEWISE_DEVICE", raising=False)
    monkeypatch.setitem(sys.modules, "hip", None)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(devices, "_drivers", {})
    monkeypatch.setattr(devices, "_gpus", {})


@pytest.fixture
def no_hip_library(monkeypatch):
    monkeypatch.setattr(hip_library, "installed", lambda: None)


def test_no_target_is_detected():
    assert devices.detect_target() is None


def test_the_default_simulates_with_one_warning(no_hip_library):
    program = Program(plans.affine())
    with pytest.warns(RuntimeWarning, match="simulated on the CPU") as warned:
        results = [program.run(INPUTS), program.run(INPUTS), program.bind(INPUTS).run()]
    assert len(warned) == 1
    np.testing.assert_equal(results, [{"y": plans.expected(INPUTS["x"])}] * 3)


@pytest.mark.filterwarnings("error")
def test_the_argument_overrides_the_environment(no_hip_library, monkeypatch):
    monkeypatch.setenv("STRIDEWISE_DEVICE", "hip")
    program = Program(plans.affine())
    with pytest.raises(Error, match='device "hip" is not available: no HIP library'):
        program.run(INPUTS)
    np.testing.assert_array_equal(program.run(INPUTS, device="sim")["y"], plans.expected(INPUTS["x"]))


def test_a_hip_library_that_cannot_be_used_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libamdhip64.so.6").touch()
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(Error, match=r"HIP is installed \(.*libamdhip64\.so\.6\) but cannot be used"):
        Program(plans.affine()).run(INPUTS)


@pytest.mark.parametrize(
    ("device", "message"),
    [(None, r"install stridewise\[cuda\]"), ("sim", "only AMD"), ("hip", "cannot run on")],
)
def test_an_nvidia_program_needs_cuda(device, message):
    with pytest.raises(Error, match=message):
        Program(plans.affine(target="sm_90")).run(INPUTS, device=device)


def test_the_simulator_can_run_out_of_memory():
    with pytest.raises(Error, match="cannot allocate"):
        Program(dataclasses.replace(plans.affine(), arena_bytes=2**60)).run(INPUTS, device="sim")


@pytest.mark.parametrize(
    ("target", "chips"),
    [
        ("sm_90", ["sm_90", "sm_100", "sm_103", "sm_120"]),
        ("sm_90a", ["sm_90"]),
        ("sm_100f", ["sm_100", "sm_103"]),
    ],
)
def test_which_chips_run_ptx(target, chips):
    ptx = f"// A comment\n.version 8.8\n.target {target}\n".encode()
    assert [
        chip for chip in ("sm_80", "sm_90", "sm_100", "sm_103", "sm_120") if ptx_runs_on(ptx, chip)
    ] == chips
