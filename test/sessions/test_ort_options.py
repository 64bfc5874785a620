"""Each of ONNX Runtime's options that can change a result is honoured, as it is there, or refused."""

import queue
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import stridewise as sw
from helpers.onnx_models import normal, parse_model
from helpers.sessions import open_session

X, OLD, NEW = normal(2, 20), normal(20, 16), -2 * normal(20, 16)
PRODUCT = "(float[n, 20] x) => (float[n, 16] y) { y = MatMul(x, w) }"
# Options point to a value, and do not keep it.
NEW_VALUE = ort.OrtValue.ortvalue_from_numpy(NEW)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def options():
    made = ort.SessionOptions()
    made.graph_optimization_level, made.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    return made


def product():
    return parse_model(PRODUCT, initializers={"w": OLD})


def save_external(path, weight=OLD):
    Path(path).parent.mkdir(exist_ok=True)
    model = parse_model(PRODUCT.replace("y = MatMul(x, w)", "p = MatMul(x, w) y = Add(p, zeros)"))
    arrays = {"w": weight, "zeros": np.zeros(16, "f")}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    onnx.save(model, path, save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    return path


def assert_uses(weight, model, options, run_options=None):
    """ONNX Runtime itself must agree."""
    model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    for session in (open_session(model, sess_options=options), ort.InferenceSession(model, options)):
        np.testing.assert_allclose(session.run(None, {"x": X}, run_options)[0], X @ weight, atol=1e-4)


def in_a_file():
    onnx.save(product(), "m.onnx")
    return "m.onnx"


def in_a_constant():
    model = parse_model(PRODUCT)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(OLD)))
    return model


def in_a_branch():
    model = parse_model("""(float[n, 20] x) => (float[n, 16] y) <bool yes = {1}> { y = If(yes) <
        then_branch = a () => (float[n, 16] p) { p = MatMul(x, w) },
        else_branch = b () => (float[n, 16] q) { q = MatMul(x, w) }> }""")
    for branch in model.graph.node[0].attribute:
        branch.g.initializer.append(numpy_helper.from_array(OLD, "w"))
    return model


def in_a_sparse_tensor():
    model = parse_model(PRODUCT)
    parts = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, OLD.shape))
    return model


def in_a_data_file():
    return save_external("m.onnx")


@pytest.mark.parametrize(
    "model", [product, in_a_file, in_a_data_file, in_a_constant, in_a_branch, in_a_sparse_tensor]
)
def test_add_initializer_replaces_a_weight(options, model):
    options.add_initializer("w", NEW_VALUE)
    options.add_initializer("of another model", NEW_VALUE)
    assert_uses(NEW, model(), options)


def test_the_callers_model_and_options_are_left_as_they_were(options):
    model = product()
    options.add_initializer("w", NEW_VALUE)
    open_session(model, sess_options=options)
    assert model == product()
    assert_uses(NEW, model, options)


def test_a_weight_of_a_type_that_numpy_lacks(options):
    old, new = (np.array(values, ml_dtypes.bfloat16) for values in ([1, 1], [1.5, -3]))
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(new, onnx.TensorProto.BFLOAT16)
    options.add_initializer("w", value)
    model = parse_model("() => (float[2] y) { y = Cast<to = 1>(w) }", initializers={"w": old})
    assert open_session(model, sess_options=options).run(None, {})[0].tolist() == [1.5, -3]


def test_a_weight_that_does_not_fit_is_refused(options):
    value = ort.OrtValue.ortvalue_from_numpy(np.float64(NEW))
    options.add_initializer("w", value)
    with pytest.raises(sw.Error, match=r'"w" as double\[20, 16\], but the model has float\[20, 16\]'):
        open_session(product(), sess_options=options)


def test_external_initializers_stand_in_for_their_file(options):
    save_external("m.onnx")
    options.add_external_initializers(["w"], [NEW_VALUE])
    assert_uses(NEW, "m.onnx", options)
    Path("w").unlink()
    np.testing.assert_allclose(
        open_session("m.onnx", sess_options=options).run(None, {"x": X})[0], X @ NEW, atol=1e-4
    )


def test_an_external_initializer_that_the_model_lacks_is_refused(options):
    options.add_external_initializers(["ghost"], [NEW_VALUE])
    with pytest.raises(sw.Error, match="ghost"):
        open_session(product(), sess_options=options)


@pytest.mark.skipif(
    not hasattr(ort.SessionOptions, "add_external_initializers_from_files_in_memory"),
    reason="this ONNX Runtime cannot hold files in memory",
)
def test_data_files_in_memory(options):
    path, contents = save_external("folder/m.onnx"), [NEW.tobytes(), bytes(64)]
    options.add_external_initializers_from_files_in_memory(["w", "zeros"], contents, list(map(len, contents)))
    assert_uses(NEW, path, options)
    assert_uses(NEW, Path(path).read_bytes(), options)


def test_another_folder_of_data_files(options):
    path = save_external("old/m.onnx")
    save_external("new/m.onnx", NEW)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", "new")
    assert_uses(NEW, path, options)
    assert_uses(NEW, Path(path).read_bytes(), options)


@pytest.mark.parametrize("keywords", [{}, {"dims": {"n": 2}}])
@pytest.mark.parametrize(("kind", "key"), [("name", "n"), ("denotation", "DATA_BATCH")])
def test_a_free_dimension_is_fixed(options, kind, key, keywords):
    model = product()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    getattr(options, f"add_free_dimension_override_by_{kind}")(key, 2)
    session = open_session(model, sess_options=options, **keywords)
    assert [value.shape for value in session.get_inputs() + session.get_outputs()] == [[2, 20], [2, 16]]
    np.testing.assert_allclose(session.run(None, {"x": X})[0], X @ OLD, atol=1e-4)
    with pytest.raises(sw.Error, match=r"the model takes \(2, 20\)"):
        session.run(None, {"x": normal(3, 20)})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("session.set_denormal_as_zero", "1"),
        ("optimization.enable_gelu_approximation", "1"),
        ("session.gqa_value_layout", "BNHS"),
        ("ep.context_enable", "1"),
    ],
)
def test_an_entry_that_changes_results_is_refused(options, key, value):
    options.add_session_config_entry(key, value)
    with pytest.raises(sw.Error, match=key):
        open_session(product(), sess_options=options)


@pytest.mark.filterwarnings("error")
def test_ordinary_options_change_nothing_and_say_nothing(capfd):
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.intra_op_num_threads, options.enable_mem_pattern, options.use_deterministic_compute = (
        2,
        False,
        True,
    )
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    session = open_session(in_a_file(), sess_options=options, disabled_optimizers=["ConstantFolding"])
    np.testing.assert_allclose(session.run(None, {"x": X}, run_options)[0], X @ OLD, atol=1e-4)
    assert session.get_inputs()[0].shape == ["n", 20]
    assert session.get_session_options() is options
    assert capfd.readouterr() == ("", "")


def test_files_that_are_asked_for_are_neither_written_nor_harmed(options):
    Path("optimised.onnx").write_text("earlier")
    options.optimized_model_filepath, options.enable_profiling = "optimised.onnx", True
    with pytest.warns(match="optimized_model_filepath"), pytest.warns(match="enable_profiling"):
        assert open_session(product(), sess_options=options).end_profiling() == ""
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("optimised.onnx", "earlier")]
    assert (options.optimized_model_filepath, options.enable_profiling) == ("optimised.onnx", True)


def test_options_of_another_type_are_refused():
    with pytest.raises(sw.Error, match="`sess_options` must be"):
        open_session(product(), sess_options={"threads": 1})
    with pytest.raises(sw.Error, match="`run_options` must be"):
        open_session(product()).run(None, {"x": X}, {"terminate": True})


def adapted(**parameters):
    """The adapter must outlive its options."""
    stored, adapter, run_options = ort.AdapterFormat(), ort.LoraAdapter(), ort.RunOptions()
    stored.set_parameters({name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in parameters.items()})
    stored.export_adapter("lora.onnx_adapter")
    adapter.Load("lora.onnx_adapter")
    run_options.add_active_adapter(adapter)
    return run_options, adapter


def test_a_lora_adapter_applies_to_its_run_alone(options):
    model = parse_model(
        """(float[n, 20] x, float[20, r] a, float[r, 16] b) => (float[n, 16] y) {
        p = MatMul(x, w) down = MatMul(x, a) up = MatMul(down, b) y = Add(p, up) }""",
        initializers={"w": OLD, "a": np.zeros((20, 0), "f"), "b": np.zeros((0, 16), "f")},
    )
    a, b = normal(20, 4), normal(4, 16)
    run_options, _adapter = adapted(a=a, b=b)
    assert_uses(OLD + a @ b, model, options, run_options)
    session = open_session(model)
    for given, weight in [(run_options, OLD + a @ b), (ort.RunOptions(), OLD)]:
        np.testing.assert_allclose(session.run(None, {"x": X}, given)[0], X @ weight, atol=1e-4)


def test_an_adapter_for_another_model_is_refused():
    run_options, _adapter = adapted(ghost=NEW)
    with pytest.raises(sw.Error, match="ghost"):
        open_session(product()).run(None, {"x": X}, run_options)


def test_terminate_stops_a_run_that_would_never_end():
    model = parse_model("""(float[1] x, bool go) => (float[1] y) {
        y = Loop("", go, x) <body = step (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
        d = Identity(c) w = Neg(v) }> }""")
    session, run_options, outcomes = open_session(model), ort.RunOptions(), queue.Queue()
    feeds = {"x": np.float32([1]), "go": np.array(True)}
    session.run_async(None, feeds, lambda *outcome: outcomes.put(outcome), "mine", run_options)
    threading.Timer(0.5, setattr, [run_options, "terminate", True]).start()
    results, user_data, failure = outcomes.get()
    assert (results, user_data) == ([], "mine") and "`run_options.terminate` is set" in failure
    with pytest.raises(sw.Error, match="terminate"):
        session.run(None, feeds | {"go": np.array(False)}, run_options)


def test_onnx_runtimes_keywords_and_other_ways_to_run():
    session, outcomes = sw.InferenceSession(path_or_bytes=in_a_file(), device="sim"), queue.Queue()
    (plain,) = session.run(output_names=["y"], input_feed={"x": X}, run_options=None)
    (value,) = session.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    session.run_async(None, {"x": X}, lambda results, *_: outcomes.put(results), None)
    for y in (plain, value.numpy(), outcomes.get()[0]):
        np.testing.assert_allclose(y, X @ OLD, atol=1e-4)
    assert sw.InferenceSession(model="m.onnx").get_inputs() == session.get_inputs()
    with pytest.raises(sw.Error, match="give the model once"):
        sw.InferenceSession("m.onnx", path_or_bytes="m.onnx")
    with pytest.raises(sw.Error, match="no I/O binding"):
        session.io_binding()


def test_it_can_take_the_place_of_onnx_runtimes_class(monkeypatch):
    monkeypatch.setattr(ort, "InferenceSession", sw.InferenceSession)
    model = parse_model("(float[2] x) => (float[2] y) { y = Neg(x) }")
    session = open_session(model, sess_options=ort.SessionOptions())
    assert session.run(None, {"x": [1, 2]}, ort.RunOptions())[0].tolist() == [-1, -2]
