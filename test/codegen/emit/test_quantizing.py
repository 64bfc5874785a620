"""A chip's own conversions give the codes that clipping, rounding and casting do."""

import numpy as np
import pytest

from helpers import checks
from helpers.reports import assemblies
from stridewise.support import dtypes

CHIPS = ["gfx942", "gfx950", "gfx1201", "gfx1100"] if checks.TARGET == "gfx942" else [checks.TARGET]
HAS_AN_INSTRUCTION = {"f8e4m3fn": CHIPS[:3], "f8e4m3fnuz": ["gfx942"]}


def awkward(codes, count):
    """Each code, each tie, their neighbours in f32, and what lies beyond."""
    ordered = np.unique(codes[np.isfinite(codes)])
    points = np.float32([*ordered, *(ordered[1:] + ordered[:-1]) / 2, 1e-30, 1e-42, 464, 500, 1e30])
    near = np.float32(
        [*points, *np.nextafter(points, np.inf), *np.nextafter(points, -np.inf), np.inf, np.nan]
    )
    return np.resize(np.concatenate([near, -near]), count)


def assert_same_codes(function, x, chip):
    g, feeds = checks.build(function, x)
    _, (got,) = checks.compile_and_run(g, feeds, target=chip)
    (want,) = checks.interpret(g, feeds)
    np.testing.assert_array_equal(got.astype("f"), want.astype("f"))
    is_number = ~np.isnan(x)
    np.testing.assert_array_equal(got.view(np.uint8)[is_number], want.view(np.uint8)[is_number])
    return g


@pytest.mark.parametrize("count", [4096, 4098, 4099])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", HAS_AN_INSTRUCTION)
def test_fp8(name, chip, count):
    dtype = dtypes.BY_NAME[name]
    x, limit = (
        awkward(np.arange(256, dtype=np.uint8).view(dtype).astype("f"), count),
        dtypes.largest_finite(dtype),
    )
    g = assert_same_codes(lambda g, x: g.cast(g.minimum(g.maximum(x, -limit), limit), dtype), x, chip)
    if chip.startswith("gfx"):
        assert ("v_cvt_pk_fp8_f32" in assemblies(g, chip)[0]) == (chip in HAS_AN_INSTRUCTION[name])


@pytest.mark.parametrize(
    "steps",
    [lambda g, x: g.rint(x), lambda g, x: g.rint(x) + 7, lambda g, x: g.rint(x) + 0.75, lambda g, x: x],
    ids=["rounded", "with a zero point", "not whole", "truncated"],
)
@pytest.mark.parametrize("name", ["i8", "u8"])
def test_bytes(name, steps):
    least, most = dtypes.integer_range(dtypes.BY_NAME[name])
    x = awkward(np.arange(-140, 270, dtype="f"), 5120)
    assert_same_codes(
        lambda g, x: g.cast(g.minimum(g.maximum(steps(g, x), least), most), name), x, checks.TARGET
    )
