"""Operators against ONNX Runtime, where ONNX's node tests leave gaps: old opsets, odd sizes, combinations."""

import itertools

import numpy as np
import pytest

from helpers.onnx_models import assert_same, interpret, normal, one_node
from stridewise.errors import Error
from stridewise.tools.verification import reference_outputs

INT64 = np.iinfo(np.int64)


def check(op_type, x, *constants, atol=1e-5, **attributes):
    model = one_node(op_type, x, *constants, **attributes)
    assert_same(interpret(model, {"x": x}), reference_outputs(model, {"x": x}), atol=atol)


def floats(*values):
    return np.array(values, np.float32)


def random_window(seed):
    """The input's spatial shape and the attributes of a window in one to three dimensions."""
    random = np.random.default_rng(seed)
    rank = 1 + seed % 3
    kernel, strides, dilations = (random.integers(1, limit, rank) for limit in (4, 4, 3))
    attributes = {"kernel_shape": kernel.tolist(), "strides": strides.tolist()}
    auto_pad = ["SAME_UPPER", "SAME_LOWER", "VALID", None, None][seed % 5]
    if auto_pad:
        attributes["auto_pad"] = auto_pad
    else:
        attributes |= {
            "pads": random.integers(0, [*kernel, *kernel]).tolist(),
            "dilations": dilations.tolist(),
        }
    return random.integers(5, 9, rank).tolist(), attributes


@pytest.mark.parametrize("seed", range(30))
def test_conv(seed):
    space, attributes = random_window(seed)
    group = 1 + seed % 2
    weight = normal(6, 4 // group, *attributes["kernel_shape"])
    check("Conv", normal(2, 4, *space), weight, normal(6), group=group, **attributes)


@pytest.mark.parametrize("seed", range(45))
def test_conv_transpose(seed):
    space, attributes = random_window(seed)
    group = 1 + seed % 2
    if seed % 4 == 0:
        attributes["output_padding"] = [stride - 1 for stride in attributes["strides"]]
    weight = normal(4, 6 // group, *attributes["kernel_shape"])
    check("ConvTranspose", normal(2, 4, *space), weight, normal(6), group=group, **attributes)


def test_conv_transpose_spreads_a_nan_only_as_far_as_its_window():
    x = normal(1, 4, 5, 5)
    x[0, 1, 2, 2] = np.nan
    check("ConvTranspose", x, normal(4, 2, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])


@pytest.mark.parametrize("seed", range(24))
def test_conv_transpose_by_phases(seed):
    random, rank, group = np.random.default_rng(seed), 1 + seed % 3, 1 + seed % 2
    strides = random.integers(2, 4, rank)
    window = strides * random.integers(1, 4, rank) - random.integers(0, 2, rank)
    attributes = {
        "strides": strides.tolist(),
        "pads": random.integers(0, np.tile(window, 2) + 1).tolist(),
        "output_padding": random.integers(0, strides).tolist(),
    }
    weight = normal(4, 6 // group, *window.tolist())
    check("ConvTranspose", normal(2, 4, *[5] * rank), weight, normal(6), group=group, **attributes)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_pools(seed, ceil_mode):
    space, attributes = random_window(seed)
    if "SAME" in attributes.get("auto_pad", ""):
        # ONNX Runtime crops the input when the windows leave gaps, where the specification does not.
        attributes["strides"] = list(map(min, attributes["strides"], attributes["kernel_shape"]))
    x = normal(2, 3, *space)
    check("MaxPool", x, ceil_mode=ceil_mode, **attributes)
    check("LpPool", x, ceil_mode=ceil_mode, p=3, **attributes)
    for include in (0, 1):
        check("AveragePool", x, ceil_mode=ceil_mode, count_include_pad=include, **attributes)


@pytest.mark.parametrize(
    "transformation",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
@pytest.mark.parametrize(
    "mode",
    [
        *(
            {"nearest_mode": rounding}
            for rounding in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        ),
        {"mode": "linear"},
        {"mode": "cubic"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    ],
    ids=str,
)
def test_resize(transformation, mode):
    x, attributes = normal(1, 2, 14, 10), {"coordinate_transformation_mode": transformation, **mode}
    for size in [(28, 30), (7, 5), (1, 3), (20, 23), (14, 6), (6, 22)]:
        check("Resize", x, None, None, [1, 2, *size], atol=1e-4, **attributes)
    for scale in [(2, 3), (0.5, 0.7), (1.5, 1.25), (1, 0.35)]:
        check("Resize", x, None, floats(1, 1, *scale), atol=1e-4, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scale", [2, 1.5, 0.6])
def test_resize_in_old_opsets(mode, scale):
    x, scales = normal(1, 2, 6, 5), floats(1, 1, scale, scale)
    check("Resize", x, scales, mode=mode, opset=10)
    check("Resize", x, floats(), scales, mode=mode, opset=11)
    if scale > 1:
        check("Upsample", x, scales, mode=mode, opset=9)
        check("Upsample", x, scales=scales.tolist(), mode=mode, opset=7)


@pytest.mark.parametrize("step", [1, 2, -1, -3, INT64.max, INT64.min + 1])
def test_slice_clamps_its_bounds(step):
    for start, end in itertools.product([INT64.min, -6, -2, 0, 3, INT64.max], [INT64.min, -6, -1, 0, 4, 9]):
        check("Slice", normal(2, 5), [start], [end], [-1], [step])


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [[1, 2, 2, 0], [-1, 2, 1, -1], [0, -2, -1, 0], [0, 0, 0, 0]])
def test_pad(mode, pads):
    check("Pad", normal(4, 2, 5), pads, np.float32(1.5), [0, -1], mode=mode)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("attributes", [{}, {"axis": 0}, {"axis": -2}], ids=str)
def test_softmax_axis_changed_meaning_in_opset_13(op_type, opset, attributes):
    check(op_type, normal(2, 3, 4), opset=opset, **attributes)


@pytest.mark.parametrize(
    ("op_type", "opset", "attributes"),
    [
        ("Squeeze", 11, {"axes": [-2]}),
        ("Squeeze", 11, {}),
        ("Unsqueeze", 11, {"axes": [4, 0]}),
        ("ReduceSum", 11, {"axes": [2, 0], "keepdims": 0}),
        ("ReduceMean", 17, {"axes": [-1]}),
        ("Slice", 9, {"starts": [1], "ends": [99], "axes": [2]}),
        ("Pad", 10, {"pads": [0, 1, 2, 0, 0, 1], "value": 3.0}),
        ("Clip", 10, {"min": -0.5}),
        ("Split", 11, {"split": [2]}),
        ("Dropout", 10, {"ratio": 0.3}),
    ],
)
def test_inputs_that_used_to_be_attributes(op_type, opset, attributes):
    check(op_type, normal(2, 1, 4), opset=opset, **attributes)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("iji->j", [(3, 2, 3)]),
        ("ab,cd->cabd", [(2, 3), (4, 5)]),
        ("ab,bc->", [(2, 3), (3, 5)]),
        ("bA", [(2, 3)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    x, *others = (normal(*shape) for shape in shapes)
    got = interpret(one_node("Einsum", x, *others, equation=equation), {"x": x})
    assert_same(got, {"y": np.asarray(np.einsum(equation, x, *others))})


def test_int64_stays_exact():
    x = np.array([2**62 + 1, -(2**53) - 3, 7, -7])
    for op_type in ("Div", "Mod", "Max", "Sub"):
        check(op_type, x, np.array([3, 3, -2, 2]))
    assert interpret(one_node("ReduceSum", x, keepdims=0), {"x": x})["y"] == x.sum()
    assert interpret(one_node("Pow", x[2:], np.float32(21)), {"x": x[2:]})["y"].tolist() == [7**21, -(7**21)]


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("ReduceL2", {}),
        ("ReduceMean", {}),
        ("GlobalAveragePool", {}),
        ("AveragePool", {"kernel_shape": [400]}),
    ],
)
def test_f16_sums_do_not_overflow(op_type, attributes):
    x = (normal(1, 2, 400) + 300).astype(np.float16)
    want = reference_outputs(
        one_node(op_type, x.astype(np.float32), **attributes), {"x": x.astype(np.float32)}
    )
    assert_same(interpret(one_node(op_type, x, **attributes), {"x": x}), {"y": want["y"].astype(np.float16)})


def test_empty_and_rank_0_tensors():
    empty, scalar = normal(2, 0, 3), np.array(1.5, np.float32)
    check("Concat", empty, normal(2, 4, 3), axis=1)
    check("MatMul", normal(2, 0), normal(0, 3))
    check("ReduceSum", empty, [1])
    check("Tile", empty, [2, 2, 1])
    check("Tile", normal(2, 1), [0, 3])
    check("Gather", normal(4, 3), np.zeros((0, 2), np.int64))
    check("Expand", scalar, [2, 0])
    check("Softmax", empty)
    check("ReduceMax", scalar)
    check("Shape", scalar)
    check("Reshape", normal(1, 1), np.zeros(0, np.int64))


@pytest.mark.parametrize(
    ("op_type", "indices"),
    [("Gather", [-1, 2]), ("GatherElements", [[-1, 2, -3]]), ("GatherND", [[0, 3], [1, -1]])],
)
def test_an_index_out_of_range_is_refused_whether_constant_or_fed(op_type, indices):
    feeds = {"x": np.arange(1, 7).reshape(2, 3), "c0": np.array(indices)}
    model = one_node(op_type, *feeds.values())
    with pytest.raises(Error, match="out of range"):
        interpret(model, {"x": feeds["x"]})
    model.graph.input.add(name=model.graph.initializer.pop().name).type.tensor_type.elem_type = 7
    with pytest.raises(Error, match="out of range"):
        interpret(model, feeds)
