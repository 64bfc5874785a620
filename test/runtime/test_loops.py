"""Listing the steps of a plan's loops, and refusing loops that a file gets wrong."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import stridewise as sw
from hip_double.harness import under_double
from stridewise.runtime.plan import Move
from stridewise.runtime.program import plan_of

PATH = Path(__file__).parent / "loops.swx"
FEEDS = {"first": np.zeros(4, np.float32), "x": np.ones((3, 4), np.float32)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first": 2}, "ends after the last launch"),
        ({"moves": ((Move(9, 16, False),),)}, "an argument that its launch lacks"),
        ({"moves": ((Move(0, 1 << 20, False),),)}, "an argument starts outside its buffer"),
        ({"steps": 1 << 40}, "the limit on steps in a run is 262,144"),
    ],
)
def test_a_wrong_loop_is_refused(change, message, tmp_path):
    plan = plan_of(sw.load(PATH))
    sw.Program(dataclasses.replace(plan, loops=(plan.loops[0]._replace(**change),))).save(tmp_path / "m.swx")
    with pytest.raises(sw.Error, match=message):
        sw.load(tmp_path / "m.swx").run(FEEDS, device="sim:check")


@under_double
def test_all_steps_replay_at_each_length(double):
    program = sw.load(PATH)
    for steps in (3, 4, 3, 4, 3, 0):
        results = program.run(FEEDS | {"x": np.ones((steps, 4), np.float32)}, device="hip")
        np.testing.assert_array_equal(results["total"], np.full(4, steps))
        np.testing.assert_array_equal(results["sums"][:, 0], 1 + np.arange(steps))
