"""Programs whose sizes change, with GPU arrays on the double."""

import contextlib
import functools
import weakref
from unittest import mock

import numpy as np
import pytest

import stridewise as sw
from hip_double.arrays import ForeignArray, ForeignStream, read
from hip_double.harness import under_double
from runtime import plans
from stridewise.runtime import conversions
from stridewise.runtime.gpu import GpuDevice
from stridewise.runtime.program import plan_of

N, M = sw.Dim("n", 0, 1 << 20, usual=16), sw.Dim("m", 1, 64)


@functools.cache
def compiled(n=N, m=M):
    """Its two launches pass a tensor through the arena."""
    g = sw.Graph()
    x = g.input("x", (n, m), "i32")
    g.output("y", g.cumsum(g.cumsum(x, 1), 0))
    return plan_of(sw.compile(g, target="gfx942"))


def sample(n, m):
    return np.random.default_rng([n, m]).integers(-99, 99, (n, m), np.int32)


def expected(x):
    return x.cumsum(1).cumsum(0)


@contextlib.contextmanager
def watching_memory():
    """Gives the blocks that we have allocated and not freed."""
    live, allocate = weakref.WeakSet(), GpuDevice.allocate

    def watched(device, nbytes):
        live.add(memory := allocate(device, nbytes))
        return memory

    with mock.patch.object(GpuDevice, "allocate", watched):
        yield lambda: sum(memory.nbytes for memory in live)


@under_double
def test_runs_in_flight_on_several_streams_survive_growth(double):
    program, streams = sw.Program(compiled()), [ForeignStream(), ForeignStream()]
    arrays = [sample(*shape) for shape in ((3, 5), (40, 7), (2, 1), (0, 3), (300, 64), (41, 7), (1, 64))]
    results = [program.run({"x": ForeignArray(x)}, stream=streams[n % 2])["y"] for n, x in enumerate(arrays)]
    for x, y in zip(arrays, results):
        assert (y.shape, y.strides) == (x.shape, (x.shape[1], 1))
        np.testing.assert_array_equal(read(y), expected(x))


@under_double
def test_only_sizes_that_recur_get_graphs(double):
    program, whole = sw.Program(compiled()), ForeignArray(x := sample(40, 8))

    def run(n):
        y = program.run({"x": whole.view(plans.spec((n, 8), dtype="i32"))})["y"]
        np.testing.assert_array_equal(read(y), expected(x[:n]))

    for n in range(40, 30, -1):
        run(n)
    assert "hipGraphInstantiateWithFlags" not in double.calls
    double.calls.clear()
    for n in (33, 38) * 3:
        run(n)
    assert (double.calls.count("hipGraphInstantiateWithFlags"), double.calls.count("hipGraphLaunch")) == (
        2,
        6,
    )
    assert "hipMalloc" not in double.calls


@under_double
def test_memory_follows_the_largest_size_that_has_run(double):
    with watching_memory() as held:
        fixed = sw.Program(compiled(500, 64))
        fixed.run({"x": sample(500, 64)})
        alone = held()
        del fixed
        program = sw.Program(compiled())
        program.run({"x": sample(399, 64)})
        double.calls.clear()
        for n in (*range(400, 501, 4), 7, 450):
            program.run({"x": sample(n, 64)})
        assert alone <= held() <= 1.25 * alone
    # The input, the arena and the result each grow twice. Waiting for the GPU before a free allocates too.
    assert double.calls.count("hipMalloc") == 3 * 2 * 2


@under_double
def test_small_results_that_are_kept_do_not_each_keep_a_large_buffer(double):
    program, large, small = sw.Program(compiled()), ForeignArray(sample(200, 64)), ForeignArray(sample(1, 4))
    with watching_memory() as held:
        kept = []
        for _ in range(12):
            program.run({"x": large})
            kept.append(program.run({"x": small})["y"])
        assert held() < 5 * 200 * 64 * 4
    np.testing.assert_array_equal([read(y) for y in kept], [expected(sample(1, 4))] * 12)


@under_double
def test_out_has_the_sizes_of_the_run(double):
    program = sw.Program(compiled())
    for shape in (5, 3), (0, 4), (9, 16):
        x, y = ForeignArray(sample(*shape)), ForeignArray(np.zeros(shape, np.int32))
        double.calls.clear()
        assert program.run({"x": x}, out={"y": y})["y"] is y
        assert not [name for name in double.calls if "Memcpy" in name]
        np.testing.assert_array_equal(read(y), expected(sample(*shape)))
    with pytest.raises(sw.Error, match=r'out\["y"\] is i32\[9, 16\]; pass an array of i32\[2, 16\]'):
        program.run({"x": ForeignArray(sample(2, 16))}, out={"y": y})
    with pytest.raises(sw.Error, match=r'"m" has the range 1..64, but input "x" .* axis 1 it is 65'):
        program.run({"x": ForeignArray(sample(2, 65))})


@pytest.mark.parametrize("shape", [(7, 5), (0, 5)])
@under_double
def test_a_bound_program_keeps_its_sizes_while_others_run(double, shape):
    program, x = sw.Program(compiled()), ForeignArray(sample(*shape))
    with program.bind({"x": x}) as bound:
        for n in (1, 90):
            program.run({"x": sample(n, 9)})
            x.write(sample(*shape) * n)
            np.testing.assert_array_equal(read(bound.run()["y"]), expected(sample(*shape) * n))


SHAPES = (6, 5), (1, 7), (33, 2), (9, 64), (0, 3)
INPUTS = {
    "transposed": lambda n, m: (sample(m, n).T, 0),
    "sliced and misaligned": lambda n, m: (sample(n, m + n)[:, :m], 4 + n % 3 * 4),
    "reversed": lambda n, m: (sample(n, 2 * m)[::-1, ::-2], 0),
    "broadcast": lambda n, m: (np.broadcast_to(sample(1, m), (n, m)), 0),
    "i64": lambda n, m: (sample(n, m).astype(np.int64), 0),
}


@contextlib.contextmanager
def compiling_one_copy():
    with mock.patch.object(conversions, "compile_copy", wraps=conversions.compile_copy) as compile_copy:
        yield
    assert compile_copy.call_count == 1


@pytest.mark.parametrize("name", INPUTS)
@under_double
def test_one_kernel_converts_an_input_at_all_sizes(double, name):
    program = sw.Program(compiled())
    with compiling_one_copy():
        for shape in SHAPES:
            x, misalign = INPUTS[name](*shape)
            y = program.run({"x": ForeignArray(x, misalign=misalign)})["y"]
            np.testing.assert_array_equal(read(y), expected(x))


@under_double
def test_values_that_would_change_are_refused_at_any_size(double):
    x = sample(37, 5).astype(np.int64)
    x[-1, -1] = 1 << 31
    with pytest.raises(sw.Error, match=r'input "x".*would change'):
        sw.Program(compiled()).run({"x": ForeignArray(x)})


@pytest.mark.parametrize("offset", [0, 1])
@under_double
def test_one_kernel_writes_out_at_all_sizes_and_leaves_its_gaps(double, offset):
    program = sw.Program(compiled())
    with compiling_one_copy():
        for n, m in SHAPES[:3]:
            want = np.full((m, n + 3), 7, np.int32)
            whole = ForeignArray(want.copy())
            out = whole.view(plans.spec((n, m), (1, n + 3), "i32"), offset)
            program.run({"x": ForeignArray(sample(n, m))}, out={"y": out})
            want[:, offset : offset + n] = expected(sample(n, m)).T
            np.testing.assert_array_equal(read(whole), want)
