"""Runs through ONNX Runtime's own session: shapes, types, threads and options."""

import gc
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import stridewise.ort
from helpers.onnx_models import normal, parse_model
from helpers.providers import OURS, check, open_session, python
from hip_double.harness import under_double
from stridewise.ort import takeover
from stridewise.ort.piece import Piece
from stridewise.sessions.compiling.compiler import Compiler

W = normal(20, 16)
MODEL = parse_model("(float[N, 20] x) => (float[N, 16] y) { y = MatMul(x, w) }", initializers={"w": W})


@pytest.fixture
def compiled(monkeypatch):
    graphs, compile = [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda *x, **y: graphs.append(x[1]) or compile(*x, **y))
    return graphs


def assert_product(session, rows=2, dtype="f"):
    x = normal(rows, 20)
    want = np.float32(x.astype(dtype)) @ np.float32(W.astype(dtype))
    np.testing.assert_allclose(session.run(None, {"x": x})[0], want, atol=1e-5)


def test_shapes_change_without_compiling_again(compiled):
    session = open_session(MODEL)
    for rows in 2, 5, 1, 37, 2, 130:
        assert_product(session, rows)
    assert len(compiled) == 2


def test_the_data_may_decide_a_shape():
    model = parse_model("(float[N] x) => (int64[1, M] y) { a = Relu(x) y = NonZero(a) }")
    session = open_session(model)
    for x in [1, -1, 2], [-1, -1, -1]:
        check(session, model, x=np.float32(x))


def test_scalars_empty_tensors_and_other_types_pass_both_ways():
    model = parse_model("""(bool[3] b, int8 i, double[0, 2] d, float16[2, 3] h)
        => (bool[3] nb, int8 ni, double[0, 2] nd, float16[3, 2] th, int64[2] size, bool[3] b) {
        nb = Not(b)  ni = Neg(i)  nd = Neg(d)  th = Transpose(h)  size = Shape(h)
    }""")
    feeds = {"b": np.array([1, 0, 1], bool), "i": np.array(5, "i1"), "d": np.zeros((0, 2))}
    check(open_session(model), model, **feeds, h=normal(2, 3, dtype="f2"))


def test_attributes_of_every_kind_arrive():
    text = """(float[N, 1, 3] x) => (float[N, 1, 1, 2] y, float[1, 3, N] z, int32[N, 1, 3] filled) {
        y = RNN<hidden_size=2, activations=["LeakyRelu"], activation_alpha=[0.3], clip=0.9>(x, w, r)
        p = Pad<mode="edge">(x, pads)  z = Transpose<perm=[1, 2, 0]>(p)
        size = Shape(x)  filled = ConstantOfShape<value=int32[1] {7}>(size)
    }"""
    weights = {"w": normal(1, 2, 3), "r": normal(1, 2, 2), "pads": np.array([0, 0, 1, 0, 0, -1])}
    model = parse_model(text, initializers=weights)
    check(open_session(model), model, x=normal(2, 1, 3))


def test_threads_share_a_session_from_its_first_run(compiled):
    session, together = open_session(MODEL), threading.Barrier(4)

    def work(rows):
        together.wait()
        for more in range(10):
            assert_product(session, rows + more)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(2, 6)))
    assert len(compiled) == 2


def test_threads_open_sessions_at_once():
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: assert_product(open_session(MODEL)), range(6)))


def test_onnx_runtimes_own_threads_may_run_it():
    options, results, x = onnxruntime.SessionOptions(), queue.Queue(), normal(2, 20)
    options.intra_op_num_threads = 2
    session = open_session(MODEL, options)
    session.run_async(None, {"x": x}, lambda outputs, _, failure: results.put((outputs, failure)), None)
    outputs, failure = results.get(timeout=60)
    assert not failure
    np.testing.assert_allclose(outputs[0], x @ W, atol=1e-5)


def test_io_binding_fills_the_callers_array():
    session, x, y = open_session(MODEL), normal(2, 20), np.zeros((2, 16), "f")
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(y, x @ W, atol=1e-5)


@pytest.mark.parametrize("shared", [None, onnxruntime.SessionOptions()])
def test_a_precision_is_only_for_the_session_that_asks(shared):
    assert_product(open_session(MODEL, shared, precision="f16"), dtype="f2")
    assert_product(open_session(MODEL, shared))


def test_programs_are_kept_in_the_cache_dir(tmp_path, compiled):
    for _ in range(2):
        assert_product(open_session(MODEL, cache_dir=str(tmp_path / "kept")))
    assert len(compiled) == 1 and any((tmp_path / "kept").iterdir())


def test_a_session_that_goes_frees_its_pieces():
    def pieces():
        gc.collect()
        return weakref.WeakSet(each for each in gc.get_objects() if type(each) is Piece)

    before, session = pieces(), open_session(MODEL)
    assert_product(session)
    assert len(pieces() - before) == 1
    del session
    assert not pieces() - before


@pytest.mark.parametrize("is_translated", [False, True])
@under_double
def test_device_id_picks_the_gpu(double, is_translated):
    double.pretend(devices=2)
    stridewise.ort.register()
    asked = {OURS: {"device_id": "1"}}
    given = takeover._translated(asked, [OURS]) if is_translated else asked
    session = onnxruntime.InferenceSession(MODEL.SerializeToString(), providers=list(given.items()))
    assert_product(session)
    ((_, piece),) = stridewise.ort._plugin._pieces.values()
    assert piece._running.engine._device.name == "hip:1"


def test_a_child_can_be_forked_and_sessions_can_outlive_python(tmp_path):
    (tmp_path / "m.onnx").write_bytes(MODEL.SerializeToString())
    script = f"""
import ctypes, os, numpy, onnxruntime, stridewise.ort
stridewise.ort.register()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
kept, leaked = (onnxruntime.InferenceSession("m.onnx", options, ["{OURS}"]) for _ in range(2))
ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))
if os.fork():
    assert os.wait()[1] == 0
print(*(each.run(None, {{"x": numpy.ones((2, 20), "f")}})[0].shape for each in (kept, leaked)))
"""
    finished = python("-W", "ignore::DeprecationWarning", "-c", script, cwd=tmp_path)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "(2, 16) (2, 16)\n" * 2, "")
