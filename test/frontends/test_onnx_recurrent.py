"""RNN, GRU and LSTM against ONNX Runtime, and what each step costs."""

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.node_models import Draws, Fixed, node_model, run_kernels
from helpers.onnx_models import assert_same, interpret
from stridewise.tools.verification import reference_outputs

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op_type, steps=5, batch=3, size=4, lengths=None, full=True, dtype=np.float32, **attributes):
    draw, width = Draws(dtype), GATES[op_type] * size
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    inputs = [draw(steps, batch, 6), *(Fixed(draw(directions, width, n, scale=0.5)) for n in (6, size))]
    if full:
        lengths = None if lengths is None else np.array(lengths, np.int32)
        inputs += [Fixed(draw(directions, 2 * width)), lengths, draw(directions, batch, size)]
        if op_type == "LSTM":
            inputs += [draw(directions, batch, size), Fixed(draw(directions, 3 * size))]
    return node_model(op_type, *inputs, outputs=2 + (op_type == "LSTM"), hidden_size=size, **attributes)


def check(model, feeds, run=interpret, **tolerances):
    assert_same(run(model, feeds), reference_outputs(model, feeds), **tolerances)


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("options", [{"full": False}, {}, {"lengths": [2, 5, 0]}, {"clip": 0.6}], ids=str)
def test_directions_lengths_and_clipping(op_type, direction, options):
    check(*layer(op_type, direction=direction, **options))


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1, "clip": 0.9}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu", "Softsign"]}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "Elu", "Sigmoid", "ScaledTanh"],
                "activation_alpha": [0.3, 0.7, 1.5],
                "activation_beta": [0.4, 0.6],
            },
        ),
        (
            "LSTM",
            {
                "activations": ["Sigmoid", "LeakyRelu", "Affine", "Sigmoid", "ThresholdedRelu", "Softplus"],
                "activation_alpha": [0.3, 0.7, 0.1],
                "activation_beta": [0.2],
            },
        ),
    ],
)
def test_attributes(op_type, attributes):
    check(*layer(op_type, direction="bidirectional", **attributes))


@pytest.mark.parametrize("op_type", GATES)
def test_the_batch_may_come_first(op_type):
    model, feeds = layer(op_type, direction="bidirectional")
    want = reference_outputs(model, feeds)
    model, _ = layer(op_type, direction="bidirectional", layout=1)
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    got = interpret(model, {name: x.swapaxes(0, 1) for name, x in feeds.items()})
    assert_same(got, {name: np.moveaxis(y, -2, 0) for name, y in want.items()})


@pytest.mark.parametrize("op_type", GATES)
def test_kernels_of_unrolled_steps(op_type):
    check(*layer(op_type, steps=3, direction="bidirectional", lengths=[1, 3, 2]), run_kernels)


def test_f16_keeps_its_types():
    check(*layer("LSTM", dtype=np.float16), atol=4e-3)


@pytest.mark.parametrize(
    ("op_type", "attributes", "launches"),
    [("RNN", {}, 1), ("GRU", {"linear_before_reset": 1}, 1), ("GRU", {}, 2), ("LSTM", {}, 1)],
)
def test_steps_share_their_kernels(op_type, attributes, launches):
    model, _ = layer(op_type, 32, 1, 258, lengths=[9], direction="bidirectional", **attributes)
    program = sw.compile(model, target="gfx942")
    assert 32 * launches < len(program.launches) <= 32 * launches + 6
    assert len({launch.kernel for launch in program.launches}) <= 12


def test_weights_of_the_wrong_shape_are_refused():
    model, _ = layer("GRU")
    model.graph.node[0].op_type = "LSTM"
    with pytest.raises(sw.Error, match=r'"W" must have shape \(1, 16, 6\)'):
        sw.compile(model, target="gfx942")


def test_steps_share_their_kernels_under_precision():
    model, feeds = layer("LSTM", steps=16, batch=264, size=32, full=False)
    program = sw.compile(model, target=checks.TARGET, precision="f16")
    assert len({launch.kernel for launch in program.launches}) <= 6
    assert_same(program.run(feeds, device=checks.DEVICE), reference_outputs(model, feeds), atol=2e-2)
