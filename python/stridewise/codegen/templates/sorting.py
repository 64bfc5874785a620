"""Sorting positions by their keys: a bitonic network in LDS for short rows, and merging for long ones.

Keys become unsigned integers that compare in the wanted order. A position breaks a tie, so no two entries
are equal, and any network gives the stable result.
"""

import math
from typing import NamedTuple

import numpy as np

from stridewise.codegen.emit import mathlib
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, unflatten, within
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import U32, Vec, where
from stridewise.codegen.templates.pointwise import THREADS
from stridewise.codegen.templates.segments import (
    binary_search,
    in_register,
    of_bit_length,
    one_vector_of_a_row,
)
from stridewise.dialects.ops import LONGEST_SORTED_ROW
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.support import dtypes, sizes
from stridewise.support.sizes import Int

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
    # A row is padded to a power of two, and a workgroup takes enough rows to give each thread a pair.
    padded = of_bit_length(last, lambda levels: 1 << levels)
    rows = of_bit_length(last, lambda levels: max(2 * THREADS >> levels, 1))
    pairs = of_bit_length(last, lambda levels: max((1 << levels) // (2 * THREADS), 1))
    steps = of_bit_length(last, lambda levels: levels * (levels + 1) // 2)
    tile = 2 * THREADS * sizes.bounds(pairs)[1]
    block, thread = builder.launch(-(-batch * runs // rows), THREADS)
    keys, positions = (Memory.shared(builder, dtype, tile) for dtype in (_key_dtype(fused), U32))

    def read(slot: Index) -> _Entry:
        return _Entry(keys.load(slot), positions.load(slot))

    def write(slot: Index, entry: _Entry) -> None:
        keys.store(slot, entry.key)
        positions.store(slot, entry.position)

    def fill(number: Index) -> None:
        slot = number * THREADS + thread
        problem, run = unflatten(block * rows + slot // padded, (batch, runs))
        write(slot, _entry(fused, problem, run, builder.emit(slot % padded), length))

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

        if sizes.is_fixed(pairs):
            for number in range(pairs):
                order_pair(number)
        else:
            builder.repeat(pairs, order_pair)
        builder.barrier()
        merged = distance.equals(1)
        return [where(merged, half * 2, half), where(merged, half * 2, distance >> 1)]

    def drain(number: Index) -> None:
        flat = number * THREADS + thread
        row, at = block * rows + flat // sort.count, flat % sort.count
        with builder.only_where(within(flat, rows * sort.count) + within(row, batch * runs)):
            position = positions.load(flat // sort.count * padded + at).to(dtypes.I32)
            with fused.at_point(sort.result, position):
                fused.store((*unflatten(row, (batch, runs)), at))

    builder.repeat(2 * pairs, fill)
    builder.barrier()
    builder.loop(steps, [Vec.constant(1, dtypes.I32)] * 2, exchange)
    builder.repeat(-(-rows * sort.count // THREADS), drain)


def _merge(fused: FusedFunction) -> None:
    """A thread bisects for how many of the results before its own come from the first half."""
    (sort,), builder = fused.anchors, fused.builder
    length = shape_of(sort.operands[1])[2]
    width = sizes.gcd(sort.count, _MERGED_BY_A_THREAD)
    with one_vector_of_a_row(fused, width) as (problem, run, at):
        before, half = (in_register(builder, each) for each in (at.element(0), length // 2))

        def heads(first: Vec, second: Vec) -> tuple[_Entry, _Entry]:
            a = _entry(fused, problem, run, first, length // 2)
            return a, _entry(fused, problem, run, second + half, length)

        def is_past(middle: Vec) -> Vec:
            a, b = heads(middle, before - 1 - middle)
            return ~b.precedes(a)

        bounds = [where(before > half, before - half, 0), where(before < half, before, half)]
        taken = binary_search(builder, bounds, length // 2, is_past)
        results = []
        for number in range(width):
            a, b = heads(taken, before + number - taken)
            from_second = b.precedes(a)
            results.append(where(from_second, b.position, a.position).to(dtypes.I32))
            taken = where(from_second, taken, taken + 1)
        with fused.at_point(sort.result, Vec.join(results)):
            fused.store((problem, run, at), width)


def _entry(fused: FusedFunction, problem: Index, run: Index, at: Vec, end: Int) -> _Entry:
    """The entry at a place in a row. A place from `end` on holds one that precedes no other."""
    (sort,), variable = fused.anchors, fused.builder.variable
    keys, order = sort.operands
    size, exists = shape_of(keys)[1], at.to(U32) < in_register(fused.builder, end).to(U32)
    given = fused.value_at(order, (problem, run, variable(where(exists, at, 0), end)))
    position = where(exists, given, -1).to(U32)
    has_key = position < in_register(fused.builder, size).to(U32)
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
