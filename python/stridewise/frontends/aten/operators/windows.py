"""Convolution and pooling."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise import dtypes
from stridewise.frontends.aten.descriptions import Described
from stridewise.frontends.aten.operators.movement import pad_or_crop
from stridewise.frontends.aten.operators.operands import per_channel, widened
from stridewise.frontends.aten.registry import operator
from stridewise.frontends.compositions import mirrored, positions, with_gaps
from stridewise.frontends.graph import Graph
from stridewise.frontends.tensor import Tensor

Ints = Sequence[int]


def _each(rank: int, *lists: Ints) -> list[list[int]]:
    """One number may stand for all axes."""
    return [list(values) * (rank // len(values)) for values in lists]


@operator("convolution")
def convolution(
    g: Graph,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *,
    result: Described,
) -> Tensor:
    strides, padding, dilations = _each(x.ndim - 2, strides, padding, dilations)
    if transposed:
        reaches = [(taps - 1) * dilation for taps, dilation in zip(weight.shape[2:], dilations)]
        x = with_gaps(g, x, strides)
        sizes = zip(reaches, padding, x.shape[2:], result.shape[2:])
        x = pad_or_crop(g, x, [(reach - pad, want + pad - have) for reach, pad, have, want in sizes])
        grouped = g.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
        y = g.conv(x, mirrored(g, grouped), dilations=dilations, groups=groups)
    else:
        y = g.conv(x, weight, strides, list(zip(padding, padding)), dilations, groups)
    return y if bias is None else y + per_channel(g, bias, y)


def _widths(
    x: Tensor, counts: Ints, window: Ints, strides: Ints, padding: Ints, dilations: Ints
) -> list[Any]:
    """The padding that gives these numbers of positions, which `ceil_mode` may have rounded up."""
    axes = zip(x.shape[-len(window) :], counts[-len(window) :], window, strides, padding, dilations)
    return [
        (low, max((count - 1) * stride + (taps - 1) * dilation + 1 - low - size, 0))
        for size, count, taps, stride, low, dilation in axes
    ]


def _max_pool(
    rank: int,
    g: Graph,
    x: Tensor,
    window: Ints,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    ceil_mode: bool,
    *,
    result: Sequence[Described],
) -> tuple[Any, ...]:
    window, strides, padding, dilations = _each(rank, window, strides or window, padding, dilations)
    widths = _widths(x, result[0].shape, window, strides, padding, dilations)
    peaks = g.pool("max", x, window, strides, widths, dilations)

    def indices() -> Tensor:
        space, counts = x.shape[-rank:], peaks.shape[-rank:]
        places = sum(positions(g, space, a) * math.prod(space[a + 1 :]) for a in range(rank))
        values, places = pad_or_crop(g, x, widths), pad_or_crop(g, g.broadcast(places, space), widths, -1)
        found = g.constant(-1, dtypes.I64)
        for taps in itertools.product(*map(range, window)):
            steps = zip(taps, dilations, strides, counts)
            key = (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in steps))
            # The first of equal values wins, but the last NaN.
            wins = (g.equal(values[key], peaks) & (found < 0)) | g.not_equal(values[key], values[key])
            found = g.where(wins, places[key], found)
        return found

    return peaks, indices


def _average_pool(
    rank: int,
    g: Graph,
    x: Tensor,
    window: Ints,
    strides: Ints,
    padding: Ints,
    ceil_mode: bool,
    padding_counts: bool,
    divisor: int | None,
    *,
    result: Described,
) -> Tensor:
    window, strides, padding = _each(rank, window, strides or window, padding)
    widths = _widths(x, result.shape, window, strides, padding, [1] * rank)
    total = g.pool("sum", widened(g, x), window, strides, widths)
    taps_inside = []
    for size, count, taps, stride, pad in zip(
        x.shape[-rank:], result.shape[-rank:], window, strides, padding
    ):
        starts, margin = np.arange(count) * stride - pad, pad if padding_counts else 0
        inside = np.minimum(starts + taps, size + margin) - np.maximum(starts, -margin)
        taps_inside.append(inside[:1] if np.all(inside == inside[0]) else inside)
    divisors = g.constant(divisor or math.prod(np.ix_(*taps_inside)), total.dtype)
    return total / divisors if dtypes.is_float(x.dtype) else g.truncate_divide(total, divisors)


for _rank in (2, 3):
    operator(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    operator(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
