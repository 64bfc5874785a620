"""Small recurrent layers, whose steps are all in one kernel, against ONNX Runtime."""

import dataclasses

import numpy as np
import pytest

import stridewise as sw
from frontends.test_onnx_changing_steps import changing_layer
from frontends.test_onnx_recurrent import layer
from helpers import checks, reports, schedules
from helpers.node_models import Draws, Fixed, node_model
from helpers.onnx_models import assert_same, parse_model
from stridewise import api
from stridewise.cli import stages
from stridewise.tools.debugging import check_each_kernel
from stridewise.tools.report.assembly import read_resources
from stridewise.tools.verification import reference_outputs


def recurrences(program):
    return sum(launch.kernel.startswith("recurrence") for launch in program.launches)


def check(model, feeds, *, kernels=1, atol=1e-5, **options):
    program = sw.compile(model, **{"target": checks.TARGET} | options)
    assert recurrences(program) == kernels
    assert_same(program.run(feeds, device=checks.DEVICE), reference_outputs(model, feeds), atol=atol)
    return program


def wide_lstm(units, dtype=np.float32):
    """Its weights are scaled so that errors do not grow from step to step."""
    draw = Draws(dtype)
    weights = (Fixed(draw(1, 4 * units, n, scale=n**-0.5)) for n in (6, units))
    return node_model("LSTM", draw(5, 2, 6), *weights, outputs=3, hidden_size=units)


@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("RNN", {"direction": "reverse", "full": False, "activations": ["Relu"]}),
        ("RNN", {"direction": "bidirectional", "activations": ["Tanh", "Softsign"]}),
        ("GRU", {"direction": "bidirectional", "linear_before_reset": 1, "lengths": [1, 5, 0], "size": 19}),
        ("LSTM", {"direction": "bidirectional", "lengths": [2, 5, 4], "clip": 0.8, "size": 13}),
        ("LSTM", {"input_forget": 1, "size": 16}),
    ],
)
def test_cells(op_type, options):
    assert len(check(*layer(op_type, **options)).launches) <= 4


def test_a_cell_with_two_products_takes_its_steps_one_by_one():
    check(*layer("GRU"), kernels=0)


@pytest.mark.parametrize(("resident", "staged"), [(4, 0), (1, 2), (0, 3), (0, 0)])
def test_weights_in_registers_in_shared_memory_and_in_neither(resident, staged):
    with schedules.choosing(
        lambda ranked: (
            dataclasses.replace(ranked[0], resident=resident, staged=staged)
            if schedules.kind(ranked[0]) == "cells"
            else ranked[0]
        )
    ):
        check(*wide_lstm(64))


def test_f16_states_are_not_rounded_between_steps():
    check(*wide_lstm(104, np.float16), atol=1e-3)


def test_precision_leaves_the_steps_in_f32():
    program = check(*wide_lstm(48), precision="f16", atol=2e-3)
    (steps,) = (launch for launch in program.launches if launch.kernel.startswith("recurrence"))
    assert checks.written(steps)[0].dtype == np.float32


@pytest.mark.parametrize("chip", ["gfx906", "gfx942", "gfx1100"])
def test_the_largest_layer_does_not_spill(chip):
    assemblies = reports.assemblies(wide_lstm(128)[0], chip)
    assert any("recurrence" in text for text in assemblies)
    assert not any(read_resources(text).spills for text in assemblies)


def test_one_program_serves_any_length_and_batch():
    model, all_feeds = changing_layer("LSTM", direction="bidirectional", with_lengths=True)
    program = sw.compile(model, target=checks.TARGET, dims={"length": (0, 512), "batch": (1, 64)})
    assert recurrences(program) == 1
    for feeds in all_feeds:
        assert_same(program.run(feeds, device=checks.DEVICE), reference_outputs(model, feeds))
    no_steps = all_feeds[1] | {"x0": all_feeds[1]["x0"][:0], "x4": np.zeros(3, np.int32)}
    hidden, *last = program.run(no_steps, device=checks.DEVICE).values()
    assert hidden.shape == (0, 2, 3, 4) and not np.any(last)


SCAN = """
(float[length, 2, 10] x, float[2, 5] first, float[5, 10] w) => (float[2, 5] last, float[length, 2, 5] all) {
    last, all = Scan<num_scan_inputs = 1, body = step (float[2, 5] h, float[2, 10] row) => (next, shown) {
        product = MatMul(h, w)
        sums = Add(product, row)
        a, b = Split<axis = 1, num_outputs = 2>(sums)
        gate = Sigmoid(a)
        squashed = %s(b)
        next = Mul(gate, squashed)
        shown = Identity(%s)
    }>(first, x)
}
"""


@pytest.mark.parametrize(
    ("activation", "shown", "kernels"), [("Tanh", "next", 1), ("Softmax", "next", 0), ("Tanh", "gate", 0)]
)
def test_a_scan_is_one_kernel_if_its_cell_is_pointwise_and_shows_a_state(activation, shown, kernels):
    draw = Draws()
    feeds = {"x": draw(6, 2, 10), "first": draw(2, 5), "w": draw(5, 10)}
    check(parse_model(SCAN % (activation, shown)), feeds, kernels=kernels, dims={"length": (0, 100)})


def test_steps_that_nothing_collects_take_no_memory():
    draw = Draws()
    text = (SCAN % ("Tanh", "next")).replace(", float[length, 2, 5] all)", ")")
    program = sw.compile(model := parse_model(text), target=checks.TARGET, dims={"length": (0, 100)})
    assert recurrences(program) == 1 and [x.shape for x in checks.written(*program.launches)] == [
        (1, 1, 2, 5)
    ]
    feeds = {"x": draw(6, 2, 10), "first": draw(2, 5), "w": draw(5, 10)}
    assert_same(program.run(feeds, device=checks.DEVICE), reference_outputs(model, feeds))
    last = program.run(feeds | {"x": feeds["x"][:0]}, device=checks.DEVICE)["last"]
    np.testing.assert_array_equal(last, feeds["first"])


def test_a_constant_layer_is_known_when_importing():
    draw = Draws()
    model = parse_model(
        """(float[3, 4] x) => (float[3, 4] y) <int64 zero = {0}> {
        all, last = RNN<hidden_size = 2>(steps, w, r) peak = ReduceMax<keepdims = 0>(last)
        whole = Cast<to = 7>(peak) axis = Mul(whole, zero) y = CumSum(x, axis) }""",
        initializers={"steps": draw(6, 1, 3), "w": draw(1, 2, 3), "r": draw(1, 2, 2)},
    )
    check(model, {"x": draw(3, 4)}, kernels=0)


def test_fused_ir_compiles_again(tmp_path):
    model, feeds = layer("LSTM", direction="bidirectional")
    (path := tmp_path / "fused.mlir").write_text(str(stages.module_at("fused", model, target=checks.TARGET)))
    program = sw.compile(path, target=checks.TARGET)
    assert recurrences(program) == 1
    assert_same(program.run(feeds, device=checks.DEVICE), reference_outputs(model, feeds))


def test_the_kernel_agrees_with_the_interpreter():
    model, feeds = layer("GRU", linear_before_reset=1, lengths=[5, 2, 3])
    module = stages.module_at("fused", model, target=checks.TARGET)
    found = list(check_each_kernel(module, api.choose_target(checks.TARGET), feeds, checks.DEVICE))
    assert all(each.agrees for each in found)
    assert sum("recurrence" in each.subject for each in found) == 1
