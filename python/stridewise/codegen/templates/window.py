"""Each thread slides a window by itself: pooling, and convolutions too narrow for matrix cores."""

import math
from collections.abc import Callable

from stridewise.codegen.emit.fused import FusedFunction, combiner, identity
from stridewise.codegen.emit.index import Index, Indices, Mask, unflatten, within
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.pointwise import one_vector_per_thread
from stridewise.dialects import ops
from stridewise.dialects.layout import Shape
from stridewise.dialects.tensor_type import shape_of
from stridewise.support import dtypes, sizes

_MOST_UNROLLED_TAPS = 9


def emit_pool(fused: FusedFunction) -> None:
    (pool,) = fused.anchors
    kept = len(shape_of(pool.input)) - len(pool.window)
    space = shape_of(pool.input)[kept:]

    def tap_value(index: Indices, step: Indices, width: int) -> tuple[Vec, Mask]:
        visits = [_visit(pool, axis, space[axis], index[kept + axis], at) for axis, at in enumerate(step)]
        seen = tuple(at for at, _ in visits)
        mask = tuple(bound for _, bounds in visits for bound in bounds)
        return fused.value_at(pool.input, index[:kept] + seen, width).widened(), mask

    steps = tuple(min(taps, max(sizes.greatest(size), 1)) for taps, size in zip(pool.window, space))
    _combine_taps(fused, pool.kind, steps, tap_value)


def _visit(pool: ops.Pool, axis: int, size: int, position: Index, step: Index) -> tuple[Index, Mask]:
    """The element that a window reads at one step along an axis, and whether it takes part.

    It steps through its taps or through the axis, whichever is shorter.
    """
    taps, dilation = pool.window[axis], pool.dilations[axis]
    start = position * pool.strides[axis] - pool.low[axis]
    if taps > sizes.greatest(size) > 0:
        is_tap = within(step - start, taps * dilation) + within((step - start) % dilation, 1)
        return step, is_tap + within(step, size)
    seen = start + step * dilation
    return seen, within(seen, size) if pool.low[axis] + pool.high[axis] != 0 else ()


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


def slide(op: ops.Conv, position: Indices, tap: Indices) -> tuple[Indices, Mask]:
    """Where a tap of the window at an output position falls in the input, and whether that is inside."""
    steps = zip(position, op.strides, tap, op.dilations, op.low)
    seen = tuple(at * stride + offset * dilation - low for at, stride, offset, dilation, low in steps)
    axes = zip(seen, shape_of(op.input)[-len(seen) :], op.low, op.high)
    return seen, tuple(bound for at, size, low, high in axes if low + high != 0 for bound in within(at, size))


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
    counts = (math.prod(window[axis:]) for axis in range(len(window) + 1))
    unrolled = next(count for count in counts if sizes.is_fixed(count) and count <= _MOST_UNROLLED_TAPS)

    def step(outer: Index, carried: list[Vec]) -> list[Vec]:
        (total,) = carried
        for inner in range(unrolled):
            value, mask = tap_value(index, unflatten(outer * unrolled + inner, window), width)
            total = combine(total, fused.select(mask, value, start, width))
        return [total]

    (total,) = fused.builder.loop(math.prod(window) // unrolled, [start.spread(width)], step)
    fused.anchor_values[result] = lambda *_: total
    fused.store(index, width, stored)
