"""Convolution and pooling."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from stridewise.dialects import elementwise
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.movement import pad_or_crop, reserve_table
from stridewise.frontends.onnx.operators.normalization import per_channel
from stridewise.frontends.onnx.registry import Ints, operator, rounded_once
from stridewise.frontends.tensor import Tensor

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


class _Axis(NamedTuple):
    """How a window slides along one spatial axis."""

    size: int
    taps: int
    stride: int
    dilation: int
    low: int
    high: int

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, ceil_mode: bool = False) -> int:
        slack = self.low + self.size + self.high - self.extent
        if not ceil_mode:
            return slack // self.stride + 1
        count = -(-slack // self.stride) + 1
        # The last window must not start in the padding after the input.
        return count - ((count - 1) * self.stride >= self.low + self.size)

    def seen(self, g: Graph, ceil_mode: bool = False) -> np.ndarray:
        """Where each tap falls in the input, at each position of the window."""
        count = self.count(ceil_mode)
        require(count > 0, f"a window of {self.extent} does not fit an axis of {self.size}")
        reserve_table(g, count * self.taps)
        return np.arange(self.taps)[:, None] * self.dilation + np.arange(count) * self.stride - self.low

    def rounded_up(self) -> "_Axis":
        """With the padding that lets the windows of "ceil_mode" fit."""
        reach = (self.count(ceil_mode=True) - 1) * self.stride + self.extent
        return self._replace(high=max(reach - self.low - self.size, 0))

    def padded_by(self, total: int, auto_pad: AutoPad) -> "_Axis":
        low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return self._replace(low=low, high=total - low)


def window_axes(x: Tensor, window: Ints, strides: Ints, dilations: Ints, pads: Ints) -> list[_Axis]:
    rank = x.ndim - 2
    strides, dilations, pads = strides or (1,) * rank, dilations or (1,) * rank, pads or (0, 0) * rank
    fits = rank > 0 and len(window) == len(strides) == len(dilations) == len(pads) / 2 == rank
    require(
        fits, f"the window {window}, strides, dilations and pads do not all fit an input of shape {x.shape}"
    )
    require(min(*window, *strides, *dilations) > 0, "window sizes, strides and dilations must be positive")
    return list(map(_Axis, x.shape[2:], window, strides, dilations, pads, pads[rank:]))


def _auto_padded(axes: list[_Axis], auto_pad: AutoPad) -> list[_Axis]:
    if auto_pad == "VALID":
        return [axis.padded_by(0, auto_pad) for axis in axes]
    if auto_pad.startswith("SAME"):
        return [
            a.padded_by(max((a.size - 1) // a.stride * a.stride + a.extent - a.size, 0), auto_pad)
            for a in axes
        ]
    return axes


def _sliding(axes: list[_Axis]) -> dict[str, Any]:
    return {
        "strides": [axis.stride for axis in axes],
        "padding": [(axis.low, axis.high) for axis in axes],
        "dilations": [axis.dilation for axis in axes],
    }


def window_of(weight: Tensor, kernel_shape: Ints) -> Ints:
    require(
        kernel_shape in ((), weight.shape[2:]),
        f'"kernel_shape" does not fit a weight of shape {weight.shape}',
    )
    return weight.shape[2:]


@operator("Conv")
def conv(
    g: Graph,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = _auto_padded(window_axes(x, window_of(weight, kernel_shape), strides, dilations, pads), auto_pad)
    y = g.conv(x, weight, groups=group, **_sliding(axes))
    return y if bias is None else y + per_channel(g, bias, y)


@operator("ConvTranspose")
def conv_transpose(
    g: Graph,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = window_axes(
        x, window_of(weight, kernel_shape), strides, dilations, () if auto_pad == "VALID" else pads
    )
    # From here on, an axis's padding is what is cut from the full result.
    for n, (axis, extra) in enumerate(zip(axes, output_padding or [0] * len(axes), strict=True)):
        full = (axis.size - 1) * axis.stride + axis.extent + extra
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[n - len(axes)] if output_shape else min(axis.size * axis.stride, full)
            axis = axis.padded_by(max(full - wanted, 0), auto_pad)
            extra += max(wanted - full, 0)
        axes[n] = axis._replace(high=axis.high - extra)
    channels, per_group, *window = weight.shape
    require(group > 0 and channels % group == 0, f"{channels} channels are not {group} groups")
    grouped = g.reshape(weight, (group, channels // group, per_group, *window))
    has_phases = all(a.dilation == 1 and a.taps % a.stride == 0 and a.low >= 0 for a in axes)
    if has_phases and any(axis.stride > 1 for axis in axes):
        return _transposed_by_phases(g, x, grouped, bias, axes)
    y = _transposed_by_spreading(g, x, grouped, axes)
    return y if bias is None else y + per_channel(g, bias, y)


def _transposed_by_spreading(g: Graph, x: Tensor, weight: Tensor, axes: list[_Axis]) -> Tensor:
    """A convolution with the mirrored weight, over the input with zeros between its elements."""
    groups, channels, filters, *window = weight.shape
    mirrored = g.transpose(weight, (0, 2, 1, *range(3, weight.ndim)))[
        ..., *[slice(None, None, -1)] * len(axes)
    ]
    return _conv_with_cropping(
        g,
        _spread(g, x, [axis.stride for axis in axes]),
        g.reshape(mirrored, (groups * filters, channels, *window)),
        # Spreading leaves zeros after the last element too.
        [(a.extent - 1 - a.low, a.extent - a.high - a.stride) for a in axes],
        dilations=[axis.dilation for axis in axes],
        groups=groups,
    )


def _transposed_by_phases(
    g: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, axes: list[_Axis]
) -> Tensor:
    """Results a stride apart use the same taps. Each such phase gets filters of its own, and no zeros."""
    (groups, channels, filters), rank, batch = weight.shape[:3], len(axes), x.shape[0]
    strides, taps = [a.stride for a in axes], [a.taps // a.stride for a in axes]
    cells = g.reshape(weight, (groups, channels, filters, *(n for pair in zip(taps, strides) for n in pair)))
    by_phase = g.transpose(cells, (0, *range(4, cells.ndim, 2), 2, 1, *range(3, cells.ndim, 2)))
    y = _conv_with_cropping(
        g,
        x,
        g.reshape(
            by_phase[..., *[slice(None, None, -1)] * rank],
            (groups * math.prod(strides) * filters, channels, *taps),
        ),
        [(n - 1 - a.low // a.stride, n - 1 - a.high // a.stride) for n, a in zip(taps, axes)],
        groups=groups,
    )
    places = y.shape[2:]
    y = g.reshape(y, (batch, groups, *strides, filters, *places))
    y = g.transpose(y, (0, 1, rank + 2, *(axis for n in range(rank) for axis in (rank + 3 + n, 2 + n))))
    y = g.reshape(y, (batch, groups * filters, *(n * stride for n, stride in zip(places, strides))))
    y = y if bias is None else y + per_channel(g, bias, y)
    return pad_or_crop(g, y, [(0, 0), (0, 0), *((-(a.low % a.stride), -(a.high % a.stride)) for a in axes)])


def _conv_with_cropping(
    g: Graph, x: Tensor, weight: Tensor, widths: list[tuple[int, int]], **options: Any
) -> Tensor:
    cropped = pad_or_crop(g, x, [(0, 0), (0, 0), *((min(low, 0), min(high, 0)) for low, high in widths)])
    return g.conv(cropped, weight, padding=[(max(low, 0), max(high, 0)) for low, high in widths], **options)


def _spread(g: Graph, x: Tensor, strides: Sequence[int]) -> Tensor:
    """Puts `stride - 1` zeros after each element of the spatial axes."""
    outer, space = x.shape[:2], x.shape[2:]
    cells = g.reshape(x, (*outer, *(n for size in space for n in (size, 1))))
    widths = [(0, 0), (0, 0), *((0, after) for stride in strides for after in (0, stride - 1))]
    return g.reshape(
        pad_or_crop(g, cells, widths), (*outer, *(n * stride for n, stride in zip(space, strides)))
    )


def _pool(g: Graph, kind: str, x: Tensor, axes: list[_Axis], ceil_mode: bool) -> Tensor:
    axes = [axis.rounded_up() for axis in axes] if ceil_mode else axes
    return g.pool(kind, x, [axis.taps for axis in axes], **_sliding(axes))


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
    axes = _auto_padded(window_axes(x, kernel_shape, strides, dilations, pads), auto_pad)
    yield _pool(g, "max", x, axes, ceil_mode)
    space, index = x.shape[2:], _first_maximum(g, x, axes, ceil_mode)
    if storage_order:
        places = (g.truncate_divide(index, math.prod(space[n + 1 :])) % size for n, size in enumerate(space))
        index = functools.reduce(g.add, (at * math.prod(space[:n]) for n, at in enumerate(places)))
    planes = g.reshape(g.iota((x.shape[0] * x.shape[1],)), (*x.shape[:2], *[1] * len(space)))
    yield planes * math.prod(space) + index


def _first_maximum(g: Graph, x: Tensor, axes: list[_Axis], ceil_mode: bool) -> Tensor:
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
    axes = _auto_padded(window_axes(x, kernel_shape, strides, dilations, pads), auto_pad)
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
    axes = _auto_padded(window_axes(x, kernel_shape, strides, (), pads), auto_pad)
    return _pool(g, "sum", x, axes, ceil_mode) / math.prod(kernel_shape)


def _counted_span(axis: _Axis, include_padding: bool) -> tuple[int, int]:
    """From the start of the padding. The padding that "ceil_mode" adds never counts."""
    return (0, axis.low + axis.size + axis.high) if include_padding else (axis.low, axis.low + axis.size)


def _counts_every_tap(axis: _Axis, ceil_mode: bool, include_padding: bool) -> bool:
    first, end = _counted_span(axis, include_padding)
    return axis.taps == 1 or (first <= 0 and (axis.count(ceil_mode) - 1) * axis.stride + axis.extent <= end)


def _taps_counted(g: Graph, axis: _Axis, ceil_mode: bool, include_padding: bool) -> Tensor:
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
    axes = _auto_padded(window_axes(x, kernel_shape, strides, dilations, pads), auto_pad)
    return _pool(g, "sum", abs(x) ** p, axes, ceil_mode) ** (1 / p)


@operator("Col2Im")
@rounded_once
def columns_to_image(
    g: Graph,
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """One axis at a time, each pixel adds up the taps that fall on it."""
    axes = window_axes(g.broadcast(0, (1, 1, *image_shape)), block_shape, strides, dilations, pads)
    rank, counts, taps = len(axes), [axis.count() for axis in axes], math.prod(block_shape)
    fits = x.ndim == 3 and x.shape[1] % taps == 0 and x.shape[2] == math.prod(counts)
    require(fits, f"shape {x.shape} is not {counts} blocks of shape {list(block_shape)}")
    outer = (x.shape[0], x.shape[1] // taps)
    paired = [2 + n + half for n in range(rank) for half in (0, rank)]
    y = g.transpose(g.reshape(x, (*outer, *block_shape, *counts)), (0, 1, *paired))
    y = g.reshape(y, (*outer, *(axis.taps * count for axis, count in zip(axes, counts))))
    for n, axis in enumerate(axes):
        y = g.reduce("max" if x.dtype == bool else "sum", g.gather(y, _taps_on_pixels(g, axis), 2 + n), 2 + n)
    return y


def _taps_on_pixels(g: Graph, axis: _Axis) -> np.ndarray:
    """A column for each pixel, of indices into `axis.seen()`, flattened. Those out of range fill it up."""
    seen = axis.seen(g).ravel()
    g._budgets.tables.spend(axis.size)
    order = np.argsort(seen, kind="stable")
    bounds = np.searchsorted(seen[order], np.arange(axis.size + 1))
    most = int(np.diff(bounds).max(initial=0))
    g._budgets.tables.spend(axis.size * most)
    at = bounds[:-1] + np.arange(most)[:, None]
    return np.where(at < bounds[1:], order.take(at, mode="clip"), seen.size).astype(np.int32)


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
