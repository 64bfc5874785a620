"""The bytes that kernels touch."""

import ml_dtypes
import numpy as np
import pytest

import stridewise as sw
from helpers.reports import fused_graph
from stridewise.dialects import module as modules
from stridewise.dialects import traffic

# Each takes f32[1, 8, 16, 16]. The figure is how many of its elements are read.
CASES = {
    "whole": (lambda g, x: -x, 2048),
    "slice": (lambda g, x: -x[:, :2, ::2], 256),
    "two slices": (lambda g, x: x[:, :2] + x[:, 4:6], 1024),
    "overlapping slices": (lambda g, x: x[:, 1:] - x[:, :-1], 2048),
    "one slice twice": (lambda g, x: (y := x[:, :2]) * g.tanh(y), 512),
    "broadcast": (lambda g, x: g.exp(x[:, :1, :1]) * np.ones((8, 16, 1), np.float32).cumsum(1), 16),
    "gather": (lambda g, x: g.gather(x, g.input("at", (3,), "i64"), axis=1), 768),
    "gather of a map": (lambda g, x: g.gather(x * g.tanh(x), g.input("at", (3,), "i64"), axis=1), 768),
    "long gather": (lambda g, x: g.gather(x, g.input("at", (99,), "i64"), axis=1), 2048),
    "reduced slice": (lambda g, x: g.sum(x[:, :3], 3), 768),
    "strided convolution": (lambda g, x: g.conv(x, np.ones((4, 8, 1, 1), np.float32), strides=(2, 4)), 256),
    "overlapping windows": (lambda g, x: g.conv(x, np.ones((4, 8, 4, 4), np.float32), strides=(2, 2)), 2048),
}


def reads(g):
    """By operand of the only launch."""
    with fused_graph(g) as fused:
        (call,) = modules.calls(fused)
        counts = traffic.bytes_read(modules.kernels(fused)[call.callee.value])
        names = dict(zip(fused.arguments, modules.input_names(fused)))
        return {names.get(operand, "constant"): count for operand, count in zip(call.operands, counts)}


@pytest.mark.parametrize("name", CASES)
def test_each_element_that_is_needed_counts_once(name):
    build, elements = CASES[name]
    g = sw.Graph()
    g.output("y", build(g, g.input("x", (1, 8, 16, 16))))
    assert reads(g)["x"] == 4 * elements


def test_a_packed_weight_counts_its_bits():
    g = sw.Graph()
    weight = g.constant(np.random.default_rng(0).integers(-8, 8, (64, 256)).astype(ml_dtypes.int4))
    g.output("y", g.gather(weight, g.input("at", (3,), "i64"), axis=0))
    assert reads(g) == {"constant": 3 * 128, "at": 24}


def test_a_long_chain_of_changing_sizes_keeps_a_short_count():
    g = sw.Graph()
    x = g.input("x", (sw.Dim("n", 1, 99),))
    for n in range(40):
        x = g.gather(x, g.input(f"at{n}", (sw.Dim(f"length{n}", 1, 99),), "i64"), axis=0)
    g.output("y", x)
    with fused_graph(g) as fused:
        kernels = [modules.kernels(fused)[call.callee.value] for call in modules.calls(fused)]
        counts = [count for kernel in kernels for count in traffic.bytes_read(kernel)]
    assert 100 < max(len(str(count)) for count in counts) < 500
