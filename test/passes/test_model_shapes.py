"""Pieces of real models, each of which once took needless launches or work."""

import numpy as np
import pytest

from helpers.checks import build, check, normal
from stridewise.dialects import module as modules
from stridewise.dialects import ops
from stridewise.dialects.tensor_type import shape_of
from stridewise.frontends.reader import read_model
from stridewise.passes.pipeline import default_pipeline, run_passes


def weight(*shape, seed=1):
    return normal(shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)


def kernel_ops(function, *arrays, **options):
    """The module, which owns them, and the ops of each launch."""
    module = read_model(build(function, *arrays)[0])
    run_passes(module, default_pipeline(**options))
    graph = modules.main_graph(module)
    return module, [modules.body(modules.kernels(graph)[call.callee.value]) for call in modules.calls(graph)]


def test_halves_that_are_concatenated_again_need_no_copy():
    def cross_stage(g, x):
        both = g.conv(x, weight(16, 8, 1, 1))
        left, right = both[:, :8], both[:, 8:]
        return g.conv(g.concat([left, right, g.conv(right, weight(8, 8, 1, 1))], 1), weight(8, 24, 1, 1))

    check(cross_stage, normal((1, 8, 5, 5)), launches=3)


@pytest.mark.parametrize(
    "parts",
    [
        [np.s_[:2], np.s_[2:]],
        [np.s_[:2], np.s_[3:]],
        [np.s_[2:], np.s_[:2]],
        [np.s_[:4:2], np.s_[4::2], np.s_[1::2]],
        [np.s_[:2:-1], np.s_[2::-1]],
        [np.s_[:2, :3], np.s_[2:, 1:]],
    ],
)
def test_only_slices_that_continue_each_other_are_rejoined(parts):
    check(lambda g, x: g.concat([x[part] for part in parts]), normal((6, 4)))


def test_a_dense_block_extends_its_last_concatenation():
    def block(g, x):
        features = [x]
        for n in range(1, 7):
            features.append(g.conv(g.tanh(g.concat(features, 1)), weight(8, 8 * n, 1, 1, seed=n)))
        return features[-1]

    x = normal((1, 8, 4, 4))
    check(block, x, launches=12)
    _module, kernels = kernel_ops(block, x)
    assert max(sum(isinstance(op, ops.Concat) for op in kernel) for kernel in kernels) == 1


@pytest.mark.parametrize(("side", "quantized"), [(7, False), (14, False), (7, True)])
def test_patches_are_multiplied_without_padding_each_pixel(side, quantized):
    def embed(g, x):
        w = weight(1024, 3, side, side)
        w = g.cast(g.constant((w * 200).astype(np.int8)), "f32") * 0.01 if quantized else w
        return g.conv(x, w, strides=side)

    x = normal((2, 3, 4 * side, 8 * side))
    check(embed, x, launches=2)
    _module, (_, product) = kernel_ops(embed, x)
    (conv,) = (op for op in product if isinstance(op, ops.Conv))
    assert np.prod(shape_of(conv.operands[1])[1:]) < 3 * side * side + 8


@pytest.mark.parametrize(("divisor", "stored"), [(4, "f16"), (2, "f32")])
def test_an_average_is_narrowed_but_a_sum_is_not(divisor, stored):
    def layers(g, x):
        pooled = g.pool("sum", g.conv(x, weight(16, 8, 1, 1)), (2, 2), 2) / divisor
        return g.conv(pooled, weight(16, 16, 1, 1)) + pooled

    _module, (_, pooling, _) = kernel_ops(layers, normal((1, 8, 16, 16)), precision="f16")
    assert f"x{stored}," in str(pooling[-1].result.type)
