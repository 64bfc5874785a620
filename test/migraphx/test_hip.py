"""Arguments in GPU memory, against the HIP double."""

import os

import numpy as np
import pytest

import stridewise as sw
import stridewise.migraphx as migraphx
from helpers import migraphx_programs
from helpers.migraphx_programs import X, check_runs_in_gpu_memory, scaled
from hip_double.arrays import ForeignArray, ForeignStream, read
from hip_double.harness import under_double


@under_double
def test_runs_in_gpu_memory(double):
    check_runs_in_gpu_memory()


@under_double
def test_dynamic_results_in_gpu_memory(double):
    migraphx_programs.check_dynamic_results_fill_buffers_of_the_largest_size()
    migraphx_programs.check_a_count_trims_results_in_gpu_memory()


@under_double
def test_pointers_on_a_stream_need_no_copy_and_no_wait(double):
    p, stream = scaled(offload_copy=False), ForeignStream()
    arrays = {"x": X, "gain": np.float32([3]), "main:#output_0": X * 0}
    arrays = {name: ForeignArray(values, stream=stream.cuda_stream) for name, values in arrays.items()}
    params = {
        name: migraphx.argument_from_pointer(s, arrays[name].address)
        for name, s in p.get_parameter_shapes().items()
    }
    p.run_async(params, stream.cuda_stream, "ihipStream_t")
    double.calls.clear()
    (result,) = p.run_async(params, stream.cuda_stream, "ihipStream_t")
    assert not [call for call in double.calls if "Memcpy" in call or "Synchronize" in call]
    assert result.data_ptr() == arrays["main:#output_0"].address
    migraphx.gpu_sync()
    np.testing.assert_array_equal(read(arrays["main:#output_0"]), 3 * X)
    np.testing.assert_array_equal(migraphx.from_gpu(params["main:#output_0"]), 3 * X)


@under_double
@pytest.mark.parametrize("waiter", ["gpu_sync", "from_gpu"])
def test_an_index_out_of_range_is_raised_by_the_wait(double, waiter):
    p = migraphx.program()
    main = p.get_main_module()
    at = main.add_parameter("at", migraphx.shape(type="int32_type", lens=[1]))
    main.add_return([main.add_instruction(migraphx.op("gather"), [main.add_literal(X), at])])
    p.compile(migraphx.get_target("gpu"), offload_copy=False)

    def run(index):
        params = {"at": migraphx.to_gpu(migraphx.argument(np.int32([index])))}
        return p.run_async(params, stream.cuda_stream, "ihipStream_t")[0]

    stream = ForeignStream()
    result = run(99)
    with pytest.raises(sw.Error, match="index 99 is out of range"):
        migraphx.gpu_sync() if waiter == "gpu_sync" else migraphx.from_gpu(result)
    np.testing.assert_array_equal(migraphx.from_gpu(run(0)), X[:1])


@under_double
def test_with_offload_copy_results_and_pointers_are_on_the_host(double):
    x = migraphx.argument_from_pointer(migraphx.shape(lens=X.shape), X.ctypes.data)
    (result,) = scaled(offload_copy=True).run({"x": x, "gain": np.float32(3)})
    assert memoryview(result).tolist() == (3 * X).tolist()
    assert "hipModuleLaunchKernel" in double.calls


@under_double
def test_a_hidden_gpu_is_an_error(double):
    double.pretend(devices=0)
    os.environ["HIP_VISIBLE_DEVICES"] = "7"
    with pytest.raises(sw.Error, match="may hide the GPU"):
        migraphx.to_gpu(migraphx.argument(X))
