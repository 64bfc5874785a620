"""Any number of stages, with every stager and multiplier. In the simulator, a missing barrier is a race."""

from dataclasses import replace

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import normal, small_integers
from helpers.reports import report
from helpers.schedules import choosing, kind
from stridewise.codegen.templates.mainloop.loop import Tiling
from stridewise.targets.chips import find_target
from stridewise.tools.report.assembly import by_kind


def linear(g, a, b):
    return a @ g.transpose(b)


def convolution(g, x, w):
    return g.conv(g.transpose(x, (0, 3, 1, 2)), g.transpose(w, (0, 3, 1, 2)), padding=1)


def attention(g, q, k, v):
    return g.softmax(q @ g.transpose(k) / 8) @ v


def tensors(make, *shapes):
    return [make(shape, "f16", seed) for seed, shape in enumerate(shapes)]


# Each takes six steps, and ends inside a tile along every axis that it can.
PROBLEMS = {
    linear: (tensors(small_integers, (70, 328), (96, 328)), 0),
    convolution: (tensors(small_integers, (1, 7, 9, 40), (35, 3, 3, 40)), 0),
    attention: (tensors(normal, (70, 40), (330, 40), (330, 24)), 6e-3),
}


def check(problem, chip, device, **fields):
    def pick(ranked):
        tiling = ranked[0] if problem is attention else Tiling(64, 32, 4, 1)
        return replace(tiling, **fields)

    arrays, tolerance = PROBLEMS[problem]
    g, feeds = checks.build(problem, *arrays)
    with choosing(pick):
        (got,) = sw.compile(g, target=chip).run(feeds, device=device).values()
    checks.assert_close(got, *checks.interpret(g, feeds), tolerance)


@pytest.mark.parametrize(("chip", "stages"), [("gfx942", 2), ("gfx90a", 3), ("gfx1100", 2), ("gfx1201", 4)])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_several_stages_through_registers(problem, chip, stages):
    check(problem, chip, "sim:check", stages=stages)


@pytest.mark.parametrize(
    "fields", [{"stages": 7}, {"stages": 2, "k_tiles": 2}, {"stages": 2, "loads_early": False}], ids=str
)
def test_stages_with_the_other_fields(fields):
    check(linear, "gfx950", "sim:check", **fields)


@pytest.mark.parametrize(("problem", "stages"), [(linear, 1), (linear, 2), (convolution, 3), (attention, 2)])
def test_loads_straight_into_lds(problem, stages):
    check(problem, "gfx950", "sim:check", stager="async", stages=stages)


def test_async_copies_give_the_zeros_of_a_padded_factor():
    arrays = tensors(small_integers, (70, 200), (96, 216))
    g, feeds = checks.build(lambda g, a, b: linear(g, g.pad(a, ((3, 0), (8, 8))), b), *arrays)
    with choosing(lambda ranked: next(x for x in ranked if kind(x) == "async")):
        (got,) = sw.compile(g, target="gfx950").run(feeds, device="sim:check").values()
        (kernel,) = report(g, "gfx950")
    checks.assert_close(got, *checks.interpret(g, feeds), 0)
    assert "LDS write" not in by_kind(kernel.main_loop) and "load to LDS" in by_kind(kernel.main_loop)


@pytest.mark.parametrize("stages", [1, 2, 4, 6])
@pytest.mark.parametrize("multiplier", ["wave", "warpgroup"])
@pytest.mark.parametrize(
    ("problem", "stager"),
    [*((x, stager) for x in PROBLEMS for stager in ("registers", "async")), (linear, "tma")],
)
def test_every_stager_with_every_multiplier(problem, stager, multiplier, stages):
    target = find_target(checks.TARGET)
    if not target.async_copy or (not target.tma and (stager == "tma" or multiplier == "warpgroup")):
        pytest.skip(f"{target.name} lacks these instructions")
    check(
        problem, target.name, checks.DEVICE, stager=stager, multiplier=multiplier, stages=stages, columns=64
    )


def test_a_second_stage_saves_a_barrier_in_each_step():
    g, _ = checks.build(linear, *[np.zeros((512, 512), np.float16)] * 2)
    for stages, barriers in ((1, 2), (2, 1)):
        with choosing(
            lambda ranked, stages=stages: next(x for x in ranked if x == Tiling(64, 64, 2, 2, 1, stages))
        ):
            (kernel,) = report(g, "gfx942")
        assert by_kind(kernel.main_loop)["barrier"] == {"s_barrier": barriers}
        assert kernel.resources.lds_bytes == stages * (16 << 10)


def test_ampere_can_feed_mma_sync_by_async_copies():
    g, _ = checks.build(linear, *PROBLEMS[linear][0])
    with choosing(lambda ranked: next(x for x in ranked if kind(x) == "async" and x.stages == 3)):
        code = sw.compile(g, target="sm_80").code_object
    assert b"cp.async.wait_group 1" in code and b"mma.sync" in code and b"st.shared" not in code
