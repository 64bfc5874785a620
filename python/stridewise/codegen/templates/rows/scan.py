"""Scans. A thread scans a short run by itself, and the threads of a row then scan the runs' totals.

Whatever is read past a row's end comes after all its elements, so it needs no mask.
"""

import itertools

from stridewise.codegen.emit.fused import FusedFunction, combiner, identity
from stridewise.codegen.emit.index import Index, as_index, within
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.rows.sweeps import Combine, Place, Rows
from stridewise.dialects.tensor_type import layout_of


def emit_scan(fused: FusedFunction) -> None:
    (scan,) = fused.anchors
    rows = Rows(fused, layout_of(scan.input), (scan.axis,))
    start, combine = identity(scan.kind, scan.input), combiner(scan.kind)
    members, unrolled, width = rows.division.members, rows.division.unrolled, rows.division.width

    def places(number: Index) -> list[Place]:
        if rows.division.is_along:
            return [rows.place((number * unrolled + n) * members + rows.member) for n in range(unrolled)]
        return [rows.place((number * members + rows.member) * unrolled + n) for n in range(unrolled)]

    def load(number: Index) -> list[Vec]:
        return [rows.read(scan.input, place).spread(width) for place in places(number)]

    def along(vectors: list[Vec], carried: Vec) -> tuple[list[Vec], Vec]:
        """Each vector is a run."""
        runs = [list(itertools.accumulate((x[n] for n in range(width)), combine)) for x in vectors]
        # LDS takes vectors whose width is a power of two.
        totals = [run[-1] for run in runs] + [start] * ((1 << (unrolled - 1).bit_length()) - unrolled)
        before, total = _among_members(rows, Vec.join(totals), combine, start)
        results = []
        for n, run in enumerate(runs):
            results.append(combine(combine(carried, before[n]), Vec.join(run)))
            carried = combine(carried, total[n])
        return results, carried

    def across(vectors: list[Vec], carried: Vec) -> tuple[list[Vec], Vec]:
        """A thread's vectors together are a run of each of its rows."""
        run = list(itertools.accumulate(vectors, combine))
        before, total = _among_members(rows, run[-1], combine, start)
        before = combine(carried, before)
        return [combine(before, x) for x in run], combine(carried, total)

    def trip(number: Index, carried: list[Vec]) -> list[Vec]:
        vectors, following = (carried[1:], load(number + 1)) if loads_ahead else (load(number), [])
        results, total = (along if rows.division.is_along else across)(vectors, carried[0])
        writes = []
        for place, result in zip(places(number), results):
            with fused.at_point(scan.result, result):
                writes.append(fused.prepare_store(place.at, width, rows.row_exists + place.inside))
        for write in writes:
            write()
        return [total, *following]

    # Where rows are too few to hide each other's waits, a trip loads the next one's elements.
    loads_ahead = rows.division.trips != 1 and fused.builder.is_one_round
    first = load(as_index(0)) if loads_ahead else []
    fused.builder.loop(rows.division.trips, [start.spread(rows.abreast), *first], trip)


def _among_members(rows: Rows, total: Vec, combine: Combine, start: Vec) -> tuple[Vec, Vec]:
    """Combines a value over the row's threads before this one, and over all of them."""
    before, in_a_wave = start.spread(total.width), rows.members_in_a_wave
    for bit in range(in_a_wave.bit_length() - 1):
        other, is_lower = rows.from_member(total, 1 << bit), within(rows.member // (1 << bit) % 2, 1)
        before, total = rows.fused.select(is_lower, before, combine(other, before), 1), combine(total, other)
    if (waves := rows.division.members // in_a_wave) == 1:
        return before, total
    of_wave = rows.exchanged(total, repeatedly=rows.division.trips != 1)
    earlier, total = start, of_wave(as_index(0))
    for wave in range(1, waves):
        earlier = rows.fused.select(within(rows.member // in_a_wave, wave), earlier, total, 1)
        total = combine(total, of_wave(as_index(wave)))
    return combine(earlier, before), total
