"""The main loops of large attentions on AMD: what their machine code costs, and that they need every wait."""

import dataclasses
import itertools

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import normal
from helpers.reports import report
from helpers.schedules import choosing
from stridewise.codegen.emit.builder import KernelBuilder
from stridewise.passes import split_attention
from stridewise.targets.chips import TARGETS
from stridewise.tools.report.assembly import by_kind


def large(head, dtype, causal):
    g = sw.Graph()
    g.output("y", g.attention(*(g.input(x, (8, 16, 512, head), dtype) for x in "qkv"), causal=causal))
    return g


def count(kernel, kind):
    return sum(by_kind(kernel.main_loop).get(kind, {}).values())


@pytest.fixture
def large_tiles(monkeypatch):
    """Small problems get the schedules of those that fill the chip."""
    monkeypatch.setattr(split_attention, "_MOST_PIECES", 1)
    with choosing(lambda ranked: ranked[0]):
        yield


def run(chip, function, *arrays):
    g, feeds = checks.build(function, *arrays)
    (got,) = sw.compile(g, target=chip).run(feeds, device="sim:check").values()
    return got, *checks.interpret(g, feeds)


def causal(g, q, k, v):
    return g.attention(q, k, v, causal=True)


@pytest.mark.parametrize(
    ("head", "dtype", "is_causal"),
    [(64, "f16", False), (80, "bf16", True), (128, "f16", True)],
)
@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_cdna_waits_for_neither_lds_nor_the_softmax(chip, head, dtype, is_causal):
    (kernel,) = report(large(head, dtype, is_causal), chip, count_accesses=True)
    scores = kernel.main_loop["v_exp_f32_e32"]
    # Each lane's share of 32 queries by 64 keys.
    assert scores == 32
    assert kernel.times.lds_ratio <= 0.8
    assert count(kernel, "vector") <= 6 * scores
    assert kernel.occupancy >= 2 and kernel.resources.spills == 0
    assert count(kernel, "shuffle") == 0
    assert kernel.accesses.bank_conflicts == 0 < kernel.accesses.lds_accesses
    if chip == "gfx950":
        assert kernel.main_loop["ds_read_b64_tr_b16"] > 0 == count(kernel, "LDS write")


def test_rdna3_keeps_its_weights_in_registers():
    (kernel,) = report(large(128, "f16", True), "gfx1100")
    assert (count(kernel, "barrier"), count(kernel, "matrix"), kernel.resources.spills) == (2, 64, 0)
    assert kernel.main_loop["v_permlanex16_b32"] == 16


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_a_causal_mask_saves_nearly_half_of_the_products(chip, large_tiles):
    """Each tile of values has a NaN in a column of its own, which reaches all that multiply the tile."""
    q, k, v = (np.zeros((1, 1, 2048, 64), np.float16) for _ in range(3))
    tiles = np.arange(2048 // 64)
    v[0, 0, 64 * tiles, tiles] = np.nan
    g, feeds = checks.build(causal, q, k, v)
    (got,) = sw.compile(g, target=chip).run(feeds, device="sim").values()
    assert 0.5 < np.isnan(got[..., tiles]).mean() <= 0.55


@pytest.mark.parametrize(
    ("chip", "dtype", "tolerance"),
    [("gfx942", "bf16", 5e-2), ("gfx950", "f16", 6e-3), ("gfx1100", "bf16", 5e-2), ("gfx1201", "f32", 2e-5)],
)
def test_rows_whose_references_move_apart(chip, dtype, tolerance, large_tiles):
    """In one wave, scores rise, fall, are huge, start late or hold a NaN."""
    q, k, v = (normal((1, 1, length, 40), dtype, seed) for seed, length in enumerate((70, 300, 300)))
    bias = np.zeros((70, 300), np.float32)
    bias[1], bias[2], bias[3, 200:], bias[4] = np.arange(300) / 4, -np.arange(300) / 4, 300, -1e30
    bias[5, :250], bias[6, 130], bias[7, :100] = -np.inf, np.nan, -1e30
    got, want = run(
        chip, lambda g, q, k, v, b: g.attention(q, k, v, b, score=lambda g, s, b: s + b), q, k, v, bias
    )
    assert np.isnan(want.astype(np.float32)).any(-1).sum() == 1
    checks.assert_close(got, want, tolerance)


@pytest.mark.parametrize(
    ("chip", "head", "columns"), [("gfx1100", 7, 33), ("gfx900", 36, 64), ("gfx1030", 128, 90)]
)
def test_outer_products_on_any_layout(chip, head, columns, large_tiles):
    shapes = (75, head), (101, head), (101, columns)
    orders = "FCF" if chip == "gfx900" else "CFC"
    arrays = [np.asarray(normal(x, seed=n), order=orders[n])[None, None] for n, x in enumerate(shapes)]
    checks.assert_close(*run(chip, causal, *arrays))


@pytest.mark.parametrize(
    ("chip", "dtype", "waits"), [("gfx942", "f16", 2), ("gfx950", "f16", 2), ("gfx1100", "f32", 4)]
)
def test_every_barrier_and_wait_is_needed(chip, dtype, waits, monkeypatch):
    arrays = [normal((1, 1, 192, 32), dtype, seed) for seed in range(3)]
    monkeypatch.setattr(split_attention, "_MOST_PIECES", 1)

    def check_without(skipped):
        """Gives how many the kernel has."""
        numbers, target = itertools.count(), TARGETS[chip]

        def unless_skipped(emit):
            return lambda *arguments: next(numbers) == skipped or emit(*arguments)

        with choosing(lambda ranked: ranked[0]), pytest.MonkeyPatch.context() as patch:
            patch.setattr(KernelBuilder, "barrier", unless_skipped(KernelBuilder.barrier))
            if copier := target.async_copy:
                copier = dataclasses.replace(copier, wait_group=unless_skipped(copier.wait_group))
                patch.setitem(TARGETS, chip, dataclasses.replace(target, async_copy=copier))
            checks.assert_close(*run(chip, causal, *arrays), 6e-3)
        return next(numbers)

    assert check_without(None) == waits
    for skipped in range(waits):
        with pytest.raises(sw.Error, match=r"race|before"):
            check_without(skipped)
