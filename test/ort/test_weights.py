"""Weights reach the provider from wherever ONNX Runtime takes them, and are held once."""

import gc
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import stridewise.ort
from helpers.onnx_models import normal, parse_model
from helpers.providers import OURS, open_session, python, with_vendor_operators
from stridewise.runtime.shared_constant import SharedConstant

X, W, OTHER = normal(2, 64), normal(64, 32), -normal(64, 32) / 2
PRODUCT = "(float[2, 64] x{}) => (float[2, 32] y) {{ y = MatMul(x, w) }}"


def product(more_inputs=""):
    return parse_model(PRODUCT.format(more_inputs), initializers={"w": W})


def saved_apart(model, folder):
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx"


def assert_uses(weight, session, **feeds):
    np.testing.assert_allclose(session.run(None, {"x": X, **feeds})[0], X @ weight, atol=1e-4)


def test_a_model_may_be_bytes():
    assert_uses(W, open_session(product().SerializeToString()))


def test_external_data_may_be_deleted_once_the_session_is_made(tmp_path):
    session = open_session(saved_apart(product(), tmp_path))
    for name in "m.onnx", "m.data":
        (tmp_path / name).unlink()
    assert_uses(W, session)


def test_bytes_may_have_their_external_data_in_a_folder(tmp_path):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert_uses(W, open_session(saved_apart(product(), tmp_path).read_bytes(), options))


@pytest.mark.parametrize("way", ["add_initializer", "add_external_initializers"])
def test_the_options_may_replace_a_weight(tmp_path, way):
    stridewise.ort.register()
    path, options = saved_apart(product(), tmp_path), onnxruntime.SessionOptions()
    assert_uses(W, open_session(path))
    value = onnxruntime.OrtValue.ortvalue_from_numpy(OTHER)
    getattr(options, way)(*(("w", value) if way == "add_initializer" else (["w"], [value])))
    assert_uses(OTHER, open_session(path, options))


def test_a_weight_that_is_added_before_registering_is_seen():
    program = (
        "import numpy, onnxruntime, stridewise.ort; options = onnxruntime.SessionOptions();"
        "options.add_initializer('w', w := onnxruntime.OrtValue.ortvalue_from_numpy(numpy.ones(1)));"
        "options.get_session_config_entry('stridewise.initializer.w')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_weight_that_was_added_unseen_is_refused():
    stridewise.ort.register()
    options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(OTHER)
    onnxruntime.SessionOptions.add_initializer.__wrapped__(options, "w", value)
    with pytest.raises(Exception, match=r'"w" was added .* call stridewise\.ort\.register'):
        open_session(product(), options)


def test_a_run_may_replace_an_initializer_that_is_an_input():
    session = open_session(product(", float[64, 32] w"))
    assert_uses(W, session)
    assert_uses(OTHER, session, w=OTHER)
    assert_uses(W, session)


def test_pieces_share_a_weight():
    def copies():
        gc.collect()
        return sum(type(x) is SharedConstant and x.image.nbytes == square.nbytes for x in gc.get_objects())

    square = np.eye(48, dtype="f") * 3
    nodes = "a = MatMul(x, w)  b = com.microsoft.Inverse(a)  y = MatMul(b, w)"
    model = with_vendor_operators(f"(float[48, 48] x) => (float[48, 48] y) {{ {nodes} }}", w=square)
    before, session = copies(), open_session(model)
    np.testing.assert_allclose(session.run(None, {"x": square})[0], square / 9, atol=1e-6)
    assert copies() == before + 1


MEASURE = f"""
import ctypes, gc, mmap, numpy, onnxruntime, stridewise.ort
stridewise.ort.register()

def bytes_with(name):
    session = onnxruntime.InferenceSession(name, providers=["{OURS}"])
    for count in 2, 3:
        session.run(None, {{"i": numpy.arange(count)}})
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

small = bytes_with("small.onnx")
print(bytes_with("m.onnx") - small)
"""


@pytest.mark.parametrize("is_external", [False, True])
def test_a_process_holds_one_copy_of_the_weights(tmp_path, is_external):
    text, table = "(int64[N] i) => (float[N, 1024] y) { y = Gather(w, i) }", normal(16384, 1024)
    onnx.save(parse_model(text, initializers={"w": table[:8]}), tmp_path / "small.onnx")
    model = parse_model(text, initializers={"w": table})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=is_external)
    finished = python("-c", MEASURE, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert 0.9 < int(finished.stdout) / table.nbytes < 1.3
