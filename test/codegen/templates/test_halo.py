"""Convolutions that load each pixel once. In the simulator, a missing barrier is a race."""

import random

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import small_integers
from helpers.reports import report
from helpers.schedules import choosing, kind
from stridewise.tools.report.assembly import by_kind

CHIPS = ["gfx942", "gfx950", "gfx908", "gfx1100", "gfx1201"]


def channels_last(g, x):
    return g.transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def convolution(*, stores_channels_last=True, **options):
    def layer(g, x, w, residual=None):
        x, w = (channels_last(g, g.cast(t, "i32") if t.dtype == np.int8 else t) for t in (x, w))
        y = g.conv(x, w, **options)
        y = g.transpose(y, (0, *range(2, y.ndim), 1)) if stores_channels_last else y
        return g.contiguous(g.maximum(y, -20))

    return layer


def any_halo(choose):
    return lambda ranked: choose([x for x in ranked if kind(x) == "halo"] or ranked)


def random_convolution(choose):
    dtype, groups, rank = choose(["f16", "f16", "bf16", "i8"]), choose([1, 1, 1, 2]), choose([1, 2, 2])
    channels = choose([16, 32, 48, 80, 144] if dtype == "i8" else [16, 24, 32, 40, 96, 136])
    window = choose(
        [(3, 3), (3, 3), (2, 2), (1, 3), (3, 1), (2, 3), (5, 3)] if rank == 2 else [(3,), (7,), (4,)]
    )
    dilations = [choose([1, 1, 2, 3]) for _ in window]
    space = [choose([7, 9, 19] if rank == 2 else [19, 150, 301]) for _ in window]
    padding = [(choose([0, 1, 3]), choose([0, 1, 2])) for _ in window]
    x = small_integers((choose([1, 1, 3]), *space, groups * channels), dtype)
    w = small_integers((groups * choose([3, 16, 24, 35, 64, 136]), *window, channels), dtype, seed=1)
    sliding = {"padding": padding, "dilations": dilations, "groups": groups}
    sliding["strides"] = [choose([1, 1, 2, 2, 3]) for _ in window]
    return convolution(stores_channels_last=choose([True, True, False]), **sliding), x, w


@pytest.mark.parametrize("seed", range(32))
def test_any_block_of_any_convolution_is_exact(seed):
    choose = random.Random(seed).choice
    g, feeds = checks.build(*random_convolution(choose))
    with choosing(any_halo(choose)):
        chip = choose(CHIPS) if checks.TARGET == "gfx942" else checks.TARGET
        _, (got,) = checks.compile_and_run(g, feeds, target=chip)
    checks.assert_close(got, *checks.interpret(g, feeds), 0)


def test_the_images_and_their_sizes_may_change():
    dims = [sw.Dim(name, 1, 40) for name in "nhw"]
    w, layer = small_integers((32, 3, 3, 32), "f16", seed=1), convolution(padding=1)
    g = sw.Graph()
    g.output("y", layer(g, g.input("x0", (*dims, 32), "f16"), g.constant(w)))
    with choosing(lambda ranked: next(x for x in ranked if kind(x) == "halo")):
        program = sw.compile(g, target=checks.TARGET)
    for shape in (1, 1, 1, 32), (3, 5, 17, 32), (2, 21, 8, 32):
        x = small_integers(shape, "f16")
        (got,) = program.run({"x0": x}, device=checks.DEVICE).values()
        checks.assert_close(got, *checks.interpret(*checks.build(layer, x, w)), 0)


@pytest.mark.parametrize("chip", ["gfx942", "gfx1100"])
def test_few_filters_load_less_than_a_third_of_what_an_implicit_gemm_would(chip):
    shapes = (1, 256, 256, 128), (32, 3, 3, 128)
    g, _ = checks.build(convolution(padding=1), *(np.zeros(shape, np.float16) for shape in shapes))

    def loads_for_a_product():
        (kernel,) = report(g, chip)
        counts = {name: sum(each.values()) for name, each in by_kind(kernel.main_loop).items()}
        return counts["global load"] / counts["matrix"]

    with choosing(lambda ranked: next(x for x in ranked if kind(x) == "registers")):
        implicit = loads_for_a_product()
    assert loads_for_a_product() < implicit / 3
