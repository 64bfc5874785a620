"""`sw.compile` as users meet it: what it takes, what it gives, and what it refuses."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import stridewise as sw
from helpers.checks import build, check, element_strides, normal
from helpers.onnx_models import parse_model
from hip_double.harness import under_double
from stridewise.codegen.compilation import library, workers
from stridewise.support import code_object

X = normal((2, 3))


def relu(shape="2, 3"):
    return parse_model(f"(float[{shape}] x) => (float[] y) {{ y = Relu(x) }}")


def dense_layer():
    weight = normal((40, 24), seed=1)
    g, feeds = build(lambda g, x: g.softmax(g.layernorm(x) @ weight), normal((10, 40)))
    return g, feeds


def test_every_kind_of_model(tmp_path):
    onnx.save(relu(), tmp_path / "m.onnx")
    g, _ = build(lambda g, x: g.maximum(x, 0), X)
    (tmp_path / "m.mlir").write_text(str(g))
    paths = tmp_path / "m.onnx", str(tmp_path / "m.onnx"), tmp_path / "m.mlir"
    for model in (relu(), relu().SerializeToString(), g, *paths):
        program = sw.compile(model, target="gfx942")
        (result,) = program.run(dict.fromkeys(program.inputs, X), device="sim").values()
        np.testing.assert_array_equal(result, np.maximum(X, 0))


def test_a_graph_can_be_compiled_twice_and_extended():
    g = sw.Graph()
    x = g.input("x", (2, 1, 4), "f32")
    g.output("y", g.broadcast(x, (2, 4, 4)))
    assert sw.compile(g, target="gfx942", output_layout="dense").outputs["y"].strides == (16, 4, 1)
    g.output("z", -x)
    outputs = sw.compile(g, target="gfx942").outputs
    assert (list(outputs), outputs["y"].strides) == (["y", "z"], (4, 0, 1))


@pytest.mark.parametrize("model", ["onnx", "graph"])
def test_input_strides_reach_the_views(model):
    turn = parse_model("(float[2, 3] x0) => (float[] y0) { y0 = Transpose(x0) }")
    source = turn if model == "onnx" else build(lambda g, x: g.transpose(x), X)[0]
    program = sw.compile(source, target="gfx942", input_strides={"x0": (1, 4)})
    result = program.run({"x0": X}, device="sim")["y0"]
    assert (program.inputs["x0"].strides, element_strides(result), program.launches) == ((1, 4), (4, 1), [])
    np.testing.assert_array_equal(result, X.T)


def test_output_layout_for_each_output():
    layouts = {"y0": "dense", "y2": (8, 2)}
    program = check(lambda g, x: [g.transpose(x + 1)] * 3, X, output_layout=layouts)
    assert [spec.strides for spec in program.outputs.values()] == [(2, 1), (1, 3), (8, 2)]


def test_a_constant_output_is_the_callers_own():
    g = sw.Graph()
    g.output("table", g.transpose(g.constant(X)))
    g.output("total", g.sum(g.constant([1, 2])))
    program = sw.compile(g, target="gfx942")
    program.run({}, device="sim")["table"][...] = 0
    np.testing.assert_equal(program.run({}, device="sim"), {"table": X.T, "total": 3})


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (parse_model("(float[2] x) => (float[] y) { [dice] y = Bernoulli(x) }"), {}, "Bernoulli"),
        (relu("batch, 3"), {}, '"batch"'),
        (relu(), {"shapes": {"x": (2, 4)}}, '"x"'),
        (relu(), {"target": "gfx1"}, 'target "gfx1" is not supported; use one of .*gfx942'),
        (relu(), {"precision": "f8"}, 'precision "f8" is not known'),
        (relu(), {"output_layout": "tidy"}, 'layout "tidy" is not known'),
        (relu(), {"output_layout": {"z": "dense"}}, 'names "z"'),
        (relu(), {"output_layout": {"y": (1, 1)}}, 'output "y".* would overlap'),
        (relu(), {"output_layout": {"y": (1,)}}, 'output "y" has shape'),
        (relu(), {"output_layout": {"y": (1 << 70, 1)}}, "strides .* are too large"),
        (relu("n"), {"dims": {"n": 1 << 62}}, "shape .* is too large"),
        (relu(), {"precision": "f16", "keep_f32": 3}, "`keep_f32` must be a list"),
        ("absent.mlir", {}, "absent.mlir"),
        (sw.Graph(), {"input_strides": {"x": (1,)}}, 'input_strides names "x"'),
    ],
)
def test_refusals_name_their_cause(model, options, message):
    with pytest.raises(sw.Error, match=message):
        sw.compile(model, **options)


def test_a_wrong_input_shape_is_refused():
    with pytest.raises(sw.Error, match=r'input "x".*\(3, 2\)'):
        sw.compile(relu(), target="gfx942").run({"x": X.T}, device="sim")


def test_a_missing_gpu_is_refused():
    with pytest.raises(sw.Error, match='device "hip:99" is not available'):
        sw.compile(relu(), target="gfx942").run({"x": X}, device="hip:99")


def test_one_code_object_with_matrix_cores_and_no_scratch():
    program = sw.compile(dense_layer()[0], target="gfx942:sramecc+:xnack-")
    metadata = code_object.read_metadata(program.code_object)
    assert (metadata.chip, set(metadata.kernels)) == (
        "gfx942",
        {launch.kernel for launch in program.launches},
    )
    assert not any(kernel.scratch_bytes for kernel in metadata.kernels.values())
    assert (
        sum(b"llvm.amdgcn.mfma" in ir for ir in code_object.read_bitcode(program.code_object).values()) == 1
    )


def test_nvidia_gets_one_ptx_module_with_mma():
    program = sw.compile(dense_layer()[0], target="sm_90", precision="f16")
    ptx = program.code_object.decode()
    assert ptx.count(".target sm_90") == 1
    assert "mma.sync.aligned.m16n8k16" in ptx
    assert all(f".entry {launch.kernel}(" in ptx for launch in program.launches)


def test_a_saved_program_runs_without_the_compiler(tmp_path):
    g, feeds = dense_layer()
    program = sw.compile(g, target="gfx942")
    program.save(tmp_path / "m.swx")
    np.savez(tmp_path / "io.npz", **feeds, **program.run(feeds, device="sim"))
    script = """
import sys, numpy as np, stridewise as sw
io = np.load("io.npz")
assert (sw.load("m.swx").run({"x0": io["x0"]}, device="sim")["y0"] == io["y0"]).all()
assert not {"mlir", "onnx"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@under_double
def test_compiled_kernels_run_through_hip(double):
    g, feeds = dense_layer()
    program = sw.compile(g)
    want = program.run(feeds, device="sim")
    np.testing.assert_equal(program.run(feeds), want)
    with program.bind(feeds) as bound:
        np.testing.assert_equal(bound.run(), want)
    assert "hipGraphLaunch" in double.calls


def test_equal_kernels_are_compiled_once_and_cached(tmp_path, monkeypatch):
    jobs = []
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        library, "compile_in_workers", lambda some: jobs.extend(some) or workers.compile_in_workers(some)
    )
    g, _ = build(lambda g, x, w: x @ w @ w @ w, normal((4, 4)), normal((4, 4)))
    first, second = (sw.compile(g, target="gfx942") for _ in range(2))
    assert (len(first.launches), len(jobs), first.code_object) == (3, 1, second.code_object)


def test_kernels_are_equal_whichever_operand_was_narrowed_first():
    def residuals(g, x, w, v):
        a = g.tanh(x @ w)
        b = g.tanh(a @ w) @ w + a
        # As in a shortcut with a product of its own, this sum's other term comes after its factor.
        return (g.tanh(b @ w) @ w + b @ v) @ w

    g, _ = build(residuals, *[normal((64, 64))] * 3)
    launches = sw.compile(g, target="gfx942", precision="f16").launches
    first, second = (each.kernel for each in launches if each.kernel.startswith("matmul_add"))
    assert first == second


@pytest.mark.parametrize("where", ["square", "stride", "constant"])
def test_a_dimension_that_no_axis_shows_is_refused(where):
    g, n = sw.Graph(), sw.Dim("n", 4, 8)
    x = g.input("x", (n * n if where == "square" else 4,), "f32", (n if where == "stride" else 1,))
    g.output("y", x * n if where == "constant" else -x)
    with pytest.raises(sw.Error, match='no input has an axis that gives the size of dimension "n"'):
        sw.compile(g, target="gfx942")


def test_strides_that_are_numbers_suit_slices_of_a_buffer_for_the_greatest_size():
    g = sw.Graph()
    g.output("y", -g.input("x", (3, sw.Dim("n", 1, 8))))
    program = sw.compile(g, target="gfx942", input_strides={"x": (8, 1)}, output_layout={"y": (8, 1)})
    whole = np.arange(24, dtype=np.float32).reshape(3, 8)
    for n in (1, 5, 8):
        y = program.run({"x": whole[:, :n]}, device="sim:check")["y"]
        assert y.strides == whole.strides
        np.testing.assert_array_equal(y, -whole[:, :n])
    with pytest.raises(sw.Error, match="would overlap"):
        sw.compile(g, target="gfx942", output_layout={"y": (7, 1)})


def test_an_empty_list_of_targets_is_refused():
    g = sw.Graph()
    g.output("y", g.input("x", (4,)) + 1)
    with pytest.raises(sw.Error, match="the list of targets is empty"):
        sw.compile(g, target=[])
