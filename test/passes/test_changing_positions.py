"""What is a constant at fixed sizes should cost few launches at changing ones."""

import numpy as np
import pytest

import stridewise as sw
from helpers.onnx_models import normal

N = sw.Dim("n", 1, 64)


def test_kernels_that_share_positions_each_count_them():
    g = sw.Graph()
    at = g.iota([N], dtype="f32") + N
    g.output("y", g.cumsum(g.softmax(g.input("x", (4, N)) * at) + g.input("z", (4, 1)), 0) * at)
    program = sw.compile(g, target="gfx942")
    assert len(program.launches) == 2
    x, z, known = normal(4, 3), normal(4, 1), np.arange(3) + 3
    powers = np.exp(x * known)
    want = np.cumsum(powers / powers.sum(1, keepdims=True) + z, 0) * known
    np.testing.assert_allclose(program.run({"x": x, "z": z}, device="sim:check")["y"], want, 1e-4)


def test_a_product_that_is_the_same_for_the_whole_batch_is_a_constant():
    g, queries, weight, x = sw.Graph(), normal(5, 8), normal(8, 8), normal(3, 5, 8)
    g.output("y", g.sum(g.softmax(g.broadcast(queries, (N, 5, 8)) @ weight) * g.input("x", (N, 5, 8)), 1))
    program = sw.compile(g, target="gfx942")
    assert len(program.launches) == 1
    powers = np.exp(queries @ weight)
    want = (powers / powers.sum(1, keepdims=True) * x).sum(1)
    np.testing.assert_allclose(program.run({"x": x}, device="sim:check")["y"], want, 1e-4, 1e-6)


@pytest.mark.parametrize(("last", "launches"), [(N - 1, 1), (N, 2)])
def test_a_gather_along_a_broadcast_axis_is_dropped_unless_it_may_leave_it(last, launches):
    g, row = sw.Graph(), normal(4, 1)
    indices = g.minimum(g.iota([N], dtype="i32") * 2, last)
    gathered = g.gather(g.broadcast(row, (4, N)), indices, 1, checked=False)
    g.output("y", g.input("x", (N, 4)) @ g.exp(gathered))
    program, x = sw.compile(g, target="gfx942"), normal(5, 4)
    assert len(program.launches) == launches
    want = x @ np.exp(np.where((np.arange(5) < 3) | (launches == 1), row, 0))
    np.testing.assert_allclose(program.run({"x": x}, device="sim:check")["y"], want, 1e-4, 1e-6)
