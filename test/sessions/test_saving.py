"""A session in one file."""

import copy
import dataclasses
import functools
import operator
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import stridewise as sw
from helpers import checks
from helpers import released_session as released
from helpers.onnx_models import normal, parse_model
from helpers.sessions import Checked, open_session
from hip_double.arrays import ForeignArray, read
from hip_double.harness import under_double
from stridewise.runtime import file_format
from stridewise.sessions.compiling import helpers

WEIGHT = normal(512)
LAYER = parse_model("(float[N,512] x) => (float[N,512] y) { y = Mul(x, w) }", 21, {"w": WEIGHT})
# A count, then a branch, then a loop that the data ends.
STAGED = parse_model(
    """(float[N] x, bool flag) => (float[?] y, float[?] sums) {
        keep = Greater(x, nothing)  some = Compress(x, keep)
        chosen = If(flag) <then_branch = twice () => (float[?] t) { t = Concat<axis = 0>(some, some) },
                           else_branch = once () => (float[?] e) { e = Sqrt(some) }>
        y, sums = Loop("", yes, chosen) <
            body = step (int64 i, bool c, float[?] v) => (bool d, float[?] w, float s) {
            w = Add(v, v)  s = ReduceSum<keepdims = 0>(w)  d = Less(s, limit)
        }>
    }""",
    21,
    {"nothing": np.float32(0), "yes": np.array(True), "limit": np.float32(100)},
)


def staged_feeds(size, flag):
    return {"x": np.append(normal(size - 1), np.float32(1)), "flag": np.array(flag)}


def reopened(check, path):
    check.session.save(path)
    check.session = sw.InferenceSession(path, device=checks.DEVICE)
    return check


def test_it_runs_all_that_it_had_compiled_and_names_the_rest(tmp_path):
    check = Checked(STAGED)
    check(**staged_feeds(5, True))
    check(**staged_feeds(9, True))
    described = check.session.get_inputs(), check.session.get_outputs(), check.session.get_modelmeta()
    session = reopened(check, tmp_path / "m.swx").session
    assert (session.get_inputs(), session.get_outputs(), session.get_modelmeta()) == described
    for size in (1, 5, 40):
        check(**staged_feeds(size, True))
    with pytest.raises(sw.Error, match=r'\(If\): the saved session has no program .* graph "once"'):
        session.run(None, staged_feeds(5, False))
    with pytest.raises(sw.Error, match=r'no program .* "N" has the range 1\.\.'):
        session.run(None, {"x": normal(0), "flag": True})
    assert session.compilations == 0
    session.save(tmp_path / "again.swx")
    assert (tmp_path / "again.swx").read_bytes() == (tmp_path / "m.swx").read_bytes()
    with pytest.raises(sw.Error, match="open it with InferenceSession"):
        sw.load(tmp_path / "m.swx")


def test_with_ranges_it_needs_no_run_first(tmp_path):
    check = reopened(Checked(STAGED, dims={"N": (1, 50)}), tmp_path / "m.swx")
    for size, flag in [(1, True), (50, False), (7, True)]:
        check(**staged_feeds(size, flag))
    with pytest.raises(sw.Error, match=r'"N" has the range 1\.\.50'):
        check.session.run(None, staged_feeds(51, True))


def test_with_no_sizes_and_no_run_there_is_nothing_to_save(tmp_path):
    with pytest.raises(sw.Error, match="compiled nothing yet"):
        open_session(LAYER).save(tmp_path / "m.swx")
    check = reopened(Checked(LAYER, dims={"N": 3}), tmp_path / "m.swx")
    check(x=normal(3, 512))


def test_it_never_replaces_its_model(tmp_path):
    onnx.save(LAYER, tmp_path / "m.onnx")
    with pytest.raises(sw.Error, match="would overwrite the input"):
        open_session(tmp_path / "m.onnx").save(tmp_path / "m.onnx")


@under_double
def test_several_chips_share_one_copy_of_the_weights(double, tmp_path):
    double.pretend(chip="gfx1100")
    session = sw.InferenceSession(LAYER, target=["gfx942", "gfx1100"], device="sim")
    for rows in (2, 3, 0):
        session.run(None, {"x": normal(rows, 512)})
    session.save(tmp_path / "m.swx")
    members = file_format.read(tmp_path / "m.swx").members
    assert len(members) == 4
    assert len({constant for member in members for constant in member.shared.values()}) == 1
    (y,) = sw.InferenceSession(tmp_path / "m.swx", device="hip").run(None, {"x": normal(5, 512)})
    np.testing.assert_allclose(y, normal(5, 512) * WEIGHT)
    with pytest.raises(sw.Error, match='no kernels for "gfx90a"'):
        sw.InferenceSession(tmp_path / "m.swx", target="gfx90a")


def test_strings_sequences_defaults_and_seeds_survive(tmp_path):
    text = """(string[2] word, seq(float[2]) xs, float[2] scale)
        => (string[3] words, float[?] y, float[2] r) {
        known = Constant<value = string[1] {"known"}>()  words = Concat<axis = 0>(word, known)
        all = ConcatFromSequence<axis = 0>(xs)  y = Concat<axis = 0>(all, scale)
        r = RandomUniform<shape = [2], seed = 3.0>()
    }"""
    session = open_session(parse_model(text, 21, {"scale": normal(2)}))
    feeds = {"word": np.array(["new", "known"], object), "xs": [normal(2)], "scale": np.float32([1, 2])}
    first = session.run(None, feeds)
    session.save(tmp_path / "m.swx")
    saved = sw.InferenceSession((tmp_path / "m.swx").read_bytes(), device=checks.DEVICE)
    for got, want in zip(saved.run(None, feeds), first, strict=True):
        np.testing.assert_array_equal(got, want)
    with pytest.raises(sw.Error, match="sequences of other lengths"):
        saved.run(None, feeds | {"xs": []})


def test_it_opens_a_saved_program(tmp_path):
    model = parse_model("(float[N,3] x) => (float[3,N] y) { n = Neg(x)  y = Transpose(n) }")
    sw.compile(model, target=checks.TARGET, dims={"N": (1, 9)}).save(tmp_path / "program")
    check = Checked(model)
    described = check.session.get_inputs(), check.session.get_outputs()
    check.session = sw.InferenceSession(tmp_path / "program", device=checks.DEVICE)
    assert (check.session.get_inputs(), check.session.get_outputs()) == described
    check(x=normal(4, 3))
    with pytest.raises(sw.Error, match=r'"N" has the range 1\.\.9'):
        check.session.run(None, {"x": normal(10, 3)})


def test_what_would_change_its_programs_is_refused(tmp_path):
    open_session(LAYER, dims={"N": 2}).save(tmp_path / "m.swx")
    sw.InferenceSession(tmp_path / "m.swx", onnxruntime.SessionOptions(), ["CPUExecutionProvider"])
    options, other = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(-WEIGHT)
    options.add_initializer("w", other)
    for keywords in [{"precision": "f16"}, {"dims": {"N": 2}}, {"tune": True}, {"sess_options": options}]:
        with pytest.raises(sw.Error, match=r"already compiled|a saved session cannot"):
            sw.InferenceSession(tmp_path / "m.swx", **keywords)


def test_a_released_file_runs_and_has_every_helper():
    session = sw.InferenceSession(released.CONTENT, device="sim:check")
    for feeds in (released.feeds(1, False), released.feeds(9, True)):
        released.assert_right(session.run(None, feeds), feeds)
    folder = Path(helpers.__file__).parent
    defined = {
        f"{path.stem}.{name}"
        for path in folder.glob("*.py")
        for name in re.findall(r"(?m)^def ([a-z]\w*)", path.read_text())
    }
    saved = {key.split()[0] for key in file_format.from_bytes(released.CONTENT, "it").session["helpers"]}
    # A saved session that lacks it has the runtime make the copy.
    assert defined - saved == {"copies.dense"}


def places(entry, path=()):
    children = (
        entry.items() if isinstance(entry, dict) else enumerate(entry) if isinstance(entry, list) else ()
    )
    return [path] * bool(path) + [each for key, child in children for each in places(child, (*path, key))]


def test_a_damaged_file_is_an_error(tmp_path):
    open_session(STAGED, dims={"N": (1, 50)}).save(tmp_path / "m.swx")
    content, bundle = (tmp_path / "m.swx").read_bytes(), file_format.read(tmp_path / "m.swx")
    for damaged in (content[:-1], content[:5], content[:99] + b"?" + content[100:], b""):
        (tmp_path / "bad.swx").write_bytes(damaged)
        with pytest.raises(sw.Error, match=r"bad\.swx"):
            sw.InferenceSession(tmp_path / "bad.swx")

    random, everywhere, refused = np.random.default_rng(0), places(bundle.session), 0
    odd = [None, -1, 2**70, "x", "__import__('os')", [], [[]], {}, True, 1.5]
    feeds = {"x": np.float32([200]), "flag": np.array(True)}
    for number in random.choice(len(everywhere), 60, replace=False):
        session, (*path, last) = copy.deepcopy(bundle.session), everywhere[number]
        functools.reduce(operator.getitem, path, session)[last] = odd[number % len(odd)]
        try:
            forged = file_format.to_bytes(dataclasses.replace(bundle, session=session))
            sw.InferenceSession(forged, device=checks.DEVICE).run(None, feeds)
        except sw.Error:
            refused += 1
    assert refused > 30


@under_double
def test_a_saved_programs_result_on_the_gpu_is_made_dense(double, tmp_path):
    model = parse_model("(float[2,3] x) => (float[3,2] y) { y = Transpose(x) }")
    sw.compile(model).save(tmp_path / "m.swx")
    (y,) = sw.InferenceSession(tmp_path / "m.swx").run(None, {"x": ForeignArray(normal(3, 2).T)})
    assert y.strides == (2, 1)
    np.testing.assert_array_equal(read(y), normal(3, 2))
