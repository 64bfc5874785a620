"""A transposed convolution as ordinary ones, for every importer."""

import math
from collections.abc import Sequence
from typing import Any

from stridewise.dialects.building.tensor import Tensor
from stridewise.dialects.op import require
from stridewise.frontends.compositions import pad_or_crop, per_channel
from stridewise.frontends.graph import Graph
from stridewise.frontends.pooling import WindowAxis
from stridewise.support.sizes import Int, known, maximum, minimum


def transposed_convolution(
    g: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, axes: Sequence[WindowAxis], groups: int
) -> Tensor:
    """An axis's padding is what is cut from the full result. Where it is negative, zeros are added."""
    channels, *others = weight.shape
    require(groups > 0 and channels % groups == 0, f"{channels} channels are not {groups} groups")
    grouped = g.reshape(weight, (groups, channels // groups, *others))
    are_plain = (
        a.dilation == 1 and known(a.low >= 0) and known(maximum(a.low, a.high) < a.taps) for a in axes
    )
    if all(are_plain) and any(axis.stride > 1 for axis in axes):
        return _by_phases(g, x, grouped, bias, axes)
    y = _by_spreading(g, x, grouped, axes)
    return y if bias is None else y + per_channel(g, bias, y)


def _by_spreading(g: Graph, x: Tensor, weight: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """A convolution with the mirrored weight, over the input with `stride - 1` zeros after each element."""
    cells = g.reshape(x, (*x.shape[:2], *(n for axis in axes for n in (axis.size, 1))))
    gaps = [(0, after) for axis in axes for after in (0, axis.stride - 1)]
    spread = g.reshape(pad_or_crop(g, cells, gaps), (*x.shape[:2], *(a.size * a.stride for a in axes)))
    widths = [(a.extent - 1 - a.low, a.extent - a.high - a.stride) for a in axes]
    return _mirrored(g, spread, weight, widths, dilations=[axis.dilation for axis in axes])


def _by_phases(
    g: Graph, x: Tensor, weight: Tensor, bias: Tensor | None, axes: Sequence[WindowAxis]
) -> Tensor:
    """Results a stride apart use the same taps. Each such phase gets filters of its own, and no zeros."""
    (groups, _, filters), rank = weight.shape[:3], len(axes)
    places = [a.size - 1 - (a.high - a.taps) // a.stride - a.low // a.stride for a in axes]

    def joined(phases: list[range]) -> Tensor:
        """Phases with as many taps share a convolution. A zero for a missing tap would spread NaNs."""
        if len(phases) == rank:
            return _phases(g, x, weight, axes, phases, places)
        axis = axes[len(phases)]
        alike = filter(None, [range(axis.taps % axis.stride), range(axis.taps % axis.stride, axis.stride)])
        return g.concat([joined([*phases, each]) for each in alike], 2 * len(phases) + 2)

    y = g.reshape(joined([]), (x.shape[0], *(n * a.stride for n, a in zip(places, axes)), groups * filters))
    y = g.transpose(y, (0, -1, *range(1, rank + 1)))
    y = y if bias is None else y + per_channel(g, bias, y)
    cuts = [(-(a.low % a.stride), -((a.high - a.taps) % a.stride)) for a in axes]
    return g.contiguous(pad_or_crop(g, y, cuts))


def _phases(
    g: Graph, x: Tensor, weight: Tensor, axes: Sequence[WindowAxis], phases: list[range], places: list[Int]
) -> Tensor:
    """Its axes are the batch, a place and a phase for each axis, the group and the filter."""
    (groups, channels, filters), rank, counts = weight.shape[:3], len(axes), list(map(len, phases))
    taps = [len(range(each.start, a.taps, a.stride)) for each, a in zip(phases, axes)]
    if 0 in taps:
        shape = (x.shape[0], *_alternating(places, counts), groups, filters)
        return g.broadcast(g.constant(0, x.dtype), shape)
    rounded = pad_or_crop(g, weight, [(0, -a.taps % a.stride) for a in axes])
    cells = g.reshape(
        rounded, (*weight.shape[:3], *(n for a in axes for n in (-(-a.taps // a.stride), a.stride)))
    )
    cells = cells[..., *_alternating(map(slice, taps), (slice(each.start, each.stop) for each in phases))]
    by_phase = g.transpose(cells, (0, 1, *range(4, cells.ndim, 2), 2, *range(3, cells.ndim, 2)))
    firsts = [a.low // a.stride for a in axes]
    y = _mirrored(
        g,
        x,
        g.reshape(by_phase, (groups, channels, math.prod(counts) * filters, *taps)),
        [(n - 1 - first, first + count - a.size) for n, first, count, a in zip(taps, firsts, places, axes)],
    )
    y = g.reshape(y, (x.shape[0], groups, *counts, filters, *places))
    return g.transpose(y, (0, *_alternating(range(rank + 3, y.ndim), range(2, rank + 2)), 1, rank + 2))


def _mirrored(g: Graph, x: Tensor, weight: Tensor, widths: list[tuple[Int, Int]], **options: Any) -> Tensor:
    """Convolves with a weight of (group, channel, filter, *window), mirrored. Negative padding crops."""
    groups, channels, filters, *window = weight.shape
    flipped = g.transpose(weight, (0, 2, 1, *range(3, weight.ndim)))[
        ..., *[slice(None, None, -1)] * len(window)
    ]
    return g.conv(
        pad_or_crop(g, x, [(minimum(low, 0), minimum(high, 0)) for low, high in widths]),
        g.reshape(flipped, (groups * filters, channels, *window)),
        padding=[(maximum(low, 0), maximum(high, 0)) for low, high in widths],
        groups=groups,
        **options,
    )


def _alternating(*sequences: Any) -> list[Any]:
    return [each for row in zip(*sequences) for each in row]
