"""Sorting positions by their keys: a bitonic network in LDS for short rows, and merging for long ones.

Keys become unsigned integers that compare in the wanted order. A position breaks a tie, so no two entries
are equal, and any network gives the stable result.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.codegen.emit import mathlib
from stridewise.codegen.emit.builder import KernelBuilder
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Indices, as_index, unflatten
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import U32, Vec, where
from stridewise.codegen.templates.pointwise import THREADS
from stridewise.codegen.templates.segments import (
    binary_search,
    one_vector_of_a_row,
)
from stridewise.dialects.ops import LONGEST_SORTED_ROW, MERGE_LEVELS
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.support import dtypes, sizes

# One search along the merge path serves this many results.
_MERGED_BY_A_THREAD = 4


class _Entry(NamedTuple):
    key: Vec
    position: Vec

    def precedes(self, other: "_Entry") -> Vec:
        return (self.key < other.key) | (self.key.equals(other.key) & (self.position < other.position))

    def unless(self, condition: Vec, other: "_Entry") -> "_Entry":
        return _Entry(where(condition, other.key, self.key), where(condition, other.position, self.position))


def emit_sort(fused: FusedFunction) -> None:
    (_merge if fused.anchors[0].merge else _sort_in_shared_memory)(fused)


def _sort_in_shared_memory(fused: FusedFunction) -> None:
    (sort,), builder = fused.anchors, fused.builder
    batch, runs, length = shape_of(sort.operands[1])
    last = sizes.maximum(sizes.minimum(length, LONGEST_SORTED_ROW) - 1, 1)
    tile = max(1 << sizes.greatest(last).bit_length(), 2 * THREADS)
    # For a length that changes, the host has only a bound on a tile's rows, so some workgroups may be idle.
    fewest = _rows_in_a_tile(last.bit_length()) if sizes.is_fixed(last) else THREADS // last
    block, thread = builder.launch(-(-batch * runs // sizes.maximum(fewest, 1)), THREADS)
    bits = sizes.bit_length(last)
    levels = as_index(bits)
    if not sizes.is_fixed(bits):
        levels = builder.variable(builder.emit(levels).to(dtypes.I32), sizes.greatest(bits) + 1)
    shift, padded = builder.emit(levels), builder.emit(_of_each(builder, levels, lambda n: 1 << n))
    rows = builder.emit(_of_each(builder, levels, _rows_in_a_tile))
    pairs = _of_each(builder, levels, lambda n: max((1 << n) // (2 * THREADS), 1))
    # An idle workgroup's rows may be numbered up to four times as high as the others'.
    wide = builder.emit(as_index(4 * batch * runs + tile)).dtype
    first, total = builder.emit(block).to(wide) * rows.to(wide), builder.size(batch * runs, wide)
    keys, positions = (Memory.shared(builder, dtype, tile) for dtype in (_key_dtype(fused), U32))

    def read(slot: Index) -> _Entry:
        return _Entry(keys.load(slot), positions.load(slot))

    def write(slot: Index, entry: _Entry) -> None:
        keys.store(slot, entry.key)
        positions.store(slot, entry.position)

    def place(row: Vec) -> Indices:
        return unflatten(builder.variable(row, batch * runs), (batch, runs))

    def fill(number: Index) -> None:
        slot = number * THREADS + thread
        row = first + (builder.emit(slot) >> shift).to(wide)
        problem, run = place(where(row < total, row, 0))
        at = builder.emit(slot) & (padded - 1)
        write(slot, _entry(fused, problem, run, at, builder.size(length, dtypes.I32)))

    def exchange(_: Index, carried: list[Vec]) -> list[Vec]:
        """Sorted runs of `half` are merged in pairs: first mirrored, then at ever shorter distances."""
        half, distance = carried
        flipped = where(distance.equals(half), distance * 2 - 1, distance)

        def order_pair(number: Index | int) -> None:
            pair = builder.emit(thread + number * THREADS).to(dtypes.I32)
            lower = pair * 2 - (pair & (distance - 1))
            low, high = builder.variable(lower, tile), builder.variable(lower ^ flipped, tile)
            a, b = read(low), read(high)
            swapped = b.precedes(a)
            write(low, a.unless(swapped, b))
            write(high, b.unless(swapped, a))

        if pairs.terms:
            builder.repeat(pairs, order_pair)
        else:
            for number in range(pairs.constant):
                order_pair(number)
        builder.barrier()
        merged = distance.equals(1)
        return [where(merged, half * 2, half), where(merged, half * 2, distance >> 1)]

    def drain(number: Index) -> None:
        flat = number * THREADS + thread
        row, at = builder.emit(flat // sort.count).to(dtypes.I32), flat % sort.count
        is_result = builder.emit(flat) < rows * builder.size(sort.count, dtypes.I32)
        with builder.only_if(is_result & (first + row.to(wide) < total)):
            slot = builder.variable((row << shift) + builder.emit(at).to(dtypes.I32), tile)
            with fused.at_point(sort.result, positions.load(slot).to(dtypes.I32)):
                fused.store((*place(first + row.to(wide)), at))

    def results(levels: int) -> int:
        return _rows_in_a_tile(levels) * min(sizes.greatest(sort.count), 1 << levels)

    with contextlib.nullcontext() if sizes.is_fixed(last) else builder.only_if(first < total):
        builder.repeat(2 * pairs, fill)
        builder.barrier()
        steps = _of_each(builder, levels, lambda n: n * (n + 1) // 2)
        builder.loop(steps, [Vec.constant(1, dtypes.I32)] * 2, exchange)
        builder.repeat(_of_each(builder, levels, lambda n: -(-results(n) // THREADS)), drain)


def _rows_in_a_tile(levels: int) -> int:
    """A row is padded to 2^levels, and a workgroup takes enough rows to give each thread a pair."""
    return max(2 * THREADS >> levels, 1)


def _of_each(builder: KernelBuilder, number: Index, function: Callable[[int], int]) -> Index:
    """A function of a small number, as a table."""
    table = {n: function(n) for n in range(number.low, number.high + 1)}
    if len(set(table.values())) == 1:
        return as_index(table[number.low])
    chosen = Vec.constant(table.pop(number.low), dtypes.I32)
    for n, value in table.items():
        chosen = where(builder.emit(number).equals(n), value, chosen)
    return builder.variable(chosen, max(function(number.low), *table.values()) + 1)


def _merge(fused: FusedFunction) -> None:
    """A thread bisects for how many of the results before its own come from the first half."""
    (sort,), builder = fused.anchors, fused.builder
    length = shape_of(sort.operands[1])[2]
    width = sizes.gcd(sort.count, _MERGED_BY_A_THREAD)
    with one_vector_of_a_row(fused, width) as (problem, run, at):
        before = builder.emit(at.element(0)).to(dtypes.I32)
        start, middle, end = _stretch_around(fused, before)
        before, half, other_half = before - start, middle - start, end - middle

        def heads(first: Vec, second: Vec) -> tuple[_Entry, _Entry]:
            a = _entry(fused, problem, run, start + first, middle)
            return a, _entry(fused, problem, run, middle + second, end)

        def is_past(guess: Vec) -> Vec:
            a, b = heads(guess, before - 1 - guess)
            return ~b.precedes(a)

        bounds = [where(before > other_half, before - other_half, 0), where(before < half, before, half)]
        taken = binary_search(builder, bounds, length // 2, is_past)
        results = []
        for number in range(width):
            a, b = heads(taken, before + number - taken)
            from_second = b.precedes(a)
            results.append(where(from_second, b.position, a.position).to(dtypes.I32))
            taken = where(from_second, taken, taken + 1)
        with fused.at_point(sort.result, Vec.join(results)):
            fused.store((problem, run, at), width)


def _stretch_around(fused: FusedFunction, at: Vec) -> Sequence[Vec]:
    """Where the two sorted runs start and end that are merged to give a place in a row."""
    _, order, *levels = fused.anchors[0].operands
    length = shape_of(order)[2]
    if not levels:
        return [fused.builder.size(n, dtypes.I32) for n in (0, length // 2, length)]
    level, (least, most) = fused.value_at(levels[0], ()), MERGE_LEVELS
    level = where(level < least, least, where(level > most, most, level))
    start, half = at >> level << level, Vec.constant(1, dtypes.I32) << level - 1
    room = fused.builder.size(length, dtypes.I32) - start
    return [start, *(start + where(reach < room, reach, room) for reach in (half, half * 2))]


def _entry(fused: FusedFunction, problem: Index, run: Index, at: Vec, end: Vec) -> _Entry:
    """The entry at a place in a row. A place from `end` on holds one that precedes no other."""
    (sort,), variable = fused.anchors, fused.builder.variable
    keys, order, *_ = sort.operands
    size, exists = shape_of(keys)[1], at.to(U32) < end.to(U32)
    given = fused.value_at(order, (problem, run, variable(where(exists, at, 0), shape_of(order)[2])))
    position = where(exists, given, -1).to(U32)
    has_key = position < fused.builder.size(size, U32)
    value = fused.value_at(keys, (problem, variable(where(has_key, position, 0).to(dtypes.I32), size)))
    key = _ordered_bits(value.to(dtype_of(keys)).widened(), _key_dtype(fused))
    return _Entry(where(has_key, ~key if sort.descending else key, np.iinfo(key.dtype).max), position)


def _key_dtype(fused: FusedFunction) -> np.dtype:
    return np.dtype(np.uint64) if dtype_of(fused.anchors[0].input).itemsize == 8 else U32


def _ordered_bits(x: Vec, unsigned: np.dtype) -> Vec:
    """Unsigned integers in the order of `x`, in which both zeros are equal and every NaN is the greatest."""
    sign = 1 << (8 * unsigned.itemsize - 1)
    if not dtypes.is_float(x.dtype):
        return x.to(unsigned) ^ sign if x.dtype.kind == "i" else x.to(unsigned)
    bits = x.bits_as(unsigned)
    magnitude = bits & (sign - 1)
    infinity = mathlib.like(x, math.inf).bits_as(unsigned)
    return where(magnitude > infinity, 2 * sign - 1, where(bits >= sign, sign - magnitude, magnitude + sign))
