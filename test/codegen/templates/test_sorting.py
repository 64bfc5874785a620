"""Sorts and scatters, against NumPy."""

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import build, compile_and_run, interpret, normal, small_integers
from helpers.sorting import put_one_by_one, stable_argsort
from stridewise.dialects.building import sorting
from stridewise.dialects.building.sorting import first_in_order


def check_exactly(function, arrays, wanted):
    g, feeds = build(function, *arrays)
    program, results = compile_and_run(g, feeds)
    for got, interpreted, want in zip(results, interpret(g, feeds), wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
        np.testing.assert_array_equal(interpreted, want, strict=True)
    return program


@pytest.mark.parametrize(
    ("shape", "axis", "descending"),
    [
        ((1, 3), 0, False),
        ((2,), 0, True),
        ((70, 13), -1, False),
        ((3, 600, 2), 1, True),
        ((2, 4099), 1, False),
    ],
)
def test_argsort_is_stable(shape, axis, descending):
    x = np.round(normal(shape) * 8)
    check_exactly(lambda g, x: g.argsort(x, axis, descending), [x], [stable_argsort(x, axis, descending)])


@pytest.mark.parametrize("dtype", ["f16", "f32", "f64"])
def test_nan_is_greatest_and_zeros_are_equal(dtype):
    x = np.array([np.nan, 0.0, np.inf, -0.0, -np.nan, -np.inf, 1, 0.0, -2, 1e-7], normal(1, dtype).dtype)
    wanted = [stable_argsort(x, 0, descending) for descending in (False, True)]
    check_exactly(lambda g, x: [g.argsort(x), g.argsort(x, descending=True)], [x], wanted)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, np.int64, np.uint64])
def test_integer_keys_of_any_size(dtype):
    extremes = [] if dtype is bool else [np.iinfo(dtype).max, np.iinfo(dtype).min]
    x = np.concatenate([np.array(extremes, dtype), small_integers(20, "i64").astype(dtype)])
    check_exactly(lambda g, x: g.argsort(x, descending=True), [x], [stable_argsort(x, 0, True)])


@pytest.mark.parametrize(("size", "count", "launches"), [(50_257, 50, 2), (9000, 1501, 4)])
def test_the_first_few_take_few_launches(size, count, launches):
    x = normal((1, size), "f16")
    wanted = stable_argsort(x, 1, True)[:, :count]
    program = check_exactly(lambda g, x: first_in_order(g, x, 1, count, descending=True), [x], [wanted])
    assert len(program.launches) == launches


@pytest.mark.parametrize("descending", [True, False])
@pytest.mark.parametrize("size", [1003, sw.Dim("n", 20, 1003, usual=512)], ids=["fixed", "changing"])
def test_filtering_by_pieces_keeps_ties_and_nans_in_order(size, descending, monkeypatch):
    monkeypatch.setattr(sorting, "_FEWEST_FILTERED_KEYS", 0)
    g = sw.Graph()
    g.output("y", first_in_order(g, g.input("x", (4, size), "f16"), 1, 20, descending=descending))
    program = sw.compile(g, target=checks.TARGET)
    assert any("reduce" in launch.kernel for launch in program.launches)
    x = np.round(normal((4, 1003), "f16") * 2)
    x[1, ::97], x[2], x[3, :990] = np.nan, -np.inf if descending else np.inf, np.nan
    x[3, 990:] = np.inf
    for part in [x] if size == 1003 else [x, x[:, :21].copy()]:
        got = program.run({"x": part}, device=checks.DEVICE)["y"]
        np.testing.assert_array_equal(got, stable_argsort(part, 1, descending)[:, :20])


@pytest.mark.parametrize("shape", [(700, 3), (130, 40), (3, 700)])
def test_rows_that_fill_a_chip_are_sorted_with_more_in_each_thread(shape):
    if not checks.DEVICE.startswith("sim"):
        pytest.skip("it takes a chip with one compute unit")
    x = np.round(normal(shape) * 8)
    program = sw.compile(build(lambda g, x: g.argsort(x), x)[0], target="gfx1036")
    np.testing.assert_array_equal(
        program.run({"x0": x}, device="sim:check")["y0"], stable_argsort(x, 1, False)
    )


@pytest.mark.parametrize(
    ("shape", "index_shape", "axis", "reduce"),
    [
        ((9,), (30,), 0, None),
        ((3, 7, 8), (1, 1, 1), 1, None),
        ((3, 7, 8), (3, 3, 8), 1, "prod"),
        ((3, 7, 8), (3, 12, 1), 1, "sum"),
        ((3, 7, 5), (1, 7, 9), 2, "max"),
        ((4, 6, 3), (11, 6, 3), 0, None),
        ((40, 1), (9, 1), 0, "min"),
        ((700, 4), (2500, 1), 0, "sum"),
        ((2, 3, 2), (2, 1001, 1), 1, "sum"),
    ],
)
def test_put_along_axis_with_duplicate_and_stray_indices(shape, index_shape, axis, reduce):
    size = shape[axis]
    indices = np.random.default_rng(0).integers(-size - 2, size + 2, index_shape)
    indices.flat[1::7] = (1 << 32) + 1
    x = small_integers(shape)
    values = small_integers((*shape[:axis], index_shape[axis], *shape[axis + 1 :]), seed=1)
    wanted = put_one_by_one(x, indices, values, axis, reduce)
    check_exactly(
        lambda g, *inputs: g.put_along_axis(*inputs, axis, reduce, checked=False),
        [x, indices, values],
        [wanted],
    )


def test_put_along_axis_of_a_number_or_of_nothing():
    x, indices = np.zeros(6, bool), np.array([4, 1, 1, 200, 4, 4], np.uint8)

    def marks(g, x, indices):
        return [g.put_along_axis(x, some, True, 0, "sum", checked=False) for some in (indices, indices[:0])]

    check_exactly(marks, [x, indices], [np.isin(np.arange(6), [1, 4]), x])


@pytest.mark.parametrize(
    ("indices", "reduce", "message"),
    [
        (np.zeros((2, 3), np.float32), None, "indices must be integers, not f32"),
        (np.zeros((2, 2), int), None, r"shape \(2, 2\) do not fit shape \(2, 3\) outside axis 0"),
        (np.zeros((2, 3), int), "mean", "reduce must be None or one of sum"),
    ],
)
def test_put_along_axis_refusals(indices, reduce, message):
    g = sw.Graph()
    with pytest.raises(sw.Error, match=message):
        g.put_along_axis(g.input("x", (2, 3)), indices, 1, 0, reduce)
