"""Norms as exporters write them: the numbers, and how many launches they take."""

import numpy as np
import pytest

from helpers import checks
from helpers.checks import check, normal
from helpers.onnx_models import parse_model
from stridewise.tools import verification

# Too long to stay in registers, and too short to be split.
LONG = 5_001

TORCHSCRIPT = """
    m = ReduceMean(x, last)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean(p, last)  e = Add(v, eps)
    s = Sqrt(e)  n = Div(d, s)  t = Mul(n, w)  y = Add(t, b)"""
INVERSE_RMS = "p = Pow(h, two32)  v = ReduceMean(p, last)  e = Add(v, eps32)  s = Sqrt(e)"
MOMENTS = """
    m = ReduceMean(x, last)  d = Sub(x, m)  p = Mul(d, d)  v = ReduceMean(p, last)  e = Add(v, eps)
    s = Sqrt(e)  r = Reciprocal(s)"""
SECOND_MEAN = (
    "m = ReduceMean(x, last)  d = Sub(x, m)  m2 = ReduceMean(x, last)  d2 = Sub(x, m2)  p = Mul(d2, d2)"
)

# Each computes y from x of shape (2, 3, n). T is the type of x; constants have it unless named for another.
EXPORTED = {
    "LayerNormalization": "y = LayerNormalization(x, w, b)",
    "RMSNormalization": "y = RMSNormalization(x, w)",
    "torchscript layer_norm": TORCHSCRIPT,
    "torchscript layer_norm, widened": """
        m = ReduceMean(x, last)  d = Sub(x, m)  h = Cast<to=11>(d)  p = Pow(h, two64)  v = ReduceMean(p, last)
        e = Add(v, eps64)  s = Sqrt(e)  n = Div(h, s)  c = Cast<to=T>(n)  t = Mul(c, w)  y = Add(t, b)""",
    "torchscript llama": f"""
        h = Cast<to=1>(x)  {INVERSE_RMS}  r = Div(one32, s)  n = Mul(h, r)  c = Cast<to=T>(n)
        y = Mul(w, c)""",
    "torchscript t5": f"""
        h = Cast<to=1>(x)  {INVERSE_RMS}  r = Div(one32, s)  h2 = Cast<to=1>(x)  n = Mul(h2, r)
        c = Cast<to=T>(n)  y = Mul(w, c)""",
    "dynamo llama and t5": f"""
        h = Cast<to=1>(x)  {INVERSE_RMS}  r = Reciprocal(s)  n = Mul(h, r)  c = Cast<to=T>(n)
        y = Mul(w, c)""",
    "dynamo rms_norm": f"""
        h = Cast<to=1>(x)  {INVERSE_RMS}  r = Reciprocal(s)  n = Mul(h, r)  w32 = Cast<to=1>(w)
        t = Mul(n, w32)  y = Cast<to=T>(t)""",
    "torchscript var": f"""
        {SECOND_MEAN}  v = ReduceMean(p, last)  e = Add(v, eps)  s = Sqrt(e)  n = Div(d, s)  t = Mul(n, w)
        y = Add(t, b)""",
    "dynamo var": """
        m = ReduceMean(x, last)  d = Sub(x, m)  h = Cast<to=1>(x)  m2 = ReduceMean(h, last)  d2 = Sub(h, m2)
        p = Mul(d2, d2)  flat = ReduceMean<keepdims=0>(p, last)  v32 = Reshape(flat, per_row)
        v = Cast<to=T>(v32)  e = Add(v, eps)  s = Sqrt(e)  n = Div(d, s)  t = Mul(n, w)  y = Add(t, b)""",
    "scale before dividing": f"{MOMENTS}  t = Mul(w, d)  n = Div(t, s)  y = Add(n, b)",
    "tf2onnx keras 2": f"""
        {MOMENTS}  inv = Mul(r, w)  t = Mul(x, inv)  u = Mul(m, inv)  shift = Sub(b, u)  y = Add(t, shift)""",
    "tf2onnx keras 2, no scale or bias": f"""
        {MOMENTS}  t = Mul(x, r)  minus = Neg(m)  u = Mul(minus, r)  y = Add(t, u)""",
    "tf2onnx keras 3": f"""
        {MOMENTS}  inv = Mul(r, w)  minus = Neg(m)  u = Mul(minus, inv)  shift = Add(u, b)  t = Mul(x, inv)
        y = Add(t, shift)""",
}
# These hold a row's length or sum in the type of x, and a long row's does not fit in f16.
EXPORTED_IN_F32 = {
    "dynamo var_mean": """
        m = ReduceMean(x, last)  d2 = Sub(x, m)  p = Mul(d2, d2)  flat = ReduceMean<keepdims=0>(p, last)
        v = Reshape(flat, per_row)  sums = ReduceSum<keepdims=0>(x, last)  total = Reshape(sums, per_row)
        m2 = Div(total, count)  d = Sub(x, m2)  e = Add(v, eps)  s = Sqrt(e)  r = Reciprocal(s)
        n = Mul(d, r)  t = Mul(n, w)  y = Add(t, b)""",
    "torchscript unbiased var": f"""
        {SECOND_MEAN}  v = ReduceMean(p, last)  total = Mul(v, count)  fewer = Sub(count, one32)
        u = Div(total, fewer)  e = Add(u, eps)  s = Sqrt(e)  n = Div(d, s)  y = Mul(n, w)""",
    "tf2onnx fused batchnorm": """
        r = Reshape(x, channels)  m = ReduceMean(r, others)  d = Sub(r, m)  mean = Squeeze(m)
        total = ReduceSumSquare<keepdims=0>(d, others)  v = Div(total, count)
        n = BatchNormalization(r, ones, zeros, mean, v)  shape = Shape(x)  back = Reshape(n, shape)
        t = Mul(back, w)  y = Add(t, b)""",
}


def check_onnx(nodes, shape, dtype=np.float32, launches=None, **constants):
    """Against ONNX Runtime. Rows have means and scales of their own, so a mixed-up statistic shows."""
    length = shape[-1]
    offsets = normal((*shape[:-1], 1), seed=1)
    x = ((normal(shape) + offsets) * (1 + offsets**2)).astype(dtype)
    numbers = {"two": 2, "one": 1, "eps": 0.01}
    for suffix, number_type in (("", dtype), ("32", np.float32), ("64", np.float64)):
        constants |= {name + suffix: np.array(value, number_type) for name, value in numbers.items()}
    defaults = {
        "w": normal(length, dtype, 2),
        "b": normal(length, dtype, 3),
        "count": np.array(length, np.float32),
        "ones": np.ones(6, dtype),
        "zeros": np.zeros(6, dtype),
        "last": np.array([-1]),
        "per_row": np.array([*shape[:-1], 1]),
        "channels": np.array([1, 6, length, 1]),
        "others": np.array([0, 2, 3]),
    }
    name, code = ("float", 1) if dtype == np.float32 else ("float16", 10)
    body = nodes.replace("to=T", f"to={code}")
    model = parse_model(
        f"({name}{list(shape)} x) => ({name}{list(shape)} y) {{{body}}}", 23, defaults | constants
    )
    program, (got,) = checks.compile_and_run(model, {"x": x})
    want = verification.reference_outputs(model, {"x": x})["y"]
    checks.assert_close(got, want, 1e-4 if dtype == np.float32 else 1e-2)
    assert launches in (None, len(program.launches)), str(program)
    # Reductions that were not raised would share one kernel too.
    assert launches is None or program.launches[0].kernel.startswith("layernorm"), str(program)


@pytest.mark.parametrize(("dtype", "length"), [(np.float32, 40), (np.float16, LONG)])
@pytest.mark.parametrize("form", EXPORTED)
def test_an_exported_norm_is_one_launch(form, dtype, length):
    check_onnx(EXPORTED[form], (2, 3, length), dtype, launches=1)


@pytest.mark.parametrize("length", [40, LONG])
@pytest.mark.parametrize("form", EXPORTED_IN_F32)
def test_an_exported_norm_that_counts_is_one_launch(form, length):
    check_onnx(EXPORTED_IN_F32[form], (2, 3, length), launches=1)


CHANNELS_FIRST = {
    "convnext in pieces": TORCHSCRIPT.replace("last", "channel"),
    "convnext permuted": """
        t = Transpose<perm=[0, 2, 3, 1]>(x)  n = LayerNormalization(t, flat_w, flat_b)
        y = Transpose<perm=[0, 3, 1, 2]>(n)""",
    "group_norm": """
        r = Reshape(x, groups)  n = InstanceNormalization(r, group_ones, group_zeros)  shape = Shape(x)
        back = Reshape(n, shape)  t = Mul(back, w)  y = Add(t, b)""",
    "GroupNormalization": "y = GroupNormalization<num_groups=4>(x, flat_w, flat_b)",
    "instance_norm": "y = InstanceNormalization(x, flat_w, flat_b)",
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("form", CHANNELS_FIRST)
def test_a_norm_of_images_is_one_launch(form, dtype):
    w, b = normal(12, dtype, 2), normal(12, dtype, 3)
    constants = {"w": w[:, None, None], "b": b[:, None, None], "flat_w": w, "flat_b": b}
    constants |= {"group_ones": np.ones(4, dtype), "group_zeros": np.zeros(4, dtype)}
    constants |= {"channel": np.array([1]), "groups": np.array([0, 4, -1])}
    check_onnx(CHANNELS_FIRST[form], (2, 12, 5, 7), dtype, launches=1, **constants)


def test_an_exported_group_norm_reads_channels_last_data_as_it_lies():
    def block(g, x):
        groups = g.cast(g.reshape(x, (2, 4, -1)), "f32")
        return g.reshape(g.cast(g.layernorm(groups) * normal((4, 1)), "f16"), x.shape)

    x = normal((2, 5, 7, 16), "f16").transpose(0, 3, 1, 2)
    assert "contiguous" not in check(block, x, launches=1).launches[0].kernel


def in_pieces(g, x, axis=-1, epsilon=1e-5, centered=True):
    d = x - g.mean(x, axis, keepdims=True) if centered else x
    return d / g.sqrt(g.mean(d * d, axis, keepdims=True) + epsilon)


def whole(g, x, **parameters):
    return g.layernorm(x, **parameters)


either_way = pytest.mark.parametrize("norm", [whole, in_pieces])


@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize("axis", [0, 2, (0, 2), (1, 3), (1, 2, 3), (0, 1, 2, 3)])
def test_any_axes(axis, centered):
    check(lambda g, x: in_pieces(g, x, axis, centered=centered), normal((3, 4, 5, 6)) + 1, launches=1)


@pytest.mark.parametrize("epsilon", [0.0, 1e-12, 1e-5, 3.0])
def test_any_epsilon(epsilon):
    """The rows' variances run from far below each epsilon to above it."""
    x = normal((5, 24)) * np.logspace(-8, 1, 5, dtype=np.float32)[:, None]
    check(lambda g, x: in_pieces(g, x, epsilon=epsilon), x, launches=1)


@pytest.mark.parametrize(
    ("scale", "bias"), [((), ()), ((6,), (5, 1)), ((4, 1, 1), (1, 5, 6)), ((4, 5, 6), (4, 1, 6))]
)
def test_any_broadcast_scale_and_bias(scale, bias):
    arrays = normal((4, 5, 6)), normal(scale, seed=1), normal(bias, seed=2)
    check(lambda g, x, w, b: b + w * in_pieces(g, x), *arrays, launches=1)


def test_a_scale_with_more_axes_than_the_norm():
    check(lambda g, x, w: in_pieces(g, x) * w, normal((5, 6)), normal((3, 1, 6), seed=1), launches=2)


@pytest.mark.parametrize("length", [1, 2, 63, 257, 4099])
@pytest.mark.parametrize("centered", [True, False])
def test_any_row_length(length, centered):
    check(
        lambda g, x: in_pieces(g, x, centered=centered), normal((2, length)) + 3, tolerance=1e-4, launches=1
    )


@pytest.mark.parametrize("length", [768, LONG])
def test_a_large_mean_does_not_cancel_the_variance(length):
    check(whole, normal((2, length)) + 1000, tolerance=2e-3, launches=1)


@either_way
@pytest.mark.parametrize("length", [40, LONG])
def test_a_residual_sum_with_other_users(norm, length):
    def block(g, x, skip):
        total = x + skip
        return norm(g, total) + total, total, g.tanh(total)

    check(block, normal((3, length)), normal((3, length), seed=1), launches=1)


@either_way
def test_a_transposed_residual_between_matmuls(norm):
    def block(g, x, skip, w):
        total = g.contiguous(g.transpose(x, (1, 0, 2))) + skip
        return norm(g, total) @ w + total

    check(block, normal((5, 2, 16)), normal((2, 5, 16), seed=1), normal((16, 16), seed=2), launches=2)


@either_way
def test_several_consumers(norm):
    def block(g, x, other):
        n = norm(g, x)
        return n, other - n, g.where(other > 0, other, n), g.transpose(n) * 2, g.max(n, -1)

    check(block, normal((7, 40)), normal((7, 40), seed=1), launches=1)


def test_the_pieces_have_other_users():
    def block(g, x):
        mean = g.mean(x, -1, keepdims=True)
        root = g.sqrt(g.mean((x - mean) * (x - mean), -1, keepdims=True) + 1e-5)
        return (x - mean) / root, mean, root

    check(block, normal((7, 40)), launches=2)


@either_way
@pytest.mark.parametrize(("axis", "launches"), [(1, 1), (0, 2)])
def test_two_norms_feed_one_op(norm, axis, launches):
    def block(g, x, y):
        return norm(g, x, epsilon=0.5) - norm(g, y, axis=axis, centered=False)

    check(block, normal((24, 24)), normal((24, 24), seed=1), launches=launches)


@either_way
def test_a_norm_of_a_norm(norm):
    check(lambda g, x, w: norm(g, norm(g, x) * w), normal((7, 40)), normal(40, seed=1), launches=1)


KERAS = EXPORTED["tf2onnx keras 2"]
# The form, and the one change that makes it something else. `z` is another tensor like x.
LOOK_ALIKES = {
    "the wrong count": (TORCHSCRIPT, "v = ReduceMean(p, last)", "q = ReduceSum(p, last)  v = Div(q, two)"),
    "a mean of the wrong count": (
        TORCHSCRIPT,
        "m = ReduceMean(x, last)",
        "q = ReduceSum(x, last)  m = Div(q, two)",
    ),
    "a negative count": (TORCHSCRIPT, "e = Add(v, eps)", "q = Mul(v, tiny)  e = Add(q, two)"),
    "epsilon outside the root": (
        TORCHSCRIPT,
        "e = Add(v, eps)\n    s = Sqrt(e)",
        "e = Sqrt(v)  s = Add(e, eps)",
    ),
    "an epsilon for each column": (TORCHSCRIPT, "e = Add(v, eps)", "q = Abs(w)  e = Add(v, q)"),
    "variance along another axis": (TORCHSCRIPT, "ReduceMean(p, last)", "ReduceMean(p, rows)"),
    "mean along another axis": (TORCHSCRIPT, "ReduceMean(x, last)", "ReduceMean(x, rows)"),
    "a mean without keepdims": (TORCHSCRIPT, "ReduceMean(x, last)", "ReduceMean<keepdims=0>(x, last)"),
    "a variance without keepdims": (TORCHSCRIPT, "ReduceMean(p, last)", "ReduceMean<keepdims=0>(p, last)"),
    "the mean of another x": (TORCHSCRIPT, "ReduceMean(x, last)", "ReduceMean(z, last)"),
    "the variance of another x": (TORCHSCRIPT, "Pow(d, two)", "Pow(z, two)"),
    "the variance of the transpose": (TORCHSCRIPT, "p = Pow(d, two)", "q = Transpose(d)  p = Pow(q, two)"),
    "an uncentred variance": (TORCHSCRIPT, "Pow(d, two)", "Pow(x, two)"),
    "an uncentred numerator": (TORCHSCRIPT, "Div(d, s)", "Div(x, s)"),
    "mean minus x": (TORCHSCRIPT, "Sub(x, m)", "Sub(m, x)"),
    "the root over the deviation": (TORCHSCRIPT, "n = Div(d, s)", "q = Exp(d)  n = Div(s, q)"),
    "a fourth power": (TORCHSCRIPT, "p = Pow(d, two)", "q = Mul(d, d)  p = Pow(q, two)"),
    "keras, the mean unscaled": (KERAS, "u = Mul(m, inv)", "u = Mul(m, r)"),
    "keras, the mean added": (KERAS, "Sub(b, u)", "Add(b, u)"),
    "keras, the shift reversed": (KERAS, "Sub(b, u)", "Sub(u, b)"),
    "keras, another x scaled": (KERAS, "Mul(x, inv)", "Mul(z, inv)"),
    "keras, another mean": (KERAS, "u = Mul(m, inv)", "q = ReduceMean(x, rows)  u = Mul(q, inv)"),
    "keras, the root itself": (KERAS, "Mul(r, w)", "Mul(s, w)"),
}


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_a_look_alike_stays_correct(case):
    form, old, new = LOOK_ALIKES[case]
    assert form.count(old) == 1
    constants = {"z": normal((12, 12), seed=4), "rows": np.array([0]), "tiny": np.array(-1e-3, np.float32)}
    check_onnx(form.replace(old, new), (12, 12), **constants)
