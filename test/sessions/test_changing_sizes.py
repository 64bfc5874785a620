"""Which sizes a session makes symbolic, by itself or as it is told, and when it must compile again."""

import logging

import numpy as np
import pytest

import stridewise as sw
from helpers.onnx_models import normal, parse_model
from helpers.sessions import Checked, open_session

ZERO, ONE = np.array([0]), np.array([1])


def counts(check, runs):
    """How many programs each run compiles."""
    found = []
    for feeds in runs:
        before = check.session.compilations
        check(**feeds)
        found.append(check.session.compilations - before)
    return found


def images(*shapes):
    return [{"x": normal(batch, 2, height, width)} for batch, height, width in shapes]


def padded():
    text = "(float[N,2,H,W] x) => (float[N,2,?,?] y) { y = Pad(x, border) }"
    return parse_model(text, 21, {"border": np.array([0, 0, 1, 2] * 2)})


def test_the_first_change_frees_every_axis_that_the_model_leaves_open(compiled):
    runs = images((1, 8, 8), (1, 8, 8), (2, 8, 8), (2, 5, 8), (1, 5, 13), (3, 1, 1), (1, 8, 8))
    assert counts(Checked(padded()), runs) == [1, 0, 1, 0, 0, 0, 0]
    assert [[dim.name for dim in program.plan.dims] for program in compiled] == [[], ["N", "H", "W"]]


def test_an_axis_may_be_empty_once_it_has_been():
    check = Checked(parse_model("(float[N] x) => (float[N] y) { y = Neg(x) }"))
    assert counts(check, [{"x": normal(n)} for n in (2, 3, 0, 7, 0, 1)]) == [1, 1, 1, 0, 0, 0]


def test_axes_of_one_name_may_come_to_differ():
    check = Checked(parse_model("(float[N] a, float[N] b) => (float[?] y) { y = Concat<axis = 0>(a, b) }"))
    runs = [{"a": normal(a), "b": normal(b)} for a, b in [(2, 2), (3, 3), (5, 5), (2, 4), (7, 1), (6, 6)]]
    assert counts(check, runs) == [1, 1, 0, 1, 0, 0]


@pytest.mark.parametrize("name", ["None", "-1"])
def test_a_placeholder_ties_no_axes_together(name):
    model = parse_model("(float[N,2,H,W] x) => (float[?,2,?,?] y) { y = Neg(x) }")
    for axis in (0, 2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    runs = images((1, 4, 4), (1, 6, 6), (2, 3, 5))
    assert counts(Checked(model), runs) == [1, 1, 0]
    assert counts(Checked(model, shapes={"x": ((1, 2), 2, (1, 8), (1, 8))}), runs) == [0, 0, 0]


def test_an_axis_that_may_broadcast_gets_a_program_for_each_way(compiled):
    check = Checked(parse_model("(float[A] a, float[B] b) => (float[?] y) { y = Add(a, b) }"))
    pairs = [(2, 2), (3, 3), (4, 1), (5, 5), (9, 1), (1, 6), (1, 2), (1, 1)]
    assert counts(check, [{"a": normal(a), "b": normal(b)} for a, b in pairs]) == [1, 1, 1, 0, 0, 1, 0, 0]
    assert [len(program.plan.dims) for program in compiled] == [0, 1, 1, 1]
    with pytest.raises(sw.Error, match=r'node "y" \(Add\).*\(2,\).*\(3,\)'):
        check.session.run(None, {"a": normal(2), "b": normal(3)})
    assert counts(check, [{"a": normal(8), "b": normal(8)}]) == [0]


def test_an_axis_is_expanded_once_it_is_1():
    check = Checked(parse_model("(float[A] a, float[B] b) => (float[?] y) { s = Shape(b) y = Expand(a, s) }"))
    pairs = [(2, 2), (3, 3), (1, 5), (1, 7), (4, 1), (6, 6)]
    assert counts(check, [{"a": normal(a), "b": normal(b)} for a, b in pairs]) == [1, 1, 1, 0, 1, 0]


def test_a_shape_of_another_length_is_named_in_the_log(caplog):
    check = Checked(parse_model("(float[24] x, int64[K] s) => (float[] y) { y = Reshape(x, s) }"))
    for shape in [(2, 12), (2, 3, 4)]:
        check(x=normal(24), s=np.array(shape))
    assert 'the length of "shape" must be known' in caplog.text


def test_a_size_that_follows_from_others_is_no_symbol_of_its_own(compiled):
    text = """(float[past] cache, float[new] x, float[all] mask) => (float[?] y) {
        joined = Concat<axis = 0>(cache, x)  y = Mul(joined, mask)
    }"""
    runs = [
        {"cache": normal(past), "x": normal(new), "mask": normal(past + new)}
        for past, new in [(0, 3), (3, 1), (4, 1), (0, 1), (0, 9), (9, 2)]
    ]
    assert counts(Checked(parse_model(text)), runs) == [1, 1, 0, 0, 0, 0]
    assert {dim.name for dim in compiled[1].plan.dims} == {"past", "new"}


def test_a_later_stage_learns_from_the_one_before_it():
    text = """(float[B,L] x, int64[1] n) => (float[?,?] y) {
        e = Exp(x)  end = Add(n, one)  y = Slice(e, zero, end, one)
    }"""
    check = Checked(parse_model(text, 21, {"zero": ZERO, "one": ONE}))
    runs = [
        {"x": normal(b, length), "n": np.array([n])} for b, length, n in [(1, 5, 1), (1, 6, 2), (3, 9, 4)]
    ]
    assert counts(check, runs) == [2, 2, 0]


@pytest.mark.parametrize(
    ("nodes", "values"),
    [
        ("y = Reshape(x, v)", [[3, 8], [2, 12], [4, 6], [24, 1]]),
        ("y = Reshape(x, v)", [[3, -1], [2, -1], [4, -1], [1, -1]]),
        ("y = Slice(x, v, end)", [[-3], [-5], [-1], [-30]]),
        ("y = Slice(x, v, end)", [[0], [5], [24], [0], [30]]),
        ("y = Expand(x, v)", [[2, 1], [3, 1], [1, 1], [7, 1]]),
        ("c = ConstantOfShape(v)  y = Concat<axis = 0>(x, c)", [[2], [3], [1], [70]]),
        ("y = Pad(x, v)", [[0, 2], [1, 0], [5, 5], [0, 0]]),
        ("y = Tile(x, v)", [[2], [3], [1], [5]]),
    ],
)
def test_integers_that_decide_a_shape_become_symbols(nodes, values):
    text = f"(float[24] x, int64[{len(values[0])}] v) => (float[] y) {{ {nodes} }}"
    check = Checked(parse_model(text, 21, {"end": np.array([2**63 - 1])}))
    assert not any(counts(check, [{"x": normal(24), "v": np.array(v)} for v in values])[2:])


def test_a_predicted_duration_is_a_count():
    text = """(float[N] x) => (int64[?] y) {
        a = Abs(x)  c = Ceil(a)  s = ReduceSum<keepdims = 0>(c)  n = Cast<to = 7>(s)  y = Range(zero, n, one)
    }"""
    check = Checked(parse_model(text, 21, {"zero": np.array(0), "one": np.array(1)}))
    assert counts(check, [{"x": normal(n)} for n in (3, 5, 1, 40)]) == [2, 1, 0, 0]


@pytest.mark.parametrize(
    "nodes",
    [
        "f = Cast<to = 1>(s)  r = Sqrt(f)  k = Cast<to = 7>(r)  y = Slice(x, zero, k)",
        "n = Squeeze(s)  i = Range(none, n, step)  m = Mod(i, three)  at = NonZero(m)  y = Gather(x, at)",
    ],
    ids=["a root", "a mask"],
)
def test_kernels_compute_a_size_that_has_no_expression(nodes):
    constants = {"zero": ZERO, "none": np.array(0), "step": np.array(1), "three": np.array(3)}
    check = Checked(parse_model(f"(float[N] x) => (float[] y) {{ s = Shape(x)  {nodes} }}", 21, constants))
    found = counts(check, [{"x": normal(n)} for n in (4, 9, 1, 17, 50)])
    assert (found[0], any(found[2:])) == (1, False)


def test_a_range_of_floats_is_a_count():
    check = Checked(
        parse_model("(float a, float b, float c) => (float[?] y) { r = Range(a, b, c)  y = Exp(r) }")
    )
    bounds = [(1, 4, 0.5), (0, 1, 0.3), (2, -2, -1), (3, 1, 1)]
    runs = [{name: np.array(x, np.float32) for name, x in zip("abc", each)} for each in bounds]
    assert counts(check, runs) == [2, 0, 0, 0]
    with pytest.raises(sw.Error, match=r"\(Range\).*cannot go from 3.0 to inf"):
        check.session.run(None, runs[-1] | {"b": np.array(np.inf, np.float32)})


def test_an_operator_that_must_know_a_size_is_named_in_the_log(caplog):
    session = open_session(
        parse_model("(float[B,N] x) => (seq(float[]) y) { [cut] y = SplitToSequence<axis = 1>(x) }")
    )
    with caplog.at_level(logging.WARNING, "stridewise"):
        for shape, compilations in [((2, 2), 1), ((2, 3), 2), ((5, 3), 2), ((2, 4), 3)]:
            (columns,) = session.run(None, {"x": normal(*shape)})
            np.testing.assert_array_equal(np.concatenate(columns, 1), normal(*shape))
            assert session.compilations == compilations
    (record,) = caplog.records
    assert 'each size of "N"' in record.message
    assert 'node "cut" (SplitToSequence)' in record.message


def test_a_branch_on_a_size_compiles_each_way_once():
    text = """(float[N] x) => (float[] y) {
        n = Size(x)  long = Greater(n, four)
        y = If(long) <then_branch = a () => (float[] t) { t = ReduceSum(x) },
                      else_branch = b () => (float[] e) { e = Unsqueeze(x, zero) }>
    }"""
    check = Checked(parse_model(text, 21, {"four": np.array(4), "zero": ZERO}))
    assert not any(counts(check, [{"x": normal(n)} for n in (2, 3, 9, 1, 4, 5, 30)])[3:])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_stepped_scan_compiles_nothing_for_a_new_length(axis):
    text = f"""(float[L,3] x) => (int64[?,?,?] y) {{
        y = Scan<num_scan_inputs = 1, scan_output_axes = [{axis}],
            body = b (float[3] r) => (int64[1,?] z) {{ z = NonZero(r) }}>(x)
    }}"""
    runs = [{"x": np.float32([np.roll([1, 0, 2], n) for n in range(length)])} for length in (2, 1, 5, 17)]
    assert not any(counts(Checked(parse_model(text)), runs)[1:])


def test_a_value_that_grows_in_a_loop_compiles_the_body_twice():
    text = """(float[1] x, float limit) => (float[?] y) {
        y = Loop("", yes, x) <body = b (int64 i, bool c, float[?] v) => (bool d, float[?] w) {
            w = Concat<axis = 0>(v, x)  s = ReduceSum<keepdims = 0>(w)  d = Less(s, limit)
        }>
    }"""
    check = Checked(parse_model(text, 21, {"yes": np.array(True)}))
    runs = [{"x": np.float32([1]), "limit": np.array(limit, np.float32)} for limit in (6, 20)]
    assert counts(check, runs) == [2, 0]


@pytest.mark.parametrize(
    "keywords",
    [
        {"dims": {"N": (1, 4), "H": sw.Dim("H", 2, 64, multiple_of=2), "W": 6}},
        {"shapes": {"x": ((1, 4), 2, 2 * sw.Dim("half", 1, 32), 6)}},
    ],
)
def test_ranges_are_compiled_at_once_and_enforced(keywords):
    check = Checked(padded(), **keywords)
    assert check.session.compilations == 1
    assert check.session.get_inputs()[0].shape == ["N", 2, "H", 6]
    assert counts(check, images((1, 2, 6), (4, 64, 6), (3, 14, 6))) == [0, 0, 0]
    for shape, message in [
        ((5, 8, 6), r'"N" has the range 1\.\.4, but input "x" .* axis 0 it is 5'),
        ((1, 7, 6), r"2\.\.64, in multiples of 2, but .* axis 2 it is 7"),
        ((1, 8, 5), r"the model takes \(N, 2, H, 6\)"),
    ]:
        with pytest.raises(sw.Error, match=message):
            check.session.run(None, *images(shape))


def test_a_range_in_one_shape_is_for_every_axis_of_that_name():
    model = parse_model("(float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }")
    check = Checked(model, shapes={"a": [(1, 9)]})
    assert counts(check, [{"a": normal(n), "b": normal(n)} for n in (2, 9)]) == [0, 0]


def test_a_range_for_some_axes_leaves_the_others_to_change():
    check = Checked(padded(), dims={"N": (1, 4)})
    assert counts(check, images((1, 4, 4), (3, 4, 4), (2, 5, 4), (4, 3, 9))) == [1, 0, 1, 0]


def test_ranges_that_the_model_cannot_have_are_refused_at_once():
    model = parse_model("(float[N] x) => (float[?] y) { y = Add(x, w) }", 21, {"w": normal(3)})
    with pytest.raises(sw.Error, match=r"\(Add\)"):
        open_session(model, dims={"N": (5, 9)})
    with pytest.raises(sw.Error, match='"N" cannot go from 9 to 5'):
        open_session(model, dims={"N": (9, 5)})
