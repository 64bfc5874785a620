"""Pooling."""

import functools
import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from stridewise.dialects import elementwise
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.windows.axes import (
    AutoPad,
    Axis,
    auto_padded,
    sliding,
    window_axes,
)
from stridewise.frontends.onnx.registry import Ints, operator, rounded_once
from stridewise.frontends.tensor import Tensor


def _pool(g: Graph, kind: str, x: Tensor, axes: list[Axis], ceil_mode: bool) -> Tensor:
    axes = [axis.rounded_up() for axis in axes] if ceil_mode else axes
    return g.pool(kind, x, [axis.taps for axis in axes], **sliding(axes))


@operator("MaxPool")
def max_pool(
    g: Graph,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: Literal[0, 1] = 0,
    strides: Ints = (),
) -> Iterator[Tensor]:
    axes = auto_padded(window_axes(x, kernel_shape, strides, dilations, pads), auto_pad)
    yield _pool(g, "max", x, axes, ceil_mode)
    space, index = x.shape[2:], _first_maximum(g, x, axes, ceil_mode)
    if storage_order:
        places = (g.truncate_divide(index, math.prod(space[n + 1 :])) % size for n, size in enumerate(space))
        index = functools.reduce(g.add, (at * math.prod(space[:n]) for n, at in enumerate(places)))
    planes = g.reshape(g.iota((x.shape[0] * x.shape[1],)), (*x.shape[:2], *[1] * len(space)))
    yield planes * math.prod(space) + index


def _first_maximum(g: Graph, x: Tensor, axes: list[Axis], ceil_mode: bool) -> Tensor:
    """Its row-major position in its own plane, for each window."""
    rank, size = len(axes), math.prod(x.shape[2:])
    terms = []
    for n, axis in enumerate(axes):
        seen = axis.seen(g, ceil_mode)
        term = np.where((seen >= 0) & (seen < axis.size), seen * math.prod(x.shape[3 + n :]), size)
        own = [1] * (2 * rank)
        own[n], own[rank + n] = term.shape
        terms.append(g.constant(term.reshape(own), "i64" if size * rank >> 31 else "i32"))
    place, taps = functools.reduce(g.add, terms), range(2, 2 + rank)
    taken = g.gather(g.reshape(x, (*x.shape[:2], size)), place, 2)
    taken = g.where(place < size, taken, g.constant(elementwise.identity("max", x.dtype), x.dtype))
    found = g.equal(taken, g.max(taken, taps, keepdims=True)) | g.not_equal(taken, taken)
    return g.min(g.where(found, place, size), taps)


@operator("AveragePool")
@rounded_once
def average_pool(
    g: Graph,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = auto_padded(window_axes(x, kernel_shape, strides, dilations, pads), auto_pad)
    total = _pool(g, "sum", x, axes, ceil_mode)
    if all(_counts_every_tap(axis, ceil_mode, count_include_pad) for axis in axes):
        return total / math.prod(kernel_shape)
    counts = (g.cast(_taps_counted(g, axis, ceil_mode, count_include_pad), x.dtype) for axis in axes)
    placed = (count[:, *[None] * (len(axes) - 1 - n)] for n, count in enumerate(counts))
    return total / functools.reduce(g.multiply, placed)


def mean_over_whole_windows(
    g: Graph, x: Tensor, *, kernel_shape: Ints, auto_pad: AutoPad, ceil_mode: bool, pads: Ints, strides: Ints
) -> Tensor:
    """Unlike in AveragePool, even the padding that "ceil_mode" adds counts."""
    axes = auto_padded(window_axes(x, kernel_shape, strides, (), pads), auto_pad)
    return _pool(g, "sum", x, axes, ceil_mode) / math.prod(kernel_shape)


def _counted_span(axis: Axis, include_padding: bool) -> tuple[int, int]:
    """From the start of the padding. The padding that "ceil_mode" adds never counts."""
    return (0, axis.low + axis.size + axis.high) if include_padding else (axis.low, axis.low + axis.size)


def _counts_every_tap(axis: Axis, ceil_mode: bool, include_padding: bool) -> bool:
    first, end = _counted_span(axis, include_padding)
    return axis.taps == 1 or (first <= 0 and (axis.count(ceil_mode) - 1) * axis.stride + axis.extent <= end)


def _taps_counted(g: Graph, axis: Axis, ceil_mode: bool, include_padding: bool) -> Tensor:
    """At each position of the window."""
    starts = g.iota((axis.count(ceil_mode),)) * axis.stride
    before_first, before_end = (
        g.minimum(g.maximum(g.truncate_divide(at + axis.dilation - 1 - starts, axis.dilation), 0), axis.taps)
        for at in _counted_span(axis, include_padding)
    )
    return g.maximum(before_end - before_first, 1)


@operator("LpPool")
@rounded_once
def lp_pool(
    g: Graph,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = auto_padded(window_axes(x, kernel_shape, strides, dilations, pads), auto_pad)
    return _pool(g, "sum", abs(x) ** p, axes, ceil_mode) ** (1 / p)


def _space(x: Tensor) -> range:
    require(x.ndim > 2, f"an input of shape {x.shape} has no spatial axes")
    return range(2, x.ndim)


@operator("GlobalAveragePool")
def global_average_pool(g: Graph, x: Tensor) -> Tensor:
    return g.mean(x, _space(x), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(g: Graph, x: Tensor) -> Tensor:
    return g.reduce("max", x, _space(x), keepdims=True)


@operator("GlobalLpPool")
@rounded_once
def global_lp_pool(g: Graph, x: Tensor, *, p: int = 2) -> Tensor:
    return g.reduce("sum", abs(x) ** p, _space(x), keepdims=True) ** (1 / p)
