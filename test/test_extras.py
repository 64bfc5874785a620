"""Compiling needs no extra, and what does need one names it."""

import subprocess
import sys

import onnx

from helpers.onnx_models import parse_model

WITHOUT_EXTRAS = """
import importlib.metadata, sys
sys.modules["ziglang"] = sys.modules["onnxruntime"] = None

def version(name, found=importlib.metadata.version):
    if name == "ziglang":
        raise importlib.metadata.PackageNotFoundError(name)
    return found(name)

importlib.metadata.version = version
import stridewise as sw, stridewise.ort
from stridewise.cli.main import main

assert main(["compile", "m.onnx", "--target", "gfx942,sm_90", "-o", "m.swx"]) == 0
assert main(["compile", "m.onnx", "--target", "gfx942", "--report"]) == 0
assert main(["run", "m.swx", "--device", "sim"]) == 1
try:
    stridewise.ort.register()
except sw.Error as error:
    print(error, file=sys.stderr)
"""


def test_only_simulating_and_onnx_runtime_need_an_extra(tmp_path):
    onnx.save(parse_model("(float[3] x) => (float[3] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    command = [sys.executable, "-c", WITHOUT_EXTRAS]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    advice = [line.partition("pip install ")[2] for line in finished.stderr.splitlines() if "extra" in line]
    assert advice == ['".[simulator]"', '".[onnxruntime]"']
