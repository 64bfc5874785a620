"""Sorting positions by their keys: a bitonic network for short rows, and merging for long ones.

Keys become unsigned integers that compare in the wanted order. A position breaks a tie, so no two entries
are equal, and any network gives the stable result.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.codegen.emit import mathlib
from stridewise.codegen.emit.builder import KernelBuilder, element_number
from stridewise.codegen.emit.fused import FusedFunction
from stridewise.codegen.emit.index import Index, Indices, as_index, unflatten
from stridewise.codegen.emit.memory import Memory
from stridewise.codegen.emit.registers import U32, Vec, where
from stridewise.codegen.templates.pointwise import THREADS
from stridewise.codegen.templates.segments import binary_search, one_vector_of_a_row
from stridewise.dialects.ops import LONGEST_SORTED_ROW, MERGE_LEVELS
from stridewise.dialects.tensor_type import dtype_of, shape_of
from stridewise.support import dtypes, sizes

# One search along the merge path serves this many results.
_MERGED_BY_A_THREAD = 4
_U64 = np.dtype(np.uint64)


class _Entry(NamedTuple):
    key: Vec
    position: Vec

    def precedes(self, other: "_Entry") -> Vec:
        if self.key.dtype == U32:
            mine, others = ((x.key.to(_U64) << 32) | x.position.to(_U64) for x in (self, other))
            return mine < others
        return (self.key < other.key) | (self.key.equals(other.key) & (self.position < other.position))

    def unless(self, condition: Vec, other: "_Entry") -> "_Entry":
        return _Entry(where(condition, other.key, self.key), where(condition, other.position, self.position))


# Gives the entries of the thread whose number differs by some bits.
_Fetch = Callable[[list[_Entry], Vec], list[_Entry]]


def emit_sort(fused: FusedFunction) -> None:
    (_merge if fused.anchors[0].merge else _sort_tiles)(fused)


def _sort_tiles(fused: FusedFunction) -> None:
    """Rows are padded to a power of two, and a workgroup sorts as many as fit in its tile."""
    (sort,), builder = fused.anchors, fused.builder
    batch, runs, length = shape_of(sort.operands[1])
    last = sizes.maximum(sizes.minimum(length, LONGEST_SORTED_ROW) - 1, 1)
    longest = 1 << sizes.greatest(last).bit_length()
    # The more a thread holds, the less it exchanges, but the fewer threads there are.
    fills_the_chip = sizes.usual(batch * runs * length) >= builder.target.compute_units * LONGEST_SORTED_ROW
    held = min(longest, LONGEST_SORTED_ROW // THREADS) if fills_the_chip else max(longest // THREADS, 2)
    tile, last = held * THREADS, sizes.maximum(last, held - 1)
    # For a length that changes, the host has only a bound on a tile's rows, so some workgroups may be idle.
    fewest = tile >> last.bit_length() if sizes.is_fixed(last) else tile // 2 // last
    block, thread = builder.launch(-(-batch * runs // sizes.maximum(fewest, 1)), THREADS)
    bits = sizes.bit_length(last)
    levels = as_index(bits)
    if not sizes.is_fixed(bits):
        levels = builder.variable(builder.emit(levels).to(dtypes.I32), longest.bit_length())
    shift, padded = builder.emit(levels), builder.emit(_of_each(builder, levels, lambda n: 1 << n))
    rows = builder.emit(_of_each(builder, levels, lambda n: tile >> n))
    # An idle workgroup's rows may be numbered up to four times as high as the others'.
    wide = builder.emit(as_index(4 * batch * runs + tile)).dtype
    first, total = builder.emit(block).to(wide) * rows.to(wide), builder.size(batch * runs, wide)
    positions = Memory.shared(builder, U32, tile)

    def place(row: Vec) -> Indices:
        return unflatten(builder.variable(row, batch * runs), (batch, runs))

    def loaded() -> list[_Entry]:
        slot = builder.emit(thread * held)
        row = first + (slot >> shift).to(wide)
        problem, run = place(where(row < total, row, 0))
        at, end = slot & (padded - 1), builder.size(length, dtypes.I32)
        return [_entry(fused, problem, run, at + n, end) for n in range(held)]

    def drain(number: Index) -> None:
        flat = number * THREADS + thread
        row, at = builder.emit(flat // sort.count).to(dtypes.I32), flat % sort.count
        is_result = builder.emit(flat) < rows * builder.size(sort.count, dtypes.I32)
        with builder.only_if(is_result & (first + row.to(wide) < total)):
            slot = builder.variable((row << shift) + builder.emit(at).to(dtypes.I32), tile)
            with fused.at_point(sort.result, positions.load(slot).to(dtypes.I32)):
                fused.store((*place(first + row.to(wide)), at))

    def results(levels: int) -> int:
        return (tile >> levels) * min(sizes.greatest(sort.count), 1 << levels)

    with contextlib.nullcontext() if sizes.is_fixed(last) else builder.only_if(first < total):
        entries = _bitonic_sort(builder, loaded(), levels, positions)
        positions.store(thread * held + element_number(held), Vec.join([x.position for x in entries]), held)
        builder.barrier()
        builder.repeat(_of_each(builder, levels, lambda n: -(-results(n) // THREADS)), drain)


def _bitonic_sort(
    builder: KernelBuilder, entries: list[_Entry], levels: Index, spare: Memory
) -> list[_Entry]:
    """Sorts each run of 2^levels entries, which threads hold in their order. `spare` has room for them all.

    Entries meet in registers if one thread holds both, by shuffles within a wave, and otherwise in LDS.
    """
    held, thread, one = len(entries), builder.thread, Vec.constant(1, dtypes.I32)
    own_levels, wave_levels = held.bit_length() - 1, builder.target.wave_size.bit_length() - 1
    # How many levels span several threads.
    shared_levels = _of_each(builder, levels, lambda n: max(n - own_levels, 0))
    in_its_run = builder.emit(thread) & ((one << builder.emit(shared_levels)) - 1)

    def by_shuffles(own: list[_Entry], distance: Vec) -> list[_Entry]:
        return [_Entry(*(builder.shuffle_xor(part, distance) for part in entry)) for entry in own]

    def through_lds(own: list[_Entry], distance: Vec) -> list[_Entry]:
        memories = Memory.shared(builder, own[0].key.dtype, held * THREADS), spare
        for n, entry in enumerate(own):
            for memory, part in zip(memories, entry):
                memory.store(thread + n * THREADS, part)
        builder.barrier()
        partner = builder.variable(builder.emit(thread) ^ distance, THREADS)
        others = [_Entry(*(memory.load(partner + n * THREADS) for memory in memories)) for n in range(held)]
        builder.barrier()
        return others

    def merge(level: Index, own: list[_Entry]) -> list[_Entry]:
        """Runs of 2^level threads, which ascend and descend in turn."""
        descends = (in_its_run & (one << builder.emit(level))).differs(0)

        def exchanges(own: list[_Entry], fetch: _Fetch, least: int, most: int) -> list[_Entry]:
            count = _of_each(builder, level, lambda n: max(min(n, most) - least, 0))

            def exchange(step: Index, mine: list[_Entry]) -> list[_Entry]:
                distance = one << builder.emit(count - 1 - step + least)
                keeps_greater = (in_its_run & distance).differs(0) ^ descends
                pairs = zip(mine, fetch(mine, distance))
                return [a.unless(b.precedes(a) ^ keeps_greater, b) for a, b in pairs]

            return _loop(builder, count, own, exchange)

        own = exchanges(own, through_lds, wave_levels, THREADS.bit_length())
        own = exchanges(own, by_shuffles, 0, wave_levels)
        return _merged_in_registers(own, descends)

    for level in range(1, own_levels):
        starts = enumerate(range(0, held, 1 << level))
        runs = ((entries[at : at + (1 << level)], Vec.constant(n % 2, dtypes.BOOL)) for n, at in starts)
        entries = [entry for run in list(runs) for entry in _merged_in_registers(*run)]
    return _loop(builder, shared_levels + 1, entries, merge)


def _merged_in_registers(bitonic: list[_Entry], descends: Vec) -> list[_Entry]:
    if len(bitonic) == 1:
        return bitonic
    half = len(bitonic) // 2
    pairs = [(a, b, b.precedes(a) ^ descends) for a, b in zip(bitonic[:half], bitonic[half:])]
    halves = [a.unless(swap, b) for a, b, swap in pairs], [b.unless(swap, a) for a, b, swap in pairs]
    return [entry for each in halves for entry in _merged_in_registers(each, descends)]


def _loop(
    builder: KernelBuilder,
    times: Index,
    start: list[_Entry],
    step: Callable[[Index, list[_Entry]], list[_Entry]],
) -> list[_Entry]:
    def paired(parts: list[Vec]) -> list[_Entry]:
        return list(map(_Entry, parts[::2], parts[1::2]))

    def flat(entries: list[_Entry]) -> list[Vec]:
        return [part for entry in entries for part in entry]

    return paired(builder.loop(times, flat(start), lambda number, parts: flat(step(number, paired(parts)))))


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
    return _U64 if dtype_of(fused.anchors[0].input).itemsize == 8 else U32


def _ordered_bits(x: Vec, unsigned: np.dtype) -> Vec:
    """Unsigned integers in the order of `x`, in which both zeros are equal and every NaN is the greatest."""
    sign = 1 << (8 * unsigned.itemsize - 1)
    if not dtypes.is_float(x.dtype):
        return x.to(unsigned) ^ sign if x.dtype.kind == "i" else x.to(unsigned)
    bits = x.bits_as(unsigned)
    magnitude = bits & (sign - 1)
    infinity = mathlib.like(x, math.inf).bits_as(unsigned)
    return where(magnitude > infinity, 2 * sign - 1, where(bits >= sign, sign - magnitude, magnitude + sign))
