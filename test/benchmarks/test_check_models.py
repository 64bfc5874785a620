"""The parts of benchmarks/check_models.py that need neither a download nor PyTorch."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import stridewise as sw
from helpers import checks

TWO_LAYERS = """
<ir_version: 9, opset_import: ["": 17]>
layers (float[64, 32] x) => (float[64, 32] y) <float step = {0.01}, int8 zero = {3}> {
    a, scale, offset = DynamicQuantizeLinear(x)
    b = DequantizeLinear(a, scale, offset)
    c = Tanh(b)
    d = QuantizeLinear(c, step, zero)
    e = DequantizeLinear(d, step, zero)
    y = Exp(e)
}
"""


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("spoiled", [None, "a", "d", "scale", "y"])
def test_the_staged_check_finds_one_wrong_integer(benchmarks, tmp_path, spoiled):
    path, feeds = tmp_path / "model.onnx", {"x": checks.normal((64, 32))}
    onnx.save(onnx.parser.parse_model(TWO_LAYERS), path)

    def run(model):
        outputs = sw.compile(model, target=checks.TARGET).run(feeds, device=checks.DEVICE)
        if spoiled in ("a", "d"):
            outputs[spoiled][0, 0] += 1
        elif spoiled:
            outputs[spoiled] = np.asarray(outputs[spoiled] * np.float32(1.001))
        return outputs

    errors = benchmarks("quantized").stage_errors(path, feeds, run)
    assert errors[spoiled] > 1e-4 if spoiled else max(errors.values()) < 1e-6


def test_a_model_that_cannot_be_exported_does_not_stop_the_others(benchmarks, tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text("raise ImportError('no PyTorch')")
    monkeypatch.syspath_prepend(tmp_path)
    stand_in = """
        <ir_version: 9, opset_import: ["": 17]>
        m (float[1, 3, 256, 256] pixel_values) => (float[1, 3, 256, 256] mask) {
            mask = Add(pixel_values, pixel_values)
        }"""
    onnx.save(onnx.parser.parse_model(stand_in), tmp_path / "unet-random.onnx")
    flags = [
        "--folder",
        tmp_path,
        "--json",
        tmp_path / "rows.json",
        "--precision",
        "f32",
        "--target",
        "gfx1100,gfx1030",
    ]
    monkeypatch.setattr(sys, "argv", ["check_models.py", "dlrm", "unet", *map(str, flags)])
    assert benchmarks("check_models").main() == 1
    dlrm, _, first, unet = json.loads((tmp_path / "rows.json").read_text())
    assert (first["target"], unet["target"]) == ("gfx1100", "gfx1030")
    assert "no PyTorch" in dlrm["failure"]
    assert (unet["error"], unet["launches"], unet["faults"]) == (0, 1, [])
    assert "| U-Net 256² | random | dynamo | 0.0e+00 |" in capsys.readouterr().out


def test_a_tensorflow_model_is_converted_once_and_is_optional_unless_named(benchmarks, monkeypatch, capsys):
    check_models = benchmarks("check_models")
    monkeypatch.setitem(sys.modules, "tf2onnx", None)

    def names(*arguments):
        monkeypatch.setattr(sys, "argv", ["check_models.py", "--exporter", "both", *arguments])
        return [name for name, _ in check_models.jobs(check_models.parse_options())]

    assert names("bert", "bert-tensorflow") == ["bert", "bert", "bert-tensorflow"]
    assert set(check_models.SUITE) - set(names()) == {"bert-tensorflow"}
    assert "bert-tensorflow is left out: it needs `pip install tensorflow tf2onnx`" in capsys.readouterr().err
