"""Which elements each result of a Resize reads along one axis, and with what weights.

Where the axis is fixed, NumPy computes that into tables. Where it changes, the kernel does. The formulas
serve both, through `xp`, which is NumPy or the graph.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stridewise.dialects.building.tensor import Tensor
from stridewise.frontends.compositions import clipped
from stridewise.frontends.graph import Graph
from stridewise.frontends.onnx.operators.movement import reserve_table
from stridewise.support import sizes
from stridewise.support.sizes import Int

# An array or a tensor.
Numbers = Any
# With more taps than a cubic has, a reduction is smaller than a chain of additions.
_MAX_UNROLLED_TAPS = 4
# Computing a filter takes several times its own memory.
_TAPS_AT_A_TIME = 1 << 18


class Axis(NamedTuple):
    """In f32, as in ONNX Runtime and PyTorch, so that a position between two elements rounds as theirs do."""

    size: Int
    new_size: Int
    # A tensor, if it changes.
    scale: Numbers
    # The region of interest, as fractions of the axis.
    start: np.float32
    end: np.float32

    @property
    def is_fixed(self) -> bool:
        return sizes.is_fixed((self.size, self.new_size))

    @property
    def is_whole(self) -> bool:
        return (self.start, self.end) == (0, 1)


def _real(xp: Any, size: Int) -> Numbers:
    return np.float32(size) if xp is np else xp.constant(size, "f32")


def _unless_single(xp: Any, axis: Axis, general: Numbers, single: Numbers) -> Numbers:
    if sizes.known(axis.new_size > 1):
        return general
    return xp.where(_real(xp, axis.new_size) > 1, general, single)


def _half_pixel(xp: Any, x: Numbers, axis: Axis) -> Numbers:
    return (x + 0.5) / axis.scale - 0.5


def _symmetric(xp: Any, x: Numbers, axis: Axis) -> Numbers:
    size = _real(xp, axis.size)
    offset = size / 2 * (1 - _real(xp, axis.new_size) / (size * axis.scale))
    return xp.astype(_half_pixel(xp, xp.astype(x, np.float64), axis) + offset, np.float32)


def _aligned(xp: Any, x: Numbers, axis: Axis) -> Numbers:
    return x * (axis.size - 1) / sizes.maximum(axis.new_size - 1, 1)


def _cropped(xp: Any, x: Numbers, axis: Axis) -> Numbers:
    last = _real(xp, axis.size - 1)
    general = last * axis.start + _aligned(xp, x * (axis.end - axis.start), axis)
    return _unless_single(xp, axis, general, x + last * (0.5 * (axis.start + axis.end)))


# From an index in the result to a position in the input.
COORDINATES: dict[str, Callable[[Any, Numbers, Axis], Numbers]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda xp, x, axis: _unless_single(xp, axis, _half_pixel(xp, x, axis), x),
    "align_corners": _aligned,
    "asymmetric": lambda xp, x, axis: x / axis.scale,
    "tf_half_pixel_for_nn": lambda xp, x, axis: (x + 0.5) / axis.scale,
    "tf_crop_and_resize": _cropped,
}
# ONNX Runtime takes a position this close to the middle of two elements as a tie.
_TIE = 1e-6
ROUNDINGS: dict[str, Callable[[Any, Numbers], Numbers]] = {
    "round_prefer_floor": lambda xp, x: (low := xp.floor(x)) + (x - low - 0.5 > _TIE),
    "round_prefer_ceil": lambda xp, x: (low := xp.floor(x)) + (x - low - 0.5 >= -_TIE),
    "floor": lambda xp, x: xp.floor(x),
    "ceil": lambda xp, x: xp.ceil(x),
}


def source_positions(g: Graph, axis: Axis, transformation: str, taps: Int) -> Numbers:
    """A tensor has them once for each tap, so that one kernel can make every index and weight."""
    if axis.is_fixed:
        reserve_table(g, axis.new_size, taps)
        indices = np.arange(axis.new_size, dtype=np.float32)
        return COORDINATES[transformation](np, indices, axis).astype(np.float64)
    x = g.iota([taps, axis.new_size], 1, "f32")
    at = COORDINATES[transformation](g, x, axis)
    # An axis whose scale is 1 is left alone, which the other formulas do by themselves.
    would_move = transformation.startswith(("align", "tf")) and axis.is_whole
    return g.where(g.equal(axis.scale, 1), x, at) if would_move and isinstance(axis.scale, Tensor) else at


def nearest(g: Graph, x: Tensor, position: int, axis: Axis, at: Numbers, rounding: str) -> Tensor:
    xp, at = (np, at) if axis.is_fixed else (g, at[0])
    return g.gather(x, _indices(xp, ROUNDINGS[rounding](xp, at), axis), position, checked=False)


class Filter(NamedTuple):
    """Without a cubic's coefficient it is linear."""

    cubic: float | None
    antialias: bool
    exclude_outside: bool

    def stretch(self, g: Graph, axis: Axis) -> Numbers:
        if not self.antialias:
            return 1
        if isinstance(axis.scale, Tensor):
            return 1 if sizes.known(axis.new_size >= axis.size) else 1 / g.minimum(axis.scale, 1)
        return 1 / min(float(axis.scale), 1)

    def reach(self, g: Graph, axis: Axis) -> Int:
        """Half the number of taps."""
        radius = 1 if self.cubic is None else 2
        if isinstance(stretch := self.stretch(g, axis), Tensor):
            return sizes.maximum((radius * axis.size - 1) // axis.new_size + 1, radius)
        return math.ceil(radius * stretch)

    def taps(self, xp: Any, at: Numbers, offsets: Numbers, axis: Axis, stretch: Numbers) -> tuple[Any, Any]:
        """The indices and weights of those at these offsets, before the weights are scaled to sum to 1."""
        indices = xp.floor(at) + offsets
        distance, a = abs(indices - at), self.cubic
        distance = distance if stretch == 1 else distance / stretch
        if a is None:
            weights = xp.maximum(1 - distance, 0)
        else:
            near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
            far = a * (((distance - 5) * distance + 8) * distance - 4)
            weights = xp.where(distance <= 1, near, xp.where(distance < 2, far, 0))
        if self.exclude_outside:
            weights = weights * ((indices >= 0) & (indices < axis.size))
        return _indices(xp, indices, axis), weights


def interpolated(g: Graph, x: Tensor, position: int, axis: Axis, at: Numbers, kernel: Filter) -> Tensor:
    def weighted(indices: Numbers, weights: Numbers) -> Tensor:
        factors = g.cast(weights, x.dtype) if isinstance(weights, Tensor) else g.constant(weights, x.dtype)
        return g.gather(x, indices, position, checked=False) * on_axis(factors, position, x.ndim)

    stretch, reach = kernel.stretch(g, axis), kernel.reach(g, axis)
    if axis.is_fixed:
        offsets = np.arange(1 - reach, reach + 1)[:, None]
        pieces = np.array_split(at, min(len(at) * reach // _TAPS_AT_A_TIME, len(at)) + 1)
        found = (kernel.taps(np, piece, offsets, axis, stretch) for piece in pieces)
        indices, weights = (np.concatenate(parts, 1) for parts in zip(*found))
        weights /= _nonzero(np, weights.sum(0))
    else:
        steps = g.iota(at.shape, 0, x.dtype) + (1 - reach)
        indices, weights = kernel.taps(g, g.cast(at, x.dtype), steps, axis, stretch)
        if kernel.exclude_outside or stretch != 1:
            weights = weights / _nonzero(g, g.sum(weights, 0))
    if isinstance(reach, int) and 2 * reach <= _MAX_UNROLLED_TAPS:
        return functools.reduce(g.add, map(weighted, indices, weights))
    return g.sum(weighted(indices, weights), position)


def on_axis(values: Numbers, position: int, rank: int) -> Numbers:
    return values[..., *[None] * (rank - position - 1)]


def _indices(xp: Any, whole: Numbers, axis: Axis) -> Numbers:
    if xp is np:
        return np.clip(whole, 0, axis.size - 1).astype(np.int32)
    return clipped(xp, xp.cast(whole, "i32"), 0, axis.size - 1)


def _nonzero(xp: Any, totals: Numbers) -> Numbers:
    return xp.where(xp.equal(totals, 0), 1, totals)
