"""Which keys a query can see, and so which tiles of keys a workgroup takes, and which of those need masks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from mlir.dialects import arith

from stridewise.codegen.emit import mathlib
from stridewise.codegen.emit.index import ZERO, Index, as_index
from stridewise.codegen.emit.registers import Vec
from stridewise.codegen.templates.attention.problem import AttentionProblem, Place
from stridewise.support import dtypes, sizes


class Limits(NamedTuple):
    """What the op's attributes allow one query: its window, and its sequence's length. None is no limit."""

    first: Vec | None
    end: Vec | None
    length: Vec | None

    @staticmethod
    def of(problem: AttentionProblem, batch: Index, row: Index) -> "Limits":
        op, fused, window = problem.op, problem.fused, problem.op.window_of_keys
        length = None
        if op.lengths is not None:
            length = fused.value_at(op.lengths, problem.index(op.lengths, batch, row, ZERO))
        if window.before is None and window.after is None:
            return Limits(None, None, length)
        size: Callable[[int], Any] = functools.partial(fused.builder.size, dtype=dtypes.I32)
        if window.first_position is not None:
            window = window._replace(first_position=size(window.first_position))
        query = fused.builder.emit(problem.query(row)).to(dtypes.I32)
        keys = size(problem.k.rows) if length is None else length
        return Limits(*window.around(query, size(problem.queries), keys), length)


class KeyTiles:
    """A workgroup takes `count` consecutive tiles of its piece. In a *plain* one, no key is masked."""

    def __init__(self, problem: AttentionProblem, place: Place, rows: int, keys: int, thread: Index) -> None:
        self._problem, self._builder, self._place, self.keys = problem, problem.fused.builder, place, keys
        builder, op, window = self._builder, problem.op, problem.op.window_of_keys
        self._all, self._in_a_run = problem.key_tiles(keys), op.keys_in_a_run // keys
        self.count, self._first = as_index(self._all), ZERO
        whole = problem.k.rows // keys
        self._plain_from: Vec | None = None
        self._plain_until = None if whole == self._all * problem.pieces else builder.size(whole, dtypes.I32)
        is_limited = op.lengths is not None or op.key_ranges or (window.before, window.after) != (None, None)
        # Where no tile can be plain, a test would only add code.
        self.may_be_plain = sizes.possible(whole > 0) and not (is_limited and self._all == 1)
        if not is_limited or self._all == 1:
            return
        first, plain_from, plain_until, end = self._extremes(place.batch, place.first_row, rows, thread)
        last, shift = builder.size(self._all - 1, dtypes.I32), keys.bit_length() - 1
        # Even queries that see nothing take one tile, in which all is masked.
        first = mathlib.minimum(self._own_before(first >> shift), last)
        more = mathlib.maximum(self._own_before(((end - 1) >> shift) + 1) - 1, first) - first
        if op.key_ranges or window.before is not None:
            self._first = builder.variable(first, self._all)
            self._plain_from = ((plain_from - 1) >> shift) + 1
        self.count, self._plain_until = builder.variable(more, self._all) + 1, plain_until >> shift

    def number(self, step: Index) -> Index:
        """Of the tile that a step takes. Steps outside the loop get any tile, which spares loads a test."""
        own, builder = self._first + step, self._builder

        def clamped() -> Index:
            last, word = builder.size(self._all - 1, dtypes.I32), builder.emit(own).to(dtypes.I32)
            return builder.variable(word.intrinsic("umin", last), self._all)

        is_inside = sizes.known(own.low >= 0) and sizes.known(own.high < self._all)
        inside = own if is_inside else builder.once((self, own), clamped)
        if self._problem.pieces == 1:
            return inside
        run = inside // self._in_a_run * self._problem.pieces + self._place.piece
        return run * self._in_a_run + inside % self._in_a_run

    def is_plain(self, step: Index) -> Vec | None:
        """None if every tile is."""
        if self._plain_until is None:
            return None
        number = self._builder.emit(self.number(step)).to(dtypes.I32)
        is_early = number < self._plain_until
        return is_early if self._plain_from is None else is_early & (number >= self._plain_from)

    def _own_before(self, number: Vec) -> Vec:
        """How many of the tiles before this one are the piece's."""
        if self._problem.pieces == 1:
            return number
        period, in_a_run = self._problem.pieces * self._in_a_run, Vec.constant(self._in_a_run, dtypes.I32)
        rounds = number.combine(arith.DivUIOp, period)
        rest = number - rounds * period - self._builder.emit(self._place.piece * self._in_a_run)
        return rounds * in_a_run + mathlib.minimum(mathlib.maximum(rest, mathlib.like(rest, 0)), in_a_run)

    def _extremes(self, batch: Index, first_row: Index, rows: int, thread: Index) -> list[Vec]:
        """Over the workgroup's rows: the least first key and the greatest, the least plain end, the last end.

        Each wave works them out for itself, which takes no barrier.
        """
        problem, builder, lanes = self._problem, self._builder, self._builder.target.wave_size
        op, rows = problem.op, min(rows, sizes.greatest(problem.q.rows))
        loaded = [*op.key_ranges, *([] if op.lengths is None else [op.lengths])]
        # A window only moves on from row to row, so it is enough to look at both ends.
        is_ordered = not any(map(problem.varies_by_row, loaded))
        downs = (
            [ZERO, as_index(rows - 1)] if is_ordered else [thread % lanes + n for n in range(0, rows, lanes)]
        )
        last_row = builder.emit(first_row + rows - 1).to(dtypes.I64)
        last_row = mathlib.minimum(last_row, builder.size(problem.q.rows - 1, dtypes.I64))
        of_rows = []
        for down in downs:
            row = builder.emit(first_row + down)
            row = mathlib.minimum(row, last_row.to(row.dtype))
            of_rows.append(self._of_row(batch, builder.variable(row, problem.q.rows)))
        extremes = []
        for values, combine in zip(zip(*of_rows), (mathlib.minimum, mathlib.maximum) * 2):
            value = functools.reduce(combine, values)
            for bit in range(0 if is_ordered else lanes.bit_length() - 1):
                value = combine(value, builder.shuffle_xor(value, 1 << bit))
            extremes.append(Vec(builder.target.backend.uniform(value.value), dtypes.I32))
        return extremes

    def _of_row(self, batch: Index, row: Index) -> tuple[Vec, Vec, Vec, Vec]:
        problem, limits = self._problem, Limits.of(self._problem, batch, row)
        ranges = [
            problem.fused.value_at(x, problem.index(x, batch, row, ZERO)) for x in problem.op.key_ranges
        ]
        firsts = [Vec.constant(0, dtypes.I32), limits.first, *ranges[:1]]
        ends = [self._builder.size(problem.k.rows, dtypes.I32), limits.end, limits.length, *ranges[2:]]
        first = functools.reduce(mathlib.maximum, filter(None, firsts))
        end = mathlib.maximum(
            functools.reduce(mathlib.minimum, filter(None, ends)), Vec.constant(0, dtypes.I32)
        )
        return first, first, functools.reduce(mathlib.minimum, [end, *ranges[1:2]]), end
