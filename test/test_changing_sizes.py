"""One program for a range of sizes: the interface, the kernels' variants, and memory."""

import random

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import normal, small_integers
from helpers.schedules import choosing, kind
from stridewise.codegen.compilation import library
from stridewise.dialects.layout import Layout
from stridewise.runtime import sizing
from stridewise.runtime.plan import SizeParameter
from stridewise.runtime.program import plan_of
from stridewise.support import sizes
from stridewise.support.sizes import UNBOUNDED, Point

N, M = sw.Dim("n", 1, 300), sw.Dim("m", 0, 200)


def graph_of(function, *shapes, dtype="f32"):
    g = sw.Graph()
    g.output("y", function(g, *(g.input(f"x{n}", shape, dtype) for n, shape in enumerate(shapes))))
    return g


def check_at(g, points, values=normal, tolerance=None, **options):
    program = sw.compile(g, target=checks.TARGET, **options)
    for point in (Point(dict(zip("nm", each))) for each in points):
        specs = enumerate(program.inputs.items())
        feeds = {name: values(point(spec.shape), spec.dtype, seed) for seed, (name, spec) in specs}
        (want,) = checks.interpret(g, feeds)
        checks.assert_close(program.run(feeds, device=checks.DEVICE)["y"], want, tolerance)
    return program


def launches_at(program, *shapes):
    return sizing.for_shapes(plan_of(program), shapes).launches


@pytest.mark.parametrize("number", [N // M, N % M, (N + 7) // (2 * M) + 1, N // (M - 9)], ids=str)
def test_a_run_that_would_divide_a_size_by_zero_is_refused(number):
    program = check_at(graph_of(lambda g, x, _: x * number, (N,), (M,)), [(7, 2), (1, 200)])
    zero = 9 if "9" in str(number) else 0
    with pytest.raises(sw.Error, match=f"a size is divided by zero.* m is {zero}"):
        program.run({"x0": normal(5), "x1": normal(zero)}, device=checks.DEVICE)


def test_a_size_that_overflows_the_other_operands_type_is_refused():
    program = check_at(graph_of(lambda g, x: x < N, (N,), dtype="i8"), [(1,), (127,)], small_integers)
    with pytest.raises(sw.Error, match=r"n is out of bounds for i8.* n is 128"):
        program.run({"x0": np.zeros(128, np.int8)}, device=checks.DEVICE)


def test_a_product_of_sizes_that_overflows_32_bits_is_refused():
    program = check_at(graph_of(lambda g, x: x < N * N * N * N, (N,), dtype="i32"), [(215,)], small_integers)
    with pytest.raises(sw.Error, match=r"out of bounds for i32.* n is 216"):
        program.run({"x0": np.zeros(216, np.int32)}, device=checks.DEVICE)


def test_a_constant_is_spread_over_an_axis_that_is_usually_empty():
    def spread(g, x):
        return x + g.exp(g.broadcast(g.constant([[1.0, 2.0]]), (3 - sizes.minimum(x.shape[0], 3), 1, 2)))

    check_at(graph_of(spread, (sw.Dim("n", 1, 17, usual=17), 2)), [(1,), (2,), (17,)])


def test_a_broadcast_output_is_a_view_for_every_size():
    program = check_at(graph_of(lambda g, x: g.broadcast(x, (N, 4, 4)), (N, 1, 4)), [(1,), (7,)])
    assert not program.launches
    assert (program.outputs["y"].shape, program.outputs["y"].strides) == ((N, 4, 4), (4, 0, 1))
    assert program.run({"x0": normal((5, 1, 4))}, device=checks.DEVICE)["y"].strides == (16, 0, 4)


def test_no_run_compiles(monkeypatch):
    program = sw.compile(graph_of(lambda g, x: g.softmax(x), (N, M)), target=checks.TARGET)
    monkeypatch.setattr(library, "compile_in_workers", None)
    for shape in [(1, 1), (300, 200), (17, 0), (31, 65)]:
        assert program.run({"x0": normal(shape)}, device=checks.DEVICE)["y"].shape == shape


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(301, 8), (301, 8)], r'"n" has the range 1\.\.300, but input "x0" .* axis 0 it is 301'),
        ([(0, 8), (0, 8)], r'"n" has the range 1\.\.300'),
        ([(2, 12), (2, 12)], r'"k" has the range 8\.\.64, in multiples of 8'),
        ([(2, 8), (3, 8)], r'input "x1" has shape \(3, 8\), but it must have shape \(n, k\)'),
        ([(2,), (2, 8)], r'input "x0" has shape \(2,\)'),
    ],
)
def test_sizes_out_of_range_are_refused(shapes, message):
    shape = N, sw.Dim("k", 8, 64, multiple_of=8)
    program = sw.compile(graph_of(lambda g, a, b: a + b, shape, shape), target=checks.TARGET)
    with pytest.raises(sw.Error, match=message):
        program.run(dict(zip(program.inputs, map(normal, shapes))), device=checks.DEVICE)


def test_what_a_model_requires_is_tested_in_each_run():
    def skip_connection(g, x):
        halved = g.pool("max", x, [2], strides=2)
        return x + g.reshape(g.broadcast(halved[..., None], (*halved.shape, 2)), (3, -1))

    program = check_at(graph_of(skip_connection, (3, N)), [(2,), (18,)])
    with pytest.raises(sw.Error, match=r"must be equal; the model needs .*, but n is 7"):
        program.run({"x0": normal((3, 7))}, device=checks.DEVICE)
    with pytest.raises(sw.Error, match="but n is 1"):
        program.run({"x0": normal((3, 1))}, device=checks.DEVICE)


def test_a_dimension_has_one_range():
    with pytest.raises(sw.Error, match='dimension "n" is both'):
        sw.compile(graph_of(lambda g, a, b: a, (N,), (sw.Dim("n", 1, 9),)), target=checks.TARGET)


def test_any_text_can_name_a_dimension(tmp_path):
    odd = sw.Dim('a "b" \\ <c> + 模型 @x', 1, 9)
    (tmp_path / "g.mlir").write_text(str(graph_of(lambda g, x: g.exp(x)[1:] * odd, (odd, 2))))
    program = sw.compile(tmp_path / "g.mlir", target=checks.TARGET)
    assert program.outputs["y"].shape == (odd - 1, 2)
    x = normal((5, 2))
    checks.assert_close(program.run({"x0": x}, device=checks.DEVICE)["y"], np.exp(x)[1:] * 5)


def test_an_index_is_checked_against_the_size_of_the_run():
    g = sw.Graph()
    g.output("y", g.gather(g.input("x", (N, 2)), g.input("at", (M,), "i64"), 0))
    g.output("own", g.gather(g.input("z", (N,)), g.iota((N,))))
    program, feeds = sw.compile(g, target=checks.TARGET), {"x": normal((5, 2)), "z": normal((5,))}
    assert len(plan_of(program).checks) == 1
    assert program.run(feeds | {"at": np.array([4, -5])}, device=checks.DEVICE)["y"].shape == (2, 2)
    with pytest.raises(sw.Error, match="index 5 is out of range for an axis of size 5"):
        program.run(feeds | {"at": np.array([5])}, device=checks.DEVICE)


def test_a_transformer_layer_fuses_as_it_does_at_a_fixed_size():
    def layer(g, x, mask):
        batch, length, _ = x.shape

        def project(t, seed):
            return t @ (normal((64, 64), seed=seed) / 8) + normal((64,), seed=seed)

        h = g.layernorm(x + g.constant(normal((200, 64)))[:length])
        q, k, v = (
            g.transpose(g.reshape(project(h, n), (batch, length, 2, 32)), (0, 2, 1, 3)) for n in range(3)
        )
        mixed = g.softmax(q @ g.transpose(k, (0, 1, 3, 2)) * 0.125 + mask[:, None, None]) @ v
        return g.layernorm(h + project(g.reshape(g.transpose(mixed, (0, 2, 1, 3)), x.shape), 3))

    length = sw.Dim("m", 1, 200)
    ranged = check_at(graph_of(layer, (N, length, 64), (N, length)), [(1, 1), (3, 65)], tolerance=1e-4)
    fixed = sw.compile(graph_of(layer, (3, 65, 64), (3, 65)), target=checks.TARGET)
    assert len(ranged.launches) == len(fixed.launches) == 5


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("product", ["rows", "depth", "columns", "conv", "attention"])
def test_any_schedule_serves_any_size(product, seed):
    weight = small_integers((256, 96), "f16")
    function, *shapes = {
        "rows": (lambda g, a: a @ weight, (N, M, 256)),
        "depth": (lambda g, a, b: a @ g.transpose(b), (N, 8 * M), (40, 8 * M)),
        "columns": (lambda g, a, b: a @ b, (33, M), (M, N)),
        "conv": (
            lambda g, x: g.conv(g.transpose(x, (0, 3, 1, 2)), small_integers((24, 16, 3, 3), "f16"), 2, 1),
            (2, N, M + 1, 16),
        ),
        "attention": (
            lambda g, q, k: g.attention(q, k, k, scale=0.01, causal=seed % 2),
            (2, N, 64),
            (2, M, 64),
        ),
    }[product]

    def pick(ranked):
        kinds = sorted(set(map(kind, ranked)))
        return random.Random(seed).choice([each for each in ranked if kind(each) == kinds[seed % len(kinds)]])

    points = [(1, 1), (129, 3), (2, 65), (7, 0)] + [(65, 129)] * (product in ("depth", "attention"))
    with choosing(pick):
        check_at(
            graph_of(function, *shapes, dtype="f16"), points, small_integers, 6e-3 * (product == "attention")
        )


@pytest.mark.parametrize("sides", [(sw.Dim("n", 8, 300), sw.Dim("m", 8, 300)), (99, 101)])
def test_an_image_is_cut_into_patches_whatever_its_size(sides):
    weight = small_integers((512, 3, 8, 8))
    g = graph_of(lambda g, x: g.conv(x, weight, strides=8), (1, 3, *sides))
    program = check_at(g, [(8, 8), (23, 41)], small_integers)
    assert [launch.kernel.partition("_")[0] for launch in program.launches] == ["contiguous", "conv"]


def test_a_launch_picks_its_schedule_by_size():
    rows = sw.Dim("n", 1, 1 << 15)
    program = check_at(
        graph_of(lambda g, x: x @ normal((512, 512), "f16"), (rows, 512), dtype="f16"), [(1,), (257,)]
    )
    few, many = (launches_at(program, (count, 512))[0] for count in (1, 1 << 15))
    assert few.kernel != many.kernel and len(program.launches[0].variants) <= 4


def test_a_product_that_a_long_program_launches_once_gets_fewer_schedules():
    def layers(g, x):
        x = x @ normal((256, 512), "f16")
        for _ in range(32):
            x = x @ normal((512, 512), "f16")
        return x

    def variants(build):
        g = graph_of(build, (sw.Dim("n", 1, 1 << 15), 256), dtype="f16")
        return len(sw.compile(g, target="sm_90").launches[0].variants)

    assert variants(layers) < variants(lambda g, x: x @ normal((256, 512), "f16"))


def test_an_innermost_axis_that_changes_gets_whole_vectors_where_it_can():
    g = graph_of(lambda g, x: g.softmax(x), (sw.Dim("n", 1, 4096), sw.Dim("m", 1, 512)))
    program = check_at(g, [(3, 64), (3, 63), (1, 8), (2, 511), (2, 512)])
    assert ["aligned" in launches_at(program, (64, m))[0].kernel for m in (64, 63)] == [True, False]


def test_indices_are_wide_only_at_the_sizes_that_need_it():
    side = sw.Dim("n", 1, 1 << 17)
    program = check_at(graph_of(lambda g, x: g.transpose(x) + x, (side, side)), [(5,)])
    assert [launches_at(program, (n, n))[0].kernel.endswith("_i64") for n in (99, 50_001)] == [False, True]


def test_indices_that_always_fit_put_no_condition_on_a_launch():
    def product(g, x, weight):
        return g.pad(g.reshape(x[:, 1:], [m, 2, 4 * n]), [(1, 0), (4, 3), (0, 0)], 0.0) @ weight

    # Division by sizes that may be zero gives bounds whose sum is too long to spell.
    n, m = sw.Dim("n", 0, 131, usual=131), sw.Dim("m", 0, 5, usual=5)
    program = sw.compile(graph_of(product, (8, 2, n, m), (4 * n, 1)), target="sm_90")
    assert not launches_at(program, (8, 2, 131, 5), (524, 1))[-1].kernel.endswith("_i64")


def test_an_unbounded_dimension_is_refused_where_indices_would_overflow():
    side = sw.Dim("n", 1, UNBOUNDED, usual=16)
    program = check_at(graph_of(lambda g, x: g.transpose(x) + x, (side, side)), [(5,)])
    with pytest.raises(sw.Error, match="too large where n is 70001"):
        launches_at(program, (70_001, 70_001))


@pytest.mark.parametrize("bits", [32, 64])
def test_reciprocals_divide_exactly(bits):
    chance, top = random.Random(0), (1 << bits - 1) - 1
    for size in [
        1,
        2,
        3,
        7,
        641,
        top,
        *(chance.randint(1, top >> chance.randrange(bits - 2)) for _ in range(300)),
    ]:
        multiplier, shift = (SizeParameter(each, size).value(size) for each in (f"multiplier{bits}", "shift"))
        for n in (
            0,
            size - 1,
            size,
            top,
            top // size * size,
            max(top // size * size - 1, 0),
            chance.randint(0, top),
        ):
            assert (n + (n * multiplier >> bits)) >> shift == n // size


def test_the_arena_follows_the_size_of_the_run():
    def chain(g, x):
        for width in (256, 64, 512, 32):
            x = g.tanh(x @ normal((x.shape[1], width)))
        return x

    ranged = plan_of(sw.compile(graph_of(chain, (sw.Dim("n", 1, 1 << 20), 32)), target=checks.TARGET))
    fixed = plan_of(sw.compile(graph_of(chain, (100, 32)), target=checks.TARGET))
    assert sizing.for_shapes(ranged, [(100, 32)]).arena_bytes == fixed.arena_bytes


def test_views_have_numpys_strides():
    chance = random.Random(0)
    for _ in range(2000):
        shape = [chance.choice([1, 1, 2, 3, 4]) for _ in range(chance.randint(0, 4))]
        key = tuple(slice(None, None, chance.choice([1, 1, 1, 2, -1])) for _ in shape)
        array = np.zeros(shape, np.uint8)[(*key, ...)].transpose(chance.sample(range(len(shape)), len(shape)))
        rest, new = array.size, []
        for _ in range(chance.randint(0, 3)):
            new.append(chance.choice([n for n in range(1, 13) if rest % n == 0]))
            rest //= new[-1]
        new.insert(chance.randint(0, len(new)), rest)
        layout = Layout(array.shape, array.strides).reshape(tuple(new))
        is_view = np.shares_memory(reshaped := array.reshape(new), array)
        assert (layout and layout.strides) == (reshaped.strides if is_view else None)
