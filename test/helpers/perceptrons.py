"""A small model to calibrate, and its samples."""

import numpy as np

from helpers.checks import normal
from helpers.onnx_models import parse_model


def perceptron(gain=1.0):
    """The hidden layer is `gain` times as large as the others."""
    weights = {
        "w0": normal((64, 96)) * np.float32(gain / 8),
        "w1": normal((96, 48), seed=1) / np.float32(gain * 8),
    }
    text = """(float[n, 64] x) => (float[n, 48] y) {
        [first] p = MatMul(x, w0) [act] h = Relu(p) [second] y = MatMul(h, w1) }"""
    return parse_model(text, initializers=weights)


def rows(seed, count=32):
    return {"x": normal((count, 64), seed=seed)}
