"""Sessions through the HIP double: what is allocated, and what crosses to the host."""

import numpy as np
import pytest

import stridewise as sw
from helpers.onnx_models import normal, parse_model
from hip_double.arrays import ForeignArray, read
from hip_double.harness import under_double
from stridewise.runtime.gpu import GpuDevice

WEIGHT = normal(24, 16)


def recording(method):
    """The sizes that a method of the GPU is called with. The caller puts the original back."""
    sizes, original = [], getattr(GpuDevice, method)

    def record(device, *arguments):
        sizes.extend(a.nbytes for a in arguments if isinstance(a, np.ndarray))
        return original(device, *arguments)

    setattr(GpuDevice, method, record)
    return sizes, lambda: setattr(GpuDevice, method, original)


@under_double
def test_every_shape_uses_one_copy_of_the_weights(double):
    model = parse_model("(float[N,24] x) => (float[N,16] y) { y = MatMul(x, w) }", 21, {"w": WEIGHT})
    session = sw.InferenceSession(model, device="hip")
    uploads, restore = recording("upload")
    live = []
    try:
        for rows in (2, 3, 4, 2):
            (y,) = session.run(None, {"x": normal(rows, 24)})
            np.testing.assert_allclose(y, normal(rows, 24) @ WEIGHT, atol=1e-5)
            live.append(double.live()["memory"])
    finally:
        restore()
    assert uploads.count(WEIGHT.nbytes) == 1
    # The ranged program takes the place of the fixed one.
    assert live == live[:1] * 4


@under_double
def test_only_the_count_is_read_back(double):
    model = parse_model(
        "(float[N,3] x) => (int64[2,?] y, float[?] z) {"
        "r = Relu(x)  y = NonZero(r)  t = Transpose(y)  z = GatherND(x, t) }"
    )
    session, x = sw.InferenceSession(model), normal(40, 3)
    downloads, restore = recording("download")
    try:
        y, z = session.run(None, {"x": ForeignArray(x)})
    finally:
        restore()
    assert downloads == [4]
    assert y.strides == (y.shape[1], 1)
    np.testing.assert_array_equal(read(y), np.nonzero(x > 0))
    np.testing.assert_array_equal(read(z), x[x > 0])
    for _ in range(3):
        double.calls.clear()
        y, z = session.run(None, {"x": x})
    assert "hipMalloc" not in double.calls
    assert y.flags.c_contiguous
    np.testing.assert_array_equal(y, np.nonzero(x > 0))


@pytest.mark.parametrize("view", ["transposed", "cropped", "reversed", "repeated"])
@under_double
def test_a_feed_with_strides_of_its_own_compiles_twice(double, view):
    views = {
        "transposed": lambda x: x.T,
        "cropped": lambda x: x[:, :-2],
        "reversed": lambda x: x[::-2],
        "repeated": lambda x: np.broadcast_to(x[:1], x.shape),
    }
    model = parse_model(
        "(float[A,B] x) => (float[A,B] y, float[A,B] same) { y = Neg(x)  same = Identity(x) }"
    )
    session = sw.InferenceSession(model)
    for shape in (3, 5), (4, 7), (9, 6), (5, 12):
        x = views[view](normal(*shape))
        double.calls.clear()
        y, same = session.run(None, {"x": ForeignArray(x)})
        np.testing.assert_array_equal(read(y), -x)
        np.testing.assert_array_equal(read(same), x)
    assert session.compilations == 2
    assert "hipModuleLoadData" not in double.calls
