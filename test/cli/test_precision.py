"""`verify` names where --precision spoils a result, and --calibration needs no such help."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from helpers.checks import normal
from helpers.onnx_models import parse_model


def save(graph, **weights):
    onnx.save(parse_model(graph, initializers=weights), "model.onnx")
    for seed in range(3):
        np.savez(f"sample{seed}.npz", x=normal((32, 64), seed=seed))


def save_perceptron(gain):
    save(
        """(float[32, 64] x) => (float[32, 64] y) {
        [first] p = MatMul(x, w0) ["the layer"] q = MatMul(p, w1) [last] y = MatMul(q, w2) }""",
        w0=normal((64, 64)) / 8,
        w1=normal((64, 64), seed=1) * np.float32(gain / 8),
        w2=normal((64, 64), seed=2) / np.float32(gain**0.5),
    )


VERIFY = ("verify", "model.onnx", "--precision", "f16", "--input", "sample0.npz")


def cure(outcome):
    assert outcome.status == 1 and "this cures it" in outcome.out
    return shlex.split(next(line for line in outcome.out.splitlines() if "--keep-f32" in line))


@pytest.mark.parametrize("flags", [(), ("--each-pass",), ("--each-kernel",)])
def test_the_first_node_to_overflow_is_named_with_its_cure(stridewise, flags):
    save_perceptron(5e4)
    outcome = stridewise(*VERIFY, *flags)
    assert 'node "the layer" (MatMul) is the first to overflow f16' in outcome.out
    assert "first" not in cure(outcome)[0]
    assert stridewise(*VERIFY, *flags, *cure(outcome)).status == 0


def test_a_loss_of_accuracy_is_named_with_its_cure(stridewise):
    """A large offset is stored with the values, and taken off again by the norm."""
    save(
        """(float[32, 64] x) => (float[32, 64] y) {
        [product] p = MatMul(x, w) [shift] q = Add(p, offset) [mix] r = MatMul(q, eye)
        [norm] y = LayerNormalization(r, scale) }""",
        w=normal((64, 64)) / 8,
        offset=np.full(64, 900, "f"),
        eye=np.eye(64, dtype="f"),
        scale=np.ones(64, "f"),
    )
    outcome = stridewise(*VERIFY)
    assert "is the first to be off by" in outcome.out
    assert stridewise(*VERIFY, *cure(outcome)).status == 0


def test_calibration_finds_the_cure_itself(stridewise):
    save_perceptron(5e4)
    assert stridewise(*VERIFY, "--calibration", "sample1.npz", "sample2.npz").status == 0


def test_a_model_that_needs_a_session_is_calibrated_too(stridewise):
    save(
        """(float[32, 64] x) => (float[32, 64] y, int64[2, n] where) {
        p = MatMul(x, w0) y = MatMul(p, w1) where = NonZero(x) }""",
        w0=normal((64, 64)) * np.float32(1e4),
        w1=normal((64, 64), seed=1) / np.float32(1e3),
    )
    assert stridewise(*VERIFY).status != 0
    assert stridewise(*VERIFY, "--calibration", "sample1.npz", "sample2.npz").status == 0


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_quantising_lists_the_layers_by_their_errors(stridewise, precision):
    save_perceptron(1)
    flags = "--precision", precision, "--calibration", "sample1.npz", "sample2.npz"
    outcome = stridewise("verify", "model.onnx", *flags, "--input", "sample0.npz")
    listed = [line.split(maxsplit=1) for line in outcome.err.splitlines() if line.startswith("  ")]
    assert outcome.status == 0 and {name for _, name in listed} == {"first", "the layer", "last"}
    assert [float(x) for x, _ in listed] == sorted((float(x) for x, _ in listed), reverse=True)
    assert stridewise("report", "model.onnx", *flags, "-o", "page.html").status == 0
    assert stridewise("compile", "model.onnx", *flags, "-o", "model.swx").status == 0
    assert stridewise("run", "model.swx").status == 0


def test_a_sample_is_neither_overwritten_nor_skipped(stridewise):
    save_perceptron(1)
    before, flags = Path("sample1.npz").read_bytes(), ("--precision", "int8", "--calibration", "sample1.npz")
    assert stridewise("run", "model.onnx", *flags, "-o", "sample1.npz").status != 0
    assert Path("sample1.npz").read_bytes() == before
    assert 'cannot read "absent.npz"' in stridewise("compile", "model.onnx", *flags, "absent.npz").err


def test_an_overflow_that_the_samples_did_not_show_is_named(stridewise):
    save_perceptron(1)
    np.savez("sample0.npz", x=normal((32, 64)) * np.float32(4e4))
    flags = "--calibration", "sample1.npz"
    outcome = stridewise(*VERIFY, *flags)
    assert "is the first to overflow f16" in outcome.out
    assert stridewise(*VERIFY, *flags, *cure(outcome)).status == 0
    assert "overflows f16" in stridewise("run", *VERIFY[1:]).err
