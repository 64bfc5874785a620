"""Which GPU is compiled for and run on, and what is said when HIP finds none."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from hip_double.control import gpu
from hip_double.harness import under_double
from runtime import plans
from stridewise.errors import Error
from stridewise.runtime import amd_machine, devices
from stridewise.runtime.cuda import CudaDriver
from stridewise.runtime.program import Program
from stridewise.targets import chips

CARD = {"sys/bus/pci/devices/1/vendor": "0x1002\n", "sys/bus/pci/devices/1/class": "0x030000\n"}
ACCELERATOR = CARD | {"sys/bus/pci/devices/1/class": "0x120000\n"}
SOUND_CARD = CARD | {"sys/bus/pci/devices/1/class": "0x040300\n"}
NVIDIA_CARD = CARD | {"sys/bus/pci/devices/1/vendor": "0x10de\n"}
WORKING = CARD | {"dev/kfd": "", "dev/dri/renderD128": ""}


def machine(root, files):
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(text)
    return mock.patch.object(amd_machine, "ROOT", root)


@pytest.mark.parametrize(
    ("gpus", "chip", "device"),
    [
        ([("gfx1036", 1, True), ("gfx1100", 48, False)], "gfx1100", "hip:1"),
        # HIP may not say that it is integrated.
        ([("gfx1036", 1, False), ("gfx1100", 48, False)], "gfx1100", "hip:1"),
        # Both answer to one name under HSA_OVERRIDE_GFX_VERSION.
        ([("gfx1100", 6, True), ("gfx1100", 48, False)], "gfx1100", "hip:1"),
        ([("gfx1201", 32, False), ("gfx942", 304, False)], "gfx1201", "hip:0"),
        ([("gfx803", 36, False), ("gfx1103", 6, True)], "gfx1103", "hip:1"),
    ],
)
@under_double
def test_the_best_supported_gpu_is_compiled_for_and_run_on(double, gpus, chip, device):
    double.pretend(*(gpu(*each) for each in gpus))
    target = chips.installed_target(chips.default_name())
    assert (target.name, target.compute_units) == gpus[int(device[-1])][:2]
    assert devices.choose_for_chip(chip, None).name == device


@under_double
def test_a_program_finds_the_gpu_of_its_chip(double):
    double.pretend(gpu("gfx1100"), gpu("gfx90a"), gpu("gfx942"))
    for device in (None, "hip", "hip:2"):
        plans.check_run(Program(plans.affine()), device=device)
    with pytest.raises(Error, match="for gfx942, but hip:0 is a gfx1100;"):
        plans.check_run(Program(plans.affine()), device="hip:0")
    with (
        mock.patch.dict(os.environ, HSA_OVERRIDE_GFX_VERSION="11.0.0"),
        pytest.raises(Error, match=r'gfx90a and hip:2 is a gfx942 under HSA_OVERRIDE_GFX_VERSION="11.0.0"'),
    ):
        devices.choose_for_chip("gfx1103", None)


@under_double
def test_a_named_device_gives_its_chip_or_an_error(double):
    double.pretend(gpu("gfx1036"), gpu("gfx1100"))
    for name, chip in {"hip": "gfx1100", "hip:0": "gfx1036", "sim": "gfx942"}.items():
        os.environ["STRIDEWISE_DEVICE"] = name
        assert chips.default_name() == chip
    for name, message in {"hip:2": "there is no GPU 2", "nonsense": "^unknown device"}.items():
        with pytest.raises(Error, match=message):
            chips.default_name(name)


@pytest.mark.parametrize(
    ("units", "reported", "chiplets"), [(228, 6, 6), (80, 4, 4), (228, 0, 6), (304, 0, 8), (38, 0, 1)]
)
@under_double
def test_the_device_gives_its_chiplets(double, units, reported, chiplets):
    double.pretend(compute_units=units, chiplets=reported)
    assert chips.installed_target("gfx942").chiplets == chiplets


@pytest.mark.parametrize("files", [{}, SOUND_CARD, NVIDIA_CARD])
@under_double
def test_hip_on_a_machine_with_no_amd_gpu_simulates(double, tmp_path, files):
    double.pretend(devices=0)
    with machine(tmp_path, files), mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        assert devices.detect_target("hip") is None
        with pytest.warns(RuntimeWarning, match="has no AMD GPU. The program is simulated"):
            plans.check_run(Program(plans.affine()))


@pytest.mark.parametrize(
    ("files", "variables", "cause"),
    [
        (CARD, {}, "amdgpu driver is not loaded"),
        (ACCELERATOR | {"sys/class/kfd/kfd": ""}, {}, "--device /dev/kfd --device /dev/dri"),
        (CARD | {"dev/kfd": ""}, {}, "no render node"),
        ({"dev/dxg": ""}, {}, "under WSL"),
        ({}, {"ROCR_VISIBLE_DEVICES": ""}, 'ROCR_VISIBLE_DEVICES="" may hide the GPU'),
        (WORKING, {"CUDA_VISIBLE_DEVICES": "3"}, 'CUDA_VISIBLE_DEVICES="3" may hide the GPU'),
        (WORKING, {"HSA_OVERRIDE_GFX_VERSION": "1.2.3"}, "may name a chip that this ROCm lacks"),
        (WORKING, {}, "see rocminfo"),
    ],
)
@under_double
def test_a_gpu_that_hip_cannot_reach_is_an_error_with_its_cause(double, tmp_path, files, variables, cause):
    double.pretend(devices=0)
    with machine(tmp_path, files), mock.patch.dict(os.environ, variables):
        with pytest.raises(Error, match=f"hipErrorNoDevice.*{cause}"):
            plans.check_run(Program(plans.affine()))
        with pytest.raises(Error, match=f"{cause}.*name a target"):
            chips.default_name("hip")
        assert chips.installed_target("gfx1100").name == "gfx1100"


def test_a_device_file_that_the_user_may_not_open_is_named(tmp_path, monkeypatch):
    # Root may open anything.
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "kfd")
    with machine(tmp_path, WORKING):
        assert f"may not open /dev/kfd; join its group (id {os.getgid()}," in amd_machine.obstacle()


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_cuda_is_not_started_where_every_gpu_is_hidden(monkeypatch, hidden):
    bindings = mock.Mock()
    monkeypatch.setitem(sys.modules, "cuda.bindings", bindings)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    with pytest.raises(Error, match="CUDA_VISIBLE_DEVICES hides"):
        CudaDriver()
    bindings.driver.cuInit.assert_not_called()
