"""What `precision` narrows, and what it leaves in f32."""

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import check, normal
from helpers.onnx_models import parse_model
from stridewise.runtime.program import plan_of
from stridewise.support import dtypes

W = normal((64, 64), seed=1) / 8


def written(program):
    return [dtypes.NAMES[spec.dtype] for spec in checks.written(*program.launches)]


def test_activations_and_weights_are_narrowed_but_the_ends_are_not():
    program = check(
        lambda g, x: g.layernorm(g.tanh(x @ W) @ W), normal((32, 64)), precision="f16", tolerance=5e-3
    )
    assert written(program) == ["f16", "f16", "f32"]
    assert [a.spec.dtype for a in program.launches[0].arguments[:2]] == [dtypes.F32, dtypes.F16]


def test_a_huge_mask_stays_in_f32():
    def attend(g, x, keep):
        mask = (1 - keep) * -3.4e38
        return [g.softmax(x @ weight + mask) for weight in (W, W.T)]

    keep = (np.arange(64) < np.arange(32)[:, None]).astype(np.float32)
    check(attend, normal((32, 64)), keep, precision="f16", tolerance=1e-2)


def test_squares_and_exponentials_stay_in_f32():
    def grow(g, x):
        y = x @ W
        return g.cumsum(y * y, 0), g.cumsum(g.exp(y / 50), 0)

    program = check(grow, normal((32, 64)) * 300, precision="f16", tolerance=2e-2)
    assert set(written(program)) == {"f32"}


def test_a_narrowed_value_still_equals_its_own_maximum():
    def peaks(g, x):
        weights = g.softmax(x)
        return g.sum(g.equal(weights, g.max(weights, 1, True)), 1)

    check(peaks, normal((2, 40_000)) * 3, precision="f16")


def test_keep_f32_warns_of_a_name_that_matches_nothing():
    with pytest.warns(UserWarning, match="keep_f32 has no effect for .'matmul'."):
        check(lambda g, x: -x, normal(3), precision="f16", keep_f32=["matmul"])


@pytest.mark.parametrize(("scale", "stored"), [(1, dtypes.F16), (1e6, dtypes.F32)])
def test_a_large_embedding_table_is_narrowed_if_its_values_are_moderate(scale, stored):
    table = normal((1 << 14, 64)) * np.float32(scale)
    program = check(
        lambda g, ids: g.take(table, ids, 0), np.int64([5, 9000]), precision="f16", tolerance=1e-3
    )
    assert program.launches[0].arguments[0].spec.dtype == stored


@pytest.mark.parametrize(("precision", "large"), [("f16", 1e6), ("bf16", np.finfo(np.float32).max)])
def test_a_weight_beyond_the_narrow_type_stays_finite_and_near(precision, large):
    weight = np.float32([[large, -large, 2, np.inf]])
    g, feeds = checks.build(lambda g, x: x @ weight, np.ones((1, 1), np.float32))
    _, (got,) = checks.compile_and_run(g, feeds, precision=precision)
    np.testing.assert_allclose(got, weight, rtol=2**-8)


def test_keep_f32_by_node_name_and_by_operator():
    text = "(float[32, 64] x) => (float[] y) { [first] a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, w) }"
    model, x = parse_model(text, initializers={"w": W}), normal((32, 64))
    program, _ = checks.compile_and_run(model, {"x": x}, precision="f16", keep_f32=["first"])
    assert written(program) == ["f32", "f16", "f32"]
    _, (got,) = checks.compile_and_run(model, {"x": x}, precision="f16", keep_f32=["MatMul"])
    checks.assert_close(got, x @ W @ W @ W)


@pytest.mark.parametrize("precision", [None, "f16"])
def test_a_weight_that_layers_share_is_stored_once(precision):
    g = sw.Graph()
    x, weight = g.input("x", (4, 64)), g.constant(normal((64, 64)))
    for _ in range(6):
        x = g.tanh(x @ weight)
    g.output("y", x)
    program = sw.compile(g, target="gfx942", precision=precision)
    assert plan_of(program).constants.nbytes == 64 * 64 * (2 if precision else 4)
