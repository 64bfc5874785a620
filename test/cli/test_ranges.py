"""The commands, with sizes that change and with several targets."""

import json
import re
from unittest import mock

import numpy as np
import onnx
import pytest

import stridewise as sw
from cli.test_perf import perf_on_the_double
from helpers.onnx_models import parse_model
from hip_double.harness import under_double
from stridewise.dialects import module as modules
from stridewise.dialects.tensor_type import shape_of
from stridewise.frontends.reader import read_model
from stridewise.support.sizes import Requirement, equal
from stridewise.tools.sample_sizes import Sampler

W = np.random.default_rng(0).standard_normal((16, 24)).astype(np.float32)
GRAPH = """(float[batch, length, 16] x, float[batch, length, 1] b) => (float[batch, length, 24] y) {
    p = MatMul(x, w)
    s = Add(p, b)
    y = Softmax<axis = 1>(s)
}"""
RANGES = "--dim", "batch=1..4,usual=2", "--dim", "length=2..64,usual=16,multiple_of=2"


@pytest.fixture
def model():
    onnx.save(parse_model(GRAPH, initializers={"w": W}), "m.onnx")
    return "m.onnx"


@pytest.fixture
def saved(stridewise, model):
    assert stridewise("compile", model, *RANGES, "--target", "gfx942,gfx1100", "-o", "m.swx").status == 0
    return "m.swx"


def test_a_saved_program_has_the_ranges_and_the_targets(saved):
    program = sw.load(saved)
    assert program.targets == ("gfx942", "gfx1100")
    assert program.dims["length"] == sw.Dim("length", 2, 64, usual=16, multiple_of=2)


def test_a_range_in_a_shape_is_named_as_the_model_names_it(stridewise, model):
    listing = stridewise("compile", model, "--shape", "x=2x2..64,usual=16,multiple_of=2x16").out
    assert 'dimension "length": 2..64,usual=16,multiple_of=2' in listing
    assert 'input "b": f32[2, length, 1]' in listing


@pytest.mark.parametrize(("batch", "shape"), [("1..4", "batch, 2*batch + 1"), ("3", "3, 7")])
def test_a_dimension_may_follow_from_others(stridewise, model, batch, shape):
    text = stridewise("read", model, "--dim", "length=2*batch+1", "--dim", f"batch={batch}", "-o", "m.mlir")
    assert text.status == 0
    module = read_model("m.mlir")
    assert str(shape_of(modules.main_graph(module).arguments[0])) == f"({shape}, 16)"


def test_strides_may_name_ranges(stridewise, model):
    flags = "--input-strides", "x=16,16*batch,1", "--output-layout", "y=1,batch,batch*length"
    listing = stridewise("compile", model, *RANGES, *flags).out
    assert "strides (16, 16*batch, 1)" in listing and "strides (1, batch, batch*length)" in listing
    assert stridewise("verify", model, *RANGES, *flags).status == 0


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ([], "2, 16"),
        (["--dim", "batch=3"], "3, 16"),
        (["--at", "length=6"], "2, 6"),
        (["--shape", "b=1x10x1"], "1, 10"),
        (["--input", "x=x.npy"], "4, 2"),
    ],
)
def test_a_run_has_the_usual_sizes_unless_others_are_given(stridewise, saved, flags, shape):
    np.save("x.npy", np.ones((4, 2, 16), "f"))
    assert f'output "y": f32[{shape}, 24] strides' in stridewise("run", saved, *flags).out


def test_an_input_fixes_only_the_axes_that_have_no_range(stridewise, model):
    np.save("x.npy", np.ones((3, 5, 16), "f"))
    outcome = stridewise("verify", model, "--dim", "length=1..9", "--input", "x=x.npy")
    assert outcome.status == 0 and re.findall(r"(?m)^at .*", outcome.out) == ["at length=5:"]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["run", "m.swx", "--dim", "batch=5"], 1, '"batch" has the range 1..4'),
        (["run", "m.swx", "--shape", "x=1x3x16"], 1, "in multiples of 2"),
        (["run", "m.swx", "--shape", "x=1x4x16", "--dim", "batch=2"], 1, "must have shape"),
        (["run", "m.swx", "--shape", "z=1"], 1, 'no input "z"'),
        (["run", "m.swx", "--at", "width=2"], 1, 'no dimension "width"'),
        (["run", "m.swx", "--dim", "batch=1..2"], 2, "ranges cannot change"),
        (["run", "m.swx", "--at", "batch=1,2"], 2, "one set of sizes"),
        (["run", "m.swx", "--precision", "f16"], 2, "already compiled"),
        (["compile", "m.onnx", "--dim", "batch=4..1"], 2, "cannot go from 4 to 1"),
        (["compile", "m.onnx", "--dim", "batch=x"], 2, '"x" has no range'),
        (["run", "m.swx", "--dim", "batch=length"], 2, "ranges cannot change"),
        (["compile", "m.onnx", "--shape", "x=1..x2"], 2, "is not a range"),
        (["compile", "m.onnx", *RANGES, "--input-strides", "x=1,width,1"], 2, '"width" has no range'),
        (["compile", "m.onnx", *RANGES, "--target", "gfx942,gfx90a", "--emit", "hsaco"], 1, "one target"),
        (["report", "m.onnx", *RANGES, "--target", "gfx942,gfx90a"], 1, "one target"),
        (["perf", "m.onnx", "--shape", "x=1x2x16", "--sweep"], 2, "needs a range"),
    ],
)
def test_refusals(stridewise, saved, words, status, message):
    outcome = stridewise(*words)
    assert (outcome.status, message in outcome.err) == (status, True), outcome.err


def test_verify_tries_the_least_usual_prime_and_large_sizes(stridewise, model):
    outcome = stridewise("verify", model, *RANGES)
    found = re.findall(r"at batch=(\d+), length=(\d+):", outcome.out)
    assert [tuple(map(int, each)) for each in found] == [(1, 2), (2, 16), (3, 14), (4, 64)]
    assert outcome.status == 0 and "matches ONNX Runtime at 4 sets of sizes" in outcome.out


def test_verify_fails_if_one_size_is_wrong(stridewise, model):
    run = sw.Program.run

    def wrong_at_three(program, feeds, **options):
        return {"y": run(program, feeds, **options)["y"] + (len(feeds["x"]) == 3)}

    with mock.patch.object(sw.Program, "run", wrong_at_three):
        outcome = stridewise("verify", model, *RANGES)
    assert (outcome.status, outcome.out.count("too large")) == (1, 1)


def test_each_step_is_checked_at_the_given_sizes(stridewise, model):
    outcome = stridewise("verify", model, *RANGES, "--at", "length=6", "--each-pass", "--each-kernel")
    assert outcome.status == 0 and outcome.out.startswith("at batch=2, length=6:\npass ")
    assert "(launch 1)" in outcome.out


def test_samples_move_to_where_the_requirements_hold():
    h, w, n = sw.Dim("h", 1, 900, usual=100), sw.Dim("w", 1, 900, usual=50), sw.Dim("n", 1, 9)
    needs = [Requirement(x, "") for x in (h >= 7, equal(h % 32, 0), equal(w % 5, 0), equal(w, 5 * n))]
    found = Sampler([h, w, n], needs, {"n": 4}).awkward(lambda values: values["h"], 500)
    assert [each["h"] for each in found] == [32, 96, 480]
    assert {(each["w"], each["n"]) for each in found} == {(20, 4)}


def test_perf_counts_the_work_at_each_size(stridewise, model):
    found = json.loads(stridewise("perf", model, *RANGES, "--at", "length=2,64", "--json").out)
    assert [each["sizes"] for each in found] == [{"batch": 2, "length": 2}, {"batch": 2, "length": 64}]
    assert [sum(k["flops"] for k in each["kernels"]) for each in found] == [4 * n * W.size for n in (2, 64)]
    assert "batch=2, length=16" in stridewise("perf", model, *RANGES).out


@under_double
def test_perf_times_across_the_ranges_with_the_kernels_of_its_gpu(double, tmp_path):
    double.pretend(chip="gfx1100")
    path = str(tmp_path / "m.onnx")
    onnx.save(parse_model("(float[batch, length] x) => (float[] y) { y = Neg(x) }"), path)
    text = perf_on_the_double(path, *RANGES, "--target=gfx942,gfx1100", "--sweep")
    assert "running gfx1100 kernels" in text and "p50 ms" in text
    assert re.findall(r"(?m)^batch=\d+, length=(\d+)", text) == ["2", "6", "16", "32", "64"]


@pytest.mark.parametrize("stage", ["graph", "fused", "gpu", "rocdl", "llvm", "asm"])
def test_every_stage_is_emitted(stridewise, model, stage):
    outcome = stridewise("compile", model, *RANGES, "--emit", stage, "-o", "m.mlir")
    assert outcome.status == 0, outcome.err
    if stage in ("graph", "fused"):
        assert "at 4 sets of sizes" in stridewise("verify", "m.mlir").out


FINDING = """(float[batch, length] x, float[batch, 1] b) => (int64[2, found] y) {
    above = Greater(x, b)
    y = NonZero(above)
}"""


def test_a_model_that_needs_a_session_is_verified_at_several_sizes(stridewise):
    onnx.save(parse_model(FINDING), "m.onnx")
    outcome = stridewise("verify", "m.onnx", *RANGES)
    assert outcome.status == 0 and "matches ONNX Runtime at 4 sets of sizes" in outcome.out


@pytest.mark.parametrize("dims", [{"batch": (1, 4), "length": (1, 64)}, None])
def test_a_saved_session_runs(stridewise, dims):
    session = sw.InferenceSession(parse_model(FINDING), dims=dims)
    for shape in (2, 3), (3, 5):
        session.run(None, {"x": np.ones(shape, "f"), "b": np.zeros((shape[0], 1), "f")})
    session.save("s.swx")
    np.savez("feeds.npz", x=W[:4, :7], b=W[:4, 7:8])
    assert stridewise("run", "s.swx", "--input", "feeds.npz", "-o", "y.npz").status == 0
    np.testing.assert_array_equal(np.load("y.npz")["y"], np.nonzero(W[:4, :7] > W[:4, 7:8]))
    assert 'output "y": i64[2, ' in stridewise("run", "s.swx", "--dim", "batch=2", "--dim", "length=9").out
    assert 'output "y": i64[2, ' in stridewise("run", "s.swx", "--shape", "x=3x9").out
    bare = stridewise("run", "s.swx")
    assert ("running at batch=2, length=8" if dims else "pass --dim batch=N") in bare.err
    assert "holds a session" in stridewise("perf", "s.swx").err


def test_the_kernel_report_has_expressions(stridewise, model):
    text = stridewise("compile", model, *RANGES, "--count-accesses").out
    assert "accesses at batch=2, length=16" in text and "bank conflicts" in text
    assert re.search(r"launches +1, of \(.*batch.*\) ×", text)
