"""The benchmark's decoder is the same model in ONNX as in PyTorch."""

import importlib
from pathlib import Path

import torch

import stridewise as sw
from helpers import checks


def test_a_4_bit_llama_gives_pytorch_s_tokens(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    llamas, decoding = map(importlib.import_module, ("llamas", "decoding"))
    weights = llamas.Weights(llamas.Llama(2, 64, 96, 4, 2, vocabulary=48), 4, tmp_path)
    ours = sw.Generator(
        llamas.write_onnx(weights, 32), max_length=32, target=checks.TARGET, device=checks.DEVICE
    )
    with torch.no_grad():
        assert decoding.shortfall(ours, llamas.InPyTorch(weights, 32, "cpu"), [3, 30, 7], "cpu") < 0.02
