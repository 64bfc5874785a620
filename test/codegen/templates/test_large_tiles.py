"""The interleaved main loop: its results, its need for every wait, and what its machine code costs."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import small_integers
from helpers.reports import report
from helpers.schedules import choosing
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.targets.amdgpu import AmdGpu
from stridewise.targets.chips import TARGETS
from stridewise.tools.report.assembly import by_kind


def product(g, a, b):
    return a @ b


def convolution(g, x, w):
    result = g.conv(g.transpose(x, (0, 3, 1, 2)), g.transpose(w, (0, 3, 1, 2)), padding=1)
    return g.contiguous(g.transpose(result, (0, 2, 3, 1)))


def operands(layouts, rows, columns, depth, dtype="f16"):
    """`layouts` says for each whether it is row-major, "C", or column-major, "F"."""
    shapes = (rows, depth), (depth, columns)
    return [np.asarray(small_integers(x, dtype, seed), order=layouts[seed]) for seed, x in enumerate(shapes)]


def offered(tiling):
    return choosing(lambda ranked: ranked[ranked.index(tiling)])


def check(chip, tiling, function, arrays, device="sim:check"):
    g, feeds = checks.build(function, *arrays)
    with offered(tiling):
        (got,) = sw.compile(g, target=chip).run(feeds, device=device).values()
    checks.assert_close(got, *checks.interpret(g, feeds), 0)


def copied(*shape, stages=2):
    return Tiling(*shape, stages=stages, stager="async")


@pytest.mark.parametrize(
    ("chip", "tiling", "layouts", "dtype"),
    [
        ("gfx942", Tiling(256, 256, 2, 4), "CF", "f16"),
        ("gfx942", Tiling(128, 128, 2, 2, stages=2), "FC", "bf16"),
        ("gfx950", copied(256, 256, 2, 4), "CF", "bf16"),
        ("gfx950", copied(256, 192, 4, 2), "FC", "f16"),
        ("gfx1100", Tiling(256, 128, 8, 2), "CC", "f16"),
        ("gfx1201", Tiling(256, 256, 4, 4), "CF", "f16"),
    ],
)
def test_products_that_end_inside_a_tile_along_every_axis(chip, tiling, layouts, dtype):
    check(chip, tiling, product, operands(layouts, 264, 136, 264, dtype))


@pytest.mark.parametrize(
    ("chip", "tiling"), [("gfx942", Tiling(384, 128, 4, 2)), ("gfx950", copied(512, 128, 4, 2))]
)
def test_a_convolution_s_padding_comes_from_the_bounds_check(chip, tiling):
    arrays = small_integers((2, 13, 11, 24), "f16"), small_integers((70, 3, 3, 24), "f16", 1)
    check(chip, tiling, convolution, arrays)


@pytest.mark.parametrize("layouts", ["CF", "FC"])
@pytest.mark.parametrize("stages", [2, 3])
def test_nvidia_s_copies(stages, layouts):
    if checks.TARGET != "sm_80":
        pytest.skip("it needs --target sm_80")
    check(
        "sm_80",
        copied(128, 128, 2, 2, stages=stages),
        product,
        operands(layouts, 264, 136, 392),
        checks.DEVICE,
    )


@pytest.mark.parametrize(
    ("chip", "tiling"), [("gfx942", Tiling(128, 128, 2, 2)), ("gfx950", copied(128, 128, 2, 2))]
)
def test_sizes_that_change_down_to_nothing(chip, tiling):
    g, rows, depth = sw.Graph(), sw.Dim("rows", 0, 200), sw.Dim("depth", 0, 400, multiple_of=8)
    g.output("y", g.input("a", (rows, depth), "f16") @ g.transpose(g.input("b", (72, depth), "f16")))
    with offered(tiling):
        program = sw.compile(g, target=chip)
    for m, k in [(130, 264), (1, 8), (5, 0), (0, 64)]:
        a, b = small_integers((m, k), "f16"), small_integers((72, k), "f16", 1)
        got = program.run({"a": a, "b": b}, device="sim:check")["y"]
        np.testing.assert_array_equal(got, a.astype(np.float32) @ b.T.astype(np.float32))


def without(number, emit, calls):
    """Leaves one call out."""
    return lambda *arguments: None if next(calls) == number else emit(*arguments)


@pytest.mark.parametrize(
    ("chip", "tiling", "waits"),
    [
        ("gfx942", Tiling(128, 128, 2, 2), 2),
        ("gfx942", Tiling(128, 128, 2, 2, stages=2), 1),
        ("gfx950", copied(128, 128, 2, 2), 2),
        ("gfx950", copied(32, 32, 2, 2), 2),
    ],
)
def test_the_loop_needs_every_one_of_its_waits_and_barriers(chip, tiling, waits):
    arrays = operands("CF", 72, 72, 256)
    with offered(tiling):
        (kernel,) = report(checks.build(product, *arrays)[0], chip)
    assert kernel.main_loop["s_barrier"] + (tiling.stager == "async") == waits
    for number in range(waits):
        calls, target = itertools.count(), TARGETS[chip]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(AmdGpu, "barrier", without(number, AmdGpu.barrier, calls))
            if copier := target.async_copy:
                copier = replace(copier, wait_group=without(number, copier.wait_group, calls))
                patch.setitem(TARGETS, chip, replace(target, async_copy=copier))
            with pytest.raises(sw.Error, match=r"race|has waited"):
                check(chip, tiling, product, arrays)


def large(problem, dtype):
    """A product with the layouts that `problem` spells, or a convolution with that many channels."""
    if isinstance(problem, str):
        return checks.build(product, *(np.empty((4096, 4096), dtype, order) for order in problem))[0]
    shapes = (32, 56, 56, problem), (problem, 3, 3, problem)
    return checks.build(convolution, *(np.empty(shape, dtype) for shape in shapes))[0]


@pytest.mark.parametrize(
    ("chip", "problem", "dtype"),
    [
        ("gfx942", "CF", "bf16"),
        ("gfx942", 128, "f16"),
        ("gfx950", "CF", "f16"),
        ("gfx950", "CC", "bf16"),
        ("gfx950", 128, "bf16"),
    ],
)
def test_large_problems_keep_lds_well_under_the_matrix_time(chip, problem, dtype):
    (kernel,) = report(large(problem, small_integers(1, dtype).dtype), chip, count_accesses=True)
    assert kernel.times.lds_ratio <= 0.7 and kernel.times.vector_ratio <= 0.3
    assert kernel.accesses.lds_accesses > 0 and kernel.accesses.bank_conflicts == 0
    assert (kernel.resources.spills, kernel.resources.scratch_bytes) == (0, 0)
    kinds = by_kind(kernel.main_loop)
    assert all(name.startswith("buffer_") for name in kinds.get("global load", ()))
    if chip == "gfx950":
        assert "load to LDS" in kinds and "LDS write" not in kinds
