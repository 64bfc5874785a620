"""A convolution of repeated pixels reads the small image, and an epilogue passes the slice that trims it."""

import numpy as np
import pytest

import stridewise as sw
from helpers import checks
from helpers.checks import small_integers
from helpers.node_models import Fixed, node_model
from helpers.onnx_models import assert_same
from stridewise.passes.analysis import grouping
from stridewise.tools.verification import reference_outputs


def repeated(g, x, factors):
    for axis, factor in enumerate(factors, 2):
        x = g.gather(x, g.constant(np.arange(x.shape[axis]).repeat(factor)), axis, checked=False)
    return x


def kernels(function, *arrays):
    """Their names, after checking that the results are exact."""
    g, feeds = checks.build(function, *arrays)
    program, results = checks.compile_and_run(g, feeds)
    for got, want in zip(results, checks.interpret(g, feeds), strict=True):
        checks.assert_close(got, want, 0)
    return [launch.kernel for launch in program.launches]


@pytest.mark.parametrize(
    ("factors", "window", "padding", "is_folded"),
    [
        ((2, 2), (3, 3), 1, True),
        ((2, 2), (5, 3), [(2, 1), (0, 2)], True),
        ((2, 1), (3, 2), [(1, 1), (0, 1)], True),
        ((2,), (7,), 3, True),
        ((3, 2), (4, 1), [(2, 1), (0, 0)], True),
        # Some phases would lack a tap.
        ((3, 3), (3, 3), 1, False),
        ((2, 2), (2, 2), 1, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_repeated_pixels_are_not_stored(factors, window, padding, is_folded, dtype):
    weight = small_integers((24, 16, *window), dtype, seed=1)

    def layer(g, x):
        return g.conv(repeated(g, x, factors), g.constant(weight), padding=padding)

    names = kernels(layer, small_integers((2, 16, *(9, 7)[: len(window)]), dtype))
    assert any("gather" in name for name in names) != is_folded


def test_an_enlarged_image_that_is_needed_anyway_is_convolved_as_it_is():
    weight = small_integers((16, 16, 3, 3), seed=1)

    def layer(g, x):
        large = repeated(g, x, (2, 2))
        return g.conv(large, g.constant(weight), padding=1) + large

    assert any("gather" in name for name in kernels(layer, small_integers((1, 16, 9, 7))))


def test_indices_that_do_not_repeat_evenly_are_left_alone():
    weight, indices = small_integers((16, 16, 3), seed=1), np.array([0, 0, 1, 2, 2, 2, 3, 3])

    def layer(g, x):
        return g.conv(g.gather(x, g.constant(indices), 2, checked=False), g.constant(weight), padding=1)

    kernels(layer, small_integers((1, 16, 4)))


def test_an_epilogue_passes_the_slice_that_trims_a_convolution():
    first, second = (small_integers((16, 16, 3, 3), seed=seed) for seed in (1, 2))
    bias = small_integers((16, 1, 1), seed=3)

    def layers(g, x):
        y = g.conv(x, g.constant(first), padding=2)[:, :, 1:-1, 1:-1] + g.constant(bias)
        return g.conv(g.where(y < 0, y * 2, y), g.constant(second))

    names = kernels(
        layers, small_integers((1, 16, 20, 20)).transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    )
    assert [name.partition("_")[0] for name in names] == ["conv", "conv"]


def test_weights_whose_sums_would_overflow_are_left_apart():
    weight = np.full((8, 8, 3, 3), 16384, np.float16)
    x = np.full((1, 8, 5, 5), 2**-10, np.float16)
    kernels(lambda g, x: g.conv(repeated(g, x, (2, 2)), g.constant(weight), padding=1), x)


@pytest.mark.parametrize(
    ("filters", "layout", "is_turned"), [(24, "dense", True), (3, "dense", False), (24, None, False)]
)
def test_a_transposed_convolution_does_not_store_its_results_one_by_one(
    monkeypatch, filters, layout, is_turned
):
    monkeypatch.setattr(grouping, "_FEWEST_SCATTERED_ELEMENTS", 100)
    constants = Fixed(small_integers((16, filters, 2, 2), seed=1)), Fixed(small_integers((filters,), seed=2))
    model, feeds = node_model("ConvTranspose", small_integers((2, 16, 5, 3)), *constants, strides=[2, 2])
    channels_last = 60 * filters, 1, 6 * filters, filters
    program = sw.compile(model, target=checks.TARGET, output_layout={"y0": layout or channels_last})
    assert len(program.launches) == 1 + is_turned
    assert_same(program.run(feeds, device=checks.DEVICE), reference_outputs(model, feeds))


@pytest.mark.parametrize(
    ("mode", "factor", "launches"), [("cubic", 2, 2), ("cubic", 0.5, 1), ("linear", 2, 1)]
)
def test_a_bicubic_resize_that_enlarges_stores_its_first_axis(monkeypatch, mode, factor, launches):
    monkeypatch.setattr(grouping, "_FEWEST_REGATHERED_ELEMENTS", 100)
    scales = Fixed([1, 1, factor, factor], np.float32)
    model, feeds = node_model("Resize", checks.normal((2, 3, 14, 10)), None, scales, mode=mode)
    program = sw.compile(model, target=checks.TARGET)
    assert len(program.launches) == launches
    assert_same(program.run(feeds, device=checks.DEVICE), reference_outputs(model, feeds))
