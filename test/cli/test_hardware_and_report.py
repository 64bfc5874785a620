"""`targets`, `devices` and `compile --report`."""

import contextlib
import io
import os
import re

import pytest
from onnx import TensorProto, helper, save

import stridewise as sw
from hip_double.harness import under_double
from stridewise import api
from stridewise.cli import main
from stridewise.targets.chips import TARGETS


@pytest.fixture
def model():
    a, b, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT16, (2048, 2048)) for name in "aby")
    graph = helper.make_graph([helper.make_node("MatMul", ["a", "b"], ["y"])], "product", [a, b], [y])
    save(helper.make_model(graph), "model.onnx")
    return "model.onnx"


def cells(table):
    return [re.split(r"  +", line.strip()) for line in table.splitlines()]


def test_targets_names_each_chips_instructions(stridewise):
    rows = {name: rest for name, *rest in cells(stridewise("targets").out)[1:]}
    assert list(rows) == list(TARGETS)
    assert rows["gfx1030"] == ["32", "64 KiB", "40", "packed dot", *["multiply-add"] * 3, "packed dot"]


def test_devices_always_lists_the_simulator(stridewise):
    outcome = stridewise("devices")
    assert (outcome.status, cells(outcome.out)[-1][0]) == (0, "sim")


@under_double
def test_devices_lists_each_gpu(double):
    double.pretend(chip="gfx90a:sramecc+:xnack-", devices=2, compute_units=110)
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as out:
        assert main.main(["devices"]) == 0
    rows = cells(out.buffer.getvalue().decode())
    assert rows[1:3] == [[f"hip:{n}", "gfx90a", "110", "HIP test double"] for n in range(2)]


@under_double
def test_only_a_gpu_of_the_targets_chip_gives_its_size(double):
    double.pretend(chip="gfx1100", compute_units=42)
    assert [api.choose_target(name).compute_units for name in (None, "gfx1100", "gfx1101")] == [42, 42, 30]
    os.environ["STRIDEWISE_DEVICE"] = "sim"
    assert api.choose_target("gfx1100").compute_units == 48


def test_the_report_gives_resources_work_and_the_main_loop(stridewise, model):
    outcome = stridewise("compile", model, "--report", "-o", "model.swx")
    rows = dict(row for row in cells(outcome.out) if len(row) == 2)
    assert rows["FLOPs"] == f"{2 * 2048**3:,}"
    assert rows["bytes"] == f"{4 * 2048**2:,} read, {2 * 2048**2:,} written"
    assert re.fullmatch(r"\d+ v_mfma_f32_16x16x16_f16", rows["matrix"])
    assert {"registers", "LDS", "scratch", "occupancy"} <= set(rows)
    assert "bank conflicts" not in rows
    assert sw.load("model.swx").launches[0].kernel in outcome.out


def test_counting_accesses_adds_to_the_report(stridewise, model):
    outcome = stridewise("compile", model, "--target", "gfx1201", "--count-accesses")
    assert re.search(r"bank conflicts +0 cycles in [1-9]", outcome.out)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [("--target sm_90", 1, "only AMD"), ("--emit asm", 2, "cannot be combined"), ("-o -", 2, "stdout")],
)
def test_what_cannot_be_reported(stridewise, model, flags, status, cause):
    outcome = stridewise("compile", model, "--report", *flags.split())
    assert (outcome.status, outcome.out) == (status, "")
    assert cause in outcome.err
