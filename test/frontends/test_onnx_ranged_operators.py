"""The less common operators over sizes that change. Each case is a function of its sizes."""

import numpy as np
import pytest
from onnx import helper

import stridewise as sw
from helpers.classical_models import random_forest, support_vectors
from helpers.node_models import Fixed, integers, node_model
from helpers.onnx_models import assert_same, normal, parse_model
from helpers.quantized_models import codes, scales
from helpers.ranged_nodes import changing_shapes, check_sizes, compiled, interpreted
from stridewise.support.sizes import Refused

TRIED = [(1, 1, 1), (2, 7, 1), (1, 2, 5), (5, 11, 3)]
HEADS, SIZE = 4, 16
WIDTH = HEADS * SIZE


def weight(*shape, scale=1.0):
    return Fixed(normal(*shape) * np.float32(scale))


def other(*shape):
    return np.flip(normal(*shape)).copy()


def ints(values):
    return np.array(values, np.int32)


def microsoft(op_type, *inputs, **attributes):
    return node_model(f"com.microsoft.{op_type}", *inputs, **attributes)


def ml(op_type, *inputs, **attributes):
    return node_model(f"ai.onnx.ml.{op_type}", *inputs, **attributes)


def from_text(text, **feeds):
    return parse_model(text), feeds


def boxes(count):
    corner, size = np.random.default_rng(count).uniform(-3, 9, (2, count, 2)).astype(np.float32)
    return np.hstack([corner, corner + abs(size)])


def roi_align(ratio):
    options = {"output_height": 2, "output_width": 3, "sampling_ratio": ratio}
    return lambda b, h, n: node_model(
        "RoiAlign", normal(b, 4, h, h + n), boxes(n), integers(0, b, n), **options
    )


def grid_sample(mode, padding):
    return lambda b, h, n: node_model(
        "GridSample", normal(b, 2, h + 1, n + 1), normal(b, n, h, 2), mode=mode, padding_mode=padding
    )


INDEXED = {
    "top k": lambda b, n: node_model("TopK", normal(b, n + 2, 2).round(), Fixed([3]), axis=1, outputs=2),
    "top k of a size": lambda b, n: from_text(
        """(float[?,?] x) => (float[?,?] y, int64[?,?] i) {
            n = Shape<start = 1>(x)  five = Constant<value = int64[1] {5}>()  k = Min(n, five)
            y, i = TopK<largest = 0>(x, k)
        }""",
        x=normal(b, n),
    ),
    "scatter rows": lambda b, n: node_model(
        "ScatterND", normal(b, 3), integers(-b, b, n, 1), other(n, 3), reduction="add"
    ),
    "scatter points": lambda b, n, m: node_model(
        "ScatterND", normal(b, m), integers(0, [b, m], n, 2), other(n), reduction="max"
    ),
    "scatter elements": lambda b, n, m: node_model(
        "ScatterElements", normal(b, m), integers(-m, m, b, n), other(b, n), axis=1
    ),
    "scatter into some rows": lambda b, n, m: node_model(
        "ScatterElements", normal(b + 1, m), integers(0, m, b, n), other(b, n), axis=1, reduction="mul"
    ),
    "cache update": lambda b, n, m: node_model(
        "TensorScatter", normal(b, 2, n + m, 3), other(b, 2, n, 3), integers(0, m + 1, b), opset=24
    ),
    "unpool": lambda b, n: node_model(
        "MaxUnpool",
        normal(b, 2, n),
        np.arange(b * 2 * n).reshape(b, 2, n) * 2 + 1,
        kernel_shape=[2],
        strides=[2],
    ),
    "grid sample": grid_sample("linear", "zeros"),
    "grid sample, reflected": grid_sample("nearest", "reflection"),
    "grid sample, border": grid_sample("linear", "border"),
    "adaptive roi align": roi_align(0),
    "roi align": roi_align(2),
    "roi pool": lambda b, h, n: node_model(
        "MaxRoiPool",
        normal(b, 2, h, h + 2),
        np.hstack([integers(0, b, n, 1).astype("f"), boxes(n)]),
        pooled_shape=[2, 2],
    ),
    "deformable conv": lambda b, h, w: node_model(
        "DeformConv",
        normal(b, 2, h + 1, w + 1),
        weight(3, 2, 2, 2),
        normal(b, 8, h, w),
        None,
        other(b, 4, h, w),
    ),
    "stft": lambda b, n: node_model("STFT", normal(b, 3 * n + 5, 1), Fixed(2), weight(8)),
    "dft of a given length": lambda b, n: node_model("DFT", normal(b, n, 2), Fixed(6)),
    "determinant": lambda b: node_model("Det", normal(b, 3, 3)),
    "crop": lambda b, h: node_model("Crop", normal(b, 2, h + 3, 5), border=[1, 2, 0, 1], opset=9),
    "sequence": lambda b, n: from_text(
        """(float[?,?] a, float[?,?] b) => (float[?,?] y) {
            first = Shape<end = 1>(a)  second = Shape<end = 1>(b)  split = Concat<axis = 0>(second, first)
            both = SequenceConstruct(a, b)  joined = ConcatFromSequence<axis = 0>(both)
            parts = SplitToSequence(joined, split)  one = Constant<value = int64 {1}>()
            y = SequenceAt(parts, one)
        }""",
        a=normal(b, 2),
        b=normal(n, 2),
    ),
}

PROJECTION = weight(WIDTH, 3 * WIDTH, scale=0.1), weight(3 * WIDTH)
NORM = weight(WIDTH), Fixed(other(WIDTH))


def padding(b, keys):
    return ints(np.arange(keys) < integers(1, keys + 1, b, 1))


FUSED = {
    "attention": lambda b, n: microsoft(
        "Attention", normal(b, n, WIDTH), *PROJECTION, padding(b, n), num_heads=HEADS
    ),
    "attention with lengths and a past": lambda b, n, m: microsoft(
        "Attention",
        normal(b, n, WIDTH),
        *PROJECTION,
        padding(b, n + m - 1).sum(1, np.int32),
        normal(2, b, HEADS, m - 1, SIZE),
        num_heads=HEADS,
        unidirectional=1,
        outputs=2,
    ),
    "attention with ends and starts": lambda b, n: microsoft(
        "Attention", normal(b, n, WIDTH), *PROJECTION, ints([n] * b + [n // 2] * b), num_heads=HEADS
    ),
    "cross attention": lambda b, n, m: microsoft(
        "MultiHeadAttention",
        *(normal(b, n, WIDTH), normal(b, m, WIDTH), other(b, m, WIDTH)),
        *(PROJECTION[1], padding(b, m), normal(1, HEADS, n, m)),
        num_heads=HEADS,
    ),
    "causal attention": lambda b, n, m: microsoft(
        "MultiHeadAttention",
        *(normal(b, n, WIDTH), other(b, n, WIDTH), -normal(b, n, WIDTH), None, None, None),
        *(normal(b, HEADS, m - 1, SIZE), other(b, HEADS, m - 1, SIZE)),
        num_heads=HEADS,
        unidirectional=1,
        outputs=3,
    ),
    "embedding": lambda b, n: microsoft(
        "EmbedLayerNormalization",
        *(ints(integers(0, 7, b, n)), ints(integers(0, 2, b, n))),
        *(weight(7, WIDTH), weight(11, WIDTH), weight(2, WIDTH), *NORM, padding(b, n)),
        outputs=2,
    ),
    "skip norm": lambda b, n: microsoft(
        "SkipLayerNormalization", normal(b, n, WIDTH), other(b, n, WIDTH), *NORM, outputs=["y", "", "", "sum"]
    ),
    "skip rms": lambda b, n: microsoft(
        "SkipSimplifiedLayerNormalization", normal(b, n, WIDTH), other(b, n, WIDTH), NORM[0]
    ),
    "gelu": lambda b, n: microsoft("BiasGelu", normal(b, n, WIDTH), NORM[0]),
    "matmul": lambda b, n, m: microsoft("FusedMatMul", normal(b, n, 4), other(b, m, 4), transB=1, alpha=0.5),
    "conv": lambda b, h, w: microsoft(
        "FusedConv", normal(b, 2, h, w), weight(3, 2, 3, 3), pads=[1] * 4, activation="Relu"
    ),
}


def u8(*shape):
    return codes(shape, "u8"), Fixed(0.0371, "f"), Fixed(113, "u1")


def quantized_weight(*shape):
    return Fixed(codes(shape, "u8")), Fixed(0.0213, "f"), Fixed(120, "u1")


RESULT = Fixed(0.913, "f"), Fixed(100, "u1")
QUANTIZED = {
    "dynamic": lambda b, n: node_model("DynamicQuantizeLinear", normal(b, n, 5), outputs=3),
    "quantize each row": lambda b, n: node_model("QuantizeLinear", normal(b, n), scales(b), axis=0),
    "dequantize blocks": lambda b, n: node_model(
        "DequantizeLinear", codes((b, 4 * n - 1), "i8"), scales(b, n), block_size=4
    ),
    "integer matmul": lambda b, n, m: node_model(
        "MatMulInteger",
        codes((b, n, m), "u8"),
        codes((b, m, 3), "u8"),
        Fixed(7, "u1"),
        codes((b, 1, 3), "u8"),
    ),
    "dynamic matmul": lambda b, n: microsoft(
        "DynamicQuantizeMatMul", normal(b, n, 8), *quantized_weight(8, 4)
    ),
    "conv": lambda b, h, w: node_model(
        "QLinearConv", *u8(b, 2, h, w), *quantized_weight(3, 2, 3, 3), *RESULT, pads=[1] * 4
    ),
    "gemm": lambda b: microsoft("QGemm", *u8(b, 8), *quantized_weight(8, 4), None, *RESULT),
    "add": lambda b, n: microsoft("QLinearAdd", *u8(b, n), *u8(n), *RESULT),
    "global pool": lambda b, h, w: microsoft("QLinearGlobalAveragePool", *u8(b, 3, h, w), *RESULT),
    "pool": lambda b, h, w: microsoft(
        "QLinearAveragePool", *u8(b, 2, h + 1, w + 1), *RESULT, kernel_shape=[2, 2], strides=[2, 2]
    ),
    "four bits": lambda b, n: microsoft(
        "MatMulNBits",
        normal(b, n, 64),
        Fixed(codes((8, 2, 16), "u8")),
        Fixed(scales(8, 2)),
        K=64,
        N=8,
        block_size=32,
    ),
    "gathered blocks": lambda b, n: microsoft(
        "GatherBlockQuantized",
        Fixed(codes((9, 16), "u8")),
        integers(0, 9, b, n),
        Fixed(scales(9, 2)),
        block_size=16,
    ),
}

LABELS = {"classlabels_ints": [5, 3, 9], "outputs": 2}
CLASSICAL = {
    "trees": lambda b: ml("TreeEnsembleRegressor", normal(b, 3).round(), **random_forest(2)),
    "linear": lambda b: ml(
        "LinearClassifier",
        normal(b, 2),
        coefficients=normal(6).tolist(),
        intercepts=[0.1, 0.0, 0.2],
        **LABELS,
    ),
    "svm": lambda b: ml(
        "SVMClassifier",
        normal(b, 3),
        vectors_per_class=[2, 1, 2],
        coefficients=normal(10).tolist(),
        rho=[0.1, -0.2, 0.3],
        prob_a=[-3.0, -2.0, -4.0],
        prob_b=[0.1, 0.2, -0.3],
        **support_vectors("RBF", 5) | LABELS,
    ),
    "normalizer": lambda b, n: ml("Normalizer", normal(b, n), norm="L2"),
    "scaler": lambda b: ml("Scaler", normal(b, 2), offset=[1.0, 2.5], scale=[0.5, -2.0]),
    "one hot": lambda b: ml("OneHotEncoder", integers(0, 6, b, 2), cats_int64s=[4, 1, 2]),
    "labels": lambda b: ml("LabelEncoder", integers(0, 6, b), keys_int64s=[4, 1], values_floats=[0.5, 2.0]),
    "columns": lambda b, n: ml("ArrayFeatureExtractor", normal(b, 4), integers(0, 4, n)),
    "vectors": lambda b: ml("FeatureVectorizer", normal(b, 3), normal(b, 2), inputdimensions=[3, 2]),
    "distances": lambda b, n, m: microsoft("CDist", normal(b, m), other(n, m), metric="sqeuclidean"),
    "n-grams": lambda b, n: node_model(
        "TfIdfVectorizer",
        integers(0, 3, b, n),
        pool_int64s=[0, 2, 1, 2, 2, 2, 0, 1, 2],
        ngram_counts=[0, 2, 6],
        ngram_indexes=[4, 0, 2, 1, 3],
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
        mode="TF",
    ),
}
CASES = INDEXED | FUSED | CLASSICAL | {f"quantized {name}": case for name, case in QUANTIZED.items()}


def agree(got, want):
    assert_same(got, want, atol=2e-5)


@pytest.mark.parametrize("name", CASES)
def test_one_graph_serves_every_size(name):
    check_sizes(CASES[name], TRIED, apart=True, compare=agree)


@pytest.mark.parametrize("name", ["roi pool", "stft", "causal attention", "trees"])
def test_one_program_serves_every_size(name):
    check_sizes(CASES[name], TRIED, runner=compiled, compare=agree)


def grouped_query(**options):
    """As a decoder is exported: its mask's length is the total."""

    def case(b, new, past):
        q, k, v = normal(b, new, WIDTH), normal(b, new, 2 * SIZE), other(b, new, 2 * SIZE)
        cache = normal(b, 2, past, SIZE), other(b, 2, past, SIZE)
        # A prompt is padded on the right, and a later step follows pasts of unequal lengths.
        last = ints(np.maximum(past + new - 1 - np.arange(b), new - 1 if past else 0))
        tables = (Fixed(f(normal(20, SIZE // 2))) for f in (np.cos, np.sin))
        inputs = q, k, v, *cache, last, ints([0] * (past + new)), *tables
        model, feeds = microsoft(
            "GroupQueryAttention", *inputs, outputs=3, num_heads=HEADS, kv_num_heads=2, do_rotary=1, **options
        )
        model.graph.node[0].input[6] = "total"
        model.graph.node.insert(0, helper.make_node("Cast", ["size"], ["total"], to=6))
        model.graph.node.insert(0, helper.make_node("Size", ["x6"], ["size"]))
        return model, feeds

    return case


@pytest.mark.parametrize(
    ("options", "apart"), [({}, True), ({"local_window_size": 3}, False), ({"causal": 0}, False)]
)
def test_group_query_attention_takes_a_prompt_and_each_later_step(options, apart):
    tried = [(1, 5, 0), (1, 1, 0), (3, 4, 0), (1, 1, 5), (3, 1, 6), (1, 3, 4)]
    check_sizes(grouped_query(**options), tried, apart=apart, compare=agree)


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("embedding", (1, 12), "only 11 have an embedding"),
        ("top k", (1, 0), "cannot take 3 elements"),
        ("stft", (1, 0), "frames of 8 every 2 do not fit"),
    ],
)
def test_sizes_that_the_operator_cannot_take_are_refused(name, sizes, message):
    run = interpreted(*changing_shapes(CASES[name], apart=True))
    with pytest.raises(Refused, match=message):
        run(CASES[name](*sizes)[1])


@pytest.mark.parametrize(
    "case", [lambda n: node_model("DFT", normal(1, n, 2)), lambda n: node_model("Det", normal(n, n))]
)
def test_a_size_that_must_be_fixed_is_named(case):
    with pytest.raises(sw.Error, match='give "n" a fixed size'):
        interpreted(*changing_shapes(case, apart=False))
