"""Each operator of `migraphx.op` against NumPy, or against ONNX Runtime where NumPy has no counterpart."""

import math

import numpy as np
import onnxruntime
import pytest

import stridewise.migraphx as migraphx
from helpers.onnx_models import normal, one_node
from stridewise.migraphx._operators import OPERATORS

TYPES, MODES = migraphx.shape.type_t, migraphx.op.pooling_mode
X, Y, IMAGE, FILTERS = normal(2, 3, 4), normal(2, 3, 4)[::-1].copy(), normal(1, 4, 7, 6), normal(6, 2, 3, 2)
UNIT, POSITIVE = np.tanh(X), abs(X) + 1
WHOLE, DIVISORS = np.int32([7, -7, 5, -1]), np.int32([2, 2, -3, 4])
TIES, FLAGS = np.float32([[1, 5, 5, 1], [2, 2, 0, 0]]), np.array([[True, False], [True, True]])
EXTREMES, BYTES = np.float32([1e10, -1e10, np.inf, -3.75, 200]), np.int8([[127, -128], [100, 3]])
BEYOND_F32 = np.int32([2**24 + 1, 10**8 - 1])


def case(name, inputs, expected, **attributes):
    return name, inputs, expected, attributes


def reference(op_type, *constants, **attributes):
    model = one_node(op_type, IMAGE, *constants, **attributes)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": IMAGE})[0]


def window(op_type, ours, pads=(1, 0, 1, 1), **theirs):
    expected = reference(op_type, kernel_shape=[3, 2], strides=[2, 2], pads=pads, **theirs)
    return case("pooling", [IMAGE], expected, lengths=[3, 2], stride=[2, 2], padding=pads, **ours)


CASES = {
    "unary": [
        *(case(name, [UNIT], getattr(np, name)(UNIT)) for name in ["abs", "ceil", "floor", "exp", "sign"]),
        *(
            case(name, [UNIT], getattr(np, name)(UNIT))
            for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
        ),
        *(
            case(f"a{name}", [UNIT], getattr(np, f"arc{name}")(UNIT))
            for name in ["sin", "cos", "tan", "sinh", "tanh"]
        ),
        *(case(name, [POSITIVE], getattr(np, name)(POSITIVE)) for name in ["log", "log2", "sqrt"]),
        case("acosh", [POSITIVE], np.arccosh(POSITIVE)),
        case("rsqrt", [POSITIVE], POSITIVE**-0.5),
        case("recip", [X], 1 / X),
        case("log2", [1 << np.arange(31, dtype=np.int32)], np.arange(31, dtype=np.int32)),
        case("floor", [BEYOND_F32], BEYOND_F32),
        case("sqrt", [BEYOND_F32], np.int32([4096, 9999])),
        case("reduce_mean", [BEYOND_F32], np.int32([58388608]), axes=[0]),
        case("neg", [X], -X),
        case("erf", [X], np.vectorize(math.erf, "f")(X)),
        case("sigmoid", [X], 1 / (1 + np.exp(-X))),
        case("relu", [X], np.maximum(X, 0)),
        case("leaky_relu", [X], np.where(X > 0, X, X / 100)),
        case("elu", [X], np.where(X > 0, X, 2 * np.expm1(X)), alpha=2.0),
        case("nearbyint", [TIES / 2], np.rint(TIES / 2)),
        case("isnan", [EXTREMES], np.isnan(EXTREMES)),
        case("isinf", [EXTREMES], np.isinf(EXTREMES)),
        case("not", [TIES], np.float32(TIES == 0)),
    ],
    "binary": [
        case("add", [X, Y], X + Y),
        case("sub", [X, Y], X - Y),
        case("mul", [X, Y], X * Y),
        case("div", [X, Y], X / Y),
        case("div", [WHOLE, DIVISORS], np.int32([3, -3, -1, 0])),
        case("mod", [WHOLE, DIVISORS], WHOLE % DIVISORS),
        case("fmod", [WHOLE, DIVISORS], np.fmod(WHOLE, DIVISORS)),
        case("bitwise_and", [WHOLE, DIVISORS], WHOLE & DIVISORS),
        case("pow", [POSITIVE, Y], POSITIVE**Y),
        case("max", [X, Y], np.maximum(X, Y)),
        case("min", [X, Y], np.minimum(X, Y)),
        case("sqdiff", [X, Y], (X - Y) ** 2),
        case("prelu", [X, Y], np.where(X < 0, X * Y, X)),
        *(case(name, [X, Y], np.float32(getattr(np, name)(X, Y))) for name in ["equal", "less", "greater"]),
        *(
            case(name, [FLAGS, FLAGS.T], getattr(np, name)(FLAGS, FLAGS.T))
            for name in ["logical_and", "logical_or", "logical_xor"]
        ),
        case("clip", [X, -POSITIVE / 4, POSITIVE / 4], np.clip(X, -POSITIVE / 4, POSITIVE / 4)),
        case("where", [X > 0, X, Y], np.where(X > 0, X, Y)),
        case("dequantizelinear", [BYTES, TIES[:, :2], BYTES.T], (np.float32(BYTES) - BYTES.T) * TIES[:, :2]),
    ],
    "conversions": [
        case("convert", [EXTREMES], np.float16([65504, -65504, np.inf, -3.75, 200])),
        case("convert", [EXTREMES], np.int8([127, -128, 127, -3, 127]), target_type=int(TYPES.int8_type)),
        case(
            "convert",
            [EXTREMES],
            np.int32([2**31 - 1, -(2**31), 2**31 - 1, -3, 200]),
            target_type=TYPES.int32_type,
        ),
        case("convert", [WHOLE], np.uint8([7, 0, 5, 0]), target_type="uint8_type"),
        case("convert", [TIES], TIES != 0, target_type=TYPES.bool_type),
    ],
    "movement": [
        case("identity", [X], X),
        case("contiguous", [X.T], X.T),
        case("layout", [X], X, permutation=[0, 2, 1]),
        case("transpose", [X], X.transpose(2, 0, 1), permutation=[2, 0, 1]),
        case("reshape", [X], X.reshape(2, 2, 6), dims=[0, -1, 6]),
        case("reshape_lazy", [X], X.reshape(6, 4), dims=[6, 4]),
        case("flatten", [X], X.reshape(6, 4), axis=-1),
        case("squeeze", [IMAGE], IMAGE[0]),
        case("unsqueeze", [X], X[:, None, ..., None], axes=[1, -1]),
        case("slice", [X], X[:, 1:, :-1], axes=[2, 1], starts=[0, 1], ends=[-1, 99]),
        case("step", [X], X[..., ::3], axes=[2], steps=[3]),
        case("reverse", [X], X[::-1, :, ::-1], axes=[0, -1]),
        case("broadcast", [X[0, :, 0]], np.broadcast_to(X[:1, :, :1], X.shape), axis=1, out_lens=[2, 3, 4]),
        case("multibroadcast", [X[0, 0], Y], np.broadcast_to(X[0, 0], X.shape)),
        case("scalar", [np.float32(3)], np.full((2, 2), 3, "f"), scalar_bcst_dims=[2, 2]),
        case("concat", [X, Y, X], np.concatenate([X, Y, X], 1), axis=1),
        case("gather", [X, np.int32([[2, -3]])], X[:, [[2, 0]]], axis=1),
        case("gather", [X, np.int32(1)], X[:, 1], axis=1),
        case("pad", [TIES], np.pad(TIES, [(1, 0), (0, 2)], constant_values=7), pads=[1, 0, 0, 2], value=7.0),
        case("pad", [TIES], np.pad(TIES, [(1, 0), (0, 2)], "reflect"), pads=[1, 0, 0, 2], mode=1),
    ],
    "rows": [
        *(
            case(f"reduce_{kind}", [X], getattr(X, kind)((0, 2), keepdims=True), axes=[0, -1])
            for kind in ["sum", "prod", "mean", "max", "min"]
        ),
        case("reduce_all", [FLAGS], FLAGS.all(1, keepdims=True), axes=[1]),
        case("reduce_any", [~FLAGS], (~FLAGS).any(1, keepdims=True), axes=[1]),
        case("argmax", [TIES], np.int64([[1], [0]]), axis=1),
        case("argmin", [TIES], np.int64([[3], [3]]), axis=-1, select_last_index=True),
        case("softmax", [IMAGE], reference("Softmax", axis=1)),
        case("logsoftmax", [IMAGE], reference("LogSoftmax", axis=2), axis=2),
        case(
            "prefix_scan_sum",
            [TIES],
            np.float32([[11, 6, 1, 0], [2, 0, 0, 0]]),
            axis=1,
            exclusive=True,
            reverse=True,
        ),
        case("topk", [X], (-np.sort(-X, 1)[:, :2], np.argsort(-X, 1)[:, :2]), k=2, axis=1),
    ],
    "products and windows": [
        case("dot", [X, Y.mT], X @ Y.mT),
        case("quant_dot", [BYTES, BYTES], np.int32(BYTES) @ np.int32(BYTES)),
        case(
            "convolution",
            [IMAGE, FILTERS],
            reference("Conv", FILTERS, pads=[1, 2, 1, 2], strides=[2, 1], dilations=[1, 2], group=2),
            padding=[1, 2],
            stride=[2, 1],
            dilation=[1, 2],
            group=2,
        ),
        window("MaxPool", {"mode": MODES.max, "ceil_mode": True}, (1, 0, 0, 0), ceil_mode=1),
        window("AveragePool", {}),
        case(
            "pooling",
            [IMAGE],
            IMAGE.mean((2, 3), keepdims=True),
            lengths=[9999] * 2,
            stride=[9999] * 2,
            ceil_mode=True,
        ),
        window("AveragePool", {"count_include_pad": True}, count_include_pad=1),
        window("LpPool", {"mode": MODES.lpnorm, "lp_order": 3}, p=3),
    ],
}


def test_every_operator_has_a_case():
    elsewhere = {"get_tuple_elem", "nonzero", "nonmaxsuppression"}
    assert {name for cases in CASES.values() for name, *_ in cases} == OPERATORS.keys() - elsewhere


@pytest.mark.parametrize("family", CASES)
def test_values(family):
    p, params, returned, wanted = migraphx.program(), {}, [], []
    mm = p.get_main_module()
    for name, inputs, expected, attributes in CASES[family]:
        given = {f"x{len(params) + n}": migraphx.argument(x) for n, x in enumerate(inputs)}
        params |= given
        operands = [mm.add_parameter(key, x.get_shape()) for key, x in given.items()]
        result = mm.add_instruction(migraphx.op(name, **attributes), operands)
        if isinstance(expected, tuple):
            returned += [mm.add_instruction(migraphx.op("get_tuple_elem", index=n), [result]) for n in (0, 1)]
            wanted += [(name, each) for each in expected]
        else:
            returned.append(result)
            wanted.append((name, expected))
    mm.add_return(returned)
    shapes = p.get_output_shapes()
    p.compile(migraphx.get_target("gpu"))
    assert p.get_output_shapes() == shapes
    for result, shape, (name, expected) in zip(p.run(params), shapes, wanted, strict=True):
        assert result.get_shape() == shape, name
        tolerance = 1e-5 if expected.dtype == np.float32 else 0
        np.testing.assert_allclose(
            np.array(result), expected, tolerance, tolerance, err_msg=name, strict=True
        )
