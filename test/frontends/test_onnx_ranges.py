"""Operators on sizes that change. Each model is imported once, and run at several sizes."""

import numpy as np
import pytest

import stridewise as sw
from helpers.onnx_models import assert_same, normal, parse_model
from helpers.ranged_models import Ranged, assert_matches, oracle
from stridewise.frontends.onnx.registry import OPERATORS
from stridewise.support.sizes import Point, Refused

SOME, MAYBE_NONE = (1, 2, 7), (0, 1, 5)
CONSTANTS = {
    **{f"i{n}": np.array([n]) for n in range(9)},
    **{f"s{n}": np.array(n) for n in range(4)},
    "back": np.array([-1]),
    "back2": np.array([-2]),
    "last": np.array(-1),
    "end": np.array([2**63 - 1]),
    "start": np.array([-(2**63)]),
    "half": np.array(0.5, np.float32),
    "w2": normal(2),
    "w": normal(2, 2, 3, 3),
    "w4": normal(2, 2, 4, 2),
    "w1": normal(2, 2, 1, 1),
    "table": normal(16, 2),
}
MATRIX, IMAGE = "float[n, m] x", "float[1, 2, n, m] x"
SIZES = "s = Shape(x) N = Slice(s, back2, back) M = Slice(s, back, end) n = Squeeze(N) m = Squeeze(M)"


def model(body, inputs=MATRIX, opset=21, **constants):
    """`body` computes `y`. It has the last two sizes of `x` as the scalars n, m and the vectors N, M."""
    result = parse_model(f"({inputs}) => (y) {{ {SIZES} {body} }}", opset, CONSTANTS | constants)
    result.graph.output[0].ClearField("type")
    return result


@pytest.mark.parametrize(
    "body",
    [
        "y = Size(x)",
        "t = Concat<axis=0>(M, i2, N) y = ConstantOfShape(t)",
        "y = Range(n, m, s2)",
        "y = Range(n, s1, last)",
        "a = Cast<to=1>(n) b = Cast<to=1>(m) y = Range(a, b, half)",
        "y = EyeLike<k=1>(x)",
        "t = Transpose(x) y = Flatten<axis=0>(t)",
        "t = Concat<axis=0>(M, N) y = Reshape<allowzero=1>(x, t)",
        "t = Concat<axis=0>(i3, i1, M) y = Expand(x, t)",
        "y = Slice(x, i1, back, i1)",
        "y = Slice(x, back2, end, i0)",
        "y = Slice(x, back, start, i1, back2)",
        "y = Slice(x, i3, i0, i1, back)",
        "y = Slice(x, i0, N, i1, i2)",
        "t = Neg(N) y = Slice(x, t, end, i1)",
        "t = Sub(N, i2) y = Slice(x, t, M, i1)",
        "y = Slice(table, N, M)",
        "t = Concat<axis=1>(x, x) a, y = Split<axis=1, num_outputs=2>(t)",
        "h = Div(M, i3) r = Sub(M, h) t = Concat<axis=0>(h, r) a, y = Split<axis=1>(x, t)",
        "t = Concat<axis=0>(i2, N) y = Tile(x, t)",
        "t = Concat<axis=0>(i1, N, M, i0) y = Pad(x, t, half)",
        "r = Mod(M, i4) d = Sub(i4, r) p = Mod(d, i4) t = Concat<axis=0>(i0, i0, i0, p) y = Pad(x, t)",
        "r = Range(s0, m, s2) y = Gather<axis=1>(x, r)",
        "y = Gather(table, n)",
        "y = Trilu<upper=0>(x, s1)",
        "y = CumSum<exclusive=1, reverse=1>(x, s1)",
        "y = ReduceSumSquare(x, i1)",
        "y = Softmax(x)",
        "y = Gemm<transA=1>(x, x)",
        "a = Cast<to=1>(m) r = Sqrt(a) y = Mul(x, r)",
        "c = Greater(n, m) y = If(c) <then_branch=a()=>(p){p=Neg(x)}, else_branch=b()=>(q){q=Exp(x)}>",
    ],
)
def test_sizes_that_may_be_zero(body):
    assert_matches(model(body), n=MAYBE_NONE, m=MAYBE_NONE)


@pytest.mark.parametrize(
    "body",
    [
        "t = Concat<axis=0>(M, back) y = Reshape(x, t)",
        "t = Concat<axis=0>(i0, i1, back) y = Reshape(x, t)",
        "y = Gather(x, last)",
        "t = Sub(m, s1) y = Gather<axis=1>(x, t)",
        "r = Range(s0, m, s1) l = Gather(r, last) t = Add(l, i2) y = ConstantOfShape(t)",
        "p = ReduceProd(s) y = Reshape(x, p)",
        "t = Sub(M, N) p = Concat<axis=0>(i0, t, i0, N) y = Pad(x, p)",
        't = Concat<axis=0>(i2, N, i3, i1) y = Pad<mode="edge">(x, t)',
        't = Concat<axis=0>(i0, i0, i3, N) y = Pad<mode="wrap">(x, t)',
        "i = ArgMax<axis=1, select_last_index=1>(x) y = GatherElements<axis=1>(x, i)",
        "i = ArgMin<axis=1>(x) y = GatherND<batch_dims=1>(x, i)",
        "i = ArgMin<axis=1>(x) y = OneHot(i, m, w2)",
        "y = ReduceMean(x, i1)",
        "t = Cast<to=7>(x) y = ReduceMean(t, i1)",
        "y = ReduceLogSumExp<keepdims=0>(x)",
        "y = Hardmax(x)",
        'y = Einsum<equation="ij,kj->ik">(x, x)',
        "y = LogSoftmax<axis=0>(x)",
        "g = Gather(x, s0) y = LayerNormalization(x, g)",
    ],
)
def test_sizes_from_one(body):
    assert_matches(model(body), n=SOME, m=SOME)


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<strides=[2, 3], pads=[1, 0, 1, 2]>(x, w, w2)",
        'y = Conv<strides=[2, 3], auto_pad="SAME_UPPER">(x, w)',
        'y = Conv<strides=[2, 3], auto_pad="SAME_LOWER">(x, w4)',
        'y = Conv<strides=[2, 3], auto_pad="SAME_UPPER">(x, w1)',
        "y = ConvTranspose<strides=[2, 2], pads=[1, 0, 1, 1]>(x, w4, w2)",
        "y = ConvTranspose<strides=[2, 3], output_padding=[1, 0], dilations=[1, 2]>(x, w)",
        'y = ConvTranspose<strides=[2, 2], auto_pad="SAME_LOWER">(x, w)',
        "y = MaxPool<kernel_shape=[3, 2], strides=[2, 3]>(x)",
        "y = MaxPool<kernel_shape=[3, 2], strides=[2, 3], pads=[1, 1, 1, 1], ceil_mode=1>(x)",
        "a, y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, storage_order=1>(x)",
        'y = MaxPool<kernel_shape=[3, 4], strides=[2, 3], auto_pad="SAME_UPPER">(x)',
        "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)",
        "y = AveragePool<kernel_shape=[3, 3], strides=[2, 3], pads=[1, 0, 1, 1], ceil_mode=1, "
        "count_include_pad=1>(x)",
        'y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER">(x)',
        "y = LpPool<kernel_shape=[2, 2], strides=[2, 2]>(x)",
        "y = GlobalAveragePool(x)",
        "y = InstanceNormalization(x, w2, w2)",
        "y = GroupNormalization<num_groups=2>(x, w2, w2)",
        "v = Abs(w2) y = BatchNormalization(x, w2, w2, w2, v)",
        "y = LRN<size=3>(x)",
        "t = Concat<axis=1>(x, x) y = DepthToSpace<blocksize=2>(t)",
        'p = Concat<axis=0>(i0, i0, i3, back, i0, i0, i1, i2) y = Pad<mode="reflect">(x, p)',
        "y = CenterCropPad<axes=[2]>(x, i6)",
    ],
)
def test_images(body):
    assert_matches(model(body, IMAGE), n=(4, 11), m=(4, 5, 6))


TRANSFORMATIONS = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric")
TO_SIZES = 'z = Shape(like) y = Resize<{}>(x, "", "", z)', "float[1, 1, 2, n] x, float[1, 1, 3, m] like"


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize(
    "mode",
    [
        *(f'nearest_mode="{x}"' for x in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
        'mode="linear"',
        'mode="cubic", exclude_outside=1',
        'mode="linear", antialias=1',
    ],
)
def test_resizing_to_a_size(mode, transformation):
    body = TO_SIZES[0].format(f'{mode}, coordinate_transformation_mode="{transformation}"')
    assert_matches(model(body, TO_SIZES[1]), n=(6, 14), m=(1, 6, 21))


@pytest.mark.parametrize("scale", [2, 0.5, 1.5, 0.3, 0.7, 1 / 3])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing_by_a_scale(mode, scale):
    scales = np.array([1, 1, 2, scale], np.float32)
    resized = model(f'y = Resize<mode="{mode}">(x, "", scales)', IMAGE, scales=scales)
    assert_matches(resized, n=(2,), m=(4, 9, 10, 30))


@pytest.mark.parametrize("scale", np.float32([1.3, 0.9, 2.6, 1.4142, 0.013]))
def test_a_scaled_size_is_rounded_as_in_f32(scale):
    """So 1.3 makes 13 of 10, but 116 of 90."""
    resized = model('y = Resize(x, "", scales)', scales=np.array([1, scale], np.float32))
    ((_, size),) = Ranged(resized, dims={"n": 1, "m": (1, 1 << 21)}).shapes
    for m in (*range(1, 200), *range(1000, 1 << 21, 7000)):
        assert Point({"m": m})(size) == int(scale * np.float32(m))


def test_cropping_and_resizing():
    options = 'mode="linear", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=9.0'
    roi = np.array([0, 0, 0.1, 0.3, 1, 1, 0.9, 1.4], np.float32)
    body = f'z = Shape(like) y = Resize<{options}>(x, roi, "", z)'
    assert_matches(model(body, TO_SIZES[1], roi=roi), n=(2, 7), m=(1, 5))


@pytest.mark.parametrize("options", ["", "<is_causal=1>"])
def test_attention_with_a_past_that_may_be_empty(options):
    inputs = "float[b, 4, n, 8] x, float[b, 2, n, 8] k, float[b, 2, p, 8] past, float[n, total] mask"
    attention = model(f"y, keys, values = Attention{options}(x, k, k, mask, past, past)", inputs, 23)
    attention.graph.input[3].type.tensor_type.shape.dim[1].dim_param = "p + n"
    assert not assert_matches(attention, b=(1, 2), n=(1, 3), p=(0, 4)).requirements


def test_rotary_embedding():
    rotary = model("y = RotaryEmbedding(x, table, table, ids)", "float[b, 2, n, 4] x, int64[b, n] ids", 23)
    assert_matches(rotary, b=(1, 2), n=(1, 3))


POSITIONS = "r = Range(s0, n, s1) c = Range(s0, m, s1) R = Unsqueeze(r, i1) both = Concat<axis=0>(N, M, i1)"
PAIRS = f"{POSITIONS} a = Unsqueeze(R, i2) b = Unsqueeze(c, i1) A = Expand(a, both) B = Expand(b, both)"


@pytest.mark.parametrize(
    ("body", "is_view"),
    [
        (f"{POSITIONS} t = Add(R, s2) y = Gather(table, t)", True),
        ("r = Range(m, s0, last) t = Sub(r, s1) y = Gather<axis=1>(x, t)", True),
        (f"{PAIRS} t = Concat<axis=2>(A, B) y = GatherND(x, t)", True),
        (f"{PAIRS} t = Concat<axis=2>(B, A) z = Transpose(x) y = GatherND(z, t)", False),
        (f"{POSITIONS} t = Add(R, c) y = Gather(table, t)", False),
        (f"{POSITIONS} t = Sub(r, s2) y = Gather(table, t)", False),
    ],
)
def test_evenly_spaced_indices_need_no_check_in_a_kernel(body, is_view):
    text = str(assert_matches(model(body), n=SOME, m=SOME).module)
    assert "sw.check" not in text and ("sw.gather" not in text) == is_view


@pytest.mark.parametrize(
    "body",
    [
        "t = Mul(a, k) f = Floor(t)",
        "t = Div(a, k) f = Ceil(t)",
        "o = Cast<to=1>(s3) d = Sub(a, o) t = Div(d, k) f = Add(t, o)",
        "t = Mul(a, k) f = Round(t)",
        "t = Div(k, a) f = Ceil(t)",
    ],
)
def test_float_arithmetic_on_a_size_is_exact_or_refused(body):
    accepted, lengths = 0, np.arange(1, 3000)
    for k in np.float32([2, 0.5, 1.25, 3, 32, 0.3, 0.6, 0.7, 0.9, 1.1, 1 / 3, 1 / 7, 2**0.5]):
        sized = model(f"a = Cast<to=1>(m) {body} u = Cast<to=7>(f) y = Range(back2, u, s1)", k=np.array(k))
        try:
            ((size,),) = Ranged(sized, dims={"n": 1, "m": (1, 3000)}).shapes
        except sw.Error as error:
            assert 'give "m" a fixed size' in str(error)
            continue
        accepted += 1
        each = model(f"a = Identity(x) {body} y = Cast<to=7>(f)", k=np.array(k))
        want = oracle(each)({"x": lengths.astype(np.float32)[None]})["y"][0]
        assert [Point({"m": int(m)})(size) for m in lengths] == np.maximum(want + 2, 0).tolist(), k
    assert accepted >= 3


def test_the_exporters_way_to_keep_an_axis_when_expanding():
    ones = "t = Concat<axis=0>(N, back, M) c = Equal(t, last) u = Where(c, s1, t) y = Expand(x, u)"
    ranged = assert_matches(model(ones), n=MAYBE_NONE, m=MAYBE_NONE)
    assert str(ranged.shapes) == "[(n, n, m)]" and not ranged.requirements


SQUEEZE_IF_ONE = (
    "c = Equal(m, s1) y = If(c) <then_branch=a()=>(p){p=Squeeze(x, i1)}, else_branch=b()=>(q){q=Neg(x)}>"
)


def test_a_branch_that_the_range_decides_is_taken():
    assert_matches(model(SQUEEZE_IF_ONE), n=SOME, m=(2, 5))


@pytest.mark.parametrize(
    "body",
    [
        SQUEEZE_IF_ONE,
        "c = Greater(m, s3) y = If(c) <then_branch=a()=>(p){p=Gather<axis=1>(x, s3)}, "
        "else_branch=b()=>(q){q=Gather<axis=1>(x, s0)}>",
        "y = Squeeze(x)",
        "y = ReduceSum(x, M)",
        "a = Cast<to=1>(M) r = Sqrt(a) t = Cast<to=7>(r) y = ConstantOfShape(t)",
    ],
)
def test_what_must_be_known_names_its_dimension(body):
    with pytest.raises(sw.Error, match='give "m" a fixed size'):
        Ranged(model(body), dims={"n": 2, "m": (1, 5)})


@pytest.mark.parametrize(
    ("body", "valid", "invalid"),
    [
        ("y = Gather<axis=1>(x, s3)", 4, 3),
        ("y = Squeeze(x, i1)", 1, 2),
        ("y = Expand(w2, M)", 2, 3),
        ("t = Concat<axis=0>(back, i4) y = Reshape(x, t)", 6, 5),
        ("t = Sub(M, i3) y = ConstantOfShape(t)", 3, 2),
        # At 2, the size would be a -1.
        ("t = Sub(M, i3) z = Slice(x, i3, end, i1) u = Concat<axis=0>(N, t) y = Reshape(z, u)", 4, 2),
        ("r = Range(s0, m, s1) y = Gather(w2, r)", 2, 3),
    ],
)
def test_a_size_at_which_the_model_is_not_valid_is_refused(body, valid, invalid):
    ranged = Ranged(model(body), dims={"n": 2, "m": (1, 9)})
    feeds = ranged.feeds({"m": valid})
    assert_same(ranged(feeds), oracle(model(body))(feeds))
    with pytest.raises(Refused, match=f"but m is {invalid}"):
        ranged(ranged.feeds({"m": invalid}))


def test_an_operator_gets_changing_shapes_only_if_it_says_so(monkeypatch):
    monkeypatch.setattr(OPERATORS["Neg"], "ranged", False)
    with pytest.raises(sw.Error, match=r'\(Neg\): .* give "m" a fixed size'):
        Ranged(model("y = Neg(x)"), dims={"n": 2, "m": (1, 5)})


@pytest.mark.parametrize("name", ["None", "-1", "?", "side"])
def test_shapes_may_give_several_sizes_to_one_name(name):
    negated = model("y = Neg(x)")
    for axis in negated.graph.input[0].type.tensor_type.shape.dim:
        axis.dim_param = name
    assert str(Ranged(negated, shapes={"x": (2, (1, 9))}).shapes) == "[(2, x_axis1)]"
    alike = "[(side, side)]" if name == "side" else "[(x_axis0, x_axis1)]"
    assert str(Ranged(negated, shapes={"x": ((1, 9), (1, 9))}).shapes) == alike


def test_a_placeholder_that_has_one_size_is_bound_for_all_inputs():
    added = model("y = Add(x, z)", "float[None, 3] x, float[None, 3] z")
    assert Ranged(added, shapes={"x": (2, 3)}).shapes == [(2, 3)]


def test_a_pair_is_named_after_its_axis():
    added = model("y = Add(x, z)", "float[n, ?] x, float[n, 1] z")
    assert str(Ranged(added, shapes={"x": ((1, 4), (2, 9))}).shapes) == "[(n, x_axis1)]"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dims": {"n": (4, 1)}}, 'dimension "n" cannot go from 4 to 1'),
        ({"dims": {"n": (1, 2, 3)}}, 'dimension "n": sizes must be integers'),
        ({"dims": {"n": (1, 2.5)}}, "must be integers"),
        ({"shapes": {"x": (1, (1, 9))}}, "axis 1 is fixed at 3"),
        ({"shapes": {"x": ((1, 9), 3)}, "dims": {"n": (1, 8)}}, "give it one range"),
    ],
)
def test_bad_ranges(keywords, message):
    with pytest.raises(sw.Error, match=message):
        Ranged(model("y = Neg(x)", "float[n, 3] x"), **keywords)


def test_a_graph_takes_sizes_and_ranges_within_its_own():
    g = sw.Graph()
    g.output("y", -g.input("x", (sw.Dim("n", 2, 64, multiple_of=2), 3)))
    assert sw.compile(g, target="gfx942", dims={"n": 6}).inputs["x"].shape == (6, 3)
    assert sw.compile(g, target="gfx942", shapes={"x": ((4, 8), 3)}).inputs["x"].shape[0].greatest == 8
    for size in (66, 5, (2, 128)):
        with pytest.raises(sw.Error, match=r'dimension "n" has the range 2\.\.64'):
            sw.compile(g, target="gfx942", dims={"n": size})


@pytest.mark.parametrize("precision", [None, "f16"])
def test_kernels_find_the_positions_that_onnx_runtime_does(precision):
    """Many of these positions are ties, or whole numbers, so one unit in the last place would show."""
    modes = [
        'nearest_mode="floor", coordinate_transformation_mode="asymmetric"',
        'nearest_mode="ceil", coordinate_transformation_mode="align_corners"',
        'nearest_mode="round_prefer_ceil"',
        'mode="linear"',
    ]
    resizes = " ".join(f'y{n} = Resize<{mode}>(x, "", "", z)' for n, mode in enumerate(modes))
    resized = model(f"z = Shape(like) {resizes} y = Concat<axis=1>(y0, y1, y2, y3)", TO_SIZES[1])
    program = sw.compile(resized, target="gfx942", dims={"n": (1, 5000), "m": (1, 5000)}, precision=precision)
    for n, m in [(1, 1), (14, 21), (26, 46), (300, 82), (2050, 4100)]:
        feeds = {"x": normal(1, 1, 2, n), "like": normal(1, 1, 3, m)}
        got = program.run(feeds, device="sim:check")
        assert_same(got, oracle(resized)(feeds), atol=1e-2 if precision else 1e-5)
