"""A product with few results and a long sum would leave most of the chip idle, or its tiles small.

Its sum is cut into pieces, which become a batch or groups. Their results are added in f32, in a fixed order.
"""

import functools
import math
import operator

from mlir import ir

from stridewise.dialects import ops, views
from stridewise.dialects.building.builder import BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, builder_of, value_of
from stridewise.dialects.layout import Layout
from stridewise.dialects.op import Pointwise
from stridewise.dialects.tensor_type import layout_of, shape_of
from stridewise.passes.analysis import split_cost, windows
from stridewise.passes.analysis.split_cost import Extent, rows_time
from stridewise.passes.pieces import in_pieces, is_ragged
from stridewise.support import dtypes, sizes
from stridewise.support.graphs import reachable
from stridewise.support.sizes import Int, usual
from stridewise.targets.target import VECTOR_BYTES

# A product's pieces are whole steps of its main loop. A sum that ends within a vector loads piecemeal.
_STEP, _COST_OF_PIECEMEAL_LOADS = 64, 1.5
# A convolution's own schedules already divide a long sum well, so its pieces must gain more.
_COST_OF_GROUPS = 1.2
# So few are added elementwise, which the next kernel may do as it loads.
_MOST_ADDED = 8
# From here on, rounding even shares up to whole steps adds little.
_LONG_SUM = 8192


def split_matmul(op: ops.Matmul, constants: set[ir.Value], precision: str | None) -> ir.Value | None:
    (*outer, rows, columns), depth = usual(shape_of(op.result)), shape_of(op.input)[-1]
    batch, itemsize, axis = math.prod(outer), op.factor_bytes(precision), len(outer)
    factors = list(zip(op.operands, (axis + 1, axis)))
    lie_along_k = all(x in constants or layout_of(x).order[-1] == at for x, at in factors)
    is_piecemeal = is_ragged(depth, VECTOR_BYTES // itemsize)
    estimate = (
        split_cost.product_time if lie_along_k and not is_piecemeal else split_cost.pieces_of_product_time
    )

    def time(length: int) -> float:
        count = -(-depth // length)
        first = estimate(batch * usual(count), rows, columns, length, itemsize)
        return first * (_COST_OF_PIECEMEAL_LOADS if is_piecemeal else 1) + _merging_time(op, count)

    length = split_cost.cheapest(
        split_cost.product_time(batch, rows, columns, usual(depth), itemsize, lie_along_k=lie_along_k),
        lambda: {length: time(length) for length in _lengths(depth)},
    )
    if length is None:
        return None
    g = BuilderAt(op)
    a, b = (in_pieces(Tensor(g, x), at, length, 0) for x, at in factors)
    a = g.transpose(a, (*range(axis), axis + 1, axis, axis + 2))
    partials = build(g, ops.Matmul, a, b, precision=op.precision, dtype=dtypes.computed_in(op.dtype))
    return _merged(op, partials, axis)


def split_conv(op: ops.Conv, constants: set[ir.Value], precision: str | None) -> ir.Value | None:
    """Each piece of the channels has filters of its own, so the weights must be known to be regrouped."""
    x, weight = op.operands
    filters, channels, *window = shape_of(weight)
    if op.groups > 1 or weight not in constants or windows.is_direct(op, precision):
        return None
    images, _, *space = shape_of(op.result)
    pixels, taps, itemsize = usual(images * math.prod(space)), math.prod(window), op.factor_bytes(precision)
    # With a halo, on matrix cores.
    reuse = -(-taps // 2) if set(op.strides) == {1} and itemsize < 4 else 1

    def time(length: int) -> float:
        count = channels // length
        first = split_cost.product_time(count, pixels, filters, length * taps, itemsize, reuse)
        return (first + _merging_time(op, count)) * _COST_OF_GROUPS

    lengths = [n for n in split_cost.piece_lengths(channels, _STEP // 2) if not is_ragged(channels, n)]
    length = split_cost.cheapest(
        split_cost.product_time(1, pixels, filters, channels * taps, itemsize, reuse),
        lambda: {length: time(length) for length in lengths},
    )
    if length is None:
        return None
    g, count = BuilderAt(op), channels // length
    pieces = g.reshape(Tensor(g, weight), (filters, count, length, *window))
    pieces = g.reshape(
        g.transpose(pieces, (1, 0, *range(2, pieces.ndim))), (count * filters, length, *window)
    )
    pieces = g.contiguous(pieces, Layout.dense(pieces.shape, layout_of(weight).order).strides)
    sliding = {name: getattr(op, name) for name in ("strides", "dilations", "low", "high")}
    layout = Layout.dense((images, count * filters, *space), layout_of(op.result).order)
    wide = dtypes.computed_in(op.dtype)
    partials = build(
        g,
        ops.Conv,
        Tensor(g, x),
        pieces,
        groups=count,
        precision=op.precision,
        dtype=wide,
        layout=layout,
        **sliding,
    )
    return _merged(op, g.reshape(partials, (images, count, filters, *space)), 1)


def _lengths(depth: Int) -> list[int]:
    """A long sum with few divisors may have no other length that gives a suitable number of pieces."""
    counts = range(2, _MOST_ADDED + 1) if sizes.is_fixed(depth) and depth >= _LONG_SUM else ()
    shares = (-(-depth // (count * _STEP)) * _STEP for count in counts)
    return list(dict.fromkeys([*split_cost.piece_lengths(depth, _STEP), *shares]))


def _are_added(count: Int) -> bool:
    return sizes.is_fixed(count) and count <= _MOST_ADDED


def _merging_time(op: ops.Contraction, count: Int) -> float:
    """The partial sums are written as well as read."""
    results, wide = usual(layout_of(op.result).size), dtypes.computed_in(op.dtype).itemsize
    if not _are_added(count):
        return rows_time(
            [Extent(usual(count), is_combined=True), Extent(results, is_combined=False)], wide, 1, 1
        )
    traffic = split_cost.streaming_time(2 * count * results * wide) - split_cost.LAUNCH
    return traffic + (0 if _is_normalised(op.result) else split_cost.LAUNCH)


def _is_normalised(value: ir.Value) -> bool:
    """Whether a layernorm's kernel is going to take the epilogue, and with it the merge."""

    def following(x: ir.Value) -> list[ir.Value]:
        return [op.result for op, _ in views.readers(x) if isinstance(op, Pointwise | ops.Layernorm)]

    return any(isinstance(x.owner, ops.Layernorm) for x in reachable([value], following))


def _merged(op: ops.Contraction, partials: Tensor, axis: int) -> ir.Value:
    g, count = builder_of(partials), partials.shape[axis]
    if _are_added(count):
        total = functools.reduce(operator.add, (partials[(*[slice(None)] * axis, n)] for n in range(count)))
    else:
        total = g.sum(partials, axis)
    return value_of(g.layout_like(g.cast(total, op.dtype), Tensor(g, op.result)))
