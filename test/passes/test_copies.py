"""Which copies survive, and concatenation without one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stridewise as sw
from helpers import checks
from helpers.checks import check, element_strides, normal, small_integers
from helpers.random_graphs import Pair, RandomGraph
from stridewise.frontends.reader import read_model
from stridewise.passes.pipeline import default_pipeline, run_passes

W = normal((16, 16), seed=1) / 4


@given(st.randoms(use_true_random=True))
def test_a_chain_of_views_has_numpys_strides_and_no_launch(random):
    graph = RandomGraph(random, steps=0)
    x = Pair(graph.g.input("x", (4, 1, 6, 5)), normal((4, 1, 6, 5)))
    source = x.twin
    for _ in range(random.randint(1, 6)):
        viewed = random.choice([graph.transpose, graph.slice, graph.broadcast])(x)
        x = viewed if min(viewed.twin.strides) >= 0 else x
    graph.g.output("y", x.tensor)
    program = sw.compile(graph.g, target="gfx942")
    got = program.run({**graph.feeds, "x": source}, device="sim")["y"]
    assert program.launches == []
    assert all(a == b for a, b, n in zip(element_strides(got), element_strides(x.twin), got.shape) if n > 1)
    np.testing.assert_array_equal(got, x.twin)


@pytest.mark.parametrize(("columns", "launches"), [(16, 1), (512, 2)])
def test_a_copy_for_a_matmul_stays_only_where_it_pays(columns, launches):
    check(
        lambda g, x, w: g.contiguous(x[:, ::2]) @ w, normal((8, 32)), normal((16, columns)), launches=launches
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_producers_store_into_a_returned_concatenation(axis, tmp_path):
    def joined(g, x):
        return g.concat([x @ W, g.softmax(x), g.transpose(g.tanh(W @ g.transpose(x)))], axis)

    program = check(joined, normal((8, 16)), launches=3)
    program.save(tmp_path / "m.swx")
    assert sw.load(tmp_path / "m.swx").launches == program.launches


@pytest.mark.parametrize("precision", [None, "f16"])
def test_nested_concatenations_of_convolutions_that_others_read_too(precision):
    def dense_block(g, x):
        features = g.conv(x, normal((8, 4, 1, 1)))
        for seed in range(3):
            weight = normal((8, features.shape[1], 3, 3), seed=seed) / 10
            features = g.concat([features, g.maximum(g.conv(features, weight, padding=1), 0)], 1)
        return g.conv(features, normal((8, 32, 1, 1)))

    tolerance = 1e-2 if precision else None
    check(dense_block, normal((2, 4, 9, 9)), launches=5, precision=precision, tolerance=tolerance)


def test_a_part_that_is_reshaped_elsewhere_is_still_read_right():
    def reread(g, x):
        part = x @ W
        return g.concat([part, x @ W.T], 1) @ normal((32, 4)), g.cumsum(g.reshape(part, (-1,)))

    check(reread, normal((8, 16)), launches=4)


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param(lambda x, y: [x, y], id="an input"),
        pytest.param(lambda x, y: [y, y], id="twice the same"),
        pytest.param(lambda x, y: [x @ W[:, :3], y], id="misaligned"),
    ],
)
def test_a_concatenation_that_needs_its_kernel(parts):
    program = check(lambda g, x: g.concat(parts(x, x @ W), 1), normal((8, 16)))
    assert "concat" in program.launches[-1].kernel


def test_fused_text_with_a_concatenation_in_place_compiles_again(tmp_path):
    g, feeds = checks.build(lambda g, x: g.concat([x @ W, g.softmax(x)], 1), normal((8, 16)))
    module = read_model(g)
    run_passes(module, default_pipeline(), verify_each=True)
    (tmp_path / "fused.mlir").write_text(str(module))
    assert "in_place = true" in str(module)
    _, (got,) = checks.compile_and_run(tmp_path / "fused.mlir", feeds)
    checks.assert_close(got, checks.interpret(g, feeds)[0])


@pytest.mark.parametrize(("channels", "stored"), [(6, 8), (16, 16)])
def test_a_large_convolution_gets_its_input_in_vectors_of_channels(channels, stored):
    weight = normal((64, channels, 7, 7), seed=1)
    program = check(lambda g, x: g.conv(x, weight, padding=3), normal((1, channels, 32, 32)), launches=2)
    copy = program.launches[0].arguments[-1].spec
    assert (copy.shape[1], copy.strides[1]) == (stored, 1)


@pytest.mark.parametrize(
    ("image", "window", "sliding", "stored"),
    [
        ((1, 3, 63, 66), (7, 7), {"strides": 2, "padding": 3}, 24),
        ((2, 1, 1900), (130,), {"strides": 3, "padding": [(7, 30)], "dilations": 2}, 136),
        ((1, 3, 4, 18, 19), (3, 5, 5), {"padding": 1}, 16),
    ],
)
def test_a_stem_gets_each_row_of_its_window_as_channels(image, window, sliding, stored):
    x, weight = small_integers(image, "f16"), small_integers((64, image[1], *window), "f16", seed=1)
    x[0, 0].flat[40] = np.nan
    program = check(lambda g, x: g.conv(x, weight, **sliding), x, tolerance=0, launches=2)
    assert program.launches[0].arguments[-1].spec.shape[-1] == stored


def test_convolutions_of_one_tensor_repay_its_copy_together():
    weights = [small_integers((32, 32, 3, 3), "f16", seed) for seed in (1, 2)]
    x = small_integers((2, 32, 32, 32), "f16")
    check(lambda g, x: g.conv(x, weights[0], padding=1), x, launches=1)
    check(lambda g, x: [g.conv(x, each, padding=1) for each in weights], x, launches=3)
