"""One workgroup combines a whole row, so a few long rows would leave most of the chip idle.

Each is cut into pieces instead. One kernel finds the pieces' results, in f32 at least, and another merges
them in a fixed order. Where the op gives a result for every element, a third kernel applies what was merged.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mlir import ir
from mlir.dialects import func

from stridewise.dialects import elementwise, ops
from stridewise.dialects.building.builder import Builder, BuilderAt
from stridewise.dialects.building.tensor import Tensor, build, builder_of, value_of
from stridewise.dialects.layout import Shape
from stridewise.dialects.op import SCHEDULE, Anchor, Pointwise, View
from stridewise.dialects.tensor_type import dtype_of, layout_of, shape_of
from stridewise.passes.analysis import split_cost
from stridewise.passes.analysis.compile_time import compile_time_values
from stridewise.passes.analysis.placement import Placement
from stridewise.passes.analysis.split_cost import rows_time, streaming_time
from stridewise.passes.pieces import Cut, Rows, before_widening
from stridewise.passes.rewrite import Pattern, apply_patterns
from stridewise.passes.split_attention import split_attention
from stridewise.passes.split_products import split_conv, split_matmul
from stridewise.support import dtypes
from stridewise.support.sizes import usual

_COST_OF_PADDING = 1.1
# From here on, a window has enough elements to share among threads.
_FEWEST_TAPS = 32


def split_long_rows(graph: func.FuncOp, *, precision: str | None = None) -> None:
    """Has a few long rows or sums combine pieces first, and then merge the pieces' results."""
    constants = compile_time_values(graph)

    def split(op: Anchor) -> ir.Value | None:
        if op.result in constants or SCHEDULE in op.attributes or not usual(layout_of(op.input).size) > 0:
            return None
        if isinstance(op, ops.Attention):
            return split_attention(op, precision)
        if isinstance(op, ops.Pool):
            return _pool_as_reduction(op)
        if isinstance(op, ops.Matmul):
            return split_matmul(op, constants, precision)
        return (
            split_conv(op, constants, precision) if isinstance(op, ops.Conv) else _split_rows(op, precision)
        )

    apply_patterns(graph, [Pattern((ops.RowOp, ops.Scan, ops.Contraction, ops.Pool), split)])


def _split_rows(op: ops.RowOp | ops.Scan, precision: str | None) -> ir.Value | None:
    # Only a decomposed attention has a second operand.
    if len(op.operands) > 1:
        return None
    rows = Rows.of(layout_of(op.input), (op.axis,) if isinstance(op, ops.Scan) else op.axes)
    rule, source = _RULES[type(op)], op.input.owner
    stored = source.input if isinstance(source, ops.Cast) else before_widening(op.input)[1]
    itemsize, wide = dtype_of(stored).itemsize, dtypes.computed_in(dtype_of(op.input)).itemsize
    if isinstance(op, ops.Layernorm) and precision in ("f16", "bf16") and dtype_of(stored) == dtypes.F32:
        # It is going to be stored narrow.
        itemsize = 2
    nbytes, applies = usual(layout_of(op.input).size) * itemsize, not isinstance(op, ops.Reduce)

    def time(cut: Cut) -> float:
        pieces, results = cut.extents
        partials = rule.statistics * wide * math.prod(axis.size for axis in results)
        first = rows_time(pieces, itemsize, rule.statistics, writes=0) * _COST_OF_PADDING**cut.is_ragged
        merge = rows_time(results, rule.statistics * wide, reads=1, writes=0) + streaming_time(partials)
        stores = isinstance(op, ops.Scan) and _leaves_gaps(cut)
        last = applies * streaming_time(nbytes * (1 + (2 * wide / itemsize if stores else 1)))
        return first + merge - split_cost.LAUNCH + last

    whole = rows_time(rows.extents, itemsize, rule.reads, writes=applies)
    if isinstance(op, ops.Scan) and rows.extents and rows.extents[-1].is_combined:
        whole = max(whole, split_cost.scan_time(usual(rows.length), itemsize))
    elif applies and isinstance(op, ops.RowOp) and _is_stored_turned(op):
        whole += split_cost.scattering_time(nbytes // itemsize, usual(rows.length))
    if (cut := split_cost.cheapest(whole, lambda: {cut: time(cut) for cut in rows.cuts()})) is None:
        return None
    g = BuilderAt(op)
    return rows.restored(rule.rewrite(g, op, cut, lambda: rows.read(g, op.input)), op.result)


def _is_stored_turned(op: ops.RowOp) -> bool:
    """Whether its epilogue orders a row's own axes otherwise, so that no walk suits both loads and stores."""
    layout = layout_of(op.result)
    steps = {usual(layout.strides[axis]) for axis in op.axes if usual(layout.shape[axis]) > 1}
    if 1 not in steps or len(steps) == 1:
        return False
    placed, found = {op.result: Placement.of(layout)}, [op.result]
    for value in found:
        here = placed[value]
        if here.step_in_memory(layout_of(value)) in steps - {1}:
            return True
        for reader in (use.owner for use in value.uses if isinstance(use.owner, Pointwise | View)):
            there = here.after(reader) if isinstance(reader, View) else here
            if there and reader.result not in placed:
                placed[reader.result] = there
                found.append(reader.result)
    return False


# Gives the operand, in the shape of its `Rows`.
Read = Callable[[], Tensor]


def _reduce(g: Builder, op: ops.Reduce, cut: Cut, read: Read) -> Tensor:
    x = read()
    partials = g.reduce(op.kind, cut.pieces(x, elementwise.identity(op.kind, x.dtype)), cut.within, True)
    return g.reduce(op.kind, partials, cut.between, True)


def _layernorm(g: Builder, op: ops.Layernorm, cut: Cut, read: Read) -> Tensor:
    """The squares about a row's mean are those about its pieces' means, plus those of the means."""
    x, result, length = read(), read(), cut.rows.length
    pieces = cut.pieces(x, 0)
    if op.centered:
        elements, sums = cut.elements(x), g.sum(pieces, cut.within, True)
        means = sums / elements
        if cut.is_ragged:
            # A NaN marks the padding. One in the operand reaches the result through the mean.
            deviations = cut.pieces(x, math.nan) - means
            deviations = g.where(g.isnan(deviations), 0, deviations)
        else:
            deviations = pieces - means
        mean = g.sum(sums, cut.between, True) / length if cut.is_ragged else g.mean(means, cut.between, True)
        squares = g.sum(_square(deviations), cut.within, True) + _square(means - mean) * elements
        result -= cut.per_row(mean)
    else:
        squares = g.sum(_square(pieces), cut.within, True)
    return result * cut.per_row(1 / g.sqrt(g.sum(squares, cut.between, True) / length + op.epsilon))


def _softmax(g: Builder, op: ops.Softmax | ops.LogSoftmax, cut: Cut, read: Read) -> Tensor:
    pieces = cut.pieces(read(), -math.inf)
    peaks = g.max(pieces, cut.within, True)
    totals = g.sum(g.exp(pieces - g.where(g.equal(peaks, -math.inf), 0, peaks)), cut.within, True)
    peak = g.max(peaks, cut.between, True)
    total = g.sum(totals * g.exp(peaks - peak), cut.between, True)
    shifted = read() - cut.per_row(peak)
    if isinstance(op, ops.LogSoftmax):
        return shifted - cut.per_row(g.log(total))
    result = g.exp(shifted) * cut.per_row(1 / total)
    if op.nan_to_zero or op.masked_to_zero:
        is_zero = g.isnan(total) if op.nan_to_zero else g.equal(peak, -math.inf)
        result = g.where(cut.per_row(is_zero), 0, result)
    return result


def _scan(g: Builder, op: ops.Scan, cut: Cut, read: Read) -> Tensor:
    x, axis, shape = read(), cut.axis, cut.rows.shape
    start, outer = elementwise.identity(op.kind, x.dtype), (slice(None),) * cut.axis
    own = g.scan(op.kind, cut.pieces(read(), start), axis + 1)
    if _leaves_gaps(cut):
        # The pieces' scans are stored either way, and each ends in its total.
        totals = own[(*outer, slice(None), slice(-1, None))]
    else:
        totals = g.reduce(op.kind, cut.pieces(x, start), cut.within, True)
    shifted = g.pad(totals, [(int(a == axis), 0) for a in range(totals.ndim)], g.constant(start, x.dtype))
    before = g.scan(op.kind, shifted[(*outer, slice(cut.count))], axis)
    result = g.cast(g.elementwise(elementwise.COMBINERS[op.kind], before, own), dtype_of(op.result))
    result = g.reshape(result, (*shape[:axis], cut.count * cut.length, *shape[axis + 1 :]))
    return _leading_part(result, shape)


def _leaves_gaps(cut: Cut) -> bool:
    """Whether padding lies between the rows of a scan's result, so that a map must close them up."""
    return cut.is_ragged and cut.axis > 0


class _Rule(NamedTuple):
    rewrite: Callable[[Builder, Any, Cut, Read], Tensor]
    # How often the op reads a row that stays whole, and how many numbers it keeps of a piece.
    reads: int
    statistics: int


_RULES: dict[type, _Rule] = {
    ops.Reduce: _Rule(_reduce, reads=1, statistics=1),
    ops.Layernorm: _Rule(_layernorm, reads=3, statistics=2),
    ops.Softmax: _Rule(_softmax, reads=2, statistics=2),
    ops.LogSoftmax: _Rule(_softmax, reads=2, statistics=2),
    ops.Scan: _Rule(_scan, reads=1, statistics=1),
}


def _pool_as_reduction(op: ops.Pool) -> ir.Value | None:
    """Large windows that do not overlap are rows."""
    kept = len(shape_of(op.input)) - len(op.window)
    outer, counts = shape_of(op.result)[:kept], shape_of(op.result)[kept:]
    tile = all(count == 1 or stride == taps for count, stride, taps in zip(counts, op.strides, op.window))
    is_plain = set(op.low + op.high) == {0} and set(op.dilations) == {1}
    if not (tile and is_plain and math.prod(op.window) >= _FEWEST_TAPS):
        return None
    g = BuilderAt(op)
    x = _leading_part(
        Tensor(g, op.input), (*outer, *(count * taps for count, taps in zip(counts, op.window)))
    )
    cells = g.reshape(x, (*outer, *(n for pair in zip(counts, op.window) for n in pair)))
    return value_of(
        g.layout_like(g.reduce(op.kind, cells, range(kept + 1, cells.ndim, 2)), Tensor(g, op.result))
    )


def _leading_part(x: Tensor, shape: Shape) -> Tensor:
    if shape == x.shape:
        return x
    return build(builder_of(x), ops.Slice, x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape)


def _square(x: Tensor) -> Tensor:
    return x * x
