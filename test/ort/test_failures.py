"""A failure of ours is ONNX Runtime's error with our message. It never crashes, or moves to the CPU."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

import stridewise as sw
import stridewise.ort
from helpers.onnx_models import parse_model
from helpers.providers import CPU, OURS, open_session
from stridewise.ort import claims
from stridewise.sessions.compiling.compiler import Compiler
from stridewise.sessions.compiling.opened import OpenedModel

MODEL = parse_model("(float[3] x, int64[1] i) => (float[1] y) { [pick] y = Gather(x, i) }")
FEEDS = {"x": np.float32([5, 6, 7]), "i": np.array([2])}


def raising(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "f17"}, 'precision "f17" is not known'),
        ({"target": "gfx1"}, "gfx1"),
        ({"colour": "red"}, '"colour" is not known'),
        ({"device": "abacus"}, "abacus"),
    ],
)
def test_a_bad_option_is_refused(options, cause):
    with pytest.raises(Fail, match=f"Stridewise: .*{cause}"):
        open_session(MODEL, **options).run(None, FEEDS)


def test_a_failed_run_leaves_the_session_as_it_was():
    session = open_session(MODEL)
    with pytest.raises(Fail, match=r'Stridewise: node "pick" \(Gather\).*9'):
        session.run(None, FEEDS | {"i": np.array([9])})
    assert session.run(None, FEEDS)[0] == [7] and session.get_providers() == [OURS, CPU]


@pytest.mark.parametrize("place", [(claims, "claim"), (OpenedModel, "start"), (Compiler, "compile")])
@pytest.mark.parametrize("error", [sw.Error("no luck"), ZeroDivisionError("no luck")])
def test_any_exception_becomes_onnx_runtimes_error(monkeypatch, place, error):
    monkeypatch.setattr(*place, raising(error))
    with pytest.raises(Fail, match=r"Stridewise: (ZeroDivisionError: )?no luck"):
        open_session(MODEL).run(None, FEEDS)


def test_ctrl_c_reaches_the_caller(monkeypatch):
    session = open_session(MODEL)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Compiler, "compile", raising(KeyboardInterrupt()))
        try:
            session.run(None, FEEDS)
        except Fail:
            session.get_providers()
    assert session.run(None, FEEDS)[0] == [7]


def test_an_old_onnx_runtime_is_refused(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.24.4")
    with pytest.raises(sw.Error, match=r"needs onnxruntime 1\.25 or later, not 1\.24\.4"):
        stridewise.ort.register()
