"""A fault in the data is an error, but not in work that is done only to be thrown away."""

import numpy as np
import pytest

import stridewise as sw
from helpers.onnx_models import assert_same, parse_model, simulate
from helpers.sessions import Checked
from hip_double.harness import under_double
from stridewise.tools.verification import reference_outputs

# Each makes floats, `found`, of the integers `ids`. It takes 1, 2 and 3, but neither 0 nor 9.
PICKY = {
    "OneHotEncoder": "[picky] found = ai.onnx.ml.OneHotEncoder<cats_int64s = [1, 2, 3], zeros = 0>(ids)",
    "Gather": "at = Sub(ids, four)  [picky] found = Gather(table, at)",
    "Div": "rest = Mod(ids, nine)  [picky] ratio = Div(four, rest)  found = Cast<to = 1>(ratio)",
}
CONSTANTS = {
    "table": np.float32([5, 6, 7]),
    "zero": np.array(0),
    "one": np.array(1),
    "four": np.array(4),
    "nine": np.array(9),
    "nothing": np.float32(0),
    "yes": np.array(True),
}


def model(text, operator):
    parsed = parse_model(text.replace("PICKY", PICKY[operator]), 21, CONSTANTS)
    parsed.opset_import.add(domain="ai.onnx.ml", version=3)
    return parsed


def fails():
    return pytest.raises(sw.Error, match='node "picky"')


FILTERED = """(int64[N] x, bool[N] keep) => (float[] y) {
    ids = Compress(x, keep)  PICKY  y = Neg(found)
}"""


@pytest.mark.parametrize("operator", PICKY)
def test_only_the_rows_that_are_kept_can_fail(operator, compiled):
    check, x = Checked(model(FILTERED, operator)), np.tile([1, 2, 3, 0, 9], 20)
    is_fit = np.isin(x, [1, 2, 3])
    check(x=x, keep=is_fit)
    compiled.clear()
    check(x=x, keep=is_fit & (np.arange(100) < 12))
    for stray in (3, 99):
        with fails():
            check.session.run(None, {"x": x, "keep": is_fit | (np.arange(100) == stray)})
        check(x=x, keep=is_fit)
    assert not compiled


BRANCH = """out = If(c) <
    then_branch = a () => (float t) { PICKY  t = ReduceSum<keepdims = 0>(found) },
    else_branch = b () => (float e) { e = Identity(nothing) }>"""
LOOP = """out = Loop({trips}, yes, nothing) <
    body = b (int64 i, bool go, float sum) => (bool again, float more) {{
        ids = Gather(x, i)  PICKY  part = ReduceSum<keepdims = 0>(found)  more = Add(sum, part)
        again = Greater(ids, one)
    }}>"""
# A model's nodes, feeds with which nothing reaches a stray value, and feeds with which something does.
GUARDED = {
    "a branch": (
        "ids = Identity(x)" + BRANCH,
        {"x": [1, 0, 9, 1], "c": False},
        {"x": [1, 0, 9, 1], "c": True},
    ),
    "a loop that ends early": (LOOP.format(trips="four"), {"x": [3, 1, 0, 9]}, {"x": [3, 2, 9, 1]}),
    "a branch in a loop": (
        """rows = Loop(four, yes) <body = b (int64 i, bool go) => (bool again, float out) {
            again = Identity(go)  ids = Gather(x, i)  c = Less(ids, four)"""
        + BRANCH
        + "}>  out = ReduceSum<keepdims = 0>(rows)",
        {"x": [1, 9, 2, 9]},
        {"x": [1, 9, 0, 9]},
    ),
}


@pytest.mark.parametrize(("name", "operator"), list(zip(GUARDED, PICKY)))
def test_what_is_not_taken_never_fails_and_what_is_does(name, operator):
    nodes, *feeds = GUARDED[name]
    flag = ", bool c" if "c" in feeds[0] else ""
    guarded = model(f"(int64[4] x{flag}) => (float out) {{ {nodes} }}", operator)
    good, bad = ({key: np.array(value) for key, value in each.items()} for each in feeds)
    check = Checked(guarded)
    with fails():
        check.session.run(None, bad)
    check(**good)
    with fails():
        simulate(guarded, bad)
    assert_same(simulate(guarded, good), reference_outputs(guarded, good))


def test_an_index_past_a_count_is_out_of_range(compiled):
    text = """(float[100] x, bool[100] keep, int64[2] at) => (float[2] y) {
        rows = Compress(x, keep)  [picky] y = Gather(rows, at)
    }"""
    check, x = Checked(parse_model(text)), np.arange(100, dtype=np.float32)
    check(x=x, keep=x < 5, at=np.array([4, -5]))
    compiled.clear()
    for count in (3, 20):
        check(x=x, keep=x < count, at=np.array([count - 1, -count]))
        for stray in (count, -count - 1):
            with pytest.raises(sw.Error, match=f'"picky".* {stray} .* {count}'):
                check.session.run(None, {"x": x, "keep": x < count, "at": [0, stray]})
    assert not compiled


def test_a_loop_of_no_steps_never_fails():
    text = """(int64[2] ids, int64 n) => (float[] y) {
        y = Loop(TRIPS, yes) <body = b (int64 i, bool go) => (bool again, float[] found) {
            again = Identity(go)  PICKY
        }>
    }"""
    for trips in ("zero", "n"):
        assert not Checked(model(text.replace("TRIPS", trips), "Gather"))(
            ids=np.array([0, 9]), n=np.array(0)
        )[0].size


@under_double
def test_on_a_gpu_a_fault_belongs_to_its_own_run(double):
    """Even if no result of that run has to be waited for."""
    text = """(int64[2] x, bool c) => (float[] y, bool c) {
        ids = Abs(x)
        y = If(c) <then_branch = a () => (float[] found) { PICKY }, else_branch = b () => (float[] table) { }>
    }"""
    session = sw.InferenceSession(model(text, "OneHotEncoder"), device="hip")
    for names in (["c"], ["y"]):
        with fails():
            session.run(names, {"x": [1, 9], "c": True})
        assert session.run(["y"], {"x": [1, 3], "c": True})[0].tolist() == [[1, 0, 0], [0, 0, 1]]
