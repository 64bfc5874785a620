"""A few long rows or sums are cut into pieces."""

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import check, normal, small_integers
from stridewise.dialects import ops
from stridewise.dialects.building.tensor import build
from stridewise.passes.analysis import split_cost

PRIME = 2003


@pytest.fixture
def short_rows_are_split(monkeypatch):
    """Takes the best cut that the first anchor with one has, however little it gains."""
    offers = iter([True])

    def cheapest(whole, candidates):
        return min(times, key=times.get) if (times := candidates()) and next(offers, False) else None

    monkeypatch.setattr(split_cost, "cheapest", cheapest)


split = pytest.mark.usefixtures("short_rows_are_split")


def channels_last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def launches_of(function, *shapes, dtype="f16", **options):
    g = sw.Graph()
    g.output("y", function(g, *(g.input(f"x{n}", shape, dtype) for n, shape in enumerate(shapes))))
    return sw.compile(g, target=checks.TARGET, **options).launches


@split
@pytest.mark.parametrize(("kind", "dtype"), [("sum", "f32"), ("min", "i8"), ("max", "f16")])
@pytest.mark.parametrize(("shape", "axis"), [((PRIME, 8), 0), ((3, PRIME), 1), ((6, 3, 320), (0, 2))])
def test_a_reduction(kind, dtype, shape, axis):
    check(lambda g, x: g.reduce(kind, x - 4, axis), small_integers(shape, dtype), tolerance=0, launches=2)


@split
def test_partial_sums_stay_in_f32():
    x = np.repeat(np.array([30_000, -30_000, 1], np.float16), 1 << 10)
    check(lambda g, x: g.sum(x), x, launches=2)


@split
@pytest.mark.parametrize(("centered", "dtype"), [(True, "f32"), (True, "f16"), (False, "f32")])
@pytest.mark.parametrize("sides", [(32, 36), (31, 37)])
def test_an_instance_norm_whose_pieces_differ(centered, dtype, sides):
    x = normal((2, 8, *sides)) + np.linspace(0, 9, sides[0], dtype=np.float32)[:, None] + 5
    x = channels_last(x.astype(normal((), dtype).dtype))
    check(lambda g, x: g.tanh(g.layernorm(x, axis=(2, 3), centered=centered)), x, launches=3)


@split
def test_a_large_mean_does_not_cancel_the_variance_and_a_nan_is_not_taken_for_padding():
    x = normal((3, PRIME)) + 1000
    x[1, 700], x[2, -1] = np.nan, np.inf
    check(lambda g, x: g.layernorm(x), x, tolerance=2e-3, launches=3)


@split
@pytest.mark.parametrize(
    ("op", "flags"),
    [
        (ops.LogSoftmax, []),
        (ops.Softmax, []),
        (ops.Softmax, ["masked_to_zero"]),
        (ops.Softmax, ["nan_to_zero"]),
    ],
)
def test_a_softmax_with_masked_pieces(op, flags):
    x = normal((4, PRIME)) * 5 + 1000
    x[0, :1500] = x[1] = -np.inf
    x[2, 9] = np.nan
    check(lambda g, x: build(g, op, x, axes=(1,), **dict.fromkeys(flags, True)), x, launches=3)


@split
def test_statistics_are_those_of_the_rounded_operand():
    check(lambda g, x: g.softmax(x * 77.7), normal((4, 2048), "f16"), launches=3)


@split
def test_a_producer_stores_a_split_operand_once_and_narrow():
    g = sw.Graph()
    product = g.input("a", (8, 40), "f16") @ normal((40, 4096), "f16")
    g.output("y", g.layernorm(product))
    written = [
        each.spec for each in sw.compile(g, target=checks.TARGET).launches[0].arguments if each.written
    ]
    assert [spec.dtype for spec in written] == [np.float16]


@split
@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 2000), 1), ((PRIME, 4), 0), ((2, PRIME), 1), ((2, PRIME, 3), 1)]
)
def test_a_scan(shape, axis):
    check(lambda g, x: g.cumsum(x, axis), small_integers(shape), tolerance=0, launches=3)


@pytest.mark.parametrize(("laid_out", "launches"), [(np.asarray, 1), (channels_last, 3)])
def test_a_norm_that_would_store_each_element_alone_is_split(laid_out, launches):
    x = laid_out(normal((2, 77, 15, 13)))
    check(lambda g, x: g.tanh(g.layernorm(x, axis=(1, 2, 3))), x, output_layout="dense", launches=launches)


@split
@pytest.mark.parametrize("depth", [1024, PRIME])
def test_a_product(depth):
    a, b = small_integers((2, 9, depth), "f16"), small_integers((depth, 20), "f16", seed=1)
    check(lambda g, a: a @ b + 1, a, tolerance=0, launches=2)


@split
def test_a_narrow_precision_leaves_partial_products_in_f32():
    a = np.repeat(np.float32([[200, -200]]), 512, 1).repeat(32, 0)
    check(lambda g, a, b: a @ b, a, np.full((1024, 32), 200, np.float32), precision="f16", launches=2)


@split
@pytest.mark.parametrize(("dtype", "strides", "channels"), [("f16", 1, 128), ("f16", 2, 640), ("f32", 2, 96)])
def test_a_convolution(dtype, strides, channels):
    x, weight = (
        small_integers((2, channels, 5, 6), dtype),
        small_integers((24, channels, 3, 3), dtype, seed=1),
    )

    def layer(g, x):
        return g.maximum(g.conv(x, g.constant(weight), strides=strides, padding=1), 0)

    check(layer, channels_last(x), tolerance=0, launches=2)


def test_a_layernorm_adds_the_pieces_of_the_product_before_it():
    weight = small_integers((3072, 768), seed=1)
    g = sw.Graph()
    y = g.input("x", (128, 3072), "f32") @ weight + g.input("residual", (128, 768), "f32")
    g.output("y", g.layernorm(y))
    product, norm = sw.compile(g, target=checks.TARGET, precision="f16").launches
    (pieces,) = checks.written(product)
    assert pieces.dtype == np.float32 and pieces.size > 128 * 768 and "layernorm" in norm.kernel


@split
def test_pieces_that_cancel_do_not_overflow_on_their_way_to_a_layernorm():
    a = np.repeat(np.float32([[200, -200]]), 64, 1).repeat(64, 0)
    weight, residual = np.full((128, 32), 200, np.float32), small_integers((64, 32))
    check(
        lambda g, a, r: g.layernorm(a @ weight + r), a, residual, precision="f16", tolerance=2e-3, launches=2
    )


@pytest.mark.parametrize(
    "reader",
    [
        lambda g, y: (y * 1e-4) @ small_integers((256, 64), seed=2),
        lambda g, y: g.softmax(y, 0) + g.softmax(y, 1),
    ],
    ids=["scaled down", "scores"],
)
def test_a_merged_product_stays_in_f32_where_a_whole_one_would(reader):
    a, weight = small_integers((16, 4096)) + 5, small_integers((4096, 256), seed=1) + 5
    program = check(lambda g, a: reader(g, a @ weight), a, precision="f16", tolerance=1e-2)
    assert any(each.written and each.spec.size > 16 * 256 for each in program.launches[0].arguments)


@split
@pytest.mark.parametrize("method", ["sum", "layernorm", "log_softmax", "cumsum"])
def test_a_changing_length(method):
    g = sw.Graph()
    g.output("y", getattr(g, method)(g.input("x", (2, sw.Dim("n", 0, 3000, usual=2000)), "f32"), axis=1))
    program = sw.compile(g, target=checks.TARGET)
    assert len(program.launches) > 1
    for length in (0, 1, 1024, PRIME):
        feeds = {"x": small_integers((2, length))}
        checks.assert_close(program.run(feeds, device=checks.DEVICE)["y"], checks.interpret(g, feeds)[0])


@pytest.mark.parametrize(
    ("function", "shapes", "count"),
    [
        (lambda g, x: g.mean(x, 0), [(70_001, 192)], 2),
        (lambda g, x: g.mean(x, 1), [(5000, 70_001)], 1),
        (lambda g, x: g.softmax(x), [(1, 500_009)], 3),
        (lambda g, x: g.softmax(x), [(1, 8000)], 1),
        (lambda g, x: g.cumsum(x, 0), [(35_437, 1)], 3),
        (lambda g, x: g.cumsum(x, 1), [(4, 8000)], 1),
        (lambda g, x: g.cumsum(x, 1), [(3, 20_011)], 3),
        (lambda g, a, b: a @ b, [(48, 200_000), (200_000, 32)], 2),
        (lambda g, a, b: a @ b, [(1100, 5032), (5032, 48)], 2),
        (lambda g, a, b: a @ b, [(128, 3072), (3072, 768)], 1),
        (lambda g, a, b: a @ b, [(200, 13_696), (13_696, 640)], 2),
    ],
)
def test_only_what_would_leave_a_chip_idle_is_split(function, shapes, count):
    assert len(launches_of(function, *shapes)) == count


@pytest.mark.parametrize(("window", "strides"), [((13, 14), 1), ((6, 6), 6)])
def test_a_pool_of_large_separate_windows_is_a_reduction(window, strides):
    program = check(lambda g, x: g.pool("max", x, window, strides), normal((2, 8, 13, 14)), launches=1)
    assert program.launches[0].kernel.startswith("reduce")


@split
def test_a_view_of_a_widened_operand_is_read_without_a_copy():
    def group_norm(g, x):
        groups = g.reshape(g.cast(x, "f32"), (2, 2, 4, 320))
        return g.cast(g.layernorm(groups, axis=(2, 3)), "f16")

    check(group_norm, normal((2, 8, 320), "f16"), launches=3)
