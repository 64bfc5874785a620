"""Products whose factors lie any way, on each kind of schedule. Whole numbers keep them exact."""

import random

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import small_integers
from helpers.reports import report
from helpers.schedules import choosing, kind
from stridewise.passes import pack_factors
from stridewise.passes.analysis import copy_cost
from stridewise.targets.chips import find_target
from stridewise.tools.report.assembly import by_kind

LAYOUTS = ["NN", "NT", "TN", "TT"]


def factors(sizes, layout, dtype, batch=()):
    """N is row-major, and T is its transpose."""
    rows, depth, columns = sizes

    def make(shape, how, seed):
        if how == "N":
            return small_integers((*batch, *shape), dtype, seed)
        return small_integers((*batch, *shape[::-1]), dtype, seed).swapaxes(-1, -2)

    return make((rows, depth), layout[0], 0), make((depth, columns), layout[1], 1)


def matmul(g, a, b):
    return g.cast(a, "i32") @ g.cast(b, "i32") if a.dtype == np.int8 else a @ b


def check(arrays, chip, is_wanted, function=matmul):
    """On one of the wanted schedules, at random. A chip of None is the one under test."""
    g, feeds = checks.build(function, *arrays)
    choose = random.Random(str([(x.shape, x.strides) for x in arrays])).choice
    with choosing(lambda ranked: choose(list(filter(is_wanted, ranked)))):
        program = sw.compile(g, target=chip or checks.TARGET)
    (got,) = program.run(feeds, device="sim:check" if chip else checks.DEVICE).values()
    checks.assert_close(got, *checks.interpret(g, feeds), 0)
    return program


@pytest.mark.parametrize(
    ("sizes", "layout", "dtype"),
    [
        ((1, 1032, 72), "NN", "f16"),
        ((1, 1032, 72), "NT", "bf16"),
        ((67, 301, 3), "TN", "f32"),
        ((67, 301, 3), "NN", "f16"),
        ((13, 40, 50), "TT", "i8"),
        ((1, 3, 1), "NN", "f64"),
    ],
)
def test_a_few_rows_or_columns(sizes, layout, dtype):
    check(factors(sizes, layout, dtype, (2,)), None, lambda x: kind(x) == "thin")


@pytest.mark.parametrize(
    ("sizes", "layout", "chip", "is_sliced"),
    [
        ((72, 136, 40), "NT", "gfx1100", False),
        ((72, 136, 40), "TN", "gfx906", True),
        ((37, 261, 35), "NN", "gfx1201", True),
        ((37, 3, 35), "TT", "gfx1030", False),
        ((38, 70, 34), "NN", "gfx1100", False),
    ],
)
def test_outer_products(sizes, layout, chip, is_sliced):
    def is_wanted(x):
        return getattr(x, "multiplier", None) == "outer" and (x.slices > 1) == is_sliced

    check(factors(sizes, layout, "f32"), chip, is_wanted)


@pytest.mark.parametrize(
    ("chip", "columns"), [("gfx906", 67), ("gfx906", 70), ("gfx1201", 69), ("gfx1030", 66)]
)
def test_lanes_swap_outer_products_where_rows_are_not_aligned(chip, columns):
    def with_bias(g, a, b, bias):
        return a @ b + bias

    arrays = *factors((37, 40, columns), "NT", "f32"), small_integers((columns,), seed=2)
    check(arrays, chip, lambda x: getattr(x, "multiplier", None) == "outer" and x.slices == 1, with_bias)


@pytest.mark.parametrize("filters", [40, 37])
def test_outer_products_in_a_convolution(filters):
    def convolution(g, x, w):
        return g.conv(g.transpose(x, (0, 3, 1, 2)), w, padding=1)

    arrays = small_integers((2, 5, 7, 8)), small_integers((filters, 8, 3, 3), seed=1)
    check(arrays, "gfx1100", lambda x: getattr(x, "multiplier", None) == "outer", convolution)


@pytest.mark.parametrize(("depth", "layout"), [(3, "NT"), (8, "NN"), (16, "TN"), (67, "TT")])
def test_a_sum_that_ends_early_in_a_tile(depth, layout):
    check(factors((40, depth, 72), layout, "f16"), None, lambda x: kind(x) == "registers")


@pytest.mark.parametrize(("chip", "layout"), [(None, "TN"), ("gfx1100", "NN"), ("gfx1201", "TT")])
def test_a_split_loads_blocks_of_a_transposed_factor(chip, layout):
    check(
        factors((40, 520, 72), layout, "f16"), chip, lambda x: kind(x) == "split" and x.rows > 16 < x.columns
    )


@pytest.mark.parametrize(("chip", "columns"), [(None, 131), (None, 70), ("gfx1201", 67), ("gfx1030", 45)])
def test_lanes_swap_results_whose_rows_are_not_aligned(chip, columns):
    check(factors((37, 72, columns), "NT", "f16"), chip, lambda x: kind(x) != "split" and x.columns > 32)


@pytest.mark.parametrize(
    ("wanted", "layout", "dtype"), [("thin", "NN", "f16"), ("thin", "TT", "f32"), ("outer", "NT", "f32")]
)
def test_sizes_that_change(wanted, layout, dtype):
    g, (m, k, n) = sw.Graph(), (sw.Dim(name, 0, 300) for name in "mkn")
    a, b = (
        g.input(name, shape, dtype) if how == "N" else g.transpose(g.input(name, shape[::-1], dtype))
        for name, shape, how in zip("ab", [(m, k), (k, n)], layout)
    )
    g.output("y", a @ b)
    with choosing(lambda ranked: next(x for x in ranked if getattr(x, "multiplier", kind(x)) == wanted)):
        program = sw.compile(g, target="gfx1100")
    for sizes in [(1, 1, 1), (3, 0, 5), (0, 4, 2), (5, 259, 37), (40, 16, 8)]:
        arrays = factors(sizes, layout, dtype)
        feeds = {name: x if how == "N" else x.T for name, x, how in zip("ab", arrays, layout)}
        np.testing.assert_array_equal(program.run(feeds, device="sim:check")["y"], np.matmul(*arrays))


@pytest.mark.parametrize("stager", ["registers", "async", "tma"])
@pytest.mark.parametrize(("batch", "columns"), [((), 192), ((), 200), ((3,), 136)])
@pytest.mark.parametrize(("layout", "dtype"), [*zip(LAYOUTS, ["f16", "bf16"] * 2), ("NT", "i8")])
def test_warpgroups(layout, dtype, batch, columns, stager):
    if not find_target(checks.TARGET).tma:
        pytest.skip(f"{checks.TARGET} has no warpgroup instructions")
    # No factor of odd sizes can be copied.
    odd = stager == "registers"
    arrays = factors((264 + odd, 336 + odd, columns + odd), layout, dtype, batch)
    check(arrays, None, lambda x: kind(x) == stager and x.multiplier == "warpgroup")


@pytest.mark.parametrize(("chip", "dtype"), [("gfx942", "f16"), ("gfx1100", "f16"), ("gfx1100", "f32")])
def test_transposed_factors_load_whole_vectors_without_bank_conflicts(chip, dtype):
    g = sw.Graph()
    g.output("y", g.transpose(g.input("a", (256, 4096), dtype)) @ g.input("b", (256, 4096), dtype))
    (kernel,) = report(g, chip, count_accesses=True)
    assert set(by_kind(kernel.main_loop)["global load"]) <= {"buffer_load_dwordx4", "buffer_load_b128"}
    assert (kernel.accesses.bank_conflicts, kernel.resources.scratch_bytes) == (0, 0)


@pytest.fixture
def packing(monkeypatch):
    """Products of any size are packed."""
    for name in ("_USES_THAT_REPAY_PACKING", "_FEWEST_PACKED_PRODUCTS"):
        monkeypatch.setattr(copy_cost, name, 1)
    monkeypatch.setattr(pack_factors, "_SHORTEST_SUM_WITH_PADDED_RESULT", 1)


@pytest.mark.parametrize(("layout", "dtype"), [("NT", "f16"), ("NN", "bf16"), ("TN", "f16"), ("TN", "i8")])
def test_packed_factors_have_whole_vectors(packing, layout, dtype):
    program = checks.check(matmul, *factors((19, 37, 21), layout, dtype, (2,)), tolerance=0)
    (product,) = (launch for launch in program.launches if "matmul" in launch.kernel)
    for argument in product.arguments[:2]:
        assert all(stride == 1 or stride % 8 == 0 for stride in argument.spec.strides)


def test_padding_keeps_an_infinity_to_its_own_results(packing):
    a, b = factors((19, 37, 21), "NN", "f16")
    a[3, 36], b[36, 20] = np.inf, np.nan
    checks.check(matmul, a, b, tolerance=0)


@pytest.mark.parametrize("precision", [None, "f16"])
def test_a_weight_is_padded_with_no_launch(precision):
    x, weight = factors((3, 301, 220), "NN", "f32" if precision else "f16")
    program = checks.check(lambda g, x: x @ weight, x, tolerance=0, launches=1, precision=precision)
    assert program.launches[0].arguments[1].spec.shape == (304, 220)
