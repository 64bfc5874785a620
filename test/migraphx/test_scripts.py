"""The ways in which scripts use MIGraphX, on the simulator."""

import struct

import numpy as np
import onnx
import pytest

import stridewise as sw
import stridewise.migraphx as migraphx
from helpers.onnx_models import normal, parse_model
from stridewise.runtime import devices
from stridewise.runtime.driver import DriverAbsent

GPU = migraphx.get_target("gpu")
WEIGHT = normal(32, 16)
LAYER = "(float[batch, 32] x, float gain) => (float[batch, 16] y, float total) {\n" + (
    "p = MatMul(x, w) y = Mul(p, gain) total = ReduceSum<keepdims=0>(x) }"
)


@pytest.fixture
def layer(tmp_path):
    onnx.save(parse_model(LAYER, initializers={"w": WEIGHT}), tmp_path / "layer.onnx")
    return str(tmp_path / "layer.onnx")


def check_layer(p, tolerance=1e-5):
    x = normal(*p.get_parameter_shapes()["x"].lens())
    y, total = p.run({"x": x, "gain": migraphx.argument(np.array(2, "f")), "unused": x})
    np.testing.assert_allclose(y, 2 * x @ WEIGHT, atol=10 * tolerance)
    assert total.tolist() == [pytest.approx(x.sum(), abs=1e-4)]
    return np.array(y)


def test_a_broadcast_keeps_its_strides_and_needs_no_kernel(capsys):
    p = migraphx.program()
    mm = p.get_main_module()
    x = mm.add_parameter("x", migraphx.shape(type="float_type", lens=[2, 1, 4]))
    mm.add_return([mm.add_instruction(migraphx.op("multibroadcast", out_lens=[2, 4, 4]), [x])])
    p.compile(migraphx.get_target("gpu"), offload_copy=False)
    p.print()
    assert capsys.readouterr().out.strip().splitlines() == [
        'module: "main"',
        "x = @param:x -> float_type, {2, 1, 4}, {4, 4, 1}",
        "main:#output_0 = @param:main:#output_0 -> float_type, {2, 4, 4}, {4, 0, 1}",
        "@2 = multibroadcast[out_lens={2, 4, 4},out_dyn_dims={}](x) -> float_type, {2, 4, 4}, {4, 0, 1}",
        "@3 = @return(@2)",
    ]
    assert p._compiled.launches == []
    params = {
        name: migraphx.to_gpu(migraphx.generate_argument(s, len(name)))
        for name, s in p.get_parameter_shapes().items()
    }
    result = migraphx.from_gpu(p.run(params)[-1])
    assert result.get_shape().strides() == [4, 0, 1]
    np.testing.assert_array_equal(result, np.broadcast_to(params["x"], (2, 4, 4)))
    assert params["main:#output_0"] == result


@pytest.mark.parametrize(
    ("options", "batch"),
    [
        ({}, 1),
        ({"default_dim_value": 3}, 3),
        ({"default_dim_value": 3, "map_input_dims": {"x": [5, 32], "gain": [1]}}, 5),
        ({"dim_params": {"batch": migraphx.shape.dynamic_dimension(2, 2)}}, 2),
    ],
)
def test_sizes_of_a_parsed_model(layer, options, batch):
    p = migraphx.parse_onnx(layer, **options)
    assert p.get_parameter_names() == ["x", "gain"]
    assert list(map(str, p.get_output_shapes())) == [
        f"float_type, {{{batch}, 16}}, {{16, 1}}",
        "float_type, {1}, {0}",
    ]


def test_given_lens_override_fixed_ones_and_a_wrong_name_is_reported():
    model = parse_model("(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }").SerializeToString()
    with pytest.warns(UserWarning, match='names "z"'):
        p = migraphx.parse_onnx_buffer(model, map_input_dims={"x": [3, 4], "z": [1]})
    assert p.get_output_shapes()[0].lens() == [3, 4]


def test_a_buffer_with_external_data(layer, tmp_path):
    onnx.save(onnx.load(layer), tmp_path / "split.onnx", save_as_external_data=True)
    p = migraphx.parse_onnx_buffer(
        (tmp_path / "split.onnx").read_bytes(), 3, external_data_path=str(tmp_path)
    )
    p.compile(t=migraphx.get_target("ref"), offload_copy=False)
    assert p.get_parameter_names() == ["x", "gain"]
    check_layer(p)


@pytest.mark.parametrize(
    ("quantize", "tolerance"), [(migraphx.quantize_fp16, 4e-3), (migraphx.quantize_bf16, 3e-2)]
)
def test_quantizing_rounds_inside_and_keeps_the_types_outside(layer, quantize, tolerance):
    p = migraphx.parse_onnx(layer, 3)
    quantize(p)
    p.compile(GPU)
    y = check_layer(p, tolerance)
    assert y.dtype == np.float32 and abs(y - 2 * normal(3, 32) @ WEIGHT).max() > tolerance / 10


@pytest.mark.parametrize("quantize", [migraphx.quantize_int8, migraphx.quantize_fp8])
def test_quantizing_to_bytes_takes_samples_as_arguments(layer, quantize):
    p, sample, gain = migraphx.parse_onnx(layer, 3), 2 * normal(3, 32), np.array(2, "f")
    quantize(p, GPU, [{"x": migraphx.argument(sample), "gain": gain}])
    sample[:] = np.nan
    migraphx.quantize_fp16(p)
    p.compile(GPU)
    y, _ = map(np.array, p.run({"x": normal(3, 32), "gain": gain}))
    exact = 2 * normal(3, 32) @ WEIGHT
    assert 3e-3 < np.linalg.norm(y - exact) / np.linalg.norm(exact) < 0.08


def test_only_the_named_products_are_quantized(layer):
    p = migraphx.parse_onnx(layer, 3)
    migraphx.quantize_int8(p, GPU, [{"x": normal(3, 32), "gain": 2.0}], ["convolution"])
    p.compile(GPU)
    check_layer(p, 4e-3)


@pytest.mark.parametrize("offload_copy", [True, False])
def test_a_saved_program_is_a_plain_swx(layer, tmp_path, offload_copy):
    p = migraphx.parse_onnx(layer, 3)
    p.compile(GPU, offload_copy)
    migraphx.save(p, str(tmp_path / "m.mxr"), format="msgpack")
    parameters = [] if offload_copy else ["main:#output_0", "main:#output_1"]
    assert list(sw.load(tmp_path / "m.mxr").outputs) == (parameters or ["y", "total"])
    for loaded in (migraphx.load(str(tmp_path / "m.mxr")), migraphx.load_buffer(migraphx.save_buffer(p))):
        assert loaded.is_compiled() and loaded == p
        assert loaded.get_parameter_names() == ["x", "gain", *parameters]
        check_layer(loaded)


def test_saving_before_compiling(layer):
    p = migraphx.parse_onnx(layer, 3)
    loaded = migraphx.load_buffer(migraphx.save_buffer(p))
    assert not p.is_compiled() and loaded.sort() == p.sort() != migraphx.parse_onnx(layer, 2)
    loaded.compile(GPU, offload_copy=False)
    assert "main:#output_1" in loaded.get_parameter_shapes()
    check_layer(loaded)


def test_editing_a_parsed_model(layer):
    p = migraphx.parse_onnx(layer, 3)
    mm = p.get_main_module()
    y, _ = list(mm)[-1].inputs()
    mm.replace_return([mm.add_instruction(migraphx.op("neg"), [y])])
    p.compile(GPU)
    (result,) = p.run({"x": normal(3, 32), "gain": np.float32([1])})
    np.testing.assert_allclose(result, -normal(3, 32) @ WEIGHT, atol=1e-4)


def test_branches_literals_and_no_return():
    p = migraphx.program()
    mm, branches = p.get_main_module(), [p.create_module(name) for name in ("yes", "no")]
    flag = mm.add_parameter("flag", migraphx.shape(type="bool", lens=[1], strides=[0]))
    values = np.float32([1, -2])
    literal = mm.add_literal(values)
    values[0] = 9
    for branch, name in zip(branches, ("abs", "neg")):
        branch.add_return([branch.add_instruction(migraphx.op(name), [literal])])
    chosen = mm.add_instruction(migraphx.op("if"), [flag], branches)
    mm.add_instruction(migraphx.op("get_tuple_elem", index=0), [chosen])
    assert "@1 = @literal{1, -2} -> float_type, {2}, {1}" in str(p)
    p.compile(GPU)
    assert [p.run({"flag": np.bool_(b)})[0].tolist() for b in (True, False)] == [[1, 2], [-1, 2]]


def test_only_the_branch_that_is_taken_is_checked():
    p = migraphx.program()
    mm, (outer, inner, plain) = p.get_main_module(), map(p.create_module, ("outer", "inner", "plain"))
    a, b, x = (mm.add_parameter(name, migraphx.shape(type="int32_type", lens=[1])) for name in "abx")

    def choose(module, condition, branch):
        chosen = module.add_instruction(migraphx.op("if"), [condition], [branch, plain])
        module.add_return([module.add_instruction(migraphx.op("get_tuple_elem"), [chosen])])

    plain.add_return([x])
    inner.add_instruction(migraphx.op("recip"), [outer.add_instruction(migraphx.op("neg"), [x])])
    choose(outer, b, inner)
    choose(mm, a, outer)
    p.compile(GPU)

    def run(*values):
        return p.run({name: np.int32([value]) for name, value in zip("abx", values)})[0].tolist()

    assert [run(0, 1, 0), run(1, 0, 0), run(1, 1, 1)] == [[0], [0], [-1]]
    with pytest.raises(sw.Error, match=r"inner:@0.* divided by zero"):
        run(1, 1, 0)


def test_pointers_on_the_simulator_are_the_hosts(layer):
    p = migraphx.parse_onnx(layer, 3)
    p.compile(GPU, offload_copy=False)
    shapes = p.get_parameter_shapes()
    arrays = {name: np.ones(s.lens(), "f") for name, s in shapes.items()}
    p.run_async(
        {n: migraphx.argument_from_pointer(shapes[n], a.ctypes.data) for n, a in arrays.items()},
        0,
        "ihipStream_t",
    )
    migraphx.gpu_sync()
    assert arrays["main:#output_1"].tolist() == [96]


def test_with_no_hip_library_there_is_one_warning(layer, monkeypatch):
    def absent(kind):
        raise DriverAbsent(kind)

    monkeypatch.delenv("STRIDEWISE_DEVICE")
    monkeypatch.setattr(devices, "_driver", absent)
    monkeypatch.setattr(devices, "_gpus", {})
    p = migraphx.parse_onnx(layer, 3)
    p.compile(GPU, offload_copy=False)
    with pytest.warns(RuntimeWarning, match="simulated") as caught:
        params = {
            name: migraphx.to_gpu(migraphx.fill_argument(s, 1))
            for name, s in p.get_parameter_shapes().items()
        }
        assert [migraphx.from_gpu(p.run(params)[-1]).tolist() for _ in range(2)] == [[96], [96]]
    assert len(caught) == 1


def test_shapes():
    def properties(**keywords):
        s = migraphx.shape(lens=[2, 3, 4], **keywords)
        kinds = ("standard", "packed", "transposed", "broadcasted", "scalar")
        return s.strides(), s.bytes(), {kind for kind in kinds if getattr(s, kind)()}

    assert properties(type="int64_t") == ([12, 4, 1], 192, {"standard", "packed"})
    assert properties(type="half", permutation=[2, 0, 1]) == ([3, 1, 6], 48, {"packed", "transposed"})
    assert properties(strides=[4, 0, 1]) == ([4, 0, 1], 32, {"broadcasted"})
    assert properties(strides=[0, 0, 0]) == ([0, 0, 0], 4, {"broadcasted", "scalar"})
    assert properties(strides=[24, 8, 2]) == ([24, 8, 2], 188, set())
    assert (str(migraphx.shape().type()), int(migraphx.shape().type())) == ("type_t.float_type", 2)


def test_arguments_are_buffers_that_share_memory():
    array = np.arange(6, dtype="f").reshape(2, 3)
    arg = migraphx.argument(array.T)
    array[0, 0] = 0.5
    assert (arg.tolist(), str(arg)) == ([0.5, 3, 1, 4, 2, 5], "0.5, 3, 1, 4, 2, 5")
    assert (arg.data_ptr(), memoryview(arg).strides) == (array.ctypes.data, (4, 12))
    assert type(np.array(arg)) is np.ndarray and np.argmax(arg) == 5 and (arg + 1).tolist()[0] == [1.5, 4]
    assert np.transpose(arg).tolist() == array.tolist()
    assert struct.unpack(
        "2i", migraphx.create_argument(migraphx.shape(type="int32_t", lens=[2]), [4, 5])
    ) == (4, 5)
    s = migraphx.shape(type="bf16", lens=[8, 8])
    assert (
        migraphx.generate_argument(s)
        == migraphx.generate_argument(s, seed=0)
        != migraphx.generate_argument(s, 1)
    )


def add_to_a_new_program(op, count=1):
    mm = migraphx.program().get_main_module()
    return mm.add_instruction(op, [mm.add_parameter("x", migraphx.shape(lens=[2, 3]))] * count)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: migraphx.parse_tf("m.pb"), "does not support parse_tf"),
        (lambda: migraphx.quantize_int8(migraphx.program(), GPU), "has no samples"),
        (lambda: migraphx.op("lstm"), 'does not support the operator "lstm"'),
        (lambda: migraphx.op("transpose", dims=[1, 0]), 'no attribute "dims"; it has permutation'),
        (lambda: migraphx.shape(dyn_dims=[migraphx.shape.dynamic_dimension(4, 1)]), "range from 4 to 1"),
        (lambda: migraphx.get_target("fpga"), 'does not support the target "fpga"'),
        (lambda: migraphx.load(__file__), "that MIGraphX itself saved cannot be read"),
        (lambda: migraphx.program().run({}), "not compiled"),
        (lambda: migraphx.program().compile(GPU), "computes nothing"),
        (lambda: add_to_a_new_program(migraphx.op("dot"), 2), r"\(dot\)"),
        (lambda: add_to_a_new_program(migraphx.op("add")), "add cannot be applied to .*{2, 3}"),
        (
            lambda: (
                migraphx.program().get_main_module().add_return([add_to_a_new_program(migraphx.op("exp"))])
            ),
            "another program",
        ),
    ],
)
def test_refusals_are_errors_of_both_libraries(attempt, message):
    with pytest.raises(sw.Error, match=message) as raised:
        attempt()
    assert isinstance(raised.value, RuntimeError)
