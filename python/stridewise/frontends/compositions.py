"""Compositions of ops that more than one importer needs."""

import math
from collections.abc import Sequence

import numpy as np

from stridewise.dialects.building import arguments, checks
from stridewise.dialects.building.assumptions import assume, assume_equal, fitted
from stridewise.dialects.building.tensor import Tensor, widened
from stridewise.dialects.op import require
from stridewise.frontends.graph import Graph, Operand
from stridewise.support import dtypes
from stridewise.support.sizes import Int, equal, known, maximum, possible


def assume_shape(g: Graph, shape: Sequence[Int]) -> None:
    """For sizes that a model has computed."""
    for size in shape:
        assume(g, size >= 0, f"shape {tuple(shape)} has a negative size")


def expanded(g: Graph, x: Tensor, shapes: Sequence[tuple[Int, ...]]) -> Tensor:
    """Broadcast together with shapes that no operand has, so that nothing else holds them to the result."""
    result = arguments.broadcast_shape([x.shape, *shapes])
    for shape in shapes:
        for asked, size in zip(reversed(shape), reversed(result)):
            assume(g, asked == 1 or equal(asked, size), f"cannot expand {x.shape} to {shape}")
    return g.broadcast(x, result)


def stack(g: Graph, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    shapes = list(dict.fromkeys(x.shape for x in tensors))
    require(shapes, "there is nothing to stack")
    for other in shapes[1:]:
        assume_equal(g, shapes[0], other, f"cannot stack tensors of shapes {shapes[0]} and {other}")
    axis = arguments.axis(axis, len(shapes[0]) + 1)
    return g.concat([g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in tensors], axis)


def positions(g: Graph, shape: Sequence[Int], axis: int) -> Tensor:
    """The indices along one axis, in a shape that broadcasts against `shape`."""
    axis %= len(shape)
    return g.iota([size if a == axis else 1 for a, size in enumerate(shape)], axis)


def position_of(
    g: Graph, extreme: Tensor, x: Tensor, axis: int, keepdims: bool, last: bool = False
) -> Tensor:
    """Of each row's extreme, as i64. A NaN is the extreme of its row, as in NumPy and PyTorch."""
    axis %= x.ndim
    found = g.equal(x, extreme) | g.isnan(x) if dtypes.is_float(x.dtype) else g.equal(x, extreme)
    dtype = dtypes.I32 if known(x.shape[axis] < 1 << 31) else dtypes.I64
    places = g.iota([size if a == axis else 1 for a, size in enumerate(x.shape)], axis, dtype)
    pick, otherwise = ("max", 0) if last else ("min", x.shape[axis] - 1)
    return g.cast(g.reduce(pick, g.where(found, places, otherwise), axis, keepdims), dtypes.I64)


def embedding(g: Graph, table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """A gather whose indices cannot count from the end."""
    checks.indices(g, indices, table.shape[axis], from_end=False)
    return g.gather(table, indices, axis, checked=False)


def cast_marking_nan(g: Graph, x: Tensor, dtype: np.dtype) -> Tensor:
    """As an i64, NaN is the least value, as on x86. Zero would pass for a real index or category."""
    result = g.cast(x, dtype)
    if dtype != dtypes.I64 or not dtypes.is_float(x.dtype):
        return result
    return g.where(g.isnan(x), np.iinfo(dtype).min, result)


def clipped(g: Graph, x: Tensor, low: Operand, high: Operand) -> Tensor:
    return g.minimum(g.maximum(x, low), high)


def inverse_deviation(g: Graph, x: Tensor, axes: Sequence[int], epsilon: float, *, centered: bool) -> Tensor:
    """What a layernorm multiplies each row by, in f32 at least."""
    x = widened(x)
    deviation = x - g.mean(x, axes, keepdims=True) if centered else x
    return 1 / g.sqrt(g.mean(deviation * deviation, axes, keepdims=True) + epsilon)


def gelu(g: Graph, x: Tensor, *, with_tanh: bool) -> Tensor:
    if with_tanh:
        return x * 0.5 * (g.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (g.erf(x * math.sqrt(0.5)) + 1)


def pad_or_crop(g: Graph, x: Tensor, widths: Sequence[tuple[Int, Int]], fill: Operand = 0) -> Tensor:
    """Along the last axes. A negative width takes elements away."""
    widths = [(0, 0)] * (x.ndim - len(widths)) + list(widths)
    sizes = [low + size + high for size, (low, high) in zip(x.shape, widths)]
    for size in sizes:
        assume(g, size >= 0, f"padding {widths} takes more than shape {x.shape} has")
    if any(possible(amount > 0) for pair in widths for amount in pair):
        x = g.pad(x, [(maximum(low, 0), maximum(high, 0)) for low, high in widths], fill)
    starts = [maximum(-low, 0) for low, _ in widths]
    return fitted(g, x[tuple(slice(start, start + size) for start, size in zip(starts, sizes))], sizes)


def tiled(g: Graph, x: Tensor, counts: Sequence[Int]) -> Tensor:
    assume_shape(g, counts)
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    spaced = g.reshape(x, [n for size in sizes for n in (1, size)])
    repeated = g.broadcast(spaced, [n for pair in zip(counts, sizes) for n in pair])
    return g.reshape(repeated, [count * size for count, size in zip(counts, sizes)])


def per_channel(g: Graph, values: Tensor, x: Tensor) -> Tensor:
    """One value for each channel of `x`, in a shape that broadcasts against it."""
    channels = x.shape[1] if x.ndim > 1 else 1
    misfit = f"shape {values.shape} is not one value for each of {channels} channels"
    assume_equal(g, values.shape, (channels,), misfit)
    return g.reshape(values, (*values.shape, *[1] * (x.ndim - 2)))


def box_corners(g: Graph, boxes: Tensor, centered: bool) -> Tensor:
    """Axis 0 has a box's centre and size, or opposite corners. Gives its least corner and its greatest."""
    a, b = boxes[:2], boxes[2:]
    return g.concat([a - b / 2, a + b / 2] if centered else [g.minimum(a, b), g.maximum(a, b)])


def boxes_overlap(g: Graph, a: Tensor, b: Tensor, threshold: Tensor) -> Tensor:
    """Whether their intersection over union is above the threshold. Axis 0 has a box's two corners."""
    height, width = (g.minimum(a[n + 2], b[n + 2]) - g.maximum(a[n], b[n]) for n in (0, 1))
    area_a, area_b = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (area_a + area_b - shared) > threshold)
