"""Runs the examples as a user would, in a folder that is not the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers import checks
from helpers.onnx_models import parse_model

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def python(tmp_path):
    def run(*words):
        environment = os.environ | {"STRIDEWISE_DEVICE": checks.DEVICE.removesuffix(":check")}
        finished = subprocess.run(
            [sys.executable, *map(str, words)], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    return run


def require_download(repository, *files):
    hub = pytest.importorskip("huggingface_hub")
    try:
        for file in files:
            hub.hf_hub_download(repository, file)
    except Exception as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


def test_the_custom_pattern_saves_launches(python):
    rows = re.findall(r"launches: (\d+), relative error: (\S+)", python(EXAMPLES / "custom_pattern.py"))
    assert [launches for launches, _ in rows] == ["3", "1"]
    assert all(float(error) < 1e-5 for _, error in rows)


def test_the_custom_pattern_loads_into_a_command(python, tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"w": (16, 16), "a": (16, 2), "b": (2, 16)}
    graph = """(float[N, 5, 16] x) => (float[N, 5, 16] y) {
        base = MatMul(x, w)  low = MatMul(x, a)  correction = MatMul(low, b)  y = Add(correction, base)
    }"""
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    onnx.save(parse_model(graph, initializers=weights), tmp_path / "model.onnx")
    flags = ("model.onnx", "--dim", "N=1..4", "--load", EXAMPLES / "custom_pattern.py")
    assert python("-m", "stridewise", "compile", *flags).count("\nlaunch ") == 1
    assert "matches ONNX Runtime" in python("-m", "stridewise", "verify", *flags)


def test_sentences_are_ranked_by_meaning(python):
    pytest.importorskip("tokenizers")
    require_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json", "onnx/model.onnx")
    _, *rows = python(EXAMPLES / "rank_sentences.py").splitlines()
    scores = [float(row.split()[0]) for row in rows]
    assert len(rows) == 4 and "Profile the code" in rows[0]
    assert scores[0] > 0.6 and scores[1] < 0.3


def test_detr_finds_what_pytorch_does_in_a_photograph(python, tmp_path):
    for package in ("torch", "transformers", "timm", "onnxscript"):
        pytest.importorskip(package)
    image = pytest.importorskip("PIL.Image")
    photograph = Path(pytest.importorskip("matplotlib").get_data_path(), "sample_data", "grace_hopper.jpg")
    require_download("facebook/detr-resnet-50", "config.json", "model.safetensors")
    printed = python(EXAMPLES / "detect_objects.py", photograph, "--size", 192, "--check")
    assert "person" in printed and "tie" in printed
    pixels, score = map(float, re.search(r"query: (\S+) pixels, (\S+) in score", printed).groups())
    assert pixels < 0.1 and score < 1e-3
    drawn, original = (np.asarray(image.open(path)) for path in (tmp_path / "boxes.png", photograph))
    assert 0.005 < (drawn != original).any(axis=2).mean() < 0.2
