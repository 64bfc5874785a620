"""Matmul and convolution, on integer-valued data so that every result is exact."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import check, normal, small_integers
from helpers.schedules import choosing, kind
from stridewise import Program
from stridewise.codegen import schedules
from stridewise.codegen.compilation.assemble import assemble
from stridewise.codegen.kernel import compile_kernel
from stridewise.dialects import module as modules
from stridewise.frontends.reader import read_model
from stridewise.passes.pipeline import default_pipeline, run_passes
from stridewise.targets.chips import find_target


def matmul(g, a, b):
    return a @ b


def fused(g):
    module = read_model(g)
    run_passes(module, default_pipeline())
    return module


def factors(m, k, n, dtype="f32"):
    return small_integers((m, k), dtype), small_integers((k, n), dtype, seed=1)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (64, 64, 64), (37, 301, 53), (130, 8, 258), (1, 520, 40), (50, 40, 1)]
)
def test_sizes_that_do_not_divide_the_tiles(dtype, sizes):
    check(matmul, *factors(*sizes, dtype), tolerance=0, launches=1)


@pytest.mark.parametrize("dtype", ["i8", "i32", "i64", "f64"])
def test_types_without_a_matrix_instruction(dtype):
    check(matmul, *factors(19, 70, 21, dtype), tolerance=0)


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_large_tiles_on_a_chip_that_they_fill(dtype):
    a, b = factors(250, 520, 380, dtype)
    g, feeds = checks.build(matmul, a, b)
    module = fused(g)
    program = Program(
        assemble(modules.main_graph(module), replace(find_target(checks.TARGET), compute_units=2))
    )
    np.testing.assert_array_equal(program.run(feeds, device=checks.DEVICE)["y0"], a @ b)
    assert program.launches[0].grid[0] < 250 * 380 / 64**2


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": np.asfortranarray,
    "gapped": lambda x: np.repeat(x, 3, 1)[:, ::3],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
}


@pytest.mark.parametrize(("left", "right"), [*itertools.pairwise([*LAYOUTS, "dense"]), ("transposed",) * 2])
def test_any_operand_strides(left, right):
    a, b = factors(24, 72, 40, "f16")
    check(matmul, LAYOUTS[left](a), LAYOUTS[right](b), tolerance=0, launches=1)


@pytest.mark.parametrize("strides", [(1, 24), (100, 2), (-40, 1)])
def test_any_result_strides(strides):
    program = check(matmul, *factors(24, 16, 40), tolerance=0, launches=1, output_layout={"y0": strides})
    assert program.outputs["y0"].strides == strides


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 2, 9, 20), (3, 2, 20, 7)),
        ((3, 9, 20), (20, 7)),
        ((9, 20), (3, 20, 7)),
        ((3, 1, 9, 20), (2, 20, 7)),
        ((20,), (3, 20, 7)),
        ((3, 9, 20), (20,)),
        ((20,), (20,)),
    ],
)
def test_batches_broadcast_as_in_numpy(shapes):
    a, b = small_integers(shapes[0]), small_integers(shapes[1], seed=1)
    _, (got,) = checks.compile_and_run(*checks.build(matmul, a, b))
    np.testing.assert_array_equal(got, a @ b, strict=True)


def test_nan_and_infinity_stay_in_their_own_row():
    a, b = factors(20, 13, 20)
    a[3, 12], a[19, 12] = np.nan, np.inf
    check(matmul, a, b, tolerance=0)


def test_an_empty_sum_is_zero():
    check(matmul, *factors(3, 0, 4), tolerance=0)


def test_epilogue_with_several_outputs_and_views():
    def layer(g, a, b, bias, residual):
        hidden = a @ b + bias
        return hidden, g.contiguous(
            g.transpose(g.reshape(residual - g.maximum(hidden, 0), (10, 4, 6)), (1, 0, 2))
        )

    check(layer, *factors(10, 12, 24), normal(24), normal((10, 24)), launches=1)


@pytest.mark.parametrize(("precision", "tolerance"), [("f16", 3e-3), ("bf16", 3e-2), ("tf32", 4e-3)])
def test_precision_rounds_operands_but_accumulates_in_f32(precision, tolerance):
    check(matmul, normal((40, 200)), normal((200, 24), seed=1), precision=precision, tolerance=tolerance)
    check(
        matmul,
        np.full((4, 4096), 8, np.float32),
        np.full((4096, 4), 8, np.float32),
        precision=precision,
        tolerance=0,
    )


CONVOLUTIONS = {
    "3x3": ((2, 16, 9, 11), (24, 16, 3, 3), {"padding": 1}),
    "stem": ((1, 3, 20, 20), (16, 3, 7, 7), {"strides": 2, "padding": 3}),
    "pointwise": ((1, 40, 7, 7), (17, 40, 1, 1), {"strides": 2}),
    "dilated": ((1, 8, 12, 10), (8, 8, 3, 2), {"dilations": (2, 3), "padding": ((2, 0), (1, 3))}),
    "grouped": ((2, 8, 6, 6), (32, 4, 3, 3), {"groups": 2, "padding": 1}),
    "depthwise": ((2, 16, 8, 8), (16, 1, 5, 5), {"groups": 16, "padding": 2, "strides": 2}),
    "narrow groups": ((1, 6, 5, 5), (6, 2, 3, 3), {"groups": 3}),
    "1-d": ((2, 5, 33), (7, 5, 4), {"padding": 2}),
    "3-d": ((1, 4, 5, 6, 7), (9, 4, 2, 3, 2), {"padding": 1}),
}


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, dtype):
    image, weight, options = CONVOLUTIONS[name]
    x, w = small_integers(image, dtype), small_integers(weight, dtype, seed=1)
    check(lambda g, x, w: g.conv(x, w, **options), x, w, tolerance=0, launches=1)


def test_convolutions_run_channels_last_between_dense_ends():
    first, second = small_integers((16, 8, 3, 3), seed=1), small_integers((8, 16, 3, 3), seed=2)

    def block(g, x):
        return g.conv(g.maximum(g.conv(x, first, padding=1), 0), second, padding=1) + x

    program = check(block, small_integers((2, 8, 6, 6)), tolerance=0, launches=2)
    assert program.launches[0].arguments[-1].spec.strides == (576, 1, 96, 16)
    assert program.outputs["y0"].strides == (288, 36, 6, 1)


def test_a_pad_of_zeros_becomes_the_convolutions_own():
    weight, widths = small_integers((8, 8, 3, 3), seed=1), ((0, 0), (0, 0), (0, 1), (2, 0))
    x = small_integers((1, 8, 5, 6))
    program = check(lambda g, x: g.conv(g.pad(x, widths), weight, 2, ((1, 0), (1, 1))), x, tolerance=0)
    assert "pad" not in program.launches[0].kernel


def test_a_pad_with_another_value_goes_into_the_loads():
    weight = small_integers((8, 8, 3, 3), seed=1)
    widths = ((0, 0), (0, 0), (1, 2), (2, 0))
    check(
        lambda g, x: g.conv(g.pad(x, widths, 2.0), weight, padding=1),
        small_integers((1, 8, 5, 5)),
        launches=1,
    )


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_every_fifth_schedule_gives_the_same_product(dtype):
    a, b = factors(70, 300, 136, dtype)
    g, feeds = checks.build(matmul, a, b)
    module = fused(g)
    graph, kernels = modules.main_graph(module), set()
    for program in with_schedules(graph, find_target(checks.TARGET), lambda ranked: ranked[:30:5]):
        np.testing.assert_array_equal(program.run(feeds, device=checks.DEVICE)["y0"], a @ b)
        kernels.add((program.launches[0].grid, program.launches[0].block))
    assert len(kernels) > 2


def with_schedules(graph, target, pick):
    kernel = modules.kernels(graph)[modules.calls(graph)[0].callee.value]
    picked = pick(compile_kernel(kernel, target, "gpu").schedules)
    assert picked
    for spelled in picked:
        schedules.pin(kernel, spelled)
        yield Program(assemble(graph, target))


def test_a_small_product_with_a_long_sum_is_split_among_waves():
    program = check(
        lambda g, a, b: a @ g.transpose(b),
        small_integers((17, 4100), "f16"),
        small_integers((50, 4100), "f16", 1),
    )
    assert program.launches[0].grid == (8, 1, 1)


def test_a_residual_is_updated_in_place(monkeypatch):
    monkeypatch.setattr("stridewise.passes.plan_memory._SMALLEST_OVERWRITTEN", 0)
    narrow, widen = small_integers((72, 8), seed=1), small_integers((8, 72), seed=2)

    def blocks(g, x):
        stream = g.maximum(x @ widen, 0)
        for _ in range(2):
            stream = g.remainder(stream @ narrow, 3) @ widen + stream
        return stream @ narrow

    program = check(blocks, small_integers((150, 8)), tolerance=0)
    assert program._plan.arena_bytes < 1.2 * 150 * 72 * 4


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("sizes", [(700, 264, 416), (1100, 200, 32), (5, 200, 1632)])
def test_every_persistent_schedule(dtype, sizes):
    """Six compute units, so that each takes several tiles, and the last round leaves some of them idle."""
    target = replace(find_target(checks.TARGET), compute_units=6)
    if not target.tma:
        pytest.skip(f"{target.name} has no TMA")
    rows, depth, columns = sizes
    a, b = small_integers((rows, depth + 16), dtype), small_integers((columns, depth), dtype, seed=1)
    residual = small_integers((rows, columns), dtype, seed=2)
    g, feeds = checks.build(lambda g, a, b, c: a[:, 8:-8] @ g.transpose(b) + c, a, b, residual)
    module, (want,) = fused(g), checks.interpret(g, feeds)
    graph = modules.main_graph(module)
    for program in with_schedules(graph, target, lambda ranked: [x for x in ranked if '"tma"' in x]):
        assert program.launches[0].tile_maps
        checks.assert_close(program.run(feeds, device=checks.DEVICE)["y0"], want)


@pytest.mark.parametrize("columns", [320, 480])
def test_tma_takes_a_transposed_factor_only_in_whole_panels(columns):
    g = sw.Graph()
    g.output("y", g.input("x", (4096, 1280), "f16") @ g.input("w", (1280, columns), "f16"))
    with choosing(lambda ranked: next(x for x in ranked if kind(x) == "tma")):
        (launch,) = sw.compile(g, target="sm_90").launches
    assert len(launch.tile_maps) == 2


def test_a_large_product_uses_tma_on_hopper_and_its_tile_maps_are_saved(tmp_path):
    g = sw.Graph()
    g.output("y", g.input("x", (4096, 1024), "f16") @ g.transpose(g.input("w", (2048, 1024), "f16")))
    program = sw.compile(g, target="sm_90")
    assert b"barrier.cluster.arrive.release" in program.code_object
    assert b"cp.async.bulk.tensor" in program.code_object and b"multicast" in program.code_object
    left, right = program.launches[0].tile_maps
    assert (left.argument, left.shape, left.strides) == (0, (1024, 4096), (1, 1024))
    assert (right.argument, np.prod(right.shape)) == (1, 2048 * 1024)
    program.save(tmp_path / "p.swx")
    assert b'"requires":["tile_maps"]' in (tmp_path / "p.swx").read_bytes()
    assert sw.load(tmp_path / "p.swx").launches == program.launches
