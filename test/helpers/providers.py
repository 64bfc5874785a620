"""ONNX Runtime's own sessions with our provider, on the tests' target and device."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime

import stridewise.ort
from helpers import checks
from helpers.onnx_models import assert_same, parse_model

OURS, CPU = "StridewiseExecutionProvider", "CPUExecutionProvider"


def with_vendor_operators(text, **initializers):
    """ONNX Runtime has com.microsoft.Inverse, and we do not."""
    model = parse_model(text, 21, initializers)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def source_of(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def open_session(model, session_options=None, **options):
    stridewise.ort.register()
    options = {"target": checks.TARGET, "device": checks.DEVICE} | options
    session = onnxruntime.InferenceSession(source_of(model), session_options, [(OURS, options)])
    assert session.get_providers() == [OURS, CPU]
    return session


def check(session, model, session_options=None, **feeds):
    """Runs it, and compares with the CPU provider."""
    reference = onnxruntime.InferenceSession(source_of(model), session_options, [CPU])
    got, want = (dict(enumerate(each.run(None, feeds))) for each in (session, reference))
    assert_same(*({str(n): x for n, x in each.items()} for each in (got, want)))


def profiled(folder):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    return options


def executed(session):
    """What has run, in order, by ONNX Runtime's own profile: "ours" for a piece, or else the operator."""
    events = [each.get("args", {}) for each in json.loads(Path(session.end_profiling()).read_text())]
    return ["ours" if each["provider"] == OURS else each["op_name"] for each in events if "provider" in each]


def python(*words, cwd, **variables):
    environment = os.environ | {"STRIDEWISE_DEVICE": "sim"} | variables
    command = [sys.executable, *words]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=100)
