"""Pools and direct convolutions, on integer-valued data so that every result is exact."""

import random

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import check, small_integers
from helpers.schedules import choosing
from stridewise.dialects.layout import Layout
from stridewise.support.sizes import Point


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def random_layer(draw):
    """Its function, and the shape of its input."""
    rank = draw.choice([1, 2, 2, 2, 3])
    window = [draw.choice([3, 4, 19, 31] if rank == 1 else [1, 2, 3, 3, 5][: 7 - rank]) for _ in range(rank)]
    dilations = [draw.choice([1, 1, 1, 2]) for _ in window]
    padding = [draw.choice([(0, 0), (taps // 2,) * 2, (taps - 1, 1)]) for taps in window]
    sliding = {
        "strides": [draw.choice([1, 1, 2, 3]) for _ in window],
        "padding": padding,
        "dilations": dilations,
    }
    sides = [8, 9, 14, 16] if rank < 3 else [4, 5, 8]
    space = [max(draw.choice(sides), -(-taps * step // 8) * 8) for taps, step in zip(window, dilations)]
    if draw.random() < 0.3:
        kind, shape = draw.choice(["max", "min", "sum"]), (2, draw.choice([3, 8, 16]), *space)
        return lambda g, x: g.pool(kind, x, window, **sliding), shape
    groups, channels, filters = draw.choice(
        [
            (16, 1, 1),
            (24, 1, 1),
            (6, 1, 1),
            (8, 1, 2),
            (4, 1, 3),
            (4, 4, 4),
            (3, 2, 6),
            (1, 3, 8),
            (1, 64, 3),
            (1, 37, 2),
        ]
    )
    weight = small_integers((groups * filters, channels, *window), "i8", seed=1)
    bias = small_integers((groups * filters, *[1] * rank), "i8", seed=2)

    def layer(g, x):
        return g.conv(x, weight.astype(x.dtype), groups=groups, **sliding) + bias.astype(x.dtype)

    return layer, (2, groups * channels, *space)


def strides_of(shape, is_channels_last):
    return Layout.dense(shape, (0, *range(2, len(shape)), 1) if is_channels_last else None).strides


@pytest.mark.parametrize("seed", range(24))
def test_any_patch_in_any_layout(seed):
    draw = random.Random(seed)
    layer, shape = random_layer(draw)
    x = small_integers(shape, draw.choice(["f16", "f16", "f32", "i32"]))
    x = channels_last(x) if draw.random() < 0.5 else x
    (result,) = checks.interpret(*checks.build(layer, x))
    with choosing(draw.choice):
        check(layer, x, tolerance=0, output_layout={"y0": strides_of(result.shape, draw.random() < 0.5)})


@pytest.mark.parametrize("seed", range(30, 36))
def test_any_patch_when_sizes_change(seed):
    draw, g = random.Random(seed), sw.Graph()
    layer, (_, channels, *space) = random_layer(draw)
    shape = (sw.Dim("n", 0, 3), channels, *space[:-1], sw.Dim("m", space[-1], 99))
    g.output("y", layer(g, g.input("x", shape, "f16", strides_of(shape, is_last := draw.random() < 0.5))))
    with choosing(draw.choice):
        program = sw.compile(g, target=checks.TARGET)
    for batch, extra in ((0, 0), (1, 0), (3, 5), (1, 18)):
        x = small_integers(Point({"n": batch, "m": space[-1] + extra})(shape), "f16")
        feeds = {"x": channels_last(x) if is_last else x}
        checks.assert_close(program.run(feeds, device=checks.DEVICE)["y"], *checks.interpret(g, feeds), 0)


def test_a_changing_number_of_channels():
    g, channels = sw.Graph(), sw.Dim("c", 0, 99, usual=40)
    g.output("y", g.conv(g.input("x", (1, channels, 9), "f32"), g.input("w", (3, channels, 3), "f32")))
    program = sw.compile(g, target=checks.TARGET)
    for count in (0, 1, 37, 64):
        feeds = {"x": small_integers((1, count, 9)), "w": small_integers((3, count, 3), seed=1)}
        checks.assert_close(program.run(feeds, device=checks.DEVICE)["y"], *checks.interpret(g, feeds), 0)


def test_groups_of_a_changing_number_of_channels_that_lie_innermost():
    g, c = sw.Graph(), sw.Dim("c", 0, 64, multiple_of=4)
    x, w = g.input("x", (3, c, 8), "f32", strides=(8 * c, 1, c)), g.input("w", (2, c // 2, 3), "f32")
    g.output("y", g.conv(x, w, groups=2))
    program = sw.compile(g, target=checks.TARGET)
    for count in (4, 28, 64):
        x = channels_last(small_integers((3, count, 8)))
        feeds = {"x": x, "w": small_integers((2, count // 2, 3), seed=1)}
        checks.assert_close(program.run(feeds, device=checks.DEVICE)["y"], *checks.interpret(g, feeds), 0)


@pytest.mark.parametrize(("split", "channels"), [(8, 256), (32, 200), (8, 211)])
def test_threads_that_share_a_patch_divide_its_channels(split, channels):
    weight = small_integers((2, channels, 3, 3), "f16", seed=1)
    x = channels_last(small_integers((1, channels, 5, 7), "f16"))
    # Past the last channel lie the next pixel's and the next filter's first ones.
    x[0, 0, 2, 3], weight[1, 0, 0, 0] = np.nan, np.inf
    with choosing(lambda ranked: next(patch for patch in ranked if patch.split == split)):
        check(lambda g, x: g.conv(x, weight, padding=1), x, tolerance=0, launches=1)


@pytest.mark.parametrize("kind", ["conv", "max", "sum"])
def test_nan_and_infinity_reach_only_the_windows_that_hold_them(kind):
    x, weight = small_integers((1, 16, 9, 16), "f16"), abs(small_integers((16, 4, 3, 3), "f16", seed=1)) + 1
    x[0, 5, 0, 15], x[0, 9, 4, 7] = np.nan, np.inf

    def layer(g, x):
        return (
            g.conv(x, weight, padding=1, groups=4) if kind == "conv" else g.pool(kind, x, (3, 3), padding=1)
        )

    with choosing(lambda ranked: max(ranked, key=lambda patch: np.prod(patch.sides))):
        check(layer, x, tolerance=0)


@pytest.mark.parametrize("kind", ["max", "sum"])
def test_a_large_pool_takes_two_steps_and_rounds_once(kind):
    # Rows add up to odd numbers beyond 2048, which f16 cannot hold.
    x = small_integers((1, 8, 14, 15), "f16") + np.float16(200) * (-1) ** np.arange(14, dtype="f2")[:, None]
    check(lambda g, x: g.pool(kind, x, (12, 13), padding=((5, 6), (6, 2))), x, tolerance=0, launches=2)


@pytest.mark.parametrize(("precision", "innermost"), [(None, 0), ("f16", 1)])
def test_a_weight_is_laid_out_for_the_kernel_that_its_precision_gets(precision, innermost):
    weight, x = small_integers((32, 16, 3, 3), seed=1), small_integers((1, 32, 6, 6))
    program = check(lambda g, x: g.conv(x, weight, groups=2), x, tolerance=0, precision=precision)
    (stored,) = (each.spec for each in program.launches[0].arguments if each.spec.shape == weight.shape)
    assert stored.strides[innermost] == 1


def test_a_direct_convolutions_halves_can_gate_each_other():
    weight = small_integers((16, 3, 3), seed=1)
    check(lambda g, x: (y := g.conv(x, weight))[:, :8] * y[:, 8:], small_integers((2, 3, 20)), tolerance=0)


@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize(
    ("channels", "space", "taps"), [(96, (14, 14), 7), (40, (9, 13), 5), (64, (50,), 31)]
)
def test_a_small_launch_loads_its_whole_window_at_once(channels, space, taps, dtype):
    weight, chosen = small_integers((channels, 1, *[taps] * len(space)), dtype, seed=1), []

    def best(ranked):
        chosen.append(ranked[0])
        return ranked[0]

    with choosing(best):
        x = channels_last(small_integers((1, channels, *space), dtype))
        check(lambda g, x: g.conv(x, weight, padding=taps // 2, groups=channels), x, tolerance=0, launches=1)
    assert chosen[0].unrolled[2:] == weight.shape[2:]
