"""Dimensions with a range."""

import numpy as np
import onnx.parser
import pytest

import stridewise as sw
import stridewise.migraphx as migraphx
from helpers.checks import assert_close, normal

Range = migraphx.shape.dynamic_dimension
BATCH, THREE = Range(1, 4, {2, 4}), Range(3, 3)
GPU = migraphx.get_target("gpu")
MODEL = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
    g (float[batch, 3] x, float[batch, 3] y) => (float[?, 3] z, float[3] total) <int64[1] axes = {0}> {
        both = Concat<axis = 0>(x, y)
        z = Relu(both)
        sum = Add(x, y)
        total = ReduceSum<keepdims = 0>(sum, axes)
    }""")


def check_runs(p, rows):
    x, y = normal((rows, 3)), normal((rows, 3), seed=1)
    z, total = map(np.asarray, p.run({"x": x, "y": y}))
    assert_close(z, np.maximum(np.concatenate([x, y]), 0))
    assert_close(total, (x + y).sum(0))


def test_a_dynamic_shape():
    s = migraphx.shape(type="half_type", dyn_dims=[BATCH, THREE])
    assert s.dynamic() and s.dyn_dims() == [BATCH, THREE] and s.dyn_dims()[0].optimals == {2, 4}
    assert (repr(s), s.ndim(), s.bytes()) == ("dynamic, half_type, {[1..4], 3}", 2, 24)
    assert not (s.standard() or s.packed() or s.transposed() or s.broadcasted() or s.scalar())
    assert s != migraphx.shape(type="half_type", lens=[4, 3])
    assert s != migraphx.shape(type="half_type", dyn_dims=[Range(1, 4), THREE])
    for method in (s.lens, s.strides, s.elements):
        with pytest.raises(RuntimeError, match="use dyn_dims"):
            method()


@pytest.mark.parametrize(
    "keywords",
    [
        {"default_dyn_dim_value": BATCH},
        {"dim_params": {"batch": BATCH}},
        {"map_dyn_input_dims": {"x": [BATCH, THREE], "y": [BATCH, THREE]}},
    ],
)
def test_a_parsed_model_takes_any_size_in_range_and_so_does_its_file(keywords, tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    p = migraphx.parse_onnx(tmp_path / "m.onnx", **keywords)
    parameters = dict.fromkeys("xy", migraphx.shape(dyn_dims=[BATCH, THREE]))
    outputs = [migraphx.shape(dyn_dims=[Range(2, 8), THREE]), migraphx.shape(lens=[3])]
    assert (p.get_parameter_shapes(), p.get_output_shapes()) == (parameters, outputs)
    p.compile(GPU)
    loaded = migraphx.load_buffer(migraphx.save_buffer(p))
    assert "x = @param:x -> dynamic, float_type, {[1..4], 3}" in str(loaded)
    for each in (p, loaded):
        assert (each.get_parameter_shapes(), each.get_output_shapes()) == (parameters, outputs)
        for rows in (1, 3, 4):
            check_runs(each, rows)
        with pytest.raises(sw.Error, match=r"range 1\.\.4.*is 5"):
            check_runs(each, 5)


def test_axes_with_different_ranges_need_to_be_equal_only_where_the_model_says():
    ranges = {"x": [Range(1, 2**64 - 1), THREE], "y": [Range(2, 6), THREE]}
    p = migraphx.parse_onnx_buffer(MODEL.SerializeToString(), map_dyn_input_dims=ranges)
    p.compile(GPU)
    check_runs(p, 5)
    with pytest.raises(RuntimeError, match=r"\(Add\).*must be equal"):
        p.run({"x": normal((2, 3)), "y": normal((3, 3))})


WEIGHT, BIAS = normal((2, 3, 1, 1)), normal((3,), seed=1)
# For an input of shape (batch, 3, height, 4): an operator, its attributes, its other inputs, and NumPy's way.
OPERATORS = [
    ("squeeze", {}, [], lambda x: x),
    ("unsqueeze", {"axes": [0, 3]}, [], lambda x: x[None, :, :, None]),
    ("reshape", {"dims": [0, -1]}, [], lambda x: x.reshape(len(x), -1)),
    ("flatten", {"axis": 2}, [], lambda x: x.reshape(len(x) * 3, -1)),
    ("slice", {"axes": [2], "starts": [1], "ends": [4]}, [], lambda x: x[:, :, 1:4]),
    ("reduce_mean", {"axes": [0, 2]}, [], lambda x: x.mean((0, 2), keepdims=True)),
    ("argmax", {"axis": 2}, [], lambda x: x.argmax(2, keepdims=True)),
    ("pad", {"pads": [0, 0, 1, 0] * 2, "mode": 1}, [], lambda x: np.pad(x, [[0], [0], [1], [0]], "reflect")),
    ("pooling", {"dyn_global": True}, [], lambda x: x.mean((2, 3), keepdims=True)),
    ("pooling", {"mode": 1, "lengths": [2, 1]}, [], lambda x: np.maximum(x[:, :, 1:], x[:, :, :-1])),
    ("convolution", {}, [WEIGHT], lambda x: np.einsum("nchw,oc->nohw", x, WEIGHT[..., 0, 0])),
]


def test_operators_on_a_dynamic_parameter():
    p = migraphx.program()
    mm = p.get_main_module()
    x = mm.add_parameter("x", migraphx.shape(dyn_dims=[BATCH, THREE, Range(2, 9), Range(4, 4)]))
    results = [
        mm.add_instruction(migraphx.op(name, **attributes), [x, *map(mm.add_literal, others)])
        for name, attributes, others, _ in OPERATORS
    ]
    bias = mm.add_instruction(migraphx.op("broadcast", axis=1), [mm.add_literal(BIAS), x])
    two = mm.add_instruction(migraphx.op("multibroadcast"), [mm.add_literal(np.float32([2])), x])
    mm.add_return([*results, mm.add_instruction(migraphx.op("mul"), [bias, two])])
    assert results[2].shape().dyn_dims() == [BATCH, Range(24, 108)]
    p.compile(GPU)
    for shape in ((1, 3, 2, 4), (3, 3, 7, 4)):
        given = normal(shape)
        wanted = [*(each[-1](given) for each in OPERATORS), np.broadcast_to(BIAS[:, None, None] * 2, shape)]
        for got, want in zip(p.run({"x": given}), wanted, strict=True):
            assert_close(np.asarray(got), want)
