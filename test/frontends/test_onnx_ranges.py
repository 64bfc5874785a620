"""Operators on sizes that change. Each model is imported once, and run at several sizes."""

import numpy as np
import pytest

from helpers.onnx_models import normal, parse_model
from helpers.ranged_models import assert_matches

SOME, MAYBE_NONE, LARGER = (1, 2, 7), (0, 1, 5), (4, 5, 6, 11)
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
        "t = Concat<axis=0>(i4, back) y = CenterCropPad<axes=[2]>(x, i6)",
    ],
)
def test_images(body):
    assert_matches(model(body, IMAGE), n=LARGER, m=LARGER[:3])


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
    assert_matches(model(body, TO_SIZES[1]), n=(1, 6, 14), m=(1, 6, 21))


@pytest.mark.parametrize("scale", [2, 0.5, 1.5, 0.3, 0.7, 1 / 3])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing_by_a_scale(mode, scale):
    scales = np.array([1, 1, 2, scale], np.float32)
    resized = model(f'y = Resize<mode="{mode}">(x, "", scales)', IMAGE, scales=scales)
    assert_matches(resized, n=(1, 2), m=(4, 9, 10, 30))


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
