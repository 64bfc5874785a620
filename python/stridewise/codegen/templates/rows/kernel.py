"""Reductions, norms and softmax. Each takes its statistics in sweeps of the row, and is from then on a map.

A short row stays in registers between sweeps; a long one is read again, so the variance is two-pass always.
"""

import math
from collections.abc import Callable

from stridewise.codegen.emit import mathlib
from stridewise.codegen.emit.fused import FusedFunction, combiner, identity, symmetric_combiner
from stridewise.codegen.emit.index import within
from stridewise.codegen.emit.registers import Vec, where
from stridewise.codegen.templates.rows.sweeps import Place, Rows
from stridewise.dialects import ops
from stridewise.dialects.tensor_type import dtype_of, layout_of
from stridewise.support import dtypes

# No load may pass a store, so this many vectors are computed before the first is stored.
_STORED_TOGETHER = 4
_MOST_PRELOADED = 48

Map = Callable[[Place], Vec]


def emit_rows(fused: FusedFunction) -> None:
    # A broadcast says little about how the data lies.
    layout = min((layout_of(op.input) for op in fused.anchors), key=lambda each: len(each.repeated_axes))
    rows = Rows(fused, layout, fused.anchors[0].axes)

    def define(op: ops.RowOp) -> None:
        result = _STATISTICS[type(op)](rows, op)
        fused.anchor_values[op.result] = lambda index, width: result(Place(index, width, ()))

    def store(places: list[Place], nothing: list[Vec]) -> list[Vec]:
        together = _STORED_TOGETHER if rows.division.trips == 1 else len(places)
        for batch in (places[n : n + together] for n in range(0, len(places), together)):
            for write in [fused.prepare_store(p.at, p.width, rows.row_exists + p.inside) for p in batch]:
                write()
        return nothing

    per_row = [fused.placements[output].per_row for output in fused.outputs]
    if not all(per_row):
        _preload_constants(rows)
    for op in fused.anchors:
        define(op)
    if any(per_row):
        fused.store(rows.row_index, rows.abreast, rows.row_exists + within(rows.member, 1), per_row=True)
    if not all(per_row):
        rows.sweep([], store)


def _preload_constants(rows: Rows) -> None:
    """Where rows are too few to hide each other's waits, a scale and a bias arrive with the row itself."""
    fused, division = rows.fused, rows.division
    if division.trips != 1 or division.is_peeled or not rows.builder.is_one_round:
        return
    if division.unrolled * division.width * len(fused.constants) > _MOST_PRELOADED:
        return
    for op in fused.anchors:
        fused.anchor_values[op.result] = lambda *_, op=op: identity("sum", op.input)
    with fused.rehearsing(fused.constants):
        for n in range(division.unrolled):
            place = rows.place(rows.member + n * division.members)
            rows.read(fused.anchors[0].input, place)
            fused.prepare_store(place.at, place.width, ())


def _combined(rows: Rows, kind: str, op: ops.RowOp, element: Map) -> Vec:
    """Of something over the row. Every thread of the row gets the result."""
    start = identity(kind, op.input)
    combine = symmetric_combiner(kind, start.dtype)

    def accumulate(places: list[Place], carried: list[Vec]) -> list[Vec]:
        found = rows.gathered(places, [element(place) for place in places], combine, start)
        return [combine(carried[0], found).spread(rows.abreast)]

    (partial,) = rows.sweep([start.spread(rows.abreast)], accumulate)
    return rows.among_members(partial, combine)


def _reduce(rows: Rows, op: ops.Reduce) -> Map:
    total = _combined(rows, op.kind, op, lambda place: rows.read(op.input, place))
    return lambda _: total


def _layernorm(rows: Rows, op: ops.Layernorm) -> Map:
    length = rows.builder.size(rows.length, dtypes.computed_in(dtype_of(op.input)))
    mean = _combined(rows, "sum", op, lambda at: rows.read(op.input, at)) / length if op.centered else None

    def deviation(place: Place) -> Vec:
        return rows.read(op.input, place) if mean is None else rows.read(op.input, place) - mean

    variance = _combined(rows, "sum", op, lambda place: (d := deviation(place)) * d) / length
    scale = 1 / mathlib.sqrt(variance + op.epsilon)
    return lambda place: deviation(place) * scale


def _softmax(rows: Rows, op: ops.Softmax) -> Map:
    peak, total = _peak_and_total(rows, op)
    scale = 1 / total
    is_zero = Vec.constant(False, dtypes.BOOL)
    if op.nan_to_zero:
        is_zero |= total.differs(total)
    if op.masked_to_zero:
        is_zero |= peak.equals(-math.inf)
    if (visible := op.visible) is not None:
        is_zero |= _combined(rows, "max", op, lambda at: rows.read(visible, at).to(peak.dtype)).equals(0)
    return lambda place: where(is_zero, 0, _weight(rows, op, place, peak) * scale)


def _log_softmax(rows: Rows, op: ops.LogSoftmax) -> Map:
    peak, total = _peak_and_total(rows, op)
    logarithm = mathlib.log(total)
    return lambda place: rows.read(op.input, place) - peak - logarithm


def _weight(rows: Rows, op: ops.RowOp, place: Place, peak: Vec) -> Vec:
    return rows.builder.once((op, place.at), lambda: mathlib.exp(rows.read(op.input, place) - peak))


def _peak_and_total(rows: Rows, op: ops.RowOp) -> tuple[Vec, Vec]:
    """A row's maximum, and its sum of exp(x - maximum). A row that is read from memory is read once."""
    if rows.division.trips == 1:
        peak = _combined(rows, "max", op, lambda place: rows.read(op.input, place))
        return peak, _combined(rows, "sum", op, lambda place: _weight(rows, op, place, peak))
    lowest, zero = identity("max", op.input), identity("sum", op.input)
    greater, add = symmetric_combiner("max", lowest.dtype), combiner("sum")

    def accumulate(places: list[Place], carried: list[Vec]) -> list[Vec]:
        (old, total), values = carried, [rows.read(op.input, place) for place in places]
        peak = greater(old, rows.gathered(places, values, greater, lowest))
        shift = where(peak.equals(-math.inf), 0, peak)
        added = rows.gathered(places, [mathlib.exp(x - shift) for x in values], add, zero)
        return [peak, total * mathlib.exp(old - shift) + added]

    own_peak, total = rows.sweep([lowest.spread(rows.abreast), zero.spread(rows.abreast)], accumulate)
    peak = rows.among_members(own_peak, greater)
    return peak, rows.among_members(total * mathlib.exp(own_peak - peak), add)


_STATISTICS: dict[type, Callable[..., Map]] = {
    ops.Reduce: _reduce,
    ops.Layernorm: _layernorm,
    ops.Softmax: _softmax,
    ops.LogSoftmax: _log_softmax,
}
