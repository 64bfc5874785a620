"""A value that overflows only because `precision` narrowed it fails the run, and nothing else does."""

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import normal
from helpers.onnx_models import parse_model


def compiled(function, *arrays):
    g, feeds = checks.build(function, *arrays)
    program = sw.compile(g, target=checks.TARGET, precision="f16")
    return lambda *given: list(program.run(dict(zip(feeds, given)), device=checks.DEVICE).values())


def with_element(array, place, value):
    changed = array.copy()
    changed.flat[place] = value
    return changed


def weight(*shape):
    return normal(shape, seed=1) / np.float32(8)


def attention(g, x):
    return g.softmax(x[0] @ g.transpose(x[1], (0, 2, 1)) * 0.125, -1) @ x[2]


def gated(g, x):
    both = x @ weight(40, 96)
    return g.tanh(both[:, :48]) * both[:, 48:]


FACTORS = {
    "tiled": (lambda g, x: x @ weight(70, 90), (67, 70)),
    "transposed": (lambda g, x: g.transpose(x, (1, 0)) @ weight(70, 90), (70, 67)),
    "on the right": (lambda g, x: g.constant(weight(67, 70)) @ x, (70, 90)),
    "one row": (lambda g, x: x @ weight(512, 256), (1, 512)),
    "a few rows": (lambda g, x: x @ weight(75, 33), (3, 75)),
    "long": (lambda g, x: x @ weight(4096, 32), (32, 4096)),
    "gated": (gated, (50, 40)),
    "convolution": (lambda g, x: g.conv(x, weight(24, 19, 3, 3), padding=1), (2, 19, 9, 11)),
    "attention": (attention, (3, 2, 50, 32)),
}


@pytest.mark.parametrize(("function", "shape"), FACTORS.values(), ids=FACTORS)
def test_any_element_of_a_factor_is_watched(function, shape):
    x = normal(shape)
    run = compiled(function, x)
    for place in (0, x.size // 2 + 1, x.size - 1):
        with pytest.raises(sw.Error, match="reaches 70000, which overflows f16"):
            run(with_element(x, place, -7e4))
    assert np.isfinite(run(x)[0]).all()


def test_a_stored_result_names_its_node():
    model = parse_model(
        """(float[67, 64] x) => (float[67, 64] y) {
        [first] p = MatMul(x, w) [second] q = MatMul(p, large) [last] y = MatMul(q, w) }""",
        initializers={"w": np.eye(64, dtype="f"), "large": np.eye(64, dtype="f") * 1024},
    )
    program, x = sw.compile(model, target=checks.TARGET, precision="f16"), normal((67, 64))
    for place in (0, 2000, x.size - 1):
        with pytest.raises(sw.Error, match=r'^node "second" \(MatMul\): its result reaches 65536, [^\n]*$'):
            program.run({"x": with_element(x, place, 64)}, device=checks.DEVICE)
    largest = with_element(x, 5, 65504 / 1024)
    assert program.run({"x": largest}, device=checks.DEVICE)["y"].max() == 65504


def test_the_limit_is_where_rounding_overflows():
    x = normal((8, 32))
    run = compiled(lambda g, x: x @ np.eye(32, dtype="f"), x)
    assert run(with_element(x, 3, np.nextafter(np.float32(65520), 0)))[0].max() == 65504
    with pytest.raises(sw.Error, match="overflows f16"):
        run(with_element(x, 3, 65520))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_was_not_finite_before_passes_through(value):
    x = normal((64, 64))
    (got,) = compiled(lambda g, x: x @ weight(64, 64) @ weight(64, 64), x)(with_element(x, 0, value))
    assert not np.isfinite(got[0]).any() and np.isfinite(got[1:]).all()


@pytest.mark.parametrize("rows", [1, 3, 67])
def test_what_lies_beside_a_factor_is_not_watched(rows):
    x = np.full((rows + 2, 100), 1e9, "f")
    x[:rows, :70] = normal((rows, 70))
    checks.check(lambda g, x: x[:rows, :70] @ weight(70, 90), x, precision="f16", tolerance=4e-3)


def test_results_past_the_edge_of_a_tile_are_not_watched():
    """There the product is zero, so only the shift is left."""
    x = np.ones((67, 64), "f")

    def function(g, x):
        return ((x @ np.ones((64, 40), "f") - 64) * 900 * 900 + 1) @ weight(40, 40)

    checks.check(function, x, precision="f16", tolerance=4e-3)


def test_a_models_own_cast_overflows_as_it_says():
    x = with_element(normal((64, 64)), 0, 1e6)
    assert compiled(lambda g, x: g.cast(x, "f16"), x)(x)[0].flat[0] == np.inf


def test_a_factor_from_bf16_is_watched():
    x = with_element(normal((40, 64)), 7, 1e5).astype(normal((), "bf16").dtype)
    with pytest.raises(sw.Error, match="overflows f16"):
        compiled(lambda g, x: g.cast(x, "f32") @ weight(64, 64), x)(x)


def test_a_weight_that_decodes_beyond_f16_stays_in_f32():
    codes = np.random.default_rng(0).integers(-127, 128, (64, 64), np.int8)
    checks.check(lambda g, x: x @ (g.cast(codes, "f32") * 1000), normal((40, 64)), precision="f16")


@pytest.mark.parametrize(
    "nodes",
    [
        """y = If(no)<then_branch = a() => (float[40, 64] t) { b = Mul(x, big) t = MatMul(b, w) },
            else_branch = e() => (float[40, 64] u) { u = MatMul(x, w) }>""",
        """y = Loop(steps, "", x)<body = b(int64 i, bool c, float[40, 64] s) => (bool d, float[40, 64] t) {
            p = MatMul(s, w) t = Mul(p, big) d = Identity(no) }>""",
    ],
    ids=["branch", "loop"],
)
def test_what_the_model_would_skip_cannot_overflow(nodes):
    constants = {"w": weight(64, 64), "big": np.float32(1e6), "steps": np.int64(3)}
    model = parse_model(
        f"(float[40, 64] x, bool no) => (float[40, 64] y) {{ {nodes} }}", initializers=constants
    )
    x = normal((40, 64))
    _, (got,) = checks.compile_and_run(model, {"x": x, "no": np.array(False)}, precision="f16")
    checks.assert_close(got, x @ constants["w"] * (constants["big"] if "Loop" in nodes else 1), 4e-3)
