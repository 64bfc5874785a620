"""Softmax and the normalisations."""

import math
from collections.abc import Iterator
from typing import Literal

from stridewise.dialects.building import arguments
from stridewise.dialects.building.assumptions import assume_equal
from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.dialects.op import require
from stridewise.frontends.compositions import inverse_deviation, per_channel, positions
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.reductions import index_of_extreme
from stridewise.frontends.onnx.registry import Ints, Node, operator, rounded_once
from stridewise.frontends.onnx.tensors import dtype_for
from stridewise.support import dtypes


def axes_from(axis: int, x: Tensor) -> Ints:
    return tuple(range(arguments.axis(axis, x.ndim), x.ndim))


def _softmax_axes(x: Tensor, axis: int | None, node: Node) -> Ints:
    """Before opset 13, the input counts as a matrix whose rows start at `axis`."""
    if node.opset < 13:
        return axes_from(min(1, x.ndim - 1) if axis is None else axis, x)
    return arguments.axes(-1 if axis is None else axis, x.ndim)


@operator("Softmax", ranged=True)
def softmax(g: Graph, x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    return g.softmax(x, _softmax_axes(x, axis, node))


@operator("LogSoftmax", ranged=True)
def log_softmax(g: Graph, x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    return g.log_softmax(x, _softmax_axes(x, axis, node))


@operator("Hardmax", ranged=True)
def hardmax(g: Graph, x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    axes = _softmax_axes(x, axis, node)
    if 0 in x.shape:
        return x
    first, end = axes[0], axes[-1] + 1
    rows = g.reshape(x, (*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]))
    chosen = g.equal(positions(g, rows.shape, first), index_of_extreme("max", g, rows, axis=first))
    return g.reshape(g.cast(chosen, x.dtype), x.shape)


# ONNX Runtime's optimiser writes it into models of opsets that are too old for it.
@operator("LayerNormalization", in_any_opset=True, ranged=True)
def layer_normalization(
    g: Graph,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Iterator[Tensor]:
    axes = axes_from(axis, x)
    yield g.broadcast(g.layernorm(x, scale, bias, axes, epsilon), x.shape)
    yield g.cast(g.mean(widened(x), axes, keepdims=True), dtype_for(stash_type))
    yield g.cast(inverse_deviation(g, x, axes, epsilon, centered=True), dtype_for(stash_type))


def _stashed(g: Graph, x: Tensor, stash_type: int) -> Tensor:
    """Statistics are never kept in less than f32, whatever "stash_type" allows."""
    return g.cast(x, dtypes.F64) if dtype_for(stash_type) == dtypes.F64 else x


@operator("RMSNormalization", ranged=True)
def rms_normalization(
    g: Graph, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    normalized = g.layernorm(
        _stashed(g, x, stash_type), axis=axes_from(axis, x), epsilon=epsilon, centered=False
    )
    return g.cast(normalized, scale.dtype) * g.broadcast(scale, x.shape)


@operator("InstanceNormalization", ranged=True)
@rounded_once
def instance_normalization(
    g: Graph, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return g.layernorm(x, per_channel(g, scale, x), per_channel(g, bias, x), axes_from(2, x), epsilon)


@operator("GroupNormalization", ranged=True)
@rounded_once
def group_normalization(
    g: Graph,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> Tensor:
    batch, channels, *space = x.shape
    misfit = f"{channels} channels are not {num_groups} groups"
    require(num_groups > 0, misfit)
    assume_equal(g, [channels % num_groups], [0], misfit)
    groups = g.reshape(_stashed(g, x, stash_type), (batch, num_groups, channels // num_groups, *space))
    if node.opset < 21:
        # Scale and bias are for each group there, and for each channel since.
        return g.reshape(instance_normalization(g, groups, scale, bias, epsilon=epsilon), x.shape)
    normalized = g.reshape(g.layernorm(groups, axis=axes_from(2, groups), epsilon=epsilon), x.shape)
    return normalized * per_channel(g, scale, x) + per_channel(g, bias, x)


@operator("BatchNormalization", ranged=True)
def batch_normalization(
    g: Graph,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    is_test: Literal[1] = 1,
    training_mode: bool = False,
    node: Node,
) -> Iterator[Tensor]:
    require(
        training_mode or node.output_count == 1,
        "before opset 14, training mode is not supported; export the model in evaluation mode",
    )
    wide, scale, bias = map(widened, (x, scale, bias))

    def spread(values: Tensor) -> Tensor:
        values = g.cast(values, wide.dtype)
        return per_channel(g, values, x) if spatial else g.reshape(values, x.shape[1:])

    if not training_mode:
        factor = scale / g.sqrt(widened(variance) + epsilon)
        yield g.cast(wide * spread(factor) + spread(bias - widened(mean) * factor), x.dtype)
        return
    axes = [axis for axis in range(x.ndim) if axis != 1]
    yield g.cast(g.layernorm(wide, spread(scale), spread(bias), axes, epsilon), x.dtype)
    deviation = wide - (center := g.mean(wide, axes, keepdims=True))
    for running, current in ((mean, center), (variance, g.mean(deviation * deviation, axes))):
        updated = widened(running) * momentum + g.reshape(current, running.shape) * (1 - momentum)
        yield g.cast(updated, running.dtype)


@operator("MeanVarianceNormalization", in_any_opset=True, ranged=True)
@rounded_once
def mean_variance_normalization(
    g: Graph,
    x: Tensor,
    *,
    axes: Ints = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: bool = False,
    normalize_variance: bool = True,
) -> Tensor:
    """In two passes: ONNX's own definition subtracts squares, which cancel. The flags predate opset 9."""
    over = None if across_channels else axes or None
    deviation = x - g.mean(x, over, keepdims=True)
    if not normalize_variance:
        return deviation
    return deviation / (g.sqrt(g.mean(deviation * deviation, over, keepdims=True)) + epsilon)


@operator("LpNormalization", ranged=True)
@rounded_once
def lp_normalization(g: Graph, x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    total = g.reduce("sum", abs(x) if p == 1 else x * x, axis, keepdims=True)
    return g.where(g.equal(total, 0), 0, x / (total if p == 1 else g.sqrt(total)))


@operator("LRN", ranged=True)
@rounded_once
def local_response_normalization(
    g: Graph, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if 0 in x.shape:
        return x
    space = x.ndim - 2
    padding = [((size - 1) // 2, size // 2), *[(0, 0)] * space]
    return x / (g.pool("sum", x * x, (size, *[1] * space), padding=padding) * (alpha / size) + bias) ** beta
