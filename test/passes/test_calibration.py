"""Sample inputs decide what stays in f32, and the ranges of 8-bit codes."""

import contextlib

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import normal
from helpers.onnx_models import parse_model
from helpers.perceptrons import perceptron, rows
from stridewise.support import dtypes
from stridewise.tools.verification import reference_outputs, relative_error


def two_blocks():
    """Each block's gain is an input, so that a sample can make either one large."""
    return parse_model(
        """(float[32, 64] x, float[1] first, float[1] second) => (float[32, 64] y) {
        [a] p = MatMul(x, w0) [gain_a] q = Mul(p, first) [stream_a] r = Add(x, q)
        [norm_a] n = LayerNormalization(r, scale)
        [b] s = MatMul(n, w1) [act] t = Relu(s) [c] u = MatMul(t, w2) [gain_c] v = Mul(u, second)
        [stream_c] z = Add(r, v) [norm_c] y = LayerNormalization(z, scale) }""",
        initializers={f"w{n}": normal((64, 64), seed=n) / 8 for n in range(3)} | {"scale": np.ones(64, "f")},
    )


def sample(seed, first=1, second=1):
    return {"x": normal((32, 64), seed=seed), "first": np.float32([first]), "second": np.float32([second])}


def error_of(model, feeds, **options):
    program, results = checks.compile_and_run(model, feeds, **options)
    return program, max(map(relative_error, results, reference_outputs(model, feeds).values()))


def written_types(program):
    return [spec.dtype for spec in checks.written(*program.launches)]


@pytest.mark.parametrize("gain", [5e4, 1e-7], ids=["overflow", "underflow"])
def test_what_f16_cannot_hold_stays_in_f32(gain):
    options = {"precision": "f16", "dims": {"n": 32}}
    with pytest.raises(sw.Error, match=r'"act".* overflows f16') if gain > 1 else contextlib.nullcontext():
        assert error_of(perceptron(gain), rows(9), **options)[1] > 1e-2
    assert error_of(perceptron(gain), rows(9), calibration=[rows(1)], **options)[1] < 2e-3


def test_nothing_else_does():
    plain, calibrated = (
        sw.compile(perceptron(), target=checks.TARGET, precision="f16", dims={"n": 32}, calibration=samples)
        for samples in (None, [rows(1)])
    )
    assert calibrated.code_object == plain.code_object and np.float16 in written_types(plain)


def test_every_term_of_a_stream_that_overflows_stays_in_f32():
    feeds = sample(9, first=1e5)
    assert error_of(two_blocks(), feeds, precision="f16", calibration=[sample(1, second=1e5)])[1] < 2e-3


@pytest.mark.parametrize(("precision", "code", "most"), [("int8", "i8", 0.04), ("fp8", "f8e4m3fn", 0.07)])
def test_a_hidden_layer_is_stored_as_codes_at_any_size(precision, code, most):
    samples = (rows(seed, count) for seed, count in enumerate((40, 7, 64)))
    program, error = error_of(
        perceptron(), rows(9, 21), precision=precision, dims={"n": (1, 64)}, calibration=samples
    )
    assert 5e-3 < error < most
    assert dtypes.NAMES[written_types(program)[-2]].removesuffix("uz") == code
    assert [name for name, _ in program.layer_errors] == ["first", "second"]
    assert all(error / 3 < own < error for _, own in program.layer_errors)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_each_filter_has_a_scale_of_its_own(precision, dtype):
    gains = np.float32(10) ** np.linspace(-2, 1, 32, dtype="f")[:, None, None]
    weight = (normal((32, 16, 3, 3)) * gains[:, None]).astype(normal((), dtype).dtype)
    x, other = (normal((2, 32, 9, 9), dtype, seed) for seed in (1, 2))
    g, feeds = checks.build(lambda g, x: g.conv(x, weight, padding=1, groups=2), x)
    _, (got,) = checks.compile_and_run(g, feeds, precision=precision, calibration=[{"x0": other}])
    (want,) = checks.interpret(g, feeds)
    assert 5e-3 < max(relative_error(got[:, n], want[:, n]) for n in range(32)) < 0.06


def test_one_wild_element_does_not_decide_the_range():
    weight, samples = (
        normal((16, 16, 3, 3)),
        [{"x0": normal((1, 16, 12, 12), seed=seed)} for seed in range(4)],
    )
    samples[0]["x0"][0, 0, 0, 0] = 1e4
    g, feeds = checks.build(lambda g, x: g.conv(x, weight), normal((1, 16, 12, 12), seed=9))
    _, (got,) = checks.compile_and_run(g, feeds, precision="int8", calibration=samples)
    assert relative_error(got, *checks.interpret(g, feeds)) < 0.03


def test_a_loud_channel_does_not_drown_the_others():
    loud = np.ones(64, "f")
    loud[5] = 60
    weight = normal((64, 32)) / loud[:, None]
    g, feeds = checks.build(lambda g, x: x @ weight, normal((64, 64), seed=9) * loud)
    _, (got,) = checks.compile_and_run(
        g, feeds, precision="int8", calibration=[{"x0": normal((64, 64), seed=1) * loud}]
    )
    assert relative_error(got, *checks.interpret(g, feeds)) < 0.2


def test_a_kept_node_is_not_quantised():
    options = {"precision": "int8", "dims": {"n": 32}, "calibration": [rows(1)]}
    program, _ = error_of(perceptron(), rows(9), keep_f32=["second"], **options)
    assert [name for name, _ in program.layer_errors] == ["first"]
    assert error_of(perceptron(), rows(9), keep_f32=["MatMul"], **options)[1] < 1e-5


def test_a_layer_whose_input_is_zero_in_every_sample_is_not_quantised():
    options = {"precision": "int8", "dims": {"n": 32}, "calibration": [{"x": np.zeros((32, 64), "f")}]}
    program, error = error_of(perceptron(), rows(9), **options)
    assert not program.layer_errors and error < 2e-3


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "needs `calibration`"),
        ([], "has no samples"),
        (rows(1), "must be a list of samples"),
        ([normal((32, 64))], "sample 0 is a ndarray"),
        ([rows(1), {}], 'sample 1: it has the inputs .*"x"'),
        ([rows(1) | {"z": 1}], 'sample 0: it has the inputs .*"z"'),
        ([{"x": normal((32, 63))}], r'sample 0: input "x" has shape \(32, 63\)'),
        ([rows(1, 65)], 'sample 0: .*"n"'),
        ([rows(1, 0)], "sample 0: its inputs are empty"),
        ([{"x": np.full((1, 64), np.nan, "f")}], 'sample 0: input "x" holds a NaN or an infinity'),
        ([{"x": np.full((1, 64), "a")}], 'sample 0: input "x" has dtype'),
    ],
)
def test_bad_samples_are_refused(calibration, message):
    with pytest.raises(sw.Error, match=message):
        sw.compile(
            perceptron(), target=checks.TARGET, precision="int8", dims={"n": (0, 64)}, calibration=calibration
        )


def test_samples_without_a_precision_are_refused():
    with pytest.raises(sw.Error, match="no use without a `precision`"):
        sw.compile(perceptron(), target=checks.TARGET, dims={"n": 32}, calibration=[rows(1)])


@pytest.mark.parametrize(
    ("target", "code"), [("gfx942", "f8e4m3fnuz"), ("gfx950", "f8e4m3fn"), ("gfx942,gfx1201", "f8e4m3fn")]
)
def test_fp8_is_the_chips_own_format_unless_they_differ(target, code):
    options = {"precision": "fp8", "dims": {"n": 32}, "calibration": [rows(1)]}
    program = sw.compile(perceptron(), target=target, **options)
    assert written_types(program)[-2] == dtypes.BY_NAME[code]
    want = reference_outputs(perceptron(), rows(9))["y"]
    assert relative_error(program.run(rows(9), device="sim")["y"], want) < 0.07


def test_a_nan_fails_an_int8_run_and_passes_through_fp8():
    feeds = rows(9)
    feeds["x"][31, 63] = np.nan
    options = {"dims": {"n": 32}, "calibration": [rows(1)]}
    with pytest.raises(sw.Error, match=r'node "first" \(MatMul\): its input holds a NaN'):
        checks.compile_and_run(perceptron(), feeds, precision="int8", **options)
    _, (got,) = checks.compile_and_run(perceptron(), feeds, precision="fp8", **options)
    assert np.isnan(got[31]).all() and np.isfinite(got[:31]).all()


@pytest.mark.parametrize(
    ("keep_f32", "stored"), [((), ["i8", "i8", "f32"]), (["Add"], ["i8", "f32", "i8", "f32"])]
)
def test_a_residual_reads_the_codes_of_a_convolutions_input(keep_f32, stored):
    text = """(float[1, 32, 12, 12] x) => (float[1, 32, 12, 12] y) {
        a = Conv(x, w, b) r = Relu(a) c = Conv(r, v) y = Add(c, r) }"""
    weights = {name: normal((32, 32, 1, 1), seed=n) / 6 for n, name in enumerate("wv")}
    model = parse_model(text, initializers=weights | {"b": normal(32)})
    feeds, sample = ({"x": normal((1, 32, 12, 12), seed=seed)} for seed in (8, 9))
    program, error = error_of(model, feeds, precision="int8", calibration=[sample], keep_f32=keep_f32)
    assert error < 0.03 and [dtypes.NAMES[x] for x in written_types(program)] == stored


def test_a_correction_to_the_input_leaves_the_input_exact():
    weight, x = normal((32, 32, 1, 1)) / 1e4, normal((1, 32, 8, 8))
    options = {"precision": "int8", "calibration": [{"x0": x / 4}]}
    checks.check(lambda g, x: x + g.conv(x, weight), x, tolerance=3e-3, **options)


def test_pads_may_change_with_the_sizes():
    text = """(float[1, 16, h, 9] x) => (float[1, 16, ?, 5] y) {
        y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w) }"""
    model = parse_model(text, initializers={"w": normal((16, 16, 3, 3))})
    *samples, feeds = ({"x": normal((1, 16, h, 9), seed=h)} for h in (8, 11, 13))
    program, error = error_of(model, feeds, precision="int8", dims={"h": (4, 16)}, calibration=samples)
    assert error / 2 < program.layer_errors[0][1] < 2 * error < 0.06


def test_fp8_spends_its_bits_on_what_varies():
    weight, level = normal((64, 32)), 20 * normal(64, seed=5)
    g, feeds = checks.build(lambda g, x: x @ weight - level @ weight, normal((64, 64), seed=9) + level)
    samples = [{"x0": normal((64, 64), seed=1) + level}]
    _, (got,) = checks.compile_and_run(g, feeds, precision="fp8", calibration=samples)
    assert relative_error(got, *checks.interpret(g, feeds)) < 0.08


def test_a_single_entry_is_a_sample_for_a_fixed_batch():
    weight, x = normal((16, 16, 3, 3)) / 12, normal((4, 16, 6, 6))

    def function(g, x):
        y = g.pool("max", g.conv(x, weight, padding=1), (2, 2), 2)
        return g.reshape(g.transpose(y, (0, 2, 3, 1)), (4, -1)) @ normal((144, 8))

    g, feeds = checks.build(function, x)
    single, copies = (
        checks.compile_and_run(g, feeds, precision="int8", calibration=[{"x0": sample}])[1][0]
        for sample in (x[:1], x[:1].repeat(4, 0))
    )
    assert relative_error(single, copies) < 1e-4 < 5e-3 < relative_error(single, *checks.interpret(g, feeds))


@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.03), ("fp8", 0.05)])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_few_rows_do_not_clip_the_channels_that_happen_to_be_small(precision, bound, count):
    weight, x = normal((64, 64), seed=1) / 8, normal((256, 64), seed=9)
    g = sw.Graph()
    g.output("y", g.input("x", x.shape, "f32") @ weight)
    samples = [{"x": normal((1, 64), seed=100 + n)} for n in range(count)]
    program, (y,) = checks.compile_and_run(g, {"x": x}, precision=precision, calibration=samples)
    error, (reported,) = relative_error(y, x @ weight), program.layer_errors
    assert error < bound and reported[1] > error / 3
