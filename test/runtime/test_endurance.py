"""A long-running service: many runs, many loads, and many threads and streams."""

import concurrent.futures
import gc
import sys
import tempfile
from pathlib import Path

import numpy as np

import stridewise as sw
from hip_double.arrays import ForeignArray, ForeignStream, read
from hip_double.harness import under_double
from runtime import plans


def footprint():
    """Python's objects, resident KiB, mappings and open files."""
    # What a finalizer lets go waits for the next pass.
    while gc.collect():
        pass
    # It holds on to a few thousand names.
    sys._clear_type_cache()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    mappings = len(Path("/proc/self/maps").read_text().splitlines())
    open_files = len(list(Path("/proc/self/fd").iterdir()))
    return np.array([sys.getallocatedblocks(), resident_pages * 4, mappings, open_files])


def assert_no_growth(step, count):
    """One object a step, or 4 MiB in all, would show."""
    for _ in range(count // 10):
        step()
    before = footprint()
    for _ in range(count):
        step()
    growth = footprint() - before  # Before np.testing is imported, which would count.
    np.testing.assert_array_less(growth, [count // 2, 4096, 20, 1])


def test_runs_and_loads_on_the_simulator(tmp_path):
    program, inputs = sw.Program(plans.affine()), {"x": plans.sample()}
    assert_no_growth(lambda: program.run(inputs, device="sim"), 10_000)
    program.save(tmp_path / "affine.swx")
    assert_no_growth(lambda: sw.load(tmp_path / "affine.swx").run(inputs, device="sim"), 200)


@under_double
def test_runs_and_loads_through_hip(double):
    program, inputs = sw.Program(plans.affine()), {"x": ForeignArray(plans.sample())}
    live = []

    def run(program):
        read(program.run(inputs)["y"])
        double.calls.clear()
        live[:] = [max([*live, sum(double.live().values())])]

    assert_no_growth(lambda: run(program), 10_000)
    with tempfile.TemporaryDirectory() as folder:
        program.save(f"{folder}/affine.swx")
        assert_no_growth(lambda: run(sw.load(f"{folder}/affine.swx")), 200)
    assert live[0] < 30


@under_double
def test_threads_share_a_program_each_on_its_own_stream(double):
    program = sw.Program(plans.affine())

    def work(seed):
        stream = ForeignStream()
        samples = [plans.sample(10 * seed + n) for n in range(10)]
        arrays = [ForeignArray(x, stream=stream.cuda_stream) for x in samples]
        results = [program.run({"x": array}, stream=stream)["y"] for array in arrays]
        for x, y in zip(samples, results):
            np.testing.assert_array_equal(read(y, stream.cuda_stream), plans.expected(x))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))
