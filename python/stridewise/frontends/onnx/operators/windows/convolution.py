"""Convolution, and its transpose."""

import math
from dataclasses import dataclass, replace
from typing import Any

from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.compositions import mirrored, pad_or_crop, per_channel, with_gaps
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.windows.axes import AutoPad, Axis, Sliding, auto_padded
from stridewise.frontends.onnx.registry import Ints, operator
from stridewise.support.sizes import Int, known, maximum, minimum


@dataclass(frozen=True, kw_only=True)
class ConvWindow(Sliding):
    auto_pad: AutoPad = "NOTSET"
    group: int = 1
    kernel_shape: Ints = ()

    def axes(self, x: Tensor, weight: Tensor) -> list[Axis]:
        """Before any automatic padding."""
        taps = tuple(map(int, weight.shape[2:]))
        require(
            self.kernel_shape in ((), taps), f'"kernel_shape" does not fit a weight of shape {weight.shape}'
        )
        return (replace(self, pads=()) if self.auto_pad == "VALID" else self).over(x.shape, taps)


@operator("Conv", ranged=True)
def conv(g: Graph, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, window: ConvWindow) -> Tensor:
    axes = auto_padded(window.axes(x, weight), window.auto_pad)
    strides, padding, dilations = zip(*((a.stride, (a.low, a.high), a.dilation) for a in axes))
    y = g.conv(x, weight, strides, padding, dilations, window.group)
    return y if bias is None else y + per_channel(g, bias, y)


@operator("ConvTranspose", ranged=True)
def conv_transpose(
    g: Graph,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    window: ConvWindow,
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Tensor:
    axes, auto_pad, group = window.axes(x, weight), window.auto_pad, window.group
    # From here on, an axis's padding is what is cut from the full result.
    for n, (axis, extra) in enumerate(zip(axes, output_padding or [0] * len(axes), strict=True)):
        full = (axis.size - 1) * axis.stride + axis.extent + extra
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[n - len(axes)] if output_shape else minimum(axis.size * axis.stride, full)
            axis = axis.padded_by(maximum(full - wanted, 0), auto_pad)
            extra += maximum(wanted - full, 0)
        axes[n] = replace(axis, high=axis.high - extra)
    channels, per_group, *taps = weight.shape
    require(group > 0 and channels % group == 0, f"{channels} channels are not {group} groups")
    grouped = g.reshape(weight, (group, channels // group, per_group, *taps))
    has_phases = all(a.dilation == 1 and a.taps % a.stride == 0 and known(a.low >= 0) for a in axes)
    if has_phases and any(axis.stride > 1 for axis in axes):
        return _transposed_by_phases(g, x, grouped, bias, axes)
    y = _transposed_by_spreading(g, x, grouped, axes)
    return y if bias is None else y + per_channel(g, bias, y)


def channels_first(g: Graph, x: Tensor) -> Tensor:
    return g.transpose(x, (0, -1, *range(1, x.ndim - 1)))


def channels_back(g: Graph, x: Tensor) -> Tensor:
    return g.transpose(x, (0, *range(2, x.ndim), 1))


def _transposed_by_spreading(g: Graph, x: Tensor, weight: Tensor, axes: list[Axis]) -> Tensor:
    """A convolution with the mirrored weight, over the input with zeros between its elements."""
    return _conv_with_cropping(
        g,
        with_gaps(g, x, [axis.stride for axis in axes]),
        mirrored(g, weight),
        # Spreading leaves zeros after the last element too.
        [(a.extent - 1 - a.low, a.extent - a.high - a.stride) for a in axes],
        dilations=[axis.dilation for axis in axes],
        groups=weight.shape[0],
    )


def _transposed_by_phases(
    g: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, axes: list[Axis]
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
    return pad_or_crop(g, y, [(-(a.low % a.stride), -(a.high % a.stride)) for a in axes])


def _conv_with_cropping(
    g: Graph, x: Tensor, weight: Tensor, widths: list[tuple[Int, Int]], **options: Any
) -> Tensor:
    cropped = pad_or_crop(g, x, [(minimum(low, 0), minimum(high, 0)) for low, high in widths])
    return g.conv(
        cropped, weight, padding=[(maximum(low, 0), maximum(high, 0)) for low, high in widths], **options
    )
