"""Convolution and pooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.frontends.aten.descriptions import Described
from stridewise.frontends.aten.registry import operator
from stridewise.frontends.compositions import per_channel
from stridewise.frontends.graph import Graph
from stridewise.frontends.pooling import PoolAxis, WindowAxis, pool, position_of_maximum, taps_counted
from stridewise.frontends.transposed_convolution import transposed_convolution
from stridewise.support import dtypes
from stridewise.support.sizes import is_fixed

Ints = Sequence[int]

_MOST_UNROLLED_TAPS = 9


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
) -> Tensor:
    strides, padding, dilations = _each(x.ndim - 2, strides, padding, dilations)
    if transposed:
        ends = [pad - extra for pad, extra in zip(padding, *_each(x.ndim - 2, output_padding))]
        axes = list(map(WindowAxis, x.shape[2:], weight.shape[2:], strides, dilations, padding, ends))
        return transposed_convolution(g, x, weight, bias, axes, groups)
    y = g.conv(x, weight, strides, list(zip(padding, padding)), dilations, groups)
    return y if bias is None else y + per_channel(g, bias, y)


def _pool_axes(
    rank: int, x: Tensor, result: Described, window: Ints, strides: Ints, padding: Ints, dilations: Ints
) -> list[PoolAxis]:
    """The result's shape already says what `ceil_mode` does."""
    lists = _each(rank, window, strides or window, dilations, padding, padding)
    return list(map(PoolAxis, x.shape[-rank:], *lists, result.shape[-rank:]))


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
    axes = _pool_axes(rank, x, result[0], window, strides, padding, dilations)
    return pool(g, "max", x, axes), lambda: position_of_maximum(g, x, axes, last_nan=True)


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
    axes = _pool_axes(rank, x, result, window, strides, padding, [1])
    total = pool(g, "sum", widened(x), axes)
    divisors = divisor or taps_counted(g, axes, padding_counts, total.dtype)
    return total / divisors if dtypes.is_float(x.dtype) else g.truncate_divide(total, divisors)


@operator("_adaptive_avg_pool2d")
def adaptive_average_pool(g: Graph, x: Tensor, _: Ints, *, result: Described) -> Tensor | None:
    """Unless the windows tile the input, the decomposition has a term for each tap."""
    axes = list(zip(x.shape[-2:], result.shape[-2:]))
    if is_fixed(axes) and (
        not any(size % windows for size, windows in axes)
        or math.prod(size // windows + 2 for size, windows in axes) <= _MOST_UNROLLED_TAPS
    ):
        return None
    taken, counts = widened(x), []
    for axis in (x.ndim - 1, x.ndim - 2):
        size, windows = x.shape[axis], result.shape[axis]
        window = g.iota((windows, 1))
        start = g.truncate_divide(window * size, windows)
        end = g.truncate_divide((window + 1) * size + (windows - 1), windows)
        place = start + g.iota((size // windows + 2,))
        # An unchecked index that is out of range gives zero.
        taken = g.gather(taken, g.where(place < end, place, size), axis, checked=False)
        counts.append(end - start)
    return g.sum(taken, (-3, -1)) / g.cast(counts[1] * g.transpose(counts[0]), taken.dtype)


for _rank in (2, 3):
    operator(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    operator(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
