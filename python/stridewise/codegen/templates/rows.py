"""A group of threads for each row: reductions, layernorm, softmax and scans.

Each op first takes its statistics in passes over the row, and is from then on a map. A short row stays in
registers between passes; a long one is read again, so the variance is two-pass either way.
"""

import math
from collections.abc import Callable

from stridewise.codegen import variants
from stridewise.codegen.emit import mathlib
from stridewise.codegen.emit.builder import element_number
from stridewise.codegen.emit.fused import FusedFunction, combiner, identity
from stridewise.codegen.emit.index import Index, Indices, Mask, as_index, unflatten, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import Vec, where
from stridewise.dialects import ops
from stridewise.dialects.layout import Layout, Shape
from stridewise.dialects.tensor_type import dtype_of, layout_of
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import Point, usual

_THREADS = 256
_MOST_VECTORS_IN_REGISTERS = 8
# Counted over all the tensors that a thread reads or writes along its row.
_MOST_ELEMENTS_IN_REGISTERS = 160
# With this many threads for each compute unit the chip is full, and more for each row only add shuffles.
_THREADS_TO_FILL_A_UNIT = 2048
# Where sizes change: how much longer a row takes with twice or half the threads that would suit it.
_COST_OF_AN_OCTAVE = 1.15


def emit_rows(fused: FusedFunction) -> None:
    first = fused.anchors[0]
    rows = _Rows(fused, layout_of(first.input), first.axes)
    for op in fused.anchors:
        fused.anchor_values[op.result] = _STATISTICS[type(op)](rows, op)

    def store(index: Indices, inside: Mask, nothing: list[Vec]) -> list[Vec]:
        fused.store(index, rows.width, rows.row_exists + inside)
        return nothing

    per_row = [fused.placements[output].per_row for output in fused.outputs]
    if any(per_row):
        fused.store(rows.row_index, 1, rows.row_exists + within(rows.member, 1), per_row=True)
    if not all(per_row):
        rows.sweep([], store)


def emit_scan(fused: FusedFunction) -> None:
    (scan,) = fused.anchors
    rows = _Rows(fused, layout_of(scan.input), (scan.axis,), within_a_wave=True)
    start, combine = identity(scan.kind, scan.input), combiner(scan.kind)

    def step(index: Indices, inside: Mask, carried: list[Vec]) -> list[Vec]:
        prefix = total = fused.select(inside, rows.read(scan, index), start, 1)
        for bit in range(rows.threads_per_row.bit_length() - 1):
            other = fused.builder.shuffle_xor(total, rows.spacing << bit)
            is_lower = within(rows.member // (1 << bit) % 2, 1)
            prefix, total = fused.select(is_lower, prefix, combine(other, prefix), 1), combine(total, other)
        result = combine(carried[0], prefix)
        fused.anchor_values[scan.result] = lambda *_: result
        fused.store(index, 1, rows.row_exists + inside)
        return [combine(carried[0], total)]

    rows.sweep([start], step)


class _Rows:
    """Shares rows among a workgroup's threads, so that neighbouring threads read neighbouring memory."""

    def __init__(
        self, fused: FusedFunction, layout: Layout, axes: Shape, *, within_a_wave: bool = False
    ) -> None:
        self.fused, self._shape = fused, layout.shape
        self._along = [axis for axis in layout.order if axis in axes]
        across = [axis for axis in layout.order if axis not in axes]
        self.length = math.prod(layout.shape[axis] for axis in axes)
        count, target = math.prod(layout.shape[axis] for axis in across), fused.builder.target
        contiguous = count == 1 or layout.order[-1] in axes

        self.width = fused.vector_width(self.length) if contiguous and not within_a_wave else 1
        vectors = self.length // self.width

        def best_threads(vectors: int, count: int) -> int:
            wanted = min(vectors, target.compute_units * _THREADS_TO_FILL_A_UNIT // max(count, 1))
            if contiguous:
                return min(
                    _power_of_two(max(vectors // 4, wanted)), target.wave_size if within_a_wave else _THREADS
                )
            return (
                1 if within_a_wave else min(_power_of_two(wanted), _THREADS // min(_power_of_two(count), 16))
            )

        choices = [1 << n for n in range((target.wave_size if within_a_wave else _THREADS).bit_length())]
        choices = choices if contiguous or not within_a_wave else [1]

        def costs(point: Point) -> list[float]:
            best = best_threads(point(vectors), point(count))
            return [_COST_OF_AN_OCTAVE ** abs(math.log2(threads / best)) for threads in choices]

        work = count if sizes.is_fixed(vectors) else vectors
        self.threads_per_row = fused.option(*variants.by_work(choices, costs, work, layout.size)).ranked[0]
        self._steps = -(-vectors // self.threads_per_row)
        tensors = sum(usual(layout_of(value).span >= self.length) for value in fused.inputs + fused.outputs)
        self._stays_in_registers = (
            sizes.is_fixed(self._steps)
            and self._steps <= _MOST_VECTORS_IN_REGISTERS
            and self._steps * self.width * tensors <= _MOST_ELEMENTS_IN_REGISTERS
        )

        rows_per_block = _THREADS // self.threads_per_row
        block, self._thread = fused.builder.launch(-(-count // rows_per_block), _THREADS)
        # How far apart the thread numbers of a row are.
        self.spacing = 1 if contiguous else rows_per_block
        # This thread's number among those of its row.
        self.member = self._thread // self.spacing % self.threads_per_row
        row_in_block = self._thread // self.threads_per_row if contiguous else self._thread % rows_per_block
        row = block * rows_per_block + row_in_block
        self.row_index, self.row_exists = unflatten(row, self._shape, across), within(row, count)

    def read(self, op: ops.RowOp | ops.Scan, index: Indices) -> Vec:
        return self.fused.value_at(op.input, index, self.width).widened()

    def sweep(self, start: list[Vec], visit: Callable[[Indices, Mask, list[Vec]], list[Vec]]) -> list[Vec]:
        """Visits this thread's share of the row, a vector at a time."""

        def step(number: Index, carried: list[Vec]) -> list[Vec]:
            position = (number * self.threads_per_row + self.member) * self.width + element_number(self.width)
            along = unflatten(position, self._shape, self._along)
            index = tuple(a + b for a, b in zip(self.row_index, along))
            return visit(index, within(position, self.length), carried)

        if not self._stays_in_registers:
            return self.fused.builder.loop(self._steps, start, step)
        for number in range(self._steps):
            start = step(as_index(number), start)
        return start

    def reduce(self, kind: str, op: ops.RowOp, element: Callable[[Indices], Vec]) -> Vec:
        """Combines something over the row. Every thread of the row gets the result."""
        start, combine = identity(kind, op.input), combiner(kind)

        def accumulate(index: Indices, inside: Mask, carried: list[Vec]) -> list[Vec]:
            return [combine(carried[0], self.fused.select(inside, element(index), start, self.width))]

        (partial,) = self.sweep([start.spread(self.width)], accumulate)
        return self._across_threads(partial.spread(self.width).fold(combine), combine)

    def _across_threads(self, total: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        builder, distance, reach = self.fused.builder, self.spacing, self.spacing * self.threads_per_row
        while distance < min(reach, builder.target.wave_size):
            total = combine(total, builder.shuffle_xor(total, distance))
            distance *= 2
        if distance == reach:
            return total
        exchange = Memory.shared(builder, total.dtype, _THREADS)
        exchange.store(self._thread, total)
        builder.barrier()
        first = self._thread // reach * reach + self._thread % distance
        return Vec.join([exchange.load(first + offset) for offset in range(0, reach, distance)]).fold(combine)


Map = Callable[[Indices, int], Vec]


def _reduce(rows: _Rows, op: ops.Reduce) -> Map:
    total = rows.reduce(op.kind, op, lambda index: rows.read(op, index))
    return lambda *_: total


def _layernorm(rows: _Rows, op: ops.Layernorm) -> Map:
    length = rows.fused.builder.size(rows.length, dtypes.computed_in(dtype_of(op.input)))
    mean = rows.reduce("sum", op, lambda index: rows.read(op, index)) / length if op.centered else None

    def deviation(index: Indices) -> Vec:
        return rows.read(op, index) if mean is None else rows.read(op, index) - mean

    variance = rows.reduce("sum", op, lambda index: (d := deviation(index)) * d) / length
    scale = 1 / mathlib.sqrt(variance + op.epsilon)
    return lambda index, _: deviation(index) * scale


def _softmax(rows: _Rows, op: ops.Softmax) -> Map:
    peak = rows.reduce("max", op, lambda index: rows.read(op, index))

    def weight(index: Indices) -> Vec:
        return rows.fused.builder.once((op, index), lambda: mathlib.exp(rows.read(op, index) - peak))

    total = rows.reduce("sum", op, weight)
    scale = 1 / total
    is_zero = Vec.constant(False, dtypes.BOOL)
    if op.nan_to_zero:
        is_zero |= total.differs(total)
    if op.masked_to_zero:
        is_zero |= peak.equals(-math.inf)
    if (visible := op.visible) is not None:
        seen = rows.reduce(
            "max", op, lambda index: rows.fused.value_at(visible, index, rows.width).to(peak.dtype)
        )
        is_zero |= seen.equals(0)
    return lambda index, _: where(is_zero, 0, weight(index) * scale)


_STATISTICS: dict[type, Callable[..., Map]] = {
    ops.Reduce: _reduce,
    ops.Layernorm: _layernorm,
    ops.Softmax: _softmax,
}


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
