"""Operators that read images at positions computed at run time, as one gather of all taps and their sum."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from stridewise.dialects.building.assumptions import shaped
from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.compositions import clipped, per_channel, positions
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.windows.convolution import ConvWindow
from stridewise.frontends.onnx.registry import operator, rounded_once
from stridewise.support import dtypes
from stridewise.support.sizes import Int, known, maximum

Padding = Literal["zeros", "border", "reflection"]
_CUBIC_COEFFICIENT = -0.75
# Positions are clipped to this, so that a tap's index fits in i32.
_FARTHEST = 2.0**30


class Taps(NamedTuple):
    """Along one image axis. The first axis of each tensor counts the taps, and the others the points."""

    pixel: Tensor
    weight: Tensor


def taps_at(g: Graph, at: Tensor, mode: str = "linear") -> Taps:
    at = clipped(g, at, -_FARTHEST, _FARTHEST)[None]
    if mode == "nearest":
        return Taps(g.cast(g.rint(at), "i32"), g.constant([1], at.dtype)[(..., *[None] * (at.ndim - 1))])
    reach, below = 1 if mode == "linear" else 2, g.floor(at)
    step = g.cast(positions(g, (2 * reach, *at.shape[1:]), 0), "i32") + (1 - reach)
    distance = abs(at - below - step)
    if mode == "linear":
        return Taps(g.cast(below, "i32") + step, 1 - distance)
    near = ((_CUBIC_COEFFICIENT + 2) * distance - (_CUBIC_COEFFICIENT + 3)) * distance * distance + 1
    far = _CUBIC_COEFFICIENT * (((distance - 5) * distance + 8) * distance - 4)
    return Taps(g.cast(below, "i32") + step, g.where(distance <= 1, near, far))


def weighted_taps(g: Graph, x: Tensor, image: Tensor, axes: Sequence[Taps]) -> Tensor:
    """Shape (channel, one axis of taps for each image axis, *points). A tap outside its image is zero."""
    batch, channels, *space = x.shape
    pixels = batch * math.prod(space)
    flat = g.cast(image, "i32" if known(pixels < 1 << 31) else "i64")
    checks, weights = [(image >= 0) & (image < batch)], []
    for n, (taps, size) in enumerate(zip(axes, space, strict=True)):
        own_axis = (*[None] * n, slice(None), *[None] * (len(axes) - 1 - n))
        index = taps.pixel[own_axis]
        flat = flat * size + index
        checks.append(g.cast(index, "u32") < size)
        weights.append(taps.weight[own_axis])
    planes = g.reshape(g.transpose(x, (1, 0, *range(2, x.ndim))), (channels, pixels))
    taken = g.gather(planes, g.where(functools.reduce(g.bitwise_and, checks), flat, pixels), 1, checked=False)
    return taken * functools.reduce(g.multiply, weights)


def _interpolated(g: Graph, x: Tensor, axes: Sequence[Taps]) -> Tensor:
    """Shape (channel, *points), where the first axis of the points is the batch."""
    image = positions(g, axes[0].pixel.shape[1:], 0)
    taps = weighted_taps(g, x, image, axes)
    if all(each.pixel.shape[0] == 1 for each in axes):
        return taps[:, *[0] * len(axes)]
    return g.sum(taps, range(1, 1 + len(axes)))


def _moved_inside(g: Graph, index: Tensor, size: Int, padding: Padding, align_corners: bool) -> Tensor:
    if padding != "reflection":
        return index if padding == "zeros" else clipped(g, index, 0, size - 1)
    # The mirror stands on the outermost pixels if corners are aligned, and otherwise just beyond them.
    period = maximum(2 * size - 2 * align_corners, 1)
    phase = index % period
    return g.minimum(phase, period - (not align_corners) - phase)


@operator("GridSample", ranged=True)
@rounded_once
def grid_sample(
    g: Graph,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: bool = False,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Padding = "zeros",
) -> Tensor:
    misfit = f"a grid of shape {grid.shape} does not fit an input of shape {x.shape}"
    require(x.ndim > 2, misfit)
    grid = shaped(g, grid, (x.shape[0], *[None] * (x.ndim - 2), x.ndim - 2), misfit)
    axes = []
    for n, size in enumerate(x.shape[2:]):
        given = grid[..., -1 - n]
        at = (given + 1) / 2 * (size - 1) if align_corners else ((given + 1) * size - 1) / 2
        index, weight = taps_at(g, at, mode.removeprefix("bi"))
        weight = g.cast(weight, x.dtype) if mode == "nearest" and x.dtype != dtypes.BOOL else weight
        axes.append(Taps(_moved_inside(g, index, size, padding_mode, bool(align_corners)), weight))
    return g.transpose(_interpolated(g, x, axes), (1, 0, *range(2, x.ndim)))


@operator("DeformConv", ranged=True)
@rounded_once
def deform_conv(
    g: Graph,
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    conv: ConvWindow,
    offset_group: int = 1,
) -> Tensor:
    """Samples what each tap of each window sees, and multiplies those columns by the filters."""
    window, sliding, group = weight.shape[2:], conv.axes(x, weight), conv.group
    (batch, channels, *space), filters = x.shape, weight.shape[0]
    fits = min(group, offset_group) > 0 and channels == weight.shape[1] * group
    require(
        fits and filters % group == channels % offset_group == 0,
        f"a weight of shape {weight.shape} in {group} groups, with {offset_group} of offsets, "
        f"does not fit input {x.shape}",
    )
    rank, taps, counts = len(window), math.prod(window), tuple(axis.positions() for axis in sliding)
    for name, given, each in (("offset", offset, rank), ("mask", mask, 1)):
        wanted = (batch, offset_group * taps * each, *counts)
        if given is not None:
            shaped(g, given, wanted, f'"{name}" must have shape {wanted}')
    # The same sizes, as ones that cannot be negative.
    counts = offset.shape[2:]
    points = (batch * offset_group, *window, *counts)
    offset = g.reshape(offset, (*points[: 1 + rank], rank, *counts))
    axes = []
    for n, axis in enumerate(sliding):
        tap, position = positions(g, points, 1 + n), positions(g, points, 1 + rank + n)
        regular = position * axis.stride + tap * axis.dilation - axis.low
        axes.append(taps_at(g, offset[..., n, *[slice(None)] * rank] + regular))
    seen = _interpolated(g, g.reshape(x, (points[0], channels // offset_group, *space)), axes)
    seen = seen if mask is None else seen * g.reshape(mask, points)
    depth = weight.shape[1] * taps
    columns = g.reshape(
        g.transpose(seen, (1, 0, *range(2, seen.ndim))), (batch, group, depth, math.prod(counts))
    )
    y = g.reshape(g.reshape(weight, (group, filters // group, depth)) @ columns, (batch, filters, *counts))
    return y if bias is None else y + per_channel(g, bias, y)
