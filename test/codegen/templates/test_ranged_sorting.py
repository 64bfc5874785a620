"""Sorts and scatters over sizes that change: one graph, and one program, for them all."""

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import interpret, normal, small_integers
from helpers.sorting import put_one_by_one, stable_argsort
from stridewise.dialects.building import loops
from stridewise.dialects.building.sorting import first_in_order
from stridewise.support import sizes

BATCH = sw.Dim("batch", 0, 8)


def runner(g):
    program = sw.compile(g, target=checks.TARGET)
    return lambda **feeds: list(program.run(feeds, device=checks.DEVICE).values())


@pytest.mark.parametrize(
    ("length", "count", "tried"),
    [
        (sw.Dim("n", 0, 100), lambda n: n, (0, 1, 2, 3, 64, 65, 100)),
        (sw.Dim("n", 0, sizes.UNBOUNDED, usual=9), lambda n: n, (0, 1, 257, 513, 2048, 2049, 4097, 8193)),
        (sw.Dim("n", 0, 9000), lambda n: n // 2, (0, 1, 2048, 2049, 4097, 8193)),
        (sw.Dim("n", 50, sizes.UNBOUNDED, usual=70), lambda n: 50, (50, 2048, 2049, 9001)),
        (sw.Dim("n", 1, 15_000), lambda n: sizes.minimum(n, 300), (1, 299, 2049, 12_289)),
    ],
)
def test_the_first_in_order(length, count, tried):
    g = sw.Graph()
    g.output("y", first_in_order(g, g.input("x", (length, BATCH)), 0, count(length), descending=True))
    run = runner(g)
    for batch, size in [(0, tried[1]), *((1 + size % 3, size) for size in tried)]:
        x = np.round(normal((size, batch)) * 50)
        np.testing.assert_array_equal(run(x=x)[0], stable_argsort(x, 0, True)[: count(size)], strict=True)


@pytest.mark.parametrize(("reduce", "usual"), [(None, 8), ("max", 8), ("sum", 2500)])
def test_put_along_axis(reduce, usual):
    size, count = sw.Dim("size", 0, 600, usual=4), sw.Dim("count", 0, 2500, usual=usual)
    g = sw.Graph()
    x, values = g.input("x", (BATCH, size, 2)), g.input("values", (BATCH, count, 2))
    indices = g.broadcast(g.input("indices", (count, 1), "i64"), values.shape)
    g.output("y", g.put_along_axis(x, indices, values, 1, reduce, checked=False))
    run = runner(g)
    for batch, rows, updates in [(1, 1, 1), (2, 5, 0), (0, 3, 3), (1, 0, 3), (3, 300, 41), (1, 7, 2100)]:
        x, values = small_integers((batch, rows, 2)), small_integers((batch, updates, 2), seed=1)
        indices = np.random.default_rng(0).integers(-rows - 2, rows + 2, (updates, 1))
        (got,) = run(x=x, values=values, indices=indices)
        np.testing.assert_array_equal(got, put_one_by_one(x, indices, values, 1, reduce), strict=True)


def test_only_a_partial_sort_refuses_a_size_far_past_the_usual_one():
    def graph(count):
        g, n = sw.Graph(), sw.Dim("n", 1, sizes.UNBOUNDED, usual=10)
        g.output("y", first_in_order(g, g.input("x", (n,)), 0, count(n), descending=False))
        return g

    x = normal(70_000)
    np.testing.assert_array_equal(interpret(graph(lambda n: n), {"x": x})[0], stable_argsort(x, 0, False))
    with pytest.raises(sizes.Refused, match="the axis to sort has grown too long"):
        interpret(graph(lambda n: n // 2), {"x": x})


def test_sorts_before_within_and_after_a_loop():
    g = sw.Graph()
    x = g.input("x", (BATCH, sw.Dim("n", 1, 3000)))

    def step(states, rows):
        return [], [g.argsort(rows[0], descending=True)]

    _, (stacked,) = loops.repeat(g, BATCH, step, [], [g.argsort(x)])
    g.output("y", g.argsort(stacked))
    run = runner(g)
    for x in (normal((2, 5)), normal((3, 2500))):
        want = stable_argsort(stable_argsort(stable_argsort(x, 1, False), 1, True), 1, False)
        np.testing.assert_array_equal(run(x=x)[0], want, strict=True)
