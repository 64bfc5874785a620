"""Products of block-scaled fp8 and fp4 are exact, on gfx950's scaled MFMA and on chips without one."""

import itertools
import random

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import small_integers
from helpers.onnx_models import parse_model
from helpers.reports import assemblies
from helpers.schedules import choosing
from stridewise.support import dtypes

FORMATS = ["f8e4m3fn", "f8e5m2", "f4e2m1fn"]
CHIP = "gfx950" if checks.TARGET == "gfx942" else checks.TARGET


def powers(shape, seed):
    return np.random.default_rng(seed).integers(125, 130, shape, np.uint8).view(dtypes.E8M0)


def decoded(g, codes, scales):
    rows, blocks = scales.shape
    wide = g.reshape(g.cast(codes, "f32"), (rows, blocks, -1)) * g.reshape(
        g.cast(scales, "f32"), (rows, blocks, 1)
    )
    return g.reshape(wide, codes.shape)


def linear(g, a, a_scales, b, b_scales):
    return decoded(g, a, a_scales) @ g.transpose(decoded(g, b, b_scales))


def assert_exact(function, *arrays, chip=CHIP):
    g, feeds = checks.build(function, *arrays)
    program, (got,) = checks.compile_and_run(g, feeds, target=chip)
    np.testing.assert_array_equal(got, *checks.interpret(g, feeds))
    # A long sum may be split, but no factor is decoded by a launch of its own.
    assert "matmul" in program.launches[0].kernel
    return g


def is_scaled(model, **options):
    return any("v_mfma_scale" in code for code in assemblies(model, "gfx950", **options))


@pytest.mark.parametrize(("left", "right"), list(itertools.product(FORMATS, repeat=2)))
def test_every_code_times_every_other(left, right):
    def column(name, seed):
        dtype, x = dtypes.BY_NAME[name], np.zeros((256, 128), np.uint8)
        x[:, 83] = np.arange(256) % (1 << dtypes.bit_width(dtype))
        return x.view(dtype), powers((256, 4), seed)

    assert is_scaled(assert_exact(linear, *column(left, 0), *column(right, 1)))


def operands(choose, rows, columns, depth, block):
    pairs = (
        (small_integers((n, depth), choose(FORMATS), n), powers((n, depth // block), n))
        for n in (rows, columns)
    )
    return [x for pair in pairs for x in pair]


@pytest.mark.parametrize("seed", range(16))
def test_each_block_has_its_own_scale_under_any_schedule(seed):
    choose = random.Random(seed).choice
    depth, block = choose([(96, 32), (128, 32), (416, 32), (1152, 128), (320, 64)])
    a, a_scales, b, b_scales = operands(choose, choose([1, 7, 70, 150]), choose([400, 421]), depth, block)

    def function(g, a, a_scales):
        y = linear(g, a, a_scales, g.constant(b), g.constant(b_scales))
        return g.contiguous(g.transpose(y)) if seed % 4 == 0 else y + 1

    with choosing(choose):
        assert is_scaled(assert_exact(function, a, a_scales))


def test_a_scale_that_is_nan_spoils_only_its_row():
    a, a_scales, *others = operands(random.Random(0).choice, 20, 24, 96, 32)
    a_scales.view(np.uint8)[3, 0] = 255
    assert_exact(linear, a, a_scales, *others)


@pytest.mark.parametrize(("chip", "block"), [(CHIP, 16), (checks.TARGET, 32)])
def test_shorter_blocks_and_other_chips_decode_as_they_load(chip, block):
    g = assert_exact(linear, *operands(random.Random(1).choice, 40, 48, 128, block), chip=chip)
    assert is_scaled(g) == (block == 32)


@pytest.mark.parametrize("precision", [None, "f16"])
def test_mxfp4_weights_from_onnx_with_fp8_activations_and_any_number_of_rows(precision):
    codes, scales = small_integers((256, 160), "f4e2m1fn"), powers((8, 160), 0)
    model = parse_model(
        """(float[n, 256] x) => (float[n, 160] y) {
        q = QuantizeLinear(x, step, zero) a = DequantizeLinear(q, step, zero)
        w = DequantizeLinear<axis = 0, block_size = 32, output_dtype = 1>(codes, scales)
        y = MatMul(a, w) }""",
        24,
        {
            "codes": codes,
            "scales": scales,
            "step": np.float32(0.5),
            "zero": np.zeros((), dtypes.BY_NAME["f8e4m3fn"]),
        },
    )
    options = {"dims": {"n": sw.Dim("n", 1, 4096)}, "precision": precision}
    program = sw.compile(model, target=CHIP, **options)
    weight = codes.astype("f") * scales.astype("f").repeat(32, 0)
    for n in (1, 130):
        x = small_integers((n, 256))
        np.testing.assert_array_equal(program.run({"x": x}, device=checks.DEVICE)["y"], x @ weight)
    assert is_scaled(model, **options)


def test_products_that_share_a_factor_each_read_its_codes():
    def function(g, a, a_scales, b, b_scales):
        x, weight = decoded(g, a, a_scales), g.transpose(decoded(g, b, b_scales))
        return x @ weight[:, :24], x @ weight[:, 24:]

    g, _ = checks.build(function, *operands(random.Random(2).choice, 40, 64, 128, 32))
    assert ["v_mfma_scale" in code for code in assemblies(g, "gfx950")] == [True, True]
