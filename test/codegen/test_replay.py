"""Updates in place, and plans whose kernels read their size from memory."""

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from hip_double.arrays import ForeignArray, read
from hip_double.harness import under_double
from stridewise import api
from stridewise.codegen.compilation.replay import assemble_for_replay
from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.building.assumptions import stretch
from stridewise.dialects.building.tensor import build
from stridewise.frontends.reader import read_model
from stridewise.passes.pipeline import run_passes
from stridewise.support import code_object, sizes
from stridewise.targets.chips import TARGETS

ROOM = 700


def plan_for(function, arrays, room=ROOM, target=None):
    """Of `function(g, n, *inputs)`, where only an input tells the kernels what n is."""
    n = sw.Dim("n", 0, room - 1)
    g, feeds = checks.build(lambda g, *inputs: function(g, n, *inputs), *arrays)
    g.input("size", (1,), "i32")
    run_passes(module := read_model(g), api.pipeline())
    chip = api.choose_target(target or checks.TARGET)
    plan, constants = assemble_for_replay(modules.main_graph(module), chip, n, "size")
    assert not (constants or plan.dims or any(launch.scalars for launch in plan.launches))
    return plan, feeds


def replayed(function, *arrays):
    plan, feeds = plan_for(function, arrays)
    return lambda n: sw.Program(plan).run(feeds | {"size": np.int32([n])}, device=checks.DEVICE).values()


def appended(g, n, cache, row):
    cache = build(g, ops.Update, cache, row * 2, axis=1, position=n)
    return cache, stretch(g, cache, 1, 0, n + 1)


def test_attention_sees_the_new_row_and_nothing_after_it():
    def function(g, n, q, cache, row):
        cache, keys = appended(g, n, cache, row)
        return g.attention(q, keys, keys), cache

    q, cache, row = (checks.normal((2, rows, 16), seed=rows) for rows in (1, ROOM, 1))
    run = replayed(function, q, cache, row)
    for size in ROOM - 1, 256, 127, 1, 0:
        cache[:, size:] = np.nan
        mixed, after = run(size)
        keys = np.concatenate([cache[:, :size], row * 2], 1)
        weights = np.exp(q @ keys.swapaxes(1, 2) / 4)
        checks.assert_close(mixed, weights / weights.sum(-1, keepdims=True) @ keys)
        np.testing.assert_array_equal(after, np.concatenate([keys, cache[:, size + 1 :]], 1))


@pytest.mark.parametrize("chip", ["gfx942", "gfx1201"])
def test_attention_over_a_long_cache_fills_the_chip(chip):
    def function(g, n, q, keys, values):
        return g.attention(q, *(stretch(g, x, 1, 0, n + 1) for x in (keys, values)))

    arrays = [np.empty(shape, np.float16) for shape in ((32, 1, 64), (4, 8192, 64), (4, 8192, 64))]
    plan, _ = plan_for(function, arrays, 8192, chip)
    assert plan.launches[0].grid[0] >= 0.8 * TARGETS[chip].compute_units
    kernels = code_object.read_metadata(plan.code_object).kernels.values()
    assert not any(each.scratch_bytes or each.vgpr_spills for each in kernels)


def test_kernels_work_out_sizes_grids_and_divisors():
    def function(g, n, x):
        counts = [
            (n - 9) // 4,
            sizes.minimum(n, 40) * n,
            sizes.maximum(300 - n, 7),
            999 // (n + 1),
            sizes.bit_length(n),
        ]
        turned = g.reshape(g.transpose(stretch(g, x, 0, 0, n)), (-1,))
        return g.concat([g.constant(count)[None] for count in counts]), g.sum(g.cumsum(turned))

    x = checks.small_integers((ROOM, 5), "i32")
    run = replayed(function, x)
    for n in 0, 1, 8, 257, ROOM - 1:
        counts, total = run(n)
        assert counts.tolist() == [
            (n - 9) // 4,
            min(n, 40) * n,
            max(300 - n, 7),
            999 // (n + 1),
            n.bit_length(),
        ]
        assert total == x[:n].T.cumsum().sum()


@under_double
def test_a_plain_run_leaves_the_caller_s_array_alone(double):
    cache, row = np.zeros((1, 3, 4), np.float32), np.ones((1, 1, 4), np.float32)
    g, _ = checks.build(lambda g, *inputs: appended(g, 1, *inputs)[0], cache, row)
    program, given = sw.compile(g, target="gfx942"), ForeignArray(cache)
    assert read(program.run({"x0": given, "x1": row})["y0"])[0, :, 0].tolist() == [0, 2, 0]
    assert len(program.launches) == 1 and not read(given).any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda g, x, row: [appended(g, 0, x, row)[0], -x], "can be read only afterwards"),
        (lambda g, x, row: appended(g, 0, -x, row)[0], "only a graph's input"),
        (lambda g, x, row: appended(g, 3, x, row)[0], "do not fit"),
        (lambda g, x, row: build(g, ops.Update, x, x[..., :1], axis=2, position=1), "multiple of 16 bytes"),
    ],
)
def test_the_old_value_must_be_dead_and_the_rows_must_fit(function, message):
    with pytest.raises(sw.Error, match=message):
        sw.compile(checks.build(function, np.zeros((1, 3, 4), "f"), np.ones((1, 1, 4), "f"))[0])
