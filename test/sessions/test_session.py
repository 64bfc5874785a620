"""The session's interface, what it compiles and keeps, and what it specialises on."""

import concurrent.futures
import gc
import weakref

import numpy as np
import onnx
import pytest

import stridewise as sw
from helpers.onnx_models import normal, parse_model
from helpers.sessions import Checked, open_session
from stridewise.codegen.compilation.assemble import ConstantPacker

WEIGHT = normal(24, 16)


def layer():
    return parse_model(
        "(float[batch,24] x, float[16] bias) => (float[batch,16] y, float[16,?] t) {"
        "h = MatMul(x, w)  y = Add(h, bias)  t = Transpose(y) }",
        21,
        {"w": WEIGHT, "bias": normal(16)},
    )


def test_describes_the_model_as_onnx_runtime_does():
    check = Checked(layer(), providers=["CPUExecutionProvider"])
    for method in ("get_inputs", "get_overridable_initializers"):
        ours, theirs = (getattr(session, method)() for session in (check.session, check.reference))
        assert [(v.name, v.type, v.shape) for v in ours] == [(v.name, v.type, v.shape) for v in theirs]
    assert [(v.name, v.shape) for v in check.session.get_outputs()] == [
        ("y", ["batch", 16]),
        ("t", [16, None]),
    ]
    assert open_session(layer(), dims={"batch": 3}).get_inputs()[0].shape == [3, 24]


def test_runs_any_shape_and_overrides_an_initializer():
    check = Checked(layer())
    y, t = check(x=normal(2, 24))
    check(x=normal(0, 24))
    check(x=normal(2, 24), bias=np.ones(16, np.float32))
    again = check.session.run(["t", "y"], {"x": normal(2, 24).tolist()})
    np.testing.assert_array_equal(again[0], t)
    np.testing.assert_array_equal(again[1], y)


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {}, 'input "x" is missing'),
        (None, {"x": normal(2, 24), "z": 1}, 'no input "z"'),
        (["z"], {"x": normal(2, 24)}, 'no output "z"'),
        ("y", {"x": normal(2, 24)}, "a list of output names"),
        (None, {"x": normal(2, 5)}, r"shape \(2, 5\), but the model takes \(batch, 24\)"),
        (None, {"x": normal(2, 24, dtype=float)}, "would change its values"),
    ],
)
def test_refuses_wrong_feeds(names, feeds, message):
    with pytest.raises(sw.Error, match=message):
        open_session(layer()).run(names, feeds)


@pytest.mark.parametrize(
    "keywords", [{"precision": "f7"}, {"dims": {"size": 1}}, {"output_layout": "preserve"}, {"cache_size": 0}]
)
def test_refuses_wrong_options_at_once(keywords):
    with pytest.raises(sw.Error):
        open_session(layer(), **keywords)


def test_keeps_the_most_recent_programs_and_packs_weights_once(compiled, monkeypatch):
    packed, pack = [], ConstantPacker.pack
    monkeypatch.setattr(ConstantPacker, "pack", lambda *args: (packed.append(args[2].size), pack(*args)))
    text = "(float[4,24] x, float[2] scales) => (float[?,?] y) { h = MatMul(x, w)  y = Resize(h, , scales) }"
    session = open_session(parse_model(text, 21, {"w": WEIGHT}), cache_size=2)
    for scale in (2, 3, 2, 4, 2):
        session.run(None, {"x": normal(4, 24), "scales": np.float32([scale, 1])})
    assert [program.plan.outputs["y"].spec.shape[0] for program in compiled] == [8, 12, 16]
    assert packed.count(WEIGHT.nbytes) == 1
    assert survivors(compiled) == [True, False, True]


def test_a_ranged_program_replaces_the_fixed_one(compiled):
    session = open_session(layer())
    for rows in (2, 3, 2):
        session.run(None, {"x": normal(rows, 24)})
    assert survivors(compiled) == [False, True]


def survivors(compiled):
    programs = list(map(weakref.ref, compiled))
    compiled.clear()
    gc.collect()
    return [program() is not None for program in programs]


def test_threads_share_one_compilation(compiled):
    check = Checked(layer())
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: check(x=normal(2 + n % 2, 24) * n), range(12)))
    assert len(compiled) == 2


def test_outlives_its_files(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(layer(), path, save_as_external_data=True, location="data")
    check = Checked(layer())
    check.session = open_session(path)
    path.unlink()
    (tmp_path / "data").unlink()
    check(x=normal(2, 24))


def test_specialises_on_a_shape_and_not_on_data(compiled):
    check = Checked(
        parse_model(
            "(float[12] x, int64[2] shape) => (float[?,?] y, int64[2] twice) {"
            "y = Reshape(x, shape)  twice = Add(shape, shape) }"
        )
    )
    for scale, shape in [(1, [3, 4]), (2, [3, 4]), (2, [2, 6])]:
        check(x=normal(12) * scale, shape=np.array(shape))
    assert len(compiled) == 2
    # The other use of the shape is still a kernel's work.
    assert all("add" in program.plan.launches[0].kernel for program in compiled)


def test_kernels_compute_a_bound_that_comes_from_data(compiled):
    check = Checked(
        parse_model(
            "(float[6] x, int64[6] mask) => (float[?] y) {"
            "e = Exp(x)  n = ReduceSum(mask)  s = Slice(e, zero, n)  y = Neg(s) }",
            21,
            {"zero": np.array([0])},
        )
    )
    for mask in ([1, 1, 0, 0, 0, 0], [0, 1, 0, 1, 0, 0], [1, 1, 1, 0, 0, 0]):
        check(x=normal(6), mask=np.array(mask))
    assert [list(program.plan.outputs) for program in compiled] == [["e", "n"], ["y"]]


def test_a_range_is_computed_by_a_kernel(compiled):
    check = Checked(parse_model("(float a, float b, float c) => (float[?] y) { y = Range(a, b, c) }"))
    check(**{name: np.array(value, np.float32) for name, value in zip("abc", (1, 4, 0.5))})
    read = {
        argument.buffer.space.value for launch in compiled[0].plan.launches for argument in launch.arguments
    }
    assert "input" in read


def test_a_loop_that_data_ends_compiles_its_body_once(compiled):
    check = Checked(
        parse_model(
            """(float[3] x) => (float[3] y, float[?] sums) {
                y, sums = Loop("", yes, x) <body =
                step (int64 i, bool c, float[3] v) => (bool d, float[3] w, float s) {
                    w = Add(v, v)  s = ReduceSum<keepdims = 0>(w)  d = Less(s, limit)
                }>
            }""",
            21,
            {"yes": np.array(True), "limit": np.float32(100)},
        )
    )
    assert len(check(x=np.float32([1, 1, 1]))[1]) == 6
    compiled.clear()
    assert len(check(x=np.float32([0.25, 0.25, 0]))[1]) == 8
    assert not compiled


def test_data_inside_a_scan_is_never_specialised_on(compiled):
    check = Checked(
        parse_model(
            """(float[2,3] x) => (int64[2,1,?] y) {
                y = Scan<num_scan_inputs = 1, body = b (float[3] r) => (int64[1,?] z) { z = NonZero(r) }>(x)
            }"""
        )
    )
    check(x=np.float32([[1, 0, 2], [0, 3, 4]]))
    compiled.clear()
    check(x=np.float32([[0, 5, 6], [7, 8, 0]]))
    assert not compiled


def test_sequences_and_optionals():
    check = Checked(
        parse_model(
            "(seq(float[?]) xs, optional(float[2]) extra) => (seq(float[?]) ys, bool given) {"
            "all = ConcatFromSequence<axis = 0>(xs)  ys = SequenceInsert(xs, all)"
            "  given = OptionalHasElement(extra) }"
        )
    )
    ys, given = check.session.run(None, {"xs": [np.float32([1]), np.float32([2, 3])]})
    assert ([y.tolist() for y in ys], given) == ([[1], [2, 3], [1, 2, 3]], False)


def test_input_strides_are_checked_and_bind_no_feed():
    model = parse_model("(float[N,3] x) => (float[N,3] y) { y = Neg(x) }")
    for wrong in ((1,), "dense"):
        with pytest.raises(sw.Error, match='input "x"'):
            sw.InferenceSession(model, input_strides={"x": wrong})
    check = Checked(model, input_strides={"x": (1, 2)})
    check(x=normal(3, 2).T)
    check(x=normal(2, 3))
