"""Copies, gathers, pads, concatenation and pooling."""

import re

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import build, check, compile_and_run, normal, small_integers
from helpers.reports import assemblies, report


@pytest.mark.parametrize("dtype", ["bool", "u8", "f16", "f32", "i64"])
def test_copies_of_views(dtype):
    def copies(g, x):
        views = (
            g.transpose(x),
            x[::-1, 1:, ::-2],
            x[:, :, 4:12],
            g.reshape(g.transpose(x, (1, 0, 2)), (8, -1)),
        )
        return [g.contiguous(view) for view in views]

    check(copies, small_integers((4, 6, 16), "i32").astype(small_integers(1, dtype).dtype), tolerance=0)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("dtype", ["i8", "i32", "i64"])
def test_gather_is_numpy_take(axis, dtype):
    x, indices = normal((5, 6, 8)), np.array([[0, -1, 4, -5], [2, 2, 1, 3]], small_integers(1, dtype).dtype)
    _, (got,) = compile_and_run(*build(lambda g, x, i: g.take(x, i, axis), x, indices))
    np.testing.assert_array_equal(got, np.take(x, indices, axis))


def test_an_unchecked_index_out_of_range_gives_zero():
    indices = np.int64([5, -6, 2**32, 2**63 - 1, -(2**63), 1])
    x = np.ones((5, 4), np.float32)
    _, (got,) = compile_and_run(*build(lambda g, x, i: g.take(x, i, 0, checked=False), x, indices))
    np.testing.assert_array_equal(got[:, 0], [0, 0, 0, 0, 0, 1])


def test_gather_computes_its_operands_in_place():
    check(
        lambda g, x, i: g.take(g.exp(x), i * 2 + g.iota((3,)), 1),
        normal((4, 9)),
        np.int64([0, 1, 2]),
        launches=1,
    )


@pytest.mark.parametrize("widths", [1, ((0, 0), (4, 4)), ((2, 0), (1, 3))])
def test_pad(widths):
    check(lambda g, x, fill: g.pad(g.log(abs(x)), widths, fill), normal((3, 8)), normal(()), launches=1)


@pytest.mark.parametrize("axis", [0, 1])
def test_concat(axis):
    sizes = [(n, 8) if axis == 0 else (8, n) for n in (1, 4, 0, 3, 8)]
    check(
        lambda g, *xs: g.concat(xs, axis),
        *(normal(shape, seed=n) for n, shape in enumerate(sizes)),
        launches=1,
    )


@pytest.mark.parametrize("kind", ["max", "sum", "min"])
@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((3, 3), {"strides": 2, "padding": 1}),
        ((5, 4), {"dilations": (1, 2), "padding": ((0, 3), (2, 0))}),
        ((11,), {}),
    ],
)
def test_pooling_ignores_its_padding(kind, window, options):
    x = -abs(small_integers((2, 4, 9, 12))) - 1
    check(lambda g, x: g.pool(kind, x, window, **options), x, tolerance=0, launches=1)


def test_rank_zero_and_empty_tensors():
    program = check(
        lambda g, x, nothing: [g.exp(x), nothing + x, g.transpose(nothing)], normal(()), normal((0, 3))
    )
    assert len(program.launches) == 1


def test_a_long_chain_of_reshapes_that_are_not_views():
    def shuffle(g, x):
        for n in range(20):
            x = g.reshape(g.transpose(x, (2, 0, 1) if n % 2 else (1, 0, 2)), x.shape)
        return x + 1

    check(shuffle, normal((6, 10, 14)))


def test_a_value_concatenated_with_itself_is_not_recomputed_without_bound():
    def double(g, x):
        for _ in range(12):
            x = g.concat([x, x], 0)[::2]
        return x

    assert len(check(double, normal(63)).launches) >= 4


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 136, 72), "f16"),
        ((1, 36, 100), "f32"),
        ((2, 17, 9), "f32"),
        ((5, 67, 49), "f16"),
        ((37, 24, 3), "f16"),
    ],
)
def test_transposing_maps(shape, dtype):
    x = normal(shape, dtype)
    check(lambda g, x, y: g.transpose(x, (0, 2, 1)) - y, x, x.transpose(0, 2, 1).copy() * 2, launches=1)


@pytest.mark.parametrize("dtype", ["bool", "u8", "bf16", "i64"])
def test_a_transposing_copy_takes_axes_that_run_on_together(dtype):
    x = small_integers((2, 40, 6, 12), "i32").astype(small_integers(1, dtype).dtype)
    check(lambda g, x: g.contiguous(g.transpose(x, (0, 2, 3, 1))), x, tolerance=0, launches=1)


def test_what_is_gathered_and_padded_is_turned_after_it_is_computed():
    def enlarge(g, x, rows, *others):
        x = g.transpose(x, (2, 0, 1))
        return sum(
            map(g.transpose, others),
            g.take(x, rows, 1, checked=False) * 0.5 + g.pad(x, [(0, 0), (3, 4), (0, 0)]),
        )

    others = [normal((11, 16, 24), seed=n) for n in range(4)]
    check(enlarge, normal((9, 11, 24)), np.arange(16) // 2, *others, launches=1, output_layout="dense")


@pytest.mark.parametrize(
    ("shape", "order"), [((64, 1024, 13, 13), (0, 1, 2, 3)), ((32, 3, 224, 224), (0, 2, 3, 1))]
)
def test_vectors_that_cross_rows_are_stored_whole(shape, order):
    g = sw.Graph()
    g.output("y", g.transpose(g.input("x", shape, "f16") * g.input("gate", (*shape[:2], 1, 1), "f16"), order))
    (kernel,) = report(g, output_layout="dense")
    assert "narrow stores" not in [hazard.kind for hazard in kernel.hazards]


def test_a_tile_is_turned_at_any_size():
    height, width = sw.Dim("height", 0, 512, usual=32), sw.Dim("width", 0, 512, usual=32)
    g = sw.Graph()
    g.output("y", g.transpose(g.input("x", (2, 40, height, width), "f16"), (0, 2, 3, 1)))
    program = sw.compile(g, target=checks.TARGET, output_layout="dense")
    for sides in [(0, 5), (1, 1), (7, 9), (8, 16), (3, 1)]:
        x = normal((2, 40, *sides), "f16")
        got = program.run({"x": x}, device=checks.DEVICE)["y"]
        np.testing.assert_array_equal(got, x.transpose(0, 2, 3, 1))


def test_a_gather_from_a_reshaped_empty_tensor_gives_zeros():
    check(
        lambda g, x, i: g.gather(g.reshape(x, (0, 4)), i, 0, checked=False),
        normal((2, 0, 4)),
        np.int64([0, 1]),
    )


def test_a_large_odd_size_is_whole_vectors_and_a_rest():
    check(lambda g, x, y: x * y, normal((3, 90_001), "f16"), normal((3, 1), "f16", seed=1), launches=1)


@pytest.mark.parametrize(
    ("source", "result"), [("f16", "f32"), ("u8", "f32"), ("bool", "i64"), ("f32", "f16")]
)
def test_a_thread_stores_one_whole_vector_of_a_cast(source, result):
    g = sw.Graph()
    g.output("y", g.cast(g.input("x", (64, 1024), source), result))
    (code,) = assemblies(g)
    assert re.findall(r"global_store_(\w+)", code) == ["dwordx4"]


def test_the_widest_result_decides_a_vectors_width():
    g = sw.Graph()
    g.output("y", y := g.cast(g.input("x", (64, 1024), "f16"), "f32") * 3)
    g.output("positive", y > 0)
    (code,) = assemblies(g)
    assert sorted(re.findall(r"global_store_(\w+)", code)) == ["dword", "dwordx4"]


def test_a_small_interpolation_is_spread_over_the_chip():
    def interpolate(g, x):
        low = np.arange(0, 32, 2)
        return g.gather(x, low, 1) + g.gather(x, low + 1, 1)

    check(interpolate, x := normal((256, 32), "f16"), launches=1)
    (launch,) = sw.compile(build(interpolate, x)[0], target="gfx942").launches
    assert launch.grid[0] * launch.block[0] == 256 * 16
