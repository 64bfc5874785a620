"""Softmax and the norms, as the ops that fusion knows. Only a backward pass needs their statistics."""

from collections.abc import Sequence
from typing import Any

import torch

from stridewise.dialects import ops
from stridewise.dialects.building.tensor import Tensor, build, widened
from stridewise.dialects.op import require
from stridewise.frontends.aten.descriptions import Described
from stridewise.frontends.aten.registry import operator
from stridewise.frontends.compositions import inverse_deviation, per_channel
from stridewise.frontends.graph import Graph


@operator("_softmax")
def softmax(g: Graph, x: Tensor, dim: int, half_to_float: Any, *, result: Described) -> Tensor:
    x = g.cast(x, result.dtype)
    return g.softmax(x, dim) if x.ndim else g.softmax(x[None])[0]


@operator("_log_softmax")
def log_softmax(g: Graph, x: Tensor, dim: int, half_to_float: Any, *, result: Described) -> Tensor:
    x = g.cast(x, result.dtype)
    return g.log_softmax(x, dim) if x.ndim else g.log_softmax(x[None])[0]


@operator("_safe_softmax")
def safe_softmax(g: Graph, x: Tensor, dim: int, dtype: Any, *, result: Described) -> Tensor:
    rows = g.cast(x if x.ndim else x[None], result.dtype)
    return g.reshape(build(g, ops.Softmax, rows, axes=(dim % rows.ndim,), masked_to_zero=True), x.shape)


@operator("native_layer_norm")
def layer_norm(
    g: Graph, x: Tensor, shape: Sequence[int], scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Any, ...]:
    axes = range(x.ndim - len(shape), x.ndim)
    return g.layernorm(x, scale, bias, axes, epsilon), *_statistics(g, x, axes, epsilon)


@operator("_fused_rms_norm")
def rms_norm(
    g: Graph, x: Tensor, shape: Sequence[int], scale: Tensor | None, epsilon: float | None
) -> tuple[Any, ...]:
    axes = range(x.ndim - len(shape), x.ndim)
    if epsilon is None:
        epsilon = torch.finfo(torch.float64 if x.dtype.itemsize == 8 else torch.float32).eps
    y = g.layernorm(x, scale, None, axes, epsilon, centered=False)
    return y, lambda: inverse_deviation(g, x, axes, epsilon, centered=False)


@operator("native_group_norm")
def group_norm(
    g: Graph,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    epsilon: float,
) -> tuple[Any, ...]:
    grouped = g.reshape(x, (batch, groups, channels // groups, area))
    y = g.reshape(g.layernorm(grouped, axis=(2, 3), epsilon=epsilon), x.shape)
    y = y if scale is None else y * per_channel(g, scale, x)
    y = y if bias is None else y + per_channel(g, bias, x)
    mean, inverse = _statistics(g, grouped, (2, 3), epsilon)
    return y, lambda: mean()[..., 0, 0], lambda: inverse()[..., 0, 0]


def _statistics(g: Graph, x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Any, Any]:
    return lambda: g.mean(widened(x), axes, True), lambda: inverse_deviation(
        g, x, axes, epsilon, centered=True
    )


@operator("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def batch_norm(
    g: Graph,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> tuple[Any, ...]:
    inverse = 1 / g.sqrt(widened(variance) + epsilon)
    factor = inverse if scale is None else inverse * scale
    shift = -mean * factor if bias is None else bias - mean * factor
    return widened(x) * per_channel(g, factor, x) + per_channel(g, shift, x), mean, inverse


@operator("cudnn_batch_norm", "miopen_batch_norm")
def vendor_batch_norm(g: Graph, *arguments: Any) -> tuple[Any, ...]:
    *tensors, training, momentum, epsilon = arguments
    require(not training, "it is in training mode")
    return batch_norm(g, *tensors, momentum, epsilon)
