"""A convolution to a few filters is one product for all its taps, and a sum of shifted results."""

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import check, small_integers
from helpers.node_models import Fixed, node_model
from helpers.onnx_models import assert_same
from stridewise.passes import separate_taps
from stridewise.tools.verification import reference_outputs


@pytest.fixture(autouse=True)
def _small_convolutions_pay(monkeypatch):
    monkeypatch.setattr(separate_taps, "_FEWEST_PRODUCTS", 0)


def anchors(program):
    return [word for launch in program.launches for word in ("conv", "matmul") if word in launch.kernel]


@pytest.mark.parametrize(
    ("window", "options"),
    [
        ((2, 2), {"padding": [(1, 0), (2, 1)]}),
        ((3, 1), {"dilations": (2, 1)}),
        ((4,), {"padding": 5}),
        ((2, 1, 2), {"padding": 1}),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_any_padding_dilation_and_layout(window, options, is_channels_last):
    weight, x = small_integers((9, 75, *window), seed=1), small_integers((2, 75, *(6, 5, 3)[: len(window)]))
    x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if is_channels_last else x
    program = check(lambda g, x: g.conv(x, g.constant(weight), **options) + 1, x, tolerance=0, launches=2)
    assert anchors(program) == ["matmul"]


@pytest.mark.parametrize(
    ("shape", "options", "precision"),
    [((9, 71, 2, 2), {}, None), ((9, 75, 2, 2), {"strides": 2}, None), ((9, 75, 2, 2), {}, "f16")],
)
def test_other_convolutions_stay(shape, options, precision):
    weight, x = small_integers(shape, seed=1), small_integers((1, shape[1], 6, 5))
    program = check(lambda g, x: g.conv(x, g.constant(weight), **options), x, precision=precision)
    assert anchors(program) == ["conv"]


def test_a_transposed_convolution_of_any_size_to_three_colours():
    constants = Fixed(small_integers((100, 3, 4, 4), seed=1)), Fixed(small_integers((3,), seed=2))
    model, _ = node_model(
        "ConvTranspose", small_integers((1, 100, 1, 1)), *constants, strides=[2, 2], pads=[1] * 4
    )
    for axis, name in zip(model.graph.input[0].type.tensor_type.shape.dim, ["batch", "", "height", "width"]):
        if name:
            axis.dim_param = name
    program = sw.compile(
        model, target=checks.TARGET, dims=dict.fromkeys(["batch", "height", "width"], (1, 32))
    )
    assert anchors(program) == ["matmul"]
    for shape in (1, 100, 1, 1), (3, 100, 5, 7):
        feeds = {"x0": small_integers(shape)}
        assert_same(program.run(feeds, device=checks.DEVICE), reference_outputs(model, feeds))
