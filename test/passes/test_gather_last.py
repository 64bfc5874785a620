"""A product by gathered rows of a small table multiplies the table, and gathers among its results."""

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import small_integers

TOKENS, HEADS, DEPTH, ENTRIES = 37, 3, 32, 9
DISTANCES = np.clip(np.arange(TOKENS) - np.arange(TOKENS)[:, None], -4, 4) + 4


def by_query(g, q, rows):
    return g.transpose(q, (1, 0, 2)) @ g.transpose(rows, (0, 2, 1))


def by_key(g, k, rows):
    return g.transpose(rows, (1, 0, 2)) @ g.transpose(k, (1, 2, 0))


def with_heads_in_the_batch(g, q, rows):
    return q[:, :, None] @ g.transpose(rows[:, ::-1], (0, 2, 1))


def along_the_tokens(g, q, rows):
    return g.transpose(q, (1, 0, 2)) @ rows[:, :DEPTH]


def by_part_of_each_row(g, q, rows):
    return by_query(g, q[..., 8:], rows[..., 8:])


def stores_the_rows(function, *arrays):
    """After checking the results."""
    g, feeds = checks.build(function, *arrays)
    program, results = checks.compile_and_run(g, feeds)
    for got, want in zip(results, checks.interpret(g, feeds), strict=True):
        checks.assert_close(got, want, 0)
    written = [x.spec.size for launch in program.launches for x in launch.arguments if x.written]
    return max(written) >= TOKENS * TOKENS * (DEPTH - 8)


@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize(
    ("product", "is_reordered"),
    [
        (by_query, True),
        (by_key, True),
        (with_heads_in_the_batch, True),
        (along_the_tokens, False),
        (by_part_of_each_row, False),
    ],
)
def test_only_whole_rows_along_the_sum_are_reordered(product, is_reordered, dtype):
    def layer(g, q, table):
        return product(g, q, g.gather(table, g.constant(DISTANCES), 0))

    arrays = small_integers((HEADS, TOKENS, DEPTH), dtype), small_integers((ENTRIES, DEPTH), dtype, seed=1)
    assert stores_the_rows(layer, *arrays) != is_reordered


@pytest.mark.parametrize("index_type", [np.int8, np.int64])
@pytest.mark.parametrize("entries", [8, 9])
def test_negative_and_stray_indices_and_values_that_are_not_finite(entries, index_type):
    indices = (
        np.random.default_rng(0).integers(-entries - 3, entries + 3, (TOKENS, TOKENS)).astype(index_type)
    )
    indices[indices % entries == 2] = 0
    q, table = small_integers((HEADS, TOKENS, DEPTH), "f32"), small_integers((entries, DEPTH), "f32", seed=1)
    # No index names that row, and a row of zeros still makes NaN of an infinity.
    table[2], q[1, 5, 7] = np.nan, np.inf

    def layer(g, q, table, indices):
        return by_query(g, q, g.gather(table, indices, 0, checked=False))

    assert not stores_the_rows(layer, q, table, indices)


def test_an_index_out_of_range_still_fails_the_run():
    arrays = (
        small_integers((HEADS, TOKENS, DEPTH), "f32"),
        small_integers((ENTRIES, DEPTH), "f32"),
        DISTANCES + 1,
    )
    g, feeds = checks.build(lambda g, q, table, at: by_query(g, q, g.gather(table, at, 0)), *arrays)
    with pytest.raises(sw.Error, match="index"):
        checks.compile_and_run(g, feeds)


def test_a_small_attention_loads_a_gathered_bias_that_another_kernel_stored():
    table = small_integers((ENTRIES, DEPTH), "f32", seed=1) / 16

    def layer(g, q, table):
        bias = g.transpose(by_query(g, q, g.gather(table, g.constant(DISTANCES), 0)), (1, 0, 2))
        return g.softmax(q @ g.transpose(q, (0, 2, 1)) + bias / 8, -1) @ q

    g, feeds = checks.build(layer, small_integers((HEADS, TOKENS, DEPTH), "f32") / 4, table)
    program, (got,) = checks.compile_and_run(g, feeds)
    checks.assert_close(got, checks.interpret(g, feeds)[0], 1e-5)
    assert [launch.kernel.split("_")[0] for launch in program.launches[1:]] == ["gather", "attention"]


def test_the_length_may_change():
    g, table = sw.Graph(), small_integers((ENTRIES, DEPTH), "f32", seed=1)
    length = sw.Dim("length", 1, 100, usual=64)
    q, at = g.input("q", (HEADS, length, DEPTH), "f32"), g.input("at", (length, length), "i64")
    g.output("y", by_query(g, q, g.gather(g.constant(table), at, 0)))
    program = sw.compile(g, target=checks.TARGET)
    assert program.launches[0].kernel.startswith("matmul")
    for n in (1, 5, TOKENS):
        feeds = {"q": small_integers((HEADS, n, DEPTH), "f32"), "at": DISTANCES[:n, :n]}
        wanted = np.einsum("hqd,qkd->qhk", feeds["q"], table[feeds["at"]])
        np.testing.assert_array_equal(program.run(feeds, device=checks.DEVICE)["y"], wanted)


@pytest.mark.parametrize(("longest", "launches"), [(512, 2), (1 << 17, 1)])
def test_a_gathered_bias_is_stored_only_if_it_stays_small(longest, launches):
    g, length = sw.Graph(), sw.Dim("length", 1, longest, usual=64)
    q = g.input("q", (HEADS, length, DEPTH), "f32")
    distances = g.iota((1, length), 1, "i64") - g.iota((length, 1), 0, "i64")
    table = g.constant(small_integers((ENTRIES, HEADS), "f32"))
    bias = g.gather(table, g.minimum(g.maximum(distances, -4), 4) + 4, 0)
    g.output("y", g.softmax(q @ g.transpose(q, (0, 2, 1)) + g.transpose(bias, (2, 0, 1)), -1) @ q)
    assert len(sw.compile(g, target=checks.TARGET).launches) == launches
