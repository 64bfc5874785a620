"""Attention between codes is one kernel, with the weights that the model's own quantiser would give."""

import random

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import normal
from helpers.onnx_models import parse_model
from helpers.quantized_models import codes, quantized_statically
from helpers.schedules import choosing
from stridewise.support import dtypes
from stridewise.tools.verification import reference_outputs, relative_error

CHIPS = ["gfx942", "gfx950", "gfx90a", "gfx908", "gfx1201", "gfx1100", "gfx1030", "gfx900"]


def dequantized(g, x, scale, zero=0):
    return (g.cast(x, "f32") - zero) * scale


def requantized(g, x, name, scale, zero=0):
    if name.startswith("f8"):
        most = dtypes.largest_finite(dtypes.BY_NAME[name])
        return dequantized(g, g.cast(g.minimum(g.maximum(x / scale, -most), most), name), scale)
    least, most = dtypes.integer_range(dtypes.BY_NAME[name])
    return dequantized(
        g, g.cast(g.minimum(g.maximum(g.rint(x / scale) + zero, least), most), name), scale, zero
    )


def attention(name, weigh):
    scale, zero = {"i8": (0.01, -3), "u8": (0.01, 131)}.get(name, (0.7, 0))

    def function(g, q, k, v, mask):
        q, k, v = (dequantized(g, x, scale, zero) for x in (q, k, v))
        scores = g.where(mask, q @ g.transpose(k, (0, 2, 1)) * 0.25, -1e4)
        return weigh(g, g.softmax(scores)) @ v

    return function


def assert_nearly_all_rows_equal(got, want):
    """A weight within f32's rounding of a tie may take the next code."""
    errors = np.abs(got - want).max(-1) / np.abs(want).max()
    assert (errors > 1e-5).mean() < 0.02 and errors.max() < 0.05


def operands(name, queries, keys, head):
    shapes = (2, queries, head), (2, keys, head), (2, keys, head)
    return *(codes(shape, name, n) for n, shape in enumerate(shapes)), normal((2, 1, keys)) > -1


@pytest.mark.parametrize("seed", range(16))
def test_any_shape_chip_and_schedule(seed):
    choose = random.Random(seed).choice
    name, zero = choose([("i8", -128), ("i8", 0), ("u8", 0), ("f8e4m3fn", 0)])
    function = attention(name, lambda g, p: requantized(g, p, name, 1 / 300, zero))
    arrays = operands(name, choose([33, 70, 130]), choose([9, 64, 150, 300]), choose([24, 32, 64, 128]))
    g, feeds = checks.build(function, *arrays)
    with choosing(choose):
        target = CHIPS[seed % len(CHIPS)] if checks.TARGET == "gfx942" else checks.TARGET
        program, (got,) = checks.compile_and_run(g, feeds, target=target)
    assert [launch.kernel.partition("_")[0] for launch in program.launches] == ["attention"]
    assert_nearly_all_rows_equal(got, *checks.interpret(g, feeds))


@pytest.mark.parametrize(
    ("weigh", "is_fused"),
    [
        (lambda g, p: p, True),
        (lambda g, p: requantized(g, requantized(g, p, "u8", 1 / 255), "u8", 1 / 400), True),
        (lambda g, p: requantized(g, p + 0.02, "u8", 1 / 255), False),
        (lambda g, p: requantized(g, p * np.linspace(1, 2, 70, dtype="f"), "u8", 1 / 255), False),
    ],
    ids=["not quantised", "twice", "zero is not kept", "each key has a factor"],
)
def test_other_weights(weigh, is_fused):
    g, feeds = checks.build(attention("i8", weigh), *operands("i8", 50, 70, 32))
    program, (got,) = checks.compile_and_run(g, feeds)
    assert (len(program.launches) == 1) == is_fused
    assert_nearly_all_rows_equal(got, *checks.interpret(g, feeds))


def test_changing_lengths():
    function, length = attention("u8", lambda g, p: requantized(g, p, "u8", 1 / 255)), sw.Dim("n", 1, 200)
    g = sw.Graph()
    inputs = [g.input(f"x{n}", (2, length, 32), "u8") for n in range(3)]
    g.output("y", function(g, *inputs, g.input("x3", (2, 1, length), "bool")))
    program = sw.compile(g, target=checks.TARGET)
    for n in (1, 64, 131):
        fixed, feeds = checks.build(function, *operands("u8", n, n, 32))
        got = program.run(feeds, device=checks.DEVICE)["y"]
        assert_nearly_all_rows_equal(got, *checks.interpret(fixed, feeds))


def encoder_layer():
    def head(name, order):
        return f"""{name}0 = MatMul(x, w{name}) {name}1 = Add({name}0, b{name})
            {name}2 = Reshape({name}1, heads) {name} = Transpose<perm = [{order}]>({name}2)"""

    text = f"""(float[1, 40, 64] x, float[1, 1, 1, 40] mask) => (float[1, 40, 64] y) {{
        {head("q", "0, 2, 1, 3")} {head("k", "0, 2, 3, 1")} {head("v", "0, 2, 1, 3")}
        qs = Mul(q, scale) s = MatMul(qs, k) t = Add(s, mask) p = Softmax(t) m = MatMul(p, v)
        n = Transpose<perm = [0, 2, 1, 3]>(m) o = Reshape(n, whole) r = MatMul(o, wo) u = Add(r, x)
        y = LayerNormalization(u, gain) }}"""
    weights = {f"w{name}": normal((64, 64), seed=n) / 8 for n, name in enumerate("qkvo")}
    weights |= {f"b{name}": normal(64, seed=n) / 4 for n, name in enumerate("qkv")}
    weights |= {"scale": np.float32(0.25), "gain": normal(64)}
    return parse_model(
        text, 21, weights | {"heads": np.int64([1, 40, 2, 32]), "whole": np.int64([1, 40, 64])}
    )


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("only", [None, ["MatMul"]], ids=["all", "matmuls"])
def test_a_layer_from_onnx_runtimes_quantiser_fuses_as_a_float_one(form, only, tmp_path):
    from onnxruntime.quantization import QuantFormat, QuantType

    feeds = {"x": normal((1, 40, 64), seed=7), "mask": np.float32(normal((1, 1, 1, 40)) < -1) * -8}
    options = {"quant_format": QuantFormat[form], "activation_type": QuantType.QUInt8, "reduce_range": True}
    path = quantized_statically(
        encoder_layer(), tmp_path / "q.onnx", feeds, op_types_to_quantize=only, **options
    )
    program, (got,) = checks.compile_and_run(path, feeds)
    # One quantises the input. Then come Q, K and V together, attention, its projection and the norm.
    assert len(program.launches) == 5
    want = reference_outputs(path, feeds)["y"]
    assert relative_error(got, want) < 0.2 * relative_error(
        want, reference_outputs(encoder_layer(), feeds)["y"]
    )
