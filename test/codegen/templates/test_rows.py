"""Reductions, norms, softmax and scans."""

import numpy as np
import pytest

import stridewise as sw
from helpers.checks import build, check, compile_and_run, normal, small_integers
from helpers.reports import assemblies
from helpers.schedules import lightened
from stridewise.support.code_object import read_metadata
from stridewise.targets.chips import TARGETS

SHAPES = [
    ((5, 1), -1),
    ((7, 13), -1),
    ((3, 768), -1),
    ((2, 20_001), -1),
    ((700, 9), 0),
    ((3, 40, 70), 1),
    ((4, 5, 6), (0, 2)),
    ((6, 50), None),
    ((2, 600, 16), 1),
    ((5, 1, 259), -1),
]


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_reductions(shape, axis):
    check(lambda g, x: [g.sum(x, axis), g.max(x, axis), g.min(x, axis)], small_integers(shape), tolerance=0)


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_norms_and_softmax(shape, axis):
    def rows(g, x):
        norms = g.layernorm(x, axis=axis), g.layernorm(x, axis=axis, centered=False)
        return *norms, g.softmax(x, axis), g.log_softmax(x, axis)

    check(rows, normal(shape))


@pytest.mark.parametrize("dtype", ["bool", "i8", "u8", "i32", "i64", "f16", "bf16", "f64"])
def test_reductions_of_each_type(dtype):
    x = small_integers((3, 300), "i32").astype(small_integers(1, dtype).dtype)
    check(lambda g, x: [g.max(x, 1), g.min(x, 0), g.sum(x, 1), g.prod(x[:, :3], 1)], x, tolerance=0)


def test_int64_sums_keep_every_bit():
    check(lambda g, x: [g.sum(x), g.cumsum(x)], np.arange(200) * 3 + 2**55)


def test_max_and_min_give_nan():
    x = normal((3, 200))
    x[1, 150] = np.nan
    check(lambda g, x: [g.max(x, 1), g.min(x, 1)], x)


def test_reducing_nothing_gives_the_identity():
    check(lambda g, x: [g.sum(x, 1), g.max(x, 1), g.prod(x, 1), g.sum(x, 0)], normal((3, 0)))


def test_a_row_of_a_million_elements():
    check(lambda g, x: g.layernorm(x + 1), normal((1, 1_000_000)), launches=3)


def test_variance_survives_a_large_mean():
    x = (np.arange(16).reshape(2, 8) + 1e6).astype(np.float32)
    check(lambda g, x: g.layernorm(x), x)


def test_f16_statistics_do_not_overflow():
    check(lambda g, x: [g.layernorm(x), g.mean(abs(x), -1)], normal((3, 320), "f16") * np.float16(3000))


def test_softmax_of_huge_and_masked_scores():
    x = np.float32([[1e30, 1e30, 0], [-np.inf, 0, -3.4e38], [-3.4e38] * 3, [-np.inf] * 3])
    check(lambda g, x: g.softmax(x), x)


@pytest.mark.parametrize("method", ["layernorm", "cumsum"])
@pytest.mark.parametrize("rows", [24, 1656], ids=["walked along", "walked across"])
def test_rows_that_are_read_along_memory_and_stored_across_it(method, rows):
    x = small_integers((2, rows, 40), "f16").transpose(0, 2, 1)
    check(lambda g, x: g.contiguous(getattr(g, method)(x, axis=1)), x, launches=1)


def test_a_softmax_that_reads_its_row_from_memory_survives_a_masked_start():
    x = normal((3, 12_001)) * 9
    x[0, :9000] = x[1] = -np.inf
    check(lambda g, x: g.softmax(x), x, launches=1)


def test_reductions_over_the_same_rows_share_a_kernel():
    def log_softmax(g, x):
        shifted = x - g.max(x, -1, True)
        total = g.sum(g.exp(shifted), -1, True)
        return shifted - g.log(total), total

    check(log_softmax, normal((9, 100)), launches=1)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((3, 5), 1),
        ((2, 1000), 1),
        ((50, 7), 0),
        ((2, 30, 3), 1),
        ((70, 64), 1),
        ((2, 5001), 1),
        ((700, 16), 0),
    ],
)
@pytest.mark.parametrize("kind", ["sum", "max"])
def test_scans(shape, axis, kind):
    check(lambda g, x: g.scan(kind, x, axis) + 1, small_integers(shape), tolerance=0, launches=1)


def test_a_scan_keeps_a_nan_out_of_what_comes_before():
    x = small_integers(100)
    x[70] = np.nan
    _, (got,) = compile_and_run(*build(lambda g, x: g.cumsum(x), x))
    np.testing.assert_array_equal(got, np.cumsum(x))


def test_a_row_of_many_tensors_does_not_spill():
    g = sw.Graph()
    inputs = [g.input(f"x{n}", (512, 16384), "f16") for n in range(6)]
    norm = g.layernorm(sum(inputs))
    g.output("y", sum(norm * x for x in inputs))
    (kernel,) = read_metadata(sw.compile(g, target="gfx942").code_object).kernels.values()
    assert (kernel.scratch_bytes, kernel.vgpr_spills) == (0, 0)


def test_a_term_of_a_sum_may_also_be_spread_over_the_rows():
    def function(g, x, table, v, index):
        row = g.gather(table, index, axis=0)
        return g.sum(x, axis=0, keepdims=True) + row, v * row

    check(function, *(normal((2, 3), seed=seed) for seed in range(3)), np.array([1]))


def test_few_rows_across_memory_are_spread_over_more_workgroups_than_cache_lines():
    g, feeds = build(lambda g, x: g.max(x, 0), small_integers((200, 512), "f16"))
    program, (got,) = compile_and_run(g, feeds)
    np.testing.assert_array_equal(got, next(iter(feeds.values())).max(0))
    assert [launch.grid[0] for launch in program.launches] == [32]


def test_a_widening_scan_across_memory():
    check(
        lambda g, x: g.cumsum(g.cast(x, "f32"), 0), small_integers((37, 136), "f16"), tolerance=0, launches=1
    )


@pytest.mark.parametrize("chip", ["gfx906", "gfx90a", "gfx942"])
def test_rows_of_a_changing_length_are_lightened_until_they_do_not_spill(chip):
    g, n = sw.Graph(), sw.Dim("n", 1, 4096)
    a, b = g.input("a", (6, n, 1), "f32"), g.input("b", (6, 1, n), "f32")
    # The result of each comparison is in scalar registers.
    near = g.input("mask", (n,), "bool")
    for axis in range(6):
        near &= a[axis] < b[axis]
    g.output("near", near)
    g.output("found", g.max(near, -1))

    def spills():
        return any(any(TARGETS[chip].backend.spills(code)) for code in assemblies(g, chip))

    assert not spills()
    with lightened(0):
        assert spills()

    # A variant for whole vectors must still refuse other lengths after it has given way.
    program = sw.compile(g, target=chip)
    for length in 77, 80:
        a, b, mask = normal((6, length, 1)), normal((6, 1, length), seed=1), normal(length) > -1
        got = program.run({"a": a, "b": b, "mask": mask}, device="sim:check")
        np.testing.assert_array_equal(got["near"], want := (a < b).all(0) & mask)
        np.testing.assert_array_equal(got["found"], want.any(-1))


@pytest.mark.parametrize("rank", [1, -2, -1])
@pytest.mark.parametrize(("shape", "axis"), [((3, 4096), 1), ((5, 2051), 1), ((700, 24), 0)])
def test_lightened_rows(shape, axis, rank):
    with lightened(rank):
        check(lambda g, x: g.softmax(x, axis), normal(shape, "f16"))
        check(lambda g, x: g.cumsum(x, axis), small_integers(shape), tolerance=0)
