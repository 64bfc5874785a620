"""What the tests of `stridewise.migraphx` run on each kind of GPU."""

import numpy as np

import stridewise.migraphx as migraphx

X = np.arange(12, dtype="f").reshape(3, 4)


def scaled(offload_copy):
    p = migraphx.program()
    mm = p.get_main_module()
    x = mm.add_parameter("x", migraphx.shape(lens=X.shape))
    gain = mm.add_parameter("gain", migraphx.shape(lens=[1], strides=[0]))
    spread = mm.add_instruction(migraphx.op("multibroadcast", out_lens=X.shape), [gain])
    mm.add_return([mm.add_instruction(migraphx.op("mul"), [x, spread])])
    p.compile(migraphx.get_target("gpu"), offload_copy)
    return p


def check_dynamic_results_fill_buffers_of_the_largest_size():
    p = migraphx.program()
    mm = p.get_main_module()
    ranges = [migraphx.shape.dynamic_dimension(1, 3), migraphx.shape.dynamic_dimension(1, 9)]
    x = mm.add_parameter("x", migraphx.shape(dyn_dims=ranges))
    mm.add_return([mm.add_instruction(migraphx.op("neg"), [x])])
    p.compile(migraphx.get_target("gpu"), offload_copy=False)
    output = migraphx.allocate_gpu(p.get_parameter_shapes()["main:#output_0"])
    for given in (X, X[:1, :2].copy(), X):
        (result,) = p.run({"x": migraphx.to_gpu(migraphx.argument(given)), "main:#output_0": output})
        assert result.data_ptr() == output.data_ptr()
        np.testing.assert_array_equal(migraphx.from_gpu(result), -given)


def check_a_count_trims_results_in_gpu_memory():
    p = migraphx.program()
    mm = p.get_main_module()
    boxes = mm.add_literal(np.float32([[[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]]]))
    scores = mm.add_parameter("scores", migraphx.shape(lens=[1, 1, 3]))
    limits = [mm.add_literal(x) for x in (np.int64([3]), np.float32([0.5]), np.float32([0.6]))]
    mm.add_instruction(migraphx.op("nonmaxsuppression", use_dyn_output=True), [boxes, scores, *limits])
    p.compile(migraphx.get_target("gpu"), offload_copy=False)
    output = {"main:#output_0": migraphx.allocate_gpu(p.get_output_shapes()[0])}
    for given, kept, out in (([0.7, 0.9, 0.6], [1, 2], {}), ([1, 0, 0], [0], output), ([0, 0, 0], [], {})):
        (result,) = p.run({"scores": migraphx.to_gpu(np.float32([[given]])), **out})
        assert np.asarray(migraphx.from_gpu(result)).tolist() == [[0, 0, box] for box in kept]


def check_runs_in_gpu_memory():
    p = scaled(offload_copy=False)
    gain, output = migraphx.to_gpu(np.float32([3])), migraphx.allocate_gpu(p.get_output_shapes()[0])
    (first,) = p.run({"x": migraphx.to_gpu(migraphx.argument(X)), "gain": gain})
    (second,) = p.run({"x": first, "gain": gain, "main:#output_0": output})
    assert second.data_ptr() == output.data_ptr() and not isinstance(first, np.ndarray)
    np.testing.assert_array_equal(migraphx.from_gpu(first), 3 * X)
    np.testing.assert_array_equal(migraphx.from_gpu(output), 9 * X)
