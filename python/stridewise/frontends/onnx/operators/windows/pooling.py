"""Pooling."""

import functools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Literal

from stridewise.dialects.building.assumptions import assume
from stridewise.dialects.building.tensor import Tensor, builder_of
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.windows.axes import AutoPad, Axis, Sliding, auto_padded
from stridewise.frontends.onnx.registry import Ints, Node, operator, rounded_once
from stridewise.frontends.pooling import PoolAxis, pool, position_of_maximum, taps_counted
from stridewise.support.sizes import Int, is_fixed, known, minimum, possible


@dataclass(frozen=True, kw_only=True)
class PoolWindow(Sliding):
    kernel_shape: Ints
    auto_pad: AutoPad = "NOTSET"
    ceil_mode: bool = False

    def axes(self, x: Tensor) -> list[PoolAxis]:
        axes = self.over(x.shape, self.kernel_shape)
        require(min(self.pads, default=0) >= 0, "padding cannot be negative")
        padded = auto_padded(axes, self.auto_pad)
        pooled = [PoolAxis(**asdict(axis), windows=_window_count(axis, self.ceil_mode)) for axis in padded]
        for axis in pooled:
            misfit = f"a window of {axis.extent} does not fit an axis of {axis.size}"
            assume(builder_of(x), axis.windows >= (0 if is_fixed(axis.size) else 1), misfit)
        return pooled


def _window_count(axis: Axis, ceil_mode: bool) -> Int:
    """ONNX's shape inference rounds towards zero, so a window may overhang by less than a stride."""
    if not ceil_mode and possible(axis.slack >= 0):
        return axis.positions()
    # The last window must not start in the padding after the input.
    if known(axis.high < axis.extent):
        return replace(axis, high=minimum(axis.high + axis.stride, axis.extent) - 1).positions()
    count = -(-axis.slack // axis.stride) + 1
    return count - bool((count - 1) * axis.stride >= axis.low + axis.size)


def average(
    g: Graph, x: Tensor, axes: list[PoolAxis], include_padding: bool, include_overhang: bool
) -> Tensor:
    total = pool(g, "sum", x, axes)
    if include_padding and include_overhang:
        return total / math.prod(axis.taps for axis in axes)
    return total / taps_counted(g, axes, include_padding, x.dtype)


@operator("MaxPool", ranged=True)
def max_pool(
    g: Graph, x: Tensor, *, window: PoolWindow, storage_order: Literal[0, 1] = 0
) -> Iterator[Tensor]:
    axes = window.axes(x)
    yield pool(g, "max", x, axes)
    space, index = x.shape[2:], position_of_maximum(g, x, axes)
    if storage_order:
        places = (g.truncate_divide(index, math.prod(space[n + 1 :])) % size for n, size in enumerate(space))
        index = functools.reduce(g.add, (at * math.prod(space[:n]) for n, at in enumerate(places)))
    planes = g.reshape(g.iota((x.shape[0] * x.shape[1],)), (*x.shape[:2], *[1] * len(space)))
    yield planes * math.prod(space) + index


@operator("AveragePool", ranged=True)
@rounded_once
def average_pool(
    g: Graph, x: Tensor, *, window: PoolWindow, count_include_pad: bool = False, node: Node
) -> Tensor:
    axes = window.axes(x)
    # Only ONNX Runtime defines an overhang without "ceil_mode", and it counts it in the older opsets.
    return average(g, x, axes, count_include_pad, include_overhang=node.opset < 19 and not window.ceil_mode)


@operator("LpPool", ranged=True)
@rounded_once
def lp_pool(g: Graph, x: Tensor, *, window: PoolWindow, p: int = 2) -> Tensor:
    return pool(g, "sum", abs(x) ** p, window.axes(x)) ** (1 / p)


def _space(x: Tensor) -> range:
    require(x.ndim > 2, f"an input of shape {x.shape} has no spatial axes")
    return range(2, x.ndim)


@operator("GlobalAveragePool", ranged=True)
def global_average_pool(g: Graph, x: Tensor) -> Tensor:
    return g.mean(x, _space(x), keepdims=True)


@operator("GlobalMaxPool", ranged=True)
def global_max_pool(g: Graph, x: Tensor) -> Tensor:
    return g.reduce("max", x, _space(x), keepdims=True)


@operator("GlobalLpPool", ranged=True)
@rounded_once
def global_lp_pool(g: Graph, x: Tensor, *, p: int = 2) -> Tensor:
    return g.reduce("sum", abs(x) ** p, _space(x), keepdims=True) ** (1 / p)
