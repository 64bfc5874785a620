"""Pools, for every importer. Each has its own rule for the number of windows, and the rest is the same."""

import functools
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from stridewise.dialects import elementwise
from stridewise.dialects.building.tensor import Tensor
from stridewise.frontends.compositions import positions
from stridewise.frontends.graph import Graph
from stridewise.support.sizes import Int, bounds, known, maximum


@dataclass(frozen=True)
class WindowAxis:
    """How a window slides along one spatial axis."""

    size: Int
    taps: int
    stride: int
    dilation: int
    low: Int
    high: Int

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class PoolAxis(WindowAxis):
    """The last of its windows may overhang the padding."""

    windows: Int

    @property
    def overhang(self) -> Int:
        """The padding after the input that makes room for just these windows: a fixed amount, if one does."""
        needed = self.reach - self.size
        most = max(bounds(needed)[1], 0)
        return most if known(most - needed < self.stride) else maximum(needed, 0)

    @property
    def reach(self) -> Int:
        """Where the last window ends, from the start of the input."""
        return (self.windows - 1) * self.stride + self.extent - self.low


def pool(g: Graph, kind: str, x: Tensor, axes: Sequence[PoolAxis]) -> Tensor:
    _, window, strides, dilations, _, _, counts = zip(*map(astuple, axes))
    if 0 in counts:
        return g.broadcast(g.constant(0, x.dtype), (*x.shape[: -len(axes)], *counts))
    padding = [(axis.low, axis.overhang) for axis in axes]
    return g.pool(kind, x, window, strides, padding, dilations)


def taps_counted(g: Graph, axes: Sequence[PoolAxis], include_padding: bool, dtype: np.dtype) -> Tensor:
    """What an average divides each window's sum by. An overhang is no padding, and never counts."""
    counts = []
    for n, axis in enumerate(axes):
        first, end = (-axis.low, axis.size + axis.high) if include_padding else (0, axis.size)
        if axis.taps == 1 or (known(first <= -axis.low) and known(axis.reach <= end)):
            counts.append(g.constant(axis.taps, dtype))
            continue
        starts = _starts(g, axes, n)
        inside = _taps_before(g, axis, end - starts) - _taps_before(g, axis, first - starts)
        counts.append(g.cast(g.maximum(inside, 1), dtype))
    return functools.reduce(g.multiply, counts)


def position_of_maximum(g: Graph, x: Tensor, axes: Sequence[PoolAxis], *, last_nan: bool = False) -> Tensor:
    """For each window, the row-major position among the pooled axes of its first NaN, or first maximum."""
    rank = len(axes)
    outer, space = x.shape[:-rank], x.shape[-rank:]
    size = math.prod(space)
    # No more taps than these can fall inside the input, however large the window is.
    taps = [min(axis.taps, -(-bounds(axis.size)[1] // axis.dilation)) for axis in axes]
    place, is_inside = g.constant(0, "i64"), g.constant(True)
    for n, axis in enumerate(axes):
        starts = _starts(g, axes, n)
        tap = _taps_before(g, axis, -starts) + positions(g, (*taps, *[1] * rank), n)
        seen = starts + tap * axis.dilation
        is_inside &= (tap < axis.taps) & (seen < axis.size)
        place = place * axis.size + seen
    place = g.cast(g.where(is_inside, place, 0), "i32" if known(size < 1 << 31) else "i64")

    tap_axes = range(len(outer), len(outer) + rank)
    taken = g.gather(g.reshape(x, (*outer, size)), place, -1, checked=False)
    taken = g.where(is_inside, taken, g.constant(elementwise.identity("max", x.dtype), x.dtype))
    is_nan = g.not_equal(taken, taken)
    is_maximum = is_inside & (g.equal(taken, g.max(taken, tap_axes, keepdims=True)) | is_nan)
    first = g.min(g.where(is_maximum, place, size), tap_axes)
    # A window that holds only padding has none.
    found = g.where(first < size, first, -1)
    if last_nan:
        found = g.maximum(found, g.max(g.where(is_nan, place, -1), tap_axes))
    return g.cast(found, "i64")


def _starts(g: Graph, axes: Sequence[PoolAxis], n: int) -> Tensor:
    """Of the windows along one axis, in a shape that broadcasts against the result."""
    return positions(g, [axis.windows for axis in axes], n) * axes[n].stride - axes[n].low


def _taps_before(g: Graph, axis: PoolAxis, distance: Tensor) -> Tensor:
    """How many of a window's taps are nearer than this to its start."""
    return g.minimum(g.truncate_divide(g.maximum(distance, 0) + axis.dilation - 1, axis.dilation), axis.taps)
