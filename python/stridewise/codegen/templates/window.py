"""Each thread slides a window by itself: pooling, and convolutions too narrow for matrix cores."""

import math
from collections.abc import Callable

from stridewise import dtypes
from stridewise.codegen.fused import FusedFunction, combiner, identity
from stridewise.codegen.index import Index, Indices, Mask, unflatten, within
from stridewise.codegen.registers import Vec
from stridewise.codegen.templates.pointwise import one_vector_per_thread
from stridewise.dialects import ops
from stridewise.dialects.layout import Shape
from stridewise.dialects.tensor_type import shape_of

_MOST_UNROLLED_TAPS = 9


def emit_pool(fused: FusedFunction) -> None:
    (pool,) = fused.anchors

    def tap_value(index: Indices, tap: Indices, width: int) -> tuple[Vec, Mask]:
        kept = len(index) - len(tap)
        seen, mask = slide(pool, index[kept:], tap)
        return fused.value_at(pool.input, index[:kept] + seen, width).widened(), mask

    _combine_taps(fused, pool.kind, pool.window, tap_value)


def emit_direct_conv(fused: FusedFunction) -> None:
    (conv,) = fused.anchors
    x, weight = conv.operands
    filters, channels = shape_of(weight)[:2]
    summed = dtypes.computed_in(conv.dtype)

    def tap_value(index: Indices, tap: Indices, width: int) -> tuple[Vec, Mask]:
        seen, mask = slide(conv, index[2:], tap[1:])
        channel = index[1] // (filters // conv.groups) * channels + tap[0]
        pixel = fused.value_at(x, (index[0], channel, *seen), width).to(summed)
        return pixel * fused.value_at(weight, (index[1], *tap), width).to(summed), mask

    _combine_taps(fused, "sum", shape_of(weight)[1:], tap_value)


def slide(op: ops.Conv | ops.Pool, position: Indices, tap: Indices) -> tuple[Indices, Mask]:
    """Where a tap of the window at an output position falls in the input, and whether that is inside."""
    steps = zip(position, op.strides, tap, op.dilations, op.low)
    seen = tuple(at * stride + offset * dilation - low for at, stride, offset, dilation, low in steps)
    axes = zip(seen, shape_of(op.input)[-len(seen) :], op.low, op.high)
    return seen, tuple(bound for at, size, low, high in axes if low or high for bound in within(at, size))


def _combine_taps(
    fused: FusedFunction,
    kind: str,
    window: Shape,
    tap_value: Callable[[Indices, Indices, int], tuple[Vec, Mask]],
) -> None:
    result = fused.anchors[0].result
    index, width, stored = one_vector_per_thread(fused, shape_of(result))
    start, combine = identity(kind, result), combiner(kind)
    # The innermost axes of the window that fit are unrolled, so that their loads are in flight together.
    sizes = (math.prod(window[axis:]) for axis in range(len(window) + 1))
    unrolled = next(size for size in sizes if size <= _MOST_UNROLLED_TAPS)

    def step(outer: Index, carried: list[Vec]) -> list[Vec]:
        (total,) = carried
        for inner in range(unrolled):
            value, mask = tap_value(index, unflatten(outer * unrolled + inner, window), width)
            total = combine(total, fused.select(mask, value, start, width))
        return [total]

    (total,) = fused.builder.loop(math.prod(window) // unrolled, [start.spread(width)], step)
    fused.anchor_values[result] = lambda *_: total
    fused.store(index, width, stored)
