"""GPU arrays in and out through DLPack, on the double."""

import dataclasses
import weakref

import numpy as np
import pytest

from hip_double.arrays import ForeignArray, ForeignStream, address, call, read
from hip_double.harness import under_double
from runtime import plans
from stridewise.errors import Error
from stridewise.runtime.plan import Buffer, Output, Space
from stridewise.runtime.program import Program

X = plans.sample()
Y = plans.expected(X)


def blank(**options):
    return ForeignArray(np.zeros((8, 8), np.float32), **options)


@under_double
def test_a_run_copies_nothing_and_does_not_wait(double):
    program, x = Program(plans.views()), ForeignArray(X)
    program.run({"x": x})
    double.calls.clear()
    results = program.run({"x": x})
    assert not [name for name in double.calls if "Memcpy" in name or "Synchronize" in name]
    np.testing.assert_equal({name: read(result) for name, result in results.items()}, plans.expected_views(X))
    np.testing.assert_array_equal(np.asarray(results["y"]), Y)
    assert read(results["first_row"]).strides == (0, 4)
    assert address(results["x_t"]) == x.address


@under_double
def test_results_outlive_later_runs_and_the_program(double):
    program = Program(plans.affine())
    results = [program.run({"x": ForeignArray(plans.sample(seed))})["y"] for seed in range(6)]
    capsule_only = results.pop().__dlpack__()
    del program
    np.testing.assert_equal([read(y) for y in results], [plans.expected(plans.sample(s)) for s in range(5)])
    del results
    assert double.live() == {"memory": 1}
    del capsule_only
    assert not double.live()


@under_double
def test_graphs_follow_the_pointers_and_are_bounded(double):
    program = Program(plans.affine())
    arrays = [ForeignArray(plans.sample(seed)) for seed in range(24)]
    for seed in [0, 1, 0, 1, 0, 1, *np.repeat(range(24), 2)]:
        y = read(program.run({"x": arrays[seed]})["y"])
        np.testing.assert_array_equal(y, plans.expected(plans.sample(seed)))
    assert double.calls.count("hipGraphInstantiateWithFlags") == 24
    assert double.live()["executable"] == 16


@under_double
def test_with_new_addresses_in_every_run_the_launches_that_take_none_are_replayed(double):
    inner = [plans.add(plans.SCRATCH, plans.CONSTANT, plans.SCRATCH)] * 5
    first, last = plans.affine().launches
    again = plans.add(plans.SCRATCH, plans.X, plans.SCRATCH)
    program = Program(dataclasses.replace(plans.affine(), launches=(first, *inner, again, *inner, last)))
    arrays, results = [ForeignArray(plans.sample(seed)) for seed in range(8)], []
    # At first only the result moves, and then the input does too.
    order = [0, 0, 0, *range(8)]
    for n, seed in enumerate(order):
        if n == len(order) - 3:
            double.calls.clear()
        results.append(program.run({"x": arrays[seed]})["y"])
    names = "hipGraphInstantiateWithFlags", "hipGraphLaunch", "hipModuleLaunchKernel"
    assert [double.calls.count(name) for name in names] == [0, 3 * 2, 3 * 3]
    for seed, y in zip(order, results):
        np.testing.assert_array_equal(read(y), 3 * plans.sample(seed) + 11 * plans.WEIGHTS.reshape(8, 8))


@under_double
def test_many_runs_hold_no_more_than_a_few(double):
    program, x = Program(plans.affine()), ForeignArray(X)
    counts = []
    for _ in range(40):
        read(program.run({"x": x})["y"])
        counts.append(double.live())
    assert counts[-1] == counts[3]


@under_double
def test_producer_program_and_consumer_may_each_have_a_stream(double):
    producer, ours, consumer = ForeignStream(), ForeignStream(), ForeignStream()
    program = Program(plans.affine())
    x = ForeignArray(X, stream=producer.cuda_stream)
    y = program.run({"x": x}, stream=ours)["y"]
    again = program.run({"x": y}, stream=consumer.cuda_stream)["y"]
    np.testing.assert_array_equal(read(again), plans.expected(Y))


@under_double
def test_runs_on_two_streams_take_turns_in_the_arena(double):
    first, second = ForeignStream(), ForeignStream()
    program, x, y = Program(plans.affine()), ForeignArray(X), blank(stream=first.cuda_stream)
    program.run({"x": x}, out={"y": y}, stream=first)
    read(program.run({"x": x}, stream=second)["y"], second.cuda_stream)
    # Nothing waited for the first stream, unless the second run did.
    y.stream = 0
    np.testing.assert_array_equal(read(y), Y)


@under_double
def test_memory_that_another_stream_may_be_reading_is_not_reused(double):
    program, x, consumer = Program(plans.affine()), ForeignArray(X), ForeignStream()
    y = program.run({"x": x})["y"]
    first = address(y)
    y.__dlpack__(stream=consumer.cuda_stream)
    del y
    assert address(program.run({"x": x})["y"]) != first


@under_double
def test_an_input_lives_until_the_gpu_is_done_with_it(double):
    program, x = Program(plans.affine()), ForeignArray(X)
    allocation = weakref.ref(x.allocation)
    y = program.run({"x": x})["y"]
    del x
    assert allocation()
    read(y)
    program.run({"x": X})
    assert not allocation()


@under_double
def test_a_misaligned_input_is_copied_on_the_gpu_and_its_view_still_aliases_it(double):
    x = ForeignArray(X, misalign=4)
    results = Program(plans.views()).run({"x": x})
    assert "hipMemcpyDtoDAsync" in double.calls
    np.testing.assert_array_equal(read(results["y"]), Y)
    assert address(results["x_t"]) == x.address


@pytest.mark.parametrize("dtype", ["bool", "bf16", "f16", "i64", "u8"])
@pytest.mark.parametrize(("shape", "strides"), [((), ()), ((0, 2), (2, 1)), ((2, 3), (-7, 2))])
@under_double
def test_layouts_and_dtypes_pass_through(double, dtype, shape, strides):
    layout = plans.spec(shape, strides, dtype)
    program = Program(plans.identity(layout))
    values = program.run({"x": np.ones(shape)})["y"]
    y = program.run({"x": ForeignArray(values)})["y"]
    assert (y.dtype, y.shape, y.strides) == (layout.dtype, shape, strides)
    np.testing.assert_array_equal(read(y), values, strict=True)


@under_double
def test_producers_from_before_dlpack_1_work(double):
    class Old(ForeignArray):
        def __dlpack__(self, stream):
            return super().__dlpack__(stream=stream)

    np.testing.assert_array_equal(read(Program(plans.affine()).run({"x": Old(X)})["y"]), Y)


@under_double
def test_numpy_and_gpu_arrays_mix(double):
    plan = dataclasses.replace(plans.affine(), inputs={"x": plans.SQUARE, "unused": plans.SQUARE})
    program, on_host, on_gpu = Program(plan), np.zeros_like(X), blank()
    np.testing.assert_array_equal(read(program.run({"x": X, "unused": blank()})["y"]), Y)
    program.run({"x": ForeignArray(X), "unused": X}, out={"y": on_host})
    program.run({"x": X, "unused": X}, out={"y": on_gpu})
    np.testing.assert_equal([on_host, read(on_gpu)], [Y, Y])


@pytest.mark.parametrize(("misalign", "copies"), [(0, 0), (4, 1)])
@under_double
def test_kernels_write_straight_into_an_aligned_out(double, misalign, copies):
    y = blank(misalign=misalign)
    assert Program(plans.affine()).run({"x": ForeignArray(X)}, out={"y": y})["y"] is y
    assert double.calls.count("hipMemcpyDtoDAsync") == copies
    np.testing.assert_array_equal(read(y), Y)


@under_double
def test_out_may_be_the_input(double):
    x = ForeignArray(X)
    results = Program(plans.views()).run({"x": x}, out={"y": x})
    np.testing.assert_equal({name: read(result) for name, result in results.items()}, plans.expected_views(X))
    assert address(results["left"]) != x.address


@under_double
def test_out_may_be_slices_of_one_array(double):
    both, half = blank(), plans.spec((8, 4), (8, 1))
    out = {"left": both.view(half, 4), "right": both.view(half)}
    Program(plans.views()).run({"x": ForeignArray(X)}, out=out)
    np.testing.assert_array_equal(read(both), np.roll(Y, 4, axis=1))


@under_double
def test_out_for_part_of_a_result_receives_only_that_part(double):
    top, whole = plans.spec((4, 8)), blank()
    program = Program(plans.affine({"top": Output(top, plans.RESULT, 0)}))
    program.run({"x": ForeignArray(X)}, out={"top": whole.view(top)})
    np.testing.assert_array_equal(read(whole), np.vstack([Y[:4], np.zeros((4, 8))]))


@under_double
def test_overlapping_outs_are_written_in_the_models_order(double):
    first, second = plans.RESULT, Buffer(Space.RESULT, 1, 256)
    plan = dataclasses.replace(
        plans.affine({"y": Output(plans.SQUARE, second, 0), "shifted": Output(plans.SQUARE, first, 0)}),
        launches=(plans.add(plans.X, plans.CONSTANT, first), plans.add(first, plans.X, second)),
        result_bytes=(256, 256),
    )
    both = ForeignArray(np.zeros((9, 8), np.float32))
    out = {"shifted": both.view(plans.SQUARE), "y": both.view(plans.SQUARE, 8)}
    Program(plan).run({"x": ForeignArray(X)}, out=out)
    np.testing.assert_array_equal(read(both), np.vstack([Y - X, Y[-1:]]))


@under_double
def test_a_bound_run_is_one_graph_launch(double):
    x, stream = ForeignArray(X), ForeignStream()
    x.stream = stream.cuda_stream
    with Program(plans.affine()).bind({"x": x}, stream=stream) as bound:
        assert bound.inputs["x"] is x
        for seed in range(3):
            x.write(plans.sample(seed))
            double.calls.clear()
            y = bound.run()["y"]
            mode = "hipThreadExchangeStreamCaptureMode"
            launch = ["hipStreamIsCapturing", "hipEventRecord", "hipGraphLaunch"]
            assert double.calls == ["hipGetDevice", mode, *launch, mode]
            np.testing.assert_array_equal(read(y), plans.expected(plans.sample(seed)))
        x.write(X)
        bound.run()
    np.testing.assert_array_equal(read(y), Y)


@under_double
def test_arrays_choose_the_gpu(double):
    double.pretend(devices=2)
    program = Program(plans.affine())
    call("hipSetDevice", 1)
    x = ForeignArray(X)
    y = program.run({"x": x})["y"]
    assert y.__dlpack_device__() == (10, 1)
    np.testing.assert_array_equal(read(y), Y)
    for device in ("hip:0", "sim"):
        with pytest.raises(Error, match=f'input "x" is on hip:1, but the program runs on {device}'):
            program.run({"x": x}, device=device)


@under_double
def test_refusals_name_the_array(double):
    program, x = Program(plans.affine()), ForeignArray(X)
    with pytest.raises(Error, match=r'input "x" has shape \(8,\)'):
        program.run({"x": ForeignArray(X[0])})
    with pytest.raises(Error, match=r'out\["y"\] is read-only'):
        program.run({"x": x}, out={"y": blank(read_only=True)})
    with pytest.raises(BufferError, match="where it is"):
        program.run({"x": x})["y"].__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(BufferError, match="stream=-2"):
        program.run({"x": x})["y"].__dlpack__(stream=-2)


@under_double
def test_a_consumer_may_ask_for_a_copy_on_the_host(double):
    results = Program(plans.views()).run({"x": ForeignArray(X)}, stream=ForeignStream())
    copies = {name: np.from_dlpack(result, device="cpu") for name, result in results.items()}
    np.testing.assert_equal(copies, plans.expected_views(X))


@under_double
def test_a_consumer_may_order_its_own_stream(double):
    y = Program(plans.affine()).run({"x": ForeignArray(X)}, stream=ForeignStream())["y"]
    double.calls.clear()
    y.__dlpack__(stream=-1)
    assert "hipStreamWaitEvent" not in double.calls
