"""The CUDA runtime on a real GPU, with NumPy arrays."""

import concurrent.futures
import dataclasses

import numpy as np
import pytest

from runtime import plans
from runtime.cuda_gpu import TARGET, needs_cuda
from stridewise.errors import Error
from stridewise.runtime import devices
from stridewise.runtime.program import Program, load

pytestmark = [needs_cuda, pytest.mark.filterwarnings("error::RuntimeWarning")]


def test_detects_the_chip(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_DEVICE", "cuda")
    assert devices.detect_target().startswith("sm_")


def test_launches_then_replays_a_saved_program(tmp_path):
    Program(plans.affine(target=TARGET)).save(tmp_path / "affine.swx")
    program = load(tmp_path / "affine.swx")
    for seed in range(4):
        plans.check_run(program, seed, device="cuda")


def test_views_and_out():
    x = plans.sample()
    wanted = plans.expected_views(x)
    np.testing.assert_equal(Program(plans.views(TARGET)).run({"x": x}, out={"y": x}, device="cuda"), wanted)


def test_a_bound_program_follows_its_inputs():
    x = plans.sample()
    with Program(plans.affine(target=TARGET)).bind({"x": x}, device="cuda") as bound:
        for seed in range(3):
            x[...] = plans.sample(seed)
            np.testing.assert_array_equal(bound.run()["y"], plans.expected(x))


def test_a_kernel_may_ask_for_more_than_48_kib_of_shared_memory():
    plan = plans.affine(target=TARGET)
    launches = tuple(dataclasses.replace(launch, dynamic_shared_bytes=65536) for launch in plan.launches)
    plans.check_run(Program(dataclasses.replace(plan, launches=launches)), device="cuda")


def test_threads_run_bind_and_free_at_once():
    shared = Program(plans.affine(target=TARGET))

    def work(seed):
        plans.check_run(shared, seed, device="cuda")
        with Program(plans.affine(target=TARGET)).bind({"x": plans.sample(seed)}, device="cuda") as bound:
            np.testing.assert_array_equal(bound.run()["y"], plans.expected(plans.sample(seed)))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(24)))


def test_a_dropped_program_frees_its_arena():
    # Together these are more than any GPU holds.
    plan = dataclasses.replace(plans.affine(target=TARGET), arena_bytes=2**31)
    for _ in range(160):
        plans.check_run(Program(plan), device="cuda")


def test_failures_are_errors_and_leave_the_gpu_usable():
    plan = plans.affine(target=TARGET)
    too_wide = dataclasses.replace(plan.launches[0], block=(2048, 1, 1))
    for change, message in [
        ({"code_object": plan.code_object + b"nonsense"}, r"(?s)INVALID_PTX.*line"),
        ({"code_object": b".target sm_999\n"}, "compiled for .* but cuda:0 is a sm_"),
        ({"launches": (too_wide,)}, 'cannot launch kernel "add"'),
        ({"arena_bytes": 2**42}, "cannot allocate.*OUT_OF_MEMORY"),
    ]:
        with pytest.raises(Error, match=message):
            Program(dataclasses.replace(plan, **change)).bind({"x": plans.sample()}, device="cuda")
    with pytest.raises(Error, match="there is no GPU 99"):
        plans.check_run(Program(plan), device="cuda:99")
    plans.check_run(Program(plan), device="cuda")
