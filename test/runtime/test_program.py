import concurrent.futures
import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import plans
from stridewise.errors import Error
from stridewise.runtime.conversions import solid_ranges
from stridewise.runtime.plan import origin_bytes, span_bytes
from stridewise.runtime.program import Program
from stridewise.support import dtypes


@pytest.fixture(autouse=True)
def on_the_simulator(monkeypatch):
    monkeypatch.setenv("STRIDEWISE_DEVICE", "sim:check")


@pytest.fixture(scope="module")
def affine():
    return Program(plans.affine())


@pytest.fixture(scope="module")
def views():
    return Program(plans.views())


def through(layout, value):
    return Program(plans.identity(layout)).run({"x": value}, device="sim")["y"]


def test_public_members_are_only_the_promised_ones(affine):
    public = {name for name in dir(affine) if not name.startswith("_")}
    facts = {"target", "targets", "dims", "inputs", "outputs", "launches", "code_object", "layer_errors"}
    assert public == facts | {"for_target", "run", "bind", "save"}


def test_describes_itself(affine):
    assert affine.inputs == {"x": plans.SQUARE}
    assert affine.outputs == {"y": plans.SQUARE}
    assert [(launch.kernel, launch.block) for launch in affine.launches] == [("add", (64, 1, 1))] * 2
    lines = str(affine).splitlines()
    assert 'input "x": f32[8, 8] strides (8, 1)' in lines
    assert "  writes arena+256: f32[8, 8] strides (8, 1)" in lines
    assert lines[-1] == 'output "y": f32[8, 8] strides (8, 1), in result 0'


def test_results_survive_later_runs(affine):
    results = [affine.run({"x": plans.sample(seed)})["y"] for seed in range(4)]
    for seed, result in enumerate(results):
        np.testing.assert_array_equal(result, plans.expected(plans.sample(seed)))


def test_results_have_the_specs_strides_and_alias_no_input(views):
    x = plans.sample()
    results = views.run({"x": x})
    np.testing.assert_equal(results, plans.expected_views(x))
    assert list(results) == list(views.outputs)
    for name, result in results.items():
        assert result.strides == tuple(4 * stride for stride in views.outputs[name].strides)
        assert not np.shares_memory(result, x)


def test_a_program_may_have_no_inputs():
    launch = plans.add(plans.CONSTANT, plans.CONSTANT, plans.RESULT)
    program = Program(dataclasses.replace(plans.affine(), inputs={}, launches=(launch,)))
    np.testing.assert_array_equal(program.run({})["y"].ravel(), 2 * plans.WEIGHTS)


@pytest.mark.parametrize("launches", [(), (plans.add(plans.SCRATCH, plans.X, plans.RESULT),)])
def test_checking_mode_poisons_memory_that_nothing_wrote(launches):
    program = Program(dataclasses.replace(plans.affine(), launches=launches))
    assert np.isnan(program.run({"x": plans.sample()})["y"]).all()


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.int64),
        lambda x: x.astype(dtypes.BF16),
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(8, 8),
    ],
)
def test_inputs_are_converted(affine, disguise):
    x = plans.sample()
    np.testing.assert_array_equal(affine.run({"x": disguise(x)})["y"], plans.expected(x))


def test_host_arrays_of_other_libraries_are_read_and_written(affine):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x, y = plans.sample(), np.zeros((8, 8), np.float32)
    affine.run({"x": Foreign(x.T)}, out={"y": Foreign(y)})
    np.testing.assert_array_equal(y, plans.expected(x.T))


@pytest.mark.parametrize("dtype", dtypes.BY_NAME)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_dtype_passes_through(dtype, shape):
    result = through(plans.spec(shape, dtype=dtype), np.ones(shape, np.int64))
    np.testing.assert_array_equal(result, np.ones(shape, dtypes.BY_NAME[dtype]), strict=True)


@settings(deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(-9, 9)), max_size=3))
def test_any_strides_hold_their_values(axes):
    layout = plans.spec(tuple(size for size, _ in axes), tuple(stride for _, stride in axes), "u8")
    offsets = np.full(layout.shape, origin_bytes(layout))
    for index, stride in zip(np.indices(layout.shape), layout.strides):
        offsets += index * stride
    result = through(layout, offsets)
    np.testing.assert_array_equal(result, offsets)
    assert result.strides == layout.strides

    covered = {start + i for start, nbytes in solid_ranges(layout) for i in range(nbytes)}
    assert covered == set(offsets.flat)
    assert span_bytes(layout) == max(covered) + 1
    assert layout.may_overlap or len(covered) == offsets.size


@pytest.mark.parametrize("strides", [(0, 1), (1, 1)])
def test_overlapping_strides_refuse_values_that_do_not_repeat(strides):
    with pytest.raises(Error, match=r'input "x".*share an address'):
        through(plans.spec((2, 2), strides), [[1, 2], [3, 4]])


def test_nan_counts_as_repeating():
    assert np.isnan(through(plans.spec((2,), (0,)), np.full(2, np.nan))).all()


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("f32", np.float64(0.1)),
        ("f32", 2**24 + 1),
        ("f64", 2**53 + 1),
        ("f16", 1e6),
        ("i32", 2**31),
        ("i64", 0.5),
        ("i64", np.nan),
        ("i64", np.uint64(2**63)),
        ("u64", -1),
        ("bool", 2),
        ("f32", 1j),
        ("f32", "1"),
        ("f32", None),
    ],
)
def test_a_conversion_that_changes_a_value_is_refused(dtype, value):
    with pytest.raises(Error, match='input "x" has dtype'):
        through(plans.spec((), dtype=dtype), value)


def test_python_floats_round_to_the_inputs_type():
    np.testing.assert_array_equal(through(plans.spec((2,)), [0.1, np.inf]), np.float32([0.1, np.inf]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": {}}, 'input "x" is missing'),
        ({"inputs": {"z": 0}}, 'no input "z".*"x"'),
        ({"inputs": [plans.sample()]}, "pass a dict"),
        ({"inputs": {"x": np.zeros((8, 7))}}, r'input "x" has shape \(8, 7\).*\(8, 8\)'),
        ({"inputs": {"x": [[1], [2, 3]]}}, 'input "x" cannot be read'),
        ({"inputs": {"x": np.ma.zeros((8, 8))}}, 'input "x" is a masked array'),
        ({"out": {"z": 0}}, 'no output "z"'),
        ({"out": {"y": []}}, r'out\["y"\] must be a NumPy'),
        ({"out": {"y": np.zeros((8, 8))}}, r'out\["y"\] is f64\[8, 8\]'),
        ({"out": {"y": np.broadcast_to(np.float32(0), (8, 8))}}, r'out\["y"\] is read-only'),
        ({"out": {"y": np.ndarray((8, 8), "f4", bytearray(32), 0, (0, 4))}}, r'out\["y"\].*share an address'),
        ({"stream": "fast"}, "is not a stream"),
        ({"device": "gpu"}, "unknown device 'gpu'"),
        ({"device": "cuda"}, 'gfx942 cannot run on device "cuda"'),
    ],
)
def test_refusals_name_their_cause(affine, arguments, message):
    with pytest.raises(Error, match=message):
        affine.run(**{"inputs": {"x": plans.sample()}, **arguments})


def test_out_takes_slices_of_one_array_and_may_alias_the_input(views):
    x, both = plans.sample(), np.zeros((8, 8), np.float32)
    wanted = plans.expected_views(x)
    out = {"left": both[:, 4:], "right": both[:, :4], "y": x}
    results = views.run({"x": x}, out=out)
    assert all(results[name] is array for name, array in out.items())
    np.testing.assert_equal(results, wanted)
    assert not np.shares_memory(results["first_row"], x)


def test_earlier_results_serve_as_out(views):
    results = views.run({"x": plans.sample(0)})
    views.run({"x": plans.sample(1)}, out=results)
    np.testing.assert_equal(results, plans.expected_views(plans.sample(1)))


@pytest.mark.parametrize("disguise", [np.copy, np.asfortranarray, np.float64, np.ndarray.tolist])
def test_a_bound_program_follows_its_inputs(affine, disguise):
    with affine.bind({"x": disguise(plans.sample(9))}) as bound:
        y = bound.outputs["y"]
        for seed in range(3):
            bound.inputs["x"][...] = plans.sample(seed)
            affine.run({"x": plans.sample(7)})
            assert bound.run()["y"] is y
            np.testing.assert_array_equal(y, plans.expected(plans.sample(seed)))
    np.testing.assert_array_equal(y, plans.expected(plans.sample(2)))
    with pytest.raises(Error, match="closed"):
        bound.run()


def test_threads_share_a_program(affine):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: affine.run({"x": plans.sample(seed)})["y"], range(40)))
    np.testing.assert_equal(results, [plans.expected(plans.sample(seed)) for seed in range(40)])


def test_importing_the_runtime_brings_in_no_compiler_or_driver():
    script = "import sys, stridewise.runtime.program; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"mlir", "llvmlite", "onnx", "hip", "rocm"} & set(loaded.split())
