"""Every product has a schedule on every chip, whatever its type and sizes."""

import itertools
import random

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import normal, small_integers
from helpers.reports import fused_graph
from stridewise.codegen.kernel import compile_kernel
from stridewise.codegen.templates.attention import kernel as attention_kernel
from stridewise.codegen.templates.gemm.problems import Problem
from stridewise.codegen.templates.gemm.tiling import register_tilings
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.codegen.templates.mainloop.tiles import K_TILE_VECTORS, Factor
from stridewise.codegen.variants import Option
from stridewise.dialects import module as modules
from stridewise.targets import amd_chips
from stridewise.targets.chips import TARGETS

OPERANDS = ["f16", "bf16", "f32", "tf32", "f64", "i8", "u8", "i16", "i32", "i64"]
# Tiny, prime and round.
SIZES = [1, 2, 3, 7, 16, 30, 31, 64, 67, 257]
ATTENTION_TOLERANCES = {"f32": 2e-5, "f16": 6e-3, "bf16": 5e-2}


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_way_of_loading_has_a_tiling_that_the_chip_can_run(target):
    for operand, depth in itertools.product(OPERANDS, (1, 30, 64)):
        instruction = target.instruction(operand)
        factors = [Factor(None, 48, depth, None, *way) for way in [(True, 1), (False, 1), (False, 16)]]
        for left, right in itertools.product(factors, factors):
            found = register_tilings(Problem(1, left, right, None), instruction, target)
            assert found
            for tiling in found:
                threads = tiling.waves * target.wave_size
                assert tiling.rows % (tiling.row_waves * instruction.rows) == 0
                assert tiling.columns % (tiling.column_waves * instruction.columns) == 0
                assert min(tiling.rows, tiling.columns) * tiling.k_tiles * K_TILE_VECTORS % threads == 0
                assert tiling.shared_bytes <= target.tile_bytes


def summed(g, x):
    return g.cast(x, "i32") if x.dtype == np.int8 else x


def random_matmul(choose):
    dtype = choose(["f16", "bf16", "f32", "i8", "i8"])
    m, k, n = (choose(SIZES) for _ in range(3))
    k = choose([k, k, 1031])
    a, b = (
        np.asarray(small_integers(shape, dtype, seed), order=choose("CF"))
        for seed, shape in enumerate([(m, k), (k, n)])
    )
    return (lambda g, a, b: summed(g, a) @ summed(g, b)), (a, b), 0


def random_convolution(choose):
    dtype = choose(["f16", "bf16", "f32", "i8", "i8"])
    groups, window, strides = choose([1, 1, 2]), choose([1, 3, 5]), choose([1, 2])
    channels, filters = choose([1, 3, 7, 16]), choose([1, 9, 16, 67])
    x = small_integers((choose([1, 2]), groups * channels, choose([1, 5, 13]), choose([1, 8])), dtype)
    w = small_integers((groups * filters, channels, window, window), dtype, seed=1)

    def convolution(g, x, w):
        return g.conv(summed(g, x), summed(g, w), padding=window // 2, strides=strides, groups=groups)

    return convolution, (x, w), 0


def random_attention(choose):
    dtype = choose(list(ATTENTION_TOLERANCES))
    queries, keys, head, columns = (
        choose(SIZES),
        choose(SIZES),
        choose([1, 3, 31, 64, 80, 251]),
        choose(SIZES),
    )
    q, k, v = (
        np.asarray(normal(shape, dtype, seed), order=choose("CF"))
        for seed, shape in enumerate([(queries, head), (head, keys), (keys, columns)])
    )
    return (lambda g, q, k, v: g.softmax(q @ k / head**0.5) @ v), (q, k, v), ATTENTION_TOLERANCES[dtype]


PROBLEMS = [random_matmul, random_convolution, random_attention]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_random_problems_become_kernels_for_every_set_of_instructions(problem):
    for target in {id(target.matrix_instructions): target for target in TARGETS.values()}.values():
        function, arrays, _ = problem(random.Random(target.name).choice)
        with fused_graph(checks.build(function, *arrays)[0]) as graph:
            for kernel in modules.kernels(graph).values():
                assert compile_kernel(kernel, target, "gpu").blocks > 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("problem", PROBLEMS)
def test_random_problems_are_right_on_random_chips(problem, seed):
    choose = random.Random(f"{problem.__name__} {seed}").choice
    function, arrays, tolerance = problem(choose)
    check_on(choose(amd_chips.CHIPS).name, function, arrays, tolerance)


@pytest.mark.parametrize("chip", ["gfx1012", "gfx1030"])
def test_a_short_integer_product_that_loads_single_bytes(chip):
    arrays = small_integers((8, 30), "i8"), small_integers((16, 30), "i8", seed=1)
    check_on(chip, lambda g, a, b: summed(g, a) @ summed(g, g.transpose(b)), arrays, 0)


@pytest.mark.parametrize("stage", [None, "asm"])
def test_a_schedule_that_spills_gives_way_to_the_next(monkeypatch, stage):
    g, _ = checks.build(lambda g, *qkv: g.attention(*qkv), *[normal((1, 1, 128, 256), "f16")] * 3)
    greedy, lean, target = Tiling(256, 256, 8, 1), Tiling(64, 64, 4, 1), TARGETS["gfx1201"]

    def compiled(*ranked):
        monkeypatch.setattr(attention_kernel, "tiling_options", lambda problem: [Option(ranked)])
        with fused_graph(g) as graph:
            (function,) = (x for name, x in modules.kernels(graph).items() if name.startswith("attention"))
            kernel = compile_kernel(function, target, stage)
        return kernel.threads, any(target.backend.spills(kernel.code.decode() if stage else kernel.code))

    assert compiled(greedy) == (256, True)
    assert compiled(greedy, lean) == (128, False)


def check_on(chip, function, arrays, tolerance):
    g, feeds = checks.build(function, *arrays)
    (got,) = sw.compile(g, target=chip).run(feeds, device="sim:check").values()
    checks.assert_close(got, *checks.interpret(g, feeds), tolerance)
