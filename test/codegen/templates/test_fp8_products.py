"""Products of fp8 are exact in either format, whichever one the chip's instruction reads."""

import random

import numpy as np
import pytest

from helpers import checks
from helpers.checks import small_integers
from helpers.reports import assemblies, report
from helpers.schedules import choosing, kind
from stridewise.support import dtypes

FORMATS = ["f8e4m3fn", "f8e4m3fnuz"]
NATIVE = {"gfx942": FORMATS, "gfx950": FORMATS[:1], "gfx1201": FORMATS[:1], "gfx1100": [], "gfx90a": []}


def linear(g, a, b):
    return (g.cast(a, "f32") * 0.5) @ g.transpose(g.cast(b, "f32") * 4)


def assert_exact(function, *arrays, chip):
    g, feeds = checks.build(function, *arrays)
    _, (got,) = checks.compile_and_run(g, feeds, target=chip if checks.TARGET == "gfx942" else checks.TARGET)
    np.testing.assert_array_equal(got, *checks.interpret(g, feeds))


@pytest.mark.parametrize("chip", NATIVE)
@pytest.mark.parametrize("name", FORMATS)
def test_every_code_times_every_other(name, chip):
    """Subnormals, -0, the largest numbers and NaN are where the formats differ by more than their bias."""
    a, b = np.zeros((2, 256, 64), np.uint8)
    a[:, 37] = b[:, 37] = np.arange(256)
    arrays = [x.view(dtypes.BY_NAME[name]) for x in (a, b)]
    assert_exact(linear, *arrays, chip=chip)
    (code,) = assemblies(checks.build(linear, *arrays)[0], chip)
    assert ("_fp8_fp8" in code or "_f8f6f4" in code) == (name in NATIVE[chip])


@pytest.mark.parametrize("seed", range(30))
def test_any_schedule(seed):
    choose = random.Random(seed).choice
    name, depth = choose(FORMATS), choose([7, 48, 160, 1040])
    if seed % 3:
        shapes, function = [(choose([1, 3, 70, 300]), depth), (choose([5, 64, 264]), depth)], linear
    else:
        shapes = (2, 9, 11, channels := choose([3, 32, 80])), (choose([4, 40]), 3, 3, channels)

        def function(g, x, w):
            return g.conv(*(g.transpose(g.cast(t, "f32"), (0, 3, 1, 2)) for t in (x, w)), padding=1)

    arrays = [small_integers(shape, name, n) for n, shape in enumerate(shapes)]

    def pick(ranked):
        wanted = choose(sorted(set(map(kind, ranked))))
        return choose([x for x in ranked if kind(x) == wanted])

    with choosing(pick):
        assert_exact(function, *arrays, chip=choose([*NATIVE, "gfx942", "gfx1030"]))


def test_a_zero_point_or_two_formats_leave_a_float_product():
    a, b = small_integers((32, 64), FORMATS[0]), small_integers((32, 64), FORMATS[1], 1)
    assert_exact(linear, a, b, chip="gfx942")
    assert_exact(lambda g, a, b: (g.cast(a, "f32") - 1) @ g.transpose(g.cast(b, "f32")), a, a, chip="gfx942")


@pytest.mark.parametrize("chip", ["gfx942", "gfx950", "gfx1201"])
def test_a_large_product_keeps_the_matrix_cores_busier_than_lds(chip):
    x = np.zeros((4096, 4096), dtypes.BY_NAME["f8e4m3fnuz" if chip == "gfx942" else "f8e4m3fn"])
    (kernel,) = report(checks.build(linear, x, x)[0], chip)
    assert kernel.times.lds_ratio < 1 and not kernel.resources.spills
