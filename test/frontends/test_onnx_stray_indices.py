"""Indices far out of range, at run time. The simulator faults on any access outside a buffer."""

import numpy as np
import pytest

import stridewise as sw
from support import checks
from support.onnx_models import parse_model

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
SIZE = 5
TABLE = np.arange(1, 1 + SIZE * 4, dtype=np.float32).reshape(SIZE, 4)


def stray(dtype, count=12):
    """Among them are those whose low bits, or whose product with a stride, would be in range."""
    limits = np.iinfo(dtype)
    powers = [sign * (1 << bits) + 1 for bits in (62, 32, 31, 30, 16, 8) for sign in (1, -1)]
    wanted = [limits.max, limits.min, SIZE, -SIZE - 1, limits.max - 1, *powers]
    return np.resize(np.array([n for n in wanted if n and limits.min <= n <= limits.max], dtype), count)


def run(body, opset=21, **feeds):
    def declared(name, x):
        return f"{'float' if x.dtype == np.float32 else x.dtype.name}{list(x.shape)} {name}"

    model = parse_model(
        f"({', '.join(declared(*each) for each in feeds.items())}) => (y) {{ {body} }}", opset
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    return checks.compile_and_run(model, feeds)[1][0]


def test_the_graph_api_with_every_integer_type():
    g, feeds = (
        sw.Graph(),
        {"x": TABLE} | {name: np.append(stray(name), np.ones(1, name)) for name in INTEGERS},
    )
    x = g.input("x", TABLE.shape)
    for name in INTEGERS:
        at = g.input(name, feeds[name].shape, np.dtype(name))
        g.output(f"taken {name}", g.gather(x, at, 0))
        g.output(f"put {name}", g.put_along_axis(x, at[:, None], 100.0, 0, "sum"))
    _, results = checks.compile_and_run(g, feeds)
    for taken, put in zip(results[::2], results[1::2]):
        np.testing.assert_array_equal(taken, [*np.zeros((12, 4)), TABLE[1]])
        np.testing.assert_array_equal(put, TABLE + 100 * (np.arange(SIZE) == 1)[:, None])


def pairs(dtype):
    """One coordinate of each is in range."""
    at = np.stack([stray(dtype), np.ones(12, dtype)], 1)
    return np.concatenate([at, at[:, ::-1]])


@pytest.mark.parametrize(
    ("body", "at"),
    [
        ("y = Gather(x, at)", stray("int32")),
        ("y = Gather <axis = 1> (x, at)", stray("int64")),
        ("y = GatherElements(x, at)", stray("int32").reshape(3, 4)),
        ("y = GatherElements(x, at)", stray("int64").reshape(3, 4)),
        ("y = GatherND(x, at)", pairs("int64")),
        ("s = SplitToSequence(x) y = SequenceAt(s, at)", np.array([np.iinfo("int64").min])),
    ],
)
def test_a_gather_gives_zero(body, at):
    assert not run(body, x=TABLE, at=at).any()


@pytest.mark.parametrize(
    ("node", "at", "shape"),
    [
        ("ScatterElements", stray("int32").reshape(3, 4), (3, 4)),
        ('ScatterElements <reduction = "add">', stray("int64").reshape(6, 2), (6, 2)),
        ("ScatterND", pairs("int64"), (24,)),
        ('ScatterND <reduction = "max">', stray("int64")[:, None], (12, 4)),
    ],
)
def test_a_scatter_ignores_the_update(node, at, shape):
    result = run(f"y = {node} (x, at, new)", x=TABLE, at=at, new=np.full(shape, 99, np.float32))
    np.testing.assert_array_equal(result, TABLE)


def test_tensor_scatter_ignores_the_update():
    cache, new = np.ones((12, SIZE, 4), np.float32), np.zeros((12, 2, 4), np.float32)
    assert run("y = TensorScatter(x, new, at)", 24, x=cache, new=new, at=stray("int64")).all()


def test_max_unpool_ignores_the_value():
    x, at = np.ones((1, 1, 4), np.float32), stray("int64", 4).reshape(1, 1, 4)
    assert not run("y = MaxUnpool <kernel_shape = [2]> (x, at)", x=x, at=at).any()


@pytest.mark.parametrize("dtype", [*INTEGERS, "float32"])
def test_one_hot_is_off_everywhere(dtype):
    at = np.array([np.inf, -np.inf, 3e38, -3e38], dtype) if dtype == "float32" else stray(dtype)
    body = f"depth = Constant <value_int = {SIZE}> () y = OneHot(at, depth, values)"
    assert not run(body, at=at, values=np.array([0, 1], np.float32)).any()


FAR = np.array([np.inf, -np.inf, np.nan, 3e38, -3e38, 2.0**31, -(2.0**32), 2.0**63], np.float32)
IMAGE = TABLE.reshape(1, 1, SIZE, 4)


@pytest.mark.parametrize(
    ("mode", "padding"), [("linear", "zeros"), ("nearest", "border"), ("cubic", "reflection")]
)
def test_grid_sample_pads(mode, padding):
    grid = np.stack([FAR, FAR[::-1]], -1)[None, None]
    body = f'y = GridSample <mode = "{mode}", padding_mode = "{padding}"> (x, grid)'
    y = run(body, x=IMAGE, grid=grid)[0, 0, 0, ~np.isnan(grid[0, 0]).any(-1)]
    if padding == "zeros":
        assert not y.any()
    else:
        assert np.isin(y, TABLE).all()


@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align_gives_zero_for_an_image_that_is_not_there(samples):
    rois = np.concatenate([np.tile(np.float32([0, 0, 3, 3]), (12, 1)), np.stack([FAR, -FAR, -FAR, FAR], 1)])
    at = np.append(stray("int64"), np.zeros(len(FAR), np.int64))
    assert not run(f"y = RoiAlign <sampling_ratio = {samples}> (x, rois, at)", x=IMAGE, rois=rois, at=at)[
        :12
    ].any()


def test_max_roi_pool_gives_zero_for_an_image_that_is_not_there():
    rois = np.stack([FAR, -FAR, -FAR, FAR, FAR], 1)
    y = run("y = MaxRoiPool <pooled_shape = [2, 2]> (x, rois)", x=IMAGE, rois=rois)
    assert not y[~np.isnan(FAR)].any()


@pytest.mark.parametrize("loss", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_label_that_is_no_class_has_no_loss(loss, dtype):
    scores, weights = checks.normal((12, SIZE)), np.ones(SIZE, np.float32)
    assert not run(f'y = {loss} <reduction = "none"> (x, at, w)', x=scores, at=stray(dtype), w=weights).any()


def test_an_embedding_that_is_not_there_is_zero():
    at, gain, bias = stray("int32")[None], np.ones(4, np.float32), np.zeros(4, np.float32)
    body = 'y, count = com.microsoft.EmbedLayerNormalization(at, at, x, x, x, gain, bias, "", at)'
    assert not run(body, at=at, x=TABLE, gain=gain, bias=bias).any()


def test_reverse_sequence_clamps_its_lengths():
    x, lengths = checks.normal((SIZE, 12)), stray("int64")
    np.testing.assert_array_equal(
        run("y = ReverseSequence(x, n)", x=x, n=lengths), np.where(lengths > 0, x[::-1], x)
    )
